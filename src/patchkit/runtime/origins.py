"""Where a patch's value comes from: a run of the chunk, or a table that was made before the sweep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from patchkit import values
from patchkit.ablations import ResampleAblation
from patchkit.planning.alignment import Placement, Positions, SourceRows, StoreKey, Targets, find_targets
from patchkit.planning.cells import Cells
from patchkit.planning.ragged import Index, Ragged
from patchkit.planning.tree import TokenTree
from patchkit.planning.where import Where
from patchkit.runtime import positions
from patchkit.runtime.cases import Sample
from patchkit.runtime.store import Store
from patchkit.tasks.encoding import Encoded
from patchkit.values import Live, UsersTensor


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
    own_positions: Sequence[Positions]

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
