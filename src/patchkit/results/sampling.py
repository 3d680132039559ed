"""How much evidence a result's rows are: one example each, copies of one another, or pools of examples."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np
from jaxtyping import Float

from patchkit.facts import Info
from patchkit.results.statistics import Estimate

PerRow = Float[np.ndarray, "row cell"]


class Sampling:
    """Rows that are distinct examples.

    Attributes:
        count: The number of independent samples that sampling error is judged from.
        examples: The number of distinct examples, where a pair and its mirror are one.
        first_rows: A row that stands for each sample.
    """

    def __init__(self, rows: int) -> None:
        self.count = rows
        self.examples = rows
        self.first_rows = np.arange(rows)

    def totals(self, values: PerRow) -> Float[np.ndarray, "sample cell"]:
        """The sum of each sample's rows."""
        return values

    def of_examples(self, values: PerRow) -> Float[np.ndarray, "example cell"]:
        """Likewise, but with a pair and its mirror apart."""
        return self.totals(values)

    def mean(self, values: PerRow) -> Estimate:
        return Estimate.mean(values)


class WithCopies(Sampling):
    """Every copy of an example counts in the mean, and together they are one sample."""

    def __init__(self, originals: Sequence[int]) -> None:
        _, self.first_rows, self._sizes = np.unique(originals, return_index=True, return_counts=True)
        self.count = len(self._sizes)
        self.examples = self.count
        self._by_original = np.argsort(originals, kind="stable")

    def totals(self, values: PerRow) -> Float[np.ndarray, "sample cell"]:
        return np.add.reduceat(values[self._by_original], self._sizes.cumsum() - self._sizes)

    def mean(self, values: PerRow) -> Estimate:
        return Estimate.weighted_mean(self.totals(values) / self._sizes[:, None], self._sizes)


class WithMirrors(WithCopies):
    """A pair and its mirror are one sample too, since their effects go together."""

    def __init__(self, samples: Sequence[int], originals: Sequence[int]) -> None:
        super().__init__(samples)
        self._copies = WithCopies(originals)

    def of_examples(self, values: PerRow) -> Float[np.ndarray, "example cell"]:
        return self._copies.totals(values)


class Pooled(Sampling):
    """A row is the sum of a pool over the mean size of a pool. The first pools have one example more than the rest."""

    def __init__(self, pools: int, originals: Sequence[int]) -> None:
        super().__init__(pools)
        copies = np.array(list(Counter(originals).values()))
        self.examples = len(copies)
        self.count = min(pools, self.examples)
        self._sizes = np.bincount(np.arange(len(originals)) % pools)
        # Copies lie in different pools, which then agree more than independent ones would (Kish's design effect).
        self._widening = np.sqrt(np.square(copies).sum() / copies.sum())

    def mean(self, values: PerRow) -> Estimate:
        means = Estimate.weighted_mean(values * (self._sizes.mean() / self._sizes)[:, None], self._sizes)
        return Estimate(means.value, means.deviations * self._widening, self.count)


def sampling_of(info: Info, rows: int) -> Sampling:
    originals = _originals(info, info["copies"])
    samples = _originals(info, info["copies"] + info.get("mirrors", []))
    if len(set(samples)) == 1:  # which would leave no way to judge the error
        samples = originals
    if info.get("pooled"):
        return Pooled(rows, samples)
    return WithMirrors(samples, originals) if len(set(samples)) < len(samples) else Sampling(rows)


def distinct_examples(info: Info) -> int:
    """Of the kept ones, but for copies."""
    return len(set(_originals(info, info["copies"])))


def _originals(info: Info, links: Sequence[Sequence[int]]) -> list[int]:
    """For each kept example, the first that some chain of links joins it to."""
    if not links:
        return info["kept"]
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet([*info["kept"], *chain.from_iterable(links)])
    for link in links:
        joined.merge(*link)
    firsts: dict[int, int] = {}
    return [firsts.setdefault(joined[index], index) for index in info["kept"]]
