"""The time to turn prompts into a task's tokens, beside the tokenizer's own calls. No model runs."""

from functools import partial

from common import header, race, row
from transformers import AutoTokenizer

import patchkit as pk


def asked(number):
    return [{"role": "user", "content": f"What follows {number} when one counts?"}]


def calls(tokenizer, size):
    """For each kind of task, how to make it and what the tokenizer alone does with its prompts."""
    numbers = range(1000, 1000 + size)
    chats = [asked(number) for number in numbers]
    others = [asked(number + 5000) for number in numbers]
    texts = [chat[0]["content"] for chat in chats]
    rows = [{"number": number, "next": number + 1} for number in numbers]
    apply = partial(tokenizer.apply_chat_template, add_generation_prompt=True)

    def pairs():
        return pk.Task(
            pk.Example(chat, number + 1, counterfactual=other, foil=number + 5001, spans={"verb": "follows"})
            for number, chat, other in zip(numbers, chats, others, strict=True)
        )

    return {
        "texts with no answer": (partial(pk.Task, texts), partial(tokenizer, texts)),
        "chats with no answer": (partial(pk.Task, chats), partial(apply, chats)),
        "pairs of chats, with answers and a span": (pairs, partial(apply, chats + others)),
        "a template of messages": (
            partial(pk.Task.from_template, asked("{number}"), "{next}", rows, key="number"),
            partial(apply, chats),
        ),
    }


def tasks(tokenizer):
    columns = {}
    for size in 2, 1000:
        for name, (make, plain) in calls(tokenizer, size).items():
            seconds, _ = race({"task": lambda make=make: make().show(tokenizer, 1), "tokenizer": plain})
            columns.setdefault(name, []).extend([seconds["task"], seconds["task"] / seconds["tokenizer"]])
    header("task", "2 prompts, s", "times the tokenizer's", "1,000 prompts, s", "times the tokenizer's")
    for name, cells in columns.items():
        row(name, *cells)


if __name__ == "__main__":
    tasks(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
