"""What `Comparison.summary` says, on made-up values and on GPT-2."""

import numpy as np
import pytest
from made_up import result
from tiny import EXAMPLES, GN, LD, STR, TASK, compare

import patchkit as pk

A, B = ("noise", "gain"), ("swap", "gain")


def noisy(peaks, seed, spread=0.1, count=50, **info):
    truth = np.zeros(30)
    truth[list(peaks)] = list(peaks.values())
    return result(truth + np.random.default_rng(seed).normal(0, spread, (count, 30)), **info)


def said(summary):
    return " ".join(repr(summary).split())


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


def test_two_samples_of_one_truth_seldom_disagree_beyond_noise():
    truth = {3: 1, 7: 0.55, 11: 0.55}  # two lie at the threshold
    summaries = [
        pk.Comparison({A: noisy(truth, 2 * seed, 0.5), B: noisy(truth, 2 * seed + 1, 0.5)}).summary()
        for seed in range(60)
    ]
    assert sum(bool(summary.disputed) for summary in summaries) > 20
    assert sum(bool(summary.beyond_noise) for summary in summaries) <= 3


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
        gain = noisy({3: 1, 9: -1}, 0, metric="LogitDifference()", corrupted_probability=start)
        probability = noisy({3: 0.3}, 1, 0.01, corrupted_probability=start)
        return pk.Comparison({A: gain, ("noise", "Probability"): probability}).summary().causes

    assert len(causes(0.01)) == 1 and "cannot show the harm of layer 9" in causes(0.01)[0]
    assert causes(0.3) == []


def test_ioi_separates_the_heads_of_every_method_from_those_of_some(gpt2):
    metrics = {"LD": LD, "P": pk.Probability()}
    heads = pk.SingleLayer("head", "all")
    found = pk.compare(gpt2, pk.tasks.ioi(48), {"STR": STR, "GN": GN}, metrics, heads, progress=False)
    summary = found.summary()
    assert set(found["STR", "LD"].detected()) == {(5, 5), (7, 9), (8, 6), (8, 10), (9, 9), (10, 7), (11, 10)}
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
