"""Sampling error of means over examples, and of what is computed from them. scipy is imported on first use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from jaxtyping import Float, Int

from patchkit.errors import PatchkitError

CellValues = Float[np.ndarray, " cell"]
Bounds = tuple[float, float]

# A few examples often carry an effect, and a small sample that missed them looks both weak and steady.
# This is about the skewness of the large cells of IOI under Probability and KLDivergence.
_UNSEEN_SKEWNESS = 3


@dataclass(frozen=True)
class Estimate:
    """A value for each cell, with its sampling error. Arithmetic carries the error along, to first order.

    Attributes:
        deviations: Each example's part in the error, scaled so that their squares sum to its variance.
        count: The number of examples that the error is judged from.
    """

    value: CellValues
    deviations: Float[np.ndarray, "example cell"]
    count: int

    @staticmethod
    def mean(values: Float[np.ndarray, "example cell"]) -> "Estimate":
        count = len(values)
        mean = values.mean(0)
        return Estimate(mean, (values - mean) / np.sqrt(count * max(count - 1, 1)), count)

    @staticmethod
    def weighted_mean(values: Float[np.ndarray, "example cell"], weights: Int[np.ndarray, " example"]) -> "Estimate":
        shares = weights / weights.sum()
        mean = shares @ values
        # A heavy example draws the mean towards itself, and so hides some of its deviation.
        scale = shares / np.sqrt(1 - shares) if len(shares) > 1 else shares
        return Estimate(mean, (values - mean) * scale[:, None], len(values))

    @property
    def error(self) -> CellValues:
        """The standard error."""
        return np.linalg.norm(self.deviations, axis=0)

    def margin(self, level: float, tests: int = 1) -> CellValues:
        """How far chance moves the value, in any one of `tests` tests (Student's t, Bonferroni's correction)."""
        if self.count < 2:
            return np.full_like(self.value, np.inf)
        return _critical_t(level, self.count, tests) * self.error

    def margin_of_length(self, level: float) -> float:
        """How long chance makes all values as one vector. Errors in many directions even out (Box's F test)."""
        from scipy.special import fdtri

        if self.count < 2:
            return np.inf
        variances = np.linalg.svd(self.deviations, compute_uv=False) ** 2
        if not variances.any():
            return 0
        directions = variances.sum() ** 2 / np.square(variances).sum()
        return float(np.sqrt(fdtri(directions, directions * (self.count - 1), level) * variances.sum()))

    def margin_despite_skew(self, level: float, tests: int) -> CellValues:
        """The margin towards zero, if a long tail on that side is more skewed than the sample shows."""
        if self.count < 2:
            return self.margin(level)
        t = _critical_t(level, self.count, tests)
        skewness = _UNSEEN_SKEWNESS / np.sqrt(self.count) - np.sign(self.value) * _skewness(self)
        return (t + _cornish_fisher(np.maximum(skewness, 0), t)) * self.error

    def __abs__(self) -> "Estimate":
        return Estimate(np.abs(self.value), np.sign(self.value) * self.deviations, self.count)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.deviations - other.deviations, self.count)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        ratio = self.value / other.value
        return Estimate(ratio, (self.deviations - ratio * other.deviations) / other.value, self.count)


class Pairing:
    """Two results' examples: paired where they have the same prompts, in any order, and otherwise independent."""

    def __init__(self, first: Sequence[str], second: Sequence[str], *, pooled: bool = False) -> None:
        self.paired = not pooled and sorted(first) == sorted(second)
        self._orders = [sorted(range(len(prompts)), key=prompts.__getitem__) for prompts in (first, second)]

    def join(self, first: Estimate, second: Estimate) -> tuple[Estimate, Estimate]:
        """Both estimates over one list of examples, ready for arithmetic."""
        if self.paired:
            ours = first.deviations[self._orders[0]]
            theirs = second.deviations[self._orders[1]]
        else:  # an example has no part in the other result's error
            ours = np.pad(first.deviations, [(0, len(second.deviations)), (0, 0)])
            theirs = np.pad(second.deviations, [(len(first.deviations), 0), (0, 0)])
        count = min(first.count, second.count)
        return replace(first, deviations=ours, count=count), replace(second, deviations=theirs, count=count)


def ratio_interval(above: Estimate, below: Estimate, level: float) -> Float[np.ndarray, "2 cell"]:
    """Fieller's interval, widened for skew. It is Student's where `below` is constant, and unbounded if it may be 0."""
    ratio = above / below
    t = _critical_t(level, ratio.count)
    # A shift s from the ratio is plausible if |s| <= t * error(ratio - s * below / below.value): a quadratic in s.
    relative = below.deviations / below.value
    leading = 1 - t**2 * (relative**2).sum(0)
    linear = t**2 * (ratio.deviations * relative).sum(0)
    bounded = leading > 0
    leading = np.where(bounded, leading, 1)
    root = np.sqrt(linear**2 + leading * (t * ratio.error) ** 2)
    shifts = np.array([-root - linear, root - linear]) / leading + _room_for_skew(ratio, t)
    return np.where(bounded, ratio.value + shifts, [[-np.inf], [np.inf]])


def bounded_interval(mean: Estimate, bounds: Bounds, level: float, tests: int = 1) -> Float[np.ndarray, "2 cell"]:
    """The interval of Agresti and Coull, which adds a few examples at each bound, so that none has zero width."""
    from scipy.special import ndtri

    z = -float(ndtri((1 - level) / 2 / tests))
    least, greatest = bounds
    total = mean.count + z**2
    centre = (mean.count * mean.value + z**2 * (least + greatest) / 2) / total
    seen = mean.count * ((mean.count - 1) * mean.error**2 + (mean.value - centre) ** 2)
    added = z**2 * ((least - centre) ** 2 + (greatest - centre) ** 2) / 2
    margin = z * np.sqrt(seen + added) / total
    return np.clip([centre - margin, centre + margin], least, greatest)


def _room_for_skew(estimate: Estimate, t: float) -> Float[np.ndarray, "2 cell"]:
    """Added only on the side of a long tail, seen or likely."""
    sides = np.array([[-1], [1]])
    likely = np.where(sides * estimate.value > 0, _UNSEEN_SKEWNESS / np.sqrt(estimate.count), 0)
    return sides * estimate.error * _cornish_fisher(np.maximum(sides * _skewness(estimate), likely), t)


def _skewness(estimate: Estimate) -> CellValues:
    """Of the estimate, which is less skewed than its examples."""
    error = estimate.error
    scaled = estimate.deviations / np.where(error > 0, error, 1)
    return np.einsum("ec,ec,ec->c", scaled, scaled, scaled)


def _cornish_fisher(skewness: Float[np.ndarray, "*shape"], t: float) -> Float[np.ndarray, "*shape"]:
    """What skew adds to a critical value of Student's t. The expansion runs away on two or three examples."""
    return np.minimum(skewness * (2 * t**2 + 1) / 6, 2 * t)


def _critical_t(level: float, count: int, tests: int = 1) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(count - 1, (1 - level) / 2 / tests))


def check_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise PatchkitError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")


def cosine(first: CellValues, second: CellValues) -> float:
    """Cosine similarity; NaN if either side is zero."""
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / lengths) if lengths else np.nan


def rank_correlation(first: CellValues, second: CellValues) -> float:
    """Spearman's coefficient; NaN if either side is constant."""
    from scipy.stats import spearmanr

    return float(spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else np.nan
