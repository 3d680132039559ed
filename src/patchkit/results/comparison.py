"""The results of one sweep under several corruptions and metrics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from patchkit.errors import PatchkitError, check_choice
from patchkit.files import FilePath, read_file, write_file
from patchkit.naming import describe
from patchkit.results.display import Block, Displayed, Table, number
from patchkit.results.report import Summary, cell_name, warnings_of
from patchkit.results.result import Result, optional

_KINDS = ("corruption", "metric")


class Comparison(Displayed):
    """A `Result` for each corruption and metric: `comparison[corruption, metric]`, by part or by label."""

    def __init__(
        self,
        results: Mapping[tuple[str, str], Result],
        parts: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {}),
    ) -> None:
        self._results, self._parts = dict(results), parts

    def __reduce__(self) -> tuple[Any, ...]:
        return Comparison, (self._results,)  # a user's lambda would not pickle

    @property
    def labels(self) -> list[tuple[str, str]]:
        """The (corruption, metric) label of each result."""
        return list(self._results)

    @property
    def corruptions(self) -> list[str]:
        """The corruptions' labels."""
        return list(dict.fromkeys(corruption for corruption, _ in self._results))

    @property
    def metrics(self) -> list[str]:
        """The metrics' labels."""
        return list(dict.fromkeys(metric for _, metric in self._results))

    def __getitem__(self, key: tuple[Any, Any]) -> Result:
        if not isinstance(key, tuple) or len(key) != 2:
            raise PatchkitError(f"Index a Comparison by [corruption, metric], such as {list(self.labels[0])}.")
        return self._results[self._label(0, key[0]), self._label(1, key[1])]

    def _label(self, axis: int, part: Any) -> str:
        labels = (self.corruptions, self.metrics)[axis]
        if not isinstance(part, str):
            if self._parts[axis]:
                matches = [label for label, own in self._parts[axis].items() if own == part][:1]
            else:  # a loaded file knows its parts by description alone
                matches = [*{k[axis] for k, r in self._results.items() if r.info[_KINDS[axis]] == describe(part)}]
            if len(matches) != 1:
                raise PatchkitError(
                    f"{describe(part)} names no single {_KINDS[axis]} here. Use one of the labels {labels}."
                )
            part = matches[0]
        check_choice(_KINDS[axis], part, labels)
        return part

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def summary(self, *, sd: float = 2, level: float = 0.95, seed: int = 0) -> Summary:
        """Report what all methods find, where they disagree by more than sampling noise, and why.

        Args:
            sd: A method finds the cells that lie this many standard deviations from the mean of all.
            level: The confidence of intervals and tests.
            seed: Seeds the bootstrap.
        """
        return Summary(self._results, sd, level, seed)

    def plot(self, ax: Any = None) -> Any:
        """Draw a panel per metric with a line per corruption, or a heat map per corruption and metric.

        Args:
            ax: Matplotlib axes to draw on, one per panel.

        Returns:
            The matplotlib figure.
        """
        from patchkit.results.plots import plot_comparison

        return plot_comparison(self._results, ax)

    def to_pandas(self, *, per_example: bool = False) -> Any:
        """One DataFrame of all results, with `corruption` and `metric` columns. Needs pandas."""
        frames = {key: result.to_pandas(per_example=per_example) for key, result in self._results.items()}
        frame = optional("pandas").concat(frames, names=_KINDS).reset_index(list(_KINDS)).reset_index(drop=True)
        frame.attrs = {"warnings": warnings_of(self._results)}
        return frame

    def to_xarray(self, *, per_example: bool = False) -> Any:
        """One DataArray of all results, with `corruption` and `metric` axes first. Needs xarray."""
        arrays = [
            [
                self[c, m].to_xarray(per_example=per_example).expand_dims(corruption=[c], metric=[m])
                for m in self.metrics
            ]
            for c in self.corruptions
        ]
        # Each result has its own exact cells.
        combined = optional("xarray").combine_nested(
            arrays, list(_KINDS), coords=["exact"], compat="equals", join="exact"
        )
        return combined.assign_attrs(warnings=warnings_of(self._results))

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, atomically. It opens with no model at hand."""
        packed = [result._pack(f"{index}/") for index, result in enumerate(self._results.values())]
        header = {"labels": self.labels, "results": [header for header, _ in packed]}
        write_file(path, "Comparison", header, {name: a for _, arrays in packed for name, a in arrays.items()})

    @staticmethod
    def load(path: FilePath) -> "Comparison":
        """Open a file that `save` wrote."""
        header, arrays = read_file(path, "Comparison")
        results = (Result._unpack(own, arrays, f"{index}/") for index, own in enumerate(header["results"]))
        return Comparison(dict(zip(map(tuple, header["labels"]), results, strict=True)))

    def _blocks(self) -> Sequence[Block]:
        rows = []
        for key, result in self._results.items():
            cell = result._by_size[0]
            mark = "" if result.exact.flat[cell] else " (estimate)"
            rows.append([*key, number(result.effect.flat[cell]) + mark, cell_name(result, cell)])
        return [
            "Comparison; summary() says where the methods disagree, and why",
            *next(iter(self._results.values()))._setting(),
            Table([*_KINDS, "largest effect", "at"], rows),
            *warnings_of(self._results),
        ]
