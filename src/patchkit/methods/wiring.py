"""How a model's heads and MLPs write to the residual stream and read from it, which is what edges are about."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.graph import Graph
from patchkit.methods.linear_parts import Norm, affine, is_close
from patchkit.models.hooks import hooked
from patchkit.models.inspection import find_mlp, input_device
from patchkit.models.loading import Model
from patchkit.models.sites import Activation, Place, Sites
from patchkit.models.tracing import ModuleCall, TokenRows, Trace
from patchkit.sites import EMBEDDINGS, Tap

PROJECTIONS = "q_proj", "k_proj", "v_proj"  # as sites: the projections' own outputs, with a unit for each query head
_NEEDED = "attn_out", "head", "q", "k", "v", "pattern", "mlp_in"  # in every layer


class BlockWiring(NamedTuple):
    attention_norm: Norm
    mlp_norm: Norm
    output_norm: Norm | None  # between attention and the stream, as in Gemma 2
    rows: dict[str, Int[Tensor, " row"]]  # for each projection, the rows of its matrix that each query head uses
    is_parallel: bool  # whether the MLP runs beside attention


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
        if tap == self.input:
            return 0
        first_head = 1 + tap.layer * (self.graph.heads + 1)
        return first_head + self.graph.heads if tap.site == "mlp_out" else first_head

    def receivers(self, tap: Tap) -> slice:
        heads = self.graph.heads
        first_of_layer = tap.layer * (3 * heads + 1)
        if tap.site in PROJECTIONS:
            start = first_of_layer + heads * PROJECTIONS.index(tap.site)
            return slice(start, start + heads)
        mlp = first_of_layer + 3 * heads
        start = mlp + 1 if tap == self.final_stream else mlp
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

    def attention_output(self, tap: Tap, current: Activation, new: Activation) -> TokenRows:
        """What a layer's attention would add to the stream if all its heads were `new`. Its bias is no head's."""
        weight, bias = affine(self.sites.places[tap].module, current.flatten(1))
        output = new.flatten(1) @ weight.T
        if (norm := self.blocks[tap.layer].output_norm) is None:
            return self.scale * (output + bias)
        standardized = output / norm.spread(output + bias) + bias / norm.spread(current.flatten(1) @ weight.T + bias)
        return self.scale * (norm.gain * standardized + norm.bias)

    def projection(
        self, tap: Tap, like: TokenRows
    ) -> tuple[Float[Tensor, "head feature width"], Float[Tensor, "head feature"]]:
        """Each head's matrix and bias, for a stream that its norm has standardized."""
        place = self.sites.places[tap]
        block = self.blocks[tap.layer]
        weight, bias = (part[block.rows[tap.site]] for part in affine(place.module, like))
        bias = weight @ block.attention_norm.bias + bias
        weight = weight * block.attention_norm.gain
        return weight.unflatten(0, (place.units, -1)), bias.unflatten(0, (place.units, -1))

    def mlp_stream(self, before: Tensor, attention: Tensor) -> Tensor:
        return before if self.graph.parallel else before + self.scale * attention


def with_mlp_inputs(sites: Sites) -> Sites:
    """The sites, and "mlp_in" wherever a block has an MLP."""
    places = dict(sites.places)
    for layer in range(len(sites.blocks)):
        if (module := find_mlp(sites.blocks, places, layer)) is not None:
            places[Tap("mlp_in", layer)] = Place(module, "input", 1, sites.width)
    return replace(sites, places=places)


def find_wiring(model: Model, sites: Sites, prompt: Sequence[int], stack: ExitStack) -> Wiring:
    """Until `stack` closes, every query head has keys and values of its own. That changes no output."""
    sites = with_mlp_inputs(sites)  # a copy, whose places may be changed
    layers = range(len(sites.blocks))
    for layer, site in product(layers, _NEEDED):
        if (site, layer) not in sites.places:
            raise _refusal(
                sites, f"layer {layer} has no {site!r}, where edges need attention heads and an MLP in every layer"
            )
    trace = Trace(model, sites.blocks, torch.tensor([prompt], device=input_device(model)))
    # Each block's input and the last one's output, so that the user's hooks between blocks are seen too.
    streams = [trace.calls[block][-1].input for block in sites.blocks] + [trace.calls[sites.blocks[-1]][-1].output]
    scale = sites.residual_scale
    if scale is None or not all(trace.adds_up(sites.places, n, streams[n], streams[n + 1], scale) for n in layers):
        raise _refusal(sites, "it norms or changes the residual stream itself, which is then no sum of heads and MLPs")
    blocks = [_block_wiring(trace, sites, layer, streams[layer]) for layer in layers]
    for layer in layers:
        _ungroup(sites, layer, blocks[layer], stack)
    try:
        is_same = is_close(trace.run(), trace.logits)
    except RuntimeError:
        is_same = False
    if not is_same or len({block.is_parallel for block in blocks}) > 1:
        raise _refusal(sites, "its heads share keys and values in a way that cannot be taken apart")
    # Learned position embeddings belong to no sender. Any other step before the first block is the input's own.
    has_one_table = sum(isinstance(module, nn.Embedding) for module in model.get_decoder().modules()) == 1
    if not has_one_table and trace.calls[trace.embedding][-1].output.shape != streams[0].shape:
        raise _refusal(sites, "its token embeddings do not go straight into the stream")
    graph = Graph(len(blocks), sites.place("head", 0).units, blocks[0].is_parallel, sites.width)
    return Wiring(graph, sites, blocks, Tap("resid_pre", 0) if has_one_table else EMBEDDINGS)


