"""Input on which a careless library gives a wrong number: each gets the right one, or a refusal by name."""

import copy
import unicodedata

import counting
import numpy as np
import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prompts import encode, refused
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, compare, sweep
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import patchkit as pk


def one(prompt, answer, **options):
    return pk.Task([pk.Example(prompt, answer, **options)])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "llama"])
def test_each_example_equals_its_solo_sweep(family, side):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.padding_side = side
    tokenizer(["a", "a cat"], padding=True, truncation=True, max_length=2)  # leaves both switched on
    model, noise, patcher = tiny.shared(family), pk.GaussianNoise(std=0.5), pk.SingleLayer("attn_out", "all")
    together = sweep(model, TASK, noise, answer, patcher, draws=3, tokenizer=tokenizer)
    solos = [sweep(model, pk.Task([e]), noise, answer, patcher, draws=3).effect for e in EXAMPLES]
    np.testing.assert_allclose(together.per_example, solos, atol=1e-4)
    assert tokenizer.backend_tokenizer.padding["direction"] == side
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2


def test_examples_share_an_opening_but_not_what_follows(model):
    opening = "the big red cat sat on the mat and then " * 5
    examples = [
        pk.Example(f"{opening}{who} met a dog in", "Rome", counterfactual=f"{opening}{who} met a cat in", foil="12")
        for who in ("Ann", "Anna", "the bird", "a fish")
    ]
    examples.append(pk.Example(f"{opening}in", "Rome", counterfactual=f"a{opening[3:]}in", foil="Paris"))
    result = sweep(model, pk.Task(examples), STR, answer, pk.SingleLayer("v", "all"))
    expected = [reference.patch(model, example, [("v", 1, "all", 0)])[0] for example in examples]
    np.testing.assert_allclose(result.per_example[:, 1, 0], expected, atol=1e-4)


SHORT, LONG = "the cat sat on the", "the big red dog sat on the"
UNALIGNED = [
    pk.Example(SHORT, "mat", counterfactual=LONG, foil="tree"),
    pk.Example(LONG, "tree", counterfactual=SHORT, foil="mat"),
]


def test_an_unclear_position_of_an_unequal_pair_is_refused_before_the_task_runs(model):
    counted = counting.Tokens(model)
    with refused(r"Example 4 .*align=True"):
        sweep(model, pk.Task(EXAMPLES + UNALIGNED), STR, LD, pk.SingleLayer(at="all"))
    assert not counted.counts


def test_unequal_token_counts_are_counted_or_harmless(model):
    task = pk.Task(UNALIGNED + EXAMPLES, skip_unaligned=True)
    skipped = sweep(model, task, STR, LD)
    assert skipped.info["dropped"] == {"unequal token count": [0, 1]}
    np.testing.assert_allclose(skipped.per_example, sweep(model, TASK, STR, LD).per_example, atol=1e-5)
    assert sweep(model, task, GN, LD).info["examples_kept"] == 6
    assert compare(model, task, [GN, STR], [LD])[GN, LD].info["kept"] == [2, 3, 4, 5]
    with refused("No example is left"):
        sweep(model, pk.Task(UNALIGNED, skip_unaligned=True), STR, LD)


@pytest.mark.parametrize("eos", [False, True])
@pytest.mark.parametrize("opening", ["", "<s>"])
def test_exactly_one_bos(opening, eos):
    plain = tiny.tokenizer().encode
    found = encode(pk.Example(f"{opening}the cat sat on", "a mat", spans={"who": "cat"}), tiny.tokenizer(True, eos))
    assert found.tokens == (0, *plain("the cat sat on"))
    assert found.answers == (tuple(plain(" a mat")),)
    assert found.spans == {"who": (2,)}


@pytest.mark.parametrize("end", ["", " ", "  ", "\xa0", "\t"])
@pytest.mark.parametrize("typed", ["Paris", " Paris", "Paris ", " Paris\r\n", "\xa0Paris", ["Paris", " Paris"]])
def test_spaces_at_the_seam_give_one_result(end, typed):
    found = encode(pk.Example(f"France is{end}", typed, counterfactual=f"Italy is{end}"))
    plain = tiny.tokenizer().encode
    assert (found.tokens, found.answers) == (tuple(plain("France is")), (tuple(plain(" Paris")),))
    assert found.counterfactual == tuple(plain("Italy is"))


@pytest.mark.parametrize(
    ("prompt", "typed", "joined"),
    [("a\n", "b", "b"), ("a\r\n", "b", "b"), ("a\n", " b", " b"), ("1 =", -7, " -7"), ("Who?", "Ann", " Ann")],
)
def test_seam(prompt, typed, joined):
    assert pk.Example(prompt, typed).answers == [joined]


