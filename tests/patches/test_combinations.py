"""Features that are each right alone, used together. The audit shares the plan, so it cannot see a fault here."""

from dataclasses import replace

import interventions
import numpy as np
import pytest
import tiny
import torch
from patching import ALIGNED, DECIDED, MEAN, RESAMPLE, UNEQUAL, ZERO, blend, cell, check
from tiny import LD, STR, TASK, faithfulness, gap, sweep

import patchkit as pk


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_tensor_with_as_many_examples_as_heads_must_say_which_it_means(model):
    def effects(value, examples=DECIDED):
        return sweep(model, pk.Task(examples), STR, gap, cell(pk.Patch("head", 1, unit=2, value=value))).per_example

    rows = randn(len(DECIDED), 12)
    with pytest.raises(pk.PatchkitError, match=r"each example or for each head.*\(4, 1, 12\).*\(1, 4, 12\)"):
        effects(rows)
    np.testing.assert_allclose(effects(rows[:, None])[3], effects(rows[3], DECIDED[3:])[0], atol=1e-4)
    np.testing.assert_allclose(effects(rows[None]), effects(rows[2]), atol=1e-4)


@pytest.mark.parametrize("ablation", [MEAN, RESAMPLE], ids=["mean", "resample"])
def test_a_complement_equals_the_same_circuit_written_out(model, ablation):
    last = pk.Circuit([pk.Patch("mlp_out", 1, at=at) for at in ("key", -2)])
    rest = [pk.Patch("mlp_out", layer, at="all") for layer in (0, 2)]
    rest += [pk.Patch("mlp_out", 1, at=position) for position in (0, 1, 2, 4, 5, 6, 8)]
    circuits = {"complement": last.complement(), "written out": pk.Circuit(rest)}
    over = replace(ablation, over=ablation.over or pk.Task(ALIGNED))
    found = faithfulness(model, pk.Task(ALIGNED[:1]), over, gap, circuits, draws=1)
    assert found.effect[0] == pytest.approx(found.effect[1], abs=1e-5)


def test_a_resampled_prompt_gets_the_given_mean_of_its_own_group(model):
    prompts = {"short": ["the cat sat on", "a dog ran to"], "long": ["Ann met a big cat in", "Anna saw the red dog on"]}
    examples = [pk.Example(own, "the", foil="a", meta={"size": size}) for size in prompts for own in prompts[size]]
    given = [pk.Patch("mlp_out", 0, at="all", value=pk.MeanAblation(pk.Task(examples), by="size"))]
    patcher, donor = pk.SingleLayer("resid_post", layers=[2]), examples[0]
    found = sweep(model, pk.Task(examples[2:]), pk.ResampleAblation(pk.Task([donor])), gap, patcher, given=given)
    own = sweep(model, pk.Task([donor]), ZERO, gap, patcher, given=given).info["clean_logit_diff"]
    np.testing.assert_allclose(found.baselines["clean_logit_diff"] - found.per_example[:, 0], own, atol=1e-4)
    with pytest.raises(pk.PatchkitError, match="no 'size' in its meta"):
        sweep(model, pk.Task(examples), RESAMPLE, gap, given=given)


FIRST_AND_LAST = [
    lambda value: [pk.Patch("resid_pre", 1, at=["key.first", "key.last"], value=value)],
    lambda value: [pk.Patch("resid_pre", 1, at=at, value=value) for at in ("key.first", "key.last")],
]


@pytest.mark.parametrize("patches", FIRST_AND_LAST, ids=["a list", "two patches"])
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(("example", "spreads", "clashes"), [(0, "denoise", "noise"), (1, "noise", "denoise")])
def test_one_token_may_go_to_two_places_but_not_two_to_one(model, example, spreads, clashes, is_named, patches):
    def effect(direction):
        value = {"denoise": "clean", "noise": "corrupted"}[direction] if is_named else None
        result = sweep(model, pk.Task([UNEQUAL[example]]), STR, gap, cell(*patches(value)), direction=direction)
        return result.effect[0] if direction == "denoise" else result.info["clean_logit_diff"] - result.effect[0]

    expected = interventions.gap(model, UNEQUAL, UNEQUAL[example], FIRST_AND_LAST[1](None), direction=spreads)
    assert effect(spreads) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(pk.PatchkitError, match="different values to the same place"):
        effect(clashes)


def test_patches_that_meet_only_in_the_counterfactual_are_refused(model):
    patches = pk.Patch("mlp_out", 1, at="key.first"), pk.Patch("mlp_out", 1, at="key.last", value=ZERO)
    with pytest.raises(pk.PatchkitError, match="different values to the same place"):
        sweep(model, pk.Task(UNEQUAL[1:]), STR, gap, cell(*patches))


