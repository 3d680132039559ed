"""Attention for a stream of tokens. transformers calls it with queries, keys and values after rotation."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from inspect import unwrap
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from patchkit.models.hooks import OnPattern, attention_set_to
from patchkit.models.loading import Model
from patchkit.planning.batches import Batch, Block, attention_rows
from patchkit.runtime.device import upload
from patchkit.runtime.edits import Editor, StoreKey
from patchkit.runtime.key_cache import CachedTokens, Heads
from patchkit.sites import Tap

HeadRows = Float[Tensor, "row head column feature"]
Attended = Float[Tensor, "row query head feature"]

_LONG_ROW = 2**18  # queries times keys; up to that, one mask serves a whole pass
_BLOCK_ON_CPU = 2**20  # entries of the mask of a block of queries
_BLOCK_ON_ACCELERATOR = 2**24
# Causal attention needs a query for each cached key too. Beyond this many keys to a real query, masks cost less.
_CAUSAL_KEYS_PER_QUERY = 3
_WHOLE = Block(slice(None), slice(None), slice(None))

_NAME = "patchkit_stream"
_current: ContextVar["Attention"] = ContextVar(_NAME)


def takes_any_attention(block: nn.Module) -> bool:
    """Whether a block looks its attention function up, rather than having its own or none."""
    return any(_looks_attention_up(type(module).forward) for module in block.modules())


@cache
def _looks_attention_up(forward: Callable[..., object]) -> bool:
    code = getattr(unwrap(forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@dataclass(frozen=True)
class _Layout:
    """The rows while some number of tokens have joined. Places count along the flattened rows."""

    rows: int
    queries: int
    keys: int
    query_token: Int[Tensor, " place"]
    query_place: Int[Tensor, " token"]
    key_slot: Int[Tensor, " place"]
    key_place: Int[Tensor, " token"]


@dataclass(frozen=True)
class _Pieces:
    """How long rows attend: their first columns causally if they can, and the others in blocks with a mask each."""

    causal: _Layout | None
    blocks: list[Block]
    place: Int[Tensor, " token"]  # along the flattened outputs of the causal rows, and then of the blocks side by side


class Attention(ABC):
    """Stands in for the model's attention function during a pass whose tokens are one row."""

    def __init__(self, editor: Editor, cached: CachedTokens | None) -> None:
        self.editor = editor
        self.cached = cached
        self.indices = editor.indices
        self.indices.add([cached.place] if cached else [])
        self._implementation = ""
        self.begin(0)

    def begin(self, layer: int) -> None:
        self.layer = layer  # the block that is running
        self.calls = 0  # how often it has attended

    @contextmanager
    def installed(self, model: Model) -> Iterator[None]:
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, lambda *args, **kwargs: _current.get().attend(*args, **kwargs))
        self._implementation = model.config.get_text_config()._attn_implementation
        previous = _current.set(self)
        try:
            with attention_set_to(model, _NAME):
                yield
        finally:
            _current.reset(previous)

    def attend(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, attention_mask: object = None, **options: Any
    ) -> tuple[Tensor, None]:
        self.calls += 1
        if self.cached:
            self.cached.keep(("keys", self.layer, self.calls), key, self.indices)
            self.cached.keep(("values", self.layer, self.calls), value, self.indices)
        return self._attend(module, query, key, value, options)[None], None

    @abstractmethod
    def _attend(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, options: dict[str, Any]
    ) -> Float[Tensor, "token head feature"]: ...

    def _own_function(self, module: nn.Module, options: Mapping[str, object]) -> Callable[..., Sequence[Tensor]]:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        # Flash and flex attention take no such mask. Only the model's own eager function has its caps and sinks.
        is_plain = options.get("softcap") is None and options.get("s_aux") is None
        if self._implementation == "sdpa" or (self._implementation != "eager" and is_plain):
            return sdpa_attention_forward
        return sys.modules[type(module).forward.__module__].eager_attention_forward


