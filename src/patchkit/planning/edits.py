"""An edit is a value: a target in one pass, a source, and an operation."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from jaxtyping import Bool

from patchkit.planning.alignment import Placement, StoreKey
from patchkit.planning.cells import NONE, WHOLE
from patchkit.planning.passes import Batch
from patchkit.planning.ragged import Index, groups
from patchkit.sites import Tap


class Operation(Enum):
    REPLACE = auto()  # activation = source
    ADD = auto()  # activation += source
    CALL = auto()  # activation = function(activation, source)
    SWAP = auto()  # the source's component in a basis takes the place of the activation's
    CUT = auto()  # attention scores become minus infinity
    MOVE = auto()  # some steps of the way to the source, while gradients pass as if nothing were done
    RECORD = auto()  # source = activation
    PROBE = auto()  # the source becomes a zero that is added to the activation, to take a gradient by
    REWIRE = auto()  # activation = function(activation), for all tokens of the pass at once


@dataclass(frozen=True)
class Edit:
    """At `tap`, token `tokens[i]` meets row `rows[i]` of the source: whole, or in unit `units[i]` alone.

    The tokens of an earlier sequence come first. Edits of one tap are made in the order of their list.
    """

    tap: Tap
    operation: Operation
    source: StoreKey | None  # None for zeros, or for a function that gets nothing
    tokens: Index
    rows: Index | None = None
    units: Index | None = None
    function: Any = None  # to CALL or REWIRE with; to SWAP, the basis; to MOVE, the steps in the whole way
    components: Index | None = None  # which to SWAP, or how many steps to MOVE; None for all
    columns: Bool[np.ndarray, "token position"] | None = None  # of a pattern; None for all
    item: Index | None = None  # which of the members given to `patch_edits` each token is for

    @property
    def arrays(self) -> tuple[np.ndarray | None, ...]:
        return self.tokens, self.rows, self.units, self.components, self.columns


@dataclass(frozen=True)
class Kept:
    """Which tokens of the clean and corrupted runs have their activations stored, and in which row."""

    source: StoreKey
    row: Index  # of each node of the tree; 0, which holds zeros, if it is not kept

    def edits(self, batch: Batch, taps: list[Tap], operation: Operation) -> list[Edit]:
        """Record the kept tokens of a pass, or hold them at their stored activations."""
        rows = self.row[batch.node]
        tokens = np.flatnonzero(rows)
        rows = rows[tokens]
        return [Edit(tap, operation, self.source, tokens, rows) for tap in taps]


def keep(slot: Index, nodes: Index) -> Kept:
    wanted = np.zeros(slot.max() + 1, dtype=bool)
    wanted[slot[nodes]] = True
    return Kept(StoreKey("runs", int(wanted.sum()) + 1), (np.cumsum(wanted) * wanted)[slot])


def patch_edits(
    batch: Batch, placement: Placement, kept: Kept, sequence: Index, base: Index, member: Index
) -> Iterator[Edit]:
    """The edits that write each member into its sequence, which ascend. `base` is the sequence's in the placement."""
    cells, run = placement.cells, placement.sequences.owner[base]
    supply_number = placement.supply[run, cells.value[member]]
    traits = (
        cells.tap[member],
        cells.value[member],
        cells.unit[member] == WHOLE,
        cells.keys[member] - NONE,  # an edit writes a row once, so other columns of it need another
        supply_number,
    )
    for _, alike in groups(np.ravel_multi_index(traits, [int(trait.max(initial=0)) + 1 for trait in traits])):
        model, supply = member[alike[0]], placement.supplies[supply_number[alike[0]]]
        which, target = supply.targets.of.items(base[alike] * len(cells.wheres) + cells.where[member[alike]])
        item, rank = alike[which], supply.targets.rank[target]
        runs = rank >= np.maximum(batch.sequences.start[sequence[item]], placement.earliest[run[item]])
        item, rank, target = item[runs], rank[runs], target[runs]

        tap, value = cells.taps[cells.tap[model]], cells.values[cells.value[model]]
        rows = None if supply.row is None else kept.row[supply.row[target]] if supply.is_run else supply.row[target]
        columns, operation = None, Operation.REPLACE
        if cells.keys[model] != NONE:
            columns = placement.key_columns(base[item], cells.keys[member[item]], batch.tree.width)
            if rows is None:
                tap, operation = Tap("scores", tap.layer), Operation.CUT
        elif value.combiner is not None:
            operation = Operation.CALL if value.basis is None else Operation.SWAP
        yield Edit(
            tap,
            operation,
            kept.source if supply.is_run else supply.table,
            batch.token(sequence[item], rank),
            rows,
            units=None if cells.unit[model] == WHOLE else cells.unit[member[item]],
            function=value.basis_for(supply.origin) or value.function,
            components=None if cells.component[model] == NONE else cells.component[member[item]],
            columns=columns,
            item=item,
        )


def cell_edits(batch: Batch, placement: Placement, kept: Kept, base: Index, cell: Index) -> list[Edit]:
    """The edits that give each sequence of a pass the members of its cell."""
    sequence, member = placement.cells.members.items(cell)
    return list(patch_edits(batch, placement, kept, sequence, base[sequence], member))
