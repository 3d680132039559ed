"""What the sweep's loop and the audit ask of a method."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from patchkit.metrics import Metric
from patchkit.planning.ragged import Index
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.engine import Engine
from patchkit.runtime.estimated import Estimated
from patchkit.runtime.forward import Outputs
from patchkit.runtime.scoring import MetricValues, Scorer


class Estimates(NamedTuple):
    """One sample's estimates of all cells, and for each metric the size beside which an error counts."""

    values: Float[Tensor, "metric cell"]
    scale: Float[np.ndarray, " metric"]


# What two engines must agree on: a patched run's outputs, or None if it did not run; or a sample's estimates.
Evidence = Outputs | Estimates | None


class Measurement(NamedTuple):
    values: MetricValues | Estimated  # [metric, part, sample, cell]
    ran: Bool[np.ndarray, "sample #cell"]
    evidence: Callable[[int, int], Evidence]  # of a sample and a cell, counted as in `values`


class Method(Protocol):
    is_estimate: ClassVar[bool]  # and so gives all cells at the cost of one
    only_writes_cells: ClassVar[bool]  # and so needs nothing of the unpatched runs before its pass begins

    def needs(self, engine: Engine, cells: Index) -> Needs:
        """What the clean and corrupted runs must store for these cells."""

    def stand_ins(self, chunk: Chunk) -> Outputs | None:
        """For each sample, a run that metrics see in place of the corrupted one, if the method has such."""

    def steps(self, chunk: Chunk, cells: Index, most: int) -> list[Index]:
        """The cells in pieces that are measured together, if possible of at most `most`."""

    def measure(self, scorer: Scorer, cells: Index) -> Measurement:
        """These cells on every sample of the scorer's chunk."""

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: Index, cell: Index) -> list[Evidence]:
        """The evidence for a few pairs of a sample and a cell."""
