"""Whether a finding survives the method: the summary of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from patchkit.coords import CellIndices, CellKey, cell_keys, cell_name
from patchkit.display import (
    DisplayBlock,
    Displayed,
    MethodLabels,
    TextTable,
    distinct,
    listed,
    merged_warnings,
    method_name,
    number,
)
from patchkit.results.disagreement import Disagreement, tiny_denominators, unseen_harm
from patchkit.results.result import Result
from patchkit.results.statistics import check_level, cosine, ratio_interval
from patchkit.results.warning_rules import on_other_scales, weak_corruption

_MOST_LISTED = 12
_MOST_ROWS = 30


class Peak(NamedTuple):
    """A method's largest effect, or the ratio of two such."""

    value: float
    interval: tuple[float, float] | None
    place: CellKey | None = None


class Summary(Displayed):
    """What `Comparison.summary` returns. It prints as tables and sentences, and holds the same as data.

    A method is a (corruption, metric) pair of labels, and a place is a key of `Result.top`.

    Attributes:
        common: The places that every method finds, with one sign.
        disputed: For each other place that is found, the methods that find it.
        beyond_noise: The disputed places on which the methods differ by more than sampling noise.
        sign_changes: Those of `beyond_noise` that help under one method and harm under another.
        agreement: For each pair of methods, the cosine similarity of their effects, which idle cells hardly move.
        peaks: Each method's largest effect, positive or negative.
        ratios: For each (metric, corruption, earlier corruption), the ratio of their peaks' sizes. Where an
            ablation's share stands beside a corruption's, that is the ratio in logits, or is left out.
        causes: Sentences on what the data shows to be behind a disagreement.
    """

    def __init__(self, results: Mapping[MethodLabels, Result], sd: float | None, level: float) -> None:
        check_level(level)
        self._results = results
        self._level = level
        coords = next(iter(results.values()))._labels
        self._coords = coords
        self._sampled = all(len(result.numerator) > 1 for result in results.values())
        cells = Disagreement(results, sd, level)
        self._cells = cells
        self._signs = {method: findings.signs for method, findings in cells.findings.items()}
        self.common = cell_keys(coords, cells.common)
        self.disputed = dict(zip(cell_keys(coords, cells.disputed), map(self._finders, cells.disputed), strict=True))
        self.beyond_noise = cell_keys(coords, cells.disputed[cells.beyond_noise])
        self.sign_changes = cell_keys(coords, cells.disputed[cells.beyond_noise & cells.opposed])
        self.agreement = {
            (a, b): cosine(results[a].effect.ravel(), results[b].effect.ravel()) for a, b in cells.pairings
        }
        self.peaks = {method: self._peak(result) for method, result in results.items()}
        alike = [(a, b) for a, b in cells.pairings if a[1] == b[1]]
        self._on_other_scales = [(a, b) for a, b in alike if on_other_scales([results[a].info, results[b].info])]
        self.ratios = {
            (a[1], b[0], a[0]): self._ratio(a, b)
            for a, b in alike
            if (a, b) not in self._on_other_scales or results[a].info["metric_traits"]["divides_by"] == "mean gap"
        }
        self.causes = distinct(self._causes())

    def _finders(self, cell: int) -> list[MethodLabels]:
        return [method for method, signs in self._signs.items() if signs[cell]]

    def _peak(self, result: Result) -> Peak:
        effects = result._effects
        (cell,) = effects.peak
        interval = tuple(effects.interval(self._level, effects.peak).ravel().tolist()) if effects.count > 1 else None
        return Peak(float(effects.values[cell]), interval, cell_keys(self._coords, effects.peak)[0])

    def _ratio(self, earlier: MethodLabels, later: MethodLabels) -> Peak:
        """The size of the later method's peak over that of the earlier one."""
        sides = self._results[earlier]._effects, self._results[later]._effects
        in_logits = (earlier, later) in self._on_other_scales
        peaks = (side.parts(side.peak)[0] if in_logits else side.estimate(side.peak) for side in sides)
        below, above = self._cells.pairings[earlier, later].join(*map(abs, peaks))
        with np.errstate(divide="ignore", invalid="ignore"):
            value = float(above.value[0] / below.value[0])
        if not self._sampled:
            return Peak(value, None)
        is_unbounded = not in_logits and np.isinf([side.interval(self._level, side.peak) for side in sides]).any()
        if is_unbounded or not below.value[0]:
            return Peak(value, (0.0, np.inf))
        low, high = ratio_interval(above, below, self._level).ravel().tolist()
        return Peak(value, (max(low, 0.0), high))

    def _causes(self) -> Iterator[str]:
        for result in self._results.values():
            yield from weak_corruption(result.baselines, result.info)
        for method, result in self._results.items():
            yield from tiny_denominators(result)
            rivals = [signs for other, signs in self._signs.items() if other[0] == method[0]]
            hidden = np.flatnonzero((np.min(rivals, axis=0) < 0) & (self._signs[method] == 0))
            if len(hidden):
                yield from unseen_harm(result, self._names(hidden), self._cells.findings[method].least_harm)

    def _names(self, cells: CellIndices) -> str:
        more = f" and {len(cells) - _MOST_LISTED:,} more" if len(cells) > _MOST_LISTED else ""
        return ", ".join(cell_name(self._coords, cell) for cell in cells[:_MOST_LISTED]) + more

    def _who(self, methods: Sequence[MethodLabels]) -> str:
        """Name some methods by what they share, where that is all of a corruption or of a metric."""
        if len(methods) == len(self._results):
            return "by every method, but on opposite sides of the mean"
        for axis in (0, 1):
            labels = distinct(method[axis] for method in methods)
            if set(methods) == {method for method in self._results if method[axis] in labels}:
                return f"only {'under' if axis == 0 else 'by'} {listed(labels)}"
        missing = [method for method in self._results if method not in methods]
        if len(missing) < len(methods):
            return f"by all but {listed([*map(method_name, missing)])}"
        return f"only by {listed([*map(method_name, methods)])}"

    def _sentences(self) -> Iterator[str]:
        cells = self._cells
        real = cells.beyond_noise
        opposed = cells.opposed
        if self.sign_changes:
            yield f"The sign depends on the method for {self._names(cells.disputed[real & opposed])}."
        if self.common:
            yield f"Every method finds {self._names(cells.common)}."
        else:
            yield f"No component {next(iter(cells.findings.values())).criterion} under every method."
        by_finders: dict[tuple[MethodLabels, ...], list[int]] = {}
        for cell in cells.disputed[real & ~opposed]:
            by_finders.setdefault(tuple(self._finders(cell)), []).append(cell)
        for finders, theirs in by_finders.items():
            yield f"Found {self._who(finders)}: {self._names(np.array(theirs))}."
        if self.beyond_noise:
            yield "These disagreements are larger than sampling noise."
        if not self.disputed:
            yield "There is no disagreement about which components are found."
        elif not self._sampled:
            yield "With one example, sampling noise cannot be judged."
        for how, chosen in ("with opposite signs", ~real & opposed), ("by some methods", ~real & ~opposed):
            if chosen.any():
                noise = ", with differences that sampling noise could explain" if self._sampled else ""
                yield f"Found {how}{noise}: {self._names(cells.disputed[chosen])}."
        yield from dict.fromkeys(caveat for findings in cells.findings.values() for caveat in findings.caveats)
        if not all(pairing.paired for pairing in cells.pairings.values()):
            pooled = any(result.info.get("pooled") for result in self._results.values())
            which = "Pooled results" if pooled else "Results on different examples"
            yield f"{which} are compared as independent samples."
        if self._on_other_scales:
            yield (
                "An ablation is measured against chance and a corruption against its corrupted run, so their peaks "
                "are on different scales. Findings are compared as shares of each peak, and any ratio is in logits."
            )

    def _blocks(self) -> Sequence[DisplayBlock]:
        keys = {method: chr(ord("A") + index) for index, method in enumerate(self._results)}
        interval = f"{self._level * 100:g}% interval"
        peaks = []
        for method, result in self._results.items():
            size, place = result._peak_in_words()
            peaks.append([keys[method], *method, size, _interval(self.peaks[method]), place])
        warnings = {method_name(method): result.warnings for method, result in self._results.items()}
        blocks: list[DisplayBlock] = [
            *self._sentences(),
            *self._similarity(keys),
            *(cause for cause in self.causes if not any(cause in own for own in warnings.values())),
            *merged_warnings(warnings),
            TextTable(["", "corruption", "metric", "peak", interval, "at"], peaks),
        ]
        if self.ratios:
            rows = [
                [metric, f"{a} / {b}", number(ratio.value), _interval(ratio)]
                for (metric, a, b), ratio in self.ratios.items()
            ]
            blocks.append(TextTable(["metric", "peaks", "ratio", interval], rows))
        if self.common or self.disputed:
            blocks.append(TextTable(["found", *keys.values(), "disagreement"], self._found_rows()))
        if self.agreement:
            both = {**self.agreement, **{(b, a): value for (a, b), value in self.agreement.items()}}
            rows = [[keys[a], *(f"{both[a, b]:.2f}" if a != b else "" for b in keys)] for a in keys]
            blocks.append(TextTable(["cosine similarity", *keys.values()], rows))
        return blocks

    def _similarity(self, keys: Mapping[MethodLabels, str]) -> Iterator[str]:
        known = {pair: value for pair, value in self.agreement.items() if not np.isnan(value)}
        if known:
            a, b = min(known, key=known.__getitem__)
            low = f"{known[a, b]:.2f}"
            high = f"{max(known.values()):.2f}"
            extent = high if low == high else f"between {low} ({keys[a]} and {keys[b]} below) and {high}"
            yield f"The cosine similarity of the methods' effects is {extent}."

    def _found_rows(self) -> list[list[str]]:
        cells = self._cells
        otherwise = "within noise" if self._sampled else "untested"
        verdicts = ["none"] * len(cells.common) + ["beyond noise" if real else otherwise for real in cells.beyond_noise]
        rows = []
        for cell, verdict in zip([*cells.common, *cells.disputed][:_MOST_ROWS], verdicts, strict=False):
            marks = [
                ("·", "+", "−")[int(signs[cell])] + ("" if self._results[method].exact.flat[cell] else " (est.)")
                for method, signs in self._signs.items()
            ]
            rows.append([cell_name(self._coords, cell), *marks, verdict])
        if len(verdicts) > _MOST_ROWS:
            rows.append([f"{len(verdicts) - _MOST_ROWS} more", *[""] * (len(self._signs) + 1)])
        return rows


def _interval(peak: Peak) -> str:
    return " to ".join(map(number, peak.interval or ()))
