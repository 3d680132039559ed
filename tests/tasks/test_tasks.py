"""Templates, built-in tasks, the accuracy filter and the preview."""

import io
import re
from itertools import pairwise

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from prompts import ROWS, capitals, drawn
from tiny import GN, STR, answer, sweep
from transformers import AutoTokenizer

import patchkit as pk


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame(ROWS, index=list("abcde")),
        pd.DataFrame(ROWS).astype({"n": float}),
        pd.DataFrame(ROWS).convert_dtypes(),
        datasets.Dataset.from_list(ROWS),
        [{f"\ufeff {column} ": f" {value}\xa0\r\n" for column, value in row.items()} for row in ROWS],
        [{**row, "n": np.int64(row["n"])} for row in ROWS],
    ],
)
def test_rows_in_any_form_give_one_task(rows):
    assert capitals(rows).examples == capitals(ROWS).examples


@pytest.mark.parametrize(
    "rows",
    [
        [ROWS[0], {"country": "Italy", "n": 1}],
        [ROWS[0], {**ROWS[1], "city": None}],
        [ROWS[0], {**ROWS[1], "city": " "}],
        pd.read_csv(io.StringIO("country,city,n\nFrance,Paris,1\nItaly,,1")),
        pd.read_csv(io.StringIO("country,city,n\nFrance,Paris,1\nItaly,,1")).convert_dtypes(),
    ],
)
def test_a_missing_cell_names_row_and_column(rows):
    with pytest.raises(pk.PatchkitError, match=r"Row 1: .*column 'city'"):
        capitals(rows)


@pytest.mark.parametrize("seed", range(5))
def test_counterfactuals_share_other_columns_and_token_count(seed):
    found = [e.example for e in drawn(capitals(ROWS, seed=seed))]
    assert [e.foil for e in found[:3]] + [found[4].foil] == ["Rome", "Paris", "Rome", "Madrid"]
    assert found[2].counterfactual == "2: the capital of Italy is"
    assert found[3].foil in ("Madrid", "Rome"), "with no partner of its length, a row still gets a foil"
    assert found[3].ranges == {"n": [(0, 1)], "country": [(18, 27)], "key": [(18, 27)]}


def test_a_row_without_a_partner_is_counted(model):
    rows = [*ROWS, {"country": "France", "city": "Paris", "n": 3}]
    result = sweep(model, capitals(rows, skip_unaligned=True), STR, answer)
    assert result.info["dropped"] == {"no counterfactual": [5], "unequal token count": [3]}


def test_template_alternatives_formats_and_keys():
    rows = [{"a": 1, "b": 2, "r": ["x", "y"]}, {"a": 3, "b": 4, "r": ["z"]}]
    first = pk.Task.from_template("{{{a:02d}}} {b} =", ["{r}", "none {a}"], rows, key=["a", "b"]).examples[0]
    assert (first.prompt, first.answer, first.foil) == ("{01} 2 =", ["x", "y", "none 1"], ["z", "none 3"])
    assert first.ranges["key"] == [(1, 3), (5, 6)]
    with pytest.raises(pk.PatchkitError, match="Did you mean 'country'"):
        pk.Task.from_template("{country} is", "{city}", ROWS, key="county")


