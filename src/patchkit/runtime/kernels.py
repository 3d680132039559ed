"""Other kernels for a model's modules. Each is used only where it was timed as faster, and gave the same values."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.models.loading import Model
from patchkit.runtime.lockstep import has_peers

Kernel = Callable[..., Tensor]
Arguments = Sequence[Tensor | None]
Replacements = dict[nn.Module, Callable[..., object]]

HALF = torch.float16, torch.bfloat16
_SMALLEST_WEIGHT = 2**16  # elements; below that a product costs less than choosing its kernel
_TRIAL_OUTPUTS = 4096
_ROUNDING = 1e-5  # between two kernels in float32, as a share of the values' norm
# Two halves of bfloat16 are off by 3e-6, and long sums add to that. One half of float16 alone is off by 2e-4.
_SPLIT_ROUNDING = 5e-5
_MARGIN = 0.9  # a rival must take less than this share of the default's time
_winners: dict[Hashable, int] = {}


def product_kernels(model: Model) -> Replacements:
    return linear_kernels(model, _suits_onednn)


def linear_kernels(parent: nn.Module, suits: Callable[[Tensor], bool]) -> Replacements:
    """For linear layers. Subclasses and wrapped modules may do more than their base, and are left alone."""
    from transformers.pytorch_utils import Conv1D

    layers = (cast(nn.Linear, module) for module in parent.modules() if type(module) in (nn.Linear, Conv1D))
    return {
        layer: partial(_linear, layer.weight if type(layer) is nn.Linear else layer.weight.T, layer.bias)
        for layer in layers
        if "forward" not in vars(layer) and suits(layer.weight)
    }


def fused_kernels(model: Model) -> Replacements:
    """For activations and norms that transformers spells out in several operations."""
    from transformers.activations import FastGELUActivation, NewGELUActivation

    kernels: Replacements = {}
    for module in model.modules():
        kind = type(module)
        own = vars(module)
        if "forward" in own:
            continue
        if kind in (NewGELUActivation, FastGELUActivation):
            kernels[module] = partial(_fused, kind, [partial(nn.functional.gelu, approximate="tanh"), _sigmoid_gelu])
        elif (
            kind.__name__.endswith("RMSNorm")
            and "variance_epsilon" in own
            and hasattr(module, "weight")
            and kind.__module__.startswith("transformers.")
        ):
            kernels[module] = partial(
                _fused, (kind, module.weight.dtype), [partial(_rms_norm, module.weight, module.variance_epsilon)]
            )
    return kernels


def _sigmoid_gelu(values: Tensor) -> Tensor:
    """The same function, as (1 + tanh(u)) / 2 is sigmoid(2u). On a CPU, tanh is the slow part."""
    twice = 2 * math.sqrt(2 / math.pi)
    return (values * values).mul_(0.044715 * twice).add_(twice).mul_(values).sigmoid_() * values


def _rms_norm(weight: Tensor, epsilon: float, values: Tensor) -> Tensor:
    return nn.functional.rms_norm(values, weight.shape, weight.to(values.dtype), epsilon)


def _fused(
    kind: object, rivals: list[Kernel], original: Callable[..., Tensor], *args: Tensor, **kwargs: object
) -> Tensor:
    if kwargs or len(args) != 1 or torch.is_autocast_enabled(args[0].device.type):
        return original(*args, **kwargs)
    (values,) = args
    key = kind, values.shape[-1], values.dtype, values.device, _size_class(values)
    return _winner(key, [original, *rivals], lambda: [_trial_rows(values)])(values)


def _linear(weight: Tensor, bias: Tensor | None, _: object, inputs: Tensor) -> Tensor:
    return linear(inputs, weight, bias)


def linear(inputs: Float[Tensor, "*rows in"], weight: Float[Tensor, "*batch out in"], bias: Tensor | None) -> Tensor:
    """`inputs @ weight.mT + bias`, in the arithmetic of `inputs` if the weight's is narrower."""
    if inputs.requires_grad and torch.is_grad_enabled() and not torch.is_autocast_enabled(inputs.device.type):
        return _Differentiable.apply(inputs, weight, bias)
    if weight.ndim == 3:
        outputs = _batched(inputs, weight)
        return outputs if bias is None else outputs + bias
    if weight.itemsize >= inputs.itemsize:
        return _product(inputs, weight, bias)
    if not _suits_splitting(inputs, weight):
        return _sliced(inputs, weight, bias)
    key = weight.shape, weight.stride(), weight.dtype, weight.device, _size_class(inputs)
    tried = _TRIAL_OUTPUTS if weight.is_cpu else 4 * _TRIAL_OUTPUTS
    kernel = _winner(key, [_sliced, _split], lambda: (_trial_rows(inputs), weight[:tried], None), _SPLIT_ROUNDING)
    return kernel(inputs, weight, bias)


