"""A chunk of examples: their unpatched runs, what is stored of those, and passes that start from there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar, cast, overload

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.models.sites import Activation
from patchkit.planning.answers import Answers, answer_tree
from patchkit.planning.batches import Batch, Sequences, row_batches, stream_batches
from patchkit.planning.ragged import NEVER, Index, PerNode, PerRun, PerSample, PerSequence, Ragged, combined, stretches
from patchkit.planning.tree import grow_tree
from patchkit.runtime.cases import Case, list_runs
from patchkit.runtime.cells import Cells
from patchkit.runtime.device import take, upload
from patchkit.runtime.edits import Add, Edit, Probe, Store, StoredTokens, StoreKey, SumProbe, Write
from patchkit.runtime.engine import Engine
from patchkit.runtime.estimated import Estimated
from patchkit.runtime.forward import Outputs, PassPlan
from patchkit.runtime.placement import Partners, PatchedRuns, Placement
from patchkit.sites import EMBEDDINGS, FROM_EMBEDDINGS, Entry, Tap
from patchkit.values import REPLACE, Combination

_PROBES = StoreKey("probes", 0)
_LAST_PROBE = StoreKey("last probe", 0)

T = TypeVar("T")


@dataclass(frozen=True)
class Needs:
    """What a method asks of the unpatched runs."""

    taps: Collection[Tap] = ()
    cells: Cells | None = None  # the patches that it will make; without any, every token is stored
    entries: Sequence[int] = (FROM_EMBEDDINGS,)  # the depths at which its tokens join, ascending
    direction: str | None = "denoise"  # None if there is no corruption
    last_only: bool = False  # nothing before the last position is patched or looked at
    reads_logits: bool = True  # if not, passes end after the last of the taps, and give no outputs
    values_per_sample: int = 0  # numbers that the method itself holds
    values_per_token: int = 0

    @cached_property
    def stored_taps(self) -> list[Tap]:
        brought = (tap for depth in self.entries if depth != FROM_EMBEDDINGS for tap in Entry.at(depth).stored)
        return sorted({*self.taps, *brought})


class AlongTable(ABC):
    """A table whose rows depend on a chunk's continuations, so that each chunk fills it anew."""

    @property
    @abstractmethod
    def row_bytes(self) -> int: ...

    @abstractmethod
    def read_along(self, chunk: "Chunk") -> Store:
        """A row for each node of the chunk's clean runs, which have not run yet."""


def along_tables(engine: Engine, needs: Needs) -> list[AlongTable]:
    values = [value for cells in (needs.cells, engine.given) if cells for value in cells.values]
    tables = [(source, table) for source, table in engine.tables.items() if isinstance(table, AlongTable)]
    return [table for source, table in tables if any(source in value.sources for value in values)]


class _OtherEmbeddings(NamedTuple):
    """Noise for some tokens' embeddings, or what takes their place."""

    combination: Combination
    key: StoreKey
    row: PerNode  # -1 where there is none


