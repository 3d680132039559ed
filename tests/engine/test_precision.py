"""A sweep reports the model's mechanism, not its rounding."""

import copy
import random
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from shrink import tiny_model
from tiny import EXAMPLES, GN, LD, STR, TASK, gap, paths, sweep

import patchkit as pk

PYTHIA, SMOL = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-360M"
PAIRS = {"France": "French", "Italy": "Italian", "Japan": "Japanese", "Poland": "Polish"}
ROWS = [{"country": country, "language": language} for country, language in PAIRS.items()]
LANGUAGES = pk.Task.from_template("People in {country} mostly speak", "{language}", ROWS, key="country")
SWEEPS = {
    "languages": (LANGUAGES, STR, LD, pk.SingleLayer("attn_out")),
    "IOI heads": (pk.tasks.ioi(4), STR, LD, pk.SingleLayer("head", layers=[8, 9])),
}


@pytest.mark.parametrize(
    ("arithmetic", "name"),
    [("float16", "languages"), ("bfloat16", "languages"), ("bfloat16", "IOI heads"), ("autocast", "IOI heads")],
)
def test_pythia_is_within_5_percent_of_float32(pretrained, arithmetic, name):
    """Its checkpoint is float16, so only bfloat16 rounds the weights. There the same rounded ones are compared."""
    model = full = pretrained(PYTHIA)
    if arithmetic != "autocast":
        model = pk.load(PYTHIA, dtype=arithmetic)
    with torch.autocast(tiny.DEVICE, torch.bfloat16, enabled=arithmetic == "autocast"):
        found = pk.patch_sweep(model, *SWEEPS[name], progress=False)
    expected = pk.patch_sweep(model.float() if arithmetic == "bfloat16" else full, *SWEEPS[name], progress=False)
    assert np.abs(found.effect - expected.effect).max() < 0.05 * np.abs(expected.effect).max()
    assert found.info["model_precision"] == arithmetic.replace("autocast", "bfloat16")
    assert found.info["precision"] == "float32" and found.info["precision_error"] > 0.03
    for result in found, expected:
        assert not result.info["audits_failed"] and result.info["tier"] == "stream"


@pytest.mark.hub
def test_smollm2_sums_stay_in_bfloat16():
    task = pk.tasks.arithmetic("+", 4, only_correct=False)
    info = pk.patch_sweep(pk.load(SMOL, dtype="bfloat16"), task, STR, LD, progress=False).info
    assert info["precision"] == "bfloat16" and 0 < info["precision_error"] <= 0.03
    assert not info["audits_failed"]


def random_pairs(seed, count):
    """Their effects have both signs, so that the mean of a few says little of the mean of all."""
    rng, words = random.Random(seed), tiny.WORDS.split()[:20]
    for _ in range(count):
        *prompt, other, answer, foil = rng.sample(words, rng.randint(7, 10))
        counterfactual = [prompt[0], other, *prompt[2:]]
        yield pk.Example(" ".join(prompt), answer, counterfactual=" ".join(counterfactual), foil=foil)


def test_auto_is_within_3_percent_though_it_samples():
    half = tiny.shared("llama", dtype=torch.bfloat16)
    full = copy.deepcopy(half).float()
    for seed in range(8):
        task = pk.Task(random_pairs(seed, 48))
        found, expected = (sweep(model, task, STR, LD).effect for model in (half, full))
        assert np.abs(found - expected).max() <= 0.03 * np.abs(expected).max(), seed


def test_more_examples_clear_a_doubt_that_eight_leave(monkeypatch):
    half = tiny.shared("llama", dtype=torch.float16)
    arguments = pk.Task(random_pairs(2, 24)), STR, LD
    found, expected = (sweep(model, *arguments) for model in (half, copy.deepcopy(half).float()))
    assert found.info["precision"] == "float16"
    assert np.abs(found.effect - expected.effect).max() <= 0.03 * np.abs(expected.effect).max()
    monkeypatch.setattr("patchkit.jobs.precision._EXAMPLES_IN_DOUBT", 8)
    assert sweep(half, *arguments).info["precision"] == "float32"


CALLS = {
    "exact": lambda model, **options: sweep(model, TASK, STR, gap, pk.SingleLayer("resid_post", "all"), **options),
    "paths": lambda model, **options: paths(model, TASK, STR, gap, receivers=[("k", 2, 0)], **options),
    "attribution": lambda model, **options: sweep(
        model, TASK, STR, gap, pk.SingleLayer("resid_pre", "all"), method="attribution", **options
    ),
}


