"""Which tokens of a run the patches write to, and what each takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from patchkit import values
from patchkit.ablations import ResampleAblation
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import NEVER, Index, Mask, Ragged, groups
from patchkit.planning.tree import TokenTree
from patchkit.planning.where import PromptPositions, Targets, Where, find_targets
from patchkit.runtime import cases as positions
from patchkit.runtime.cases import Sample
from patchkit.runtime.cells import NONE, WHOLE, Cells
from patchkit.runtime.edits import Edit, Kept, Operation, Store, StoreKey
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded
from patchkit.values import Live, UsersTensor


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


class Table(NamedTuple):
    source: StoreKey
    # The row for each target, from the runs' examples and the cells' wheres, and each target's run and where.
    rows: Callable[[Sequence[Encoded], Sequence[Where], Index, Index, Targets], Index]


@dataclass(frozen=True)
class Tables:
    """The means and tensors of a job."""

    by_origin: dict[values.Source, Table] = field(default_factory=dict)
    store: Store = field(default_factory=Store)


@dataclass(frozen=True)
class PatchedRuns:
    """Runs of a tree that some cells apply to. Each list has an item for each of them."""

    tree: TokenTree
    run: Index
    examples: Sequence[Encoded]  # whose prompt or counterfactual the run has
    is_displaced: Sequence[bool]  # it has the counterfactual's positions, and those are not the prompt's
    task_examples: Sequence[Encoded]  # whose run it is
    samples: Sequence[Sample]
    other_run: Index | None = None
    donor_run: Sequence[dict[ResampleAblation, int]] = ()
    shared: Index | None = None  # for each run of the tree, how many of its first tokens act as in the clean run
    changed_nodes: Index | None = None  # those whose input a corruption changed


def align(runs: PatchedRuns, cells: Cells, tables: Tables, earliest: Index, *, skips: bool) -> Placement:
    tree = runs.tree
    own_positions = [
        [
            (positions.in_counterfactual if is_displaced else positions.in_prompt)(example, where)
            for where in cells.wheres
        ]
        for example, is_displaced in zip(runs.examples, runs.is_displaced, strict=True)
    ]
    own = find_targets(tree, cells.wheres, runs.run, own_positions, runs.run, own_positions)
    sources = [*dict.fromkeys(source for value in cells.values for source in value.sources)]
    numbers = {source: number for number, source in enumerate(sources)}
    by_corruption = np.array([[numbers[source] for source in value.sources] for value in cells.values]).T
    supply = by_corruption[[sample.corruption for sample in runs.samples]]
    sequences = Ragged(tree.sequences.counts[runs.run])
    supplier = _Supplier(runs, cells, sequences, own, own_positions)
    supplies = [supplier.supply(origin, supply == number, tables) for origin, number in numbers.items()]
    return Placement(cells, sequences, tree.sequences.items(runs.run)[1], own, supplies, supply, earliest, skips)


@dataclass(frozen=True)
class _Supplier:
    runs: PatchedRuns
    cells: Cells
    sequences: Ragged
    own: Targets
    own_positions: Sequence[PromptPositions]

    def supply(self, origin: values.Source, serves: np.ndarray, tables: Tables) -> SourceRows:
        """`serves` says for which [run, value] it is."""
        own, always = self.own, np.ones(len(self.own.rank), dtype=bool)
        if origin is Live.NOTHING:
            return SourceRows(origin, own, None, None, always, always)
        if origin is Live.OWN_RUN:
            return SourceRows(origin, own, own.partner, None, ~always, ~always)
        if origin is Live.OTHER_RUN or isinstance(origin, ResampleAblation):
            return self._from_run(origin, serves)
        table, (base, where) = tables.by_origin[origin], np.divmod(own.of.owner, len(self.cells.wheres))
        examples = self.runs.task_examples if isinstance(origin, UsersTensor) else self.runs.examples
        rows = table.rows(examples, self.cells.wheres, self.sequences.owner[base], where, own)
        return SourceRows(origin, own, rows, table.source, always, always)

    def _from_run(self, origin: values.Source, serves: np.ndarray) -> SourceRows:
        runs, cells, tree = self.runs, self.cells, self.runs.tree
        assert runs.other_run is not None and runs.shared is not None
        is_used = np.zeros((len(cells.values), len(cells.wheres)), dtype=bool)
        is_used[cells.value, cells.where] = True
        wanted = serves @ is_used  # [run, where]: pairing may be refused where nothing asks for it
        partner_run, ours, theirs = runs.other_run.copy(), list(self.own_positions), list(self.own_positions)
        is_aligned = np.ones(len(partner_run), dtype=bool)
        for number, (example, sample) in enumerate(zip(runs.task_examples, runs.samples, strict=True)):
            if origin is Live.OTHER_RUN and not sample.is_displaced:
                continue
            if isinstance(origin, ResampleAblation) and origin in sample.donors:
                partner_run[number] = runs.donor_run[number][origin]
            pairs = [
                self._pairs(origin, number, example, where) if needed else ()
                for where, needed in zip(cells.wheres, wanted[number], strict=True)
            ]
            ours[number], theirs[number] = ([[pair[side] for pair in own] for own in pairs] for side in (0, 1))
            is_aligned[number] = False
        partners = ours if is_aligned.all() else theirs
        targets = find_targets(
            tree, cells.wheres, runs.run, ours, partner_run, partners, partner_continues=origin is Live.OTHER_RUN
        )

        base = targets.of.owner // len(cells.wheres)
        run, node = self.sequences.owner[base], tree.node(tree.sequences.items(runs.run)[1][base], targets.rank)
        alike_until = np.minimum(runs.shared[runs.run], runs.shared[partner_run])[run]
        differs = (targets.rank >= alike_until) | (tree.nodes.rank[targets.partner] != targets.rank)
        is_changed = np.zeros(len(tree.token), dtype=bool)
        is_changed[runs.changed_nodes] = True
        return SourceRows(
            origin,
            targets,
            targets.partner,
            None,
            differs,
            differs & (~is_aligned[run] | is_changed[node] | is_changed[targets.partner]),
        )

    def _pairs(self, origin: values.Source, number: int, example: Encoded, where: Where) -> positions.Pairs:
        """Positions of the patched run, ascending, each with its partner."""
        sample, is_displaced = self.runs.samples[number], self.runs.is_displaced[number]
        if not isinstance(origin, ResampleAblation):
            pairs = positions.counterfactual_pairs(example, where)
            return sorted(pair[::-1] for pair in pairs) if is_displaced else pairs
        pairs = positions.donor_pairs(example, sample.donors[origin], where)
        if not is_displaced:
            return pairs
        donor_of = dict(pairs)
        return sorted((other, donor_of[own]) for own, other in positions.counterfactual_pairs(example, where))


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
