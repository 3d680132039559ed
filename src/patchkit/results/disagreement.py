"""Where the methods of a comparison find different cells, and whether sampling noise explains it."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
from jaxtyping import Bool, Float

from patchkit.display import MethodLabels
from patchkit.results.effects import CellIndices
from patchkit.results.findings import Findings, find
from patchkit.results.record import pairing
from patchkit.results.result import Result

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
        self.pairings = {(a, b): pairing(results[a], results[b]) for a, b in combinations(results, 2)}
        signs = np.array([findings.signs for findings in self.findings.values()])
        strength = sum(np.abs(findings.scores) for findings in self.findings.values())
        strongest_first = np.argsort(-strength, kind="stable")
        found = strongest_first[np.any(signs[:, strongest_first], axis=0)]
        agreed = (signs[:, found] == signs[0, found]).all(0)
        self.common, self.disputed = found[agreed], found[~agreed]
        self.beyond_noise: CellMask = np.zeros(len(self.disputed), dtype=bool)
        for a, b in self.pairings:
            self.beyond_noise |= self._differ(a, b)
        directions = np.array([self._directions(findings) for findings in self.findings.values()])
        self.opposed: CellMask = (directions.max(0) > 0) & (directions.min(0) < 0)

    def _directions(self, findings: Findings) -> Float[np.ndarray, " cell"]:
        """The sign of each disputed cell that is found, or too small for that but clearly not zero."""
        effects = findings.effects
        known = (findings.signs[self.disputed] != 0) | effects.in_chunks(findings.clearly_not_zero, self.disputed)
        return known * np.sign(effects.values[self.disputed])

    def _differ(self, a: MethodLabels, b: MethodLabels) -> CellMask:
        """Test two methods' scores, allowing for every cell and pair that could have been disputed."""
        first, second = self.findings[a], self.findings[b]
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
