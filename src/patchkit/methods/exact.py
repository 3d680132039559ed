"""Exact patching: one run for each sample and cell, from where it can first differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Int

from patchkit.methods.activity import active_components, expert_starts
from patchkit.metrics import Metric
from patchkit.planning.batches import Batch, Sequences
from patchkit.planning.ragged import NEVER, Index, PerCell, PerRun, PerSequence, Ragged, evenly
from patchkit.runtime.cells import NONE, WHOLE, Cells
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.edits import Edit
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import Outputs, PassPlan
from patchkit.runtime.method import Evidence, Measurement
from patchkit.runtime.scoring import Scorer
from patchkit.values import REPLACE

_PASSES_PER_STEP = 12  # between two waits for the device, and two reports of progress
_CELLS_TO_JUDGE_BY = 256


@dataclass(frozen=True)
class PatchedSequences:
    sequences: Sequences
    base: PerSequence  # in the chunk's placement
    cell: PerSequence


@dataclass(frozen=True)
class Exact:
    is_estimate: ClassVar[bool] = False
    only_writes_cells: ClassVar[bool] = True

    cells: Cells
    direction: str | None

    def needs(self, engine: Engine, cells: Index) -> Needs:
        entries = np.unique(self._entries(engine, cells)).tolist()
        return Needs(self.cells.taps_of(cells), self.cells, entries, self.direction)

    def stand_ins(self, chunk: Chunk) -> Outputs | None:
        return None

    def steps(self, chunk: Chunk, cells: Index, most: int) -> list[Index]:
        engine = chunk.engine
        lengths = chunk.tree.nodes.counts[chunk.placement.sequence]
        if engine.tier.tokens:  # some cells start late, and some not at all
            some = cells[:: math.ceil(len(cells) / _CELLS_TO_JUDGE_BY)]
            lengths = np.maximum(lengths[:, None] - self._starts(chunk, some), 0).mean(1)
        fitting = _PASSES_PER_STEP * engine.budget.tokens // max(int(lengths.sum()), 1) if engine.tier.batch else 8
        if engine.reads_logits:
            fitting = min(fitting, engine.budget.store // (4 * engine.sites.vocabulary * chunk.tree.reads.total))
        return evenly(cells, min(fitting, most))

    def measure(self, scorer: Scorer, cells: Index) -> Measurement:
        """A cell that can change nothing in a sample is not run, and has the values of the unpatched run."""
        starts = self._starts(scorer.chunk, cells)
        ran = starts < NEVER
        values = np.repeat(scorer.unpatched[..., None], len(cells), axis=-1)
        if not ran.any():
            return Measurement(values, ran, lambda *_: None)
        sample, column = np.nonzero(ran)
        outputs, reads = self.patch(scorer.chunk, sample, cells[column], starts[ran])
        values[..., ran] = scorer.score(sample, outputs)
        run = np.cumsum(ran).reshape(ran.shape) - 1
        return Measurement(values, ran, lambda *place: outputs[reads.span(run[place])].clone() if ran[place] else None)

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: PerRun, cell: PerRun) -> list[Evidence]:
        outputs, reads = self.patch(chunk, sample, cell, np.zeros_like(sample))
        return [outputs[reads.span(run)] for run in range(len(sample))]

    def patch(self, chunk: Chunk, sample: PerRun, cell: PerRun, start: PerRun) -> tuple[Outputs, Ragged]:
        """The outputs of these patched runs, and which of them are each run's."""
        run, base = chunk.placement.bases.items(sample)
        original = chunk.placement.sequence[base]
        start = np.minimum(start[run], chunk.tree.prompt_length[original] - 1)
        sequences = chunk.reruns(original, start, self._entries(chunk.engine, cell)[run])
        passes = self._passes(chunk, PatchedSequences(sequences, base, cell[run]))
        reads = Ragged(chunk.answers.reads[chunk.clean_run[sample]])
        return chunk.run(passes, reads.starts[run]), reads

    def _entries(self, engine: Engine, cells: Index) -> PerCell:
        return self.cells.entries(engine.depth_for)[cells]

    def _starts(self, chunk: Chunk, cells: Index) -> Int[np.ndarray, "sample cell"]:
        """The first position at which each cell changes anything, or NEVER."""
        _, member = self.cells.members.items(cells)
        first = chunk.placement.starts(member)
        is_component = self.cells.component[member] != NONE
        if chunk.engine.skips_unchanged and is_component.any():
            is_active = active_components(chunk, member[is_component])
            first[:, is_component] = np.where(is_active, first[:, is_component], NEVER)
        is_expert = self._replaces_one_expert[member]
        if chunk.engine.skips_unchanged and is_expert.any():
            first[:, is_expert] = np.maximum(first[:, is_expert], expert_starts(chunk, member[is_expert]))
        return Ragged(self.cells.members.counts[cells]).reduce(np.minimum, first, axis=1)

    @cached_property
    def _replaces_one_expert(self) -> Bool[np.ndarray, " member"]:
        cells = self.cells
        is_expert = np.array([tap.site == "expert" for tap in cells.taps])[cells.tap]
        replaces = np.array([value.combination is REPLACE for value in cells.values])[cells.value]
        return is_expert & replaces & (cells.unit != WHOLE)

    def _passes(self, chunk: Chunk, patched: PatchedSequences) -> Iterator[PassPlan]:
        for batch in chunk.batches(patched.sequences):
            yield chunk.plan(batch, self._edits(chunk, patched, batch))

    def _edits(self, chunk: Chunk, patched: PatchedSequences, batch: Batch) -> Sequence[Edit]:
        number = batch.sequences.number
        return chunk.placement.cell_edits(batch, chunk.stored, patched.base[number], patched.cell[number])
