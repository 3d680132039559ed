"""How a model's heads and MLPs write to the residual stream and read from it, which is what edges are about."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.graph import Graph
from patchkit.methods.linear_parts import Norm, affine, is_close
from patchkit.models.hooks import first, hooked, observed
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.models.sites import Activation, Place, Sites
from patchkit.sites import EMBEDDINGS, Tap

PROJECTIONS = "q_proj", "k_proj", "v_proj"  # as sites: the projections' own outputs, with a unit for each query head
_MLP_NAMES = "mlp", "feed_forward", "block_sparse_moe", "fc1"


class BlockWiring(NamedTuple):
    attention_norm: Norm
    mlp_norm: Norm
    output_norm: Norm | None  # between attention and the stream, as in Gemma 2
    rows: dict[str, Int[Tensor, " row"]]  # for each projection, the rows of its matrix that each query head uses


@dataclass(frozen=True)
class Wiring:
    graph: Graph
    sites: Sites  # with the projections and "mlp_in"
    blocks: list[BlockWiring]
    input: Tap

    @property
    def scale(self) -> float:
        return self.sites.residual_scale or 1.0

    @property
    def senders(self) -> list[Tap]:
        return [self.input, *(Tap(site, layer) for layer in range(len(self.blocks)) for site in ("head", "mlp_out"))]

    @property
    def final_stream(self) -> Tap:
        return Tap("resid_post", len(self.blocks) - 1)

    def first_sender(self, tap: Tap) -> int:
        heads = self.graph.heads
        return 0 if tap == self.input else 1 + tap.layer * (heads + 1) + heads * (tap.site == "mlp_out")

    def receivers(self, tap: Tap) -> slice:
        heads, first_of_layer = self.graph.heads, tap.layer * (3 * self.graph.heads + 1)
        if tap.site in PROJECTIONS:
            start = first_of_layer + heads * PROJECTIONS.index(tap.site)
            return slice(start, start + heads)
        start = first_of_layer + 3 * heads + (tap == self.final_stream)
        return slice(start, start + 1)

    def change(self, tap: Tap, current: Activation, new: Activation) -> Float[Tensor, "sender token width"]:
        """What a tap's senders would add to the stream, over what they do add, if it were `new`."""
        if tap.site != "head":
            return (new - current).transpose(0, 1) * (1 if tap == self.input else self.scale)
        weight, bias = affine(self.sites.places[tap].module, current.flatten(1))
        if (norm := self.blocks[tap.layer].output_norm) is not None:
            # Each head is scaled by the size of its own run's whole output.
            new, current = (z / norm.spread(z.flatten(1) @ weight.T + bias)[..., None] for z in (new, current))
            weight = weight * norm.gain[:, None]
        by_head = weight.unflatten(1, current.shape[1:])
        return einsum(
            (new - current) * self.scale, by_head, "token head feature, width head feature -> head token width"
        )

    def attention_output(self, tap: Tap, current: Activation, new: Activation) -> Float[Tensor, "token width"]:
        """What a layer's attention would add to the stream if all its heads were `new`. Its bias is no head's."""
        weight, bias = affine(self.sites.places[tap].module, current.flatten(1))
        output = new.flatten(1) @ weight.T
        if (norm := self.blocks[tap.layer].output_norm) is None:
            return self.scale * (output + bias)
        standardized = output / norm.spread(output + bias) + bias / norm.spread(current.flatten(1) @ weight.T + bias)
        return self.scale * (norm.gain * standardized + norm.bias)

    def projection(
        self, tap: Tap, like: Float[Tensor, "token width"]
    ) -> tuple[Float[Tensor, "head feature width"], Float[Tensor, "head feature"]]:
        """Each head's matrix and bias, for a stream that its norm has standardized."""
        place, block = self.sites.places[tap], self.blocks[tap.layer]
        weight, bias = (part[block.rows[tap.site]] for part in affine(place.module, like))
        folded = weight * block.attention_norm.gain, weight @ block.attention_norm.bias + bias
        return folded[0].unflatten(0, (place.units, -1)), folded[1].unflatten(0, (place.units, -1))

    def mlp_stream(self, before: Tensor, attention: Tensor) -> Tensor:
        return before if self.graph.parallel else before + self.scale * attention


