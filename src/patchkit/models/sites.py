"""The sites of one model: which exist, and how to read each as [row, position, unit, feature]."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError, check_choice, is_integer

SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", "head", "q", "k", "v", "pattern", "neuron")
UNIT_AXIS = {**dict.fromkeys(("head", "q", "k", "v", "pattern"), "head"), "neuron": "neuron"}

Activation = Float[Tensor, "row position unit feature"]

LAYOUT_HELP = """Describe the model and pass it to the sweep as layout= (print(model) shows the names):

    layout = patchkit.Layout(
        blocks="model.layers",    # the list of blocks
        attn_out="self_attn",     # in a block, the two modules whose outputs
        mlp_out="mlp",            # are added to the residual stream
        head="self_attn.o_proj",  # optional, as are neuron, pattern, q, k and v
    )"""


class Tap(NamedTuple):
    """A site in one layer."""

    site: str
    layer: int


@dataclass(frozen=True)
class Place:
    """The tensor that holds a tap."""

    module: nn.Module
    side: Literal["input", "output", "block", "pattern"]
    units: int
    features: int  # 0 for a pattern, which has one per key
    heads_first: bool = False
    columns: Int[Tensor, " column"] | None = None  # within a fused projection

    def read(self, raw: Tensor, tokens: int) -> Activation:
        if self.heads_first:
            return raw.transpose(1, 2)
        if self.columns is not None:
            raw = raw.index_select(-1, self.columns.to(raw.device, non_blocking=True))
        return raw.reshape(-1, tokens, self.units, self.features)

    def write(self, raw: Tensor, activation: Activation) -> Tensor:
        if self.heads_first:
            return activation.transpose(1, 2).contiguous()
        if self.columns is None:
            return activation.reshape(raw.shape)
        columns = self.columns.to(raw.device, non_blocking=True)
        return raw.index_copy(-1, columns, activation.reshape(*raw.shape[:-1], -1))


@dataclass(frozen=True)
class Sites:
    """What inspecting a model found."""

    family: str
    blocks: list[nn.Module]
    places: dict[Tap, Place]
    extra_outputs: list[int | None]  # how many values follow the stream in a block's tuple, if it has one
    residual_scale: float | None  # the factor on attn_out and mlp_out; None if they are not simply added
    mlp: nn.Module | None  # the last block's MLP, if it is a function of the stream alone
    vocabulary: int

    @property
    def width(self) -> int:
        return self.places[Tap("resid_pre", 0)].features

    def layers(self, site: str) -> list[int]:
        check_choice("site", site, SITES)
        found = [layer for layer in range(len(self.blocks)) if (site, layer) in self.places]
        if not found:
            present = ", ".join(name for name in SITES if any(tap.site == name for tap in self.places))
            raise PatchkitError(
                f"This {self.family} model has no site {site!r}. It has: {present}.\n"
                f"If the site is there under another name: {LAYOUT_HELP}"
            )
        return found

    def place(self, site: str, layer: Any) -> Place:
        if is_integer(layer) and (site, layer) in self.places:
            return self.places[Tap(site, layer)]
        found = self.layers(site)
        listed = f"0 to {found[-1]}" if len(found) == len(self.blocks) else ", ".join(map(str, found))
        raise PatchkitError(f"There is no layer {layer!r} with the site {site!r}. Choose from layers {listed}.")
