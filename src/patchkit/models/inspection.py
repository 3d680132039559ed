"""Finding a model's sites, and checking them on one short forward pass."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from inspect import signature
from math import prod
from operator import attrgetter

import torch
from jaxtyping import Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError, check_choice
from patchkit.models.discovery import discover
from patchkit.models.experts import find_mixture
from patchkit.models.families import FAMILIES, Layout, ModuleName
from patchkit.models.hooks import attention_set_to
from patchkit.models.loading import Model
from patchkit.models.sharding import input_shards, shard_count, with_whole_units
from patchkit.models.sites import LAYOUT_HELP, SIDES, Place, Places, Sites, StreamPlace
from patchkit.models.tracing import FlowTrace, StreamError
from patchkit.sites import EMBEDDINGS, SITES, Tap

# By their names in a block: the modules that are a whole MLP, and all those at which one may start.
_WHOLE_MLPS = "mlp", "feed_forward"
_MLP_STARTS = (*_WHOLE_MLPS, "block_sparse_moe", "fc1")


def inspect_model(model: Model, layout: Layout | None, prompts: Sequence[Sequence[int]]) -> Sites:
    """The model sees one of `prompts`: the first whose length is no number of heads, if there is one."""
    config = model.config.get_text_config()
    family = model.config.model_type
    if layout is not None and not isinstance(layout, Layout):
        raise PatchkitError(f"layout must be a patchkit.Layout, not {layout!r}. {LAYOUT_HELP}")
    named = layout or FAMILIES.get(config.model_type)
    check_choice("fused order", named and named.fused, ("stacked", "grouped", None))
    listed = _find_blocks(model, named.blocks if named else None)
    blocks = [getattr(block, "_orig_mod", block) for block in listed]  # inside torch.compile's wrappers
    heads = getattr(config, "num_attention_heads", 0)
    # Such a length tells [head, position] from [position, head].
    counts = heads, getattr(config, "num_key_value_heads", None) or heads
    ambiguous = 1, *counts, *(count // shard_count(model) for count in counts)
    prompt = next((prompt for prompt in prompts if len(prompt) not in ambiguous), prompts[0])
    # Flash and flex attention hide their operations.
    is_hidden = named is None and config._attn_implementation not in ("eager", "sdpa")
    try:
        with attention_set_to(model, "eager") if is_hidden else nullcontext():
            trace = FlowTrace(model, blocks, torch.tensor([prompt], device=input_device(model)))
    except StreamError as cause:
        raise PatchkitError(
            f"The blocks of this {family!r} model do not each run once on a [batch, position, width] stream: "
            f"{cause}. {_remedy_for_blocks(model, layout, len(blocks))}"
        ) from None

    places = {EMBEDDINGS: Place(trace.embedding, "output", 1, trace.embedding_width)}
    for layer, run in trace.runs.items():
        found = {site: Place(blocks[layer], side, 1, run.width) for site, side in SIDES.items() if side == "block"}
        found |= _named_places(trace, layer, named, heads) if named else discover(trace, layer)
        found |= find_mixture(trace, layer)
        if middle := _middle(trace, layer, found):
            found["resid_mid"] = middle
        places |= {Tap(site, layer): place for site, place in with_whole_units(model, found).items()}
    scale = float(getattr(config, "residual_multiplier", 1.0))
    adds_up = all(trace.adds_up(places, layer, run.before, run.after, scale) for layer, run in trace.runs.items())
    carries_input = all(run.output and run.output.is_stream for run in trace.runs.values())
    if layout is not None:
        _check_layout(layout, places, adds_up=adds_up)
    elif named is None and not adds_up and not carries_input:
        raise PatchkitError(
            f"A block of this {family!r} model does not carry its input on to its first output, so that is not "
            f"the residual stream. {_remedy_for_blocks(model, layout, len(blocks))}"
        )
    return Sites(
        family=family,
        blocks=blocks,
        places=places,
        extra_outputs=[trace.runs.get(layer, trace.runs[0]).extra_outputs for layer in range(len(blocks))],
        residual_scale=scale if adds_up else None,
        mlp=_last_mlp(trace, places),
        vocabulary=trace.logits.shape[-1],
        head_is_last=trace.head_is_last,
        reads_token_ids=trace.flow.reads_token_ids,
        projection_is_last=frozenset(layer for layer in trace.runs if _projection_is_last(trace, places, layer)),
    )


def _middle(trace: FlowTrace, layer: int, found: dict[str, Place]) -> Place | None:
    """The first stream after attention and before the MLP, if every way through the block leads through it."""
    run = trace.runs[layer]
    if not (run.output and "attn_out" in found and "mlp_out" in found):
        return None
    for module, stream in trace.streams.items():
        earlier = {value.module for value in stream.ancestors(lambda _: False)}
        if found["attn_out"].module in earlier and found["mlp_out"].module not in earlier:
            # Only the block's input has no parents.
            is_bypassed = not all(value.parents for value in run.output.ancestors({stream}.__contains__))
            if not is_bypassed and prod(trace.shape(module, "input")) == prod(run.shape):
                return StreamPlace(module, "stream", 1, run.width)
    return None


def _remedy_for_blocks(model: Model, layout: Layout | None, count: int) -> str:
    if count == getattr(model.config.get_text_config(), "num_hidden_layers", None):
        return "patchkit cannot patch this architecture. Choose another model."
    if layout is not None and layout.blocks is not None:
        return f"Check that the layout's blocks={layout.blocks!r} is the list with a block for each layer."
    return f"If patchkit took the wrong list for the blocks: {LAYOUT_HELP}"


def _find_blocks(model: Model, path: str | None) -> list[nn.Module]:
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if path is not None:
        check_choice("list of blocks", path, lists)
        return list(lists[path])
    config = model.config.get_text_config()
    decoder = set(model.get_decoder().modules())
    lists = {name: blocks for name, blocks in lists.items() if blocks in decoder} or lists
    depth = getattr(config, "num_hidden_layers", 0)
    own_configs = type(config), type(model.config)
    # A tower for images or sound has a list of blocks too, and a config of another kind.
    candidates = [
        blocks
        for name, blocks in lists.items()
        if isinstance(getattr(model.get_submodule(name.rpartition(".")[0]), "config", config), own_configs)
    ] or list(lists.values())
    if not candidates:
        raise PatchkitError(f"The model has no list of blocks. {LAYOUT_HELP}")
    candidates = [blocks for blocks in candidates if len(blocks) == depth] or candidates
    return list(max(candidates, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters())))


def find_mlp(blocks: list[nn.Module], places: Places, layer: int, names: ModuleName = _MLP_STARTS) -> nn.Module | None:
    """The module whose input is the MLP's, if the layer has one."""
    return _module(blocks[layer], names) if ("mlp_out", layer) in places else None