@pytest.mark.parametrize(
    ("prompt", "typed"),
    [("to 17", "45"), ("open 24/", "7"), ("costs $", "5"), ('said "', "no"), ("<s>", "a"), ("首都是", "北京"),
     ("if x:\n    ", "return"), ("the end", ".5"), ("a", "\nb")],
)  # fmt: skip
def test_an_ambiguous_seam_needs_a_separator(prompt, typed):
    with refused('separator=""'):
        pk.Example(prompt, typed)
    assert pk.Example(prompt, typed, separator="").answers == [typed]
    assert pk.Example(prompt, typed, separator=" ").answers == [f" {typed}"]


def test_an_answer_that_merges_with_the_prompt_is_refused(model):
    with refused("merges with the prompt's last token"):
        sweep(model, one("met Ann", "a", spans={"key": "met"}, separator=""), GN, answer)


@pytest.mark.parametrize(("first", "second"), [("New York", "New Delhi"), ("12", "13"), ("-7", "-9")])
def test_whole_answers_are_scored(model, first, second):
    example = pk.Example("the cat is", first, counterfactual="the dog is", foil=second)
    r, other = reference.patch(model, example, [("mlp_out", 1, "last", None)])
    assert abs(r - other) > 0.01
    assert sweep(model, pk.Task([example]), STR, tiny.gap).effect[1] == pytest.approx(r - other, abs=1e-4)


def test_shared_and_empty_answers_are_refused():
    with refused("'a cat'.*both answer and foil"):
        pk.Example("a cat", ["x", "y"], foil=" y")
    for empty in ("", " ", []):
        with refused("empty|must be text"):
            pk.Example("a cat", empty)


def test_spans_are_whole_words():
    assert pk.Example("Anna met Ann", "x", spans={"who": "Ann"}).ranges == {"who": [(9, 12)]}
    assert pk.Example("3.5 and 35 and 3 =", "x", spans={"n": "3"}).ranges == {"n": [(15, 16)]}
    assert pk.Example("Ann's cat", "x", spans={"who": [" Ann", (6, 9)]}).ranges == {"who": [(0, 3), (6, 9)]}
    with refused(r"'Ann met Ann'.*occurs 2 times.*\(8, 11\)"):
        pk.Example("Ann met Ann", "x", spans={"who": "Ann"})
    with refused("'Anna met'.*not in the prompt"):
        pk.Example("Anna met", "x", spans={"who": "Ann"})
    with refused("character range"):
        pk.Example("Anna met", "x", spans={"who": (5, 50)})


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize(("prompt", "span"), [("in Zürich the", "Zürich"), ("我爱北京天安门 is", "北京")])
def test_spans_cover_their_byte_tokens(prompt, span, form):
    found = encode(pk.Example(prompt, "a", spans={"city": unicodedata.normalize(form, span)}))
    assert tiny.tokenizer().decode([found.tokens[i] for i in found.spans["city"]]).strip() == span


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("abü1é", min_size=1, max_size=4), min_size=1, max_size=6), st.data())
def test_the_default_key_is_the_words_that_differ(words, data):
    changed = data.draw(st.sets(st.integers(0, len(words) - 1), min_size=1))
    other = [word + "z" * (index in changed) for index, word in enumerate(words)]
    example = pk.Example(" ".join(words), " x", counterfactual=" ".join(other))
    assert [example.prompt[a:b] for a, b in example.ranges["key"]] == [words[i] for i in sorted(changed)]


@pytest.mark.parametrize(
    ("corruption", "message"),
    [
        (lambda prompt, rng: prompt.embeddings, "changed nothing"),
        (lambda prompt, rng: prompt.embeddings[1:], r"shape \(3, 32\).*\(4, 32\)"),
        (lambda prompt, rng: prompt.tokens, "prompt.embed"),
        (lambda prompt, rng: None, "NoneType"),
        (lambda prompt, rng: prompt.embeddings * torch.nan, "NaN"),
        (pk.GaussianNoise(span="subject"), r"no span or position 'subject'.*\['key'\]"),
    ],
)
def test_bad_corruptions(model, corruption, message):
    with refused(f"Example 0 .*{message}"):
        sweep(model, TASK, corruption, LD)


def test_a_counterfactual_must_differ():
    with refused("counterfactual equals the prompt"):
        pk.Example("a cat", "sat", counterfactual="a cat ")


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda clean, corrupted, patched: patched.logprob.mean(), "one value per run"),
        (lambda clean, corrupted, patched: 1.0, "a float"),
        (lambda clean, corrupted, patched: patched.logprob.log(), "Example .*NaN or infinite at layer 0"),
        (lambda clean, corrupted, patched: pk.Ratio(patched.logprob, clean.logprob * 0), "denominator.*is zero"),
        (pk.KLDivergence(), "Example 3 .*alternatives differ"),
        (pk.Probability, "is a class"),
        (STR, r"function of \(clean, corrupted, patched\)"),
    ],
)
def test_bad_metrics(model, metric, message):
    with refused(message):
        sweep(model, TASK, STR, metric)


