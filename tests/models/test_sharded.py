"""Tensor parallelism, on two real processes under torchrun. This file is also the script that they run."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import features
import numpy as np
import pytest
import tiny
import torch
from features import FEATURES, HEADS, QUIET, lose_half
from folders import HELPERS
from tiny import GN, LD, STR, gap, sweep
from transformers import TorchAoConfig

import patchkit as pk
from patchkit.runtime import device, kernels, lockstep

PYTHIA = "EleutherAI/pythia-160m"
TASK = pk.Task(tiny.EXAMPLES[:3:2])  # of unequal lengths, and one with answers of two tokens
RANK = int(os.environ.get("RANK", 0))
SITES = "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "head", "q", "k", "v", "pattern", "neuron"
BY_UNIT = "head", "q", "k", "v", "pattern", "neuron", "expert"
# Two query heads share each rank's one key. The ranks have 13 and 12 neurons.
MODELS = {
    "llama": {"intermediate_size": 25},
    "gemma2": {},
    "phi": {},
    "qwen3": {},
    "gpt_neox": {},
    "olmo2": {},
    "mixtral": {"num_local_experts": 4},
}


def every_cell(model, site, **options):
    return sweep(model, TASK, STR, gap, pk.SingleLayer(site, "all", layers=[0, 1]), **options).per_example


def some_cells(model, sites, layer, **options):
    """Each site's first and last unit, which lie on different ranks, in one sweep."""

    def patcher(shape):
        def cell(site, end):
            return [
                pk.Patch(site, layer, at="all", unit=end * (shape.units(site, layer) - 1) if site in BY_UNIT else None)
            ]

        return pk.Grid({"site": sites, "end": [0, 1]}, cell)

    return pk.patch_sweep(model, *options.pop("parts", (TASK, STR, gap)), patcher, progress=False, **options)


def in_a_family(sites, model):
    exact, estimated = (
        some_cells(model, sites, 1, method=method, tokenizer=tiny.tokenizer()) for method in ("exact", "attribution")
    )
    assert exact.info["tier"] == estimated.info["tier"] == "stream"
    return np.stack([exact.per_example, estimated.per_example])


def in_pythia(model):
    result = some_cells(model, [site for site in SITES if site != "resid_mid"], 8, parts=(pk.tasks.ioi(1), STR, gap))
    assert result.info["tier"] == "stream"
    return result.per_example


def across_ranks(model):
    """Directions and functions see all heads or neurons at once."""
    direction = pk.Directions(torch.randn(1, 48, generator=torch.Generator().manual_seed(0)))
    cells = {
        "direction": pk.Patch("head", 1, at="all", value=direction.together),
        "function": pk.Patch("neuron", 1, value=lambda current, other: other.flip(1)),
        "cut": pk.Patch("pattern", 1, unit=3, keys=0, value=pk.ZeroAblation()),
    }
    grid = pk.Grid({"kind": cells}, lambda kind: [cells[kind]])
    return np.stack([sweep(model, TASK, STR, gap, grid, engine=engine).per_example for engine in ("auto", "plain")])


def gradient_in_own_call(model):
    vector = torch.zeros(48, device=model.device, requires_grad=True)
    with pk.patched(model, pk.Patch("head", 1, at="all", value=pk.Steer(vector))):
        logits = model(torch.tensor([[2, 3, 4]], device=model.device)).logits
    return torch.autograd.grad(logits[0, -1, 5], vector)[0].cpu().numpy()


def own_corruption(model):
    return sweep(model, TASK, lambda prompt, rng: prompt.embeddings.flip(0), gap, HEADS, draws=1).per_example


def with_unlike_machines(model):
    """One rank has so little memory that it would take an example at a time, and no clock may be read."""
    with mock.patch.object(device, "_free_on_host", lambda: 2**34 if RANK == 0 else 60_000):
        return sweep(model, tiny.TASK, GN, gap, HEADS, draws=1).per_example


def with_a_hook_that_wants_rows(model):
    """All ranks leave the stream together."""

    def check(_, args):
        if args[0].shape[1] > 12:
            raise ValueError("too long")

    with model.model.norm.register_forward_pre_hook(check):
        result = sweep(model, TASK, STR, gap, HEADS, may_fall_back=True)
    assert "too long" in result.info["audits_failed"]["stream"]
    return result.per_example


