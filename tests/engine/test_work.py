"""How much the engine runs, counted in tokens, passes and operations, and what it does when memory runs out."""

from collections import Counter
from functools import partial
from random import Random

import counting
import numpy as np
import pytest
import tiny
import torch
from operations import count_operations
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, compare, sweep

import patchkit as pk

# Ten tokens, corrupted at position 4.
PROMPT, OTHER = (f"the big red bird {verb} a small fish near the" for verb in ("saw", "ate"))
ONE = pk.Task([pk.Example(PROMPT, "tree", counterfactual=OTHER, foil="house")])


@pytest.fixture
def counted(model):
    return counting.Tokens(model)


@pytest.mark.parametrize("position", [4, 7, 9])
@pytest.mark.parametrize(
    ("site", "attends", "first"),
    [("resid_pre", 1, 1), ("attn_out", 2, 1), ("resid_mid", 2, 1), ("mlp_out", 2, 2), ("resid_post", 2, 2)],
)
def test_a_cell_runs_nothing_below_its_layer_or_before_its_position(model, counted, site, attends, first, position):
    sweep(model, ONE, STR, LD, pk.SingleLayer(site, position, layers=[1]))
    assert counted() == [10 + 6 + (10 - position) * (layer >= attends) for layer in range(3)]
    assert counted("mlp")[:2] == [10 + 6 + (10 - position) * (layer >= first) for layer in range(2)]
    assert counted("mlp")[-1] == 3, "the last MLP runs only where the answer is read"


LONGER = pk.Task([pk.Example(PROMPT, "tree", counterfactual=OTHER.replace("ate", "ate a"), foil="house")], align=True)
HELD = [pk.Patch("head", 0, at="all", unit=1, value=pk.MeanAblation(TASK))]


@pytest.mark.parametrize(
    ("task", "corruption", "given"),
    [
        (ONE, pk.ZeroAblation(), []),
        (ONE, pk.MeanAblation(TASK), []),
        (ONE, pk.ResampleAblation(TASK), []),
        (ONE, STR, HELD),
        (LONGER, STR, []),
    ],
    ids=["zero", "mean", "resample", "given", "unequal"],
)
def test_nor_does_a_cell_of_any_other_intervention(model, counted, task, corruption, given):
    counts = []
    for heads in (1, 4):
        counted.counts.clear()
        grid = pk.Grid({"head": range(heads)}, lambda head: [pk.Patch("head", 1, at=-3, unit=head)])
        sweep(model, task, corruption, answer, grid, given=given, draws=1)
        counts.append(counted())
    assert np.subtract(*counts[::-1]).tolist() == [0, 0, 3 * 3], "three more cells, of three tokens each"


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
    assert counted()[1:] == [(10 + 4) + (6 + 4) + (1 + 4)] * 2


def test_the_plain_engine_runs_everything(model, counted):
    sweep(model, ONE, STR, LD, engine="plain")
    assert counted() == counted("mlp") == [10 * (2 + 3)] * 3


def test_prompts_share_what_they_begin_with(model, counted):
    ends = [("the", "a"), ("a", "the"), ("on", "a")]
    task = pk.Task(
        pk.Example(f"{PROMPT} {a} red", "tree", counterfactual=f"{PROMPT} {b} red", foil="cat") for a, b in ends
    )
    sweep(model, task, STR, LD, pk.SingleLayer(layers=[2]))
    assert counted() == [10 + 3 * (2 + 2)] * 3


def test_max_tokens_caps_a_pass(model, counted):
    sweep(model, TASK, GN, LD, pk.SingleLayer("head", "all"), max_tokens=30)
    assert 15 < max(counted.sizes) <= 30


def ragged(count):
    """Prompts of 8 to 80 tokens, corrupted in the middle."""
    rng, words = Random(0), tiny.WORDS.split()
    sides = [[" ".join(rng.choices(words, k=size)) for size in [rng.randint(4, 39)] * 2] for _ in range(count)]
    return pk.Task(pk.Example(f"{a} cat {b}", "red", counterfactual=f"{a} dog {b}", foil="blue") for a, b in sides)


def sums(count):
    return pk.tasks.arithmetic("+", count, only_correct=False)


JOBS = {
    "one prompt": (ONE, pk.SingleLayer()),
    "64 ragged prompts": (ragged(64), pk.SingleLayer("resid_pre", ["key", "last"])),
    "1,000 sums": (sums(1000), pk.SingleLayer()),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_sweep_takes_the_operations_of_a_few_forward_passes(job):
    model, (task, patcher) = tiny.shared("llama", None, num_hidden_layers=12).eval(), JOBS[job]
    call = partial(sweep, model, task, STR, LD, patcher, max_tokens=60_000)
    assert call().info["tier"] == "stream"
    with torch.no_grad():
        unit = count_operations(lambda: model(torch.tensor([[2, 3, 4]], device=model.device), use_cache=False))
    assert count_operations(call) <= 12 * unit
    with counting.Traffic() as traffic:
        assert (passes := counting.passes(model, call)) <= 8
    assert traffic.copies <= 10 * passes and traffic.waits <= 2 * passes


VERBS = {
    "exact": partial(sweep, patcher=pk.SingleLayer("head", "all")),
    "attribution": partial(sweep, patcher=pk.SingleLayer("q", "all"), method="attribution"),
    "paths": partial(tiny.paths, receivers=[("q", 2, 1)]),
}


@pytest.mark.parametrize("corruption", [STR, GN], ids=["STR", "GN"])
@pytest.mark.parametrize("verb", VERBS)
def test_no_copy_or_wait_is_for_one_example(model, verb, corruption):
    counts = []
    for count in (20, 20, 100):
        with counting.Traffic() as traffic:
            VERBS[verb](model, sums(count), corruption, LD, max_tokens=60_000)
        counts.append(traffic.copies + traffic.waits)
    assert counts[2] <= counts[1] + 10


def test_one_more_pass_costs_one_copy_and_no_wait(model, counted):
    counts = []
    for max_tokens in (60_000, 60_000, 400):
        counted.sizes.clear()
        with counting.Traffic(audit=False) as traffic:
            sweep(model, ragged(32), STR, LD, pk.SingleLayer("head"), max_tokens=max_tokens)
        counts.append(np.array([len(counted.sizes), traffic.copies, traffic.waits]))
    more_passes, more_copies, more_waits = counts[2] - counts[1]
    assert more_passes >= 5
    assert (more_copies, more_waits) == (more_passes, 0)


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
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_running_out_of_memory_halves_the_batch_and_loses_nothing(model, counted, error):
    arguments = model, TASK, GN, answer, pk.SingleLayer("neuron", "all")
    expected = sweep(*arguments, max_tokens=200)
    whole = counted()[2]

    def exhaust(total):
        if total > 0.7 * whole and counted.sizes[-1] > 60:
            raise error

    counted.counts.clear()
    counted.watch = exhaust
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
