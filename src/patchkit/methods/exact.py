"""Exact patching: one run for each sample and cell, from where it can first differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from patchkit.metrics import Metric
from patchkit.planning.cells import Cells
from patchkit.planning.edits import Edit, restorations
from patchkit.planning.passes import Pass, Strands
from patchkit.planning.ragged import NEVER, Index, Ragged, evenly
from patchkit.planning.taps import Tap
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.forward import Order
from patchkit.runtime.method import Evidence, Measurement
from patchkit.runtime.scoring import Scorer

_PASSES_PER_STEP = 12  # between two waits for the device, and two reports of progress


@dataclass(frozen=True)
class Patched:
    """The strands of some patched runs."""

    strands: Strands
    pair: Index  # of each strand, in the chunk's alignment
    cell: Index
    first_read: Index  # where its run's reads begin among the outputs


@dataclass(frozen=True)
class Exact:
    is_estimate: ClassVar[bool] = False

    cells: Cells
    direction: str

    def needs(self, engine: Engine, cells: Index) -> Needs:
        entries = np.unique(self.cells.entries(engine.depth_for)[cells]).tolist()
        return Needs(self.cells.taps_of(cells), entries, self.direction)

    def steps(self, chunk: Chunk, cells: Index, most: int) -> list[Index]:
        engine, alignment = chunk.engine, chunk.alignment
        lengths = chunk.tree.nodes.counts[alignment.base]
        if engine.tier.tokens:  # the mean over the wheres, some of which start late and some not at all
            lengths = np.maximum(lengths[:, None] - alignment.first, 0).mean(1)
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
        outputs, reads = self._patch(chunk, sample, cells[cell], starts[ran])
        values[..., ran] = scorer.score(sample, outputs)
        run = np.cumsum(ran).reshape(ran.shape) - 1
        return Measurement(values, ran, lambda *place: outputs[reads.span(run[place])].clone() if ran[place] else None)

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: Index, cell: Index) -> list[Evidence]:
        outputs, reads = self._patch(chunk, sample, cell, np.zeros_like(sample))
        return [outputs[reads.span(run)] for run in range(len(sample))]

    def _starts(self, chunk: Chunk, cells: Index) -> Int[np.ndarray, "sample cell"]:
        """The first position at which each cell changes anything, or NEVER."""
        alignment, (_, member) = chunk.alignment, self.cells.members.items(cells)
        first = alignment.first[:, self.cells.where[member]]
        if chunk.engine.tier.tokens:
            # No token has mixed with another yet, so the two runs differ only where their inputs do.
            is_input = np.array([tap == Tap("resid_pre", 0) for tap in self.cells.taps])[self.cells.tap[member]]
            first[:, is_input] = alignment.first_changed[:, self.cells.where[member[is_input]]]
        return Ragged(self.cells.members.counts[cells]).reduce(np.minimum, first, axis=1)

    def _patch(self, chunk: Chunk, sample: Index, cell: Index, start: Index) -> tuple[Outputs, Ragged]:
        """The outputs of these patched runs, and which of them are each run's."""
        run, pair = chunk.alignment.pairs.items(sample)
        entry = self.cells.entries(chunk.engine.depth_for)[cell]
        strands = chunk.reruns(chunk.alignment.base[pair], start[run], entry[run])
        reads = Ragged(chunk.answers.reads[chunk.clean_run[sample]])
        return self._run(chunk, Patched(strands, pair, cell[run], reads.starts[run])), reads

    def _run(self, chunk: Chunk, patched: Patched) -> Outputs:
        return chunk.run(patched.strands, patched.first_read, partial(self._order, chunk, patched))

    def _order(self, chunk: Chunk, patched: Patched, work: Pass) -> Order:
        return chunk.order(work, self._restorations(chunk, patched, work))

    def _restorations(self, chunk: Chunk, patched: Patched, work: Pass) -> list[Edit]:
        number = work.strands.number
        return restorations(work, chunk.alignment, chunk.kept, self.cells, patched.pair[number], patched.cell[number])
