"""The cells of a result by their labels. A cell's number is its index in the flattened grid."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

import numpy as np
from jaxtyping import Float, Int

from patchkit.errors import PatchkitError, excerpt
from patchkit.facts import Label
from patchkit.graph import EdgeNames

AxisLabels = Mapping[str, Sequence[Label]]  # by axis
CellIndices = Int[np.ndarray, " cell"]
CellKey = Label | tuple[Label, ...]  # a cell's labels, or on a single axis its one label


def cell_count(coords: AxisLabels) -> int:
    return prod(map(len, coords.values()))


def cell_labels(coords: AxisLabels, cells: CellIndices) -> list[tuple[Label, ...]]:
    indices = np.unravel_index(cells, [len(labels) for labels in coords.values()])
    by_axis = map(_labels_at, coords.values(), indices)
    return list(zip(*by_axis, strict=True))


def _labels_at(labels: Sequence[Label], indices: Int[np.ndarray, " cell"]) -> Sequence[Label]:
    return labels[indices] if isinstance(labels, EdgeNames) else [labels[index] for index in indices.tolist()]


def largest_first(values: Float[np.ndarray, " cell"]) -> CellIndices:
    """Equal ones stay in their order. Two of NumPy's vectorized sorts take less time than its one stable sort."""
    order = np.argsort(-values)
    descending = values[order]
    is_new_value = descending != np.roll(descending, 1)
    offset = is_new_value.cumsum() * len(values)  # which keeps the cells of each value apart from all others
    return np.sort(offset + order) - offset


def cell_keys(coords: AxisLabels, cells: CellIndices) -> list[CellKey]:
    return [labels if len(labels) > 1 else labels[0] for labels in cell_labels(coords, cells)]


def cell_name(coords: AxisLabels, cell: int) -> str:
    """For a sentence or a table, such as "9.6" or "layer 3"."""
    (labels,) = cell_labels(coords, np.array([cell]))
    if tuple(coords) in (("layer", "head"), ("layer", "neuron"), ("layer", "expert"), ("edge",)):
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