@pytest.fixture(
    params=["tiny", "openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def tokenizer(request, pretrained):
    return tiny.tokenizer(bos=True) if request.param == "tiny" else AutoTokenizer.from_pretrained(request.param)


@pytest.mark.parametrize(("op", "largest"), [("+", 250), ("−", 250), ("×", 23)])
def test_arithmetic_follows_the_paper(tokenizer, op, largest):
    operands = []
    for found in drawn(pk.tasks.arithmetic(op, 60), tokenizer):
        example = found.example
        solved = (example.prompt + example.answers[0], example.counterfactual + example.foils[0])
        for text in solved:
            assert text.count("\n") == 2
            for line in text.split("\n"):
                a, sign, b, result = re.fullmatch(r"(\d+) ([-+*]) (\d+) = (\d+)", line).groups()
                assert {"+": int(a) + int(b), "-": int(a) - int(b), "*": int(a) * int(b)}[sign] == int(result)
                operands += [int(a), int(b)]
        assert len({text.rsplit("\n", 1)[0] for text in solved}) == 1
        changed = {i for i, (a, b) in enumerate(zip(found.tokens, found.counterfactual, strict=True)) if a != b}
        assert changed <= set(found.spans["key"]) == {*found.spans["left"], *found.spans["right"]}
    assert min(operands) >= 1
    assert 0.95 * largest < max(operands) <= largest


def test_ioi_swaps_the_repeated_name_in_both_orders(tokenizer):
    found = drawn(pk.tasks.ioi(20), tokenizer)
    assert sum(e.spans["IO"] < e.spans["S1"] for e in found) == 10
    for e in found:
        assert e.has_equal_lengths
        assert [e.counterfactual[i] for i in e.spans["S2"]] == [e.tokens[i] for i in e.spans["IO"]]
        assert tokenizer.decode([e.tokens[i] for i in e.spans["IO"]]).strip() == e.example.answer
        assert tokenizer.decode([e.tokens[i] for i in e.spans["key"]]).strip() == e.example.foil


def test_greater_than_scores_every_later_year(tokenizer):
    for found in drawn(pk.tasks.greater_than(10), tokenizer):
        example = found.example
        century, year = re.search(r"year (\d\d)(\d\d) to the year \1$", example.prompt).groups()
        assert found.has_equal_lengths
        assert example.counterfactual == example.prompt.replace(century + year, f"{century}01")
        assert max(example.foils) == year < min(example.answers)
        assert len(example.answers) + len(example.foils) >= 80


def test_facts_pair_within_a_relation(tokenizer):
    found = drawn(pk.tasks.facts(), tokenizer)
    assert len(found) == 50
    assert sum(e.has_equal_lengths for e in found) >= 35
    prompts = {e.example.prompt: e.example.answer for e in found}
    assert all(prompts[e.example.counterfactual] == e.example.foil != e.example.answer for e in found)


def test_facts_from_rows():
    rows = [
        {"prompt": "Rome, or Rome, is in", "subject": "Rome", "attribute": "Italy", "relation_id": "P17"},
        {"prompt": "Paris lies in", "subject": "Paris ", "attribute": " France", "relation_id": "P17"},
    ]
    first, second = pk.tasks.facts(pd.DataFrame(rows)).examples
    assert (first.counterfactual, first.foils, first.ranges["subject"]) == (
        "Paris, or Paris, is in",
        [" France"],
        [(0, 4)],
    )
    assert second.counterfactual == "Rome lies in"
    with pytest.raises(pk.PatchkitError, match=r"Row 0: .*'Milan'"):
        pk.tasks.facts([{**rows[0], "subject": "Milan"}])


def says(model, text):
    """Make a model continue with `text` from a prompt that ends in " is". Each token decides the next."""
    tokens = tiny.tokenizer().encode(f" is{text}")
    with torch.no_grad():
        for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
            weight *= 0.01
        for step, (token, following) in enumerate(pairwise(tokens)):
            model.model.embed_tokens.weight[token, step] = 1000
            model.lm_head.weight[following, step] = 10
    return model


@pytest.mark.parametrize(
    ("said", "expected", "correct"),
    [
        (" 36\n", "36", True), (" 360", "36", False), (" 36.\n", "36", True), (" 36.5", "36", False),
        (" 36,0", "36", False), (" 37\n", "36", False), (" 3\n", "36", False), (" Rome and", ["Paris", "Rome"], True),
        (" Romeo", "Rome", False), (" Rome's", "Rome", True),
    ],
)  # fmt: skip
def test_only_correct_follows_greedy_decoding(model, said, expected, correct):
    task = pk.Task([pk.Example("the cat is", expected, spans={"key": "cat"})], only_correct=True)
    if correct:
        assert sweep(says(model, said), task, GN, answer).info["accuracy"] == 1
    else:
        with pytest.raises(pk.PatchkitError, match="accuracy is 0%"):
            sweep(says(model, said), task, GN, answer)


def test_filtering_changes_nothing_for_the_examples_kept(model):
    model = says(model, " Rome and")
    examples = [
        pk.Example(f"the {who} is", city, spans={"key": who}) for who in ("cat", "dog") for city in ("Paris", "Rome")
    ]
    kept, every = (sweep(model, pk.Task(examples, only_correct=flag), GN, answer) for flag in (True, False))
    assert (kept.info["dropped"], kept.info["accuracy"], every.info["accuracy"]) == ({"wrong answer": [0, 2]}, 0.5, 0.5)
    assert kept.info["noise_std"] == every.info["noise_std"]
    np.testing.assert_allclose(kept.per_example, every.per_example[[1, 3]], atol=1e-5)


def test_chat_text(pretrained):
    model = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    messages = [{"role": "user", "content": "What is the capital of {country}? Give just the name."}]
    template = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    result = pk.patch_sweep(model, pk.Task.from_template(template, "{city}", ROWS[:2], key="country"), STR, answer)
    prompt = tokenizer.encode(template.format(country="France"))
    (paris,) = tokenizer.encode("Paris")
    with torch.no_grad():
        expected = model(torch.tensor([prompt], device=model.device)).logits[0, -1].log_softmax(-1)[paris]
    assert result.baselines["clean_logprob"][0] == pytest.approx(float(expected), abs=1e-3)


def test_the_preview_marks_tokens_and_keeps_text_as_text():
    example = pk.Example(
        "<b>\n$ the cat is", "12", counterfactual="<b>\n$ the dog is", foil="Rome", spans={"<i>": "the"}
    )
    preview = pk.Task([example]).show(tiny.tokenizer())
    assert r"<|b|>|\n|$| the|« cat»| is" in repr(preview)
    assert "« dog»" in repr(preview)
    assert re.search(r"answer +\|1\|2", repr(preview))
    assert "&lt;i&gt;" in preview._repr_html_()
    assert "<i>" not in preview._repr_html_()


def test_a_task_and_its_parts_know_what_made_them():
    rows = [{"country": "France", "city": "Paris"}, {"country": "Italy", "city": "Rome"}]
    own = pk.tasks.ioi(4)[:3]
    own.name = "names"
    sums = {"n": 4, "shots": 2, "seed": 0, "largest": 23, "operator": "*"}
    for task, facts in [
        (pk.tasks.ioi(4, seed=1), {"built_in": "ioi", "settings": {"n": 4, "seed": 1}}),
        (pk.tasks.greater_than(4), {"built_in": "greater_than", "settings": {"n": 4, "seed": 0}}),
        (pk.tasks.arithmetic("x", 4), {"built_in": "arithmetic", "settings": sums}),
        (pk.tasks.facts(), {"name": "facts(built-in rows, seed=0)"}),
        (pk.Task([pk.Example("The capital of France is", "Paris")]), {}),
        (pk.Task.from_pairs(rows, prompt="country", counterfactual=None, answer="city"), {}),
        (pk.Task.from_template("The capital of {country} is", "{city}", rows, key="country"), {}),
        (own, {"name": "names"}),
    ]:
        whole = {"built_in": None, "name": None, "settings": {}, "is_part": False} | facts
        assert task[:1].facts == task[[0]][:1].facts == whole | {"is_part": True}
        assert task.facts == whole
