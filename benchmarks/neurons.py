"""What many cells add to attribution, on a thin Llama with the 8B model's neurons. Pass numbers of prompts."""

import sys
from functools import partial

from common import GPT2, LD, STR, autoencoder, header, ioi, race, row, sweep, thin_llama
from transformers import AutoTokenizer

import patchkit as pk

WIDTH = 16
TOKENIZER = AutoTokenizer.from_pretrained(GPT2)
PATCHERS = {
    "32 MLP outputs": pk.SingleLayer("mlp_out"),
    "32 × 14,336 neurons": pk.SingleLayer("neuron"),
    "24,576 features of one layer": pk.SingleLayer("resid_post", layers=[16], units=autoencoder(24_576, WIDTH)),
}


def beside_mlp_outputs(model, prompts):
    estimate = partial(sweep, model, ioi(prompts), STR, LD, method="attribution", tokenizer=TOKENIZER)
    calls = {name: partial(estimate, patcher) for name, patcher in PATCHERS.items()}
    race(calls, runs=1)
    seconds, _ = race(calls, runs=3 if prompts < 10 else 1)
    header(f"attribution, {prompts} × 14 tokens", "s", "times the MLP outputs")
    for name, own in seconds.items():
        row(name, own, own / seconds["32 MLP outputs"])


if __name__ == "__main__":
    llama = thin_llama(hidden_size=WIDTH, intermediate_size=14_336, num_hidden_layers=32)
    for count in map(int, sys.argv[1:] or [2, 100]):
        beside_mlp_outputs(llama, count)
