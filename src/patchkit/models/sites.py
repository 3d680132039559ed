"""The sites of one model: which exist, and how to read each as [token, unit, feature]."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal, Self

from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError, check_choice, is_integer
from patchkit.models.hooks import hooked
from patchkit.sites import SITES, Tap

Activation = Float[Tensor, "token unit feature"]
ModuleSide = Literal["input", "output", "block", "pattern", "stream"]
Exchange = Callable[[nn.Module], nn.Module]

# The sites that one module holds, and where. The engine reaches "block" itself, as it runs the blocks.
SIDES: dict[str, ModuleSide] = {
    "resid_pre": "block",
    "resid_post": "block",
    "attn_out": "output",
    "mlp_out": "output",
    "q": "output",
    "k": "output",
    "v": "output",
    "head": "input",
    "neuron": "input",
    "pattern": "pattern",  # after "head", without which it is not looked for
}

LAYOUT_HELP = """Describe the model and pass it to the sweep as layout= (print(model) shows the names):

    layout = patchkit.Layout(
        blocks="model.layers",    # the list of blocks
        attn_out="self_attn",     # in a block, the two modules whose outputs
        mlp_out="mlp",            # are added to the residual stream
        head="self_attn.o_proj",  # optional, as are neuron, pattern, q, k and v
    )"""


@dataclass(frozen=True)
class Place:
    """The tensor that holds a tap.

    For an activation that is no module's input or output, make a subclass with its own `hooked`. If that keeps
    further modules, it needs its own `with_modules` too.
    """

    module: nn.Module
    side: ModuleSide
    units: int
    features: int  # 0 for a pattern, which has one per key
    heads_first: bool = False
    columns: Int[Tensor, " column"] | None = None  # within a fused projection

    @property
    def stored_size(self) -> int:
        """How many numbers are kept of a token."""
        return self.units * self.features

    def read(self, raw: Tensor) -> Activation:
        if self.heads_first:
            return rearrange(raw, "row unit position feature -> (row position) unit feature")
        if self.columns is not None:
            raw = raw.index_select(-1, self.columns)
        return raw.reshape(-1, self.units, self.features)

    def hooked(self, change: Callable[[Activation], Activation]) -> AbstractContextManager[object]:
        """Pass the activation through `change`, which returns its argument to leave it as it is."""

        def change_raw(raw: Tensor) -> Tensor:
            activation = self.read(raw)
            changed = change(activation)
            return raw if changed is activation else self.write(raw, changed)

        return hooked(self.module, self.side, change_raw)

    def write(self, raw: Tensor, activation: Activation) -> Tensor:
        if self.heads_first:
            rows = rearrange(activation, "(row position) unit feature -> row unit position feature", row=len(raw))
            return rows.contiguous()
        if self.columns is None:
            return activation.reshape(raw.shape)
        return raw.index_copy(-1, self.columns, activation.reshape(*raw.shape[:-1], -1))

    @property
    def shard(self) -> "Place":
        """What this process holds of it, which is all unless the model is sharded."""
        return self

    def own_part(self, activation: Activation) -> Activation:
        return activation

    def with_modules(self, exchange: Exchange) -> Self:
        return replace(self, module=exchange(self.module))


class StreamPlace(Place):
    """A module's input that the block also carries past it. Only a write in place reaches both ways."""

    def read(self, raw: Float[Tensor, "... width"]) -> Activation:
        return super().read(raw).clone()  # autograd may keep what was read

    def write(self, raw: Float[Tensor, "... width"], activation: Activation) -> Float[Tensor, "... width"]:
        return raw.copy_(super().write(raw, activation))


Places = dict[Tap, Place]


@dataclass(frozen=True)
class Sites:
    """What inspecting a model found."""

    family: str
    blocks: list[nn.Module]
    places: Places
    extra_outputs: list[int | None]  # how many values follow the stream in a block's tuple, if it has one
    residual_scale: float | None  # the factor on attn_out and mlp_out; None if they are not simply added
    mlp: nn.Module | None  # the last block's MLP, if it is a function of the stream alone
    vocabulary: int
    head_is_last: bool  # whether the output embeddings give the logits, with no cap or scale after them
    reads_token_ids: bool  # elsewhere than in the embedding module, where a change of embeddings does not reach
    projection_is_last: frozenset[int]  # the layers whose attention module returns (its projection's output, _)

    @property
    def width(self) -> int:
        return self.places[Tap("resid_pre", 0)].features

    def with_modules(self, exchange: Exchange) -> Self:
        """A copy with a stand-in for every module, such as a weak reference."""
        return replace(
            self,
            blocks=[exchange(block) for block in self.blocks],
            places={tap: place.with_modules(exchange) for tap, place in self.places.items()},
            mlp=None if self.mlp is None else exchange(self.mlp),
        )

    def layers(self, site: str) -> list[int]:
        check_choice("site", site, SITES)
        found = [layer for layer in range(len(self.blocks)) if (site, layer) in self.places]
        if not found:
            present = ", ".join(name for name in SITES if any(tap.site == name for tap in self.places))
            remedy = f"\nIf the site is there under another name: {LAYOUT_HELP}" if site in SIDES else ""
            raise PatchkitError(f"This {self.family} model has no site {site!r}. It has: {present}.{remedy}")
        return found

    def place(self, site: str, layer: int) -> Place:
        if is_integer(layer) and (site, layer) in self.places:
            return self.places[Tap(site, layer)]
        found = self.layers(site)
        listed = f"0 to {found[-1]}" if len(found) == len(self.blocks) else ", ".join(map(str, found))
        raise PatchkitError(f"There is no layer {layer!r} with the site {site!r}. Choose from layers {listed}.")
