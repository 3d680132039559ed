"""A circuit as a figure: edges as a layered graph, and patches by layer and position."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.typing import ColorType

from patchkit.display import number
from patchkit.errors import PatchkitError
from patchkit.graph import split_edge
from patchkit.patchers import Patch
from patchkit.plotting.figures import make_axes, plain
from patchkit.plotting.graph_layout import NODE_HEIGHT, NODE_WIDTH, NodePlaces, depth, place

_MOST_EDGES = 2000
_MOST_STACKED = 12
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {"q": "#D55E00", "k": "#009E73", "v": "#0072B2", "": "#555555"}
_INPUTS = {"q": "query", "k": "key", "v": "value", "": "MLP or logits"}
_PORTS = {"q": -0.14, "k": 0.0, "v": 0.14, "": 0.0}  # where an edge arrives, from the middle of its node
_PORT_HEIGHT = 0.1
_MOST_LEAN = 0.9
_ROW_GAPS = (0.42, 0.85)
_FILLS = {"a": "white", "m": "#E8E8E8", "i": "#FFF3CF", "l": "#FFF3CF"}
_DASHES = (0, (2.5, 1.3))


def plot_edges(scores: Mapping[str, float], title: str, ax: Axes | None) -> Figure:
    shown = sorted(scores, key=lambda name: -abs(scores[name]))[:_MOST_EDGES]
    edges = [split_edge(name) for name in shown]
    for name, (sender, node, _) in zip(shown, edges, strict=True):
        if depth(sender) >= depth(node):
            raise PatchkitError(f"No model has the edge {name!r}: {node} does not come after {sender}. Correct it.")
    placement = place([edge[:2] for edge in edges])
    heights = _row_heights(placement, [sender for sender, *_ in edges])
    xs = np.hstack([[x for x, _ in placement.nodes.values()], *placement.routes])
    middle = (xs.min() + xs.max()) / 2
    width = max(np.ptp(xs) + NODE_WIDTH + 0.2, 4.2)
    bottom = -0.75  # the legend goes below the input
    top = heights[-1] + 0.2
    figure, (axes,) = make_axes(ax, 1, 1, (width + 0.1, top - bottom + 0.35))
    axes.set(xlim=(middle - width / 2, middle + width / 2), ylim=(bottom, top), aspect="equal")
    axes.set_axis_off()
    room = np.array(axes.bbox.size) / figure.dpi
    scale = 1.0 if ax is None else float(min(room / [width, top - bottom]))
    peak = max(map(abs, scores.values()), default=0.0)
    for index in reversed(range(len(edges))):  # the strongest on top
        sender, _, letter = edges[index]
        score = scores[shown[index]]
        strength = np.sqrt(abs(score) / peak) if peak else 0.25
        faintest = min(0.7, 150 / len(edges))
        line = PathPatch(
            _curve(placement.routes[index], heights[placement.nodes[sender][1] :], letter),
            fill=False,
            color=_COLOURS[letter],
            linewidth=_thickness(strength) * scale,
            linestyle=_DASHES if score < 0 else "-",
            alpha=min(0.95, faintest + 1.5 * strength) if peak else faintest,
            gid=shown[index],
        )
        axes.add_artist(line)
    ports = {(node, letter) for _, node, letter in edges if letter}
    for name, (x, row) in placement.nodes.items():
        _box(axes, x, heights[row], (NODE_WIDTH, NODE_HEIGHT), _FILLS[name[0]], "0.2", scale)
        text = name[1:].replace("h", "") if name[0] == "a" else name.replace("m", "MLP ")
        axes.text(x, heights[row], text, ha="center", va="center_baseline", fontsize=7.5 * scale, zorder=4)
        for letter in (letter for letter in "qkv" if (name, letter) in ports):
            at = x + _PORTS[letter], heights[row] - (NODE_HEIGHT + _PORT_HEIGHT) / 2
            _box(axes, *at, (0.125, _PORT_HEIGHT), _COLOURS[letter], "none", scale)
            axes.text(at[0], at[1] - 0.02, letter, ha="center", color="white", fontsize=6 * scale, zorder=4)
    _legend(axes, {letter for *_, letter in edges}, [scores[name] for name in shown], scale)
    part = f", the {'strongest' if peak else 'first'} {len(shown):,} drawn" if len(shown) < len(scores) else ""
    axes.set_title(title + part, fontsize="medium")
    return figure


def _thickness(strength: float) -> float:
    return 0.15 + 3.4 * strength


def _row_heights(placement: NodePlaces, senders: Sequence[str]) -> Float[np.ndarray, " row"]:
    """Rows lie further apart where edges travel far sideways, which would otherwise graze the nodes."""
    sideways = np.zeros(placement.nodes["logits"][1])
    for sender, route in zip(senders, placement.routes, strict=True):
        crossed = placement.nodes[sender][1] + np.arange(len(route) - 1)
        sideways[crossed] = np.maximum(sideways[crossed], np.abs(np.diff(route)))
    return np.cumsum([0, *np.clip(0.3 * (1 + sideways), *_ROW_GAPS)])


def _curve(route: Float[np.ndarray, " row"], heights: Float[np.ndarray, " row"], letter: str) -> Path:
    """From the top of the sender, at the first of `heights`, to the receiver's port."""
    xs = np.append(route[:-1], route[-1] + _PORTS[letter])
    ys = heights[: len(route)].copy()
    ys[0] += NODE_HEIGHT / 2
    ys[1:-1] -= _PORT_HEIGHT / 2  # an edge passes a node midway between its top and the bottom of its ports
    ys[-1] -= NODE_HEIGHT / 2 + (_PORT_HEIGHT if letter else 0)
    # Through a lane, an edge leans as the gentler of its two stretches does, but not so far as to cut across nodes.
    slopes = np.clip(np.diff(xs) / np.diff(ys), -_MOST_LEAN, _MOST_LEAN)
    lean = np.pad(np.median([slopes[:-1], slopes[1:], 0 * slopes[1:]], axis=0), 1)
    points = [(xs[0], ys[0])]
    for (x0, y0, lean0), (x1, y1, lean1) in pairwise(zip(xs, ys, lean, strict=True)):
        rise = (y1 - y0) / 2
        points += [(x0 + lean0 * rise, y0 + rise), (x1 - lean1 * rise, y1 - rise), (x1, y1)]
    return Path(points, [Path.MOVETO] + [Path.CURVE4] * (len(points) - 1))


