"""Which tokens of a run the patches write to, and which row of its source each takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from patchkit.planning.batches import Batch
from patchkit.planning.ragged import NEVER, Index, PerRun, PerSequence, PerTarget, Ragged, combined, groups
from patchkit.planning.tree import TokenTree
from patchkit.planning.where import Targets, Where, find_targets
from patchkit.runtime.cases import Pairs, Sample, Text, counterfactual_pairs, donor_pairs
from patchkit.runtime.cells import NONE, WHOLE, Cells
from patchkit.runtime.edits import Cut, StoredTokens, StoreKey, Write
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded
from patchkit.values import OTHER_RUN, OWN_RUN, Donor, Nothing, Source

TargetMask = Bool[np.ndarray, " target"]


class Partners(NamedTuple):
    """The runs from which patched runs may take. The first three have an item for each patched run."""

    samples: Sequence[Sample]
    other_run: Index
    donor_runs: Sequence[Mapping[Donor, int]]
    like_clean: PerRun  # for each run of the tree, how many of its first tokens act as in the clean run
    changed_nodes: Index  # those whose input a corruption changed


@dataclass(frozen=True, kw_only=True)
class PatchedRuns:
    """The runs of a tree that some cells apply to. Each list has an item for each of them."""

    tree: TokenTree
    run: Index
    texts: Sequence[Text]
    examples: Sequence[Encoded]  # whose run it is. A donor's run has the text of another.
    corruption: Sequence[int]
    partners: Partners | None = None  # given patches have none


class Table(Protocol):
    """The rows of a source that is known before the sweep."""

    @property
    def key(self) -> StoreKey: ...

    def rows(
        self, runs: PatchedRuns, wheres: Sequence[Where], run: PerTarget, where: PerTarget, targets: Targets
    ) -> PerTarget:
        """The row that each target takes."""


@dataclass(frozen=True)
class SourceRows:
    """What one source gives its targets: nodes of the tree if it is a run, rows of a table, or else nothing."""

    targets: Targets
    differs: TargetMask  # whether the value may differ from the target's own activation
    differs_at_input: TargetMask  # the same before the first block, where no token has mixed with another
    is_run: bool = False  # then a target takes its partner
    table: StoreKey | None = None
    table_row: PerTarget | None = None


class _Counted(IntEnum):
    """Which of a patch's targets change anything."""

    EVERY = 0
    DIFFERING = 1
    DIFFERING_AT_INPUT = 2


