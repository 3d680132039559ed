"""The report on subspaces, in a model where the truth is known, and the metric `Accuracy`."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import planted
import pytest
import reference
import tiny
from folders import ROOT
from planted import LAST, LOGITS, check, find
from prompts import refused
from tiny import STR

import patchkit as pk


@cache
def report(flipped, **search):
    found = find(planted.model(), planted.task(flipped), STR, LAST, steps=40, **search)
    return check(planted.model(), planted.task(flipped, held_out=True), STR, LOGITS, found)


def verdicts(own):
    return own.carries, own.exceeds, own.falls_short, own.readable_but_unused


def test_the_planted_direction_carries_the_effect():
    own = report("used", by="used")
    assert verdicts(own) == ([1], [], [], []) and own.accuracy.tolist() == [1] and not own.warnings
    whole = tiny.sweep(planted.model(), planted.task(held_out=True), STR, LOGITS, LAST)
    np.testing.assert_allclose(own.whole.numerator, whole.numerator, atol=1e-4)
    assert abs(own.random.effect[0]) < whole.effect[0] / 4
    assert "carries the effect in 1 cell: layer 1" in repr(own)
    assert own.to_pandas().verdict.tolist() == ["carries"]
    assert all(words in own.methods() for words in ("40 steps of Adam", "a random subspace", "readable but unused"))


def test_where_the_whole_does_nothing_the_default_finds_nothing_and_the_answer_builds_an_effect():
    honest, built = report("unused"), report("unused", target="answer")
    assert abs(honest.whole.effect[0]) < 1e-4
    assert abs(honest.subspace.effect[0]) < 0.05 * built.subspace.effect[0] and built.subspace.effect[0] > 5
    assert verdicts(honest) == ([], [], [], [])
    assert verdicts(built) == ([], [1], [], []) and "no evidence of what the model uses" in repr(built)


def test_a_class_that_is_read_and_not_used():
    model = planted.model()
    found = find(model, planted.task(), None, LAST, method="probe", by="unused")
    own = check(model, planted.task(held_out=True), STR, LOGITS, found)
    assert own.accuracy.tolist() == [1] and verdicts(own) == ([], [], [1], [1]) and abs(own.subspace.effect[0]) < 0.5
    assert "cross-validation" in own.methods()


def test_a_used_class_is_not_called_unused_for_want_of_evidence():
    model, held_out = planted.model(), planted.task(held_out=True, count=24)
    found = find(model, planted.task(), None, LAST, method="mean", by="used")
    # With its answer and foil exchanged in some examples, a large effect varies too much to be clear.
    for exchanged in range(1, 11):
        rows = [replace(e, answer=e.foil, foil=e.answer) if n < exchanged else e for n, e in enumerate(held_out)]
        own = check(model, pk.Task(rows), STR, LOGITS, found)
        assert own.accuracy.tolist() == [1] and not own.readable_but_unused
    assert "do not show whether it is used" in repr(own)
    unread = planted.task("unused", held_out=True)
    found = find(model, planted.task(), None, LAST, method="mean", by="unused")
    assert check(model, unread, STR, LOGITS, found).readable_but_unused == [1]


def test_a_few_decisions_that_all_agree_do_not_settle_the_share():
    found = find(planted.model(), planted.task(), None, LAST, method="mean", by="used")
    few, many = (
        check(planted.model(), planted.task(held_out=True, count=n), STR, pk.Accuracy(), found) for n in (8, 96)
    )
    assert few.subspace.effect.tolist() == few.whole.effect.tolist() == [1]
    assert few.to_pandas().verdict.tolist() == ["unclear"] and many.carries == [1]


def test_the_classes_are_read_from_the_examples_that_the_swaps_kept(monkeypatch):
    model, task = planted.model(), planted.task(held_out=True, count=8)
    found = find(model, planted.task(), None, LAST, method="mean", by="used")
    task.only_correct = "over_foil"
    # At a near tie, the filter drops one example in one call and another in the next.
    beaten = iter([{2: "foil"}, {1: "foil"}])
    monkeypatch.setattr("patchkit.jobs.selection._beaten_answers", lambda *_: next(beaten))
    own = check(model, task, STR, LOGITS, found)
    assert own.whole.info["kept"] == [0, 1, 3, 4, 5, 6, 7]
    assert own.accuracy.tolist() == [1] and task.only_correct == "over_foil"


def test_training_examples_and_missing_classes_are_warned_of():
    model, task = planted.model(), planted.task(count=8)
    found = find(model, task[:4], None, LAST, method="mean", by="used")
    assert "8 of these 8 examples were used to find" in check(model, task, STR, LOGITS, found).methods()
    bare = check(model, pk.Task(replace(e, meta=None) for e in task[:1]), STR, LOGITS, found)
    assert bare.accuracy is None and 'no "used" in their meta' in repr(bare) and not bare.carries
    with refused("has 'other' as its 'used'"):
        check(model, pk.Task(replace(e, meta={"used": "other"}) for e in task), STR, LOGITS, found)
    with refused("needs another run"):
        check(model, task, None, LOGITS, found)
    with refused("takes what find_directions gave"):
        check(model, task, STR, LOGITS, LAST)


def test_the_figure_has_the_three_effects_on_one_scale(tmp_path):
    lines = report("used", by="used").plot().axes[0].get_legend().texts
    assert [text.get_text() for text in lines] == ["subspace", "whole activation", "random subspace"]
    model = tiny.shared("llama")
    found = find(model, tiny.TASK, STR, pk.SingleLayer("head", [-2, "last"]), steps=1)
    own, resumed = (check(model, tiny.TASK, STR, tiny.LD, found, checkpoint=tmp_path) for _ in range(2))
    images = [axes.images[0] for axes in resumed.plot().axes[:3]]
    assert len({image.get_clim() for image in images}) == 1
    np.testing.assert_array_equal(images[1].get_array(), own.whole.effect)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_accuracy_counts_the_runs_whose_answer_beats_the_foil(direction):
    model, task = planted.model(), planted.task(count=8)
    result = tiny.sweep(model, task, STR, pk.Accuracy(), replace(LAST, at=[0, "last"]), direction=direction)
    assert result.effect.tolist() == [[0, 1]] and "Agresti and Coull" in result.methods()
    with refused("Accuracy has no gradient"):
        tiny.sweep(model, task, STR, pk.Accuracy(), LAST, method="attribution")

    model = tiny.shared("llama")
    result = tiny.sweep(model, tiny.TASK, STR, pk.Accuracy(), pk.SingleLayer("resid_pre", "all", layers=[0]))
    wins = [np.greater(*reference.patch(model, e, [("resid_pre", 0, "all", None)])) for e in tiny.EXAMPLES]
    assert (result.per_example[:, 0] + (result.baselines["corrupted_logit_diff"] > 0)).tolist() == wins


def test_the_golden_cells_of_pythia(pretrained):
    """From bare hooks, on model-written pairs. To be quick, DAS trains one cell on a fifth of them."""
    golden = json.loads((ROOT / "tests/data/golden_directions.json").read_text("utf-8"))
    model = pretrained(golden["model"])
    train, test = (
        pk.Task(
            pk.Example(
                **{name: row[name] for name in ("prompt", "counterfactual", "answer", "foil")},
                spans={name: tuple(span) for name, span in row["regions"].items()},
                separator="",
                meta={"kind": row["kind"]},
            )
            for row in golden[part]
        )
        for part in ("train", "test")
    )
    early, _, late, _ = golden["cells"]

    def effect(cell, task, **search):
        patcher = pk.SingleLayer(golden["site"], f"{cell['region']}.last", layers=[cell["layer"]])
        found = pk.find_directions(model, task, STR, patcher, progress=False, **search)
        return pk.patch_sweep(model, test, STR, LOGITS, found, progress=False).effect[0]

    assert effect(early, train, method="mean", by="kind") == pytest.approx(early["mean"], abs=0.02)
    assert effect(late, train[:80], target="answer") == pytest.approx(late["das_answer"], rel=0.15)
