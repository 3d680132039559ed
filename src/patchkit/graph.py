"""A model's edges, named as EAP-IG and MIB name them, and numbered receiver by receiver and then by sender."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import numpy as np
from jaxtyping import Bool, Int

from patchkit.errors import PatchkitError, check_count, excerpt

EdgeNumbers = Int[np.ndarray, " edge"]

# Beyond any model. A file may claim more, and every layer and head would get a name and a place in a figure.
MOST_LAYERS = 1000
_MOST_NODES = 2**15

_INDEX = "(?:0|[1-9][0-9]{0,2})"
_HEAD = rf"a{_INDEX}\.h{_INDEX}"
_MLP = f"m{_INDEX}"
_EDGE = re.compile(f"(input|{_HEAD}|{_MLP})->(?:({_HEAD})<([qkv])>|({_MLP}|logits))")


def split_edge(name: object) -> tuple[str, str, str]:
    """An edge's sender, the node that receives it, and "q", "k" or "v" if that node is a head."""
    match = isinstance(name, str) and _EDGE.fullmatch(name)
    if not match:
        raise PatchkitError(
            f"{excerpt(str(name))} is not the name of an edge. Write sender->receiver without spaces, and with <q>, "
            "<k> or <v> after a receiving head, as in 'input->m0', 'a5.h5->a8.h6<v>' or 'a9.h9->logits'. "
            f"Layers and heads are numbered from 0 and below {MOST_LAYERS:,}."
        )
    sender, head, letter, other = match.groups("")
    return sender, head or other, letter