@pytest.mark.parametrize("how", ["exact", "attribution", "checkpoint", "plain"])
@pytest.mark.parametrize(
    "metric",
    [
        lambda clean, corrupted, patched: patched.logprob / clean.logprob.mean(),
        lambda clean, corrupted, patched: patched.logit_diff / (clean.logit_diff - corrupted.logit_diff).mean(),
        lambda clean, corrupted, patched: patched.logprob - patched.logprob.max(),
    ],
)
def test_a_metric_that_mixes_runs_is_refused(model, metric, how, tmp_path):
    options = {"checkpoint": {"checkpoint": tmp_path}, "plain": {"engine": "plain"}}.get(how, {"method": how})
    with refused("depend on batching.*Ratio"):
        sweep(model, TASK, STR, metric, **options)


@pytest.mark.parametrize("metric", [LD, pk.StolfoRelative()])
def test_a_missing_foil_is_refused(model, metric):
    task = pk.Task([*EXAMPLES, pk.Example("a red cat", "sat", spans={"key": "red"})])
    with refused("Example 4 .*needs a foil.*foil="):
        sweep(model, task, GN, metric)
    assert sweep(model, task, GN, pk.Probability()).info["clean_logit_diff"] is None


def test_gpt2_cannot_add(gpt2):
    with refused(r"accuracy is 0% on 10.*expects ' \d+', but the model continues with ' \d+.*only_correct=False"):
        pk.patch_sweep(gpt2, pk.tasks.arithmetic("+", 10), STR, LD)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: pk.SingleLayer("mlp"), "Unknown site 'mlp'.*'mlp_out'"),
        (lambda m: pk.SlidingWindow("mlp_out"), "width must be a whole number"),
        (lambda m: pk.GaussianNoise(std=0), "positive"),
        (lambda m: pk.LogitDifference("means"), "Did you mean 'mean'"),
        (lambda m: pk.Task([]), "at least one example"),
        (lambda m: pk.Task([("a cat", "sat")]), "not an Example"),
        (lambda m: sweep(m, EXAMPLES, STR, LD), "must be a Task"),
        (lambda m: sweep("gpt2", TASK, STR, LD), "patchkit.load"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(layers=[3])), "no layer 3.*0 to 2"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(layers=[-4])), "no layer -4"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(layers=[])), "at least one"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(layers=[1, 1])), "repeats"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(at="subject")), r"'subject'.*\['key'\]"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(at=4)), "Example 0 .*no position 4"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(at=1.5)), "Unknown position"),
        (lambda m: sweep(m, TASK, STR, LD, pk.SingleLayer(at="each")), "equal length.*spans"),
        (lambda m: sweep(m, TASK, STR, LD, pk.Grid({"x": [0]}, lambda x: [pk.Patch("k", 0, unit=2)])), "0 to 1"),
        (lambda m: sweep(m, TASK, STR, LD, pk.Grid({"x": [0]}, lambda x: [])), "patches nothing"),
        (lambda m: sweep(m, TASK, STR, LD, direction="denoising"), "Did you mean 'denoise'"),
        (lambda m: sweep(m, TASK, STR, LD, engine="fast"), "'auto', 'plain'"),
        (lambda m: sweep(m, TASK, STR, LD, draws=0), "at least 1"),
        (lambda m: sweep(m, TASK, STR, LD, verify=5), 'method="attribution"'),
        (lambda m: sweep(m, TASK, STR, LD, tokenizer=None), "Pass tokenizer="),
        (lambda m: sweep(m, TASK, STR, LD, distributed=True), "torchrun"),
        (lambda m: sweep(m, one("a " * 2100, "b", spans={"key": (0, 1)}), GN, answer), "context length of 2048"),
    ],
)
def test_bad_arguments(model, call, message):
    with refused(message):
        call(model)


def test_a_foreign_tokenizer_is_refused(pretrained, model):
    with refused("tokenizer that belongs to the model"):
        sweep(model, TASK, STR, LD, tokenizer=AutoTokenizer.from_pretrained("openai-community/gpt2"))


def test_other_kinds_of_model_are_refused(tmp_path):
    size = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    bert = AutoModelForCausalLM.from_config(AutoConfig.for_model("bert", **size))
    t5 = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", d_model=8, d_ff=8, num_layers=1))
    for other in (bert, t5):
        other.save_pretrained(tmp_path)
        with refused("encoder or encoder-decoder"):
            sweep(other, TASK, STR, LD)
        with refused("encoder or encoder-decoder"):
            pk.load(tmp_path)
    with refused("no language-model head"):
        sweep(AutoModel.from_config(AutoConfig.for_model("gpt2", **size)), TASK, STR, LD)


def test_a_grid_past_the_limit_is_refused_before_it_is_built(model):
    built = []
    every_gptj_neuron = pk.Grid({"layer": range(28), "neuron": range(16384)}, lambda *cell: built.append(cell))
    with refused('458,752 cells.*limit.*layers=.*method="attribution"'):
        sweep(model, TASK, STR, LD, every_gptj_neuron)
    with refused("values.*limit"):
        sweep(model, pk.Task(EXAMPLES * 200), STR, LD, every_gptj_neuron, method="attribution")
    assert not built
