"""`logit_attribution` against each unit's own vector, and its `Result`."""

from dataclasses import replace

import bare_lenses
import numpy as np
import peft
import pytest
import tiny
import torch
from bare_lenses import EXAMPLES, FAMILIES, QUIET, TASK
from counting import Traffic
from patching import ZERO
from prompts import refused

import patchkit as pk
from patchkit.models.inspection import inspect_model

SITES = "head", "neuron", "attn_out", "mlp_out"


def sums(result):
    return result.per_example.reshape(len(result.prompts), -1).sum(1) + result.baselines["rest"]


def check(model, site, actions=(), atol=1e-4, **options):
    result = pk.logit_attribution(model, TASK, site, **QUIET, **options)
    assert not result.info["audits_failed"]
    totals = [bare_lenses.logit_difference(model, example, actions) for example in EXAMPLES]
    np.testing.assert_allclose(sums(result), totals, atol=atol)
    assert result.effect.sum() + result.info["rest"] == pytest.approx(np.mean(totals), abs=atol)
    expected = bare_lenses.attribution(model, EXAMPLES[1], site, result.coords["layer"][-1], actions)
    np.testing.assert_allclose(np.ravel(result.per_example[1, -1]), expected, atol=atol)
    assert expected.abs().max() > 5 * atol


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "opt-post_norm"])
def test_units_equal_their_own_vectors_and_sum_with_the_rest(family):
    model = tiny.shared(family)
    with torch.no_grad():
        present = {tap.site for tap in inspect_model(model.eval(), None, [(2, 3, 4)]).places}
    for site in ("head" if "head" in present else "attn_out"), ("neuron" if "neuron" in present else "mlp_out"):
        if site in present:
            check(model, site)


@pytest.mark.parametrize("site", SITES)
def test_a_projection_after_the_final_norm(site):
    check(tiny.shared("opt", word_embed_proj_dim=16), site)


@pytest.mark.parametrize("options", [{"engine": "plain"}, {"max_tokens": 8}, {"layers": [0, -2]}], ids=str)
def test_options(options):
    check(tiny.shared("gemma2"), "head", **options)


def test_a_stream_that_is_no_sum_is_refused():
    with refused("This opt model has no direct logit attribution"):
        pk.logit_attribution(tiny.shared("opt-post_norm"), TASK, **QUIET)


def test_what_cannot_be_attributed_is_refused(model):
    with refused("Unknown site that writes to the stream 'q'"):
        pk.logit_attribution(model, TASK, "q", **QUIET)
    with refused("Example 0.*has no foil"):
        pk.logit_attribution(model, pk.Task([pk.Example("the cat", "sat")]), **QUIET)
    with refused("Example 3.*set of answers"):
        pk.logit_attribution(model, tiny.TASK, **QUIET)


def test_given_patches_hold_unless_they_overwrite_the_sum(model):
    given = [pk.Patch("head", 2, unit=1, value=ZERO, at="all"), pk.Patch("resid_post", 0, at=1, value=ZERO)]
    actions = [("head", 2, lambda units: units[1].zero_()), ("resid_post", 0, lambda units: units[0][1].zero_())]
    check(model, "head", actions, given=given)
    for site in "attn_out", "resid_mid":
        with refused(f"Example 0.*overwrites {site} of layer 1"):
            pk.logit_attribution(model, TASK, given=[pk.Patch(site, 1, value=ZERO)], **QUIET)


def test_a_hook_stays_unless_it_adds_to_the_stream_unseen(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, arguments, output: output + 1)
    check(model, "head")
    check(model, "mlp_out")
    with refused(r"sums to .* model\.layers\.1\.mlp.*Try site=\"mlp_out\""):
        pk.logit_attribution(model, TASK, "neuron", **QUIET)
    model.model.layers[1].register_forward_hook(lambda module, arguments, output: output + 1)
    with refused("sums to .*code of yours"):
        pk.logit_attribution(model, TASK, **QUIET)


