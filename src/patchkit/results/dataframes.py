"""A result as a table of pandas or xarray."""

from typing import Any

import numpy as np
from jaxtyping import Float

from patchkit.results.record import Record

_OWN_COLUMNS = ("example", "corruption", "metric", "effect", "exact", "prompt", "numerator", "denominator")


def as_frame(result: Record, per_example: bool) -> Any:
    import pandas

    axes, values = _layout(result, per_example)
    columns = {"effect": values.ravel(), "exact": np.broadcast_to(result.exact, values.shape).ravel()}
    if per_example:
        columns |= {name: part.ravel() for name, part in _parts(result).items()}
    frame = pandas.DataFrame(columns, pandas.MultiIndex.from_product(axes.values(), names=list(axes))).reset_index()
    if per_example:
        for name, own in {"prompt": result.prompts, **meta_columns(result)}.items():
            frame[name] = _array(own, text=object).repeat(result.effect.size)
    frame.attrs = {**result.info, "warnings": result.warnings}
    return frame


def as_array(result: Record, per_example: bool) -> Any:
    import xarray

    axes, values = _layout(result, per_example)
    coords: dict[str, Any] = {dim: _array(labels) for dim, labels in axes.items()}
    coords["exact"] = (result.dims, result.exact)
    if per_example:
        coords |= {name: (list(axes), part) for name, part in _parts(result).items()}
        coords |= {name: ("example", _array(own)) for name, own in meta_columns(result).items()}
    attrs = {**result.info, "warnings": result.warnings}
    return xarray.DataArray(values, dims=list(axes), coords=coords, name="effect", attrs=attrs)


def _layout(result: Record, per_example: bool) -> tuple[dict[str, list[Any]], np.ndarray]:
    if not per_example:
        return result.coords, result.effect
    result._need_examples("A table with per_example=True")
    return {"example": result.info["kept"], **result.coords}, result.per_example


def meta_columns(result: Record) -> dict[str, list[Any]]:
    taken = {*_OWN_COLUMNS, *result.dims}
    return {f"meta_{name}" if name in taken else name: values for name, values in result.meta.items()}


def _array(labels: list[Any], text: type = str) -> np.ndarray:
    """NumPy would turn the numbers of a mixed list, such as [0, "last"], into text, and lists into another axis."""
    kinds = {*map(type, labels)}
    if kinds == {str}:
        return np.array(labels, text)
    return np.array(labels) if kinds in ({int}, {float}, {int, float}, {bool}) else np.fromiter(labels, object)


def _parts(result: Record) -> dict[str, Float[np.ndarray, "example *grid"]]:
    denominator = np.broadcast_to(1.0, result.numerator.shape) if result.denominator is None else result.denominator
    return {"numerator": result.numerator, "denominator": denominator}
