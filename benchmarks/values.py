"""Ablations, `given`, unequal pairs and features on GPT-2 small. Pass section names to run only those."""

import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from common import (
    GPT2,
    HEADS,
    LD,
    NAME_MOVERS,
    STR,
    autoencoder,
    header,
    ioi,
    peak_gib,
    race,
    row,
    sweep,
    warm,
)

import patchkit as pk


def tokens_through_blocks(model, call):
    """Counted at the MLPs, and with the audit's, since its time counts too."""
    kind, counts = type(model.transformer.h[0].mlp), []
    forward = kind.forward

    def counted(self, stream):
        counts.append(stream[..., 0].numel())
        return forward(self, stream)

    with mock.patch.object(kind, "forward", counted):
        call()
    return sum(counts)


def features(model):
    task, patcher = pk.tasks.ioi(32), pk.SingleLayer("resid_pre", "all", layers=[8], units=autoencoder(24_576))
    estimate = partial(sweep, model, task, STR, LD, patcher, method="attribution", verify=50)
    estimate()
    memory = peak_gib()
    seconds, _ = race({"features": estimate, "heads": partial(sweep, model, task, STR, LD, HEADS)})
    header("32 IOI prompts", "24,576 features with `verify=50`, s", "exact heads, s", "ratio", "features' peak GiB")
    row("GPT-2", *seconds.values(), seconds["features"] / seconds["heads"], memory)


def heads(model):
    task = ioi(8)
    longer = [replace(e, counterfactual=e.counterfactual.replace("gave", "then gave")) for e in task]
    movers = [pk.Patch("head", layer, unit=head, value=pk.MeanAblation()) for layer, head in NAME_MOVERS]
    run = partial(sweep, model, metric=LD, patcher=HEADS, draws=1)
    calls = {
        "token replacement": partial(run, task, STR),
        "zero ablation": partial(run, task, pk.ZeroAblation()),
        "mean ablation": partial(run, task, pk.MeanAblation()),
        "resample ablation": partial(run, task, pk.ResampleAblation()),
        "three heads ablated by `given`": partial(run, task, STR, given=movers),
        "unequal pairs": partial(run, pk.Task(longer, align=True), STR),
    }
    tokens = {name: tokens_through_blocks(model, call) for name, call in calls.items()}
    seconds, _ = race(calls)
    unit = seconds["token replacement"] / tokens["token replacement"]
    header("heads, 8 × 14", "seconds", "tokens through blocks", "time for each, over token replacement's")
    for name in calls:
        row(name, seconds[name], f"{tokens[name]:,}", seconds[name] / tokens[name] / unit)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    gpt2 = warm(GPT2)
    for section in sys.argv[1:] or ["features", "heads"]:
        globals()[section](gpt2)
