"""`From`: activations of another model, task, layer or position."""

from copy import deepcopy
from dataclasses import replace

import interventions
import numpy as np
import pytest
import tiny
import torch
import writing
from patching import DECIDED, RESAMPLE, UNEQUAL, ZERO, cell, check
from tiny import LD, STR, gap, sweep, tuned

import patchkit as pk

EXAMPLES = DECIDED[1:]  # ragged, and their answers fork
TASK = pk.Task(EXAMPLES)
SOURCES = pk.Task([pk.Example(prompt, meta={}) for prompt in ("Ann saw a fish", "the tree is green and", "a red mat")])


@pytest.mark.parametrize(("family", "other"), [("llama", "bloom"), ("bloom", "llama"), ("mamba", "gpt2")])
def test_it_equals_bare_hooks(family, other):
    """The two models lay out answers that fork in different ways."""
    model = tiny.shared(family)
    other = tiny.shared(other)
    values = [
        ("last", pk.From(other)),
        ("all", pk.From(other)),
        ([1, "continuation"], pk.From(other)),
        ("all", pk.From(layer=2)),
        (slice(1, 3), pk.From(at=slice(-2, None))),
        ([0, "last"], pk.From(other, SOURCES, layer=0, at=1)),
        (["last", "continuation"], pk.From(task=SOURCES[1:2])),
    ]
    cells = [[pk.Patch("resid_post", 1, at=at, value=value)] for at, value in values]
    assert check(model, EXAMPLES, cells, max_tokens=40).min() > 1e-3


def test_it_works_with_given_patches_units_and_unequal_pairs():
    model = tiny.shared("llama")
    other = tuned("llama")
    held = [pk.Patch("mlp_out", 0, value=pk.From(other)), pk.Patch("attn_out", 0, at=-2, value=pk.From(layer=1))]
    cells = [
        [pk.Patch("head", 1, unit=2, value=pk.From(other))],
        [pk.Patch("resid_pre", 2, value=pk.From(model))],  # which runs without the given patches
        [pk.Patch("k", 1, at=-2, value=pk.From(task=SOURCES[:2], at="last"), onward=True)],
    ]
    assert check(model, UNEQUAL, cells, held=held).min() > 1e-3


def test_the_other_model_reads_what_this_one_writes():
    cells = [
        [pk.Patch("resid_pre", 2, value=pk.From(tiny.shared("gpt2")))],
        [pk.Patch("mlp_out", 1, value=pk.From(task=SOURCES[:2]), onward=True)],
    ]
    writing.check(tiny.shared("llama"), UNEQUAL, cells)


def test_a_row_feeds_its_own_whichever_are_dropped():
    model = tiny.shared("llama")
    examples = [UNEQUAL[0], *EXAMPLES[1:]]
    patch = pk.Patch("resid_pre", 1, value=pk.From(task=SOURCES))
    result = sweep(model, pk.Task(examples, skip_unaligned=True), STR, gap, cell(patch))
    assert result.info["kept"] == [1, 2]
    expected = [interventions.gap(model, examples, example, [patch]) for example in examples[1:]]
    np.testing.assert_allclose(result.per_example[:, 0], expected, atol=1e-4)


def test_the_other_model_follows_the_arithmetic_and_is_handed_back():
    halves = [tiny.shared("llama", dtype=torch.bfloat16), tuned("llama", torch.bfloat16)]

    def effects(model, other, **options):
        return sweep(model, TASK, None, LD, pk.SingleLayer("mlp_out", value=pk.From(other)), **options).per_example

    expected = effects(*(deepcopy(model).float() for model in halves))
    np.testing.assert_allclose(effects(*halves, precision="float32"), expected, atol=1e-3)
    assert halves[1].training
    assert all(weight.requires_grad for weight in halves[1].parameters())


