"""Reading a patch's two sides out of the store, without a pass."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool

from patchkit.bases import both_coordinates
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index, Ragged, combined, evenly, groups
from patchkit.runtime.chunk import Chunk
from patchkit.runtime.device import Indices
from patchkit.runtime.edits import Present, Write
from patchkit.values import SWAPPED_AT_ONCE, Patched, Swap, as_rows


def stored_batch(chunk: Chunk, base: Index) -> Batch:
    """The stored tokens of some bases, laid out as a batch in padded rows. It is never run."""
    tree = chunk.tree
    placement = chunk.placement
    original = placement.sequence[base]
    start = np.minimum(placement.start[placement.bases.owner[base]], tree.prompt_length[original] - 1)
    sequences = chunk.reruns(original, start, np.zeros_like(original))
    width = (tree.nodes.counts[original] - sequences.start).max()
    return Batch(tree, sequences, Ragged(np.full_like(original, width)), None)


def stored_pieces(
    chunk: Chunk, batch: Batch, write: Write, *arrays: Index, most: int
) -> Iterator[tuple[Present, Patched]]:
    """Up to `most` tokens of an edit at a time, with their activations in the unpatched run.

    `arrays` have an item for each token, and go to the device too.
    """
    table = chunk.table(write.tap)
    rows = chunk.stored.row[batch.node[write.tokens]]
    indices = Indices([*write.arrays, rows, *arrays])
    for piece in evenly(np.arange(len(rows)), most):
        present = Present(slice(piece[0], piece[-1] + 1), chunk.store, indices, table.device)
        yield present, write.pick(table, present, rows)


def active_components(chunk: Chunk, members: Index) -> Bool[np.ndarray, "sample member"]:
    """Whether each member's direction or feature differs anywhere that it is swapped."""
    cells = chunk.placement.cells
    active = np.empty((len(chunk.samples), len(members)), dtype=bool)
    for _, alike in groups(combined(cells.tap[members], cells.where[members], cells.value[members])):
        member = members[alike[0]]
        name = "active", cells.tap[member], cells.where[member], cells.value[member]
        found = chunk.remembered(name, partial(_active, chunk, member))
        active[:, alike] = False if found is None else found[:, cells.component[members[alike]]]
    return active


def _active(chunk: Chunk, member: int) -> Bool[np.ndarray, "sample component"] | None:
    placement = chunk.placement
    base = np.arange(placement.bases.total)
    batch = stored_batch(chunk, base)
    counts = None
    for write, own_base in placement.edits(batch, chunk.stored, base, base, np.full_like(base, member)):
        assert isinstance(write.combination, Swap)
        sample = placement.bases.owner[own_base]
        for present, current in stored_pieces(chunk, batch, write, sample, most=SWAPPED_AT_ONCE):
            with chunk.engine.arithmetic.in_effect():
                ours, theirs = both_coordinates(write.combination.basis, *as_rows(current, write.other(present)))
            if counts is None:
                counts = ours.new_zeros(len(chunk.samples), ours.shape[1], dtype=torch.float32)
            counts.index_add_(0, present.of(sample), (ours != theirs).float())
    return None if counts is None else (counts > 0).cpu().numpy()
