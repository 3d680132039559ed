"""Which cells `detected` finds."""

import numpy as np
import pytest
from made_up import result, said, unit_noise
from scipy import stats
from tiny import GN, LD, STR

import patchkit as pk


@pytest.fixture(scope="module")
def languages(pretrained):
    pairs = {"France": "French", "Italy": "Italian", "Japan": "Japanese", "Poland": "Polish"}
    rows = [{"country": country, "language": language} for country, language in pairs.items()]
    task = pk.Task.from_template("People in {country} mostly speak", "{language}", rows, key="country")
    model = pretrained("distilbert/distilgpt2")
    return lambda *where: pk.compare(model, task, [STR], [LD, pk.Probability()], pk.SingleLayer(*where), progress=False)


@pytest.mark.parametrize(
    ("site", "at", "layers"),
    [
        ("resid_post", "key", range(5)),
        ("resid_post", "all", range(6)),
        ("mlp_out", "key", [0]),
        ("attn_out", "last", [4, 5]),
    ],
)
def test_a_few_layers_on_four_examples(languages, site, at, layers):
    comparison = languages(site, at)
    summary = comparison.summary()
    assert sorted(summary.common) == list(layers)
    # Only one disagreement is real: in every example, MLP 3 has several times the share in logits that it has in P.
    assert summary.beyond_noise == ([3] if site == "mlp_out" else [])
    assert ("Found only" in said(summary)) == (site == "mlp_out")
    if site == "mlp_out":
        logits, probability = (own.per_example[:, 3] / own.per_example[:, 0] for own in comparison.values())
        assert (logits > 4 * probability).all()


@pytest.mark.parametrize("count", [1, 4, 50])
@pytest.mark.parametrize(
    ("effects", "found"),
    [
        ([0.99, 0.98, 0.98, 0.97, 0.73, 0], [0, 1, 2, 3, 4]),
        ([0.74, 0.04, 0.04, 0.07, 0.02], [0]),
        ([1] * 6, [0, 1, 2, 3, 4, 5]),
        ([0.5], [0]),
        ([0.11, -1, -0.5, 0.09], [1, 2, 0]),
        ([0, 0, 0], []),
    ],
)
def test_steady_effects_are_found_from_a_tenth_of_the_peak(effects, found, count):
    gaps = np.linspace(1, 2, count)[:, None]
    detected = result(gaps * effects, gaps).detected()
    assert list(detected) == found
    assert ("Untested" in said(detected)) == (count < 20)


@pytest.mark.parametrize(("count", "cells"), [(20, 2), (20, 144), (200, 12)])
def test_in_logits_clearly_not_zero_is_a_t_test_that_allows_for_the_number_of_cells(count, cells):
    values = np.zeros((count, cells))
    values[:, :2] = unit_noise(count, 2) + stats.t.isf(0.025 / cells, count - 1) * np.array([-1.01, 0.99])
    assert list(result(values, metric=LD).detected()) == [0]


def test_pure_noise_seldom_has_a_finding():
    rng = np.random.default_rng(0)
    assert np.mean([bool(result(rng.normal(size=(20, 144)), metric=LD).detected()) for _ in range(1000)]) <= 0.07


@pytest.mark.parametrize("sd", [None, 2])
def test_no_finding_is_as_small_as_rounding(sd):
    steady = np.tile([6e-6, *[1e-7] * 11], (30, 1))
    assert not result(steady, 3.0, metric=LD).detected(sd)
    assert not result(steady[:1], 3.0, metric=LD).detected(sd)
    assert not result(1e4 * steady[:1], 3.0, metric=LD, rounding_error=0.1).detected(sd)
    assert list(result(1e4 * steady, 3.0, metric=LD).detected(sd)) == [0]
    assert list(result(steady, corrupted_probability=1e-5).detected(sd)) == [0]  # which is 60% of P(answer)


def test_a_result_of_rounding_alone_says_so():
    assert "No effect is larger than rounding" in said(result([[6e-6, 2e-6]], 3.0, metric=LD).detected())


def test_few_examples_need_one_sign_among_those_that_the_patch_moves():
    columns = [[1, 2, 9, 1, 3], [-1, -2, -9, 1, -3], [9, -2, 9, -1, 3], [0, 0, 0, 2, 5]]
    assert set(result(np.transpose(columns)).detected()) == {0, 1, 3}


def test_sd_gives_the_papers_rule():
    effects = [[5, -4, 1, *[0] * 17]]  # mean 0.1, standard deviation 1.446
    assert result(effects).detected(sd=2) == {0: 5, 1: -4}
    assert result(effects).detected(3) == {0: 5}
    assert result(np.ones((1, 5))).detected(sd=2) == {}
    for bad in 0, "2", np.nan:
        with pytest.raises(pk.PatchkitError, match="sd must be positive"):
            result(effects).detected(bad)


def test_every_method_finds_the_layers_that_all_rank_highest_on_subject_verb_pairs(gpt2):
    nouns = ["key", "dog", "author", "pilot", "farmer", "senator", "teacher", "book"]
    phrases = ["near the cabinet", "behind the car", "by the window", "next to the guard"]
    task = pk.Task(
        pk.Example(f"The {noun}s {phrase}", "are", counterfactual=f"The {noun} {phrase}", foil="is")
        for noun in nouns
        for phrase in phrases
    )
    both = pk.compare(gpt2, task, [STR, GN], [LD, pk.Probability()], pk.SingleLayer("attn_out"), progress=False)
    top_three = set.intersection(*(set(both[method].top(3)) for method in both))
    assert top_three and top_three <= set(both.summary().common)
