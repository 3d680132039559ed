"""A model, one tier's way of running a pass on it, and the logits that follow."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.errors import UnfitError
from patchkit.models.hooks import shadowed
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.models.quantization import widen_gradients
from patchkit.models.sharding import has_sharded_rows, rows_of, whole_weight
from patchkit.models.sites import Sites
from patchkit.planning.answers import Forks
from patchkit.planning.ragged import Ids
from patchkit.runtime.arithmetic import Arithmetic
from patchkit.runtime.blame import is_rejection
from patchkit.runtime.cells import Cells
from patchkit.runtime.device import Budget, out_of_memory, wide
from patchkit.runtime.edits import Store
from patchkit.runtime.forward import Forward, Outputs, PassPlan, Shadows, Stream, logits_of, skipped
from patchkit.runtime.kernels import Replacements, linear
from patchkit.runtime.lockstep import from_first
from patchkit.runtime.placement import Table
from patchkit.sites import EMBEDDINGS, FROM_EMBEDDINGS, BlockPart, Entry, Tap
from patchkit.values import Source


@dataclass(frozen=True)
class Tier:
    """A way to run a model, by the shortcuts that it takes."""

    name: str
    batch: bool = False  # many sequences share a pass
    padding: bool = False  # whatever their lengths
    layers: bool = False  # a cell starts at its layer, and does not run if it changes nothing
    tokens: bool = False  # a cell starts at its position, in one stream, on cached keys

    @property
    def forks(self) -> Forks:
        if self.tokens:
            return Forks.TREE
        return Forks.LEAVES if self.padding else Forks.APART


STREAM = Tier("stream", batch=True, padding=True, layers=True, tokens=True)
ROWS = Tier("rows", batch=True, padding=True, layers=True)
BATCHES = Tier("batches", batch=True)
PLAIN = Tier("plain")
TIERS = STREAM, ROWS, BATCHES, PLAIN  # from the fastest to the one that is right by definition

SINGLE = Tier("single", layers=True)  # for layers that round activations, and so need the calls that PLAIN makes
PADDED = Tier("padded", batch=True, padding=True)  # the audit's reference, on a model without hooks


@dataclass(frozen=True, kw_only=True)
class Engine:
    model: Model
    sites: Sites
    hooked_modules: list[str]  # those that carry a hook or code that is not a known library's
    user_code: list[str]  # those of them where it may change something
    arithmetic: Arithmetic
    budget: Budget
    product_kernels: Replacements
    fused_kernels: Replacements
    tier: Tier
    given: Cells | None = None  # one cell, whose patches hold in every run
    tables: Mapping[Source, Table] = field(default_factory=dict)  # of the means and tensors that patches write
    table_rows: Store = field(default_factory=Store)

    def on(self, tier: Tier) -> "Engine":
        return replace(self, tier=tier, fused_kernels={} if tier is PLAIN else self.fused_kernels)

    def in_float32(self) -> "Engine":
        return replace(self, arithmetic=self.arithmetic.in_float32())

    @property
    def reference(self) -> "Engine":
        """The engine that this one is audited against: whole prompts through the whole model."""
        tier = PLAIN if self.user_code or self.tier is PADDED or not self.tier.padding else PADDED
        return replace(self, tier=tier, fused_kernels={})

    @cached_property
    def device(self) -> torch.device:
        return input_device(self.model)

    @property
    def reads_logits(self) -> bool:
        """Whether a pass goes on through the unembedding. A quantized one rounds by the rows that share its call."""
        if self.tier is SINGLE:
            return not self.unembedding.is_plain
        return self.tier in (BATCHES, PLAIN)

    @property
    def _trims_blocks(self) -> bool:
        """Whether parts of a block may be left out, which needs it to be what it seems."""
        return self.tier.layers and self.tier.batch and not self.user_code

    @property
    def skips_unchanged(self) -> bool:
        """Whether a patch that attention cannot carry to the answer is left out. In rows, a hook might carry it."""
        return self.tier.tokens or self._trims_blocks

    @cached_property
    def unembedding(self) -> "Unembedding":
        head = self.model.get_output_embeddings()
        is_watched = bool(self.user_code or (self.hooked_modules and (head._forward_hooks or head._forward_pre_hooks)))
        return Unembedding(self.model, self.sites, self.arithmetic.in_float32(), is_watched)

    @property
    def unembeds_tokens(self) -> bool:
        return not self.reads_logits and self.unembedding.takes_tokens

    def depth_for(self, tap: Tap) -> int:
        """Where a token joins that is first patched at `tap`."""
        if not self.tier.layers or tap == EMBEDDINGS:
            return FROM_EMBEDDINGS
        entry = tap.latest_entry
        if tap.site == "mlp_out" and not self._can_add_to_output(tap.layer):
            entry = Entry(tap.layer)
        if entry.part is BlockPart.AFTER_ATTENTION and not self.can_skip_attention(tap.layer):
            entry = Entry(tap.layer)
        return min(entry, Entry(self.first_shared_key_layer)).depth

    def _can_add_to_output(self, layer: int) -> bool:
        """Whether a change of the MLP's output is simply added to the block's."""
        adds_up = self._trims_blocks and self.sites.residual_scale is not None
        return adds_up and not self.is_given(Tap("resid_post", layer))

    def is_given(self, tap: Tap) -> bool:
        return self.given is not None and tap in self.given.taps

    def can_skip_attention(self, layer: int) -> bool:
        is_known = layer in self.sites.projection_is_last and layer < self.first_shared_key_layer
        return self.tier.tokens and self._trims_blocks and is_known

    @cached_property
    def first_shared_key_layer(self) -> int:
        """The first whose keys later layers reuse, as in Gemma 4. It must see every token."""
        blocks = self.sites.blocks
        shares = (any(vars(module).get("store_full_length_kv") for module in block.children()) for block in blocks)
        return next((layer for layer, found in enumerate(shares) if found), len(blocks))

    def run(self, plan: PassPlan, store: Store) -> Outputs:
        forward = Forward(self.model, self.sites, plan, store)
        kernels = {**self.product_kernels, **self.fused_kernels}
        if self.reads_logits and self.arithmetic.is_reduced:
            kernels[self.unembedding.head] = self.unembedding.in_float32
        with self._tried(), self.arithmetic.in_effect(), shadowed(kernels), ExitStack() as stack:
            if self.arithmetic.widened and torch.is_grad_enabled():
                widen_gradients(self.model, stack)
            return forward.run(reads_logits=self.reads_logits, trims_last_mlp=self._trims_blocks)

    def logits(self, outputs: Outputs, tokens: Int[Tensor, " token"] | None = None) -> Float[Tensor, "read token"]:
        if self.reads_logits:
            return wide(outputs)
        with self._tried():
            return self.unembedding(outputs, tokens)

    def last_logits(self, prompt: Ids) -> Float[Tensor, "1 vocabulary"]:
        """As the user would get them."""
        with self.arithmetic.in_effect():
            return wide(logits_of(self.model, input_ids=torch.tensor([prompt], device=self.device))[:, -1])

    @contextmanager
    def _tried(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.tier is PLAIN or out_of_memory(error) or not is_rejection(error):
                raise
            raise UnfitError(f"{type(error).__name__}: {error}") from error


Hidden = Float[Tensor, "read width"]


@dataclass(frozen=True)
class Unembedding:
    """Logits from what the unembedding is given, always in float32 or wider."""

    model: Model
    sites: Sites
    arithmetic: Arithmetic  # in float32
    is_watched: bool  # by hooks, which must see a whole call of the model

    @cached_property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    @cached_property
    def is_plain(self) -> bool:
        head = self.head
        if type(head) is not nn.Linear or self.is_watched:
            return False
        return has_sharded_rows(head.weight) or (type(head.weight) is nn.Parameter and not head.weight.is_meta)

    @cached_property
    def takes_tokens(self) -> bool:
        """Whether the logits of a few tokens can be had alone: a cap or scale allows it, a mask may not."""
        if not self.is_plain or self.sites.head_is_last:
            return self.is_plain
        weight = self.head.weight
        tokens = torch.arange(len(weight) - 1, -1, -max(len(weight) // 64, 1), device=weight.device)
        hidden = rows_of(weight, tokens[:2]).float()
        try:
            return from_first(self(hidden, tokens).allclose(self(hidden)[:, tokens], 1e-3, 1e-5))
        except (IndexError, RuntimeError):
            return False

    def __call__(self, hidden: Hidden, tokens: Int[Tensor, " token"] | None = None) -> Float[Tensor, "read token"]:
        if self.is_plain and self.sites.head_is_last:
            return self.project(hidden, tokens, self.head.forward)
        # The model's forward applies its own cap and scale, so the head's output is put into an idle call of it.
        shadows = idle_blocks(self.sites)
        shadows[self.head] = lambda original, _: self.project(hidden, tokens, original)[None]
        with shadowed(shadows):
            return logits_of(self.model, input_ids=self._one_token)[0]

    @cached_property
    def _one_token(self) -> Int[Tensor, "1 1"]:
        return torch.zeros(1, 1, dtype=torch.long, device=input_device(self.model))

    def project(self, hidden: Hidden, tokens: Tensor | None, original: Callable[[Tensor], Tensor]) -> Tensor:
        if not self.is_plain or (tokens is None and has_sharded_rows(self.head.weight)):
            return self.in_float32(original, hidden[None])[0]
        weight = self.head.weight
        bias: Tensor | None = self.head.bias
        hidden = wide(hidden.to(weight.device))
        if tokens is None:
            return linear(hidden, weight, bias)
        tokens = tokens.to(weight.device)
        bias = None if bias is None else wide(whole_weight(bias)[tokens])
        return nn.functional.linear(hidden, wide(rows_of(weight, tokens)), bias)

    def in_float32(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        with self.arithmetic.in_effect():
            return head(wide(hidden))


def idle_blocks(sites: Sites) -> Shadows:
    return {block: partial(_idle_block, sites, layer) for layer, block in enumerate(sites.blocks)}


def _idle_block(sites: Sites, layer: int, _: object, *args: Stream, **kwargs: Stream) -> object:
    return skipped(sites, layer, args[0] if args else kwargs["hidden_states"])
