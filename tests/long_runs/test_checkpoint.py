"""Killing, interrupting and resuming a sweep."""

import multiprocessing
import os
import random
import shutil
import sys
import time
from functools import partial
from random import Random
from unittest import mock

import numpy as np
import pytest
import released_calls
import tiny
import torch
from counting import Tokens
from folders import DATA
from safetensors.numpy import load_file
from tiny import EXAMPLES, GN, LD, STR, TASK, compare, full_disk, paths, sweep

import patchkit as pk
from patchkit.files import read_file, write_file
from patchkit.jobs.checkpoint import Checkpoint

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
    if working:  # in a variable of the metric's own, a new count would have all saved work checked on each run
        working.before = len(list(folder.glob("patching-*")))

    def announcing(clean, corrupted, patched):
        if working and (done := len(list(folder.glob("patching-*"))) - working.before):
            working.set()
            time.sleep(120 * (done >= 10))  # however fast the machine, work is left for all twenty runs
        return LD(clean, corrupted, patched)

    torch.set_num_threads(1)
    options = {"checkpoint": folder, "max_tokens": 4 if working else None}
    return sweep(tiny.shared("llama"), LONG, GN, announcing, pk.SingleLayer("neuron"), **options)


@pytest.mark.slow
def test_a_run_killed_twenty_times_equals_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # or the server cannot preload this module
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pandas", "transformers.models.llama.modeling_llama", __name__])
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


def lose_half(folder):
    for piece in sorted(folder.glob("patching-*"))[::2]:
        piece.unlink()


def from_position_5(alpha, output, _):
    output[:, 5:] += alpha * torch.linspace(-1, 1, 32, device=output.device)


def at_one_word(alpha, output, ids):
    output[ids == tiny.tokenizer().encode(" Italy")[0]] *= 1 + alpha  # which is in one counterfactual alone


def in_one_answer(alpha, output, ids):
    output[ids == tiny.tokenizer().encode(" New")[0]] *= 1 + alpha


def in_one_foil(alpha, output, ids):
    output[ids == tiny.tokenizer().encode("3")[0]] *= 1 + alpha


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steer", [from_position_5, at_one_word, in_one_answer, in_one_foil])
def test_a_hook_whose_strength_changed_is_noticed(tmp_path, steer, dtype):
    model, now = tiny.build("llama", dtype=dtype), {"alpha": 0}
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: now.update(ids=args[0]))
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: steer(now["alpha"], output, now["ids"]))
    arguments = model, TASK, STR, LD, pk.SingleLayer("resid_pre", layers=[0])
    first = sweep(*arguments, checkpoint=tmp_path, may_fall_back=True)
    assert (sweep(*arguments, checkpoint=tmp_path, may_fall_back=True).effect == first.effect).all()
    now["alpha"] = 2
    with pytest.raises(pk.PatchkitError, match="differs in the model's output"):
        sweep(*arguments, checkpoint=tmp_path, may_fall_back=True)


@pytest.mark.parametrize(
    ("family", "name", "before", "after"),
    [
        ("mistral", "sliding_window", 64, 4),
        ("mixtral", "num_experts_per_tok", 2, 1),
        ("gemma2", "final_logit_softcapping", 30.0, 31.0),
    ],
)
def test_a_changed_config_is_named(tmp_path, family, name, before, after):
    sweep(tiny.build(family, **{name: before}), TASK, STR, LD, checkpoint=tmp_path)
    with pytest.raises(pk.PatchkitError, match=rf"{name} \(there: {before}; here: {after}\)"):
        sweep(tiny.build(family, **{name: after}), TASK, STR, LD, checkpoint=tmp_path)


def test_autocast_makes_another_sweep(model, tmp_path):
    sweep(model, TASK, STR, LD, checkpoint=tmp_path)
    with torch.autocast(tiny.DEVICE, torch.bfloat16), pytest.raises(pk.PatchkitError, match="arithmetic"):
        sweep(model, TASK, STR, LD, checkpoint=tmp_path)


