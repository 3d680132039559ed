"""What a model computes in, and computing in float32 on weights that are narrower."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from patchkit.models.hooks import find_user_code, shadowed
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.models.quantization import compute_dtypes, dequantized, is_from_torchao, quantizes_input
from patchkit.runtime.kernels import HALF, Replacements, grouped_linear, is_plain_half, linear, linear_kernels

# For each arithmetic: one step of rounding, and the error in the logits that it explains, as a share of their spread.
_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "tf32": 2**-10}
_TOLERANCE = {"bfloat16": 0.1, "float16": 0.02, "tf32": 0.02}
# These cast nothing to a weight's dtype, and their norms give float32 for float32. Only their linear layers need help.
_SIMPLE_BLOCKS = {
    f"{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi3", "Olmo2", "Granite")
}
_in_simple_block = ContextVar("patchkit_in_simple_block", default=False)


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
        widened = self.weights in HALF or self.quantized is not None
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


def block_kernels(model: Model) -> Replacements:
    """For blocks that can compute in float32 without Python for each operation. The audit's reference has none."""
    if model.dtype not in HALF:
        return {}
    if model.config.get_text_config()._attn_implementation not in ("sdpa", "eager"):
        return {}  # flash attention casts to the weights' dtype
    blocks = (module for module in model.modules() if type(module).__name__ in _SIMPLE_BLOCKS)
    linears = {block: linear_kernels(block, is_plain_half) for block in blocks}
    return {block: partial(_simple_block, own) for block, own in linears.items() if own and _is_simple(block, own)}


def _is_simple(block: nn.Module, linears: Replacements) -> bool:
    """Whether it is as transformers built it, with no hook, adapter, offloading or weights of another kind."""
    for module in block.modules():
        if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks or module._buffers:
            return False
        kind = type(module)
        is_own_norm = kind.__name__.endswith("RMSNorm") and kind.__module__ == type(block).__module__
        if module._parameters and not (is_own_norm or module in linears):
            return False
    return not find_user_code(block)


def _simple_block(linears: Replacements, original: Callable[..., object], *args: object, **kwargs: object) -> object:
    is_widened = isinstance(_get_current_function_mode(), _Widening) and args and _dtype(args[0]) == torch.float32
    if not is_widened or any("forward" in vars(module) for module in linears):
        return original(*args, **kwargs)
    before = _in_simple_block.set(True)
    try:
        with _pop_mode_temporarily(), shadowed(linears):
            return original(*args, **kwargs)
    finally:
        _in_simple_block.reset(before)


def widening_resumed() -> AbstractContextManager[object]:
    """For code that runs inside a block and is not its own, such as a patch's function with half-precision weights."""
    return _Widening() if _in_simple_block.get() else nullcontext()


class _Widening(TorchFunctionMode):
    """Embeddings come out in float32, and whatever meets a float32 tensor is widened for that one operation."""

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        # Every operation of a pass comes through here, so the usual ones leave within a few instructions.
        if func in _EXACT:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if func in _CASTS:
            result = func(*args, **kwargs)
            narrowed = _dtype(result) in HALF and _dtype(args[0]) == torch.float32
            return args[0].to(result.device) if narrowed and not _keeps_its_dtypes(sys._getframe(1)) else result
        if func is nn.functional.embedding:
            return func(*args, **kwargs).float()
        if func is nn.functional.scaled_dot_product_attention and kwargs.get("enable_gqa") and not args[0].is_cpu:
            # An accelerator has no fused float32 kernel for grouped keys, and would hold all queries by all keys.
            query, *grouped = args[:3]
            args = query, *(own.repeat_interleave(query.shape[1] // own.shape[1], 1) for own in grouped), *args[3:]
            kwargs = kwargs | {"enable_gqa": False}
        arguments = (*args, *kwargs.values()) if kwargs else args
        if not _mixes_dtypes(arguments):
            result = func(*args, **kwargs)
            if type(result) is not Tensor or result.dtype not in HALF:
                return result
            # Arithmetic on weights alone rounds too, as in a norm that multiplies by its weight plus one.
            if _is_view(result, arguments) or _keeps_its_dtypes(sys._getframe(1)):
                return result
        if (product := _as_linear(func, args, kwargs)) is not None:
            return product
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return func(*args)  # on a widened copy it would be lost
        if _dtype(args[0] if args else None) in HALF and _writes_in_place(func):
            return func(args[0], *(_cast(value, args[0].dtype) for value in args[1:]), **kwargs)
        return func(*map(_cast, args), **{name: _cast(value) for name, value in kwargs.items()})


_CASTS = {Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16}
# These round nothing, and may be of a whole weight.
_EXACT = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel),
    *(Tensor.view, Tensor.transpose, Tensor.unsqueeze, Tensor.expand, Tensor.narrow),
    *(Tensor.__getitem__, Tensor.index_select, Tensor.contiguous, Tensor.reshape, Tensor.flatten, Tensor.unflatten),
}
_MATRIX_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}
# By name, since transformers registers the last only when a model has experts.
_GROUPED_PRODUCTS = "grouped_mm", "_grouped_mm", "grouped_mm_fallback"


