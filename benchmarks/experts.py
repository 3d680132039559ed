"""The sites of a mixture, on a thin Qwen3-MoE that chooses 8 of 128 experts. Pass numbers of prompts."""

import sys
from functools import partial

import numpy as np
import torch
from common import GPT2, STR, header, ioi, peak_gib, race, row, sweep, thin_mixture, timed, with_kernels
from transformers import AutoTokenizer

import patchkit as pk

TOKENIZER = AutoTokenizer.from_pretrained(GPT2)
LOGITS, ZERO = pk.LogitDifference(None), pk.ZeroAblation()
SAMPLED = 8  # cells that the hooks run. They cost the same for each.


@torch.no_grad()
def batched_hooks(model, task, cells):
    """What is lost without each expert at the last token: all prompts in a batch, one forward pass a cell."""
    examples = task.show(TOKENIZER).examples
    columns = [e.prompt for e in examples], [e.answers[0] + e.foils[0] for e in examples]
    tokens, answers = (TOKENIZER(texts, return_tensors="pt").input_ids for texts in columns)
    is_last = (torch.arange(tokens.numel()) % tokens.shape[1] == tokens.shape[1] - 1)[:, None]

    def gap():
        pair = model(tokens, logits_to_keep=1, use_cache=False).logits[:, -1].gather(1, answers)
        return float((pair[:, 0] - pair[:, 1]).mean())

    def without(layer, expert):
        def mute(_, args):
            inputs, chosen, weights = args
            return inputs, chosen, weights.masked_fill(is_last & (chosen == expert), 0)

        with model.model.layers[layer].mlp.experts.register_forward_pre_hook(mute):
            return gap()

    with with_kernels(model):
        return gap() - np.array([without(*cell) for cell in cells])


def beside_hooks(model, prompts):
    task = ioi(prompts)
    ablate = partial(sweep, model, task, ZERO, LOGITS, pk.SingleLayer("expert"), tokenizer=TOKENIZER)
    seconds, results = race({"ours": ablate}, runs=3 if prompts < 10 else 1)
    effect = results["ours"].effect
    largest = np.argsort(-np.abs(effect), axis=None)[:SAMPLED]
    cells = np.column_stack(np.unravel_index(largest, effect.shape)).tolist()
    part, by_hand = timed(lambda: batched_hooks(model, task, cells))
    np.testing.assert_allclose(effect.flat[largest], by_hand, atol=1e-4)
    whole = part * (effect.size + 1) / (SAMPLED + 1)
    row(f"{prompts} × 14 tokens", seconds["ours"], f"{whole:.0f}", f"{whole / seconds['ours']:.0f}×")


def beside_mlp_outputs(model, prompts):
    def seconds_for(site, at, method):
        patcher = pk.SingleLayer(site, at)
        return timed(lambda: sweep(model, ioi(prompts), STR, LOGITS, patcher, method=method, tokenizer=TOKENIZER))[0]

    for method, at in ("exact", "last"), ("attribution", "all"):
        mlps, routers, experts = (seconds_for(site, at, method) for site in ("mlp_out", "router", "expert"))
        row(f"{method} at {at!r}, {prompts} × 14 tokens", mlps, routers / mlps, experts / mlps, peak_gib())


if __name__ == "__main__":
    counts = [*map(int, sys.argv[1:] or [1, 32])]
    mixture = thin_mixture()
    sweep(mixture, ioi(1), STR, LOGITS, method="attribution", tokenizer=TOKENIZER)
    header("zeroing each of 4 × 128 experts at the last token", "patchkit, s", "batched hooks, s", "gain")
    for count in counts:
        beside_hooks(mixture, count)
    header("token replacement", "MLP outputs, s", "routers, times that", "experts, times that", "peak GiB so far")
    for count in counts:
        beside_mlp_outputs(mixture, count)
