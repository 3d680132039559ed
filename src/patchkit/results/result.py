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
from patchkit.results import statistics
from patchkit.results.display import Block, Displayed, Table, number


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
        below = self._parts[1]
        if below is not None and (np.abs(below.mean(0)) <= 1e-6 * np.abs(below).mean(0)).any():
            raise PatchkitError(
                f"The mean denominator of {self.info['metric']} is zero under {self.info['corruption']}: on "
                "average the corruption does not move what the metric divides by. Use a stronger corruption, or a "
                "metric that does not divide, such as LogitDifference(normalize=None)."
            )

    @cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Both parts as [example, cell], the denominator as one column if it is the same in every cell."""
        above = self.numerator.reshape(len(self.numerator), -1)
        if self.denominator is None:
            return above, None
        below = self.denominator.reshape(above.shape)
        return above, below[:, :1] if (below == below[:, :1]).all() else below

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
        return self.per_example.mean(0)

    @property
    def warnings(self) -> list[str]:
        """What a reader must know before trusting the numbers. Every display shows these."""
        found = []
        if (below := self._parts[1]) is not None:
            count, mean = len(below), below.mean(0)
            error = below.std(0, ddof=1) / np.sqrt(count) if count > 1 else np.zeros_like(mean)
            # A gap of a hundredth of a logit is no corruption to speak of, however steady it is.
            floor = max(0.01, 2 * self.info.get("rounding_error", 0)) * self.info["metric"].startswith(
                "LogitDifference("
            )
            worst = int((mean - 2 * error).argmin())
            if mean[worst] - 2 * error[worst] <= floor:
                spread = f" ± {number(error[worst])}" if count > 1 else ""
                found.append(
                    f"The mean denominator, {number(mean[worst])}{spread}, is not clearly above zero, so the "
                    "effects' scale and sign are unreliable."
                )
        if (probability := self.info["clean_probability"]) < 1e-5:
            found.append(
                f"The model hardly gives the answer even on the clean prompts: P(answer) is {number(probability)}. "
                "Check the text with task.show(model)."
            )
        # Against float32, an example's logit difference errs by several times what the self-check sees.
        if "16" in self.info["dtype"] and (rounding := self.info.get("rounding_error", 0)) > 0.03:
            found.append(
                f"In {self.info['dtype']}, rounding alone moves this model's logits by {number(rounding)}, and effects "
                "by more. Confirm the finding in float32, which pk.load gives."
            )
        if shifted := self.info["shifted"]:
            found.append(
                f"In {len(shifted)} of {len(self.numerator)} examples, unchanged words stand at other tokens in the "
                "counterfactual, so a token index patches one word onto another."
            )
        if not self.exact.all():
            found.append(
                f"{(~self.exact).sum():,} of {self.exact.size:,} cells are attribution estimates, not measurements."
            )
        return found

    def interval(self, level: float = 0.95, *, seed: int = 0) -> Float[np.ndarray, "2 *grid"]:
        """Lower and upper bounds on `effect`, from a bootstrap that resamples a ratio's parts together."""
        return statistics.interval(*self._parts, level, seed).reshape(2, *self.effect.shape)

    def top(self, k: int = 10) -> "Ranking":
        """The `k` cells with the largest effects, positive or negative."""
        check_count("k", k)
        return Ranking(self, self._by_size[:k])

    def detected(self, sd: float = 2) -> "Ranking":
        """The cells that lie more than `sd` standard deviations from the mean of all cells, largest first."""
        if not sd > 0:
            raise PatchkitError(f"sd must be positive, such as 2, not {sd!r}.")
        distance = np.abs(statistics.standardized(self.effect.ravel()))
        return Ranking(self, self._by_size[distance[self._by_size] > sd])

    @property
    def _by_size(self) -> np.ndarray:
        return np.argsort(-np.abs(self.effect.ravel()), kind="stable")

    def _place(self, cell: int) -> tuple[Any, ...]:
        indices = np.unravel_index(cell, self.effect.shape)
        return tuple(labels[index] for labels, index in zip(self.coords.values(), indices, strict=True))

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
        if self.info["window"] > 1 or ((below := self._parts[1]) is not None and below.shape[1] > 1):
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
        """A DataFrame with a row per cell, or per example and cell. Needs pandas."""
        pandas = optional("pandas")
        axes = {"example": self.info["kept"], **self.coords} if per_example else self.coords
        values = self.per_example if per_example else self.effect
        columns = {"effect": values.ravel(), "exact": np.broadcast_to(self.exact, values.shape).ravel()}
        frame = pandas.DataFrame(columns, pandas.MultiIndex.from_product(axes.values(), names=list(axes))).reset_index()
        if per_example:
            frame["prompt"] = np.array(self.prompts, dtype=object).repeat(self.effect.size)
        frame.attrs = {**self.info, "warnings": self.warnings}
        return frame

    def to_xarray(self, *, per_example: bool = False) -> Any:
        """A DataArray of `effect`, or of `per_example`, with `exact` as a coordinate. Needs xarray."""
        axes = {"example": self.info["kept"], **self.coords} if per_example else self.coords
        # NumPy would turn the numbers on a mixed axis, such as [0, "last"], into text.
        coords = {d: np.array(v, dtype=object if len({*map(type, v)}) > 1 else None) for d, v in axes.items()}
        return optional("xarray").DataArray(
            self.per_example if per_example else self.effect,
            dims=list(axes),
            coords={**coords, "exact": (self.dims, self.exact)},
            name="effect",
            attrs={**self.info, "warnings": self.warnings},
        )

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
            "baselines": baselines,
            **{n: arrays.get(prefix + n) for n in _ARRAYS},
        }
        return Result(**fields)

    def _setting(self) -> list[str]:
        """What all results of one comparison share."""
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

    def __init__(self, result: Result, cells: Iterable[int]) -> None:
        self._dims, self._warnings = result.dims, result.warnings
        self._rows: list[list[str]] = []
        self.estimated: set[Any] = set()
        for cell in cells:
            place, exact = result._place(cell), result.exact.flat[cell]
            key = place if len(place) > 1 else place[0]
            self[key] = float(result.effect.flat[cell])
            self.estimated |= set() if exact else {key}
            kind = [] if result.exact.all() else ["exact" if exact else "estimate"]
            self._rows.append([*map(str, place), number(self[key]), *kind])

    def _blocks(self) -> Sequence[Block]:
        table = Table([*self._dims, "effect", "kind"][: len(self._rows[0])], self._rows) if self._rows else "No cells."
        return [table, *(f"Warning: {warning}" for warning in self._warnings)]


def optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise PatchkitError(f"This needs {name}, which is optional. Install it with: pip install {name}") from error
