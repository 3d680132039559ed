"""Reading a patch's two sides out of the store, without a pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from patchkit.bases import both_coordinates
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index, Ragged, evenly, groups
from patchkit.runtime.chunk import Chunk
from patchkit.runtime.device import Indices
from patchkit.runtime.edits import SWAPPED_AT_ONCE, Edit, EditPart
from patchkit.runtime.placement import patch_edits


def stored_pass(chunk: Chunk, base: Index) -> Batch:
    """The kept tokens of some bases, laid out as a pass in padded rows. It is never run."""
    tree, placement = chunk.tree, chunk.placement
    like = placement.sequence[base]
    start = np.minimum(placement.start[placement.sequences.owner[base]], tree.prompt_length[like] - 1)
    sequences = chunk.reruns(like, start, np.zeros_like(like))
    return Batch(tree, sequences, Ragged(np.full_like(like, (tree.nodes.counts[like] - sequences.start).max())), None)


class BothSides(NamedTuple):
    """Some tokens of an edit, with their activations in the unpatched run."""

    part: EditPart
    current: Tensor

    def flat(self) -> tuple[Tensor, Tensor | None]:
        """The current rows and the source's, [token, width]."""
        current, other = self.current.flatten(1), self.part.other()
        return current, None if other is None else other.flatten(1).to(current.dtype)


def sides(chunk: Chunk, batch: Batch, edit: Edit, *arrays: Index, most: int = 2**30) -> Iterator[BothSides]:
    """In pieces of at most `most` tokens. `arrays` have an item for each token, and go to the device too."""
    table, rows = chunk.store[chunk.kept.source, edit.tap], chunk.kept.row[batch.node[edit.tokens]]
    indices = Indices([*edit.arrays, rows, *arrays])
    for piece in evenly(np.arange(len(rows)), most):
        part = EditPart(edit, slice(piece[0], piece[-1] + 1), chunk.store, indices, table.device)
        yield BothSides(part, part.pick(table, part.index(rows)))


def active_components(chunk: Chunk, members: Index) -> Bool[np.ndarray, "sample member"]:
    """Whether each member's direction or feature differs anywhere that it is swapped."""
    cells, active = chunk.placement.cells, np.empty((len(chunk.samples), len(members)), dtype=bool)
    kinds = np.ravel_multi_index(
        (cells.tap[members], cells.where[members], cells.value[members]),
        (len(cells.taps), len(cells.wheres), len(cells.values)),
    )
    for kind, alike in groups(kinds):
        if (key := ("active", kind)) not in chunk.memo:
            chunk.memo[key] = _active(chunk, members[alike[0]])
        found = chunk.memo[key]
        active[:, alike] = False if found is None else found[:, cells.component[members[alike]]]
    return active


def _active(chunk: Chunk, member: int) -> Bool[np.ndarray, "sample component"] | None:
    placement, counts = chunk.placement, None
    base = np.arange(placement.sequences.total)
    batch = stored_pass(chunk, base)
    for edit in patch_edits(batch, placement, chunk.kept, base, base, np.full_like(base, member)):
        sample = placement.sequences.owner[edit.item]
        for piece in sides(chunk, batch, edit, sample, most=SWAPPED_AT_ONCE):
            with chunk.engine.arithmetic.in_effect():
                ours, theirs = both_coordinates(edit.function, *piece.flat())
            counts = (
                ours.new_zeros(len(chunk.samples), ours.shape[1], dtype=torch.float32) if counts is None else counts
            )
            counts.index_add_(0, piece.part.index(sample), (ours != theirs).float())
    return None if counts is None else (counts > 0).cpu().numpy()
