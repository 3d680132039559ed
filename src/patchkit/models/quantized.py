"""bitsandbytes' layers, which have an arithmetic of their own and change themselves as they run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy

import torch
from torch import Tensor, nn

from patchkit.models.hooks import hooked
from patchkit.models.loading import Model

_SETTINGS = "support_avx512bf16_for_cpu", "compute_dtype", "compute_type_is_set"


def rounds_by_batch(model: Model) -> bool:
    """8-bit layers round their input too, but for the columns that hold an outlier anywhere in the call."""
    return bool(_layers(model, "Linear8bitLt"))


def compute_dtypes(model: Model) -> set[torch.dtype]:
    """What 4-bit layers multiply in, whatever the dtype of the model around them."""
    return {vars(layer)["compute_dtype"] for layer in _layers(model, "Linear4bit")} - {None}


@contextmanager
def quantized_layers_kept(model: Model) -> Iterator[None]:
    four_bit = _layers(model, "Linear4bit")
    with ExitStack() as stack:
        for layer in four_bit:
            stack.enter_context(_unpacked(layer))
        for layer in four_bit + _layers(model, "Linear8bitLt"):
            if layer.bias is not None:
                stack.enter_context(_bias_kept(layer))
        yield


def _layers(model: Model, name: str) -> list[nn.Linear]:
    def is_wanted(kind: type) -> bool:
        return kind.__name__ == name and kind.__module__.startswith("bitsandbytes.")

    kinds = {kind for kind in set(map(type, model.modules())) if any(map(is_wanted, kind.__mro__))}
    return [module for module in model.modules() if type(module) in kinds]


@contextmanager
def _unpacked(layer: nn.Linear) -> Iterator[None]:
    """Some processors repack a weight at its first use, for a kernel that has only bfloat16 and no gradient."""
    own, weight = vars(layer), vars(layer.weight)
    settings = {name: own[name] for name in _SETTINGS if name in own}
    data, state = layer.weight.data, weight["quant_state"]
    try:
        own["support_avx512bf16_for_cpu"] = False
        if getattr(state, "packing_format_for_cpu", False):
            from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse as unpack

            plain = copy(state)
            plain.original_nested = False  # or the scales would be quantized once more
            plain.absmax = state.absmax.T.flatten().float()
            layer.weight.data, weight["quant_state"] = unpack(data, plain)
        yield
    finally:
        own.update(settings)
        layer.weight.data = data
        weight["quant_state"] = state


@contextmanager
def _bias_kept(layer: nn.Linear) -> Iterator[None]:
    """Each call casts the bias for good, so one in half precision would round it for all that follow."""
    data = layer.bias.data

    def put_back(inputs: Tensor) -> Tensor:
        layer.bias.data = data
        return inputs

    try:
        with hooked(layer, "input", put_back):
            yield
    finally:
        layer.bias.data = data
