"""The texts behind a result of `TextScore`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, get_args

import numpy as np
from jaxtyping import Float, Int

from patchkit.coords import AxisLabels, cell_labels
from patchkit.facts import CLEAN, CORRUPTED, Ending

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS = "example", "prompt", "run", "draw", "text", "score", "ending", "side"


@dataclass(frozen=True, eq=False)
class JudgedTexts:
    """Each distinct text of an example stands once."""

    ABSENT: ClassVar[int] = -1

    number: Int[np.ndarray, "example column draw"]  # the flattened grid's cells, and then CORRUPTED and CLEAN
    text: list[str]
    ending: Int[np.ndarray, " text"]  # in the order of `Ending`
    score: Float[np.ndarray, " text"]

    def mean_scores(self) -> Float[np.ndarray, "example column"]:
        return np.append(self.score, np.nan)[self.number].mean(-1)

    def of_examples(self, rows: Sequence[int]) -> "JudgedTexts":
        return self._with_numbers(self.number[list(rows)])

    def of_cells(self, cells: Int[np.ndarray, " cell"]) -> "JudgedTexts":
        return self._with_numbers(self.number[:, [*cells, CORRUPTED, CLEAN]])

    def _with_numbers(self, number: Int[np.ndarray, "example column draw"]) -> "JudgedTexts":
        """Without the texts that none of them names, so that a part that is saved holds no others."""
        kept = np.unique(number[number != self.ABSENT])
        return replace(
            self,
            number=np.where(number == self.ABSENT, self.ABSENT, np.searchsorted(kept, number)),
            text=[self.text[own] for own in kept],
            ending=self.ending[kept],
            score=self.score[kept],
        )

    def table(self, examples: Sequence[int], prompts: Sequence[str], coords: AxisLabels) -> "DataFrame":
        import pandas

        from patchkit.results.text_table import TextFrame

        cells = self.number.shape[1] - 2
        in_order = self.number[:, [CLEAN, CORRUPTED, *range(cells)]]
        row, column, draw = np.nonzero(in_order != self.ABSENT)
        number = in_order[row, column, draw]
        labels = zip(*cell_labels(coords, np.arange(cells)), strict=True)
        axes = {
            f"cell_{dim}" if dim in _COLUMNS else dim: pandas.array([None, None, *own])[column]
            for dim, own in zip(coords, labels, strict=True)
        }
        return TextFrame(
            {
                "example": np.array(examples)[row],
                "run": np.array(["clean", "corrupted", "patched"], dtype=object)[column.clip(max=2)],
                **axes,
                "draw": draw,
                "text": np.array(self.text, dtype=object)[number],
                "score": self.score[number],
                "ending": np.array(get_args(Ending), dtype=object)[self.ending[number]],
                "prompt": np.array(prompts, dtype=object)[row],
            }
        )
