"""A circuit: a set of edges, or of patches."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from jaxtyping import Bool, Float

from patchkit.circuits import json_files
from patchkit.circuits.provenance import Provenance
from patchkit.display import DisplayBlock, Displayed, TextTable, listed, number, quantified
from patchkit.errors import PatchkitError, check_choice, check_count, is_integer
from patchkit.facts import GraphFacts
from patchkit.files import FilePath
from patchkit.graph import MOST_LAYERS, EdgeNumbers, Graph, split_edge
from patchkit.patchers import Patch
from patchkit.sites import SITES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CircuitMember = str | Patch
_Member = TypeVar("_Member", str, Patch)

_MOST_SHOWN = 10


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Circuit(Displayed):
    """The part of a model that is kept while the rest is corrupted or ablated.

    Two circuits are equal if they have the same members and sites, in any order and whatever their scores.

    Args:
        members: Edges, such as `"a5.h5->a8.h6<v>"`, or `Patch`es; or a dict from either to its score.
        sites: For patches, the sites whose remainder lies outside the circuit. By default those of the members.
            `Circuit([])` has no edges, and `Circuit([], sites=["head"])` no heads.
        graph: For edges, the shape of their model, such as an edge sweep's `info["graph"]`.
        inverted: The circuit is all edges, or everything of its sites, except its members.
        chosen_on: Digests of the prompts that chose the circuit.
        provenance: The sweep that chose it.
    """

    sites: tuple[str, ...]
    graph: Graph | None
    inverted: bool
    chosen_on: frozenset[str]
    provenance: Provenance | None
    # With a graph, edges are kept as numbers: a ladder's millions of names are seldom read.
    _held: EdgeNumbers | tuple[Any, ...]
    _scores: Float[np.ndarray, " member"] | None

    def __init__(
        self,
        members: Iterable[CircuitMember] | Mapping[Any, float],
        *,
        sites: Iterable[str] = (),
        graph: Graph | GraphFacts | None = None,
        inverted: bool = False,
        chosen_on: Iterable[str] = (),
        provenance: Provenance | None = None,
    ) -> None:
        given = _listed_members(members)
        patches = [member for member in given if isinstance(member, Patch)]
        named = {*([sites] if isinstance(sites, str) else sites), *(patch.site for patch in patches)}
        for site in named:
            check_choice("site", site, SITES)
        if named and (len(patches) < len(given) or graph is not None):
            raise PatchkitError("A circuit has edges and a graph, or Patches and sites, not both. Make two circuits.")
        graph = Graph(**graph) if isinstance(graph, Mapping) else graph
        if graph is None and not named:
            for edge in given:
                split_edge(edge)
        vars(self).update(
            sites=tuple(sorted(named)),
            graph=graph,
            inverted=bool(inverted),
            chosen_on=frozenset(chosen_on),
            provenance=provenance,
            _held=tuple(patches or map(str, given)) if graph is None else graph.numbers(given),
            _scores=_checked_scores(members) if isinstance(members, Mapping) else None,
        )

    @staticmethod
    def numbered(graph: Graph, edges: EdgeNumbers, scores: Float[np.ndarray, " edge"] | None = None) -> "Circuit":
        """A circuit from distinct edge numbers of a graph."""
        return Circuit([], graph=graph)._with(_held=edges, _scores=scores)

    def _with(self, **changes: object) -> "Circuit":
        circuit = object.__new__(Circuit)
        vars(circuit).update({field.name: getattr(self, field.name) for field in fields(self)} | changes)
        return circuit

    @cached_property
    def edges(self) -> tuple[str, ...]:
        """The members of a circuit of edges."""
        if self.graph is not None:
            return tuple(self.graph.names(np.asarray(self._held)))
        return () if self.sites else tuple(self._held)

    @property
    def patches(self) -> tuple[Patch, ...]:
        """The members of a circuit of patches."""
        return tuple(self._held) if self.sites else ()

    @property
    def scores(self) -> Mapping[CircuitMember, float] | None:
        """Each member's effect, if the circuit came with them."""
        return None if self._scores is None else MappingProxyType(dict(zip(self, self._scores.tolist(), strict=True)))

    @property
    def selection(self) -> str | None:
        """How the members were chosen, in words that end "We selected ...". `None` if no sweep chose them."""
        return self.provenance.in_words(of_edges=not self.sites) if self.provenance else None

    def mask(self, graph: Graph) -> Bool[np.ndarray, " edge"]:
        """Which edges of a model are kept. Those are the members, or all others if the circuit is inverted."""
        if self.sites:
            raise PatchkitError(f"This circuit of {listed(self.sites)} patches has no edges. Read its .patches.")
        if self.graph not in (None, graph):
            raise PatchkitError(
                f"This circuit belongs to a model with {self.graph}, but this model has {graph}. Use the model that "
                "the circuit was found in."
            )
        kept = np.full(len(graph), self.inverted)
        kept[graph.numbers(self.edges) if self.graph is None else np.asarray(self._held)] = not self.inverted
        return kept

    def without(self, members: Iterable[CircuitMember]) -> "Circuit":
        """The circuit less some of its members. It keeps its sites, and is not pruned."""
        gone = _listed_members(members)
        for member in gone:
            if member not in self:
                raise PatchkitError(f"{member!r} is not a member of this circuit. list(circuit) gives them all.")
        places = np.delete(np.arange(len(self)), [self._places[member] for member in gone])
        held = self._held[places] if isinstance(self._held, np.ndarray) else tuple(self._held[i] for i in places)
        scores = None if self._scores is None else self._scores[places]
        provenance = self.provenance and replace(self.provenance, removed=self.provenance.removed + len(gone))
        return self._with(_held=held, _scores=scores, provenance=provenance)

    def complement(self) -> "Circuit":
        """The model without the circuit."""
        return self._with(inverted=not self.inverted)

    @cached_property
    def _places(self) -> dict[CircuitMember, int]:
        return {member: place for place, member in enumerate(self)}

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[CircuitMember]:
        return iter(self.patches or self.edges)

    def __contains__(self, member: object) -> bool:
        return member in self._places

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Circuit) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return frozenset(self), self.sites, self.inverted

    def save(self, path: FilePath) -> None:
        """Write JSON, atomically. For edges it is that of EAP-IG and MIB, which need the circuit to have a `graph`."""
        if self.sites:
            content = json_files.patches_as_json(self.patches, self.sites, self.scores)
        else:
            content = json_files.edges_as_json(self._scores_of(self.edges), self.graph, inverted=self.inverted)
        json_files.write(path, content, inverted=self.inverted, chosen_on=self.chosen_on, provenance=self.provenance)

    @staticmethod
    def load(path: FilePath) -> "Circuit":
        """Open a file that `save`, EAP-IG or MIB wrote."""
        with json_files.naming_the_file(path):
            return Circuit(**json_files.read(path))

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw edges as a layered graph, or patches by layer and position, and return the matplotlib figure."""
        from patchkit.plotting.circuit import plot_edges, plot_patches

        if self.sites:
            return plot_patches(self._scores_of(self.patches), self._size(), ax)
        return plot_edges(self._scores_of(self.edges), self._size(), ax)

    def _scores_of(self, members: Iterable[_Member]) -> dict[_Member, float]:
        """Zeros if the circuit has none."""
        scores = self.scores or {}
        return {member: scores.get(member, 0.0) for member in members}

    def _size(self) -> str:
        words = quantified(len(self), "edge")
        if self.sites:
            words = f"{quantified(len(self), 'patch', 'patches')} of {listed(self.sites)}"
        return f"all but {words}" if self.inverted else words

    def _blocks(self) -> Sequence[DisplayBlock]:
        model = "" if self.graph is None else f", of {len(self.graph):,} in a model with {self.graph}"
        blocks: list[DisplayBlock] = [f"Circuit: {self._size()}{model}"]
        if self.selection:
            blocks.append(f"{'Left out' if self.inverted else 'Selected'}: {self.selection}.")
        members = tuple(self)
        kind = "patch" if self.sites else "edge"
        if self._scores is not None and members:
            largest = np.argsort(-np.abs(self._scores), kind="stable")[:_MOST_SHOWN]
            blocks.append(TextTable([kind, "score"], [[label(members[i]), number(self._scores[i])] for i in largest]))
        elif members:
            blocks.append(TextTable([kind], [[label(member)] for member in members[:_MOST_SHOWN]]))
        if len(self) > _MOST_SHOWN:
            blocks.append(f"and {len(self) - _MOST_SHOWN:,} more")
        return blocks


def label(member: CircuitMember) -> str:
    """A member's name in a table or a sentence."""
    if isinstance(member, str):
        return member
    return f"{member.site} {member.layer}{'' if member.unit is None else f'.{member.unit}'} at {member.at}"


