"""Some cells of a result, largest first."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from patchkit.display import DisplayBlock, Displayed, TextTable, number
from patchkit.results.effects import CellIndices
from patchkit.results.record import Record

_MOST_ROWS = 200


class Ranking(Displayed, dict[Any, float]):
    """A dict from a cell's labels, such as `(9, 6)` or on one axis `19`, to its effect, largest first.

    Attributes:
        estimated: The keys whose values are attribution's estimates.
    """

    def __init__(self, result: Record, cells: CellIndices, caveats: Sequence[str] = ()) -> None:
        self._dims, self._all_exact = result.dims, bool(result.exact.all())
        self._notes = [*caveats, *(f"Warning: {warning}" for warning in result.warnings)]
        indices = np.unravel_index(cells, result.effect.shape)
        axes = [[labels[i] for i in own.tolist()] for labels, own in zip(result.coords.values(), indices, strict=True)]
        keys = axes[0] if len(axes) == 1 else list(zip(*axes, strict=True))
        self.update(zip(keys, result.effect[indices].tolist(), strict=True))
        self.estimated: set[Any] = {key for key, exact in zip(keys, result.exact[indices], strict=True) if not exact}

    def _blocks(self) -> Sequence[DisplayBlock]:
        rows = []
        for key, effect in islice(self.items(), _MOST_ROWS):
            kind = [] if self._all_exact else ["estimate" if key in self.estimated else "exact"]
            rows.append([*map(str, key if len(self._dims) > 1 else [key]), number(effect), *kind])
        table = TextTable([*self._dims, "effect", "kind"][: len(rows[0])], rows) if rows else "No cells."
        more = [f"And {len(self) - _MOST_ROWS:,} more."] * (len(self) > _MOST_ROWS)
        return [table, *more, *self._notes]