class StreamAttention(Attention):
    """Gathers a pass's tokens into rows behind their cached keys, and calls the model's own attention on those."""

    def __init__(self, batch: Batch, editor: Editor, cached: CachedTokens | None, *, fills_cache: bool) -> None:
        super().__init__(editor, cached)
        self.rows = rows = attention_rows(batch, fills_cache=fills_cache)
        self.width = batch.tree.width  # of a pattern
        self.cache = StoreKey("cache", batch.tree.slot_count)
        self.slots = batch.tree.slot[batch.node] if fills_cache else None  # where the batch's own keys go in it
        self.indices.add(array for array in (self.slots, *vars(rows).values()) if isinstance(array, np.ndarray))
        self._is_long = rows.query_start.shape[1] * rows.key_slot.shape[1] > _LONG_ROW
        self._known_pieces: dict[tuple[int, torch.device, int | None, bool], _Pieces] = {}
        self._layouts: dict[tuple[int, torch.device], _Layout] = {}
        self._masks: dict[tuple[torch.device, torch.dtype, int | None], Tensor] = {}

    def _attend(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, options: dict[str, Any]
    ) -> Float[Tensor, "token head feature"]:
        if self.slots is not None:
            for kind, new in ("keys", key), ("values", value):
                slots = self.indices(self.slots, new.device)
                self.editor.store.record(self.cache, (kind, self.layer, self.calls), slots, _by_token(new))
        edits_scores = Tap("scores", self.layer) in self.editor.at
        edits_pattern = Tap("pattern", self.layer) in self.editor.at
        if self._is_long and not (edits_scores or edits_pattern):  # an edit is given all tokens at once
            return self._attend_in_pieces(module, query, key, value, options)

        layout = self._layout(query.shape[2], query.device)
        rows = self._in_rows(layout, query, key, value)
        whole_mask = self._mask(query.device, value.dtype, options.get("sliding_window"))
        mask = whole_mask[: layout.rows, :, : layout.queries, : layout.keys]
        if edits_scores:
            mask = mask + self._cuts(layout, mask, query.shape[1])
        with OnPattern(partial(self._edit_pattern, layout, mask)) if edits_pattern else nullcontext():
            output = self._own_function(module, options)(module, *rows, mask, **options)[0]
        return output.flatten(0, 1).index_select(0, layout.query_place)

    def _attend_in_pieces(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, options: Mapping[str, Any]
    ) -> Float[Tensor, "token head feature"]:
        """With no tensor of all queries by all keys."""
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        tokens = query.shape[2]
        window = options.get("sliding_window")
        scale = options.get("scaling")
        own_function = self._own_function(module, options)
        is_fused = own_function is sdpa_attention_forward and options.get("position_bias") is None
        pieces = self._pieces(tokens, query.device, window, is_fused=is_fused)

        def attend_with_masks(queries: HeadRows, keys: HeadRows, values: HeadRows) -> Iterator[Attended]:
            if is_fused:
                keys, values = (_for_kernel(own, queries, is_masked=True) for own in (keys, values))
            for block in pieces.blocks:
                rows = queries[:, :, block.queries], keys[:, :, block.keys], values[:, :, block.keys]
                mask = additive(self._visible(query.device, window, block), value.dtype)
                yield _fused(*rows, mask, scale) if is_fused else own_function(module, *rows, mask, **options)[0]

        outputs = []
        if pieces.causal:
            queries, keys, values = self._in_rows(pieces.causal, query, key, value)
            keys, values = (_for_kernel(own, queries, is_masked=False) for own in (keys, values))
            outputs.append(_fused(queries, keys, values, None, scale).flatten(0, 1))
        if pieces.blocks:
            queries, keys, values = self._in_rows(self._layout(tokens, query.device), query, key, value)
            outputs.append(torch.cat([*attend_with_masks(queries, keys, values)], 1).flatten(0, 1))
        return (torch.cat(outputs) if outputs[1:] else outputs[0]).index_select(0, pieces.place)

    def _pieces(self, tokens: int, device: torch.device, window: int | None, *, is_fused: bool) -> _Pieces:
        if (name := (tokens, device, window, is_fused)) in self._known_pieces:
            return self._known_pieces[name]
        placed = self.rows.by_position(tokens)
        rows, width = placed.key_slot.shape
        columns = self.rows.causal_columns(tokens)
        fits_window = window is None or width <= window
        causal = None
        if is_fused and fits_window and width <= _CAUSAL_KEYS_PER_QUERY * columns:
            own_place, query_token, key_slot = (upload(array.ravel(), device) for array in placed)
            causal = _Layout(rows, width, width, query_token, own_place, key_slot, own_place)
        first_masked = columns if causal else 0
        scores = _BLOCK_ON_CPU if device.type == "cpu" else _BLOCK_ON_ACCELERATOR
        blocks = [*self.rows.blocks(tokens, first_masked, window, scores)]

        masked_column = self.rows.column[:tokens] - first_masked
        first_place = rows * width if causal else 0
        masked_place = first_place + self.rows.row[:tokens] * (masked_column.max() + 1) + masked_column
        place = np.where(masked_column < 0, placed.place, masked_place)
        self._known_pieces[name] = _Pieces(causal, blocks, upload(place, device))
        return self._known_pieces[name]

    def _in_rows(self, layout: _Layout, query: Heads, key: Heads, value: Heads) -> tuple[HeadRows, HeadRows, HeadRows]:
        queries = _by_token(query).index_select(0, layout.query_token)
        keys = self._behind_cached("keys", key, layout)
        values = self._behind_cached("values", value, layout)
        return _by_row(queries, layout.rows), _by_row(keys, layout.rows), _by_row(values, layout.rows)

    def _behind_cached(self, kind: str, new: Heads, layout: _Layout) -> Float[Tensor, "place head feature"]:
        gathered = self.editor.store[self.cache, (kind, self.layer, self.calls)].index_select(0, layout.key_slot)
        return gathered if self.slots is not None else gathered.index_copy_(0, layout.key_place, _by_token(new))

    def _layout(self, tokens: int, device: torch.device) -> _Layout:
        if (tokens, device) not in self._layouts:
            rows, queries = self.rows.extent(tokens)
            keys = self.rows.cached + queries
            row = self.indices(self.rows.row, device)[:tokens]
            column = self.indices(self.rows.column, device)[:tokens]
            # Padding and tokens that have yet to join ask with another's query, and their answer is dropped.
            query_token = self.indices(self.rows.key_token, device)[:rows, self.rows.cached : keys].clamp(
                max=tokens - 1
            )
            self._layouts[tokens, device] = _Layout(
                rows=rows,
                queries=queries,
                keys=keys,
                query_token=query_token.flatten(),
                query_place=column.add(row, alpha=queries),
                key_slot=self.indices(self.rows.key_slot, device)[:rows, :keys].flatten(),
                key_place=column.add(row, alpha=keys) + self.rows.cached,
            )
        return self._layouts[tokens, device]

    def _mask(self, device: torch.device, dtype: torch.dtype, window: int | None) -> Float[Tensor, "row 1 query key"]:
        if (device, dtype, window) not in self._masks:
            self._masks[device, dtype, window] = additive(self._visible(device, window), dtype)
        return self._masks[device, dtype, window]

    def _visible(
        self, device: torch.device, window: int | None, block: Block = _WHOLE
    ) -> Bool[Tensor, "row query key"]:
        def of_key(table: np.ndarray) -> Int[Tensor, "row 1 key"]:
            return self.indices(table, device)[block.rows, None, block.keys]

        def of_query(table: np.ndarray) -> Int[Tensor, "row query 1"]:
            own = range(table.shape[1])[-self.rows.query_start.shape[1] :][block.queries]
            return self.indices(table, device)[block.rows, own.start : own.stop, None]

        token = of_query(self.rows.key_token)
        is_ancestor = (of_key(self.rows.key_token) <= token) & (token <= of_key(self.rows.key_last))
        visible = is_ancestor | (of_key(self.rows.key_cached_at) < of_query(self.rows.query_start))
        if window is None:
            return visible
        return visible & (of_key(self.rows.key_position) > of_query(self.rows.key_position) - window)

    def _key_positions(self, layout: _Layout, heads: int, device: torch.device) -> Int[Tensor, "row query head key"]:
        position = self.indices(self.rows.key_position, device)[: layout.rows, None, None, : layout.keys]
        return position.expand(-1, layout.queries, heads, -1)

    def _cuts(self, layout: _Layout, mask: Tensor, heads: int) -> Float[Tensor, "row head query key"]:
        """What edits add to the scores."""
        cuts = self.editor.apply(Tap("scores", self.layer), mask.new_zeros(len(layout.query_place), heads, self.width))
        by_place = cuts.new_zeros(layout.rows * layout.queries, heads, self.width)
        by_place.index_copy_(0, layout.query_place, cuts)
        by_query = by_place.unflatten(0, (layout.rows, -1))
        return by_query.gather(-1, self._key_positions(layout, heads, mask.device)).transpose(1, 2)

    def _edit_pattern(self, layout: _Layout, mask: Tensor, weights: Float[Tensor, "row head query key"]) -> Tensor:
        """Edits see a pattern with a column for each position, whichever keys share its row."""
        by_query = weights.transpose(1, 2)
        position = self._key_positions(layout, weights.shape[1], weights.device)
        by_position = by_query.new_zeros(*by_query.shape[:-1], self.width).scatter_add(-1, position, by_query)
        pattern = by_position.flatten(0, 1).index_select(0, layout.query_place)
        edited = self.editor.apply(Tap("pattern", self.layer), pattern)
        if edited is pattern:
            return weights
        by_position = by_position.flatten(0, 1).index_copy(0, layout.query_place, edited).view_as(by_position)
        return by_position.gather(-1, position).transpose(1, 2).where(mask == 0, 0)


