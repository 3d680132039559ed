"""Names for places in a model: where an activation lies, and where a token enters the blocks."""

from typing import NamedTuple

SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", "head", "q", "k", "v", "pattern", "neuron")
UNIT_AXIS = {**dict.fromkeys(("head", "q", "k", "v", "pattern"), "head"), "neuron": "neuron"}


class Tap(NamedTuple):
    """A site in one layer."""

    site: str
    layer: int


EMBEDDINGS = Tap("embeddings", 0)  # the embedding module's output, where corruptions go in


class Entry(NamedTuple):
    """Where a token joins a pass with a stored stream: before a block, or after it."""

    layer: int
    after: bool = False

    @staticmethod
    def latest_for(tap: Tap) -> "Entry":
        """The last entry from which a patch of `tap` can be made. An MLP's output is patched in the sum."""
        return Entry(tap.layer, after=tap.site in ("mlp_out", "resid_post"))

    @staticmethod
    def at(depth: int) -> "Entry":
        return Entry(depth // 2, after=bool(depth % 2))

    @property
    def depth(self) -> int:
        """The entry as one number that grows along the model, which is how arrays hold it."""
        return 2 * self.layer + self.after

    @property
    def stream(self) -> Tap:
        return Tap("resid_post" if self.after else "resid_pre", self.layer)


FROM_EMBEDDINGS = -1  # in place of a depth: the token runs through the whole model
