"""Text as people type it, and slips that could be read as something else."""

import copy
import unicodedata

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from prompts import encode, refused
from tiny import GN, LD, STR, TASK, answer, sweep
from tokenizers import normalizers
from transformers import AutoTokenizer

import patchkit as pk

DECOMPOSED = unicodedata.normalize("NFD", "São Paulo")


@pytest.mark.parametrize("end", ["", " "])
@pytest.mark.parametrize(
    "typed", ["São\xa0Paulo", "São  Paulo", DECOMPOSED, "São Paulo\u200b", "\ufeffSão Paulo", " \u200bSão Paulo\r\n"]
)
def test_an_answer_is_read_as_the_clean_one(typed, end):
    assert pk.Example(f"the house is in{end}", typed).answers == [" São Paulo"]


def test_an_answer_stays_as_typed_where_it_quotes_the_prompt_or_is_told_to():
    assert pk.Example(f"{DECOMPOSED} is", DECOMPOSED).answers == [f" {DECOMPOSED}"]
    assert pk.Example("it is", "\xa0a  b", separator="").answers == ["\xa0a  b"]


def test_a_byte_order_mark_is_not_part_of_the_prompt():
    clean = encode(pk.Example("the cat sat on", "the", counterfactual="the dog sat on", spans={"verb": (8, 11)}))
    marked = encode(pk.Example("\ufeffthe cat sat on", "the", counterfactual="the dog sat on", spans={"verb": (9, 12)}))
    assert (marked.tokens, marked.answers, marked.spans) == (clean.tokens, clean.answers, {"verb": (2,), "key": (1,)})


def test_a_prompt_that_kept_its_line_break_is_flagged(gpt2):
    def warnings(end):
        task = pk.Task([pk.Example(f"The capital of France is{end}", "Paris", spans={"key": "France"})])
        return pk.patch_sweep(gpt2, task, GN, answer, pk.SingleLayer(layers=[11]), draws=1, progress=False).warnings

    assert warnings("") == []
    assert "hardly gives the answer" in warnings("\n")[0]


SHIFTED = pk.Example("a 1 met the 23 in", "the", counterfactual="a 23 met the 1 in", foil="a", spans={"verb": "met"})
SWAPPED = pk.Example(
    "a cat met the dog in", "a", counterfactual="a dog met the cat in", foil="the", spans={"verb": "met"}
)


def test_a_span_is_not_patched_onto_other_words(model):
    verb = pk.SingleLayer("resid_pre", "verb", layers=[0])
    assert np.abs(sweep(model, pk.Task([SWAPPED, SHIFTED]), STR, LD, verb).per_example).max() < 1e-5, "met is met"
    result = sweep(model, pk.Task([SWAPPED, SHIFTED], skip_unaligned=True), STR, LD, verb)
    assert result.info["dropped"] == {"shifted words": [1]} and result.effect == 0


@pytest.mark.parametrize(
    ("corruption", "at", "flagged"),
    [(STR, "each", True), (STR, "last", False), (STR, "all", True), (GN, "verb", False)],
)
def test_shifted_words_are_flagged_only_where_they_matter(model, corruption, at, flagged):
    result = sweep(model, pk.Task([SHIFTED]), corruption, answer, pk.SingleLayer(at=at))
    assert any("one word onto another" in warning for warning in result.warnings) == flagged


@pytest.mark.parametrize("seed", range(4))
def test_a_template_prefers_a_partner_whose_words_line_up(seed):
    rows = [{"a": a, "b": b, "c": c} for a, b, c in [(1, 23, "cat"), (45, 6, "dog"), (7, 89, "fish")]]
    task = pk.Task.from_template("{a} met {b} in", "{c}", rows, key=["a", "b"], seed=seed)
    assert task.show(tiny.tokenizer()).examples[0].counterfactual == "7 met 89 in"


@pytest.mark.parametrize("seed", range(4))
def test_a_foil_is_never_a_right_answer(seed):
    pairs = [
        ("Belgium", "French"),
        ("Belgium", "Dutch"),
        ("Holland", "Dutch"),
        ("France", "french"),
        ("Italy", "Italian"),
    ]
    rows = [{"country": country, "language": language} for country, language in pairs]
    task = pk.Task.from_template("In {country} they speak", "{language}", rows, key="country", seed=seed)
    assert [example.foil for example in task[:2]] == ["Italian", "Italian"]


def test_a_float32_column_reads_as_it_prints():
    rows = pd.DataFrame({"x": np.float32([0.1, 2.5]), "y": [1 / 3, 1048576.125]})
    task = pk.Task.from_template("{x} is", "{y}", rows, key="x")
    assert [(e.prompt, e.answer) for e in task] == [("0.1 is", str(1 / 3)), ("2.5 is", "1048576.125")]


def test_a_task_and_its_result_hold_the_examples_that_ran(gpt2):
    task = pk.tasks.greater_than(3)
    untokenized = [example.prompt for example in task]
    result = pk.patch_sweep(gpt2, task, STR, LD, pk.SingleLayer(layers=[11]), progress=False)
    assert [example.prompt for example in task] == result.prompts == list(result.to_pandas(per_example=True).prompt)
    assert result.prompts == [example.prompt for example in pk.tasks.greater_than(3).show(gpt2).examples] != untokenized