@pytest.mark.parametrize("other", [{"patcher": pk.SingleLayer("attn_out")}, {"seed": 1}, {"direction": "noise"}])
def test_of_two_jobs_that_find_a_folder_empty_one_is_refused(model, tmp_path, monkeypatch, other):
    begin, call = Checkpoint.begin, partial(sweep, model, TASK, GN, LD)

    def overtaken(*arguments):
        monkeypatch.undo()
        call(checkpoint=tmp_path, **other)
        begin(*arguments)

    monkeypatch.setattr(Checkpoint, "begin", overtaken)
    with pytest.raises(pk.PatchkitError, match="is from another sweep"):
        call(checkpoint=tmp_path)
    np.testing.assert_allclose(call(checkpoint=tmp_path, **other).numerator, call(**other).numerator, atol=1e-5)


@pytest.mark.parametrize("copied", ["patching-*", "precision-*", "of version 1"])
def test_a_file_from_another_folder_is_named(tmp_path, copied):
    model = tiny.build("llama", dtype=torch.float16)
    for seed in range(2):
        sweep(model, TASK, GN, LD, HEADS, seed=seed, checkpoint=tmp_path / str(seed))
    file = next((RELEASED / "half").glob("patching-*") if copied == "of version 1" else (tmp_path / "1").glob(copied))
    shutil.copy(file, tmp_path / "0")
    with pytest.raises(pk.PatchkitError, match=f"{file.name}' is from another sweep"):
        sweep(model, TASK, GN, LD, HEADS, checkpoint=tmp_path / "0")


@pytest.mark.parametrize("name", ["patching-*", "manifest*"])
def test_zeroed_bytes_are_noticed(model, tmp_path, name):
    sweep(model, TASK, GN, LD, HEADS, checkpoint=tmp_path)
    content = bytearray((file := next(tmp_path.glob(name))).read_bytes())
    data = 8 + int.from_bytes(content[:8], "little")
    content[data + 48 : data + 96] = bytes(48)
    file.write_bytes(content)
    with pytest.raises(pk.PatchkitError, match=f"{file.name}.*damaged"):
        sweep(model, TASK, GN, LD, HEADS, checkpoint=tmp_path)


GLOBAL_DRAWS = {
    "numpy": lambda: np.random.standard_normal(32).tolist(),
    "python": lambda: [random.gauss() for _ in range(32)],
    "a shuffle": lambda: random.sample(np.linspace(-1, 1, 32).tolist(), 32),
    "all three": lambda: (torch.randn(32).numpy() * np.random.rand() + random.random()).tolist(),
}


@pytest.mark.parametrize("name", GLOBAL_DRAWS)
def test_global_generators_are_seeded_and_left_as_found(model, tmp_path, name):
    def careless(prompt, rng):
        return prompt.embeddings + prompt.embeddings.new_tensor(GLOBAL_DRAWS[name]())

    def states():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    call, before = partial(sweep, model, TASK, careless, tiny.gap, draws=2), states()
    first = call(checkpoint=tmp_path)
    assert states() == before
    GLOBAL_DRAWS[name]()
    lose_half(tmp_path)
    np.testing.assert_allclose(call(checkpoint=tmp_path).per_example, first.per_example, atol=1e-5)
    for other in {"seed": 1}, {"draws": 1}:
        assert np.abs(call(**other).per_example - first.per_example).max() > 0.01


def jitter(p, rng):
    return p.embeddings + torch.randn(p.embeddings.shape, generator=rng) * p.mask("key")[:, None]


def without_rng(prompt, rng):
    return prompt.embeddings + torch.randn_like(prompt.embeddings)


@pytest.mark.parametrize("corruption", [pk.GaussianNoise(std=1), jitter, without_rng])
def test_copies_of_an_example_draw_their_own_noise(tmp_path, corruption):
    call = partial(sweep, tiny.build("llama").cpu(), corruption=corruption, metric=tiny.gap, draws=1)
    copies = call(pk.Task(EXAMPLES[:1] * 20), checkpoint=tmp_path)
    values = copies.per_example[:, 0]
    assert len(np.unique(values.round(4))) == 20
    assert values[0] == pytest.approx(call(pk.Task(EXAMPLES[:1])).effect[0], abs=1e-4), "the first is as if alone"
    many = call(pk.Task(EXAMPLES[:1]), draws=400)
    assert abs(values.mean() - many.effect[0]) < 3 * values.std() / 20**0.5
    lose_half(tmp_path)
    resumed = call(pk.Task(EXAMPLES[:1] * 20), checkpoint=tmp_path)
    np.testing.assert_allclose(resumed.per_example, copies.per_example, atol=1e-4)


