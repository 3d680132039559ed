"""The user's model: its mode, hooks, precision and placement, and that it is left as it was found."""

import gc
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import psutil
import pytest
import reference
import tiny
import torch
from shrink import tiny_model
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, gap, sweep

import patchkit as pk
from patchkit.runtime import device


def state(model):
    modules = [
        (m.training, vars(m).get("forward"), dict(m._forward_hooks), dict(m._forward_pre_hooks))
        for m in model.modules()
    ]
    weights = [(w.requires_grad, w.grad, float(w.detach().sum())) for w in model.parameters()]
    return modules, weights, model.config._attn_implementation, torch.get_rng_state().tolist(), torch.is_grad_enabled()


def test_dropout_is_off_and_modes_come_back():
    model = tiny.build("gpt2", resid_pdrop=0.5).train()
    model.transformer.h[1].eval().requires_grad_(False)
    before = state(model)
    result = sweep(model, TASK, STR, answer)
    assert state(model) == before
    expected = [reference.patch(model, example, [("mlp_out", 1, "last", None)])[0] for example in EXAMPLES]
    np.testing.assert_allclose(result.per_example[:, 1], expected, atol=1e-4)


@pytest.mark.parametrize(("error", "method"), [(KeyboardInterrupt, "exact"), (SystemExit, "attribution")])
def test_an_interruption_anywhere_leaves_nothing(model, error, method):
    calls = {"made": 0, "fatal": None}

    def interrupt(*_):
        calls["made"] += 1
        if calls["made"] == calls["fatal"]:
            raise error

    model.model.layers[1].input_layernorm.register_forward_hook(interrupt)
    before = state(model)
    arguments = model, TASK, GN, LD, pk.SingleLayer("pattern", "all")
    sweep(*arguments, method=method)
    for fatal in range(1, calls["made"] + 1, 2):
        calls.update(made=0, fatal=fatal)
        with pytest.raises(error):
            sweep(*arguments, method=method)
        assert state(model) == before


def test_a_corruption_that_uses_the_global_generator_is_repeatable(model):
    def careless(prompt, rng):
        return prompt.embeddings + torch.randn_like(prompt.embeddings)

    before = state(model)
    first = sweep(model, TASK, careless, answer)
    assert state(model) == before
    torch.rand(1)
    np.testing.assert_allclose(
        sweep(model, pk.Task(EXAMPLES[::-1]), careless, answer).per_example[::-1], first.per_example, atol=1e-4
    )


def steer(tensor):
    return tensor * 1.5 + torch.linspace(-1, 1, tensor.shape[-1], device=tensor.device)


def wrap_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: steer(forward(*args, **kwargs))


def steer_position(index):
    def hook(_, __, output):
        output = output.clone()
        if output.shape[1] > index:
            output[:, index] = steer(output[:, index])
        return output

    return hook


def steer_first_row(_, __, output):
    output[0] = steer(output[0])


def steer_prompts_only(_, __, output):
    return steer(output) if output.shape[1] > 1 else output


def steer_one_row_only(_, __, output):
    return steer(output.view(1, *output.shape[1:]))


TOKENWISE = {
    "block output": lambda m: m.model.layers[0].register_forward_hook(lambda _, __, out: steer(out)),
    "last block output": lambda m: m.model.layers[2].register_forward_hook(lambda _, __, out: steer(out)),
    "in place": lambda m: m.model.layers[0].register_forward_hook(lambda _, __, out: out.mul_(1.5)),
    "block input": lambda m: m.model.layers[1].register_forward_pre_hook(lambda _, args: (steer(args[0]),)),
    "mlp": lambda m: m.model.layers[0].mlp.register_forward_hook(lambda _, __, out: steer(out)),
    "projection": lambda m: m.model.layers[2].mlp.up_proj.register_forward_hook(lambda _, __, out: steer(out)),
    "embedding": lambda m: m.model.embed_tokens.register_forward_hook(lambda _, __, out: steer(out)),
    "unembedding": lambda m: m.lm_head.register_forward_hook(lambda _, __, out: steer(out)),
    "unembedding input": lambda m: m.lm_head.register_forward_pre_hook(lambda _, args: (steer(args[0]),)),
    "wrapped block": lambda m: wrap_forward(m.model.layers[0]),
    "wrapped projection": lambda m: wrap_forward(m.model.layers[1].mlp.up_proj),
    "wrapped unembedding": lambda m: wrap_forward(m.lm_head),
}
POSITIONAL = {
    "first row": lambda m: m.model.layers[0].register_forward_hook(steer_first_row),
    "one row only": lambda m: m.model.layers[0].register_forward_hook(steer_one_row_only),
    "prompts only": lambda m: m.model.layers[0].register_forward_hook(steer_prompts_only),
    "last position": lambda m: m.model.layers[0].register_forward_hook(steer_position(-1)),
    "third position": lambda m: m.model.layers[1].register_forward_hook(steer_position(2)),
    "last mlp position": lambda m: m.model.layers[2].mlp.act_fn.register_forward_hook(steer_position(-1)),
}


