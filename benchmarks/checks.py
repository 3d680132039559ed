"""What the checks cost, counted on tiny Llamas: of half precision, and of a hook. Second calls, with the audit."""

from collections import Counter
from functools import partial

import torch
from common import GPT2, LD, STR, header, race, row, stories, sums, sweep, thin_llama
from transformers import AutoTokenizer

import patchkit as pk
from patchkit.models import hooks

TOKENIZER = AutoTokenizer.from_pretrained(GPT2)
hooks._TRUSTED.add("checks")  # the counting hooks' module, so that they are not taken for a user's
LAYERS = 4
tiny_llama = partial(thin_llama, num_hidden_layers=LAYERS, max_position_embeddings=4096)


def counted(model, task, **options):
    """The mean passes through a block, and the mean tokens through one in each dtype."""
    call = partial(sweep, model, task, STR, LD, tokenizer=TOKENIZER, max_tokens=60_000, **options)
    call()
    counts = Counter()

    def count(_, args):
        counts["passes"] += 1 / LAYERS
        counts[args[0].dtype] += args[0][..., 0].numel() / LAYERS

    count.__module__ = "checks"
    handles = [block.self_attn.q_proj.register_forward_pre_hook(count) for block in model.model.layers]
    call()
    for handle in handles:
        handle.remove()
    return counts


def main():
    header("job", "counted", "value")
    half = tiny_llama(torch.bfloat16)
    row("bfloat16, one prompt", "passes through a block", counted(half, stories([14]), precision="model")["passes"])
    counts = counted(half, stories([2000] * 2), precision="model")
    for dtype in torch.bfloat16, torch.float32:
        row("bfloat16, two prompts of 2,000 tokens", f"whole prompts' worth of {dtype}", counts[dtype] / 2000)

    model = tiny_llama()
    task = sums(200)
    without = counted(model, task)["passes"]
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        row("200 sums, a hook that does nothing", "passes, against none", counted(model, task)["passes"] / without)

    model = tiny_llama(num_hidden_layers=16)
    read = partial(pk.activations, model, stories([200] * 64), "resid_post", tokenizer=TOKENIZER)
    read(progress=False)
    seconds, _ = race({"one": partial(read, layers=[1], progress=False), "all": partial(read, progress=False)})
    row("activations, 64 × 200 tokens", "time for layer 1, against all 16", seconds["one"] / seconds["all"])


if __name__ == "__main__":
    main()
