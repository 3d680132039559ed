"""One forward pass, and what every block and every module in a block did in it."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from inspect import signature, unwrap
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from patchkit.errors import PatchkitError
from patchkit.models.hooks import is_trusted, observed, shadowed
from patchkit.models.loading import Model
from patchkit.models.sites import Places
from patchkit.sites import Tap

TokenRows = Float[Tensor, "token feature"]

_NO_ROWS = torch.empty(0, 0)  # in place of what is not kept, or is no tensor with a row for each token
_UNWATCHED = nn.Dropout, nn.Identity, torch.jit.ScriptModule
_PRODUCT = re.compile(r"linear|matmul|mm|einsum|conv\d")
_ROTATIONS = {"neg", "__neg__", "view_as_complex"}
_READS_NO_VALUES = re.compile(r"new_|.*_like$")
_READS_FIRST_ALONE = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_LOOKUPS = {"embedding", "embedding_bag", "__getitem__", "index_select", "gather", "take", "one_hot"}


class AttentionInput(NamedTuple):
    """The queries, keys or values that attention was given."""

    value: "TracedTensor | None"  # None if they come from another block
    first_token: Float[Tensor, "head feature"]
    has_head_axis: bool  # some old models fold the heads into the batch


@dataclass(eq=False)
class TracedTensor:
    """A tensor that is computed from the input of the running block."""

    parents: list["TracedTensor"]
    within: tuple[nn.Module, ...] = ()  # the modules that were running, from the block's child inwards
    module: nn.Module | None = None  # whose output it is
    is_projected: bool = False  # it is the product of its parent with weights
    is_stream: bool = False  # the block's input reaches it by a way that has no projection
    is_rotated: bool = False  # since the last projection
    scored: tuple[AttentionInput, ...] = ()  # the queries and keys, if it holds attention's scores or weights
    is_pattern: bool = False
    attended: tuple[AttentionInput, ...] = ()  # the queries, keys and values, if it is attention's result

    def ancestors(self, stop: Callable[["TracedTensor"], bool]) -> list["TracedTensor"]:
        """Itself and what it is computed from, back to the values at which to `stop`."""
        found = {self: None}
        pending = [self]
        while pending:
            value = pending.pop()
            if not stop(value):
                pending += [parent for parent in value.parents if parent not in found]
                found |= dict.fromkeys(value.parents)
        return list(found)

    def nearest(self, wanted: Callable[["TracedTensor"], bool]) -> list["TracedTensor"]:
        return list(filter(wanted, self.ancestors(wanted)))


class Flow(TorchFunctionMode):
    """Follows the stream through a block, and the token ids through the whole model."""

    def __init__(self, tokens: Tensor, forwards: Collection[CodeType | None]) -> None:
        self.length = tokens.shape[-1]
        self.forwards = forwards  # the code of the model's own modules
        self.values = WeakIdKeyDictionary()
        self.ids = WeakIdKeyDictionary({tokens: True})  # and the integers that are computed from them
        self.running: list[nn.Module] = []
        self.is_embedding = False
        self.reads_token_ids = False

    def traced(self, nested: object) -> list[TracedTensor]:
        """What is known of the tensors in it."""
        return [self.values[tensor] for tensor in _tensors_in(nested) if tensor in self.values]

    def derive(
        self, parents: list[TracedTensor], *, is_projected: bool = False, module: nn.Module | None = None
    ) -> TracedTensor:
        value = TracedTensor(parents, tuple(self.running), module, is_projected)
        for parent in () if is_projected else parents:
            value.is_stream |= parent.is_stream
            value.is_rotated |= parent.is_rotated
            value.is_pattern |= parent.is_pattern
            value.scored = value.scored or parent.scored
        return value

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        outputs = _tensors_in(args[0] if name == "__setitem__" else result)
        if not outputs or _READS_NO_VALUES.match(name):
            return result
        inputs = _tensors_in((args, kwargs))[: 1 if name in _READS_FIRST_ALONE else None]
        self._follow_ids(name, inputs, outputs)
        if parents := self.traced(inputs):
            value = self._computed(name, parents, inputs, outputs[0])
            self.values.update((out, value) for out in outputs if out.is_floating_point() or out.is_complex())
            if outputs[0] is inputs[0] and (whole := outputs[0]._base) is not None:  # it was written through a view
                self.values[whole] = self.derive([*self.traced(whole), value])
        return result

    def _computed(self, name: str, parents: list[TracedTensor], inputs: list[Tensor], output: Tensor) -> TracedTensor:
        is_product = bool(_PRODUCT.search(name))
        value = self.derive(parents, is_projected=is_product and len(parents) == 1)
        value.is_rotated |= name in _ROTATIONS
        value.is_pattern |= name == "softmax" and bool(value.scored)
        if name == "scaled_dot_product_attention":
            value.attended = tuple(map(self._heads, inputs[:3]))
        elif is_product and len(parents) > 1 and min(inputs[-2].ndim, inputs[-1].ndim) > 2:
            left, right = inputs[-2:]
            if value.is_pattern:
                value.attended = *value.scored, self._heads(right)
                value.scored = ()
                value.is_pattern = False
            elif output.shape[-2:] == (self.length, self.length):
                value.scored = self._heads(left), self._heads(right, transposed=True)
        return value

    def _heads(self, tensor: Tensor, *, transposed: bool = False) -> AttentionInput:
        first_token = tensor.select(-1 if transposed else -2, 0)
        return AttentionInput(
            self.values.get(tensor), first_token.reshape(-1, first_token.shape[-1]).clone(), tensor.ndim == 4
        )

    def _follow_ids(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """A comparison, as with the padding's id or an image's, yields a mask and is not followed."""
        if self.is_embedding or not any(tensor in self.ids for tensor in inputs):
            return
        is_lookup = name in _LOOKUPS and (name in ("embedding", "one_hot") or inputs[0] not in self.ids)
        if is_lookup and self._is_models_own(sys._getframe(2)):
            self.reads_token_ids = True
        self.ids.update((out, True) for out in outputs if not out.is_floating_point() and out.itemsize > 1)

    def _is_models_own(self, frame: FrameType) -> bool:
        """Whether the code that called torch is the model's, and not a hook's."""
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "patchkit.", "accelerate.")):
            frame = frame.f_back
        return frame.f_code in self.forwards or frame.f_globals.get("__name__", "").startswith(("transformers", "peft"))


def _tensors_in(nested: object) -> list[Tensor]:
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, dict):
        nested = list(nested.values())
    return [tensor for item in nested for tensor in _tensors_in(item)] if isinstance(nested, tuple | list) else []


class StreamError(Exception):
    """Says how the blocks depart from running once each on one residual stream."""


class ModuleCall(NamedTuple):
    """A module's input and first output, from outside the user's hooks."""

    shapes: dict[str, Sequence[int]]  # by side
    input: TokenRows
    output: TokenRows
    extra_outputs: int | None  # how many values follow the first in a tuple, if it is in one


class BlockRun(NamedTuple):
    """The stream before and after a block, from inside the user's hooks."""

    shape: Sequence[int]
    before: TokenRows
    after: TokenRows
    output: TracedTensor | None
    extra_outputs: int | None

    @property
    def width(self) -> int:
        return self.before.shape[-1]