@pytest.mark.parametrize("site", ["mlp_out", "attn_out", "resid_post"])
@pytest.mark.parametrize("hook", [*TOKENWISE, *POSITIONAL])
@pytest.mark.parametrize("examples", [EXAMPLES[1:4:2], EXAMPLES[:1] * 2], ids=["ragged", "one token"])
def test_the_users_own_hook_counts_once(model, hook, site, examples):
    (TOKENWISE | POSITIONAL)[hook](model)
    before = state(model)
    result = sweep(model, pk.Task(examples), STR, gap, pk.SingleLayer(site), may_fall_back=hook in POSITIONAL)
    assert state(model) == before
    expected = [
        [np.subtract(*reference.patch(model, e, [(site, n, "last", None)])) for n in range(3)] for e in examples
    ]
    np.testing.assert_allclose(result.per_example, expected, atol=1e-4)
    assert hook in POSITIONAL or result.info["tier"] == "stream"


@pytest.mark.parametrize("site", ["mlp_out", "pattern"])
def test_a_random_hook_is_refused(model, site):
    model.model.layers[0].register_forward_hook(lambda _, __, out: out + torch.randn_like(out))
    with pytest.raises(pk.PatchkitError, match=r"differs from run to run.*model\.layers\.0"):
        sweep(model, TASK, STR, LD, pk.SingleLayer(site))


def test_a_site_whose_hook_never_fires_is_refused():
    model = tiny.build("bloom", pretraining_tp=2, slow_but_exact=True)
    with pytest.raises(pk.PatchkitError, match="no site 'mlp_out'"):
        sweep(model, TASK, STR, LD)
    model = tiny.build("llama")
    attention = model.model.layers[1].self_attn
    attention.forward = lambda hidden_states, **_: (attention.o_proj(attention.q_proj(hidden_states)), None)
    with pytest.raises(pk.PatchkitError, match="never reached the site 'pattern' of layer 1"):
        sweep(model, TASK, STR, LD, pk.SingleLayer("pattern"))


