"""Known reasons why methods disagree, each named only where the data shows it."""

from collections.abc import Iterator

import numpy as np

from patchkit.display import number
from patchkit.results.result import Result
from patchkit.results.words.titles import is_loss


def tiny_denominators(result: Result) -> Iterator[str]:
    """A metric that divides example by example, and whose peak a few examples carry."""
    info, baselines = result.info, result.baselines
    if result.denominator is not None or info.get("pooled") or len(result.numerator) < 5:
        return
    sizes = np.abs(result._effects.per_example(result._effects.peak).ravel())
    carriers = np.argsort(-sizes)[: -(-len(sizes) // 10)]
    share = sizes[carriers].sum() / max(sizes.sum(), 1e-300)
    # Dividing is what lets an example's value run far past 1 where its denominator is small.
    if share < 0.5 or sizes.max() < 5:
        return
    gap = np.abs(baselines["clean_logit_diff"] - baselines["corrupted_logit_diff"])
    suspects = {
        "probability": ("corrupted P(answer)", np.exp(baselines["corrupted_logprob"])),
        "gap": ("logit gap", gap),
    }
    divides_by = info["metric_traits"]["divides_by"]
    for name, values in (suspect for divisor, suspect in suspects.items() if divides_by in (divisor, "unknown")):
        theirs, typical = np.median(values[carriers]), np.median(values)
        if theirs < typical / 3 or (theirs < 0.01 and divides_by == "probability"):
            yield (
                f"{info['labels']['metric']} blows up under {info['labels']['corruption']} through tiny denominators: "
                f"{len(carriers)} of {len(sizes)} examples carry {share:.0%} of its peak, and their {name} is "
                f"{number(theirs)}, against a median of {number(typical)}."
            )
            return


def unseen_harm(result: Result, places: str, needed: float) -> Iterator[str]:
    """Probability cannot fall below zero, or under noising rise above one."""
    info = result.info
    if not info["metric_traits"]["is_probability"]:
        return
    denoising = not is_loss(info)
    start = info["corrupted_probability" if denoising else "clean_probability"]
    # Being found would take at least half of all the room there is.
    if (start if denoising else 1 - start) < 2 * needed:
        yield (
            f"{info['labels']['metric']} under {info['labels']['corruption']} cannot show the harm of {places}: "
            f"P(answer) starts at {number(start)}, so near {'zero' if denoising else 'one'} that it can hardly "
            f"move the {number(needed)} that being found takes."
        )
