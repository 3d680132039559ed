"""`activations` and `predict` against bare hooks."""

import numpy as np
import pytest
import reference
import tiny
import torch
from interventions import encode
from patching import UNEQUAL, ZERO
from tiny import EXAMPLES, STR, TASK

import patchkit as pk

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}


@pytest.mark.parametrize("site", tiny.DENSE_SITES)
def test_activations_equal_bare_hooks(site):
    model = tiny.shared("llama", "eager")
    everywhere = pk.activations(model, TASK, site, "all", max_tokens=12, **QUIET)
    last = pk.activations(model, TASK, site, layers=[-1], **QUIET)
    assert last.dims[:2] == ("example", "layer") and "position" not in last.dims and list(last.layer) == [2]
    assert ("head" in last.dims) == (site in ("head", "q", "k", "v", "pattern"))
    for index, example in enumerate(EXAMPLES):
        tokens = encode(example.prompt)
        expected = torch.stack(reference.recorded(model, tokens, [(site, 2)])[site, 2], 1).cpu().numpy()
        found = everywhere.sel(example=index, layer=2).values
        assert np.isnan(found[len(tokens) :]).all()
        for values, wanted in (found[: len(tokens)], expected), (last.values[index, 0], expected[-1]):
            values = values[..., : len(tokens)] if site == "pattern" else values
            np.testing.assert_allclose(values.ravel(), wanted.ravel(), atol=1e-4)


def test_activations_of_the_corrupted_run_under_a_given_patch(model):
    given = [pk.Patch("mlp_out", 0, at="all", value=ZERO)]
    found = pk.activations(
        model, pk.Task(UNEQUAL), "resid_post", ["key.last", "last"], corruption=STR, given=given, **QUIET
    )
    silence = [("mlp_out", 0, lambda units: units[0].zero_())]
    expected = reference.recorded(model, encode(UNEQUAL[1].counterfactual), [("resid_post", 1)], silence)[
        "resid_post", 1
    ][0]
    np.testing.assert_allclose(found.sel(example=1, layer=1), expected[-2:].cpu(), atol=1e-4)
    assert list(found.position) == ["key.last", "last"]


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_predictions_equal_greedy_decoding_with_bare_hooks(family):
    model, tap = tiny.shared(family), ("resid_pre", 1)
    found = pk.predict(model, TASK, corruption=STR, patches=[pk.Patch(*tap)], top=3, new_tokens=3, **QUIET)
    for index, example in enumerate(EXAMPLES):
        clean, corrupted = encode(example.prompt), encode(example.counterfactual)
        for run, prompt in {"clean": clean, "corrupted": corrupted, "patched": corrupted}.items():
            said, tops = [], []
            for _ in range(3):
                restore = reference.writer(
                    reference.recorded(model, clean + said, [tap]), *tap, None, slice(len(clean) - 1, None)
                )
                tops.append(reference.run(model, prompt + said, [restore] * (run == "patched"))[-1].exp().topk(3))
                said.append(int(tops[-1].indices[0]))
            assert found[run][index].text == tiny.tokenizer().decode(said)
            np.testing.assert_allclose([share for _, share in found[run][index].top], tops[0].values.cpu(), atol=1e-5)
    assert len(found.to_pandas()) == 4 * 3 * 3


def test_with_no_corruption_the_clean_run_is_patched(model):
    task = pk.Task([pk.Example("the <b> cat", "sat")])
    found = pk.predict(model, task, patches=[pk.Patch("mlp_out", 1, value=ZERO)], **QUIET)
    expected = reference.run(model, encode("the <b> cat"), [("mlp_out", 1, lambda units: units[0][-1].zero_())])[-1]
    assert list(found.runs) == ["clean", "patched"]
    assert found["patched"][0].top[0][1] == pytest.approx(float(expected.max().exp()), abs=1e-5)
    assert "<b>" in repr(found) and "<b>" not in found._repr_html_()
    with pytest.raises(pk.PatchkitError, match=r"value=None.*no other run"):
        pk.predict(model, task, patches=[pk.Patch("mlp_out", 1)], **QUIET)
    with pytest.raises(pk.PatchkitError, match="no run of its own"):
        pk.activations(model, task, "mlp_out", corruption=ZERO, **QUIET)


def test_a_listed_span_need_be_one_token_only_in_the_run_that_is_read(model):
    example = pk.Example("the big cat sat on", "a", counterfactual="the dog sat on", spans={"pet": "big cat"})
    options = {"tokenizer": tiny.tokenizer(), "progress": False}
    found = pk.activations(
        model,
        pk.Task([example]),
        "mlp_out",
        ["pet"],
        corruption=lambda p, _: p.embed(p.counterfactual_tokens),
        **options,
    )
    expected = pk.activations(model, pk.Task([pk.Example("the dog", "a")]), "mlp_out", **options)
    np.testing.assert_allclose(found[:, :, 0], expected, atol=1e-5)
    with pytest.raises(pk.PatchkitError, match="must be one token"):
        pk.activations(model, pk.Task([example]), "mlp_out", ["pet"], **options)


def test_activations_are_labelled_with_the_tokens_of_the_run_that_is_read(model):
    examples = [pk.Example("the $ the $ é", counterfactual="a big cat sat on the $ é"), EXAMPLES[0]]
    options = {"corruption": STR, "layers": [1], **QUIET}
    last = pk.activations(model, pk.Task(examples), "mlp_out", **options)
    assert list(last.token.values) == ["⋯", " on"]  # the second byte of a character
    patterns = pk.activations(model, pk.Task(examples), "pattern", "all", **options)
    assert "".join(patterns.token.values[1]) == EXAMPLES[0].counterfactual
    assert list(patterns.key_label.values[1, 2:5]) == ["2:  sat", "3:  on", "4: "]
    axes = patterns.isel(example=0, layer=0, head=0).plot(x="key_label", y="query_label").axes
    axes.figure.canvas.draw()
    assert len(axes.get_xticklabels()) == len(encode(examples[0].counterfactual))
