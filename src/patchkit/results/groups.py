"""A result, split by a column of its examples' meta."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from patchkit.display import DisplayBlock, Displayed, TextTable, UnknownKeyError, merged_warnings
from patchkit.plotting.plotted import Plotted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class _Showable(Protocol):
    """A `Result`, which makes its groups and so cannot be imported here."""

    @property
    def warnings(self) -> list[str]: ...
    def _counted(self) -> str: ...
    def _peak_in_words(self) -> list[str]: ...
    def _plotted(self, grouped_by: str) -> Plotted: ...


_Group = TypeVar("_Group", bound=_Showable)


class Groups(Displayed, Mapping[Hashable, _Group]):
    """What `Result.groupby` returns: a mapping from each value of the column to the `Result` of those examples."""

    def __init__(self, column: str, results: dict[Hashable, _Group]) -> None:
        self._column = column
        self._results = results

    def __getitem__(self, value: Hashable) -> _Group:
        if value not in self._results:
            raise UnknownKeyError(f"No kept example has {self._column} = {value!r}. Choose from: {list(self)}.")
        return self._results[value]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def plot(self, ax: "Axes | Iterable[Axes] | None" = None, *, vmax: float | None = None, top: int = 20) -> "Figure":
        """Draw a line for each group, or a heat map for each on one scale. The arguments are those of `Result.plot`."""
        from patchkit.plotting.panels import plot_on_one_scale
        from patchkit.plotting.series import Series

        groups: Series = {f"{value} ({own._counted()})": own._plotted(self._column) for value, own in self.items()}
        return plot_on_one_scale(groups, self._warnings(), ax, vmax, top, grouped_by=self._column)

    def _warnings(self) -> list[str]:
        return merged_warnings({f"{self._column} = {value}": result.warnings for value, result in self.items()})

    def _blocks(self) -> Sequence[DisplayBlock]:
        rows = [[str(value), result._counted(), *result._peak_in_words()] for value, result in self.items()]
        return [TextTable([self._column, "of", "largest effect", "at"], rows), *self._warnings()]