def widened(model, **options):
    result = sweep(model, TASK, STR, gap, HEADS, **options)
    assert result.info["model_precision"] == "bfloat16"
    return result


# Each is a model's name and a call, which must give the same on two ranks as on one.
CALLS = {
    **{name: ("llama", call) for name, call in FEATURES.items()},
    **{site: ("llama", partial(every_cell, site=site)) for site in SITES},
    "estimates at all sites": ("llama", partial(in_a_family, SITES)),
    "norms on each head": ("qwen3", partial(in_a_family, ["q", "k"])),
    "capped logits": ("gemma2", partial(in_a_family, ["head"])),
    "an unembedding with a bias": ("phi", partial(in_a_family, ["head"])),
    "fused projections": ("gpt_neox", partial(in_a_family, ["q", "k", "v"])),
    "attention that is gathered": ("olmo2", partial(in_a_family, ["k", "head", "neuron"])),
    "expert parallelism": ("mixtral", partial(in_a_family, ["head", "mlp_out", "router", "expert"])),
    "values across ranks": ("llama", across_ranks),
    "a gradient through patched": ("llama", gradient_in_own_call),
    "what neurons write": ("gemma2", lambda model: pk.logit_attribution(model, TASK, "neuron", **QUIET).per_example),
    "own corruption": ("llama", own_corruption),
    "unlike machines": ("llama", with_unlike_machines),
    "a dropped tier": ("llama", with_a_hook_that_wants_rows),
    "float32 arithmetic": ("half", lambda model: widened(model, precision="float32").per_example),
    "its gradients": ("half", lambda model: widened(model, precision="float32", method="attribution").per_example),
}
if find_spec("torchao"):
    CALLS["quantized shards"] = "torchao", partial(in_a_family, ["head", "k", "neuron"])


def noisy(clean, corrupted, patched):
    return patched.logit_diff + RANK * 100 * patched.logit_diff.sin()


def judged(model, **options):
    """Sampled texts under patches of a pattern, and a judge that answers otherwise on each rank."""
    score = pk.TextScore(lambda text, _: len(text) if RANK == 0 else {}["no key"], new_tokens=3, temperature=1)
    patcher = pk.SingleLayer("pattern", "all", layers=[1])
    return sweep(model, features.TASK[:1], STR, score, patcher, draws=1, **options).per_example


def runs_out(model):
    def allocate(_, args):
        if args[0].shape[1] > 12:
            raise torch.OutOfMemoryError("out of memory")

    with model.model.norm.register_forward_pre_hook(allocate), pytest.raises(torch.OutOfMemoryError) as raised:
        sweep(model, TASK, STR, gap, HEADS)
    return raised.value.__notes__


def with_a_hook_on_one_rank(model):
    with model.model.norm.register_forward_hook(lambda *_: None) as hook:
        if RANK:
            hook.remove()
        sweep(model, TASK, STR, gap)


def with_value(model, value, **options):
    return sweep(model, TASK, STR, gap, pk.Grid({"a": [0]}, lambda _: [pk.Patch("head", 1, value=value, **options)]))


# By the words with which each refusal goes on.
UNLIKE = {
    "the task": lambda model: sweep(model, TASK[RANK:], STR, gap),
    "their options": lambda model: sweep(model, TASK, GN, gap, seed=RANK),
    "the cells": lambda model: with_value(model, None, unit=RANK),
    "the values": lambda model: with_value(model, torch.full([48], float(RANK)), at="all"),
    "the values that": lambda model: pk.patched(
        model, pk.Patch("head", 1, at="all", value=torch.ones(48) * RANK)
    ).__enter__(),
    "the values that they": lambda model: with_value(model, 300 * torch.eye(48)[0] + RANK, at="all"),
    "the task.": lambda model: sweep(model, pk.Task(replace(e, meta={"g": RANK}) for e in TASK), STR, gap),
    "the corruptions": lambda model: pk.compare(model, TASK, {"GN": pk.GaussianNoise(1 + RANK)}, [gap], **QUIET),
    "what": lambda model: pk.activations(model, TASK, "head", layers=[RANK], **QUIET),
    "what they": lambda model: pk.logit_lens(model, TASK, -1 - RANK, **QUIET),
    "what they ask": lambda model: pk.path_sweep(model, TASK, STR, gap, receivers=[("q", 2, RANK)], **QUIET),
    "what they ask for": lambda model: pk.find_directions(model, TASK, STR, HEADS, steps=1 + RANK, **QUIET),
    "how Example": lambda model: sweep(model, TASK, lambda prompt, rng: prompt.embeddings + 1 + RANK, gap, draws=1),
    "the model's hooks": with_a_hook_on_one_rank,
}


