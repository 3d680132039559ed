"""Edits name heads and neurons by their numbers in the whole model, of which a rank may hold only some."""

from collections.abc import Sequence
from functools import partial

from patchkit.models.sharding import ShardedPlace
from patchkit.models.sites import Activation, Places
from patchkit.runtime.device import Indices
from patchkit.runtime.edits import Edit, Editor, Store
from patchkit.sites import Tap


class ShardEditor(Editor):
    """Takes whole activations and shards alike. A shard is gathered only if some edit has a token in it."""

    def __init__(self, edits: Sequence[Edit], store: Store, indices: Indices, places: Places) -> None:
        super().__init__(edits, store, indices)
        self._places = places

    def apply(self, tap: Tap, activation: Activation, first_token: int = 0) -> Activation:
        place = self._places.get(Tap("pattern", tap.layer) if tap.site == "scores" else tap)
        if not isinstance(place, ShardedPlace) or activation.shape[1] == place.units:
            return super().apply(tap, activation, first_token)
        if not self.touches(tap, range(first_token, first_token + len(activation))):
            return activation
        return place.change_shard(partial(super().apply, tap, first_token=first_token), activation)
