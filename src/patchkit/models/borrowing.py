"""Taking a model for a sweep, and handing it and the process back as they were."""

import random
import threading
from collections.abc import Iterator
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


@contextmanager
def borrowed(model: Model) -> Iterator[None]:
    """Switch off dropout, gradients and compilation."""
    check_whole(model)
    with _TURN:
        modules = [(module, module.training, vars(module).get("forward")) for module in model.modules()]
        weights = [(m._parameters, name, w) for m, *_ in modules for name, w in m._parameters.items() if w is not None]
        trainable = [(owner, name) for owner, name, weight in weights if weight.requires_grad]
        gpus = {weight.device.index for *_, weight in weights if weight.is_cuda}
        try:
            with (
                _generators_kept(gpus),
                _plain_outputs(model),
                quantized_layers_kept(model),
                torch.compiler.set_stance("force_eager"),  # compiled code would not see the hooks
                torch.inference_mode(False),
                torch.no_grad(),
                sdpa_kernel(_ATTENTION_KERNELS),
            ):
                for module, *_ in modules:
                    vars(module)["training"] = False  # `eval()` may also exchange a model's kernels
                for owner, name in trainable:
                    owner[name].requires_grad = False
                yield
        finally:
            for owner, name in trainable:  # by name, because offloading replaces the parameter objects
                with torch.inference_mode(owner[name].is_inference()):
                    owner[name].requires_grad = True
            for module, training, forward in modules:
                vars(module)["training"] = training
                restore(module, forward)  # Ctrl-C can land between placing a hook and arranging its removal


@contextmanager
def _plain_outputs(model: Model) -> Iterator[None]:
    configs = {id(config): vars(config) for config in (model.config, model.config.get_text_config())}.values()
    before = [(config, {key: config[key] for key in _PLAIN_OUTPUTS if key in config}) for config in configs]
    try:
        for config, own in before:
            config.update({key: _PLAIN_OUTPUTS[key] for key in own})
        yield
    finally:
        for config, own in before:
            config.update(own)


@contextmanager
def _generators_kept(gpus: set[int]) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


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


_SETTINGS = "support_avx512bf16_for_cpu", "compute_dtype", "compute_type_is_set"


def rounds_by_batch(model: Model) -> bool:
    """8-bit layers round their input too, but for the columns that hold an outlier anywhere in the call."""
    return bool(_layers(model, "Linear8bitLt"))


def compute_dtypes(model: Model) -> set[torch.dtype]:
    """What 4-bit layers multiply in, whatever the dtype of the model around them."""
    return {vars(layer)["compute_dtype"] for layer in _layers(model, "Linear4bit")} - {None}


@contextmanager
def quantized_layers_kept(model: Model) -> Iterator[None]:
    four_bit = _layers(model, "Linear4bit")
    with ExitStack() as stack:
        for layer in four_bit:
            stack.enter_context(_unpacked(layer))
        for layer in four_bit + _layers(model, "Linear8bitLt"):
            if layer.bias is not None:
                stack.enter_context(_bias_kept(layer))
        yield


def _layers(model: Model, name: str) -> list[nn.Linear]:
    def is_wanted(kind: type) -> bool:
        return kind.__name__ == name and kind.__module__.startswith("bitsandbytes.")

    kinds = {kind for kind in set(map(type, model.modules())) if any(map(is_wanted, kind.__mro__))}
    return [module for module in model.modules() if type(module) in kinds]


@contextmanager
def _unpacked(layer: nn.Linear) -> Iterator[None]:
    """Some processors repack a weight at its first use, for a kernel that has only bfloat16 and no gradient."""
    own, weight = vars(layer), vars(layer.weight)
    settings = {name: own[name] for name in _SETTINGS if name in own}
    data, state = layer.weight.data, weight["quant_state"]
    try:
        own["support_avx512bf16_for_cpu"] = False
        if getattr(state, "packing_format_for_cpu", False):
            from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse as unpack

            plain = copy(state)
            plain.original_nested = False  # or the scales would be quantized once more
            plain.absmax = state.absmax.T.flatten().float()
            layer.weight.data, weight["quant_state"] = unpack(data, plain)
        yield
    finally:
        own.update(settings)
        layer.weight.data = data
        weight["quant_state"] = state


@contextmanager
def _bias_kept(layer: nn.Linear) -> Iterator[None]:
    """Each call casts the bias for good, so one in half precision would round it for all that follow."""
    data = layer.bias.data

    def put_back(inputs: Tensor) -> Tensor:
        layer.bias.data = data
        return inputs

    try:
        with hooked(layer, "input", put_back):
            yield
    finally:
        layer.bias.data = data
