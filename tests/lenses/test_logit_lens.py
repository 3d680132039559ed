"""`logit_lens` against bare hooks."""

from dataclasses import replace
from random import Random

import bare_lenses
import matplotlib.pyplot as plt
import numpy as np
import pytest
import reference
import tiny
import torch
from bare_lenses import EXAMPLES, FAMILIES, QUIET, TASK
from counting import Traffic
from interventions import encode
from patching import ZERO
from prompts import refused
from tiny import STR

import patchkit as pk
from patchkit.runtime.final_steps import FinalSteps


def check(found, logprobs, answer, foil):
    """One reading, against the log-probabilities that it should be of."""
    best = logprobs.exp().topk(found.sizes["top"])
    assert list(found.top_token.values) == [tiny.tokenizer().decode([token]) for token in best.indices]
    np.testing.assert_allclose(found.top_probability, best.values, atol=2e-5)
    assert float(found.probability) == pytest.approx(float(logprobs[answer].exp()), rel=1e-3)
    assert float(found.logit_diff) == pytest.approx(float(logprobs[answer] - logprobs[foil]), abs=1e-4)
    assert int(found["rank"]) == 1 + (logprobs > logprobs[answer]).sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_layer_is_the_models_output_and_the_first_equals_bare_hooks(family):
    model = tiny.shared(family)
    lens = pk.logit_lens(model, TASK, top=2, **QUIET)
    assert not lens.warnings and lens["rank"].dims == ("example", "layer")
    for index, example in enumerate(EXAMPLES):
        tokens, *sought = bare_lenses.tokens_of(example)
        found = lens.to_xarray().sel(example=index)
        check(found.sel(layer=2), reference.run(model, tokens)[-1].cpu(), *sought)
        check(found.sel(layer=0), bare_lenses.lens(model, tokens, 0)[-1], *sought)


@pytest.mark.parametrize("options", [{"max_tokens": 12}, {"engine": "plain"}], ids=str)
@pytest.mark.parametrize("patches", [[], [pk.Patch("resid_post", 1)]], ids=["unpatched", "patched"])
def test_every_position_of_every_run_under_a_given_patch(patches, options):
    model = tiny.shared("gemma2")
    example = pk.Example("Ann met a big dog in", "New York", counterfactual="Ann met a cat in", foil="New Delhi")
    given = [pk.Patch("mlp_out", 0, at="all", value=ZERO)]
    silence = [("mlp_out", 0, lambda units: units[0].zero_())]
    task = pk.Task([EXAMPLES[0], example])
    lens = pk.logit_lens(model, task, "all", corruption=STR, patches=patches, given=given, top=2, **QUIET, **options)

    clean, *sought = bare_lenses.tokens_of(example)
    corrupted, *_ = bare_lenses.tokens_of(example, example.counterfactual)
    source = reference.recorded(model, clean, [("resid_post", 1)], silence)
    restore = reference.writer(source, "resid_post", 1, positions=slice(-2, None))
    runs = {"clean": (clean, []), "corrupted": (corrupted, []), "patched": (corrupted, [restore])}
    assert list(lens["run"].values) == list(runs)[: 2 + len(patches)]
    for run in lens["run"].values:
        tokens, actions = runs[run]
        found = lens.to_xarray().sel(run=run, example=1)
        assert "".join(found.token.values) == tiny.tokenizer().decode(tokens)
        assert found.probability[:, len(tokens) :].isnull().all()
        for layer in 1, 2:
            for position, logprobs in enumerate(bare_lenses.lens(model, tokens, layer, silence + actions)):
                check(found.sel(layer=layer, position=position), logprobs, *sought)
    table = lens.to_pandas()
    assert len(table) == lens["rank"].count() and table.top_tokens.map(len).eq(2).all()


def test_an_ablation_is_made_in_the_clean_run(model):
    lens = pk.logit_lens(model, TASK, [1, "last"], corruption=ZERO, patches=pk.Patch("head", 1, unit=2), **QUIET)
    tokens, *sought = bare_lenses.tokens_of(EXAMPLES[2])
    expected = bare_lenses.lens(model, tokens, 1, [("head", 1, lambda units: units[2][-2:].zero_())])
    found = lens.to_xarray().sel(run="patched", example=2, layer=1)
    check(found.sel(position=1), expected[1], *sought)
    check(found.sel(position="last"), expected[-1], *sought)
    assert list(lens["run"].values) == ["clean", "patched"] and "zero ablation" in repr(lens)


@pytest.mark.parametrize("corruption", [STR, tiny.GN, pk.MeanAblation(), pk.ResampleAblation()], ids=repr)
def test_runs_mean_what_they_do_in_predict(corruption):
    task = pk.Task([replace(example, answer="Paris", foil="Rome") for example in tiny.EXAMPLES])
    rng = Random(repr(corruption))
    sites = rng.sample(["resid_pre", "resid_mid", "attn_out", "mlp_out", "head", "neuron", "k"], 3)
    patches = [pk.Patch(site, rng.randrange(3), at=rng.choice(["last", "key"])) for site in sites]
    patches.append(pk.Patch("resid_post", 1, at="all", value=pk.Steer(torch.ones(32), 0.5)))
    patches.append(pk.Patch("q", 2, value=pk.From(tiny.shared("mistral"), layer=1)))
    options = {"corruption": corruption, "patches": patches, "seed": 3, **QUIET}
    lens = pk.logit_lens(tiny.shared("llama"), task, **options)
    predictions = pk.predict(tiny.shared("llama"), task, **options)
    assert list(lens["run"].values) == list(predictions.runs)
    for run, found in predictions.runs.items():
        expected = [[probability for _, probability in own.top] for own in found]
        np.testing.assert_allclose(lens["top_probability"].sel(run=run, layer=2), expected, atol=1e-5)


