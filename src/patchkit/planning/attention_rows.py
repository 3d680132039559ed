"""Where the tokens of a stream stand while they attend, and who may see whom.

A row holds a few strands of one lender. Its keys are the lender's stored ones, once, and then the row's own:

    borrowed: the cat sat | cell 1: on the | cell 2: the
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from patchkit.planning.passes import Pass
from patchkit.planning.ragged import NEVER, Index, Ragged

PerKey = Int[np.ndarray, "row key"]
PerQuery = Int[np.ndarray, "row query"]


@dataclass(frozen=True)
class AttentionRows:
    """A query sees a key if `key_token <= its token <= key_last`, or if `key_lent < its start`."""

    row: Index  # of each token. Rows and columns fill up in the order in which tokens join.
    column: Index
    borrowed: int  # keys in front of the rows' own
    key_slot: PerKey
    key_position: PerKey
    key_token: PerKey  # its number in the pass; NEVER if it is borrowed
    key_last: PerKey  # the number of its last descendant
    key_lent: PerKey  # its position, if other strands may borrow it; else NEVER
    query_start: PerQuery

    def extent(self, tokens: int) -> tuple[int, int]:
        """The rows and columns that the first `tokens` fill."""
        return int(self.row[:tokens].max()) + 1, int(self.column[:tokens].max()) + 1


def attention_rows(work: Pass, *, computes_lenders: bool) -> AttentionRows:
    """With `computes_lenders` the pass holds the clean runs themselves, which then lend within their row."""
    assert work.attention_row is not None
    tree, strands, strand = work.tree, work.strands, work.tokens.owner
    _, first_strand, strand_row = np.unique(work.attention_row, return_index=True, return_inverse=True)
    strand_row = np.argsort(np.argsort(first_strand))[strand_row]
    first_strand = np.sort(first_strand)
    row = strand_row[strand]
    row_tokens = Ragged(np.bincount(row))
    column = np.empty_like(row)
    column[np.argsort(row, kind="stable")] = row_tokens.rank

    lends = (strands.like == strands.lender) & computes_lenders
    needed = np.zeros(len(first_strand), dtype=int)
    np.maximum.at(needed, strand_row, strands.start)
    needed[strand_row[lends]] = strands.start[lends]
    stored, borrowed, width = Ragged(needed), int(needed.max()), int(row_tokens.counts.max())
    stored_node = tree.node(strands.lender[first_strand][stored.owner], stored.rank)

    def keys(padding: Index | int, stored_keys: Index | int, own_keys: Index) -> PerKey:
        table = np.full((len(needed), borrowed + width), padding)
        table[stored.owner, stored.rank], table[row, borrowed + column] = stored_keys, own_keys
        return table

    token = np.arange(len(row))
    unused_token = len(row) + np.arange(borrowed + width)  # so that padding sees itself, and nothing sees it
    query_start = np.zeros((len(needed), width), dtype=int)
    query_start[row, column] = strands.start[strand]
    return AttentionRows(
        row=row,
        column=column,
        borrowed=borrowed,
        key_slot=keys(0, tree.slot[stored_node], tree.slot[work.node]),
        key_position=keys(0, stored.rank, tree.position[work.node]),
        key_token=keys(unused_token, NEVER, token),
        key_last=keys(unused_token, NEVER, token + tree.descendants[work.node]),
        key_lent=keys(NEVER, stored.rank, np.where(lends[strand], work.rank, NEVER)),
        query_start=query_start,
    )