def assert_widened_equals_float32(call, half, full):
    call = partial(call, may_fall_back=tiny.own_attention(half))
    found = call(half, precision="float32")
    assert found.info["precision"] == "float32"
    np.testing.assert_allclose(found.per_example, call(full).per_example, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", [*tiny.CONFIGS, *tiny.RECURRENT])
def test_widened_runs_equal_a_float32_copy(family):
    half = tiny.build(family, dtype=torch.bfloat16)
    full = copy.deepcopy(half).float()
    for name, call in CALLS.items():
        if name != "paths" or family not in tiny.RECURRENT:
            assert_widened_equals_float32(call, half, full)
    assert {weight.dtype for weight in half.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("family", ["nemotron", "apertus"])
def test_arithmetic_on_weights_alone_is_widened(family):
    """Nemotron's norms add one to their weight, and Apertus's activation takes the softplus of its own."""
    half = tiny_model(family).to(tiny.DEVICE, torch.bfloat16)
    assert_widened_equals_float32(CALLS["exact"], half, copy.deepcopy(half).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("site", ["head", "pattern", "neuron"])
@pytest.mark.parametrize("corruption", [GN, tiny.erase_key])
def test_widened_runs_under_other_corruptions_and_sites(dtype, site, corruption):
    def call(model, **options):
        return sweep(
            model, pk.Task(EXAMPLES[:2]), corruption, gap, pk.SingleLayer(site, layers=[1]), draws=2, **options
        )

    half = tiny.build("gemma2", dtype=dtype)
    assert_widened_equals_float32(call, half, copy.deepcopy(half).float())


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("also", [[], ["model.embed_tokens", "lm_head"]])
def test_widened_runs_with_layers_on_disk(tmp_path, name, also):
    tiny.build("llama", dtype=torch.bfloat16).save_pretrained(folder := tmp_path / "model")
    parts = [
        "model.embed_tokens",
        "model.rotary_emb",
        "model.norm",
        "lm_head",
        *(f"model.layers.{n}" for n in range(3)),
    ]
    on_disk, here = ["model.layers.0", "model.layers.2", *also], {"cpu": "cpu", "cuda": 0}[tiny.DEVICE]
    device_map = {part: "disk" if part in on_disk else here for part in parts}
    half = pk.load(folder, dtype="bfloat16", device_map=device_map, offload_folder=tmp_path / "offload")
    assert_widened_equals_float32(CALLS[name], half, pk.load(folder))
    assert half.model.layers[0].mlp.up_proj.weight.is_meta


@contextmanager
def matmul_precision(setting):
    torch.set_float32_matmul_precision(setting)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def switches():
    products = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
    autocast = torch.is_autocast_enabled(tiny.DEVICE), torch.get_autocast_dtype(tiny.DEVICE)
    return torch.get_float32_matmul_precision(), products, autocast


SETTINGS = {
    "none": nullcontext,
    "high": lambda: matmul_precision("high"),
    "medium": lambda: matmul_precision("medium"),
    "autocast": lambda: torch.autocast(tiny.DEVICE, torch.bfloat16),
    "autocast to float16": lambda: torch.autocast(tiny.DEVICE, torch.float16),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_torchs_switches_keep_the_shortcuts_and_are_left_as_found(model, setting, name):
    expected = CALLS[name](model)
    with SETTINGS[setting]():
        before = switches()
        own, wide = (CALLS[name](model, precision=precision) for precision in ("model", "float32"))
        assert switches() == before
    assert own.info["tier"] == wide.info["tier"] == expected.info["tier"]
    assert (own.info["precision"] == "float32") == (setting == "none")
    np.testing.assert_allclose(wide.per_example, expected.per_example, atol=1e-4)
    np.testing.assert_allclose(own.effect, expected.effect, atol=0.15)


def faint(prompt, rng):
    """So weak that bfloat16's rounding drowns its effects."""
    return prompt.embeddings * (1 + torch.randn(prompt.embeddings.shape, generator=rng).to(tiny.DEVICE) / 50)


@pytest.mark.parametrize(("corruption", "chosen"), [(faint, "float32"), (STR, "float16")])
def test_a_checkpoint_keeps_the_decision(monkeypatch, tmp_path, corruption, chosen):
    model = tiny.build("llama", dtype=torch.bfloat16 if corruption is faint else torch.float16)
    arguments = model, TASK, corruption, pk.LogitDifference(None)
    first = sweep(*arguments, checkpoint=tmp_path)
    assert first.info["precision"] == chosen
    for piece in sorted(tmp_path.glob("patching-*"))[::2]:
        piece.unlink()
    monkeypatch.setattr("patchkit.jobs.precision.ALLOWED_ERROR", np.inf if chosen == "float32" else 0)
    assert sweep(*arguments).info["precision"] != chosen, "a new sweep would now decide otherwise"
    resumed = sweep(*arguments, checkpoint=tmp_path)
    assert (resumed.info["precision"], resumed.info["precision_error"]) == (chosen, first.info["precision_error"])
    np.testing.assert_allclose(resumed.effect, first.effect, atol=0.01 * np.abs(first.effect).max())
    with pytest.raises(pk.PatchkitError, match="the precision"):
        sweep(*arguments, checkpoint=tmp_path, precision="model")
