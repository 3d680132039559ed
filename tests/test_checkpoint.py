"""Killing, interrupting and resuming a sweep."""

import multiprocessing
import time
from random import Random

import numpy as np
import pytest
import tiny
import torch
from counting import Tokens
from tiny import EXAMPLES, GN, LD, STR, TASK, compare, full_disk, paths, sweep

import patchkit as pk

HEADS = pk.SingleLayer("head", "all")
WORDS = tiny.WORDS.split()[2:18]
MANY = pk.Task(
    pk.Example(f"the {a} {b} in", "the", counterfactual=f"the {b} {a} in", foil="a")
    for a in WORDS[:8]
    for b in WORDS[8:13]
)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


CALLS = {
    "patch_sweep": lambda model, **options: sweep(model, MANY, GN, LD, HEADS, **options),
    "one example": lambda model, **options: sweep(
        model, pk.Task(EXAMPLES[1:2]), GN, pk.Probability(), pk.SingleLayer("neuron", "all"), **options
    ),
    "compare": lambda model, **options: compare(model, MANY, [STR, GN], [LD, tiny.foil], HEADS, **options)[GN, LD],
    "path_sweep": lambda model, **options: paths(model, MANY, GN, LD, receivers=[("q", 2, 1)], **options),
    "attribution": lambda model, **options: sweep(
        model, MANY, GN, LD, HEADS, method="attribution", verify=3, **options
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_70_percent_resumes_with_at_most_half_of_the_work(model, tmp_path, name):
    tokens, call = Tokens(model), CALLS[name]
    unbroken, whole = tokens.of(lambda: call(model))
    with pytest.raises(KeyboardInterrupt):
        tokens.of(lambda: call(model, checkpoint=tmp_path), 0.7 * whole)
    resumed, rest = tokens.of(lambda: call(model, checkpoint=tmp_path))
    assert rest <= whole / 2
    np.testing.assert_allclose(resumed.numerator, unbroken.numerator, atol=1e-5)
    again, checks = tokens.of(lambda: call(model, checkpoint=tmp_path))
    assert checks < whole / 10
    assert (again.effect == resumed.effect).all() and again.info == resumed.info


LONG = pk.Task([*MANY.examples] * 4)  # about 240 pieces at four tokens a pass


def _sweep_until_killed(folder, working=None):
    before = len(list(folder.glob("patching-*")))

    def announcing(clean, corrupted, patched):
        if working and (done := len(list(folder.glob("patching-*"))) - before):
            working.set()
            time.sleep(120 * (done >= 10))  # however fast the machine, work is left for all twenty runs
        return LD(clean, corrupted, patched)

    torch.set_num_threads(1)
    return sweep(tiny.shared("llama"), LONG, GN, announcing, pk.SingleLayer("neuron"), checkpoint=folder, max_tokens=4)


@pytest.mark.slow
def test_a_run_killed_twenty_times_equals_an_unbroken_one(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "transformers.models.auto", __name__])
    rng, pieces = Random(0), []
    for _ in range(20):
        process = context.Process(target=_sweep_until_killed, args=(tmp_path, working := context.Event()))
        process.start()
        assert working.wait(120)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -9
        pieces.append(len(list(tmp_path.glob("patching-*"))))
    assert pieces[-1] > pieces[0]
    threads = torch.get_num_threads()
    resumed = _sweep_until_killed(tmp_path)
    torch.set_num_threads(threads)
    unbroken = sweep(tiny.shared("llama"), LONG, GN, LD, pk.SingleLayer("neuron"))
    np.testing.assert_allclose(resumed.numerator, unbroken.numerator, atol=1e-5)


def test_a_full_disk_leaves_the_checkpoint_usable(model, tmp_path):
    tokens, call = Tokens(model), CALLS["patch_sweep"]
    unbroken, whole = tokens.of(lambda: call(model))
    with pytest.raises(KeyboardInterrupt):
        tokens.of(lambda: call(model, checkpoint=tmp_path), whole / 2)
    before = contents(tmp_path)
    with full_disk(200), pytest.raises(pk.PatchkitError, match="Free some space"):
        tokens.of(lambda: call(model, checkpoint=tmp_path))
    assert contents(tmp_path) == before
    np.testing.assert_allclose(call(model, checkpoint=tmp_path).numerator, unbroken.numerator, atol=1e-5)


def nudged():
    model = tiny.build("llama")
    model.model.layers[1].mlp.down_proj.weight.data[3, 5] += 1e-3
    return model


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": lambda: tiny.build("qwen3")}, "the model "),
        ({"model": lambda: tiny.build("llama", rms_norm_eps=0.5)}, "config or hooks"),
        ({"model": nudged}, "the weights"),
        ({"task": pk.Task(EXAMPLES[::-1])}, "the task"),
        ({"corruption": pk.GaussianNoise(2)}, r"scale=3.0.*scale=2"),
        ({"metric": pk.LogitDifference(None)}, "the metric"),
        ({"patcher": pk.SingleLayer("head", "last")}, "the patcher"),
        ({"seed": 1}, "the seed"),
        ({"draws": 3}, "the draws"),
        ({"direction": "noise"}, "the direction"),
        ({"method": "attribution"}, "the method"),
    ],
)
def test_another_sweeps_checkpoint_is_refused_and_kept(model, tmp_path, change, named):
    call = {"model": model, "task": TASK, "corruption": GN, "metric": LD, "patcher": HEADS, "checkpoint": tmp_path}
    sweep(**call)
    before = contents(tmp_path)
    with pytest.raises(pk.PatchkitError, match=named):
        sweep(**{**call, **change, "model": change["model"]() if "model" in change else model})
    assert contents(tmp_path) == before