class Chunk:
    """Examples that run together. Making one runs their clean and corrupted prompts, and stores what `needs` says."""

    def __init__(self, engine: Engine, cases: Sequence[Case], needs: Needs, *, is_run: bool = True) -> None:
        self.engine = engine
        self.cases = cases
        self.needs = needs
        self.store = Store(engine.table_rows)
        self._remembered: dict[Hashable, object] = {}

        self.runs = runs = list_runs(cases, engine.given.wheres if engine.given else ())
        self.samples = runs.samples
        self.clean_run: PerSample = runs.samples_of.owner  # which is also the sample's example
        self.corrupted_run: PerSample = runs.corrupted
        self.patched_run: PerSample = self.corrupted_run if needs.direction == "denoise" else self.clean_run
        self.answers = Answers.of([answer_tree(case.answers, case.foils, engine.tier.forks) for case in cases])
        self.tree = grow_tree(runs.prompts, runs.example, runs.shareable, self.answers, share=engine.tier.tokens)
        self.stored = self._tokens_to_store()
        for table in along_tables(engine, needs):
            self.store |= table.read_along(self)
        if not needs.reads_logits:
            self._store_activations()
        elif is_run:
            self.outputs = self.run(self._unpatched_passes(), self._first_reads)

    @property
    def _first_reads(self) -> PerSequence:
        return self.tree.reads.starts[self.tree.sequences.owner]

    def _store_activations(self) -> None:
        next_block = max(tap.layer if tap.site == "resid_pre" else tap.layer + 1 for tap in self.needs.taps)
        stop_at = None if self.engine.user_code else Tap("resid_pre", next_block)  # a hook may count on whole calls
        for plan in self._unpatched_passes():
            self.engine.run(replace(plan, needs_every_token=True, stop_at=stop_at), self.store)

    def run_along(self, sample: PerRun, cell: PerRun) -> list[Outputs] | None:
        """For a chunk that has not run: its unpatched runs and these patched ones, as whole prompts in one pass.

        At each tap the former are stored before the latter take from them. Gives the patched runs' outputs, or None
        if all do not fit one batch, and then only the unpatched have run.
        """
        placement = self.placement
        run, base = placement.bases.items(sample)
        unpatched = len(self.tree.start)
        original = np.append(np.arange(unpatched), placement.sequence[base])
        sequences = self.reruns(original, np.zeros_like(original), np.zeros_like(original))
        batch, *more = self.batches(sequences)
        if more:
            self.outputs = self.run(self._unpatched_passes(), self._first_reads)
            return None

        is_patched = batch.sequences.number >= unpatched
        records = self.stored.records(batch, self.needs.stored_taps, ~is_patched[batch.tokens.owner])
        patched = np.flatnonzero(is_patched)
        number = batch.sequences.number[patched] - unpatched
        which, member = placement.cells.members.items(cell[run[number]])
        writes = [
            write for write, _ in placement.edits(batch, self.stored, patched[which], base[number][which], member)
        ]
        reads = Ragged(np.append(self.tree.reads.total, self.answers.reads[self.clean_run[sample]]))
        first_read = np.append(self._first_reads, reads.starts[1:][run])
        outputs = self.run([self.plan(batch, [*records, *writes])], first_read)
        self.outputs, *of_patched = outputs.split(reads.counts.tolist())
        return of_patched

    def _tokens_to_store(self) -> StoredTokens:
        """Those from which some cell may start, and those that it may take."""
        tree = self.tree
        if self.needs.last_only and not self.needs.cells:
            return StoredTokens.of(tree, np.flatnonzero(tree.nodes.rank >= tree.prompt_length[tree.nodes.owner] - 1))
        if not (self.engine.tier.tokens and self.needs.cells):
            return StoredTokens.of(tree, np.arange(tree.nodes.total if self.needs.stored_taps else 0))
        placement = self.placement
        earliest = tree.prompt_length - 1  # the audit may start a run there
        np.minimum.at(earliest, placement.sequence, placement.start[placement.bases.owner])
        nodes = [np.flatnonzero(tree.nodes.rank >= earliest[tree.nodes.owner])]
        for targets in (rows.targets for rows in placement.source_rows if rows.is_run):
            nodes.append(targets.partner[targets.rank >= placement.start[placement.run_of(targets)]])
        return StoredTokens.of(tree, np.concatenate(nodes))

    def _unpatched_passes(self) -> Iterator[PassPlan]:
        every = np.arange(len(self.tree.start))
        sequences = Sequences(every, self.tree.clean, self.tree.start, np.full_like(every, FROM_EMBEDDINGS), every)
        # A last token may take what the last MLP gave at a token that is not read.
        needs_every_token = any(sample.donors or not sample.lines_up for sample in self.samples)
        for batch in self.batches(sequences):
            plan = self.plan(batch, self.stored.records(batch, self.needs.stored_taps))
            yield replace(plan, fills_cache=True, needs_every_token=needs_every_token)

    @cached_property
    def placement(self) -> Placement:
        """Of the method's cells, on each sample's patched run."""
        assert self.needs.cells is not None
        tree = self.tree
        is_denoising = self.needs.direction == "denoise"
        examples = [self.cases[example].example for example in self.clean_run]
        changes, position = self._changes
        is_clean = np.arange(len(self.runs.example)) < len(self.cases)
        patched = PatchedRuns(
            tree=tree,
            run=self.patched_run,
            texts=[self.runs.texts[run] for run in self.patched_run],
            examples=examples,
            corruption=[sample.corruption for sample in self.samples],
            partners=Partners(
                samples=self.samples,
                other_run=self.clean_run if is_denoising else self.corrupted_run,
                donor_runs=self.runs.donors,
                like_clean=np.where(is_clean, NEVER, self.runs.shareable),
                changed_nodes=tree.nodes_at(self.corrupted_run[changes.owner], position)[0],
            ),
        )
        skips = self.engine.skips_unchanged
        last = tree.prompt_length[tree.sequences.starts[self.patched_run]] - 1
        earliest = last if skips and self.needs.last_only else np.zeros_like(last)
        return Placement(patched, self.needs.cells, self.engine.tables, earliest=earliest, skips=skips)

    @cached_property
    def _given(self) -> Placement:
        assert self.engine.given is not None
        every = np.arange(len(self.runs.example))
        examples = [self.cases[example].example for example in self.runs.example]
        patched = PatchedRuns(
            tree=self.tree, run=every, texts=self.runs.texts, examples=examples, corruption=[0] * len(every)
        )
        return Placement(patched, self.engine.given, self.engine.tables, earliest=np.zeros_like(every), skips=False)

    @cached_property
    def _changes(self) -> tuple[Ragged, Index]:
        """The positions that each sample's corruption changed."""
        return Ragged.flatten([sample.changed for sample in self.samples])

    @cached_property
    def _other_embeddings(self) -> list[_OtherEmbeddings]:
        noise = {number: own.noise for number, own in enumerate(self.samples) if own.noise is not None}
        given = {number: own.embeddings for number, own in enumerate(self.samples) if own.embeddings is not None}
        found = []
        if noise:
            found.append(
                self._stored_embeddings(Add(), noise, upload(np.concatenate([*noise.values()]), self.engine.device))
            )
        if given:
            found.append(self._stored_embeddings(REPLACE, given, torch.cat([*given.values()])))
        return found

    def _stored_embeddings(
        self, combination: Combination, samples: Collection[int], table: Float[Tensor, "changed width"]
    ) -> _OtherEmbeddings:
        changes, position = self._changes
        _, change = changes.items(np.array([*samples]))
        nodes, table_row = self.tree.nodes_at(self.corrupted_run[changes.owner[change]], position[change])
        row = np.full(len(self.tree.token), -1)
        row[nodes] = table_row
        key = StoreKey(combination, len(table))
        self.store[key, EMBEDDINGS] = table[:, None]
        return _OtherEmbeddings(combination, key, row)

    def reruns(self, original: Index, start: Index, entry: Index) -> Sequences:
        """Sequences that run those of the tree again, from `start` and `entry` if the tier can leave work out."""
        tier = self.engine.tier
        return Sequences(
            original=original,
            prefix_from=original,
            start=start if tier.tokens else np.zeros_like(start),
            entry=entry if tier.layers else np.full_like(entry, FROM_EMBEDDINGS),
            number=np.arange(len(original)),
        )

    def batches(self, sequences: Sequences, *, share: int = 1) -> Iterator[Batch]:
        """Each takes up to one `share`-th of the budget."""
        engine = self.engine
        tokens = max(engine.budget.tokens // share, 1)
        if engine.tier.tokens:
            return stream_batches(self.tree, sequences, tokens)
        if engine.reads_logits:  # at every position, as the model gives them
            tokens = min(tokens, 8 * engine.budget.logits // (4 * engine.sites.vocabulary))
        return row_batches(self.tree, sequences, tokens if engine.tier.batch else 0, padding=engine.tier.padding)

    def plan(self, batch: Batch, edits: Sequence[Edit] = ()) -> PassPlan:
        """A pass with these edits, after those that every run has."""
        return PassPlan(batch, [*self._corrupting_edits(batch), *self._given_edits(batch), *edits], self.stored)

    def _corrupting_edits(self, batch: Batch) -> Iterator[Edit]:
        for combination, key, row in self._other_embeddings:
            tokens = np.flatnonzero(row[batch.node] >= 0)
            yield Write(EMBEDDINGS, tokens, key, row[batch.node[tokens]], combination)

    def _given_edits(self, batch: Batch) -> list[Write]:
        if (given := self.engine.given) is None:
            return []
        # What a token brings with it when it joins was stored with these patches made.
        last_depth = np.array([tap.last_depth_to_compute for tap in given.taps])[given.tap]
        sequence, member = np.nonzero(batch.sequences.entry[:, None] <= last_depth)
        base = batch.sequences.original[sequence]
        return [write for write, _ in self._given.edits(batch, self.stored, sequence, base, member)]

    def run(self, plans: Iterable[PassPlan], first_read: PerSequence) -> Outputs:
        """The reads of the sequence with number i land from row `first_read[i]` of the outputs on."""
        outputs = []
        places = []
        for plan in plans:
            outputs.append(self.engine.run(plan, self.store))
            places.append(plan.batch.read_places(first_read))
        return take(torch.cat(outputs), np.argsort(np.concatenate(places)))

    def run_for_gradients(self, plan: PassPlan, taps: Sequence[Tap]) -> tuple[Outputs, dict[Tap, Activation]]:
        """One pass's outputs, and for each tap a tensor whose gradient is that of the activation there."""
        every = plan.batch.every_token
        probes = [(SumProbe if tap.site == "expert" else Probe)(tap, every, _PROBES) for tap in taps]
        if self.engine.given:  # which may cut off all other probes, and leave the outputs with no gradient at all
            probes.append(Probe(Tap("resid_post", len(self.engine.sites.blocks) - 1), every, _LAST_PROBE))
        with torch.enable_grad():
            outputs = self.engine.run(replace(plan, edits=[*plan.edits, *probes]), self.store)
        return outputs, {tap: self.store.pop((_PROBES, tap)) for tap in taps}

    def outputs_of(self, runs: Index) -> Outputs:
        return take(self.outputs, self.tree.reads.items(runs)[1])

    def table(self, tap: Tap) -> Activation:
        """The stored tokens' activations."""
        return self.store[self.stored.key, tap]

    def prompt_activations(self, tap: Tap, example: int) -> Activation:
        """At every prompt token of all the example's runs."""
        run = np.flatnonzero(self.runs.example == example)
        tokens = Ragged(self.tree.prompt_length[self.tree.sequences.starts[run]])
        nodes = self.tree.node(self.tree.sequences.starts[run][tokens.owner], tokens.rank)
        return take(self.table(tap), self.stored.row[nodes])

    def remembered(self, name: Hashable, compute: Callable[[], T]) -> T:
        """For what a method needs again in its later steps."""
        if name not in self._remembered:
            self._remembered[name] = compute()
        return cast(T, self._remembered[name])

    @overload
    def mean_of_draws(self, values: Estimated) -> Estimated: ...

    @overload
    def mean_of_draws(self, values: np.ndarray) -> np.ndarray: ...

    def mean_of_draws(
        self, values: Float[np.ndarray, "*kind sample cell"] | Estimated
    ) -> Float[np.ndarray, "corruption *kind example cell"] | Estimated:
        corruption = np.array([sample.corruption for sample in self.samples])
        draws = stretches(combined(self.clean_run, corruption))  # samples lie by example, and then by corruption
        weights = np.array([sample.weight for sample in self.samples])
        has_several = len(draws.counts) < len(corruption)
        if isinstance(values, Estimated):
            means = values.summed(draws.owner, weights) if has_several else values
            return means.dealt(len(draws.counts) // len(self.cases))
        if has_several:
            values = draws.reduce(np.add, values * weights[:, None], axis=-2)
        by_corruption = values.reshape(*values.shape[:-2], len(self.cases), -1, values.shape[-1])
        return np.moveaxis(by_corruption, -2, 0)
