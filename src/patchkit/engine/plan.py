"""A patcher's grid, checked against the model and compiled to arrays."""

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from jaxtyping import Bool

from patchkit.engine.arrays import Index, expand
from patchkit.errors import PatchkitError, is_integer
from patchkit.models.sites import UNIT_AXIS, Sites, Tap
from patchkit.patchers import Grid, Patch, Position
from patchkit.tasks.encoding import Encoded

WHOLE = -1  # in place of a unit
MOST_CELLS = {"exact": 200_000, "attribution": 4_000_000}
MOST_VALUES = 250_000_000  # examples × cells × corruptions × metrics


class Plan:
    """Cells as runs of members. A member is a tap, a unit and a set of positions (a "where")."""

    def __init__(self, grid: Grid, sites: Sites, method: str = "exact", copies: int = 1) -> None:
        self.coords = {str(dim): _labels(dim, labels) for dim, labels in grid.coords.items()}
        self.shape = tuple(map(len, self.coords.values()))
        self.size = prod(self.shape)
        _check_size(self.size, method, copies)
        self._sites = sites
        self._taps: dict[tuple[str, int], int] = {}
        self._wheres: dict[tuple[Position, ...], int] = {}
        self._units: list[int] = []
        cells = [self._members(place, grid.cell(*place)) for place in product(*self.coords.values())]
        self.taps = [Tap(site, int(layer)) for site, layer in self._taps]
        self.wheres = list(self._wheres)
        self.counts = np.array([len(members) for members in cells])
        self.offsets = np.cumsum(self.counts) - self.counts
        self.tap, self.unit, self.where = np.array([member for members in cells for member in members]).T
        # Twice the first layer, plus one if nothing before the MLP's output is patched there.
        entries = np.array([2 * tap.layer + (tap.site in ("mlp_out", "resid_post")) for tap in self.taps])
        self.entry: Index = np.minimum.reduceat(entries[self.tap], self.offsets)
        layers = np.array([tap.layer for tap in self.taps])[self.tap]
        self.reads_patterns = any(tap.site == "pattern" for tap in self.taps)
        self.spread: Index = np.maximum.reduceat(layers, self.offsets) - self.entry // 2 + 1  # in layers
        self.order: Index = np.lexsort((self.entry, self.where[self.offsets]))

    def _members(self, place: tuple[Any, ...], patches: Iterable[Patch]) -> list[tuple[int, int, int]]:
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
        return [(*key, self._wheres.setdefault(tuple(at), len(self._wheres))) for key, at in merged.items()]

    def _tap_and_unit(self, patch: Patch) -> tuple[int, int]:
        site, layer, unit = patch.site, patch.layer, patch.unit
        if (site, layer) not in self._taps:
            self._units.append(self._sites.place(site, layer).units * (site in UNIT_AXIS))
            self._taps[site, layer] = len(self._taps)
        tap = self._taps[site, layer]
        if unit is None:
            return tap, WHOLE
        if not ((type(unit) is int or is_integer(unit)) and 0 <= unit < self._units[tap]):
            valid = f"0 to {self._units[tap] - 1}, or None for all" if self._units[tap] else "None"
            raise PatchkitError(f"The site {site!r} of layer {layer} has no unit {unit!r}. Choose {valid}.")
        return tap, unit

    def members(self, cells: Index) -> tuple[Index, Index]:
        """Every member of `cells`: which of them it belongs to, and its index in the plan."""
        owner, rank = expand(self.counts[cells])
        return owner, self.offsets[cells][owner] + rank

    def masks(self, example: Encoded) -> Bool[np.ndarray, "where position"]:
        return np.array([np.any([example.mask(at) for at in where], axis=0) for where in self.wheres])

    def name(self, cell: int) -> str:
        indices = np.unravel_index(cell, self.shape)
        return ", ".join(
            f"{dim} {labels[int(i)]}" for (dim, labels), i in zip(self.coords.items(), indices, strict=True)
        )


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
