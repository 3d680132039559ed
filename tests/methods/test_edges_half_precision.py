"""Edges of half-precision models whose projections must be asked for their matrices."""

import copy

import numpy as np
import pytest
import tiny
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from tiny import EXAMPLES, STR, edges, faithfulness, gap

import patchkit as pk

TASK, RAW = pk.Task(EXAMPLES[:1]), pk.LogitDifference(None)


def with_lora(dtype):
    """And the same weights as plain matrices in float32."""
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    model = get_peft_model(tiny.build("qwen2", dtype=dtype), config)
    return model, copy.deepcopy(model).float().merge_and_unload()


def offloaded(dtype):
    model = tiny.build("llama", dtype=dtype)
    plain = copy.deepcopy(model).float()
    return cpu_offload(model, execution_device=model.device), plain


@pytest.mark.parametrize(("build", "dtype"), [(with_lora, torch.bfloat16), (offloaded, torch.float16)])
def test_edges_equal_those_of_plain_weights(build, dtype):
    model, plain = build(dtype)
    for method in "exact", "integrated":
        options = {"method": method, "receivers": ["a1.h2", "m2", "logits"]}
        expected = edges(plain, TASK, STR, RAW, **options).effect
        for precision, share in ("float32", 1e-4), ("model", 0.1):
            found = edges(model, TASK, STR, RAW, precision=precision, **options).effect
            np.testing.assert_allclose(found, expected, atol=share * np.abs(expected).max())
    circuit = edges(plain, TASK, STR, RAW).circuit(40)
    expected = faithfulness(plain, TASK, STR, gap, circuit).effect
    assert faithfulness(model, TASK, STR, gap, circuit, precision="float32").effect == pytest.approx(expected, abs=1e-4)
