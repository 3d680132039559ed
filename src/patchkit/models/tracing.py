"""One forward pass, and what every block and every module in a block did in it."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from inspect import signature, unwrap
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from patchkit.errors import PatchkitError
from patchkit.models.hooks import first, observed, shadowed
from patchkit.models.loading import Model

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
        found, pending = {self: None}, [self]
        while pending:
            if not stop(value := pending.pop()):
                pending += [parent for parent in value.parents if parent not in found]
                found |= dict.fromkeys(value.parents)
        return list(found)

    def nearest(self, wanted: Callable[["TracedTensor"], bool]) -> list["TracedTensor"]:
        return list(filter(wanted, self.ancestors(wanted)))


class Flow(TorchFunctionMode):
    """Follows the stream through a block, and the token ids through the whole model."""

    def __init__(self, tokens: Tensor, forwards: Collection[CodeType | None]) -> None:
        self.length, self.forwards = tokens.shape[-1], forwards
        self.values = WeakIdKeyDictionary()
        self.ids = WeakIdKeyDictionary({tokens: True})  # and the integers that are computed from them
        self.running: list[nn.Module] = []
        self.is_embedding = False
        self.reads_token_ids = False

    def begin(self, stream: Tensor) -> None:
        self.values = WeakIdKeyDictionary({stream: TracedTensor([], is_stream=True)})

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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        outputs = list(tensors_in(args[0] if name == "__setitem__" else result))
        if not outputs or _READS_NO_VALUES.match(name):
            return result
        inputs = list(tensors_in((args, kwargs)))[: 1 if name in _READS_FIRST_ALONE else None]
        self._follow_ids(name, inputs, outputs)
        if parents := [self.values[tensor] for tensor in inputs if tensor in self.values]:
            value = self._computed(name, parents, inputs, outputs[0])
            self.values.update((out, value) for out in outputs if out.is_floating_point() or out.is_complex())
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
                value.attended, value.scored, value.is_pattern = (*value.scored, self._heads(right)), (), False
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


def tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, tuple | list | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(item)


TokenRows = Float[Tensor, "token feature"]  # at the first and the last token, which keeps a long prompt's trace small

_UNWATCHED = nn.Dropout, nn.Identity, torch.jit.ScriptModule


class StreamError(Exception):
    """Says how the blocks depart from running once each on one residual stream."""


@dataclass(frozen=True)
class Call:
    """A module's input and first output, after the user's hooks."""

    shapes: dict[str, tuple[int, ...]]  # by side
    output: TokenRows
    extra_outputs: int | None  # how many values follow the first in a tuple, if it is in one


@dataclass(frozen=True)
class BlockRun:
    shape: tuple[int, ...]
    before: TokenRows
    after: TokenRows
    output: TracedTensor | None
    extra_outputs: int | None

    @property
    def width(self) -> int:
        return self.before.shape[-1]


class Trace:
    def __init__(self, model: Model, blocks: list[nn.Module], tokens: Tensor) -> None:
        self.blocks, self.length = blocks, tokens.shape[-1]
        self.runs: dict[int, BlockRun] = {}  # by layer; one that attends to images alone does not run on text
        self._calls: dict[nn.Module, list[Call | None]] = {}
        self._outputs: dict[nn.Module, TracedTensor] = {}  # of modules whose hooks have yet to run
        forwards = {getattr(unwrap(type(module).forward), "__code__", None) for module in model.modules()}
        self._flow = Flow(tokens, forwards)
        self._run(model, tokens)
        self.reads_token_ids = self._flow.reads_token_ids
        if 0 not in self.runs:
            raise StreamError("block 0 does not run")
        if list(self.runs) != sorted(self.runs):
            raise StreamError("they do not run in their order")

    def once(self, module: nn.Module | None) -> Call | None:
        """A module's call, if it has one in the whole pass, and so can hold a site."""
        calls = self._calls.get(module, []) if module is not None else []
        return calls[0] if len(calls) == 1 else None

    def _run(self, model: Model, tokens: Tensor) -> None:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        inner = {m for block in self.blocks for m in block.modules() if m is not block}
        shadows: dict[nn.Module, Callable[..., Any]] = {
            **{module: partial(self._run_module, module) for module in inner if not isinstance(module, _UNWATCHED)},
            **{block: partial(self._run_block, layer) for layer, block in enumerate(self.blocks)},
            embedding: self._run_embedding,
        }
        unembedded: list[tuple[Tensor, Tensor]] = []
        with shadowed(shadows), ExitStack() as stack:
            for module in shadows:
                stack.enter_context(observed(module, self._note))
            stack.enter_context(observed(head, lambda *call: unembedded.append((call[-1], call[-1].clone()))))
            with self._flow:
                logits = model(tokens, use_cache=False, return_dict=True).logits
        if embedding not in self._calls or not unembedded:
            raise PatchkitError(
                "The model's forward does not call its input and output embeddings, so it cannot be read."
            )
        embedded, (head_output, copy) = self._calls[embedding][0], unembedded[0]
        if embedded is None or embedded.shapes["output"][:-1] != (1, self.length):
            raise PatchkitError("The model does not embed each token as one vector, so it cannot be patched.")
        self.embedding_width, self.vocabulary = embedded.shapes["output"][-1], logits.shape[-1]
        self.head_is_last = head_output.data_ptr() == logits.data_ptr() and copy.equal(logits)

    def _run_embedding(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._flow.is_embedding = True
        output = original(*args, **kwargs)
        self._flow.is_embedding = False
        return output

    def _run_block(self, layer: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream = args[0] if args else kwargs.get("hidden_states") if _takes_stream_first(original) else None
        if layer in self.runs:
            raise StreamError(f"block {layer} runs more than once")
        if not isinstance(stream, Tensor):
            raise StreamError(f"the first argument of block {layer} is not the residual stream")
        if stream.shape[1:-1] == (1, self.length) and len(stream) > 1:
            raise StreamError(f"block {layer} takes {len(stream)} streams, stacked before the batch axis")
        if stream.shape[:-1][:2] != (1, self.length):
            raise StreamError(f"block {layer} takes the shape {list(stream.shape)} for {self.length} tokens")
        before = self._edges(stream)
        self._flow.begin(stream)
        output = original(*args, **kwargs)
        if not isinstance(after := first(output), Tensor) or after.shape != stream.shape:
            raise StreamError(f"the first output of block {layer} does not have the shape of its input")
        value = self._flow.values.get(after)
        self.runs[layer] = BlockRun(stream.shape, before, self._edges(after), value, _extra_outputs(output))
        return output

    def _run_module(self, module: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        flow = self._flow
        inputs = [flow.values[tensor] for tensor in tensors_in((args, kwargs)) if tensor in flow.values]
        flow.running.append(module)
        output = original(*args, **kwargs)
        inside = flow.values.get(tensor) if (tensor := _first_tensor(output)) is not None else None
        # A projection counts as one step, whatever adapter or quantized kernel does its work.
        is_projected = _is_projection(module)
        # A fused kernel hides its steps too. But rotary angles, made from buffers alone, ignore their input.
        is_hidden = inside is None and (bool(module._parameters) or not module._buffers)
        if parents := inputs if is_projected or is_hidden else [inside] if inside else []:
            self._outputs[module] = flow.derive(parents, is_projected=is_projected, module=module)
        flow.running.pop()
        return output

    def _note(self, module: nn.Module, args: Sequence[Any], _: Any, output: Any) -> None:
        """Whatever the user's hooks have made of an output is still the module's."""
        value, tensor, call = self._outputs.pop(module, None), _first_tensor(output), None
        if tensor is not None and value is not None and tensor.is_floating_point():
            self._flow.values[tensor] = value
        if tensor is not None and tensor.numel() and tensor.numel() % self.length == 0:
            shapes = {"input": getattr(args[0], "shape", ()) if args else (), "output": tensor.shape}
            call = Call(shapes, self._edges(tensor), _extra_outputs(output))
        self._calls.setdefault(module, []).append(call)

    def _edges(self, tensor: Tensor) -> TokenRows:
        return tensor.reshape(self.length, -1)[:: max(self.length - 1, 1)].clone()  # Falcon adds in place


def _takes_stream_first(forward: Callable[..., Any]) -> bool:
    """A reversible block, such as Reformer's, takes another stream before it."""
    return "hidden_states" not in list(signature(forward).parameters)[1:]


def _first_tensor(output: Any) -> Tensor | None:
    found = output[0] if isinstance(output, tuple | list) and output else output
    return found if isinstance(found, Tensor) else None


def _extra_outputs(output: Any) -> int | None:
    return None if isinstance(output, Tensor) else len(output) - 1


def _is_projection(module: nn.Module) -> bool:
    """Linear layers, GPT-2's Conv1D, and what adapters and quantizers put in their place."""
    return hasattr(module, "in_features") or hasattr(module, "nf")
