"""Chat messages as prompts, against `apply_chat_template` itself."""

import ast
import json
import pickle
from copy import deepcopy

import chats
import datasets
import numpy as np
import pandas as pd
import pytest
import reference
import tiny
from chats import applied, chat
from hypothesis import given, settings
from hypothesis import strategies as st
from prompts import ROWS, drawn, read, refused
from tiny import GN, LD, STR, sweep

import patchkit as pk

NO_THINKING = {"enable_thinking": False}
LLAMA, GEMMA, MISTRAL, QWEN = map(chats.tokenizer, ("llama3", "gemma", "mistral", "qwen3"))
QUESTION = chat("the capital of France")


@pytest.fixture(params=[*chats.TEMPLATES, pytest.param("smollm2", marks=pytest.mark.hub)], scope="module")
def tokenizer(request):
    if request.param in chats.TEMPLATES:
        return chats.tokenizer(request.param)
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def encoded(tokenizer, *arguments, options=NO_THINKING, **keywords):
    return drawn(pk.Task([pk.Example(*arguments, **keywords)], chat=options), tokenizer)[0]


def marked(example, span):
    """The prompt, with the span's tokens replaced."""
    pieces = example.speller.pieces(example.tokens)
    return "".join(f"«{piece}»" if at in example.spans[span] else piece for at, piece in enumerate(pieces))


def words(example, span):
    return example.speller.decode([example.tokens[at] for at in example.spans[span]]).strip()


def contents(task, tokenizer=QWEN):
    return [(e.tokens, e.counterfactual, e.answers, e.foils, e.spans) for e in drawn(task, tokenizer)]


_EDGES = st.sampled_from(["", " ", "\n", "  \n", "\r\n", "\xa0"])
_PHRASES = st.lists(st.sampled_from(["the", "cat", "France", "helpful", "user", "é", "12"]), min_size=1, max_size=3)
_CONTENTS = st.tuples(_EDGES, _PHRASES.map(" ".join), _EDGES).map("".join)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(turns=st.lists(_CONTENTS, min_size=1, max_size=4), system=st.none() | _CONTENTS, data=st.data())
def test_tokens_are_the_templates_and_a_range_finds_its_characters(tokenizer, turns, system, data):
    drops_system = tokenizer is MISTRAL and len(turns) % 2 == 0  # which is refused
    messages = chat(*turns, system=None if drops_system else system)
    number = data.draw(st.integers(len(messages) - len(turns), len(messages) - 1))
    content = messages[number]["content"]
    word = content.split()[-1]
    start = content.rindex(word)
    example = encoded(tokenizer, messages, spans={"word": (number, start, start + len(word))})
    assert example.tokens == applied(tokenizer, messages, **NO_THINKING)
    assert words(example, "word") == word

    # Another word there shows what the template writes before it.
    messages[number]["content"] = f"{content[:start]}zebra{content[start + len(word) :]}"
    before, _ = tokenizer.decode(applied(tokenizer, messages, **NO_THINKING)).split("zebra")
    assert tokenizer.decode(example.tokens[: example.spans["word"][0]]).rstrip() == before.rstrip()


@pytest.mark.parametrize("word", ["cat", "helpful", "user", "assistant", "system"])
def test_a_span_is_found_in_the_contents_and_not_in_the_template(tokenizer, word):
    example = encoded(tokenizer, chat(f"  a {word} ran\n"), counterfactual=chat("  a dog ran\n"), spans={"own": word})
    assert example.spans["own"] == example.spans["key"]
    assert f"a «{word}» ran" in marked(example, "own").replace("»«", "").replace("« ", " «")
    assert example.counterfactual == applied(tokenizer, chat("  a dog ran\n"), **NO_THINKING)


def test_a_span_follows_its_message_where_the_template_moves_it():
    messages = chat("a cat", "a dog", "a bird", system="red fish")
    example = encoded(MISTRAL, messages, spans={"own": ["fish", (-1, 2, 6)]})
    assert marked(example, "own").endswith("a dog</s>[INST] red« fish»\n\na« bird»[/INST]")
    assert words(encoded(LLAMA, chat("  a cat \n"), spans={"all of it": (0, 9)}), "all of it") == "a cat"


