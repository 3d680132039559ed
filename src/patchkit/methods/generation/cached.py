"""Generation on the stream: the prompts run once, and then each step is one pass with a token for each sequence.

The chunk's runs have one made-up token after the prompt. What a patch does to that, it does to every new token.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int

from patchkit.facts import CLEAN
from patchkit.methods.generation.runs import ChunkRuns
from patchkit.planning.batches import Batch, Sequences
from patchkit.planning.ragged import Index, PerSequence, Ragged, combined
from patchkit.runtime.cases import Sample
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import take, upload
from patchkit.runtime.edits import Edit, Record, Store, StoreKey, Write
from patchkit.runtime.elsewhere import AlongFrom
from patchkit.runtime.engine import STREAM
from patchkit.runtime.forward import Outputs, PassPlan
from patchkit.runtime.key_cache import CachedTokens, KeyCache
from patchkit.sites import FROM_EMBEDDINGS, Tap

_NO_RUN = -1


class CachedRuns:
    """Its sequences are the generations, and after them any companions.

    A companion is an unpatched run that reads what one generation writes, for a patch to take its activations.
    """

    def __init__(self, runs: ChunkRuns, start: PerSequence, new_tokens: int, shown: Collection[Tap] = ()) -> None:
        """`start` is the first position that each generation's cell changes. A step keeps the taps that are `shown`."""
        self._chunk = runs.chunk
        self._new_tokens = new_tokens
        self._shown = shown
        self._other_models: dict[StoreKey, tuple[AlongFrom, CachedRuns]] = {}  # by the key of a `From`
        self._generations = len(runs.cell)
        self._store = Store(runs.chunk.store)
        self._run_of_stored_row = _runs_of_new_tokens(runs.chunk)

        speaker, companion_run = self._companions(runs)
        self._speaker = np.append(np.arange(self._generations), speaker)  # the generation whose tokens each reads
        self._run = np.append(runs.run, companion_run)
        self._runs = replace(runs, cell=np.append(runs.cell, np.full_like(speaker, CLEAN)))
        self._cache = _cache_of_prompts(runs.chunk, self._run, new_tokens)
        self._in_rows = np.arange(len(self._run))  # the sequence in each of the cache's first rows
        self.was_moved: Bool[np.ndarray, " sequence"] = np.zeros(len(self._run), dtype=bool)

        first = self._run_prompts(runs, start)
        self._outputs = first.new_empty(new_tokens, *first.shape)
        self._outputs[0] = first
        self._plan: PassPlan | None = None  # of a step, until a sequence leaves

    def outputs(self, live: Index, said: Int[np.ndarray, "generation step"]) -> Outputs:
        """Of the live generations, after what they have said."""
        step = said.shape[1]
        if not step:
            return self._outputs[0]
        self._keep_only(live)
        self._plan = self._plan or self._step_plan()
        for table, other in self._other_models.values():
            other.outputs(live, said)
            for ours, theirs in table.their_tap.items():
                self._store[table.key, ours] = other._store[other._shown_key, theirs]
        sequence = self._in_rows
        position = self._chunk.tree.prompt_length[self._run[sequence]] + step - 1
        cached = CachedTokens(self._cache, np.arange(len(sequence)), position)
        plan = replace(self._plan, cached=cached, said=said[self._speaker[sequence], -1])
        outputs = take(self._chunk.engine.run(plan, self._store), np.argsort(sequence)[: len(live)])
        self._outputs[step].index_copy_(0, upload(live, outputs.device), outputs)
        return outputs

    def outputs_of(self, generation: int, steps: int) -> Outputs:
        return self._outputs[:steps, generation]

    def _run_prompts(self, runs: ChunkRuns, start: PerSequence) -> Outputs:
        """Each cell from its own layer and token, and once for all the draws that sample from it."""
        chunk = self._chunk
        outputs = take(chunk.outputs, chunk.tree.reads.starts[runs.run])
        patched = np.flatnonzero(runs.cell >= 0)
        if not len(patched):
            return outputs
        pair = combined(runs.sample[patched], runs.cell[patched])
        _, first_alike, alike = np.unique(pair, return_index=True, return_inverse=True)
        distinct = patched[first_alike]
        entry = chunk.placement.cells.entries(chunk.engine.depth_for)[runs.cell[distinct]]

        def plan(batch: Batch) -> PassPlan:
            number = distinct[batch.sequences.number]
            cached = CachedTokens(self._cache, number[batch.tokens.owner], batch.rank)
            return replace(chunk.plan(batch, runs.writes(batch, number)), cached=cached)

        reads = Ragged(chunk.tree.reads.counts[runs.run[distinct]])
        sequences = chunk.reruns(runs.run[distinct], start[distinct], entry)
        outputs[patched] = take(chunk.run(map(plan, chunk.batches(sequences)), reads.starts), reads.starts[alike])
        is_copy = distinct[alike] != patched
        self._cache.copy_rows(distinct[alike][is_copy], patched[is_copy])
        return outputs

    def _keep_only(self, live: Index) -> None:
        """The last rows of the cache move into those that have been left, so that the others stay where they are."""
        stays = np.isin(self._speaker[self._in_rows], live)
        if stays.all():
            return
        count = int(stays.sum())
        vacant = np.flatnonzero(~stays[:count])
        moving = count + np.flatnonzero(stays[count:])
        self._cache.copy_rows(moving, vacant)
        self.was_moved[self._in_rows[moving]] = True
        self._in_rows[vacant] = self._in_rows[moving]
        self._in_rows = self._in_rows[:count]
        self._plan = None

    def _companions(self, runs: ChunkRuns) -> tuple[Index, Index]:
        """Each generation that needs one, with the run that it needs."""
        pairs = [np.empty((2, 0), dtype=int)]
        for write in runs.writes(self._step_batch(runs.run), np.arange(self._generations)):
            if (run_read := self._run_read(write)) is not None:
                pairs.append(np.stack([write.tokens, run_read]))
        speaker, run = np.unique(np.concatenate(pairs, axis=1), axis=1)
        return speaker, run

    def _run_read(self, write: Write) -> Index | None:
        """For each of its tokens, if it takes from a run's new token."""
        if write.source != self._chunk.stored.key:
            return None
        run = self._run_of_stored_row[write.rows]
        return None if (run == _NO_RUN).any() else run

    def _step_batch(self, run: PerSequence) -> Batch:
        tree = self._chunk.tree
        every = np.arange(len(run))
        sequences = Sequences(run, run, tree.prompt_length[run], np.full_like(run, FROM_EMBEDDINGS), every)
        return Batch(tree, sequences, Ragged(np.ones_like(run)), every)

    def _step_plan(self) -> PassPlan:
        sequence = self._in_rows
        run = self._run[sequence]
        batch = self._step_batch(run)
        companions = np.flatnonzero(sequence >= self._generations)
        row_of = {(self._speaker[sequence[token]], run[token]): row for row, token in enumerate(companions)}
        recorded = StoreKey("companions", len(self._run))

        records: dict[object, Record] = {}
        writes = []
        for write in self._runs.writes(batch, sequence):
            if (run_read := self._run_read(write)) is not None:
                rows = [row_of[pair] for pair in zip(sequence[write.tokens], run_read, strict=True)]
                write = replace(write, source=recorded, rows=np.array(rows))
                records[write.tap] = Record(write.tap, companions, recorded, np.arange(len(companions)))
            writes.append(write)
        shown = [Record(tap, batch.every_token, self._shown_key, sequence) for tap in self._shown]
        plan = self._chunk.plan(batch, [*records.values(), *writes, *shown])
        return replace(plan, edits=[self._for_new_tokens(edit) for edit in plan.edits if len(edit.tokens)])

    @property
    def _shown_key(self) -> StoreKey:
        return StoreKey("shown", self._generations)

    def _for_new_tokens(self, edit: Edit) -> Edit:
        if not isinstance(edit, Write):
            return edit
        sequence = self._in_rows[edit.tokens]
        for table in self._chunk.engine.tables.values():
            if isinstance(table, AlongFrom) and table.key == edit.source:
                if table.key not in self._other_models:
                    self._other_models[table.key] = table, self._reading_along(table)
                return replace(edit, rows=self._speaker[sequence])
        if edit.columns is None:
            return edit
        # In a pattern, every new token is among the keys= if the made-up one is.
        made_up = self._chunk.tree.prompt_length[self._run[sequence], None]
        return replace(
            edit, columns=np.take_along_axis(edit.columns, np.arange(self._cache.width).clip(max=made_up), 1)
        )

    def _reading_along(self, table: AlongFrom) -> "CachedRuns":
        """Another model's clean runs, one for each generation."""
        other = table.matching(self._chunk.engine)
        cases = [case._replace(samples=[Sample(0, 1.0)]) for case in self._chunk.cases]
        example = self._chunk.tree.run_example[self._run[: self._generations]]
        runs = ChunkRuns(Chunk(other.engine.on(STREAM), cases, Needs()), example, np.full_like(example, CLEAN))
        return CachedRuns(runs, np.zeros_like(example), self._new_tokens, {*table.their_tap.values()})


def _runs_of_new_tokens(chunk: Chunk) -> Index:
    """For each stored row, the run whose made-up token it holds."""
    tree = chunk.tree
    run = np.full(chunk.stored.key.size, _NO_RUN)
    run[chunk.stored.row[tree.nodes.stops - 1]] = tree.sequences.owner
    return run


def _cache_of_prompts(chunk: Chunk, run: PerSequence, new_tokens: int) -> KeyCache:
    tree = chunk.tree
    prompts = Ragged(tree.prompt_length[run])
    slots = np.zeros((len(run), prompts.counts.max() + new_tokens), dtype=int)
    slots[prompts.owner, prompts.rank] = tree.slot[tree.node(run[prompts.owner], prompts.rank)]
    return KeyCache({name: table for (key, name), table in chunk.store.items() if key.name == "cache"}, slots)
