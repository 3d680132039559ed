"""One pass through the model's own forward, with edits at sites and rows that join at their layer."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from einops import repeat
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.engine.arrays import Index, beside, take
from patchkit.engine.budget import Budget
from patchkit.engine.kernels import Replacement, using
from patchkit.engine.shortcuts import Shortcuts
from patchkit.errors import PatchkitError
from patchkit.models.hooks import first, hooked, shadowed, with_first
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.models.sites import Activation, Sites, Tap

Stream = Float[Tensor, "row position width"]
Edit = Callable[[Activation], Activation]


@dataclass
class Pass:
    """What to run.

    With `joins`, the model gets one row of embeddings, so the masks and angles that it builds broadcast to
    any number of rows. Rows join before block l under the key 2l, and after it under 2l + 1.
    """

    embeddings: Stream
    reads: Index  # flat [row, position] indices at which the unembedding's input is wanted
    edits: Mapping[Tap, Edit] = field(default_factory=dict)
    joins: Mapping[int, Callable[[], Stream]] | None = None
    cache: Any = None
    last_layer: int | None = None  # stop after this block, and read nothing


class _Finished(Exception):
    """Leaves the model's forward early."""


@dataclass
class Runner:
    model: Model
    sites: Sites
    shortcuts: Shortcuts
    budget: Budget
    kernels: Mapping[nn.Module, Replacement]

    @cached_property
    def _cache_argument(self) -> str:
        # transformers renamed it in 5.27, and some models ignore the other name.
        return "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"

    @cached_property
    def _head(self) -> nn.Module:
        return self.model.get_output_embeddings()

    @cached_property
    def _one_token(self) -> Stream:
        return embed(self.model, torch.zeros(1, 1, dtype=torch.long))

    def run(self, work: Pass) -> Float[Tensor, "read width"] | None:
        forward = _Forward(self.sites, work)
        with using(self.kernels), ExitStack() as stack, suppress(_Finished):
            stack.enter_context(shadowed(self._head, forward.read))
            for layer, block in enumerate(self.sites.blocks):
                stack.enter_context(shadowed(block, partial(forward.block, layer)))
            for tap in work.edits:
                place = self.sites.places[tap]
                if place.side != "block":
                    stack.enter_context(hooked(place.module, place.side, partial(forward.edit, tap)))
            inside_last_mlp = Tap("neuron", len(self.sites.blocks) - 1) in work.edits
            if self.shortcuts.last_mlp and self.sites.mlp is not None and not inside_last_mlp:
                stack.enter_context(shadowed(self.sites.mlp, forward.last_mlp))
            self._call(work.embeddings, work.cache)
        forward.check_fired()
        return forward.hidden

    def unembed(
        self, hidden: Float[Tensor, "read width"], tokens: Index | None = None
    ) -> Float[Tensor, "read vocabulary"]:
        """Logits, or those of `tokens` alone. The model's forward applies its own cap and scale."""

        def head(original: Callable[[Tensor], Tensor], _: Tensor) -> Tensor:
            if tokens is not None:
                weight, bias = self._head.weight, self._head.bias
                assert isinstance(weight, Tensor)
                chosen = take(bias, tokens) if isinstance(bias, Tensor) else None
                return nn.functional.linear(hidden.to(weight.device), take(weight, tokens), chosen)[None]
            kernel = self.kernels.get(self._head)
            return kernel(original, hidden[None]) if kernel else original(hidden[None])

        idle = _Forward(self.sites, Pass(self._one_token, reads=np.arange(0), joins={}))
        with ExitStack() as stack:
            stack.enter_context(shadowed(self._head, head))
            for layer, block in enumerate(self.sites.blocks):
                stack.enter_context(shadowed(block, partial(idle.block, layer)))
            logits = self._call(self._one_token, None).logits[0]
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _call(self, embeddings: Stream, cache: Any) -> Any:
        options = {} if cache is None else {self._cache_argument: cache}
        return self.model(inputs_embeds=embeddings, use_cache=cache is not None, return_dict=True, **options)


def embed(model: Model, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape width"]:
    flat = tokens.reshape(1, -1).to(input_device(model), non_blocking=True)
    return model.get_input_embeddings()(flat).reshape(*tokens.shape, -1)


class _Forward:
    """The shadows and hooks of one pass."""

    def __init__(self, sites: Sites, work: Pass) -> None:
        self.sites, self.work = sites, work
        self.running = work.joins is None
        self.pending: set[Tap] = set()
        self.hidden: Tensor | None = None

    def block(self, layer: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream = self._join(2 * layer, args[0] if args else kwargs.pop("hidden_states"))
        if self.running:
            self.pending |= {tap for tap in self.work.edits if tap.layer == layer}
            stream = self.edit(Tap("resid_pre", layer), stream)
            if self.work.joins is not None and isinstance(kwargs.get("alibi"), Tensor):
                # BLOOM and Falcon reshape ALiBi by the number of rows, so it cannot broadcast.
                kwargs["alibi"] = repeat(kwargs["alibi"], "head ... -> (row head) ...", row=len(stream))
            output = original(stream, *args[1:], **kwargs)
        else:
            extra = self.sites.extra_outputs[layer]
            output = stream if extra is None else (stream, *[None] * extra)
        stream = self._join(2 * layer + 1, first(output))
        if self.running:
            stream = self.edit(Tap("resid_post", layer), stream)
        if layer == self.work.last_layer:
            raise _Finished
        return with_first(output, stream)

    def _join(self, entry: int, stream: Stream) -> Stream:
        if self.work.joins is None or entry not in self.work.joins:
            return stream
        joining = self.work.joins[entry]()
        stream = torch.cat([stream.to(joining.device), joining]) if self.running else joining
        self.running = True
        return stream

    def edit(self, tap: Tap, raw: Tensor) -> Tensor:
        if tap not in self.work.edits:
            return raw
        self.pending.discard(tap)
        place = self.sites.places[tap]
        activation = place.read(raw, self.work.embeddings.shape[1])
        edited = self.work.edits[tap](activation)
        return raw if edited is activation else place.write(raw, edited)

    def last_mlp(self, original: Callable[[Tensor], Any], stream: Stream) -> Any:
        flat = stream.flatten(0, 1)
        reads = self.work.reads[self.work.reads < len(flat)]  # some rows only join after this block
        if len(reads) in (0, len(flat)):
            return original(stream)
        output = original(take(flat, reads)[:, None])
        values = first(output)[:, 0]
        filled = values.new_zeros(len(flat), values.shape[-1]).index_copy(0, beside(values, reads), values)
        return with_first(output, filled.unflatten(0, stream.shape[:2]))

    def read(self, _: Any, stream: Stream) -> None:
        self.hidden = take(stream.flatten(0, 1), self.work.reads)
        raise _Finished

    def check_fired(self) -> None:
        if self.pending:
            site, layer = min(self.pending)
            raise PatchkitError(
                f"The model's forward never reached the site {site!r} of layer {layer}, so it cannot be "
                "patched. A fused or replaced module may bypass it. Choose another site, or load the model "
                "without such kernels."
            )
        if self.hidden is None and self.work.last_layer is None:
            raise PatchkitError("The model's forward never called its output embeddings, so it cannot be read.")
