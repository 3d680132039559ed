"""Where the nodes and edges of a drawn circuit go. Lengths are in inches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int

NODE_WIDTH = 0.44
NODE_HEIGHT = 0.19
_NODE_GAP = 0.3
_LANE = 0.11
_ALL_LANES = 4.5
_SWEEPS = 40


@dataclass(frozen=True)
class NodePlaces:
    """Rows count from the input upwards.

    Attributes:
        nodes: Each node's horizontal place and row.
        routes: For each edge, its horizontal place in every row from its sender's to its receiver's.
    """

    nodes: dict[str, tuple[float, int]]
    routes: list[Float[np.ndarray, " row"]]


def depth(node: str) -> tuple[float, int]:
    """A node's layer, and whether it follows that layer's attention."""
    if node in ("input", "logits"):
        return (-1 if node == "input" else np.inf), 0
    return int(node[1:].partition(".")[0]), node[0] == "m"


def place(edges: Sequence[tuple[str, str]]) -> NodePlaces:
    """Sugiyama's method: an edge has a lane in each row that it passes, so that it runs behind no node."""
    names = sorted({"input", "logits", *(node for edge in edges for node in edge)})
    depths = sorted(set(map(depth, names)))
    rows = [depths.index(depth(name)) for name in names]  # of each point: the nodes, and then the lanes
    chains = []
    for sender, receiver in edges:
        start = names.index(sender)
        end = names.index(receiver)
        passed = range(rows[start] + 1, rows[end])
        chains.append([start, *range(len(rows), len(rows) + len(passed)), end])
        rows += passed
    row = np.array(rows)
    is_node = np.arange(len(rows)) < len(names)
    lane = min(_LANE, _ALL_LANES / np.bincount(row).max())
    links = np.array([link for chain in chains for link in pairwise(chain)], dtype=int).reshape(-1, 2)
    x = _untangled(row, np.where(is_node, NODE_WIDTH + _NODE_GAP, lane), links)
    return NodePlaces({name: (x[i], rows[i]) for i, name in enumerate(names)}, [x[chain] for chain in chains])


def _untangled(
    row: Int[np.ndarray, " point"], width: Float[np.ndarray, " point"], links: Int[np.ndarray, "link 2"]
) -> Float[np.ndarray, " point"]:
    """Move each row's points towards their neighbours: in turn those below and above, and at last both."""
    x = np.zeros(len(row))
    members = [np.flatnonzero(row == index) for index in range(row.max() + 1)]
    to_below = links[:, ::-1]
    to_above = links
    both = np.vstack([to_below, to_above])
    for sweep, pulls in enumerate([to_below, to_above] * (_SWEEPS // 4) + [both] * _SWEEPS):
        for points in members[:: -1 if sweep % 2 else 1]:
            point, neighbour = pulls[row[pulls[:, 0]] == row[points[0]]].T
            count, total = (np.bincount(point, weights, len(x))[points] for weights in (None, x[neighbour]))
            wanted = np.where(count > 0, total / np.maximum(count, 1), x[points])
            order = np.lexsort([x[points], wanted])
            x[points[order]] = _spaced(wanted[order], width[points[order]])
    return x


def _spaced(wanted: Float[np.ndarray, " point"], width: Float[np.ndarray, " point"]) -> Float[np.ndarray, " point"]:
    """Places near the ascending `wanted` at which no two points overlap: the mean of pushing right and left."""
    packed = width.cumsum() - width / 2
    slack = wanted - packed
    return np.asarray(packed + (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2)
