"""Where the methods of a comparison find different cells, and what explains that: noise, or a known cause."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from math import ceil
from typing import cast

import numpy as np
from jaxtyping import Bool, Float

from patchkit.coords import CellIndices
from patchkit.display import MethodLabels, number
from patchkit.results.findings import Findings, find
from patchkit.results.result import Result
from patchkit.results.words.titles import is_loss

CellMask = Bool[np.ndarray, " cell"]


class Disagreement:
    """The cells that any method finds, strongest first.

    Attributes:
        common: The cells that every method finds, with one sign.
        disputed: The others.
        beyond_noise: For each disputed cell, whether two methods differ on it by more than sampling noise.
        opposed: For each disputed cell, whether it helps under one method and harms under another.
    """

    def __init__(self, results: Mapping[MethodLabels, Result], sd: float | None, level: float) -> None:
        self._level = level
        self.findings = {method: find(result._effects, sd, level) for method, result in results.items()}
        self.pairings = {(a, b): results[a]._paired_with(results[b]) for a, b in combinations(results, 2)}
        found = np.flatnonzero(np.any([findings.signs for findings in self.findings.values()], axis=0))
        strength = np.abs([findings.scores[found] for findings in self.findings.values()]).sum(0)
        found = found[np.argsort(-strength, kind="stable")]
        signs = np.array([findings.signs[found] for findings in self.findings.values()])
        agreed = (signs == signs[0]).all(0)
        self.common = found[agreed]
        self.disputed = found[~agreed]
        self.beyond_noise: CellMask = np.zeros(len(self.disputed), dtype=bool)
        for a, b in self.pairings:
            self.beyond_noise |= self._differ(a, b)
        directions = np.array([self._directions(findings) for findings in self.findings.values()])
        self.opposed: CellMask = (directions.max(0) > 0) & (directions.min(0) < 0)

    def _directions(self, findings: Findings) -> Float[np.ndarray, " cell"]:
        """The sign of each disputed cell that is found, or too small for that but clearly not zero."""
        effects = findings.effects
        known = (findings.signs[self.disputed] != 0) | effects.in_chunks(findings.clearly_not_zero, self.disputed)
        return np.where(known, np.sign(effects.values[self.disputed]), 0)

    def _differ(self, a: MethodLabels, b: MethodLabels) -> CellMask:
        """Test two methods' scores, allowing for every cell and pair that could have been disputed."""
        first = self.findings[a]
        second = self.findings[b]
        if not (self._has_scale(first) and self._has_scale(second)):
            return np.zeros(len(self.disputed), dtype=bool)
        tests = len(first.scores) * len(self.pairings)

        def test(cells: CellIndices) -> CellMask:
            ours, theirs = self.pairings[a, b].join(first.estimate(cells), second.estimate(cells))
            difference = ours - theirs
            # A method that misses a cell although it scores it higher is only the noisier of the two.
            expected_sign = np.sign(first.signs[cells] - second.signs[cells])
            return expected_sign * difference.value > difference.margin(self._level, tests)

        return max(first.effects, second.effects, key=lambda effects: effects.count).in_chunks(test, self.disputed)

    def _has_scale(self, findings: Findings) -> bool:
        """Scores are relative to the largest effects, and mean nothing if even the peak may be zero."""
        effects = findings.effects
        if effects.count < 2:
            return False
        low, high = effects.interval(self._level, effects.peak).ravel()
        return low > 0 or high < 0


def tiny_denominators(result: Result) -> Iterator[str]:
    """A metric that divides example by example, and whose peak a few examples carry."""
    info = result.info
    baselines = result.baselines
    if info["metric_traits"]["divides_by"] == "nothing":
        return
    if result.denominator is not None or info.get("pooled") or len(result.numerator) < 5:
        return
    sizes = np.abs(result._effects.per_example(result._effects.peak).ravel())
    carriers = np.argsort(-sizes)[: ceil(len(sizes) / 10)]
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
        theirs = np.median(values[carriers])
        typical = np.median(values)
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
    start = cast(float, info["corrupted_probability" if denoising else "clean_probability"])
    # Being found would take at least half of all the room there is.
    if (start if denoising else 1 - start) < 2 * needed:
        yield (
            f"{info['labels']['metric']} under {info['labels']['corruption']} cannot show the harm of {places}: "
            f"P(answer) starts at {number(start)}, so near {'zero' if denoising else 'one'} that it can hardly "
            f"move the {number(needed)} that being found takes."
        )
