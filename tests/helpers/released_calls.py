"""The calls behind tests/data/checkpoints-2. Run with patchkit 0.2.0 and a folder, this writes them half finished."""

import sys
from functools import partial
from pathlib import Path

import tiny
import torch
from safetensors.numpy import load_file
from tiny import EXAMPLES, STR, TASK, sweep

import patchkit as pk

RAW, MEAN, ZERO = pk.LogitDifference(None), pk.MeanAblation(), pk.ZeroAblation()
# No answer's first token is a lone space or the foil's, so a patch may stop at the prompt.
DECIDED = pk.Task(
    [
        pk.Example("the cat sat on a", "the", counterfactual="the dog sat on a", foil="a"),
        pk.Example("a big bird saw the fish in", "Rome", counterfactual="a big cat saw the fish in", foil="Paris"),
        pk.Example("Ann met a dog in", "New York", counterfactual="Ann met a cat in", foil="the house"),
        EXAMPLES[3],
    ]
)
_SWAPPED = "New York saw a cat near Rome in", "Rome saw a cat near New York in"
MOVED = pk.Task(
    [
        pk.Example(_SWAPPED[0], "the", counterfactual=_SWAPPED[1], foil="a", spans={"key": "New York", "it": "cat"}),
        pk.Example("the dog saw a cat", "the", counterfactual="the bird saw a cat", foil="a", spans={"it": "cat"}),
    ]
)
SPACED = [
    {"prompt": " the cat sat on", "counterfactual": " the dog sat on", "answer": "the"},
    {"prompt": " a bird ran in", "counterfactual": " a fish ran in", "answer": "Rome"},
]
VECTOR = torch.linspace(-1, 1, 32)
ENCODER, DECODER = torch.randn(2, 32, 6, generator=torch.Generator().manual_seed(0)) * 0.3
FEATURES = pk.Features(lambda rows: (rows @ ENCODER).relu(), lambda features: features @ DECODER.T)
NODES = pk.Circuit([pk.Patch("head", 1, unit=2, at="last"), pk.Patch("head", 2, unit=0, at="key")])


def layers(site="mlp_out", **options):
    return pk.Grid({"layer": [0, 1]}, lambda layer: [pk.Patch(site, layer, **options)])


def call(verb, *arguments, **options):
    return lambda **more: verb(tiny.build("llama").cpu(), *arguments, **options, **more)


swept = partial(call, sweep)
CALLS = {
    "values": swept(DECIDED, STR, RAW, layers(value=VECTOR)),
    "keys": swept(DECIDED, ZERO, RAW, layers("pattern", keys=(1, 4))),
    "donors": swept(DECIDED, pk.ResampleAblation(), RAW, layers(at="all"), draws=2),
    "circuits": call(tiny.faithfulness, DECIDED, MEAN, RAW, {"own": NODES, "rest": NODES.complement()}),
    "moved": swept(MOVED, STR, RAW, layers("resid_pre", at="it")),
    "moved and skipped": swept(pk.Task(MOVED.examples, skip_unaligned=True), STR, RAW, layers("resid_pre", at="it")),
    "spaced": swept(pk.Task.from_pairs(SPACED, **{column: column for column in SPACED[0]}), STR, tiny.answer),
    "mean features": swept(TASK, MEAN, RAW, pk.SingleLayer("resid_pre", "all", layers=[1], units=FEATURES)),
}

if __name__ == "__main__":
    for name, own in CALLS.items():
        own(checkpoint=(folder := Path(sys.argv[1]) / name.replace(" ", "-")))
        for piece in folder.glob("patching-*"):
            if load_file(piece)["cells"][0] % 2:
                piece.unlink()
