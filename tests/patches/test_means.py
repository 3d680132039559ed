"""Means and looks against plain forward passes."""

import numpy as np
import peft
import pytest
import reference
import tiny
import torch
from tiny import sweep

import patchkit as pk

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}
PROMPTS = ["the cat sat on", "a dog ran to the house in", "Ann met a big cat near", "the red bird saw"]
TASK = pk.Task(
    pk.Example(prompt, "the", counterfactual=prompt.replace(" ", " small ", 1), foil="a") for prompt in PROMPTS
)
TAP = "mlp_out", 1
THE = tiny.tokenizer().encode(" the")[0]


def last_tokens(model):
    found = (reference.recorded(model, tiny.tokenizer().encode(prompt), [TAP])[TAP][0][-1] for prompt in PROMPTS)
    return torch.stack(list(found))


def logprobs(model, change=lambda row: row):
    action = *TAP, lambda units: units[0][-1].copy_(change(units[0][-1]))
    return np.array([reference.run(model, tiny.tokenizer().encode(own), [action])[-1, THE].item() for own in PROMPTS])


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("beside", [[], [tiny.STR]], ids=["alone", "beside a corruption"])
def test_a_feature_is_ablated_to_its_own_mean(method, beside):
    """It fires in one prompt of four, and not on their mean activation."""
    model = tiny.shared("llama", dtype=torch.float64)
    rows = last_tokens(model)
    reader = torch.linalg.pinv(rows)[:, :1]
    writer = 1e-3 * torch.randn(1, 32, generator=torch.Generator().manual_seed(0)).to(rows)
    features = pk.Features(lambda x: (5.68 * x @ reader - 2.84).relu(), lambda f: f @ writer)
    np.testing.assert_allclose(features.encode(rows).flatten().cpu(), [2.84, 0, 0, 0], atol=1e-6)
    assert features.encode(rows.mean(0)) == 0

    expected = logprobs(model) - logprobs(model, lambda row: row + (0.71 - features.encode(row)) @ writer)
    each = pk.SingleLayer(layers=[1], units=features)
    for patcher in each, pk.SingleLayer(layers=[1], value=features.together):
        found = tiny.compare(model, TASK, [pk.MeanAblation(), *beside], [tiny.answer], patcher, method=method)
        np.testing.assert_allclose(found[pk.MeanAblation(), tiny.answer].per_example.ravel(), expected, rtol=0.02)


@pytest.fixture
def mixes_the_batch():
    """Lily chooses its experts from all tokens of a call."""
    model = tiny.build("llama")
    peft.get_peft_model(model, peft.LilyConfig(target_modules=["up_proj", "down_proj"], r=4, num_B=4))
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lily" in name:
                weight.copy_(0.4 * torch.randn(weight.shape, generator=rng))
    return model.eval()


def test_activations_are_those_of_one_prompt_at_a_time(mixes_the_batch):
    found = pk.activations(mixes_the_batch, TASK, "mlp_out", layers=[1], **QUIET)
    np.testing.assert_allclose(found[:, 0], last_tokens(mixes_the_batch).cpu(), atol=1e-4)


def test_so_are_predictions(mixes_the_batch):
    found = pk.predict(mixes_the_batch, TASK, top=1, **QUIET)["clean"]
    expected = [reference.run(mixes_the_batch, tiny.tokenizer().encode(own))[-1].max().exp().item() for own in PROMPTS]
    np.testing.assert_allclose([own.top[0][1] for own in found], expected, atol=1e-5)


def test_so_are_means(mixes_the_batch):
    model, mean = mixes_the_batch, last_tokens(mixes_the_batch).mean(0)
    found = sweep(model, TASK, pk.MeanAblation(), tiny.answer, pk.SingleLayer(layers=[1]), may_fall_back=True)
    np.testing.assert_allclose(found.per_example[:, 0], logprobs(model) - logprobs(model, lambda _: mean), atol=1e-4)


def test_predict_stops_where_generate_does(model):
    tokens = torch.tensor([tiny.tokenizer().encode(PROMPTS[0])], device=model.device)
    said = model.eval().generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :].tolist()
    model.generation_config.eos_token_id = [1, said[2]]
    expected = model.generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :]
    assert len(expected) < 6
    assert pk.predict(model, TASK[:1], new_tokens=6, **QUIET)["clean"][0].text == tiny.tokenizer().decode(expected)
