"""Arguments as people write them: they run, or are refused at once and by name."""

import itertools

import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import EXAMPLES, LD, STR, TASK, gap, sweep

import patchkit as pk

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}
ZERO = pk.ZeroAblation()
CALLS = {
    "patch_sweep": (lambda model, **own: pk.patch_sweep(model, TASK, STR, LD, **own), "directon", "direction"),
    "compare": (lambda model, **own: pk.compare(model, TASK, [STR], [LD], **own), "metrics_", "receivers"),
    "path_sweep": (lambda model, **own: pk.path_sweep(model, TASK, STR, LD, receivers="logits", **own), "method", "at"),
    "edge_sweep": (lambda model, **own: pk.edge_sweep(model, TASK, STR, LD, **own), "direction", "senders"),
    "faithfulness": (
        lambda model, **own: pk.faithfulness(model, TASK, STR, LD, pk.Circuit([]), **own),
        "method",
        "draws",
    ),
    "check_circuit": (lambda model, **own: pk.check_circuit(model, TASK, pk.Circuit([]), **own), "method", "leave_out"),
    "activations": (lambda model, **own: pk.activations(model, TASK, "mlp_out", **own), "checkpoint", "layers"),
    "predict": (lambda model, **own: pk.predict(model, TASK, **own), "checkpoint", "new_tokens"),
}


@pytest.mark.parametrize("verb", CALLS)
def test_a_verb_refuses_an_option_that_is_not_its_own(model, verb):
    call, foreign, own = CALLS[verb]
    with pytest.raises(pk.PatchkitError, match=f"option of {verb} '{foreign}'.*'{own}'"):
        call(model, **{foreign: "denoise"}, **QUIET)


def by_hooks(model, positions_of):
    def patches(example):
        return [("mlp_out", 1, at, None) for at in positions_of(len(tiny.tokenizer().encode(example.prompt)))]

    return [np.subtract(*reference.patch(model, example, patches(example))) for example in EXAMPLES]


@pytest.mark.parametrize(
    "stretch", [slice(-5, None), slice(2, None), slice(1, -1), slice(None, None, 2), slice(-3, -1)]
)
def test_a_slice_is_patched_together(model, stretch):
    found = sweep(model, TASK, STR, gap, pk.SingleLayer("mlp_out", stretch, layers=[1]))
    np.testing.assert_allclose(found.per_example[:, 0], by_hooks(model, lambda count: range(count)[stretch]), atol=1e-4)


def test_so_is_an_inner_list_or_range_of_a_position_axis(model):
    found = sweep(
        model, TASK, STR, gap, pk.SingleLayer("mlp_out", [[1, -2], range(2, 4), slice(-2, None), 1], layers=[1])
    )
    assert found.coords["position"] == ["1 + -2", "2 + 3", "-2:", 1]
    expected = [by_hooks(model, lambda _, own=own: own) for own in ([1, -2], [2, 3], [-2, -1], [1])]
    np.testing.assert_allclose(found.per_example[:, 0].T, expected, atol=1e-4)


def test_activations_of_a_slice(model):
    found, whole = (pk.activations(model, TASK[:1], "mlp_out", at, **QUIET) for at in (slice(-2, None), "all"))
    np.testing.assert_array_equal(found, whole[:, :, -2:])


def test_senders_may_come_in_an_array(model):
    listed, array = (
        tiny.edges(model, TASK, STR, LD, senders=kind(["input", "m0"]), receivers=kind(["m1", "logits"]))
        for kind in (list, np.array)
    )
    np.testing.assert_array_equal(array.effect, listed.effect)
    assert array.info["patcher"] == listed.info["patcher"]


