"""Checking attribution's estimates against exact patching."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from patchkit.coords import CellIndices, cell_labels
from patchkit.display import number
from patchkit.results.result import Result
from patchkit.results.statistics import rank_correlation


def cells_to_verify(estimates: Result, k: int, seed: int) -> tuple[CellIndices, CellIndices]:
    """The `k` largest estimates, and a sample of as many of the rest."""
    # One order for all results of a comparison, so that their samples mostly coincide.
    shuffled = np.random.default_rng(seed).permutation(estimates.effect.size)
    top = estimates._effects.by_size[:k]
    return top, shuffled[~np.isin(shuffled, top)][:k]


def verified(
    estimates: Result,
    exact: Float[np.ndarray, "part example cell"],
    cells: CellIndices,
    top: CellIndices,
    sample: CellIndices,
) -> Result:
    """The result with the exact values of `cells` written in, and an account of the estimates' errors."""

    def merged(values: np.ndarray, part: int) -> np.ndarray:
        flat = values.reshape(len(values), -1).copy()
        flat[:, cells] = exact[part]
        return flat.reshape(values.shape)

    result = replace(
        estimates,
        coords=estimates._labels,
        numerator=merged(estimates.numerator, 0),
        denominator=None if estimates.denominator is None else merged(estimates.denominator, 1),
        exact=np.isin(np.arange(estimates.effect.size), cells).reshape(estimates.effect.shape),
        estimate=estimates.effect,
        info=estimates.info.copy(),
    )
    guessed = estimates.effect.ravel()
    measured = result.effect.ravel()
    # A sampled cell was missed if it would have ranked in the upper half of the verified top.
    missed = sample[np.abs(measured[sample]) > np.median(np.abs(measured[top]))]
    correlation = rank_correlation(guessed[cells], measured[cells])
    error = float(np.abs(guessed - measured)[cells].max())
    largest = float(np.abs(measured[sample]).max(initial=0))
    unchecked = int((~result.exact).sum())
    verdict = (
        f"Verified the {len(top)} largest estimates and {len(sample)} others: rank correlation "
        f"{correlation:.2f}, largest error {number(error)}."
    )
    if len(missed):
        verdict += (
            f" Attribution missed {len(missed)} large sampled cells, up to {number(largest)}; at that rate about "
            f"{len(missed) / len(sample) * unchecked:.0f} more are among the {unchecked:,} unverified."
        )
    elif unchecked:
        verdict += (
            f" The largest sampled effect is {number(largest)}, so the sample shows nothing large missed; "
            f"it cannot rule out a few such cells among the {unchecked:,} unverified."
        )
    result.info["verification"] = {
        "top": len(top),
        "sampled": len(sample),
        "rank_correlation": None if np.isnan(correlation) else correlation,
        "largest_error": error,
        "largest_sampled": largest,
        "missed": [list(labels) for labels in cell_labels(result._labels, missed)],
        "verdict": verdict,
    }
    return result
