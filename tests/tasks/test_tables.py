"""Files as people publish them: tables of pairs, bad rows, lists, braces and line ends."""

import ast
import io
import pickle

import datasets
import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prompts import ROW, ROWS, capitals, drawn, encode, ids, pairs, read, refused
from tiny import LD, STR, sweep

import patchkit as pk
from patchkit.tasks.tokenizing import Encoder

CSV = """clean,corrupt,good,bad
the cat sat on,the dog sat on,the,a
"Ann, a cat, saw","Ann, a dog, saw",.,Rome
"the cat
is
","the dog
is
",1,3
"""
WRITTEN = [
    pk.Example("the cat sat on", " the", counterfactual="the dog sat on", foil=" a", separator=""),
    pk.Example("Ann, a cat, saw", ".", counterfactual="Ann, a dog, saw", foil=" Rome", separator=""),
    pk.Example("the cat\nis\n", "1", counterfactual="the dog\nis\n", foil="3", separator=""),
]


def patched_gap(model, example):
    texts = example.prompt, example.counterfactual, example.answer, example.foil
    clean, corrupted, (right,), (wrong,) = map(tiny.tokenizer().encode, texts)
    values = reference.recorded(model, clean, [("mlp_out", 1)])
    logprobs = reference.run(model, corrupted, [reference.writer(values, "mlp_out", 1, positions=-1)])[-1]
    return float(logprobs[right] - logprobs[wrong])


def padded(text, before, after):
    frame = read(text, dtype=str).rename(columns=lambda name: before + name + after)
    return (before + frame + after).to_csv(index=False)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV,
        CSV.replace("\n", "\r\n"),
        padded(CSV, " ", " "),
        padded(CSV, "\xa0", "\u200b"),
        CSV.replace("bad\n", "bad\n\n,,,\n , , , \n") + ",,,\n\n",
        read(CSV).to_csv(),
    ],
    ids=["plain", "bom", "crlf", "spaces", "unseen", "empty rows", "index column"],
)
def test_a_csv_of_pairs_gives_what_bare_hooks_give(text):
    model, task = tiny.shared("llama"), pairs(read(text))
    assert ids(task) == ids(pk.Task(WRITTEN))
    expected = [patched_gap(model, example) for example in WRITTEN]
    np.testing.assert_allclose(sweep(model, task, STR, tiny.gap).per_example[:, 1], expected, atol=1e-4)


def test_other_kinds_of_table_give_the_same_task():
    task = pairs(datasets.Dataset.from_pandas(read(CSV)))
    assert ids(task) == ids(pickle.loads(pickle.dumps(task))) == ids(pk.Task(WRITTEN))
    headless = read(CSV, header=None, skiprows=1)
    assert ids(pk.Task.from_pairs(headless, prompt=0, counterfactual=1, answer=2, foil=3)) == ids(task)


def test_columns_give_alternatives_and_spans():
    row = {**ROW, "clean": "  the cat is 12 ", "also": ["big"], "who": " cat", "where": np.array([2, 5]), "n": 12.0}
    (example,) = pairs([row], answer=["good", "also"], spans=["who", "where", "n"], separator=" ")
    assert example.answers == [" red", " big"]
    assert example.declared == {"who": [(4, 7)], "where": [(0, 3)], "n": [(11, 13)]}
    (example,) = pairs([ROW], counterfactual=None, foil=None, spans={"key": "good"}, prompt="good")
    assert (example.counterfactual, example.foil, example.ranges) == (None, None, {"key": [(0, 3)]})


def test_white_space_that_means_something_is_kept():
    code = {**ROW, "clean": "if x:\n    ", "corrupt": "if y:\n    "}
    with refused("unclear what stands between"):
        pairs([code])
    (example,) = pairs([{**code, "bad": " blue"}], separator="")
    assert (example.text, example.answers, example.foils) == ("if x:\n    ", ["red"], [" blue"])


