"""Packing sequences into batches: as one stream of tokens, or as whole prompts in rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from jaxtyping import Int

from patchkit.planning.answers import UNREAD
from patchkit.planning.ragged import NEVER, Index, Ragged, runs_of
from patchkit.planning.tree import PADDING, TokenTree
from patchkit.sites import FROM_EMBEDDINGS

# An attention row holds about as many tokens as it borrows keys, within these bounds.
_ROW_TOKENS = 32, 256
# How many of the rows' queries, keys and scores, padding included, weigh as much as a token that runs.
_QUERIES_PER_TOKEN, _KEYS_PER_TOKEN, _SCORES_PER_TOKEN = 3, 8, 1024
_PADDING_SHARE = 8  # a pass of whole prompts pads up to an eighth of the budget


@dataclass(frozen=True)
class Sequences:
    """Sequences to run. Each has the tokens of a sequence in the tree, and computes those from `start` on."""

    like: Index  # that sequence
    prefix_from: Index  # the sequence whose stored keys stand before `start`
    start: Index
    entry: Index  # a depth, or FROM_EMBEDDINGS
    number: Index  # the caller's own, to tell which sequences a pass has

    def __getitem__(self, index: Index) -> "Sequences":
        return Sequences(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True)
class Batch:
    """One call of the model. Tokens are numbered sequence after sequence, in the order in which they join."""

    tree: TokenTree
    sequences: Sequences
    tokens: Ragged  # of each sequence, with its padding
    attention_row: Index | None  # of each sequence in a stream; None where each sequence is a row of the batch

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.tokens.counts) if self.attention_row is None else 1
        return rows, self.tokens.total // rows

    @cached_property
    def rank(self) -> Index:
        """Each token's place in its sequence."""
        return self.sequences.start[self.tokens.owner] + self.tokens.rank

    @cached_property
    def node(self) -> Index:
        """Each token's node in the tree."""
        like = self.sequences.like[self.tokens.owner]
        return np.where(self.rank < self.tree.nodes.counts[like], self.tree.node(like, self.rank), PADDING)

    @cached_property
    def reads(self) -> Index:
        """The tokens at which the model is read."""
        return np.flatnonzero(self.tree.read[self.node] != UNREAD)

    @cached_property
    def joins(self) -> dict[int, range]:
        """The tokens that join at each depth; empty if all run through the whole model."""
        entry, alike = self.sequences.entry, runs_of(self.sequences.entry)
        bounds = zip(
            entry[alike.starts], self.tokens.starts[alike.starts], self.tokens.stops[alike.stops - 1], strict=True
        )
        return {int(depth): range(first, stop) for depth, first, stop in bounds if depth != FROM_EMBEDDINGS}

    def read_places(self, first_read: Index) -> Index:
        """Where each read belongs, if those of the sequence with number i begin at `first_read[i]`."""
        return first_read[self.sequences.number[self.tokens.owner[self.reads]]] + self.tree.read[self.node[self.reads]]

    def token(self, sequence: Index, rank: Index) -> Index:
        return self.tokens.starts[sequence] + rank - self.sequences.start[sequence]


def stream_passes(tree: TokenTree, sequences: Sequences, budget: int) -> Iterator[Batch]:
    """Sequences with one prefix_from stay together, so that they share its keys. The order of lenders is kept."""
    sequences = sequences[np.lexsort((sequences.entry, sequences.prefix_from))]
    lengths = tree.nodes.counts[sequences.like] - sequences.start
    rows = _attention_rows(sequences, lengths)
    offset = np.cumsum(lengths) - lengths
    width = offset + lengths - offset[rows.starts][rows.owner]  # of its row, up to and with each sequence

    def cost(chosen: slice) -> Index:
        row_count = rows.owner[chosen] - rows.owner[chosen.start] + 1
        widest, borrowed = np.maximum.accumulate(width[chosen]), np.maximum.accumulate(sequences.start[chosen])
        queries, keys = row_count * widest, row_count * (borrowed + widest)
        padded = queries // _QUERIES_PER_TOKEN, keys // _KEYS_PER_TOKEN, keys * widest // _SCORES_PER_TOKEN
        return np.maximum.reduce([np.cumsum(lengths[chosen]), *padded])

    for chosen in _cut(lengths, cost, budget):
        chosen = chosen[np.argsort(sequences.entry[chosen], kind="stable")]
        yield Batch(tree, sequences[chosen], Ragged(lengths[chosen]), rows.owner[chosen])


def row_passes(tree: TokenTree, sequences: Sequences, budget: int, *, padding: bool) -> Iterator[Batch]:
    """Whole sequences, longest first, padded on the right. A budget of 0 gives each a pass of its own."""
    sequences = sequences[np.lexsort((sequences.entry, -tree.nodes.counts[sequences.like]))]
    lengths = tree.nodes.counts[sequences.like]

    def cost(chosen: slice) -> Index:
        padded = lengths[chosen.start] * np.arange(1, len(lengths[chosen]) + 1)
        waste = padded - np.cumsum(lengths[chosen])
        return np.where(waste > padding * budget // _PADDING_SHARE, budget + 1, padded)

    for chosen in _cut(lengths, cost, budget):
        width = lengths[chosen[0]]
        chosen = chosen[np.argsort(sequences.entry[chosen], kind="stable")]
        yield Batch(tree, sequences[chosen], Ragged(np.full(len(chosen), width)), None)


def _attention_rows(sequences: Sequences, lengths: Index) -> Ragged:
    """Split each prefix_from's sequences into rows of about equal width."""
    lenders = runs_of(sequences.prefix_from)
    total = lenders.reduce(np.add, lengths)
    wanted = np.clip(lenders.reduce(np.maximum, sequences.start), *_ROW_TOKENS)
    row_count = -(-total // wanted)
    offset = np.cumsum(lengths) - lengths
    offset -= offset[lenders.starts][lenders.owner]
    row_in_lender = offset * row_count[lenders.owner] // total[lenders.owner]
    return runs_of(Ragged(row_count).starts[lenders.owner] + row_in_lender)


def _cut(lengths: Index, cost: Callable[[slice], Index], budget: int) -> Iterator[Index]:
    """Neighbouring sequences in pieces of about one size. `cost` gives that of the first 1, 2, ... of a slice."""
    done, left = 0, int(lengths.sum())
    while done < len(lengths):
        candidates = slice(done, done + max(budget, 1))
        fitting = np.searchsorted(cost(candidates), budget, side="right")
        even_share = left / -(-left // max(budget, 1))
        enough = np.searchsorted(np.cumsum(lengths[candidates]), even_share) + 1
        chosen = np.arange(done, done + max(min(int(fitting), int(enough)), 1))
        yield chosen
        done, left = done + len(chosen), left - int(lengths[chosen].sum())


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