def grouped_linear(
    inputs: Float[Tensor, "row in"], weights: Float[Tensor, "expert out in"], ends: Int[Tensor, " expert"]
) -> Float[Tensor, "row out"]:
    """Each expert's weight on its own run of the rows. Rows after the last run give zeros."""
    *groups, rest = inputs.tensor_split(ends.tolist())
    outputs = [linear(rows, weights[expert], None) for expert, rows in enumerate(groups) if len(rows)]
    return torch.cat([*outputs, rest.new_zeros(len(rest), weights.shape[1])])


def _slice_size(like: Tensor) -> int:
    """How many elements a float32 temporary may have, so that no copy of a large weight is ever whole."""
    return 2**21 if like.is_cpu else 2**26


def _sliced(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Widens the weight, a slice at a time."""
    bias = None if bias is None else bias.to(inputs.dtype)
    if weight.numel() <= _slice_size(weight):
        return _product(inputs, weight.to(inputs.dtype), bias)
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    step = max(_slice_size(weight) // weight.shape[1], 1)
    for first in range(0, len(weight), step):
        part = slice(first, first + step)
        outputs[..., part] = _product(inputs, weight[part].to(inputs.dtype), None if bias is None else bias[part])
    return outputs


def _batched(inputs: Float[Tensor, "batch row in"], weights: Float[Tensor, "batch out in"]) -> Tensor:
    """Small weights are widened several at a time."""
    step = _slice_size(weights) // math.prod(weights.shape[1:])
    if step <= 1:
        return torch.stack([linear(rows, weight, None) for rows, weight in zip(inputs, weights, strict=True)])
    parts = zip(inputs.split(step), weights.split(step), strict=True)
    return torch.cat([rows @ part.to(rows.dtype).mT for rows, part in parts])


def is_plain_half(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.dtype in HALF


def _suits_splitting(inputs: Tensor, weight: Tensor) -> bool:
    if weight.numel() < _SMALLEST_WEIGHT or weight.requires_grad or not is_plain_half(weight):
        return False
    return inputs.dtype == torch.float32 and not torch.is_autocast_enabled(inputs.device.type)


def _split(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A half-precision weight is exact as it stands, so it is left so, and meets two halves of each row."""
    with torch._C.DisableTorchFunction():  # widening would undo the split
        rows = inputs.reshape(-1, inputs.shape[-1])
        step = max(_slice_size(weight) // max(weight.shape), 1)
        if rows.shape[0] <= step:
            outputs = _split_product(rows, weight)
        else:
            outputs = rows.new_empty(len(rows), len(weight))
            for part, output in zip(rows.split(step), outputs.split(step), strict=True):
                _split_product(part, weight, output)
        if bias is not None:
            outputs += bias
        return outputs.view(*inputs.shape[:-1], weight.shape[0])


def _split_product(
    rows: Float[Tensor, "row in"], weight: Float[Tensor, "out in"], out: Tensor | None = None
) -> Float[Tensor, "row out"]:
    scale = _scale_for_float16(rows) if weight.dtype == torch.float16 else None
    if scale is not None:
        rows = rows / scale
    halves = weight.new_empty(2 * rows.shape[0], rows.shape[1])
    high, low = halves.tensor_split(2)
    high.copy_(rows).nan_to_num_()  # what is not finite is left to the low half, or that would be inf - inf
    torch.sub(rows, high, out=low)
    of_high, of_low = torch.mm(halves, weight.T, out_dtype=torch.float32).tensor_split(2)
    outputs = torch.add(of_high, of_low, out=out)
    return outputs if scale is None else outputs.mul_(scale)


def _scale_for_float16(rows: Float[Tensor, "row in"]) -> Float[Tensor, "row 1"]:
    """Puts a row's peak at the top of float16's range, which also lifts its low half clear of the bottom."""
    peak = torch.linalg.vector_norm(rows, math.inf, dim=1, keepdim=True)
    limits = torch.finfo(rows.dtype)
    return peak.div_(2**15).clamp_(limits.tiny, limits.max)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _suits_onednn(weight) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    # Which is faster depends on the processor, and on how the weight lies in memory.
    outputs = min(len(weight), _TRIAL_OUTPUTS)
    key = (
        outputs.bit_length(),
        weight.shape[1],
        weight.is_contiguous(),
        weight.data_ptr() % 64 == 0,
        _size_class(inputs),
    )
    kernel = _winner(key, [nn.functional.linear, _onednn], lambda: (_trial_rows(inputs), weight[:outputs], None))
    return kernel(inputs, weight, bias)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), dense, bias, "none", [], "")