def test_a_small_hook_is_noticed_in_half_precision(tmp_path):
    model = tiny.build("llama", dtype=torch.bfloat16)
    sweep(model, TASK, GN, LD, checkpoint=tmp_path)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 0.9)
    with pytest.raises(pk.PatchkitError, match="config or hooks"):
        sweep(model, TASK, GN, LD, checkpoint=tmp_path)


def test_a_metric_may_read_a_later_position(model, tmp_path):
    arguments = model, pk.Task(EXAMPLES[2:3]), STR, lambda clean, corrupted, patched: patched.logits[:, 1, 7]
    np.testing.assert_allclose(sweep(*arguments, checkpoint=tmp_path).effect, sweep(*arguments).effect, atol=1e-5)


SOURCE = """
STRENGTH, WEIGHT = 0.5, 1.0
def helper(x): return x * STRENGTH
def shrink(prompt, rng): return helper(prompt.embeddings)
def gain(clean, corrupted, patched): return WEIGHT * (patched.logprob - corrupted.logprob)
"""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("helper(prompt.embeddings)", "-helper(prompt.embeddings)", "corruption"),
        ("x * STRENGTH", "x + STRENGTH", "corruption"),
        ("0.5", "0.51", "corruption"),
        ("- corrupted", "- clean", "metric"),
        ("1.0", "1.01", "metric"),
        ("def helper", "# a comment\ndef helper", None),
    ],
)
def test_an_edited_function_is_noticed(model, tmp_path, old, new, named):
    def call(source):
        exec(source, cell := {"__name__": "notebook"})
        return sweep(model, TASK, cell["shrink"], cell["gain"], checkpoint=tmp_path)

    first, before = call(SOURCE), contents(tmp_path)
    if named is None:
        assert (call(SOURCE.replace(old, new)).effect == first.effect).all()
    else:
        with pytest.raises(pk.PatchkitError, match=f"differs in .*{named}"):
            call(SOURCE.replace(old, new))
    assert contents(tmp_path) == before


def test_a_damaged_piece_is_named_and_deleting_it_heals(model, tmp_path):
    first = sweep(model, TASK, GN, LD, checkpoint=tmp_path)
    piece = next(tmp_path.glob("patching-*"))
    piece.write_bytes(piece.read_bytes()[:-4])
    with pytest.raises(pk.PatchkitError, match=f"{piece.name}.*Delete that one file"):
        sweep(model, TASK, GN, LD, checkpoint=tmp_path)
    piece.unlink()
    np.testing.assert_allclose(sweep(model, TASK, GN, LD, checkpoint=tmp_path).numerator, first.numerator, atol=1e-5)


def test_a_folder_of_other_files_is_not_used(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, message in (tmp_path, "holds files but no checkpoint"), (tmp_path / "notes.txt", "is a file"):
        with pytest.raises(pk.PatchkitError, match=message):
            sweep(model, TASK, GN, LD, checkpoint=path)
