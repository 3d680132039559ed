"""Pairs that do not line up, an example's columns, and parts of a task."""

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from prompts import ROW, ROWS, capitals, drawn, ids, pairs, refused
from tiny import LD, STR, sweep
from transformers import AutoTokenizer

import patchkit as pk


def encoded(prompt, other, align=False, tokenizer=None, **spans):
    example = pk.Example(prompt, pk.Tokens(5), counterfactual=other, spans=spans)
    return drawn(pk.Task([example], align=align), tokenizer)[0]


def diagonal(here, there, count):
    return [(here + step, there + step) for step in range(count)]


def test_clear_positions_need_no_option():
    found = encoded("the cat sat on", "the big dog sat on", verb="sat on")
    expected = {"last": [(3, 4)], -2: [(2, 3)], "key.first": [(1, 1)], "key.last": [(1, 2)], "verb": [(2, 3), (3, 4)]}
    assert {at: found.pairs(at) for at in expected} == expected
    assert [list(found.counterfactual_positions(at)) for at in ("key", "all")] == [[1, 2], [0, 1, 2, 3, 4]]
    assert found.positions(-1) == [3] and not found.lines_up


@pytest.mark.parametrize(
    ("at", "aligned"),
    [
        ("all", [(0, 0), (3, 1), (4, 2)]), (0, [(0, 0)]), (1, []), (-5, []), ("key", [(3, 1)]),
        ("size.last", []), ("size", []),
    ],
)  # fmt: skip
def test_unclear_positions_need_align(at, aligned):
    prompts = "the big red cat sat", "the dog sat"
    with refused(r"(?s)' big', ' red'.*' dog'.*align=True.*skip_unaligned=True"):
        encoded(*prompts, size="big").pairs(at)
    assert encoded(*prompts, align=True, size="big").pairs(at) == aligned


def test_shifted_words_move_spans_but_not_indices():
    prompts = "then Ann met 12 in", "then 12 met Ann in"
    found, aligned = (encoded(*prompts, align, verb="met") for align in (False, True))
    assert found.has_equal_lengths and not found.lines_up
    assert (found.pairs("verb"), found.pairs(2), found.pairs("all")) == ([(2, 4)], [(2, 2)], diagonal(0, 0, 7))
    assert aligned.pairs("all") == [(0, 0), (1, 3), (2, 4), (5, 5), (6, 6)]


def test_a_span_within_a_word_carries_over():
    found = encoded("in 1745 the", "in 17001 the", century=(3, 5), year=(5, 7))
    assert (found.pairs("century"), found.counterfactual_positions("year")) == (diagonal(2, 2, 2), [4, 5, 6])


def test_a_repeated_word_within_a_name_stays_in_it():
    found = encoded("the capital of France is", "the capital of the house of Spain is")
    assert found.counterfactual_positions("key") == [3, 4, 5, 6]


