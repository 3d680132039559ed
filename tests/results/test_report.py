"""What `Comparison.summary` says, on made-up values and on GPT-2."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from made_up import result, said, unit_noise
from scipy import stats
from tiny import EXAMPLES, GN, LD, STR, TASK, compare

import patchkit as pk
from patchkit.results.findings import find

A, B, C = ("noise", "gain"), ("swap", "gain"), ("erase", "gain")


def noisy(peaks, seed, spread=0.1, count=50, **info):
    truth = np.zeros(30)
    truth[list(peaks)] = list(peaks.values())
    return result(truth + np.random.default_rng(seed).normal(0, spread, (count, 30)), **info)


def test_common_and_disputed_components_peaks_and_ratios():
    summary = pk.Comparison({A: noisy({3: 1, 7: 0.8}, 0), B: noisy({3: 2, 9: -1.5}, 1)}).summary()
    assert summary.common == [3]
    assert summary.disputed == {7: [A], 9: [B]}
    assert set(summary.beyond_noise) == {7, 9}
    assert summary.peaks[B].place == 3 and summary.peaks[B].value == pytest.approx(2, abs=0.05)
    ratio = summary.ratios["gain", "swap", "noise"]
    assert ratio.interval[0] < 2 < ratio.interval[1] < 2.2
    assert "Every method finds layer 3." in said(summary)
    assert "Found only under noise: layer 7." in said(summary)


@pytest.mark.parametrize(("sd", "threshold"), [(2, 0.55), (None, 0.23)])
def test_two_samples_of_one_truth_seldom_disagree_beyond_noise(sd, threshold):
    truth = {3: 1, 7: threshold, 11: threshold}
    sample = partial(noisy, truth, spread=0.5, metric=LD)  # whose test is a plain t test
    summaries = [pk.Comparison({A: sample(2 * seed), B: sample(2 * seed + 1)}).summary(sd=sd) for seed in range(60)]
    assert sum(bool(summary.disputed) for summary in summaries) > 20
    assert sum(bool(summary.beyond_noise) for summary in summaries) <= 3


@pytest.mark.parametrize("count", [8, 20, 200])
@pytest.mark.parametrize("examples", ["same", "shuffled", "different"])
@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_a_disagreement_is_a_t_test_corrected_for_cells_and_pairs(count, examples, factor):
    """Layer 1 differs by just under or just over the critical value, paired only where the examples are the same."""
    shared, own = 0.02 * unit_noise(count, 2).T
    first, second = np.zeros((2, count, 10))
    first[:, 0] = second[:, 0] = 1
    first[:, 1], second[:, 1] = shared, 0.09 + shared + 2 * own
    error = np.hypot(stats.sem(first[:, 1]), stats.sem(second[:, 1])) if examples == "different" else stats.sem(2 * own)
    first[:, 1] += 0.09 + factor * error * stats.t.isf(0.025 / 10 / 3, count - 1)
    order = np.arange(count)[:: -1 if examples == "shuffled" else 1]
    prompts = [f"{'other' if examples == 'different' else 'prompt'} {index}" for index in order]
    summary = pk.Comparison({A: result(first), B: result(second[order], prompts=prompts), C: result(first)}).summary()
    assert summary.disputed == {1: [A, C]}
    assert summary.beyond_noise == [1] * (factor > 1)
    assert ("Found only" in said(summary)) == (factor > 1)
    assert ("independent samples" in said(summary)) == (examples == "different")


@pytest.mark.parametrize("sd", [None, 2])
def test_the_error_of_a_score_matches_the_jackknife(sd):
    rng = np.random.default_rng(0)
    gaps = rng.gamma(9, 1, (400, 1))
    gains = gaps * [1, 0.6, -0.3, 0, 0] + rng.normal(0, 2, (400, 5))
    without_one = (gains.sum(0) - gains) / (gaps.sum() - gaps)
    scores = stats.zscore(without_one, axis=1) if sd else without_one / without_one[:, :1]
    errors = find(result(gains, gaps)._effects, sd).estimate(np.arange(5)).error
    np.testing.assert_allclose(errors, scores.std(0) * np.sqrt(399), rtol=0.01, atol=1e-12)


def test_a_layer_just_below_the_peak_is_found_by_every_method():
    broad, narrow = noisy({3: 0.295, 4: 0.26, 5: 0.25, 6: 0.2}, 0, 0.05), noisy({3: 0.03, 4: 0.05, 5: 0.01}, 1, 0.005)
    assert set(pk.Comparison({A: broad, B: narrow}).summary().common) == {3, 4, 5}


def test_a_small_steady_effect_is_found_and_a_larger_unsteady_one_is_not():
    noise = unit_noise(50, 2)
    unsteady, steady = [0.01, -0.0019] + noise * [0.0005, 0.0017], [0.01, 0.0014] + noise * [0.0005, 0.0002]
    summary = pk.Comparison({A: result(unsteady), B: result(steady)}).summary()
    assert summary.disputed == {1: [B]} and not summary.beyond_noise


@pytest.mark.parametrize("other", [-0.5, -0.05])
def test_a_change_of_sign_is_named_first(other):
    summary = pk.Comparison({A: noisy({3: 1, 7: 0.5, 9: 0.8}, 0, 0.01), B: noisy({3: 1, 7: other}, 1, 0.01)}).summary()
    assert summary.sign_changes == [7] and set(summary.beyond_noise) == {7, 9}
    assert said(summary).startswith("The sign depends on the method for layer 7.")


def test_opposite_signs_on_few_examples_are_named_but_not_trusted():
    values = np.array([[1, 0.1], [1, 0.9], [1, 0.3], [1, 0.2]])
    summary = pk.Comparison({A: result(values), B: result(values * [1, -1])}).summary()
    assert not summary.sign_changes and "Untested" in said(summary)
    assert "Found with opposite signs, with differences that sampling noise could explain: layer 1." in said(summary)


def test_a_method_too_noisy_to_find_anything_disagrees_with_none():
    one_outlier = np.zeros((50, 30))
    one_outlier[0, [3, 7]] = 1000, 900
    summary = pk.Comparison({A: noisy({3: 1, 7: 0.3, 9: 0.5}, 0, 0.01), B: result(one_outlier)}).summary()
    assert set(summary.disputed) == {3, 7, 9} and not summary.beyond_noise


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [({3: 10, 7: 8, 9: -6}, 1), ({3: 8, 7: 10, 9: -6}, 0.98), ({4: 1}, 0), ({3: -1, 7: -0.8}, -0.91)],
)
def test_agreement_is_not_set_by_idle_cells(theirs, expected):
    summary = pk.Comparison({A: noisy({3: 1, 7: 0.8, 9: -0.6}, 0, 0.01), B: noisy(theirs, 1, 0.01)}).summary()
    assert summary.agreement[A, B] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("counts", [(4, 4), (8, 8), (5, 40)])
def test_the_ratio_of_peaks_is_covered_on_few_examples(counts):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        first, second = (result(rng.gamma(4, scale, (n, 1))) for scale, n in zip((1, 2), counts, strict=True))
        low, high = pk.Comparison({A: first, B: second}).summary().ratios["gain", "swap", "noise"].interval
        covered.append(low <= 2 <= high)
    assert np.mean(covered) >= 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sd", [None, 2])
def test_a_method_with_no_effect_at_all_is_reported(sd):
    summary = pk.Comparison({A: result(np.zeros((50, 30))), B: noisy({3: 1}, 0)}).summary(sd=sd)
    assert summary.disputed == {3: [B]} and "No component" in said(summary)


@pytest.mark.parametrize(
    "coords",
    [{"layer": [0, 1, 2]}, {"layer": [2, 3]}, {"position": [0, 1]}],
    ids=["deeper", "other layers", "other axis"],
)
def test_results_on_different_cells_are_refused(coords):
    (labels,) = coords.values()
    both = pk.Comparison({A: result(np.ones((4, 2))), B: result(np.ones((4, len(labels))), coords=coords)})
    for verb in both.summary, both.to_xarray:
        with pytest.raises(pk.PatchkitError, match="cover different cells"):
            verb()


def test_a_comparison_of_different_examples_says_so():
    both = pk.Comparison({A: noisy({}, 0, count=4, model="small"), B: noisy({}, 0, count=5, model="large")})
    assert "small in" in said(both) and "large in" in said(both)
    with pytest.raises(pk.PatchkitError, match="different examples"):
        both.to_xarray(per_example=True)


@pytest.mark.parametrize("verb", ["summary", "summary(sd=2)", "interval", "detected"])
def test_memory_is_bounded_by_a_chunk_on_a_grid_of_neurons(verb):
    rng = np.random.default_rng(0)
    first, second = (result(rng.normal(0, 0.1, (64, 120, 3072)), rng.gamma(9, 1, (64, 1, 1))) for _ in range(2))
    first.numerator[:, 5, :1000] += 1
    second.numerator[:, 5, 500:1500] += 1
    both = pk.Comparison({A: first, B: second})
    verbs = {"summary": both.summary, "summary(sd=2)": lambda: both.summary(sd=2)}
    tracemalloc.start()
    repr((verbs.get(verb) or getattr(first, verb))())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < first.numerator.nbytes / 3


def test_one_method_twice_has_no_disagreement(model):
    summary = compare(model, TASK, [GN, GN], [LD], pk.SingleLayer("head", "all")).summary(sd=1)
    assert summary.common and not summary.disputed
    assert list(summary.agreement.values()) == [pytest.approx(1)]
    assert [ratio.value for ratio in summary.ratios.values()] == [pytest.approx(1)]
    assert "no disagreement" in said(summary)


def test_one_example_has_no_intervals():
    summary = pk.Comparison({A: noisy({3: 1}, 0, count=1), B: noisy({4: 1}, 1, count=1)}).summary()
    assert summary.peaks[A].interval is None
    assert "sampling noise cannot be judged" in said(summary)


def test_a_weak_corruption_is_named(model):
    summary = compare(model, pk.Task(EXAMPLES), {"faint": pk.GaussianNoise(1e-3)}, [pk.Probability()]).summary()
    assert [cause.split(":")[0] for cause in summary.causes] == ["faint hardly moves the answer"]


def test_a_probability_near_zero_is_named_only_when_it_is_near_zero():
    def causes(start):
        gain = noisy({3: 1, 9: -1}, 0, metric=LD, corrupted_probability=start)
        probability = noisy({3: 0.3}, 1, 0.01, corrupted_probability=start)
        return pk.Comparison({A: gain, ("noise", "Probability"): probability}).summary().causes

    assert len(causes(0.01)) == 1 and "cannot show the harm of layer 9" in causes(0.01)[0]
    assert causes(0.3) == []


def test_ioi_separates_the_heads_of_every_method_from_those_of_some(gpt2):
    metrics = {"LD": LD, "P": pk.Probability()}
    heads = pk.SingleLayer("head", "all", layers=[0, 5, *range(7, 12)])
    found = pk.compare(gpt2, pk.tasks.ioi(48), {"STR": STR, "GN": GN}, metrics, heads, progress=False)
    assert {(5, 5), (7, 9), (8, 6), (9, 9), (10, 7), (11, 10)} <= set(found.summary().common)
    summary = found.summary(sd=2)
    assert set(found["STR", "LD"].detected(sd=2)) == {(5, 5), (7, 9), (8, 6), (8, 10), (9, 9), (10, 7), (11, 10)}
    assert {(5, 5), (8, 6)} <= set(summary.common)
    assert {corruption for corruption, _ in summary.disputed[0, 10]} == {"GN"}
    assert ("STR", "P") not in summary.disputed[11, 10]
    assert any("P under STR cannot show the harm of" in cause and "11.10" in cause for cause in summary.causes)


def test_arithmetic_shows_the_blow_up_of_stolfos_metric(pretrained):
    model, task = pretrained("HuggingFaceTB/SmolLM2-360M"), pk.tasks.arithmetic("+", 16)
    late = pk.SingleLayer(layers=range(23, 32))
    summary = pk.compare(model, task, [STR], [LD, pk.StolfoRelative()], late, progress=False).summary()
    assert [cause.split(" through")[0] for cause in summary.causes] == [
        "StolfoRelative blows up under SymmetricTokenReplacement"
    ]
