"""One panel to draw on, and the text around it."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchkit.errors import PatchkitError
from patchkit.tasks.preview import visible


class _ShownOnce(Figure):
    def _repr_mimebundle_(self, **_: Any) -> None:
        plt.close(self)  # or a notebook would show it as the cell's value, and again as an open figure


def panel(ax: Any, inches: tuple[float, float]) -> tuple[Any, Any]:
    """The figure and axes: the user's, or new ones."""
    if ax is None:
        return plt.subplots(figsize=inches, layout="constrained", FigureClass=_ShownOnce)
    if not isinstance(ax, Axes):
        raise PatchkitError(f"ax must be one matplotlib axes, not {ax!r}. To save, call plot().savefig(path).")
    return ax.figure, ax


def plain(text: str, width: int) -> str:
    """Users' text, wrapped, and not read as mathematics."""
    return textwrap.fill(visible(text), width).replace("$", r"\$")


def add_warnings(axes: Any, warnings: Sequence[str]) -> None:
    """Below the axis label, and below the warnings of earlier curves."""
    for warning in warnings:
        above = axes.texts[-1] if axes.texts and axes.texts[-1].get_gid() == "warning" else axes.xaxis.label
        note = axes.annotate(plain(f"Warning: {warning}", 80), (0.5, -0.2), xycoords=above, annotation_clip=False)
        note.set(ha="center", va="top", fontsize=8, color="firebrick", gid="warning")
