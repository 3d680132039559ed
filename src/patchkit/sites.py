"""The kinds of activation that can be patched, and where in a block each lies."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple


class BlockPart(IntEnum):
    """How far into a block a token joins a pass. The further, the less it computes."""

    START = 0  # with its stored input
    AFTER_ATTENTION = 1  # with its stored input and heads, so that it does not attend
    END = 2  # with its stored output, to which a patch of the MLP's output is added


@dataclass(frozen=True)
class Site:
    activations: str  # in titles and methods paragraphs
    component: str  # what one of them is called in a circuit
    joins: BlockPart  # the latest part at which a token can join and still be patched here
    unit: Literal["head", "neuron", "expert"] | None = None  # what the site is divided into
    is_stream: bool = False  # whether it is the residual stream itself, and not what a branch computes


SITES = {
    "resid_pre": Site("block inputs", "block input", BlockPart.START, is_stream=True),
    "resid_mid": Site("mid-block streams", "mid-block stream", BlockPart.AFTER_ATTENTION, is_stream=True),
    "resid_post": Site("block outputs", "block output", BlockPart.END, is_stream=True),
    "attn_out": Site("attention outputs", "attention output", BlockPart.AFTER_ATTENTION),
    "mlp_out": Site("MLP outputs", "MLP output", BlockPart.END),
    "head": Site("head outputs", "attention head", BlockPart.AFTER_ATTENTION, unit="head"),
    "q": Site("attention queries", "query vector", BlockPart.START, unit="head"),
    "k": Site("attention keys", "key vector", BlockPart.START, unit="head"),
    "v": Site("attention values", "value vector", BlockPart.START, unit="head"),
    "pattern": Site("attention patterns", "attention pattern", BlockPart.START, unit="head"),
    "neuron": Site("neurons", "neuron", BlockPart.AFTER_ATTENTION, unit="neuron"),
    "router": Site("routing weights", "router", BlockPart.AFTER_ATTENTION),
    "expert": Site("expert outputs", "expert", BlockPart.AFTER_ATTENTION, unit="expert"),
}
UNIT_AXIS = {name: site.unit for name, site in SITES.items() if site.unit}
INSIDE_MLP = "neuron", "router", "expert"

# Paths and edges also edit an MLP's input. Their other taps of their own lie before attention.
_JOINS = {name: site.joins for name, site in SITES.items()} | {"mlp_in": BlockPart.AFTER_ATTENTION}


class Tap(NamedTuple):
    """A site in one layer."""

    site: str
    layer: int

    @property
    def latest_entry(self) -> "Entry":
        """The last at which a token can join and still be patched here."""
        return Entry(self.layer, _JOINS.get(self.site, BlockPart.START))

    @property
    def last_depth_to_compute(self) -> int:
        """The last at which a token can join and still compute this activation, rather than bring it along."""
        if self.site == "resid_pre":
            return Entry(self.layer).depth - 1
        is_in_attention = UNIT_AXIS.get(self.site) == "head"
        return Entry(self.layer, BlockPart.START if is_in_attention else BlockPart.AFTER_ATTENTION).depth


EMBEDDINGS = Tap("embeddings", 0)  # the embedding module's output, where corruptions go in
FROM_EMBEDDINGS = -1  # in place of a depth: the token runs through the whole model


class Entry(NamedTuple):
    """Where a token joins a pass."""

    layer: int
    part: BlockPart = BlockPart.START

    @staticmethod
    def at(depth: int) -> "Entry":
        layer, part = divmod(depth, len(BlockPart))
        return Entry(layer, BlockPart(part))

    @property
    def depth(self) -> int:
        """The entry as one number that grows along the model, which is how arrays hold it."""
        return len(BlockPart) * self.layer + self.part

    @property
    def stream(self) -> Tap:
        return Tap("resid_post" if self.part is BlockPart.END else "resid_pre", self.layer)

    @property
    def stored(self) -> list[Tap]:
        """What a token brings with it."""
        if self.part is BlockPart.AFTER_ATTENTION:
            return [self.stream, Tap("head", self.layer)]
        return [self.stream]
