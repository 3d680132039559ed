"""Results with two or three axes, as heat maps on one scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D

from patchkit.errors import PatchkitError
from patchkit.plotting.figures import MOST_TICKS, is_numeric, label_axis, plain, ticks
from patchkit.plotting.plotted import Plotted

_MOST_COLUMNS = 256
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]]) / 2


class Panel(NamedTuple):
    """Two axes of a result; `pick` picks them out of three."""

    result: Plotted
    title: str
    dims: tuple[str, ...]
    pick: tuple[slice | int, ...] = ()


def panels_of(result: Plotted, title: str) -> list[Panel]:
    if len(result.dims) == 2:
        return [Panel(result, title, result.dims)]
    if len(result.dims) > 3:
        raise PatchkitError(f"A plot shows at most three axes, not {result.dims}. Choose a label of one with sel.")
    rows, split, columns = result.dims
    lead = f"{title}, " if title else ""
    return [
        Panel(result, f"{lead}{split} {tick}", (rows, columns), (slice(None), index))
        for index, tick in enumerate(ticks(result, split))
    ]


def panel_size(panel: Panel, *, alone: bool) -> tuple[float, float]:
    """Inches, with room for labels that are words."""
    width, height = (6.0, 4.6) if alone else (3.7, 3.5)
    rows, columns = (None if is_numeric(panel.result, dim) else ticks(panel.result, dim) for dim in panel.dims)
    if columns:
        width = max(width, 1.5 + 0.2 * min(len(columns), MOST_TICKS))
        height += 0.055 * max(map(len, columns))
    if rows:
        width += 0.07 * max(map(len, rows))
        height = max(height, 1.2 + 0.17 * min(len(rows), MOST_TICKS))
    return width, height


def draw_legend(grid: Sequence[Axes], results: Sequence[Plotted]) -> None:
    """Of the marks, between the first panel and its title."""
    marks = []
    if any(result.interval for result in results):
        is_crowded = _is_crowded(results[0])
        large = "clearly not zero and over a tenth of the peak" if is_crowded else "clearly not zero"
        marks.append(_mark(large, marker="o", markersize=4, markerfacecolor="white", markeredgecolor="black"))
        if not is_crowded:
            marks.append(_mark("the same, but under a tenth of the peak", marker="o", markersize=1.5, color="0.55"))
    if any(result.is_partly_exact for result in results):
        marks.append(_mark("exact", marker="s", markersize=6, markerfacecolor="none", markeredgecolor="0.2"))
    if not marks:
        return
    inches = grid[0].bbox.width / grid[0].figure.dpi
    columns = len(marks) if inches > 4 else 1
    spacing: dict[str, Any] = {
        "borderpad": 0,
        "borderaxespad": 0.4,
        "handletextpad": 0.1,
        "columnspacing": 0.8,
        "labelspacing": 0.2,
    }
    grid[0].legend(
        handles=marks, ncols=columns, frameon=False, fontsize=7, loc="lower center", bbox_to_anchor=(0.5, 1), **spacing
    )
    for axes in grid:
        if axes.get_position().y1 >= grid[0].get_position().y1:  # the titles of a row stay level
            axes.set_title(axes.get_title(), size="medium", pad=8 + 9 * len(marks) / columns)


def _mark(label: str, **style: Any) -> Line2D:
    return Line2D([], [], linestyle="none", label=label, **style)


def draw_heat_maps(grid: Sequence[Axes], panels: Sequence[Panel], quantity: str, bar: str, vmax: float | None) -> None:
    peak = max(float(np.abs(panel.result.effect[panel.pick]).max()) for panel in panels)
    scale = Normalize(-vmax, vmax) if vmax else _shared_scale(grid[0].figure.axes, quantity, peak)
    for axes, (result, title, dims, pick) in zip(grid, panels, strict=True):
        effect = result.effect[pick]
        exact = result.exact[pick]
        extent = (-0.5, effect.shape[1] - 0.5, effect.shape[0] - 0.5, -0.5)
        image = axes.imshow(
            _visible_peaks(effect), "RdBu_r", scale, extent=extent, aspect="auto", interpolation="nearest"
        )
        image.set_label("" if vmax else quantity)  # by which later maps find those that share their scale
        _draw_dots(axes, result, pick)
        if not result.exact.all():
            # A box is no narrower than a shown column.
            box = _CORNERS * [max(effect.shape[1] / _MOST_COLUMNS * 3, 1), 1]
            centres = np.argwhere(exact)[:, None, ::-1]
            axes.add_collection(LineCollection(list(centres + box), colors="0.2", linewidths=0.6))
        axes.set(xlim=extent[:2], ylim=extent[2:])
        label_axis(axes.yaxis, result, dims[0])
        label_axis(axes.xaxis, result, dims[1])
        axes.set_title(plain(title, 36), fontsize="medium")
    estimated = "" if all(panel.result.exact.all() for panel in panels) else " (estimate)"
    thin: dict[str, Any] = {"aspect": 25, "pad": 0.02, "shrink": 1 if len(panels) <= 4 or bar == "bottom" else 0.5}
    beyond = "both" if vmax and peak > vmax else "neither"
    colorbar = grid[0].figure.colorbar(
        image, ax=list(grid), label=plain(quantity + estimated, 40), location=bar, extend=beyond, **thin
    )
    colorbar.ax.locator_params(nbins=4 if bar == "bottom" else 6)


def _shared_scale(all_axes: Sequence[Axes], quantity: str, peak: float) -> Normalize:
    """The scale of the figure's earlier maps of this quantity, widened to hold the new ones."""
    earlier = [image for axes in all_axes for image in axes.images if image.get_label() == quantity]
    limit = max([peak, *(float(np.abs(np.asarray(image.get_array())).max()) for image in earlier)]) or 1.0
    for image in earlier:
        image.set_clim(-limit, limit)
    return Normalize(-limit, limit)


def _is_crowded(result: Plotted) -> bool:
    return max(result.effect.shape) > MOST_TICKS


def _draw_dots(axes: Axes, result: Plotted, pick: tuple[slice | int, ...]) -> None:
    """On the cells that are clearly not zero. With many examples most are, so the dots of small effects are faint."""
    cells = np.arange(result.effect.size).reshape(result.effect.shape)[pick]
    large = result.is_large[pick]
    clear = large | (not _is_crowded(result))
    clear[clear] = result.clearly_not_zero(cells[clear])
    if not clear.any():
        return
    rows, columns = np.nonzero(clear)
    bold = large[clear]
    size = 16 if max(cells.shape) <= 24 else 7
    axes.scatter(
        columns,
        rows,
        s=np.where(bold, size, size / 4),
        c=np.where(bold, "white", "0.55").tolist(),
        edgecolors="black",
        linewidths=np.where(bold, 0.7, 0).tolist(),
    )


def _visible_peaks(effect: np.ndarray) -> np.ndarray:
    """With more columns than pixels, each shown column is the strongest of those it stands for."""
    if effect.shape[1] <= _MOST_COLUMNS:
        return effect
    edges = np.linspace(0, effect.shape[1], _MOST_COLUMNS + 1).round().astype(int)
    pieces = np.split(effect, edges[1:-1], axis=1)
    return np.hstack([np.take_along_axis(piece, np.abs(piece).argmax(1)[:, None], 1) for piece in pieces])