def test_given_patches_are_recorded_however_they_are_held(model):
    patch = pk.Patch("mlp_out", 1, value=ZERO)
    listed, once, none = (sweep(model, TASK, STR, LD, given=given) for given in ([patch], iter([patch]), None))
    assert once.info["given"] == listed.info["given"] != none.info["given"] == []
    np.testing.assert_array_equal(once.effect, listed.effect)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_zero_ablation_turns_a_feature_off(method):
    """The encoder's bias makes features fire on a zero activation, and it works in place."""
    model, task = tiny.shared("gpt2", "eager", torch.float64), pk.Task(ALIGNED)
    encoder, decoder = randn(2, 32, 6).to(model.device, torch.float64)
    features = pk.Features(lambda x: (x.add_(1) @ encoder).relu(), lambda f: 1e-6 * f @ decoder.T)
    patcher = pk.SingleLayer("mlp_out", "all", layers=[1], units=features)
    found = sweep(model, task, ZERO, pk.LogitDifference(None), patcher, method=method).per_example[:, 0]

    def without(unit):
        return lambda x, _: x - 1e-6 * ((x + 1) @ encoder).relu()[:, [unit]] * decoder[:, unit]

    cells = [[], *([pk.Patch("mlp_out", 1, at="all", value=without(unit))] for unit in range(6))]
    gaps = np.array([[interventions.gap(model, ALIGNED, e, own, direction="noise") for own in cells] for e in ALIGNED])
    np.testing.assert_allclose(found, gaps[:, :1] - gaps[:, 1:], rtol=1e-2, atol=1e-9)


def cut(at, keys):
    return pk.Patch("pattern", 0, at=at, keys=keys, value=ZERO)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("bloom", {"patcher": pk.Grid({"key": [0, 1]}, lambda key: [cut("all", key)])}),
        ("gpt2", {"patcher": cell(cut(1, 0), cut(1, 1))}),
        ("gpt2", {"patcher": cell(cut(1, 0)), "given": [cut(1, 1)]}),
        ("gpt_neo", {"patcher": cell(cut(3, [1, 2, 3]))}),
    ],
    ids=["a grid of keys", "two patches", "with a given one", "a sliding window"],
)
def test_a_token_with_every_key_cut_does_not_attend_to_masked_ones(family, arguments, engine):
    with pytest.raises(pk.PatchkitError, match="nothing left to attend to"):
        sweep(tiny.shared(family, "eager"), pk.Task(ALIGNED), ZERO, gap, engine=engine, **arguments)


def test_a_function_is_not_applied_twice_to_one_head(model):
    patches = [pk.Patch("head", 1, unit=unit, value=blend) for unit in (None, 1)]
    with pytest.raises(pk.PatchkitError, match="different values to the same place"):
        sweep(model, TASK, STR, gap, cell(*patches))


@pytest.mark.parametrize("value", [ZERO, None], ids=["cut", "copied"])
def test_patches_of_one_row_with_different_keys_are_all_made(value):
    def patch(at, keys, unit=None):
        return pk.Patch("pattern", 1, at=at, keys=keys, unit=unit, value=value)

    model, apart = tiny.shared("llama", "eager"), [patch("last", "key"), patch("last", 1)]
    two, one = (sweep(model, pk.Task(ALIGNED), STR, gap, cell(*own)) for own in (apart, [patch("last", ["key", 1])]))
    np.testing.assert_allclose(two.per_example, one.per_example, atol=1e-5)
    if value is ZERO:  # the reference can copy only one patch into a pattern
        check(model, ALIGNED, [apart, [patch("all", "key", 2), patch("last", 1, 2)]])


def test_attention_to_a_word_that_has_moved_is_not_copied_from_another_word(model):
    moved = interventions.marked("[Ann|New Delhi] met the{ dog} in[ New Delhi| Ann] on", "Paris", "Rome")
    with pytest.raises(pk.PatchkitError, match="columns of their patterns"):
        sweep(model, pk.Task([moved]), STR, gap, cell(pk.Patch("pattern", 1, keys="noun")))


def test_a_mean_by_group_in_the_clean_run_needs_no_counterfactual_of_its_length(model):
    prompts = [f"Ann met{{ a {noun}}} near[ New York| Rome]" for noun in ("dog", "cat")]
    examples = [interventions.marked(prompt, "a big house", "Rome", template=0) for prompt in prompts]
    patches = [pk.Patch("mlp_out", 0), pk.Patch("mlp_out", 1, value=pk.MeanAblation(by="template"))]
    check(model, examples, [patches], direction="noise")


@pytest.mark.parametrize("value", [MEAN, RESAMPLE, ZERO], ids=["mean", "resample", "zero"])
def test_the_continuation_in_a_list_and_a_slice_with_a_step_equal_bare_hooks(model, value):
    places = [[0, "continuation"], ["key", "last", "continuation"], slice(-3, None, 2)]
    check(model, ALIGNED, [[pk.Patch("mlp_out", 1, at=at, value=value)] for at in places])


def test_a_mean_of_no_tokens_is_not_written_into_a_longer_counterfactual(model):
    prompts = ["[Ann|New York] ran in{ the house}", "[Anna|New Delhi] sat in{ the tree}"]
    task = pk.Task(interventions.marked(prompt, "Paris", "Rome") for prompt in prompts)
    with pytest.raises(pk.PatchkitError, match="nothing but first tokens"):
        sweep(model, task, STR, gap, cell(pk.Patch("mlp_out", 1, at="key.last", value=MEAN)))
