"""Patches, checked against the model and compiled to arrays."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from patchkit.ablations import Ablation
from patchkit.errors import PatchkitError, at_most, is_integer
from patchkit.facts import Label
from patchkit.own_values import From, Steer
from patchkit.patchers import Patch, Shape, check_labels
from patchkit.planning.ragged import Index, PerCell, PerMember, Ragged
from patchkit.planning.where import Position, Where
from patchkit.sites import UNIT_AXIS, Tap
from patchkit.values import ZEROS, Component, Condition, PatchValue, Value

MOST_CELLS = {"exact": 200_000, "attribution": 4_000_000}
MOST_VALUES = 250_000_000  # examples × cells × corruptions × metrics
WHOLE = -1  # in place of a unit
NONE = -1  # in place of keys, a component or a strength

Coords = dict[str, Sequence[Label]]


@dataclass(frozen=True)
class Axes:
    """The labelled axes of a result, and what the sweep's loop needs to know of each cell on them."""

    coords: Coords
    depth: PerCell  # how late in the model it begins to act
    kind: PerCell  # cells of different kinds take different ways through the engine
    order: Index  # all cells, with those side by side that run well together

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def size(self) -> int:
        return len(self.order)

    def name(self, cell: int) -> str:
        indices = dict(zip(self.coords, np.unravel_index(cell, self.shape), strict=True))
        return ", ".join(f"{dim} {labels[int(indices[dim])]}" for dim, labels in self.coords.items())


def checked_coords(given: Mapping[str, object], method: str, copies: int) -> Coords:
    """`copies` is how many values the result holds for each cell."""
    coords = {str(dim): _labels(dim, labels) for dim, labels in given.items()}
    check_size(prod(map(len, coords.values())), method, copies)
    return coords


def _labels(dim: str, labels: object) -> Sequence[Label]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise PatchkitError(f"The axis {dim!r} needs a list of at least one number or string, not {labels!r}.")
    listed = at_most(max(MOST_CELLS.values()), labels, f"The axis {dim!r}")
    if listed and isinstance(labels, range):  # whose labels are plain and distinct
        return listed
    listed = [label.item() if hasattr(label, "item") else label for label in listed]
    check_labels(dim, listed)
    return listed


def check_size(cells: int, method: str, copies: int) -> None:
    method = "exact" if method == "exact" else "attribution"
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


class Member(NamedTuple):
    """One patch of a cell, in numbers. `Cells` has a column for each field."""

    tap: int
    unit: int
    where: int
    value: int
    keys: int = NONE  # a where
    component: int = NONE
    strength: int = NONE
    turn: int = 0  # members of one tap are made in this order, which matters where one of them steers


