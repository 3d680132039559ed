"""A result's values for pandas and xarray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray

_OWN_COLUMNS = ("example", "corruption", "metric", "effect", "exact", "prompt", "numerator", "denominator")


@dataclass(frozen=True, kw_only=True)
class LabelledValues:
    """A value for each cell, or for each example and cell. Only the latter has the last three fields."""

    axes: Mapping[str, Sequence[object]]
    effect: Float[np.ndarray, "*axes"]
    exact: Bool[np.ndarray, "*grid"]
    attrs: dict[str, object]
    parts: dict[str, Float[np.ndarray, "*axes"]] = field(default_factory=dict)  # of a ratio
    prompts: Sequence[str] = ()
    meta: Mapping[str, Sequence[object]] = field(default_factory=dict)

    def to_pandas(self) -> "DataFrame":
        import pandas

        columns = {"effect": self.effect, "exact": np.broadcast_to(self.exact, self.effect.shape), **self.parts}
        index = pandas.MultiIndex.from_product(self.axes.values(), names=list(self.axes))
        frame = pandas.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()
        if self.prompts:
            for name, values in {"prompt": self.prompts, **self._meta_columns()}.items():
                frame[name] = _array(values, text=object).repeat(self.exact.size)
        frame.attrs = self.attrs
        return frame

    def to_xarray(self) -> "DataArray":
        import xarray

        dims = list(self.axes)
        coords = {
            **{dim: _array(labels) for dim, labels in self.axes.items()},
            "exact": (dims[-self.exact.ndim :], self.exact),
            **{name: (dims, part) for name, part in self.parts.items()},
            **{name: ("example", _array(values)) for name, values in self._meta_columns().items()},
        }
        return xarray.DataArray(self.effect, dims=dims, coords=coords, name="effect", attrs=self.attrs)

    def _meta_columns(self) -> dict[str, Sequence[object]]:
        taken = {*_OWN_COLUMNS, *self.axes}
        return {f"meta_{name}" if name in taken else name: values for name, values in self.meta.items()}


def _array(labels: Sequence[object], text: type = str) -> np.ndarray:
    """NumPy would turn the numbers of a mixed list, such as [0, "last"], into text, and lists into another axis."""
    kinds = {*map(type, labels)}
    if kinds == {str}:
        return np.array(labels, text)
    return np.array(labels) if kinds in ({int}, {float}, {int, float}, {bool}) else np.fromiter(labels, object)
