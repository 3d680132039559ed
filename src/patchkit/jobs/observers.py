"""Telling the user's hooks that only look from those that may change something, and so need every example audited.

That a hook changed nothing in one call is not enough, since it may act only on some prompts or shapes. So its code
must also leave it no other way to go than the one that was watched.
"""

import dis
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from types import CodeType

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from patchkit.jobs.variables import users_code_behind
from patchkit.models.hooks import is_trusted
from patchkit.models.loading import Model

Hook = Callable[..., object]

# What may stand in a branch: it only picks a value, as in `output[0] if is_tuple else output`.
_PICKING = "LOAD_", "BINARY_SUBSCR", "STORE_FAST", "JUMP_FORWARD", "POP_JUMP_", "NOP", "NOT_TAKEN"


def find_observers(model: Model, run_model: Callable[[], object]) -> list[Hook]:
    """Costs one call of `run_model`, if any hook may be one."""
    tables = [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    candidates = [
        (table, key, hook)
        for table in tables
        for key, hook in table.items()
        if not is_trusted(hook) and all(map(_has_one_way, users_code_behind(hook, model)))
    ]
    if not candidates:
        return []
    only_looked: dict[int, bool] = {}

    def watched(hook: Hook, module: nn.Module, *given: object) -> object:
        before = tree_leaves(given)
        copies = [(own, own.clone()) for own in before if isinstance(own, Tensor)]  # NumPy can write unseen
        with _Writes() as writes:
            returned = hook(module, *given)
        is_same = [*map(id, before)] == [*map(id, tree_leaves(given))] and all(own.equal(copy) for own, copy in copies)
        is_idle = is_same and not writes.seen and (returned is None or returned is given[-1])
        only_looked[id(hook)] = is_idle and only_looked.get(id(hook), True)
        return returned

    try:
        for table, key, hook in candidates:
            table[key] = partial(watched, hook)
        run_model()
    finally:
        for table, key, hook in candidates:
            if key in table:  # a hook may remove itself
                table[key] = hook
    return [hook for *_, hook in candidates if only_looked.get(id(hook))]


def _has_one_way(code: CodeType) -> bool:
    """Whether every call makes the same calls and writes, none of them to an attribute or a shared variable."""
    steps = list(dis.get_instructions(code))
    if code.co_exceptiontable or any(step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF") for step in steps):
        return False
    branches = [(step.offset, step.argval) for step in steps if step.opcode in dis.hasjrel]
    in_branch = (step for step in steps if any(start < step.offset < stop for start, stop in branches))
    returned = (before for before, step in pairwise(steps) if step.opname == "RETURN_VALUE")
    constants = (step for step in steps if step.opname == "RETURN_CONST")
    returns_nothing = all(step.opname.endswith("_CONST") and step.argval is None for step in (*returned, *constants))
    return not branches or (returns_nothing and all(step.opname.startswith(_PICKING) for step in in_branch))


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
