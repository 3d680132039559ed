"""What each layer would predict, as `logit_lens` found it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from patchkit.coords import CellIndices
from patchkit.display import DisplayBlock, Displayed, TextTable, number, quantified, quoted, shortened
from patchkit.errors import PatchkitError, check_choice
from patchkit.plotting.plotted import Plotted
from patchkit.results.effects import Effects
from patchkit.results.sampling import WithCopies
from patchkit.results.scales import Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import DataArray, Dataset

QUANTITIES = {"probability": "P(answer)", "rank": "rank of the answer", "logit_diff": "logit difference"}
_MOST_COLUMNS = 6
_LONGEST_TOKEN = 16

Column = list[str]  # its heading, and a cell for each layer


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Lens(Displayed):
    """What `logit_lens` returns. `lens["rank"]` is one variable of `to_xarray()`.

    Attributes:
        setting: What ran, in words.
        warnings: What a reader must know before trusting the numbers. Every display shows these.
    """

    _data: "Dataset"  # always over run, example, layer and position
    _names_positions: bool  # whether a position means the same in every example, and is no count along a stretch
    setting: list[str]
    warnings: list[str]

    def __getitem__(self, name: str) -> "DataArray":
        data = self.to_xarray()
        check_choice("variable of a lens", name, [str(own) for own in data.variables])
        return data[name]

    def to_xarray(self) -> "Dataset":
        """A Dataset over example and layer, and over run and position where there are several.

        It has the answer's `probability`, `rank` (1 is the likeliest) and `logit_diff`, which are NaN without an
        answer or foil, and `top_token` and `top_probability` along the axis `top`. Among its coordinates, `token` is
        the one that was read, and `answer` and `foil` are those that were looked for.
        """
        single = [dim for dim in ("run", "position") if self._data.sizes[dim] == 1]
        return self._data.squeeze(single, drop=True)

    def to_pandas(self) -> "DataFrame":
        """A DataFrame with a row for each run, example, layer and position. The top tokens are lists."""
        data = self._data
        frame = data.drop_dims("top").to_dataframe(dim_order=data["rank"].dims).reset_index()
        for name, column in ("top_token", "top_tokens"), ("top_probability", "top_probabilities"):
            frame[column] = data[name].values.reshape(len(frame), -1).tolist()
        return frame[data.top_probability[..., 0].notnull().values.ravel()].reset_index(drop=True)

    def plot(
        self, quantity: str | None = None, *, example: int | None = None, ax: "Axes | Iterable[Axes] | None" = None
    ) -> "Figure":
        """Draw the answer's course through the layers over all examples, or the likeliest tokens of one.

        Args:
            quantity: `"logit_diff"`, `"probability"` or `"rank"`. A line is by default the first of those that every
                example has. A map of tokens is by default coloured by their own probability.
            example: Draw the map of this example, by its index in the task. With no answers, or with a stretch of
                positions, the first one's is the default.
            ax: Matplotlib axes to draw on; for a map, one for each run.

        Returns:
            The matplotlib figure.
        """
        from patchkit.plotting.lens import plot_courses, plot_tokens

        warnings = self._warning_lines
        if quantity is not None:
            check_choice("quantity", quantity, QUANTITIES)
        if example is None and self._has_courses:
            quantity = quantity or self._default_quantity
            _need(self._data, quantity)
            return plot_courses(dict(self._courses(quantity)), warnings, ax, is_rank=quantity == "rank")
        indices = self._data.example.values.tolist()
        if example is not None:
            check_choice("kept example", example, indices)
        data = self._data.sel(example=indices[0] if example is None else example)
        if quantity is not None:
            _need(data, quantity)
        return plot_tokens(data, quantity, QUANTITIES.get(quantity or ""), f"Logit lens. {_name(data)}", warnings, ax)

    @property
    def _has_courses(self) -> bool:
        return self._names_positions and _has(self._data, "probability")

    @property
    def _default_quantity(self) -> str:
        return "logit_diff" if _has(self._data, "logit_diff") else "probability"

    @property
    def _warning_lines(self) -> list[str]:
        return [f"Warning: {warning}" for warning in self.warnings]

    def _series(self) -> Iterator[tuple[str, "Dataset"]]:
        """Each run at each position, with the words that tell it from the others."""
        data = self._data
        for run, position in np.ndindex(data.sizes["run"], data.sizes["position"]):
            own = data.isel(run=run, position=position)
            words = {"run": own.run.item(), "position": f"at {own.position.item()}"}
            yield " ".join(text for dim, text in words.items() if data.sizes[dim] > 1), own

    def _courses(self, quantity: str) -> Iterator[tuple[str | None, Plotted]]:
        """Means with their intervals, but the median of ranks, which a few examples would otherwise decide."""
        _, originals = np.unique(self._data.prompt.values, return_inverse=True)
        sampling = WithCopies(originals.tolist())
        is_rank = quantity == "rank"
        for label, data in self._series():
            values = data[quantity].values
            effects = Effects(
                values, None, sampling, Scale(rounding=0, may_be_skewed=quantity != "logit_diff", bounds=None)
            )
            every = np.ones(values.shape[1], dtype=bool)
            at = "" if self._data.sizes["position"] > 1 else f" at {self._data.attrs['at']}"
            interval = partial(_interval, effects, (0, 1) if quantity == "probability" else (-np.inf, np.inf))
            course = Plotted(
                effect=np.median(values, axis=0) if is_rank else effects.values,
                exact=every,
                is_large=every,
                coords={"layer": data.layer.values.tolist()},
                ticks={},
                interval=None if is_rank or effects.count < 2 else interval,
                clearly_not_zero=partial(effects.clearly_not_zero, level=0.95),
                quantities=[f"{'median' if is_rank else 'mean'} {QUANTITIES[quantity]}"],
                subjects=[f"logit lens{at}"],
                corruptions=[self._data.attrs["corruption"]],
                has_corruption="corrupted" in self._data.run,
                is_contrast=False,
                examples=quantified(len(values), "example"),
            )
            yield label or None, course

    def _blocks(self) -> Sequence[DisplayBlock]:
        data = self._data
        is_one_series = data.sizes["run"] == data.sizes["position"] == 1
        blocks: list[DisplayBlock] = [*self.setting]
        if self._has_courses and is_one_series and data.sizes["example"] > 1:
            means = data[["probability", "logit_diff"]].mean("example", skipna=False)
            means["rank"] = data["rank"].median("example")
            blocks += ["Means over the examples, and the median rank:", _by_layer(data, _answer_columns(means))]
        elif self._has_courses and not is_one_series:
            quantity = self._default_quantity
            columns = [[label, *map(number, own[quantity].mean("example").values)] for label, own in self._series()]
            blocks += [f"Mean {QUANTITIES[quantity]}:", _by_layer(data, columns[:_MOST_COLUMNS])]
        first = data.isel(example=0)
        blocks.append(_name(first))
        if is_one_series:
            tops = [_token_column(f"top {top}", first.sel(top=top)) for top in first.top.values[:_MOST_COLUMNS]]
            blocks.append(_by_layer(data, [*_answer_columns(first), *tops]))
        elif self._names_positions:
            tops = [_token_column(label, own.isel(example=0, top=0)) for label, own in self._series()]
            blocks.append(_by_layer(data, tops[:_MOST_COLUMNS]))
        else:
            blocks += [_by_layer(data, _last_positions(first.sel(run=run), run)) for run in data.run.values]
        return [*blocks, *self._warning_lines]


def _interval(effects: Effects, bounds: tuple[float, float], layers: CellIndices) -> Float[np.ndarray, "2 layer"]:
    return effects.interval(0.95, layers).clip(*bounds)


def _has(data: "Dataset", quantity: str) -> bool:
    """Whether every example has it. A shorter stretch of positions is padded, but not its first."""
    return bool(data[quantity].isel(position=0).notnull().all())


def _need(data: "Dataset", quantity: str) -> None:
    if not _has(data, quantity):
        lacking = "a foil" if quantity == "logit_diff" else "an answer"
        raise PatchkitError(f"{quantity!r} needs {lacking} in every example that is drawn. Add one, or leave it out.")


def _name(example: "Dataset") -> str:
    sought = [
        f"{side} {quoted(example[side].item().strip() or ' ')}" for side in ("answer", "foil") if example[side].item()
    ]
    return "; ".join([f"Example {example.example.item()}: {quoted(example.prompt.item())}", *sought])


def _by_layer(data: "Dataset", columns: Sequence[Column]) -> TextTable:
    header, *rows = zip(["layer", *map(str, data.layer.values)], *columns, strict=True)
    return TextTable(header, rows)


def _answer_columns(data: "Dataset") -> list[Column]:
    known = [name for name in QUANTITIES if data[name].notnull().all()]
    return [[QUANTITIES[name], *map(number, data[name].values.ravel())] for name in known]


def _token_column(heading: str, data: "Dataset") -> Column:
    pairs = zip(data.top_token.values.ravel(), data.top_probability.values.ravel(), strict=True)
    return [heading, *(f"{shortened(repr(token), _LONGEST_TOKEN)} {probability:.2f}" for token, probability in pairs)]


def _last_positions(example: "Dataset", run: str) -> list[Column]:
    """The likeliest token at each."""
    best = example.isel(top=0).dropna("position", subset=["top_probability"]).tail(position=_MOST_COLUMNS)
    lead = "" if run == "clean" else f"{run}, "
    tokens = enumerate(best.token.values.tolist())
    return [_token_column(f"{lead}after {token!r}", best.isel(position=at)) for at, token in tokens]
