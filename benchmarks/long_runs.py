"""Scaling, checkpoints, two processes and half precision. Pass section names to run only those."""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import numpy as np
import torch.distributed as dist
from common import GN, GPT2, HEADS, LD, STR, header, peak_gib, race, row, sums, sweep, timed, warm

import patchkit as pk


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
    header("sweep", "dtype", "peak effect", "largest error of a cell", "of an example", "top ten kept")
    smol, sums_kept = "HuggingFaceTB/SmolLM2-360M", pk.tasks.arithmetic("+", 8, only_correct=False)
    sweeps = {
        "GPT-2, IOI heads": (GPT2, pk.tasks.ioi(8), HEADS),
        "Pythia-160M, IOI heads": ("EleutherAI/pythia-160m", pk.tasks.ioi(8), HEADS),
        "SmolLM2-360M, sums, MLPs": (smol, sums_kept, pk.SingleLayer()),
    }
    for title, (name, task, patcher) in sweeps.items():
        full = sweep(pk.load(name), task, STR, LD, patcher)
        # On a CPU, torch multiplies GPT-2's transposed weights a hundred times slower in float16.
        for dtype in ["float16"] * (name != GPT2) + ["bfloat16"]:
            half = sweep(pk.load(name, dtype=dtype), task, STR, LD, patcher)
            errors = [float(np.abs(getattr(half, v) - getattr(full, v)).max()) for v in ("effect", "per_example")]
            row(title, dtype, float(np.abs(full.effect).max()), *errors, len(set(half.top()) & set(full.top())))


if __name__ == "__main__":
    for section in sys.argv[1:] or ["scaling", "checkpoint", "processes", "precision"]:
        globals()[section]()
