"""Faithfulness over size: its curve, and the areas by which MIB ranks methods."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from patchkit.circuits.choosing import MIB_SHARES, Swept
from patchkit.display import number
from patchkit.errors import PatchkitError
from patchkit.results.effects import Effects
from patchkit.results.statistics import check_level, ratio_interval
from patchkit.results.words import parts, titles


class Climbed(Swept, Protocol):
    """What is read here of a result of `faithfulness`."""

    numerator: Float[np.ndarray, "example circuit"]
    denominator: Float[np.ndarray, "example circuit"] | None

    @property
    def _effects(self) -> Effects: ...
    @property
    def warnings(self) -> list[str]: ...
    def interval(self, level: float = 0.95) -> Float[np.ndarray, "2 circuit"]: ...


class Area(NamedTuple):
    """CPR or CMD. One example gives no interval."""

    name: str
    value: float
    interval: tuple[float, float] | None

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        interval = f" ({' to '.join(map(number, self.interval))})" if self.interval else ""
        return f"{self.name} {number(self.value)}{interval}"


def cpr(result: Climbed, level: float = 0.95) -> Area:
    """The area under the faithfulness of circuits ranked by signed effect. Higher is better."""
    if not _ladder(result)["signed"]:
        raise PatchkitError("CPR ranks by signed effect, and this ladder by size. Measure circuits(signed=True).")
    return area(result, level)


def cmd(result: Climbed, level: float = 0.95) -> Area:
    """The area between 1 and the faithfulness of circuits ranked by size. Lower is better."""
    if _ladder(result)["signed"]:
        raise PatchkitError("CMD ranks by size, and this ladder by signed effect. Measure circuits(signed=False).")
    return area(result, level)


def area(result: Climbed, level: float = 0.95) -> Area:
    """CPR for a signed ladder, and otherwise CMD."""
    check_level(level)
    name = "CPR" if _ladder(result)["signed"] else "CMD"
    shares = _per_circuit(result, "shares")
    if tuple(shares) != MIB_SHARES:
        raise PatchkitError(f"{name} is an area over MIB's ten sizes, in order. Measure circuits() without sizes=.")
    if result.denominator is None or not _is_share(result):
        raise PatchkitError(f"{name} is defined for LogitDifference(), not for {result.info['metric']}. Use that.")
    half_steps = np.diff(shares) / 2
    weights = np.append(half_steps, 0) + np.append(0, half_steps)  # the trapezoid rule
    value = float(weights @ (result.effect if name == "CPR" else np.abs(1 - result.effect)))
    sampling = result._effects.sampling
    if sampling.count < 2:
        return Area(name, value, None)
    gap = result.denominator[:, :1]

    def bounds(per_example: Float[np.ndarray, " example"]) -> list[float]:
        return list(ratio_interval(sampling.mean(per_example[:, None]), sampling.mean(gap), level).ravel().tolist())

    if name == "CPR":
        low, high = bounds(result.numerator @ weights)
        return Area(name, value, (low, high))
    # |1 − f| is linear only where f is clearly on one side of 1. Each other circuit adds anything up to its worst case.
    lower, upper = result.interval(level)
    side = (upper < 1).astype(int) - (lower > 1)
    low, high = bounds((gap - result.numerator) @ (weights * side))
    worst = np.maximum(upper - 1, 1 - lower)
    return Area(name, value, (max(low, 0.0), high + float(weights[side == 0] @ worst[side == 0])))


def plot_ladder(result: Climbed, ax: Any = None, label: str | None = None) -> Any:
    """Draw faithfulness over size with its 95% band, and return the matplotlib figure."""
    from patchkit.plotting.figures import make_axes, plain, warn

    sizes = _per_circuit(result, "sizes")
    order = np.argsort(sizes)
    figure, (axes,) = make_axes(ax, 1, 1, (6.0, 3.8))
    if not axes.lines:
        for height in (0, 1) if _is_share(result) else (0,):
            axes.axhline(height, color="0.75", linewidth=0.8)
    (line,) = axes.plot(sizes[order], result.effect[order], marker="o", markersize=3.5, linewidth=1.5)
    if result._effects.count > 1:
        axes.fill_between(sizes[order], *result.interval()[:, order], color=line.get_color(), alpha=0.2, linewidth=0)
    if sizes.all() and axes.get_xscale() != "symlog":
        axes.set_xscale("log")
    else:  # a small share of a small model rounds down to no members
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    kind = "edges, before pruning" if result.info.get("graph") else "patches"
    axes.set_xlabel(f"{kind} (of {_ladder(result)['total']:,})")
    axes.set_ylabel(plain(titles.quantity(result.info), 40))
    ranking = "signed effect" if _ladder(result)["signed"] else "size"
    title = f"Ranked by {ranking}, under {parts.corruption(result.info)}"
    axes.set_title(plain(title, 60), fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    if label is not None:
        line.set_label(" " * label.startswith("_") + plain(label, 32))
        axes.legend(frameon=False, fontsize="small")
    warn(figure, axes, ax is None, [f"Warning: {warning}" for warning in result.warnings])
    return figure


def _ladder(result: Climbed) -> dict[str, Any]:
    ladder = result.info.get("ladder")
    if not ladder or list(result.coords) != ["circuit"] or not {*result.coords["circuit"]} <= {*ladder["labels"]}:
        raise PatchkitError(
            "This result is not of a ladder of circuits. Pass a sweep's .circuits(), unchanged, to faithfulness."
        )
    return dict(ladder)


def _per_circuit(result: Climbed, key: str) -> np.ndarray:
    ladder = _ladder(result)
    return np.array([ladder[key][ladder["labels"].index(label)] for label in result.coords["circuit"]])


def _is_share(result: Climbed) -> bool:
    return bool(result.info["metric_traits"]["divides_by"] == "mean gap")
