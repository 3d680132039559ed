"""Names for places in a model: where an activation lies, and where a token enters the blocks."""

from enum import IntEnum
from typing import NamedTuple

SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", "head", "q", "k", "v", "pattern", "neuron")
UNIT_AXIS = {**dict.fromkeys(("head", "q", "k", "v", "pattern"), "head"), "neuron": "neuron"}


class Tap(NamedTuple):
    """A site in one layer."""

    site: str
    layer: int


EMBEDDINGS = Tap("embeddings", 0)  # the embedding module's output, where corruptions go in


class BlockPart(IntEnum):
    """How far into a block a token joins a pass."""

    BEFORE = 0  # with its stored input
    ATTENDED = 1  # with its stored input and heads, so that it does not attend
    AFTER = 2  # with its stored output, to which a patch of the MLP's output is added


class Entry(NamedTuple):
    """Where a token joins a pass."""

    layer: int
    stage: BlockPart = BlockPart.BEFORE

    @staticmethod
    def latest_for(tap: Tap) -> "Entry":
        """The last entry from which a patch of `tap` can be made."""
        return Entry(tap.layer, _LATEST_STAGE.get(tap.site, BlockPart.BEFORE))

    @staticmethod
    def last_to_compute(tap: Tap) -> int:
        """The last depth at which a token can join and still compute `tap` itself."""
        if tap.site == "resid_pre":
            return Entry(tap.layer).depth - 1
        return Entry(
            tap.layer, BlockPart.BEFORE if tap.site in UNIT_AXIS and tap.site != "neuron" else BlockPart.ATTENDED
        ).depth

    @staticmethod
    def at(depth: int) -> "Entry":
        return Entry(depth // len(BlockPart), BlockPart(depth % len(BlockPart)))

    @property
    def depth(self) -> int:
        """The entry as one number that grows along the model, which is how arrays hold it."""
        return len(BlockPart) * self.layer + self.stage

    @property
    def stream(self) -> Tap:
        return Tap("resid_post" if self.stage is BlockPart.AFTER else "resid_pre", self.layer)

    @property
    def stored(self) -> list[Tap]:
        """What a token brings with it."""
        return [self.stream, *[Tap("head", self.layer)] * (self.stage is BlockPart.ATTENDED)]


_LATEST_STAGE = {
    **dict.fromkeys(("head", "attn_out", "mlp_in", "neuron"), BlockPart.ATTENDED),
    **dict.fromkeys(("mlp_out", "resid_post"), BlockPart.AFTER),
}
FROM_EMBEDDINGS = -1  # in place of a depth: the token runs through the whole model
