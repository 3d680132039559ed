"""A result's numbers without its labels, worked through a chunk of cells at a time, since a grid can be huge."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from patchkit.coords import CellIndices, largest_first
from patchkit.results.sampling import Sampling
from patchkit.results.scales import Scale
from patchkit.results.statistics import CellValues, Estimate, Pairing, bounded_interval, ratio_interval

ExampleValues = Float[np.ndarray, "example cell"]

_VALUES_AT_ONCE = 2**18
_ROUNDING = 1e-4  # of the peak


class Effects:
    """Every effect as a mean numerator over a mean denominator, which is 1 for a metric that is no `Ratio`.

    Attributes:
        count: The number of independent samples that sampling error is judged from.
        examples: The number of distinct examples, which is larger where each row pools a batch of them.
    """

    may_go_untested = True

    def __init__(
        self,
        numerator: Float[np.ndarray, "example *grid"],
        denominator: Float[np.ndarray, "example *grid"] | None,
        sampling: Sampling,
        scale: Scale,
    ) -> None:
        self.sampling = sampling
        self.scale = scale
        self.count = sampling.count
        self.examples = sampling.examples
        self.rows = len(numerator)
        self._above = numerator.reshape(self.rows, -1)
        self.is_ratio = denominator is not None
        below = np.ones(1) if denominator is None else compact(denominator)
        if below.size == len(below):
            self._below = np.broadcast_to(below.reshape(-1, 1), (self.rows, 1)).astype(float)
        else:
            self._below = np.broadcast_to(below, numerator.shape).reshape(self._above.shape)
        self.cells: CellIndices = np.arange(self._above.shape[1])
        self.has_one_denominator = bool((self._below.min(1) == self._below.max(1)).all())

    def numerators(self, cells: CellIndices) -> ExampleValues:
        return self._above.take(cells, axis=1).astype(float, copy=False)

    def denominators(self, cells: CellIndices) -> ExampleValues:
        """One column, if all cells share it."""
        return self._below[:, :1] if self.has_one_denominator else self._below.take(cells, axis=1)

    def per_example(self, cells: CellIndices) -> ExampleValues:
        return self.numerators(cells) / self._mean_denominators[cells]

    @cached_property
    def _mean_denominators(self) -> CellValues:
        return np.broadcast_to(self._below.mean(0), self.cells.shape)

    @property
    def distinct_denominators(self) -> CellIndices:
        """Enough cells to see every denominator."""
        return self.cells[:1] if self.has_one_denominator else self.cells

    def chunks(self, cells: CellIndices | None = None) -> list[CellIndices]:
        cells = self.cells if cells is None else cells
        return np.array_split(cells, 1 + min(len(cells), len(cells) * self.rows // _VALUES_AT_ONCE))

    def in_chunks(self, function: Callable[[CellIndices], np.ndarray], cells: CellIndices | None = None) -> np.ndarray:
        """Apply a function whose output has cells along its last axis."""
        return np.concatenate([function(chunk) for chunk in self.chunks(cells)], axis=-1)

    @cached_property
    def values(self) -> CellValues:
        return self.in_chunks(lambda cells: self.per_example(cells).mean(0))

    @cached_property
    def by_size(self) -> CellIndices:
        return largest_first(np.abs(self.values))

    @property
    def peak(self) -> CellIndices:
        """The one cell with the largest effect, positive or negative."""
        return self.by_size[:1]

    def parts(self, cells: CellIndices) -> tuple[Estimate, Estimate]:
        return self.sampling.mean(self.numerators(cells)), self.mean_denominator(cells)

    def mean_denominator(self, cells: CellIndices) -> Estimate:
        if not self.is_ratio:
            return Estimate(np.ones(1), np.zeros((len(self.sampling.first_rows), 1)), self.count)
        return self.sampling.mean(self.denominators(cells))

    def estimate(self, cells: CellIndices) -> Estimate:
        above, below = self.parts(cells)
        return above / below

    def jackknifed(self, cells: CellIndices) -> Estimate:
        """The estimate, with the error that leaving out one example at a time gives.

        An example with a large denominator draws the ratio towards itself, and so hides its own deviation.
        """
        estimate = self.estimate(cells)
        below = self.sampling.totals(self.denominators(cells))
        share_of_others = np.maximum(1 - below / below.sum(0), 1 / self.count)
        return replace(estimate, deviations=estimate.deviations * (1 - 1 / self.count) / share_of_others)

    def clearly_not_zero(self, cells: CellIndices, level: float) -> Bool[np.ndarray, " cell"]:
        """A test that allows for the number of cells in the grid, and for rounding."""
        # A ratio is zero exactly where its numerator is.
        numerator, _ = self.parts(cells)
        tests = len(self.cells)
        if self.scale.bounds:
            low, high = bounded_interval(numerator, self.scale.bounds, level, tests)
            return ((low > 0) | (high < 0)) & (numerator.value != 0) & (self.count > 1)
        margin = numerator.margin_despite_skew if self.scale.may_be_skewed else numerator.margin
        return np.abs(numerator.value) > np.maximum(margin(level, tests), self.scale.rounding)

    @cached_property
    def rounding(self) -> CellValues:
        """How large an effect rounding alone can make."""
        return self.scale.rounding / np.abs(self._mean_denominators)

    def interval(self, level: float, cells: CellIndices | None = None) -> Float[np.ndarray, "2 cell"]:
        if bounds := self.scale.bounds:
            return self.in_chunks(lambda chunk: bounded_interval(self.estimate(chunk), bounds, level), cells)
        return self.in_chunks(lambda chunk: ratio_interval(*self.parts(chunk), level), cells)


class Difference(Effects):
    """One result's effects minus another's."""

    may_go_untested = False  # among a few examples, some difference always has a consistent sign

    def __init__(self, first: Effects, second: Effects, pairing: Pairing) -> None:
        super().__init__((first.values - second.values)[None], None, Sampling(1), _scale_of_difference(first, second))
        self._sides = (first, second)
        self._pairing = pairing
        self.count = min(first.count, second.count)
        self.examples = min(first.examples, second.examples)

    def chunks(self, cells: CellIndices | None = None) -> list[CellIndices]:
        return max(self._sides, key=lambda side: side.rows).chunks(cells)

    @cached_property
    def _effective_count(self) -> int:
        """A ratio weighs its examples by their denominators, and uneven weights count as fewer examples (Kish)."""
        weights = [np.abs(side.sampling.totals(side.denominators(side.peak))) for side in self._sides]
        fewest = min(round(own.sum() ** 2 / np.square(own).sum()) for own in weights)
        return min(self.count, max(fewest, 2))

    def estimate(self, cells: CellIndices) -> Estimate:
        first, second = (side.jackknifed(cells) for side in self._sides)
        ours, theirs = self._pairing.join(first, second)
        difference = replace(ours - theirs, count=self._effective_count)
        if self._pairing.paired or self.count < 2:
            return difference
        # A small sample that missed the few examples which carry an effect looks weak and steady, and Welch's error
        # believes it. The pooled error lends it the spread of the larger sample.
        sizes = np.array([[side.examples] for side in self._sides])
        variances = np.array([first.error, second.error]) ** 2 * sizes
        pooled = np.sqrt(((sizes - 1) * variances).sum(0) / (sizes - 1).sum() * (1 / sizes).sum())
        welch = difference.error
        widening = np.maximum(pooled / np.where(welch > 0, welch, 1), 1)
        return replace(difference, deviations=difference.deviations * widening)

    def parts(self, cells: CellIndices) -> tuple[Estimate, Estimate]:
        return self.estimate(cells), Estimate(np.ones(1), np.zeros((1, 1)), self.count)

    def _is_bounded(self, cells: CellIndices, level: float) -> Bool[np.ndarray, " cell"]:
        """Whether neither side's denominator may be zero."""
        first, second = (side.mean_denominator(cells) for side in self._sides)
        bounded = (np.abs(first.value) > first.margin(level)) & (np.abs(second.value) > second.margin(level))
        return np.broadcast_to(bounded, cells.shape)

    def clearly_not_zero(self, cells: CellIndices, level: float) -> Bool[np.ndarray, " cell"]:
        return super().clearly_not_zero(cells, level) & self._is_bounded(cells, level)

    def interval(self, level: float, cells: CellIndices | None = None) -> Float[np.ndarray, "2 cell"]:
        bounded = self.in_chunks(lambda chunk: self._is_bounded(chunk, level), cells)
        return np.where(bounded, super().interval(level, cells), [[-np.inf], [np.inf]])


def _scale_of_difference(first: Effects, second: Effects) -> Scale:
    # Two runs of one sweep differ by rounding, and steadily.
    rounding = max(max(_ROUNDING * np.abs(side.values).max(), side.rounding.min()) for side in (first, second))
    ours = first.scale.bounds
    theirs = second.scale.bounds
    bounds = (ours[0] - theirs[1], ours[1] - theirs[0]) if ours and theirs else None
    return Scale(rounding=float(rounding), may_be_skewed=False, bounds=bounds)


def compact(values: np.ndarray) -> np.ndarray:
    """A broadcast view with each of its repeated axes cut to one entry."""
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]
