"""Attention for a stream of tokens. transformers calls it with queries, keys and values after rotation."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import cache, partial
from inspect import unwrap
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from patchkit.models.hooks import OnPattern, attention_set_to
from patchkit.models.loading import Model
from patchkit.planning.batches import AttentionRows
from patchkit.runtime.device import Indices
from patchkit.runtime.edits import Editor, StoreKey
from patchkit.sites import Tap

Heads = Float[Tensor, "1 head token feature"]

_NAME = "patchkit_stream"
_current: ContextVar["StreamAttention"] = ContextVar(_NAME)


def takes_any_attention(block: nn.Module) -> bool:
    """Whether a block looks its attention function up, rather than having its own or none."""
    return any(_looks_attention_up(type(module).forward) for module in block.modules())


@cache
def _looks_attention_up(forward: Any) -> bool:
    code = getattr(unwrap(forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def arrays_of(rows: AttentionRows) -> Iterator[np.ndarray]:
    return (value for field in fields(rows) if isinstance(value := getattr(rows, field.name), np.ndarray))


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


class StreamAttention:
    """Gathers a pass's tokens into rows behind their stored keys, and calls the model's own attention on those."""

    def __init__(
        self,
        rows: AttentionRows,
        keys: StoreKey,
        slots: np.ndarray | None,
        indices: Indices,
        editor: Editor,
        width: int,
    ) -> None:
        self.rows, self.keys, self.indices, self.editor = rows, keys, indices, editor
        self.slots = slots  # where the pass's own keys are stored, if they are
        self.width = width  # of a pattern
        self.layer, self.calls = 0, 0  # the block that is running, and how often it has attended
        self._implementation = ""
        self._layouts: dict[tuple[int, torch.device], _Layout] = {}
        self._masks: dict[tuple[torch.device, torch.dtype, int | None], Tensor] = {}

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
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, attention_mask: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        self.calls += 1
        layout = self._layout(query.shape[2], query.device)
        queries = _by_token(query).index_select(0, layout.query_token)
        keys, values = self._behind_stored("keys", key, layout), self._behind_stored("values", value, layout)
        mask = self._mask(query.device, value.dtype, options.get("sliding_window"))[
            : layout.rows, :, : layout.queries, : layout.keys
        ]
        if Tap("scores", self.layer) in self.editor.at:
            mask = mask + self._cuts(layout, mask, query.shape[1])
        edits_pattern = Tap("pattern", self.layer) in self.editor.at
        with OnPattern(partial(self._edit_pattern, layout, mask)) if edits_pattern else nullcontext():
            rows = (_by_row(tensor, layout.rows) for tensor in (queries, keys, values))
            output = self._own_function(module, options)(module, *rows, mask, **options)[0]
        return output.flatten(0, 1).index_select(0, layout.query_place)[None], None

    def _own_function(self, module: nn.Module, options: dict[str, Any]) -> Callable[..., Any]:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        # Flash and flex attention take no such mask. Only the model's own eager function has its caps and sinks.
        is_plain = options.get("softcap") is None and options.get("s_aux") is None
        if self._implementation == "sdpa" or (self._implementation != "eager" and is_plain):
            return sdpa_attention_forward
        return sys.modules[type(module).forward.__module__].eager_attention_forward

    def _behind_stored(self, kind: str, new: Heads, layout: _Layout) -> Float[Tensor, "place head feature"]:
        store, name, own = self.editor.store, (kind, self.layer, self.calls), _by_token(new)
        if self.slots is not None:
            store.record(self.keys, name, self.indices(self.slots, own.device), own)
        gathered = store[self.keys, name].index_select(0, layout.key_slot)
        return gathered if self.slots is not None else gathered.index_copy_(0, layout.key_place, own)

    def _layout(self, tokens: int, device: torch.device) -> _Layout:
        if (tokens, device) not in self._layouts:
            plan, (rows, queries) = self.rows, self.rows.extent(tokens)
            keys = plan.borrowed + queries
            row, column = (self.indices(array, device)[:tokens] for array in (plan.row, plan.column))
            # Padding and tokens that have yet to join ask with another's query, and their answer is dropped.
            query_token = self.indices(plan.key_token, device)[:rows, plan.borrowed : keys].clamp(max=tokens - 1)
            self._layouts[tokens, device] = _Layout(
                rows=rows,
                queries=queries,
                keys=keys,
                query_token=query_token.flatten(),
                query_place=column.add(row, alpha=queries),
                key_slot=self.indices(plan.key_slot, device)[:rows, :keys].flatten(),
                key_place=column.add(row, alpha=keys) + plan.borrowed,
            )
        return self._layouts[tokens, device]

    def _mask(self, device: torch.device, dtype: torch.dtype, window: int | None) -> Float[Tensor, "row 1 query key"]:
        if (device, dtype, window) not in self._masks:
            visible = self._visible(device, window)
            # Additive, since eager attention would add a boolean mask as it is. Every query sees itself.
            mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=device)
            self._masks[device, dtype, window] = mask.masked_fill_(visible, 0)[:, None]
        return self._masks[device, dtype, window]

    def _visible(self, device: torch.device, window: int | None) -> Bool[Tensor, "row query key"]:
        plan = self.rows

        def of_key(table: np.ndarray) -> Int[Tensor, "row 1 key"]:
            return self.indices(table, device)[:, None]

        def of_query(table: np.ndarray) -> Int[Tensor, "row query 1"]:
            return self.indices(table, device)[:, -plan.query_start.shape[1] :, None]

        token = of_query(plan.key_token)
        is_ancestor = (of_key(plan.key_token) <= token) & (token <= of_key(plan.key_last))
        visible = is_ancestor | (of_key(plan.key_cached_at) < of_query(plan.query_start))
        return (
            visible if window is None else visible & (of_key(plan.key_position) > of_query(plan.key_position) - window)
        )

    def _key_positions(self, layout: _Layout, heads: int, device: torch.device) -> Int[Tensor, "row query head key"]:
        position = self.indices(self.rows.key_position, device)[: layout.rows, None, None, : layout.keys]
        return position.expand(-1, layout.queries, heads, -1)

    def _cuts(self, layout: _Layout, mask: Tensor, heads: int) -> Float[Tensor, "row head query key"]:
        """What edits add to the scores."""
        cuts = self.editor.apply(Tap("scores", self.layer), mask.new_zeros(len(layout.query_place), heads, self.width))
        by_place = cuts.new_zeros(layout.rows * layout.queries, heads, self.width).index_copy_(
            0, layout.query_place, cuts
        )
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


def _by_token(heads: Heads) -> Float[Tensor, "token head feature"]:
    return heads[0].transpose(0, 1)


def _by_row(places: Float[Tensor, "place head feature"], rows: int) -> Float[Tensor, "row head column feature"]:
    return places.unflatten(0, (rows, -1)).transpose(1, 2)
