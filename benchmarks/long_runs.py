"""Scaling, checkpoints, two processes and half precision. Pass section names to run only those."""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch.distributed as dist
from common import GN, GPT2, HEADS, LD, STR, header, peak_gib, race, row, sums, sweep, timed, warm
from torch.profiler import ProfilerActivity, profile

import patchkit as pk
from patchkit.jobs.stage import Decision

PYTHIA, SMOL = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-360M"


def time_and_memory(count):
    model = warm(GPT2)
    return timed(lambda: sweep(model, sums(count), STR, LD))[0], peak_gib()


def scaling():
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        small, large = np.median(np.reshape(list(fresh.map(time_and_memory, [200, 2000] * 3)), (3, 2, 2)), axis=0)
    header("last-token MLP", "200 sums", "2,000 sums", "ratio")
    for name, few, many in zip(["seconds", "peak GiB"], small, large, strict=True):
        row(name, few, many, many / few)


def checkpoint():
    model = warm(GPT2)
    header("sweep", "with a checkpoint, s", "without, s", "ratio")
    sweeps = {"IOI heads, 100 prompts": (pk.tasks.ioi(100), HEADS), "MLPs, 1,000 sums": (sums(1000), pk.SingleLayer())}
    for name, (task, patcher) in sweeps.items():

        def run(folder=None, task=task, patcher=patcher):
            return sweep(model, task, STR, LD, patcher, checkpoint=folder)

        def kept():
            with TemporaryDirectory() as folder:
                return run(folder)

        seconds, _ = race({"with": kept, "without": run})
        row(name, *seconds.values(), seconds["with"] / seconds["without"])


def processes():
    if "RANK" not in os.environ:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launch, "--nproc-per-node=2", __file__, "processes"]
        subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
        return
    dist.init_process_group("gloo")
    model, examples = warm(GPT2), pk.tasks.ioi(48).examples

    def run(chosen, **options):
        sweep(model, pk.Task(chosen), GN, LD, HEADS, **options)
        dist.barrier()

    dist.barrier()
    seconds, _ = race(
        {"shared": lambda: run(examples, distributed=True), "apart": lambda: run(examples[dist.get_rank() :: 2])}
    )
    if dist.get_rank() == 0:
        header("sweep", "two ranks, s", "two independent halves, s", "throughput")
        row("IOI heads, 48 prompts", *seconds.values(), f"{seconds['apart'] / seconds['shared']:.0%}")
    dist.destroy_process_group()


def precision():
    """Errors are of the worst cell, as a share of the peak, beside the same weights loaded as float32."""
    pairs = {"France": "French", "Italy": "Italian", "Japan": "Japanese", "Poland": "Polish"}
    rows = [{"country": country, "language": language} for country, language in pairs.items()]
    languages = pk.Task.from_template("People in {country} mostly speak", "{language}", rows, key="country")
    sweeps = {
        "GPT-2, IOI heads": (GPT2, pk.tasks.ioi(8), HEADS),
        "Pythia-160M, languages, attention": (PYTHIA, languages, pk.SingleLayer("attn_out")),
        "Pythia-160M, IOI heads": (PYTHIA, pk.tasks.ioi(8), HEADS),
        "SmolLM2-360M, sums, MLPs": (SMOL, small_sums(8), pk.SingleLayer()),
    }
    header("sweep", "dtype", "peak", 'error under `"model"`', '`"auto"` chose', "its error", "from rounded weights")
    for title, (name, task, patcher) in sweeps.items():
        unrounded = sweep(pk.load(name), task, STR, LD, patcher).effect
        # On a CPU, torch multiplies GPT-2's transposed weights a hundred times slower in float16.
        for dtype in ["float16"] * (name != GPT2) + ["bfloat16"]:
            model = pk.load(name, dtype=dtype)
            own, auto = (sweep(model, task, STR, LD, patcher, precision=choice) for choice in ("model", "auto"))
            full = sweep(model.float(), task, STR, LD, patcher).effect
            peak = float(np.abs(full).max())
            errors = [f"{np.abs(effect - full).max() / peak:.1%}" for effect in (own.effect, auto.effect, unrounded)]
            row(title, dtype, peak, errors[0], auto.info["precision"], *errors[1:])
    widening()


def small_sums(count):
    return pk.tasks.arithmetic("+", count, only_correct=False)


def tensor_peak(call):
    """The most bytes that a call's own tensors hold at once. Resident memory adds the allocator's whims."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        call()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max())


def widening():
    model = pk.load(SMOL, dtype="bfloat16")
    calls = {name: partial(sweep, model, small_sums(32), STR, LD, precision=name) for name in ("model", "float32")}
    # "model" too measures its error in float32, which would count on both sides.
    with mock.patch("patchkit.jobs.precision._decide", return_value=(Decision(), None)):
        own, wide = map(tensor_peak, calls.values())
        seconds, _ = race(calls)
    header("SmolLM2-360M, 32 sums", "bfloat16", "widened", "cost")
    row("seconds", *seconds.values(), f"{seconds['float32'] / seconds['model']:.1f}×")
    share = (wide - own) / model.get_memory_footprint()
    row("peak MiB beside the weights", own // 2**20, wide // 2**20, f"{share:+.0%} of the weights")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["scaling", "checkpoint", "processes", "precision"]:
        globals()[section]()
