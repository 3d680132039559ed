"""The vectors that a user supplies, and the one place where they are resolved for a site and layer."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from patchkit.errors import PatchkitError, is_integer
from patchkit.models.sites import Activation, Sites
from patchkit.planning.where import Position
from patchkit.sites import UNIT_AXIS, Tap

Array = Tensor | np.ndarray

_AXES = "layer", "example", "position", "head", "expert", "feature"


@runtime_checkable
class Labelled(Protocol):
    """An array from `activations`, or one computed from those. Naming xarray's class would import it."""

    @property
    def dims(self) -> tuple[Hashable, ...]: ...

    @property
    def coords(self) -> Mapping[Hashable, "Labelled"]: ...

    def __getitem__(self, key: object) -> "Labelled": ...

    def transpose(self, *dims: Hashable) -> "Labelled": ...

    def to_numpy(self) -> np.ndarray: ...


class VectorsByLayer(ABC):
    """Something that gives `Steer` a vector for each of some layers."""

    @abstractmethod
    def vector_layers(self) -> list[int]: ...

    @abstractmethod
    def vector_at(self, tap: Tap, sites: Sites) -> Array:
        """For one of those layers, in the model that has these sites."""


Supplied = Array | Labelled | VectorsByLayer | Mapping[int, Array | Labelled]


class Labels(NamedTuple):
    """What the rows of some vectors are for. Along an axis that is None, one serves all."""

    examples: tuple[int, ...] | None = None  # by their index in the task
    positions: tuple[Position, ...] | None = None
    names_positions: bool = False  # if not, those labels only count the tokens that were read
    stretch: tuple[Position, ...] | None = None  # those tokens, if it is known which they are
    is_padding: tuple[bool, ...] = ()  # for each row, if there are positions
    prompts: tuple[object, ...] | None = None  # of the examples, if they are known


class Vectors(NamedTuple):
    rows: Activation  # example by example, and within one by position
    labels: Labels


def layers_of(supplied: object) -> list[int] | None:
    """Those for which it has a vector. None if it serves any layer."""
    if isinstance(supplied, VectorsByLayer):
        return supplied.vector_layers()
    if isinstance(supplied, Mapping):
        return list(supplied)
    if isinstance(supplied, Labelled) and "layer" in supplied.dims:
        return supplied["layer"].to_numpy().tolist()
    return None


def has_positions(supplied: object) -> bool:
    if isinstance(supplied, dict):
        return any(map(has_positions, supplied.values()))
    return isinstance(supplied, Labelled) and "position" in supplied.dims


def vectors_at(supplied: Supplied, tap: Tap, sites: Sites, *, examples: int, by_unit: bool) -> Vectors:
    """`examples` is how many rows the task has. A tensor keeps its gradient."""
    name = _name(tap)
    own = of_layer(supplied, tap, sites)
    place = sites.places[tap]
    forms = [(place.units * place.features,), (place.units, place.features)]
    if by_unit:
        forms += [(place.features,), (1, place.features)]
    width = place.features if by_unit else place.units * place.features

    if isinstance(own, Labelled):
        numbers, labels = _unlabelled(own, name)
        count = len(numbers)
        if numbers.shape[1:] not in forms:
            raise PatchkitError(f"{name} has vectors of the shape {tuple(numbers.shape[1:])}. Give ({width},).")
    else:
        numbers = own if isinstance(own, Tensor) else torch.from_numpy(np.array(own))
        shape = tuple(numbers.shape)
        if by_unit and examples > 1 and shape == (examples, place.features) == (place.units, place.features):
            raise PatchkitError(
                f"{name} has the shape {shape}, which may be a row for each example or for each {UNIT_AXIS[tap.site]}. "
                f"Give {(examples, 1, place.features)} for the first, or {(1, *shape)} for the second."
            )
        count, form = (1, shape) if shape in forms or not shape else (shape[0], shape[1:])
        if form not in forms or count not in (1, examples):
            each = f", or ({examples}, {width}) with a row for each example of the task" if examples > 1 else ""
            raise PatchkitError(f"{name} has the shape {shape}. Give ({width},){each}.")
        labels = Labels(examples=tuple(range(examples)) if count > 1 else None)

    rows = numbers.reshape(count, -1, place.features).expand(-1, place.units, -1)
    padding = None if labels.positions is None else rows.isnan().flatten(1).all(1)
    if not (numbers if padding is None else rows[~padding]).isfinite().all():
        raise PatchkitError(
            f"{name} holds NaN or infinity. Give finite numbers. If it is the difference of two arrays, which keeps "
            "only the example labels that both have, take their means first."
        )
    return Vectors(rows, labels if padding is None else labels._replace(is_padding=tuple(padding.tolist())))


def of_layer(supplied: Supplied, tap: Tap, sites: Sites) -> Array | Labelled:
    layers = layers_of(supplied)
    if layers is None:
        assert isinstance(supplied, Array | Labelled)
        return supplied
    names = tap.layer, tap.layer - len(sites.blocks)
    found = [number for number, own in enumerate(layers) if is_integer(own) and own in names]
    if len(found) != 1:
        raise PatchkitError(
            f"{_name(tap)} has {len(found) or 'no'} entries for that layer, among {layers}. Choose other layers, or "
            "give one layer's vector, such as array.sel(layer=...), which then serves any."
        )
    if isinstance(supplied, VectorsByLayer):
        return supplied.vector_at(tap, sites)
    if isinstance(supplied, Mapping):
        return of_layer(supplied[layers[found[0]]], tap, sites)
    assert isinstance(supplied, Labelled)
    return supplied[{"layer": found[0]}]


def _name(tap: Tap) -> str:
    return f"The value for {tap.site} of layer {tap.layer}"


def _unlabelled(array: Labelled, name: str) -> tuple[Tensor, Labels]:
    """Its vectors, one for each example and position."""
    if unknown := [axis for axis in array.dims if axis not in _AXES]:
        raise PatchkitError(
            f"{name} has the axis {unknown[0]!r}, and may have only {', '.join(_AXES)}. Take one entry with "
            ".sel(...), or average over it."
        )
    for axis in {"head", "expert"}.intersection(array.dims):
        array = array[{axis: array[axis].to_numpy().argsort()}]
    array = array.transpose(*(axis for axis in _AXES if axis in array.dims))
    along = {axis: tuple(array[axis].to_numpy().tolist()) for axis in ("example", "position") if axis in array.dims}
    for axis, labels in along.items():
        if not labels or len(set(labels)) < len(labels):
            raise PatchkitError(f"{name} needs one entry for each {axis}, and has {list(labels)}. Label them anew.")
    stretch = ""
    names_positions = "position" in along and array["position"].to_numpy().dtype.kind not in "iu"
    if "position" in along and "stretch" in array.coords:
        stretch = str(array["stretch"].to_numpy().flat[0])
        names_positions = not stretch
    has_prompts = "prompt" in array.coords and array["prompt"].dims == ("example",)
    numbers = torch.from_numpy(np.array(array.to_numpy()))
    return numbers.reshape(-1, *numbers.shape[len(along) :]), Labels(
        examples=along.get("example"),
        positions=along.get("position"),
        names_positions=names_positions,
        stretch=tuple(json.loads(stretch)) if stretch else None,
        prompts=tuple(array["prompt"].to_numpy().tolist()) if has_prompts else None,
    )
