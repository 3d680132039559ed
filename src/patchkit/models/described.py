"""A block's sites where a `Layout` names their modules."""

from math import prod
from typing import Any, Literal

import torch
from jaxtyping import Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.models.families import Layout, ModuleName
from patchkit.models.sites import Place
from patchkit.models.tracing import Trace
from patchkit.sites import Tap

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