class Placement:
    """How some cells apply to some runs: to each sample's patched run, or for `given` patches to every run.

    A run may have several sequences. Counted through all these runs, they are the bases of the patched sequences.
    """

    def __init__(
        self, runs: PatchedRuns, cells: Cells, tables: Mapping[Source, Table], *, earliest: Index, skips: bool
    ) -> None:
        self.runs = runs
        self.cells = cells
        self.earliest = earliest  # for each run: targets before this are of no account
        self.skips = skips  # whether a target that changes nothing is of no account either
        self.bases = Ragged(runs.tree.sequences.counts[runs.run])  # of each run
        self.sequence = runs.tree.sequences.items(runs.run)[1]  # each base's number in the tree

        self._positions = [[text.positions(where) for where in cells.wheres] for text in runs.texts]
        self._own = find_targets(runs.tree, cells.wheres, runs.run, self._positions, runs.run, self._positions)

        self.sources = [*dict.fromkeys(source for value in cells.values for source in value.sources)]
        number_of = {source: number for number, source in enumerate(self.sources)}
        by_corruption = np.array([[number_of[source] for source in value.sources] for value in cells.values]).T
        self.source_number: Int[np.ndarray, "run value"] = by_corruption[runs.corruption]
        self.source_rows = [self._rows_of(source, tables) for source in self.sources]

    def run_of(self, targets: Targets) -> PerTarget:
        return self.bases.owner[targets.of.owner // len(self.cells.wheres)]

    def _rows_of(self, source: Source, tables: Mapping[Source, Table]) -> SourceRows:
        always = np.ones(len(self._own.rank), dtype=bool)
        if isinstance(source, Nothing):
            return SourceRows(self._own, always, always)
        if source == OWN_RUN:
            return SourceRows(self._own, ~always, ~always, is_run=True)
        if source not in tables:
            return self._rows_of_run(source)
        where = self._own.of.owner % len(self.cells.wheres)
        rows = tables[source].rows(self.runs, self.cells.wheres, self.run_of(self._own), where, self._own)
        return SourceRows(self._own, always, always, table=tables[source].key, table_row=rows)

    def _rows_of_run(self, source: Source) -> SourceRows:
        """Of the other run, or of a donor's."""
        runs = self.runs
        tree = runs.tree
        assert runs.partners is not None
        partner_run = runs.partners.other_run.copy()
        ours = list(self._positions)
        theirs = list(self._positions)
        lines_up = np.ones(len(partner_run), dtype=bool)
        is_wanted = self._wanted_wheres(source)
        for number, sample in enumerate(runs.partners.samples):
            if source == OTHER_RUN and sample.lines_up:
                continue
            if isinstance(source, Donor) and source in sample.donors:
                partner_run[number] = runs.partners.donor_runs[number][source]
            pairs = [
                _pairs(source, runs.texts[number], sample, where) if is_wanted[number, index] else ()
                for index, where in enumerate(self.cells.wheres)
            ]
            ours[number] = [[own for own, _ in of_where] for of_where in pairs]
            theirs[number] = [[partner for _, partner in of_where] for of_where in pairs]
            lines_up[number] = False
        if lines_up.all():
            theirs = ours
        continues = source == OTHER_RUN  # a donor has not read this example's answer
        targets = find_targets(
            tree, self.cells.wheres, runs.run, ours, partner_run, theirs, partner_continues=continues
        )

        # Before the first token at which either run leaves the clean one, a token equals its partner.
        run = self.run_of(targets)
        alike_until = np.minimum(runs.partners.like_clean[runs.run], runs.partners.like_clean[partner_run])
        differs = (targets.rank >= alike_until[run]) | (tree.nodes.rank[targets.partner] != targets.rank)

        # Before the first block, it does so wherever the corruption changed neither.
        is_changed = np.zeros(len(tree.token), dtype=bool)
        is_changed[runs.partners.changed_nodes] = True
        node = tree.node(self.sequence[targets.of.owner // len(self.cells.wheres)], targets.rank)
        differs_at_input = differs & (~lines_up[run] | is_changed[node] | is_changed[targets.partner])
        return SourceRows(targets, differs, differs_at_input, is_run=True)

    def _wanted_wheres(self, source: Source) -> Bool[np.ndarray, "run where"]:
        """Positions are paired only where a patch asks for it, since pairing may be refused."""
        is_used = np.zeros((len(self.cells.values), len(self.cells.wheres)), dtype=bool)
        is_used[self.cells.value, self.cells.where] = True
        return (self.source_number == self.sources.index(source)) @ is_used

    def starts(self, members: Index) -> Int[np.ndarray, "run member"]:
        """The first place at which each member changes anything, or NEVER."""
        cells = self.cells
        value = cells.value[members]
        counted = np.where(cells.is_input[cells.tap[members]], _Counted.DIFFERING_AT_INPUT, _Counted.DIFFERING)
        counted[cells.changes_equal_values[value] | (not self.skips)] = _Counted.EVERY
        run = np.arange(len(self.earliest))[:, None]
        first = self._first_targets[self.source_number[:, value], counted, run, cells.where[members]]
        return np.where(cells.is_idle[members], NEVER, first)

    def cell_starts(self, cells: Index) -> Int[np.ndarray, "run cell"]:
        _, member = self.cells.members.items(cells)
        return Ragged(self.cells.members.counts[cells]).reduce(np.minimum, self.starts(member), axis=1)

    @cached_property
    def start(self) -> Index:
        """For each run, the first place at which any member changes anything."""
        cells = self.cells
        kind = combined(cells.value, cells.where, cells.is_input[cells.tap], cells.is_idle)
        _, one_of_each_kind = np.unique(kind, return_index=True)
        return self.starts(one_of_each_kind).min(1)

    @cached_property
    def _first_targets(self) -> Int[np.ndarray, "source counted run where"]:
        def first(targets: Targets, counts: TargetMask | bool) -> Int[np.ndarray, "run where"]:
            starts = np.where(counts & (targets.rank >= self.earliest[self.run_of(targets)]), targets.start, NEVER)
            of_bases = targets.of.least(starts).reshape(-1, len(self.cells.wheres))
            return self.bases.reduce(np.minimum, of_bases)

        return np.array(
            [
                [first(rows.targets, counts) for counts in (True, rows.differs, rows.differs_at_input)]
                for rows in self.source_rows
            ]
        )

    def cell_edits(self, batch: Batch, stored: StoredTokens, base: PerSequence, cell: PerSequence) -> list[Write]:
        """The edits that give each sequence of a batch the members of its cell."""
        sequence, member = self.cells.members.items(cell)
        return [write for write, _ in self.edits(batch, stored, sequence, base[sequence], member)]

    def edits(
        self, batch: Batch, stored: StoredTokens, sequence: Index, base: Index, member: Index
    ) -> Iterator[tuple[Write, Index]]:
        """The edits that write `member[i]` into `sequence[i]`, which ascend. With each, the i of each of its tokens."""
        cells = self.cells
        run = self.bases.owner[base]
        source = self.source_number[run, cells.value[member]]
        # An edit writes a row once, so other keys of one pattern need another.
        is_whole = cells.unit[member] == WHOLE
        keys = cells.keys[member] - NONE
        kind = combined(cells.tap[member], cells.turn[member], cells.value[member], is_whole, keys, source)
        for _, alike in groups(kind):
            targets = self.source_rows[source[alike[0]]].targets
            which, target = targets.of.items(base[alike] * len(cells.wheres) + cells.where[member[alike]])
            item = alike[which]
            is_computed = targets.rank[target] >= batch.sequences.start[sequence[item]]
            counts = is_computed & (targets.rank[target] >= self.earliest[run[item]])
            item = item[counts]
            target = target[counts]
            tokens = batch.token(sequence[item], targets.rank[target])
            write = self._write(member[alike[0]], source[alike[0]], stored, tokens, target, member[item])
            if cells.keys[member[alike[0]]] != NONE:
                write = self._at_keys(write, base[item], cells.keys[member[item]])
            yield write, item

    def _write(
        self, like: int, source: int, stored: StoredTokens, tokens: Index, target: Index, member: Index
    ) -> Write:
        """`like` is any of the members, which differ in their positions, units, components and strengths alone."""
        cells = self.cells
        rows = self.source_rows[source]
        if rows.is_run:
            key: StoreKey | None = stored.key
            row = stored.row[rows.targets.partner[target]]
        else:
            key = rows.table
            row = tokens if rows.table_row is None else rows.table_row[target]
        component = cells.component if cells.strength[like] == NONE else cells.strength
        return Write(
            cells.taps[cells.tap[like]],
            tokens,
            key,
            row,
            cells.values[cells.value[like]].combination_for(self.sources[source]),
            units=None if cells.unit[like] == WHOLE else cells.unit[member],
            components=None if component[like] == NONE else component[member],
        )

    def _at_keys(self, write: Write, base: Index, keys: Index) -> Write:
        """In the columns of a pattern that a `keys=` names. Zeros there are a cut before the softmax."""
        width = self.runs.tree.width
        token, target = self._own.of.items(base * len(self.cells.wheres) + keys)
        columns = np.zeros((len(base), width), dtype=bool)
        columns[token, np.minimum(self._own.rank[target], width - 1)] = (
            True  # a fork's tokens rank past the last column
        )
        if write.source is None:
            return replace(write, tap=Tap("scores", write.tap.layer), combination=Cut(), columns=columns)
        return replace(write, columns=columns)


def _pairs(source: Source, text: Text, sample: Sample, where: Where) -> Pairs:
    """Positions of the patched run, ascending, each with its partner in the source."""
    example = text.example
    if not isinstance(source, Donor):
        pairs = counterfactual_pairs(example, where)
        return sorted((other, own) for own, other in pairs) if text.is_counterfactual else pairs
    pairs = donor_pairs(example, sample.donors[source], where)
    if not text.is_counterfactual:
        return pairs
    donor_of = dict(pairs)  # a donor is paired with the prompt, and reaches a counterfactual through that
    return sorted((other, donor_of[own]) for own, other in counterfactual_pairs(example, where))
