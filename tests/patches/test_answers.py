"""Answers that a foil continues, the two accuracies, and token ids that pose as answers."""

import numpy as np
import pytest
import reference
import tiny
from tiny import EXAMPLES, LD, STR, compare, sweep
from transformers import AutoTokenizer

import patchkit as pk
from patchkit.runtime import audit

encode = tiny.tokenizer().encode
CLEAN, CORRUPTED = encode("the cat sat on"), encode("the dog sat on")
A, B, C, D = (encode(f" {word}")[0] for word in ("big", "red", "fish", "tree"))
# Tokens are a stream on Llama, rows on BLOOM, and whole prompts on the plain engine.
ENGINES = [("llama", "auto"), ("bloom", "auto"), ("llama", "plain")]


def example(answers, foils):
    answers, foils = ([pk.Tokens(option) for option in side] for side in (answers, foils))
    return pk.Example(pk.Tokens(CLEAN), answers, counterfactual=pk.Tokens(CORRUPTED), foil=foils)


def patched_logprobs(model, tail, layer):
    """[position, vocabulary], from the prompt's last token on, with an attention output restored there."""
    values, last = reference.recorded(model, CLEAN + tail, [("attn_out", layer)]), len(CLEAN) - 1
    patch = reference.writer(values, "attn_out", layer, None, slice(last, None))
    return reference.run(model, CORRUPTED + tail, [patch])[last:].double()


def probability(model, option, layer):
    return float(patched_logprobs(model, option[:-1], layer)[range(len(option)), option].sum().exp())


@pytest.mark.parametrize(("family", "engine"), ENGINES)
@pytest.mark.parametrize(
    ("answers", "foils"),
    [
        ([[A]], [[A, B]]),
        ([[A, B]], [[A]]),
        ([[A]], [[A, B, C]]),
        ([[A]], [[A, B], [A, C, D], [D]]),
        ([[A, B], [C]], [[A], [C, D]]),
        ([[A], [A, B]], [[C]]),
    ],
)
def test_the_shorter_is_scored_without_the_longer(family, engine, answers, foils):
    model = tiny.shared(family)

    def side(own, others, layer):
        counted = [o for o in own if not any(o[: len(shorter)] == shorter != o for shorter in own)]
        longer = [other for other in others if any(other[: len(o)] == o for o in counted)]
        return np.log(sum(sign * probability(model, o, layer) for sign, of in [(1, counted), (-1, longer)] for o in of))

    metrics, task = [tiny.answer, tiny.foil], pk.Task([example(answers, foils)])
    found = compare(model, task, [STR], metrics, pk.SingleLayer("attn_out"), engine=engine)
    for metric, sides in zip(metrics, [(answers, foils), (foils, answers)], strict=True):
        np.testing.assert_allclose(found[STR, metric].effect, [side(*sides, layer) for layer in range(3)], atol=1e-5)


@pytest.mark.parametrize(("family", "engine"), ENGINES)
@pytest.mark.parametrize(("answer", "foil"), [([A], [A, B]), ([A, B], [A])])
def test_kl_reads_the_position_that_decides(family, engine, answer, foil):
    model, task = tiny.shared(family), pk.Task([example([answer], [foil])])
    clean, corrupted = (reference.run(model, [*prompt, A])[-2:] for prompt in (CLEAN, CORRUPTED))
    expected = [float((clean.exp() * (patched_logprobs(model, [A], layer) - corrupted)).sum()) for layer in range(3)]
    found = sweep(model, task, STR, pk.KLDivergence(), pk.SingleLayer("attn_out"), engine=engine)
    np.testing.assert_allclose(found.effect, expected, atol=1e-5)


def test_annoy_against_annoys(gpt2):
    ids = AutoTokenizer.from_pretrained(gpt2.name_or_path).encode
    *shorter, ending = ids("Those noises annoys")
    assert shorter == ids("Those noises annoy")
    task = pk.Task([pk.Example("Those noises", "annoy", counterfactual="That noise", foil="annoys")])
    goes_on = float(reference.run(gpt2, shorter)[-1, ending].exp())
    found = pk.patch_sweep(gpt2, task, STR, LD, progress=False)
    assert found.info["clean_logit_diff"] == pytest.approx(np.log((1 - goes_on) / goes_on), abs=1e-3)


def greedy(model, prompt, count):
    said = []
    for _ in range(count):
        said.append(int(reference.run(model, prompt + said)[-1].argmax()))
    return said


@pytest.mark.parametrize(("family", "engine"), ENGINES)
def test_the_filter_reads_the_token_after_the_shorter(family, engine):
    model, words = tiny.build(family), [encode(f" {word}")[0] for word in tiny.WORDS.split()]
    model.lm_head.weight.data[words] *= 4  # so that it says whole words
    x, y = greedy(model, CLEAN, 2)
    z = min({*words} - {y})
    sides = [([x], [x, y]), ([x], [x, z]), ([x, y], [x]), ([x, z], [x])]
    examples = [example([answer], [foil]) for answer, foil in sides]
    assert sweep(model, pk.Task(examples, only_correct=True), STR, tiny.gap, engine=engine).info["kept"] == [1, 2]
    unfiltered = sweep(model, pk.Task(examples), STR, tiny.gap, engine=engine)
    assert unfiltered.info["accuracy"] == 0.5


