"""Lines, heat maps and small multiples."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from patchkit.errors import PatchkitError, is_integer
from patchkit.tasks.preview import visible

_MOST_TICKS = 64
_MOST_PANELS = 64
_LONGEST_TICK = 28


class Drawable(Protocol):
    """What a plot reads of a result."""

    coords: dict[str, list[Any]]
    ticks: dict[str, list[str]]
    info: dict[str, Any]
    prompts: list[str]
    exact: np.ndarray

    @property
    def dims(self) -> tuple[str, ...]: ...
    @property
    def effect(self) -> np.ndarray: ...
    @property
    def warnings(self) -> list[str]: ...
    def interval(self) -> np.ndarray: ...


class _Panel(NamedTuple):
    """Two axes of a result; `pick` picks them out of three."""

    result: Drawable
    title: str
    dims: tuple[str, ...]
    pick: tuple[Any, ...] = ()


def plot_result(result: Drawable, ax: Any, label: str | None) -> Any:
    labels = result.info["labels"]
    title = f"{_subject(result)} under {labels['corruption']}"
    if len(result.dims) == 1:
        figure, (axes,) = _axes(ax, 1, 1, (6.0, 3.8))
        _line(axes, result, label)
        axes.set_ylabel(_text(labels["metric"], 40))
        mixed = result.exact.any() and not result.exact.all()
        axes.set_title(_text(title + " (filled dots are exact)" * bool(mixed), 60), fontsize="medium")
    else:
        panels = _panels(result, title)
        columns = min(len(panels), 4)
        figure, grid = _axes(ax, len(panels), columns, _panel_size(panels[0], alone=len(panels) == 1))
        _heat_maps(grid, panels, labels["metric"], "right")
        if len(panels) > 1 and ax is None:
            figure.suptitle(_text(title, 90))
        axes = grid[0]
    _warn(figure, axes, ax is None, [f"Warning: {warning}" for warning in result.warnings])
    return figure


def plot_comparison(results: Mapping[tuple[str, str], Drawable], warnings: Sequence[str], ax: Any) -> Any:
    """A column per metric. Corruptions share a line plot, or a colour scale."""
    metrics = list(dict.fromkeys(metric for _, metric in results))
    columns = [{c: result for (c, m), result in results.items() if m == metric} for metric in metrics]
    first = next(iter(results.values()))
    if len(first.dims) == 1:
        figure, grid = _axes(ax, len(metrics), min(len(metrics), 3), (4.4, 3.4))
        for axes, metric, column in zip(grid, metrics, columns, strict=True):
            for corruption, result in column.items():
                _line(axes, result, corruption, legend=axes is grid[0])
            axes.set_ylabel("effect")
            axes.set_title(_text(metric, 40), fontsize="medium")
    else:
        stacks = [[p for c, result in column.items() for p in _panels(result, c, titled=True)] for column in columns]
        size = _panel_size(stacks[0][0], alone=False)
        figure, grid = _axes(ax, len(metrics) * len(stacks[0]), len(metrics), size)
        for index, (metric, stack) in enumerate(zip(metrics, stacks, strict=True)):
            _heat_maps(grid[index :: len(metrics)], stack, metric, "bottom")
    if ax is None:
        figure.suptitle(_text(f"{_subject(first)}, by corruption and metric", int(figure.get_figwidth() * 10)))
    _warn(figure, grid[0], ax is None, warnings)
    return figure


def _subject(result: Drawable) -> str:
    """What was patched, so that a figure on its own cannot pass for another experiment."""
    info = result.info
    subject = ", ".join(info["sites"])
    if receivers := info.get("receivers"):
        names = [receivers] if receivers == "logits" else ["{} {}.{}".format(*receiver) for receiver in receivers]
        subject = f"paths to {textwrap.shorten(', '.join(names), 40, placeholder=' …')}"
    elif info["window"] > 1:
        subject += f" across {info['window']} layers"
    return "noising " * (info["direction"] == "noise") + subject


def _text(text: str, width: int = 1000) -> str:
    """Users' text, kept from being read as mathematics."""
    return textwrap.fill(visible(text), width).replace("$", r"\$")


