"""What all plots share: figures, text, ticks and warnings."""

import textwrap
from collections.abc import Iterable, Sequence
from functools import partial
from math import ceil
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from patchkit.coords import CellIndices
from patchkit.display import shortened
from patchkit.errors import PatchkitError
from patchkit.plotting.plotted import Plotted
from patchkit.tasks.preview import visible

UsersAxes = Axes | Iterable[Axes] | None  # one for each panel, or none for a new figure

MOST_TICKS = 64
_LONGEST_TICK = 28
_MOST_PANELS = 64
_TEXT_AS_TEXT: Any = {"svg.fonttype": "none", "pdf.fonttype": 42, "ps.fonttype": 42}


def plain(text: str, width: int = 1000) -> str:
    """Users' text, kept from being read as mathematics."""
    return textwrap.fill(visible(text), width, break_on_hyphens=False).replace("$", r"\$")


def legend_entry(label: str | None) -> str | None:
    if label is None:
        return None
    # Matplotlib hides an entry that begins with an underscore.
    return f" {plain(label, 32)}" if label.startswith("_") else plain(label, 32)


def finite_interval(result: Plotted, cells: CellIndices) -> Float[np.ndarray, "2 cell"]:
    """NaN, which is not drawn, where there is no finite one."""
    bounds = result.interval(cells) if result.interval else np.full((2, len(cells)), np.nan)
    return np.where(np.isfinite(bounds), bounds, np.nan)


def make_axes(ax: UsersAxes, count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """The user's axes or new ones, in a figure whose `savefig` keeps text as text."""
    if count > _MOST_PANELS:
        raise PatchkitError(f"This plot would have {count} panels. Choose fewer positions or groups with sel.")
    if ax is None:
        rows = ceil(count / columns)
        figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained", FigureClass=_Figure)
        grid = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    else:
        grid = list(np.asarray(ax).flat)
        if not all(isinstance(axes, Axes) for axes in grid):
            raise PatchkitError(f"ax must be matplotlib axes, not {ax!r}. To save, call plot().savefig(path).")
        if len(grid) != count:
            raise PatchkitError(f"This plot has {count} panels, but ax holds {len(grid)}. Pass that many, or none.")
    whole = grid[0].figure.figure  # the axes may lie in a subfigure
    # Matplotlib reads these settings while it saves, and has none for a single figure.
    vars(whole)["savefig"] = partial(_save, whole)
    return cast(Figure, grid[0].figure), grid


def _save(figure: Figure, fname: Any, **options: Any) -> None:
    # PdfPages embeds its fonts when it closes, and they must be of the type that its pages were drawn with.
    with plt.rc_context({} if isinstance(fname, PdfPages) else _TEXT_AS_TEXT):
        type(figure).savefig(figure, fname, **options)


class _Figure(Figure):
    def _repr_mimebundle_(self, **_: object) -> None:
        # A notebook shows a cell's last value and then its open figures, which would be this one twice.
        plt.close(self)


def warn(figure: Figure, axes: Axes, own_figure: bool, warnings: Sequence[str]) -> None:
    if not warnings:
        return
    inches = figure.get_figwidth() if own_figure else axes.bbox.width / axes.figure.dpi
    text = "\n".join(plain(warning, max(int(inches * 15), 30)) for warning in warnings)
    if own_figure:
        figure.set_figheight(figure.get_figheight() + 0.15 * (text.count("\n") + 1))
        figure.supxlabel(text, fontsize=8, color="firebrick")
    else:
        earlier = [own for own in axes.texts if own.get_gid() == "warning"]
        anchor = earlier[-1] if earlier else axes.xaxis.label
        note = axes.annotate(text, (0.5, 0), (0, -3), xycoords=anchor, textcoords="offset points")
        note.set(ha="center", va="top", fontsize=8, color="firebrick", gid="warning")


def is_numeric(result: Plotted, dim: str) -> bool:
    return dim not in result.ticks and all(isinstance(label, int | float) for label in result.coords[dim])


def ticks(result: Plotted, dim: str, indices: CellIndices | None = None) -> list[str]:
    labels = result.ticks.get(dim) or result.coords[dim]
    texts = map(str, labels if indices is None else (labels[index] for index in indices))
    return [shortened(text, _LONGEST_TICK) for text in texts]


def label_axis(axis: XAxis | YAxis, result: Plotted, dim: str) -> None:
    """Label an axis whose cells lie at 0, 1, 2 and so on."""
    labels = ticks(result, dim)
    numeric = is_numeric(result, dim)
    most = MOST_TICKS
    if numeric:
        most = 16 if len(labels) <= 16 else 12 if len(labels) < 100 else 6
    places = MaxNLocator(most, integer=True, steps=[1, 2, 4, 5, 10]).tick_values(0, max(len(labels) - 1, 1))
    step = int(places[1] - places[0])
    slanted = isinstance(axis, XAxis) and not numeric and sum(map(len, labels)) > 30
    style: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axis.set_ticks(range(0, len(labels), step), [plain(label) for label in labels[::step]], fontsize="small", **style)
    axis.set_label_text(plain(dim))
