"""Random circuits that resemble a given one in all but the choice of components."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Int

from patchkit.circuits.circuit import Circuit
from patchkit.graph import Graph
from patchkit.patchers import Patch


def likeness(circuit: Circuit) -> str:
    """What a random circuit shares with this one, in words."""
    if circuit.sites:
        return "as many components of each kind at each position, from any layer"
    if _has_heads(circuit):
        return "the same wiring and every head exchanged for another of its layer"
    return "the same wiring and its MLPs moved to other layers"


def _has_heads(circuit: Circuit) -> bool:
    return any(".h" in edge for edge in circuit.edges)


def random_edges(circuit: Circuit, graph: Graph, rng: np.random.Generator) -> Circuit:
    """The same wiring, with every head exchanged for another of its layer. So each path stays a path."""
    senders, receivers = graph.ends(np.flatnonzero(circuit.mask(graph)))
    new_sender = np.arange(len(graph.senders))
    new_receiver = np.arange(len(graph.receivers))
    # Views, with the heads of a layer first and its MLP last.
    sender_layers = new_sender[1:].reshape(graph.layers, -1)
    receiver_layers = new_receiver[:-1].reshape(graph.layers, -1)
    if _has_heads(circuit):
        for own_senders, own_receivers in zip(sender_layers, receiver_layers, strict=True):
            other = _derangement(graph.heads, rng)
            own_senders[:-1] = own_senders[other]
            own_receivers[:-1] = own_receivers[:-1].reshape(3, -1)[:, other].ravel()
    else:  # a layer has one MLP, so a circuit of MLPs alone can only move to other layers
        mlps = np.isin(sender_layers[:, -1], senders) | np.isin(receiver_layers[:, -1], receivers)
        moved = _other_layers(mlps, rng)
        sender_layers[mlps, -1] = sender_layers[moved, -1]
        receiver_layers[mlps, -1] = receiver_layers[moved, -1]
    return Circuit.numbered(graph, np.sort(graph.between(new_sender[senders], new_receiver[receivers])))


def _derangement(count: int, rng: np.random.Generator) -> Int[np.ndarray, " head"]:
    """A permutation that moves every head, since a control that keeps the one head that matters is no control."""
    cycle = rng.permutation(count)
    return np.roll(cycle, 1)[np.argsort(cycle)]


def _other_layers(used: Bool[np.ndarray, " layer"], rng: np.random.Generator) -> Bool[np.ndarray, " layer"]:
    drawn = used
    while 0 < used.sum() < len(used) and (drawn == used).all():
        drawn = rng.permutation(used)
    return drawn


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
