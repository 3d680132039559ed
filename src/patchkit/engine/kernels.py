"""Faster kernels for two kinds of module, computing the same function in the same precision."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.models.hooks import shadowed
from patchkit.models.loading import Model

Replacement = Callable[..., Any]


def fast_kernels(model: Model) -> dict[nn.Module, Replacement]:
    """What to shadow. Subclasses and wrapped modules may do more than their base, and are left alone."""
    from transformers.activations import FastGELUActivation, NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    kernels: dict[nn.Module, Replacement] = {}
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) in (NewGELUActivation, FastGELUActivation):
            kernels[module] = lambda _, values: nn.functional.gelu(values, approximate="tanh")
        elif type(module) in (nn.Linear, Conv1D) and _suits_onednn(module.weight):
            weight = module.weight.T if type(module) is Conv1D else module.weight
            kernels[module] = partial(_linear, weight.detach(), module.bias)
    return kernels if _agree(kernels) else {}


def _agree(kernels: dict[nn.Module, Replacement]) -> bool:
    """Try one module of each class against its own forward."""
    for module in {type(module): module for module in reversed(kernels)}.values():
        width = getattr(module, "in_features", None) or getattr(module, "nx", 64)
        inputs = torch.linspace(-3, 3, 2 * width, dtype=torch.float32, device="cpu").view(2, width)
        found, expected = kernels[module](None, inputs), module.forward(inputs)
        if not (found - expected).norm() <= 1e-5 * expected.norm():
            return False
    return True


@contextmanager
def using(kernels: Mapping[nn.Module, Replacement]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, kernel in kernels.items():
            stack.enter_context(shadowed(module, kernel))
        yield


def _suits_onednn(weight: Tensor) -> bool:
    # torch gives float32 products to MKL, which runs at half of oneDNN's speed on AMD processors.
    plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return plain and usable and torch.backends.mkl.is_available() and not torch.is_autocast_enabled("cpu")


def _linear(weight: Tensor, bias: Tensor | None, _: Any, inputs: Float[Tensor, "*rows in"]) -> Tensor:
    return _Differentiable.apply(inputs, weight, bias) if inputs.requires_grad else _product(inputs, weight, bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.weight.T, None), None, None
