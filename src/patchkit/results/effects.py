"""A result's numbers without its labels, worked through a chunk of cells at a time, since a grid can be huge."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from patchkit.results.statistics import Estimate, PerCell, ratio_interval

Cells = Int[np.ndarray, " cell"]  # indices into the flattened grid
PerExample = Float[np.ndarray, "example cell"]

_VALUES_AT_ONCE = 2**18


class Effects:
    """Every effect as a mean numerator over a mean denominator, which is 1 for a metric that is no `Ratio`."""

    def __init__(
        self, numerator: Float[np.ndarray, "example *grid"], denominator: Float[np.ndarray, "example *grid"] | None
    ) -> None:
        self.count = len(numerator)
        self._above = numerator.reshape(self.count, -1)
        self._below = np.ones((self.count, 1)) if denominator is None else denominator.reshape(self._above.shape)
        self.cells: Cells = np.arange(self._above.shape[1])
        self.has_one_denominator = bool((self._below.min(1) == self._below.max(1)).all())

    def numerators(self, cells: Cells) -> PerExample:
        return self._above.take(cells, axis=1)

    def denominators(self, cells: Cells) -> PerExample:
        """One column, if all cells share it."""
        return self._below[:, :1] if self.has_one_denominator else self._below.take(cells, axis=1)

    def per_example(self, cells: Cells) -> PerExample:
        return self.numerators(cells) / self._mean_denominators[cells]

    @cached_property
    def _mean_denominators(self) -> PerCell:
        return np.broadcast_to(self._below.mean(0), self.cells.shape)

    @property
    def distinct_denominators(self) -> Cells:
        """Enough cells to see every denominator."""
        return self.cells[:1] if self.has_one_denominator else self.cells

    @property
    def divides_by_zero(self) -> bool:
        """Whether some cell's denominators cancel, but for rounding."""
        chunks = map(self.denominators, self.chunks(self.distinct_denominators))
        return any((np.abs(below.mean(0)) <= 1e-6 * np.abs(below).mean(0)).any() for below in chunks)

    def chunks(self, cells: Cells | None = None) -> list[Cells]:
        cells = self.cells if cells is None else cells
        return np.array_split(cells, 1 + min(len(cells), len(cells) * self.count // _VALUES_AT_ONCE))

    def in_chunks(self, function: Callable[[Cells], np.ndarray], cells: Cells | None = None) -> np.ndarray:
        """Apply a function whose output has cells along its last axis."""
        return np.concatenate([function(chunk) for chunk in self.chunks(cells)], axis=-1)

    @cached_property
    def values(self) -> PerCell:
        return self.in_chunks(lambda cells: self.per_example(cells).mean(0))

    @cached_property
    def by_size(self) -> Cells:
        return np.argsort(-np.abs(self.values), kind="stable")

    @property
    def peak(self) -> Cells:
        """The one cell with the largest effect, positive or negative."""
        return self.by_size[:1]

    def parts(self, cells: Cells) -> tuple[Estimate, Estimate]:
        return Estimate.mean(self.numerators(cells)), Estimate.mean(self.denominators(cells))

    def estimate(self, cells: Cells) -> Estimate:
        above, below = self.parts(cells)
        return above / below

    def interval(self, level: float, cells: Cells | None = None) -> Float[np.ndarray, "2 cell"]:
        return self.in_chunks(lambda chunk: ratio_interval(*self.parts(chunk), level), cells)
