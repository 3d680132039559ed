"""Counting what a sweep makes a device do: tokens, passes, operations, copies and waits."""

import sys
from collections import Counter

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from patchkit.models import hooks

hooks._TRUSTED.add(__name__)  # these hooks only count, and must not make the engine wary

_CHECKS = "runtime/audit.py", "models/inspection.py", "jobs/identity.py", "jobs/resumption.py"


def _is_checking():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(_CHECKS):
        frame = frame.f_back
    return frame is not None


class Tokens:
    """Tokens through each block of a Llama, apart from the audit's. `watch(total)` may raise."""

    def __init__(self, model):
        self.layers = len(model.model.layers)
        self.counts, self.sizes, self.watch = Counter(), [], lambda total: None
        for layer, block in enumerate(model.model.layers):
            for name, module in ("attention", block.self_attn.q_proj), ("mlp", block.mlp.up_proj):
                module.register_forward_pre_hook(lambda _, args, key=(name, layer): self._add(key, args[0]))

    def _add(self, key, values):
        if not _is_checking():
            self.counts[key] += values[..., 0].numel()
            if key == ("attention", self.layers - 1):
                self.sizes.append(values[..., 0].numel())
                self.watch(self.counts[key])

    def __call__(self, name="attention"):
        return [self.counts[name, layer] for layer in range(self.layers)]

    def of(self, call, limit=np.inf):
        """A call's value and its tokens through the last block. After `limit` of them, Ctrl-C is pressed."""

        def interrupt(total):
            if total > limit:
                raise KeyboardInterrupt

        self.counts.clear()
        self.watch = interrupt
        return call(), self()[-1]


def passes(model, call):
    calls = []
    with model.register_forward_pre_hook(lambda *_: calls.append(1)):
        call()
    return len(calls)


class Traffic(TorchFunctionMode):
    """What on a GPU would be a copy to the device, or a wait for it."""

    _WAITS = frozenset(
        {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "nonzero"}
    )

    def __init__(self, audit=True):
        self.audit, self.copies, self.waits = audit, 0, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.audit or not _is_checking():
            self.waits += name in self._WAITS
            self.copies += "non_blocking" in kwargs or func in (torch.tensor, torch.as_tensor)
        return func(*args, **kwargs)