@dataclass(frozen=True)
class Graph:
    """The senders, receivers and edges of a model.

    Attributes:
        layers: The number of blocks.
        heads: The number of query heads in a block.
        parallel: Whether a block's MLP runs beside its attention, and so does not read its heads.
        width: The size of the residual stream.
    """

    layers: int
    heads: int
    parallel: bool
    width: int

    def __post_init__(self) -> None:
        for name in "layers", "heads", "width":
            check_count(f"A graph's {name}", getattr(self, name))
        if max(self.layers, self.heads) > MOST_LAYERS or self.layers * (self.heads + 1) > _MOST_NODES:
            raise PatchkitError(
                f"A graph of {self} is too large: the limits are {MOST_LAYERS:,} layers, as many heads in each, and "
                f"{_MOST_NODES:,} heads and MLPs in all. Check the model's shape."
            )

    def __str__(self) -> str:
        kind = "parallel layers" if self.parallel else "layers"
        return f"{self.layers} {kind} of {self.heads} heads and width {self.width}"

    def __len__(self) -> int:
        return int(self.reach.sum())

    @cached_property
    def senders(self) -> list[str]:
        """In the order in which they write to the stream."""
        return ["input", *(name for layer in range(self.layers) for name in (*self._heads(layer), f"m{layer}"))]

    @cached_property
    def receivers(self) -> list[str]:
        """In each layer all heads' q, then k, then v, then the MLP; and at the end the logits."""
        names = []
        for layer in range(self.layers):
            names += [*(f"{head}<{letter}>" for letter in "qkv" for head in self._heads(layer)), f"m{layer}"]
        return [*names, "logits"]

    def _heads(self, layer: int) -> list[str]:
        return [f"a{layer}.h{head}" for head in range(self.heads)]

    @cached_property
    def reach(self) -> Int[np.ndarray, " receiver"]:
        """How many of the first senders feed each receiver."""
        before_layer = 1 + np.arange(self.layers) * (self.heads + 1)
        within_layer = np.array([0] * 3 * self.heads + [0 if self.parallel else self.heads])
        return np.append(before_layer[:, None] + within_layer, len(self.senders))

    @cached_property
    def first_edge(self) -> Int[np.ndarray, " receiver"]:
        """The number of the edge from the input to each receiver. Its other edges follow."""
        return self.reach.cumsum() - self.reach

    @cached_property
    def is_edge(self) -> Bool[np.ndarray, "receiver sender"]:
        """Row by row, its true entries are the edges in order."""
        return np.arange(len(self.senders)) < self.reach[:, None]

    @cached_property
    def edge_receiver(self) -> Int[np.ndarray, " edge"]:
        return np.arange(len(self.receivers)).repeat(self.reach)

    @cached_property
    def edge_sender(self) -> Int[np.ndarray, " edge"]:
        return np.arange(len(self)) - self.first_edge.repeat(self.reach)

    @cached_property
    def receiver_node(self) -> Int[np.ndarray, " receiver"]:
        """The sender whose input each receiver is. The logits count as one past the last sender."""
        return np.array([self._sender_numbers.get(_node(name), len(self.senders)) for name in self.receivers])

    @cached_property
    def receiver_kind(self) -> Int[np.ndarray, " receiver"]:
        """From 0 to 4: a head's q, k or v, an MLP, or the logits."""
        in_layer = np.arange(3 * self.heads + 1) // self.heads
        return np.append(np.tile(in_layer, self.layers), 4)

    @cached_property
    def sender_module(self) -> Int[np.ndarray, " sender"]:
        """The modules count up from the input, through each layer's attention and then its MLP."""
        sizes = [1, *[self.heads, 1] * self.layers]
        return np.arange(len(sizes)).repeat(sizes)

    @cached_property
    def receiver_module(self) -> Int[np.ndarray, " receiver"]:
        """Numbered as in `sender_module`, with the logits last."""
        return np.append(self.sender_module, 2 * self.layers + 1)[self.receiver_node]

    @cached_property
    def _sender_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.senders)}

    def ends(self, edges: EdgeNumbers) -> tuple[Int[np.ndarray, " edge"], Int[np.ndarray, " edge"]]:
        """The sender and the receiver of some edges. Only many are worth the tables of all edges."""
        if len(edges) > len(self) // 16:
            return self.edge_sender[edges], self.edge_receiver[edges]
        receivers = self.first_edge.searchsorted(edges, side="right") - 1
        return edges - self.first_edge[receivers], receivers

    def between(self, senders: Int[np.ndarray, " edge"], receivers: Int[np.ndarray, " edge"]) -> EdgeNumbers:
        """The inverse of `ends`."""
        return self.first_edge[receivers] + senders

    def names(self, edges: EdgeNumbers | None = None) -> list[str]:
        """The names of some edges, or of all."""
        senders, receivers = self.ends(np.arange(len(self)) if edges is None else np.asarray(edges, dtype=int))
        starts = np.array([f"{sender}->" for sender in self.senders], dtype=object)
        ends = np.array(self.receivers, dtype=object)
        return (starts[senders] + ends[receivers]).tolist()

    def numbers(self, names: Iterable[object]) -> EdgeNumbers:
        """The numbers of named edges, in the order given."""
        if isinstance(names, EdgeNames) and names.graph == self:
            return names.edges
        if isinstance(names, list) and len(names) == len(self) and names == self.names():  # faster than reading them
            return np.arange(len(self))
        first_and_reach = zip(self.first_edge.tolist(), self.reach.tolist(), strict=True)
        receivers = dict(zip(self.receivers, first_and_reach, strict=True))
        found = []
        for name in names:
            start, _, end = str(name).partition("->")
            sender = self._sender_numbers.get(start)
            first, reach = receivers.get(end, (0, 0))
            if sender is None or sender >= reach:
                raise self._lacks(name)
            found.append(first + sender)
        return np.array(found, dtype=int)

    def _lacks(self, name: object) -> PatchkitError:
        sender, node, _ = split_edge(name)
        absent = [end for end in (sender, node) if end != "logits" and end not in self._sender_numbers]
        cause = f"it has no {absent[0]}" if absent else f"{node} does not come after {sender}"
        return PatchkitError(
            f"A model with {self} has no edge {name!r}: {cause}. Layers and heads count from zero. Correct the name, "
            "or use the model that it was meant for."
        )

    def select(self, senders: Iterable[str] | None = None, receivers: Iterable[str] | None = None) -> EdgeNumbers:
        """The edges from some senders to some receivers, ascending. A head as a receiver means its q, k and v."""
        inputs: dict[str, list[int]] = {}
        for number, name in enumerate(self.receivers):
            for alias in {name, _node(name)}:
                inputs.setdefault(alias, []).append(number)
        sends = np.isin(range(len(self.senders)), self._look_up("sender", senders, self._sender_numbers))
        receives = np.isin(range(len(self.receivers)), self._look_up("receiver", receivers, inputs))
        chosen = sends[self.edge_sender] & receives.repeat(self.reach)
        if not chosen.any():
            raise PatchkitError("No edge leads from these senders to these receivers. Name a sender that comes first.")
        return np.flatnonzero(chosen)

    def _look_up(self, role: str, names: object, known: Mapping[str, int | list[int]]) -> Int[np.ndarray, " found"]:
        names = known if names is None else names
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        if not listed:
            raise PatchkitError(f"{role}s= is empty. List at least one, or leave it out for all.")
        for name in listed:
            if not (isinstance(name, str) and name in known):
                forms = "'input', 'a0.h0', 'm0'" if role == "sender" else "'a0.h0', 'a0.h0<q>', 'm0', 'logits'"
                raise PatchkitError(f"A model with {self} has no {role} {name!r}. Names look like {forms}.")
        return np.hstack([np.array(known[str(name)]) for name in listed])

    def connected(self, edges: EdgeNumbers) -> EdgeNumbers:
        """Those of `edges` that lie on a path of them from the input to the logits, in the order given."""
        start, receivers = self.ends(edges)
        end = self.receiver_node[receivers]
        nodes = len(self.senders) + 1
        feeds = np.zeros((nodes, nodes), dtype=bool)
        feeds[start, end] = True
        from_input = np.arange(nodes) == 0
        to_logits = np.arange(nodes) == nodes - 1
        for node in range(nodes):  # every edge leads to a later node, so one sweep each way is enough
            from_input |= from_input[node] & feeds[node]
        for node in reversed(range(nodes)):
            to_logits |= to_logits[node] & feeds[:, node]
        return edges[from_input[start] & to_logits[end]]


@dataclass(frozen=True, eq=False, repr=False)
class EdgeNames(Sequence[str]):
    """Reads, compares and prints as the list of some edges' names, but holds their numbers: there may be millions."""

    graph: Graph
    edges: EdgeNumbers

    def __len__(self) -> int:
        return len(self.edges)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice | Int[np.ndarray, " chosen"]) -> "EdgeNames": ...

    def __getitem__(self, index: int | slice | Int[np.ndarray, " chosen"]) -> "str | EdgeNames":
        if isinstance(index, slice | np.ndarray):
            return EdgeNames(self.graph, self.edges[index])
        return self.graph.names(self.edges[[index]])[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.names(self.edges))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, EdgeNames) and other.graph == self.graph:
            return np.array_equal(self.edges, other.edges)
        return isinstance(other, list | EdgeNames) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))  # which is part of a checkpoint's identity


def _node(receiver: str) -> str:
    return receiver.partition("<")[0]