@dataclass(frozen=True)
class Cells:
    """Each cell is a few members. A member writes a value at a tap, a unit and a where."""

    taps: list[Tap]
    wheres: list[Where]
    values: list[Value]
    default_value: Value  # of a patch that names none
    strengths: list[float]
    members: Ragged  # of each cell
    tap: PerMember
    unit: PerMember
    where: PerMember
    value: PerMember
    keys: PerMember
    component: PerMember
    strength: PerMember
    turn: PerMember

    @cached_property
    def is_idle(self) -> Bool[np.ndarray, " member"]:
        """Whether it steers with a strength of zero."""
        return np.array([*(strength == 0 for strength in self.strengths), False])[self.strength]

    @cached_property
    def changes_equal_values(self) -> Bool[np.ndarray, " value"]:
        return np.array([value.combination.changes_equal_values for value in self.values])

    @cached_property
    def is_input(self) -> Bool[np.ndarray, " tap"]:
        return np.array([tap.layer == 0 and tap.site in ("resid_pre", "embeddings") for tap in self.taps])

    @cached_property
    def layer(self) -> PerMember:
        return np.array([tap.layer for tap in self.taps])[self.tap]

    @cached_property
    def site(self) -> PerMember:
        """Numbered in alphabetical order."""
        return np.unique([tap.site for tap in self.taps], return_inverse=True)[1][self.tap]

    @cached_property
    def layer_spread(self) -> PerCell:
        """How many layers each cell reaches across."""
        return self.members.reduce(np.maximum, self.layer) - self.members.reduce(np.minimum, self.layer) + 1

    @property
    def everywhere(self) -> Where:
        """All positions, as a patch with no value has them."""
        return Where(("all",)).settled(None, self.default_value.kinds, is_scored=True)

    def entries(self, depth_for: Callable[[Tap], int]) -> PerCell:
        """The depth at which each cell joins a pass."""
        return self.members.reduce(np.minimum, np.array([depth_for(tap) for tap in self.taps])[self.tap])

    def taps_of(self, cells: Index) -> list[Tap]:
        return [self.taps[number] for number in np.unique(self.tap[self.members.items(cells)[1]])]

    def axes(self, coords: Coords) -> Axes:
        depth = self.entries(lambda tap: tap.latest_entry.depth)
        first = self.members.starts
        return Axes(coords, depth, kind=self.site[first], order=np.lexsort((depth, self.where[first])))

    def with_members(self, members: Index) -> "Cells":
        """A cell for each of these members."""
        columns = {name: getattr(self, name)[members] for name in Member._fields}
        return replace(self, members=Ragged(np.ones_like(members)), **columns)

    def for_each_unit(self, count: int) -> "Cells":
        """Each cell, which patches one unit or component, as `count` cells that patch one each."""
        members = Ragged(self.members.counts.repeat(count))
        original = self.members.starts.repeat(count)[members.owner] + members.rank
        columns = {name: getattr(self, name)[original] for name in Member._fields}
        swept = "component" if (self.unit == WHOLE).all() else "unit"
        columns[swept] = members.owner % count
        return replace(self, members=members, **columns)

    def with_cell(self, taps: list[Tap]) -> "Cells":
        """One more cell, which takes all of these taps from the other run, or from the ablation."""
        everywhere = self.everywhere
        all_taps = [*dict.fromkeys([*self.taps, *taps])]
        wheres = [*dict.fromkeys([*self.wheres, everywhere])]
        values = [*dict.fromkeys([*self.values, self.default_value])]
        added = [
            Member(all_taps.index(tap), WHOLE, wheres.index(everywhere), values.index(self.default_value))
            for tap in taps
        ]
        columns = {name: np.append(getattr(self, name), column) for name, column in _columns(added).items()}
        members = Ragged(np.append(self.members.counts, len(taps)))
        return replace(self, taps=all_taps, wheres=wheres, values=values, members=members, **columns)  # type: ignore[arg-type]


def _columns(members: list[Member]) -> dict[str, Index]:
    table = np.array(members, dtype=int).reshape(-1, len(Member._fields))
    return dict(zip(Member._fields, table.T, strict=True))


def compile_cells(
    cells: Iterable[tuple[object, Iterable[Patch]]], shape: Shape, conditions: Sequence[Condition], *, is_scored: bool
) -> Cells:
    """From each cell's name and patches. `is_scored` is whether the continuation is an answer, and not generated."""
    numbering = _Numbering(shape, conditions, is_scored)
    compiled = [numbering.members(name, patches) for name, patches in cells]
    return Cells(
        taps=[Tap(site, int(layer)) for site, layer in numbering.taps],
        wheres=list(numbering.wheres),
        values=numbering.values,
        default_value=numbering.default_value,
        strengths=numbering.strengths,
        members=Ragged(np.array([*map(len, compiled)], dtype=int)),
        **_columns([member for members in compiled for member in members]),
    )


def as_where(positions: object) -> Where:
    if isinstance(positions, Where):
        return positions
    return Where(positions if isinstance(positions, tuple) else (positions,))