@cache
def load(folder, name, **options):
    if name == "half":
        return load(folder, "llama", dtype="bfloat16", **options)
    if options.get("tp_plan") and name == "mixtral":
        options = {"distributed_config": {"tp_size": 2, "ep_size": 2}}
    if name == "torchao":  # in groups that no shard cuts
        from torchao.quantization import IntxWeightOnlyConfig, PerGroup

        config = TorchAoConfig(IntxWeightOnlyConfig(torch.int4, PerGroup(4)))
        return pk.load(folder / "qwen3", quantization_config=config, **options)
    if name == PYTHIA:  # it magnifies float32's rounding to 0.002 logits
        return pk.load(name, dtype=torch.float64, **options)
    return pk.load(folder / name, **options)


def each_rank(folder, *pretrained):
    sharded = partial(load, folder, tp_plan="auto")
    model = sharded("llama")
    found = {}

    @contextmanager
    def refusal_kept(name):
        try:
            yield
        except pk.PatchkitError as refusal:
            found[name] = str(refusal)
        (folder / f"rank {RANK}").write_bytes(pickle.dumps(found))

    calls = {name: lambda own=own, call=call: call(sharded(own)) for name, (own, call) in CALLS.items()}
    calls |= {name: partial(call, model) for name, call in UNLIKE.items()}
    calls |= {name: lambda name=name: in_pythia(sharded(name)) for name in pretrained}
    calls |= {
        "own numbers": lambda: (
            sweep(sharded("half"), TASK, STR, noisy, HEADS, method="attribution", verify=1).per_example
        ),
        "half precision": lambda: (result := widened(sharded("half"))).info | {"values": result.per_example.tolist()},
        "methods": lambda: sweep(model, TASK, STR, LD).methods(),
        "distributed": lambda: sweep(model, TASK, STR, LD, distributed=True),
        "out of memory": partial(runs_out, model),
        "resumed": lambda: every_cell(model, "q", checkpoint=folder / ("unused" if RANK else "checkpoint")),
        "judged": lambda: [judged(model, checkpoint=folder / ("unused" if RANK else "texts")) for _ in range(2)],
        "source alone": lambda: with_value(load(folder, "llama"), pk.From(model)),
        "another sweep": lambda: every_cell(model, "k", checkpoint=folder / "checkpoint"),
        "left as it was": lambda: [own for own in model.modules() if "_hf_quantized_needs_local_tp" in vars(own)],
    }
    with mock.patch.object(kernels, "_seconds", side_effect=AssertionError("No rank may go by its clock.")):
        for name, call in calls.items():
            with refusal_kept(name):
                found[name] = call()

    def fail_in_a_pass(_, args):
        if RANK == 1 and args[0].shape[1] > 12:
            raise KeyError("my mistake")

    lockstep._PATIENCE = timedelta(seconds=1)
    model.model.layers[1].register_forward_pre_hook(fail_in_a_pass)
    sweep(model, TASK, STR, gap, HEADS)


