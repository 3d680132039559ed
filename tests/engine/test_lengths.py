"""Long prompts, and models that treat long inputs otherwise than short ones where the stream cannot see it."""

from random import Random

import numpy as np
import pytest
import reference
import tiny
import torch
from shrink import tiny_model
from tiny import STR, answer, gap, sweep
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import patchkit as pk
from patchkit.planning.batches import AttentionRows
from patchkit.runtime import attention, forward

WINDOW = 7
WINDOWS_IN_THE_MASK = {
    "phimoe": {"sliding_window": WINDOW},
    "qwen2_moe": {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 4},
    "llama4_text": {"attention_chunk_size": WINDOW, "attn_temperature_tuning": False},
    "deepseek_v32": {"index_topk": WINDOW},
}
WORDS = tiny.WORDS.split()
LONG = " ".join(WORDS[2:14])


def prompts(count):
    """The longest and the shortest come first, and all fit in the window."""
    lengths = [6, 3, *[4] * (count - 2)]
    return [" ".join(WORDS[number : number + length]) for number, length in enumerate(lengths)]


def task_with_one_long_counterfactual(count):
    """That of a prompt which is neither the longest nor the shortest."""
    examples = [
        pk.Example(prompt, "Paris", counterfactual=prompt.rsplit(" ", 1)[0] + " open") for prompt in prompts(count)
    ]
    own = examples[-1].prompt
    return pk.Task([*examples[:-1], pk.Example(own, "Paris", counterfactual=f"{LONG} {own}")])


def assert_equals_plain(model, *arguments, **options):
    found = sweep(model, *arguments, may_fall_back=True, **options)
    expected = sweep(model, *arguments, engine="plain", **options)
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=2e-4)


@pytest.mark.parametrize("family", WINDOWS_IN_THE_MASK)
def test_a_counterfactual_that_alone_passes_a_window(family):
    model = tiny_model(family, **WINDOWS_IN_THE_MASK[family]).to(tiny.DEVICE)
    assert_equals_plain(model, task_with_one_long_counterfactual(6), STR, answer)


@pytest.mark.parametrize("family", ["phimoe", "deepseek_v32"])
def test_a_donor_that_alone_passes_a_window(family):
    model = tiny_model(family, **WINDOWS_IN_THE_MASK[family]).to(tiny.DEVICE)
    donors = pk.Task(pk.Example(prompt, "Paris") for prompt in [*prompts(9), LONG])
    task = pk.Task(pk.Example(prompt, "Paris") for prompt in prompts(12))
    assert_equals_plain(model, task, pk.ResampleAblation(over=donors), answer, draws=1)


def test_half_precision_does_not_hide_a_window():
    """The one key that the window leaves out moves the logits by less than bfloat16 is allowed to."""
    model = tiny_model("phimoe", sliding_window=15).to(tiny.DEVICE, torch.bfloat16)
    with torch.no_grad():
        for block in model.model.layers:
            block.self_attn.o_proj.weight /= 8
    result = sweep(model, task_with_one_long_counterfactual(30), STR, answer, precision="model", may_fall_back=True)
    assert list(result.info["audits_failed"]) == ["stream"]