def test_another_models_tokenizer_is_refused_and_an_equal_one_is_not(gpt2, tmp_path):
    arguments = gpt2, pk.tasks.ioi(1), STR, LD, pk.SingleLayer(layers=[11])
    with refused("to this tokenizer, but .* to that of 'openai-community/gpt2'"):
        sweep(*arguments, tokenizer=AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    AutoTokenizer.from_pretrained(gpt2.name_or_path).save_pretrained(tmp_path)
    copied = sweep(*arguments, tokenizer=AutoTokenizer.from_pretrained(tmp_path))
    assert copied.effect == sweep(*arguments, tokenizer=None).effect


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: pk.Example("the cat sat", "on", spans={"key": [3, 4]}), "counts characters, not tokens"),
        (lambda m: pk.Example("the cat sat", "on", counterfactual=float("nan")), "'the cat sat': the counterfactual"),
        (lambda m: pk.Task.from_template("{a} is", "b", [{"a": "x", "b": "y"}], key="a"), r"Write '\{b\}'"),
        (lambda m: pk.Task.from_template("{a} is", "{b}", [{"a": "x", "b": "y"}], key=None), "Choose from: 'a'"),
        (lambda m: pk.Grid([0, 1], lambda layer: []), "a dict of axes"),
        (lambda m: pk.Grid({"layer": [0], "head": [0]}, lambda layer: []), "one label of each"),
        (lambda m: pk.Grid({"example": [0]}, lambda example: []), "Rename the axis"),
        (lambda m: pk.load("/no/such/folder"), "No model loads from"),
        (lambda m: pk.load("any", device="cpu"), "device_map='cpu'"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(layers="all")), "no layer 'all'"),
        (lambda m: sweep(m, TASK, STR, LD).plot("effect.png"), "savefig"),
        (lambda m: sweep(m, TASK, lambda prompt, rng: prompt.embed("the"), LD), "takes token ids"),
        (lambda m: tiny.paths(m, TASK, STR, LD, receivers=[("q", 2, 1)], layers=[]), "layers= is empty"),
    ],
)
def test_slips_are_refused(model, call, message):
    with refused(message):
        call(model)


def test_a_head_is_not_taken_for_a_position():
    with pytest.raises(TypeError):
        pk.Patch("head", 9, 6)


def test_tensors_stand_for_numbers(model):
    given = sweep(model, TASK, pk.GaussianNoise(std=torch.tensor(0.5)), LD, pk.SingleLayer(layers=torch.arange(2)))
    assert (
        given.effect == sweep(model, TASK, pk.GaussianNoise(std=0.5), LD, pk.SingleLayer(layers=[0, 1])).effect
    ).all()


@pytest.mark.parametrize(
    ("prompt", "other", "kind"),
    [
        ("the\xa0capital of France is", "the capital of Italy is", "no-break spaces"),
        ("the capital of France is", "the capital of\u202fItaly is", "no-break spaces"),
        (f"a cat in {DECOMPOSED} is", "a dog in São Paulo is", "decomposed accents"),
    ],
)
def test_prompts_that_differ_unseen_are_refused_unless_their_tokens_agree(prompt, other, kind):
    example, tokenizer = pk.Example(prompt, "red", counterfactual=other), copy.deepcopy(tiny.tokenizer())
    with refused(f"Example 0 .*differ unseen, by {kind}"):
        encode(example)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    assert encode(example, tokenizer).lookalikes == ()


@pytest.mark.parametrize(
    ("prompt", "other", "kinds"),
    [
        ("the\xa0cat is", "the\xa0dog is", ("no-break spaces",)),
        (f"{DECOMPOSED}\xa0is", None, ("no-break spaces", "decomposed accents")),
        ("in Rome is", f"in {DECOMPOSED} is", ("decomposed accents",)),
        ("São Paulo is", "首都 is", ()),
    ],
)
def test_other_lookalikes_run_as_typed_and_are_noted(prompt, other, kinds):
    found = encode(pk.Example(prompt, "red", counterfactual=other))
    assert (found.tokens, found.lookalikes) == (tuple(tiny.tokenizer().encode(prompt)), kinds)


def test_values_that_print_alike_are_one_group():
    typed = "São Paulo", "São\xa0Paulo", DECOMPOSED
    assert {pk.Example("it is", "a", meta={"city": city}).meta["city"] for city in typed} == {"São Paulo"}


@pytest.mark.parametrize("roles", [["user"], ["system", "user"], ["user", "assistant", "user"]])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_chat_text_has_the_tokens_of_its_template(opening, roles):
    tokenizer = copy.deepcopy(tiny.tokenizer(bos=True))
    tokenizer.chat_template = opening + (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n\n{% endif %}"
    )
    messages = [{"role": role, "content": "the cat"} for role in roles]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + "it is"
    own = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    found = encode(pk.Example(text, "red", spans={"key": "it"}), tokenizer)
    assert list(found.tokens[: len(own) - 2]) == own[:-2]
    assert tokenizer.decode(found.tokens) == text
    assert tokenizer.decode([found.tokens[position] for position in found.spans["key"]]) == "it"
    assert list(encode(pk.Example("the cat", "sat"), tokenizer).tokens) == tokenizer.encode("the cat")


def test_show_gives_each_character_once_over_its_tokens():
    example = pk.Example("猫吃", "鱼", counterfactual="小狗吃", spans={"verb": "吃"}, separator="")
    preview = pk.Task([example]).show(tiny.tokenizer())
    assert "\ufffd" not in repr(preview) + preview._repr_html_()
    lines = [line.split()[-1] for line in repr(preview).splitlines()]
    assert (lines[1], lines[4], lines[5]) == ("«猫»|«⋯»|«⋯»|吃|⋯|⋯", "鱼|⋯|⋯", "吃|⋯|⋯")
