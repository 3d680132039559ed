"""Float32 arithmetic on half-precision weights: the split product, experts, and how much Python it takes."""

import copy
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
from tiny import STR, TASK, gap, sweep
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import patchkit as pk
from patchkit.models.hooks import shadowed
from patchkit.runtime import arithmetic, kernels
from patchkit.runtime.arithmetic import Arithmetic, block_kernels
from patchkit.runtime.engine import Engine

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
SIMPLE = "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2", "granite"


def widened():
    return Arithmetic(tiny.DEVICE, torch.bfloat16, widened=True).in_effect()


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(tiny.DEVICE)


def errors(found, expected):
    """For each row, as a share of its norm."""
    return (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.fixture
def products(monkeypatch):
    """The split product's calls. It is timed as faster, and a CPU gets a stand-in for `out_dtype`."""
    calls, mm = [], torch.mm

    def stand_in(left, right, out_dtype):
        assert left.dtype == right.dtype != out_dtype == torch.float32
        calls.append(right)
        return mm(left, right, out_dtype=out_dtype) if left.is_cuda else mm(left.float(), right.float())

    monkeypatch.setattr(torch, "mm", stand_in)
    monkeypatch.setattr(kernels, "_winners", {})
    monkeypatch.setattr(kernels, "_SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(kernels, "_seconds", lambda call: 1 if call.func is kernels._split else 2)
    return calls


@HALVES
@pytest.mark.parametrize("slice_size", [2**21, 200])
def test_the_split_product_holds_for_rows_of_any_size(products, monkeypatch, dtype, slice_size):
    monkeypatch.setattr(kernels, "_slice_size", lambda _: slice_size)
    weight = (normal(48, 64, seed=1) / 1000).to(dtype)
    rows = normal(9, 64) * torch.tensor([1e-30, 1e-12, 1e-6, 1, 1e5, 1e12, 1e30, 1, 1], device=tiny.DEVICE)[:, None]
    rows[-2, 0] = torch.finfo(torch.float32).max  # which rounds to infinity even in bfloat16
    rows[-1, 1], weight[:, 1] = 1e6, 0  # a massive activation that the layer ignores
    found = kernels.linear(rows, weight, None)
    assert products and found.dtype == torch.float32
    assert errors(found, rows.double() @ weight.double().T).max() < (1e-5 if dtype == torch.bfloat16 else 1e-6)


@HALVES
def test_rows_that_are_zero_or_not_finite_give_what_float32_gives(products, dtype):
    weight, bias, rows = normal(48, 64, seed=1).to(dtype), normal(48, seed=2).to(dtype), normal(6, 64)
    rows[0], rows[1] = 0, 1e-44
    rows[2:5, 3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    expected = nn.functional.linear(rows.double(), weight.double(), bias.double())
    found = kernels.linear(rows, weight, bias)
    assert products and found[:2].equal(bias.float().expand(2, -1))
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-4, equal_nan=True)
    assert kernels.linear(rows[:0], weight, bias).shape == (0, 48)


@HALVES
@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
def test_layers_split_in_both_directions_and_copy_no_weight(products, dtype, kind):
    layer = kind(64, 64).to(tiny.DEVICE, dtype).requires_grad_(False)
    layer.bias.copy_(normal(64, seed=1))
    gradient = 1e-9 * normal(2, 5, 64, seed=2)  # all of it below float16's range

    def both_ways(layer, rows, context):
        with context:
            outputs = layer(rows.requires_grad_()).mul_(2)
        return outputs.detach(), torch.autograd.grad(outputs, rows, gradient.to(rows.dtype))[0]

    expected = both_ways(copy.deepcopy(layer).double(), normal(2, 5, 64).double(), nullcontext())
    both_ways(layer, normal(2, 5, 64), widened())
    products.clear()
    for found, exact in zip(both_ways(layer, normal(2, 5, 64), widened()), expected, strict=True):
        assert errors(found, exact).max() < 1e-5
    assert [weight.data_ptr() for weight in products] == [layer.weight.data_ptr()] * 2


@HALVES
@pytest.mark.parametrize("fault", [None, "long sums", "slower", "missing", "no low half", "rounded output"])
def test_the_timer_takes_the_split_only_if_it_runs_is_faster_and_is_right(products, monkeypatch, dtype, fault):
    mm = torch.mm

    def faulty(left, right, out_dtype):
        if fault == "missing":
            raise NotImplementedError
        outputs = mm(left, right, out_dtype)
        if fault == "no low half":
            outputs[len(left) // 2 :] = 0
        if fault == "long sums":  # which a GPU may round towards zero at each step
            outputs *= 1 - 2e-5
        return (outputs / 2**15).to(dtype).float() * 2**15 if fault == "rounded output" else outputs

    monkeypatch.setattr(torch, "mm", faulty)
    if fault == "slower":
        monkeypatch.setattr(kernels, "_seconds", lambda _: 1)
    arguments = normal(20, 1024), normal(32, 1024, seed=1).to(dtype), None
    kernels.linear(*arguments)
    products.clear()
    found = kernels.linear(*arguments)
    assert bool(products) == (fault in (None, "long sums"))
    assert errors(found, arguments[0].double() @ arguments[1].double().T).max() < 3e-5


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float16)])
@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_split_sweep_passes_the_audit_and_equals_float64(products, family, dtype, method):
    half = tiny.shared(family, dtype=dtype)
    arguments = TASK, STR, gap, pk.SingleLayer("head")
    found = sweep(half, *arguments, method=method, precision="float32")
    assert half.lm_head.weight.data_ptr() in {weight.data_ptr() for weight in products}
    expected = sweep(copy.deepcopy(half).double(), *arguments, method=method)
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=2e-4, rtol=1e-4)


