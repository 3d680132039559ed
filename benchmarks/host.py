"""What a GPU would wait for, counted on a CPU, and the cost of long prompts. Pass section names to run only those."""

import sys
from functools import partial
from unittest import mock

import torch
from common import GPT2, LD, STR, header, race, ragged, row, stories, sums, sweep, thin_llama, timed, warm, with_kernels
from operations import count_operations
from transformers import AutoTokenizer

import patchkit as pk
from patchkit.runtime.forward import Forward

TOKENIZER = AutoTokenizer.from_pretrained(GPT2)


def thin_sweep(model, task, patcher):
    return sweep(model, task, STR, LD, patcher, tokenizer=TOKENIZER, max_tokens=60_000)


@torch.no_grad()
def operations():
    model = thin_llama()
    unit = count_operations(lambda: model(torch.arange(8)[None], use_cache=False))
    jobs = {
        "one prompt": (stories([14]), pk.SingleLayer()),
        "64 ragged prompts, residual at key and last": (ragged(), pk.SingleLayer("resid_pre", ["key", "last"])),
        "1,000 sums, last-token MLP": (sums(1000), pk.SingleLayer()),
    }
    header("second call", "tensor operations, in plain forward passes")
    for name, job in jobs.items():
        thin_sweep(model, *job)
        row(name, count_operations(partial(thin_sweep, model, *job)) / unit)


def text():
    """The tokenizer knows only these prompts' words, so that the unembedding too takes next to no time."""
    examples = sums(5000).show(TOKENIZER).examples
    texts = [t for e in examples for t in (e.prompt, e.counterfactual, e.prompt + e.answers[0], e.prompt + e.foils[0])]
    tokenizer = TOKENIZER.train_new_from_iterator(texts, 700, show_progress=False)

    def run(model, task=None):
        patcher = pk.SingleLayer(layers=[model.config.num_hidden_layers // 2])
        return sweep(model, task or pk.Task(examples), STR, LD, patcher, tokenizer=tokenizer, max_tokens=60_000)

    header("5,000 sums, one layer patched", "tokenizer, s", "first sweep over that", "second", "of which in the model")
    for layers in (12, 1):
        run(model := thin_llama(num_hidden_layers=layers, vocab_size=len(tokenizer)), known := pk.Task(examples))
        calls = {
            "tokenizer": lambda: tokenizer(texts),
            "first": partial(run, model),
            "second": partial(run, model, known),
        }
        seconds, _ = race(calls, 5)
        with mock.patch.object(Forward, "run", autospec=True, side_effect=clocked(Forward.run, inside := [])):
            whole, _ = timed(calls["second"])
        ratios = [seconds[name] / seconds["tokenizer"] for name in ("first", "second")]
        row(f"{layers} layers", seconds["tokenizer"], *ratios, f"{sum(inside) / whole:.0%}")


def clocked(function, seconds):
    def call(*arguments, **options):
        taken, value = timed(lambda: function(*arguments, **options))
        seconds.append(taken)
        return value

    return call


@torch.no_grad()
def long_prompts():
    model, task = warm(GPT2), stories([1000] * 4)
    tokens = TOKENIZER([text for e in task for text in (e.prompt, e.counterfactual)], return_tensors="pt").input_ids

    def forward():
        """With patchkit's kernels, and a prompt at a time, which is faster on a CPU."""
        with with_kernels(model):
            return [model(prompt[None], use_cache=False, logits_to_keep=1) for prompt in tokens]

    seconds, _ = race({"sweep": partial(sweep, model, task, STR, LD, pk.SingleLayer("head")), "forward": forward})
    header("GPT-2", "sweep, s", "one forward pass of prompts and counterfactuals, s", "ratio")
    row("heads at the last token, 4 × 1,000 tokens", *seconds.values(), seconds["sweep"] / seconds["forward"])


if __name__ == "__main__":
    for section in sys.argv[1:] or ["operations", "text", "long_prompts"]:
        globals()[section]()
