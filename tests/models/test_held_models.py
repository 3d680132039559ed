"""Models as people hold them: with adapters, towers, compiled parts and odd settings, on odd machines."""

import base64
import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import reference
import tiny
import torch
from folders import HELPERS
from huggingface_hub import constants
from shrink import tiny_model
from tiny import EXAMPLES, LD, STR, TASK, answer, sweep
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

import patchkit as pk
from patchkit.models.loading import tokenizer_of
from patchkit.runtime import device
from patchkit.version import __version__

PROJECTIONS = ["q_proj", "v_proj", "o_proj", "down_proj"]


def check(model, oracle, site="mlp_out", **options):
    result = sweep(model, pk.Task(EXAMPLES[:2]), STR, answer, pk.SingleLayer(site, "all", layers=[1]), **options)
    unit = 0 if site == "head" else None
    expected = [reference.patch(oracle, example, [(site, 1, "all", unit)])[0] for example in EXAMPLES[:2]]
    np.testing.assert_allclose(result.per_example.reshape(2, -1)[:, 0], expected, atol=1e-4)


def adapted(model, config):
    """With an adapter that changes the model, as a fresh one would not."""
    model, rng = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng).to(weight)
    return model


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", **{"target_modules": PROJECTIONS, **options})


class Through:
    """The reference runs the wrapper, as the user would, and finds the modules inside it."""

    def __init__(self, outer, inner):
        self.eval, self.config, self.device = outer.eval, inner.config, inner.device
        self.get_submodule = inner.get_submodule


@pytest.mark.parametrize("site", ["mlp_out", "head"])
@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(use_dora=True),
        lora(modules_to_save=["lm_head"], trainable_token_indices=[300, 301]),
        peft.IA3Config(task_type="CAUSAL_LM"),
    ],
    ids=["lora", "dora", "new tokens", "ia3"],
)
def test_a_peft_model_works_as_it_is(model, config, site):
    before = reference.run(model, [2, 3, 4])
    wrapper = adapted(model, config)
    assert not reference.run(wrapper, [2, 3, 4]).allclose(before, atol=1e-2)
    check(wrapper, Through(wrapper, model), site)


def test_a_disabled_adapter_stays_disabled(model):
    wrapper = adapted(model, lora())
    with wrapper.disable_adapter():
        check(wrapper, tiny.shared("llama"))


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4), "P_TUNING"),
        (peft.PolyConfig(task_type="CAUSAL_LM", target_modules=PROJECTIONS), "POLY"),
        (lora(alora_invocation_tokens=[5]), "activated LoRA"),
    ],
)
def test_an_adapter_that_would_be_dropped_is_refused(model, config, kind, tmp_path):
    wrapper = peft.get_peft_model(model, config)
    wrapper.save_pretrained(tmp_path)
    calls = [lambda: sweep(wrapper, TASK, STR, LD), lambda: pk.load(tmp_path)]
    for call in calls + [lambda: sweep(wrapper.get_base_model(), TASK, STR, LD)] * (not config.is_prompt_learning):
        with pytest.raises(pk.PatchkitError, match=f"a {kind} adapter"):
            call()


def test_a_hook_on_a_wrapper_is_not_dropped(model):
    wrapper = adapted(model, lora())
    wrapper.register_forward_hook(lambda *_: None)
    with pytest.raises(pk.PatchkitError, match="around the model has a hook"):
        sweep(wrapper, TASK, STR, LD)


def other_tokenizer():
    """Valid ids, which mean other words."""
    saved = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary["Ġcat"], vocabulary["Ġdog"] = vocabulary["Ġdog"], vocabulary["Ġcat"]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(saved)))


