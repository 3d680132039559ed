"""Random circuits that resemble a given one in all but the choice of components."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from patchkit.circuits.circuit import Circuit
from patchkit.circuits.graph import Graph
from patchkit.patchers import Patch


def random_edges(circuit: Circuit, graph: Graph, rng: np.random.Generator) -> Circuit:
    """As many edges, among as many random heads and MLPs, and connected as far as that number allows.

    Edges drawn from the whole graph would seldom form a path, and so would be no rival to any circuit.
    """
    start, end = graph.edge_sender, graph.receiver_node[graph.edge_receiver]
    kept = circuit.mask(graph)
    kinds = np.array([name[0] for name in (*graph.senders, "logits")])
    used = np.isin(np.arange(len(kinds)), np.append(start[kept], end[kept]))
    drawn = np.ones(len(kinds), dtype=bool)
    for kind in "a", "m":
        drawn[kinds == kind] = rng.permutation(used[kinds == kind])
    among_drawn = drawn[start] & drawn[end]
    candidates = rng.permutation(np.flatnonzero(among_drawn))
    # First a way into and out of every node, then other edges between them, then any.
    rank = np.where(among_drawn, 1, 2) + rng.random(len(graph))
    for nodes in start, end:
        _, first_of_node = np.unique(nodes[candidates], return_index=True)
        rank[candidates[first_of_node]] %= 1
    return Circuit.numbered(graph, np.sort(np.argpartition(rank, len(circuit) - 1)[: len(circuit)]))


def random_patches(circuit: Circuit, units: Mapping[str, Mapping[str, int]], rng: np.random.Generator) -> Circuit:
    """As many patches of each site and position, in random layers and units."""
    patches = []
    for (site, at, whole), count in Counter((p.site, p.at, p.unit is None) for p in circuit.patches).items():
        layers = [int(layer) for layer in units[site]]
        per_layer = np.array([1 if whole else number for number in units[site].values()])
        firsts = per_layer.cumsum() - per_layer
        for place in rng.choice(per_layer.sum(), count, replace=False):
            index = firsts.searchsorted(place, side="right") - 1
            patches.append(Patch(site, layers[index], at=at, unit=None if whole else place - firsts[index]))
    return Circuit(patches, sites=circuit.sites)
