"""One pass through the model's own forward, with edits at taps and tokens that join at their layer."""

from collections.abc import Callable, Collection, Mapping, Sequence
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
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import PerToken
from patchkit.runtime.attention import Attention, StreamAttention
from patchkit.runtime.device import Indices
from patchkit.runtime.edits import Edit, Store, StoredTokens
from patchkit.runtime.key_cache import CachedTokens
from patchkit.runtime.sharded_edits import ShardEditor
from patchkit.runtime.step_attention import StepAttention
from patchkit.sites import EMBEDDINGS, INSIDE_MLP, SITES, UNIT_AXIS, BlockPart, Entry, Tap

Stream = Float[Tensor, "row position width"]
Outputs = Float[Tensor, "read feature"]  # what the unembedding is given; or the logits, if the tier reads those
Shadows = dict[nn.Module, Callable[..., object]]

_NOTHING_READ = torch.empty(0, 0, device="cpu")
_OF_ATTENTION = "q", "k", "v", "q_proj", "k_proj", "v_proj", "head"


@dataclass(frozen=True)
class PassPlan:
    """Everything about a pass that is settled before it runs."""

    batch: Batch
    edits: Sequence[Edit]
    stored: StoredTokens  # where the joining tokens' streams are
    fills_cache: bool = False  # the pass is of unpatched runs, whose keys and values later passes attend to
    needs_every_token: bool = False  # of the last block, and not just the reads
    held_layers: Collection[int] = ()  # where no token attends, and all have their stored heads
    stop_at: Tap | None = None  # end the pass there, and read nothing
    cached: CachedTokens | None = None  # where a generation keeps these tokens' keys and values
    said: PerToken | None = None  # in a step of generation, the ids that take the place of the tree's


class _Finished(Exception):
    """Leaves the model's forward early."""


def _finish(_: Tensor) -> Tensor:
    raise _Finished


