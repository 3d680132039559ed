"""What a result warns of, and the traits by which it knows its metric."""

from functools import partial

import numpy as np
import pytest
from made_up import result, said
from tiny import STR, TASK, sweep

import patchkit as pk
from patchkit.files import write_file
from patchkit.metrics import Traits


def subclass(metric):
    return type("Mine", (metric,), {})


class Declared:
    traits = Traits(divides_by="mean gap")


def LogitDifference(clean, corrupted, patched):
    """A namesake, whose units are unknown."""


@pytest.mark.parametrize(
    ("metric", "flagged"),
    [
        (pk.LogitDifference(), True),
        (subclass(pk.LogitDifference)(), True),
        (partial(pk.LogitDifference()), True),
        (Declared(), True),
        (partial(LogitDifference), False),
    ],
)
def test_a_tiny_steady_gap_is_flagged_by_trait_and_not_by_name(metric, flagged):
    found = result(np.ones((4, 1)), 0.005, metric=metric)
    assert ("not clearly above zero" in said(found)) == flagged


@pytest.mark.parametrize("damage", [{"info": {}}, {"baselines": 3}, {"sides": [{"sides": []}]}])
def test_a_file_whose_header_is_no_result_is_refused(tmp_path, damage):
    header, arrays = result(np.ones((2, 2)))._packed()
    write_file(tmp_path / "odd", "Result", header | damage, arrays)
    with pytest.raises(pk.PatchkitError, match="does not describe a result"):
        pk.Result.load(tmp_path / "odd")


def test_a_subclass_keeps_its_traits_through_a_sweep_and_a_file(model, tmp_path):
    sweep(model, TASK, STR, subclass(pk.LogitDifference)("example")).save(tmp_path / "mine")
    assert pk.Result.load(tmp_path / "mine").info["metric_traits"]["divides_by"] == "gap"


@pytest.mark.parametrize(("metric", "named"), [(pk.StolfoRelative, True), (pk.KLDivergence, False)])
def test_a_subclass_keeps_its_causes(metric, named):
    values, probabilities = np.ones((10, 1)), np.full(10, 0.1)
    values[0], probabilities[0] = 1000, 1e-4
    found = result(values, metric=subclass(metric)(), baselines={"corrupted_logprob": np.log(probabilities)})
    assert ("tiny denominators" in said(pk.Comparison({("noise", "mine"): found}).summary())) == named


@pytest.mark.parametrize(
    ("clean", "corrupted", "gap", "warning"),
    [
        ([0.02275] * 4, [0.02265] * 4, np.nan, "hardly moves the answer: in 4 of 4 examples"),
        ([0.9, 0.1, 0.1, 0.1], [0.01, 0.1, 0.1, 0.1], 0.1, "hardly moves the answer: in 3 of 4 examples"),
        ([0.1] * 4, [0.5] * 4, -1, "does not lower the answer: in 4 of 4 examples"),
        ([0.1] * 4, [0.1] * 4, 3, None),  # the foil has moved
        ([0.5] * 4, [0.5, 0.1, 0.1, 0.1], np.nan, None),
        ([0.4, 1e-7, 1e-7, 1e-7], [0.1, 1e-9, 1e-9, 1e-9], 3, "is below 1e-05 in 3 of 4 examples"),
        ([0.4, 0.4, 0.4, 0], [0.1, 0.1, 0.1, 0], 3, "is below 1e-05 in 1 of 4 examples"),
    ],
)
def test_examples_with_nothing_to_restore_are_counted(clean, corrupted, gap, warning):
    baselines = {"clean_probability": np.array(clean), "corrupted_probability": np.array(corrupted)}
    found = result(np.ones((4, 2)), baselines=baselines, clean_logit_diff=gap, corrupted_logit_diff=0)
    assert len(found.warnings) == bool(warning)
    if warning:
        assert said(found).count(warning) == said(pk.Comparison({("a", "b"): found}).summary()).count(warning) == 1


def test_answers_in_capitals_are_counted(pretrained):
    pairs = {"France": "French", "Italy": "ITALIAN", "Japan": "JAPANESE", "Poland": "POLISH"}
    rows = [{"country": country, "language": language} for country, language in pairs.items()]
    task = pk.Task.from_template("People in {country} mostly speak", "{language}", rows, key="country")
    found = pk.patch_sweep(pretrained("distilbert/distilgpt2"), task, STR, pk.Probability(), progress=False)
    assert "below 1e-05 in 3 of 4 examples" in found.warnings[0]


def test_rounding_is_flagged_only_where_the_sweep_did_not_choose_its_precision():
    found = result([[1.0]], dtype="bfloat16", rounding_error=0.2, precision="model")
    assert found.warnings == []
    del found.info["precision"]
    assert "rounding alone" in found.warnings[0]
