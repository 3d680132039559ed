"""Taking a model for a sweep, and handing it and the process back as they were."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from patchkit.models.hooks import restore
from patchkit.models.loading import Model
from patchkit.models.quantized import quantized_layers_kept
from patchkit.models.sharding import check_whole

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
