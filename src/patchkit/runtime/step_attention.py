"""Attention for a step of generation, in which each sequence has one new token."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.models.hooks import OnPattern
from patchkit.runtime.attention import Attention, HeadRows, additive
from patchkit.runtime.edits import Editor
from patchkit.runtime.key_cache import CachedTokens, Heads
from patchkit.sites import Tap

Mask = Float[Tensor, "row 1 1 key"]


class StepAttention(Attention):
    """Token i is of the cache's row i, and calls the model's own attention on that row."""

    cached: CachedTokens

    def __init__(self, editor: Editor, cached: CachedTokens) -> None:
        super().__init__(editor, cached)
        self.indices.add([cached.position])
        self._rows = len(cached.row)
        self._keys = int(cached.position.max()) + 1
        self._masks: dict[tuple[torch.device, torch.dtype, int | None], Mask] = {}

    def _attend(
        self, module: nn.Module, query: Heads, key: Heads, value: Heads, options: dict[str, Any]
    ) -> Float[Tensor, "token head feature"]:
        mask = self._mask(query.device, value.dtype, options.get("sliding_window"))
        if (scores := Tap("scores", self.layer)) in self.editor.at:
            cuts = self.editor.apply(scores, mask.new_zeros(self._rows, query.shape[1], self.cached.cache.width))
            mask = mask + cuts[:, :, None, : self._keys]
        edits_pattern = Tap("pattern", self.layer) in self.editor.at
        rows = query.transpose(0, 2), self._so_far("keys"), self._so_far("values")
        with OnPattern(partial(self._edit_pattern, mask)) if edits_pattern else nullcontext():
            return self._own_function(module, options)(module, *rows, mask, **options)[0][:, 0]

    def _so_far(self, kind: str) -> HeadRows:
        return self.cached.cache.read((kind, self.layer, self.calls), self._rows, self._keys)

    def _mask(self, device: torch.device, dtype: torch.dtype, window: int | None) -> Mask:
        if (device, dtype, window) not in self._masks:
            position = self.indices(self.cached.position, device)
            distance = position[:, None, None] - torch.arange(self._keys, device=device)
            visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
            self._masks[device, dtype, window] = additive(visible, dtype)
        return self._masks[device, dtype, window]

    def _edit_pattern(self, mask: Mask, weights: Float[Tensor, "row head 1 key"]) -> Tensor:
        """Edits see a column for each of the cache's, at every step."""
        pattern = nn.functional.pad(weights[:, :, 0], (0, self.cached.cache.width - self._keys))
        edited = self.editor.apply(Tap("pattern", self.layer), pattern)
        return edited[:, :, None, : self._keys].where(mask == 0, 0)
