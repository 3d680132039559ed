"""Packing sequences into batches: as one stream of tokens, or as whole prompts in rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from patchkit.planning.answers import UNREAD
from patchkit.planning.ragged import NEVER, Index, PerSequence, PerToken, Ragged, stretches
from patchkit.planning.tree import PADDING, TokenTree
from patchkit.sites import FROM_EMBEDDINGS

# An attention row holds about as many tokens as it has cached keys, within these bounds.
_ROW_TOKENS = 32, 256
# How many of the rows' queries, keys and scores, padding included, weigh as much as a token that runs.
_QUERIES_PER_TOKEN = 3
_KEYS_PER_TOKEN = 8
_SCORES_PER_TOKEN = 1024
_PADDING_SHARE = 8  # a batch of whole prompts pads up to an eighth of the budget

PerKey = Int[np.ndarray, "row key"]


@dataclass(frozen=True)
class Sequences:
    """Sequences to run. Each has the tokens of a sequence in the tree, and computes those from `start` on."""

    original: PerSequence  # that sequence
    prefix_from: PerSequence  # the sequence whose cached keys stand before `start`
    start: PerSequence
    entry: PerSequence  # a depth, or FROM_EMBEDDINGS
    number: PerSequence  # the caller's own, to tell which sequences a batch has

    def __getitem__(self, index: Index) -> "Sequences":
        return Sequences(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True)
class Batch:
    """The tokens of one pass. They are numbered sequence after sequence, in the order in which they join."""

    tree: TokenTree
    sequences: Sequences
    tokens: Ragged  # of each sequence, with its padding
    attention_row: PerSequence | None  # in a stream; None where each sequence is a row of its own

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.tokens.counts) if self.attention_row is None else 1
        return rows, self.tokens.total // rows

    @cached_property
    def rank(self) -> PerToken:
        """Each token's place in its sequence."""
        return self.sequences.start[self.tokens.owner] + self.tokens.rank

    @cached_property
    def node(self) -> PerToken:
        original = self.sequences.original[self.tokens.owner]
        return np.where(self.rank < self.tree.nodes.counts[original], self.tree.node(original, self.rank), PADDING)

    @property
    def every_token(self) -> Index:
        return np.arange(self.tokens.total)

    @cached_property
    def reads(self) -> Index:
        """The tokens at which the model is read."""
        return np.flatnonzero(self.tree.read[self.node] != UNREAD)

    @cached_property
    def joins(self) -> dict[int, range]:
        """The tokens that join at each depth; empty if all run through the whole model."""
        alike = stretches(self.sequences.entry)
        depths = self.sequences.entry[alike.starts].tolist()
        tokens = map(range, self.tokens.starts[alike.starts], self.tokens.stops[alike.stops - 1])
        return {depth: own for depth, own in zip(depths, tokens, strict=True) if depth != FROM_EMBEDDINGS}

    def read_places(self, first_read: PerSequence) -> Index:
        """Where each read belongs, if those of the sequence with number i begin at `first_read[i]`."""
        number = self.sequences.number[self.tokens.owner[self.reads]]
        return first_read[number] + self.tree.read[self.node[self.reads]]

    def token(self, sequence: Index, rank: Index) -> Index:
        return self.tokens.starts[sequence] + rank - self.sequences.start[sequence]


def stream_batches(tree: TokenTree, sequences: Sequences, budget: int) -> Iterator[Batch]:
    """Sequences with one cached prefix stay together, so that they share its keys. The prefixes keep their order."""
    sequences = sequences[np.lexsort((sequences.entry, sequences.prefix_from))]
    lengths = tree.nodes.counts[sequences.original] - sequences.start
    rows = _split_into_rows(sequences, lengths)
    offset = np.cumsum(lengths) - lengths
    width = offset + lengths - offset[rows.starts][rows.owner]  # of its row, up to and with each sequence

    def cost(chosen: slice) -> Index:
        row_count = rows.owner[chosen] - rows.owner[chosen.start] + 1
        widest = np.maximum.accumulate(width[chosen])
        cached = np.maximum.accumulate(sequences.start[chosen])
        queries = row_count * widest
        keys = row_count * (cached + widest)
        padded = queries // _QUERIES_PER_TOKEN, keys // _KEYS_PER_TOKEN, keys * widest // _SCORES_PER_TOKEN
        # One row has no padding. To cut it would only have each piece gather the same cached keys again.
        return np.maximum(np.cumsum(lengths[chosen]), np.where(row_count > 1, np.maximum.reduce(padded), 0))

    for chosen in _cut(lengths, cost, budget):
        chosen = chosen[np.argsort(sequences.entry[chosen], kind="stable")]
        yield Batch(tree, sequences[chosen], Ragged(lengths[chosen]), rows.owner[chosen])


