"""One pass through the model's own forward, with edits at taps and tokens that join at their layer."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.errors import PatchkitError, UnfitError
from patchkit.models.hooks import first, hooked, shadowed, with_first
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.models.sites import Activation, Sites
from patchkit.planning.batches import Batch, attention_rows
from patchkit.runtime import attention
from patchkit.runtime.attention import StreamAttention
from patchkit.runtime.device import Indices
from patchkit.runtime.edits import Edit, Editor, Kept, Store, StoreKey
from patchkit.sites import EMBEDDINGS, SITES, BlockPart, Entry, Tap

Stream = Float[Tensor, "row position width"]


@dataclass(frozen=True)
class PassPlan:
    """Everything about a pass that is settled before it runs."""

    batch: Batch
    edits: Sequence[Edit]
    kept: Kept  # where the joining tokens' streams are stored
    keeps_keys: bool = False  # the pass is of clean and corrupted runs, whose keys later passes borrow
    needs_every_token: bool = False  # of the last block, and not just the reads
    held_layers: Collection[int] = ()  # where no token attends, and all have their stored heads
    stop_at: Tap | None = None  # end the pass there, and read nothing


class _Finished(Exception):
    """Leaves the model's forward early."""


def _finish(_: Tensor) -> Tensor:
    raise _Finished


