"""How often 95% intervals cover the truth, on small samples of a real sweep's examples."""

import argparse
from dataclasses import replace

import numpy as np
from common import GN, LD, STR

import patchkit as pk

SIZES = (4, 8, 20, 100)
CORRUPTIONS = {"STR": STR, "GN": GN}
METRICS = {"LD": LD, "P": pk.Probability(), "KL": pk.KLDivergence(), "Stolfo": pk.StolfoRelative()}


def coverage(population, size, trials, rng):
    """The share of intervals that hold the population's effect: of all cells, of large ones; and the unbounded."""
    truth = population.effect
    population = replace(population, info=population.info | {"copies": []})  # every draw is an example of its own
    large = np.abs(truth) >= np.abs(truth).max() / 10
    intervals = []
    for drawn in rng.integers(len(population.numerator), size=(trials, size)):
        denominator = None if population.denominator is None else population.denominator[drawn]
        intervals.append(replace(population, numerator=population.numerator[drawn], denominator=denominator).interval())
    low, high = np.stack(intervals, axis=1)
    covered = (low <= truth) & (truth <= high)
    return covered.mean(), covered[:, large].mean(), np.isinf(high).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub")
    parser.add_argument("--task", default="ioi", choices=["ioi", "greater_than"], help="the prompts")
    parser.add_argument("--sites", nargs="+", default=["attn_out", "head"], help="patched at the last token")
    parser.add_argument("--n", type=int, default=500, help="examples in the population")
    parser.add_argument("--trials", type=int, default=2000, help="samples of each size")
    options = parser.parse_args()
    model, task = pk.load(options.model), getattr(pk.tasks, options.task)(options.n)
    rng = np.random.default_rng(0)
    print("Coverage of all cells / of cells over a tenth of the peak, in percent\n")
    print("| site | corruption | metric |", " | ".join(f"{size} examples" for size in SIZES), "|")
    print("|---" * (3 + len(SIZES)) + "|")
    for site in options.sites:
        comparison = pk.compare(model, task, CORRUPTIONS, METRICS, pk.SingleLayer(site), draws=1, progress=False)
        for method in comparison:
            shares = (100 * np.array(coverage(comparison[method], size, options.trials, rng)) for size in SIZES)
            cells = [
                f"{every:.1f} / {large:.1f}" + (f" ({unbounded:.0f} unbounded)" if unbounded >= 0.5 else "")
                for every, large, unbounded in shares
            ]
            print("|", " | ".join([site, *method, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
