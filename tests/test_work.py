"""How much the engine runs, counted in tokens through blocks, and what it does when memory runs out."""

from collections import Counter

import numpy as np
import pytest
import torch
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, compare, sweep

import patchkit as pk
from patchkit.jobs import job

# Ten tokens, corrupted at position 4.
PROMPT, OTHER = (f"the big red bird {verb} a small fish near the" for verb in ("saw", "ate"))
ONE = pk.Task([pk.Example(PROMPT, "tree", counterfactual=OTHER, foil="house")])


@pytest.fixture
def counted(model, monkeypatch):
    """Tokens through each block's attention and MLP, from the end of the self-check on."""
    counts = Counter()
    for layer, block in enumerate(model.model.layers):
        for name, module in ("attention", block.self_attn.o_proj), ("mlp", block.mlp.up_proj):
            module.register_forward_pre_hook(
                lambda _, args, key=(name, layer): counts.update({key: args[0][..., 0].numel()})
            )
    choose = job.choose_runner
    monkeypatch.setattr(job, "choose_runner", lambda *arguments: (choose(*arguments), counts.clear())[0])
    return lambda name="attention": [counts[name, layer] for layer in range(3)]


@pytest.mark.parametrize("position", [4, 7, 9])
@pytest.mark.parametrize(("site", "first"), [("resid_pre", 1), ("attn_out", 1), ("mlp_out", 2), ("resid_post", 2)])
def test_a_cell_runs_nothing_below_its_layer_or_before_its_position(model, counted, site, first, position):
    sweep(model, ONE, STR, LD, pk.SingleLayer(site, position, layers=[1]))
    assert counted() == [10 + 6 + (10 - position) * (layer >= first) for layer in range(3)]
    assert counted("mlp")[-1] == 3, "the last MLP runs only where the answer is read"


def test_the_prefix_runs_once_for_all_corruptions_draws_and_metrics(model, counted):
    compare(model, ONE, [STR, GN], [LD, pk.Probability(), pk.KLDivergence()], pk.SingleLayer("resid_post", layers=[2]))
    assert counted() == [10 + 6 * (1 + 10)] * 3


def test_cells_that_change_nothing_are_not_run(model, counted):
    result = sweep(model, ONE, STR, LD, pk.SingleLayer("resid_pre", [0, 3, 5, 9], layers=[0]))
    assert counted() == [10 + 6] * 3
    assert (result.effect == 0).all()


def test_answer_and_foil_share_their_common_tokens(model, counted):
    task = pk.Task([pk.Example(PROMPT, "a big red tree", counterfactual=OTHER, foil="a big blue house")])
    sweep(model, task, STR, LD, pk.SingleLayer("attn_out", layers=[0]))
    assert counted() == [(10 + 4) + (6 + 4) + (1 + 4)] * 3


def test_the_plain_engine_runs_everything(model, counted):
    sweep(model, ONE, STR, LD, engine="plain")
    assert counted() == counted("mlp") == [10 * (2 + 3)] * 3


def test_max_tokens_caps_a_pass(model):
    sizes = []
    model.model.layers[2].input_layernorm.register_forward_pre_hook(
        lambda _, args: sizes.append(args[0][..., 0].numel())
    )
    sweep(model, TASK, GN, LD, pk.SingleLayer("head", "all"), max_tokens=30)
    assert 15 < max(sizes) <= 30


def test_a_corruption_is_called_once_per_example_and_draw(model):
    calls = Counter()

    def spy(prompt, rng):
        calls[tuple(prompt.tokens.tolist())] += 1
        return GN(prompt, rng)

    sweep(model, TASK, spy, LD)
    assert list(calls.values()) == [10] * 4
    calls.clear()
    sweep(model, pk.Task(EXAMPLES * 5), spy, LD)
    assert list(calls.values()) == [5] * 4


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_running_out_of_memory_halves_the_batch_and_loses_nothing(model, counted, error):
    arguments = model, TASK, GN, answer, pk.SingleLayer("neuron", "all")
    expected = sweep(*arguments, max_tokens=200)
    whole = counted()[2]

    def exhaust(_, args):
        if counted()[2] > 0.7 * whole and args[0][..., 0].numel() > 60:
            raise error

    model.model.layers[2].input_layernorm.register_forward_pre_hook(exhaust)
    found = sweep(*arguments, max_tokens=200)
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=1e-4)
    assert counted()[2] < 1.25 * whole


def test_memory_that_never_suffices_is_reported(model):
    def exhaust(clean, corrupted, patched):
        raise MemoryError

    with pytest.raises(pk.PatchkitError, match="Memory ran out"):
        sweep(model, TASK, STR, exhaust, max_tokens=4)


def test_progress_is_shown_unless_switched_off(model, capsys):
    sweep(model, TASK, STR, LD, progress=True)
    assert "Patching" in capsys.readouterr().err
    sweep(model, TASK, STR, LD)
    assert capsys.readouterr().err == ""
