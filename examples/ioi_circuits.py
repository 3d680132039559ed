"""IOI circuits in GPT-2 small: that of Wang et al., and those that three rankings of edges give."""

import argparse
import random
from pathlib import Path

import matplotlib.pyplot as plt

import patchkit as pk

WANG_HEADS = {
    "last": "9.9 9.6 10.0 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9 10.7 11.10 7.3 7.9 8.6 8.10",
    "S2": "5.5 5.8 5.9 6.9 0.1 0.10 3.0",
    "S1.next": "2.2 4.11",
}
WANG = pk.Circuit(
    pk.Patch("head", int(layer), unit=int(head), at=at)
    for at, heads in WANG_HEADS.items()
    for layer, head in (name.split(".") for name in heads.split())
)
RANDOM = pk.Circuit(
    pk.Patch("head", head // 12, unit=head % 12, at=patch.at)
    for head, patch in zip(random.Random(0).sample(range(12 * 12), len(WANG)), WANG, strict=True)
)
SWAP, METRIC = pk.SymmetricTokenReplacement(), pk.LogitDifference()


def three_names(task, copies):
    """The task's sentences with three unrelated names, so that their mean holds no sign of a repeated one."""
    names, rng = sorted({example.meta[role] for example in task for role in ("IO", "S")}), random.Random(0)
    examples = []
    for example in [*task] * copies:
        words = example.meta | dict(zip(["IO", "S1", "S2"], rng.sample(names, 3), strict=True))
        template = words["template"]
        spans = {role: words[role] for role in ("S1", "S2")}
        examples.append(pk.Example(template.format(**words), words["IO"], spans=spans, meta={"template": template}))
    return pk.Task(examples)


def wang(model, n, out):
    task = pk.tasks.ioi(n)
    ablations = {
        "three-name mean": pk.MeanAblation(three_names(task, copies=4), by="template"),
        "template mean": pk.MeanAblation(pk.tasks.ioi(128, seed=1), by="template"),
        "overall mean": pk.MeanAblation(),
        "token replacement": SWAP,
        "resampling": pk.ResampleAblation(),
        "zeros": pk.ZeroAblation(),
    }
    for name, circuit in {"Wang et al.": WANG, "Random heads at the same positions": RANDOM}.items():
        print(f"{name}\n{pk.check_circuit(model, task, circuit, ablations, leave_out=0)}\n", flush=True)
    WANG.plot().savefig(out / "wang.png", dpi=100)


def edges(model, n, verify, out):
    task = pk.tasks.ioi(2 * n)
    train, held_out = task[:n], task[n:]
    methods = {
        "attribution": {"method": "attribution"},
        "integrated gradients": {},
        f"integrated, verify={verify}": {"verify": verify},
    }
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for name, options in methods.items():
        scores = pk.edge_sweep(model, train, SWAP, METRIC, **options)
        by_size, by_sign = (
            pk.faithfulness(model, held_out, SWAP, METRIC, scores.circuits(signed=signed)) for signed in (False, True)
        )
        for panel, curve in zip(panels, (by_size, by_sign), strict=True):
            curve.plot(panel, label=name)
        print(f"{name}: {by_size.cmd()}, {by_sign.cpr()}", flush=True)
    figure.savefig(out / "ladders.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["wang", "edges"])
    parser.add_argument("--n", type=int, default=32, help="prompts; edges are chosen on as many others")
    parser.add_argument("--verify", type=int, default=50, help="how many of the largest edges to patch exactly")
    parser.add_argument("--out", type=Path, default="results", help="the folder for the figure")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    gpt2 = pk.load("openai-community/gpt2")
    if options.experiment == "wang":
        wang(gpt2, options.n, options.out)
    else:
        edges(gpt2, options.n, options.verify, options.out)
