"""What is special about the stream between attention and the MLP, which is written in place."""

import numpy as np
import pytest
import reference
import tiny
import torch
from patching import ZERO
from tiny import EXAMPLES, LD, STR, TASK, gap, sweep

import patchkit as pk
from patchkit.runtime.engine import TIERS, Engine

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}
MIDDLE = pk.SingleLayer("resid_mid", "all")


def by_hooks(model):
    scores = [[reference.patch(model, e, [("resid_mid", n, "all", None)]) for n in range(3)] for e in EXAMPLES]
    return -np.diff(scores)[..., 0]


@pytest.mark.parametrize("tier", TIERS, ids=lambda tier: tier.name)
def test_on_every_tier(tier, monkeypatch):
    model = tiny.shared("granite", "eager")
    on = Engine.on
    monkeypatch.setattr(Engine, "on", lambda engine, _: on(engine, tier))
    result = sweep(model, TASK, STR, gap, MIDDLE)
    assert result.info["tier"] == tier.name
    np.testing.assert_allclose(result.per_example, by_hooks(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "granite", "olmo2", "bloom"])
def test_its_own_value_changes_nothing_and_zero_is_zero(family, dtype):
    model = tiny.shared(family, "eager", dtype)

    def output_under(*given):
        return pk.activations(model, TASK, "resid_post", layers=[1], given=given, **QUIET).values

    own = pk.Patch("resid_mid", 1, at="all", value=lambda current, _: current.clone())
    idle = pk.Patch("resid_pre", 0, at="all", value=own.value)  # so that both calls batch their tokens alike
    np.testing.assert_array_equal(output_under(own), output_under(idle))
    zeros = [pk.Patch(site, 1, at="all", value=ZERO) for site in ("resid_mid", "mlp_out")]
    assert output_under(zeros[1]).any()
    assert not output_under(*zeros).any()


def test_gradients_pass_a_given_function_that_keeps_its_input():
    given = [pk.Patch("resid_mid", 1, at="all", value=lambda current, _: current.sin())]
    arguments = tiny.shared("gpt2", None, torch.float64), TASK, pk.GaussianNoise(std=1e-5), pk.LogitDifference(None)
    estimate, exact = (sweep(*arguments, MIDDLE, given=given, draws=1, method=m) for m in ("attribution", "exact"))
    assert np.linalg.norm(estimate.per_example - exact.per_example) < 1e-3 * np.linalg.norm(exact.per_example)


def test_a_path_into_an_mlp_that_reads_the_stream_itself_keeps_a_given_patch():
    """The stream is held, so no head reaches the MLP."""
    given = [pk.Patch("resid_mid", 1, at="all", value=torch.linspace(-1, 1, 32))]
    arguments = tiny.shared("olmo2", "eager"), TASK, STR, gap
    found = tiny.paths(*arguments, receivers=[("mlp", 1)], given=given)
    held = sweep(*arguments, pk.SingleLayer("head", layers=[0, 1]), given=given)
    np.testing.assert_allclose(found.per_example, held.per_example, atol=1e-4, rtol=0)


def test_a_block_that_carries_a_copy_past_its_mlp_has_no_such_site():
    model = tiny.build("llama")
    block = model.model.layers[1]

    def forward(stream, **kwargs):
        stream = stream + block.self_attn(block.input_layernorm(stream), **kwargs)[0]
        return stream.clone() + block.mlp(block.post_attention_layernorm(stream))

    block.forward = forward
    assert sweep(model, TASK, STR, LD, MIDDLE).coords["layer"] == [0, 2]


def test_edges_refuse_it_as_given(model):
    with pytest.raises(pk.PatchkitError, match="given patch of resid_mid"):
        tiny.edges(model, TASK, STR, LD, given=[pk.Patch("resid_mid", 1, value=ZERO)])


def test_directions_that_span_the_stream_equal_the_whole_patch(model):
    everything = pk.Directions(torch.eye(32)).together
    found = sweep(model, TASK, STR, gap, pk.SingleLayer("resid_mid", "all", value=everything))
    np.testing.assert_allclose(found.per_example, by_hooks(model), atol=1e-4, rtol=0)


def test_a_circuit_that_leaves_out_the_last_one_is_as_the_empty_one(model):
    members = [pk.Patch("resid_mid", layer, at="all") for layer in range(3)]
    circuits = {"all": pk.Circuit(members), "early": pk.Circuit(members[:2])}
    found = tiny.faithfulness(model, TASK, STR, LD, circuits)
    np.testing.assert_allclose(found.effect, [1, 0], atol=1e-4)


def test_half_precision_weights_in_float32_arithmetic():
    model = tiny.build("llama", "eager", torch.bfloat16)
    found = sweep(model, TASK, STR, gap, MIDDLE, precision="float32")
    np.testing.assert_allclose(found.per_example, by_hooks(model.float()), atol=1e-4, rtol=0)