def _refusal(sites: Sites, cause: str) -> PatchkitError:
    return PatchkitError(
        f"This {sites.family} model has no edges: {cause}. Use patch_sweep or path_sweep, or a circuit of patches."
    )


def _block_wiring(trace: Trace, sites: Sites, layer: int, stream: TokenRows) -> BlockWiring:
    def call_at(site: str) -> ModuleCall:
        return trace.calls[sites.place(site, layer).module][-1]

    def norm_between(given: TokenRows, gave: TokenRows) -> Norm | None:
        """None unless a norm, or nothing at all, turns the one into the other."""
        if is_close(given, gave):
            return Norm.identity(given)
        for module in sites.blocks[layer].children():
            call = trace.once(module)
            if call and is_close(call.input, given) and is_close(call.output, gave):
                return Norm.of(module, call.input, call.output)
        return None

    def linear_call(module: nn.Module) -> ModuleCall:
        call = trace.once(module)
        if call and len(call.input):
            weight, bias = affine(module, call.input)
            if is_close(call.input @ weight.T + bias, call.output):
                return call
        raise _refusal(sites, f"the attention of layer {layer} has projections that are missing, hooked or not linear")

    heads = sites.place("head", layer)
    projected = linear_call(heads.module).output
    rows = {}
    for site in PROJECTIONS:
        output = linear_call(_projection(sites, site, layer)).output
        place = sites.place(site[0], layer)
        own = torch.arange(output.shape[1], device=output.device) if place.columns is None else place.columns
        rows[site] = own.view(place.units, -1).repeat_interleave(heads.units // place.units, 0).flatten()
    attended = call_at("attn_out").output
    mlp_input = call_at("mlp_in").input
    norm_in_turn = norm_between(stream + (sites.residual_scale or 1) * attended, mlp_input)
    mlp_norm = norm_in_turn or norm_between(stream, mlp_input)
    attention_norm = norm_between(stream, trace.calls[_projection(sites, "q_proj", layer)][-1].input)
    output_norm = norm_between(projected, attended)
    if mlp_norm is None or attention_norm is None or output_norm is None or output_norm.centers:
        raise _refusal(
            sites, f"in layer {layer}, something other than a norm stands between the stream and a head or MLP"
        )
    return BlockWiring(
        attention_norm=attention_norm,
        mlp_norm=mlp_norm,
        output_norm=None if output_norm.eps is None else output_norm,
        rows=rows,
        is_parallel=norm_in_turn is None,
    )


def _projection(sites: Sites, site: str, layer: int) -> Any:
    """The linear layer behind q, k or v, if there is one. The site itself may lie after a norm."""
    place = sites.place(site[0], layer)
    return getattr(sites.place("pattern", layer).module, site, None) if place.columns is None else place.module


def _ungroup(sites: Sites, layer: int, block: BlockWiring, stack: ExitStack) -> None:
    """Add a layer's projections to the sites, and repeat any shared keys and values as they leave them."""
    heads = sites.place("head", layer).units
    is_grouped = sites.place("k", layer).units < heads
    is_fused = sites.place("q", layer).columns is not None
    outputs: dict[nn.Module, list[Tensor]] = {}
    for site, rows in block.rows.items():
        module = _projection(sites, site, layer)
        earlier = outputs.setdefault(module, [])
        columns = sum(map(len, earlier)) + torch.arange(len(rows), device=rows.device) if is_grouped else rows
        place = Place(module, "output", heads, len(rows) // heads, columns=columns if is_fused else None)
        sites.places[Tap(site, layer)] = place
        earlier.append(rows)
    if not is_grouped:
        return
    for site in "k", "v":  # their units are no longer what the user would count
        del sites.places[Tap(site, layer)]
    for module, parts in outputs.items():
        stack.enter_context(hooked(module, "output", partial(torch.index_select, dim=-1, index=torch.cat(parts))))
    attention = sites.place("pattern", layer).module
    for name, value in {"num_key_value_groups": 1, "num_key_value_heads": heads}.items():
        if name in vars(attention):
            stack.callback(setattr, attention, name, getattr(attention, name))
            setattr(attention, name, value)