def test_answers_and_foils_may_be_missing(model):
    task = pk.Task([pk.Example("the <b> $cat$"), pk.Example("a dog is", "12"), EXAMPLES[0]])
    lens = pk.logit_lens(model, task, layers=[-1], **QUIET)
    assert list(lens["answer"].values) == ["", "1", " the"]  # a lone space decides nothing
    assert list(lens["rank"].isnull()[:, 0]) == [True, False, False]
    assert list(lens["logit_diff"].isnull()[:, 0]) == [True, True, False]
    for row, text in enumerate(["the <b> $cat$", "a dog is "]):
        best = reference.run(model, encode(text))[-1].exp().max()
        assert float(lens["top_probability"][row, 0, 0]) == pytest.approx(float(best), abs=1e-5)
    assert "<b>" in repr(lens) and "<b>" not in lens._repr_html_()
    assert r"\$cat\$" in lens.plot().get_suptitle()
    with refused("'rank' needs an answer"):
        lens.plot("rank")


def overflow(current, other):
    return torch.full_like(current, 3e38)


def test_what_has_no_one_token_to_follow_is_refused(model):
    with refused("Example 3.*set of answers"):
        pk.logit_lens(model, tiny.TASK, **QUIET)
    with refused("' New York' begins with all the tokens of ' New'"):
        pk.logit_lens(model, pk.Task([pk.Example("the cat is in", "New", foil="New York")]), **QUIET)
    with refused("Example 1.*a later token decides it"):
        pk.logit_lens(model, TASK, patches=[pk.Patch("mlp_out", 1, value=torch.ones(32))], **QUIET)
    with refused("no run of its own"):
        pk.logit_lens(model, TASK, corruption=ZERO, **QUIET)
    with refused("NaN or infinity in the patched run"):
        pk.logit_lens(model, TASK, patches=[pk.Patch("mlp_out", layer, value=overflow) for layer in (0, 1)], **QUIET)


def steer_fourth_token(module, arguments, output):
    output = output.clone()
    output[:, 3] += 1
    return output


def test_a_hook_in_a_block_stays_and_one_that_singles_out_a_position_after_the_blocks_is_refused(model):
    model.model.layers[2].register_forward_hook(steer_fourth_token)
    model.model.norm.register_forward_hook(lambda module, arguments, output: output.flip(-1))
    tokens, *sought = bare_lenses.tokens_of(EXAMPLES[0])
    found = pk.logit_lens(model, TASK, **QUIET).to_xarray().sel(example=0)
    for layer in 0, 2:
        check(found.sel(layer=layer), bare_lenses.lens(model, tokens, layer)[-1], *sought)
    model.model.norm.register_forward_hook(steer_fourth_token)
    with refused("llama model do not follow.*model.norm"):
        pk.logit_lens(model, TASK, **QUIET)


def test_half_precision_is_left_where_it_would_show():
    model = tiny.build("gpt_neox", dtype=torch.bfloat16)
    true = pk.logit_lens(tiny.build("gpt_neox", dtype=torch.bfloat16).float(), TASK, **QUIET)["logit_diff"]
    errors = {}
    for precision in "model", "auto", "float32":
        found = pk.logit_lens(model, TASK, precision=precision, **QUIET)["logit_diff"]
        errors[precision] = float((abs(found - true).max("layer") / abs(true).max("layer")).max())
    assert errors["float32"] < 1e-3 < errors["model"] and errors["auto"] < 0.03


def test_logits_are_made_a_tile_at_a_time_and_work_does_not_follow_the_examples(model, monkeypatch):
    task = pk.Task([pk.Example(f"the cat {number} sat on", "the", foil="a") for number in range(10, 50)])
    whole = pk.logit_lens(model, task, "all", **QUIET)["probability"]
    pk.logit_lens(model, task[:4], "all", **QUIET)  # at first, kernels are timed
    with Traffic() as few:
        pk.logit_lens(model, task[:4], "all", **QUIET)
    with Traffic() as many:
        pk.logit_lens(model, task, "all", **QUIET)
    assert many.waits <= few.waits and many.copies <= few.copies

    sizes = []
    softmax = torch.Tensor.softmax
    monkeypatch.setattr(torch.Tensor, "softmax", lambda logits, dim: sizes.append(len(logits)) or softmax(logits, dim))
    monkeypatch.setattr(FinalSteps, "tile", 2)
    np.testing.assert_allclose(pk.logit_lens(model, task[:2], "all", **QUIET)["probability"], whole[:2], rtol=1e-3)
    assert max(sizes) == 2


def test_figures_show_the_numbers(model):
    lens = pk.logit_lens(model, TASK, corruption=STR, **QUIET)
    (axes,) = lens.plot().axes
    lines = {line.get_label(): line.get_ydata() for line in axes.lines}
    np.testing.assert_allclose(lines["corrupted"], lens["logit_diff"].sel(run="corrupted").mean("example"))
    assert "token replacement" in axes.get_title() and axes.get_ylabel() == "mean logit difference"
    axes = plt.figure().add_subplot()
    lens.plot("rank", ax=axes)
    np.testing.assert_allclose(axes.lines[1].get_ydata(), lens["rank"].sel(run="clean").median("example"))

    everywhere = pk.logit_lens(model, TASK, "all", **QUIET)
    axes = everywhere.plot("logit_diff", example=2).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()][-3:] == ["tree", "in", "New"]
    np.testing.assert_allclose(axes.images[0].get_array(), everywhere["logit_diff"][2].dropna("position"))
    with refused("Unknown kept example 7"):
        lens.plot(example=7)