class Routing(NamedTuple):
    """What a module of routed experts was called with."""

    experts: int
    chosen: int  # by each token
    weights: TracedTensor | None


class Trace:
    """What the embeddings, each block and each module in a block were given, and gave, in one pass."""

    in_full = True  # or else it keeps only outputs, at the first and the last token, so that a long prompt's is small

    def __init__(self, model: Model, blocks: list[nn.Module], tokens: Int[Tensor, "1 token"]) -> None:
        self.model = model
        self.blocks = blocks
        self.tokens = tokens
        self.length = tokens.shape[-1]
        self.embedding = model.get_input_embeddings()
        self.calls: defaultdict[nn.Module | None, list[ModuleCall]] = defaultdict(list)
        inner = {module for block in blocks for module in block.modules() if not isinstance(module, _UNWATCHED)}
        self._watched = {self.embedding, *blocks, *inner}
        with ExitStack() as stack:
            for module in self._watched:
                stack.enter_context(observed(module, self._note))
            self.logits = self.run()

    def run(self) -> Float[Tensor, "1 token vocabulary"]:
        return self.model(self.tokens, use_cache=False, return_dict=True).logits

    def once(self, module: nn.Module | None) -> ModuleCall | None:
        """A module's call, if it has one in the whole pass, and so can hold a site."""
        calls = self.calls[module]
        return calls[0] if len(calls) == 1 and len(calls[0].output) else None

    def shape(self, module: nn.Module | None, side: str) -> Sequence[int]:
        """Of a module's input or output. Empty unless it runs once."""
        call = self.once(module)
        return call.shapes[side] if call else ()

    def adds_up(self, places: Places, layer: int, before: TokenRows, after: TokenRows, scale: float) -> bool:
        """Whether `after` is `before` plus `scale` times what attention and the MLP add, up to rounding."""
        taps = Tap("attn_out", layer), Tap("mlp_out", layer)
        added = [scale * self.calls[places[tap].module][-1].output for tap in taps if tap in places]
        terms = [before, *added, -after]
        if any(term.shape != after.shape for term in terms):
            return False
        precision = max(torch.finfo(term.dtype).eps for term in terms)
        stacked = torch.stack([term.to(after.device) for term in terms])
        if stacked.itemsize < 4:  # or the check would add as much rounding of its own
            stacked = stacked.float()
        return bool((stacked.sum(0).norm(dim=-1) <= 2 * precision * stacked.norm(dim=-1).sum(0)).all())

    def _note(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object], output: object) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        gave = _first_tensor(output)
        call = ModuleCall(
            shapes={"input": getattr(given, "shape", ()) if args else (), "output": getattr(gave, "shape", ())},
            input=self._rows(given if self.in_full else None),
            output=self._rows(gave),
            extra_outputs=_extra_outputs(output),
        )
        self.calls[module].append(call)

    def _rows(self, value: object) -> TokenRows:
        if not isinstance(value, Tensor) or not value.numel() or value.numel() % self.length:
            return _NO_ROWS
        rows = value.reshape(self.length, -1)
        kept = rows if self.in_full else rows[:: max(self.length - 1, 1)]
        return kept.clone()  # Falcon adds in place


