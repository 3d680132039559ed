"""The result of a sweep, and the contrast of two."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import starmap
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import Bool, Float, Int

from patchkit.circuits.choosing import Chooser
from patchkit.circuits.circuit import Circuit
from patchkit.circuits.ladder import Area, Ladder, per_circuit
from patchkit.circuits.provenance import Provenance
from patchkit.coords import AxisLabels, CellIndices, cell_name, check_one_grid
from patchkit.display import DisplayBlock, Displayed, distinct, number, quantified
from patchkit.errors import PatchkitError, check_choice, check_count, is_integer
from patchkit.facts import ContrastFacts, Info, Label
from patchkit.files import FileArrays, FileHeader, FilePath, read_file, write_file
from patchkit.graph import EdgeNames
from patchkit.patchers import window
from patchkit.plotting.plotted import Plotted
from patchkit.results import areas, storage, subsets, warning_rules
from patchkit.results.dataframes import LabelledValues
from patchkit.results.effects import Difference, Effects, compact
from patchkit.results.findings import LEAST_SHARE_OF_PEAK, find
from patchkit.results.groups import Groups
from patchkit.results.ranking import Ranking
from patchkit.results.sampling import distinct_examples, sampling_of
from patchkit.results.scales import scale_of
from patchkit.results.statistics import Pairing, check_level
from patchkit.results.texts import JudgedTexts
from patchkit.results.words import direct, overview, paragraph, parts, titles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import DataArray


class _Coords:
    """A field that gives plain lists. Edges stay numbers until it is first read."""

    def __get__(self, result: "Result | None", owner: type) -> dict[str, list[Label]]:
        if result is None:
            raise AttributeError("coords")  # which tells the dataclass that there is no default
        coords = vars(result)["coords"]
        if isinstance(coords.get("edge"), EdgeNames):
            coords["edge"] = list(coords["edge"])
        return cast(dict[str, list[Label]], coords)

    def __set__(self, result: "Result", coords: AxisLabels) -> None:
        vars(result)["coords"] = coords


@dataclass(eq=False, repr=False, kw_only=True)
class Result(Displayed):
    """The effect of every cell of a grid, with each example's share.

    Attributes:
        numerator: The metric for each kept example and cell, averaged over draws.
        denominator: For a `Ratio`, its other part, in the same shape; otherwise `None`.
        coords: The labels along each axis.
        info: What a methods section needs: model, parts, seed, examples kept, baselines, tier, versions.
        prompts: The kept examples' prompts.
        baselines: Each kept example's clean and corrupted probability, log-probability and logit difference; or
            under a `TextScore`, its clean and corrupted score.
        meta: For each column of the examples' `meta`, each kept example's value.
        ticks: Tokens or span names for the labels of a position axis.
        exact: Which cells are measurements. The others are attribution's estimates.
        estimate: After `verify=`, attribution's estimate of every cell, the verified ones too.
        judged: Under a `TextScore`, what `texts()` shows.
        sides: Empty, except in a `Contrast`.
    """

    numerator: Float[np.ndarray, "example *grid"]
    denominator: Float[np.ndarray, "example *grid"] | None = None
    coords: _Coords = _Coords()
    info: Info
    prompts: list[str]
    baselines: dict[str, Float[np.ndarray, " example"]] = field(default_factory=dict)
    meta: dict[str, list[Label | None]] = field(default_factory=dict)
    ticks: dict[str, list[str]] = field(default_factory=dict)
    exact: Bool[np.ndarray, "*grid"]
    estimate: Float[np.ndarray, "*grid"] | None = None
    judged: JudgedTexts | None = None
    sides: tuple["Result", ...] = ()

    def __post_init__(self) -> None:
        if self.denominator is not None:
            size = sum(map(np.abs, self.denominator))  # row by row, since a grid can be huge
            if (np.abs(self.denominator.sum(0)) <= 1e-6 * size).any():
                raise PatchkitError(warning_rules.zero_denominator(self.info))

    # The numbers.

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the grid's axes."""
        return tuple(self._labels)

    @property
    def _labels(self) -> AxisLabels:
        """`coords`, without naming every edge."""
        return cast(AxisLabels, vars(self)["coords"])

    @cached_property
    def effect(self) -> Float[np.ndarray, "*grid"]:
        """The mean over examples."""
        return self._effects.values.reshape(self.numerator.shape[1:])

    @cached_property
    def per_example(self) -> Float[np.ndarray, "example *grid"]:
        """The kept examples' values, in the task's order. For a `Ratio`, over the mean denominator."""
        self._need_examples("per_example")
        return self.numerator if self.denominator is None else self.numerator / self.denominator.mean(0)

    @property
    def warnings(self) -> list[str]:
        """What a reader must know before trusting the numbers. Every display shows these."""
        return warning_rules.of_sweep(self.info, self._effects, self.baselines, self.exact)

    def interval(self, level: float = 0.95) -> Float[np.ndarray, "2 *grid"]:
        """Lower and upper bounds on `effect`: Student's interval, or Fieller's for a ratio, widened for skew.

        A metric of 0 or 1 has that of Agresti and Coull. Copies and mirrors of an example count as one.
        The bounds are infinite where a ratio's denominator may be zero.
        """
        check_level(level)
        if self._effects.count < 2:
            raise PatchkitError("An interval compares distinct examples, and this result has one. Sweep at least two.")
        return self._effects.interval(level).reshape(2, *self.effect.shape)

    def top(self, k: int = 10) -> Ranking:
        """The `k` cells with the largest effects, positive or negative."""
        check_count("k", k)
        return self._ranking(self._effects.by_size[:k])

    def detected(self, sd: float | None = None) -> Ranking:
        """The cells whose effect is clearly not zero and at least a tenth of the peak, largest first.

        The test allows for the number of cells, for skew and for rounding.
        Below 20 examples a consistent sign will do, and the display says so.

        Args:
            sd: Use the rule of Zhang and Nanda instead: over this many standard deviations from the mean of all cells.
        """
        findings = find(self._effects, sd)
        by_size = self._effects.by_size
        return self._ranking(by_size[findings.signs[by_size] != 0], findings.caveats)

    def _ranking(self, cells: CellIndices, caveats: Sequence[str] = ()) -> Ranking:
        return Ranking(self._labels, self.effect, self.exact, cells, [*caveats, *self._warning_lines()])

    @cached_property
    def _effects(self) -> Effects:
        sampling = sampling_of(self.info, len(self.numerator))
        scale = scale_of(self.info, self.numerator, is_ratio=self.denominator is not None)
        return Effects(self.numerator, self.denominator, sampling, scale)

    def _paired_with(self, other: "Result") -> Pairing:
        if self.info.get("pooled") or other.info.get("pooled"):
            return Pairing(self.prompts, other.prompts, pooled=True)
        ours, theirs = ([own.prompts[row] for row in own._effects.sampling.first_rows] for own in (self, other))
        return Pairing(ours, theirs)

    def _need_examples(self, what: str) -> None:
        if self.info.get("pooled"):
            raise PatchkitError(
                f"{what} needs each example's values, but this result pooled its {len(self.prompts):,} examples into "
                f"{self.info['pooled']} batches to save memory. Sweep fewer cells, or each group as a task of its own."
            )

    def _need_patches(self, what: str) -> None:
        if direct.is_direct(self.info):
            raise PatchkitError(
                f"{what} needs the effects of patches, and logit attribution made none. Use patch_sweep."
            )

    # Other results from this one.

    def sel(self, /, **labels: object) -> "Result":
        """Some cells or examples, by label, as in `sel(layer=[9, 10], number="plural")`.

        Args:
            labels: For an axis, a list of its labels, or one label, which drops the axis unless it is the only one.
                For a `meta` column, a value or a list of them. For `example`, indices in the task, or a boolean for
                each kept example.
        """
        for name in labels:
            check_choice("axis or meta column", name, [*self.dims, "example", *self.meta])
        result = self
        conditions = {}
        for name, wanted in labels.items():
            if name in self.dims:
                result = result._of_cells(name, wanted)
            else:
                conditions[name] = wanted
        if not conditions:
            return result
        self._need_examples("A subset of examples")
        return result._of_examples(subsets.matching(self.info, self.meta, conditions))

    def groupby(self, column: str) -> "Groups[Result]":
        """A result for each value of a `meta` column, with its own denominators, counts and warnings."""
        self._need_examples("groupby")
        groups = subsets.groups(self.info, self.meta, column)
        return Groups(column, {value: self._of_examples(chosen) for value, chosen in groups.items()})

    def summed(self, width: int) -> "Result":
        """Add up the single layers that `SlidingWindow(width)` patches together, to set beside that window."""
        check_count("width", width)
        self._need_patches("summed")
        layers = [int(layer) for layer in self.coords.get("layer", []) if is_integer(layer)]
        has_every_layer = set(layers) == set(range(self.info["layers"])) and len(layers) == len(self.effect)
        if self.dims[0] != "layer" or not has_every_layer:
            raise PatchkitError("Summing windows needs a sweep of every layer. Use SingleLayer without layers=.")
        if self.info["window"] > 1 or not self._effects.has_one_denominator:
            raise PatchkitError("Only single layers with one denominator add up. Sum the result of SingleLayer.")
        members = np.array([[other in window(layer, width) for other in layers] for layer in layers])
        patcher = f"sum over {width} layers of {self.info['patcher']}"
        return replace(
            self,
            numerator=np.einsum("wl,el...->ew...", members, self.numerator),
            exact=~np.einsum("wl,l...->w...", members, ~self.exact),
            estimate=None,
            judged=None,  # no run made the sum
            info=self.info | Info(patcher=patcher, window=width, summed=width),
        )

    def _of_cells(self, dim: str, wanted: object) -> "Result":
        indices, is_single = subsets.label_indices(dim, self.coords[dim], wanted)
        labels = [self.coords[dim][index] for index in indices]
        coords = self.coords | {dim: labels}
        ticks = dict(self.ticks)
        if dim in ticks:
            ticks[dim] = [ticks[dim][index] for index in indices]
        drops_axis = is_single and len(self.dims) > 1
        if drops_axis:
            del coords[dim]
            ticks.pop(dim, None)
        axis = self.dims.index(dim)
        index = indices[0] if drops_axis else indices
        numerator = self.numerator.take(index, axis + 1)
        info = subsets.info_of_cells(self.info, dim, labels, drops_axis=drops_axis)
        baselines = self.baselines
        if direct.is_direct(info):  # the cells that are left out join the rest
            left_out = np.delete(self.numerator, indices, axis + 1).reshape(len(numerator), -1)
            baselines = baselines | {"rest": baselines["rest"] + left_out.sum(1, dtype=float)}
            info["rest"] = float(baselines["rest"].mean())
        return replace(
            self,
            baselines=baselines,
            numerator=numerator,
            denominator=self._denominator_at(indices, axis + 1, numerator.shape),
            coords=coords,
            ticks=ticks,
            exact=self.exact.take(index, axis),
            estimate=None if self.estimate is None else self.estimate.take(index, axis),
            judged=self.judged and self.judged.of_cells(self._cell_numbers().take(index, axis).ravel()),
            info=info,
        )

    def _cell_numbers(self) -> Int[np.ndarray, "*grid"]:
        return np.arange(self.exact.size).reshape(self.exact.shape)

    def _of_examples(self, chosen: subsets.ChosenExamples) -> "Result":
        rows = chosen.rows
        numerator = self.numerator[rows]
        baselines = {name: values[rows] for name, values in self.baselines.items()}
        return replace(
            self,
            numerator=numerator,
            denominator=self._denominator_at(rows, 0, numerator.shape),
            coords=self._labels,
            prompts=[self.prompts[row] for row in rows],
            baselines=baselines,
            meta={column: [values[row] for row in rows] for column, values in self.meta.items()},
            estimate=None,  # a mean over all examples
            judged=self.judged and self.judged.of_examples(rows),
            info=subsets.info_of_examples(self.info | baseline_means(baselines), chosen),
        )

    def _denominator_at(self, indices: list[int], axis: int, shape: tuple[int, ...]) -> np.ndarray | None:
        """Along axes on which it repeats, it goes on taking no memory."""
        if self.denominator is None:
            return None
        below = compact(self.denominator)
        if below.shape[axis] > 1:
            below = below.take(indices, axis)
        if below.ndim > len(shape):
            below = below.squeeze(axis)
        return np.broadcast_to(below, shape)

    # Circuits.

    def circuit(self, size: int) -> Circuit:
        """The `size` cells with the largest effects. Edges on no path from the input to the logits are dropped."""
        return self._chooser(signed=False).circuit(size)

    def circuits(self, sizes: Iterable[float] | None = None, signed: bool = False) -> Ladder:
        """A dict of ever larger circuits, for `faithfulness`.

        Args:
            sizes: Numbers of cells, or as floats their share. By default MIB's ten, from 0.1% to 100%.
            signed: Take the most helpful cells, as CPR does, and not the largest by size, as CMD does.
        """
        return self._chooser(signed=bool(signed)).ladder(sizes)

    def cmd(self, level: float = 0.95) -> Area:
        """For the faithfulness of `circuits()`: the area between its curve and 1. Lower is better."""
        return areas.cmd(self.info, self.coords, self._effects, level)

    def cpr(self, level: float = 0.95) -> Area:
        """For the faithfulness of `circuits(signed=True)`: the area under its curve. Higher is better."""
        return areas.cpr(self.info, self.coords, self._effects, level)

    def _chooser(self, *, signed: bool) -> Chooser:
        self._need_patches("A circuit")
        info = self.info
        provenance = Provenance(
            size=self.effect.size,
            total=self.effect.size,
            signed=signed,
            method=info["method"],
            verified=0 if info["method"] == "exact" else int(self.exact.sum()),
            metric=info["metric_traits"]["quantity"] or parts.metric(info),
            corruption=parts.corruption(info),
            corruption_settings=info["corruption_settings"],
            examples=len(self.prompts),
        )
        return Chooser(info, self._labels, self._effects.values, self.prompts, provenance)

    # Words and figures.

    def methods(self) -> str:
        """The methods paragraph of a paper. Any warnings follow it in brackets."""
        sentences = [*self._sentences(), *paragraph.intervals(self.info, self._effects)]
        return " ".join([*sentences, *paragraph.closing(self._infos, self.warnings)])

    def plot(
        self,
        ax: "Axes | Iterable[Axes] | None" = None,
        *,
        label: str | None = None,
        vmax: float | None = None,
        top: int = 20,
    ) -> "Figure":
        """Draw a line, points or bars with 95% intervals for one axis, a heat map for two, or several for three.

        Args:
            ax: Matplotlib axes to draw on; for three axes, one per panel.
            label: A legend entry for a line, to tell several results on one `ax` apart.
            vmax: The scale runs from minus this to this. By default it fits the effects.
            top: How many bars to draw, for edges and for a long axis with no order.

        Returns:
            The matplotlib figure. Its `savefig` keeps text as text in PDF and SVG.
        """
        from patchkit.plotting.faithfulness import plot_ladder
        from patchkit.plotting.panels import plot_on_one_scale

        plotted = self._plotted()
        if "ladder" in self.info and not self.sides:
            sizes = per_circuit(self.info, self.coords, "sizes")
            return plot_ladder(plotted, sizes, self.info, self._warning_lines(), ax, label)
        entry = label if len(plotted.dims) == 1 else None
        return plot_on_one_scale({entry: plotted}, self._warning_lines(), ax, vmax, top)

    def _plotted(self, grouped_by: str | None = None) -> Plotted:
        shown = self
        # The features or directions of one layer read better as bars or points than as a map of one row.
        if self.dims[-1] in ("feature", "direction"):
            shown = self.sel(**{dim: self.coords[dim][0] for dim in self.dims[:-1] if len(self.coords[dim]) == 1})
        effects = shown._effects
        infos = shown._infos
        sizes = np.abs(shown.effect)
        return Plotted(
            effect=shown.effect,
            exact=shown.exact,
            is_large=sizes >= LEAST_SHARE_OF_PEAK * sizes.max(),
            coords=shown._labels,
            ticks=shown.ticks,
            interval=partial(effects.interval, 0.95) if effects.count > 1 else None,
            clearly_not_zero=partial(effects.in_chunks, partial(effects.clearly_not_zero, level=0.95)),
            quantities=list(map(titles.quantity, infos)),
            subjects=list(map(titles.subject, infos)),
            corruptions=list(map(parts.corruption, infos)),
            has_corruption=any(map(parts.has_corruption, infos)),
            is_contrast=bool(self.sides),
            examples=titles.examples(shown.info, self._counted(), grouped_by),
        )

    @property
    def _infos(self) -> list[Info]:
        """Of the sweeps behind it."""
        return [side.info for side in self.sides or [self]]

    def _sentences(self) -> list[str]:
        return list(paragraph.of_sweep(self.info, self._labels, self.prompts[0], is_ratio=self._effects.is_ratio))

    def _counted(self) -> str:
        return titles.counted(self.info)

    def _warning_lines(self) -> list[str]:
        return [f"Warning: {warning}" for warning in self.warnings]

    def _peak_in_words(self) -> list[str]:
        """The largest effect, and where it is."""
        (cell,) = self._effects.peak
        mark = "" if self.exact.flat[cell] else " (estimate)"
        return [number(self.effect.flat[cell]) + mark, cell_name(self._labels, cell)]

    def _setting(self) -> list[str]:
        sweeps = self.sides or [self]
        return distinct(
            line for own in sweeps for line in overview.setting(own.info, own._labels, distinct_examples(own.info))
        )

    def _overview(self) -> list[str]:
        return [*overview.of_sweep(self.info, self._setting()), *direct.balance(self.info, self.effect)]

    def _blocks(self) -> Sequence[DisplayBlock]:
        cells = overview.shown_cells(self.dims, self._effects.by_size)
        return [*self._overview(), *self._ranking(cells)._blocks()]

    # Tables and files.

    def texts(self) -> "DataFrame":
        """Under a `TextScore`, a DataFrame of every continuation, with its example, run, cell, draw and score."""
        if self.judged is None:
            raise PatchkitError("This result has no texts. Sweep with a TextScore as the metric, and read that result.")
        return self.judged.table(self.info["kept"], self.prompts, self._labels)

    def to_pandas(self, *, per_example: bool = False) -> "DataFrame":
        """A DataFrame with a row per cell, or per example and cell with the `meta` columns.

        The effect of a group of examples is the sum of their `numerator` over the sum of their `denominator`.
        """
        return self._labelled(per_example).to_pandas()

    def to_xarray(self, *, per_example: bool = False) -> "DataArray":
        """A DataArray of `effect`, or of `per_example` with its parts and `meta`; `exact` is a coordinate too."""
        return self._labelled(per_example).to_xarray()

    def _labelled(self, per_example: bool) -> LabelledValues:
        attrs = {**self.info, "warnings": self.warnings}
        if not per_example:
            return LabelledValues(axes=self.coords, effect=self.effect, exact=self.exact, attrs=attrs)
        self._need_examples("A table with per_example=True")
        below = np.broadcast_to(1.0, self.numerator.shape) if self.denominator is None else self.denominator
        return LabelledValues(
            axes={"example": self.info["kept"], **self.coords},
            effect=self.per_example,
            exact=self.exact,
            attrs=attrs,
            parts={"numerator": self.numerator, "denominator": below},
            prompts=self.prompts,
            meta=self.meta,
        )

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, atomically. It opens with no model at hand."""
        write_file(path, "Result", *self._packed())

    @staticmethod
    def load(path: FilePath) -> "Result":
        """Open a file that `save` wrote."""
        return unpack(*read_file(path, "Result"))

    def _packed(self) -> storage.Packed:
        return storage.pack(vars(self) | {"coords": self.coords})


class Contrast(Result):
    """What `contrast` returns: a `Result` whose `numerator` is one row of differences.

    The examples, their values and their baselines stay in the two `sides`.
    """

    @property
    def warnings(self) -> list[str]:
        named = zip(self.info["contrast"]["names"], self.sides, strict=True)
        return list(warning_rules.of_contrast({name: side.warnings for name, side in named}, self._infos))

    def sel(self, /, **labels: object) -> Result:
        return contrast(*(side.sel(**labels) for side in self.sides))

    def groupby(self, column: str) -> Groups[Result]:
        first, second = (side.groupby(column) for side in self.sides)
        if first.keys() != second.keys():
            raise PatchkitError(
                f"The sides of this contrast have different groups of {column!r}: {subsets.some_of(first)} against "
                f"{subsets.some_of(second)}. Choose those that they share with sel."
            )
        return Groups(column, {value: contrast(first[value], second[value]) for value in first})

    def summed(self, width: int) -> Result:
        return contrast(*(side.summed(width) for side in self.sides))

    def texts(self) -> "DataFrame":
        from patchkit.results.text_table import stacked

        named = zip(self.info["contrast"]["names"], self.sides, strict=True)
        return stacked({name: side.texts() for name, side in named}, ["side"])

    @cached_property
    def _effects(self) -> Effects:
        first, second = self.sides
        return Difference(first._effects, second._effects, first._paired_with(second))

    def _need_examples(self, what: str) -> None:
        raise PatchkitError(f"{what} needs each example's values, which a contrast lacks. Use one of its sides.")

    def _chooser(self, *, signed: bool) -> Chooser:
        raise PatchkitError("A contrast says where two results differ, not what either needs. Choose from one of them.")

    def _sentences(self) -> list[str]:
        return list(paragraph.of_contrast(self.info["contrast"]["names"], *(side._sentences() for side in self.sides)))

    def _counted(self) -> str:
        first, second = (len(side.prompts) for side in self.sides)
        if self.info["contrast"]["paired"]:
            return quantified(first, "paired example")
        return f"{first:,} and {second:,} examples"

    def _overview(self) -> list[str]:
        return [
            overview.contrast_heading(self.info["contrast"], self.sides[0].info),
            *self._setting(),
            f"detected() finds {len(self.detected()):,} of {self.effect.size:,} cells.",
        ]

    def _packed(self) -> storage.Packed:
        headers, arrays = storage.join(side._packed() for side in self.sides)
        return {"sides": headers, "info": self.info}, arrays


def contrast(a: Result, b: Result) -> Contrast:
    """The effects of `a` minus those of `b`, as a `Result` with intervals, findings and a plot.

    Examples are paired where both results have the same prompts, and are otherwise treated as independent.

    Args:
        a: A result, such as a group, a task or a model.
        b: Another, of the same cells and metric.
    """
    for side in a, b:
        if not isinstance(side, Result) or side.sides:
            found = "a contrast" if isinstance(side, Result) else f"a {type(side).__name__}"
            raise PatchkitError(f"contrast takes the Results of two sweeps or groups, not {found}. Pick one of each.")
    check_one_grid([("The first result", a._labels), ("the second", b._labels)])
    # A judge's scores have one unit, however the texts were written.
    units = [side.info["metric_facts"]["function"] if side.judged else side.info["metric"] for side in (a, b)]
    if units[0] != units[1]:
        raise PatchkitError(
            f"{a.info['metric']} and {b.info['metric']} are in different units, so their difference means nothing. "
            "Use one metric in both, or set them side by side with Comparison.summary."
        )
    info = cast(Info, dict(entry for entry in a.info.items() if entry in b.info.items()))
    info["contrast"] = ContrastFacts(names=titles.side_names(a.info, b.info), paired=a._paired_with(b).paired)
    if direct.is_direct(info):
        info["rest"] = a.info["rest"] - b.info["rest"]
    return Contrast(
        numerator=(a.effect - b.effect)[None],
        coords=a._labels,
        info=info,
        prompts=[],
        ticks={dim: ticks for dim, ticks in a.ticks.items() if b.ticks.get(dim) == ticks},
        exact=a.exact & b.exact,
        sides=(a, b),
    )


def unpack(header: FileHeader, arrays: FileArrays) -> Result:
    """A result or a contrast from its part of a file."""
    result: Result
    with storage.refusing_odd_headers():
        if "sides" in header:
            result = contrast(*starmap(unpack, storage.split(header["sides"], arrays)))
            result.info.update(header["info"])
        else:
            result = Result(**storage.unpack(header, arrays))
        _ = result._effects  # what does not fit together fails now, and not at its first use
    return result


def baseline_means(baselines: Mapping[str, Float[np.ndarray, " example"]]) -> Info:
    """The entries of `info` that follow from the kept examples' baselines; `None` for what is unknown."""
    means = {name: float(values.mean()) if np.isfinite(values).all() else None for name, values in baselines.items()}
    gaps = baselines.get("clean_logit_diff", np.array([np.nan]))
    means["accuracy"] = means.pop("correct", None)
    means["accuracy_over_foil"] = None if np.isnan(gaps).any() else float((gaps > 0).mean())
    return cast(Info, means)
