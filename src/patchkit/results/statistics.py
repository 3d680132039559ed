"""The bootstrap over examples, and rank correlation."""

from collections.abc import Iterator
from numbers import Real

import numpy as np
from jaxtyping import Float

from patchkit.errors import PatchkitError

RESAMPLES = 2000
_CELLS_AT_ONCE = 2048
_WEIGHTS_AT_ONCE = 2**22

PerExample = Float[np.ndarray, "example cell"]


def resampled(numerator: PerExample, denominator: PerExample | None, seed: int) -> Float[np.ndarray, "resample cell"]:
    """The effect in each resample. One seed draws the same examples for every result of one size."""
    count = len(numerator)
    if count < 2:
        raise PatchkitError("An interval resamples examples, and this result has one. Sweep at least two.")
    pieces = []
    for weights in _weights(count, seed):
        with np.errstate(divide="ignore", invalid="ignore"):
            pieces.append(weights @ numerator / (count if denominator is None else weights @ denominator))
    return np.nan_to_num(np.concatenate(pieces))


def _weights(count: int, seed: int) -> Iterator[Float[np.ndarray, "resample example"]]:
    rng = np.random.default_rng(seed)
    for rows in np.array_split(np.arange(RESAMPLES), min(RESAMPLES * count // _WEIGHTS_AT_ONCE + 1, RESAMPLES)):
        picks = rng.integers(count, size=(len(rows), count)) + count * np.arange(len(rows))[:, None]
        yield np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)


def bounds(resamples: Float[np.ndarray, "resample *cell"], level: float) -> Float[np.ndarray, "2 *cell"]:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise PatchkitError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return np.quantile(resamples, [(1 - level) / 2, (1 + level) / 2], axis=0)


def interval(
    numerator: PerExample, denominator: PerExample | None, level: float, seed: int
) -> Float[np.ndarray, "2 cell"]:
    pieces = []
    for start in range(0, numerator.shape[1], _CELLS_AT_ONCE):
        cells = slice(start, start + _CELLS_AT_ONCE)
        below = denominator if denominator is None or denominator.shape[1] == 1 else denominator[:, cells]
        pieces.append(bounds(resampled(numerator[:, cells], below, seed), level))
    return np.concatenate(pieces, axis=1)


def standardized(effects: Float[np.ndarray, "*batch cell"]) -> Float[np.ndarray, "*batch cell"]:
    """How many standard deviations each cell lies from the mean of all cells."""
    spread = effects.std(-1, keepdims=True)
    return (effects - effects.mean(-1, keepdims=True)) / np.where(spread > 0, spread, np.inf)


def rank_correlation(first: Float[np.ndarray, " cell"], second: Float[np.ndarray, " cell"]) -> float:
    """Spearman's coefficient; NaN if either side is constant."""
    a, b = standardized(_ranks(first)), standardized(_ranks(second))
    return float((a * b).mean()) if a.any() and b.any() else np.nan


def _ranks(values: Float[np.ndarray, " cell"]) -> Float[np.ndarray, " cell"]:
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]
