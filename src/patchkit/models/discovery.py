"""A block's sites, found by what its modules do and not by their names."""

from dataclasses import dataclass
from inspect import signature
from math import prod

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.models.sites import Place
from patchkit.models.tracing import AttentionInput, Trace, TracedTensor

# Whatever mixes tokens must keep something of them between the steps of generation, or be told which to see.
_MIXING_ARGUMENTS = {"cache", "cache_params", "past_key_values", "layer_past", "state", "attention_mask"}


@dataclass(frozen=True)
class _Branch:
    """What leaves the residual stream through a projection, and is added to it again."""

    end: TracedTensor
    attentions: list[TracedTensor]
    mixes_tokens: bool

    @staticmethod
    def ending_at(end: TracedTensor) -> "_Branch":
        values = [value for value in end.ancestors(lambda value: value.is_stream) if not value.is_stream]
        attentions = [value for value in values if value.attended]
        kinds = {type(module) for value in values for module in value.within}
        return _Branch(end, attentions, bool(attentions) or any(map(_takes_past, kinds)))

    @property
    def last_projection(self) -> TracedTensor | None:
        found = self.end.nearest(lambda value: value.is_projected)
        return found[0] if len(found) == 1 else None

    @property
    def is_undivided(self) -> bool:
        """Not so a norm over the sum of attention and an MLP."""
        return bool(self.last_projection) or any(self.end.module in value.within for value in self.attentions)


def _takes_past(kind: type[nn.Module]) -> bool:
    return not _MIXING_ARGUMENTS.isdisjoint(signature(kind.forward).parameters)


def discover(trace: Trace, layer: int) -> dict[str, Place]:
    """The sites inside a block. One that two modules could claim, such as a sum of two MLPs, is left out."""
    run = trace.runs[layer]
    if run.output is None:
        return {}
    widths = {run.width, run.shape[-1], trace.embedding_width}  # they differ where a model has several streams

    def is_end(value: TracedTensor) -> bool:
        return value.is_projected or (not value.is_stream and trace.once(value.module) is not None)

    def is_gate(value: TracedTensor) -> bool:
        return (call := trace.once(value.module)) is not None and call.output.shape[-1] not in widths

    branches = [_Branch.ending_at(end) for end in run.output.nearest(is_end) if not is_gate(end)]
    mlps = [branch for branch in branches if not branch.mixes_tokens]
    mixers = [b for b in branches if b.attentions] or [b for b in branches if b.mixes_tokens]
    places: dict[str, Place | None] = {}
    if len(mlps) == 1:
        places["mlp_out"] = _contribution(trace, mlps[0])
        if neurons := _projected(trace, mlps[0]):
            places["neuron"] = Place(neurons[0], "input", neurons[1], 1)
    if len(mixers) == 1 and mixers[0].is_undivided:
        places |= {"attn_out": _contribution(trace, mixers[0]), **_attention_places(trace, mixers[0])}
    return {site: place for site, place in places.items() if place is not None}


def _features(trace: Trace, module: nn.Module | None, side: str) -> int | None:
    """How many a module has on that side, if it runs once, on one vector for each token."""
    shape = call.shapes[side] if (call := trace.once(module)) else ()
    return shape[-1] if shape[:-1] in ((trace.length,), (1, trace.length), (1, 1, trace.length)) else None


def _contribution(trace: Trace, branch: _Branch) -> Place | None:
    module = branch.end.module
    width = _features(trace, module, "output")
    return Place(module, "output", 1, width) if module is not None and width else None


def _projected(trace: Trace, branch: _Branch) -> tuple[nn.Module, int] | None:
    """The branch's last projection, and the size of its input."""
    module = projection.module if (projection := branch.last_projection) else None
    size = _features(trace, module, "input")
    return (module, size) if module is not None and size else None


def _attention_places(trace: Trace, branch: _Branch) -> dict[str, Place | None]:
    projection, projected = branch.last_projection, _projected(trace, branch)
    if len(branch.attentions) != 1 or projection is None or projected is None:
        return {}
    (attention,), (output_projection, size) = branch.attentions, projected
    inputs = dict(zip("qkv", attention.attended, strict=True))
    heads, features = len(inputs["q"].first_token), inputs["v"].first_token.shape[-1]
    is_direct = attention in projection.parents[0].ancestors(lambda value: value.is_projected)
    if not is_direct or size != heads * features:
        return {}
    places: dict[str, Place | None] = {"head": Place(output_projection, "input", heads, features)}
    around_both = [module for module in attention.within if module in projection.within and trace.once(module)]
    if around_both and inputs["q"].has_head_axis:
        places["pattern"] = Place(around_both[-1], "pattern", heads, 0, heads_first=True)
    sources = {site: _sources(trace, given) for site, given in inputs.items()}
    for site, found in sources.items():
        if len(found) == 1 and (module := found[0].module) is not None:
            is_fused = sum(found[0] in other for other in sources.values()) > 1
            place = _matched(trace, module, inputs[site]) or (None if is_fused else _whole(trace, module, inputs[site]))
            if place and (place.units == heads if site == "q" else heads % place.units == 0):
                places[site] = place
    return places


def _sources(trace: Trace, given: AttentionInput) -> list[TracedTensor]:
    """The last outputs of modules, before rotation, from which attention's input is made."""

    def is_source(value: TracedTensor) -> bool:
        return value.is_projected or (not value.is_rotated and trace.once(value.module) is not None)

    return given.value.nearest(is_source) if given.value else []


def _whole(trace: Trace, module: nn.Module, given: AttentionInput) -> Place | None:
    """For a module whose output holds these heads and nothing else."""
    shape = call.shapes["output"] if (call := trace.once(module)) else ()
    length, features = trace.length, given.first_token.shape[-1]
    units = prod(shape) // (length * features)
    if shape in ((1, length, units * features), (1, length, units, features)):
        return Place(module, "output", units, features)
    return Place(module, "output", units, features, heads_first=True) if shape == (1, units, length, features) else None


def _matched(trace: Trace, module: nn.Module, given: AttentionInput) -> Place | None:
    """For a module whose output may hold more, such as a fused projection."""
    call, size = trace.once(module), _features(trace, module, "output")
    if call is None or size is None or (columns := _columns_of(given.first_token, call.output[0])) is None:
        return None
    is_whole = columns.flatten().equal(torch.arange(size))
    chosen = None if is_whole else columns.flatten().to(call.output.device)
    return Place(module, "output", len(columns), columns.shape[1], columns=chosen)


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
