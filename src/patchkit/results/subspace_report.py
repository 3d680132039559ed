"""What `check_directions` gives: each subspace's effect beside that of the whole activation, and of a random one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from patchkit.coords import CellKey, cell_labels
from patchkit.display import DisplayBlock, Displayed, TextTable, number, quantified, quoted
from patchkit.results.findings import LEAST_SHARE_OF_PEAK, find
from patchkit.results.result import Result, contrast
from patchkit.results.statistics import bounded_interval, ratio_interval
from patchkit.results.subspaces import Subspaces
from patchkit.results.words import directions as words
from patchkit.results.words import paragraph, parts, titles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from patchkit.plotting.series import Series

CellMask = Bool[np.ndarray, " cell"]

SWAPS = "subspace", "whole", "random"
_LEVEL = 0.95
_CARRIED_SHARE = 0.7, 1.3
_MOST_ROWS = 24


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SubspaceReport(Displayed):
    """Whether the model uses some subspaces. Print it, or read its lists of cells."""

    _subspaces: Subspaces
    _swaps: Result  # with a first axis of SWAPS
    _classified: Bool[np.ndarray, "example cell"] | None  # whether an example's class was read rightly
    _larger_class: float  # its share of the examples
    _seen: int  # examples that were trained on

    @cached_property
    def subspace(self) -> Result:
        """The effect of swapping each cell's subspace."""
        return self._swaps.sel(swap="subspace")

    @cached_property
    def whole(self) -> Result:
        """That of swapping its whole activation, on the same examples."""
        return self._swaps.sel(swap="whole")

    @cached_property
    def random(self) -> Result:
        """That of swapping a random subspace of the same rank."""
        return self._swaps.sel(swap="random")

    @property
    def carries(self) -> list[CellKey]:
        """The cells where the whole is detected, and the interval of the subspace's share lies within 0.7 to 1.3."""
        return self._keys(self._carries)

    @property
    def exceeds(self) -> list[CellKey]:
        """The other cells where the subspace is detected, and its paired contrast with the whole shows it larger."""
        return self._keys(self._exceeds)

    @property
    def falls_short(self) -> list[CellKey]:
        """The other cells where the whole is detected, and the interval of the subspace's share lies below 0.7."""
        return self._keys(self._falls_short)

    @property
    def readable_but_unused(self) -> list[CellKey]:
        """The cells whose accuracy clearly beats the larger class's share, though the subspace has no effect.

        That is, its interval lies within a tenth of the whole's detected peak, or the whole's within rounding.
        """
        return self._keys(self._unused)

    @cached_property
    def accuracy(self) -> Float[np.ndarray, "*grid"] | None:
        """With `by`, how often each subspace gives the class of these examples, by a line fitted in training."""
        return None if self._classified is None else self._classified.mean(0).reshape(self.whole.effect.shape)

    def _keys(self, chosen: CellMask) -> list[CellKey]:
        return [self._subspaces._places.keys[cell] for cell in np.flatnonzero(chosen)]

    @cached_property
    def _whole_detected(self) -> CellMask:
        return _detected(self.whole)

    @cached_property
    def _subspace_detected(self) -> CellMask:
        return _detected(self.subspace)

    @cached_property
    def _shares(self) -> Float[np.ndarray, "3 cell"]:
        """The subspace's effect over the whole's, and the ends of its interval. NaN where the whole is not detected."""
        cells = np.flatnonzero(self._whole_detected)
        part = self.subspace._effects.estimate(cells)
        whole = self.whole._effects.estimate(cells)
        shares = np.full((3, len(self._whole_detected)), np.nan)
        shares[0, cells] = part.value / whole.value
        shares[1:, cells] = ratio_interval(part, whole, _LEVEL) if whole.count > 1 else [[-np.inf], [np.inf]]
        if self.whole._effects.scale.bounds:  # a few counts that all agree show no error, though they have one
            ends = 1 + self._excess._effects.interval(_LEVEL)[:, cells] / whole.value
            shares[1, cells] = np.minimum(shares[1, cells], ends.min(0))
            shares[2, cells] = np.maximum(shares[2, cells], ends.max(0))
        return shares

    @cached_property
    def _excess(self) -> Result:
        return contrast(self.subspace, self.whole)

    @cached_property
    def _carries(self) -> CellMask:
        _, low, high = self._shares
        return (low >= _CARRIED_SHARE[0]) & (high <= _CARRIED_SHARE[1])

    @cached_property
    def _exceeds(self) -> CellMask:
        is_larger = (np.abs(self.subspace.effect) > np.abs(self.whole.effect)).ravel()
        return _detected(self._excess) & is_larger & self._subspace_detected & ~self._carries

    @property
    def _falls_short(self) -> CellMask:
        return (self._shares[2] < _CARRIED_SHARE[0]) & ~self._exceeds

    @property
    def _unclear(self) -> CellMask:
        return self._whole_detected & ~(self._carries | self._exceeds | self._falls_short)

    @cached_property
    def _readable(self) -> CellMask:
        if self._classified is None:
            return np.zeros_like(self._carries)
        accuracy = self.whole._effects.sampling.mean(self._classified.astype(float))
        low, _ = bounded_interval(accuracy, (0, 1), _LEVEL, tests=len(accuracy.value))
        return low > self._larger_class

    @cached_property
    def _unused(self) -> CellMask:
        """That the subspace is not detected would not do: it may only show that the examples are few."""
        part = self.subspace._effects
        whole = self.whole._effects
        if whole.count < 2:
            return np.zeros_like(self._carries)
        peak = np.abs(whole.values[self._whole_detected]).max(initial=0)
        is_small = np.abs(part.interval(_LEVEL)).max(0) < LEAST_SHARE_OF_PEAK * peak
        whole_does_nothing = np.abs(whole.interval(_LEVEL)).max(0) <= whole.rounding
        return self._readable & (is_small | whole_does_nothing) & ~(self._carries | self._unclear)

    @property
    def _verdicts(self) -> list[str]:
        masks = {
            "carries": self._carries,
            "exceeds": self._exceeds,
            "falls short": self._falls_short,
            "unclear": self._unclear,
            "readable but unused": self._unused,
        }
        return ["; ".join(name for name in masks if masks[name][cell]) for cell in range(len(self._carries))]

    @property
    def warnings(self) -> list[str]:
        """What a reader must know before trusting the report."""
        warnings = [*self._subspaces.warnings, *self.whole.warnings]
        if self._seen:
            warnings.append(
                f"{self._seen:,} of these {len(self.whole.prompts):,} examples were used to find the directions, as "
                "they stand or reversed, which flatters them. Check them on others."
            )
        if self._subspaces.origin.given and not self.whole.info.get("given"):
            warnings.append("The directions were found under given= patches, and this check has none.")
        by = self._subspaces.search.by
        if by is not None and self._classified is None:
            warnings.append(
                f"These examples have no {quoted(by)} in their meta, so it is unknown where it is readable."
            )
        return list(dict.fromkeys(warnings))

    def _findings(self) -> Iterator[str]:
        def counted(chosen: CellMask) -> str:
            cells = np.flatnonzero(chosen).tolist()
            return f"{quantified(len(cells), 'cell')}: {words.cells(self._subspaces._places, cells)}"

        if not self._whole_detected.any():
            yield "The whole activation has no clear effect in any cell, so there is none for a subspace to carry."
        elif self._carries.any():
            yield f"The subspace carries the effect in {counted(self._carries)}."
        else:
            yield "The subspace clearly carries the effect in no cell."
        if self._exceeds.any():
            yield (
                f"It exceeds the whole activation in {counted(self._exceeds)}. There the swap does something that the "
                "model's own activation does not, so its effect is no evidence of what the model uses."
            )
        if self._falls_short.any():
            yield f"It falls short of the whole in {counted(self._falls_short)}."
        if self._unclear.any():
            yield f"Its share of the whole is unclear in {counted(self._unclear)}."
        if self._unused.any():
            yield f"The class is readable but unused in {counted(self._unused)}."
        if not self._whole_detected.any() and (undecided := self._readable & ~self._unused).any():
            yield f"The class is readable, and these examples do not show whether it is used, in {counted(undecided)}."

    def _columns(self) -> dict[str, np.ndarray]:
        effects = {name: getattr(self, name).effect.ravel() for name in ("whole", "subspace", "random")}
        return effects if self.accuracy is None else effects | {"accuracy": self.accuracy.ravel()}

    def _table(self) -> Iterator[DisplayBlock]:
        """Of the cells with a verdict and the largest effects, in the grid's order."""
        verdicts = self._verdicts
        columns = self._columns()
        size = np.maximum(np.abs(columns["whole"]), np.abs(columns["subspace"]))
        judged = [cell for cell in np.argsort(-size, kind="stable").tolist() if verdicts[cell]]
        cells = np.sort(np.array(judged[:_MOST_ROWS], dtype=int))
        rows = []
        for cell, labels in zip(cells, cell_labels(self.whole.coords, cells), strict=True):
            share, low, high = self._shares[:, cell]
            interval = f"{share:.2f} ({low:.2f} to {high:.2f})" if self._whole_detected[cell] else ""
            rows.append([*map(str, labels), *(number(own[cell]) for own in columns.values()), interval, verdicts[cell]])
        if rows:
            yield TextTable([*self.whole.dims, *columns, "share of the whole", "verdict"], rows)
        if len(judged) > _MOST_ROWS:
            yield f"And {len(judged) - _MOST_ROWS:,} cells with smaller effects, which to_pandas() lists."

    def _blocks(self) -> Sequence[DisplayBlock]:
        info = self.whole.info
        return [
            self._subspaces._heading(),
            f"Effects are {titles.quantity(info)} under {parts.corruption(info)}, on {titles.counted(info)}.",
            *self._findings(),
            *self._subspaces._on_empty_cells(),
            *self._table(),
            *find(self.whole._effects, None).caveats,
            *(f"Warning: {warning}" for warning in self.warnings),
        ]

    def to_pandas(self) -> "DataFrame":
        """A row for each cell: its three effects, any accuracy, the subspace's share of the whole, and the verdict."""
        import pandas

        labels = cell_labels(self.whole.coords, self.whole._effects.cells)
        shares = dict(zip(("share", "share_low", "share_high"), self._shares, strict=True))
        return pandas.DataFrame(labels, columns=self.whole.dims).assign(
            **self._columns(), **shares, verdict=self._verdicts
        )

    def plot(self, ax: "Axes | Iterable[Axes] | None" = None, *, vmax: float | None = None) -> "Figure":
        """Draw the three effects on one scale: as lines over the layers, or with a position axis as three maps."""
        from patchkit.plotting.panels import plot_on_one_scale

        results = {"subspace": self.subspace, "whole activation": self.whole, "random subspace": self.random}
        subject = [self._subspaces._heading()]
        least = LEAST_SHARE_OF_PEAK * np.abs(self._swaps.effect).max()
        shown: Series = {
            label: replace(result._plotted(), subjects=subject, is_large=np.abs(result.effect) >= least)
            for label, result in results.items()
        }
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return plot_on_one_scale(shown, warnings, ax, vmax, self.whole.effect.size)

    def methods(self) -> str:
        """The methods paragraph of a paper: how the subspaces were found, and how they were checked."""
        info = self.whole.info
        low, high = _CARRIED_SHARE
        sentences = [
            *self._subspaces._sentences(),
            "We then compared the swap of each subspace with those of the whole activation and of a random subspace of "
            "the same rank.",
            *self._swaps._sentences(),
            *paragraph.intervals(info, self.whole._effects),
            "We say that a subspace carries the effect where the whole activation's is clearly not zero and at least a "
            f"tenth of its peak, and Fieller's 95% interval of their ratio lies within {low} to {high}; and that it "
            "exceeds it where their paired difference passes the same test.",
        ]
        if self._classified is not None:
            sentences.append(
                "We call the class readable but unused where the 95% interval of the subspace's effect lies within a "
                "tenth of the whole's detected peak, or the whole's within rounding, while a least-squares classifier "
                "in the subspace, fitted on the training examples, clearly beats the larger class "
                f"({self._larger_class:.0%} of the examples)."
            )
        return " ".join([*sentences, *paragraph.closing([info], self.warnings)])


def _detected(result: Result) -> CellMask:
    return find(result._effects, None).signs != 0
