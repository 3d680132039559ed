"""Ever larger circuits from one ranking, and the areas under their faithfulness."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from patchkit.circuits.circuit import Circuit
from patchkit.coords import AxisLabels
from patchkit.display import DisplayBlock, Displayed, TextTable, number
from patchkit.errors import PatchkitError
from patchkit.facts import Info, LadderFacts

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


class Ladder(Displayed, dict[str, Circuit]):
    """A dict of ever larger circuits, under labels such as `"0.1%"` or `"300"`.

    Attributes:
        info: For each circuit its entry in `labels`, `sizes` (before pruning), `shares` (of the `total` number of
            cells) and `members` (after pruning); and whether the ranking was `signed`.
    """

    def __init__(self, circuits: Mapping[str, Circuit], info: LadderFacts) -> None:
        super().__init__(circuits)
        self.info = info

    def _blocks(self) -> Sequence[DisplayBlock]:
        info = self.info
        sizes = dict(zip(info["labels"], (f"{size:,}" for size in info["sizes"]), strict=True))
        rows = [[str(label), sizes.get(label, ""), f"{len(circuit):,}"] for label, circuit in self.items()]
        return [
            f"Circuits of the {'most positive' if info['signed'] else 'largest'} of {info['total']:,} effects",
            TextTable(["circuit", "chosen", "after pruning"], rows),
        ]


class Area(NamedTuple):
    """CPR or CMD. One example gives no interval."""

    name: str
    value: float
    interval: tuple[float, float] | None

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        interval = f" ({' to '.join(map(number, self.interval))})" if self.interval else ""
        return f"{self.name} {number(self.value)}{interval}"


def per_circuit(info: Info, coords: AxisLabels, key: Literal["sizes", "shares"]) -> np.ndarray:
    """For a result of `faithfulness`, in the order of its axis."""
    ladder = info.get("ladder")
    if not ladder or list(coords) != ["circuit"] or not {*coords["circuit"]} <= {*ladder["labels"]}:
        raise PatchkitError(
            "This result is not of a ladder of circuits. Pass a sweep's .circuits(), unchanged, to faithfulness."
        )
    return np.array([ladder[key][ladder["labels"].index(str(label))] for label in coords["circuit"]])