def _as_linear(func: object, args: Sequence[Tensor], kwargs: Mapping[str, Tensor | None]) -> Tensor | None:
    """A product with a weight, without a whole copy of that. None for any other operation."""
    if func is nn.functional.linear and not kwargs and args[0].dtype == torch.float32:
        product = _quantized_linear if is_from_torchao(args[1]) else linear
        return product(args[0], args[1], args[2] if args[2:] else None)
    if func is torch.addmm and not kwargs and args[0].ndim == 1 and args[1].dtype == torch.float32:
        return linear(args[1], args[2].T, args[0])
    if func in _MATRIX_PRODUCTS and not kwargs:
        left, right = args
        is_batched = left.ndim == right.ndim == 3 and len(left) == len(right)
        if _is_weight(right, left) and (is_batched or right.ndim == 2):
            return linear(left, right.mT, None)
        if _is_weight(left, right) and is_batched:
            return linear(right.mT, left, None).mT.contiguous()
    if getattr(func, "__name__", "") in _GROUPED_PRODUCTS and len(args) == 2 and _is_weight(args[1], args[0]):
        ends = kwargs.get("offs")
        if ends is not None and kwargs.get("bias") is None and (args[0].ndim, args[1].ndim) == (2, 3):
            return grouped_linear(args[0], args[1].mT, ends)
    return None


def _quantized_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torchao's kernels may take half precision alone. Where they quantize the input, that is part of the model."""
    if not quantizes_input(weight):
        return linear(inputs, dequantized(weight), bias)
    return nn.functional.linear(inputs, weight.to(inputs.dtype), None if bias is None else bias.to(inputs.dtype))


def _is_weight(factor: Tensor, other: Tensor) -> bool:
    """Whether it is the narrow one of a product's factors, and needs no gradient, which `linear` would not give."""
    return is_plain_half(factor) and other.dtype == torch.float32 and not factor.requires_grad and factor.numel() > 0


def _mixes_dtypes(arguments: Iterable[object]) -> bool:
    """Whether float32 meets half precision."""
    dtypes: set[torch.dtype | None] = set()
    for value in arguments:
        if isinstance(value, Tensor):
            dtypes.add(value.dtype)
        elif type(value) is list or type(value) is tuple:
            dtypes.update(map(_dtype, value))
    return torch.float32 in dtypes and not dtypes.isdisjoint(HALF)


def _keeps_its_dtypes(caller: FrameType) -> bool:
    """accelerate casts weights as it fetches them, and bitsandbytes' kernels take only what it casts for them."""
    own = "accelerate.", "safetensors.", "bitsandbytes.autograd.", "bitsandbytes.functional"
    return caller.f_globals.get("__name__", "").startswith(own)


def _is_view(result: Tensor, arguments: Iterable[object]) -> bool:
    """As of a weight, of which widening would make a whole copy."""
    sources = (item for value in arguments for item in _items(value) if isinstance(item, Tensor))
    return any(source.untyped_storage() is result.untyped_storage() for source in sources)


def _dtype(value: object) -> torch.dtype | None:
    return value.dtype if isinstance(value, Tensor) else None


def _items(value: object) -> Sequence[object]:
    return value if type(value) is list or type(value) is tuple else (value,)


def _cast(value: object, dtype: torch.dtype = torch.float32) -> object:
    if type(value) is list or type(value) is tuple:
        return type(value)(_cast(item, dtype) for item in value)
    if isinstance(value, torch.dtype):
        return dtype if value in HALF else value
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype in (*HALF, torch.float32) else value


def _writes_in_place(func: object) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
