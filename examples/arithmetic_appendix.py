"""Appendix C of Zhang and Nanda: noise against token replacement on arithmetic, under three metrics."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

import patchkit as pk

OPERATORS = {"+": "addition", "−": "subtraction", "×": "multiplication"}
METRICS = {"logit difference": pk.LogitDifference(), "probability": pk.Probability(), "Stolfo": pk.StolfoRelative()}
# The STR / GN peaks on GPT-J, all at layer 19, read by eye from the paper's Figures 6 to 8.
PAPER = {
    "+": ("0.285 / 0.165", "0.021 / 0.008", "7,500 / –"),
    "−": ("0.325 / 0.11", "0.029 / 0.0095", "2,400 / –"),
    "×": ("0.135 / 0.135", "0.012 / 0.0125", "15 (29 at layer 27) / –"),
}


def reproduce(model, n, seed=0, std=None, **options):
    """A `Comparison` for each operator."""
    corruptions = {"STR": pk.SymmetricTokenReplacement(), "GN": pk.GaussianNoise(std=std)}
    tasks = {op: pk.tasks.arithmetic(op, n, seed=seed) for op in OPERATORS}
    # One draw, as in the paper, however few the prompts.
    return {op: pk.compare(model, tasks[op], corruptions, METRICS, draws=1, seed=seed, **options) for op in OPERATORS}


def draw(comparisons):
    figure, grid = plt.subplots(3, 3, figsize=(12, 9), layout="constrained")
    for axes, (op, comparison) in zip(grid, comparisons.items(), strict=True):
        comparison.plot(axes)
        axes[0].set_ylabel(f"effect on {OPERATORS[op]}")
    figure.suptitle(f"MLP output at the last token of {comparison['STR', 'Stolfo'].info['model']}")
    return figure


def table(comparisons, *, with_paper):
    rows = [["operator", "kept", "noise std", "metric", "STR peak", "layer", "GN peak", "layer", "STR / GN"]]
    rows[0] += ["paper, layer 19"] * with_paper
    for op, comparison in comparisons.items():
        for metric, published in zip(METRICS, PAPER[op], strict=True):
            info = comparison["GN", metric].info
            (here, high), (there, low) = (comparison[c, metric].top(1).popitem() for c in ("STR", "GN"))
            kept = f"{info['examples_kept']} of {info['examples_drawn']}"
            peaks = [number(high), str(here), number(low), str(there), number(high / low)]
            rows.append([op, kept, number(info["noise_std"]), metric, *peaks, *[published] * with_paper])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M", help="the paper's is EleutherAI/gpt-j-6b")
    parser.add_argument("--n", type=int, default=80, help="prompts drawn per operator; the paper draws 200")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"], help="of the weights")
    parser.add_argument("--seed", type=int, default=0, help="seeds the prompts and the noise")
    parser.add_argument("--std", type=float, help="the noise, in place of three times that of the embeddings")
    parser.add_argument("--out", type=Path, default="results", help="the folder for the figure, table and results")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        model = pk.load(options.model, dtype=options.dtype)
        comparisons = reproduce(model, options.n, options.seed, options.std)
    except pk.PatchkitError as error:
        parser.exit(1, f"{error}\n")
    for op, comparison in comparisons.items():
        comparison.save(options.out / f"{OPERATORS[op]}.safetensors")
    text = table(comparisons, with_paper=model.config.model_type == "gptj")
    (options.out / "arithmetic.md").write_text(text + "\n", encoding="utf-8")
    draw(comparisons).savefig(options.out / "arithmetic.png", dpi=100)
    print(f"{text}\n\nThe figure is {options.out / 'arithmetic.png'}")
    for op, comparison in comparisons.items():
        for corruption, metric in comparison:
            for warning in comparison[corruption, metric].warnings:
                print(f"Warning for {op}, {metric} under {corruption}: {warning}")


if __name__ == "__main__":
    main()