class Launch:
    def __init__(self, folder, pretrained):
        self.folder = folder
        for name, settings in MODELS.items():
            tiny.build(name, **settings).save_pretrained(folder / name)
        every_cell(self.whole("llama"), "q", checkpoint=folder / "checkpoint")
        lose_half(folder / "checkpoint")
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += ["--nproc-per-node=2", __file__, folder, *pretrained]
        path = [str(HELPERS), str(Path(pk.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        own = {"PYTHONPATH": os.pathsep.join(path), "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
        own["OMP_NUM_THREADS"] = "1"
        self.process = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=400)

    def whole(self, name):
        return load(self.folder, name)

    def __getitem__(self, name):
        """What both ranks found, which is the same to the last bit."""
        files = [self.folder / f"rank {rank}" for rank in range(2)]
        first, second = (pickle.loads(file.read_bytes()) if file.exists() else {} for file in files)
        assert name in first and name in second, self.process.stderr[-6000:]
        np.testing.assert_equal(first[name], second[name])
        return first[name]


@pytest.fixture(scope="module")
def launched(tmp_path_factory, request):
    wants_pythia = any(item.name == "test_pythia_equals_one_process_at_every_site" for item in request.session.items)
    return Launch(tmp_path_factory.mktemp("shards"), [PYTHIA] * wants_pythia)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_two_ranks_equal_one_process(launched, name):
    model, call = CALLS[name]
    if not features.marks("tensor parallel").get(name, True):
        assert "sharded by tensor parallelism" in launched[name]
        return
    expected = call(launched.whole(model))
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(launched[name], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.hub
def test_pythia_equals_one_process_at_every_site(launched):
    expected = in_pythia(pk.load(PYTHIA, dtype=torch.float64))
    np.testing.assert_allclose(launched[PYTHIA], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("what", UNLIKE)
def test_ranks_that_make_different_calls_are_refused(launched, what):
    assert launched[what].startswith(f"Rank 1 and rank 0 differ in {what}")


@pytest.mark.slow
def test_choices_rest_on_the_first_ranks_numbers(launched):
    """Both ranks choose one precision, and one cell to verify, although their metrics differ."""
    assert np.ptp(launched["own numbers"]) > 0.1
    assert launched["half precision"]["precision_error"] > 0


@pytest.mark.slow
def test_a_checkpoint_is_the_first_ranks_and_serves_a_whole_model_too(launched):
    model, checkpoint = launched.whole("llama"), launched.folder / "checkpoint"
    expected = every_cell(model, "q")
    np.testing.assert_allclose(launched["resumed"], expected, atol=1e-4)
    assert not (launched.folder / "unused").exists()
    assert "is from another sweep" in launched["another sweep"]
    pieces = sorted(checkpoint.glob("patching-*"))
    np.testing.assert_array_equal(every_cell(model, "q", checkpoint=checkpoint), launched["resumed"])
    assert sorted(checkpoint.glob("patching-*")) == pieces


@pytest.mark.slow
def test_the_first_ranks_judge_counts_and_its_texts_resume(launched):
    expected = judged(launched.whole("llama"))
    assert expected.any()
    np.testing.assert_array_equal(launched["judged"], [expected, expected])


@pytest.mark.slow
def test_what_a_sharded_sweep_says(launched):
    assert "sharded over 2 processes" in launched["methods"]
    assert "Leave the option out" in launched["distributed"]
    assert "Load both alike" in launched["source alone"]
    assert "max_tokens=" in launched["out of memory"][0]
    assert launched["left as it was"] == []


@pytest.mark.slow
def test_a_rank_that_fails_inside_a_pass_ends_the_job_with_its_error(launched):
    assert launched.process.returncode == 1
    assert "KeyError: 'my mistake'" in launched.process.stderr
    assert "This happened on rank 1, and not on all." in launched.process.stderr


@pytest.fixture
def mesh():
    """This process stands for one of two."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh(tiny.DEVICE, (2,))
    torch.distributed.destroy_process_group()


def test_torchs_own_tensor_parallelism_is_refused(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0], mesh, plan)
    with pytest.raises(pk.PatchkitError, match=r"layers\.0\.self_attn\.q_proj is split .* not transformers' own"):
        sweep(model, TASK, STR, LD)


def test_a_plan_that_splits_the_stream_is_refused(model):
    model._tp_size = 2
    model.tp_plan = {"model.norm": "sequence_parallel"}
    with pytest.raises(pk.PatchkitError, match="the style 'sequence_parallel'"):
        pk.activations(model, TASK, "head", tokenizer=tiny.tokenizer())


def test_fsdp_is_refused(model, mesh):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.model.layers[1], mesh=mesh)
    with pytest.raises(pk.PatchkitError, match=r"layers\.1 is split .* FSDP"):
        sweep(model, TASK, STR, LD)


if __name__ == "__main__":
    each_rank(Path(sys.argv[1]), *sys.argv[2:])
