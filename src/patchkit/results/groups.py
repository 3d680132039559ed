"""A result, split by a column of its examples' meta."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from patchkit.display import DisplayBlock, Displayed, TextTable, UnknownKeyError, merged_warnings, number
from patchkit.results.record import AnyRecord
from patchkit.results.words.titles import counted


class Groups(Displayed, Mapping[Any, AnyRecord]):
    """What `Result.groupby` returns: a mapping from each value of the column to the `Result` of those examples."""

    def __init__(self, column: str, results: Mapping[Any, AnyRecord]) -> None:
        self._column, self._results = column, dict(results)

    def __getitem__(self, value: Any) -> AnyRecord:
        if value not in self._results:
            raise UnknownKeyError(f"No kept example has {self._column} = {value!r}. Choose from: {list(self)}.")
        return self._results[value]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def plot(self, ax: Any = None, *, vmax: float | None = None, top: int = 20) -> Any:
        """Draw a line for each group, or a heat map for each on one scale. The arguments are those of `Result.plot`."""
        from patchkit.plotting.panels import plot_groups

        return plot_groups(self._column, self._results, self._warnings(), ax, vmax, top)

    def _warnings(self) -> list[str]:
        return merged_warnings({f"{self._column} = {value}": result.warnings for value, result in self.items()})

    def _blocks(self) -> Sequence[DisplayBlock]:
        rows = []
        for value, result in self.items():
            (cell,) = result._effects.peak
            mark = "" if result.exact.flat[cell] else " (estimate)"
            rows.append([str(value), counted(result), number(result.effect.flat[cell]) + mark, result._name(cell)])
        return [TextTable([self._column, "of", "largest effect", "at"], rows), *self._warnings()]
