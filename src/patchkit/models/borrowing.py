"""Taking a model for a sweep, and handing it and the process back as they were."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from patchkit.models.hooks import keep_attributes, restore
from patchkit.models.loading import Model
from patchkit.models.quantization import keep_layers_as_they_are
from patchkit.models.sharding import check_sharding, prepare_for_gradients

# Hooks, generators and torch's switches are shared by all threads, so sweeps take turns.
_TURN = threading.RLock()
# cuDNN's attention builds a plan for every new shape, which takes far longer than the pass.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Outputs that a sweep does not read, and that a pass with skipped layers could not give.
_PLAIN_OUTPUTS = {"return_dict": True, "output_router_logits": False, "output_hidden_states": False}


@contextmanager
def borrowed(model: Model) -> Iterator[None]:
    """Switch off dropout, gradients and compilation."""
    check_sharding(model)
    with _TURN, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        for config in model.config, model.config.get_text_config():
            own = keep_attributes(config, _PLAIN_OUTPUTS, stack)
            vars(config).update({key: _PLAIN_OUTPUTS[key] for key in own})
        keep_layers_as_they_are(model, stack)
        prepare_for_gradients(model, stack)
        with (
            torch.compiler.set_stance("force_eager"),  # compiled code would not see the hooks
            torch.inference_mode(False),
            torch.no_grad(),
            sdpa_kernel(_ATTENTION_KERNELS),
            _frozen(model),
        ):
            yield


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