def row_batches(tree: TokenTree, sequences: Sequences, budget: int, *, padding: bool) -> Iterator[Batch]:
    """Whole sequences, longest first, padded on the right. A budget of 0 gives each a batch of its own."""
    sequences = sequences[np.lexsort((sequences.entry, -tree.nodes.counts[sequences.original]))]
    lengths = tree.nodes.counts[sequences.original]
    most_padding = budget // _PADDING_SHARE if padding else 0

    def cost(chosen: slice) -> Index:
        padded = lengths[chosen.start] * np.arange(1, len(lengths[chosen]) + 1)
        waste = padded - np.cumsum(lengths[chosen])
        return np.where(waste > most_padding, budget + 1, padded)

    for chosen in _cut(lengths, cost, budget):
        width = lengths[chosen[0]]
        chosen = chosen[np.argsort(sequences.entry[chosen], kind="stable")]
        yield Batch(tree, sequences[chosen], Ragged(np.full(len(chosen), width)), None)


def _split_into_rows(sequences: Sequences, lengths: PerSequence) -> Ragged:
    """The sequences of each cached prefix, in attention rows of about equal width."""
    prefixes = stretches(sequences.prefix_from)
    total = prefixes.reduce(np.add, lengths)
    wanted = np.clip(prefixes.reduce(np.maximum, sequences.start), *_ROW_TOKENS)
    row_count = -(-total // wanted)
    offset = np.cumsum(lengths) - lengths
    offset -= offset[prefixes.starts][prefixes.owner]
    row_of_prefix = offset * row_count[prefixes.owner] // total[prefixes.owner]
    long_so_far = np.cumsum(lengths > _ROW_TOKENS[1])  # a long sequence begins a row, where it needs no mask
    return stretches(Ragged(row_count).starts[prefixes.owner] + row_of_prefix + long_so_far)


def _cut(lengths: PerSequence, cost: Callable[[slice], Index], budget: int) -> Iterator[Index]:
    """Neighbouring sequences in pieces of about one size. `cost` gives that of the first 1, 2, ... of a slice."""
    done = 0
    tokens_left = int(lengths.sum())
    while done < len(lengths):
        candidates = slice(done, done + max(budget, 1))
        fitting = np.searchsorted(cost(candidates), budget, side="right")
        even_share = tokens_left / math.ceil(tokens_left / max(budget, 1))
        enough = np.searchsorted(np.cumsum(lengths[candidates]), even_share) + 1
        chosen = np.arange(done, done + max(min(int(fitting), int(enough)), 1))
        yield chosen
        done += len(chosen)
        tokens_left -= int(lengths[chosen].sum())


class Block(NamedTuple):
    """A part of the attention rows: some queries, and keys among which are all that those see."""

    rows: slice
    queries: slice
    keys: slice


class RowsByPosition(NamedTuple):
    """Attention rows in which the first sequence's tokens stand at their positions, as in a whole prompt."""

    place: PerToken  # along the flattened rows
    query_token: PerKey  # any token where the key is cached or padding
    key_slot: PerKey


@dataclass(frozen=True)
class AttentionRows:
    """Where the tokens of a stream stand while they attend, and who may see whom.

    A row holds a few sequences with one cached prefix. Its keys are the prefix's, once, and then the row's own:

        cached: the cat sat | cell 1: on the | cell 2: the

    A query sees a key if `key_token <= its token <= key_last`, or if `key_cached_at < its start`.
    """

    row: PerToken  # rows and columns fill up in the order in which tokens join
    column: PerToken
    cached: int  # keys in front of the rows' own
    key_slot: PerKey
    key_position: PerKey
    key_token: PerKey  # its number in the batch; NEVER if it is cached
    key_last: PerKey  # the number of its last descendant
    key_cached_at: PerKey  # its position, if it is part of the row's prefix; else NEVER
    query_start: Int[np.ndarray, "row query"]

    def extent(self, tokens: int) -> tuple[int, int]:
        """The rows and columns that the first `tokens` fill."""
        return int(self.row[:tokens].max()) + 1, int(self.column[:tokens].max()) + 1

    def causal_columns(self, tokens: int) -> int:
        """How many columns come before any row forks or begins a second sequence, among the first `tokens`."""
        token = self.key_token[:, self.cached + 1 :]
        last_of_previous = self.key_last[:, self.cached : -1]
        branches = ((token > last_of_previous) & (token < tokens)).any(0)
        return int(branches.argmax()) + 1 if branches.any() else self.extent(tokens)[1]

    def by_position(self, tokens: int) -> RowsByPosition:
        """There, a token of the causal columns sees just the keys up to its own."""
        row = self.row[:tokens]
        column = self.column[:tokens]
        position = self.query_start[row, 0] + column
        width = position.max() + 1
        key_slot = np.zeros((row.max() + 1, width), dtype=int)
        cached = min(self.cached, width)
        key_slot[:, :cached] = self.key_slot[: len(key_slot), :cached]
        key_slot[row, position] = self.key_slot[row, self.cached + column]
        query_token = np.zeros_like(key_slot)
        query_token[row, position] = np.arange(tokens)
        return RowsByPosition(row * width + position, query_token, key_slot)

    def blocks(self, tokens: int, first_column: int, window: int | None, scores: int) -> Iterator[Block]:
        """The queries from `first_column` on, so many at a time that they have about `scores` with all keys."""
        rows, columns = self.extent(tokens)
        step = max(scores // (rows * (self.cached + columns)), 1)
        for first in range(first_column, columns, step):
            stop = min(first + step, columns)
            own = slice(self.cached + first, self.cached + stop)
            first_key = 0
            if window is not None:
                position = np.where(self.key_token[:rows, own] < tokens, self.key_position[:rows, own], NEVER)
                is_near = self.key_position[:rows] > position.min(1, keepdims=True) - window
                first_key = int(is_near.any(0).argmax())
            yield Block(slice(rows), slice(first, stop), slice(first_key, own.stop))


def attention_rows(batch: Batch, *, fills_cache: bool) -> AttentionRows:
    """With `fills_cache` the batch holds the clean runs themselves, which are then the prefixes of their rows."""
    assert batch.attention_row is not None
    tree = batch.tree
    sequences = batch.sequences
    sequence = batch.tokens.owner

    # Number the rows in the order in which they get their first token.
    _, first_sequence, sequence_row = np.unique(batch.attention_row, return_index=True, return_inverse=True)
    sequence_row = np.argsort(np.argsort(first_sequence))[sequence_row]
    first_sequence = np.sort(first_sequence)
    row = sequence_row[sequence]
    row_tokens = Ragged(np.bincount(row))
    width = int(row_tokens.counts.max())
    column = np.empty_like(row)
    column[np.argsort(row, kind="stable")] = row_tokens.rank

    is_prefix = (sequences.original == sequences.prefix_from) & fills_cache
    needed = np.zeros(len(first_sequence), dtype=int)  # how many cached keys each row has
    np.maximum.at(needed, sequence_row, sequences.start)
    needed[sequence_row[is_prefix]] = sequences.start[is_prefix]
    cached = int(needed.max())
    cached_keys = Ragged(needed)
    cached_node = tree.node(sequences.prefix_from[first_sequence][cached_keys.owner], cached_keys.rank)

    def keys(padding: Index | int, of_cached: Index | int, of_own: PerToken) -> PerKey:
        table = np.full((len(needed), cached + width), padding)
        table[cached_keys.owner, cached_keys.rank] = of_cached
        table[row, cached + column] = of_own
        return table

    token = batch.every_token
    unused_token = len(row) + np.arange(cached + width)  # so that padding sees itself, and nothing sees it
    query_start = np.zeros((len(needed), width), dtype=int)
    query_start[row, column] = sequences.start[sequence]
    return AttentionRows(
        row=row,
        column=column,
        cached=cached,
        key_slot=keys(0, tree.slot[cached_node], tree.slot[batch.node]),
        key_position=keys(0, cached_keys.rank, tree.position[batch.node]),
        key_token=keys(unused_token, NEVER, token),
        key_last=keys(unused_token, NEVER, token + tree.descendants[batch.node]),
        key_cached_at=keys(NEVER, cached_keys.rank, np.where(is_prefix[sequence], batch.rank, NEVER)),
        query_start=query_start,
    )
