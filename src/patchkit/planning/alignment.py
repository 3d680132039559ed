"""Which tokens of a run the patches write to, and what each takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from patchkit.planning.cells import Cells
from patchkit.planning.ragged import NEVER, Index, Mask, Ragged
from patchkit.planning.tree import TokenTree

Positions = Sequence[Sequence[int]]  # of one prompt: for each "where" of the cells, ascending


@dataclass(frozen=True)
class Source:
    """A table in the store for each tap, with `size` rows of [unit, feature]."""

    name: object
    size: int


@dataclass(frozen=True)
class Targets:
    """The tokens at which each where writes. A continuation counts as its prompt's last position."""

    of: Ragged  # of each patched strand and where
    rank: Index  # the target's place in that strand
    position: Index  # the prompt position that it counts as
    partner: Index  # the node of another run that it corresponds to


def find_targets(
    tree: TokenTree, run: Index, positions: Sequence[Positions], partner_run: Index, partners: Sequence[Positions]
) -> Targets:
    """For each of some runs: its positions, and as many in a partner run, which may be the same one."""
    wheres = len(positions[0])
    chosen, position = Ragged.flatten([where for own in positions for where in own])
    partner = position if partners is positions else Ragged.flatten([where for own in partners for where in own])[1]
    (which_run, strand), (_, partner_strand) = tree.strands.items(run), tree.strands.items(partner_run)
    strand_where, item = chosen.items((which_run[:, None] * wheres + np.arange(wheres)).ravel())
    position, partner = position[item], partner[item]
    own, other = strand[strand_where // wheres], partner_strand[strand_where // wheres]

    covered = Ragged(np.where(position == tree.prompt_length[own] - 1, tree.nodes.counts[own] - position, 1))
    item, past_position = covered.owner, covered.rank
    partner_is_last = partner == tree.prompt_length[other] - 1
    return Targets(
        of=Ragged(np.bincount(strand_where[item], minlength=len(strand) * wheres)),
        rank=position[item] + past_position,
        position=position[item],
        partner=tree.node(other[item], partner[item] + past_position * partner_is_last[item]),
    )


@dataclass(frozen=True)
class Supply:
    """One origin of values: a run, whose rows are nodes of the tree; a table; or, with no rows, zeros or nothing."""

    targets: Targets
    row: Index | None  # of each target
    table: Source | None
    differs: Mask  # whether the value may differ from the target's own activation
    differs_at_input: Mask  # the same before the first block, where no token has mixed with another

    @property
    def is_run(self) -> bool:
        return self.row is not None and self.table is None


@dataclass(frozen=True)
class Alignment:
    """How some cells apply to some runs: to each sample's base run, or for `given` patches to every run."""

    cells: Cells
    strands: Ragged  # of each of those runs. Counted through, they are the "bases".
    strand: Index  # each base's number in the tree
    own: Targets  # the wheres in the patched prompt by itself
    supplies: list[Supply]
    supply: Int[np.ndarray, "run value"]
    earliest: Index  # of each run: targets before this are of no account
    skips: bool  # whether a target that changes nothing is of no account either

    def starts(self, members: Index) -> Int[np.ndarray, "run member"]:
        """The first place at which each member changes anything, or NEVER."""
        cells, run = self.cells, np.arange(len(self.earliest))[:, None]
        # A function may change what is the same in both runs, and a cut renormalizes the rest.
        always = cells.is_function[cells.value[members]] | (not self.skips)
        rule = np.where(always, 0, 1 + cells.is_input[cells.tap[members]])
        return self._first[self.supply[:, cells.value[members]], rule, run, cells.where[members]]

    @cached_property
    def start(self) -> Index:
        """Of each run: the first place at which any member changes anything."""
        cells = self.cells
        kind = (cells.value * len(cells.wheres) + cells.where) * 2 + cells.is_input[cells.tap]
        return self.starts(np.unique(kind, return_index=True)[1]).min(1)

    @cached_property
    def _first(self) -> Int[np.ndarray, "supply rule run where"]:
        wheres = len(self.cells.wheres)

        def first(targets: Targets, counts: Mask | bool) -> Int[np.ndarray, "run where"]:
            run = self.strands.owner[targets.of.owner // wheres]
            ranks = np.where(counts & (targets.rank >= self.earliest[run]), targets.rank, NEVER)
            return targets.of.least(ranks).reshape(-1, wheres)[self.strands.starts]

        return np.array(
            [[first(s.targets, rule) for rule in (True, s.differs, s.differs_at_input)] for s in self.supplies]
        )

    def key_columns(self, base: Index, where: Index, width: int) -> Bool[np.ndarray, "item position"]:
        """The positions that a `keys=` names. Those past the last are the continuation's."""
        item, target = self.own.of.items(base * len(self.cells.wheres) + where)
        columns = np.zeros((len(base), width), dtype=bool)
        columns[item, np.minimum(self.own.rank[target], width - 1)] = True
        return columns