def digests(prompts: Iterable[str]) -> list[str]:
    """Enough to know each prompt again, so that a circuit's file does not hold the text."""
    return [hashlib.sha256(prompt.encode("utf-8", "surrogatepass")).hexdigest()[:16] for prompt in prompts]


def _listed_members(members: object) -> list[CircuitMember]:
    if isinstance(members, str) or not isinstance(members, Iterable):
        raise PatchkitError(f"The members of a circuit come in a list, such as ['a9.h9->logits'], not as {members!r}.")
    given = [_plain_patch(member) if isinstance(member, Patch) else member for member in members]
    for member in given:
        if not isinstance(member, CircuitMember):
            raise PatchkitError(
                f"{member!r} cannot be a member of a circuit. Write an edge, such as 'a9.h9->logits', or a patch, "
                "such as Patch('head', 9, unit=9, at='all')."
            )
    return list(dict.fromkeys(given))


def _plain_patch(patch: Patch) -> Patch:
    """The same place, in built-in types."""
    for field in fields(patch):
        if field.name not in ("site", "layer", "at", "unit") and getattr(patch, field.name) is not None:
            raise PatchkitError(
                f"A member of a circuit is a place to keep, so it takes no {field.name}=. Leave it out."
            )
    check_choice("site", patch.site, SITES)
    check_count(f"The layer of {patch}", patch.layer, 0)
    if patch.layer >= MOST_LAYERS:
        raise PatchkitError(f"No model has a layer {patch.layer:,}. Give a member a layer below {MOST_LAYERS:,}.")
    if patch.unit is not None:
        check_count(f"The unit of {patch}", patch.unit, 0)
    if not isinstance(patch.at, str | int):
        raise PatchkitError(f"{patch} needs one position, such as 'last', 'all', 3 or a span. Give a Patch for each.")
    at = str(patch.at) if isinstance(patch.at, str) else int(patch.at)
    return Patch(str(patch.site), int(patch.layer), at=at, unit=None if patch.unit is None else int(patch.unit))


def _checked_scores(scores: Mapping[Any, float]) -> Float[np.ndarray, " member"]:
    for member, score in scores.items():
        if not ((is_integer(score) or isinstance(score, float | np.floating)) and abs(score) <= np.finfo(float).max):
            raise PatchkitError(f"The score of {label(member)} is {score!r}. Give a finite number.")
    return np.array(list(scores.values()), dtype=float)
