"""The other experiments of Zhang and Nanda, each beside the paper's result."""

import argparse
from pathlib import Path

import patchkit as pk

CORRUPTIONS = {"STR": pk.SymmetricTokenReplacement(), "GN": pk.GaussianNoise()}
METRICS = {"logit difference": pk.LogitDifference(), "probability": pk.Probability(), "KL": pk.KLDivergence()}
HEADS = pk.SingleLayer("head", "all")
# A minus marks a head that harms the answer.
TABLE_5 = {
    ("STR", "logit difference"): "5.5 7.9 8.6 8.10 9.9 −10.7 −11.10",
    ("STR", "probability"): "5.5 7.9 8.6 8.10 9.9 −10.7",
    ("STR", "KL"): "5.5 7.9 8.6 8.10 9.9 −10.7 −11.10",
    ("GN", "logit difference"): "3.0 5.5 7.9 8.6 8.10 9.9 −10.7 −11.10",
    ("GN", "probability"): "3.0 5.5 7.9 8.6 −0.10 −10.7 −11.10",
    ("GN", "KL"): "5.5 7.9 8.6 −0.10 −10.7 −11.10",
}
APPENDIX_E = {("STR", "probability"): "7.10 8.11 9.1", ("STR", "KL"): "6.9 7.10 8.11 9.1 −10.7"}


def heads(task, paper):
    comparison = pk.compare(pk.load("openai-community/gpt2"), task, CORRUPTIONS, METRICS, HEADS)
    print("| corruption | metric | paper | patchkit | difference, with standard deviations from the mean |")
    print("|---|---|---|---|---|")
    for method in comparison:
        result = comparison[method]
        scores = (result.effect - result.effect.mean()) / result.effect.std()
        detected = sorted(result.detected(sd=2).items())
        found = ["−" * (effect < 0) + f"{layer}.{head}" for (layer, head), effect in detected]
        published = paper.get(method, "").split()
        differences = [
            f"{'adds' if name in found else 'lacks'} {name} ({abs(scores[*map(int, name.strip('−').split('.'))]):.2f})"
            for name in sorted(set(found) ^ set(published))
        ]
        verdict = (", ".join(differences) or "none") if published else ""
        print("|", " | ".join([*method, " ".join(published), " ".join(found), verdict]), "|")
    for corruption in CORRUPTIONS:
        info = comparison[corruption, "KL"].info
        print(f"\nP(answer): {info['clean_probability']:.2f} clean, {info['corrupted_probability']:.2f} {corruption}")
    return comparison


def facts(name):
    model, task, metrics = pk.load(name), pk.tasks.facts(), {m: METRICS[m] for m in ("logit difference", "probability")}
    sweeps = {
        width: pk.compare(model, task, CORRUPTIONS, metrics, pk.SlidingWindow(width, at="subject.last"))
        for width in (1, 3, 5, 10)
    }
    print("| width | metric | GN peak / STR peak | window / summed layers, GN | the same, STR |\n|---|---|---|---|---|")
    for width, comparison in sweeps.items():
        for metric in metrics:
            ratio = comparison.summary().ratios[metric, "GN", "STR"]
            gains = [
                f"{comparison[c, metric].effect.max() / sweeps[1][c, metric].summed(width).effect.max():.2f}"
                for c in ("GN", "STR")
            ]
            shown = "{:.2f} ({:.2f} to {:.2f})".format(ratio.value, *ratio.interval)
            print("|", " | ".join([str(width), metric, shown, *gains]), "|")
    return sweeps[5]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["ioi", "greater_than", "facts"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M", help="for facts; the paper's is GPT-2 XL")
    parser.add_argument("--out", type=Path, default="results", help="the folder for the figure and the result")
    options = parser.parse_args()
    experiments = {
        "ioi": lambda: heads(pk.tasks.ioi(500), TABLE_5),
        "greater_than": lambda: heads(pk.tasks.greater_than(300), APPENDIX_E),
        "facts": lambda: facts(options.model),
    }
    outcome = experiments[options.experiment]()
    outcome.save(options.out / f"{options.experiment}.safetensors")
    outcome.plot().savefig(options.out / f"{options.experiment}.png", dpi=100)
    print(f"\n{outcome}\n\n{outcome.summary(sd=2)}")
