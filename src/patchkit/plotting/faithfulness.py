"""Figures of faithfulness: of one circuit under each corruption, and of a ladder over size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchkit.facts import Info
from patchkit.plotting.figures import UsersAxes, legend_entry, make_axes, plain, warn
from patchkit.plotting.plotted import Plotted


class TrialRow(NamedTuple):
    name: str
    outcome: str
    faithfulness: float
    interval: tuple[float, float]
    random: Sequence[float]


def plot_trials(
    trials: Sequence[TrialRow],
    deciding: int,
    faithful: tuple[float, float],
    title: str,
    warnings: Sequence[str],
    ax: Axes | None,
) -> Figure:
    """The first `deciding` rows make the verdict, and the `faithful` range is shaded."""
    figure, (axes,) = make_axes(ax, 1, 1, (7.0, 1.7 + 0.45 * len(trials)))
    heights = np.arange(len(trials))
    kept = np.array([trial.faithfulness for trial in trials])
    axes.axvspan(*faithful, color="0.93", linewidth=0)
    for end in 0, 1:
        axes.axvline(end, color="0.75", linewidth=0.8)
    controls = [(share, height) for height, trial in enumerate(trials) for share in trial.random]
    if controls:
        axes.plot(*zip(*controls, strict=True), "|", color="0.45", markersize=8, label="random circuits")
    intervals = np.array([trial.interval for trial in trials])
    axes.hlines(heights, *np.where(np.isfinite(intervals), intervals, np.nan).T, color="C0", linewidth=1.5)
    axes.plot(kept[:deciding], heights[:deciding], "o", color="C0", label="the circuit")
    if deciding < len(trials):
        axes.plot(kept[deciding:], heights[deciding:], "o", color="C0", mfc="white", label="outside the verdict")
    axes.set_yticks(heights, [plain(trial.name, 24) for trial in trials])
    axes.set_ylim(len(trials) - 0.5, -0.5)
    # One long interval, as where the gap is doubtful, would squeeze all else into a corner.
    marks = [0, 1, *kept, *(share for share, _ in controls)]
    left, right = axes.get_xlim()
    axes.set_xlim(max(left, np.nanmin(marks) - 0.6), min(right, np.nanmax(marks) + 0.6))
    outcomes = axes.secondary_yaxis("right")
    outcomes.set_yticks(heights, [trial.outcome for trial in trials])
    outcomes.tick_params(length=0)
    outcomes.spines["right"].set_visible(False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("faithfulness, with 95% interval (0: empty circuit, 1: whole model)")
    axes.set_title(plain(title, 70), fontsize="medium", pad=24)
    axes.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), borderpad=0)
    warn(figure, axes, ax is None, warnings)
    return figure


def plot_ladder(
    result: Plotted,
    sizes: Int[np.ndarray, " circuit"],
    info: Info,
    warnings: Sequence[str],
    ax: UsersAxes,
    label: str | None,
) -> Figure:
    order = np.argsort(sizes)
    figure, (axes,) = make_axes(ax, 1, 1, (6.0, 3.8))
    if not axes.lines:
        for height in (0, 1) if info["metric_traits"]["divides_by"] == "mean gap" else (0,):
            axes.axhline(height, color="0.75", linewidth=0.8)
    (line,) = axes.plot(sizes[order], result.effect[order], marker="o", markersize=3.5, linewidth=1.5)
    if result.interval:
        axes.fill_between(sizes[order], *result.interval(order), color=line.get_color(), alpha=0.2, linewidth=0)
    if sizes.all() and axes.get_xscale() != "symlog":
        axes.set_xscale("log")
    else:  # a small share of a small model rounds down to no members
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    kind = "edges, before pruning" if info.get("graph") else "patches"
    axes.set_xlabel(f"{kind} (of {info['ladder']['total']:,})")
    axes.set_ylabel(plain(result.quantities[0], 40))
    ranking = "signed effect" if info["ladder"]["signed"] else "size"
    title = f"Ranked by {ranking}, under {result.corruptions[0]}"
    axes.set_title(plain(title, 60), fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    if label is not None:
        line.set_label(legend_entry(label))
        axes.legend(frameon=False, fontsize="small")
    warn(figure, axes, ax is None, warnings)
    return figure