class Forward:
    """The shadows and hooks of one pass."""

    def __init__(self, model: Model, sites: Sites, order: PassPlan, stored: Store) -> None:
        self.model, self.sites, self.order, self.stored = model, sites, order, stored
        batch, tree = order.batch, order.batch.tree
        self.batch = batch
        self.ids, self.positions = tree.token[batch.node], tree.position[batch.node]
        self.stream_rows = order.kept.row[batch.node]
        arrays = [
            self.ids,
            self.positions,
            self.stream_rows,
            batch.reads,
            *(array for edit in order.edits for array in edit.arrays),
        ]
        rows = None if batch.attention_row is None else attention_rows(batch, fills_cache=order.keeps_keys)
        slots = tree.slot[batch.node] if order.keeps_keys else None
        self.indices = Indices(arrays if rows is None else [*arrays, slots, *attention.arrays_of(rows)])
        self.editor = Editor(order.edits, stored, self.indices)
        self.pattern_width = tree.width
        keys = StoreKey("keys", tree.slot_count)
        self.attention = rows and StreamAttention(rows, keys, slots, self.indices, self.editor, self.pattern_width)
        self.joined = 0 if batch.joins else batch.tokens.total  # how many tokens are running
        self.hooked_in: dict[int, set[Tap]] = {}  # by layer
        self.unreached: set[Tap] = set()
        self.output: Tensor | None = None

    def run(self, *, reads_logits: bool, trims_last_mlp: bool) -> Float[Tensor, "read feature"] | None:
        """The logits at the reads, or else what the unembedding would be given there."""
        shadows: dict[nn.Module, Callable[..., Any]] = {
            block: partial(self._block, layer) for layer, block in enumerate(self.sites.blocks)
        }
        if not reads_logits:
            shadows[self.model.get_output_embeddings()] = self._read
        inside_last_mlp = Tap("neuron", len(self.sites.blocks) - 1) in self.editor.at
        if trims_last_mlp and self.sites.mlp is not None and not (inside_last_mlp or self.order.needs_every_token):
            shadows[self.sites.mlp] = self._last_mlp
        with shadowed(shadows), ExitStack() as stack, suppress(_Finished):
            self._hook(stack)
            device = input_device(self.model)
            inputs = {"input_ids": self.indices(self.ids, device).view(self.batch.shape)}
            if self.attention:
                stack.enter_context(self.attention.installed(self.model))
                inputs["position_ids"] = self.indices(self.positions, device)[None]
            self.output = self._at_reads(logits_of(self.model, **inputs))
        if (stop := self.order.stop_at) is not None:  # the rest of its block did not run
            self.unreached -= {Tap(site, stop.layer) for site in ("attn_out", "neuron", "mlp_out")}
        if self.unreached:
            site, layer = min(self.unreached)
            raise PatchkitError(
                f"The model's forward never reached the site {site!r} of layer {layer}, so it cannot be "
                "patched. A fused or replaced module may bypass it. Choose another site, or load the model "
                "without such kernels."
            )
        return self.output

    def _hook(self, stack: ExitStack) -> None:
        """The hooks come after the user's own, as bare hooks would."""
        entries = (Entry.at(depth) for depth in self.batch.joins)
        after_blocks = {entry.layer for entry in entries if entry.part is BlockPart.END}
        # A projection's own output may be a site's too, and is edited first.
        for tap in sorted(self.editor.at, key=lambda tap: tap.site in SITES):
            place = self.sites.places[Tap("pattern", tap.layer) if tap.site == "scores" else tap]
            if tap.site == "resid_post":
                after_blocks.add(tap.layer)
            elif place.side != "block" and not (place.side == "pattern" and self.attention):
                if tap.site == "scores":
                    stack.enter_context(hooked(place.module, "scores", partial(self._cut_scores, tap)))
                else:
                    stack.enter_context(place.hooked(partial(self._edit, tap)))
                self.hooked_in.setdefault(-1 if tap == EMBEDDINGS else tap.layer, set()).add(tap)
        if self.order.stop_at is not None:
            place = self.sites.places[self.order.stop_at]
            stack.enter_context(hooked(place.module, place.side, _finish))
        for layer in after_blocks:
            stack.enter_context(
                hooked(self.sites.blocks[layer], "output", partial(self._enter, Entry(layer, BlockPart.END)))
            )

    def _block(self, layer: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream = self._enter(Entry(layer), args[0] if args else kwargs.pop("hidden_states"))
        attending = 0 if layer in self.order.held_layers else self.joined
        stream = self._join(Entry(layer, BlockPart.AFTER_ATTENTION), stream)
        if not self.joined:
            return skipped(self.sites, layer, stream)
        args, kwargs = self._cut(args[1:], kwargs, self.batch.tokens.total, self.joined)
        self.unreached |= self.hooked_in.get(layer, set())
        if not self.attention:
            return original(stream, *args, **kwargs)
        self.attention.layer, self.attention.calls = layer, 0
        partly = (
            {self.sites.places[Tap("pattern", layer)].module: partial(self._attend_partly, layer, attending)}
            if attending < self.joined
            else {}
        )
        with shadowed(partly):
            output = original(stream, *args, **kwargs)
        if attending and not self.attention.calls:
            raise UnfitError(f"Layer {layer} mixes tokens without the attention function.")
        return output

    def _attend_partly(
        self, layer: int, attending: int, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The first tokens attend. The others' heads are stored, and only go through the output projection."""
        tap, resting = Tap("head", layer), range(attending, self.joined)
        heads = self.editor.apply(tap, self._stored(tap, resting), resting.start)
        projected = self.sites.places[tap].module.forward(heads.view(1, len(resting), -1))
        if not attending:
            self.unreached -= {Tap(site, layer) for site in ("q", "k", "v", "q_proj", "k_proj", "v_proj", "head")}
            return projected, None
        args, kwargs = self._cut(args, kwargs, self.joined, attending)
        output = original(*args, **kwargs)
        return with_first(output, torch.cat([first(output), projected], 1))

    def _cut(self, args: Any, kwargs: dict[str, Any], tokens: int, wanted: int) -> tuple[Any, dict[str, Any]]:
        """Arguments for `tokens`, such as rotary angles or a mask, as they would be for the first `wanted`."""
        rows, width = self.batch.shape

        def cut(argument: Any, name: str = "") -> Any:
            if type(argument) is tuple:
                return tuple(map(cut, argument))
            if not isinstance(argument, Tensor):
                return argument
            if self.attention:
                axis = next((axis for axis, size in enumerate(argument.shape[:3]) if size == tokens), None)
                return argument if axis is None else argument.narrow(axis, 0, wanted)
            is_by_row = argument.shape[:2] == (rows, width) or (argument.ndim == 4 and len(argument) == rows)
            # BLOOM and Falcon fold the heads into the rows of ALiBi.
            return argument[: len(argument) * wanted // tokens] if is_by_row or name == "alibi" else argument

        if wanted == tokens:
            return args, kwargs
        return cut(args), {name: cut(value, name) for name, value in kwargs.items()}

    def _enter(self, entry: Entry, stream: Stream) -> Stream:
        stream = self._join(entry, stream)
        if not (self.joined and entry.stream in self.editor.at):
            return stream
        place = self.sites.places[entry.stream]
        activation = place.read(stream)
        edited = self._edit(entry.stream, activation)
        return stream if edited is activation else place.write(stream, edited)

    def _join(self, entry: Entry, stream: Stream) -> Stream:
        if (tokens := self.batch.joins.get(entry.depth)) is None:
            return stream
        joining, mlp = self._stored(entry.stream, tokens), Tap("mlp_out", entry.layer)
        if entry.part is BlockPart.END and self.editor.touches(mlp, tokens) and self.sites.residual_scale is not None:
            before = self._stored(mlp, tokens)
            change = self.editor.apply(mlp, before, tokens.start) - before
            joining.add_(change.to(joining.device), alpha=self.sites.residual_scale)
        joining = joining.view(-1, len(tokens) if self.attention else self.batch.shape[1], *stream.shape[2:])
        is_first, self.joined = not self.joined, tokens.stop
        return joining if is_first else torch.cat([stream.to(joining.device), joining], 1 if self.attention else 0)

    def _stored(self, tap: Tap, tokens: range) -> Activation:
        table = self.stored[self.order.kept.source, tap]
        return table.index_select(0, self.indices(self.stream_rows, table.device)[tokens.start : tokens.stop])

    def _edit(self, tap: Tap, activation: Activation) -> Activation:
        self.unreached.discard(tap)
        if tap.site != "pattern":
            return self.editor.apply(tap, activation)
        keys = activation.shape[-1]
        padded = nn.functional.pad(activation, (0, self.pattern_width - keys))  # as patterns are stored
        edited = self.editor.apply(tap, padded)
        return activation if edited is padded else edited[..., :keys]

    def _cut_scores(self, tap: Tap, scores: Float[Tensor, "row head query key"]) -> Tensor:
        self.unreached.discard(tap)
        rows, heads, queries, keys = scores.shape
        cuts = self.editor.apply(tap, scores.new_zeros(rows * queries, heads, self.pattern_width))
        cuts = rearrange(cuts[..., :queries], "(row query) head key -> row head query key", row=rows)
        scores = scores + nn.functional.pad(cuts, (0, keys - queries))  # a sink is not cut
        # A mask is finite, so the softmax would spread such a row over the tokens that are masked.
        if (cuts.isinf().any(-1) & (scores.amax(-1) < torch.finfo(scores.dtype).min / 2)).any():
            raise PatchkitError(
                f"With all the keys= that are cut in layer {tap.layer}, a token has nothing left to attend to. Cut "
                "fewer. Under a sliding window, leave it one inside that."
            )
        return scores

    def _last_mlp(self, original: Callable[[Tensor], Any], stream: Stream) -> Any:
        """No token sees what another does after the last attention, so only the reads go on."""
        flat, present = stream.flatten(0, 1), int(np.searchsorted(self.batch.reads, self.joined))
        if present in (0, len(flat)):
            return original(stream)
        reads = self.indices(self.batch.reads, stream.device)[:present]
        output = original(flat.index_select(0, reads)[None])
        values = first(output).view(present, -1)
        filled = values.new_zeros(len(flat), values.shape[-1]).index_copy_(0, reads, values)
        return with_first(output, filled.unflatten(0, stream.shape[:2]))

    def _at_reads(self, values: Float[Tensor, "row position feature"]) -> Float[Tensor, "read feature"]:
        if values.shape[:2] != self.batch.shape:
            raise PatchkitError("The model does not give one set of logits for each token, so it cannot be read.")
        return values.flatten(0, 1).index_select(0, self.indices(self.batch.reads, values.device))

    def _read(self, _: Any, stream: Stream) -> None:
        self.output = self._at_reads(stream)
        raise _Finished


def logits_of(model: Model, **inputs: Tensor) -> Float[Tensor, "row position vocabulary"]:
    return model(**inputs, use_cache=False, return_dict=True).logits


def skipped(sites: Sites, layer: int, stream: Stream) -> Any:
    """What a block returns when it does not run."""
    extra = sites.extra_outputs[layer]
    return stream if extra is None else (stream, *[None] * extra)
