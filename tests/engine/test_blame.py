"""Only the model can reject a tier. Any other error reaches the user as it is, and a given patch causes none."""

import numpy as np
import pytest
import reference
import tiny
from tiny import EXAMPLES, STR, TASK, gap, sweep

import patchkit as pk
from patchkit.runtime import attention, edits, forward

ZERO = pk.ZeroAblation()


@pytest.mark.parametrize("kind", [OSError, RuntimeError, KeyError])
def test_an_error_in_a_patchs_function_is_the_users(model, kind):
    failures = [kind("once")]

    def fails_once(current, other):
        if len(current) > 4 and failures:  # more rows than it is tried on beforehand
            raise failures.pop()
        return other

    grid = pk.Grid({"layer": [1]}, lambda layer: [pk.Patch("mlp_out", layer, at="all", value=fails_once)])
    with pytest.raises(kind, match="once"):
        sweep(model, TASK, STR, gap, grid, may_fall_back=True)


@pytest.mark.parametrize(
    ("owner", "name"), [(forward.Forward, "_stored"), (edits.Store, "record"), (attention.StreamAttention, "_layout")]
)
def test_an_error_in_patchkits_own_code_is_not_hidden_by_a_slower_tier(model, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: {}["planted"])
    with pytest.raises(KeyError, match="planted"):
        sweep(model, TASK, STR, gap, may_fall_back=True)


def test_a_hook_that_rejects_a_stream_drops_that_tier(model):
    model.model.layers[1].mlp.register_forward_pre_hook(
        lambda _, args: args[0].new_zeros(14)[args[0].shape[1]].item() or None
    )
    found = sweep(model, TASK, STR, gap, may_fall_back=True)
    assert found.info["audits_failed"]["stream"].startswith("IndexError")


def halved(current, other):
    return current / 2


def halving_hook(model, site, layer):
    return reference.touching(model, site, layer, lambda units: [unit.mul_(0.5) for unit in units])


@pytest.mark.parametrize("layer", [1, 2])
def test_a_given_mlp_in_a_sweep_of_block_outputs_runs_on_the_stream(model, layer):
    given = [pk.Patch("mlp_out", layer, at="all", value=halved)]
    found = sweep(model, TASK, STR, gap, pk.SingleLayer("resid_post"), given=given)
    with halving_hook(model, "mlp_out", layer):
        expected = [
            [np.subtract(*reference.patch(model, example, [("resid_post", own, "last", None)])) for own in range(3)]
            for example in EXAMPLES
        ]
    np.testing.assert_allclose(found.per_example, expected, atol=1e-4)


@pytest.mark.parametrize("site", ["attn_out", "neuron", "mlp_out", "resid_post"])
def test_a_path_may_end_in_a_layer_with_a_given_patch(model, site):
    receivers, given = [("v", 2, 1)], [pk.Patch(site, 2, at="all", value=halved)]
    found = tiny.paths(model, TASK, STR, gap, receivers=receivers, layers=[1], given=given)
    with halving_hook(model, site, 2):
        expected = [np.subtract(*reference.path(model, example, (1, 2), "all", receivers)) for example in EXAMPLES]
    np.testing.assert_allclose(found.per_example[:, 0, 2], expected, atol=1e-4)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("is_given", [False, True])
def test_predict_refuses_a_window_with_every_key_cut(engine, is_given):
    cut = [pk.Patch("pattern", 0, keys=[-3, -2, -1], value=ZERO)]
    options = {"given" if is_given else "patches": cut, "engine": engine, "progress": False}
    with pytest.raises(pk.PatchkitError, match="nothing left to attend to"):
        pk.predict(tiny.shared("mistral", "eager"), TASK, tokenizer=tiny.tokenizer(), **options)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_so_does_a_sweep_on_the_stream(method):
    grid = pk.Grid({"layer": [0]}, lambda layer: [pk.Patch("pattern", layer, keys=[-3, -2, -1])])
    with pytest.raises(pk.PatchkitError, match="nothing left to attend to"):
        sweep(tiny.shared("mistral", "eager"), TASK, ZERO, gap, grid, method=method)
