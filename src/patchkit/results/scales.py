"""What the statistics may assume of a metric's values."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from patchkit.facts import Info
from patchkit.results.statistics import Bounds

_FLOAT32_ROUNDING = 1e-4  # in logits
_CONTINUOUS = ("logit difference", "probability", "relative probability", "KL divergence")
_DIFFERENCES_OF_COUNTS = ("text score", "accuracy")


@dataclass(frozen=True)
class Scale:
    """The values of one metric in one sweep.

    Attributes:
        rounding: How far from zero rounding alone can put a mean numerator.
        may_be_skewed: Whether a few examples may carry an effect, as they do unless it is in logits.
        bounds: The least and greatest value, if the metric counts successes.
    """

    rounding: float
    may_be_skewed: bool
    bounds: Bounds | None


def scale_of(info: Info, values: Float[np.ndarray, "row *grid"], *, is_ratio: bool) -> Scale:
    quantity = info["metric_traits"]["quantity"]
    may_count = not (is_ratio or quantity in _CONTINUOUS or info.get("pooled"))
    bounds = _bounds_of_counts(values, info["draws"]) if may_count else None
    if bounds and quantity in _DIFFERENCES_OF_COUNTS:  # a few flips one way do not rule out flips the other way
        bounds = -1.0, 1.0
    return Scale(rounding=_rounding(info), may_be_skewed=quantity != "logit difference", bounds=bounds)


def _rounding(info: Info) -> float:
    if "generation" in info:  # rounding flips a token now and then, which is noise like any other
        return 0.0
    # What the audit saw is the error of one run, which averages out over examples.
    in_logits = max(_FLOAT32_ROUNDING, info.get("rounding_error", 0) / info["examples_kept"] ** 0.5)
    if info["metric_traits"]["quantity"] in ("logit difference", "relative probability"):
        return float(in_logits)
    # A probability errs in proportion to itself. For other metrics that is the smaller guess, which hides less.
    is_in_clean_run = info["direction"] == "noise" or info["ablation"]
    probability = info["clean_probability"] if is_in_clean_run else info["corrupted_probability"]
    return float(in_logits * (probability or 0))


def _bounds_of_counts(values: Float[np.ndarray, "row *grid"], draws: int) -> Bounds | None:
    """For values that are a success, a failure or the difference of two, averaged over draws."""
    least = values.min()
    greatest = values.max()
    if least < -1 or greatest > 1 or not np.allclose(values * draws, np.rint(values * draws), rtol=0, atol=1e-9):
        return None
    if least == greatest == 0:  # which does not show what sign an effect would have
        return -1.0, 1.0
    return float(np.floor(min(least, 0))), float(np.ceil(max(greatest, 0)))
