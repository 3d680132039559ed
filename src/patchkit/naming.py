"""Names for corruptions, metrics, patchers and values, as results show and save them."""

from dataclasses import fields, is_dataclass
from functools import partial

from patchkit.ablations import Ablation
from patchkit.bases import Basis, Together
from patchkit.own_values import From, Steer
from patchkit.patchers import Patch
from patchkit.tasks.task import Task
from patchkit.values import Value
from patchkit.vectors import Array, Labelled, VectorsByLayer


def describe(part: object, *, brief: bool = False) -> str:
    """Name a part with its settings; `brief` leaves out the settings that are at their default."""
    if part is None:
        return "None"
    if isinstance(part, partial):
        settings = [*map(_setting, part.args), *(f"{k}={_setting(v)}" for k, v in part.keywords.items())]
        return f"{describe(part.func)}({', '.join(settings)})"
    if isinstance(part, Array):
        return f"tensor{list(part.shape)}"
    if isinstance(part, Labelled):
        sizes = zip(part.dims, part.to_numpy().shape, strict=True)
        return f"array[{', '.join(f'{axis}: {size}' for axis, size in sizes)}]"
    if not is_dataclass(part) or isinstance(part, type):
        return getattr(part, "__name__", type(part).__name__)
    name_setting = _brief_setting if isinstance(part, Basis | Together | Patch) else _setting
    shown = {f.name: (name_setting(getattr(part, f.name)), _setting(f.default)) for f in fields(part) if f.repr}
    optional = {f.name for f in fields(part) if brief or f.metadata.get("named") == "unless default"}
    settings = [
        f"{name}={value}" for name, (value, default) in shown.items() if name not in optional or value != default
    ]
    return type(part).__name__ + (f"({', '.join(settings)})" if settings or not brief else "")


def describe_value(value: object) -> str:
    """Name what a patch writes."""
    if isinstance(value, Value):
        return " from ".join(map(describe_value, value.written)) or "None"
    if isinstance(value, dict):
        return _setting(value)
    return str(value) if isinstance(value, str | None) else describe(value, brief=True)


def _setting(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_setting(own)}" for key, own in value.items()) + "}"
    if isinstance(value, Task):
        return f"<{value.name}: {len(value)} examples>"
    # A function's repr holds its address, which would differ between runs.
    is_part = isinstance(value, Basis | Together | Array | Labelled | VectorsByLayer | Ablation | Steer | From)
    return describe(value) if is_part or callable(value) else repr(value)


def _brief_setting(value: object) -> str:
    return describe(value, brief=True) if isinstance(value, Array) or is_dataclass(value) else _setting(value)
