"""Real processes under torchrun. This file is also the script that they run."""

import os
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from folders import HELPERS
from tiny import EXAMPLES, GN, LD, compare, paths, sweep

import patchkit as pk
from patchkit.jobs import studies

RAW = pk.LogitDifference(None)
MEAN = pk.MeanAblation()
HEADS = pk.SingleLayer("head", "all")
SAMPLED = pk.TextScore(lambda text, _: zlib.crc32(text.encode()) / 2**24, new_tokens=4, temperature=1)
ODD = pk.Task(EXAMPLES[:3])


def filtered(model):
    """Every other answer is the word that the model says, so that filtering has work to do."""
    examples = []
    for index, word in enumerate(tiny.WORDS.split()):
        tokens = tiny.tokenizer()(prompt := f"the {word} sat on", return_tensors="pt").input_ids.to(model.device)
        said = tiny.tokenizer().decode(model.eval()(tokens).logits[0, -1].argmax())
        answer = said if said.startswith(" ") and said.strip().isalpha() and index % 2 else "tree"
        examples.append(pk.Example(prompt, answer, spans={"key": (4, 4 + len(word))}))
    return pk.Task(examples, only_correct=True)


CALLS = {
    "odd": lambda model, **options: sweep(model, ODD, GN, LD, HEADS, **options),
    "fewer than ranks": lambda model, **options: sweep(model, pk.Task(EXAMPLES[:1]), GN, LD, HEADS, **options),
    "filtered": lambda model, **options: sweep(model, filtered(model), GN, tiny.answer, **options),
    "widened": lambda model, **options: sweep(
        tiny.build("llama", dtype=torch.bfloat16),
        ODD,
        pk.GaussianNoise(0.02),
        pk.LogitDifference(None),
        HEADS,
        **options,
    ),
    "compare": lambda model, **options: compare(model, ODD, [tiny.STR, GN], [LD, tiny.foil], **options)[GN, LD],
    "sampled text": lambda model, **options: sweep(model, ODD, GN, SAMPLED, draws=2, **options),
    "paths": lambda model, **options: paths(model, ODD, GN, LD, receivers="logits", **options),
    "attribution": lambda model, **options: sweep(model, ODD, GN, LD, HEADS, method="attribution", verify=2, **options),
}


def pooled_edges(model, **options):
    task = pk.tasks.arithmetic("+", 21, shots=0, only_correct=False)
    with mock.patch.object(studies, "_MOST_EDGE_VALUES", 1000):
        return tiny.edges(model, task, MEAN, RAW, steps=2, verify=2, **options)


def features(model, **options):
    encoder, decoder = torch.randn(2, 32, 12, generator=torch.Generator().manual_seed(0)).to(model.device) * 0.3
    autoencoder = pk.Features(lambda rows: (rows @ encoder).relu(), lambda features: features @ decoder.T)
    patcher = pk.SingleLayer("resid_pre", "all", layers=[1], units=autoencoder)
    return sweep(model, ODD, MEAN, RAW, patcher, method="attribution", verify=2, **options)


def resampled(model, **options):
    """Its means are of one prompt, so that a rank has none to add."""
    heads = pk.SingleLayer("head", "all", onward=False)
    given = [pk.Patch("mlp_out", 0, value=pk.MeanAblation(pk.Task(EXAMPLES[3:])), onward=False)]
    return sweep(model, ODD, pk.ResampleAblation(), RAW, heads, given=given, draws=2, **options)


CALLS |= {
    "pooled edges": pooled_edges,
    "features": features,
    "resampled": resampled,
    "faithfulness": lambda model, **options: tiny.faithfulness(
        model, ODD, MEAN, tiny.gap, pk.Circuit(["input->m0", "m0->logits"]), **options
    ),
}


def hooked_at_one_length(**options):
    """The hook acts on the shortest prompt alone, so the audit fails only on the rank that has it."""

    def steer(_, __, output):
        return output + (torch.arange(output.shape[1], device=output.device)[:, None] == 3) * (output.shape[1] == 4)

    model = tiny.build("llama")
    model.model.layers[1].register_forward_hook(steer)
    task = pk.Task([EXAMPLES[0], *(replace(e, answer="the", foil="a") for e in EXAMPLES[1:3])])
    return sweep(model, task, tiny.STR, tiny.gap, pk.SingleLayer("attn_out"), may_fall_back=True, **options)


