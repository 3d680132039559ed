"""Finding a model's sites, and checking them on one short forward pass."""

from collections.abc import Sequence
from contextlib import nullcontext
from inspect import signature
from math import prod
from typing import Any, Literal

import torch
from jaxtyping import Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError, check_choice
from patchkit.models.discovery import discover
from patchkit.models.families import FAMILIES, Layout, ModuleName
from patchkit.models.hooks import attention_set_to
from patchkit.models.loading import Model
from patchkit.models.sites import LAYOUT_HELP, Place, Sites
from patchkit.models.tracing import StreamError, Trace
from patchkit.sites import EMBEDDINGS, Tap

Places = dict[Tap, Place]


def inspect_model(model: Model, layout: Layout | None, prompts: Sequence[Sequence[int]]) -> Sites:
    """The model sees one of `prompts`: the first whose length is no number of heads, if there is one."""
    config, family = model.config.get_text_config(), model.config.model_type
    if layout is not None and not isinstance(layout, Layout):
        raise PatchkitError(f"layout must be a patchkit.Layout, not {layout!r}. {LAYOUT_HELP}")
    named = layout or FAMILIES.get(config.model_type)
    check_choice("fused order", named and named.fused, ("stacked", "grouped", None))
    listed = _find_blocks(model, named.blocks if named else None)
    blocks = [getattr(block, "_orig_mod", block) for block in listed]  # inside torch.compile's wrappers
    heads = getattr(config, "num_attention_heads", 0)
    # Such a length tells [head, position] from [position, head].
    ambiguous = 1, heads, getattr(config, "num_key_value_heads", heads)
    prompt = next((prompt for prompt in prompts if len(prompt) not in ambiguous), prompts[0])
    # Flash and flex attention hide their operations.
    is_hidden = named is None and config._attn_implementation not in ("eager", "sdpa")
    try:
        with attention_set_to(model, "eager") if is_hidden else nullcontext():
            trace = Trace(model, blocks, torch.tensor([prompt], device=input_device(model)))
    except StreamError as cause:
        raise PatchkitError(
            f"The blocks of this {family!r} model do not each run once on a [batch, position, width] stream: "
            f"{cause}. {_remedy_for_blocks(model, layout, len(blocks))}"
        ) from None

    places = {EMBEDDINGS: Place(model.get_input_embeddings(), "output", 1, trace.embedding_width)}
    for layer, run in trace.runs.items():
        inside = described(trace, layer, named, heads) if named else discover(trace, layer)
        stream = dict.fromkeys(("resid_pre", "resid_post"), Place(blocks[layer], "block", 1, run.width))
        places |= {Tap(site, layer): place for site, place in (stream | inside).items()}
    scale = float(getattr(config, "residual_multiplier", 1.0))
    adds_up = _adds_up(trace, places, scale)
    if layout is not None:
        check_described(layout, places, adds_up=adds_up)
    elif named is None and not adds_up and not all(run.output and run.output.is_stream for run in trace.runs.values()):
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
        vocabulary=trace.vocabulary,
        head_is_last=trace.head_is_last,
        reads_token_ids=trace.reads_token_ids,
        projection_is_last=frozenset(n for n in range(len(blocks)) if _projection_is_last(trace, places, n)),
    )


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
    depth, own_configs = getattr(config, "num_hidden_layers", 0), (type(config), type(model.config))
    # A tower for images or sound has a list of blocks too, and a config of another kind.
    candidates = [
        blocks
        for name, blocks in lists.items()
        if isinstance(getattr(model.get_submodule(name.rpartition(".")[0]), "config", config), own_configs)
    ] or list(lists.values())
    if not candidates:
        raise PatchkitError(f"The model has no list of blocks. {LAYOUT_HELP}")
    return list(max(candidates, key=lambda blocks: (len(blocks) == depth, sum(w.numel() for w in blocks.parameters()))))


def _last_mlp(trace: Trace, places: Places) -> nn.Module | None:
    block = trace.blocks[-1]
    mlp = getattr(block, "mlp", None) or getattr(block, "feed_forward", None)
    if Tap("mlp_out", len(trace.blocks) - 1) not in places or mlp is None or (call := trace.once(mlp)) is None:
        return None
    takes_stream = call.shapes["input"][:-1] == (1, trace.length) and len(signature(mlp.forward).parameters) == 1
    return mlp if takes_stream else None


