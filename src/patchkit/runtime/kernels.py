"""Other kernels for a model's modules. Each is used only where it was timed as faster, and gave the same values."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.models.loading import Model

Kernel = Callable[..., Tensor]
Replacements = dict[nn.Module, Callable[..., object]]

_SMALLEST_WEIGHT = 2**16  # elements; below that a product costs less than choosing its kernel
_TRIAL_ROWS = 256
_TRIAL_OUTPUTS = 4096
_MARGIN = 0.9  # a rival must take less than this share of the default's time
_winners: dict[Hashable, int] = {}


def product_kernels(model: Model) -> Replacements:
    """For linear layers. Subclasses and wrapped modules may do more than their base, and are left alone."""
    from transformers.pytorch_utils import Conv1D

    return {
        module: partial(_linear, module.weight.T if type(module) is Conv1D else module.weight, module.bias)
        for module in model.modules()
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module) and _suits_onednn(module.weight)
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
    if key not in _winners:
        _winners[key] = _fastest([original, *rivals], _trial_rows(values))
    return [original, *rivals][_winners[key]](values)


def _linear(weight: Tensor, bias: Tensor | None, _: object, inputs: Tensor) -> Tensor:
    return linear(inputs, weight, bias)


def linear(inputs: Float[Tensor, "*rows in"], weight: Float[Tensor, "out in"], bias: Tensor | None) -> Tensor:
    """`inputs @ weight.T + bias`, in the arithmetic of `inputs` if the weight's is narrower."""
    if inputs.requires_grad and torch.is_grad_enabled() and not torch.is_autocast_enabled(inputs.device.type):
        return _Differentiable.apply(inputs, weight, bias)
    if weight.itemsize >= inputs.itemsize:
        return _product(inputs, weight, bias)
    # Widened a slice at a time, so that no copy of a large weight is ever whole.
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    step = max((2**21 if weight.is_cpu else 2**26) // weight.shape[1], 1)
    for first in range(0, len(weight), step):
        part = slice(first, first + step)
        part_bias = None if bias is None else bias[part].to(inputs.dtype)
        outputs[..., part] = _product(inputs, weight[part].to(inputs.dtype), part_bias)
    return outputs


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
    kernels: list[Kernel] = [nn.functional.linear, _onednn]
    if key not in _winners:
        _winners[key] = _fastest(kernels, _trial_rows(inputs), weight[:outputs], None)
    return kernels[_winners[key]](inputs, weight, bias)


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), dense, bias, "none", [], "")


def _suits_onednn(weight: Tensor) -> bool:
    plain = type(weight) in (nn.Parameter, Tensor) and weight.is_cpu and weight.dtype == torch.float32
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return plain and usable and weight.numel() >= _SMALLEST_WEIGHT


def _size_class(values: Tensor) -> int:
    """Up to 3, 15 or 63 rows, or more."""
    rows = values.numel() // values.shape[-1]
    return min((rows.bit_length() + 1) // 2, 4)


def _trial_rows(values: Tensor) -> Tensor:
    """Made-up rows, since a pass may begin with zeros or hold NaN."""
    width = values.shape[-1]
    rows = min(values.numel() // width, _TRIAL_ROWS)
    numbers = 3 * torch.arange(rows * width, dtype=torch.float32, device=values.device).sin()
    return numbers.view(rows, width).to(values.dtype)


def _fastest(kernels: list[Kernel], *arguments: Tensor | None) -> int:
    """Which of the kernels to use. The first is the default, whose values the others must give."""
    seconds = {}
    with torch.no_grad(), suppress(RuntimeError):  # the module wants another shape or dtype
        expected = kernels[0](*arguments)
        allowed = max(1e-5, 2 * torch.finfo(expected.dtype).eps) * expected.float().norm()
        for number, kernel in enumerate(kernels):
            found = kernel(*arguments) if number else expected
            if found.dtype == expected.dtype and (found - expected).float().norm() <= allowed:
                best = min(_seconds(partial(kernel, *arguments)) for _ in range(3))
                seconds[number] = best if number else _MARGIN * best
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
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, ctx.weight.T, None), None, None
