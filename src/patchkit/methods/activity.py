"""Reading a patch's two sides out of the store, without a pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Int

from patchkit.bases import both_coordinates
from patchkit.models.terms import dense_tokens
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import NEVER, Index, Ragged, combined, evenly, groups
from patchkit.runtime.cells import Cells
from patchkit.runtime.chunk import Chunk
from patchkit.runtime.device import Indices, on_host
from patchkit.runtime.edits import Present, Write
from patchkit.values import REPLACE, SWAPPED_AT_ONCE, Patched, Swap, as_rows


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
    for member, alike in _alike(cells, members):
        name = "active", cells.tap[member], cells.where[member], cells.value[member]
        found = chunk.remembered(name, partial(_active, chunk, member))
        active[:, alike] = False if found is None else found[:, cells.component[members[alike]]]
    return active


def expert_starts(chunk: Chunk, members: Index) -> Int[np.ndarray, "sample member"]:
    """The first position at which each member's expert has a term that is not zero, old or new; or NEVER."""
    cells = chunk.placement.cells
    starts = np.empty((len(chunk.samples), len(members)), dtype=int)
    for member, alike in _alike(cells, members):
        name = "experts", cells.tap[member], cells.where[member], cells.value[member]
        starts[:, alike] = chunk.remembered(name, partial(_expert_starts, chunk, member))[:, cells.unit[members[alike]]]
    return starts


def _expert_starts(chunk: Chunk, member: int) -> Int[np.ndarray, "sample expert"]:
    placement = chunk.placement
    base = np.arange(placement.bases.total)
    batch = stored_batch(chunk, base)
    table = chunk.table(placement.cells.taps[placement.cells.tap[member]])
    starts = np.full((len(chunk.samples), table.shape[1]), NEVER)
    for write, own_base in placement.edits(batch, chunk.stored, base, base, np.full_like(base, member)):
        whole = replace(write, units=None)
        pieces = stored_pieces(chunk, batch, whole, most=tokens_at_once(chunk, whole))
        for present, old in pieces:
            new = whole.other(present)
            is_active = old.any(-1) if new is None else old.any(-1) | new.any(-1)
            token, expert = on_host(is_active).nonzero()
            sample = placement.bases.owner[own_base[present.among][token]]
            position = chunk.tree.position[batch.node[write.tokens[present.among][token]]]
            np.minimum.at(starts, (sample, expert), position)
    return starts


def tokens_at_once(chunk: Chunk, write: Write) -> int:
    """All of an edit's tokens, unless it makes the terms of every expert dense."""
    is_sparse = write.combination is REPLACE and write.source in (None, chunk.stored.key)
    if write.tap.site != "expert" or write.units is not None or is_sparse:
        return len(write.tokens)
    return dense_tokens(chunk.table(write.tap))


def _alike(cells: Cells, members: Index) -> Iterator[tuple[int, Index]]:
    """Which of the members differ in their unit or component alone, and one of each such group."""
    for _, alike in groups(combined(cells.tap[members], cells.where[members], cells.value[members])):
        yield members[alike[0]], alike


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
    return None if counts is None else on_host(counts > 0)
