"""Refusing a model of which each process holds only a part."""

from torch import nn

from patchkit.errors import PatchkitError
from patchkit.models.loading import Model


def check_whole(model: Model) -> None:
    """A process would take its part of a layer for the whole, and wait for others that make other passes."""
    for name, module in model.named_modules():
        if (cause := _split_by(module)) is not None:
            raise PatchkitError(
                f"{name or 'The model'} is split among processes by {cause}, so each sees only a part of its weights "
                'and activations. Load it whole: device_map="auto" spreads its layers over the GPUs of one process, '
                "and distributed=True shares a sweep among processes that each hold a copy."
            )


def _split_by(module: nn.Module) -> str | None:
    own = vars(module)
    if any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in type(module).__mro__):
        return "FSDP"
    if (own.get("_tp_size") or 1) > 1:
        return "tensor parallelism (tp_plan=)"
    if "_pp_stage" in own:
        return "pipeline parallelism"
    for weight in module.parameters(recurse=False):
        if hasattr(weight, "device_mesh"):
            return "tensor or expert parallelism (its weights are DTensors)"
        if hasattr(weight, "ds_id"):
            return "DeepSpeed's ZeRO-3"
    return None
