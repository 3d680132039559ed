"""What `check_circuit` found, as a figure."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchkit.circuits.report import FAITHFUL, Trial
from patchkit.plotting.figures import make_axes, plain, warn


def plot_trials(
    rows: Sequence[tuple[str, Trial]], deciding: int, title: str, warnings: Sequence[str], ax: Axes | None
) -> Figure:
    """A row for each named trial. The first `deciding` of them make the verdict."""
    figure: Figure
    figure, (axes,) = make_axes(ax, 1, 1, (7.0, 1.7 + 0.45 * len(rows)))
    names, trials = zip(*rows, strict=True)
    heights = np.arange(len(rows))
    kept = np.array([trial.faithfulness for trial in trials])
    axes.axvspan(*FAITHFUL, color="0.93", linewidth=0)
    for end in 0, 1:
        axes.axvline(end, color="0.75", linewidth=0.8)
    controls = [(share, height) for height, trial in enumerate(trials) for share in trial.random]
    if controls:
        axes.plot(*zip(*controls, strict=True), "|", color="0.45", markersize=8, label="random circuits")
    intervals = np.array([trial.interval for trial in trials])
    axes.hlines(heights, *np.where(np.isfinite(intervals), intervals, np.nan).T, color="C0", linewidth=1.5)
    axes.plot(kept[:deciding], heights[:deciding], "o", color="C0", label="the circuit")
    if deciding < len(rows):
        axes.plot(kept[deciding:], heights[deciding:], "o", color="C0", mfc="white", label="outside the verdict")
    axes.set_yticks(heights, [plain(name, 24) for name in names])
    axes.set_ylim(len(rows) - 0.5, -0.5)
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
