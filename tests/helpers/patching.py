"""Examples, values and the comparison with bare hooks that several test modules share."""

from dataclasses import replace

import interventions
import numpy as np
import torch
from tiny import EXAMPLES, STR, gap, sweep

import patchkit as pk

ZERO, MEAN = pk.ZeroAblation(), pk.MeanAblation()
FAMILIES = ["gpt2", "gptj", "gpt_neox", "bloom", "llama", "gemma2", "gpt_oss", "lfm2"]
# The first token of each answer decides it, so that a stored value may stop at the prompt's end.
DECIDED = [EXAMPLES[0], replace(EXAMPLES[1], answer="a 247"), replace(EXAMPLES[2], foil="a Delhi"), EXAMPLES[3]]
# Ragged; a fork, and alternatives; the key is one word, so that the reference can find it.
ALIGNED = [replace(DECIDED[1], counterfactual="a big red cat saw the small fish in", foil=["1358", "147"]), EXAMPLES[3]]
UNEQUAL = [
    replace(DECIDED[1], counterfactual="a big red New York saw the small fish in"),
    pk.Example("the capital of New Delhi Spain is", "New York", counterfactual="the capital of Italy is", foil="Rome"),
]
DONOR = pk.Example("a small dog ran to the house", "and", counterfactual="a small cat ran to the house")
RESAMPLE = pk.ResampleAblation(pk.Task([DONOR]))


def blend(current, other):
    return (current * 0.5).tanh() + (1 if other is None else other.flip(-1))


def check(model, examples, cells, corruption=STR, *, direction=None, held=(), **options):
    """Sweep these cells, and compare each with the reference."""
    grid = pk.Grid({"cell": range(len(cells))}, cells.__getitem__)
    result = sweep(model, pk.Task(examples), corruption, gap, grid, direction=direction, given=held, draws=1, **options)
    how = {"direction": result.info["direction"], "given": held, "donor": DONOR}
    how["ablation"] = None if corruption == STR else corruption
    expected = np.array(
        [[interventions.gap(model, examples, e, cell, **how) for cell in [[], *cells]] for e in examples]
    )
    unpatched, patched = expected[:, :1], expected[:, 1:]
    np.testing.assert_allclose(
        result.per_example, unpatched - patched if how["direction"] == "noise" else patched, atol=1e-4, rtol=0
    )
    return np.abs(patched - unpatched).max(0)


def size_of(model, site, unit=None):
    units = interventions.reference.recorded(model, [2, 3], [(site, 1)])[site, 1]
    return units[0][0].numel() * (len(units) if unit is None else 1)


def autoencoder(device):
    """It reconstructs badly, and half of its features never fire."""
    encoder, decoder = torch.randn(2, 32, 12, generator=torch.Generator().manual_seed(0)).to(device) * 0.3
    bias = torch.tensor([0.0, -1e3] * 6, device=device)
    return pk.Features(lambda x: (x @ encoder + bias).relu(), lambda f: f @ decoder.T + 1)


def cell(*patches):
    return pk.Grid({"cell": [0]}, lambda _: patches)