class _Numbering:
    """Gives taps, wheres and values a number as they turn up."""

    def __init__(self, shape: Shape, conditions: Sequence[Condition], is_scored: bool) -> None:
        self.taps: dict[tuple[str, int], int] = {}
        self.wheres: dict[Where, int] = {}
        self.values: list[Value] = []
        self.strengths: list[float] = []
        self.default_value = Value.parse(None, conditions)
        self._shape = shape
        self._conditions = conditions
        self._is_scored = is_scored
        # What a mean or a donor gives a token depends on the other positions of its patch.
        self._merges = not any(condition.ablation for condition in conditions)
        self._units: list[int] = []  # of each tap
        self._value_numbers: dict[Hashable, int] = {}
        self._strength_numbers: dict[float, int] = {}
        self._where_numbers: dict[Hashable, list[int]] = {}

    def members(self, name: object, patches: Iterable[Patch]) -> list[Member]:
        """Patches that take the other run and differ in their positions alone become one member."""
        positions: dict[tuple[Member, bool | None, object], list[object]] = {}
        turns: dict[int, int] = {}  # by tap
        for patch in patches if isinstance(patches, Iterable) else [patches]:
            if not isinstance(patch, Patch):
                raise PatchkitError(f"The cell {name} holds {patch!r}. Return a list of patchkit.Patch.")
            keys = self._keys(patch)
            tap, unit = self._tap_and_unit(patch)
            value, component = self._value_and_component(patch.value)
            merges = self._merges and patch.value is None and not isinstance(patch.at, Where)
            member = Member(tap=tap, unit=unit, where=NONE, value=value, keys=keys, component=component)
            if isinstance(patch.value, Steer):  # which has a turn to itself
                member = member._replace(strength=self._strength(patch.value), turn=turns.get(tap, 0) + 1)
                turns[tap] = member.turn + 1
            elif tap in turns:
                member = member._replace(turn=turns[tap])
            positions.setdefault((member, patch.onward, None if merges else as_where(patch.at)), []).append(patch.at)
        if not positions:
            raise PatchkitError(f"The cell {name} patches nothing. Return at least one Patch for it.")
        return [
            member._replace(where=where)
            for (member, onward, _), own in positions.items()
            for where in self._wheres(tuple(own), onward, member.value)
        ]

    def _wheres(self, positions: tuple[object, ...], onward: bool | None, value: int) -> list[int]:
        if (key := (positions, onward, value)) not in self._where_numbers:
            parsed = self.values[value]
            wheres = [as_where(own) for own in positions]
            named: tuple[Position, ...] = tuple(dict.fromkeys(at for where in wheres for at in where.named))
            where = Where(named, wheres[0].side).settled(onward, parsed.kinds, is_scored=self._is_scored)
            # What "continuation" gets must not depend on the positions that it is listed with.
            is_split = any(source.depends_on_positions(onward=True) for source in parsed.sources)
            pieces = where.split_at_continuation() if is_split else [where]
            self._where_numbers[key] = [self._number(piece) for piece in pieces]
        return self._where_numbers[key]

    def _keys(self, patch: Patch) -> int:
        if patch.keys is None:
            return NONE
        # The continuation is among the keys where it would be among the positions of a zero.
        return self._number(as_where(patch.keys).settled(None, [ZEROS.kind], is_scored=self._is_scored))

    def _number(self, where: Where) -> int:
        where.check()
        return self.wheres.setdefault(where, len(self.wheres))

    def _strength(self, steer: Steer) -> int:
        if isinstance(steer.strength, Sequence):
            raise PatchkitError(
                f"A Patch has one strength, not {steer.strength}. A list is an axis in SingleLayer or SlidingWindow; "
                "in a Grid, make it an axis of your own."
            )
        if steer.strength not in self._strength_numbers:
            self._strength_numbers[steer.strength] = len(self.strengths)
            self.strengths.append(float(steer.strength))
        return self._strength_numbers[steer.strength]

    def _value_and_component(self, value: PatchValue) -> tuple[int, int]:
        parts: tuple[object, ...] = (value,)
        if isinstance(value, Component):
            parts = value.basis, value.taken
        elif isinstance(value, Steer):  # cells that differ in strength alone share an edit
            parts = Steer, value.vector
        key = tuple(part if isinstance(part, str | Ablation | From) else id(part) for part in parts)
        if key not in self._value_numbers:
            self._value_numbers[key] = len(self.values)
            parsed = self.default_value if value is None else Value.parse(value, self._conditions, self.strengths)
            self.values.append(parsed)
        return self._value_numbers[key], value.unit if isinstance(value, Component) else NONE

    def _tap_and_unit(self, patch: Patch) -> tuple[int, int]:
        site = patch.site
        layer = self._shape._from_zero(patch.layer)
        unit = patch.unit
        if (site, layer) not in self.taps:
            units = self._shape.units(site, layer)  # which refuses a site or layer that the model lacks
            self._units.append(units if site in UNIT_AXIS else 0)
            self.taps[site, layer] = len(self.taps)
        tap = self.taps[site, layer]
        if unit is None:
            return tap, WHOLE
        if not ((type(unit) is int or is_integer(unit)) and 0 <= unit < self._units[tap]):
            valid = f"0 to {self._units[tap] - 1}, or None for all" if self._units[tap] else "None"
            raise PatchkitError(f"The site {site!r} of layer {layer} has no unit {unit!r}. Choose {valid}.")
        return tap, unit