class FlowTrace(Trace):
    """A trace that also knows what each tensor in a block is computed from, and that the blocks share one stream."""

    in_full = False

    def run(self) -> Tensor:
        self.runs: dict[int, BlockRun] = {}  # by layer; one that attends to images alone does not run on text
        self.streams: dict[nn.Module, TracedTensor] = {}  # what a module was given, if that is the stream; in order
        self.routings: dict[nn.Module, Routing] = {}
        self._unhooked: dict[nn.Module, TracedTensor] = {}  # the outputs of modules whose hooks have yet to run
        forwards = {getattr(unwrap(type(module).forward), "__code__", None) for module in self.model.modules()}
        self.flow = Flow(self.tokens, forwards)
        shadows = {module: partial(self._run_module, module) for module in self._watched}
        shadows |= {block: partial(self._run_block, layer) for layer, block in enumerate(self.blocks)}
        shadows[self.embedding] = partial(self._run_embedding)
        unembedded = []  # each output of the head, and a copy that no later step can change
        with (
            shadowed(shadows),
            observed(self.model.get_output_embeddings(), lambda *call: unembedded.append((call[-1], call[-1].clone()))),
            self.flow,
        ):
            logits = super().run()
        if not self.calls[self.embedding] or not unembedded:
            raise PatchkitError(
                "The model's forward does not call its input and output embeddings, so it cannot be read."
            )
        embedded = self.calls[self.embedding][0].shapes["output"]
        if embedded[:-1] != (1, self.length):
            raise PatchkitError("The model does not embed each token as one vector, so it cannot be patched.")
        if 0 not in self.runs:
            raise StreamError("block 0 does not run")
        if list(self.runs) != sorted(self.runs):
            raise StreamError("they do not run in their order")
        self.embedding_width = embedded[-1]
        head_output, copy = unembedded[0]
        self.head_is_last = head_output.data_ptr() == logits.data_ptr() and copy.equal(logits)
        return logits

    def _run_embedding(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        self.flow.is_embedding = True
        output = original(*args, **kwargs)
        self.flow.is_embedding = False
        return output

    def _run_block(self, layer: int, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        stream = args[0] if args else kwargs.get("hidden_states")
        if layer in self.runs:
            raise StreamError(f"block {layer} runs more than once")
        # A reversible block, such as Reformer's, takes another stream before it.
        takes_another_first = not args and "hidden_states" in list(signature(original).parameters)[1:]
        if takes_another_first or not isinstance(stream, Tensor):
            raise StreamError(f"the first argument of block {layer} is not the residual stream")
        if stream.shape[1:-1] == (1, self.length) and len(stream) > 1:
            raise StreamError(f"block {layer} takes {len(stream)} streams, stacked before the batch axis")
        if stream.shape[:-1][:2] != (1, self.length):
            raise StreamError(f"block {layer} takes the shape {list(stream.shape)} for {self.length} tokens")
        before = self._rows(stream)
        self.flow.values = WeakIdKeyDictionary({stream: TracedTensor([], is_stream=True)})
        output = original(*args, **kwargs)
        after = _first_tensor(output)
        if after is None or after.shape != stream.shape:
            raise StreamError(f"the first output of block {layer} does not have the shape of its input")
        traced = self.flow.values.get(after)
        self.runs[layer] = BlockRun(stream.shape, before, self._rows(after), traced, _extra_outputs(output))
        return output

    def _run_module(
        self, module: nn.Module, original: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        flow = self.flow
        given = flow.traced(args[:1])
        if given and given[0].is_stream and isinstance(args[0], Tensor):
            # A new value tells later uses, which a write in place would reach, from earlier ones.
            self.streams[module] = flow.values[args[0]] = flow.derive(given)
        if not kwargs and (routing := self._routing(module, args)):
            self.routings[module] = routing
        inputs = flow.traced((args, kwargs))
        flow.running.append(module)
        output = original(*args, **kwargs)
        inside = flow.traced(_first_tensor(output))
        # A linear layer or GPT-2's Conv1D counts as one step, whatever adapter or quantized kernel does its work.
        is_projected = hasattr(module, "in_features") or hasattr(module, "nf")
        # A fused kernel hides its steps too. But rotary angles, made from buffers alone, ignore their input.
        is_hidden = not inside and (module._parameters or not module._buffers)
        parents = inputs if is_projected or is_hidden else inside
        if parents:
            self._unhooked[module] = flow.derive(parents, is_projected=is_projected, module=module)
        flow.running.pop()
        return output

    def _routing(self, module: nn.Module, args: Sequence[object]) -> Routing | None:
        """Only transformers' own experts are known to give nothing but the weighted sum of those that are chosen."""
        match getattr(module, "num_experts", None), *args:
            case int(experts), Tensor(), Tensor() as chosen, Tensor() as weights if is_trusted(type(module).forward):
                is_choice = not chosen.is_floating_point() and weights.is_floating_point()
                if is_choice and chosen.shape == weights.shape == (self.length, chosen.shape[-1]):
                    if getattr(module, "_is_expert_parallel", False):  # it counts its own, and is called with all
                        experts = len(next(module.parameters()))
                    return Routing(experts, chosen.shape[-1], self.flow.values.get(weights))
        return None

    def _note(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object], output: object) -> None:
        """Whatever the user's hooks have made of an output is still the module's."""
        traced = self._unhooked.pop(module, None)
        tensor = _first_tensor(output)
        if traced and tensor is not None and tensor.is_floating_point():
            self.flow.values[tensor] = traced
        super()._note(module, args, kwargs, output)


def _first_tensor(output: object) -> Tensor | None:
    found = output[0] if isinstance(output, tuple | list) and output else output
    return found if isinstance(found, Tensor) else None


def _extra_outputs(output: object) -> int | None:
    return len(output) - 1 if isinstance(output, tuple | list) else None
