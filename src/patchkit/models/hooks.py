"""Temporary changes to a model: hooks, shadowed forwards, and putting everything back."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchkit.models.loading import Model

Change = Callable[[Tensor], Tensor]


class _Hook(partial[Any]):
    """Tells patchkit's hooks from the user's."""


def first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: Any, tensor: Tensor) -> Any:
    return (tensor, *output[1:]) if isinstance(output, tuple | list) else tensor


@contextmanager
def shadowed(module: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Route a module's forward through `replacement(original, ...)`. The user's hooks stay around it."""
    own = vars(module).get("forward")
    try:
        vars(module)["forward"] = partial(replacement, module.forward)
        yield
    finally:
        _set_forward(module, own)


def _set_forward(module: nn.Module, own: Any) -> None:
    if own is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = own


def hooked(module: nn.Module, side: str, change: Change) -> AbstractContextManager[Any]:
    """Pass a module's input, output or attention pattern through `change`, after the user's own hooks."""
    if side == "input":
        return module.register_forward_pre_hook(_Hook(lambda _, args: with_first(args, change(args[0]))))
    if side == "output":
        return module.register_forward_hook(_Hook(lambda _, __, out: with_first(out, change(first(out)))))

    def attend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _OnPattern(change):
            return original(*args, **kwargs)

    return shadowed(module, attend)


class _OnPattern(TorchFunctionMode):
    """No module outputs the pattern, but eager attention hands it to dropout just before it is used."""

    def __init__(self, change: Change) -> None:
        self.change = change
        self.unchanged: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In transformers 5.23, Falcon has no dropout there, and multiplies the softmax's own output.
        if func is Tensor.matmul and self.unchanged is not None and args[0] is self.unchanged:
            args = with_first(args, self.change(self.unchanged))
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.softmax and result.ndim == 4:
            self.unchanged = result
        elif func is nn.functional.dropout and result.ndim == 4:
            self.unchanged, result = None, self.change(result)
        return result


@contextmanager
def eager_attention(model: Model) -> Iterator[None]:
    config = model.config.get_text_config()
    before = config._attn_implementation
    try:
        config._attn_implementation = "eager"
        yield
    finally:
        config._attn_implementation = before


@contextmanager
def borrowed(model: Model) -> Iterator[None]:
    """Switch off dropout and gradients, and hand the model and the global RNG back as they were."""
    modules = [(module, module.training, vars(module).get("forward")) for module in model.modules()]
    trainable = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad}
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"), torch.inference_mode(False), torch.no_grad():
            model.eval()
            model.requires_grad_(False)
            yield
    finally:
        # By name, because offloading replaces the parameter objects.
        for name, weight in model.named_parameters(remove_duplicate=False):
            with torch.inference_mode(weight.is_inference()):
                weight.requires_grad_(name in trainable)
        for module, training, forward in modules:
            module.training = training
            # Ctrl-C can land between placing a hook and arranging its removal.
            _set_forward(module, forward)
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
                    del hooks[key]
