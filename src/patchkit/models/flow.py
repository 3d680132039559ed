"""What each tensor in a block is computed from, as torch's operations show it."""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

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
