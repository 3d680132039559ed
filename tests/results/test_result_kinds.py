"""Pooled results, ablations, the methods paragraph, and a comparison as a mapping."""

import tracemalloc
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytest
from folders import DATA
from made_up import result, said
from tiny import GN, LD, STR, TASK, compare, sweep

import patchkit as pk

ABLATION = {"ablation": True, "direction": "noise", "corruption": "MeanAblation(over=None, by='template')"}


def values(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def pooled(numerator, **options):
    found = result(numerator, prompts=[f"prompt {i}" for i in range(500)], pooled=len(numerator), **options)
    return replace(found, denominator=np.broadcast_to(5 + values(len(numerator), 1) / 10, numerator.shape))


def test_a_pooled_result_says_so_and_refuses_what_needs_examples():
    found = pooled(values(8, 3) + 9, meta={"number": [0, 1] * 250})
    assert "500 of 500 examples" in said(found) and "pooled into 8 random batches" in said(found)
    assert "Untested" not in said(found.detected()) and "8 random batches" in found.methods()
    refused = {
        "per_example needs": lambda: found.per_example,
        "groupby needs": lambda: found.groupby("number"),
        "subset of examples needs": lambda: found.sel(number=0),
        "per_example=True needs": lambda: found.to_xarray(per_example=True),
    }
    for name, call in refused.items():
        with pytest.raises(pk.PatchkitError, match=f"{name}.*pooled its 500 examples"):
            call()
    assert found.sel(layer=[1]).effect == pytest.approx(found.effect[1])
    assert "independent" in said(pk.contrast(found, found))
    assert "Pooled results are compared as independent" in said(
        pk.Comparison({("a", "m"): found, ("b", "m"): found}).summary()
    )


def test_a_shared_denominator_stays_one_column_in_memory_and_in_a_file(tmp_path):
    found = pooled(values(64, 100_000), coords={"edge": [f"m{i}->logits" for i in range(100_000)]})
    tracemalloc.start()
    repr(found), repr(found.detected()), found.interval(), found.plot()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < found.numerator.nbytes / 2
    found.save(tmp_path / "edges")
    loaded = pk.Result.load(tmp_path / "edges")
    assert (tmp_path / "edges").stat().st_size < 1.1 * found.numerator.nbytes
    assert loaded.denominator.strides[1] == 0 and (loaded.denominator == found.denominator).all()


def test_an_ablation_has_no_corrupted_run_to_be_weak():
    unmoved = {"corrupted_probability": 0.6, "corrupted_logit_diff": 2}
    assert result(values(4, 2), **unmoved).warnings
    ablated = result(values(4, 2), **unmoved, **ABLATION)
    assert not ablated.warnings and "corrupted" not in said(ablated)


@pytest.mark.parametrize(("normalize", "ratios"), [("mean", [1]), ("example", [])])
def test_the_report_sets_an_ablation_beside_a_corruption_in_logits(normalize, ratios):
    lost, metric = values(30, 3) / 10 + [2, 1, 0], pk.LogitDifference(normalize)
    swapped, ablated = result(lost, 8, metric=metric, direction="noise"), result(lost, 4, metric=metric, **ABLATION)
    summary = pk.Comparison({("swap", "LD"): swapped, ("mean", "LD"): ablated}).summary()
    assert [ratio.value for ratio in summary.ratios.values()] == pytest.approx(ratios)
    assert summary.common == [0, 1] and "different scales" in said(summary)
    assert "scale alone" in pk.contrast(swapped, ablated).warnings[-1]


@pytest.mark.parametrize(
    ("precision", "error", "warned"),
    [("bfloat16", 0.2, True), ("bfloat16", 0.02, False), ("bfloat16", None, False), ("float32", 0.2, False)],
)
def test_rounding_is_flagged_where_it_stayed_in_the_result(precision, error, warned):
    found = result([[1.0]], precision=precision, model_precision="bfloat16", precision_error=error)
    assert ("rounding may move effects by 20%" in said(found)) == warned


def test_the_methods_paragraph_states_the_sweep(model):
    found = sweep(model, TASK, GN, LD, pk.SingleLayer("head", "all"), method="attribution", verify=2, seed=7)
    versions = [f"{name} {version}" for name, version in found.info["versions"].items()]
    facts = [
        "llama architecture",
        "4 examples",
        "Gaussian noise",
        f"{found.info['noise_std']:.3g}",
        "10 draws",
        "seed 7",
    ]
    facts += [
        "head outputs",
        "denoising",
        "layer (0 to 2) and head (4 in all)",
        "logit difference",
        "attribution",
        "2 largest",
    ]
    for fact in [*facts, "float32", "Fieller", "12 cells", *versions, *found.warnings]:
        assert fact in found.methods()


@pytest.mark.parametrize(
    ("info", "fact"),
    [
        (
            {"only_correct": "over_foil", "dropped": {"foil beats answer": [4]}},
            "4 of 5 examples. We kept an example only",
        ),
        ({"align": True}, "differed in length"),
        ({"method": "integrated", "steps": 5, "path": "outputs"}, "over the components' outputs in 5 steps"),
        ({"receivers": [["mlp", 2, None]]}, "reached only MLP 2"),
        ({"verb": "edge_sweep"}, "that edge alone"),
    ],
)
def test_the_methods_paragraph_follows_info(info, fact):
    assert fact in result(values(4, 2), **info).methods() and fact not in result(values(4, 2)).methods()


def test_the_methods_of_a_contrast_and_of_a_released_file():
    paragraph = pk.contrast(*(result(values(4, 2), model=name, model_facts={}) for name in ("big", "small"))).methods()
    assert "For big: We studied big" in paragraph and "paired" in paragraph and paragraph.count("we replaced") == 1
    old = pk.Result.load(DATA / "result-1.safetensors")
    assert f"patchkit {old.info['versions']['patchkit']}" in old.methods() and old.meta == {}
    assert old.sel(example=old.info["kept"][:2]).info["accuracy"] is None


def test_a_comparison_is_a_mapping(model):
    found = compare(model, TASK, {"swap": STR}, {"LD": LD, "P": pk.Probability()})
    assert isinstance(found, Mapping) and dict(found) == {key: found[key] for key in [("swap", "LD"), ("swap", "P")]}
    assert ("swap", "P") in found and (STR, LD) in found and pk.Comparison(found) == found
    for absent in "swap", ("swap", "KL"), (GN, LD), ["swap", "P"], None:
        assert absent not in found and found.get(absent) is None
    with pytest.raises(pk.PatchkitError, match=r"^Unknown metric 'KL'"):
        found["swap", "KL"]
