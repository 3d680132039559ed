"""What a model computes in, and computing in float32 on weights that are narrower."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.runtime.kernels import linear

_HALF = torch.float16, torch.bfloat16
# For each arithmetic: one step of rounding, and the error in the logits that it explains, as a share of their spread.
_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "tf32": 2**-10}
_TOLERANCE = {"bfloat16": 0.1, "float16": 0.02, "tf32": 0.02}


@dataclass(frozen=True)
class Arithmetic:
    device: str
    weights: torch.dtype
    autocast: torch.dtype | None = None
    products: str = "ieee"  # torch's setting for float32 products
    widened: bool = False  # half-precision weights meet activations in float32

    @staticmethod
    def of(model: Model) -> "Arithmetic":
        """What the model would compute in if the user called it here."""
        device = input_device(model).type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return Arithmetic(device, model.dtype, autocast, _products(device).fp32_precision)

    def in_float32(self) -> "Arithmetic":
        return Arithmetic(self.device, self.weights, widened=self.weights in _HALF)

    @property
    def name(self) -> str:
        dtype = torch.float32 if self.widened else self.autocast or self.weights
        if dtype == torch.float32 and self.products in ("tf32", "bf16"):
            return "tf32" if self.products == "tf32" else "bfloat16"
        return str(dtype).removeprefix("torch.")

    @property
    def is_reduced(self) -> bool:
        return self.name in _TOLERANCE

    @property
    def epsilon(self) -> float:
        return _EPSILON.get(self.name, 2**-23)

    @property
    def tolerance(self) -> float:
        return _TOLERANCE.get(self.name, 3e-4)

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        with self.switched_on(), ExitStack() as stack:
            if self.widened:
                stack.enter_context(_Widening())
            yield

    @contextmanager
    def switched_on(self) -> Iterator[None]:
        """torch's own switches for this arithmetic."""
        products = _products(self.device)
        before = products.fp32_precision
        try:
            if {before, self.products} - {"ieee", "none"}:
                products.fp32_precision = self.products
            with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
                yield
        finally:
            if products.fp32_precision != before:
                products.fp32_precision = before


def _products(device: str) -> Any:
    return torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


class _Widening(TorchFunctionMode):
    """Embeddings come out in float32, and whatever meets a float32 tensor is widened for that one operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            return func(*args, **kwargs).float()
        if func in _CASTS:
            result = func(*args, **kwargs)
            # accelerate casts weights as it fetches them; any other narrowing is of an activation.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            narrowed = _dtype(args[0]) == torch.float32 and _dtype(result) in _HALF
            return args[0].to(result.device) if narrowed and not caller.startswith("accelerate.") else result
        dtypes = {_dtype(item) for value in (*args, *kwargs.values()) for item in _items(value)}
        if torch.float32 not in dtypes or dtypes.isdisjoint(_HALF):
            return func(*args, **kwargs)
        if func is nn.functional.linear and not kwargs and args[0].dtype == torch.float32:
            return linear(args[0], args[1], args[2] if args[2:] else None)
        if func is torch.addmm and not kwargs and args[0].ndim == 1 and args[1].dtype == torch.float32:
            return linear(args[1], args[2].T, args[0])
        if _dtype(args[0] if args else None) in _HALF and _writes_in_place(func):
            return func(args[0], *(_cast(value, args[0].dtype) for value in args[1:]), **kwargs)
        return func(*map(_cast, args), **{name: _cast(value) for name, value in kwargs.items()})


_CASTS = Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16


def _dtype(value: Any) -> torch.dtype | None:
    return value.dtype if isinstance(value, Tensor) else None


def _items(value: Any) -> Any:
    return value if type(value) in (list, tuple) else (value,)


def _cast(value: Any, dtype: torch.dtype = torch.float32) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    return value.to(dtype) if _dtype(value) in (*_HALF, torch.float32) else value


def _writes_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