def test_spans_that_are_unclear_are_refused():
    with refused(r"occurs 2 times.*\[\(0, 2, 5\), \(1, 4, 7\)\]"):
        pk.Example(chat("the cat", system="a cat"), spans={"own": "cat"})
    with refused("not in the prompt"):
        pk.Example(chat("the dog"), spans={"own": "system"})
    for place in (0, 3), (2, 0, 3), (1, 0, 8):
        with refused(r"\(message, start, stop\).*have 5, 7 characters"):
            pk.Example(chat("the cat", system="a cat"), spans={"own": place})
    thought = chat("a cat", "<think>red</think>\n\nblue", "a dog")
    assert words(encoded(QWEN, thought, spans={"own": "blue"}), "own") == "blue"
    with refused("the span 'own' cannot be placed.*message 1"):
        encoded(QWEN, thought, spans={"own": "red"})


def test_pairs_of_unequal_length_pair_their_words(tokenizer):
    prompt, other = chat("the cat of New York ran", "a"), chat("the cat of Rome ran", "a")
    example = encoded(tokenizer, prompt, counterfactual=other, spans={"verb": "ran", "who": "cat"})
    assert words(example, "key") == "New York"
    for at, word in ("key.last", "Rome"), ("verb", "ran"), ("who", "cat"):
        ((_, there),) = example.pairs(at)
        assert tokenizer.decode(example.counterfactual[there]).strip() == word


@pytest.mark.parametrize("system", [None, "a red fish"])
@pytest.mark.parametrize("answer", ["New York", " New York\n", 12])
def test_an_answer_is_what_the_template_would_write_as_the_reply(tokenizer, system, answer):
    if system and tokenizer is MISTRAL:  # which has moved the system prompt by then
        assert tokenizer.decode(encoded(tokenizer, chat("a cat", system=system), answer).answers[0])[0] == " "
        return
    whole = applied(tokenizer, chat("a cat", str(answer).strip(), system=system))
    for messages in chat("a cat", system=system), chat("a cat", "", system=system):
        example = encoded(tokenizer, messages, answer)
        assert example.tokens + example.answers[0] == whole


@pytest.mark.parametrize(
    ("begun", "answer", "reply"),
    [("It is", "Rome", "It is Rome"), ("It is", " Rome", "It is Rome"), ("It", "'s", "It's"), ("A:\n", "B", "A:\nB")],
)
def test_an_answer_follows_a_begun_reply_as_it_follows_text(tokenizer, begun, answer, reply):
    example = encoded(tokenizer, chat("a cat", begun), answer)
    assert example.tokens == applied(tokenizer, chat("a cat", begun))
    assert example.tokens + example.answers[0] == applied(tokenizer, chat("a cat", reply))


def test_a_space_at_the_end_of_a_begun_reply_counts_once():
    for tokenizer in LLAMA, QWEN:  # one trims it, and one keeps it
        for separator in None, "", " ":
            example = encoded(tokenizer, chat("a cat", "It is "), "12", separator=separator)
            assert example.tokens + example.answers[0] == applied(tokenizer, chat("a cat", "It is 12"))
    with refused("'Rome' merges with the prompt's last token"):
        encoded(QWEN, chat("a cat", "It is "), "Rome")
    with refused("unclear what stands between"):
        encoded(QWEN, chat("a cat", "It is 17"), "45")


def test_a_separator_overrules_the_template():
    assert MISTRAL.decode(encoded(MISTRAL, QUESTION, "Paris", separator="").answers[0]) == "Paris"
    assert LLAMA.decode(encoded(LLAMA, QUESTION, "Paris", separator=" ").answers[0]) == " Paris"
    assert encoded(LLAMA, QUESTION, pk.Tokens([7, 8])).answers == ((7, 8),)
    with refused(r"writes '<think>.*before a reply.*enable_thinking"):
        encoded(QWEN, QUESTION, "Paris", options=None)
    assert QWEN.decode(encoded(QWEN, QUESTION, "<think>", separator="", options=None).answers[0]) == "<think>"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"date_string": "1 May"},
        {"add_generation_prompt": False, "continue_final_message": False},
        {"add_generation_prompt": True, "continue_final_message": False},
        {"chat_template": chats.TEMPLATES["qwen3"]},
    ],
)
def test_options_reach_the_template_in_every_part_of_a_task(options):
    every = [chat("a cat"), chat("a dog", "red"), chat("a bird")]
    expected = [applied(LLAMA, messages, **options) for messages in every]
    task = pk.Task(every, chat=options)
    for own, rows in (task, [0, 1, 2]), (task[1:], [1, 2]), (task[[True, False, True]], [0, 2]):
        assert [example.tokens for example in drawn(pickle.loads(pickle.dumps(own)), LLAMA)] == [
            expected[row] for row in rows
        ]
        assert own.chat == options


