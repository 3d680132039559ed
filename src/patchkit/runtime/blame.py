"""Whose doing an exception in a pass is. Only the model's own code can reject a shortcut."""

from traceback import walk_tb
from types import FrameType

from torch import nn

# These do what a module asked for in its place, so an error in them is that module's.
_STAND_INS = "patchkit.runtime.kernels", "patchkit.runtime.arithmetic", "patchkit.models.hooks"
# These hand over to the model. Anything else that patchkit calls is its own, or a function of a patch.
_CALLERS = [f"patchkit.runtime.{name}" for name in ("forward", "attention", "step_attention", "engine")]


def is_rejection(error: Exception) -> bool:
    """Whether the model or a hook raised it over what it was given."""
    if isinstance(error, OSError | MemoryError):
        return False
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if _module(frame) not in _STAND_INS]
    ours = max(depth for depth, frame in enumerate(frames) if _module(frame).startswith("patchkit."))
    return _module(frames[ours]) in _CALLERS and any(map(_is_models, frames[ours + 1 :]))


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_models(frame: FrameType) -> bool:
    return isinstance(frame.f_locals.get("self"), nn.Module) or _module(frame).startswith("transformers.")
