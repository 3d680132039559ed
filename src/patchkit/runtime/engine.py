"""A model, and one tier's way of running sequences on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from patchkit.errors import UnfitError
from patchkit.models.hooks import shadowed
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.models.sites import Sites
from patchkit.planning.answers import Forks
from patchkit.planning.batches import Batch, Sequences, row_passes, stream_passes
from patchkit.planning.tree import TokenTree
from patchkit.runtime.arithmetic import Arithmetic
from patchkit.runtime.blame import is_rejection
from patchkit.runtime.cells import Cells
from patchkit.runtime.device import Budget, out_of_memory
from patchkit.runtime.edits import Store
from patchkit.runtime.forward import Forward, PassPlan
from patchkit.runtime.kernels import Replacements
from patchkit.runtime.placement import Tables
from patchkit.runtime.unembedding import Unembedding, wide
from patchkit.sites import EMBEDDINGS, FROM_EMBEDDINGS, BlockPart, Entry, Tap


@dataclass(frozen=True)
class Tier:
    name: str
    batch: bool = False  # many sequences share a pass
    padding: bool = False  # whatever their lengths
    layers: bool = False  # a cell starts at its layer, and does not run if it changes nothing
    tokens: bool = False  # a cell starts at its position, in one stream, on stored keys

    @property
    def forks(self) -> Forks:
        return Forks.TREE if self.tokens else Forks.LEAVES if self.padding else Forks.APART


STREAM = Tier("stream", batch=True, padding=True, layers=True, tokens=True)
ROWS = Tier("rows", batch=True, padding=True, layers=True)
BATCHES = Tier("batches", batch=True)
PLAIN = Tier("plain")
TIERS = STREAM, ROWS, BATCHES, PLAIN

PADDED = Tier("padded", batch=True, padding=True)  # the audit's reference, on a model without hooks


Outputs = Float[Tensor, "read feature"]  # what the unembedding is given; or the logits, if the tier reads those


@dataclass(frozen=True)
class Engine:
    model: Model
    sites: Sites
    user_code: list[str]  # where the model carries code that is not a known library's
    arithmetic: Arithmetic
    budget: Budget
    product_kernels: Replacements
    fused_kernels: Replacements
    tier: Tier
    given: Cells | None = None  # one cell, whose patches hold in every run
    tables: Tables = field(default_factory=Tables)

    def on(self, tier: Tier) -> "Engine":
        return replace(self, tier=tier, fused_kernels={} if tier is PLAIN else self.fused_kernels)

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
        return self.tier in (BATCHES, PLAIN)

    @property
    def _trims_blocks(self) -> bool:
        """Whether parts of a block may be left out, which needs it to be what it seems."""
        return self.tier.layers and not self.user_code

    @property
    def skips_unchanged(self) -> bool:
        """Whether a patch that attention cannot carry to the answer is left out. In rows, a hook might carry it."""
        return self.tier.tokens or self._trims_blocks

    @cached_property
    def unembedding(self) -> Unembedding:
        return Unembedding(self.model, self.sites, self.arithmetic.in_float32(), bool(self.user_code))

    @property
    def unembeds_tokens(self) -> bool:
        return not self.reads_logits and self.unembedding.takes_tokens

    @property
    def shortcuts(self) -> list[str]:
        tier = self.tier
        used = {
            "kernels": bool(self.product_kernels or self.fused_kernels),
            "batch": tier.batch,
            "padding": tier.padding,
            "unchanged": self.skips_unchanged,
            "layers": tier.layers,
            "first_block": self._trims_blocks and self.sites.residual_scale is not None,
            "tokens": tier.tokens,
            "last_mlp": self._trims_blocks,
            "unembedding": self.unembeds_tokens,
        }
        return [name for name in used if used[name]]

    def depth_for(self, tap: Tap) -> int:
        """Where a token joins that is first patched at `tap`."""
        if not self.tier.layers or tap == EMBEDDINGS:
            return FROM_EMBEDDINGS
        entry = tap.latest_entry
        adds_up = self._trims_blocks and self.sites.residual_scale is not None
        adds_up &= not self.is_given(Tap("resid_post", tap.layer))
        if (tap.site == "mlp_out" and not adds_up) or (
            entry.part is BlockPart.AFTER_ATTENTION and not self.can_skip_attention(tap.layer)
        ):
            entry = Entry(tap.layer)
        return min(entry, Entry(self.first_shared_key_layer)).depth

    def is_given(self, tap: Tap) -> bool:
        return self.given is not None and tap in self.given.taps

    def can_skip_attention(self, layer: int) -> bool:
        is_known = layer in self.sites.projection_is_last and layer < self.first_shared_key_layer
        return self.tier.tokens and self._trims_blocks and is_known

    @cached_property
    def first_shared_key_layer(self) -> int:
        """The first whose keys later layers reuse, as in Gemma 4. It must see every token."""
        blocks = self.sites.blocks
        lends = (any(vars(module).get("store_full_length_kv") for module in block.children()) for block in blocks)
        return next((layer for layer, found in enumerate(lends) if found), len(blocks))

    def passes(self, tree: TokenTree, sequences: Sequences, *, share: int = 1) -> Iterator[Batch]:
        """Passes that each take up to one `share`-th of the budget."""
        tokens = max(self.budget.tokens // share, 1)
        if self.tier.tokens:
            return stream_passes(tree, sequences, tokens)
        if self.reads_logits:  # at every position, as the model gives them
            tokens = min(tokens, 8 * self.budget.logits // (4 * self.sites.vocabulary))
        return row_passes(tree, sequences, tokens * self.tier.batch, padding=self.tier.padding)

    def run(self, order: PassPlan, store: Store) -> Outputs | None:
        forward = Forward(self.model, self.sites, order, store)
        kernels = {**self.product_kernels, **self.fused_kernels}
        if self.reads_logits and self.arithmetic.is_reduced:
            kernels[self.unembedding.head] = self.unembedding.in_float32
        with self._tried(), self.arithmetic.in_effect(), shadowed(kernels):
            return forward.run(reads_logits=self.reads_logits, trims_last_mlp=self._trims_blocks)

    def logits(self, outputs: Outputs, tokens: Int[Tensor, " token"] | None = None) -> Float[Tensor, "read token"]:
        if self.reads_logits:
            return wide(outputs)
        with self._tried():
            return self.unembedding(outputs, tokens)

    @contextmanager
    def _tried(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.tier is PLAIN or out_of_memory(error) or not is_rejection(error):
                raise
            raise UnfitError(f"{type(error).__name__}: {error}") from error
