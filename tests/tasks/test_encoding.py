"""Tasks as tokens: ids, alternatives that merge or overlap, and how much work it takes."""

import copy
import cProfile
import gc
import pickle
import pstats
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prompts import ROW, ROWS, capitals, drawn, encode, ids, pairs, read, refused
from tiny import EXAMPLES, LD, STR, answer, sweep
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

import patchkit as pk
from patchkit.tasks.tokenizing import Encoder


def plain(text):
    return tuple(tiny.tokenizer().encode(text))


def tokens(text):
    return pk.Tokens(plain(text))


def test_years_that_merge_with_the_century_are_left_out_and_counted(gpt2):
    tokenizer, years = AutoTokenizer.from_pretrained(gpt2.name_or_path), [f"{year:02}" for year in range(100)]
    prompt, other = (f"The siege went on from the year 14{year} to the year 14" for year in ("56", "01"))
    task = pk.Task([pk.Example(prompt, years[57:], counterfactual=other, foil=years[:57], separator="")])
    own = tokenizer.encode(prompt)
    endings = {year: whole[-1] for year in years if (whole := tokenizer.encode(prompt + year))[:-1] == own}
    assert task.encode(Encoder(tokenizer)).merged_alternatives == 100 - len(endings) > 0
    with torch.no_grad():
        chances = gpt2(torch.tensor([own], device=gpt2.device)).logits[0, -1].softmax(-1)
    expected = float(sum(chances[token] for year, token in endings.items() if year > "56"))
    result = pk.patch_sweep(gpt2, task, STR, answer, pk.SingleLayer(layers=[11]), progress=False)
    assert np.exp(result.baselines["clean_logprob"][0]) == pytest.approx(expected, abs=1e-4)
    assert expected > 0.9


def test_token_ids_score_the_alternatives_that_would_merge(gpt2):
    tokenizer, prompt = AutoTokenizer.from_pretrained(gpt2.name_or_path), "1141, 1158, 1170, 1179, 1188, 11"
    endings = [str(number) for number in range(89, 100)]
    options = {"prompt": "prompt", "counterfactual": None, "answer": "answer", "separator": ""}
    (as_text,) = drawn(pk.Task.from_pairs([{"prompt": prompt, "answer": endings}], **options), tokenizer)
    assert (as_text.merged, len(as_text.answers)) == (10, 1)
    rows = [{"prompt": prompt, "answer": tokenizer(endings)["input_ids"]}]
    (as_ids,) = drawn(pk.Task.from_pairs(rows, token_ids=True, **options), tokenizer)
    assert (as_ids.merged, tokenizer.batch_decode(as_ids.answers)) == (0, endings)


def test_answers_and_foils_that_merge_are_counted_until_none_is_left():
    task = pk.Task([pk.Example("met Ann", ["a", " in"], foil=[" on", "a cat"], separator="")] * 2)
    found = task.encode(Encoder(tiny.tokenizer()))
    assert (found.examples[0].answers, found.examples[0].foils) == ((plain(" in"),), (plain(" on"),))
    assert found.merged_alternatives == 4
    assert "merge with the prompt (4)" in repr(task.show(tiny.tokenizer()))
    with refused("merges with the prompt"):
        encode(pk.Example("met Ann", " in", foil=["a", "a cat"], separator=""))


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("12", min_size=1, max_size=4), min_size=1, max_size=6))
def test_in_one_list_a_longer_alternative_adds_nothing(numbers):
    shortest = [n for n in dict.fromkeys(numbers) if not any(n != m and n.startswith(m) for m in numbers)]
    found = encode(pk.Example("it is", numbers, foil=[f"3{n}" for n in numbers]))
    assert found.answers == tuple(plain(f" {n}") for n in shortest)
    assert found.foils == tuple(plain(f" 3{n}") for n in shortest)


@pytest.mark.parametrize(("first", "second"), [("3", "36"), ("New York", "New")])
def test_an_answer_may_begin_its_foil_but_a_template_avoids_it(first, second):
    found = encode(pk.Example("it is", first, foil=second))
    assert (found.answers, found.foils) == ((plain(f" {first}"),), (plain(f" {second}"),))
    rows = [{"who": "cat", "what": first}, {"who": "dog", "what": second}, {"who": "big fish", "what": "red"}]
    task = pk.Task.from_template("the {who} is", "{what}", rows, key="who")
    assert [e.example.foil for e in drawn(task)[:2]] == ["red", "red"]


