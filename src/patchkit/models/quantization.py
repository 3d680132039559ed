"""Quantized layers, of bitsandbytes and of torchao: what they do to a pass, and what a result says of them."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy

import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.facts import ModelFacts
from patchkit.models.hooks import hooked, keep_attributes
from patchkit.models.loading import Model

# What a 4-bit layer of bitsandbytes changes in itself as it runs.
_FOUR_BIT_SETTINGS = "support_avx512bf16_for_cpu", "compute_dtype", "compute_type_is_set"
# A weight of torchao's sets one of these if its layer quantizes the input too.
_INPUT_QUANTIZERS = "act_quant_kwargs", "activation_quantization", "act_mapping_type", "input_quant_func"


def quantization_facts(model: Model) -> ModelFacts:
    """Read off the layers where it can be, since a model that was quantized after loading has no record of it."""
    found = ModelFacts()
    formats = {vars(layer.weight)["quant_type"] for layer in _bitsandbytes_layers(model, "Linear4bit")}
    if _bitsandbytes_layers(model, "Linear8bitLt"):
        formats.add("int8")
    if formats:
        found["quantization"] = "bitsandbytes"
    elif formats := {_number_format(weight) for weight in _torchao_weights(model)}:
        found["quantization"] = "torchao"
    elif method := getattr(model, "quantization_method", None):
        found["quantization"] = getattr(method, "value", method)
        if bits := getattr(getattr(model.config, "quantization_config", None), "bits", None):
            found["bits"] = bits
    if named := sorted(filter(None, formats)):
        found["number_formats"] = named
    if len(widths := {re.sub(r"\D", "", name) for name in formats}) == 1 and all(widths):
        found["bits"] = int(*widths)
    if quantizes_activations(model):
        found["quantizes_activations"] = True
    return found


def _number_format(weight: Tensor) -> str:
    """Such as "int4" or "float8". Empty if the weight's class does not say."""
    named = re.search(r"(u?int|float|fp|nf)\d", str(getattr(weight, "target_dtype", type(weight).__name__)).lower())
    return named[0] if named else ""


def quantizes_activations(model: Model) -> bool:
    """Then prompts must run alone: scales may come from the whole batch, and steps magnify any rounding."""
    return bool(_bitsandbytes_layers(model, "Linear8bitLt")) or blocks_gradients(model)


def blocks_gradients(model: Model) -> bool:
    """torchao passes none back through activations that it quantizes, or only that of their scale."""
    return any(map(quantizes_input, _torchao_weights(model)))


def compute_dtypes(model: Model) -> set[torch.dtype]:
    """What 4-bit layers multiply in, whatever the dtype of the model around them."""
    return {vars(layer)["compute_dtype"] for layer in _bitsandbytes_layers(model, "Linear4bit")} - {None}


def is_from_torchao(weight: object) -> bool:
    """torchao leaves a layer as it is, and gives it a weight of another class."""
    return type(weight).__module__.startswith("torchao.")


def _torchao_weights(model: Model) -> Iterator[Tensor]:
    return filter(is_from_torchao, (getattr(weight, "_local_tensor", weight) for weight in model.parameters()))


def quantizes_input(weight: Tensor) -> bool:
    has_narrow_input = getattr(weight, "activation_dtype", torch.float32).itemsize == 1
    return has_narrow_input or any(getattr(weight, name, None) is not None for name in _INPUT_QUANTIZERS)


def dequantized(weight: Float[Tensor, "out in"]) -> Float[Tensor, "out in"]:
    """One of torchao's as a plain tensor. If it is packed for a kernel, that is asked for its value on each axis."""
    if type(weight).dequantize is not Tensor.dequantize:
        return weight.dequantize()
    return nn.functional.linear(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device), weight).T


@contextmanager
def dequantized_for_now(layer: nn.Module) -> Iterator[None]:
    """A layer of torchao's is then linear and has a gradient, whatever its kernel."""
    weights = layer._parameters
    with ExitStack() as stack:
        if (weight := weights.get("weight")) is not None and is_from_torchao(weight):
            stack.callback(weights.update, weight=weight)
            weights["weight"] = nn.Parameter(dequantized(weight), requires_grad=False)
        yield


def stored_parts(weight: Tensor) -> list[Tensor]:
    """The plain tensors that hold a weight, such as its integers and their scales."""
    if not is_from_torchao(weight):
        return [weight]
    names, _ = weight.__tensor_flatten__()  # type: ignore[attr-defined]
    return [part for name in names for part in stored_parts(getattr(weight, name))]


def keep_layers_as_they_are(model: Model, stack: ExitStack) -> None:
    """Those of bitsandbytes change themselves as they run. That is prevented, or undone when `stack` closes."""
    for layer in _bitsandbytes_layers(model, "Linear4bit"):
        _unpack(layer, stack)
    for layer in _bitsandbytes_layers(model, "Linear4bit", "Linear8bitLt"):
        if layer.bias is not None:
            _keep_bias(layer, stack)


def widen_gradients(model: Model, stack: ExitStack) -> None:
    """Until `stack` closes. A 4-bit layer's backward pass rounds its weights to the dtype that they were loaded in."""
    for layer in _bitsandbytes_layers(model, "Linear4bit"):
        weight = vars(layer.weight)
        stack.callback(weight.update, quant_state=weight["quant_state"])
        weight["quant_state"] = copy(weight["quant_state"])
        weight["quant_state"].dtype = torch.float32


def _bitsandbytes_layers(model: Model, *names: str) -> list[nn.Linear]:
    """Those of bitsandbytes' classes with these names, or of their subclasses."""
    if "bitsandbytes" not in sys.modules:  # which spares every call several walks through the model
        return []
    kinds = tuple(getattr(sys.modules["bitsandbytes"].nn, name) for name in names)
    return [module for module in model.modules() if isinstance(module, kinds)]


def _unpack(layer: nn.Linear, stack: ExitStack) -> None:
    """Some processors repack a weight at its first use, for a kernel that has only bfloat16 and no gradient."""
    weight = vars(layer.weight)
    state = weight["quant_state"]
    data = layer.weight.data
    stack.callback(weight.update, quant_state=state)
    stack.callback(lambda: setattr(layer.weight, "data", data))
    keep_attributes(layer, _FOUR_BIT_SETTINGS, stack)
    vars(layer)["support_avx512bf16_for_cpu"] = False
    if getattr(state, "packing_format_for_cpu", False):
        from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse as unpack

        plain = copy(state)
        plain.original_nested = False  # or the scales would be quantized once more
        plain.absmax = state.absmax.T.flatten().float()
        layer.weight.data, weight["quant_state"] = unpack(data, plain)


def _keep_bias(layer: nn.Linear, stack: ExitStack) -> None:
    """Each call casts the bias for good, so one in half precision would round it for all that follow."""
    data = layer.bias.data

    def put_back(inputs: Tensor) -> Tensor:
        layer.bias.data = data
        return inputs

    stack.callback(put_back, data)
    stack.enter_context(hooked(layer, "input", put_back))
