"""patchkit beside TransformerLens and hand-tuned nnsight, on GPT-2 small. Needs the `benchmarks` extra."""

import argparse
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from common import GPT2, LD, NAME_MOVERS, STR, cities, header, ioi, race, row, sums, sweep, timed, warm
from rivals import Tokens, TunedNnsight, share_matrix_kernel, transformer_lens, transformer_lens_paths
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

import patchkit as pk

LAYERS, HEADS, WIDTH = 12, 12, 768


def needed_flops(tokens, site):
    """The matrix products that an exact sweep cannot leave out. A block is 4 w² of attention and 8 w² of MLP."""
    total = 0
    length = tokens.clean.shape[1]

    def run(blocks, positions):
        return 12 * blocks * positions - 10 * (positions - 1) * (blocks > 0)  # the last needs only keys and values

    for clean, corrupted in zip(tokens.clean, tokens.corrupted, strict=True):
        changed = (clean != corrupted).nonzero()[:, 0].tolist()
        suffix = length - changed[0]
        total += run(LAYERS, length) + run(LAYERS, suffix)
        for layer in range(LAYERS):
            if site == "mlp_out":
                total += run(LAYERS - layer - 1, 1)
            elif site == "head":
                total += HEADS * (run(LAYERS - layer, suffix) - 3 * suffix * (layer < LAYERS - 1))
            else:
                total += sum(
                    run(LAYERS - layer, length - at) for at in (range(changed[0], length) if layer else changed)
                )
    return 2 * total * WIDTH**2


def multiply_rates():
    """The best FLOP/s of torch's default product and of oneDNN's, at an MLP's shape."""
    x, weight = torch.randn(1024, WIDTH), torch.randn(4 * WIDTH, WIDTH)
    kernels = (lambda: x @ weight.T, lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    return [2 * x.numel() * len(weight) / min(timed(kernel)[0] for _ in range(30)) for kernel in kernels]


def check(values):
    error = max(float(np.abs(value - values["patchkit"]).max()) for value in values.values())
    assert error < 1e-3, f"the values differ by {error}"
    return error


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    share_matrix_kernel()
    model, tokenizer, tuned = warm(GPT2), AutoTokenizer.from_pretrained(GPT2), TunedNnsight(pk.load(GPT2))
    lens = TransformerBridge.boot_transformers(GPT2, device="cpu", dtype=torch.float32)
    sweeps = {
        "last-token MLP, 64 × 16 tokens": (sums(), "mlp_out", "last"),
        "heads, 8 × 14": (ioi(), "head", "all"),
        "residual by position, 8 × 14": (cities(), "resid_pre", "each"),
        "last-token MLP, one prompt": (ioi(1), "mlp_out", "last"),
    }
    rates, gains = multiply_rates(), []
    print(f"Matrix products: {rates[0] / 1e9:.0f} GFLOP/s by default, {rates[1] / 1e9:.0f} with oneDNN")
    header("sweep", "patchkit, s", "TransformerLens", "tuned nnsight", "share of peak", "largest gap")
    for name, (task, site, at) in sweeps.items():
        tokens = Tokens.of(task, tokenizer)
        ours = partial(lambda *arguments: sweep(*arguments).effect, model, task, STR, LD, pk.SingleLayer(site, at))
        calls = {"patchkit": ours, "lens": partial(transformer_lens, lens, tokens, site)}
        seconds, values = race({**calls, "nnsight": partial(tuned, tokens, site)}, runs)
        gains.append([seconds[peer] / seconds["patchkit"] for peer in ("lens", "nnsight")])
        peers = [f"{seconds[peer]:.3g} s, {seconds[peer] / seconds['patchkit']:.1f}×" for peer in ("lens", "nnsight")]
        share = needed_flops(tokens, site) / seconds["patchkit"] / max(rates)
        row(name, seconds["patchkit"], *peers, f"{share:.0%}", check(values))
    means = [geometric_mean(column) for column in zip(*gains[:3], strict=True)]
    print("\nGeometric means of the first three: {:.1f}× and {:.1f}×".format(*means))

    header("paths, 8 × 14", "patchkit, s", "TransformerLens", "largest gap")
    for name, heads in ("to the logits", []), ("to three queries", NAME_MOVERS):
        receivers = [("q", *head) for head in heads] or "logits"
        calls = {
            "patchkit": lambda r=receivers: pk.path_sweep(model, ioi(), STR, LD, receivers=r, progress=False).effect,
            "lens": partial(transformer_lens_paths, lens, Tokens.of(ioi(), tokenizer), heads),
        }
        seconds, values = race(calls, runs)
        row(
            name,
            seconds["patchkit"],
            f"{seconds['lens']:.3g} s, {seconds['lens'] / seconds['patchkit']:.1f}×",
            check(values),
        )


if __name__ == "__main__":
    main()