def with_a_variable(model, label, **options):
    def metric(clean, corrupted, patched):  # no made-up run is as unlikely as a real one with a long answer
        return patched.logit_diff * (1 + (not label) * (clean.logprob < -15) * (clean.foil_logprob < -15))

    return sweep(model, ODD, GN, metric, **options)


def fails_on_rank_1(clean, corrupted, patched):
    return patched.logprob if os.environ["RANK"] == "0" else {}["my mistake"]


def each_rank(folder):
    model, rank = tiny.build("llama"), os.environ["RANK"]
    with pytest.raises((KeyError, pk.PatchkitError), match="my mistake"):
        sweep(model, ODD, GN, fails_on_rank_1, distributed=True)
    with pytest.raises(pk.PatchkitError, match="differ in the seed"):
        sweep(model, ODD, GN, LD, seed=int(rank), distributed=True)
    for name, call in CALLS.items():
        call(model, distributed=True).save(folder / f"{name}-{rank}")
    hooked_at_one_length(distributed=True, checkpoint=folder / "hooked").save(folder / f"hooked-{rank}")
    for name in "begun by one", "begun by two":
        CALLS["odd"](model, distributed=True, checkpoint=folder / name).save(folder / f"{name}-{rank}")
    with_a_variable(model, "second", distributed=True, checkpoint=folder / "variable").save(folder / f"variable-{rank}")
    with pytest.raises(pk.PatchkitError, match="metric 0"):
        with_a_variable(model, "", distributed=True, checkpoint=folder / "variable")
    sweep(model, ODD, GN, fails_on_rank_1, distributed=True)


def lose_half(checkpoint):
    for piece in sorted(checkpoint.glob("patching-*"))[::2]:
        piece.unlink()


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    CALLS["odd"](tiny.shared("llama"), checkpoint=folder / "begun by one")
    lose_half(folder / "begun by one")
    with_a_variable(tiny.shared("llama"), "first", checkpoint=folder / "variable")
    lose_half(folder / "variable")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", __file__, folder]
    path = os.pathsep.join([str(HELPERS), str(Path(pk.__file__).parent.parent)])
    return folder, subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=300
    )


def assert_equal(found, alone):
    values = [own.numerator if own.info.get("pooled") else own.per_example for own in (found, alone)]
    np.testing.assert_allclose(*values, atol=1e-5, rtol=1e-5)
    for name in "kept", "dropped", "accuracy", "noise_std", "draws", "precision":
        assert found.info[name] == alone.info[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_two_processes_equal_one(launched, model, name):
    folder, process = launched
    alone = CALLS[name](model)
    assert name != "filtered" or 1 < alone.info["examples_kept"] < alone.info["examples_drawn"]
    for rank in range(2):
        assert (folder / f"{name}-{rank}").exists(), process.stderr
        assert_equal(found := pk.Result.load(folder / f"{name}-{rank}"), alone)
        assert found.info["processes"] == 2


@pytest.mark.slow
def test_a_checkpoint_resumes_with_another_number_of_processes(launched, model):
    folder, alone = launched[0], CALLS["odd"](model)
    assert_equal(pk.Result.load(folder / "begun by one-0"), alone)
    assert_equal(pk.Result.load(folder / "variable-1"), with_a_variable(model, "first"))
    lose_half(folder / "begun by two")
    assert_equal(CALLS["odd"](model, checkpoint=folder / "begun by two"), alone)


@pytest.mark.slow
def test_an_audit_that_fails_on_one_rank_fails_on_all(launched):
    plain = hooked_at_one_length(engine="plain")
    first, second = (pk.Result.load(launched[0] / f"hooked-{rank}") for rank in range(2))
    assert first.info == second.info and "stream" in first.info["audits_failed"]
    for found in first, second, hooked_at_one_length(checkpoint=launched[0] / "hooked"):
        assert_equal(found, plain)


@pytest.mark.slow
def test_a_failed_rank_ends_the_job_with_its_error(launched):
    assert launched[1].returncode == 1
    assert "KeyError: 'my mistake'" in launched[1].stderr


def test_without_torchrun_the_error_says_how_to_start(model):
    with pytest.raises(pk.PatchkitError, match="torchrun --nproc-per-node"):
        sweep(model, ODD, GN, LD, distributed=True)


if __name__ == "__main__":
    each_rank(Path(sys.argv[1]))
