"""The keys and values of the sequences that are being generated."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from patchkit.planning.ragged import Index, PerToken
from patchkit.runtime.device import Indices


class KeyCache:
    """A row for each sequence and a column for each position, in a table for each layer's keys and for its values."""

    def __init__(
        self, prompts: Mapping[Hashable, Float[Tensor, "slot head feature"]], slots: Int[np.ndarray, "row position"]
    ) -> None:
        """It begins with these slots of a chunk's cache. Slot 0 holds zeros, and so leaves room."""
        self.width = slots.shape[1]
        flat = slots.ravel()
        indices = Indices([flat])
        self.tables = {
            name: table.index_select(0, indices(flat, table.device)).unflatten(0, slots.shape)
            for name, table in prompts.items()
        }

    def copy_rows(self, source: Index, target: Index) -> None:
        indices = Indices([source, target])
        for table in self.tables.values() if len(source) else ():
            rows = table.index_select(0, indices(source, table.device))
            table.index_copy_(0, indices(target, table.device), rows)


@dataclass(frozen=True)
class CachedTokens:
    """Where the tokens of a pass keep their keys and values."""

    cache: KeyCache
    row: PerToken
    position: PerToken

    @cached_property
    def place(self) -> PerToken:
        """Along the flattened rows."""
        return self.row * self.cache.width + self.position

    def keep(self, name: Hashable, new: Float[Tensor, "token head feature"], indices: Indices) -> None:
        """Those of the first tokens, which are all that have joined the pass so far."""
        place = indices(self.place, new.device)
        self.cache.tables[name].flatten(0, 1).index_copy_(0, place[: len(new)], new)
