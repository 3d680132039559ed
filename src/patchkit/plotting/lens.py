"""The logit lens: the answer's course through the layers, and a map of one example's likeliest tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from patchkit.display import shortened
from patchkit.plotting.figures import UsersAxes, make_axes, plain, warn
from patchkit.plotting.panels import plot_on_one_scale
from patchkit.plotting.series import Series
from patchkit.tasks.preview import visible

if TYPE_CHECKING:
    from xarray import Dataset

_MOST_COLUMNS = 24
_LONGEST_TOKEN = 11
_CELL_INCHES = 0.72, 0.23
_COLOURS = {"logit_diff": "RdBu_r", "rank": "Blues_r"}


def plot_courses(courses: Series, warnings: Sequence[str], ax: UsersAxes, *, is_rank: bool) -> Figure:
    figure = plot_on_one_scale(courses, warnings, ax, vmax=None, top=1)
    if is_rank:
        (axes,) = figure.axes if ax is None else np.ravel(np.asarray(ax))
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(), major_formatter=StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        worst = max(own.effect.max() for own in courses.values())
        axes.set_ylim(max(1.5 * worst, *axes.get_ylim(), 10), 0.8)  # the best rank is at the top
    return figure


def plot_tokens(
    example: "Dataset", quantity: str | None, words: str | None, title: str, warnings: Sequence[str], ax: UsersAxes
) -> Figure:
    """A panel for each run. Its columns are positions, or the top tokens if there is one position and no quantity."""
    has_tops = example.sizes["position"] == 1 and quantity is None
    shown = example.isel(position=0) if has_tops else example.isel(top=0)
    dim = "top" if has_tops else "position"
    runs = [shown.sel(run=run).dropna(dim, subset=["top_probability"]) for run in shown.run.values]
    columns = max(run.sizes[dim] for run in runs)
    if columns > _MOST_COLUMNS:
        title += f"; {'first' if has_tops else 'last'} {_MOST_COLUMNS} of {columns:,} columns"
        runs = [(run.head if has_tops else run.tail)({dim: _MOST_COLUMNS}) for run in runs]
        columns = _MOST_COLUMNS

    side_by_side = len(runs) if columns * len(runs) <= _MOST_COLUMNS else 1
    width = max(0.8 + _CELL_INCHES[0] * columns + 1 / side_by_side, 4 / side_by_side)
    figure, grid = make_axes(ax, len(runs), side_by_side, (width, 1.5 + _CELL_INCHES[1] * shown.sizes["layer"]))
    coloured = quantity or "top_probability"
    scale = _scale(coloured, max(float(np.abs(run[coloured]).max()) for run in runs))
    for axes, run in zip(grid, runs, strict=True):
        image = _draw_run(axes, run, dim, coloured, scale)
        axes.set_title(run.run.item() if len(runs) > 1 else "", size="medium")
    label = words or "probability of the token"
    figure.colorbar(image, ax=grid, label=label, aspect=25, pad=0.02)
    if ax is None:
        figure.suptitle(plain(title, int(12 * figure.get_figwidth())), size="medium")
    elif len(grid) == 1:
        grid[0].set_title(plain(title, max(int(12 * grid[0].bbox.width / figure.dpi), 30)), size="medium")
    warn(figure, grid[0], ax is None, warnings)
    return figure


def _scale(quantity: str, peak: float) -> Normalize:
    if quantity == "rank":
        return LogNorm(1, max(peak, 10))
    return Normalize(-peak, peak) if quantity == "logit_diff" else Normalize(0, 1)


def _draw_run(axes: Axes, run: "Dataset", dim: str, coloured: str, scale: Normalize) -> AxesImage:
    values = run[coloured].values
    image = axes.imshow(values, _COLOURS.get(coloured, "Blues"), scale, aspect="auto", interpolation="nearest")
    is_dark = image.to_rgba(values)[..., :3].mean(-1) < 0.5
    for (row, column), token in np.ndenumerate(run.top_token.values):
        colour = "white" if is_dark[row, column] else "black"
        axes.text(column, row, _label(token), ha="center", va="center", fontsize=7, color=colour, in_layout=False)
    labels = map(str, run.top.values) if dim == "top" else map(_label, run.token.values)
    axes.set_xticks(range(run.sizes[dim]), list(labels), fontsize=8)
    axes.set_yticks(range(run.sizes["layer"]), run.layer.values, fontsize="small")
    axes.set_xlabel(f'likeliest tokens after "{_label(run.token.item())}"' if dim == "top" else "likeliest token after")
    axes.set_ylabel("layer")
    return image


def _label(token: str) -> str:
    """A space shows only where it is all there is."""
    return plain(shortened(visible(token.strip(" ") or "␣" * len(token)), _LONGEST_TOKEN))
