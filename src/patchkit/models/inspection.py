"""Finding a model's sites, and checking them on one short forward pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, Literal

import torch
from jaxtyping import Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError, check_choice
from patchkit.models.families import FAMILIES, GUESSES, Layout, Path
from patchkit.models.hooks import first, hooked, observed, shadowed
from patchkit.models.loading import Model
from patchkit.models.sites import LAYOUT_HELP, Place, Sites
from patchkit.planning.taps import EMBEDDINGS, Tap

_SIDES: dict[str, Literal["input", "output"]] = {
    **dict.fromkeys(("attn_out", "mlp_out", "q", "k", "v"), "output"),
    **dict.fromkeys(("head", "neuron"), "input"),
}


def inspect_model(model: Model, layout: Layout | None, prompts: Sequence[Sequence[int]]) -> Sites:
    """The model sees one of `prompts`: the first whose length is no number of heads, if there is one."""
    config = model.config.get_text_config()
    family = model.config.model_type
    listed = layout is None and family in FAMILIES
    if layout is not None and not isinstance(layout, Layout):
        raise PatchkitError(f"layout must be a patchkit.Layout, not {layout!r}. {LAYOUT_HELP}")
    candidates = [layout] if layout else [FAMILIES[family]] if listed else list(GUESSES)
    check_choice("fused order", candidates[0].fused, ("stacked", "grouped", None))
    blocks = _find_blocks(model, candidates[0].blocks)
    heads = getattr(config, "num_attention_heads", 0)
    # Such a length tells [head, position] from [position, head].
    ambiguous = heads, getattr(config, "num_key_value_heads", heads)
    trace = _Trace(model, blocks, candidates, next((p for p in prompts if len(p) not in ambiguous), prompts[0]))
    scale = float(getattr(config, "residual_multiplier", 1.0))

    found = [(candidate, trace.places(candidate, heads)) for candidate in candidates]
    additive = [pair for pair in found if trace.adds_up(pair[1], scale)]
    if layout is not None:
        _check_described(layout, found[0][1], adds_up=bool(additive))
    elif not listed and not additive:
        raise PatchkitError(
            f"patchkit does not know the {family!r} family, and under no known layout does a block's "
            f"input plus its attention and MLP outputs give its output. {LAYOUT_HELP}"
        )
    chosen, places = max(additive or found, key=lambda pair: len(pair[1]))
    mlp = _module(blocks[-1], ("mlp", "feed_forward")) if chosen.mlp_out else None
    if mlp is not None and len(signature(mlp.forward).parameters) != 1:
        mlp = None
    places[EMBEDDINGS] = Place(model.get_input_embeddings(), "output", 1, trace.embedding_width)
    added = scale if additive else None
    return Sites(family, blocks, places, trace.extra_outputs, added, mlp, trace.logits.shape[-1], trace.head_is_last)


def _check_described(layout: Layout, places: dict[Tap, Place], *, adds_up: bool) -> None:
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


def _find_blocks(model: Model, path: str | None) -> list[nn.Module]:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if path is not None:
        check_choice("list of blocks", path, lists)
        return list(lists[path])
    decoder = set(model.get_decoder().modules())
    matching = [blocks for blocks in lists.values() if len(blocks) == depth and blocks in decoder]
    if not matching:
        raise PatchkitError(f"The model has no list of {depth} blocks. {LAYOUT_HELP}")
    return list(max(matching, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters())))


def _module(block: nn.Module, path: Path) -> nn.Module | None:
    for name in [path] if isinstance(path, str) else path:
        module: Any = block
        for step in name.split("."):
            module = getattr(module, step, None)
        if isinstance(module, nn.Module):
            return module
    return None


class _Trace:
    """What the blocks, and every module that a candidate layout names, saw in one forward pass."""

    def __init__(self, model: Model, blocks: list[nn.Module], layouts: list[Layout], prompt: Sequence[int]) -> None:
        self.blocks, self.length = blocks, (length := len(prompt))
        self.seen: dict[tuple[nn.Module, str], list[Tensor]] = {}
        self.streams: list[tuple[Tensor, Tensor]] = []
        self.extra_outputs: list[int | None] = []
        watched = {
            (module, side)
            for layout in layouts
            for site, side in _SIDES.items()
            for block in blocks
            if (module := _module(block, getattr(layout, site))) is not None
        }
        ends = (model.get_input_embeddings(), "output"), (model.get_output_embeddings(), "output")
        outputs: list[Tensor] = []
        tokens = torch.tensor([prompt], device=input_device(model))
        with shadowed(dict.fromkeys(blocks, self._run_block)), ExitStack() as stack:
            for key in {*watched, *ends}:
                stack.enter_context(hooked(*key, partial(self._note, key)))
            stack.enter_context(observed(ends[1][0], lambda *call: outputs.append(call[-1])))
            self.logits = model(tokens, use_cache=False, return_dict=True).logits
        if not all(key in self.seen for key in ends):
            raise PatchkitError(
                "The model's forward does not call its input and output embeddings, so it cannot be read."
            )
        self.embedding_width, head_output = self.seen[ends[0]][0].shape[-1], outputs[0]
        self.head_is_last = head_output.data_ptr() == self.logits.data_ptr() and self.seen[ends[1]][0].equal(
            self.logits
        )
        if len(self.streams) != len(blocks) or any(s.shape[:-1] != (1, length) for s, _ in self.streams):
            raise PatchkitError(
                "The model's blocks do not each run once on a [batch, position, width] stream, so they "
                f"cannot be patched. If patchkit took the wrong list for the blocks: {LAYOUT_HELP}"
            )

    def _note(self, key: tuple[nn.Module, str], tensor: Tensor) -> Tensor:
        self.seen.setdefault(key, []).append(tensor.clone())  # Falcon adds into its MLP's output
        return tensor

    def _run_block(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = (args[0] if args else kwargs["hidden_states"]).clone()
        output = original(*args, **kwargs)
        self.streams.append((before, first(output).clone()))
        self.extra_outputs.append(None if isinstance(output, Tensor) else len(output) - 1)
        return output

    def places(self, layout: Layout, heads: int) -> dict[Tap, Place]:
        return {
            Tap(site, layer): place
            for layer in range(len(self.blocks))
            for site, place in self._block_places(layout, layer, heads).items()
        }

    def _block_places(self, layout: Layout, layer: int, heads: int) -> dict[str, Place]:
        block, width = self.blocks[layer], self.streams[layer][0].shape[-1]
        places = dict.fromkeys(("resid_pre", "resid_post"), Place(block, "block", 1, width))
        for site, side in _SIDES.items():
            if (place := self._place(layout, block, site, side, width, heads)) is not None:
                places[site] = place
        if "head" in places and (attention := _module(block, layout.pattern)) is not None:
            places["pattern"] = Place(attention, "pattern", heads, 0, heads_first=True)
        return places

    def _once(self, block: nn.Module, path: Path, side: str) -> tuple[nn.Module, Tensor] | None:
        module = _module(block, path)
        tensors = self.seen.get((module, side), []) if module is not None else []
        return (module, tensors[0]) if module is not None and len(tensors) == 1 else None

    def _place(self, layout: Layout, block: nn.Module, site: str, side: Any, width: int, heads: int) -> Place | None:
        if (found := self._once(block, getattr(layout, site), side)) is None:
            return None
        module, tensor = found
        size = tensor.numel() // self.length
        if site in ("attn_out", "mlp_out"):
            return Place(module, side, 1, width) if size == width else None
        if site == "neuron":
            return Place(module, side, size, 1) if size == tensor.shape[-1] else None
        merged = self._once(block, layout.head, "input")
        if merged is None or not heads or merged[1].shape[-1] % heads:
            return None
        features = merged[1].shape[-1] // heads
        units = size // features
        if site != "head" and layout.fused:
            columns = _fused_columns(layout.fused, site, heads, (units - heads) // 2, features).to(tensor.device)
            return Place(module, side, len(columns) // features, features, columns=columns)
        if size % features or (units != heads if site in ("head", "q") else heads % units):
            return None
        return Place(module, side, units, features, heads_first=tensor.ndim == 4 and tensor.shape[1] == units)

    def adds_up(self, places: dict[Tap, Place], scale: float) -> bool:
        """Whether each block's output is its input plus `scale` times its contributions, up to rounding."""
        before, after = zip(*self.streams, strict=True)
        nothing = torch.zeros_like(after[0])
        contributions = [
            self.seen[places[tap].module, "output"][0] if (tap := Tap(site, layer)) in places else nothing
            for site in ("attn_out", "mlp_out")
            for layer in range(len(self.blocks))
        ]
        terms = [*before, *after, *contributions]
        if len({term.numel() for term in terms}) > 1:
            return False
        precision = max(torch.finfo(term.dtype).eps for term in terms)
        stacked = torch.stack([term.reshape(nothing.shape).to(nothing.device) for term in terms]).cpu().double()
        factors = stacked.new_tensor([1, -1, scale, scale])[:, None, None]
        signed = factors * stacked.view(4, -1, nothing.shape[-1])
        return bool((signed.sum(0).norm(dim=-1) <= 2 * precision * signed.norm(dim=-1).sum(0)).all())


def _fused_columns(order: str, site: str, heads: int, shared: int, features: int) -> Int[Tensor, " column"]:
    groups = shared if order == "grouped" else 1
    columns = torch.arange((heads + 2 * shared) * features).view(groups, -1, features)
    parts = columns.split([heads // groups, shared // groups, shared // groups], dim=1)
    return parts["qkv".index(site)].flatten()


def input_device(model: Model) -> torch.device:
    """Where inputs go. Offloaded weights are on no device, but accelerate's hook knows where they run."""
    module = model.get_input_embeddings()
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return next(module.parameters()).device if device is None else torch.device(device)