def test_attribution_takes_it_as_it_takes_the_same_activations():
    model = tiny.shared("gpt2")
    other = tuned("gpt2")
    task = pk.Task([DECIDED[0], replace(DECIDED[3], answer="Paris")])
    theirs = pk.activations(other, task, "head", at="all", tokenizer=tiny.tokenizer(), progress=False)
    found, expected = (
        sweep(model, task, STR, LD, pk.SingleLayer("head", "all", value=value), method="attribution").per_example
        for value in (pk.From(other), theirs)
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.abs(found).max() > 1e-2


def test_what_does_not_fit_is_refused():
    model = tiny.shared("llama")
    refusals = [
        (pk.From, "needs a model"),
        (lambda: pk.From(SOURCES), r"From\(task=...\)"),
        (lambda: pk.From(task=["a cat"]), "is a Task"),
        (lambda: pk.From(layer=[1, 2]), "one whole number"),
        (lambda: pk.From(layer=3), r"From\(layer=3\): There is no layer 3"),
        (lambda: pk.From(at="continuation"), "prompts alone"),
        (lambda: pk.From(at="subject"), "For the value .*subject"),
        (lambda: pk.From(at=[0, 1]), "selects 2 tokens, and the patch at 'last' covers 1"),
        (lambda: pk.From(task=SOURCES[:2]), "has 2 rows"),
        (lambda: pk.From(tiny.build("llama", hidden_size=16)), "1 × 16 numbers there"),
    ]
    for make, message in refusals:
        with pytest.raises(pk.PatchkitError, match=message):
            sweep(model, TASK, ZERO, gap, cell(pk.Patch("resid_pre", 1, value=make())))
    everywhere = pk.Patch("resid_pre", 1, at="all", value=pk.From(layer=0))
    with pytest.raises(pk.PatchkitError, match="no single token for each"):
        sweep(model, pk.Task(UNEQUAL, align=True), STR, gap, cell(everywhere))
    with pytest.raises(pk.PatchkitError, match="ResampleAblation draws"):
        sweep(model, TASK, RESAMPLE, gap, pk.SingleLayer(), given=[everywhere])


def test_a_checkpoint_refuses_another_model_or_task(tmp_path):
    model = tiny.shared("llama")

    def run(*origin):
        patcher = pk.SingleLayer("resid_pre", layers=[1], value=pk.From(*origin))
        return sweep(model, TASK, None, LD, patcher, checkpoint=tmp_path).per_example

    np.testing.assert_array_equal(run(tuned("llama"), SOURCES), run(deepcopy(tuned("llama")), SOURCES))
    with pytest.raises(pk.PatchkitError, match="weights of From 0"):
        run(deepcopy(model), SOURCES)
    with pytest.raises(pk.PatchkitError, match="task of From 0"):
        run(tuned("llama"), pk.Task([*SOURCES][::-1]))


def test_words_say_where_it_came_from(tmp_path):
    patcher = pk.SingleLayer("resid_pre", value=pk.From(tuned("llama"), SOURCES, layer=2, at=1))
    sweep(tiny.shared("llama"), TASK, None, LD, patcher).save(tmp_path / "result")
    result = pk.Result.load(tmp_path / "result")
    assert "at the last token taken from another model, prompt, layer and position" in str(result)
    assert "with those of another model in layer 2 at token 1 on the corresponding one of 3" in result.methods()
    assert 'such as "Ann saw a fish"' in result.methods()
    grid = pk.Grid({"source": [0, 2]}, lambda source: [pk.Patch("resid_pre", 1, value=pk.From(layer=source))])
    assert "in one of layers 0 and 2 on the clean prompt" in sweep(tuned("llama"), TASK, None, LD, grid).methods()


def test_the_base_of_an_adapted_model_is_not_another_model():
    import peft

    base = tiny.build("llama")
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"]))
    with pytest.raises(pk.PatchkitError, match="Load the base model a second time"):
        sweep(adapted, TASK, None, gap, pk.SingleLayer(value=pk.From(base)))
