"""Edge scores and ladders in forward passes, and the memory of a large graph. Pass section names to run only those."""

import sys
from functools import partial

import torch
from common import GPT2, LD, STR, header, peak_gib, race, row, thin_llama, timed, warm, with_kernels
from transformers import AutoTokenizer

import patchkit as pk

TOKENIZER = AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")


def deep_and_narrow():
    shape = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    return thin_llama(hidden_size=64, intermediate_size=128, **shape)


def large_graph():
    model, task = deep_and_narrow(), pk.tasks.ioi(500)
    seconds, result = timed(lambda: pk.edge_sweep(model, task, STR, LD, tokenizer=TOKENIZER, progress=False))
    result.interval()
    header("32 layers of 32 heads, width 64", "edges", "seconds", "peak GiB")
    row("integrated scores with intervals, 500 prompts", f"{result.effect.size:,}", seconds, peak_gib())


def many_edges():
    """So narrow a model leaves mostly the work that grows with the edges, which an accelerator would wait for."""
    model, task, options = deep_and_narrow(), pk.tasks.ioi(100), {"tokenizer": TOKENIZER, "progress": False}
    batch = TOKENIZER([example.prompt for example in task.show(TOKENIZER).examples], padding=True, return_tensors="pt")
    forward = torch.no_grad()(partial(model.model, **batch, use_cache=False))
    scores = partial(pk.edge_sweep, model, task, STR, LD, **options)
    scores()
    before = race({"forward": forward})[0]["forward"]
    seconds = {}
    seconds["integrated scores"], result = timed(scores)
    seconds["making the ladder"], ladder = timed(result.circuits)
    seconds["running it"], _ = timed(partial(pk.faithfulness, model, task, STR, LD, ladder, **options))
    one_pass = (before + race({"forward": forward})[0]["forward"]) / 2
    header("32 layers of 32 heads, width 64, 100 prompts", "seconds", "in forward passes without the unembedding")
    for name, own in seconds.items():
        row(name, own, own / one_pass)


def passes():
    model, task = warm(GPT2), pk.tasks.ioi(64)
    batch = TOKENIZER([example.prompt for example in task.show(TOKENIZER).examples], padding=True, return_tensors="pt")

    @torch.no_grad()
    def forward(**options):
        with with_kernels(model):
            return model(**batch, use_cache=False, **options)

    scores = partial(pk.edge_sweep, model, task, STR, LD, progress=False)
    calls = {
        "integrated scores": scores,
        "attribution scores": partial(scores, method="attribution"),
        "a ladder of ten circuits": partial(pk.faithfulness, model, task, STR, LD, scores().circuits(), progress=False),
    }
    seconds, _ = race({"whole": forward, "lean": partial(forward, logits_to_keep=1), **calls})
    header("GPT-2, 64 IOI prompts", "seconds", "in batched forward passes", "in those with one token's logits")
    for name in calls:
        row(name, seconds[name], seconds[name] / seconds["whole"], seconds[name] / seconds["lean"])


if __name__ == "__main__":
    for section in sys.argv[1:] or ["large_graph", "many_edges", "passes"]:
        globals()[section]()