def _last_mlp(trace: FlowTrace, places: Places) -> nn.Module | None:
    """The last block's, if it is a function of the stream alone."""
    mlp = find_mlp(trace.blocks, places, len(trace.blocks) - 1, _WHOLE_MLPS)
    if mlp is None or trace.shape(mlp, "input")[:-1] != (1, trace.length):
        return None
    return mlp if len(signature(mlp.forward).parameters) == 1 else None


def _projection_is_last(trace: FlowTrace, places: Places, layer: int) -> bool:
    if ("pattern", layer) not in places:
        return False
    attention = trace.once(places[Tap("pattern", layer)].module)
    projection = trace.once(places[Tap("head", layer)].module)
    return bool(attention and projection and attention.extra_outputs == 1 and attention.output.equal(projection.output))


def input_device(model: Model) -> torch.device:
    """Where inputs go. Offloaded weights are on no device, but accelerate's hook knows where they run."""
    module = model.get_input_embeddings()
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return next(module.parameters()).device if device is None else torch.device(device)


def _named_places(trace: FlowTrace, layer: int, layout: Layout, heads: int) -> dict[str, Place]:
    """The sites that a layout names, if their module runs once, with a shape that fits."""
    places = {}
    projection = _module(trace.blocks[layer], layout.head)
    heads //= input_shards(trace.model, projection, prod(trace.shape(projection, "input")[-1:]))
    for site in SIDES:
        module = _module(trace.blocks[layer], getattr(layout, site, ()))
        if module is None:
            continue
        if site == "pattern":
            if "head" in places:
                places[site] = Place(module, SIDES[site], heads, 0, heads_first=True)
        elif place := _fitted(trace, layer, layout, site, module, heads):
            places[site] = place
    return places


def _check_layout(layout: Layout, places: Places, *, adds_up: bool) -> None:
    for site in SIDES:
        if getattr(layout, site, ()) and not any(tap.site == site for tap in places):
            raise PatchkitError(
                f"The layout's {site}={getattr(layout, site)!r} is not a module that runs once in a block, "
                "with a shape that fits the site (q, k, v and pattern also need head=). "
                "Give names relative to one block, as print(model) shows them."
            )
    if layout.additive and (layout.attn_out or layout.mlp_out) and not adds_up:
        raise PatchkitError(
            "Under this layout a block's input plus attn_out and mlp_out does not give its output. Name the "
            "two modules whose outputs join the residual stream, after any norm that follows them. If the "
            "block normalizes the stream itself, set additive=False."
        )


def _module(block: nn.Module, names: ModuleName) -> nn.Module | None:
    """The first of these that the block has."""
    for name in [names] if isinstance(names, str) else names:
        with suppress(AttributeError):
            if isinstance(module := attrgetter(name)(block), nn.Module):
                return module
    return None


def _fitted(trace: FlowTrace, layer: int, layout: Layout, site: str, module: nn.Module, heads: int) -> Place | None:
    """The site in this module, if the shape there fits it."""
    side = SIDES[site]
    shape = trace.shape(module, side)
    if not shape:
        return None
    size = prod(shape) // trace.length
    if SITES[site].unit is None:
        return Place(module, side, 1, size) if size in (trace.runs[layer].width, trace.embedding_width) else None
    if SITES[site].unit == "neuron":
        return Place(module, side, size, 1) if size == shape[-1] else None
    merged = trace.shape(_module(trace.blocks[layer], layout.head), SIDES["head"])
    if not merged or not heads or merged[-1] % heads:
        return None
    features = merged[-1] // heads
    units = size // features
    if site != "head" and layout.fused:
        columns = _fused_columns(layout.fused, site, heads, (units - heads) // 2, features)
        device = trace.calls[module][0].output.device
        return Place(module, side, len(columns) // features, features, columns=columns.to(device))
    if size % features or (units != heads if site in ("head", "q") else heads % units):
        return None
    return Place(module, side, units, features, heads_first=len(shape) == 4 and shape[1] == units)


def _fused_columns(order: str, site: str, heads: int, shared: int, features: int) -> Int[Tensor, " column"]:
    groups = shared if order == "grouped" else 1
    columns = torch.arange((heads + 2 * shared) * features).view(groups, -1, features)
    parts = columns.split([heads // groups, shared // groups, shared // groups], dim=1)
    return parts["qkv".index(site)].flatten()