BAD = [ROW, {**ROW, "bad": "red"}, {**ROW, "good": None}, dict.fromkeys(ROW), {**ROW, "corrupt": "the cat is"}]


def test_bad_rows_are_reported_once_by_reason():
    with refused(
        r"^9 of 1,000 rows.*answer equals foil: 7 \(rows 1, 5, 6, 7, 8, …\)\n  Row 1: .*' red' is both"
        r".*empty cell: 1 \(row 2\)\n  Row 2: the column 'good'.*counterfactual equals prompt: 1.*skip_invalid=True"
    ):
        pairs(BAD + [BAD[1]] * 6 + [ROW] * 989)


def test_skipped_rows_keep_their_numbers(model):
    other = {**ROW, "good": "big"}
    task = pairs([*BAD, other], skip_invalid=True)
    result = sweep(model, task, STR, LD)
    reasons = {"answer equals foil": [1], "empty cell": [2], "empty row": [3], "counterfactual equals prompt": [4]}
    assert (result.info["dropped"], result.info["kept"]) == (reasons, [0, 5])
    np.testing.assert_array_equal(result.per_example, sweep(model, pairs([ROW, other]), STR, LD).per_example)
    assert (len(task), len(task.examples), task[5].answer, task[1:].examples) == (6, 2, "big", (task[5],))
    assert "Left out: answer equals foil (1), empty cell (1)" in repr(task.show(tiny.tokenizer()))
    with refused("no example 1. Row 1"):
        task[1]


def test_faults_that_the_tokenizer_shows_are_reported_together():
    good, merging = (pk.Example("met Ann", ending, separator="") for ending in (" in", "a"))
    equal = pk.Example("met Ann", "in", foil=pk.Tokens(tiny.tokenizer().encode(" in")))
    task = pk.Task([merging, good, equal, merging])
    with refused(r"3 of 4 .*merges with the prompt: 2 \(rows 0, 3\).*Example 0 .*answer equals foil: 1 \(row 2\)"):
        drawn(task)
    task.skip_invalid = True
    found = task.encode(Encoder(tiny.tokenizer()))
    assert found.invalid == {0: "merges with the prompt", 2: "answer equals foil", 3: "merges with the prompt"}
    assert [e.index for e in found.examples] == [1]


@settings(deadline=None, derandomize=True, database=None, max_examples=30)
@given(st.lists(st.integers(0, len(ROWS)), max_size=4), st.integers(0, 9))
def test_a_template_pairs_its_good_rows_as_if_the_bad_ones_were_not_there(places, seed):
    rows = list(ROWS)
    for place in places:
        rows.insert(place, {**ROWS[0], "city": None})
    task = capitals(rows, seed=seed, skip_invalid=True)
    assert ids(task) == ids(capitals(ROWS, seed=seed))
    assert [e.index for e in drawn(task)] == [index for index, row in enumerate(rows) if row["city"]]


def test_facts_skip_bad_rows():
    rows = [
        {"prompt": f"{city} is in", "subject": subject, "attribute": land, "relation_id": 1}
        for city, subject, land in [
            ("Milan", "Turin", "Italy"),
            ("Rome", "Rome", "Italy"),
            ("Paris", "Paris", "France"),
        ]
    ]
    found = pk.tasks.facts(rows, skip_invalid=True).encode(Encoder(tiny.tokenizer()))
    assert found.invalid == {0: "span not found"}
    assert [(e.index, e.example.foil) for e in found.examples] == [(1, "France"), (2, "Italy")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pairs(BAD[1:], skip_invalid=True), "3 of 4 rows cannot be used"),
        (lambda: pairs([ROW], answer="GOOD", skip_invalid=True), "no column 'GOOD'.*Did you mean 'good'"),
        (lambda: pairs(read("clean;corrupt;good;bad\na;b;c;d")), "no column 'clean'.*sep="),
        (lambda: pairs(read("clean,corrupt,good,bad\na,b,true,false")), "truth value.*dtype=str"),
        (lambda: pairs(read("clean,corrupt,good,bad\na,b,None,x")), "keep_default_na"),
        (lambda: pairs([ROW], separator="\n"), "^Unknown separator"),
        (lambda: pairs([ROW], only_correct="foil"), "Unknown only_correct.*'over_foil'"),
        (lambda: pk.tasks.ioi(only_correct="no"), "Unknown only_correct"),
    ],
)
def test_slips_are_refused(call, message):
    with refused(message):
        call()


