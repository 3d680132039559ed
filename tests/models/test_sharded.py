"""A model that is split among processes is refused. This process stands for one of two."""

import pytest
import tiny
import torch
from tiny import LD, STR, TASK, sweep
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import patchkit as pk


@pytest.fixture
def mesh():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh(tiny.DEVICE, (2,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("site", ["head", "neuron", "resid_pre"])
def test_tensor_parallelism_is_refused(model, mesh, site):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    for block in model.model.layers:
        parallelize_module(block, mesh, plan)
    with pytest.raises(pk.PatchkitError, match=r"layers\.0\.self_attn\.q_proj is split .* tensor or expert parallel"):
        sweep(model, TASK, STR, LD, pk.SingleLayer(site))


def test_tensor_parallelism_on_plain_tensors_is_refused(model):
    model._tp_size = 2  # all that some releases of transformers leave to tell by
    with pytest.raises(pk.PatchkitError, match="tensor parallelism"):
        pk.activations(model, TASK, "head", tokenizer=tiny.tokenizer())


def test_fsdp_is_refused(model, mesh):
    fully_shard(model.model.layers[1], mesh=mesh)
    with pytest.raises(pk.PatchkitError, match=r"layers\.1 is split .* FSDP"):
        sweep(model, TASK, STR, LD)
