"""Logits from what the unembedding is given, always in float32 or wider."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.models.hooks import shadowed
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.models.sites import Sites
from patchkit.runtime.arithmetic import Arithmetic
from patchkit.runtime.forward import logits_of, skipped
from patchkit.runtime.kernels import linear

Hidden = Float[Tensor, "read width"]


@dataclass(frozen=True)
class Unembedding:
    model: Model
    sites: Sites
    arithmetic: Arithmetic  # in float32
    is_watched: bool  # by hooks, which must see a whole call of the model

    @cached_property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    @cached_property
    def _is_plain(self) -> bool:
        head = self.head
        has_weight = type(head) is nn.Linear and type(head.weight) is nn.Parameter and not head.weight.is_meta
        return has_weight and not self.is_watched

    @cached_property
    def takes_tokens(self) -> bool:
        """Whether the logits of a few tokens can be had alone: a cap or scale allows it, a mask may not."""
        if not self._is_plain or self.sites.head_is_last:
            return self._is_plain
        weight = self.head.weight
        hidden, tokens = (
            weight[-2:].float(),
            torch.arange(len(weight) - 1, -1, -max(len(weight) // 64, 1), device=weight.device),
        )
        try:
            return self(hidden, tokens).allclose(self(hidden)[:, tokens], 1e-3, 1e-5)
        except (IndexError, RuntimeError):
            return False

    def __call__(self, hidden: Hidden, tokens: Int[Tensor, " token"] | None = None) -> Float[Tensor, "read token"]:
        if self._is_plain and self.sites.head_is_last:
            return self._project(hidden, tokens, self.head.forward)
        # The model's forward applies its own cap and scale, so the head's output is put into an idle call of it.
        shadows: dict[nn.Module, Callable[..., Any]] = {
            block: partial(_idle_block, self.sites, layer) for layer, block in enumerate(self.sites.blocks)
        }
        shadows[self.head] = lambda original, _: self._project(hidden, tokens, original)[None]
        with shadowed(shadows):
            return logits_of(self.model, input_ids=self._one_token)[0]

    @cached_property
    def _one_token(self) -> Int[Tensor, "1 1"]:
        return torch.zeros(1, 1, dtype=torch.long, device=input_device(self.model))

    def _project(self, hidden: Hidden, tokens: Tensor | None, original: Callable[[Tensor], Tensor]) -> Tensor:
        if not self._is_plain:
            return self.in_float32(original, hidden[None])[0]
        weight, bias = self.head.weight, self.head.bias
        hidden = wide(hidden.to(weight.device))
        if tokens is None:
            return linear(hidden, weight, bias)
        tokens = tokens.to(weight.device)
        return nn.functional.linear(hidden, wide(weight[tokens]), None if bias is None else wide(bias[tokens]))

    def in_float32(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        with self.arithmetic.in_effect():
            return head(wide(hidden))


def wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()


def _idle_block(sites: Sites, layer: int, _: Any, *args: Any, **kwargs: Any) -> Any:
    return skipped(sites, layer, args[0] if args else kwargs["hidden_states"])