def test_over_foil_is_stored():
    for task in pairs([ROW], only_correct="over_foil"), capitals(ROWS, only_correct="over_foil"):
        assert task.only_correct == "over_foil"


@pytest.mark.parametrize("separator", [None, "", " "])
@pytest.mark.parametrize("text", ["['gem', 'gems']", '["gem","gems"]', "['gem' 'gems']", "('gem',)", "[57, 58]"])
def test_a_list_written_as_text_is_refused_with_its_cause(text, separator):
    rows = [{**ROW, "good": text}]
    with refused("list written as text"):
        pairs(rows, separator=separator)
    with refused("list written as text"):
        pk.Task.from_template("{clean}", " {good}", rows, key="clean", separator=separator)
    with refused("list written as text"):
        pk.Example("it is", text)


def test_the_remedies_for_a_written_list_work():
    text = pd.DataFrame([{**ROW, "good": ["gem", "gems"]}]).to_csv()
    assert pairs(read(text, converters={"good": ast.literal_eval}))[0].answers == [" gem", " gems"]
    assert pairs([{**ROW, "good": ["[1, 2]"]}], separator=" ")[0].answers == [" [1, 2]"]
    assert pairs([{**ROW, "clean": "sorted([2, 1]) is", "good": "[1, 2]"}], separator=" ")[0].answers == [" [1, 2]"]


@pytest.mark.parametrize("kind", [np.array, pd.Series, pd.Index, pd.array, lambda x: np.array(x, dtype=object)])
def test_alternatives_may_be_an_array(kind):
    example = pk.Example("it is", kind(["red", "big"]), foil=kind([1, 2]))
    assert example == pk.Example("it is", ["red", "big"], foil=[1, 2])
    assert (example.answers, example.foils) == ([" red", " big"], [" 1", " 2"])


def test_alternatives_survive_parquet_and_a_tensor_is_not_read_as_digits():
    frame = pd.read_parquet(io.BytesIO(pd.DataFrame([{**ROW, "good": ["red", "big"]}]).to_parquet()))
    assert pairs(frame)[0].answers == [" red", " big"]
    with refused(r"Tokens\(ids\)"):
        pk.Example("it is", torch.tensor([300]))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{} is {country}", "no column's name"),
        ('{"country": "{country}"} is', """no column '"country"'.*double any other brace"""),
        (r"\frac{1}{2} of {country} is", "no column '1'.*double any other brace"),
        ("{{country}} is", "no column in single braces"),
        ("f() { {country} is", "not a format string"),
        ("{country!x} is", "conversion specifier x"),
    ],
)
def test_a_template_names_its_fault(template, message):
    with refused(message):
        pk.Task.from_template(template, "{city}", ROWS, key="country")


@pytest.mark.parametrize("template", ["{w!r} is", "{w!a} is", "{w!r:>12} is", '{{"w": "{w}"}} is'])
def test_a_template_fills_as_str_format_does(template):
    (example,) = pk.Task.from_template(template, "{w}", [{"w": "Zürich"}], key="w")
    assert example.prompt == template.format(w="Zürich")


@pytest.mark.parametrize("end", ["\r", " \r", "\r ", "\r\r", "\u200b", "\ufeff"])
def test_a_stray_mark_at_the_end_is_not_part_of_the_prompt(end):
    found = encode(pk.Example(f"France is{end}", f"Paris{end}", counterfactual=f"Italy is{end}"))
    expected = (tuple(tiny.tokenizer().encode(text)) for text in ("France is", "Italy is", " Paris"))
    assert (found.tokens, found.counterfactual, *found.answers) == tuple(expected)


