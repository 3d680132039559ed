"""The result of a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from patchkit.errors import PatchkitError, check_count, is_integer
from patchkit.files import FilePath, read_file, write_file
from patchkit.patchers import window
from patchkit.results import cautions
from patchkit.results.display import Block, Displayed, Table, number
from patchkit.results.effects import Effects
from patchkit.results.findings import find
from patchkit.results.migration import migrated
from patchkit.results.statistics import check_level


@dataclass(eq=False, repr=False, kw_only=True)
class Result(Displayed):
    """The effect of every cell of a grid, with each example's share.

    Attributes:
        numerator: The metric for each kept example and cell, averaged over draws.
        denominator: For a `Ratio`, its other part, in the same shape; otherwise `None`.
        coords: The labels along each axis.
        info: What a methods section needs: model, parts, seed, examples kept, baselines, engine, versions.
        prompts: The kept examples' prompts.
        baselines: Each kept example's clean and corrupted probability, log-probability and logit difference.
        ticks: Tokens or span names for the labels of a position axis.
        exact: Which cells are measurements. The others are attribution's estimates.
        estimate: After `verify=`, attribution's estimate of every cell, the verified ones too.
    """

    numerator: Float[np.ndarray, "example *grid"]
    denominator: Float[np.ndarray, "example *grid"] | None = None
    coords: dict[str, list[Any]]
    info: dict[str, Any]
    prompts: list[str]
    baselines: dict[str, Float[np.ndarray, " example"]] = field(default_factory=dict)
    ticks: dict[str, list[str]] = field(default_factory=dict)
    exact: Bool[np.ndarray, "*grid"]
    estimate: Float[np.ndarray, "*grid"] | None = None

    def __post_init__(self) -> None:
        if self._effects.divides_by_zero:
            raise PatchkitError(
                f"The mean denominator of {self.info['metric']} is zero under {self.info['corruption']}: on "
                "average the corruption does not move what the metric divides by. Use a stronger corruption, or a "
                "metric that does not divide, such as LogitDifference(normalize=None)."
            )

    @cached_property
    def _effects(self) -> Effects:
        return Effects(self.numerator, self.denominator)

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the grid's axes."""
        return tuple(self.coords)

    @cached_property
    def per_example(self) -> Float[np.ndarray, "example *grid"]:
        """The kept examples' values, in the task's order. For a `Ratio`, over the mean denominator."""
        return self.numerator if self.denominator is None else self.numerator / self.denominator.mean(0)

    @cached_property
    def effect(self) -> Float[np.ndarray, "*grid"]:
        """The mean over examples."""
        return self._effects.values.reshape(self.numerator.shape[1:])

    @property
    def warnings(self) -> list[str]:
        """What a reader must know before trusting the numbers. Every display shows these."""
        return [
            *cautions.unclear_denominator(self._effects, self.info),
            *cautions.unlikely_answers(self.baselines),
            *cautions.weak_corruption(self.baselines, self.info),
            *cautions.coarse_rounding(self.info),
            *cautions.shifted_words(self.info, len(self.numerator)),
            *cautions.estimated_cells(self.exact),
        ]

    def interval(self, level: float = 0.95, *, seed: int = 0) -> Float[np.ndarray, "2 *grid"]:
        """Lower and upper bounds on `effect`: Student's interval, or Fieller's for a ratio, widened for skew.

        The bounds are infinite where a ratio's denominator may be zero. They are not random, so `seed` has no effect.
        """
        check_level(level)
        if len(self.numerator) < 2:
            raise PatchkitError("An interval compares examples, and this result has one. Sweep at least two.")
        return self._effects.interval(level).reshape(2, *self.effect.shape)

    def top(self, k: int = 10) -> "Ranking":
        """The `k` cells with the largest effects, positive or negative."""
        check_count("k", k)
        return Ranking(self, self._effects.by_size[:k])

    def detected(self, sd: float | None = None) -> "Ranking":
        """The cells whose effect is clearly not zero and at least a tenth of the peak, largest first.

        The test allows for the number of cells. Below 20 examples a consistent sign will do, and the display says so.

        Args:
            sd: Use the rule of Zhang and Nanda instead: over this many standard deviations from the mean of all cells.
        """
        findings, by_size = find(self._effects, sd), self._effects.by_size
        return Ranking(self, by_size[findings.signs[by_size] != 0], findings.caveats)

    def _place(self, cell: int) -> tuple[Any, ...]:
        indices = np.unravel_index(cell, self.effect.shape)
        return tuple(labels[index] for labels, index in zip(self.coords.values(), indices, strict=True))

    def _key(self, cell: int) -> Any:
        place = self._place(cell)
        return place if len(place) > 1 else place[0]

    def _name(self, cell: int) -> str:
        place = self._place(cell)
        if self.dims in (("layer", "head"), ("layer", "neuron")):
            return f"{place[0]}.{place[1]}"
        name = ", ".join(f"{dim} {label}" for dim, label in zip(self.dims, place, strict=True))
        return name if len(place) == 1 else f"({name})"

    def summed(self, width: int) -> "Result":
        """Add up the single layers that `SlidingWindow(width)` patches together, to set beside that window."""
        check_count("width", width)
        layers = self.coords.get("layer", [])
        if (
            self.dims[0] != "layer"
            or not all(map(is_integer, layers))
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
            },
        )

    def plot(self, ax: Any = None, *, label: str | None = None) -> Any:
        """Draw a line with its 95% band, a heat map for two axes, or small multiples for three.

        Args:
            ax: Matplotlib axes to draw on; for three axes, one per panel.
            label: A legend entry for a line, to tell several results on one `ax` apart.

        Returns:
            The matplotlib figure.
        """
        from patchkit.results.plots import plot_result

        return plot_result(self, ax, label)

    def to_pandas(self, *, per_example: bool = False) -> Any:
        """A DataFrame with a row per cell, or per example and cell. Needs pandas.

        The effect of a group of examples is the sum of their `numerator` over the sum of their `denominator`.
        """
        pandas = optional("pandas")
        axes = {"example": self.info["kept"], **self.coords} if per_example else self.coords
        values = self.per_example if per_example else self.effect
        columns = {"effect": values.ravel(), "exact": np.broadcast_to(self.exact, values.shape).ravel()}
        if per_example:
            columns |= {name: part.ravel() for name, part in self._parts().items()}
        frame = pandas.DataFrame(columns, pandas.MultiIndex.from_product(axes.values(), names=list(axes))).reset_index()
        if per_example:
            frame["prompt"] = np.array(self.prompts, dtype=object).repeat(self.effect.size)
        frame.attrs = {**self.info, "warnings": self.warnings}
        return frame

    def to_xarray(self, *, per_example: bool = False) -> Any:
        """A DataArray of `effect`, or of `per_example` and its parts, with `exact` as a coordinate. Needs xarray."""
        axes = {"example": self.info["kept"], **self.coords} if per_example else self.coords
        # NumPy would turn the numbers on a mixed axis, such as [0, "last"], into text.
        coords = {d: np.array(v, dtype=object if len({*map(type, v)}) > 1 else None) for d, v in axes.items()}
        parts = {name: (list(axes), part) for name, part in self._parts().items()} if per_example else {}
        return optional("xarray").DataArray(
            self.per_example if per_example else self.effect,
            dims=list(axes),
            coords={**coords, "exact": (self.dims, self.exact), **parts},
            name="effect",
            attrs={**self.info, "warnings": self.warnings},
        )

    def _parts(self) -> dict[str, Float[np.ndarray, "example *grid"]]:
        denominator = np.broadcast_to(1.0, self.numerator.shape) if self.denominator is None else self.denominator
        return {"numerator": self.numerator, "denominator": denominator}

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, atomically. It opens with no model at hand."""
        write_file(path, "Result", *self._pack())

    @staticmethod
    def load(path: FilePath) -> "Result":
        """Open a file that `save` wrote."""
        return Result._unpack(*read_file(path, "Result"))

    def _pack(self, prefix: str = "") -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        arrays |= {f"baselines/{name}": values for name, values in self.baselines.items()}
        header = {
            "coords": self.coords,
            "info": self.info,
            "prompts": self.prompts,
            "ticks": self.ticks,
            "baselines": list(self.baselines),
        }
        return header, {prefix + name: array for name, array in arrays.items() if array is not None}

    @staticmethod
    def _unpack(header: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str = "") -> "Result":
        baselines = {name: arrays[f"{prefix}baselines/{name}"] for name in header["baselines"]}
        fields: dict[str, Any] = {
            **header,
            "info": migrated(header["info"]),
            "baselines": baselines,
            **{n: arrays.get(prefix + n) for n in _ARRAYS},
        }
        return Result(**fields)

    def _setting(self) -> list[str]:
        """What was patched, in which model and on how many examples."""
        info = self.info
        grid = " × ".join(f"{dim} ({len(labels)})" for dim, labels in self.coords.items())
        receivers = f", paths to {info['receivers']}" if "receivers" in info else ""
        dropped = "".join(f"; {len(indices)} dropped: {reason}" for reason, indices in info["dropped"].items())
        return [
            f"{info['patcher']}{receivers}, direction {info['direction']}, over {grid}",
            f"{info['model']} in {info['dtype']}; "
            f"{info['examples_kept']} of {info['examples_drawn']} examples kept{dropped}",
        ]

    def _blocks(self) -> Sequence[Block]:
        info = self.info
        noise = f"; noise std {number(info['noise_std'])}" if info["noise_std"] else ""
        return [
            f"Result: {info['labels']['metric']} under {info['labels']['corruption']}",
            *self._setting(),
            f"P(answer) is {number(info['clean_probability'])} clean and "
            f"{number(info['corrupted_probability'])} corrupted{noise}",
            *([info["verification"]["verdict"]] if "verification" in info else []),
            *self.top(5)._blocks(),
        ]


_ARRAYS = ("numerator", "denominator", "exact", "estimate")


class Ranking(Displayed, dict[Any, float]):
    """A dict from a cell's labels, such as `(9, 6)` or on one axis `19`, to its effect, largest first.

    Attributes:
        estimated: The keys whose values are attribution's estimates.
    """

    def __init__(self, result: Result, cells: Iterable[int], caveats: Sequence[str] = ()) -> None:
        self._dims = result.dims
        self._notes = [*caveats, *(f"Warning: {warning}" for warning in result.warnings)]
        self._rows: list[list[str]] = []
        self.estimated: set[Any] = set()
        all_exact = result.exact.all()
        for cell in cells:
            place, key, exact = result._place(cell), result._key(cell), result.exact.flat[cell]
            self[key] = float(result.effect.flat[cell])
            self.estimated |= set() if exact else {key}
            kind = [] if all_exact else ["exact" if exact else "estimate"]
            self._rows.append([*map(str, place), number(self[key]), *kind])

    def _blocks(self) -> Sequence[Block]:
        table = Table([*self._dims, "effect", "kind"][: len(self._rows[0])], self._rows) if self._rows else "No cells."
        return [table, *self._notes]


def optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise PatchkitError(f"This needs {name}, which is optional. Install it with: pip install {name}") from error
