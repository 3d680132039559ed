"""The results of one sweep under several corruptions and metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import TYPE_CHECKING

from patchkit.coords import check_one_grid
from patchkit.display import (
    DisplayBlock,
    Displayed,
    MethodLabels,
    TextTable,
    UnknownKeyError,
    distinct,
    merged_warnings,
    method_name,
)
from patchkit.errors import PatchkitError, check_choice
from patchkit.facts import Info
from patchkit.files import FilePath, read_file, write_file
from patchkit.naming import describe
from patchkit.results import storage
from patchkit.results.report import Summary
from patchkit.results.result import Result, unpack
from patchkit.results.words import parts as part_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import DataArray

_KINDS = ("corruption", "metric")


class Comparison(Displayed, Mapping[MethodLabels, Result]):
    """A mapping from each (corruption, metric) pair of labels to a `Result`. The parts themselves work as keys too."""

    def __init__(
        self,
        results: Mapping[MethodLabels, Result],
        parts: tuple[Mapping[str, object], Mapping[str, object]] = ({}, {}),
    ) -> None:
        if not results:
            raise PatchkitError("A Comparison needs at least one result, under a (corruption, metric) pair of labels.")
        self._results = dict(results)
        self._parts = parts

    def __reduce__(self) -> tuple[object, ...]:
        return Comparison, (self._results,)  # a user's lambda would not pickle

    @property
    def labels(self) -> list[MethodLabels]:
        """The (corruption, metric) label of each result."""
        return list(self._results)

    @property
    def corruptions(self) -> list[str]:
        """The corruptions' labels."""
        return list(dict.fromkeys(corruption for corruption, _ in self))

    @property
    def metrics(self) -> list[str]:
        """The metrics' labels."""
        return list(dict.fromkeys(metric for _, metric in self))

    def __getitem__(self, key: tuple[object, object]) -> Result:
        if not isinstance(key, tuple) or len(key) != 2:
            raise UnknownKeyError(f"Index a Comparison by [corruption, metric], such as {list(self.labels[0])}.")
        try:
            method = self._label(0, key[0]), self._label(1, key[1])
            check_choice("pair", method, self.labels)
        except PatchkitError as error:
            raise UnknownKeyError(*error.args) from None
        return self._results[method]

    def _label(self, axis: int, part: object) -> str:
        labels = (self.corruptions, self.metrics)[axis]
        if not isinstance(part, str):
            if self._parts[axis]:
                matches = [label for label, own in self._parts[axis].items() if own == part][:1]
            else:  # a loaded file knows its parts by description alone
                name = describe(part)
                matches = distinct(key[axis] for key, result in self.items() if result.info.get(_KINDS[axis]) == name)
            if len(matches) != 1:
                raise PatchkitError(
                    f"{describe(part)} names no single {_KINDS[axis]} here. Use one of the labels {labels}."
                )
            part = matches[0]
        check_choice(_KINDS[axis], part, labels)
        return part

    def __iter__(self) -> Iterator[MethodLabels]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def summary(self, *, sd: float | None = None, level: float = 0.95) -> Summary:
        """Report what all methods find, where they disagree by more than sampling noise, and why.

        Args:
            sd: As in `Result.detected`, which says what a method finds. 2 gives the rule of Zhang and Nanda.
            level: The confidence of intervals and tests.
        """
        self._check_one_grid()
        if any(result.sides for result in self.values()):
            raise PatchkitError("The report compares sweeps, not contrasts. Read each contrast's detected().")
        return Summary(self._results, sd, level)

    def sel(self, /, **labels: object) -> "Comparison":
        """The same cells or examples of every result; see `Result.sel`."""
        return Comparison({method: result.sel(**labels) for method, result in self.items()}, self._parts)

    def _check_one_grid(self) -> None:
        check_one_grid((str(list(method)), result._labels) for method, result in self.items())

    def _warnings(self) -> list[str]:
        return merged_warnings({method_name(method): result.warnings for method, result in self.items()})

    def plot(self, ax: "Axes | Iterable[Axes] | None" = None, *, vmax: float | None = None, top: int = 20) -> "Figure":
        """Draw a panel per metric with a line per corruption, or a heat map per corruption and metric.

        Args:
            ax: Matplotlib axes to draw on, one per panel.
            vmax: Every metric's scale runs from minus this to this. By default each fits its effects.
            top: As in `Result.plot`.

        Returns:
            The matplotlib figure.
        """
        from patchkit.plotting.panels import plot_comparison

        corruptions = self._in_words(0, part_words.corruption)
        metrics = self._in_words(1, part_words.metric)
        plotted = {(corruptions[c], metrics[m]): result._plotted() for (c, m), result in self.items()}
        return plot_comparison(plotted, self._warnings(), ax, vmax, top)

    def _in_words(self, axis: int, words: Callable[[Info], str]) -> dict[str, str]:
        """For each label of a corruption or a metric. One that was given after the sweep stays as it is."""
        found = {}
        for method, result in self.items():
            label = method[axis]
            info = result._infos[0]
            found[label] = words(info) if label == info["labels"][_KINDS[axis]] else label
        return part_words.told_apart(found)

    def to_pandas(self, *, per_example: bool = False) -> "DataFrame":
        """One DataFrame of all results, with `corruption` and `metric` columns."""
        import pandas

        frames = {key: result.to_pandas(per_example=per_example) for key, result in self.items()}
        frame = pandas.concat(frames, names=_KINDS).reset_index(list(_KINDS)).reset_index(drop=True)
        frame.attrs = {"warnings": self._warnings()}
        return frame

    def to_xarray(self, *, per_example: bool = False) -> "DataArray":
        """One DataArray of all results, with `corruption` and `metric` axes first."""
        import xarray

        self._check_one_grid()
        examples = {repr((r.info.get("kept"), r.prompts, r.meta)) for r in self.values()}
        if per_example and len(examples) > 1:
            raise PatchkitError("These results have different examples, so they share no example axis. Use to_pandas.")
        arrays = [
            [
                self[c, m].to_xarray(per_example=per_example).expand_dims(corruption=[c], metric=[m])
                for m in self.metrics
            ]
            for c in self.corruptions
        ]
        own_coords = ["exact", "numerator", "denominator"] if per_example else ["exact"]
        combined = xarray.combine_nested(arrays, list(_KINDS), coords=own_coords, compat="equals", join="exact")
        return combined.assign_attrs(warnings=self._warnings())

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, atomically. It opens with no model at hand."""
        headers, arrays = storage.join(result._packed() for result in self.values())
        write_file(path, "Comparison", {"labels": self.labels, "results": headers}, arrays)

    @staticmethod
    def load(path: FilePath) -> "Comparison":
        """Open a file that `save` wrote."""
        header, arrays = read_file(path, "Comparison")
        results = starmap(unpack, storage.split(header["results"], arrays))
        return Comparison(dict(zip(map(tuple, header["labels"]), results, strict=True)))

    def _blocks(self) -> Sequence[DisplayBlock]:
        rows = [[*method, *result._peak_in_words()] for method, result in self.items()]
        return [
            "Comparison; summary() says where the methods disagree, and why",
            *distinct(line for result in self.values() for line in result._setting()),
            TextTable([*_KINDS, "largest effect", "at"], rows),
            *self._warnings(),
        ]