def with_mlp_inputs(sites: Sites) -> Sites:
    """The sites, and "mlp_in" wherever a block has an MLP."""
    places = dict(sites.places)
    for layer, block in enumerate(sites.blocks):
        module = next((block._modules[name] for name in _MLP_NAMES if name in block._modules), None)
        if module is not None and Tap("mlp_out", layer) in places:
            places[Tap("mlp_in", layer)] = Place(module, "input", 1, sites.width)
    return replace(sites, places=places)


def find_wiring(model: Model, sites: Sites, prompt: Sequence[int], stack: ExitStack) -> Wiring:
    """Until `stack` closes, every query head has keys and values of its own. That changes no output."""
    sites = with_mlp_inputs(sites)
    for layer in range(len(sites.blocks)):
        if missing := [
            site
            for site in ("attn_out", "head", "q", "k", "v", "pattern", "mlp_in")
            if (site, layer) not in sites.places
        ]:
            raise _refusal(
                sites,
                f"layer {layer} has no {missing[0]!r}, where edges need attention heads and an MLP in every layer",
            )
    trace = _Trace(model, sites, prompt)
    streams = [trace.calls[block] for block in sites.blocks]
    if sites.residual_scale is None or not all(map(trace.adds_up, range(len(streams)))):
        raise _refusal(sites, "it norms or changes the residual stream itself, which is then no sum of heads and MLPs")
    blocks, parallel = zip(*map(trace.block, range(len(streams))), strict=True)
    places = {**sites.places}
    for layer, block in enumerate(blocks):
        _ungroup(sites, places, layer, block, stack)
    try:
        is_same = is_close(trace.run(), trace.logits)
    except RuntimeError:
        is_same = False
    if not is_same or len(set(parallel)) > 1:
        raise _refusal(sites, "its heads share keys and values in a way that cannot be taken apart")
    graph = Graph(len(blocks), places[Tap("head", 0)].units, parallel[0], sites.width)
    return Wiring(graph, replace(sites, places=places), list(blocks), trace.input())


def _refusal(sites: Sites, cause: str) -> PatchkitError:
    return PatchkitError(
        f"This {sites.family} model has no edges: {cause}. Use patch_sweep or path_sweep, or a circuit of patches."
    )


def _projection(sites: Sites, site: str, layer: int) -> Any:
    place = sites.places[Tap(site[0], layer)]
    return (
        place.module if place.columns is not None else getattr(sites.places[Tap("pattern", layer)].module, site, None)
    )


def _ungroup(sites: Sites, places: dict[Tap, Place], layer: int, block: BlockWiring, stack: ExitStack) -> None:
    """Add a layer's projections to `places`, and repeat any shared keys and values as they leave them."""
    heads, attention = sites.places[Tap("head", layer)].units, sites.places[Tap("pattern", layer)].module
    is_grouped, is_fused = (
        sites.places[Tap("k", layer)].units < heads,
        sites.places[Tap("q", layer)].columns is not None,
    )
    outputs: dict[nn.Module, list[Tensor]] = {}
    for site, rows in block.rows.items():
        earlier = outputs.setdefault(module := _projection(sites, site, layer), [])
        columns = sum(map(len, earlier)) + torch.arange(len(rows), device=rows.device) if is_grouped else rows
        places[Tap(site, layer)] = Place(
            module, "output", heads, len(rows) // heads, columns=columns if is_fused else None
        )
        earlier.append(rows)
    if not is_grouped:
        return
    del places[Tap("k", layer)], places[Tap("v", layer)]  # their units are no longer what the user would count
    for module, parts in outputs.items():
        stack.enter_context(hooked(module, "output", partial(torch.index_select, dim=-1, index=torch.cat(parts))))
    for name, value in {"num_key_value_groups": 1, "num_key_value_heads": heads}.items():
        if name in vars(attention):
            stack.callback(setattr, attention, name, getattr(attention, name))
            setattr(attention, name, value)


class _Call(NamedTuple):
    input: Float[Tensor, "token width"]
    output: Float[Tensor, "token width"]


