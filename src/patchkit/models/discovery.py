"""A block's sites, found by what its modules do and not by their names."""

from dataclasses import replace
from inspect import signature
from math import prod

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.models.sites import SIDES, Place
from patchkit.models.tracing import AttentionInput, FlowTrace, TracedTensor

# Whatever mixes tokens must keep something of them between the steps of generation, or be told which to see.
_MIXING_ARGUMENTS = {"cache", "cache_params", "past_key_values", "layer_past", "state", "attention_mask"}


class _Branch:
    """What leaves the residual stream through a projection, and is added to it again."""

    def __init__(self, end: TracedTensor) -> None:
        self.end = end
        values = [value for value in end.ancestors(lambda value: value.is_stream) if not value.is_stream]
        self.attentions = [value for value in values if value.attended]
        kinds = {type(module) for value in values for module in value.within}
        arguments = {name for kind in kinds for name in signature(kind.forward).parameters}
        self.mixes_tokens = bool(self.attentions or arguments & _MIXING_ARGUMENTS)
        projections = end.nearest(lambda value: value.is_projected)
        self.last_projection = projections[0] if len(projections) == 1 else None

    @property
    def is_undivided(self) -> bool:
        """Not so a norm over the sum of attention and an MLP."""
        return bool(self.last_projection) or any(self.end.module in value.within for value in self.attentions)


def discover(trace: FlowTrace, layer: int) -> dict[str, Place]:
    """The sites inside a block. One that two modules could claim, such as a sum of two MLPs, is left out."""
    run = trace.runs[layer]
    if run.output is None:
        return {}
    widths = {run.width, run.shape[-1], trace.embedding_width}  # they differ where a model has several streams

    def is_end(value: TracedTensor) -> bool:
        return value.is_projected or (not value.is_stream and trace.once(value.module) is not None)

    def is_gate(value: TracedTensor) -> bool:
        call = trace.once(value.module)
        return call is not None and call.output.shape[-1] not in widths

    branches = [_Branch(end) for end in run.output.nearest(is_end) if not is_gate(end)]
    mlps = [branch for branch in branches if not branch.mixes_tokens]
    mixers = [branch for branch in branches if branch.mixes_tokens]
    mixers = [branch for branch in mixers if branch.attentions] or mixers
    places = {}
    if len(mlps) == 1:
        places["mlp_out"] = _place(trace, "mlp_out", mlps[0].end)
        places["neuron"] = _place(trace, "neuron", mlps[0].last_projection)
    if len(mixers) == 1 and mixers[0].is_undivided:
        places["attn_out"] = _place(trace, "attn_out", mixers[0].end)
        places.update(_attention_places(trace, mixers[0]))
    return {site: place for site, place in places.items() if place}


def _place(trace: FlowTrace, site: str, value: TracedTensor | None) -> Place | None:
    """All of the site's side of the module that gave `value`, if that is one vector for each token."""
    if value is None or value.module is None:
        return None
    shape = trace.shape(value.module, SIDES[site])
    if shape[:-1] not in ((trace.length,), (1, trace.length), (1, 1, trace.length)) or not shape[-1]:
        return None
    units = shape[-1] if site == "neuron" else 1
    return Place(value.module, SIDES[site], units, shape[-1] // units)


def _attention_places(trace: FlowTrace, branch: _Branch) -> dict[str, Place]:
    projection = branch.last_projection
    merged = _place(trace, "head", projection)
    if len(branch.attentions) != 1 or projection is None or merged is None:
        return {}
    attention = branch.attentions[0]
    inputs = dict(zip("qkv", attention.attended, strict=True))
    heads = len(inputs["q"].first_token)
    features = inputs["v"].first_token.shape[-1]
    is_direct = attention in projection.parents[0].ancestors(lambda value: value.is_projected)
    if not is_direct or merged.features != heads * features:
        return {}
    places = {"head": replace(merged, units=heads, features=features)}
    around_both = [module for module in attention.within if module in projection.within and trace.once(module)]
    if around_both and inputs["q"].has_head_axis:
        places["pattern"] = Place(around_both[-1], SIDES["pattern"], heads, 0, heads_first=True)
    sources = {site: _sources(trace, given) for site, given in inputs.items()}
    for site, found in sources.items():
        if len(found) != 1:
            continue
        place = _matched(trace, site, found[0], inputs[site])
        is_fused = sum(found[0] in other for other in sources.values()) > 1
        if place is None and not is_fused:
            place = _whole(trace, site, found[0].module, inputs[site])
        if place and (place.units == heads if site == "q" else heads % place.units == 0):
            places[site] = place
    return places


def _sources(trace: FlowTrace, given: AttentionInput) -> list[TracedTensor]:
    """The last outputs of modules, before rotation, from which attention's input is made."""

    def is_source(value: TracedTensor) -> bool:
        return value.is_projected or (not value.is_rotated and trace.once(value.module) is not None)

    return given.value.nearest(is_source) if given.value else []


def _whole(trace: FlowTrace, site: str, module: nn.Module | None, given: AttentionInput) -> Place | None:
    """For a module whose output holds these heads and nothing else."""
    shape = trace.shape(module, SIDES[site])
    length = trace.length
    features = given.first_token.shape[-1]
    units = prod(shape) // (length * features)
    tokens_first = shape in ((1, length, units * features), (1, length, units, features))
    if module is None or not (tokens_first or shape == (1, units, length, features)):
        return None
    return Place(module, SIDES[site], units, features, heads_first=not tokens_first)


def _matched(trace: FlowTrace, site: str, source: TracedTensor, given: AttentionInput) -> Place | None:
    """For a module whose output may hold more, such as a fused projection."""
    place = _place(trace, site, source)
    if place is None:
        return None
    output = trace.calls[place.module][0].output
    columns = _columns_of(given.first_token, output[0])
    if columns is None:
        return None
    is_whole = columns.flatten().equal(torch.arange(place.features))
    chosen = None if is_whole else columns.flatten().to(output.device)
    return replace(place, units=len(columns), features=columns.shape[1], columns=chosen)


def _columns_of(
    heads: Float[Tensor, "head feature"], output: Float[Tensor, " column"]
) -> Int[Tensor, "unit feature"] | None:
    """Where each head lies in an output. The first token is not rotated, so its heads are there up to a scale."""
    features = heads.shape[-1]
    if len(output) < features:
        return None
    windows = output.cpu().double().unfold(0, features, 1)
    cosines = nn.functional.normalize(heads.cpu().double()) @ nn.functional.normalize(windows).T
    is_match = cosines > 1 - 1e-4
    if (is_match.sum(1) != 1).any():
        return None
    starts = cosines.argmax(1).unique_consecutive()  # heads that share keys stand side by side
    return starts[:, None] + torch.arange(features) if len(starts) == len(starts.unique()) else None