def publish(folder, *, is_other):
    model = tiny.build("llama")
    model.get_input_embeddings().weight.data += is_other
    model.save_pretrained(folder)
    (other_tokenizer() if is_other else tiny.tokenizer()).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("load", [pk.load, AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize("subfolder", ["tuned", "runs/tuned"])
def test_a_subfolder_has_its_own_tokenizer(tmp_path, load, subfolder):
    publish(tmp_path, is_other=True)
    publish(tmp_path / subfolder, is_other=False)
    model = load(tmp_path, subfolder=subfolder)
    check(model, tiny.shared("llama"), tokenizer=None)
    assert tokenizer_of(load(tmp_path)).encode(" cat") == tiny.tokenizer().encode(" dog")
    with pytest.raises(pk.PatchkitError, match="to this tokenizer"):
        sweep(model, TASK, STR, LD, tokenizer=tokenizer_of(load(tmp_path)))


def test_a_tokenizer_that_cannot_be_known_is_asked_for(tmp_path):
    publish(tmp_path, is_other=False)
    publish(tmp_path / "checkpoint-1", is_other=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    check(model, model, tokenizer=None)
    other_tokenizer().save_pretrained(tmp_path / "checkpoint-1")
    with pytest.raises(pk.PatchkitError, match=r"different tokenizers.*Pass tokenizer="):
        sweep(model, TASK, STR, LD, tokenizer=None)
    check(model, model)


def publish_revisions(cache, branches):
    repository = cache / "models--made--up"
    (repository / "refs").mkdir(parents=True)
    for branch in branches:
        commit = {"main": "a", "early": "b"}[branch] * 40
        publish(repository / "snapshots" / commit, is_other=branch == "main")
        (repository / "refs" / branch).write_text(commit)


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "default"


def test_a_revision_has_its_own_tokenizer(default_cache):
    publish_revisions(default_cache, ["main", "early"])
    model = AutoModelForCausalLM.from_pretrained("made/up", revision="early")
    check(model, tiny.shared("llama"), tokenizer=None)
    model.get_input_embeddings().weight.data *= 1.01  # as some training would
    assert tokenizer_of(model).encode(" cat") == tiny.tokenizer().encode(" cat")


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_revision_from_another_cache_never_gets_the_main_tokenizer(default_cache, tmp_path, has_weights):
    publish_revisions(default_cache, ["main"])
    publish_revisions(tmp_path / "own", ["main", "early"])
    if not has_weights:
        next(default_cache.rglob("*.safetensors")).unlink()
    source = {"revision": "early", "cache_dir": tmp_path / "own"}
    with pytest.raises(pk.PatchkitError, match=r"cache_dir or a revision.*Pass tokenizer="):
        sweep(AutoModelForCausalLM.from_pretrained("made/up", **source), TASK, STR, LD, tokenizer=None)
    check(pk.load("made/up", **source), tiny.shared("llama"), tokenizer=None)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_an_adapters_folder(tmp_path, has_tokenizer):
    base, folder = publish(tmp_path / "base", is_other=has_tokenizer), tmp_path / "adapter"
    wrapper = adapted(inner := pk.load(base), lora())
    assert tokenizer_of(wrapper) is tokenizer_of(copy.deepcopy(wrapper)) is tokenizer_of(pk.load(base))
    wrapper.save_pretrained(folder)
    if has_tokenizer:
        tiny.tokenizer().save_pretrained(folder)
    check(pk.load(folder), Through(wrapper, inner), tokenizer=None)
    held = [peft.PeftModel.from_pretrained(pk.load(base), folder, is_trainable=trains) for trains in (False, True)]
    held.append(peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True))
    for model in (AutoModelForCausalLM.from_pretrained(folder), *held):
        with pytest.raises(pk.PatchkitError, match=r"adapter may have a tokenizer.*Pass tokenizer="):
            sweep(model, TASK, STR, LD, tokenizer=None)
        check(model, Through(wrapper, inner))


def test_an_adapter_that_added_tokens(tmp_path):
    inner, tokenizer = pk.load(publish(tmp_path / "base", is_other=False)), copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([f"<new {n}>" for n in range(tiny.VOCABULARY + 2 - len(tokenizer))])
    inner.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    wrapper = adapted(inner, lora())
    wrapper.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    check(pk.load(tmp_path / "adapter"), Through(wrapper, inner), tokenizer=None)


def test_mistral_with_tekken(tmp_path):
    tiny.build("mistral").save_pretrained(tmp_path)
    pieces = [bytes([n]) for n in range(256)] + [b"at"]
    tekken = {
        "config": {"pattern": r" ?\w+|\s+|\S", "default_vocab_size": 260, "default_num_special_tokens": 3},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(piece).decode()} for n, piece in enumerate(pieces)],
        "special_tokens": [{"rank": n, "token_str": text} for n, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    model, task = pk.load(tmp_path), pk.Task([pk.Example("a cat", "b", counterfactual="a bat")])
    result = sweep(model, task, STR, answer, pk.SingleLayer("resid_post", "all"), tokenizer=None)
    tokens = tokenizer_of(model).encode("a cat b")
    assert tokens[-3:] == [259, 3 + ord(" "), 3 + ord("b")]
    logprobs = reference.run(model, tokens)
    np.testing.assert_allclose(result.effect, float(logprobs[-3, tokens[-2]] + logprobs[-2, tokens[-1]]), atol=1e-4)


@pytest.mark.parametrize("family", ["mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "idefics3"])
def test_a_model_with_a_vision_tower_loads_and_runs_on_text(family, tmp_path):
    oracle = tiny_model(family, AutoModelForImageTextToText).to(tiny.DEVICE)
    oracle.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    inner = Through(oracle, oracle)
    inner.config, inner.get_submodule = oracle.config.get_text_config(), lambda _: oracle.get_decoder().layers
    check(pk.load(tmp_path), inner, "head")


def test_a_model_that_reads_both_ways_scores_one_token(tmp_path):
    oracle = tiny_model("paligemma", AutoModelForImageTextToText).to(tiny.DEVICE)
    oracle.save_pretrained(tmp_path)
    model, patcher = pk.load(tmp_path), pk.SingleLayer("resid_post", "all")
    result = sweep(model, pk.Task(EXAMPLES[:1]), STR, answer, patcher, may_fall_back=True)
    *prompt, token = tiny.tokenizer().encode(f"{EXAMPLES[0].prompt} {EXAMPLES[0].answer}")
    np.testing.assert_allclose(result.effect, float(reference.run(oracle, prompt)[-1, token]), atol=1e-4)
    with pytest.raises(pk.PatchkitError, match=r"Example 1 .*attends to later tokens"):
        sweep(model, TASK, STR, answer, patcher)


def test_a_model_that_is_no_language_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(pk.PatchkitError, match="no causal language model of the type 'vit'"):
        pk.load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "of next year"}')
    with pytest.raises(pk.PatchkitError, match="No model loads"):
        pk.load(tmp_path)


def never(*_):
    raise AssertionError("Nothing should be compiled during a sweep.")


def wrap_blocks(model):
    for layer, block in enumerate(model.model.layers):
        model.model.layers[layer] = torch.compile(block, backend=never)


COMPILED = {
    "in place": lambda m: m.compile(backend=never),
    "forward": lambda m: setattr(m, "forward", torch.compile(m.forward, backend=never)),
    "blocks in place": lambda m: [block.compile(backend=never) for block in m.model.layers],
    "wrapped blocks": wrap_blocks,
    "decoder": lambda m: setattr(m, "model", torch.compile(m.model, backend=never)),
}


@pytest.mark.parametrize("family", ["llama", "smollm3"])
@pytest.mark.parametrize("part", COMPILED)
def test_compiled_parts_run(family, part):
    COMPILED[part](model := tiny.build(family))
    check(model, tiny.shared(family))
    with pytest.raises(Exception, match="Nothing should be compiled"):  # and afterwards they compile again
        torch.compile(lambda values: values + 1, backend=never)(torch.ones(1))


@pytest.mark.parametrize(
    "setting",
    [
        {"output_router_logits": True},
        {"return_dict": False},
        {"output_hidden_states": True},
        {"output_attentions": True},
    ],
    ids=str,
)
def test_settings_for_other_outputs(setting):
    model = tiny.build("mixtral", "eager", **setting)
    check(model, tiny.shared("mixtral", "eager"))
    assert {name: getattr(model.config, name) for name in setting} == setting


def test_weights_made_under_inference_mode():
    with torch.inference_mode():
        model = tiny.build("llama")
    check(model, tiny.shared("llama"))
    with pytest.raises(pk.PatchkitError, match="inference_mode"):
        sweep(model, TASK, STR, LD, method="attribution")


@pytest.mark.parametrize("training", [False, True])
def test_the_kernels_mode_is_kept(model, training):
    before = getattr(model.train(training), "kernels_mode", None)
    sweep(model, TASK, STR, LD)
    assert (getattr(model, "kernels_mode", None), model.training) == (before, training)


@pytest.mark.parametrize("version", [0, 1])
def test_the_budget_follows_a_containers_limit(tmp_path, monkeypatch, version):
    import psutil

    files = tmp_path / "memory.max", tmp_path / "memory.limit_in_bytes"
    monkeypatch.setattr(device, "_CONTAINER_LIMITS", files)
    files[version].write_text(f"{psutil.Process().memory_info().rss + 2**28}\n")
    assert 2**27 < device._free_on_host() < 2**29
    files[version].write_text("max\n")
    assert device._free_on_host() == pytest.approx(psutil.virtual_memory().available, rel=0.2)


@pytest.mark.parametrize(
    "words",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 1024 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory",
        "std::bad_alloc",
    ],
)
def test_the_batch_halves_however_memory_runs_out(model, words):
    sizes = []

    def limited(_, args):
        sizes.append(args[0].shape[:2].numel())
        if sizes[-1] > 24:
            raise RuntimeError(words)

    model.model.norm.register_forward_pre_hook(limited)
    check(model, tiny.shared("llama"), "head", max_tokens=256)
    assert max(sizes) > 24


@pytest.mark.slow
def test_without_an_install_and_without_a_progress_bar(tmp_path):
    shutil.copytree(Path(pk.__file__).parent, tmp_path / "patchkit")
    script = f"""
import os, sys
from importlib import metadata
os.environ["TQDM_DISABLE"] = "1"
sys.path[:0] = {[str(tmp_path), str(HELPERS)]}
find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find("not-installed" if name == "patchkit" else name)
import tiny
print(tiny.sweep(tiny.build("llama"), tiny.TASK, tiny.STR, tiny.LD, progress=True).info["versions"]["patchkit"])
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert finished.stdout.strip() == __version__
    assert "Patching" not in finished.stderr
