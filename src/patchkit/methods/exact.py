"""Exact patching: one run for each sample and cell, from where it can first differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from patchkit.methods.activity import active_components
from patchkit.metrics import Metric
from patchkit.planning.batches import Batch, Sequences
from patchkit.planning.ragged import NEVER, Index, Ragged, evenly
from patchkit.runtime.cells import NONE, Cells
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.edits import Edit
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.forward import PassPlan
from patchkit.runtime.method import Evidence, Measurement
from patchkit.runtime.placement import cell_edits
from patchkit.runtime.scoring import Scorer

_PASSES_PER_STEP = 12  # between two waits for the device, and two reports of progress
_CELLS_TO_JUDGE_BY = 256


@dataclass(frozen=True)
class Patched:
    """The sequences of some patched runs."""

    sequences: Sequences
    base: Index  # of each sequence, in the chunk's placement
    cell: Index
    first_read: Index  # where its run's reads begin among the outputs


@dataclass(frozen=True)
class Exact:
    is_estimate: ClassVar[bool] = False

    cells: Cells
    direction: str | None

    def needs(self, engine: Engine, cells: Index) -> Needs:
        entries = np.unique(self._entries(engine, cells)).tolist()
        return Needs(self.cells.taps_of(cells), self.cells, entries, self.direction)

    def reference(self, chunk: Chunk) -> Outputs | None:
        return None

    def steps(self, chunk: Chunk, cells: Index, most: int) -> list[Index]:
        engine, placement = chunk.engine, chunk.placement
        lengths = chunk.tree.nodes.counts[placement.sequence]
        if engine.tier.tokens:  # some cells start late, and some not at all
            some = cells[:: -(-len(cells) // _CELLS_TO_JUDGE_BY)]
            lengths = np.maximum(lengths[:, None] - self._starts(chunk, some), 0).mean(1)
        fitting = _PASSES_PER_STEP * engine.budget.tokens // max(int(lengths.sum()), 1) if engine.tier.batch else 8
        if engine.reads_logits:
            fitting = min(fitting, engine.budget.store // (4 * engine.sites.vocabulary * chunk.tree.reads.total))
        return evenly(cells, min(fitting, most))

    def measure(self, scorer: Scorer, cells: Index) -> Measurement:
        chunk, starts = scorer.chunk, self._starts(scorer.chunk, cells)
        ran = starts < NEVER
        sample, cell = np.nonzero(ran)
        values = np.repeat(scorer.unpatched[..., None], len(cells), axis=-1)
        if not len(sample):
            return Measurement(values, ran, lambda *_: None)
        outputs, reads = self.patch(chunk, sample, cells[cell], starts[ran])
        values[..., ran] = scorer.score(sample, outputs)
        run = np.cumsum(ran).reshape(ran.shape) - 1
        return Measurement(values, ran, lambda *place: outputs[reads.span(run[place])].clone() if ran[place] else None)

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: Index, cell: Index) -> list[Evidence]:
        outputs, reads = self.patch(chunk, sample, cell, np.zeros_like(sample))
        return [outputs[reads.span(run)] for run in range(len(sample))]

    def patch(self, chunk: Chunk, sample: Index, cell: Index, start: Index) -> tuple[Outputs, Ragged]:
        """The outputs of these patched runs, and which of them are each run's."""
        run, base = chunk.placement.sequences.items(sample)
        like = chunk.placement.sequence[base]
        start = np.minimum(start[run], chunk.tree.prompt_length[like] - 1)
        sequences = chunk.reruns(like, start, self._entries(chunk.engine, cell)[run])
        reads = Ragged(chunk.answers.reads[chunk.clean_run[sample]])
        return self._run(chunk, Patched(sequences, base, cell[run], reads.starts[run])), reads

    def _entries(self, engine: Engine, cells: Index) -> Index:
        return self.cells.entries(engine.depth_for)[cells]

    def _starts(self, chunk: Chunk, cells: Index) -> Int[np.ndarray, "sample cell"]:
        """The first position at which each cell changes anything, or NEVER."""
        _, member = self.cells.members.items(cells)
        first = chunk.placement.starts(member)
        if chunk.engine.skips_unchanged and (is_component := self.cells.component[member] != NONE).any():
            first[:, is_component] = np.where(
                active_components(chunk, member[is_component]), first[:, is_component], NEVER
            )
        return Ragged(self.cells.members.counts[cells]).reduce(np.minimum, first, axis=1)

    def _run(self, chunk: Chunk, patched: Patched) -> Outputs:
        return chunk.run(patched.sequences, patched.first_read, partial(self._order, chunk, patched))

    def _order(self, chunk: Chunk, patched: Patched, batch: Batch) -> PassPlan:
        return chunk.order(batch, self._edits(chunk, patched, batch))

    def _edits(self, chunk: Chunk, patched: Patched, batch: Batch) -> list[Edit]:
        number = batch.sequences.number
        return cell_edits(batch, chunk.placement, chunk.kept, patched.base[number], patched.cell[number])