def test_a_carriage_return_is_dropped_where_the_rest_is_as_typed():
    example = pk.Example("to 17\r", "45\r", separator="")
    assert (example.text, example.answers) == ("to 17", ["45"])


SPACED = """clean,corrupt,good,bad
 the cat is:, the dog is:, (A), (B)
,,,
 Ann met a cat, Ann met a dog, ., the
"""


def test_a_leading_space_in_every_cell_is_data():
    written = [
        pk.Example(" the cat is:", " (A)", counterfactual=" the dog is:", foil=" (B)", separator=""),
        pk.Example(" Ann met a cat", " .", counterfactual=" Ann met a dog", foil=" the", separator=""),
    ]
    assert ids(pairs(read(SPACED))) == ids(pairs(read(SPACED.replace("\n", "\r\n")))) == ids(pk.Task(written))
    row = {"clean": " the cat is", "corrupt": " the dog is", "good": " red", "bad": " blue", "where": [5, 8]}
    model, task = tiny.shared("llama"), pairs([row], spans=["where"])
    expected = patched_gap(model, pk.Example(" the cat is", " red", counterfactual=" the dog is", foil=" blue"))
    assert sweep(model, task, STR, tiny.gap).per_example[0, 1] == pytest.approx(expected, abs=1e-4)
    assert drawn(task)[0].spans["where"] == (1,)


@pytest.mark.parametrize(("old", "new"), [("clean,corrupt", "clean, corrupt"), ("\n Ann", "\nAnn"), (", Ann", ",Ann")])
def test_other_leading_spaces_are_dropped_from_both_prompts(old, new):
    example = pairs(read(SPACED.replace(old, new)))[0]
    assert (example.prompt, example.counterfactual) == ("the cat is:", "the dog is:")


def test_templates_and_facts_keep_a_leading_space_in_every_cell():
    for template, prompt in ("{clean}", " the cat is:"), ("so {clean}", "so the cat is:"):
        example = pk.Task.from_template(template, "{good}", read(SPACED), key="clean")[0]
        assert (example.prompt, example.answers, example.foils) == (prompt, [" (A)"], [" ."])
        assert example.prompt[slice(*example.ranges["clean"][0])] == "the cat is:"
    rows = [{"prompt": f" {s} is in", "subject": s, "attribute": s[0], "relation_id": 1} for s in ("Rome", "Paris")]
    assert (pk.tasks.facts(rows)[0].prompt, pk.tasks.facts(rows)[0].counterfactual) == (" Rome is in", " Paris is in")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(("template", "answer"), [("{chat}", "red"), ("{chat}It is", " red"), ("so{chat}", "red")])
def test_a_template_keeps_the_line_breaks_of_a_chat(template, answer, line_end):
    chats = {"red": "\n\nQ: cat\nA:\n", "blue": "\n\nQ: dog\nA:\n"}
    rows = [{"chat": chat.replace("\n", line_end), "colour": colour} for colour, chat in chats.items()]
    example = pk.Task.from_template(template, "{colour}", rows, key="chat")[0]
    assert [example.text, example.counterfactual_text] == [template.format(chat=chat) for chat in chats.values()]
    assert example.answers == [answer]


def test_a_stray_line_break_within_a_template_is_dropped():
    rows = [{"who": "cat\n", "colour": "red"}, {"who": "dog", "colour": "blue"}]
    assert pk.Task.from_template("the {who}s are", "{colour}", rows, key="who")[0].prompt == "the cats are"


@pytest.mark.parametrize("rows", [pd.DataFrame(columns=list(ROW)), [], datasets.Dataset.from_list([])])
def test_an_empty_table_is_called_empty(rows):
    for make in pairs, capitals, pk.tasks.facts:
        with refused(f"^This {type(rows).__name__} has no rows"):
            make(rows)
