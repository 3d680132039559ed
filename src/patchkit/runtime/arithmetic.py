"""What a model computes in, and computing in float32 on weights that are narrower."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchkit.models.borrowing import compute_dtypes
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
    quantized: torch.dtype | None = None  # what 4-bit layers multiply in, if that is half precision

    @staticmethod
    def of(model: Model) -> "Arithmetic":
        """What the model would compute in if the user called it here."""
        device = input_device(model).type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return Arithmetic(
            device=device,
            weights=model.dtype,
            autocast=autocast,
            products=_products(device).fp32_precision,
            quantized=_coarsest_half(*compute_dtypes(model)),
        )

    def in_float32(self) -> "Arithmetic":
        widened = self.weights in _HALF or self.quantized is not None
        return Arithmetic(self.device, self.weights, widened=widened, quantized=self.quantized)

    @property
    def name(self) -> str:
        own = self.autocast or self.weights
        dtype = torch.float32 if self.widened else _coarsest_half(own, self.quantized) or own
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
        before = _own_precision(self.device)
        try:
            if {products.fp32_precision, self.products} - {"ieee", "none"}:
                products.fp32_precision = self.products
            with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
                yield
        finally:
            products.fp32_precision = before


def _products(device: str) -> Any:
    return torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def _own_precision(device: str) -> str:
    """What is set for products themselves. Where that is "none", torch reports what they inherit."""
    backend = "cuda" if device == "cuda" else "mkldnn"
    read = torch._C._get_fp32_precision_getter
    write = torch._C._set_fp32_precision_setter
    with ExitStack() as stack:
        for parent in "generic", backend:
            stack.callback(write, parent, "all", read(parent, "all"))
            write(parent, "all", "none")
        return read(backend, "matmul")


def _coarsest_half(*dtypes: torch.dtype | None) -> torch.dtype | None:
    return next((half for half in (torch.bfloat16, torch.float16) if half in dtypes), None)


class _Widening(TorchFunctionMode):
    """Embeddings come out in float32, and whatever meets a float32 tensor is widened for that one operation."""

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            return func(*args, **kwargs).float()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return func(*args)  # on a widened copy it would be lost
        if func in _CASTS:
            result = func(*args, **kwargs)
            narrowed = _dtype(args[0]) == torch.float32 and _dtype(result) in _HALF
            return args[0].to(result.device) if narrowed and not _keeps_its_dtypes(sys._getframe(1)) else result
        arguments = [item for value in (*args, *kwargs.values()) for item in _items(value)]
        dtypes = set(map(_dtype, arguments))
        if torch.float32 not in dtypes or dtypes.isdisjoint(_HALF):
            result = func(*args, **kwargs)
            # Arithmetic on weights alone rounds too, as in a norm that multiplies by its weight plus one.
            if func in _COPIES or not _is_new_half(result, arguments) or _keeps_its_dtypes(sys._getframe(1)):
                return result
        if func is nn.functional.linear and not kwargs and args[0].dtype == torch.float32:
            return linear(args[0], args[1], args[2] if args[2:] else None)
        if func is torch.addmm and not kwargs and args[0].ndim == 1 and args[1].dtype == torch.float32:
            return linear(args[1], args[2].T, args[0])
        if _dtype(args[0] if args else None) in _HALF and _writes_in_place(func):
            return func(args[0], *(_cast(value, args[0].dtype) for value in args[1:]), **kwargs)
        return func(*map(_cast, args), **{name: _cast(value) for name, value in kwargs.items()})


_CASTS = Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16
# These round nothing, and may be of a whole weight.
_COPIES = Tensor.__getitem__, Tensor.index_select, Tensor.contiguous, Tensor.reshape


def _keeps_its_dtypes(caller: FrameType) -> bool:
    """accelerate casts weights as it fetches them, and bitsandbytes' kernels take only what it casts for them."""
    own = "accelerate.", "safetensors.", "bitsandbytes.autograd.", "bitsandbytes.functional"
    return caller.f_globals.get("__name__", "").startswith(own)


def _is_new_half(result: object, arguments: list[object]) -> bool:
    """Not so a view of a weight, of which widening would make a whole copy."""
    if type(result) is not Tensor or result.dtype not in _HALF:
        return False
    sources = (argument.untyped_storage() for argument in arguments if isinstance(argument, Tensor))
    return all(source is not result.untyped_storage() for source in sources)


def _dtype(value: object) -> torch.dtype | None:
    return value.dtype if isinstance(value, Tensor) else None


def _items(value: object) -> Sequence[object]:
    return value if type(value) is list or type(value) is tuple else (value,)


def _cast(value: object, dtype: torch.dtype = torch.float32) -> object:
    if type(value) is list or type(value) is tuple:
        return type(value)(_cast(item, dtype) for item in value)
    if isinstance(value, torch.dtype):
        return dtype if value in _HALF else value
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype in (*_HALF, torch.float32) else value


def _writes_in_place(func: object) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