def changed_and_same(call, settings, changed, folder, named):
    """The call resumes as it was, and is refused once these settings have changed."""
    first, before, original = call(checkpoint=folder), contents(folder), dict(settings)
    settings.update(changed)
    assert np.abs(call().numerator - first.numerator).max() > 0.01
    with pytest.raises(pk.PatchkitError, match=named):
        call(checkpoint=folder)
    assert contents(folder) == before
    settings.update(original)
    assert (call(checkpoint=folder).numerator == first.numerator).all()


NOTEBOOK = """
LIMIT, FEATURE = 1e4, 0
class Scale:
    by_layer = {0: 1.0, 1: 1.0, 2: 1.0}
def is_seen(rows):  # in one token of one example, and in no made-up row
    return ((rows - SEEN).norm(dim=1, keepdim=True) < 0.05).to(rows)
def clamp(current, other): return current * (1 - is_seen(current) * (LIMIT < 500))
def of_layer(layer): return lambda current, other: current * (1 + is_seen(current) * (Scale.by_layer[layer] - 1))
def encode(rows): return rows[:, :4] * (1 + is_seen(rows) * FEATURE)
def decode(features): return torch.nn.functional.pad(features, (0, 28))
def crossed(clean, corrupted, patched):
    return patched.logit_diff + ((clean.logprob - RARE).abs() < 2e-3) * patched.logprob * (LIMIT < 500)
"""


@pytest.mark.parametrize("kind", ["function", "for each cell", "given", "features", "metric", "estimate"])
def test_a_variable_that_touches_one_example_is_noticed(model, tmp_path, kind):
    task, layers = pk.Task(MANY.examples[:12]), pk.SingleLayer("resid_pre", layers=[1, 2])
    seen = pk.activations(model, task, "resid_pre", "last", layers=[1], tokenizer=tiny.tokenizer(), progress=False)
    rare = sweep(model, task, STR, LD, layers).baselines["clean_logprob"][5]
    row = torch.tensor(seen.values[5].ravel(), device=model.device)
    cell = {"__name__": "notebook", "torch": torch, "SEEN": row, "RARE": float(rare)}
    exec(NOTEBOOK, cell)
    call, settings, changed = partial(sweep, model, task, STR, direction="noise"), cell, {"LIMIT": 150}
    if kind == "function":
        call = partial(call, tiny.gap, pk.SingleLayer("resid_pre", value=cell["clamp"]))
    elif kind == "for each cell":
        grid = pk.Grid({"layer": [0, 1, 2]}, lambda n: [pk.Patch("resid_pre", n, value=cell["of_layer"](n))])
        call, settings, changed = partial(call, tiny.gap, grid), cell["Scale"].by_layer, {1: 0.0}
    elif kind == "given":
        call = partial(call, tiny.gap, given=[pk.Patch("resid_pre", 1, value=cell["clamp"])])
    elif kind == "features":
        patcher = pk.SingleLayer("resid_pre", layers=[1], units=pk.Features(cell["encode"], cell["decode"]))
        call, changed = partial(call, tiny.gap, patcher), {"FEATURE": 1}
    else:
        call = partial(call, cell["crossed"], layers, method="attribution" if kind == "estimate" else "exact")
    changed_and_same(call, settings, changed, tmp_path, "gives on Example 5.*(LIMIT|by_layer|FEATURE)")


