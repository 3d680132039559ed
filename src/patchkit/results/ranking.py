"""Some cells of a result, largest first."""

from collections.abc import Sequence
from itertools import compress, islice

import numpy as np
from jaxtyping import Bool, Float

from patchkit.coords import AxisLabels, CellIndices, CellKey, cell_keys
from patchkit.display import DisplayBlock, Displayed, TextTable, number

_MOST_ROWS = 200


class Ranking(Displayed, dict[CellKey, float]):
    """A dict from a cell's labels, such as `(9, 6)` or on one axis `19`, to its effect, largest first.

    Attributes:
        estimated: The keys whose values are attribution's estimates.
    """

    def __init__(
        self,
        coords: AxisLabels,
        effect: Float[np.ndarray, "*grid"],
        exact: Bool[np.ndarray, "*grid"],
        cells: CellIndices,
        notes: list[str],
    ) -> None:
        self._dims = list(coords)
        self._all_exact = bool(exact.all())
        self._notes = notes
        keys = cell_keys(coords, cells)
        self.update(zip(keys, effect.take(cells).tolist(), strict=True))
        self.estimated = set(compress(keys, ~exact.take(cells)))

    def _blocks(self) -> Sequence[DisplayBlock]:
        rows = []
        for key, effect in islice(self.items(), _MOST_ROWS):
            labels = key if isinstance(key, tuple) else [key]
            kind = [] if self._all_exact else ["estimate" if key in self.estimated else "exact"]
            rows.append([*map(str, labels), number(effect), *kind])
        table = TextTable([*self._dims, "effect", "kind"][: len(rows[0])], rows) if rows else "No cells."
        more = [f"And {len(self) - _MOST_ROWS:,} more."] if len(self) > _MOST_ROWS else []
        return [table, *more, *self._notes]
