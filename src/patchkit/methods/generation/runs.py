"""A run that writes, and how such runs go through the model as whole prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from patchkit.facts import CLEAN, CORRUPTED
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Ids, Index, PerSequence, Ragged
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.chunk_sizes import in_chunks
from patchkit.runtime.device import take
from patchkit.runtime.edits import Write
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import Outputs
from patchkit.sites import FROM_EMBEDDINGS
from patchkit.tasks.encoding import Encoded
from patchkit.values import Donor, Run


class Generation(NamedTuple):
    """One continuation to write."""

    example: Encoded
    sample: Sample
    cell: int  # or CLEAN or CORRUPTED
    seed: int  # of its noise, if it is sampled

    def along(self, tokens: Ids) -> Case:
        return Case.of_prompt(self.example, tokens)._replace(samples=[self.sample])


@dataclass(frozen=True)
class ChunkRuns:
    """Some generations in a chunk, where each run is one sequence."""

    chunk: Chunk
    sample: PerSequence
    cell: PerSequence

    @property
    def run(self) -> PerSequence:
        """The unpatched run whose tokens each has."""
        chunk = self.chunk
        unpatched = [chunk.clean_run[self.sample], chunk.corrupted_run[self.sample]]
        return np.select([self.cell == CLEAN, self.cell == CORRUPTED], unpatched, chunk.patched_run[self.sample])

    def writes(self, batch: Batch, number: Index) -> list[Write]:
        """The patches of a batch whose sequences are those with these numbers."""
        patched = np.flatnonzero(self.cell[number] >= 0)
        if not len(patched):
            return []
        placement = self.chunk.placement
        which, member = placement.cells.members.items(self.cell[number[patched]])
        sequence = patched[which]
        edits = placement.edits(batch, self.chunk.stored, sequence, self.sample[number[sequence]], member)
        return [write for write, _ in edits if len(write.tokens)]


def outputs_along(
    engine: Engine, needs: Needs, generations: Sequence[Generation], said: Sequence[Ids]
) -> Iterator[tuple[Outputs, Ragged]]:
    """Of some generations at a time: after the prompt and after each token that it has said, with no cache."""
    cell = np.array([generation.cell for generation in generations])
    sources = [source for value in needs.cells.values for source in value.sources] if needs.cells else []
    takes_from_runs = any(isinstance(source, Run | Donor) for source in sources)
    for cases in in_chunks(engine, map(Generation.along, generations, said), needs, len(generations)):
        own, cell = np.split(cell, [len(cases)])
        chunk = Chunk(engine, cases, needs, is_run=takes_from_runs and bool((own >= 0).any()))
        runs = ChunkRuns(chunk, np.arange(len(cases)), own)
        sequences = chunk.reruns(runs.run, np.zeros_like(own), np.full_like(own, FROM_EMBEDDINGS))
        plans = (chunk.plan(batch, runs.writes(batch, batch.sequences.number)) for batch in chunk.batches(sequences))
        reads = Ragged(chunk.answers.reads)
        yield chunk.run(plans, reads.starts), reads


def last_outputs(engine: Engine, needs: Needs, generations: Sequence[Generation], said: Sequence[Ids]) -> Outputs:
    found = outputs_along(engine, needs, generations, said)
    return torch.cat([take(outputs, reads.stops - 1) for outputs, reads in found])


def all_outputs(engine: Engine, needs: Needs, generations: Sequence[Generation], said: Sequence[Ids]) -> Outputs:
    return torch.cat([outputs for outputs, _ in outputs_along(engine, needs, generations, said)])