def _box(
    axes: Axes, x: float, y: float, size: tuple[float, float], fill: ColorType, outline: str, scale: float
) -> None:
    corner = x - size[0] / 2, y - size[1] / 2
    style = f"round,pad=0,rounding_size={size[1] / 5}"
    axes.add_artist(FancyBboxPatch(corner, *size, style, fc=fill, ec=outline, linewidth=0.6 * scale, zorder=3))


def _legend(axes: Axes, letters: set[str], scores: Sequence[float], scale: float) -> None:
    def entry(label: str, strength: float = 0.4, colour: str = "black", **style: Any) -> Line2D:
        return Line2D([], [], label=label, color=colour, linewidth=_thickness(strength) * scale, **style)

    entries = [entry(f"to {name}", colour=_COLOURS[letter]) for letter, name in _INPUTS.items() if letter in letters]
    if peak := max(map(abs, scores), default=0.0):
        if len(entries) % 2:  # the legend fills columns of two
            entries.append(entry(" ", colour="none"))
        entries += [entry("positive"), entry("negative", linestyle=_DASHES)]
        entries += [entry(f"score ±{number(peak * share)}", np.sqrt(share)) for share in (1, 0.1)]
    if entries:
        columns = (len(entries) + 1) // 2
        axes.legend(
            handles=entries, loc="lower center", ncols=columns, frameon=False, fontsize=7 * scale, borderaxespad=0
        )


def plot_patches(scores: Mapping[Patch, float], title: str, ax: Axes | None) -> Figure:
    """A band for each site and position, in which each layer's members are stacked, the strongest on top."""
    bands: dict[tuple[str, object], dict[int, list[Patch]]] = {}
    for patch in sorted(scores, key=lambda p: (p.site, _position_order(p.at), -abs(scores[p]), p.unit or 0)):
        bands.setdefault((patch.site, patch.at), {}).setdefault(patch.layer, []).append(patch)
    heights = [min(max(map(len, band.values())), _MOST_STACKED) + 0.5 for band in bands.values()]
    tops = np.cumsum([0, *heights])
    layers = [patch.layer for patch in scores] or [0]
    columns = range(min(layers), max(layers) + 1)
    column_width = 0.2 + 0.07 * max([3, *(len(_chip(patch)) for patch in scores)])
    figure, (axes,) = make_axes(ax, 1, 1, (2.6 + column_width * len(columns), max(0.9 + 0.22 * tops[-1], 1.8)))
    peak = max(map(abs, scores.values()), default=0.0)
    colours = ScalarMappable(Normalize(-peak, peak), colormaps["RdBu_r"])
    write = partial(axes.text, ha="center", va="center_baseline", fontsize=7.5, zorder=4)
    for top, band in zip(tops, bands.values(), strict=False):
        axes.axhline(top, color="0.8", linewidth=0.6)
        for layer, stack in band.items():
            shown = stack if len(stack) <= _MOST_STACKED else stack[: _MOST_STACKED - 1]
            for index, patch in enumerate(shown):
                fill = tuple(colours.to_rgba(np.array(scores[patch]))) if peak else _FILLS["m"]
                _box(axes, layer, top + 0.75 + index, (0.88, 0.82), fill, "0.3", 1)
                ink = "white" if abs(scores[patch]) > 0.6 * peak else "black"
                write(layer, top + 0.75 + index, _chip(patch), color=ink)
            if len(shown) < len(stack):
                write(layer, top + 0.75 + len(shown), f"+{len(stack) - len(shown):,}")
    axes.set(xlim=(columns[0] - 0.6, columns[-1] + 0.6), ylim=(max(tops[-1], 1), 0), xticks=columns, xlabel="layer")
    axes.set_yticks((tops[:-1] + tops[1:]) / 2, [plain(f"{site} at {at}", 24) for site, at in bands], fontsize="small")
    axes.tick_params(length=0, labelsize="small")
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.set_title(title, fontsize="medium")
    if peak:
        figure.colorbar(colours, ax=axes, label="score", pad=0.02)
    return figure


def _position_order(at: object) -> tuple[int, int | str]:
    """Token indices, then spans, then what is counted from the end."""
    if isinstance(at, int):
        return (0 if at >= 0 else 2), at
    return (3 if at == "last" else 1), str(at)


def _chip(patch: Patch) -> str:
    return str(patch.layer) if patch.unit is None else f"{patch.layer}.{patch.unit}"
