"""Whether a finding survives the method: the summary of a comparison."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from patchkit.results import statistics
from patchkit.results.causes import tiny_denominators, unseen_harm, weak_corruption
from patchkit.results.display import Block, Displayed, Table, number
from patchkit.results.result import Result

Method = tuple[str, str]
_MOST_LISTED = 12
_MOST_ROWS = 30


class Peak(NamedTuple):
    """A method's largest effect, or the ratio of two such."""

    value: float
    interval: tuple[float, float] | None
    place: Any = None


class Summary(Displayed):
    """What `Comparison.summary` returns. It prints as tables and sentences, and holds the same as data.

    A method is a (corruption, metric) pair of labels, and a place is a key of `Result.top`.

    Attributes:
        common: The places that every method finds, with one sign.
        disputed: For each other place that is found, the methods that find it.
        beyond_noise: The disputed places on which the methods differ by more than sampling noise.
        agreement: For each pair of methods, the rank correlation of their effects.
        peaks: Each method's largest effect, positive or negative.
        ratios: For each (metric, corruption, earlier corruption), the ratio of their peaks' sizes.
        causes: Sentences on what the data shows to be behind a disagreement.
    """

    def __init__(self, results: Mapping[Method, Result], sd: float, level: float, seed: int) -> None:
        self._results, self._level, self._sd = results, level, sd
        self._first = first = next(iter(results.values()))
        for result in results.values():
            result.detected(sd)
        self._scores = {m: statistics.standardized(r.effect.ravel()) for m, r in results.items()}
        self._signs = {m: np.sign(z) * (np.abs(z) > sd) for m, z in self._scores.items()}
        signs = np.array(list(self._signs.values()))
        found = np.flatnonzero(signs.any(0))
        found = found[np.argsort(-np.abs(list(self._scores.values())).mean(0)[found], kind="stable")]
        agreed = (signs == signs[0]).all(0)
        self._common, self._disputed = found[agreed[found]], found[~agreed[found]]
        self._sampled = len(first.numerator) > 1
        # Of each method's resamples only these are kept, since a grid of neurons is large.
        spreads, sizes = {}, {}
        self.peaks: dict[Method, Peak] = {}
        for method, result in results.items():
            cell = result._by_size[0]
            interval = None
            if self._sampled:
                resamples = statistics.resampled(*result._parts, seed)
                spreads[method] = statistics.standardized(resamples)[:, self._disputed]
                sizes[method] = np.abs(resamples).max(1)
                interval = self._bounds(resamples[:, cell])
            self.peaks[method] = Peak(float(result.effect.flat[cell]), interval, self._key(cell))
        self._real = self._test(spreads) if self._sampled else np.zeros(len(self._disputed), dtype=bool)
        self.common = [self._key(cell) for cell in self._common]
        self.disputed = {self._key(cell): self._finders(cell) for cell in self._disputed}
        self.beyond_noise = [self._key(cell) for cell in self._disputed[self._real]]
        self.agreement = {
            (a, b): statistics.rank_correlation(results[a].effect.ravel(), results[b].effect.ravel())
            for a, b in combinations(results, 2)
        }
        self.ratios = {
            (a[1], b[0], a[0]): self._ratio(b, a, sizes) for a, b in combinations(results, 2) if a[1] == b[1]
        }
        self.causes = list(self._causes())

    def _key(self, cell: int) -> Any:
        place = self._first._place(cell)
        return place if len(place) > 1 else place[0]

    def _finders(self, cell: int) -> list[Method]:
        return [method for method, signs in self._signs.items() if signs[cell]]

    def _bounds(self, resamples: np.ndarray) -> tuple[float, float]:
        low, high = statistics.bounds(resamples, self._level)
        return float(low), float(high)

    def _test(self, spreads: Mapping[Method, np.ndarray]) -> np.ndarray:
        """Paired tests of standardized effects, corrected for every cell and pair that could be disputed."""
        pairs, cells = list(combinations(self._results, 2)), self._disputed
        real = np.zeros(len(cells), dtype=bool)
        for a, b in pairs:
            critical = NormalDist().inv_cdf(1 - (1 - self._level) / 2 / len(pairs) / self._first.effect.size)
            # A small sample understates its own spread (the first term of Student's expansion).
            count = len(self._first.numerator)
            critical *= (1 + (critical**2 + 1) / 4 / (count - 1)) * np.sqrt(count / (count - 1))
            gap = np.abs(self._scores[a] - self._scores[b])[cells]
            real |= (self._signs[a] != self._signs[b])[cells] & (gap > critical * (spreads[a] - spreads[b]).std(0))
        return real

    def _ratio(self, above: Method, below: Method, sizes: Mapping[Method, np.ndarray]) -> Peak:
        with np.errstate(divide="ignore", invalid="ignore"):
            value = float(np.abs(np.divide(self.peaks[above].value, self.peaks[below].value)))
            return Peak(value, self._bounds(sizes[above] / sizes[below]) if self._sampled else None)

    def _causes(self) -> Iterator[str]:
        for result in {corruption: result for (corruption, _), result in self._results.items()}.values():
            yield from weak_corruption(result)
        for method, result in self._results.items():
            yield from tiny_denominators(result)
            rivals = [signs for other, signs in self._signs.items() if other[0] == method[0]]
            hidden = np.flatnonzero((np.min(rivals, axis=0) < 0) & (self._signs[method] == 0))
            yield from unseen_harm(result, self._names(hidden), self._sd) if len(hidden) else ()

    def _names(self, cells: Iterable[int]) -> str:
        names = [cell_name(self._first, cell) for cell in cells]
        more = f" and {len(names) - _MOST_LISTED} more" if names[_MOST_LISTED:] else ""
        return ", ".join(names[:_MOST_LISTED]) + more

    def _who(self, methods: Sequence[Method]) -> str:
        """Name some methods by what they share, where that is all of a corruption or of a metric."""
        for axis in (0, 1):
            labels = list(dict.fromkeys(method[axis] for method in methods))
            if set(methods) == {method for method in self._results if method[axis] in labels}:
                return f"only {'under' if axis == 0 else 'by'} {_listed(labels)}"
        missing = [method for method in self._results if method not in methods]
        lead, named = ("by all but", missing) if len(missing) < len(methods) else ("only by", methods)
        return f"{lead} {_listed([f'{metric} under {corruption}' for corruption, metric in named])}"

    def _findings(self) -> Iterator[str]:
        if len(self._common):
            yield f"Every method finds {self._names(self._common)}."
        else:
            yield f"No component lies {self._sd} standard deviations from the mean under every method."
        if not len(self._disputed):
            yield "There is no disagreement about which components are found."
            return
        by_finders: dict[tuple[Method, ...], list[int]] = {}
        for cell in self._disputed:
            by_finders.setdefault(tuple(self._finders(cell)), []).append(cell)
        for finders, cells in by_finders.items():
            who = (
                "by every method, but with opposite signs" if len(finders) == len(self._results) else self._who(finders)
            )
            yield f"Found {who}: {self._names(cells)}."
        if not self._sampled:
            yield "With one example, sampling noise cannot be judged."
        for real, verdict in (True, "larger than"), (False, "within"):
            if self._sampled and len(cells_here := self._disputed[self._real == real]):
                yield f"The disagreement is {verdict} sampling noise for {self._names(cells_here)}."

    def _blocks(self) -> Sequence[Block]:
        keys = {method: chr(ord("A") + index) for index, method in enumerate(self._results)}
        interval = f"{self._level:.0%} interval"
        peaks = [
            [keys[m], *m, *_with_interval(p, r.exact.flat[r._by_size[0]]), cell_name(r, r._by_size[0])]
            for (m, r), p in zip(self._results.items(), self.peaks.values(), strict=True)
        ]
        blocks: list[Block] = [
            *self._findings(),
            *self._ranking(keys),
            *self.causes,
            *warnings_of(self._results),
        ]
        blocks.append(Table(["", "corruption", "metric", "peak", interval, "at"], peaks))
        if self.ratios:
            rows = [[metric, f"{a} / {b}", *_with_interval(p)] for (metric, a, b), p in self.ratios.items()]
            blocks.append(Table(["metric", "peaks", "ratio", interval], rows))
        if len(self._common) + len(self._disputed):
            blocks.append(Table(["found", *keys.values(), "disagreement"], self._found_rows()))
        if self.agreement:
            both = {**self.agreement, **{(b, a): value for (a, b), value in self.agreement.items()}}
            rows = [[keys[a], *(f"{both[a, b]:.2f}" if a != b else "" for b in keys)] for a in keys]
            blocks.append(Table(["rank correlation", *keys.values()], rows))
        return blocks

    def _ranking(self, keys: Mapping[Method, str]) -> Iterator[str]:
        known = {pair: value for pair, value in self.agreement.items() if not np.isnan(value)}
        if known:
            a, b = min(known, key=known.__getitem__)
            low, high = f"{known[a, b]:.2f}", f"{max(known.values()):.2f}"
            extent = high if low == high else f"between {low} ({keys[a]} and {keys[b]} below) and {high}"
            yield f"The methods' rankings of all cells correlate at {extent}."

    def _found_rows(self) -> list[list[str]]:
        verdicts = ["none"] * len(self._common)
        verdicts += ["beyond noise" if real else "within noise" if self._sampled else "untested" for real in self._real]
        rows = []
        for cell, verdict in list(zip([*self._common, *self._disputed], verdicts, strict=True))[:_MOST_ROWS]:
            marks = [
                ("·", "+", "−")[int(signs[cell])] + ("" if self._results[method].exact.flat[cell] else " (est.)")
                for method, signs in self._signs.items()
            ]
            rows.append([cell_name(self._first, cell), *marks, verdict])
        if len(verdicts) > _MOST_ROWS:
            rows.append([f"{len(verdicts) - _MOST_ROWS} more", *[""] * (len(self._signs) + 1)])
        return rows


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _with_interval(peak: Peak, exact: bool = True) -> list[str]:
    interval = " to ".join(map(number, peak.interval)) if peak.interval else ""
    return [number(peak.value) + ("" if exact else " (estimate)"), interval]


def cell_name(result: Result, cell: int) -> str:
    place = result._place(cell)
    if result.dims in (("layer", "head"), ("layer", "neuron")):
        return f"{place[0]}.{place[1]}"
    name = ", ".join(f"{dim} {label}" for dim, label in zip(result.dims, place, strict=True))
    return name if len(place) == 1 else f"({name})"


def warnings_of(results: Mapping[Method, Result]) -> list[str]:
    """Each warning once, with the results that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for (corruption, metric), result in results.items():
        for warning in result.warnings:
            concerned.setdefault(warning, []).append(f"{metric} under {corruption}")
    return [
        f"Warning{'' if len(names) == len(results) else ' for ' + _listed(names)}: {warning}"
        for warning, names in concerned.items()
    ]
