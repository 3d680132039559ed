"""From a result to its findings, on made-up values. Pass `groups` or `edges` to run only that section."""

import sys
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import GPT2, LD, STR, header, ioi, race, row, sweep, timed

import patchkit as pk


def made_up(real, examples, coords, seed, rows=None):
    """The time depends on the size alone, so one real sweep lends its record to random values."""
    rng, grid = np.random.default_rng(seed), [len(labels) for labels in coords.values()]
    gains = rng.normal(0, 0.3, (rows or examples, *grid))
    gains += rng.standard_t(2, grid) / 10
    gaps = np.broadcast_to(rng.gamma(9, 1, (len(gains), *[1] * len(grid))), gains.shape)
    counts = {"kept": list(range(examples)), "examples_kept": examples, "examples_drawn": examples, "pooled": rows}
    return replace(
        real,
        numerator=gains,
        denominator=gaps if rows else gaps.copy(),
        coords=coords,
        exact=np.ones(grid, dtype=bool),
        prompts=[f"prompt {index}" for index in range(examples)],
        baselines={name: np.resize(values, examples) for name, values in real.baselines.items()},
        meta={"template": [index % 10 for index in range(examples)], "half": [index % 2 for index in range(examples)]},
        info=real.info | counts,
    )


def findings(result):
    return repr(result), result.interval(), result.detected()


def groups(real):
    heads = {"layer": list(range(32)), "head": list(range(32))}
    six = {(f"c{seed % 2}", f"m{seed // 2}"): made_up(real, 500, heads, seed) for seed in range(6)}
    a, b, *_ = six.values()
    # A copy of a result has none of its cached values.
    calls = {
        "ten groups, each with intervals and findings": lambda: [*map(findings, a.groupby("template").values())],
        "a paired contrast, the same": lambda: findings(pk.contrast(replace(a), replace(b))),
        "a contrast of two groups, the same": lambda: findings(pk.contrast(*a.groupby("half").values())),
        "the report on six methods": lambda: repr(pk.Comparison({k: replace(r) for k, r in six.items()}).summary()),
    }
    header("500 examples × 1,024 cells", "seconds")
    for name, seconds in race(calls)[0].items():
        row(name, seconds)


def edges(real):
    result = made_up(real, 500, {"edge": [f"a{i // 32}.h{i % 32}->logits" for i in range(1_600_000)]}, 0, rows=32)
    header(f"1.6 million edges in 32 batches, {result.numerator.nbytes >> 20} MiB", "seconds", "further MiB")
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "display": repr,
            "top(1000)": lambda fresh: repr(fresh.top(1000)),
            "detected()": lambda fresh: repr(fresh.detected()),
            "interval()": pk.Result.interval,
            "plot()": lambda fresh: fresh.plot().savefig(Path(folder, "edges.png")),
            "save()": lambda fresh: fresh.save(Path(folder, "edges")),
        }
        for name, call in calls.items():
            seconds, _ = timed(lambda call=call: call(replace(result)))
            tracemalloc.start()
            call(replace(result))
            row(name, seconds, tracemalloc.get_traced_memory()[1] >> 20)
            tracemalloc.stop()


if __name__ == "__main__":
    plt.switch_backend("agg")
    small = sweep(pk.load(GPT2), ioi(4), STR, LD)
    for section in sys.argv[1:] or ["groups", "edges"]:
        globals()[section](small)
