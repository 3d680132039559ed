"""Where a patch's value comes from: a run of the chunk, or a table that was made before the sweep."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from patchkit.ablations import Ablation, ResampleAblation, ZeroAblation
from patchkit.bases import basis_of
from patchkit.planning.alignment import Alignment, Positions, Source, Supply, Targets, find_targets
from patchkit.planning.cells import Cells, Where
from patchkit.planning.ragged import Index, Ragged
from patchkit.planning.tree import TokenTree
from patchkit.runtime import positions
from patchkit.runtime.cases import Sample
from patchkit.runtime.store import Store
from patchkit.tasks.encoding import Encoded


class Origin(Enum):
    """An origin is one of these, an ablation, or the `id` of a tensor."""

    OTHER_RUN = auto()
    OWN_RUN = auto()
    NOTHING = auto()


def origin_of(value: Any, sample: Sample, direction: str) -> Hashable:
    if value is None or basis_of(value):
        value = sample.ablation or Origin.OTHER_RUN
    elif callable(value):
        value = Origin.NOTHING if sample.tokens is None else Origin.OTHER_RUN
    elif isinstance(value, str):
        value = Origin.OWN_RUN if (value == "clean") == (direction == "noise") else Origin.OTHER_RUN
    if isinstance(value, ZeroAblation):
        return Origin.NOTHING
    return value if isinstance(value, Origin | Ablation) else id(value)


class Table(NamedTuple):
    source: Source
    # The row for each target, from the runs' examples and the cells' wheres, and each target's run, where and position.
    rows: Callable[[Sequence[Encoded], Sequence[Where], Index, Index, Index], Index]


@dataclass(frozen=True)
class Tables:
    """The means and tensors of a job."""

    by_origin: dict[Hashable, Table] = field(default_factory=dict)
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
    direction: str = "noise"
    other_run: Index | None = None
    donor_run: Sequence[dict[ResampleAblation, int]] = ()
    shared: Index | None = None  # for each run of the tree, how many of its first tokens act as in the clean run
    changed_nodes: Index | None = None  # those whose input a corruption changed


def align(runs: PatchedRuns, cells: Cells, tables: Tables, earliest: Index, *, skips: bool) -> Alignment:
    tree = runs.tree
    own_positions = [
        [
            (positions.in_counterfactual if is_displaced else positions.in_prompt)(example, where)
            for where in cells.wheres
        ]
        for example, is_displaced in zip(runs.examples, runs.is_displaced, strict=True)
    ]
    own = find_targets(tree, runs.run, own_positions, runs.run, own_positions)
    numbers: dict[Hashable, int] = {}
    corruption = np.array([sample.corruption for sample in runs.samples])
    _, first_sample, sample_kind = np.unique(corruption, return_index=True, return_inverse=True)
    supply = np.array(
        [
            [
                numbers.setdefault(origin_of(value, runs.samples[sample], runs.direction), len(numbers))
                for value in cells.values
            ]
            for sample in first_sample
        ]
    )[sample_kind]
    strands = Ragged(tree.strands.counts[runs.run])
    supplier = _Supplier(runs, cells, strands, own, own_positions)
    supplies = [supplier.supply(origin, supply == number, tables) for origin, number in numbers.items()]
    return Alignment(cells, strands, tree.strands.items(runs.run)[1], own, supplies, supply, earliest, skips)


@dataclass(frozen=True)
class _Supplier:
    runs: PatchedRuns
    cells: Cells
    strands: Ragged
    own: Targets
    own_positions: Sequence[Positions]

    def supply(self, origin: Hashable, serves: np.ndarray, tables: Tables) -> Supply:
        """`serves` says for which [run, value] it is."""
        own, always = self.own, np.ones(len(self.own.rank), dtype=bool)
        if origin is Origin.NOTHING:
            return Supply(own, None, None, always, always)
        if origin is Origin.OWN_RUN:
            return Supply(own, own.partner, None, ~always, ~always)
        if origin is Origin.OTHER_RUN or isinstance(origin, ResampleAblation):
            return self._from_run(origin, serves)
        table, (base, where) = tables.by_origin[origin], np.divmod(own.of.owner, len(self.cells.wheres))
        examples = self.runs.examples if isinstance(origin, Ablation) else self.runs.task_examples
        rows = table.rows(examples, self.cells.wheres, self.strands.owner[base], where, own.position)
        return Supply(own, rows, table.source, always, always)

    def _from_run(self, origin: Hashable, serves: np.ndarray) -> Supply:
        runs, cells, tree = self.runs, self.cells, self.runs.tree
        assert runs.other_run is not None and runs.shared is not None
        is_used = np.zeros((len(cells.values), len(cells.wheres)), dtype=bool)
        is_used[cells.value, cells.where] = True
        wanted = serves @ is_used  # [run, where]: pairing may be refused where nothing asks for it
        partner_run, ours, theirs = runs.other_run.copy(), list(self.own_positions), list(self.own_positions)
        is_aligned = np.ones(len(partner_run), dtype=bool)
        for number, (example, sample) in enumerate(zip(runs.task_examples, runs.samples, strict=True)):
            if origin is Origin.OTHER_RUN and not sample.is_displaced:
                continue
            if isinstance(origin, ResampleAblation) and origin in sample.donors:
                partner_run[number] = runs.donor_run[number][origin]
            pairs = [
                self._pairs(origin, number, example, where) if needed else ()
                for where, needed in zip(cells.wheres, wanted[number], strict=True)
            ]
            ours[number], theirs[number] = ([[pair[side] for pair in own] for own in pairs] for side in (0, 1))
            is_aligned[number] = False
        targets = find_targets(tree, runs.run, ours, partner_run, ours if is_aligned.all() else theirs)

        base = targets.of.owner // len(cells.wheres)
        run, node = self.strands.owner[base], tree.node(tree.strands.items(runs.run)[1][base], targets.rank)
        alike_until = np.minimum(runs.shared[runs.run], runs.shared[partner_run])[run]
        differs = (targets.rank >= alike_until) | (tree.nodes.rank[targets.partner] != targets.rank)
        is_changed = np.zeros(len(tree.token), dtype=bool)
        is_changed[runs.changed_nodes] = True
        return Supply(
            targets,
            targets.partner,
            None,
            differs,
            differs & (~is_aligned[run] | is_changed[node] | is_changed[targets.partner]),
        )

    def _pairs(self, origin: Hashable, number: int, example: Encoded, where: Where) -> positions.Pairs:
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