def test_a_hook_that_adds_to_the_logits_is_refused(model):
    model.register_forward_hook(lambda module, arguments, output: replace(output, logits=output.logits + 1))
    with refused("adds to the logits after the unembedding"):
        pk.logit_attribution(model, TASK, **QUIET)


def test_adapters_on_the_projections_and_the_unembedding(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["o_proj", "down_proj", "lm_head"], init_lora_weights=False, use_dora=True)
    model = peft.inject_adapter_in_model(config, model)
    check(model, "head")
    check(model, "neuron")


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_half_precision_is_left_where_it_would_show(family):
    model = tiny.build(family, dtype=torch.bfloat16)
    true = pk.logit_attribution(tiny.build(family, dtype=torch.bfloat16).float(), TASK, **QUIET).per_example
    errors = {}
    for precision in "model", "auto", "float32":
        found = pk.logit_attribution(model, TASK, precision=precision, **QUIET).per_example
        errors[precision] = (np.abs(found - true).max((1, 2)) / np.abs(true).max((1, 2))).max()
    assert errors["float32"] < 1e-3 < errors["model"] and errors["auto"] < 0.03


def test_waits_and_copies_do_not_follow_the_examples(model):
    task = pk.Task([pk.Example(f"the cat {number} sat on", "the", foil="a") for number in range(10, 50)])
    counts = []
    for size in 4, 40, 4, 40:  # at first, kernels are timed
        with Traffic() as traffic:
            pk.logit_attribution(model, task[:size], "neuron", **QUIET)
        counts.append((traffic.waits, traffic.copies))
    assert counts[2] == counts[3]


@pytest.fixture(scope="module")
def result():
    examples = [
        replace(own, prompt=f"{word} {own.prompt}", meta={"word": word}) for word in ("a", "in") for own in EXAMPLES
    ]
    return pk.logit_attribution(tiny.shared("llama"), pk.Task(examples), **QUIET)


def test_the_rest_follows_selections_groups_contrasts_and_files(result, tmp_path):
    totals = sums(result)
    groups = result.groupby("word")
    contrast = pk.contrast(groups["a"], groups["in"])
    expected = [
        (result.sel(layer=1), totals.mean()),
        (result.sel(head=[0, 3], word="in"), totals[3:].mean()),
        (groups["a"], totals[:3].mean()),
        (contrast, totals[:3].mean() - totals[3:].mean()),
        (contrast.sel(layer=[2]), totals[:3].mean() - totals[3:].mean()),
    ]
    for part, total in expected:
        part.save(tmp_path / "result")
        for own in part, pk.Result.load(tmp_path / "result"):
            assert own.effect.sum() + own.info["rest"] == pytest.approx(total, abs=1e-5)
            assert repr(own) == repr(part) and own.methods() == part.methods()
        low, high = part.interval()
        assert (low <= part.effect).all() and (part.effect <= high).all()


def test_its_words_say_that_nothing_was_patched(result):
    groups = result.groupby("word")
    for shown in result, result.sel(layer=1), pk.contrast(*groups.values()):
        figure = shown.plot()
        title = figure.axes[0].get_title()
        assert "Direct logit attribution of attention heads" in title and "direct contribution" in repr(shown)
        assert "patched nothing" in shown.methods() and "first in which they differed" in shown.methods()
        assert not any(word in title + repr(shown) + shown.methods() for word in ("corrupt", "restored", "lost"))
    assert "each of 4 attention heads in layer 1 " in result.sel(layer=1).methods()
    assert "Direct logit attribution" in groups.plot().get_suptitle()
    assert len(result.to_pandas(per_example=True)) == 6 * 12


def test_it_does_not_pass_for_a_sweep(result):
    swept = tiny.sweep(tiny.shared("llama"), TASK, ZERO, pk.LogitDifference(None), pk.SingleLayer("head"))
    with refused("in different units"):
        pk.contrast(result, swept)
    for use in result.circuit, result.summed:
        with refused("logit attribution made none"):
            use(2)
