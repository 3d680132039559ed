"""Known reasons why methods disagree, each named only where the data shows it."""

from collections.abc import Iterator

import numpy as np

from patchkit.results.display import number
from patchkit.results.result import Result


def weak_corruption(result: Result) -> Iterator[str]:
    info = result.info
    clean, corrupted = info["clean_probability"], info["corrupted_probability"]
    gap = None if info["clean_logit_diff"] is None else info["clean_logit_diff"] - info["corrupted_logit_diff"]
    if corrupted > 0.8 * clean and (gap is None or gap < 0.5):
        yield (
            f"{info['labels']['corruption']} hardly moves the answer: P(answer) is {number(clean)} clean and "
            f"{number(corrupted)} corrupted, so there is little for a patch to restore."
        )


def tiny_denominators(result: Result) -> Iterator[str]:
    """A metric that divides example by example, and whose peak a few examples carry."""
    info, baselines = result.info, result.baselines
    if result.denominator is not None or len(result.numerator) < 5:
        return
    sizes = np.abs(result.per_example.reshape(len(result.numerator), -1)[:, result._by_size[0]])
    carriers = np.argsort(-sizes)[: -(-len(sizes) // 10)]
    share = sizes[carriers].sum() / max(sizes.sum(), 1e-300)
    # Dividing is what lets an example's value run far past 1 where its denominator is small.
    if share < 0.5 or sizes.max() < 5:
        return
    gap = np.abs(baselines["clean_logit_diff"] - baselines["corrupted_logit_diff"])
    suspects = {"corrupted P(answer)": np.exp(baselines["corrupted_logprob"]), "logit gap": gap}
    if info["metric"].startswith(("LogitDifference(", "KLDivergence(", "Probability(")):
        suspects = {"logit gap": gap} if "'example'" in info["metric"] else {}
    for name, values in suspects.items():
        theirs, typical = np.median(values[carriers]), np.median(values)
        if theirs < typical / 3 or (theirs < 0.01 and info["metric"].startswith("StolfoRelative(")):
            yield (
                f"{info['labels']['metric']} blows up under {info['labels']['corruption']} through tiny denominators: "
                f"{len(carriers)} of {len(sizes)} examples carry {share:.0%} of its peak, and their {name} is "
                f"{number(theirs)}, against a median of {number(typical)}."
            )
            return


def unseen_harm(result: Result, places: str, sd: float) -> Iterator[str]:
    """Probability cannot fall below zero, or under noising rise above one."""
    info = result.info
    if not info["metric"].startswith("Probability("):
        return
    denoising = info["direction"] == "denoise"
    start = info["corrupted_probability" if denoising else "clean_probability"]
    needed = sd * result.effect.std() - result.effect.mean()
    # Being found would take at least half of all the room there is.
    if (start if denoising else 1 - start) < 2 * needed:
        yield (
            f"{info['labels']['metric']} under {info['labels']['corruption']} cannot show the harm of {places}: "
            f"P(answer) starts at {number(start)}, so near {'zero' if denoising else 'one'} that it can hardly "
            f"move the {number(needed)} that being found takes."
        )