class Forward:
    """The shadows and hooks of one pass."""

    def __init__(self, model: Model, sites: Sites, plan: PassPlan, store: Store) -> None:
        self.model = model
        self.sites = sites
        self.plan = plan
        self.store = store
        self.batch = batch = plan.batch
        self.ids = batch.tree.token[batch.node] if plan.said is None else plan.said
        self.positions = plan.cached.position if plan.cached else batch.tree.position[batch.node]
        self.stored_rows = plan.stored.row[batch.node]

        self.indices = Indices([self.ids, self.positions, self.stored_rows, batch.reads])
        self.indices.add(array for edit in plan.edits for array in edit.arrays)
        self.editor = ShardEditor(plan.edits, store, self.indices, sites.places)
        self.attention: Attention | None = None  # whole prompts attend as the model has them do
        if plan.cached and plan.said is not None:
            self.attention = StepAttention(self.editor, plan.cached)
        elif batch.attention_row is not None:
            self.attention = StreamAttention(batch, self.editor, plan.cached, fills_cache=plan.fills_cache)
        self.joined = 0 if batch.joins else batch.tokens.total  # how many tokens are running
        self.hooked_in: dict[int, set[Tap]] = {}  # by layer
        self.unreached: set[Tap] = set()  # those whose block has begun, and whose hook has not been called
        self.outputs = _NOTHING_READ

    def run(self, *, reads_logits: bool, trims_last_mlp: bool) -> Outputs:
        """The logits at the reads, or else what the unembedding would be given there."""
        shadows: Shadows = {block: partial(self._block, layer) for layer, block in enumerate(self.sites.blocks)}
        if not reads_logits:
            shadows[self.model.get_output_embeddings()] = self._read
        edits_last_mlp = any(Tap(site, len(self.sites.blocks) - 1) in self.editor.at for site in INSIDE_MLP)
        if trims_last_mlp and self.sites.mlp is not None and not (edits_last_mlp or self.plan.needs_every_token):
            shadows[self.sites.mlp] = self._last_mlp
        with shadowed(shadows), ExitStack() as stack, suppress(_Finished):
            self._hook(stack)
            device = input_device(self.model)
            inputs = {"input_ids": self.indices(self.ids, device).view(self.batch.shape)}
            if self.attention:
                stack.enter_context(self.attention.installed(self.model))
                inputs["position_ids"] = self.indices(self.positions, device)[None]
            self.outputs = self._at_reads(logits_of(self.model, **inputs))
        self._check_all_reached()
        return self.outputs

    def _check_all_reached(self) -> None:
        if (stop := self.plan.stop_at) is not None:  # the rest of its block did not run
            self.unreached -= {Tap(site, stop.layer) for site in SITES if UNIT_AXIS.get(site) != "head"}
        if self.unreached:
            site, layer = min(self.unreached)
            raise PatchkitError(
                f"The model's forward never reached the site {site!r} of layer {layer}, so it cannot be "
                "patched. A fused or replaced module may bypass it. Choose another site, or load the model "
                "without such kernels."
            )

    def _hook(self, stack: ExitStack) -> None:
        """The hooks come after the user's own, as bare hooks would."""
        # A projection's own output may be a site's too, and is edited first. All ranks keep one order.
        for tap in sorted(self.editor.at, key=lambda tap: (tap.site in SITES, tap)):
            if tap.site in ("resid_pre", "resid_post") or (tap.site in ("pattern", "scores") and self.attention):
                continue  # `_enter` edits the former, and a stream's attention the latter
            if tap.site == "scores":
                attention = self.sites.places[Tap("pattern", tap.layer)].module
                stack.enter_context(hooked(attention, "scores", partial(self._cut_scores, tap)))
            else:
                stack.enter_context(self.sites.places[tap].shard.hooked(partial(self._edit, tap)))
            self.hooked_in.setdefault(-1 if tap == EMBEDDINGS else tap.layer, set()).add(tap)
        if self.plan.stop_at is not None and self.plan.stop_at.site != "resid_pre":
            stack.enter_context(self.sites.places[self.plan.stop_at].shard.hooked(_finish))
        for layer, block in enumerate(self.sites.blocks):
            end = Entry(layer, BlockPart.END)
            if end.depth in self.batch.joins or end.stream in self.editor.at:
                stack.enter_context(hooked(block, "output", partial(self._enter, end)))

    def _block(self, layer: int, original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Runs a block on the tokens that have joined so far, if there are any."""
        stream = self._enter(Entry(layer), args[0] if args else kwargs.pop("hidden_states"))
        if self.plan.stop_at == Tap("resid_pre", layer):
            raise _Finished
        attending = 0 if layer in self.plan.held_layers else self.joined
        stream = self._join(Entry(layer, BlockPart.AFTER_ATTENTION), stream)
        if not self.joined:
            return skipped(self.sites, layer, stream)
        self.unreached |= self.hooked_in.get(layer, set())
        others, named = self._shortened(args[1:], kwargs, self.batch.tokens.total, self.joined)
        if not self.attention:
            return original(stream, *others, **named)

        self.attention.begin(layer)
        shadows: Shadows = {}
        if attending < self.joined:
            shadows[self.sites.places[Tap("pattern", layer)].module] = partial(self._attend_partly, layer, attending)
        with shadowed(shadows):
            output = original(stream, *others, **named)
        if attending and not self.attention.calls:
            raise UnfitError(f"Layer {layer} mixes tokens without the attention function.")
        return output

    def _attend_partly(
        self, layer: int, attending: int, original: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """The first tokens attend. The others' heads are stored, and only go through the output projection."""
        tap = Tap("head", layer)
        resting = range(attending, self.joined)
        heads = self.editor.apply(tap, self._stored(tap, resting), resting.start)
        place = self.sites.places[tap]
        projected = place.module.forward(place.own_part(heads).view(1, len(resting), -1))
        if not attending:
            self.unreached -= {Tap(site, layer) for site in _OF_ATTENTION}
            return projected, None
        others, named = self._shortened(args, kwargs, self.joined, attending)
        output = original(*others, **named)
        return with_first(output, torch.cat([first(output), projected], 1))

    def _shortened(
        self, args: tuple[object, ...], kwargs: Mapping[str, object], tokens: int, wanted: int
    ) -> tuple[Sequence[object], Mapping[str, object]]:
        """Arguments for `tokens`, such as rotary angles or a mask, as they would be for the first `wanted`."""

        def shorten(argument: object, name: str = "") -> object:
            if type(argument) is tuple:
                return tuple(map(shorten, argument))
            if not isinstance(argument, Tensor):
                return argument
            if self.attention:  # a stream is one row, so one of the first axes may count its tokens
                axis = next((axis for axis, size in enumerate(argument.shape[:3]) if size == tokens), None)
                return argument if axis is None else argument.narrow(axis, 0, wanted)
            is_by_token = argument.shape[:2] == self.batch.shape
            is_mask = argument.ndim == 4 and len(argument) == self.batch.shape[0]
            is_by_row = is_by_token or is_mask or name == "alibi"  # BLOOM and Falcon fold the heads into its rows
            return argument[: len(argument) * wanted // tokens] if is_by_row else argument

        if wanted == tokens:
            return args, kwargs
        return [*map(shorten, args)], {name: shorten(value, name) for name, value in kwargs.items()}

    def _enter(self, entry: Entry, stream: Stream) -> Stream:
        """At either end of a block: let tokens join, and then edit the stream."""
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
        joining = self._stored(entry.stream, tokens)
        mlp = Tap("mlp_out", entry.layer)
        if entry.part is BlockPart.END and self.editor.touches(mlp, tokens) and self.sites.residual_scale is not None:
            before = self._stored(mlp, tokens)
            change = self.editor.apply(mlp, before, tokens.start) - before
            joining.add_(change.to(joining.device), alpha=self.sites.residual_scale)
        joining = joining.view(-1, len(tokens) if self.attention else self.batch.shape[1], *stream.shape[2:])
        self.joined = tokens.stop
        if tokens.start == 0:
            return joining
        return torch.cat([stream.to(joining.device), joining], 1 if self.attention else 0)

    def _stored(self, tap: Tap, tokens: range) -> Activation:
        table = self.store[self.plan.stored.key, tap]
        return table.index_select(0, self.indices(self.stored_rows, table.device)[tokens.start : tokens.stop])

    def _edit(self, tap: Tap, activation: Activation) -> Activation:
        self.unreached.discard(tap)
        if tap.site != "pattern":
            return self.editor.apply(tap, activation)
        keys = activation.shape[-1]
        padded = nn.functional.pad(activation, (0, self.batch.tree.width - keys))  # as patterns are stored
        edited = self.editor.apply(tap, padded)
        return activation if edited is padded else edited[..., :keys]

    def _cut_scores(self, tap: Tap, scores: Float[Tensor, "row head query key"]) -> Tensor:
        self.unreached.discard(tap)
        rows, heads, queries, keys = scores.shape
        cuts = self.editor.apply(tap, scores.new_zeros(rows * queries, heads, self.batch.tree.width))
        cuts = rearrange(cuts[..., :queries], "(row query) head key -> row head query key", row=rows)
        scores = scores + nn.functional.pad(cuts, (0, keys - queries))  # a sink is not cut
        # A mask is finite, so the softmax would spread such a row over the tokens that are masked.
        if (cuts.isinf().any(-1) & (scores.amax(-1) < torch.finfo(scores.dtype).min / 2)).any():
            raise PatchkitError(
                f"With all the keys= that are cut in layer {tap.layer}, a token has nothing left to attend to. Cut "
                "fewer. Under a sliding window, leave it one inside that."
            )
        return scores

    def _last_mlp(self, original: Callable[[Tensor], object], stream: Stream) -> object:
        """No token sees what another does after the last attention, so only the reads go on."""
        flat = stream.flatten(0, 1)
        present = int(np.searchsorted(self.batch.reads, self.joined))
        if present in (0, len(flat)):
            return original(stream)
        reads = self.indices(self.batch.reads, stream.device)[:present]
        output = original(flat.index_select(0, reads)[None])
        values = first(output).view(present, -1)
        filled = values.new_zeros(len(flat), values.shape[-1]).index_copy_(0, reads, values)
        return with_first(output, filled.unflatten(0, stream.shape[:2]))

    def _at_reads(self, values: Float[Tensor, "row position feature"]) -> Outputs:
        if values.shape[:2] != self.batch.shape:
            raise PatchkitError("The model does not give one set of logits for each token, so it cannot be read.")
        return values.flatten(0, 1).index_select(0, self.indices(self.batch.reads, values.device))

    def _read(self, _: object, stream: Stream) -> None:
        self.outputs = self._at_reads(stream)
        raise _Finished


def logits_of(model: Model, **inputs: Tensor) -> Float[Tensor, "row position vocabulary"]:
    return model(**inputs, use_cache=False, return_dict=True).logits


def skipped(sites: Sites, layer: int, stream: Stream) -> object:
    """What a block returns when it does not run."""
    extra = sites.extra_outputs[layer]
    return stream if extra is None else (stream, *[None] * extra)