def test_text_beside_chats_keeps_its_own_tokens():
    text = QWEN.apply_chat_template(QUESTION, tokenize=False)
    tokens = [example.tokens for example in drawn(pk.Task([QUESTION, "a cat", pk.Tokens([5]), text]), QWEN)]
    assert tokens[:3] == [applied(QWEN, QUESTION), tuple(QWEN.encode("a cat")), (5,)]
    with refused("would run without the chat template"):
        pk.Example(QUESTION, counterfactual="the capital of Italy")
    assert encoded(QWEN, QUESTION, counterfactual=pk.Tokens([5, 6])).counterfactual == (5, 6)


def test_an_example_stays_the_users_own():
    messages = chat("a cat")
    example = pk.Example(messages, meta={"kind": "pet"})
    messages[0]["content"] = "a dog"
    assert {example, pk.Example(chat("a cat"))} == {*pk.Task(chat("a cat"))}
    (own,) = drawn(pk.Task([example]), LLAMA)
    assert own.example is example
    assert (example.prompt, example.meta) == (chat("a cat"), {"kind": "pet"})
    assert own.prompt == LLAMA.apply_chat_template(chat("a cat"), tokenize=False, add_generation_prompt=True)
    assert own.name == "Example 0 ('a cat')"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.Example(QUESTION[0]), "A chat is a list of messages"),
        (lambda: pk.Example([*QUESTION, "Paris"]), "message 1, 'Paris', is not a dict"),
        (lambda: pk.Example([{"from": "human", "value": "a cat"}]), 'not a dict with a "role"'),
        (lambda: pk.Example([{"role": "user", "text": "a cat"}]), 'no text as its "content"'),
        (lambda: pk.Example(chat(float("nan"))), 'no text as its "content"'),
        (lambda: pk.Example(chat([{"type": "text", "text": "a cat"}])), 'no text as its "content"'),
        (lambda: pk.Example([{"role": "Assistant ", "content": "a"}]), "Write 'assistant'"),
        (lambda: pk.Example(chat(" ")), "only empty messages"),
        (lambda: pk.Example(QUESTION, counterfactual=QUESTION), "'the capital of France'.*equals the prompt"),
        (lambda: pk.Example(json.dumps(QUESTION)), "messages written as text"),
        (lambda: pk.Task(QUESTION * 2), "Item 0.*A chat is a list of messages"),
        (lambda: pk.Task([QUESTION], chat=True), "chat= takes options"),
        (lambda: pk.Task(["a cat"], chat=NO_THINKING), "no prompt of the task is a chat"),
        (lambda: pk.Task([QUESTION], chat={"tokenize": True}), "cannot set tokenize"),
        (lambda: pk.Task([QUESTION], chat={"enable_thinkng": False}).show(QWEN), "Did you mean 'enable_thinking'"),
        (lambda: pk.Task([QUESTION, "a"], skip_invalid=True).show(tiny.tokenizer()), "has no chat template"),
        (lambda: pk.Task([QUESTION * 2]).show(GEMMA), r"Example 0.*\(user, user\), saying 'Roles must alternate'"),
        (lambda: pk.Task([[{"role": "human", "content": "a"}, *chat("b")]]).show(MISTRAL), "leaves out message 0"),
        (lambda: encoded(MISTRAL, chat("a cat", "a", system="a")), "leaves out message 0, of the role 'system'"),
        (lambda: encoded(LLAMA, chat("a cat"), counterfactual=chat("a cat ")), "equals the prompt"),
        (lambda: encoded(LLAMA, chat("a cat is"), counterfactual=chat("a dog\xa0is")), "differ unseen"),
    ],
)
def test_bad_chats_are_refused(make, message):
    with refused(message):
        make()


def test_a_tokenizer_that_would_sanitize_a_message_is_not_overruled():
    tokenizer = deepcopy(QWEN)
    tokenizer.sanitize_control_tokens = True
    assert encoded(tokenizer, QUESTION).tokens == applied(QWEN, QUESTION, **NO_THINKING)
    with refused("would sanitize"):
        encoded(tokenizer, chat("a <|end|> cat"))