@pytest.mark.parametrize(("family", "engine"), ENGINES)
def test_both_accuracies_and_the_filter_over_the_foil(family, engine):
    model = tiny.shared(family)
    examples = [
        *EXAMPLES,
        *(pk.Example(e.prompt, e.foil, counterfactual=e.counterfactual, foil=e.answer) for e in EXAMPLES[:3]),
    ]
    beats = [n for n, e in enumerate(examples) if np.subtract(*reference.patch(model, e, [], "noise")) > 0]
    everything = sweep(model, pk.Task(examples), STR, tiny.gap, engine=engine)
    filtered = sweep(model, pk.Task(examples, only_correct="over_foil"), STR, tiny.gap, engine=engine)
    for info in everything.info, filtered.info:
        assert info["accuracy"] == 0 and info["accuracy_over_foil"] == pytest.approx(len(beats) / len(examples))
    assert filtered.info["kept"] == beats
    assert filtered.info["dropped"] == {"foil beats answer": sorted({*range(len(examples))} - {*beats})}
    np.testing.assert_allclose(filtered.per_example, everything.per_example[beats], atol=1e-4)
    with pytest.raises(pk.PatchkitError, match=r'accuracy is 0%.*"over_foil"'):
        sweep(model, pk.Task(examples, only_correct=True), STR, tiny.gap, engine=engine)


def test_the_filter_over_the_foil_needs_a_foil_and_a_winner(model):
    lacking = pk.Example("the cat sat on", "a", counterfactual="the dog sat on")
    with pytest.raises(pk.PatchkitError, match=r"Example 1.*has no foil"):
        sweep(model, pk.Task([EXAMPLES[0], lacking], only_correct="over_foil"), STR, tiny.answer)
    beaten = pk.Example("the cat sat on", "123456", counterfactual="the dog sat on", foil="a")
    with pytest.raises(pk.PatchkitError, match=r"No example is left.*prefers ' a'"):
        sweep(model, pk.Task([beaten], only_correct="over_foil"), STR, tiny.answer)


COLUMNS = {"prompt": "clean", "counterfactual": "corrupt", "answer": "answer", "foil": "foil"}


@pytest.mark.parametrize("kind", [int, str, np.int64])
def test_token_ids_are_not_scored_as_digits(gpt2, kind):
    ids = AutoTokenizer.from_pretrained(gpt2.name_or_path).encode
    template = "When {} and {} went to the store, {} gave a drink to"
    words = [
        {"clean": template.format(a, b, b), "corrupt": template.format(a, b, a), "answer": a, "foil": b}
        for a, b in [("Mary", "John"), ("Paul", "Kate")]
    ]
    numbers = [row | {side: kind(ids(f" {row[side]}")[0]) for side in ("answer", "foil")} for row in words]

    def run(rows, **options):
        task = pk.Task.from_pairs(rows, **COLUMNS, **options)
        return pk.patch_sweep(gpt2, task, STR, LD, pk.SingleLayer("attn_out", layers=[9]), progress=False).effect

    with pytest.raises(pk.PatchkitError, match=r"looks like a token id.*' Mary'.*token_ids=True"):
        run(numbers)
    np.testing.assert_allclose(run(numbers, token_ids=True), run(words), atol=1e-5)


def test_numbers_that_are_meant_are_scored(gpt2):
    rows = [
        {"clean": f"{n}, {n + 1}, {n + 2},", "corrupt": "1, 2, 3,", "answer": n + 3, "foil": 4} for n in (8, 10, 259)
    ]
    found = pk.patch_sweep(gpt2, pk.Task.from_pairs(rows, **COLUMNS), STR, LD, progress=False)
    assert found.info["accuracy_over_foil"] == 1


@pytest.mark.parametrize("kind", ["many", "long"])
def test_the_audit_compares_a_few_reads_at_a_time(kind, monkeypatch):
    """The audit reruns several cells, and each has hundreds of reads."""
    words = tiny.WORDS.split()
    pairs = [f"{first} {second}" for first in words for second in words[:6]]
    answer, foil = (pairs[::2], pairs[1::2]) if kind == "many" else (" ".join(words * 3), "Rome")
    task = pk.Task([pk.Example("the cat sat on", answer, counterfactual="the dog sat on", foil=foil)])
    sizes, logit_error = [], audit.logit_error

    def measured(found, expected):
        sizes.append(found.nbytes)
        return logit_error(found, expected)

    monkeypatch.setattr(audit, "logit_error", measured)
    tiny.sweep(tiny.build("llama", vocab_size=40_000), task, tiny.STR, tiny.LD, pk.SingleLayer("resid_pre"))
    assert 0 < max(sizes) <= 32 * 2**20
