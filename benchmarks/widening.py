"""What float32 arithmetic on bfloat16 weights costs: in Python's own time, and in one product."""

from functools import partial

import torch
from common import GPT2, HEADS, LD, STR, header, ioi, race, row, sums, sweep, thin_llama
from transformers import AutoTokenizer

import patchkit as pk
from patchkit.runtime.kernels import linear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sweeps():
    """A float32 copy makes the same passes, where bfloat16 would add those of its check."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 32, "num_key_value_heads": 2}
    half, full = (thin_llama(dtype, **sizes).to(DEVICE) for dtype in (torch.bfloat16, torch.float32))
    options = {"tokenizer": AutoTokenizer.from_pretrained(GPT2), "precision": "float32"}
    jobs = {"last-token MLP, one prompt": (sums(1), pk.SingleLayer("mlp_out")), "heads, 1 × 14": (ioi(1), HEADS)}
    header("thin Llama", "float32 copy, s", "widened, s", "ratio")
    for name, (task, patcher) in jobs.items():
        calls = {model: partial(sweep, model, task, STR, LD, patcher, **options) for model in (full, half)}
        race(calls, runs=1)
        seconds, _ = race(calls, runs=7)
        row(name, seconds[full], seconds[half], seconds[half] / seconds[full])


def products():
    """On a GPU the widened product is split, if that is timed as faster."""
    width = 4096 if DEVICE == "cuda" else 512
    weight = torch.randn(width * 7 // 2, width, device=DEVICE).bfloat16()
    header(f"rows of {width}", "widened, against bfloat16", "against a float32 copy", "error")
    for count in 16, 256, width:
        rows = torch.randn(count, width, device=DEVICE)
        pairs = {"half": (rows.bfloat16(), weight), "full": (rows, weight.float()), "widened": (rows, weight)}
        calls = {name: lambda pair=pair: linear(*pair, None)[0].cpu() for name, pair in pairs.items()}
        race(calls, runs=1)
        seconds, first_row = race(calls)
        exact = (weight.double() @ rows[0].double()).cpu()
        error = float((first_row["widened"] - exact).norm() / exact.norm())
        row(count, seconds["widened"] / seconds["half"], seconds["widened"] / seconds["full"], error)


if __name__ == "__main__":
    sweeps()
    products()