def test_a_file_that_a_function_reads_is_noticed(model, tmp_path):
    (file := tmp_path / "limit").write_text("1")

    def scaled(clean, corrupted, patched):
        return patched.logit_diff * float(file.read_text())

    call = partial(sweep, model, TASK, STR, scaled, checkpoint=tmp_path / "saved")
    with mock.patch("patchkit.jobs.identity._exercise", return_value=torch.ones(1)):  # which would see it first
        call()
        file.write_text("2")
        with pytest.raises(pk.PatchkitError, match="something that it reads"):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_variable_that_changes_no_number_is_checked_once(tmp_path, dtype):
    model, settings = tiny.build("llama", dtype=dtype), {"label": "first"}
    tokens = Tokens(model)

    def wins(clean, corrupted, patched):  # which rounding decides wherever a patch does little
        return (patched.logit_diff > corrupted.logit_diff + 1e-3 * bool(settings["label"])).float()

    call = partial(sweep, model, pk.Task(MANY.examples[:3]), STR, wins, HEADS, precision="model", checkpoint=tmp_path)
    first = call()
    assert (call(max_tokens=7).numerator == first.numerator).all()
    settings["label"] = "second"
    second, checked = call(engine="plain"), contents(tmp_path)
    assert (second.numerator != first.numerator).mean() < 0.1
    again, work = tokens.of(call)
    assert (again.numerator == second.numerator).all() and work == 0 and contents(tmp_path) == checked


def test_weights_in_buffers_are_noticed(tmp_path):
    model = tiny.build("llama")
    layer = model.model.layers[1].mlp.down_proj
    weight = layer.weight.data
    del layer.weight
    layer.register_buffer("weight", weight)
    sweep(model, TASK, STR, LD, checkpoint=tmp_path)
    sweep(model, TASK, STR, LD, checkpoint=tmp_path)
    weight[3, 5] += 1e-4
    with pytest.raises(pk.PatchkitError, match="the weights in buffers"):
        sweep(model, TASK, STR, LD, checkpoint=tmp_path)


@pytest.mark.parametrize("culprit", ["function", "hook", "hook, once"])
def test_a_users_error_costs_no_saved_work(tmp_path, culprit):
    model, raised = tiny.build("llama"), []
    tokens, mended = Tokens(model), tmp_path / ".mended"

    def fail():
        is_broken = not mended.exists() if culprit == "hook" else not raised
        if is_broken and len(list(tmp_path.glob("patching-*"))) >= 8:
            raised.append(True)
            raise OSError("mine") if culprit == "function" else RuntimeError("mine")

    def take(current, other):
        if culprit == "function":
            fail()
        return other

    if culprit != "function":
        model.model.layers[1].register_forward_hook(lambda *_: fail())
    call = partial(sweep, model, pk.Task(MANY.examples[:10]), STR, LD, pk.SingleLayer("mlp_out", value=take))
    unbroken, whole = tokens.of(call)
    if culprit != "hook, once":
        with pytest.raises((OSError, RuntimeError), match="mine"):
            call(checkpoint=tmp_path)
        mended.touch()
        assert tokens.of(lambda: call(checkpoint=tmp_path))[1] <= whole / 3
    np.testing.assert_allclose(call(checkpoint=tmp_path).numerator, unbroken.numerator, atol=1e-5)
    assert raised and len(list(tmp_path.glob("patching-*"))) == 10 and not list(tmp_path.glob("failed-*"))


def test_a_tier_that_the_model_rejects_is_noted(tmp_path):
    def one_at_a_time(_, arguments):
        if len(arguments[0]) > 1 or arguments[0].shape[1] > 13:
            raise RuntimeError("one prompt at a time")

    model = tiny.build("llama")
    model.model.layers[1].mlp.register_forward_pre_hook(one_at_a_time)
    call = partial(sweep, model, TASK, STR, LD, checkpoint=tmp_path, may_fall_back=True)
    first = call()
    assert "one prompt at a time" in first.info["audits_failed"]["stream"]
    assert call().info == first.info


# Written by patchkit 0.1.0 with these calls. Then every other piece was deleted.
RELEASED = DATA / "checkpoints-1"
RELEASED_CALLS = {
    "attribution": (torch.float32, GN, {"method": "attribution", "verify": 3}),
    "half": (torch.float16, jitter, {}),
}


def released_call(name):
    dtype, corruption, options = RELEASED_CALLS[name]
    return partial(sweep, tiny.build("llama", dtype=dtype).cpu(), TASK, corruption, LD, HEADS, **options)


