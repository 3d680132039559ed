"""The result of a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from patchkit.circuits import ladder
from patchkit.circuits.choosing import Ladder, circuit_of, ladder_of
from patchkit.circuits.circuit import Circuit
from patchkit.display import DisplayBlock
from patchkit.errors import PatchkitError, check_count, is_integer
from patchkit.files import FilePath, read_file, write_file
from patchkit.patchers import window
from patchkit.results.contrasts import contrast
from patchkit.results.dataframes import as_array, as_frame
from patchkit.results.findings import find
from patchkit.results.groups import Groups
from patchkit.results.ranking import Ranking
from patchkit.results.record import Record
from patchkit.results.statistics import check_level
from patchkit.results.storage import pack, unpack
from patchkit.results.subsets import select, split
from patchkit.results.words import overview
from patchkit.results.words.paragraph import methods_paragraph


@dataclass(eq=False, repr=False, kw_only=True)
class Result(Record):
    """The effect of every cell of a grid, with each example's share.

    Attributes:
        numerator: The metric for each kept example and cell, averaged over draws.
        denominator: For a `Ratio`, its other part, in the same shape; otherwise `None`.
        coords: The labels along each axis.
        info: What a methods section needs: model, parts, seed, examples kept, baselines, engine, versions.
        prompts: The kept examples' prompts.
        baselines: Each kept example's clean and corrupted probability, log-probability and logit difference.
        meta: For each column of the examples' `meta`, each kept example's value.
        ticks: Tokens or span names for the labels of a position axis.
        exact: Which cells are measurements. The others are attribution's estimates.
        estimate: After `verify=`, attribution's estimate of every cell, the verified ones too.
        sides: For a contrast, the two results. The examples are theirs, and `numerator` is one row of differences.
    """

    def interval(self, level: float = 0.95, *, seed: int = 0) -> Float[np.ndarray, "2 *grid"]:
        """Lower and upper bounds on `effect`: Student's interval, or Fieller's for a ratio, widened for skew.

        A metric of 0 or 1 has that of Agresti and Coull. Copies of an example count as one.
        The bounds are infinite where a ratio's denominator may be zero. They are not random, so `seed` has no effect.
        """
        check_level(level)
        if self._effects.count < 2:
            raise PatchkitError("An interval compares distinct examples, and this result has one. Sweep at least two.")
        return self._effects.interval(level).reshape(2, *self.effect.shape)

    def top(self, k: int = 10) -> Ranking:
        """The `k` cells with the largest effects, positive or negative."""
        check_count("k", k)
        return Ranking(self, self._effects.by_size[:k])

    def detected(self, sd: float | None = None) -> Ranking:
        """The cells whose effect is clearly not zero and at least a tenth of the peak, largest first.

        The test allows for the number of cells, for skew and for rounding.
        Below 20 examples a consistent sign will do, and the display says so.

        Args:
            sd: Use the rule of Zhang and Nanda instead: over this many standard deviations from the mean of all cells.
        """
        findings, by_size = find(self._effects, sd), self._effects.by_size
        return Ranking(self, by_size[findings.signs[by_size] != 0], findings.caveats)

    def sel(self, /, **labels: Any) -> "Result":
        """Some cells or examples, by label, as in `sel(layer=[9, 10], number="plural")`.

        Args:
            labels: For an axis, a list of its labels, or one label, which drops the axis unless it is the only one.
                For a `meta` column, a value or a list of them. For `example`, indices in the task, or a boolean for
                each kept example.
        """
        return select(self, labels)

    def groupby(self, column: str) -> "Groups[Result]":
        """A result for each value of a `meta` column, with its own denominators, counts and warnings."""
        return Groups(column, split(self, column))

    def methods(self) -> str:
        """The methods paragraph of a paper. Any warnings follow it in brackets."""
        return methods_paragraph(self)

    def circuit(self, size: int) -> Circuit:
        """The `size` cells with the largest effects. Edges on no path from the input to the logits are dropped."""
        return circuit_of(self._of_one_sweep(), size)

    def circuits(self, sizes: Iterable[float] | None = None, signed: bool = False) -> Ladder:
        """A dict of ever larger circuits, for `faithfulness`.

        Args:
            sizes: Numbers of cells, or as floats their share. By default MIB's ten, from 0.1% to 100%.
            signed: Take the most helpful cells, as CPR does, and not the largest by size, as CMD does.
        """
        return ladder_of(self._of_one_sweep(), sizes, signed)

    def _of_one_sweep(self) -> "Result":
        if self.sides:
            raise PatchkitError(
                "A contrast says where two results differ, not what either needs. Choose from one of them."
            )
        return self

    def cmd(self, level: float = 0.95) -> ladder.Area:
        """For the faithfulness of `circuits()`: the area between its curve and 1. Lower is better."""
        return ladder.cmd(self, level)

    def cpr(self, level: float = 0.95) -> ladder.Area:
        """For the faithfulness of `circuits(signed=True)`: the area under its curve. Higher is better."""
        return ladder.cpr(self, level)

    def summed(self, width: int) -> "Result":
        """Add up the single layers that `SlidingWindow(width)` patches together, to set beside that window."""
        check_count("width", width)
        if self.sides:
            first, second = (side.summed(width) for side in self.sides)
            return contrast(first, second)
        layers = self.coords.get("layer", [])
        if (
            self.dims[0] != "layer"
            or not all(map(is_integer, layers))
            or len(set(layers)) != self.info["layers"]
            or set(layers) != set(range(self.info["layers"]))
        ):
            raise PatchkitError("Summing windows needs a sweep of every layer. Use SingleLayer without layers=.")
        if self.info["window"] > 1 or not self._effects.has_one_denominator:
            raise PatchkitError("Only single layers with one denominator add up. Sum the result of SingleLayer.")
        members = np.array([[other in window(layer, width) for other in layers] for layer in layers])
        return replace(
            self,
            numerator=np.einsum("wl,el...->ew...", members, self.numerator),
            exact=~np.einsum("wl,l...->w...", members, ~self.exact),
            estimate=None,
            info={
                **self.info,
                "patcher": f"sum over {width} layers of {self.info['patcher']}",
                "window": width,
                "summed": width,
            },
        )

    def plot(self, ax: Any = None, *, label: str | None = None, vmax: float | None = None, top: int = 20) -> Any:
        """Draw a line, points or bars with 95% intervals for one axis, a heat map for two, or several for three.

        Args:
            ax: Matplotlib axes to draw on; for three axes, one per panel.
            label: A legend entry for a line, to tell several results on one `ax` apart.
            vmax: The scale runs from minus this to this. By default it fits the effects.
            top: How many bars to draw, for edges and for a long axis with no order.

        Returns:
            The matplotlib figure. Its `savefig` keeps text as text in PDF and SVG.
        """
        from patchkit.plotting.panels import plot_result

        if "ladder" in self.info and not self.sides:
            return ladder.plot_ladder(self, ax, label)
        return plot_result(self, ax, label, vmax, top)

    def to_pandas(self, *, per_example: bool = False) -> Any:
        """A DataFrame with a row per cell, or per example and cell with the `meta` columns.

        The effect of a group of examples is the sum of their `numerator` over the sum of their `denominator`.
        """
        return as_frame(self, per_example)

    def to_xarray(self, *, per_example: bool = False) -> Any:
        """A DataArray of `effect`, or of `per_example` with its parts and `meta`; `exact` is a coordinate too."""
        return as_array(self, per_example)

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, atomically. It opens with no model at hand."""
        write_file(path, "Result", *pack(self))

    @staticmethod
    def load(path: FilePath) -> "Result":
        """Open a file that `save` wrote."""
        return unpack(Result, *read_file(path, "Result"))

    def _setting(self) -> list[str]:
        """What was patched, in which model and on how many examples."""
        return overview.setting(self)

    def _blocks(self) -> Sequence[DisplayBlock]:
        return overview.of_contrast(self, len(self.detected())) if self.sides else overview.of_sweep(self)
