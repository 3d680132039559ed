"""A key-value cache that lends stored keys to a pass, and never grows."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache

Keys = Float[Tensor, "row head position feature"]


class PrefixCache(DynamicCache):
    """Tells the model that `start` tokens came before, and lets `extend` put them in front of the new ones."""

    def __init__(self, start: int, extend: Callable[[tuple[int, str], Keys], Keys]) -> None:
        super().__init__()
        self.start, self.extend = start, extend
        self.updated: set[int] = set()

    def update(self, keys: Keys, values: Keys, layer_idx: int, *_: Any, **__: Any) -> tuple[Keys, Keys]:
        self.updated.add(layer_idx)
        return self.extend((layer_idx, "keys"), keys), self.extend((layer_idx, "values"), values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.start + query_length, 0
