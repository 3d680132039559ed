"""The unpatched runs of a chunk of examples, and what is stored of them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from patchkit.ablations import ResampleAblation
from patchkit.planning.answers import Answers, answer_tree
from patchkit.planning.batches import Batch, Sequences
from patchkit.planning.ragged import NEVER, Ids, Index, Ragged, common_prefix
from patchkit.planning.tree import TokenTree, grow_tree
from patchkit.runtime import cases as positions
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.cells import Cells
from patchkit.runtime.device import take, upload
from patchkit.runtime.edits import Edit, Kept, Operation, Store, StoreKey, keep
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.forward import PassPlan
from patchkit.runtime.placement import PatchedRuns, Placement, align, patch_edits
from patchkit.sites import EMBEDDINGS, FROM_EMBEDDINGS, Entry, Tap
from patchkit.tasks.encoding import Encoded


@dataclass(frozen=True)
class Runs:
    samples: list[Sample]
    samples_of: Ragged  # each case
    corrupted: Index  # each sample's corrupted run; its clean one if it has none
    donors: list[dict[ResampleAblation, int]]  # each sample's other runs
    example: Index  # of each run, as are the rest
    prompts: list[Ids]
    texts: list[Encoded]  # whose prompt or counterfactual that is
    is_displaced: list[bool]  # it has the counterfactual's positions, and those are not the prompt's
    shareable: Index  # how many first tokens it may take from another run that has them


def list_runs(cases: Sequence[Case], given: Cells | None) -> Runs:
    """Two runs share a prefix only up to where their inputs or their `given` patches may differ."""

    def first_given(text: Encoded, is_displaced: bool = False) -> int:
        if given is None:
            return NEVER
        find = positions.in_counterfactual if is_displaced else positions.in_prompt
        return min((position for where in given.wheres for position in find(text, where)), default=NEVER)

    rows = [
        (number, case.example.tokens, case.example, False, first_given(case.example))
        for number, case in enumerate(cases)
    ]
    corrupted, donors = [], []
    for number, case in enumerate(cases):
        example, clean_given = case.example, rows[number][-1]
        for sample in case.samples:
            corrupted.append(number if sample.tokens is None else len(rows))
            if sample.tokens is not None:
                patched = min(clean_given, first_given(example, True)) if sample.is_displaced else NEVER
                rows.append((number, sample.tokens, example, sample.is_displaced, min(sample.changed[0], patched)))
            donors.append({ablation: len(rows) + index for index, ablation in enumerate(sample.donors)})
            for donor in sample.donors.values():
                alike = min(common_prefix(example.tokens, donor.tokens), len(donor.tokens) - 1, len(example.tokens) - 1)
                rows.append((number, donor.tokens, donor, False, min(alike, clean_given, first_given(donor))))
    run_example, prompts, texts, is_displaced, shareable = map(list, zip(*rows, strict=True))
    return Runs(
        samples=[sample for case in cases for sample in case.samples],
        samples_of=Ragged(np.array([len(case.samples) for case in cases])),
        corrupted=np.array(corrupted, dtype=int),
        donors=donors,
        example=np.array(run_example),
        prompts=prompts,
        texts=texts,
        is_displaced=is_displaced,
        shareable=np.array(shareable),
    )


@dataclass(frozen=True)
class Needs:
    """What a method asks of the unpatched runs."""

    taps: Collection[Tap] = ()
    cells: Cells | None = None  # the patches that it will make; without any, every token is kept
    entries: Sequence[int] = (FROM_EMBEDDINGS,)  # the depths at which its tokens join, ascending
    direction: str | None = "denoise"  # None if there is no corruption
    last_only: bool = False  # a patch before the last position cannot matter
    values_per_sample: int = 0  # numbers that the method itself holds
    values_per_token: int = 0

    @cached_property
    def stored(self) -> list[Tap]:
        brought = (tap for depth in self.entries if depth != FROM_EMBEDDINGS for tap in Entry.at(depth).stored)
        return sorted({*self.taps, *brought})


class Override(NamedTuple):
    """Embeddings that are not those of the tokens."""

    operation: Operation
    source: StoreKey
    row: Index  # of each node of the tree, or -1


@dataclass(frozen=True)
class Chunk:
    """Examples that run together."""

    engine: Engine
    cases: Sequence[Case]
    needs: Needs
    store: Store
    memo: dict[Any, Any] = field(default_factory=dict)  # for a method, between its steps

    @cached_property
    def runs(self) -> Runs:
        return list_runs(self.cases, self.engine.given)

    @property
    def samples(self) -> list[Sample]:
        return self.runs.samples

    @property
    def clean_run(self) -> Index:
        """Of each sample. It is also the sample's example."""
        return self.runs.samples_of.owner

    @property
    def corrupted_run(self) -> Index:
        return self.runs.corrupted

    @property
    def base_run(self) -> Index:
        """The run of each sample that is patched."""
        return self.corrupted_run if self.needs.direction == "denoise" else self.clean_run

    @cached_property
    def answers(self) -> Answers:
        return Answers.of([answer_tree(case.answers, case.foils, self.engine.tier.forks) for case in self.cases])

    @cached_property
    def tree(self) -> TokenTree:
        runs = self.runs
        return grow_tree(runs.prompts, runs.example, runs.shareable, self.answers, share=self.engine.tier.tokens)

    @cached_property
    def _changes(self) -> tuple[Ragged, Index]:
        return Ragged.flatten([sample.changed for sample in self.samples])

    @cached_property
    def placement(self) -> Placement:
        """Of the method's cells, on each sample's base run."""
        assert self.needs.cells is not None
        tree, runs, (changes, position) = self.tree, self.runs, self._changes
        denoising, skips = self.needs.direction == "denoise", self.engine.skips_unchanged
        examples = [self.cases[example].example for example in self.clean_run]
        patched = PatchedRuns(
            tree=tree,
            run=self.base_run,
            examples=examples,
            is_displaced=[denoising and sample.is_displaced for sample in self.samples],
            task_examples=examples,
            samples=self.samples,
            other_run=self.clean_run if denoising else self.corrupted_run,
            donor_run=runs.donors,
            shared=np.where(np.arange(len(runs.example)) < len(self.cases), NEVER, runs.shareable),
            changed_nodes=tree.nodes_at(self.corrupted_run[changes.owner], position)[0],
        )
        last = tree.prompt_length[tree.sequences.starts[self.base_run]] - 1
        return align(
            patched, self.needs.cells, self.engine.tables, last * (skips and self.needs.last_only), skips=skips
        )

    @cached_property
    def _given(self) -> Placement:
        assert self.engine.given is not None
        runs, every = self.runs, np.arange(len(self.runs.example))
        task_examples = [self.cases[example].example for example in runs.example]
        patched = PatchedRuns(
            self.tree, every, runs.texts, runs.is_displaced, task_examples, [Sample(0, 1)] * len(every)
        )
        return align(patched, self.engine.given, self.engine.tables, np.zeros_like(every), skips=False)

    @cached_property
    def kept(self) -> Kept:
        """The tokens from which some cell may start, and those that it may take."""
        tree = self.tree
        if not (self.engine.tier.tokens and self.needs.cells):
            return keep(tree.slot, np.arange(tree.nodes.total if self.needs.stored else 0))
        placement = self.placement
        start = placement.start[placement.sequences.owner]
        earliest = tree.prompt_length - 1  # the audit may start a run there
        np.minimum.at(earliest, placement.sequence, start)
        nodes = [np.flatnonzero(tree.nodes.rank >= earliest[tree.nodes.owner])]
        for targets in (supply.targets for supply in placement.supplies if supply.is_run):
            nodes.append(targets.partner[targets.rank >= start[targets.of.owner // len(placement.cells.wheres)]])
        return keep(tree.slot, np.concatenate(nodes))

    @cached_property
    def _overrides(self) -> list[Override]:
        (changes, position), overrides = self._changes, []
        for operation, name in (Operation.ADD, "noise"), (Operation.REPLACE, "embeddings"):
            if chosen := [number for number, sample in enumerate(self.samples) if getattr(sample, name) is not None]:
                values = [getattr(self.samples[number], name) for number in chosen]
                table = upload(np.concatenate(values), self.engine.device) if name == "noise" else torch.cat(values)
                _, change = changes.items(np.array(chosen))
                nodes, row_of_table = self.tree.nodes_at(self.corrupted_run[changes.owner[change]], position[change])
                row = np.full(len(self.tree.token), -1)
                row[nodes] = row_of_table
                overrides.append(Override(operation, source := StoreKey(name, len(table)), row))
                self.store[source, EMBEDDINGS] = table[:, None]
        return overrides

    def order(self, batch: Batch, edits: Sequence[Edit]) -> PassPlan:
        """A pass with these edits, after those that every run has."""
        return PassPlan(batch, [*self._corrupting_edits(batch), *self._given_edits(batch), *edits], self.kept)

    def _corrupting_edits(self, batch: Batch) -> Iterator[Edit]:
        for operation, source, row in self._overrides:
            tokens = np.flatnonzero(row[batch.node] >= 0)
            yield Edit(EMBEDDINGS, operation, source, tokens, row[batch.node[tokens]])

    def _given_edits(self, batch: Batch) -> Iterator[Edit]:
        if (given := self.engine.given) is None:
            return
        # What a token brings with it when it joins was stored with these patches made.
        last_entry = np.array([tap.last_depth_to_compute for tap in given.taps])[given.tap]
        sequence, member = np.nonzero(batch.sequences.entry[:, None] <= last_entry)
        yield from patch_edits(batch, self._given, self.kept, sequence, batch.sequences.like[sequence], member)

    def reruns(self, like: Index, start: Index, entry: Index) -> Sequences:
        """Sequences that run those of the tree again, from `start` and `entry` if the tier can leave work out."""
        tier = self.engine.tier
        entry = entry if tier.layers else np.full_like(entry, FROM_EMBEDDINGS)
        return Sequences(like, like, start if tier.tokens else np.zeros_like(start), entry, np.arange(len(like)))

    def run(self, sequences: Sequences, first_read: Index, order: Callable[[Batch], PassPlan]) -> Outputs:
        return self.run_passes(self.engine.passes(self.tree, sequences), first_read, order)

    def run_passes(self, passes: Iterable[Batch], first_read: Index, order: Callable[[Batch], PassPlan]) -> Outputs:
        """The reads of the sequence with number i land from row `first_read[i]` of the outputs on."""
        outputs, places = [], []
        for batch in passes:
            outputs.append(self.engine.run(order(batch), self.store))
            places.append(batch.read_places(first_read))
        return take(torch.cat([part for part in outputs if part is not None]), np.argsort(np.concatenate(places)))

    @cached_property
    def outputs(self) -> Outputs:
        """Of every unpatched run. They run when this is first read."""
        tree, every = self.tree, np.arange(len(self.tree.start))
        sequences = Sequences(every, tree.clean, tree.start, np.full_like(every, FROM_EMBEDDINGS), every)
        # A last token may take what the last MLP gave at a token that is not read.
        is_whole = any(sample.is_displaced or sample.donors for sample in self.samples)

        def order(batch: Batch) -> PassPlan:
            records = self.kept.edits(batch, self.needs.stored, Operation.RECORD)
            return replace(self.order(batch, records), keeps_keys=True, needs_every_token=is_whole)

        return self.run(sequences, tree.reads.starts[tree.sequences.owner], order)

    def outputs_of(self, runs: Index) -> Outputs:
        return take(self.outputs, self.tree.reads.items(runs)[1])


def run_chunk(engine: Engine, cases: Sequence[Case], needs: Needs) -> Chunk:
    chunk = Chunk(engine, cases, needs, Store(engine.tables.store))
    _ = chunk.outputs
    return chunk
