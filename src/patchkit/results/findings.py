"""The two rules for which cells a result finds."""

from abc import ABC, abstractmethod
from functools import cached_property
from numbers import Real

import numpy as np
from jaxtyping import Bool, Float

from patchkit.coords import CellIndices
from patchkit.errors import PatchkitError
from patchkit.results.effects import Effects
from patchkit.results.statistics import CellValues, Estimate

_FEWEST_TO_TEST = 20
LEAST_SHARE_OF_PEAK = 0.1
_LEAST_SHARE_WITH_ONE_SIGN = 0.8


class Findings(ABC):
    """What one result finds. A rule scores each cell on a scale that all metrics share.

    Attributes:
        scores: Each cell's score.
        signs: +1 or −1 for a cell that is found, otherwise 0.
        least_harm: How far below zero an effect must lie to be found.
        criterion: What a found cell does, to end the sentence "No component ...".
        caveats: What a reader must know of how the cells were found.
    """

    scores: CellValues
    signs: CellValues
    least_harm: float
    criterion: str
    caveats: tuple[str, ...] = ()

    def __init__(self, effects: Effects, level: float) -> None:
        self.effects = effects
        self._level = level

    @abstractmethod
    def estimate(self, cells: CellIndices) -> Estimate:
        """The scores of these cells, with their sampling error."""

    def clearly_not_zero(self, cells: CellIndices) -> Bool[np.ndarray, " cell"]:
        return self.effects.clearly_not_zero(cells, self._level)


class ClearAndLarge(Findings):
    """Cells that are clearly not zero and at least a tenth of the peak. A score is a share of the peak."""

    criterion = "has a clear effect of at least a tenth of the peak"

    def __init__(self, effects: Effects, level: float) -> None:
        super().__init__(effects, level)
        peak = float(np.abs(effects.values).max())
        self.scores = effects.values / (peak or 1)
        self.least_harm = LEAST_SHARE_OF_PEAK * peak
        beyond_rounding = np.abs(effects.values) > effects.rounding
        large = np.flatnonzero((np.abs(self.scores) >= LEAST_SHARE_OF_PEAK) & beyond_rounding)
        found = effects.in_chunks(self.clearly_not_zero, large)
        if effects.examples < _FEWEST_TO_TEST and effects.may_go_untested:
            found |= effects.in_chunks(self._has_one_sign, large)
            self.caveats = (
                f"Untested: with fewer than {_FEWEST_TO_TEST} examples, cells are found by their size and a "
                "consistent sign.",
            )
        elif effects.count < 2:
            self.caveats = ("With one example, sampling noise cannot be judged.",)
        if peak and not beyond_rounding.any():
            self.caveats += ("No effect is larger than rounding could make it.",)
        self.signs = np.zeros_like(self.scores)
        self.signs[large] = np.where(found, np.sign(self.scores[large]), 0)

    def _has_one_sign(self, cells: CellIndices) -> Bool[np.ndarray, " cell"]:
        """Among the examples that the patch moves at all."""
        effects = self.effects.sampling.of_examples(self.effects.per_example(cells))
        along_the_mean = effects * np.sign(self.scores[cells])
        return (along_the_mean > 0).sum(0) / (along_the_mean != 0).sum(0) >= _LEAST_SHARE_WITH_ONE_SIGN

    def estimate(self, cells: CellIndices) -> Estimate:
        return self.effects.estimate(cells) / abs(self.effects.estimate(self.effects.peak))


class FarFromTheMean(Findings):
    """The rule of Zhang and Nanda. A score is the distance from the mean of all cells, in standard deviations."""

    def __init__(self, effects: Effects, level: float, sd: float) -> None:
        super().__init__(effects, level)
        self._mean = effects.values.mean()
        self._spread = effects.values.std()
        self.scores = (effects.values - self._mean) / (self._spread or np.inf)
        beyond_rounding = np.abs(effects.values - self._mean) > effects.rounding
        self.signs = np.where((np.abs(self.scores) > sd) & beyond_rounding, np.sign(self.scores), 0)
        self.least_harm = sd * self._spread - self._mean
        self.criterion = f"lies {sd} standard deviations from the mean"

    def estimate(self, cells: CellIndices) -> Estimate:
        mean, spread = self._moments
        return (self.effects.estimate(cells) - mean) / spread

    @cached_property
    def _moments(self) -> tuple[Estimate, Estimate]:
        """The mean and the standard deviation of all cells, which have sampling errors of their own."""
        effects = self.effects

        def moved_by(slopes: CellValues) -> Float[np.ndarray, "example 1"]:
            parts = [effects.estimate(cells).deviations @ slopes[cells] for cells in effects.chunks()]
            return np.sum(parts, axis=0)[:, None] / len(slopes)

        mean = Estimate(np.array([self._mean]), moved_by(np.ones_like(self.scores)), effects.count)
        return mean, Estimate(np.array([self._spread or np.inf]), moved_by(self.scores), effects.count)


def find(effects: Effects, sd: float | None, level: float = 0.95) -> Findings:
    if sd is None:
        return ClearAndLarge(effects, level)
    if not (isinstance(sd, Real) and sd > 0):
        raise PatchkitError(f"sd must be positive, such as 2, not {sd!r}.")
    return FarFromTheMean(effects, level, sd)
