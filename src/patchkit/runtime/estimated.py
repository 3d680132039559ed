"""Estimates of a whole grid, which stay on the device until they have been reduced as far as the result allows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float
from torch import Tensor

from patchkit.planning.ragged import Index
from patchkit.runtime.device import download, on_host, upload

Kind = tuple[int, ...]  # a place on the leading axes, such as a metric and one of its parts
Weights = Float[np.ndarray, " row"]


@dataclass(frozen=True)
class Estimated:
    """Stands for an array `[*kind, row, cell]`: a row's unpatched value plus each cell's change.

    The two are added on the host in float64, where a large value does not round a small change away.
    """

    unpatched: Float[np.ndarray, "*kind row"]
    changes: dict[Kind, Float[Tensor, "row cell"]]  # of the kinds that have any; most denominators do not
    cells: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.unpatched.shape, self.cells

    @cached_property
    def peaks(self) -> Float[np.ndarray, "*kind row"]:
        """The size of the largest change, which is finite only if all are."""
        peaks = np.zeros_like(self.unpatched)
        found = download([own.amax(1).maximum(-own.amin(1)) for own in self.changes.values()])
        for kind, own in zip(self.changes, found, strict=True):
            peaks[kind] = own
        return peaks

    def of_cells(self, cells: Index) -> "Estimated":
        changes = {kind: own[:, upload(cells, own.device)] for kind, own in self.changes.items()}
        return Estimated(self.unpatched, changes, len(cells))

    def summed(self, group: Index, weights: Weights) -> "Estimated":
        """With a row for each group: the weighted sum of its rows."""
        groups = int(group.max()) + 1
        unpatched = np.apply_along_axis(lambda own: np.bincount(group, own * weights), -1, self.unpatched)
        changes = {}
        for kind, own in self.changes.items():
            weighted = own * own.new_tensor(weights[:, None])
            sums = own.new_zeros(groups, self.cells)
            changes[kind] = sums.index_add_(0, upload(group, own.device), weighted)
        return Estimated(unpatched, changes, self.cells)

    def dealt(self, count: int) -> "Estimated":
        """With a new first axis, to whose `count` places the rows go in turn."""
        unpatched = np.stack([self.unpatched[..., first::count] for first in range(count)])
        changes = {(first, *kind): own[first::count] for first in range(count) for kind, own in self.changes.items()}
        return Estimated(unpatched, changes, self.cells)

    def add_to(self, table: Float[np.ndarray, "*kind place cell"], places: Index, weights: Weights) -> None:
        """Row by row and in place, since a row can hold millions."""
        # All are fetched first: work that runs out of memory is tried again, and must not have been half added.
        fetched = {kind: on_host(own) for kind, own in self.changes.items()}
        for kind in np.ndindex(self.shape[:-2]):
            changes = fetched.get(kind)
            for row, (place, weight) in enumerate(zip(places, weights, strict=True)):
                if changes is not None:
                    table[kind][place] += changes[row] if weight == 1 else weight * changes[row]
                if unpatched := self.unpatched[kind][row]:
                    table[kind][place] += weight * unpatched

    def __array__(self, dtype: object = None, copy: object = None) -> Float[np.ndarray, "*kind row cell"]:
        values = np.zeros(self.shape)
        self.add_to(values, np.arange(self.shape[-2]), np.ones(self.shape[-2]))
        return values
