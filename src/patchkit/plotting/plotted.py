"""What a figure needs of a result. Importing this does not load matplotlib."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from patchkit.coords import AxisLabels, CellIndices


@dataclass(frozen=True, kw_only=True)
class Plotted:
    effect: Float[np.ndarray, "*grid"]
    exact: Bool[np.ndarray, "*grid"]
    is_large: Bool[np.ndarray, "*grid"]  # enough to be found
    coords: AxisLabels
    ticks: dict[str, list[str]]

    # At 95%, and only for the cells that are drawn, since a grid can be huge.
    interval: Callable[[CellIndices], Float[np.ndarray, "2 cell"]] | None  # one example gives none
    clearly_not_zero: Callable[[CellIndices], Bool[np.ndarray, " cell"]]

    # Words, with an entry for each side of a contrast.
    quantities: list[str]
    subjects: list[str]
    corruptions: list[str]
    has_corruption: bool
    is_contrast: bool
    examples: str

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.coords)

    @property
    def is_partly_exact(self) -> bool:
        return bool(self.exact.any() and not self.exact.all())
