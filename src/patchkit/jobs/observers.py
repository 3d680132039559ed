"""Telling the user's hooks that only look from those that may change something, and so need every example audited.

That a hook changed nothing in one call is not enough, since it may act only on some prompts or shapes. So its code
must also leave it no other way to go than the one that was watched.
"""

import dis
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType, FunctionType

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from patchkit.models.hooks import is_trusted
from patchkit.models.loading import Model

Hook = Callable[..., object]

# What may stand in a branch: it only picks a value, as in `output[0] if is_tuple else output`.
_PICKING = "LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "BINARY_SUBSCR", "STORE_FAST", "JUMP_FORWARD", "NOT_TAKEN"
_SHARED_WRITES = "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"
_COLLECTING = "append", "update", "__setitem__"  # the methods by which a lambda records, all of which return None
_LIBRARIES = {"torch", "numpy", "patchkit", *sys.stdlib_module_names}


def find_observers(model: Model, run_model: Callable[[], object]) -> list[Hook]:
    """Costs one call of `run_model`, if any hook of the user's may be one."""
    tables = [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    hooks = [
        (table, key, hook)
        for table in tables
        for key, hook in table.items()
        if not is_trusted(hook) and (not isinstance(hook, FunctionType) or _has_one_way(hook.__code__))
    ]
    only_looked: dict[int, bool] = {}

    def watched(hook: Hook, module: nn.Module, *given: object) -> object:
        before = tree_leaves(given)
        copies = [(own, own.clone()) for own in before if isinstance(own, Tensor)]  # NumPy can write unseen
        with _Writes() as writes, _entered_code() as entered:
            returned = hook(module, *given)
        is_same = [*map(id, before)] == [*map(id, tree_leaves(given))] and all(own.equal(copy) for own, copy in copies)
        is_idle = is_same and not writes.seen and (returned is None or returned is given[-1])
        # A function that it calls might be another one for another prompt.
        has_one_way = len(entered) == 1 and _has_one_way(entered[0])
        only_looked[id(hook)] = is_idle and has_one_way and only_looked.get(id(hook), True)
        return returned

    try:
        for table, key, hook in hooks:
            table[key] = partial(watched, hook)
        if hooks:
            run_model()
    finally:
        for table, key, hook in hooks:
            if key in table:  # a hook may remove itself
                table[key] = hook
    return [hook for *_, hook in hooks if only_looked.get(id(hook))]


@contextmanager
def _entered_code() -> Iterator[list[CodeType]]:
    """Each Python function that is called meanwhile, but for those of the basic libraries."""
    entered = []

    def note(frame: FrameType, *_: object) -> None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            entered.append(frame.f_code)

    debugger = sys.gettrace()
    sys.settrace(note)
    try:
        yield entered
    finally:
        sys.settrace(debugger)


def _has_one_way(code: CodeType) -> bool:
    """Whether every call makes the same calls and writes, and returns None or else always the same argument."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("RESUME", "COPY_FREE_VARS")]
    if code.co_exceptiontable or any(step.opname in _SHARED_WRITES for step in steps):
        return False
    branches = [(step.offset, step.argval) for step in steps if step.opcode in dis.hasjrel]
    in_branch = (step for step in steps if any(start < step.offset < stop for start, stop in branches))
    if not all(step.opname.startswith(_PICKING) for step in in_branch):
        return False

    *_, value, last = [steps[0], *steps]
    if last.opname == "RETURN_CONST":
        return last.argval is None
    if last.opname != "RETURN_VALUE" or last.is_jump_target:
        return False
    if value.opname.startswith("CALL"):
        return steps[1].argval in _COLLECTING and code.co_name == "<lambda>"
    if value.opname.startswith("LOAD_FAST"):
        return not any(step.opname.startswith("STORE_FAST") for step in steps)
    return value.opname == "LOAD_CONST" and value.argval is None


class _Writes(TorchDispatchMode):
    """Notes any operation in place, whether or not it changes a value this time."""

    seen = False

    def __torch_dispatch__(
        self,
        func: "torch._ops.OpOverload[..., object]",
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.seen |= func._schema.is_mutable
        return func(*args, **(kwargs or {}))
