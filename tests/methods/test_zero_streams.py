"""Edges and estimates where an ablation or a corruption empties the stream."""

import copy
from random import Random

import graph
import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import edges, faithfulness, gap, sweep

import patchkit as pk

ZERO, RAW = pk.ZeroAblation(), pk.LogitDifference(None)
EXAMPLE = pk.Example("the cat sat on", "the", counterfactual="the dog sat on", foil="a", spans={"key": "cat"})
TASK = pk.Task([EXAMPLE])
FIRST_STREAM = pk.SingleLayer("resid_pre", "key", layers=[0])


def gap_under_zeros(model, cut):
    """By bare hooks in float64."""
    model = copy.deepcopy(model).double()

    def patched_run(clean, *_):
        return graph.run(model, clean, cut, dict.fromkeys(graph.run(model, clean)[1], 0))[0]

    return np.subtract(*reference.scored(EXAMPLE, "noise", patched_run))


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt2", "gpt_neox", "granite"])
def test_circuits_and_exact_edges_under_zeros_equal_bare_hooks(family):
    """With large outputs, as trained models have, what rounding leaves of them outweighs the norms' epsilon."""
    model = tiny.build(family, "eager")
    with torch.no_grad():
        next(reference.blocks(model)[0].mlp.parameters()).mul_(3000)
    exact = edges(model, TASK, ZERO, RAW, method="exact")
    names = exact.coords["edge"]
    clean = gap_under_zeros(model, [])
    for name in "input->a0.h1<v>", "input->m0", "m0->m1", "m0->logits":
        assert exact.effect[names.index(name)] == pytest.approx(clean - gap_under_zeros(model, [name]), abs=2e-3)
    # The second MLP is in each circuit, with nothing to read.
    kept = ["input->m0", "m0->a1.h0<v>", "m1->m2", "m1->logits", "m2->logits"]
    circuits = [kept, [*kept, *Random(0).sample([name for name in names if not name.endswith("m1")], 40)]]
    expected = [gap_under_zeros(model, sorted({*names} - {*circuit})) for circuit in circuits]
    for options in {}, {"engine": "plain"}:
        found = faithfulness(model, TASK, ZERO, gap, {str(len(own)): pk.Circuit({*own}) for own in circuits}, **options)
        np.testing.assert_allclose(found.effect, expected, atol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_integrated_gradients_do_not_start_from_zeros(family):
    model = tiny.shared(family)
    with pytest.raises(pk.PatchkitError, match="begins at a stream of zeros"):
        edges(model, TASK, ZERO, RAW)
    with pytest.raises(pk.PatchkitError, match="begins at a stream of zeros"):
        sweep(model, TASK, ZERO, RAW, pk.SingleLayer("head"), method="integrated")


@pytest.mark.parametrize("method", ["attribution", "integrated"])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_no_gradient_is_taken_through_erased_embeddings(method, engine):
    with pytest.raises(pk.PatchkitError, match=r"Example 0.*nearly zeros at position 1 of layer 0"):
        sweep(tiny.shared("mistral"), TASK, tiny.erase_key, RAW, FIRST_STREAM, method=method, engine=engine)


def test_a_mean_of_zero_is_refused_as_a_start():
    model = tiny.build("mistral")
    task = pk.Task(pk.Example(prompt, "the", foil="a") for prompt in ("the cat sat on", "a dog ran in"))
    table = model.get_input_embeddings().weight.data
    first, second = (tiny.tokenizer().encode(example.prompt) for example in task)
    table[second] = -table[first]
    with pytest.raises(pk.PatchkitError, match="nearly zeros at position 0 of layer 0"):
        edges(model, task, pk.MeanAblation(), RAW)


def test_erased_embeddings_serve_where_positions_fill_the_stream():
    arguments = tiny.shared("gpt2"), TASK, tiny.erase_key, RAW, FIRST_STREAM
    estimate = sweep(*arguments, method="integrated", steps=200)
    assert estimate.effect == pytest.approx(sweep(*arguments).effect, rel=0.03)


def test_a_circuit_keeps_what_a_hook_adds_at_one_word():
    """The prompt on which the wiring is traced lacks the word, so the hook is not seen there."""
    model, seen = tiny.build("mistral", "eager"), {}
    (word,) = tiny.tokenizer().encode(" cat")
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.update(tokens=args[0]))
    reference.blocks(model)[0].register_forward_hook(lambda _, __, out: out + (seen["tokens"] == word)[..., None])
    names, cut = edges(tiny.shared("mistral"), TASK, tiny.STR, RAW).coords["edge"], ["m0->m2", "a1.h0->logits"]
    task = pk.Task([pk.Example("a big dog", "the", foil="a"), EXAMPLE])
    found = faithfulness(model, task, ZERO, gap, pk.Circuit({*names} - {*cut}), may_fall_back=True)
    assert found.per_example[1, 0] == pytest.approx(gap_under_zeros(model, cut), abs=1e-4)