def additive(visible: Bool[Tensor, "row query key"], dtype: torch.dtype) -> Float[Tensor, "row 1 query key"]:
    """Eager attention would add a boolean mask as it is. Every query sees itself."""
    mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=visible.device)
    return mask.masked_fill_(visible, 0)[:, None]


def _for_kernel(grouped: HeadRows, queries: HeadRows, *, is_masked: bool) -> HeadRows:
    """Keys or values, repeated for each head only where torch would otherwise compute all scores at once."""
    suits_flash = grouped.is_cuda and not is_masked and grouped.itemsize == 2 and grouped.shape[-1] <= 256
    group = queries.shape[1] // grouped.shape[1]
    return grouped if group == 1 or grouped.is_cpu or suits_flash else grouped.repeat_interleave(group, 1)


def _fused(queries: HeadRows, keys: HeadRows, values: HeadRows, mask: Tensor | None, scale: float | None) -> Attended:
    """Causal if there is no mask. transformers' own call would repeat grouped keys for every mask."""
    is_grouped = keys.shape[1] < queries.shape[1]
    return nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    ).transpose(1, 2)


def _by_token(heads: Heads) -> Float[Tensor, "token head feature"]:
    return heads[0].transpose(0, 1)


def _by_row(places: Float[Tensor, "place head feature"], rows: int) -> HeadRows:
    return places.unflatten(0, (rows, -1)).transpose(1, 2)
