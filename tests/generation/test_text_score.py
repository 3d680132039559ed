"""Judges, and the results and checkpoints of a `TextScore`."""

from dataclasses import replace

import counting
import numpy as np
import pytest
import tiny
import torch
from patching import ZERO
from tiny import EXAMPLES, GN, LD, STR, TASK, compare, sweep
from writing import length, said

import patchkit as pk

SCORE = pk.TextScore(length, new_tokens=3)
HEADS = pk.SingleLayer("head", layers=[0, 1])
GROUPED = pk.Task(replace(example, meta={"half": number // 2}) for number, example in enumerate(EXAMPLES))


def is_long(text, example):
    return len(text) > 5


@pytest.fixture(scope="module")
def result():
    return sweep(tiny.shared("llama"), GROUPED, STR, replace(SCORE, temperature=0.3), HEADS, draws=2)


def effects(table, unpatched="corrupted"):
    """From the table alone."""
    table = table.assign(score=table.text.str.len())
    patched = table[table.run == "patched"].groupby(["layer", "head"]).score.mean()
    return patched.to_numpy() - table.score[table.run == unpatched].mean()


def test_the_table_holds_every_text_behind_the_effects(result):
    table = result.texts()
    assert len(table) == 4 * (8 + 2) * 2
    assert list(table.score) == list(table.text.str.len())
    np.testing.assert_allclose(result.effect.ravel(), effects(table))
    clean = table[table.run == "clean"].groupby("example").score.mean()
    assert list(result.baselines["clean_score"]) == list(clean)
    assert result.info["clean_score"] == clean.mean()


def test_parts_keep_their_own_texts(result):
    table = result.texts()
    expected = table[(table.example >= 2) & (table.layer.isna() | table["head"].isin([3, 1]))]
    part = result.groupby("half")[1].sel(head=[1, 3])
    assert part.texts().equals(expected.reset_index(drop=True))
    np.testing.assert_allclose(part.effect.ravel(), effects(expected))
    assert said(result.sel(layer=1, head=2)) == list(table.query("layer == 1 and head == 2").text)
    both = pk.contrast(*result.groupby("half").values())
    assert list(both.texts().groupby("side").size()) == [40, 40]


def test_texts_are_saved_with_the_result(result, tmp_path):
    for own in result, result.sel(half=0, layer=1), pk.contrast(*result.groupby("half").values()):
        own.save(tmp_path / "result")
        loaded = pk.Result.load(tmp_path / "result")
        assert loaded.texts().equals(own.texts())
        assert loaded.methods() == own.methods()


def test_the_words_say_what_ran(result):
    for phrase in (
        "wrote up to 3 tokens after the prompt, by sampling at temperature 0.3",
        "We averaged over 2 draws",
        "The patches covered those tokens.",
        'the rise, from the corrupted run to the patched run, in the score that a judge of our own ("length") gave',
    ):
        assert phrase in result.methods()
    assert "also at each new token" in repr(result)
    assert "text score restored (length)" in repr(result) and "P(answer)" not in repr(result)
    assert result.plot().axes


def test_generated_text_stays_text(result):
    table = result.texts()
    table.loc[0, "text"] = "<b>$x$</b>\x1b[31m"
    shown = table[table.draw == 0].head(3)
    assert "<b>" not in shown._repr_html_() and "mathjax_ignore" in shown._repr_html_()
    assert "<b>$x$</b>" in repr(shown) and "\x1b" not in repr(shown)


def test_truth_values_get_bounded_intervals(model):
    found = sweep(model, TASK, ZERO, pk.TextScore(lambda *_: np.True_, new_tokens=1))
    low, high = found.interval()
    assert not found.effect.any() and (low < 0).all() and (high > 0).all()
    assert "Agresti" in found.methods() and said(found, "corrupted") == []


def test_a_few_flips_one_way_are_no_finding(model):
    """Three of four, which a fair coin gives one time in four."""
    clean = set(said(sweep(model, TASK, ZERO, SCORE), "clean"))
    score = replace(SCORE, judge=lambda text, example: text not in clean and example != EXAMPLES[0])
    found = sweep(model, TASK, None, score, pk.SingleLayer("resid_post", layers=[1], value=ZERO))
    assert found.effect[0] == 0.75 and found.interval()[0, 0] < 0


def test_one_judge_may_be_contrasted_across_settings_and_two_may_not(model):
    short, long = (sweep(model, TASK, STR, replace(SCORE, new_tokens=count)) for count in (1, 3))
    assert "new_tokens = 3" in repr(pk.contrast(long, short))
    with pytest.raises(pk.PatchkitError, match="different units"):
        pk.contrast(long, sweep(model, TASK, STR, replace(SCORE, judge=is_long)))


def test_copies_are_told_by_all_that_is_read(model):
    unread = pk.Task(pk.Example("the cat sat on", counterfactual=f"the {word} sat on") for word in ("dog", "bird"))
    sources = pk.Task(["a dog", "a bird"])
    values = [ZERO, torch.ones(2, 32), pk.From(task=sources[:1]), pk.From(task=sources), torch.eye(2, 32)]
    found = [sweep(model, unread, None, SCORE, pk.SingleLayer(layers=[0], value=own)).info["copies"] for own in values]
    assert found == [[[1, 0]]] * 3 + [[]] * 2


def test_a_judge_gets_the_example_and_each_distinct_text_once(model):
    calls = []

    def random(texts, examples):
        calls.extend(zip(texts, (own.prompt for own in examples), strict=True))
        assert all(own.meta["half"] in (0, 1) for own in examples)
        return torch.rand(len(texts))

    patcher = pk.SingleLayer("mlp_out", value=lambda current, _: current)
    found = sweep(model, GROUPED, None, pk.TextScore(random, new_tokens=3, batched=True), patcher)
    assert not found.per_example.any()
    assert len(calls) == len(set(calls)) == 4


def test_one_comparison_takes_any_mix_of_metrics(model, tmp_path):
    metrics = {"length": SCORE, "gap": LD, "long": replace(SCORE, judge=is_long), "short": replace(SCORE, new_tokens=1)}
    found = compare(model, TASK, [STR, GN, ZERO], metrics, draws=2, checkpoint=tmp_path)
    assert found.metrics == list(metrics)
    for corruption, label in (STR, "short"), (GN, "long"), (ZERO, "length"), (STR, "gap"):
        alone = sweep(model, TASK, corruption, metrics[label], direction="noise", draws=2)
        np.testing.assert_allclose(found[corruption, label].per_example, alone.per_example, atol=1e-5)
    assert "length" in repr(found.summary()) and found.plot().axes


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("outcome", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: np.nan, "returned nan"), (lambda: "yes", "returned 'yes'")],
)
def test_a_failing_judge_is_named_with_its_example_and_text(model, outcome, message, batched):
    culprit = said(sweep(model, TASK, STR, SCORE).sel(example=2))[1]

    def judge(text, example):
        return outcome() if (text, example) == (culprit, EXAMPLES[2]) else 1

    def judge_all(texts, examples):
        return [*map(judge, texts, examples)]

    with pytest.raises(pk.PatchkitError, match=f"Example 2 .*on the text .*{message}") as caught:
        sweep(model, TASK, STR, pk.TextScore(judge_all if batched else judge, new_tokens=3, batched=batched))
    assert repr(culprit) in str(caught.value)
    assert len(caught.value.texts) == 4 * 5 and 0 < caught.value.texts.score.count() < 20


def test_a_batched_judge_must_score_each_text(model):
    with pytest.raises(pk.PatchkitError, match="return one score for each"):
        sweep(model, TASK, STR, pk.TextScore(lambda texts, _: 1.0, new_tokens=1, batched=True))


def test_what_cannot_write_refuses_it(model):
    calls = [
        lambda: sweep(model, TASK, STR, SCORE, method="attribution"),
        lambda: tiny.paths(model, TASK, STR, SCORE, receivers="logits"),
        lambda: tiny.edges(model, TASK, STR, SCORE, method="exact"),
        lambda: tiny.faithfulness(model, TASK, STR, SCORE, pk.Circuit([pk.Patch("head", 0, unit=0)])),
    ]
    for call in calls:
        with pytest.raises(pk.PatchkitError, match="cannot use TextScore"):
            call()
    with pytest.raises(pk.PatchkitError, match="has no texts"):
        sweep(model, TASK, STR, LD).texts()
    with pytest.raises(pk.PatchkitError, match=r"function of \(text, example\)"):
        pk.TextScore(len)


def test_an_interrupted_sweep_resumes(model, tmp_path):
    tokens = counting.Tokens(model)

    def call(**options):
        score = replace(SCORE, temperature=1)
        return sweep(model, TASK, STR, score, HEADS, draws=2, max_tokens=16, **options)

    expected, whole = tokens.of(call)
    with pytest.raises(KeyboardInterrupt):
        tokens.of(lambda: call(checkpoint=tmp_path), limit=0.7 * whole)
    found, rest = tokens.of(lambda: call(checkpoint=tmp_path))
    assert found.texts().equals(expected.texts()) and rest < 0.7 * whole
    assert call(checkpoint=tmp_path).texts().equals(expected.texts())


def test_a_mended_judge_scores_the_saved_texts(model, tmp_path):
    tokens = counting.Tokens(model)
    expected, whole = tokens.of(lambda: sweep(model, TASK, STR, SCORE, HEADS))
    with pytest.raises(pk.PatchkitError, match="ZeroDivisionError"):
        sweep(model, TASK, STR, replace(SCORE, judge=lambda t, e: 1 / (e != EXAMPLES[0])), HEADS, checkpoint=tmp_path)
    found, rest = tokens.of(lambda: sweep(model, TASK, STR, SCORE, HEADS, checkpoint=tmp_path))
    assert found.texts().equals(expected.texts()) and rest < whole / 2
    with pytest.raises(pk.PatchkitError, match="differs in the metric"):
        sweep(model, TASK, STR, replace(SCORE, stop="a"), HEADS, checkpoint=tmp_path)


def test_no_saved_text_or_score_outlives_a_change(model, tmp_path):
    settings = {"weight": 1.0}
    file = tmp_path / "scale"
    file.write_text("0")

    def call(**options):
        score = pk.TextScore(lambda text, _: settings["weight"] * len(text), new_tokens=3)
        patcher = pk.SingleLayer(value=lambda current, _: current * -settings["weight"])
        return sweep(model, TASK, None, score, patcher, **options).texts()

    def with_file(**options):
        score = pk.TextScore(lambda text, _: float(file.read_text()) + len(text), new_tokens=3)
        return sweep(model, TASK, STR, score, **options).texts()

    call(checkpoint=tmp_path / "first")
    settings["weight"] = 2.0
    with pytest.raises(pk.PatchkitError, match="another sweep"):
        call(checkpoint=tmp_path / "first")
    before = with_file(checkpoint=tmp_path / "second")
    file.write_text("5")
    assert with_file(checkpoint=tmp_path / "second").score.equals(before.score + 5)


def test_whatever_a_judge_reads_may_change(model, tmp_path):
    score = replace(SCORE, judge=lambda text, example: example.meta["weight"] * len(text))
    for odd_one in range(4):
        task = pk.Task(replace(own, meta={"weight": 1 + (row == odd_one)}) for row, own in enumerate(EXAMPLES))
        table = sweep(model, task, STR, score, checkpoint=tmp_path).texts()
        assert list(table.score) == list(table.text.str.len() * (1 + (table.example == odd_one)))


@pytest.mark.parametrize(("sharpness", "precision"), [(1, "bfloat16"), (100, "float32")])
def test_coarse_rounding_is_left_for_float32(sharpness, precision):
    model = tiny.build("llama", dtype=torch.bfloat16)
    model.lm_head.weight.data *= sharpness
    found = sweep(model, TASK, STR, SCORE)
    assert found.info["precision"] == precision
    assert (found.info["generation"]["rounding_divergence"] > 0.01) == (precision == "float32")
    assert f"We computed in {precision}; rounding in bfloat16 moves next-token distributions" in found.methods()
    own = sweep(model, TASK, STR, SCORE, precision="model")
    assert any("Confirm the finding" in warning for warning in own.warnings) == (precision == "float32")
    if precision == "float32":
        assert said(found) == said(sweep(model.float(), TASK, STR, SCORE))
