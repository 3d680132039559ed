"""Patches, checked against the model and compiled to arrays."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from patchkit.ablations import Ablation
from patchkit.bases import Component, basis_of
from patchkit.errors import PatchkitError, is_integer
from patchkit.patchers import Patch, Position, Shape
from patchkit.planning.axes import Axes, Coords
from patchkit.planning.ragged import Index, Mask, Ragged
from patchkit.planning.taps import UNIT_AXIS, Entry, Tap

WHOLE = -1  # in place of a unit
NONE = -1  # in place of keys or a component


@dataclass(frozen=True)
class Outside:
    """Every position but these. Each gets what a patch of all positions would give it."""

    inside: "Where"


Where = tuple[Position, ...] | Outside  # positions that are patched together


def _named(where: Where) -> tuple[Position, ...]:
    return _named(where.inside) if isinstance(where, Outside) else where


@dataclass(frozen=True)
class Cells:
    """Each cell is a few members. A member writes a value at a tap, a unit and a where."""

    taps: list[Tap]
    wheres: list[Where]
    values: list[Any]  # as in a `Patch`, but with a basis in place of its components
    members: Ragged  # of each cell
    tap: Index  # of each member, as are the rest
    unit: Index
    where: Index
    value: Index
    keys: Index  # a where
    component: Index

    @cached_property
    def functions(self) -> list[Any]:
        """For each value, the function or basis that computes what is written; None if it is written as it is."""
        return [basis_of(value) or (value if callable(value) else None) for value in self.values]

    @cached_property
    def is_function(self) -> Mask:
        return np.array([callable(value) for value in self.values])

    @cached_property
    def is_input(self) -> Mask:
        return np.array([tap.layer == 0 and tap.site in ("resid_pre", "embeddings") for tap in self.taps])

    @cached_property
    def layer_spread(self) -> Index:
        """How many layers each cell reaches across."""
        layer = np.array([tap.layer for tap in self.taps])[self.tap]
        return self.members.reduce(np.maximum, layer) - self.members.reduce(np.minimum, layer) + 1

    @property
    def positions(self) -> set[Position]:
        """All that its wheres name."""
        return {at for where in self.wheres for at in _named(where)}

    def entries(self, depth_for: Callable[[Tap], int]) -> Index:
        """The depth at which each cell joins a pass."""
        return self.members.reduce(np.minimum, np.array([depth_for(tap) for tap in self.taps])[self.tap])

    def taps_of(self, cells: Index) -> list[Tap]:
        return [self.taps[number] for number in np.unique(self.tap[self.members.items(cells)[1]])]

    def axes(self, coords: Coords) -> Axes:
        depth, first = self.entries(lambda tap: Entry.latest_for(tap).depth), self.members.starts
        site = np.unique([tap.site for tap in self.taps], return_inverse=True)[1][self.tap[first]]
        return Axes(coords, depth, site, np.lexsort((depth, self.where[first])))

    def with_members(self, members: Index) -> "Cells":
        """A cell for each of these members."""
        columns = {name: getattr(self, name)[members] for name in _COLUMNS}
        return replace(self, members=Ragged(np.ones_like(members)), **columns)

    def with_cell(self, taps: list[Tap]) -> "Cells":
        """One more cell, which takes all of these taps from the other run, or from the ablation."""
        own_taps, wheres = [*dict.fromkeys([*self.taps, *taps])], [*dict.fromkeys([*self.wheres, ("all",)])]
        values = self.values if any(value is None for value in self.values) else [*self.values, None]
        value = next(number for number, value in enumerate(values) if value is None)
        rows = np.array([(own_taps.index(tap), WHOLE, wheres.index(("all",)), value, NONE, NONE) for tap in taps])
        columns = [np.append(getattr(self, name), added) for name, added in zip(_COLUMNS, rows.T, strict=True)]
        return Cells(own_taps, wheres, values, Ragged(np.append(self.members.counts, len(taps))), *columns)


_COLUMNS = "tap", "unit", "where", "value", "keys", "component"
NO_CELLS = Cells([], [], [], Ragged(np.arange(0)), *[np.arange(0)] * len(_COLUMNS))


def compile_cells(cells: Iterable[tuple[Any, Any]], shape: Shape, *, merge: bool = True) -> Cells:
    """From each cell's name and patches.

    With `merge`, patches of a cell that have no value and differ in their position alone become one member.
    """
    numbering = _Numbering(shape, merge)
    compiled = [numbering.members(place, patches) for place, patches in cells]
    columns = np.array([member for members in compiled for member in members], dtype=int).reshape(-1, len(_COLUMNS)).T
    taps = [Tap(site, int(layer)) for site, layer in numbering.taps]
    return Cells(taps, list(numbering.wheres), numbering.values, Ragged(np.array([*map(len, compiled)])), *columns)


class _Numbering:
    """Gives taps, wheres and values a number as they turn up."""

    def __init__(self, shape: Shape, merge: bool) -> None:
        self.taps: dict[tuple[str, int], int] = {}
        self.wheres: dict[Where, int] = {}
        self.values: list[Any] = []
        self._shape, self._merge = shape, merge
        self._units: list[int] = []
        self._value_numbers: dict[Hashable, int] = {}

    def members(self, place: Any, patches: Any) -> list[tuple[int, ...]]:
        merged: dict[tuple[Any, ...], dict[Any, None]] = {}
        for patch in patches if isinstance(patches, Iterable) else [patches]:
            if not isinstance(patch, Patch):
                raise PatchkitError(f"The cell {place} holds {patch!r}. Return a list of patchkit.Patch.")
            at = patch.at if isinstance(patch.at, tuple | Outside) else (patch.at,)
            apart = None if self._merge and patch.value is None and not isinstance(at, Outside) else at
            keys = (
                NONE
                if patch.keys is None
                else self._where(patch.keys if isinstance(patch.keys, tuple) else (patch.keys,))
            )
            key = *self._tap_and_unit(patch), *self._value_and_component(patch.value), keys, apart
            merged.setdefault(key, {}).update(dict.fromkeys(() if apart else at))
        if not merged:
            raise PatchkitError(f"The cell {place} patches nothing. Return at least one Patch for it.")
        return [
            (tap, unit, self._where(apart or tuple(at)), value, keys, component)
            for (tap, unit, value, component, keys, apart), at in merged.items()
        ]

    def _where(self, where: Where) -> int:
        if where not in self.wheres:
            for at in _named(where):
                if not (isinstance(at, str) or is_integer(at)):
                    raise PatchkitError(
                        f"Unknown position {at!r}. Choose 'last', 'all', a token index, a span name, "
                        "'span.first', 'span.last' or 'span.next'."
                    )
            self.wheres[where] = len(self.wheres)
        return self.wheres[where]

    def _value_and_component(self, given: Any) -> tuple[int, int]:
        value, component = given if isinstance(given, Component) else (given, NONE)
        identity = value if isinstance(value, str | Ablation) else id(value)
        if identity not in self._value_numbers:
            self._value_numbers[identity] = len(self.values)
            self.values.append(value)
        return self._value_numbers[identity], component

    def _tap_and_unit(self, patch: Patch) -> tuple[int, int]:
        site, layer, unit = patch.site, self._shape._from_zero(patch.layer), patch.unit
        if (site, layer) not in self.taps:
            self._units.append(self._shape.units(site, layer) * (site in UNIT_AXIS))
            self.taps[site, layer] = len(self.taps)
        tap = self.taps[site, layer]
        if unit is None:
            return tap, WHOLE
        if not ((type(unit) is int or is_integer(unit)) and 0 <= unit < self._units[tap]):
            valid = f"0 to {self._units[tap] - 1}, or None for all" if self._units[tap] else "None"
            raise PatchkitError(f"The site {site!r} of layer {layer} has no unit {unit!r}. Choose {valid}.")
        return tap, unit
