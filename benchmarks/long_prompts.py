"""Last-token MLP on two long prompts that are changed in the middle, against plain forward passes.

    python benchmarks/long_prompts.py [TOKENS]

A tiny float32 Llama on a CPU, where attention is nearly all the work. The sweep's figures include its audit.
"""

import sys
from itertools import accumulate
from unittest import mock

import torch
from common import GPT2, LD, STR, header, race, row, stories, sweep, thin_llama
from torch.profiler import ProfilerActivity, profile
from transformers import AutoTokenizer

from patchkit.runtime.edits import Store

MIB = 2**20


def peak_mib(call):
    """The most that torch's allocator held at once, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        call()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / MIB


def main(length=8000):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.model_max_length = length
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_key_value_heads": 2}
    model = thin_llama(**sizes, max_position_embeddings=2 * length)
    task = stories([length, length])
    prompts = [tokenizer(text, return_tensors="pt").input_ids for e in task for text in (e.prompt, e.counterfactual)]

    @torch.no_grad()
    def plain():
        return [model(ids, use_cache=False, logits_to_keep=1).logits for ids in prompts]

    def patched():
        return sweep(model, task, STR, LD, tokenizer=tokenizer)

    stored = [0]
    record = Store.record

    def record_and_measure(store, *arguments):
        record(store, *arguments)
        stored.append(sum(table.nbytes for table in store.values()))

    patched()
    plain_mib = peak_mib(plain)
    with mock.patch.object(Store, "record", record_and_measure):
        sweep_mib = peak_mib(patched)
    store_mib = max(stored) / MIB
    seconds, found = race({"plain": plain, "sweep": patched}, runs=1)
    assert not found["sweep"].info["audits_failed"]

    header(f"2 prompts of {length} tokens", "plain passes", "sweep", "ratio", "mark")
    row("seconds", seconds["plain"], seconds["sweep"], seconds["sweep"] / seconds["plain"], 3)
    beside = sweep_mib - store_mib
    row(f"MiB of tensors, beside a store of {store_mib:.0f}", plain_mib, beside, beside / plain_mib, 4)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