def _suits_onednn(weight: Tensor) -> bool:
    plain = type(weight) in (nn.Parameter, Tensor) and weight.is_cpu and weight.dtype == torch.float32
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return plain and usable and weight.numel() >= _SMALLEST_WEIGHT


def _size_class(values: Tensor) -> int:
    """Up to 3, 15, 63 rows and so on."""
    return (min(_row_count(values), _most_trial_rows(values) - 1).bit_length() + 1) // 2


def _row_count(values: Tensor) -> int:
    return max(values.numel() // values.shape[-1], 1)  # an expert may be given none


def _most_trial_rows(values: Tensor) -> int:
    """On an accelerator, a small trial would time only the launches."""
    return 256 if values.is_cpu else min(4096, _slice_size(values) // values.shape[-1] + 1)


def _trial_rows(values: Tensor) -> Tensor:
    """Made-up rows, since a pass may begin with zeros or hold NaN."""
    width = values.shape[-1]
    rows = min(_row_count(values), _most_trial_rows(values))
    numbers = 3 * torch.arange(rows * width, dtype=torch.float32, device=values.device).sin()
    return numbers.view(rows, width).to(values.dtype)


def _winner(
    key: Hashable, kernels: list[Kernel], trial: Callable[[], Arguments], rounding: float = _ROUNDING
) -> Kernel:
    """The first is the default. The ranks of a sharded model must round alike, so they do not go by their clocks."""
    is_timed = not has_peers()
    if (key, is_timed) not in _winners:
        _winners[key, is_timed] = _fastest(kernels, trial(), rounding, is_timed)
    return kernels[_winners[key, is_timed]]


def _fastest(kernels: list[Kernel], arguments: Arguments, rounding: float, is_timed: bool) -> int:
    """Of those that give the default's values. Untimed, it is taken to be the first rival."""
    seconds = {}
    with torch.no_grad(), suppress(RuntimeError):  # a kernel wants another shape, dtype or device
        expected = kernels[0](*arguments)
        allowed = max(rounding, 2 * torch.finfo(expected.dtype).eps) * expected.float().norm()
        values = [expected, *(kernel(*arguments) for kernel in kernels[1:])]
        for number, found in enumerate(values):
            if found.dtype != expected.dtype or not (found - expected).float().norm() <= allowed:
                continue
            if is_timed:
                best = min(_seconds(partial(kernels[number], *arguments)) for _ in range(3))
                seconds[number] = best if number else _MARGIN * best
            elif number:
                return number
    return min(seconds, key=seconds.__getitem__, default=0)


def _seconds(kernel: Kernel) -> float:
    start = perf_counter()
    kernel()[0, 0].item()  # which waits for an accelerator
    return perf_counter() - start


class _Differentiable(torch.autograd.Function):
    """Keeps the weight as it is for the backward pass, and not a widened copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        outputs = linear(inputs, weight, bias)
        return outputs.detach() if outputs._is_view() else outputs  # a model could not write into a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, ctx.weight.mT, None), None, None
