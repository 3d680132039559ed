"""A patcher's grid, checked against the model and compiled to arrays."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np

from patchkit.errors import PatchkitError, is_integer
from patchkit.patchers import Grid, Patch, Position
from patchkit.planning.ragged import Index, Ragged
from patchkit.planning.taps import UNIT_AXIS, Entry, Tap

WHOLE = -1  # in place of a unit
MOST_CELLS = {"exact": 200_000, "attribution": 4_000_000}
MOST_VALUES = 250_000_000  # examples × cells × corruptions × metrics

Where = tuple[Position, ...]  # positions that are patched together


@dataclass(frozen=True)
class Cells:
    """Each cell is a few members. A member is a tap, a unit and a where."""

    coords: dict[str, Sequence[Any]]
    taps: list[Tap]
    wheres: list[Where]
    members: Ragged  # of each cell
    tap: Index  # of each member, as are the next two
    unit: Index
    where: Index

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def size(self) -> int:
        return len(self.members.counts)

    @cached_property
    def layer_spread(self) -> Index:
        """How many layers each cell reaches across."""
        layer = np.array([tap.layer for tap in self.taps])[self.tap]
        return self.members.reduce(np.maximum, layer) - self.members.reduce(np.minimum, layer) + 1

    def entries(self, depth_for: Callable[[Tap], int]) -> Index:
        """The depth at which each cell joins a pass."""
        return self.members.reduce(np.minimum, np.array([depth_for(tap) for tap in self.taps])[self.tap])

    @cached_property
    def order(self) -> Index:
        """All cells, with those side by side that run well together."""
        return np.lexsort((self.entries(lambda tap: Entry.latest_for(tap).depth), self.where[self.members.starts]))

    def taps_of(self, cells: Index) -> list[Tap]:
        return [self.taps[number] for number in np.unique(self.tap[self.members.items(cells)[1]])]

    def name(self, cell: int) -> str:
        indices = np.unravel_index(cell, self.shape)
        return ", ".join(
            f"{dim} {labels[int(i)]}" for (dim, labels), i in zip(self.coords.items(), indices, strict=True)
        )


def compile_grid(grid: Grid, units: Callable[[str, int], int], method: str = "exact", copies: int = 1) -> Cells:
    """`units(site, layer)` counts a tap's heads or neurons, and refuses a tap that the model lacks."""
    coords = {str(dim): _labels(dim, labels) for dim, labels in grid.coords.items()}
    _check_size(prod(map(len, coords.values())), method, copies)
    numbering = _Numbering(units)
    cells = [numbering.members(place, grid.cell(*place)) for place in product(*coords.values())]
    tap, unit, where = np.array([member for members in cells for member in members]).T
    taps = [Tap(site, int(layer)) for site, layer in numbering.taps]
    return Cells(coords, taps, list(numbering.wheres), Ragged(np.array([*map(len, cells)])), tap, unit, where)


class _Numbering:
    """Gives taps and wheres a number as they turn up."""

    def __init__(self, units: Callable[[str, int], int]) -> None:
        self.taps: dict[tuple[str, int], int] = {}
        self.wheres: dict[Where, int] = {}
        self._count_units = units
        self._units: list[int] = []

    def members(self, place: tuple[Any, ...], patches: Iterable[Patch]) -> list[tuple[int, int, int]]:
        listed = patches if isinstance(patches, Iterable) else [patches]
        merged: dict[tuple[int, int], dict[Position, None]] = {}
        for patch in listed:
            if not isinstance(patch, Patch):
                raise PatchkitError(f"The cell {place} holds {patch!r}. Return a list of patchkit.Patch.")
            if not (isinstance(patch.at, str) or is_integer(patch.at)):
                raise PatchkitError(
                    f"Unknown position {patch.at!r}. Choose 'last', 'all', a token index, a span name, "
                    "'span.first' or 'span.last'."
                )
            merged.setdefault(self._tap_and_unit(patch), {})[patch.at] = None
        if not merged:
            raise PatchkitError(f"The cell {place} patches nothing. Return at least one Patch for it.")
        return [(*key, self.wheres.setdefault(tuple(at), len(self.wheres))) for key, at in merged.items()]

    def _tap_and_unit(self, patch: Patch) -> tuple[int, int]:
        site, layer, unit = patch.site, patch.layer, patch.unit
        if (site, layer) not in self.taps:
            self._units.append(self._count_units(site, layer) * (site in UNIT_AXIS))
            self.taps[site, layer] = len(self.taps)
        tap = self.taps[site, layer]
        if unit is None:
            return tap, WHOLE
        if not ((type(unit) is int or is_integer(unit)) and 0 <= unit < self._units[tap]):
            valid = f"0 to {self._units[tap] - 1}, or None for all" if self._units[tap] else "None"
            raise PatchkitError(f"The site {site!r} of layer {layer} has no unit {unit!r}. Choose {valid}.")
        return tap, unit


def _labels(dim: str, labels: Any) -> Sequence[Any]:
    listed = [] if isinstance(labels, str) or not isinstance(labels, Iterable) else list(labels)
    listed = [label.item() if hasattr(label, "item") else label for label in listed]
    if not listed or not all(isinstance(label, str | int | float) for label in listed):
        raise PatchkitError(f"The axis {dim!r} needs a list of at least one number or string, not {labels!r}.")
    if len(set(listed)) < len(listed):
        raise PatchkitError(f"The axis {dim!r} repeats a label in {listed}. List each once.")
    return listed


def _check_size(cells: int, method: str, copies: int) -> None:
    ways_out = "Choose fewer layers= or positions, or a coarser site"
    if cells > MOST_CELLS[method]:
        estimate = ', or method="attribution" with verify=' if method == "exact" else ""
        raise PatchkitError(
            f"The grid has {cells:,} cells, and the limit for {method} patching is {MOST_CELLS[method]:,}. "
            f"{ways_out}{estimate}."
        )
    if cells * copies > MOST_VALUES:
        raise PatchkitError(
            f"The result would hold {cells * copies:,} values (cells × examples × corruptions × metrics), "
            f"and the limit is {MOST_VALUES:,}. {ways_out}, or fewer examples."
        )
