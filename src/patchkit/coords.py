"""The cells of a result by their labels. A cell's number is its index in the flattened grid."""

from collections.abc import Iterable
from math import prod

import numpy as np
from jaxtyping import Int

from patchkit.errors import PatchkitError, excerpt
from patchkit.facts import Label

AxisLabels = dict[str, list[Label]]  # by axis
CellIndices = Int[np.ndarray, " cell"]
CellKey = Label | tuple[Label, ...]  # a cell's labels, or on a single axis its one label


def cell_count(coords: AxisLabels) -> int:
    return prod(map(len, coords.values()))


def cell_labels(coords: AxisLabels, cells: CellIndices) -> list[tuple[Label, ...]]:
    indices = np.unravel_index(cells, [len(labels) for labels in coords.values()])
    by_axis = [[labels[i] for i in own.tolist()] for labels, own in zip(coords.values(), indices, strict=True)]
    return list(zip(*by_axis, strict=True))


def cell_keys(coords: AxisLabels, cells: CellIndices) -> list[CellKey]:
    return [labels if len(labels) > 1 else labels[0] for labels in cell_labels(coords, cells)]


def cell_name(coords: AxisLabels, cell: int) -> str:
    """For a sentence or a table, such as "9.6" or "layer 3"."""
    (labels,) = cell_labels(coords, np.array([cell]))
    if tuple(coords) in (("layer", "head"), ("layer", "neuron"), ("edge",)):
        return ".".join(map(str, labels))
    name = ", ".join(f"{dim} {label}" for dim, label in zip(coords, labels, strict=True))
    return name if len(labels) == 1 else f"({name})"


def check_one_grid(named: Iterable[tuple[str, AxisLabels]]) -> None:
    (name, first), *others = named
    for other_name, other in others:
        if list(other.items()) != list(first.items()):
            raise PatchkitError(
                f"{name} and {other_name} cover different cells, so they cannot be set side by side: "
                f"{excerpt(str(first))} against {excerpt(str(other))}. Sweep the same layers, "
                "positions and units in both, or choose those that they share with sel."
            )