@pytest.mark.parametrize("family", ["olmo3", "gemma3_text"])
def test_longrope_for_one_layer_type(family):
    """The audit's own reference would pad the short prompts to a length past the switch."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 6}
    rope = {
        "full_attention": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    layer_types = ["sliding_attention", "full_attention", "full_attention"]
    model = tiny.build(family, rope_parameters=rope, layer_types=layer_types, head_dim=8, max_position_embeddings=64)
    examples = [pk.Example(e.prompt, "Paris", counterfactual=e.counterfactual, foil="Rome") for e in tiny.EXAMPLES[:3]]
    result = sweep(model, pk.Task(examples), STR, answer, pk.SingleLayer("resid_pre"), may_fall_back=True)
    expected = [[reference.patch(model, e, [("resid_pre", n, "last", None)])[0] for n in range(3)] for e in examples]
    np.testing.assert_allclose(result.per_example, expected, atol=1e-4)


def long_example(length, changed, answer="Paris", foil="Rome"):
    words = Random(length).choices(WORDS, k=length)
    prompt, other = (" ".join([*words[:changed], word, *words[changed + 1 :]]) for word in ("cat", "dog"))
    return pk.Example(prompt, answer, counterfactual=other, foil=foil)


FORKED = "a big red tree", "a small blue house"


@pytest.fixture
def all_rows_are_long(monkeypatch):
    monkeypatch.setattr(attention, "_LONG_ROW", 0)
    monkeypatch.setattr(attention, "_BLOCK_ON_CPU", 400)
    monkeypatch.setattr(attention, "_BLOCK_ON_ACCELERATOR", 400)


@pytest.mark.usefixtures("all_rows_are_long")
@pytest.mark.parametrize("max_tokens", [45, 1000], ids=["a row", "many rows"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gpt_oss"])
def test_attention_in_pieces_equals_bare_hooks(family, max_tokens):
    """Grouped keys, a scale for each layer, a window in some layers, and eager attention with sinks."""
    model = tiny.shared(family)
    examples = [long_example(40, 20, *FORKED), long_example(36, 31)]
    grid = pk.SingleLayer("resid_pre", [-18, -1], layers=[1, 2])
    found = sweep(model, pk.Task(examples), STR, gap, grid, max_tokens=max_tokens)
    cells = [[("resid_pre", layer, at, None)] for layer in (1, 2) for at in (-18, -1)]
    expected = [[np.subtract(*reference.patch(model, example, cell)) for cell in cells] for example in examples]
    np.testing.assert_allclose(found.per_example.reshape(2, -1), expected, atol=1e-4)


@pytest.mark.usefixtures("all_rows_are_long")
@pytest.mark.parametrize("site", ["head", "pattern"])
@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_gradients_and_patterns_of_long_rows(method, site):
    task = pk.Task([long_example(30, 8, *FORKED)])
    arguments = tiny.shared("qwen2"), task, STR, gap, pk.SingleLayer(site, "all", layers=[0])
    found, expected = (sweep(*arguments, method=method, **options) for options in ({}, {"engine": "plain"}))
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=2e-4)


@pytest.mark.usefixtures("all_rows_are_long")
def test_the_audit_catches_a_fault_in_causal_rows(monkeypatch):
    planned = AttentionRows.by_position

    def faulty(rows, tokens):
        placed = planned(rows, tokens)
        return placed._replace(key_slot=placed.key_slot // 2)

    monkeypatch.setattr(AttentionRows, "by_position", faulty)
    result = sweep(tiny.shared("llama"), pk.Task([long_example(30, 15)]), STR, gap, may_fall_back=True)
    assert result.info["audits_failed"]["stream"].startswith("It is off by")


class Sizes(TorchDispatchMode):
    """The most elements of any tensor made, and of any mask that torch's attention is given."""

    tensor = mask = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.tensor = max([self.tensor, *made])
        if (mask := (kwargs or {}).get("attn_mask")) is not None:
            self.mask = max(self.mask, mask.numel())
        return result


on_a_cpu = pytest.mark.skipif(tiny.DEVICE != "cpu", reason="other devices have other kernels and larger blocks")


@on_a_cpu
@pytest.mark.parametrize(("options", "masked_queries"), [(("Paris", "Rome"), 3), (FORKED, 3 * 6)], ids=["one", "forks"])
def test_no_tensor_of_a_sweep_grows_with_the_square_of_the_length(options, masked_queries):
    """The audit's passes count too. Only cells at the last token, and forks of the answers, have a mask."""
    model, example = tiny.shared("llama"), long_example(1000, 500, *options)
    with Sizes() as largest:
        found = sweep(model, pk.Task([example]), STR, gap, pk.SingleLayer("mlp_out"))
    assert largest.tensor <= 1000 * 200
    assert 0 < largest.mask <= 1020 * masked_queries
    expected = np.subtract(*reference.patch(model, example, [("mlp_out", 1, "last", None)]))
    np.testing.assert_allclose(found.per_example[0, 1], expected, atol=1e-4)


@on_a_cpu
@pytest.mark.parametrize(("family", "implementation", "heads"), [("mistral", "sdpa", 1), ("llama", "eager", 4)])
def test_a_stream_masks_a_block_of_queries_at_a_time(monkeypatch, family, implementation, heads):
    """The audit is left out of the count: it attends as the model itself does, which here is with a whole mask."""
    monkeypatch.setattr(attention, "_BLOCK_ON_CPU", 2**16)
    largest, run = Sizes(), forward.Forward.run

    def watched(self, **options):
        with largest if self.attention else Sizes():
            return run(self, **options)

    monkeypatch.setattr(forward.Forward, "run", watched)
    task = pk.Task([long_example(800, 400)])
    sweep(tiny.shared(family, implementation), task, STR, gap, pk.SingleLayer("mlp_out", layers=[1]))
    assert 0 < largest.tensor <= heads * 2**16
