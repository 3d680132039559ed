"""Where the tokens of a stream stand while they attend, and who may see whom.

A row holds a few sequences with one cached prefix. Its keys are the prefix's, once, and then the row's own:

    borrowed: the cat sat | cell 1: on the | cell 2: the
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from patchkit.planning.passes import Batch
from patchkit.planning.ragged import NEVER, Index, Ragged

PerKey = Int[np.ndarray, "row key"]
PerQuery = Int[np.ndarray, "row query"]


@dataclass(frozen=True)
class AttentionRows:
    """A query sees a key if `key_token <= its token <= key_last`, or if `key_cached_at < its start`."""

    row: Index  # of each token. Rows and columns fill up in the order in which tokens join.
    column: Index
    borrowed: int  # keys in front of the rows' own
    key_slot: PerKey
    key_position: PerKey
    key_token: PerKey  # its number in the pass; NEVER if it is borrowed
    key_last: PerKey  # the number of its last descendant
    key_cached_at: PerKey  # its position, if other sequences may borrow it; else NEVER
    query_start: PerQuery

    def extent(self, tokens: int) -> tuple[int, int]:
        """The rows and columns that the first `tokens` fill."""
        return int(self.row[:tokens].max()) + 1, int(self.column[:tokens].max()) + 1


def attention_rows(batch: Batch, *, fills_cache: bool) -> AttentionRows:
    """With `fills_cache` the pass holds the clean runs themselves, which then lend within their row."""
    assert batch.attention_row is not None
    tree, sequences, sequence = batch.tree, batch.sequences, batch.tokens.owner
    _, first_sequence, sequence_row = np.unique(batch.attention_row, return_index=True, return_inverse=True)
    sequence_row = np.argsort(np.argsort(first_sequence))[sequence_row]
    first_sequence = np.sort(first_sequence)
    row = sequence_row[sequence]
    row_tokens = Ragged(np.bincount(row))
    column = np.empty_like(row)
    column[np.argsort(row, kind="stable")] = row_tokens.rank

    lends = (sequences.like == sequences.prefix_from) & fills_cache
    needed = np.zeros(len(first_sequence), dtype=int)
    np.maximum.at(needed, sequence_row, sequences.start)
    needed[sequence_row[lends]] = sequences.start[lends]
    stored, borrowed, width = Ragged(needed), int(needed.max()), int(row_tokens.counts.max())
    stored_node = tree.node(sequences.prefix_from[first_sequence][stored.owner], stored.rank)

    def keys(padding: Index | int, stored_keys: Index | int, own_keys: Index) -> PerKey:
        table = np.full((len(needed), borrowed + width), padding)
        table[stored.owner, stored.rank], table[row, borrowed + column] = stored_keys, own_keys
        return table

    token = np.arange(len(row))
    unused_token = len(row) + np.arange(borrowed + width)  # so that padding sees itself, and nothing sees it
    query_start = np.zeros((len(needed), width), dtype=int)
    query_start[row, column] = sequences.start[sequence]
    return AttentionRows(
        row=row,
        column=column,
        borrowed=borrowed,
        key_slot=keys(0, tree.slot[stored_node], tree.slot[batch.node]),
        key_position=keys(0, stored.rank, tree.position[batch.node]),
        key_token=keys(unused_token, NEVER, token),
        key_last=keys(unused_token, NEVER, token + tree.descendants[batch.node]),
        key_cached_at=keys(NEVER, stored.rank, np.where(lends[sequence], batch.rank, NEVER)),
        query_start=query_start,
    )