def test_a_patcher_gives_each_layer_its_value(model):
    vectors = dict(zip([2, 0, -2], torch.randn(3, 32, generator=torch.Generator().manual_seed(0)), strict=True))
    by_layer = {layer % 3: vector for layer, vector in vectors.items()}

    def written(layers):
        actions = [("mlp_out", own, lambda units, own=own: units[0][-1].copy_(by_layer[own])) for own in layers]
        return reference.run(model, tiny.tokenizer().encode(EXAMPLES[0].prompt), actions)[
            -1, tiny.tokenizer().encode(" the")
        ]

    single = sweep(model, TASK[:1], None, tiny.answer, pk.SingleLayer(value=vectors))
    assert single.coords["layer"] == [2, 0, 1]
    np.testing.assert_allclose(single.effect, [written([layer]).item() for layer in (2, 0, 1)], atol=1e-4)
    window = sweep(model, TASK[:1], None, tiny.answer, pk.SlidingWindow(2, layers=[2], value=vectors))
    assert window.effect[0] == pytest.approx(written([1, 2]).item(), abs=1e-4)


HUGE = range(10**9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"patcher": pk.Grid({"s": HUGE}, lambda s: [pk.Patch("mlp_out", 0)])}, "limit"),
        (lambda: {"patcher": pk.Grid({"s": itertools.count()}, lambda s: [pk.Patch("mlp_out", 0)])}, "limit"),
        (lambda: {"patcher": pk.SlidingWindow(10**9)}, "limit"),
        (lambda: {"patcher": pk.SingleLayer(layers=HUGE)}, "limit"),
        (lambda: {"patcher": pk.SingleLayer(at=HUGE)}, "limit"),
        (lambda: {"patcher": pk.SingleLayer(at=[HUGE])}, "limit"),
        (lambda: {"draws": 10**9}, "limit"),
        (lambda: {"steps": 10**9, "method": "integrated"}, "limit"),
        (lambda: {"patcher": pk.SingleLayer(at=slice(30, 40))}, "none of them in the slice"),
        (lambda: {"patcher": pk.SingleLayer(at=slice(None, None, -1))}, "positive step"),
        (lambda: {"patcher": pk.SingleLayer(at="continuation", onward=False)}, "Drop one"),
        (lambda: {"patcher": pk.SingleLayer(onward="yes")}, "Unknown onward"),
        (lambda: {"patcher": pk.SlidingWindow(3, value={1: ZERO})}, "no entry for layer 0"),
        (lambda: {"patcher": pk.SingleLayer(value={2: ZERO, -1: ZERO})}, "one layer twice"),
        (lambda: {"patcher": pk.Grid({"s": [0]}, lambda s: [], name=3)}, "name= is text"),
        (lambda: {"corruption": None}, "no other run"),
        (lambda: {"corruption": None, "patcher": pk.SingleLayer(value=ZERO), "direction": "noise"}, "direction= out"),
        (lambda: {"corruption": None, "patcher": pk.SingleLayer(value=ZERO), "method": "integrated"}, "two runs"),
        (lambda: {"corruption": pk.MeanAblation(), "task": TASK[:1]}, "this prompt alone"),
        (lambda: {"corruption": pk.MeanAblation(), "task": TASK[[0, 0]]}, "this prompt alone"),
    ],
)
def test_a_quick_refusal(model, arguments, message):
    with pytest.raises(pk.PatchkitError, match=message):
        sweep(**{"model": model, "task": TASK, "corruption": STR, "metric": LD, **arguments()})


@pytest.mark.parametrize(
    "metric", [pk.KLDivergence(), lambda clean, _, patched: (clean.logits - patched.logits).square().sum((1, 2))]
)
def test_a_metric_that_is_flat_at_the_clean_run_cannot_be_estimated_there(model, metric):
    with pytest.raises(pk.PatchkitError, match="flat there"):
        sweep(model, TASK[:3], None, metric, pk.SingleLayer(value=ZERO), method="attribution")


def test_a_pattern_is_not_copied_from_a_word_that_has_moved():
    example = pk.Example(
        "New York saw a cat near Ann and", "the", counterfactual="Ann saw a cat near New York and", spans={"pet": "cat"}
    )
    with pytest.raises(pk.PatchkitError, match="stand at other tokens"):
        sweep(tiny.shared("llama", "eager"), pk.Task([example]), STR, tiny.answer, pk.SingleLayer("pattern", "pet"))
