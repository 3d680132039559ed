"""Steering cells and `predict` beside `generate` with bare hooks. Pass section names to run only those."""

import sys
from contextlib import ExitStack
from functools import partial

import torch
from common import header, race, row, with_kernels
from operations import count_operations
from transformers import AutoTokenizer

import patchkit as pk

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "How do volcanoes form?",
    "Explain why the sky is blue, in as much detail as you can.",
    "What should I cook for six guests?",
    "Describe how a bill becomes a law.",
    "Tell me a story about a lighthouse keeper and her dog.",
    "How does a bicycle stay upright?",
]


def steered(model, prompts, cells, vector, new_tokens, at):
    """One `generate` for all these cells, each a layer and a strength. Gives new tokens, [cell, prompt, token]."""
    count = len(prompts["input_ids"])
    tokens = slice(None) if at == "all" else slice(-1, None)

    def add(strengths, block, args):
        stream = args[0].clone()
        stream[:, tokens] += strengths * vector
        return stream, *args[1:]

    with ExitStack() as hooks:
        for layer in {layer for layer, strength in cells if strength}:
            strengths = vector.new_tensor([strength * (own == layer) for own, strength in cells])
            hook = partial(add, strengths.repeat_interleave(count)[:, None, None])
            hooks.enter_context(model.model.layers[layer].register_forward_pre_hook(hook))
        batch = {name: values.repeat(len(cells), 1) for name, values in prompts.items()}
        written = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)
    return written[:, batch["input_ids"].shape[1] :].unflatten(0, (len(cells), count)).tolist()


def steering_rivals(model, prompts, patcher, new_tokens):
    """Both write the unpatched texts too, as a sweep does."""
    steer = patcher.value
    cells = [(0, 0), *((layer, strength) for layer in patcher.layers for strength in steer.strength)]
    write = partial(steered, model, prompts, vector=steer.vector.to(model.dtype), new_tokens=new_tokens, at=patcher.at)
    return {"each": lambda: [write([cell])[0] for cell in cells], "together": partial(write, cells)}


def length(text, example):
    return len(text)


def chats(count):
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
    messages = [[{"role": "user", "content": QUESTIONS[n % 6] + " Thanks!" * (n // 6)}] for n in range(count)]
    prompts = tokenizer.apply_chat_template(messages, add_generation_prompt=True, padding=True, return_tensors="pt")
    return pk.Task(messages), prompts, tokenizer


def given_kernels(model, call):
    with with_kernels(model):
        return call()


def steering(model):
    task, prompts, tokenizer = chats(6)
    vector = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    header("16 cells × 6 chats × 24 tokens", "patchkit, s", "a `generate` for each", "one for all", "equal texts")
    for at in "last", "all":
        patcher = pk.SingleLayer("resid_pre", at, layers=[6, 12, 18, 24], value=pk.Steer(vector, [0.5, 1, 2, 4]))
        rivals = steering_rivals(model, prompts, patcher, 24)
        score = pk.TextScore(length, new_tokens=24)
        calls = {"patchkit": partial(pk.patch_sweep, model, task, None, score, patcher, progress=False)}
        seconds, values = race(calls | {name: partial(given_kernels, model, own) for name, own in rivals.items()})
        expected = [
            tokenizer.decode(cell[example]).partition(tokenizer.eos_token)[0]
            for example in range(len(task))
            for cell in values["together"]
        ]
        equal = (values["patchkit"].texts().text == expected).sum()
        gains = (f"{seconds[name] / seconds['patchkit']:.1f}×" for name in rivals)
        row(f'steered at "{at}"', seconds["patchkit"], *gains, f"{equal} of {len(expected)}")


def predicting(model):
    header("`predict`", "patchkit, s", "over `generate`'s time")
    jobs = (1, 24, {}), (6, 24, {}), (32, 64, {}), (6, 24, {"temperature": 0.7, "top_p": 0.9})
    for count, new_tokens, sampling in jobs:
        task, prompts, _ = chats(count)
        settings = {"max_new_tokens": new_tokens, "do_sample": bool(sampling), "top_k": None, **sampling}
        calls = {
            "patchkit": partial(pk.predict, model, task, new_tokens=new_tokens, progress=False, **sampling),
            "generate": partial(given_kernels, model, partial(model.generate, **prompts, **settings)),
        }
        seconds, _ = race(calls, runs=3 if count > 10 else 9)
        name = f"{count} chats × {new_tokens} tokens{', sampled' * bool(sampling)}"
        row(name, seconds["patchkit"], seconds["patchkit"] / seconds["generate"])


def operations(model):
    """What a GPU would wait for."""
    task, prompts, _ = chats(2)
    vector = torch.ones(model.config.hidden_size)
    patcher = pk.SingleLayer("resid_pre", layers=[6, 12, 18, 24], value=pk.Steer(vector, [0.25, 0.5]))

    def counts(new_tokens):
        score = pk.TextScore(length, new_tokens=new_tokens)
        own = partial(pk.patch_sweep, model, task, None, score, patcher, progress=False)
        own()
        return torch.tensor(
            [*map(count_operations, [own, steering_rivals(model, prompts, patcher, new_tokens)["together"]])]
        )

    header("tensor operations for each new token", "patchkit", "one `generate` for all cells")
    row("8 cells", *((counts(8) - counts(4)) // 4).tolist())


if __name__ == "__main__":
    sections = {section.__name__: section for section in (steering, predicting, operations)}
    chat_model = pk.load(CHAT_MODEL)
    for name in sys.argv[1:] or sections:
        sections[name](chat_model)
