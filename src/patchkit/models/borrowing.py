"""Taking a model for a sweep, quantized layers and all, and handing it and the process back as they were."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from patchkit.errors import PatchkitError
from patchkit.models.hooks import hooked, restore
from patchkit.models.loading import Model

# Hooks, generators and torch's switches are shared by all threads, so sweeps take turns.
_TURN = threading.RLock()
# cuDNN's attention builds a plan for every new shape, which takes far longer than the pass.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Outputs that a sweep does not read, and that a pass with skipped layers could not give.
_PLAIN_OUTPUTS = {"return_dict": True, "output_router_logits": False, "output_hidden_states": False}
# What a 4-bit layer of bitsandbytes changes in itself as it runs.
_FOUR_BIT_SETTINGS = "support_avx512bf16_for_cpu", "compute_dtype", "compute_type_is_set"


@contextmanager
def borrowed(model: Model) -> Iterator[None]:
    """Switch off dropout, gradients and compilation."""
    _check_whole(model)
    with _TURN, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        for config in model.config, model.config.get_text_config():
            own = _keep(config, _PLAIN_OUTPUTS, stack)
            vars(config).update({key: _PLAIN_OUTPUTS[key] for key in own})
        for layer in _quantized_layers(model, "Linear4bit"):
            _unpack(layer, stack)
        for layer in _quantized_layers(model, "Linear4bit", "Linear8bitLt"):
            if layer.bias is not None:
                _keep_bias(layer, stack)
        with (
            torch.compiler.set_stance("force_eager"),  # compiled code would not see the hooks
            torch.inference_mode(False),
            torch.no_grad(),
            sdpa_kernel(_ATTENTION_KERNELS),
            _frozen(model),
        ):
            yield


def _keep(owner: object, names: Iterable[str], stack: ExitStack) -> dict[str, object]:
    """Those of these attributes that it has. They are put back when `stack` closes."""
    own = {name: vars(owner)[name] for name in names if name in vars(owner)}
    stack.callback(vars(owner).update, own)
    return own


@contextmanager
def _frozen(model: Model) -> Iterator[None]:
    """With no module in training mode, and no weight that takes a gradient."""
    modules = [(module, module.training, vars(module).get("forward")) for module in model.modules()]
    # By name, because offloading replaces the parameter objects.
    trainable = [
        (module._parameters, name)
        for module, *_ in modules
        for name, weight in module._parameters.items()
        if weight is not None and weight.requires_grad
    ]
    try:
        for module, *_ in modules:
            vars(module)["training"] = False  # `eval()` may also exchange a model's kernels
        for owner, name in trainable:
            owner[name].requires_grad = False
        yield
    finally:
        for owner, name in trainable:
            with torch.inference_mode(owner[name].is_inference()):
                owner[name].requires_grad = True
        for module, training, forward in modules:
            vars(module)["training"] = training
            restore(module, forward)  # Ctrl-C can land between placing a hook and arranging its removal


def _check_whole(model: Model) -> None:
    """A process would take its part of a layer for the whole, and wait for others that make other passes."""
    for name, module in model.named_modules():
        if cause := _split_by(module):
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


def rounds_by_batch(model: Model) -> bool:
    """8-bit layers round their input too, but for the columns that hold an outlier anywhere in the call."""
    return bool(_quantized_layers(model, "Linear8bitLt"))


def compute_dtypes(model: Model) -> set[torch.dtype]:
    """What 4-bit layers multiply in, whatever the dtype of the model around them."""
    return {vars(layer)["compute_dtype"] for layer in _quantized_layers(model, "Linear4bit")} - {None}


def _quantized_layers(model: Model, *names: str) -> list[nn.Linear]:
    """Those of bitsandbytes' classes with these names, or of their subclasses."""
    kinds = {
        kind
        for kind in set(map(type, model.modules()))
        for base in kind.__mro__
        if base.__name__ in names and base.__module__.startswith("bitsandbytes.")
    }
    return [module for module in model.modules() if type(module) in kinds]


def _unpack(layer: nn.Linear, stack: ExitStack) -> None:
    """Some processors repack a weight at its first use, for a kernel that has only bfloat16 and no gradient."""
    weight = vars(layer.weight)
    state = weight["quant_state"]
    data = layer.weight.data
    stack.callback(weight.update, quant_state=state)
    stack.callback(lambda: setattr(layer.weight, "data", data))
    _keep(layer, _FOUR_BIT_SETTINGS, stack)
    vars(layer)["support_avx512bf16_for_cpu"] = False
    if getattr(state, "packing_format_for_cpu", False):
        from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse as unpack

        plain = copy(state)
        plain.original_nested = False  # or the scales would be quantized once more
        plain.absmax = state.absmax.T.flatten().float()
        layer.weight.data, weight["quant_state"] = unpack(data, plain)


def _keep_bias(layer: nn.Linear, stack: ExitStack) -> None:
    """Each call casts the bias for good, so one in half precision would round it for all that follow."""
    data = layer.bias.data

    def put_back(inputs: Tensor) -> Tensor:
        layer.bias.data = data
        return inputs

    stack.callback(put_back, data)
    stack.enter_context(hooked(layer, "input", put_back))
