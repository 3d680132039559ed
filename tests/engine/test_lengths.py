"""Models that treat long inputs otherwise than short ones, where the stream cannot see it."""

import numpy as np
import pytest
import reference
import tiny
import torch
from shrink import tiny_model
from tiny import STR, answer, sweep

import patchkit as pk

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
