"""The labelled axes of a result, and what the sweep's loop needs to know of each cell on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from patchkit.errors import PatchkitError, at_most
from patchkit.planning.ragged import Index

MOST_CELLS = {"exact": 200_000, "attribution": 4_000_000}
MOST_VALUES = 250_000_000  # examples × cells × corruptions × metrics

Coords = dict[str, Sequence[Any]]


@dataclass(frozen=True)
class Axes:
    coords: Coords
    depth: Index  # of each cell: how late in the model it begins to act
    kind: Index  # cells of different kinds take different ways through the engine
    order: Index  # all cells, with those side by side that run well together

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def size(self) -> int:
        return len(self.order)

    def name(self, cell: int) -> str:
        indices = np.unravel_index(cell, self.shape)
        return ", ".join(
            f"{dim} {labels[int(i)]}" for (dim, labels), i in zip(self.coords.items(), indices, strict=True)
        )


def checked_coords(given: Mapping[str, Any], method: str, copies: int) -> Coords:
    """`copies` is how many values the result holds for each cell."""
    coords = {str(dim): _labels(dim, labels) for dim, labels in given.items()}
    check_size(prod(map(len, coords.values())), method, copies)
    return coords


def _labels(dim: str, labels: Any) -> Sequence[Any]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise PatchkitError(f"The axis {dim!r} needs a list of at least one number or string, not {labels!r}.")
    listed = at_most(max(MOST_CELLS.values()), labels, f"The axis {dim!r}")
    listed = [label.item() if hasattr(label, "item") else label for label in listed]
    check_labels(dim, listed)
    return listed


def check_labels(dim: str, labels: Sequence[object]) -> None:
    if not labels or not all(isinstance(label, str | int | float) for label in labels):
        raise PatchkitError(f"The axis {dim!r} needs a list of at least one number or string, not {labels!r}.")
    if len(set(labels)) < len(labels):
        raise PatchkitError(f"The axis {dim!r} repeats a label in {labels}. List each once.")


def check_size(cells: int, method: str, copies: int) -> None:
    method = "exact" if method == "exact" else "attribution"
    ways_out = "Choose fewer layers= or positions, or a coarser site"
    if cells > MOST_CELLS[method]:
        estimate = ', or method="attribution" with verify=' if method == "exact" else ""
        raise PatchkitError(
            f"The grid has {cells:,} cells, and the limit for {method} patching is {MOST_CELLS[method]:,}. "
            f"{ways_out}{estimate}."
        )
    if cells * copies > MOST_VALUES:
        raise PatchkitError(
            f"The result would hold {cells * copies:,} values (cells × examples × corruptions × metrics), "
            f"and the limit is {MOST_VALUES:,}. {ways_out}, or fewer examples."
        )
