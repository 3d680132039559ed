"""Which tokens of a run the patches write to, and what each takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from patchkit import values
from patchkit.planning.cells import Cells
from patchkit.planning.ragged import NEVER, Index, Mask, Ragged
from patchkit.planning.tree import TokenTree
from patchkit.planning.where import Onward, Where

Positions = Sequence[Sequence[int]]  # of one prompt: for each "where" of the cells, ascending


@dataclass(frozen=True)
class StoreKey:
    """A table in the store for each tap, with `size` rows of [unit, feature]."""

    name: object
    size: int


@dataclass(frozen=True)
class Targets:
    """The tokens at which each where writes: those of the prompt, and then any of the continuation."""

    of: Ragged  # of each patched sequence and where
    rank: Index  # the target's place in that sequence
    position: Index  # in the prompt. The continuation counts as the last that is patched, or else the last of all.
    start: Index  # where a run must begin for it, which is no later than its first read
    partner: Index  # the node of another run that it corresponds to


def find_targets(
    tree: TokenTree,
    wheres: Sequence[Where],
    run: Index,
    positions: Sequence[Positions],
    partner_run: Index,
    partners: Sequence[Positions],
    *,
    partner_continues: bool = True,
) -> Targets:
    """For each of some runs: its positions, and as many in a partner run, which may be the same one.

    The continuation pairs with the partner's own if `partner_continues`, and else with its last paired token.
    """
    lists, position = Ragged.flatten([own for of_run in positions for own in of_run])
    partner = position if partners is positions else Ragged.flatten([own for of_run in partners for own in of_run])[1]

    # From here on, an entry for each sequence and where.
    which_run, sequence = tree.sequences.items(run)
    sequence = sequence.repeat(len(wheres))
    partner_sequence = tree.sequences.items(partner_run)[1].repeat(len(wheres))
    own_list = (which_run[:, None] * len(wheres) + np.arange(len(wheres))).ravel()
    in_prompt = lists.counts[own_list]
    last, partner_last = tree.prompt_length[sequence] - 1, tree.prompt_length[partner_sequence] - 1
    final = lists.stops[own_list] - 1
    final_position = np.where(in_prompt > 0, np.append(position, 0)[final], last)
    final_partner = np.where(in_prompt > 0, np.append(partner, 0)[final], partner_last)
    covers_last = (in_prompt > 0) & (final_position == last)
    onward = np.tile([where.onward for where in wheres], len(which_run))
    goes_onward = (onward == Onward.GOES) | ((onward == Onward.IF_AT_LAST) & covers_last)
    targets = Ragged(in_prompt + np.where(goes_onward, tree.nodes.counts[sequence] - 1 - last, 0))

    # And now one for each target.
    entry = targets.owner
    past_prompt = targets.rank - in_prompt[entry] + 1
    is_continuation = past_prompt > 0
    rank = last[entry] + past_prompt
    partner_rank = partner_last[entry] + past_prompt if partner_continues else final_partner[entry]
    _, item = lists.items(own_list)
    rank[~is_continuation] = position[item]
    partner_rank[~is_continuation] = partner[item]
    return Targets(
        of=targets,
        rank=rank,
        position=np.where(is_continuation, final_position[entry], rank),
        start=np.minimum(rank, last[entry]),
        partner=tree.node(partner_sequence[entry], partner_rank),
    )


@dataclass(frozen=True)
class SourceRows:
    """One origin of values: a run, whose rows are nodes of the tree; a table; or, with no rows, zeros or nothing."""

    origin: values.Source
    targets: Targets
    row: Index | None  # of each target
    table: StoreKey | None
    differs: Mask  # whether the value may differ from the target's own activation
    differs_at_input: Mask  # the same before the first block, where no token has mixed with another

    @property
    def is_run(self) -> bool:
        return self.row is not None and self.table is None


@dataclass(frozen=True)
class Placement:
    """How some cells apply to some runs: to each sample's base run, or for `given` patches to every run."""

    cells: Cells
    sequences: Ragged  # of each of those runs. Counted through, they are the "bases".
    sequence: Index  # each base's number in the tree
    own: Targets  # the wheres in the patched prompt by itself
    supplies: list[SourceRows]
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
            run = self.sequences.owner[targets.of.owner // wheres]
            starts = np.where(counts & (targets.rank >= self.earliest[run]), targets.start, NEVER)
            return self.sequences.reduce(np.minimum, targets.of.least(starts).reshape(-1, wheres))

        return np.array(
            [[first(s.targets, rule) for rule in (True, s.differs, s.differs_at_input)] for s in self.supplies]
        )

    def key_columns(self, base: Index, where: Index, width: int) -> Bool[np.ndarray, "item position"]:
        """The positions that a `keys=` names. Those past the last are the continuation's."""
        item, target = self.own.of.items(base * len(self.cells.wheres) + where)
        columns = np.zeros((len(base), width), dtype=bool)
        columns[item, np.minimum(self.own.rank[target], width - 1)] = True
        return columns
