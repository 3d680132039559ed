"""Groups, selections and contrasts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import result, said, unit_noise
from scipy import stats
from tiny import EXAMPLES, LD, STR, sweep, tokenizer

import patchkit as pk

NUMBERS = {"number": ["one", "many", "one", "many"]}


def values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def others(count):
    return [f"other {index}" for index in range(count)]


@pytest.mark.parametrize("metric", [LD, pk.Probability()])
def test_a_group_equals_a_sweep_of_it_alone(model, tmp_path, metric):
    with torch.no_grad():  # so that the groups differ in accuracy
        prompt = torch.tensor([tokenizer().encode("the cat sat on")], device=model.device)
        model.lm_head.weight[tokenizer().encode(" the")] = model.model(prompt).last_hidden_state[0, -1] / 2
    heads = pk.SingleLayer("head", "all")
    whole = sweep(model, pk.Task(EXAMPLES), STR, metric, heads)
    correct = np.array([sweep(model, pk.Task([example]), STR, metric).info["accuracy"] for example in EXAMPLES])
    assert correct[0] == 1 and correct[1] == 0
    replace(whole, meta=NUMBERS, baselines=whole.baselines | {"correct": correct}).save(tmp_path / "whole")
    groups = pk.Result.load(tmp_path / "whole").groupby("number")
    assert list(groups) == ["one", "many"]
    for start, group in enumerate(groups.values()):
        alone = sweep(model, pk.Task(EXAMPLES[start::2]), STR, metric, heads)
        np.testing.assert_allclose(group.per_example, alone.per_example, atol=1e-4)
        np.testing.assert_allclose(group.interval(0.5), alone.interval(0.5), atol=1e-4)
        assert (group.prompts, group.warnings) == (alone.prompts, alone.warnings)
        assert group.info["kept"] == [start, start + 2]
        for name in alone.info.keys() - {"kept", "sample", "example_facts", "rounding_error"}:
            expected = alone.info[name]
            assert group.info[name] == (pytest.approx(expected, abs=1e-4) if isinstance(expected, float) else expected)


def test_a_group_has_its_own_denominator_and_warnings():
    gaps = np.array([[4.0], [2], [4.1], [-1]])
    groups = result(gaps, gaps, meta=NUMBERS, shifted=[1]).groupby("number")
    assert [group.effect.tolist() for group in groups.values()] == [[1], [1]]
    assert groups["one"].warnings == [] and "In 1 of 2 examples" in groups["many"].warnings[1]
    assert "Warning for number = many: The mean denominator" in said(groups)
    assert "one" in groups and groups.get("none") is None
    with pytest.raises(pk.PatchkitError, match=r"is zero .* where number = many"):
        result(gaps, [[1.0], [2], [1], [-2]], meta=NUMBERS).groupby("number")


def test_a_groups_filter_is_counted_where_the_dropped_examples_meta_is_known():
    info = {"kept": [0, 2, 3, 6], "dropped": {"wrong answer": [4, 5], "unequal token count": [1]}, "accuracy": 4 / 6}
    known = result(values(4, 2), meta=NUMBERS, dropped_meta={"number": ["one", "many", "many"]}, **info)
    for many in known.groupby("number")["many"], known.sel(number="many"), known.sel(example=[2, 4, 5, 6]):
        assert [many.info[name] for name in ("examples_drawn", "dropped", "accuracy")] == [
            4,
            {"wrong answer": [4, 5]},
            0.5,
        ]
    assert known.groupby("number")["one"].info["accuracy"] == 1
    unknown = result(values(4, 2), meta=NUMBERS, **info).groupby("number")["many"]
    assert unknown.info["accuracy"] is None and "2 dropped from the whole task: wrong answer" in said(unknown)


def test_missing_and_listed_values_are_groups():
    found = result(values(4, 2), meta={"kind": [float("nan"), None, [1, 2], [1, 2]]})
    assert {value: group.info["kept"] for value, group in found.groupby("kind").items()} == {
        None: [0, 1],
        (1, 2): [2, 3],
    }


@pytest.mark.parametrize("broadcast", [False, True])
def test_sel_picks_by_label(broadcast):
    gains, gaps = values(4, 3, 2, 5), np.broadcast_to(np.arange(5.0, 9).reshape(4, 1, 1, 1), (4, 3, 2, 5))
    coords = {"layer": [4, 5, 6], "position": [-1, "key"], "head": list(range(5))}
    found = replace(result(gains, coords=coords, meta=NUMBERS), denominator=gaps if broadcast else gaps.copy())
    found.ticks = {"position": ["-1: on", "key"]}
    picked = found.sel(layer=[6, 4], position=-1, number="many")
    assert picked.coords == {"layer": [6, 4], "head": list(range(5))} and not picked.ticks
    np.testing.assert_allclose(picked.effect, gains[1::2, [2, 0], 0].mean(0) / 7)
    assert "position = -1" in said(picked) and "number = many" in said(picked)
    assert found.sel(layer=5, position="key", head=np.int64(3)).top(1) == {3: pytest.approx(found.effect[1, 1, 3])}
    for subset in [1, 3], range(1, 4, 2), np.array([False, True, False, True]):
        np.testing.assert_allclose(found.sel(example=subset).effect, gains[1::2].mean(0) / 7)
    assert pk.Comparison({("a", "b"): found}).sel(layer=5)["a", "b"].dims == ("position", "head")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"layers": 0}, "Did you mean 'layer'"),
        ({"layer": 7}, "no layer 7.*0, 1"),
        ({"layer": []}, "is empty"),
        ({"number": "few"}, "no number 'few'"),
        ({"example": [True]}, "1 booleans, but 4"),
        ({"example": [False] * 4}, "No kept example"),
        ({"example": 0, "number": "many"}, "No kept example"),
    ],
)
def test_a_bad_selection_is_named(labels, message):
    with pytest.raises(pk.PatchkitError, match=message):
        result(values(4, 2), meta=NUMBERS).sel(**labels)


def test_meta_reaches_the_tables():
    found = result(values(4, 2), meta={**NUMBERS, "layer": [1, "a", None, [2]], "depth": [1, 2, 3, 4]})
    frame = found.to_pandas(per_example=True)
    assert frame[frame.layer == 1][["number", "meta_layer", "depth"]].values.T.tolist() == list(found.meta.values())
    for array in found.to_xarray(per_example=True), pk.Comparison({("a", "b"): found}).to_xarray(per_example=True):
        means = array.groupby("number").mean("example").sel(number="many").squeeze()
        np.testing.assert_allclose(means, found.numerator[1::2].mean(0))


@pytest.mark.parametrize("shape", ["skewed", "ratio", "uneven ratio"])
@pytest.mark.parametrize(
    ("sizes", "paired"), [((10, 10), True), ((50, 50), True), ((6, 6), False), ((50, 50), False), ((20, 200), False)]
)
def test_a_contrast_of_equal_conditions_seldom_finds_a_cell(shape, sizes, paired):
    rng, truth = np.random.default_rng(0), np.linspace(-1, 1, 40)
    runs = 1000 if paired else 200  # the paired test is near its nominal 5%, which takes more runs to tell from 7%

    def draw(count):
        return rng.exponential(1, (count, 40)) * truth if shape == "skewed" else rng.normal(truth, 1, (count, 40))

    def condition(count, shared, prompts):
        gaps = None if shape == "skewed" else rng.gamma(9 if shape == "ratio" else 2, 1, (count, 1))
        return result((draw(count) + shared) * (1 if gaps is None else gaps), gaps, prompts=prompts)

    found = 0
    for _ in range(runs):
        shared = draw(sizes[0]) if paired else 0
        a, b = condition(sizes[0], shared, None), condition(sizes[1], shared, None if paired else others(sizes[1]))
        found += bool(pk.contrast(a, b).detected())
    assert found / runs <= 0.07


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_a_contrast_is_a_t_test_corrected_for_its_cells(paired, factor):
    shared, own = unit_noise(30, 2).T
    first, second = np.zeros((2, 30, 10))
    first[:, 1], second[:, 1] = 3 * shared + own, 3 * shared
    error = stats.sem(own) if paired else np.hypot(stats.sem(first[:, 1]), stats.sem(second[:, 1]))
    first[:, 1] += factor * error * stats.t.isf(0.025 / 10, 29)
    prompts = [f"prompt {index}" for index in range(30)][::-1] if paired else others(30)
    difference = pk.contrast(result(first), result(second[::-1], prompts=prompts))
    assert list(difference.detected()) == [1] * (factor > 1)
    assert difference.interval()[0, 1] == pytest.approx(difference.effect[1] - error * stats.t.isf(0.025, 29), rel=0.1)
    assert ("examples are paired" in said(difference)) == paired


@pytest.mark.parametrize("paired", [True, False])
def test_a_contrasts_intervals_cover_a_difference_of_ratios(paired):
    rng = np.random.default_rng(0)
    gaps, other_gaps = rng.gamma(4, 1, (2, 60, 3000))  # each cell is an experiment
    other_gaps = 2 * (gaps if paired else other_gaps)
    a = result(0.5 * gaps + rng.normal(size=gaps.shape), gaps)
    b = result(0.2 * other_gaps + rng.normal(size=gaps.shape), other_gaps, prompts=None if paired else others(60))
    low, high = pk.contrast(a, b).interval()
    assert 0.94 <= np.mean((low <= 0.3) & (high >= 0.3)) <= 0.98


def test_a_contrast_finds_nothing_in_rounding_or_over_a_doubtful_denominator():
    steady = 1 + values(30, 3) / 10
    assert not pk.contrast(result(steady), result(steady * (1 + 1e-6))).detected()
    doubtful = pk.contrast(result(steady, unit_noise(30, 1) + 1.9), result(-100 * steady, 1))
    assert np.isinf(doubtful.interval()).all() and not doubtful.detected()
    assert doubtful.warnings[0].startswith("For first: The mean denominator")


def test_a_contrast_is_a_result_after_loading(tmp_path):
    a, b = (result(values(4, 3, 2, seed=seed), meta=NUMBERS, model=name) for seed, name in enumerate(["big", "small"]))
    pk.contrast(a, b).save(tmp_path / "difference")
    loaded = pk.Result.load(tmp_path / "difference")
    assert "big minus small" in said(loaded) and (loaded.interval() == pk.contrast(a, b).interval()).all()
    expected = (a.numerator - b.numerator)[1::2].mean(0)
    np.testing.assert_allclose(loaded.groupby("number")["many"].effect, expected)
    np.testing.assert_allclose(loaded.sel(number="many", head=1).effect, expected[:, 1])
    np.testing.assert_allclose(loaded.summed(3).effect[1], loaded.effect.sum(0))
    np.testing.assert_allclose(loaded.to_pandas().effect, (a.effect - b.effect).ravel())
    with pytest.raises(pk.PatchkitError, match="one of its sides"):
        loaded.to_pandas(per_example=True)


def test_what_cannot_be_contrasted_is_refused():
    one = result(values(4, 2))
    for other, message in [
        (result(values(4, 3)), "different cells"),
        (result(values(4, 2), metric=LD), "different units"),
        (pk.contrast(one, one), "not a contrast"),
        (pk.Comparison({("a", "b"): one}), "not a Comparison"),
    ]:
        with pytest.raises(pk.PatchkitError, match=message):
            pk.contrast(one, other)
