"""What sets one cell's activations apart: two classes of examples, or the clean and corrupted runs."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from patchkit.planning.ragged import Index
from patchkit.results.sampling import WithCopies
from patchkit.subspaces.classes import IsPositive

if TYPE_CHECKING:
    from sklearn.linear_model import LogisticRegression

Rows = Float[np.ndarray, "example width"]
Vector = Float[np.ndarray, " width"]
Basis = Float[np.ndarray, "rank width"]

_LEVEL = 0.95
_FOLDS = 5
_TRIED_C = np.logspace(-2, 4, 7)  # for activations that lie at a distance of about one from their mean


@dataclass(frozen=True, kw_only=True)
class CellActivations:
    clean: Rows
    gaps: Rows | None  # clean minus corrupted, if there is a corrupted run
    is_positive: IsPositive | None  # if there are classes
    originals: Index  # the first row of which each is a copy
    rounding: float  # as a share of a number's size

    def _beats_rounding(self, differences: Rows) -> bool:
        """In any row. A few features can be thousands of times as large as the others, and only their rounding is."""
        sizes = np.abs(self.clean).mean(0)
        beyond_own = (np.abs(differences) - self.rounding * sizes).clip(min=0)
        typical_length = np.median(sizes[sizes > 0]) * np.sqrt(np.count_nonzero(sizes)) if sizes.any() else 0
        return bool(np.linalg.norm(beyond_own, axis=1).max() > self.rounding * typical_length)

    @property
    def runs_differ(self) -> bool:
        return self.gaps is not None and self._beats_rounding(self.gaps)

    @cached_property
    def difference(self) -> Vector:
        """Of the means."""
        return self._difference_along(None)[0]

    @property
    def means_differ(self) -> bool:
        return self._beats_rounding(self.difference[None])

    def means_differ_clearly(self, basis: Basis | None = None) -> bool:
        """Beyond sampling error too: within a subspace, or at all."""
        difference, margin = self._difference_along(basis)
        within = difference if basis is None else difference @ basis
        return bool(np.linalg.norm(difference) > margin) and self._beats_rounding(within[None])

    def _difference_along(self, basis: Basis | None) -> tuple[Vector, float]:
        """And how long chance alone could make it. One pair is no sample, and stands for itself."""
        if self.is_positive is None:
            assert self.gaps is not None
            groups = [(self.gaps, self.originals)]
        else:
            classes = (1, self.is_positive), (-1, ~self.is_positive)
            groups = [(sign * self.clean[chosen], self.originals[chosen]) for sign, chosen in classes]
        means = [WithCopies(own.tolist()).mean(rows if basis is None else rows @ basis.T) for rows, own in groups]
        margin = np.linalg.norm([mean.margin_of_length(_LEVEL) for mean in means]) if self.originals.any() else 0
        return np.sum([mean.value for mean in means], axis=0), float(margin)

    def probe(self, C: float | None, seed: int) -> tuple[Vector, float]:
        """The weights of a logistic regression, and its C."""
        assert self.is_positive is not None
        # The solver converges in few steps on rows that are centred and of one size. The solution is the same.
        centred = self.clean - self.clean.mean(0)
        variance = float(np.square(centred).sum(1).mean())
        rows = centred / np.sqrt(variance)
        distinct = np.unique(self.originals)  # or a fold would be tested on its own copies
        scaled_c = _cross_validated_c(rows[distinct], self.is_positive[distinct], seed) if C is None else C * variance
        return _regression(scaled_c).fit(rows, self.is_positive).coef_[0], scaled_c / variance

    def classifier(self, basis: Basis) -> Float[np.ndarray, " width_and_offset"]:
        """The least-squares line from the subspace to the class, above zero for the positive one."""
        if self.is_positive is None:
            return np.zeros(basis.shape[1] + 1)
        centre = self.clean.mean(0)
        sides = np.where(self.is_positive, 1.0, -1.0)
        weights = np.linalg.lstsq((self.clean - centre) @ basis.T, sides - sides.mean())[0] @ basis
        return np.append(weights, sides.mean() - centre @ weights)


def _regression(C: float) -> "LogisticRegression":
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=C, tol=1e-6, max_iter=1000)


def _cross_validated_c(rows: Rows, is_positive: IsPositive, seed: int) -> float:
    """The strongest penalty among those with the best accuracy."""
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    count = int(min(_FOLDS, *np.bincount(is_positive)))
    folds = StratifiedKFold(count, shuffle=True, random_state=seed % 2**32)
    accuracy = {}
    for C in _TRIED_C.tolist():
        accuracy[C] = cross_val_score(_regression(C), rows, is_positive, cv=folds).mean()
        if accuracy[C] == 1:
            break
    return max(accuracy, key=accuracy.__getitem__)
