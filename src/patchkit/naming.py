"""Names for corruptions, metrics and patchers, as results show and save them."""

from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any


def describe(part: Any, *, brief: bool = False) -> str:
    """Name a part with its settings; `brief` leaves out the settings that are at their default."""
    if isinstance(part, partial):
        settings = [*map(_setting, part.args), *(f"{k}={_setting(v)}" for k, v in part.keywords.items())]
        return f"{describe(part.func)}({', '.join(settings)})"
    if not is_dataclass(part) or isinstance(part, type):
        return getattr(part, "__name__", type(part).__name__)
    shown = {f.name: (_setting(getattr(part, f.name)), _setting(f.default)) for f in fields(part) if f.repr}
    settings = [f"{name}={value}" for name, (value, default) in shown.items() if not brief or value != default]
    return type(part).__name__ + (f"({', '.join(settings)})" if settings or not brief else "")


def _setting(value: Any) -> str:
    # A function's repr holds its address, which would differ between runs.
    return describe(value) if callable(value) else repr(value)