def _axes(ax: Any, count: int, columns: int, size: tuple[float, float]) -> tuple[Any, list[Any]]:
    if count > _MOST_PANELS:
        raise PatchkitError(f"This plot would have {count} panels. Sweep fewer positions, or slice to_xarray().")
    if ax is not None:
        given = list(np.ravel(ax))
        if not all(isinstance(axes, Axes) for axes in given):
            raise PatchkitError(f"ax must be matplotlib axes, not {ax!r}. To save, call plot().savefig(path).")
        if len(given) != count:
            raise PatchkitError(f"This plot has {count} panels, but ax holds {len(given)}. Pass that many, or none.")
        return given[0].figure, given
    rows = -(-count // columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained", FigureClass=_Figure)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


class _Figure(Figure):
    def _repr_mimebundle_(self, **_: Any) -> None:
        # A notebook shows a cell's last value and then its open figures, which would be this one twice.
        plt.close(self)


def _warn(figure: Any, axes: Any, own_figure: bool, warnings: Sequence[str]) -> None:
    if not warnings:
        return
    inches = figure.get_figwidth() if own_figure else axes.bbox.width / axes.figure.dpi
    text = "\n".join(_text(warning, max(int(inches * 15), 30)) for warning in warnings)
    if own_figure:
        figure.set_figheight(figure.get_figheight() + 0.15 * (text.count("\n") + 1))
        figure.supxlabel(text, fontsize=8, color="firebrick")
    else:
        earlier = [note for note in axes.texts if note.get_gid() == "warning"]
        anchor = earlier[-1] if earlier else axes.xaxis.label
        style = {"ha": "center", "va": "top", "fontsize": 8, "color": "firebrick", "gid": "warning"}
        axes.annotate(text, (0.5, 0), (0, -3), xycoords=anchor, textcoords="offset points", **style)


def _numeric(result: Drawable, dim: str) -> bool:
    return dim not in result.ticks and all(isinstance(label, int | float) for label in result.coords[dim])


def _ticks(result: Drawable, dim: str) -> list[str]:
    return result.ticks.get(dim) or [str(label) for label in result.coords[dim]]


def _label_axis(axis: Any, result: Drawable, dim: str) -> None:
    """Label an axis whose cells lie at 0, 1, 2 and so on."""
    labels = [t if len(t) <= _LONGEST_TICK else t[: _LONGEST_TICK - 1] + "…" for t in _ticks(result, dim)]
    numeric = _numeric(result, dim)
    most = (16 if len(labels) <= 16 else 12 if len(labels) < 100 else 7) if numeric else _MOST_TICKS
    step = int(
        np.diff(MaxNLocator(most, integer=True, steps=[1, 2, 4, 5, 10]).tick_values(0, max(len(labels) - 1, 1)))[0]
    )
    slanted = axis.axis_name == "x" and not numeric and sum(map(len, labels)) > 30
    style = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(range(0, len(labels), step), [_text(label) for label in labels[::step]], fontsize="small", **style)
    axis.set_label_text(_text(dim))


def _line(axes: Any, result: Drawable, label: str | None, *, legend: bool = True) -> None:
    (dim,) = result.dims
    numeric = _numeric(result, dim)
    x = np.array(result.coords[dim]) if numeric else np.arange(result.effect.size)
    order = np.argsort(x)
    if not axes.lines:
        axes.axhline(0, color="0.75", linewidth=0.8)
    (line,) = axes.plot(x[order], result.effect[order], linewidth=1.5, linestyle="-" if result.exact.all() else "--")
    colour = line.get_color()
    axes.scatter(
        x,
        result.effect,
        s=12,
        edgecolors=colour,
        c=[colour if e else "white" for e in result.exact],
        zorder=3,
    )
    if len(result.prompts) > 1:
        axes.fill_between(x[order], *result.interval()[:, order], color=colour, alpha=0.2, linewidth=0)
    if numeric:
        axes.xaxis.set_major_locator(MaxNLocator(integer=all(map(is_integer, result.coords[dim])), min_n_ticks=1))
        axes.set_xlabel(_text(dim))
    else:
        _label_axis(axes.xaxis, result, dim)
    axes.spines[["top", "right"]].set_visible(False)
    if label is not None:
        # Matplotlib hides an entry that begins with an underscore.
        line.set_label(" " * label.startswith("_") + _text(label, 32))
        if legend:
            axes.legend(frameon=False, fontsize="small")


def _panels(result: Drawable, title: str, *, titled: bool = False) -> list[_Panel]:
    if len(result.dims) == 2:
        return [_Panel(result, title, result.dims)]
    if len(result.dims) > 3:
        raise PatchkitError(f"A plot shows at most three axes, not {result.dims}. Slice to_xarray() first.")
    rows, split, columns = result.dims
    lead = f"{title}, " * titled
    return [
        _Panel(result, f"{lead}{split} {tick}", (rows, columns), (slice(None), index))
        for index, tick in enumerate(_ticks(result, split))
    ]


def _panel_size(panel: _Panel, *, alone: bool) -> tuple[float, float]:
    """Inches, with room for labels that are words."""
    width, height = (6.0, 4.4) if alone else (3.7, 3.5)
    rows, columns = (None if _numeric(panel.result, dim) else _ticks(panel.result, dim) for dim in panel.dims)
    if columns:
        width = max(width, 1.5 + 0.2 * min(len(columns), _MOST_TICKS))
        height += 0.055 * min(max(map(len, columns)), _LONGEST_TICK)
    if rows:
        width += 0.07 * min(max(map(len, rows)), _LONGEST_TICK)
        height = max(height, 1.2 + 0.17 * min(len(rows), _MOST_TICKS))
    return width, height


def _heat_maps(grid: Sequence[Any], panels: Sequence[_Panel], metric: str, bar: str) -> None:
    limit = max(float(np.abs(panel.result.effect[panel.pick]).max()) for panel in panels) or 1.0
    scale = Normalize(-limit, limit)
    for axes, (result, title, dims, pick) in zip(grid, panels, strict=True):
        effect, exact = result.effect[pick], result.exact[pick]
        image = axes.imshow(
            _visible_peaks(effect),
            cmap="RdBu_r",
            norm=scale,
            aspect="auto",
            interpolation="nearest",
            extent=(-0.5, effect.shape[1] - 0.5, effect.shape[0] - 0.5, -0.5),
        )
        if not result.exact.all() and exact.any():
            axes.scatter(*np.nonzero(exact)[::-1], s=7, c="black", edgecolors="white", linewidths=0.4)
            title += " (dots are exact)"
        _label_axis(axes.yaxis, result, dims[0])
        _label_axis(axes.xaxis, result, dims[1])
        axes.set_title(_text(title, 60 if len(panels) == 1 else 36), fontsize="medium")
    estimated = "" if all(panel.result.exact.all() for panel in panels) else " (estimate)"
    label = _text(metric + estimated, 40)
    thin = {"aspect": 25, "pad": 0.02, "shrink": 1 if len(panels) <= 4 or bar == "bottom" else 0.5}
    grid[0].figure.colorbar(image, ax=list(grid), label=label, location=bar, **thin).ax.locator_params(
        nbins=4 if bar == "bottom" else 6
    )


def _visible_peaks(effect: np.ndarray, most: int = 256) -> np.ndarray:
    """With more columns than pixels, each shown column is the strongest of those it stands for."""
    pieces = np.array_split(effect, min(most, effect.shape[1]), axis=1) if effect.shape[1] > most else []
    strongest = [np.take_along_axis(piece, np.abs(piece).argmax(1)[:, None], 1) for piece in pieces]
    return np.hstack(strongest) if strongest else effect
