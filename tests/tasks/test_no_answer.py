"""Examples with no answer."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from prompts import ROW, ROWS, drawn, refused
from tiny import GN, LD, STR, sweep

import patchkit as pk

KL = pk.KLDivergence()
PAIRS = [replace(example, answer=None, foil=None) for example in tiny.EXAMPLES]
PROMPTS = [example.prompt for example in PAIRS]
QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}


def test_a_prompt_stands_for_an_example():
    assert pk.Task(PROMPTS).examples == tuple(map(pk.Example, PROMPTS))
    assert pk.Task(pd.Series(PROMPTS)).examples == pk.Task(np.array(PROMPTS)).examples == pk.Task(PROMPTS).examples
    assert pk.Task("the cat").examples == (pk.Example("the cat"),)
    assert [(own.tokens, own.answers, own.foils) for own in drawn(pk.Task([pk.Tokens([5, 6])]))] == [((5, 6), (), ())]
    assert "answer" not in repr(pk.Task(PAIRS).show(tiny.tokenizer()))


def test_what_is_no_list_of_prompts_is_refused():
    for table in pd.DataFrame([ROW]), ROW, [ROW], [("the cat", "sat")]:
        with refused("from_pairs"):
            pk.Task(table)
    with refused("Item 1: .*not empty.*skip_invalid"):
        pk.Task(["the cat", " "])
    assert [own.index for own in drawn(pk.Task(pd.Series(["the cat", " ", None, "a"]), skip_invalid=True))] == [0, 3]
    with refused("a foil but no answer"):
        pk.Example("the cat", foil="sat")


def test_tables_need_no_answers():
    assert pk.Task.from_pairs([ROW], prompt="clean").examples == (pk.Example("the cat is"),)
    with refused("leave out foil="):
        pk.Task.from_pairs([ROW], prompt="clean", foil="bad")
    first, second = drawn(pk.Task.from_template("the capital of {country} is", None, ROWS[:2], key="country"))
    assert (first.counterfactual, second.counterfactual, first.answers) == (second.tokens, first.tokens, ())


def test_a_divergence_is_that_of_the_next_token(model):
    result = sweep(model, pk.Task(PAIRS), STR, KL, pk.SingleLayer("resid_post", layers=[2]))
    for example, found in zip(PAIRS, result.numerator, strict=True):
        texts = example.prompt, example.counterfactual
        with torch.no_grad():
            ids = [tiny.tokenizer()(text, return_tensors="pt").input_ids.to(tiny.DEVICE) for text in texts]
            clean, corrupted = (model(own).logits[0, -1].log_softmax(-1) for own in ids)
        assert found.item() == pytest.approx((clean.exp() * (clean - corrupted)).sum().item(), abs=1e-4)


def test_a_result_has_no_made_up_baselines(model, tmp_path):
    result = sweep(model, pk.Task(PAIRS), STR, KL, checkpoint=tmp_path / "work")
    resumed = sweep(model, pk.Task(PAIRS), STR, KL, checkpoint=tmp_path / "work")
    result.save(tmp_path / "result")
    for own in result, resumed, pk.Result.load(tmp_path / "result"):
        assert np.isnan(list(own.baselines.values())).all()
        assert [own.info[name] for name in ("clean_probability", "corrupted_logprob", "accuracy")] == [None] * 3
        assert (str(own), own.warnings) == (str(result), [])
    assert "P(answer) is unknown" in str(result)
    assert "with no set answer and the counterfactual" in result.methods()
    assert "distributions after the prompt" in result.methods()


def test_in_a_mixed_task_only_what_lacks_an_answer_is_unknown(model):
    mixed = [replace(tiny.EXAMPLES[1], meta={"set": "answered"}), replace(PAIRS[0], meta={"set": "open"})]
    result = sweep(model, pk.Task(mixed), STR, KL)
    alone = sweep(model, pk.Task(mixed[:1]), STR, KL)
    assert np.isnan(result.baselines["clean_logprob"]).tolist() == [False, True]
    assert result.sel(set="answered").info["clean_logprob"] == pytest.approx(alone.info["clean_logprob"], abs=1e-4)


def test_other_verbs_give_what_they_give_with_an_answer_of_one_token(model):
    bare = pk.Task(PAIRS)
    answered = pk.Task(replace(example, answer="the") for example in PAIRS)

    def numbers(task):
        yield pk.activations(model, task, "mlp_out", **QUIET).values
        yield [share for own in pk.predict(model, task, **QUIET)["clean"] for _, share in own.top]
        yield sweep(model, tiny.TASK[:1], pk.MeanAblation(over=task), LD).effect
        yield sweep(model, task, STR, KL, method="attribution").effect
        yield tiny.paths(model, task, STR, KL, receivers="logits").effect
        edges = tiny.edges(model, task, STR, KL, steps=1)
        yield tiny.faithfulness(model, task, STR, KL, edges.circuit(30)).effect

    for ours, theirs in zip(numbers(bare), numbers(answered), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert "answer" not in str(pk.predict(model, bare, **QUIET))
    comparison = tiny.compare(model, bare, [STR, GN], [KL], draws=1)
    assert "nan" not in f"{comparison} {comparison.summary()}"


@pytest.mark.parametrize("metric", [LD, pk.Probability(), tiny.foil])
def test_a_metric_that_reads_the_answer_is_refused(model, metric):
    with refused(r"Example 1 \('the cat sat on'\): the metric reads \w+, and this example has no answer"):
        sweep(model, pk.Task([tiny.EXAMPLES[1], PAIRS[0]]), STR, metric)


@pytest.mark.parametrize("rule", [True, "over_foil"])
def test_a_filter_needs_answers(model, rule):
    with refused("Example 0 .* has no answer, so only_correct"):
        sweep(model, pk.Task(PAIRS, only_correct=rule), STR, KL)
