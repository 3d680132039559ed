"""Results with one axis: lines where it has an order, points where it has none, and bars for the largest of many."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from patchkit.coords import check_one_grid
from patchkit.errors import PatchkitError, is_integer
from patchkit.plotting.figures import MOST_TICKS, finite_interval, is_numeric, label_axis, legend_entry, plain, ticks
from patchkit.plotting.plotted import Plotted

Series = Mapping[str | None, Plotted]  # by legend entry

_UNORDERED = ("head", "neuron", "expert", "direction", "feature", "edge", "circuit")


def is_ordered(result: Plotted) -> bool:
    (dim,) = result.dims
    labels = result.coords[dim]
    if dim in _UNORDERED or not all(isinstance(label, int | float) for label in labels):
        return False
    return dim not in result.ticks or labels == sorted(labels, key=float)


def has_bars(result: Plotted) -> bool:
    return result.dims == ("edge",) or (result.effect.size > MOST_TICKS and not is_ordered(result))


def draw_series(
    axes: Axes, series: Series, quantity: str, vmax: float | None, top: int, *, legend: bool = True, earlier: int = 0
) -> None:
    first = next(iter(series.values()))
    bars = has_bars(first)
    if bars:
        _bars(axes, series, top)
    else:
        if not axes.lines:
            axes.axhline(0, color="0.75", linewidth=0.8)
        for number, (label, result) in enumerate(series.items()):
            from_centre = earlier + number - (len(series) - 1) / 2
            _line_or_points(axes, result, label, from_centre * min(0.15, 0.6 / len(series)))
    (axes.set_xlabel if bars else axes.set_ylabel)(plain(quantity, 40))
    if vmax is not None:
        (axes.set_xlim if bars else axes.set_ylim)(-vmax, vmax)
    axes.spines[["top", "right"]].set_visible(False)
    if legend and any(label is not None for label in series):
        axes.legend(frameon=False, fontsize="small")


def key(results: Sequence[Plotted], top: int) -> list[str]:
    """What a title must say of the marks."""
    size = results[0].effect.size
    bars = has_bars(results[0])
    notes = []
    if bars and top < size:
        notes.append(f"largest {top} of {size:,}")
    if any(result.is_partly_exact for result in results):
        notes.append(f"filled {'bars' if bars else 'dots'} are exact")
    return notes


def _line_or_points(axes: Axes, result: Plotted, label: str | None, dodge: float) -> None:
    (dim,) = result.dims
    ordered = is_ordered(result)
    to_scale = ordered and is_numeric(result, dim)
    x = np.array(result.coords[dim]) if to_scale else np.arange(result.effect.size)
    if not ordered:
        x = x + dodge
    order = np.argsort(x)
    style = {"linestyle": "-" if result.exact.all() else "--"} if ordered else {"linestyle": "none", "marker": "."}
    (line,) = axes.plot(x[order], result.effect[order], linewidth=1.5, label=legend_entry(label))
    line.set(**style)
    colour = line.get_color()
    filling = [colour if exact else "white" for exact in result.exact]
    axes.scatter(x, result.effect, s=12 if ordered else 22, edgecolors=colour, c=filling, zorder=3)
    if ordered:
        axes.fill_between(x[order], *finite_interval(result, order), color=colour, alpha=0.2, linewidth=0)
    else:
        axes.vlines(x[order], *finite_interval(result, order), color=colour, linewidth=1.2)
        axes.set_xlim(-0.5, len(x) - 0.5)
    if to_scale:
        axes.xaxis.set_major_locator(MaxNLocator(integer=all(map(is_integer, result.coords[dim])), min_n_ticks=1))
        axes.set_xlabel(plain(dim))
    else:
        label_axis(axes.xaxis, result, dim)


def _bars(axes: Axes, series: Series, top: int) -> None:
    if axes.containers:
        raise PatchkitError(
            "These axes already hold bars, whose labels name other cells. Draw on new axes, or put both results in "
            "one Comparison and plot that."
        )
    check_one_grid((repr(label), result.coords) for label, result in series.items())
    first = next(iter(series.values()))
    sizes = np.max([np.abs(result.effect) for result in series.values()], axis=0)
    cells = np.argsort(-sizes, kind="stable")[:top]
    thickness = 0.8 / len(series)
    for number, (label, result) in enumerate(series.items()):
        y = np.arange(len(cells)) - 0.4 + (number + 0.5) * thickness
        colour = f"C{number}"
        filling = [(colour, 0.85 if exact or not result.exact.any() else 0.15) for exact in result.exact[cells]]
        axes.barh(
            y, result.effect[cells], thickness, color=filling, edgecolor=colour, lw=0.6, label=legend_entry(label)
        )
        axes.hlines(y, *finite_interval(result, cells), color="0.15", linewidth=1)
    axes.axvline(0, color="0.5", linewidth=0.8)
    axes.set_yticks(range(len(cells)), [*map(plain, ticks(first, first.dims[0], cells))], fontsize="small")
    axes.set_ylim(len(cells) - 0.4, -0.6)
    axes.set_ylabel(plain(first.dims[0]))
