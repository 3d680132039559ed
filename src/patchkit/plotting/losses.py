"""The loss curves of DAS."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from patchkit.coords import AxisLabels, CellKey
from patchkit.plotting.figures import UsersAxes, make_axes, plain

_MOST_COLUMNS = 4


def plot_losses(
    losses: Mapping[CellKey, Float[np.ndarray, " step"]], coords: AxisLabels, quantity: str, title: str, ax: UsersAxes
) -> Figure:
    """A step has few examples, so each point is the mean over a tenth of the steps."""
    positions = coords.get("position", [None])
    columns = min(len(positions), _MOST_COLUMNS)
    figure, grid = make_axes(ax, len(positions), columns, (6.0, 3.9) if columns == 1 else (3.4, 3.4))
    layers = [int(layer) for layer in coords["layer"]]
    colours = ScalarMappable(Normalize(min(layers) - 0.5, max(layers) + 0.5), "viridis")
    window = max(max(map(len, losses.values()), default=0) // 10, 1)
    for axes, position in zip(grid, positions, strict=True):
        for layer in layers:
            if (loss := losses.get(layer if position is None else (layer, position))) is not None:
                means = np.convolve(loss, np.ones(window) / window, "valid")
                axes.plot(np.arange(len(means)) + window, means, color=colours.to_rgba(np.array(layer)), linewidth=1.2)
        axes.set_title("" if position is None else plain(f"position {position}", 36), size="medium")
        axes.set_xlabel("step" if window == 1 else f"step (mean of the last {window})")
        axes.spines[["top", "right"]].set_visible(False)
    highest = max(axes.get_ylim()[1] for axes in grid if axes.lines) if losses else 1
    for axes in grid:
        axes.set_ylim(0, highest)
    grid[0].set_ylabel(plain(quantity, 36))
    figure.colorbar(colours, ax=grid, label="layer", ticks=MaxNLocator(integer=True, min_n_ticks=1), pad=0.02)
    if ax is None:
        figure.suptitle(plain(title, int(12 * figure.get_figwidth())), size="medium")
    return figure
