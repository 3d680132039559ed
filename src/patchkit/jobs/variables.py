"""Fingerprints of all that the user's functions can read: closures, globals, defaults and attributes."""

import hashlib
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from patchkit.jobs.identity import bytecode, digest
from patchkit.jobs.studies import Job
from patchkit.text_score import TextScore
from patchkit.values import Call
from patchkit.vectors import Array

Variables = dict[str, str]  # a digest under each name, such as "clamp.limits['upper']"
_Parts = Iterator[tuple[str, object]]  # each with what it adds to its owner's name

CODE = ".__code__"  # ends the name of what is code, and no value
_PLAIN = Number | str | bytes | None | Enum | range | slice | PurePath | np.generic | torch.dtype
_CODE_KINDS = FunctionType | BuiltinMethodType | type | ModuleType
_MOST_NAMED_KEYS = 256


def users_functions(job: Job) -> dict[str, object]:
    """Those that shape a cell's value. Where all that a corruption returns is checked, it is left out."""
    found: dict[str, object] = {
        f"metric {number}": metric
        for number, metric in enumerate(job.request.metrics.values())
        if not (type(metric).__module__.startswith("patchkit.") or isinstance(metric, TextScore))
    }
    if job.request.decoding:
        corruptions = enumerate(job.request.corruptions.values())
        found |= {f"corruption {number}": corruption for number, corruption in corruptions if callable(corruption)}
    for number, value in enumerate(dict.fromkeys(use.value for use in job.runner.patching.uses)):
        if value.features or isinstance(value.combination, Call):
            found[f"value {number}"] = value.features or value.combination.written
    engine = job.runner.engine
    for name, module in engine.model.named_modules() if engine.hooked_modules else ():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        found |= {f"hook {number} of {name}": hook for number, hook in enumerate(hooks)}
    return found


def read_variables(job: Job) -> Variables:
    model = job.runner.engine.model
    # The model has a fingerprint already. Each object is held, so that no other takes its address.
    seen: dict[int, tuple[str, object]] = {
        id(own): (name, own) for name, own in [*model.named_modules(), *model.named_parameters()]
    }
    found: Variables = {}
    waiting = deque(users_functions(job).items())
    while waiting:
        name, value = waiting.popleft()
        if id(value) in seen:
            found[name + CODE if isinstance(value, _CODE_KINDS) else name] = digest(seen[id(value)][0])
            continue
        if (contents := _contents(value)) is not None:
            found[name] = contents
        else:
            suffix, outline = _outline(value)
            found[name + suffix] = digest(outline)
            waiting.extend((name + step, part) for step, part in _parts(value))
        if not isinstance(value, _PLAIN | tuple):  # whether equal ones are one object is up to Python
            seen[id(value)] = name, value
    return found


def differing(before: Variables, now: Variables) -> set[str]:
    """A name that only one has shows in its owner's outline."""
    return {name for name in before.keys() & now.keys() if before[name] != now[name]}


def _contents(value: object) -> str | None:
    """The digest of a value that is not taken apart."""
    import pandas as pd

    if isinstance(value, Tensor) and not value.is_meta:
        dense = value.detach().to_dense().cpu().flatten().contiguous()
        return digest(repr(value.shape), hashlib.sha256(dense.view(torch.uint8).numpy().data).hexdigest())
    if isinstance(value, np.ndarray) and value.dtype != object:
        return digest(repr(value.shape), value)
    if isinstance(value, pd.DataFrame | pd.Series):
        return digest(value.to_csv())
    if isinstance(value, re.Pattern):
        return digest(ascii((value.pattern, value.flags)))
    if isinstance(value, set | frozenset):
        return digest(repr(sorted(map(repr, value))))
    if isinstance(value, Mapping):
        is_table = len(value) > _MOST_NAMED_KEYS and all(isinstance(own, _PLAIN) for own in value.values())
        return digest(repr(dict(value))) if is_table else None
    items = value if isinstance(value, list | tuple) else [value]
    return digest(ascii(value)) if all(isinstance(item, _PLAIN) for item in items) else None


def _outline(value: object) -> tuple[str, str]:
    """What there is to a value besides its parts, and how the name of that ends."""
    if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
        return CODE, bytecode(value.__code__)
    if isinstance(value, _CODE_KINDS):
        return CODE, value.__name__
    return "", repr((type(value).__name__, [step for step, _ in _parts(value)]))


def _parts(value: object) -> _Parts:
    if isinstance(value, FunctionType):
        yield from _read_by(value)
    elif isinstance(value, MethodType):
        yield from [("", value.__func__), (".self", value.__self__)]
    elif isinstance(value, BuiltinMethodType):
        yield from [] if isinstance(value.__self__, ModuleType | type | None) else [(".self", value.__self__)]
    elif isinstance(value, partial):
        yield from [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif isinstance(value, Mapping):
        for number, (key, own) in enumerate(value.items()):
            yield f"[{key if isinstance(key, _PLAIN | tuple) else number!a}]", own
    elif isinstance(value, list | tuple | deque | np.ndarray):
        items = value.flat if isinstance(value, np.ndarray) else value
        yield from ((f"[{number}]", item) for number, item in enumerate(items))
    elif isinstance(value, property | staticmethod | classmethod):
        yield ".func", value.fget if isinstance(value, property) else value.__func__
    elif hasattr(type(value), "__array__") and not isinstance(value, Tensor):
        yield ".values", np.asarray(value)
    elif not isinstance(value, ModuleType):
        yield from ((f".{name}", own) for name, own in _attributes(value).items())


def _attributes(value: object) -> dict[str, object]:
    if isinstance(value, type):
        classes = [own for own in reversed(value.__mro__) if not _is_library(own.__module__)]
        members = {name: member for own in classes for name, member in vars(own).items()}
        return {name: own for name, own in members.items() if name == "__call__" or not name.startswith("__")}
    found = dict(getattr(value, "__dict__", {}))
    if is_dataclass(value):
        found |= {field.name: getattr(value, field.name, None) for field in fields(value)}
    found |= {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    if isinstance(value, nn.Module):
        own = {name: found[name] for name in found.keys() - vars(nn.Module()).keys()}
        found = {**dict(sorted(own.items())), **value._parameters, **value._buffers, **value._modules}
    if not _is_library(type(value).__module__):
        return {**found, "class": type(value)}
    if is_dataclass(value) or isinstance(value, nn.Module | Namespace | SimpleNamespace):
        return found
    # The rest of a library's object, such as a logger or a tokenizer, differs from one process to the next.
    return {name: own for name, own in found.items() if name == "__wrapped__" or isinstance(own, Array)}


def _read_by(function: FunctionType) -> _Parts:
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    found = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    if _is_library(function.__globals__.get("__name__")):  # such as a decorator around the user's function
        yield from ((f".{name}", own) for name, own in found.items() if isinstance(own, FunctionType))
        return
    names = _names(code)
    found |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    found |= dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    found |= (function.__kwdefaults__ or {}) | vars(function)
    for name, value in found.items():
        yield f".{name}", value
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            yield from ((f".{name}.{own}", vars(value)[own]) for own in names if own in vars(value))


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that it and its inner functions mention."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return [*dict.fromkeys([*code.co_names, *inner])]


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
    return package != "__main__" and (is_installed or package == "patchkit" or package in sys.stdlib_module_names)
