"""The areas under a ladder's faithfulness, by which MIB ranks methods."""

import numpy as np
from jaxtyping import Float

from patchkit.circuits.ladder import MIB_SHARES, Area, per_circuit
from patchkit.coords import AxisLabels
from patchkit.errors import PatchkitError
from patchkit.facts import Info
from patchkit.results.effects import Effects
from patchkit.results.statistics import CellValues, check_level, ratio_interval


def cpr(info: Info, coords: AxisLabels, effects: Effects, level: float) -> Area:
    shares = per_circuit(info, coords, "shares")
    if not info["ladder"]["signed"]:
        raise PatchkitError("CPR ranks by signed effect, and this ladder by size. Measure circuits(signed=True).")
    check_level(level)
    weights = _weights("CPR", shares, info, effects)
    value = float(weights @ effects.values)
    if effects.count < 2:
        return Area("CPR", value, None)
    return Area("CPR", value, _over_the_gap(effects.numerators(effects.cells) @ weights, effects, level))


def cmd(info: Info, coords: AxisLabels, effects: Effects, level: float) -> Area:
    shares = per_circuit(info, coords, "shares")
    if info["ladder"]["signed"]:
        raise PatchkitError("CMD ranks by size, and this ladder by signed effect. Measure circuits(signed=False).")
    check_level(level)
    weights = _weights("CMD", shares, info, effects)
    value = float(weights @ np.abs(1 - effects.values))
    if effects.count < 2:
        return Area("CMD", value, None)
    # |1 − f| is linear only where f is clearly on one side of 1. Each other circuit adds anything up to its worst case.
    lower, upper = effects.interval(level)
    side = np.select([upper < 1, lower > 1], [1, -1])
    shortfall = effects.denominators(effects.cells[:1]) - effects.numerators(effects.cells)
    low, high = _over_the_gap(shortfall @ (weights * side), effects, level)
    worst = np.maximum(upper - 1, 1 - lower)
    return Area("CMD", value, (max(low, 0.0), high + float(weights[side == 0] @ worst[side == 0])))


def _weights(name: str, shares: CellValues, info: Info, effects: Effects) -> CellValues:
    """Of the trapezoid rule."""
    if tuple(shares) != MIB_SHARES:
        raise PatchkitError(f"{name} is an area over MIB's ten sizes, in order. Measure circuits() without sizes=.")
    if not effects.is_ratio or info["metric_traits"]["divides_by"] != "mean gap":
        raise PatchkitError(f"{name} is defined for LogitDifference(), not for {info['metric']}. Use that.")
    half_steps = np.diff(shares) / 2
    return np.append(half_steps, 0) + np.append(0, half_steps)


def _over_the_gap(per_example: Float[np.ndarray, " example"], effects: Effects, level: float) -> tuple[float, float]:
    """The interval of a mean as a share of the mean gap, which all circuits have in common."""
    mean = effects.sampling.mean(per_example[:, None])
    low, high = ratio_interval(mean, effects.mean_denominator(effects.cells[:1]), level).ravel().tolist()
    return low, high