class _Trace:
    """What the modules of every block were given, and gave, in one pass."""

    def __init__(self, model: Model, sites: Sites, prompt: Sequence[int]) -> None:
        self.model, self.sites, self.prompt = model, sites, prompt
        self.calls: dict[nn.Module, _Call] = {}
        with ExitStack() as stack:
            for module in {model.get_input_embeddings(), *(m for block in sites.blocks for m in block.modules())}:
                stack.enter_context(observed(module, self._note))
            self.logits = self.run()

    def run(self) -> Tensor:
        tokens = torch.tensor([self.prompt], device=input_device(self.model))
        return self.model(tokens, use_cache=False, return_dict=True).logits

    def _note(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        pair = args[0] if args else kwargs.get("hidden_states"), first(output)
        if all(isinstance(part, Tensor) and part.numel() and part.numel() % len(self.prompt) == 0 for part in pair):
            self.calls[module] = _Call(*(part.reshape(len(self.prompt), -1).clone() for part in pair))

    def _at(self, site: str, layer: int) -> _Call:
        return self.calls[self.sites.places[Tap(site, layer)].module]

    def adds_up(self, layer: int) -> bool:
        """Up to the next block's input, hooks and all."""
        blocks, added = self.sites.blocks, self._at("attn_out", layer).output + self._at("mlp_out", layer).output
        after = self.calls[blocks[layer + 1]].input if blocks[layer + 1 :] else self.calls[blocks[layer]].output
        return is_close(
            self.calls[blocks[layer]].input + (self.sites.residual_scale or 1) * added, after.to(added.device)
        )

    def _norm(self, layer: int, stream: Tensor, read: Tensor) -> Norm | None:
        """What turns `stream` into `read`, if a norm or nothing does."""
        if is_close(stream, read):
            return Norm.identity(stream)
        for module in self.sites.blocks[layer].children():
            if (call := self.calls.get(module)) and is_close(call.input, stream) and is_close(call.output, read):
                return Norm.of(module, *call)
        return None

    def block(self, layer: int) -> tuple[BlockWiring, bool]:
        """And whether its MLP runs beside its attention."""
        sites, stream = self.sites, self.calls[self.sites.blocks[layer]].input
        heads, projected, attended = (
            sites.places[Tap("head", layer)],
            self._at("head", layer),
            self._at("attn_out", layer).output,
        )
        modules = {site: _projection(sites, site, layer) for site in PROJECTIONS}
        if not all(self._is_linear(module) for module in (*modules.values(), heads.module)):
            raise _refusal(
                sites, f"the attention of layer {layer} has projections that are missing, hooked or not linear"
            )
        rows = {}
        for site, module in modules.items():
            place, outputs = sites.places[Tap(site[0], layer)], self.calls[module].output
            own = torch.arange(outputs.shape[1], device=outputs.device) if place.columns is None else place.columns
            rows[site] = own.view(place.units, -1).repeat_interleave(heads.units // place.units, 0).flatten()
        mlp_input = self._at("mlp_in", layer).input
        in_turn = self._norm(layer, stream + (sites.residual_scale or 1) * attended, mlp_input)
        mlp_norm = in_turn or self._norm(layer, stream, mlp_input)
        attention_norm = self._norm(layer, stream, self.calls[modules["q_proj"]].input)
        output_norm = self._norm(layer, projected.output, attended)
        if mlp_norm is None or attention_norm is None or output_norm is None or output_norm.centers:
            raise _refusal(
                sites, f"in layer {layer}, something other than a norm stands between the stream and a head or MLP"
            )
        return BlockWiring(
            attention_norm, mlp_norm, None if output_norm.eps is None else output_norm, rows
        ), in_turn is None

    def _is_linear(self, module: Any) -> bool:
        if (call := self.calls.get(module)) is None:
            return False
        weight, bias = affine(module, call.input)
        return is_close(call.input @ weight.T + bias, call.output)

    def input(self) -> Tap:
        """Learned position embeddings belong to no sender. Any other step before the first block is the input's own."""
        tables = {module for module in self.model.get_decoder().modules() if isinstance(module, nn.Embedding)}
        if len(tables) == 1:
            return Tap("resid_pre", 0)
        if self.calls[self.model.get_input_embeddings()].output.shape != self.calls[self.sites.blocks[0]].input.shape:
            raise _refusal(self.sites, "its token embeddings do not go straight into the stream")
        return EMBEDDINGS
