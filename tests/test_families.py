"""Every site of every family against bare hooks."""

from itertools import product

import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, compare, foil, gap, sweep

import patchkit as pk
from patchkit.planning.taps import SITES, UNIT_AXIS

LACKS = {"mixtral": ["neuron"], "gpt_oss": ["neuron"], "qwen3_next": ["neuron"], "mamba": SITES[2:]}
EAGER_ONLY = ("gptj", "gpt_neo", "bloom", "gpt_oss", "gemma2")


def check_site(model, site, oracle=None, **options):
    """Compare a sweep with the reference: every layer, two kinds of position, and the first and last unit."""
    found = compare(
        model, pk.Task(EXAMPLES[:2]), [STR], [answer, foil, gap], pk.SingleLayer(site, ["all", -3]), **options
    )
    coords = found[STR, answer].coords
    units = [0, coords[UNIT_AXIS[site]][-1]] if site in UNIT_AXIS else [None]
    spread = []
    for e, (i, layer), (j, at), unit in product(range(2), enumerate(coords["layer"]), enumerate(["all", -3]), units):
        r, other = reference.patch(oracle or model, EXAMPLES[e], [(site, layer, at, unit)])
        index = (e, i, j) if unit is None else (e, i, j, unit)
        values = [found[STR, metric].per_example[index] for metric in (answer, foil, gap)]
        np.testing.assert_allclose(values, [r, other, r - other], atol=1e-4, rtol=0, err_msg=str(index))
        spread += [r] * e
    assert np.ptp(spread) > 1e-3, "the patches must matter for the comparison to mean anything"
    return found[STR, answer]


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize(
    ("family", "attention"),
    [(f, a) for f in tiny.CONFIGS for a in ("eager", "sdpa") if a == "eager" or f not in EAGER_ONLY],
)
def test_site_equals_bare_hooks(family, attention, site):
    model = tiny.shared(family, attention)
    if site in LACKS.get(family, ()):
        with pytest.raises(pk.PatchkitError, match=f"has no site '{site}'"):
            sweep(model, TASK, STR, LD, pk.SingleLayer(site))
        return
    oracle = tiny.shared(family, "eager") if site == "pattern" else model
    # In transformers 5.23, Falcon's eager attention adds ALiBi twice, so it is another model.
    if family == "falcon-alibi" and not reference.run(model, [2, 3, 4]).allclose(
        reference.run(oracle, [2, 3, 4]), 1e-3
    ):
        with pytest.raises(pk.PatchkitError, match="Patterns need eager attention"):
            check_site(model, site)
        return
    result = check_site(model, site, oracle)
    assert result.info["shortcuts_failed"] == ["tokens"] * tiny.own_attention(model)
    assert model.config._attn_implementation == attention


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_recurrent_models_skip_layers_but_not_tokens(family, site):
    # In float32 the delta rule alone rounds by more than the tolerance.
    model = tiny.shared(family, "eager", torch.float64, experts_implementation="eager")
    if site in LACKS.get(family, ()):
        with pytest.raises(pk.PatchkitError, match="has no site"):
            sweep(model, TASK, STR, LD, pk.SingleLayer(site))
        return
    result = check_site(model, site)
    assert "layers" in result.info["shortcuts"]
    assert result.info["shortcuts_failed"] == ["tokens"]
    assert result.coords["layer"] == ([1] if UNIT_AXIS.get(site) == "head" else [0, 1, 2])


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("family", ["gptj", "gpt2", "gpt_neox", "llama"])
def test_fast_engine_equals_plain(family, width):
    model = tiny.shared(family, None, num_hidden_layers=5)
    arguments = model, TASK, [STR, GN, tiny.erase_key], [answer, foil, gap], pk.SlidingWindow(width)
    fast, plain = (compare(*arguments, draws=2, engine=engine) for engine in ("auto", "plain"))
    for key in fast:
        assert ("tokens" in fast[key].info["shortcuts"]) != tiny.own_attention(model)
        np.testing.assert_allclose(fast[key].per_example, plain[key].per_example, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["starcoder2", "stablelm", "smollm3", "olmo3"])
@pytest.mark.parametrize("site", ["attn_out", "mlp_out", "head", "k"])
def test_unlisted_family_is_found_and_checked(family, site):
    model = tiny.shared(family, "eager")
    oracle = model
    if family == "olmo3":  # the reference knows this layout as olmo2's
        oracle = tiny.build(family, "eager")
        oracle.config.model_type = "olmo2"
    check_site(model, site, oracle)


def renamed(model):
    """A Llama under names that no family has."""
    model.config.model_type = "homemade"
    for block in model.model.layers:
        block.mixer, block.ffn = block._modules.pop("self_attn"), block._modules.pop("mlp")
        wrappers = {"self_attn": block.mixer, "mlp": block.ffn}
        vars(block).update({name: lambda *a, m=module, **k: m(*a, **k) for name, module in wrappers.items()})
    return model


def test_unknown_layout_is_refused_and_can_be_described(model):
    patcher = pk.SingleLayer("head", "all")
    expected = sweep(model, TASK, STR, LD, patcher).effect
    model = renamed(model)
    with pytest.raises(pk.PatchkitError, match=r"(?s)'homemade'.*patchkit\.Layout\("):
        sweep(model, TASK, STR, LD, patcher)
    layout = pk.Layout(blocks="model.layers", attn_out="mixer", mlp_out="ffn", head="mixer.o_proj")
    np.testing.assert_allclose(sweep(model, TASK, STR, LD, patcher, layout=layout).effect, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (pk.Layout(attn_out="self_attn", mlp_out="mlp"), "does not give its output"),
        (pk.Layout(attn_out="attention", mlp_out="mlp"), "attn_out='attention' is not a module"),
        (pk.Layout(blocks="layers"), "Did you mean 'model.layers'"),
    ],
)
def test_wrong_layout_is_refused(layout, message):
    with pytest.raises(pk.PatchkitError, match=message):
        sweep(tiny.shared("gemma2", "eager"), TASK, STR, LD, layout=layout)


def test_longrope_takes_each_sequence_at_its_own_length():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny.build("phi3", rope_parameters=rope, original_max_position_embeddings=6, max_position_embeddings=64)
    assert "padding" not in check_site(model, "attn_out").info["shortcuts"]


def test_gemma3_with_a_vision_tower():
    from transformers import AutoConfig, AutoModelForCausalLM

    text = tiny.shared("gemma3_text", "sdpa")
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config).to(tiny.DEVICE)
    model.model.language_model.load_state_dict(text.model.state_dict())
    for site in ("mlp_out", "pattern"):
        found, expected = (sweep(m, TASK, STR, answer, pk.SingleLayer(site, "all")) for m in (model, text))
        torch.testing.assert_close(found.per_example, expected.per_example, atol=1e-4, rtol=0)