class LargestFloat32(TorchDispatchMode):
    """The most elements that any float32 tensor has had."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "fallback"])
@pytest.mark.parametrize("slice_size", [2**10, 2**13])
def test_experts_are_widened_a_slice_at_a_time(monkeypatch, family, implementation, slice_size):
    """A slice is a quarter of one expert's first weight, or two of them."""
    monkeypatch.setattr(kernels, "_slice_size", lambda _: slice_size)
    model = tiny.build(family, dtype=torch.bfloat16, intermediate_size=64, num_local_experts=8)
    half = model.model.layers[0].mlp.experts.requires_grad_(False)
    full = copy.deepcopy(half).float()
    full.config._experts_implementation = "eager"
    half.config._experts_implementation = implementation.replace("fallback", "grouped_mm")
    if implementation == "fallback":
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    rows, shares = normal(3, 32).requires_grad_(), normal(3, 2, seed=1)
    chosen = torch.tensor([[1, 7], [4, 1], [2, 5]], device=tiny.DEVICE)
    kept = []
    with LargestFloat32() as largest:
        with widened(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            found = half(rows, chosen, shares)
        (gradient,) = torch.autograd.grad(found.square().sum(), rows)
    assert largest.elements <= slice_size < half.down_proj.numel()
    assert max(tensor.numel() for tensor in kept) < half.down_proj[0].numel(), "no copy is kept for the gradient"
    expected = full(rows, chosen, shares)
    assert errors(found, expected.double()).max() < 1e-5
    assert errors(gradient, torch.autograd.grad(expected.square().sum(), rows)[0].double()).max() < 1e-5


@pytest.fixture
def watched(monkeypatch):
    """The operations that went through Python to be widened."""
    calls, widen = [], arithmetic._Widening.__torch_function__
    monkeypatch.setattr(arithmetic._Widening, "__torch_function__", lambda *a: calls.append(a[1]) or widen(*a))
    return calls


@pytest.mark.parametrize("family", SIMPLE)
@pytest.mark.parametrize("attention", [None, "eager"])
def test_simple_blocks_give_the_same_bits_without_python_for_each_operation(watched, family, attention):
    model = tiny.build(family, attention, torch.bfloat16).eval()
    ids = torch.arange(12, device=tiny.DEVICE).view(2, 6)
    with torch.no_grad(), widened():
        expected = model(ids, use_cache=False).logits
        watched.clear()
        with shadowed(block_kernels(model)):
            found = model(ids, use_cache=False).logits
    assert found.dtype == torch.float32 and found.equal(expected)
    assert watched.count(nn.functional.linear) == 1, "the unembedding"


def test_a_sweep_leaves_python_out_of_simple_blocks_but_its_audit_does_not(watched, monkeypatch):
    run, mlps = Engine.run, Counter()

    def counted(engine, *arguments):
        watched.clear()
        outputs = run(engine, *arguments)
        mlps[engine.tier.name] += watched.count(nn.functional.silu)
        return outputs

    monkeypatch.setattr(Engine, "run", counted)
    sweep(tiny.shared("llama", dtype=torch.bfloat16), TASK, STR, gap, pk.SingleLayer("head"), precision="float32")
    assert mlps.pop("stream") == 0 < mlps.total()


@pytest.mark.parametrize("site", ["mlp_out", "head"])
def test_a_patchs_function_is_widened_inside_a_simple_block(site):
    half = tiny.shared("mistral", dtype=torch.bfloat16)
    width = 32 if site == "mlp_out" else 12
    weight = normal(width, width).bfloat16() / 4

    def effects(model, weight):
        patcher = pk.SingleLayer(site, value=lambda current, _: current.to(weight.dtype) @ (weight + 0.01))
        return sweep(model, TASK, STR, gap, patcher, precision="float32").per_example

    expected = effects(copy.deepcopy(half).float(), weight.float())
    np.testing.assert_allclose(effects(half, weight), expected, atol=2e-4, rtol=1e-4)


def test_a_block_with_anything_unknown_in_it_is_not_simple():
    model = tiny.build("llama", dtype=torch.bfloat16, num_hidden_layers=5)
    blocks = model.model.layers
    blocks[0].mlp.register_forward_hook(lambda *_: None)
    blocks[1].mlp.act_fn = nn.PReLU()
    blocks[2].input_layernorm = nn.LayerNorm(32)
    blocks[3].mlp.forward = blocks[3].mlp.forward
    assert list(block_kernels(model)) == [blocks[4]]
    model.config._attn_implementation = "flash_attention_2"
    assert not block_kernels(model)


def test_grouped_keys_are_repeated_for_a_widened_pass_off_the_cpu():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                seen.append(([own.shape[1] for own in args], kwargs["enable_gqa"]))
            return func(*args, **(kwargs or {}))

    query, key = (torch.zeros(1, heads, 5, 8, device="meta") for heads in (4, 2))
    with Watching(), Arithmetic("cpu", torch.bfloat16, widened=True).in_effect():
        torch.nn.functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    assert seen == [([4, 4, 4], False)]