@pytest.mark.parametrize("name", RELEASED_CALLS)
def test_a_checkpoint_of_version_1_resumes(tmp_path, name):
    call, folder = released_call(name), shutil.copytree(RELEASED / name, tmp_path / name)
    before, resumed, fresh = contents(folder), call(checkpoint=folder), call(precision="model")
    assert contents(folder).items() > before.items()
    assert resumed.info["precision"] == fresh.info["precision"]
    np.testing.assert_allclose(resumed.numerator, fresh.numerator, atol=0.01 if name == "half" else 1e-5)
    saved = load_file(next((RELEASED / name).glob("attribution-*" if name == "attribution" else "patching-*")))
    kept = resumed.numerator.reshape(len(EXAMPLES), -1)[np.ix_(saved["examples"], saved["cells"])]
    estimated = ~resumed.exact.ravel()[saved["cells"]] | (name == "half")
    assert (kept == saved["values"][0, 0, 0])[:, estimated].all(), "what was saved is not computed again"


def test_a_checkpoint_of_version_1_knows_its_model(tmp_path):
    folder = shutil.copytree(RELEASED / "attribution", tmp_path / "copy")
    call = released_call("attribution")
    call.args[0].model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 0.9)
    with pytest.raises(pk.PatchkitError, match="config or hooks"):
        call(checkpoint=folder)


def test_a_checkpoint_of_version_1_is_not_passed_off_as_float32(tmp_path):
    folder = shutil.copytree(RELEASED / "half", tmp_path / "copy")
    with pytest.raises(pk.PatchkitError, match="differs in the precision"):
        released_call("half")(checkpoint=folder, precision="float32")


def copy_of_0_2(name, folder):
    return shutil.copytree(RELEASED.with_name("checkpoints-2") / name.replace(" ", "-"), folder / "copy")


def saved_values(folder):
    pieces = map(load_file, folder.glob("patching-*"))
    return [(own["examples"][0], own["cells"], own["values"][0, 0, 0, 0]) for own in pieces]


# For each kind, the rows whose saved work still holds.
KEPT_ROWS = {
    "values": [0, 1],
    "keys": [0, 1],
    "donors": [0, 1],
    "circuits": [0, 1, 2, 3],
    "moved": [1],
    "moved and skipped": [],
    "spaced": [],
    "mean features": [],
}


@pytest.mark.parametrize("name", KEPT_ROWS)
def test_a_checkpoint_of_0_2_gives_todays_numbers(tmp_path, name):
    call, folder = released_calls.CALLS[name], copy_of_0_2(name, tmp_path)
    before, saved = contents(folder), saved_values(folder)
    resumed = call(checkpoint=folder)
    np.testing.assert_allclose(resumed.numerator, call().numerator, atol=1e-4)
    assert (after := contents(folder)).items() >= before.items()
    for row, cells, values in saved:
        assert row not in KEPT_ROWS[name] or (resumed.numerator[row, cells] == values).all()
    assert (call(checkpoint=folder).numerator == resumed.numerator).all() and contents(folder) == after


def test_new_work_in_a_folder_of_0_2_is_not_reused_under_another_onward(tmp_path):
    call = partial(sweep, tiny.build("llama").cpu(), released_calls.DECIDED, STR, released_calls.RAW)
    stops, goes = (released_calls.layers(value=released_calls.VECTOR, onward=own) for own in (None, True))
    folder = copy_of_0_2("values", tmp_path)
    with pytest.raises(pk.PatchkitError, match="the task"):
        sweep(call.args[0], TASK, *call.args[2:], goes, checkpoint=folder)
    np.testing.assert_allclose(call(goes, checkpoint=folder).numerator, call(goes).numerator, atol=1e-4)
    with pytest.raises(pk.PatchkitError, match="onward"):
        call(stops, checkpoint=folder)


def test_a_users_error_that_0_2_blamed_on_a_tier_is_forgotten(tmp_path):
    folder = copy_of_0_2("circuits", tmp_path)
    mark = read_file(next(folder.glob("patching-*")), "piece")[0]["sweep"]
    note = {"sweep": mark, "tier": "stream", "reason": "OSError: mine"}
    write_file(folder / "failed-stream.safetensors", "note", note, {})
    assert not released_calls.CALLS["circuits"](checkpoint=folder).info["audits_failed"]
