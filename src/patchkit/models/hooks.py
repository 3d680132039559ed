"""Temporary changes to a model: hooks, shadowed forwards, and putting everything back."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchkit.models.loading import Model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Change = Callable[[Tensor], Tensor]

# Libraries whose hooks and modules treat each token alone, outside attention.
_TRUSTED = {"torch", "transformers", "accelerate", "peft", "bitsandbytes"}


class _Hook(partial[object]):
    """Tells patchkit's hooks from the user's."""


def first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(output: object, tensor: Tensor) -> Any:
    if isinstance(output, list):
        return [tensor, *output[1:]]
    return (tensor, *output[1:]) if isinstance(output, tuple) else tensor


@contextmanager
def shadowed(replacements: Mapping[nn.Module, Callable[..., object]]) -> Iterator[None]:
    """Route each module's forward through `replacement(original, ...)`. The user's hooks stay around it."""
    own = [(module, vars(module).get("forward")) for module in replacements]
    try:
        for module, replacement in replacements.items():
            vars(module)["forward"] = partial(replacement, module.forward)
        yield
    finally:
        for module, forward in own:
            _set_forward(module, forward)


def keep_attributes(owner: object, names: Iterable[str], stack: ExitStack) -> dict[str, object]:
    """Those of these attributes that it has. They are put back when `stack` closes."""
    own = {name: vars(owner)[name] for name in names if name in vars(owner)}
    stack.callback(vars(owner).update, own)
    return own


def restore(module: nn.Module, forward: object) -> None:
    """Put back a module's own `forward`, if it had one, and take off any hook of patchkit's."""
    _set_forward(module, forward)
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
            del hooks[key]


def _set_forward(module: nn.Module, own: object) -> None:
    if own is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = own


def hooked(module: nn.Module, side: str, change: Change) -> AbstractContextManager[object]:
    """Pass a module's input, output, attention scores or pattern through `change`, after the user's own hooks."""
    if side in ("input", "stream"):
        hook = _Hook(lambda _, args: with_first(args, change(args[0])))
        # The stream is changed in place, so before any other hook can swap it for a copy.
        return module.register_forward_pre_hook(hook, prepend=side == "stream")
    if side == "output":
        return module.register_forward_hook(_Hook(lambda _, __, out: with_first(out, change(first(out)))))

    mode = _OnScores if side == "scores" else OnPattern

    def attend(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        with mode(change):
            return original(*args, **kwargs)

    return shadowed({module: attend})


def hooked_arguments(module: nn.Module, change: Callable[..., tuple[Tensor, ...]]) -> AbstractContextManager[object]:
    """Pass all of a module's positional arguments through `change`, after the user's own hooks."""
    return module.register_forward_pre_hook(_Hook(lambda _, args: change(*args)))


@contextmanager
def observed(module: nn.Module, observer: Callable[..., None]) -> Iterator[None]:
    """Show each call of a module to `observer(module, args, kwargs, output)`, from outside the user's own hooks."""
    calls = []
    before = _Hook(lambda _, args, kwargs: calls.append((args, dict(kwargs))))
    after = _Hook(lambda _, __, output: observer(module, *calls.pop(), output))
    with module.register_forward_pre_hook(before, prepend=True, with_kwargs=True), module.register_forward_hook(after):
        yield


class OnPattern(TorchFunctionMode):
    """No module outputs the pattern, but eager attention hands it to dropout just before it is used."""

    def __init__(self, change: Change) -> None:
        self.change = change
        self.unchanged: Tensor | None = None

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        # In transformers 5.23, Falcon has no dropout there, and multiplies the softmax's own output.
        if func is Tensor.matmul and self.unchanged is not None and args[0] is self.unchanged:
            args = with_first(args, self.change(self.unchanged))
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.softmax and result.ndim == 4:
            self.unchanged = result
        elif func is nn.functional.dropout and result.ndim == 4:
            self.unchanged = None
            return self.change(result)
        return result


class _OnScores(TorchFunctionMode):
    """Eager attention's scores, on their way into the softmax. A model with sinks has one more column."""

    def __init__(self, change: Change) -> None:
        self.change = change

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if func is nn.functional.softmax and args[0].ndim == 4:
            args = with_first(args, self.change(args[0]))
        return func(*args, **(kwargs or {}))


@contextmanager
def attention_set_to(model: Model, implementation: str) -> Iterator[None]:
    config = model.config.get_text_config()
    # The setter also overwrites those of the configs inside, such as a vision tower's.
    before = [(own, own._attn_implementation) for own in _with_sub_configs(config)]
    try:
        config._attn_implementation = implementation
        yield
    finally:
        for own, setting in before:
            own._attn_implementation = setting


def _with_sub_configs(config: "PreTrainedConfig") -> Iterator["PreTrainedConfig"]:
    """Each before those inside it."""
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from _with_sub_configs(inner)


def find_user_code(model: Model, harmless: Collection[object] = ()) -> list[str]:
    """Where the model carries a hook, wrapper or module that might do anything, such as count on positions."""
    registered = nn.modules.module
    everywhere = [*registered._global_forward_hooks.values(), *registered._global_forward_pre_hooks.values()]
    found = [] if all(map(is_trusted, everywhere)) else ["every module"]
    for name, module in model.named_modules():
        own = vars(module)
        code = [type(module).forward, *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        code += [own[key] for key in ("forward", "_old_forward", "_hf_hook") if key in own]  # two are accelerate's
        if not all(is_trusted(own) or any(own is hook for hook in harmless) for own in code):
            found.append(name or "the model itself")
    return found


def is_trusted(code: object) -> bool:
    if isinstance(code, _Hook):
        return True
    while isinstance(code, partial):
        code = code.func
    library = (getattr(code, "__module__", None) or "").partition(".")[0]
    chained = getattr(code, "hooks", ())  # accelerate's SequentialHook
    return library in _TRUSTED and all(map(is_trusted, chained))