class Quantized(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale, self.bias = float(linear.weight.detach().abs().max()) / 127, linear.bias
        self.weight = torch.nn.Parameter((linear.weight.detach() / self.scale).round().to(torch.int8), False)

    def forward(self, inputs):
        return torch.nn.functional.linear(inputs, self.weight.to(inputs.dtype) * self.scale, self.bias)


def test_quantized_weights(model):
    for block in model.model.layers:
        block.mlp.down_proj = Quantized(block.mlp.down_proj)
    model.lm_head = Quantized(model.lm_head)
    result = sweep(model, TASK, STR, gap, pk.SingleLayer("neuron", layers=[1]))
    expected = [np.subtract(*reference.patch(model, example, [("neuron", 1, "last", 5)])) for example in EXAMPLES]
    np.testing.assert_allclose(result.per_example[:, 0, 5], expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gptj"])
def test_half_precision(family, dtype):
    def gain(clean, corrupted, patched):
        assert patched.logprob.dtype == patched.logit_diff.dtype == torch.float32
        return patched.logprob - corrupted.logprob

    patcher = pk.SingleLayer("mlp_out", [0, "last"])
    half = sweep(model := tiny.build(family, dtype=dtype), TASK, STR, gain, patcher, precision="model")
    assert half.info["tier"] == tiny.fastest_tier(model)
    assert 0 <= half.info["rounding_error"] < 0.1
    assert (half.per_example[..., 0] == 0).all(), "before the corruption a patch restores the run's own activation"
    full = sweep(tiny.shared(family), TASK, STR, gain, patcher)
    np.testing.assert_allclose(half.effect, full.effect, atol=30 * torch.finfo(dtype).eps)


def test_overflow_is_refused():
    with pytest.raises(pk.PatchkitError, match=r"Example .*NaN or infinity in the corrupted run"):
        sweep(tiny.build("opt-post_norm", dtype=torch.float16), TASK, lambda p, _: p.embeddings.sign() * 6e4, LD)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_twenty_sweeps_hold_on_to_nothing(model, method):
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    with torch.enable_grad():
        results = [sweep(model, TASK, GN, LD, method=method)]
        before = live_tensors()
        results += [sweep(model, TASK, GN, LD, method=method) for _ in range(20)]
    assert live_tensors() <= before


def test_inference_mode_and_compiled_wrappers(model):
    expected = sweep(model, TASK, STR, LD, method="attribution").effect
    with torch.inference_mode():
        np.testing.assert_array_equal(sweep(model, TASK, STR, LD, method="attribution").effect, expected)
    compiled = torch.compile(model, backend="eager")
    np.testing.assert_array_equal(sweep(compiled, TASK, STR, LD, method="attribution").effect, expected)


@pytest.fixture
def saved(tmp_path):
    tiny.build("llama", dtype=torch.bfloat16, num_hidden_layers=4).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def offloaded(folder, on_disk):
    parts = [
        "model.embed_tokens",
        "model.rotary_emb",
        "model.norm",
        "lm_head",
        *(f"model.layers.{n}" for n in range(4)),
    ]
    device_map = {part: "disk" if part in on_disk else {"cpu": "cpu", "cuda": 0}[tiny.DEVICE] for part in parts}
    return pk.load(folder, device_map=device_map, offload_folder=folder.parent / "offload")


def test_load_gives_float32_unless_told(saved):
    assert pk.load(saved).dtype == torch.float32
    assert pk.load(saved, dtype="bfloat16").dtype == torch.bfloat16


@pytest.mark.parametrize("also", [[], ["model.embed_tokens", "lm_head"]])
@pytest.mark.parametrize(("site", "method"), [("mlp_out", "exact"), ("head", "exact"), ("q", "attribution")])
def test_half_the_layers_on_disk(saved, also, site, method, tmp_path):
    model = offloaded(saved, ["model.layers.0", "model.layers.2", *also])
    arguments = TASK, GN, LD, pk.SingleLayer(site, "all")
    found = pk.patch_sweep(model, *arguments, method=method, checkpoint=tmp_path / "checkpoint")
    assert found.info["tier"] == "stream"
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    expected = pk.patch_sweep(pk.load(saved), *arguments, method=method)
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=1e-4)


def test_a_skipped_layers_weights_are_not_fetched(saved, monkeypatch):
    from accelerate.utils import OffloadedWeightsLoader

    fetched, fetch = [], OffloadedWeightsLoader.__getitem__
    monkeypatch.setattr(
        OffloadedWeightsLoader, "__getitem__", lambda self, key: fetched.append(key) or fetch(self, key)
    )
    model = offloaded(saved, ["model.layers.0", "model.layers.3"])
    counts = []
    for layers in ([2], [1, 2, 3]):
        fetched.clear()
        sweep(model, pk.Task(EXAMPLES[:1]), STR, LD, pk.SingleLayer("head", layers=layers), max_tokens=1)
        counts.append([fetched.count(f"model.layers.{n}.mlp.up_proj.weight") for n in (0, 3)])
    assert counts[1][1] >= counts[0][1] + 8
    assert counts[1][0] <= counts[0][0] + 2  # the audit reruns an early and a late cell, which were the same one


@pytest.mark.slow
def test_importing_loads_and_changes_nothing():
    script = """
import logging, os, random, sys, warnings
import numpy, torch
def state():
    return (torch.get_rng_state().tolist(), random.getstate(), torch.is_grad_enabled(), torch.get_num_threads(),
            torch.get_default_dtype(), dict(os.environ), list(warnings.filters), list(logging.root.handlers))
before = state()
import patchkit
assert state() == before
assert not {"matplotlib", "pandas", "xarray", "sklearn", "datasets", "transformers", "IPython"} & set(sys.modules)
patchkit.Task.from_template("{a} is", "{b}", [{"a": "x", "b": "y"}], key="a")
assert not {"pandas", "datasets"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("hooked", ["before", "after"])
def test_a_model_with_a_hook_that_refers_to_it_is_freed(hooked):
    model = tiny.build("llama")
    if hooked == "after":
        sweep(model, TASK, STR, LD)
    model.model.layers[0].register_forward_hook(lambda *_, held=model: None)
    if hooked == "before":
        sweep(model, TASK, STR, LD)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_the_attention_of_configs_inside_is_kept():
    model = tiny_model("phi4_multimodal").to(tiny.DEVICE)
    model.config._attn_implementation = {"": "sdpa", "vision_config": "eager", "audio_config": "flex_attention"}
    sweep(model, TASK, STR, LD, pk.SingleLayer("pattern"))
    configs = model.config, model.config.vision_config, model.config.audio_config
    assert [config._attn_implementation for config in configs] == ["sdpa", "eager", "flex_attention"]


@pytest.mark.parametrize(("own", "afterwards"), [("none", "ieee"), ("tf32", "tf32")])
def test_products_inherit_their_precision_only_if_they_did(model, request, own, afterwards):
    products = torch.backends.cuda.matmul if tiny.DEVICE == "cuda" else torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = own
    with torch.backends.flags(fp32_precision="tf32"):
        sweep(model, TASK, STR, LD)
    with torch.backends.flags(fp32_precision="ieee"):
        assert products.fp32_precision == afterwards


@pytest.mark.parametrize(("line", "version"), [("0::/slurm/job/step/task", 0), ("4:cpu,memory:/slurm/job/step", 1)])
def test_the_budget_follows_a_jobs_limit(tmp_path, monkeypatch, line, version):
    roots = tmp_path / "memory.max", tmp_path / "memory/memory.limit_in_bytes"
    (job := roots[version].parent / "slurm/job").mkdir(parents=True)
    (job / roots[version].name).write_text(f"{psutil.Process().memory_info().rss + 2**28}\n")
    (groups := tmp_path / "cgroup").write_text(f"5:pids:/other\n{line}\n")
    monkeypatch.setattr(device, "_CONTAINER_LIMITS", roots)
    monkeypatch.setattr(device, "_OWN_GROUPS", groups, raising=False)
    assert 2**27 < device._free_on_host() < 2**29