def test_an_answer_that_dropping_would_hand_to_the_foil_is_refused():
    with refused("begin with both an answer and a foil"):
        encode(pk.Example("it is", ["1", "123"], foil="12"))


@pytest.mark.parametrize("prompt", ["the baker sold", "in 1999", "he said (twice)", "首都是北京"])
@pytest.mark.parametrize("mark", [".", ",", "?!", ")", "...", ", and", '."', "'s", "。"])
def test_closing_punctuation_joins_with_no_space(prompt, mark):
    assert pk.Example(prompt, mark).answers == [mark]
    assert pk.Example(prompt, f" {mark}").answers == [f" {mark}"]


@pytest.mark.parametrize(("prompt", "typed"), [("I use", ".NET"), ("so glad", ":)"), ("x =", "?"), ("( [ ]", ")")])
def test_punctuation_that_may_not_close_is_refused(prompt, typed):
    with refused("unclear what stands between"):
        pk.Example(prompt, typed)


@settings(deadline=None, derandomize=True, database=None)
@given(st.sampled_from(EXAMPLES[:3]), st.lists(st.booleans(), min_size=4, max_size=4))
def test_tokens_may_stand_for_any_text(example, chosen):
    texts = example.prompt, example.counterfactual, f" {example.answer}", f" {example.foil}"
    prompt, other, right, wrong = (tokens(text) if swap else text for text, swap in zip(texts, chosen, strict=True))
    task = pk.Task([pk.Example(prompt, right, counterfactual=other, foil=wrong)])
    assert ids(task) == ids(pk.Task([example]))
    assert drawn(task)[0].prompt == example.prompt


def test_a_sweep_of_tokens_equals_that_of_their_text(model):
    text = EXAMPLES[0]
    example = pk.Example(tokens(text.prompt), tokens(" the"), counterfactual=tokens(text.counterfactual), foil="a")
    ours, theirs = (sweep(model, pk.Task([e]), STR, LD) for e in (example, text))
    assert (ours.effect == theirs.effect).all() and ours.prompts == theirs.prompts


def test_tokens_run_as_given_and_take_spans():
    spans = {"who": "cat", "rest": (2, 4)}
    example = pk.Example(tokens("the cat sat on"), "a", counterfactual=tokens("the big dog sat on"), spans=spans)
    found = encode(example, tiny.tokenizer(bos=True, eos=True))
    assert (found.tokens, found.answers) == (plain("the cat sat on"), (plain(" a"),))
    assert found.spans == {"who": (1,), "rest": (2, 3), "key": (1,)}


@pytest.mark.parametrize("given", [[5, 6], np.array([5, 6]), torch.tensor([[5, 6]]), pd.Series([5, 6]), range(5, 7)])
def test_tokens_take_any_kind_of_list(given):
    assert pk.Tokens(given).ids == (5, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda bad=bad: pk.Tokens(bad), "whole numbers") for bad in ([], "12", [-100], [1.5], [[1], [2]], True)),
        (lambda: pk.Example([5, 6], "a"), r"Tokens\(ids\)"),
        (lambda: pk.Example(pk.Tokens([5, 6]), "a", spans={"x": (1, 3)}), "prompt's 2 tokens"),
        (lambda: encode(pk.Example(tokens("it is "), "a")), "end in white space"),
        (lambda: encode(pk.Example("it is", "a", counterfactual=tokens("it is"))), "equals the prompt"),
        (lambda: encode(pk.Example(pk.Tokens(plain("c") + plain("at")), "a", spans={"x": "cat"})), "range of tokens"),
        (lambda: capitals([{**ROWS[0], "city": pk.Tokens(5)}]), "holds Tokens.*from_pairs"),
        (lambda: pairs([ROW], token_ids=True), "Row 0: token ids must be.*'red'"),
    ],
)
def test_slips_with_tokens_are_refused(call, message):
    with refused(message):
        call()