@pytest.mark.parametrize("asked", ["fish", "cat", "tree"], ids=["same", "as in a shot", "another"])
@pytest.mark.parametrize(
    "form", ["plain", "bos", "ids", *(pytest.param(form, marks=pytest.mark.hub) for form in ("chat", "turns"))]
)
def test_a_zero_shot_prompt_pairs_with_the_question(form, asked):
    tokenizer = tiny.tokenizer(bos=form == "bos")
    shots = "Q: cat\nA: red\nQ: dog\nA: blue\n"
    prompts = [f"{shots}Q: fish\nA:", f"Q: {asked}\nA:"]
    if form in ("chat", "turns"):
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        turns = [["Q: cat", "red", "Q: dog", "blue", "Q: fish"], [f"Q: {asked}"]]
        chats = [
            [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
            for texts in (turns if form == "turns" else [[prompt] for prompt in prompts])
        ]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    few, zero = (tokenizer.encode(prompt) for prompt in prompts)
    size = len(zero) - zero.index(tokenizer.encode("Q")[-1])
    prompts = [pk.Tokens(few), pk.Tokens(zero)] if form == "ids" else prompts
    found = encoded(*prompts, True, tokenizer).pairs("all")
    assert found[-size:] == diagonal(len(few) - size, len(zero) - size, size)
    assert [there for _, there in found] == list(range(len(zero)))
    assert found[0] == (0, 0) or form in ("plain", "ids")
    assert encoded(*prompts[::-1], True, tokenizer).pairs("all") == [pair[::-1] for pair in found]


SHARED = ["the", "sat", "on", "near", "is", "of"]
OURS, THEIRS = (
    st.lists(st.sampled_from(words.split()), min_size=1, max_size=3)
    for words in ("cat red 12 Zürich 345", "dog big 7 Québec 6890")
)


@settings(deadline=None, derandomize=True, database=None, max_examples=150)
@given(st.permutations(SHARED), st.lists(st.tuples(OURS, THEIRS), min_size=1, max_size=2), st.booleans())
@example(SHARED, [(["cat", "cat"], ["dog"]), (["12"], ["dog", "dog"])], False)
def test_spans_and_pairs_follow_the_slots_that_made_the_prompts(shared, slots, bos):
    tokenizer, texts, places = tiny.tokenizer(bos=bos), [], []
    for side in 0, 1:
        text, spans = "then", {}
        for number, slot in enumerate(slots):
            for name, words in (f"slot{number}", slot[side]), (f"same{number}", shared[3 * number : 3 * number + 3]):
                spans[name] = len(text) + 1, len(text := " ".join([text, *words]))
        offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
        places.append({n: [p for p, (a, b) in enumerate(offsets) if a < y and b > x] for n, (x, y) in spans.items()})
        texts.append((text, spans))
    (prompt, spans), (other, _) = texts
    found, aligned = (encoded(prompt, other, align, tokenizer, **spans) for align in (False, True))
    everything = aligned.pairs("all")
    if found.lines_up:
        assert everything == found.pairs("all") == diagonal(0, 0, len(found.tokens))
    assume(not found.lines_up)
    assert all(list(side) == sorted(set(side)) for side in zip(*everything, strict=True))
    for name in spans:
        ours, theirs = places[0][name], places[1][name]
        assert found.counterfactual_positions(name) == theirs
        assert found.pairs(f"{name}.first") == aligned.pairs(f"{name}.first") == [(ours[0], theirs[0])]
        assert found.pairs(f"{name}.last") == aligned.pairs(ours[-1]) == [(ours[-1], theirs[-1])]
        if len(ours) == len(theirs):
            assert found.pairs(name) == aligned.pairs(name) == list(zip(ours, theirs, strict=True))
        else:
            assert aligned.pairs(name) == [pair for pair in everything if pair[0] in ours]
            with refused("align=True"):
                found.pairs(name)


NAMES = st.sampled_from(
    ["Ann", "New York", "Anna Paris Rome", "cat", "big red dog", "the small blue green bird", "猫", "345", "Zürich 7"]
)


@settings(deadline=None, derandomize=True, database=None, max_examples=200)
@given(
    names=st.lists(NAMES, min_size=2, max_size=2, unique=True),
    between=st.lists(st.sampled_from(["met", "saw", "a", "near", ",", "France"]), min_size=1, max_size=4, unique=True),
    opening=st.sampled_from([("", ""), ("then ", "then "), ("the mat is open and ", "the fish is open and ")]),
    as_ids=st.booleans(),
)
def test_unchanged_words_pair_with_themselves_when_names_swap_places(names, between, opening, as_ids):
    encode = tiny.tokenizer().encode
    texts = [f"{opening[side]}{names[side]} {' '.join(between)} {names[1 - side]} sat on" for side in (0, 1)]
    spans, expected = {}, {}
    for number, word in enumerate(between):
        before = [" ".join([opening[side] + names[side], *between[:number]]) for side in (0, 1)]
        here, there = (len(encode(text)) for text in before)
        size = len(encode(f" {word}"))
        spans[word] = (here, here + size) if as_ids else (len(before[0]), len(f"{before[0]} {word}"))
        expected[word] = diagonal(here, there, size)
    prompts = [pk.Tokens(encode(text)) for text in texts] if as_ids else texts
    for align in False, True:
        found = encoded(*prompts, align, **spans)
        assert {word: found.pairs(word) for word in between} == expected
        assert found.lines_up == (found.has_equal_lengths and here == there)
        assert all(found.splits_shift(word) == (found.has_equal_lengths and here != there) for word in between)
    assert {pair for word in between for pair in expected[word]} <= set(found.pairs("all"))


@pytest.mark.parametrize(
    ("prompt", "other", "word"),
    [
        ("then New York and Ann saw New York in", "then Ann and New York saw Ann in", "and"),
        ("then New York and Ann saw New York in", "then Ann and New York saw Ann in", "saw"),
        ("then New York met Ann in", "then Rome met New York in", "met"),
        ("the big cat sat on", "the cat then sat on", "cat"),
        ("the big cat sat, the dog ran", "the dog sat, the big cat ran", "sat"),
        ("a: New York\nis\na: Rome\n", "a: Paris\nis\na: New Delhi\n", "is"),
    ],
)
def test_a_moved_word_pairs_with_itself(prompt, other, word):
    (token,) = tiny.tokenizer().encode(word if "\n" in prompt else f" {word}")
    found = encoded(prompt, other, word=word)
    assert found.pairs("word") == [(found.tokens.index(token), found.counterfactual.index(token))]
    assert not found.lines_up


@pytest.mark.parametrize(
    ("prompt", "other"),
    [
        ("then 1 2 3 4", "then 2 3 4 5"),
        ("then 3 7 1 9", "then 5 2 7 4"),
        ("then Paris Rome Madrid", "then Rome Madrid Delhi"),
        ("a cat, dog, bird, fish, tree, mat", "a dog, bird, fish, tree, mat, house"),
        ("a big red cat", "a red big cat"),
    ],
)
def test_values_that_recur_in_other_slots_have_not_moved(prompt, other):
    assert encoded(prompt, other).lines_up


def test_the_key_of_swapped_names_is_the_names():
    prompts = "then New York met Ann in", "then Ann met New York in"
    assert encoded(*prompts).spans["key"] == (1, 2, 4)
    with refused("a part of it, has unequal token counts, 2 and 1.*align=True"):
        encoded(*prompts).pairs("key")
    assert encoded(*prompts, True).pairs("key") == [(2, 1), (4, 4)]
    assert encoded(*prompts, clause="New York met Ann").pairs("clause") == diagonal(1, 1, 4)
    assert encoded(*prompts, True, clause="New York met Ann").pairs("clause") == [(2, 1), (3, 2), (4, 4)]
    assert encoded("a cat dog bird in", "a dog bird fish in").pairs("key") == diagonal(1, 1, 3)


@pytest.mark.parametrize("form", ["text", "align", "ids"])
def test_a_span_between_swapped_names_gives_what_bare_hooks_give(gpt2, form):
    texts = [f"{a} sold a car to {b}. It now belongs to" for a, b in (("Mary Ann", "John"), ("John", "Mary Ann"))]
    encode = AutoTokenizer.from_pretrained(gpt2.name_or_path).encode
    clean, corrupted, (car,), (john,), (mary,) = map(encode, [*texts, " car", " John", " Mary"])
    prompt, other = (pk.Tokens(clean), pk.Tokens(corrupted)) if form == "ids" else texts
    task = pk.Task(
        [pk.Example(prompt, "John", counterfactual=other, foil="Mary", spans={"thing": "car"})], align=form == "align"
    )
    result = sweep(gpt2, task, STR, tiny.gap, pk.SingleLayer("resid_pre", "thing", layers=[0, 2, 4]), tokenizer=None)
    for layer, found in zip([0, 2, 4], result.per_example[0], strict=True):
        (values,) = reference.recorded(gpt2, clean, [("resid_pre", layer)])["resid_pre", layer]

        def write(units, values=values):
            units[0][corrupted.index(car)] = values[clean.index(car)]

        logprobs = reference.run(gpt2, corrupted, [("resid_pre", layer, write)])[-1]
        assert found == pytest.approx(float(logprobs[john] - logprobs[mary]), abs=1e-3)


def test_show_draws_the_pairs():
    example = pk.Example("the big cat sat", "on", counterfactual="the <b> sat")
    assert "pairs" not in repr(pk.Task(tiny.EXAMPLES[:1]).show(tiny.tokenizer()))
    preview = pk.Task([example], align=True).show(tiny.tokenizer())
    assert "« big↔b»|« cat↔>»| sat" in repr(preview) and "«∅↔<»" in repr(preview)
    assert "∅↔&lt;" in preview._repr_html_()


def test_align_reaches_every_example():
    tasks = capitals(ROWS, align=True), pairs([ROW], align=True), pk.tasks.facts(align=True)
    assert all(task.align and not task.skip_unaligned and all(e.align for e in drawn(task[:3])) for task in tasks)
    assert pk.tasks.facts().skip_unaligned


def test_meta_holds_plain_values_and_changes_no_equality():
    cases = [
        (np.int64(3), 3), (np.float32(0.5), 0.5), (np.True_, True), (np.str_("a"), "a"), ("NaT", "NaT"),
        (np.nan, None), (pd.NA, None), (pd.NaT, None), (np.datetime64("NaT", "ns"), None), ([1, 2], "[1, 2]"),
        (np.datetime64("2020-01-02"), "2020-01-02"),
    ]  # fmt: skip
    for typed, kept in cases:
        example = pk.Example("it is", "a", meta={"x": typed})
        assert example.meta == {"x": kept} and type(example.meta["x"]) is type(kept)
        assert {example} == {pk.Example("it is", "a")}
    with refused("meta must be a dict"):
        pk.Example("it is", "a", meta=["plural"])


def test_tasks_fill_meta():
    frame = pd.DataFrame([{**ROW, "number": " plural ", "n": 2}, {**ROW, "number": ""}])
    assert [e.meta for e in pairs(frame)] == [{**ROW, "number": "plural", "n": 2}, {**ROW, "number": None, "n": None}]
    assert [e.example.meta for e in drawn(capitals(ROWS))] == ROWS
    for e in pk.tasks.ioi(10):
        assert e.meta["template"].format(**e.meta, S1=e.meta["S"], S2=e.meta["S"]) == e.prompt
        assert (e.prompt.index(e.meta["IO"]) < e.prompt.index(e.meta["S"])) == (e.meta["order"] == "ABBA")
    assert all(e.prompt.endswith("{left} {operator} {right} =".format(**e.meta)) for e in pk.tasks.arithmetic(n=5))
    assert all("{century}{year:02} ".format(**e.meta) in e.prompt for e in pk.tasks.greater_than(5))
    assert all(e.meta["relation_id"].format(e.meta["subject"]) == e.prompt for e in pk.tasks.facts())


@pytest.mark.parametrize(
    "index", [slice(1, None, 2), [1, -2], np.array([1, 3]), pd.Series([False, True, False, True, False])]
)
@pytest.mark.parametrize(
    "make", [lambda: pk.tasks.ioi(5, only_correct=True), lambda: capitals(ROWS), lambda: pk.Task(capitals(ROWS))]
)
def test_a_part_has_the_examples_of_the_whole(make, index):
    whole = make()
    part = whole[index]
    assert ids(part) == ids(whole)[1::2] and ids(part[1:]) == ids(whole)[3:4]
    assert (len(part), part.only_correct, [e.index for e in drawn(part)]) == (2, whole.only_correct, [0, 1])
    assert list(part) == list(pk.Task(whole[index])) == [whole[1], whole[3]]


def test_a_part_sweeps_as_its_rows_of_the_whole(model):
    task = pk.Task(tiny.EXAMPLES)
    whole, part = (sweep(model, each, STR, tiny.gap) for each in (task, task[1:3]))
    np.testing.assert_allclose(part.per_example, whole.per_example[1:3], atol=1e-5)
    assert part.info["task"] == "Task[1:3]" and list(task[:0]) == []
    for index, message in ([True], "mask has 1"), ([99], "no row 99"), ("a", "takes an index"), ([], "no examples"):
        with refused(message):
            sweep(model, task[index], STR, LD)
