"""Ablations, `given`, unequal pairs, features, `Steer` and `From` on GPT-2 small.

Pass section names to run only those.
"""

import sys
from copy import deepcopy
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
    timed,
    warm,
    with_kernels,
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


def own_values(model):
    """Each beside one forward pass of its prompts."""
    other = deepcopy(model)
    other.transformer.h[8].attn.c_proj.weight.data *= 0.1
    vector = torch.ones(model.config.hidden_size)
    everywhere = [pk.Patch("resid_pre", layer, at="all", value=pk.Steer(vector)) for layer in range(12)]
    columns = {}
    for task in ioi(2), ioi(64):
        tokens = torch.randint(1000, (len(task), 14))
        forward = partial(model, tokens, use_cache=False, logits_to_keep=1)
        with with_kernels(model):
            unit = race({"pass": forward}, 5)[0]["pass"]
        values = {
            "`Steer`, 12 layers × 4 strengths": pk.Steer(vector, [0.5, 1, 2, 4]),
            "`Directions.removed`, 12 layers": pk.Directions(vector).removed,
            "an array by position, 12 layers": pk.activations(other, task, "resid_pre", at="all", progress=False),
            "`From` another model, 12 layers": pk.From(other),
            "`From` another position, 12 layers": pk.From(at=-2),
        }
        for name, value in values.items():
            seconds, _ = timed(partial(sweep, model, task, None, LD, pk.SingleLayer("resid_pre", value=value)))
            columns.setdefault(name, []).extend([seconds, seconds / unit])
        with pk.patched(model, everywhere), with_kernels(model):
            seconds = race({"pass": forward}, 5)[0]["pass"]
        columns.setdefault("a pass in `patched`, steered in 12 layers", []).extend([seconds, seconds / unit])
    header("prompts of 14 tokens", "2 prompts, s", "in forward passes", "64 prompts, s", "in forward passes")
    for name, cells in columns.items():
        row(name, *cells)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    gpt2 = warm(GPT2)
    for section in sys.argv[1:] or ["features", "heads", "own_values"]:
        globals()[section](gpt2)