def _projection_is_last(trace: Trace, places: Places, layer: int) -> bool:
    if Tap("pattern", layer) not in places:
        return False
    attention, projection = (trace.once(places[Tap(site, layer)].module) for site in ("pattern", "head"))
    return bool(attention and projection and attention.extra_outputs == 1 and attention.output.equal(projection.output))


def _adds_up(trace: Trace, places: Places, scale: float) -> bool:
    """Whether each block's output is its input plus `scale` times its contributions, up to rounding."""
    for layer, run in trace.runs.items():
        modules = [places[tap].module for site in ("attn_out", "mlp_out") if (tap := Tap(site, layer)) in places]
        terms = [run.before, run.after, *(call.output for module in modules if (call := trace.once(module)))]
        if len({term.shape for term in terms}) > 1:
            return False
        precision = max(torch.finfo(term.dtype).eps for term in terms)
        stacked = torch.stack([term.to(run.after.device) for term in terms]).cpu().double()
        signed = stacked.new_tensor([1, -1, scale, scale])[: len(terms), None, None] * stacked
        if not (signed.sum(0).norm(dim=-1) <= 2 * precision * signed.norm(dim=-1).sum(0)).all():
            return False
    return True


def input_device(model: Model) -> torch.device:
    """Where inputs go. Offloaded weights are on no device, but accelerate's hook knows where they run."""
    module = model.get_input_embeddings()
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return next(module.parameters()).device if device is None else torch.device(device)


_SIDES: dict[str, Literal["input", "output"]] = {
    **dict.fromkeys(("attn_out", "mlp_out", "q", "k", "v"), "output"),
    **dict.fromkeys(("head", "neuron"), "input"),
}


def described(trace: Trace, layer: int, layout: Layout, heads: int) -> dict[str, Place]:
    """Those whose module runs once, with a shape that fits the site."""
    places = {site: place for site in _SIDES if (place := _place(trace, layer, layout, site, heads)) is not None}
    if "head" in places and (attention := _module(trace.blocks[layer], layout.pattern)) is not None:
        places["pattern"] = Place(attention, "pattern", heads, 0, heads_first=True)
    return places


def check_described(layout: Layout, places: dict[Tap, Place], *, adds_up: bool) -> None:
    for site in (*_SIDES, "pattern"):
        if getattr(layout, site) and not any(tap.site == site for tap in places):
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


def _module(block: nn.Module, path: ModuleName) -> nn.Module | None:
    for name in [path] if isinstance(path, str) else path:
        module: Any = block
        for step in name.split("."):
            module = getattr(module, step, None)
        if isinstance(module, nn.Module):
            return module
    return None


def _place(trace: Trace, layer: int, layout: Layout, site: str, heads: int) -> Place | None:
    block, side = trace.blocks[layer], _SIDES[site]
    module = _module(block, getattr(layout, site))
    if module is None or (call := trace.once(module)) is None or not (shape := call.shapes[side]):
        return None
    size = prod(shape) // trace.length
    if site in ("attn_out", "mlp_out"):
        return Place(module, side, 1, size) if size in (trace.runs[layer].width, trace.embedding_width) else None
    if site == "neuron":
        return Place(module, side, size, 1) if size == shape[-1] else None
    projection = trace.once(_module(block, layout.head))
    if projection is None or not heads or not (merged := projection.shapes["input"]) or merged[-1] % heads:
        return None
    features = merged[-1] // heads
    units = size // features
    if site != "head" and layout.fused:
        columns = _fused_columns(layout.fused, site, heads, (units - heads) // 2, features).to(call.output.device)
        return Place(module, side, len(columns) // features, features, columns=columns)
    if size % features or (units != heads if site in ("head", "q") else heads % units):
        return None
    return Place(module, side, units, features, heads_first=len(shape) == 4 and shape[1] == units)


def _fused_columns(order: str, site: str, heads: int, shared: int, features: int) -> Int[Tensor, " column"]:
    groups = shared if order == "grouped" else 1
    columns = torch.arange((heads + 2 * shared) * features).view(groups, -1, features)
    parts = columns.split([heads // groups, shared // groups, shared // groups], dim=1)
    return parts["qkv".index(site)].flatten()
