"""The keys and values of the sequences that are being generated."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from patchkit.planning.ragged import Index, PerToken
from patchkit.runtime.device import Indices

Heads = Float[Tensor, "1 head token feature"]


class KeyCache:
    """A row for each sequence and a column for each position, in a table for each layer's keys and for its values."""

    def __init__(
        self, prompts: Mapping[Hashable, Float[Tensor, "slot head feature"]], slots: Int[np.ndarray, "row position"]
    ) -> None:
        """It begins with these slots of a chunk's cache. Slot 0 holds zeros, and so leaves room."""
        self.width = slots.shape[1]
        flat = slots.ravel()
        indices = Indices([flat])
        by_place = {name: table.index_select(0, indices(flat, table.device)) for name, table in prompts.items()}
        # Views are made once, since a GPU waits for each at every step.
        self._rows = {name: own.unflatten(0, slots.shape).transpose(1, 2) for name, own in by_place.items()}
        self._places = {name: own.transpose(0, 1)[None] for name, own in by_place.items()}

    def read(self, name: Hashable, rows: int, positions: int) -> Float[Tensor, "row head position feature"]:
        table = self._rows[name]
        _, heads, _, features = table.shape
        return table.as_strided((rows, heads, positions, features), table.stride())

    def write(self, name: Hashable, place: Int[Tensor, " token"], new: Heads) -> None:
        self._places[name].index_copy_(2, place, new)

    def copy_rows(self, source: Index, target: Index) -> None:
        indices = Indices([source, target])
        for table in self._rows.values() if len(source) else ():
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

    def keep(self, name: Hashable, new: Heads, indices: Indices) -> None:
        """Those of the first tokens, which are all that have joined the pass so far."""
        place = indices(self.place, new.device)
        self.cache.write(name, place if new.shape[2] == len(self.row) else place[: new.shape[2]], new)