@pytest.mark.parametrize("form", [lambda rows: rows, lambda rows: read(pd.DataFrame(rows).to_csv())])
def test_columns_of_token_ids(form):
    (red,), (big,), (blue,) = map(plain, (" red", " big", " blue"))
    cells = [(red, "red"), (float(red), "red"), ([red, big], ["red", "big"]), ([[big, red]], "big red")]
    rows = [{**ROW, "corrupt": list(plain(ROW["corrupt"])), "good": cell, "bad": blue} for cell, _ in cells]
    assert ids(pairs(form(rows), token_ids=True)) == ids(pairs([{**ROW, "good": text} for _, text in cells]))


def batches(task, tokenizer):
    """How many texts each call of the tokenizer is given."""
    backend = mock.Mock(wraps=tokenizer.backend_tokenizer, padding=None, truncation=None)
    task.encode(Encoder(mock.Mock(backend_tokenizer=backend)))
    return [len(call.args[0]) for call in backend.encode_batch.call_args_list]


@pytest.mark.parametrize(
    "task",
    [
        pk.Task([pk.Example(f"{n} cat is", "red", counterfactual=f"{n} dog is", foil="big") for n in range(500)]),
        pk.Task.from_template("{n} is", "{n}", [{"n": n} for n in range(100, 600)], key="n"),
        pk.tasks.arithmetic(n=500, largest=9),
    ],
)
def test_texts_are_tokenized_in_batches_and_about_once(task):
    sizes = batches(task, tiny.tokenizer())
    assert len(sizes) < 50 and sum(sizes) < 5 * 500


def test_a_task_is_encoded_once_for_each_tokenizer():
    task, tokenizers = pk.tasks.ioi(5), (tiny.tokenizer(), tiny.tokenizer(bos=True))
    first = [task.encode(Encoder(tokenizer)) for tokenizer in tokenizers]
    for tokenizer, found in zip(tokenizers, first, strict=True):
        tokenizer(["a", "a cat"], padding=True)
        assert task.encode(Encoder(tokenizer)) is found
        assert task.examples == tuple(e.example for e in found.examples)
        tokenizer.backend_tokenizer.no_padding()


class Unsplit:
    def pre_tokenize(self, text):
        pass


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_tokens(["cat sat"]),
        lambda t: setattr(t, "add_bos_token", True),
        lambda t: setattr(t.backend_tokenizer, "normalizer", normalizers.Lowercase()),
        lambda t: setattr(t.backend_tokenizer, "encode_special_tokens", True),
        lambda t: setattr(t.backend_tokenizer.pre_tokenizer[1], "add_prefix_space", True),
        lambda t: setattr(t.backend_tokenizer, "pre_tokenizer", pre_tokenizers.PreTokenizer.custom(Unsplit())),
    ],
)
def test_a_changed_tokenizer_is_noticed(change):
    prompt, tokenizer = "Ann</s>the cat sat on", copy.deepcopy(tiny.tokenizer())
    task, encoder = pk.Task([pk.Example(prompt, "a")]), Encoder(tokenizer)
    before = task.encode(encoder).examples[0].tokens
    encoder.tokens(prompt)
    change(tokenizer)
    assert task.encode(encoder).examples[0].tokens == tuple(tokenizer.backend_tokenizer.encode(prompt).ids) != before


def test_an_encoded_task_copies_and_holds_no_tokenizer():
    tokenizer, task, template = copy.deepcopy(tiny.tokenizer()), pk.Task(EXAMPLES), capitals(ROWS)
    size = len(pickle.dumps(task))
    for each in task, template:
        drawn(each, tokenizer)
        assert ids(copy.deepcopy(each)) == ids(each)
    assert len(pickle.dumps(task)) == size and ids(pickle.loads(pickle.dumps(task))) == ids(task)
    alive = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"x": "1" * (n + 1), "y": f"a{n}z"},
        lambda n: {"x": 1000 + n + 9000 * (n % 2), "y": "ab"[n % 2]},
        lambda n: {"x": 1000 + n, "y": "a"},
    ],
    ids=["every length differs", "the length gives the answer", "one answer"],
)
def test_pairing_rows_with_no_partner_of_their_length_is_linear(row):
    def calls(count):
        task, profile = pk.Task.from_template("{x} is", "{y}", map(row, range(count)), key="x"), cProfile.Profile()
        assert not any(e.has_equal_lengths for e in profile.runcall(drawn, task))
        return pstats.Stats(profile).total_calls

    tiny.tokenizer()
    assert calls(600) < 12 * calls(60)
