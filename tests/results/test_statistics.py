"""Intervals, rankings and sums of layers, against known truths."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import result, said
from scipy.stats import binom, ttest_1samp
from tiny import EXAMPLES, GN, LD, STR, TASK, sweep

import patchkit as pk
from patchkit.jobs.stage import Ledger
from patchkit.results.statistics import rank_correlation


@pytest.mark.parametrize("ratio", [False, True])
def test_95_percent_intervals_cover_the_truth(ratio):
    rng, covered = np.random.default_rng(0), []
    for _ in range(20):  # each of the 100 cells is an experiment of its own
        gaps = rng.gamma(4, 1, (100, 100))
        gains = 0.3 * gaps + rng.normal(0, 0.5, gaps.shape)
        (low, high), truth = (result(gains, gaps).interval(), 0.3) if ratio else (result(gains).interval(), 1.2)
        covered.append((low <= truth) & (truth <= high))
    assert 0.92 <= np.mean(covered) <= 0.98


def test_interval_matches_the_normal_one_on_a_large_sample():
    values = np.random.default_rng(0).normal(1, 2, (4000, 3))
    half = 1.645 * values.std(0) / np.sqrt(4000)
    np.testing.assert_allclose(result(values).interval(0.9), [values.mean(0) - half, values.mean(0) + half], atol=0.006)


def test_a_ratios_parts_are_resampled_together():
    gaps = np.random.default_rng(0).gamma(1, 1, (30, 1))
    np.testing.assert_allclose(result(0.4 * gaps, gaps).interval(), 0.4)


@pytest.mark.parametrize("size", [4, 8, 20, 100])
@pytest.mark.parametrize("name", ["LD", "P", "KL"])
def test_intervals_cover_a_real_sweeps_effects(ioi_layers, name, size):
    population = ioi_layers["STR", name]
    drawn = np.random.default_rng(0).integers(len(population.numerator), size=(size, 10_000))  # a sample to a column
    low, high = result(population.numerator[drawn], population.denominator[drawn] if name == "LD" else None).interval()
    covered = (low <= population.effect) & (population.effect <= high)
    assert 0.92 <= np.mean(covered) <= 0.98 if size == 100 else np.mean(covered) >= 0.9


@pytest.mark.parametrize("size", [20, 50, 100])
@pytest.mark.parametrize("name", ["P", "KL"])
def test_real_effects_centred_to_zero_seldom_have_a_finding(ioi_layers, name, size):
    population = ioi_layers["STR", name]
    centred = population.numerator - population.effect
    samples = np.random.default_rng(0).integers(len(centred), size=(500, size))
    assert np.mean([bool(result(centred[drawn]).detected()) for drawn in samples]) <= 0.06
    assert set(population.top(2)) <= set(population.detected())


@pytest.fixture(scope="module")
def ioi_layers(pretrained):
    metrics = {"LD": LD, "P": pk.Probability(), "KL": pk.KLDivergence()}
    model = pretrained("distilbert/distilgpt2")
    return pk.compare(model, pk.tasks.ioi(200), {"STR": STR}, metrics, pk.SingleLayer("attn_out"), progress=False)


@pytest.mark.parametrize("size", [2, 4, 8, 20])
@pytest.mark.parametrize("shape", ["normal", "long tail", "long tail below zero", "weak denominator"])
def test_intervals_cover_on_few_examples(shape, size):
    rng = np.random.default_rng(0)
    noise, gaps = rng.normal(size=(size, 4000)), rng.normal(0.5, 1, (size, 4000))  # each cell is an experiment
    tail = rng.exponential(1, noise.shape)
    found, truth = {
        "normal": (result(noise + 1), 1),
        "long tail": (result(tail), 1),
        "long tail below zero": (result(-tail), -1),
        "weak denominator": (result(2 * gaps + noise - 0.5, gaps), 1),
    }[shape]
    low, high = found.interval()
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9


def test_the_bound_towards_zero_is_students_or_fiellers():
    gains = np.array([3.0, 4, 5, 6, 7])
    assert result(gains[:, None]).interval()[0, 0] == pytest.approx(ttest_1samp(gains, 0).confidence_interval().low)
    gains, gaps = np.array([1.0, 2.2, 2.5, 2.8, 4]), np.array([4.0, 4.5, 5, 5.5, 6])
    low = result(gains[:, None], gaps[:, None]).interval()[0, 0]
    assert ttest_1samp(gains - low * gaps, 0).pvalue == pytest.approx(0.05)


def test_a_ratio_whose_denominator_may_be_zero_is_unbounded_and_says_so():
    found = result([[1.0], [2], [1], [3]], [[2.0], [0.1], [3], [0.2]])
    assert found.interval().tolist() == [[-np.inf], [np.inf]]
    assert "intervals unbounded" in found.warnings[0]
    assert np.isfinite(found.plot().axes[0].get_ylim()).all()


def success(clean, corrupted, patched):
    return (patched.logit_diff > 0).float()


def test_the_intervals_of_a_metric_of_0_or_1_cover_every_rate_and_stay_in_range():
    successes = np.arange(13)
    found = result(np.arange(12)[:, None] < successes, metric=success)
    low, high = found.interval()
    assert (low[0], high[0]) == pytest.approx((0, 0.2820), abs=1e-4)  # Agresti and Coull's, for 0 of 12
    assert (low >= 0).all() and (high <= 1).all()
    for rate in np.linspace(0.01, 0.99, 50):
        assert binom.pmf(successes, 12, rate) @ ((low <= rate) & (rate <= high)) >= 0.92


def test_twelve_failures_do_not_prove_a_rate_or_a_difference_of_zero(model):
    def never(clean, corrupted, patched):
        return 0 * patched.logit_diff

    found = sweep(model, pk.tasks.arithmetic("+", 12, shots=0, only_correct=False), STR, never)
    for low, high in found.interval(), pk.contrast(found, found).interval():
        assert (low < -0.2).all() and (high > 0.2).all()
    assert not found.detected()


@pytest.mark.parametrize("corruption", [STR, GN])
def test_copies_of_one_example_are_one_example(model, corruption, tmp_path):
    sweep(model, pk.Task([EXAMPLES[0]] * 20), corruption, LD).save(tmp_path / "copies")
    found = pk.Result.load(tmp_path / "copies")
    with pytest.raises(pk.PatchkitError, match="has one"):
        found.interval()
    assert "19 of 20 examples are copies" in said(found)
    assert "Untested" in said(found.detected())


@pytest.mark.parametrize("metric", [LD, pk.Probability()])
def test_repeating_a_task_does_not_narrow_its_intervals(model, metric):
    once = sweep(model, TASK, STR, metric)
    repeated = sweep(model, pk.Task([*TASK] * 5), STR, metric)
    np.testing.assert_allclose(repeated.interval(0.3), once.interval(0.3), rtol=1e-3, atol=1e-6)
    later = repeated.sel(example=range(len(TASK), 3 * len(TASK)))
    np.testing.assert_allclose(later.interval(0.3), once.interval(0.3), rtol=1e-3, atol=1e-6)
    assert pk.contrast(repeated, once).info["contrast"]["paired"]


def pooled(values, pools, **info):
    count = len(values)
    ledger = Ledger((1, 1), count, np.arange(values.shape[1]), at_once=True, pools=pools)
    parts = np.broadcast_to(values, (1, 1, 2, *values.shape))
    ledger.add(ledger.part(np.arange(count))._replace(values=parts))
    return result(ledger.values[0, 0, 0], prompts=[f"prompt {i}" for i in range(count)], pooled=pools, **info)


def test_pools_of_unequal_size_add_no_variance():
    np.testing.assert_allclose(pooled(np.ones((250, 2)), 100).interval(), 1)
    values = np.random.default_rng(0).normal(5, 1, (250, 1000))
    found = pooled(values, 100)
    np.testing.assert_allclose(found.effect, values.mean(0))
    assert np.mean(found.effect - found.interval()[0]) == pytest.approx(1.98 / 250**0.5, rel=0.1)


def test_copies_are_no_evidence_in_pools_either():
    values = np.tile(np.random.default_rng(0).normal(5, 1, (25, 1000)), (10, 1))
    low, high = pooled(values, 100, copies=[[index, index % 25] for index in range(25, 250)]).interval()
    assert 0.93 <= np.mean((low <= 5) & (high >= 5)) <= 0.99


def test_a_gap_below_zero_is_said_to_reverse_the_signs():
    (warning,) = result(np.ones((4, 1)), [[-7.0], [-8], [-8.6], [-8]], metric=LD).warnings
    assert "-7.9 ± 1.06 at 95%, is below zero, so the effects' signs are reversed" in warning


def test_intervals_refuse_one_example_and_percentages():
    with pytest.raises(pk.PatchkitError, match="has one"):
        result([[1.0, 2.0]]).interval()
    with pytest.raises(pk.PatchkitError, match=r"such as 0\.95"):
        result([[1.0], [2.0]]).interval(95)


def test_top_ranks_by_size_and_keeps_the_sign():
    assert list(result([[[0.1, -3], [2, 0]]]).top(2).items()) == [((0, 1), -3), ((1, 0), 2)]
    assert result([[0.1, -3, 2]]).top(1) == {1: -3}


def test_rank_correlation_averages_ties():
    assert rank_correlation(np.array([1, 2, 2, 9]), np.array([1, 3, 2, 4])) == pytest.approx(3 / 10**0.5)
    assert np.isnan(rank_correlation(np.ones(3), np.arange(3)))


def test_a_zero_denominator_is_refused_and_an_unclear_one_is_flagged_everywhere():
    with pytest.raises(pk.PatchkitError, match="mean denominator"):
        result([[1.0], [1.0]], [[2.0], [-2.0]])
    shaky = result([[1.0], [1.0], [1.0]], [[2.0], [-2.0], [0.5]])
    both = pk.Comparison({("noise", "gain"): shaky})
    shown = [shaky, shaky.top(), both, both.summary(), shaky.to_pandas().attrs, shaky.to_xarray().attrs]
    texts = [*map(repr, shown), shaky._repr_html_(), shaky.plot().get_supxlabel(), both.plot().get_supxlabel()]
    assert all("not clearly above zero" in " ".join(text.split()) for text in texts)
    assert result([[1.0], [1.0], [1.0]], [[2.0], [2.1], [1.9]]).warnings == []


def test_summed_adds_the_layers_of_each_window():
    layers = result([[1, 10, 100, 1000]])
    assert layers.summed(3).effect.tolist() == [11, 111, 1110, 1100]
    assert layers.summed(2).effect.tolist() == [1, 11, 110, 1100]


def test_summed_refuses_what_does_not_add_up(model):
    with pytest.raises(pk.PatchkitError, match="every layer"):
        sweep(model, TASK, STR, LD, pk.SingleLayer(layers=[0, 1])).summed(3)
    with pytest.raises(pk.PatchkitError, match="single layers"):
        sweep(model, TASK, STR, LD, pk.SlidingWindow(2)).summed(3)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(2, 40), st.integers(0, 1000), st.floats(0.1, 100))
def test_intervals_nest_and_a_ratio_ignores_its_parts_scale(count, seed, scale):
    gains, gaps = np.random.default_rng(seed).gamma(2, 1, (2, count, 3))
    found = result(gains, gaps)
    narrow, wide = found.interval(0.5), found.interval(0.99)
    assert (wide[0] <= narrow[0]).all() and (narrow[0] <= narrow[1]).all() and (narrow[1] <= wide[1]).all()
    np.testing.assert_allclose(result(scale * gains, scale * gaps).interval(0.5), narrow)
    np.testing.assert_allclose(found.per_example.mean(0), gains.sum(0) / gaps.sum(0))


def test_a_pair_and_its_mirror_are_one_sample():
    words = ["cat", "dog", "bird", "fish", "tree", "house"]
    pairs = [
        (f"the {first} sat on", f"the {second} sat on") for first, second in zip(words[::2], words[1::2], strict=True)
    ]
    examples = [
        pk.Example(own, "a", counterfactual=other, foil="the") for pair in pairs for own, other in (pair, pair[::-1])
    ]
    result = tiny.sweep(tiny.shared("llama"), pk.Task([*examples, examples[1]]), tiny.STR, pk.LogitDifference(None))
    assert result._effects.count == 3
    assert "which left 6. A pair and its mirror image counted as one sample, which left 3." in result.methods()

    paired = result.sel(example=range(6))
    by_pair = replace(paired.sel(example=[0, 2, 4]), numerator=paired.numerator.reshape(3, 2, -1).mean(1))
    np.testing.assert_allclose(paired.interval(), by_pair.interval())
    assert result.sel(example=[0, 1]).interval().shape == (2, 3)