def test_tables_of_messages(tmp_path):
    named = [{"role": "user", "content": "a cat sat", "name": "Ann"}]
    rows = [
        {"clean": named, "corrupt": chat("a dog sat"), "good": "red", "bad": "blue", "who": "cat"},
        {"clean": chat("a fish", "It is"), "corrupt": chat("a cat", "It is"), "good": "1", "bad": "2", "who": "fish"},
    ]
    written = pk.Task(
        [
            pk.Example(r["clean"], r["good"], counterfactual=r["corrupt"], foil=r["bad"], spans={"who": r["who"]})
            for r in rows
        ],
        chat=NO_THINKING,
    )
    frame = pd.DataFrame(rows)
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "rows.parquet")  # whose cells come back as arrays
    columns = {"prompt": "clean", "counterfactual": "corrupt", "answer": "good", "foil": "bad", "spans": ["who"]}
    for table in (
        rows,
        frame,
        pd.read_json(tmp_path / "rows.jsonl", lines=True),
        pd.read_parquet(tmp_path / "rows.parquet"),
        datasets.Dataset.from_list(rows),
        read(frame.to_csv(), converters=dict.fromkeys(["clean", "corrupt"], ast.literal_eval)),
    ):
        task = pk.Task.from_pairs(table, **columns, chat=NO_THINKING)
        assert contents(task) == contents(written)
        assert [example.prompt for example in task] == [row["clean"] for row in rows]
    assert pk.Task(pd.read_parquet(tmp_path / "rows.parquet")["clean"])[1] == pk.Example(rows[1]["clean"])
    with refused("messages written as text.*literal_eval"):
        pk.Task.from_pairs(read(frame.to_csv()), **columns)
    gaps = pk.Task.from_pairs([{"clean": own} for own in (chat(None), QUESTION)], prompt="clean", skip_invalid=True)
    assert [example.index for example in drawn(gaps, QWEN)] == [1]


def test_a_template_of_messages(tokenizer):
    form = chat(" {country} has the capital\n", system="{{set}} {n}")
    rows = [{**row, "country": f"{row['country']}\n" if row["city"] == "Paris" else row["country"]} for row in ROWS]
    task = pk.Task.from_template(form, "{city}", rows, key="country", chat=NO_THINKING)
    first, second = drawn(task[:2], tokenizer)
    assert first.tokens == applied(tokenizer, chat(" France has the capital\n", system="{set} 1"), **NO_THINKING)
    assert (first.counterfactual, first.foils) == (second.tokens, second.answers)
    assert [words(first, span) for span in ("country", "key", "n")] == ["France", "France", "1"]
    assert task[0].meta == ROWS[0]
    assert "«" in repr(task.show(tokenizer))


def test_a_sweep_gives_what_bare_hooks_give_and_says_what_ran(tmp_path):
    model = chats.model()
    task = pk.Task.from_template(chat("the capital of {country}"), "{city}", ROWS[:2], key="country", chat=NO_THINKING)
    task.name = "capitals"
    options = {"tokenizer": QWEN, "checkpoint": tmp_path / "work"}
    result = sweep(model, task, STR, tiny.gap, **options)

    clean, corrupted = (applied(QWEN, chat(f"the capital of {own}"), **NO_THINKING) for own in ("France", "Italy"))
    values = reference.recorded(model, list(clean), [("mlp_out", 1)])
    logprobs = reference.run(model, list(corrupted), [reference.writer(values, "mlp_out", 1, positions=-1)])[-1]
    right, wrong = QWEN.convert_tokens_to_ids(["Paris", "Rome"])
    np.testing.assert_allclose(result.per_example[0, 1], float(logprobs[right] - logprobs[wrong]), atol=1e-4)

    result.save(tmp_path / "result")
    assert (
        "The prompts were chat messages, formatted by the tokenizer's chat template, with enable_thinking set to "
        "False. A chat ended in the template's generation prompt."
    ) in pk.Result.load(tmp_path / "result").methods()
    with refused("the task"):
        sweep(model, pk.Task([pk.Example(QUESTION, counterfactual=chat("a"))]), STR, pk.KLDivergence(), **options)


def test_methods_follow_the_part_that_ran():
    key = {"spans": {"key": "cat"}, "foil": "blue"}
    task = pk.Task([pk.Example("a cat is", "red", **key), pk.Example(chat("a cat", "It is"), "red", **key)])
    whole, text, begun = (
        sweep(chats.model(), own, GN, LD, tokenizer=LLAMA, draws=1).methods() for own in (task, task[:1], task[1:])
    )
    assert "Some prompts were chat messages" in whole
    assert "chat" not in text
    assert "The prompts were chat messages" in begun
    assert "within its last message, which the model continued" in begun
