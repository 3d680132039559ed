"""An edit is a value: a target in one pass, a source, and an operation."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from patchkit.planning.alignment import Alignment
from patchkit.planning.cells import WHOLE, Cells
from patchkit.planning.passes import Pass
from patchkit.planning.ragged import Index, groups
from patchkit.planning.taps import Tap


class Operation(Enum):
    REPLACE = auto()  # activation = source
    ADD = auto()  # activation += source
    RECORD = auto()  # source = activation
    PROBE = auto()  # the source becomes a zero that is added to the activation, to take a gradient by


@dataclass(frozen=True)
class Source:
    """A table in the store for each tap, with `size` rows of [unit, feature]."""

    name: str
    size: int


@dataclass(frozen=True)
class Edit:
    """At `tap`, token `tokens[i]` meets row `rows[i]` of the source: whole, or in unit `units[i]` alone.

    The tokens of an earlier strand come first. Edits of one tap are made in the order of their list.
    """

    tap: Tap
    operation: Operation
    source: Source
    tokens: Index
    rows: Index
    units: Index | None = None


@dataclass(frozen=True)
class Kept:
    """Which tokens of the clean and corrupted runs have their activations stored, and in which row."""

    source: Source
    row: Index  # of each node of the tree; 0, which holds zeros, if it is not kept

    def edits(self, work: Pass, taps: list[Tap], operation: Operation) -> list[Edit]:
        """Record the kept tokens of a pass, or hold them at their stored activations."""
        rows = self.row[work.node]
        tokens = np.flatnonzero(rows)
        rows = rows[tokens]
        return [Edit(tap, operation, self.source, tokens, rows) for tap in taps]


def keep(slot: Index, nodes: Index) -> Kept:
    wanted = np.zeros(slot.max() + 1, dtype=bool)
    wanted[slot[nodes]] = True
    return Kept(Source("runs", int(wanted.sum()) + 1), (np.cumsum(wanted) * wanted)[slot])


@dataclass(frozen=True)
class Targets:
    """The tokens of a pass at which some members write."""

    member: Index  # which of those members each is for
    token: Index
    source_node: Index


def targets(work: Pass, alignment: Alignment, strand: Index, pair: Index, where: Index) -> Targets:
    """For members given by their strand of the pass, that strand's pair, and their where."""
    member, rank = alignment.targets_of(pair, where)
    runs = rank >= work.strands.start[strand[member]]
    member, rank = member[runs], rank[runs]
    return Targets(member, work.token(strand[member], rank), work.tree.node(alignment.source[pair[member]], rank))


def restorations(work: Pass, alignment: Alignment, kept: Kept, cells: Cells, pair: Index, cell: Index) -> list[Edit]:
    """The edits that give each strand of a pass its cell's members from the other run of its pair."""
    strand, member = cells.members.items(cell)
    found = targets(work, alignment, strand, pair[strand], cells.where[member])
    tap, unit, rows = cells.tap[member[found.member]], cells.unit[member[found.member]], kept.row[found.source_node]
    edits = []
    for whole, alike in groups(unit == WHOLE):
        for number, chosen in groups(tap[alike]):
            chosen = alike[chosen]
            target = found.token[chosen], rows[chosen], None if whole else unit[chosen]
            edits.append(Edit(cells.taps[number], Operation.REPLACE, kept.source, *target))
    return edits
