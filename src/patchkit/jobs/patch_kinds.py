"""Recording the distinct kinds of patch among some cells, as facts for a result."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from patchkit import facts
from patchkit.bases import Directions
from patchkit.jobs import recording
from patchkit.planning.axes import Coords
from patchkit.planning.cells import NONE, WHOLE, Cells
from patchkit.planning.ragged import Index, groups
from patchkit.planning.where import Onward, Where
from patchkit.values import Live, Mean, UsersTensor, Value

_MOST_UNITS = 32  # that are listed
_ONWARD: dict[Onward, facts.Onward] = {Onward.GOES: "always", Onward.IF_AT_LAST: "if at last"}


@dataclass(frozen=True)
class PatchKinds:
    """Some cells under one corruption."""

    cells: Cells
    corruption: int
    references: recording.References

    def everywhere(self, site: str) -> facts.PatchFacts:
        """Edges and circuits write the corruption at all positions."""
        value = self.cells.default_value
        where = Where(("all",)).settled(None, value.sources, is_scored=True)
        return facts.PatchFacts(site=site, value=self._value(value), places=[_place(where, None)])

    def listed(self, coords: Coords, *, with_layers: bool) -> list[facts.PatchFacts]:
        """In the order in which the cells first make them. A built-in patcher's axes give its layers."""
        cells = self.cells
        values = [self._value(value) for value in cells.values]
        kinds = sorted(self._kinds(values), key=lambda members: members[0])
        found = []
        for members in kinds:
            first = members[0]
            kind = facts.PatchFacts(
                site=cells.taps[cells.tap[first]].site, value=values[cells.value[first]], places=self._places(members)
            )
            if with_layers:
                self._add_layers(kind, members)
            if len(kinds) > 1:
                kind["only"] = _labels_with(cells.members.owner[members], coords)
            found.append(kind)
        return found

    def _kinds(self, values: list[facts.ValueFacts]) -> Iterator[Index]:
        """The members of each. Those that one cell makes at different positions are of different kinds."""
        cells = self.cells
        value = np.unique([json.dumps(own) for own in values], return_inverse=True)[1]
        site = np.unique([tap.site for tap in cells.taps], return_inverse=True)[1]
        columns = value[cells.value], site[cells.tap], cells.unit != WHOLE, cells.keys != NONE
        for _, members in groups(np.ravel_multi_index(columns, (len(value), len(site), 2, 2))):
            place = self._place_numbers(members)
            in_one_cell = np.diff(cells.members.owner[members]) == 0
            if np.diff(place)[in_one_cell].any():
                yield from (members[own] for _, own in groups(place))
            else:
                yield members

    def _place_numbers(self, members: Index) -> Index:
        cells = self.cells
        return cells.where[members] * (len(cells.wheres) + 1) + (cells.keys[members] - NONE)

    def _places(self, members: Index) -> list[facts.PlaceFacts]:
        cells = self.cells
        _, firsts = np.unique(self._place_numbers(members), return_index=True)
        return [
            _place(cells.wheres[cells.where[own]], None if cells.keys[own] == NONE else cells.wheres[cells.keys[own]])
            for own in members[firsts]
        ]

    def _add_layers(self, kind: facts.PatchFacts, members: Index) -> None:
        cells = self.cells
        cell = cells.members.owner[members]
        layer = np.array([tap.layer for tap in cells.taps])[cells.tap[members]]
        has_several_cells = len(cells.members.counts) > 1
        kind["layers"] = np.unique(layer).tolist()
        if has_several_cells:
            kind["layers_together"] = _most_in_a_cell(cell, layer)
        if cells.unit[members[0]] == WHOLE:
            return
        per_layer = cells.unit.max() + 1
        unit = layer * per_layer + cells.unit[members]
        distinct = np.unique(unit)
        kind["unit_count"] = len(distinct)
        if has_several_cells:
            kind["units_together"] = _most_in_a_cell(cell, unit)
        if len(distinct) <= _MOST_UNITS:
            kind["units"] = np.column_stack(np.divmod(distinct, per_layer)).tolist()

    def _value(self, value: Value) -> facts.ValueFacts:
        found = facts.ValueFacts(
            source=self._source(value),
            is_default=value.taken is None and value.function is None,
            combination="replace",
        )
        if value.function is not None:
            found["combination"] = "function"
            found["function"] = recording.of_function(value.function)
        elif value.is_component:
            found["combination"] = "direction" if isinstance(value.basis, Directions) else "feature"
        elif isinstance(value.basis, Directions):
            found["combination"] = "directions"
            found["rank"] = len(value.basis.matrix)
        elif value.basis is not None:
            found["combination"] = "features"
        return found

    def _source(self, value: Value) -> facts.SourceFacts:
        source = value.sources[self.corruption]
        patched_run = value.conditions[self.corruption].patched_run
        if source is Live.OWN_RUN:
            return facts.SourceFacts(kind=patched_run)
        if source is Live.OTHER_RUN:
            return facts.SourceFacts(kind="corrupted" if patched_run == "clean" else "clean")
        if source is Live.NOTHING:
            return facts.SourceFacts(kind="zero" if value.function is None else "nothing")
        if isinstance(source, UsersTensor):
            return facts.SourceFacts(kind="tensor")
        return recording.of_ablation(source.ablation if isinstance(source, Mean) else source, self.references)


def _place(where: Where, keys: Where | None) -> facts.PlaceFacts:
    return facts.PlaceFacts(
        positions=_positions(where),
        keys=[] if keys is None else _positions(keys),
        onward=_ONWARD.get(where.onward, "never"),
    )


def _positions(where: Where) -> list[facts.Position]:
    return [at if isinstance(at, str) else int(at) for at in where.named]


def _most_in_a_cell(cell: Index, item: Index) -> int:
    count = item.max() + 1
    return int(np.bincount(np.unique(cell * count + item) // count).max())


def _labels_with(cells: Index, coords: Coords) -> dict[str, list[facts.Label]]:
    """The labels of these cells, on each axis that has others too."""
    if not coords:
        return {}
    indices = np.unravel_index(cells, [len(labels) for labels in coords.values()])
    found = {dim: [coords[dim][index] for index in np.unique(own)] for dim, own in zip(coords, indices, strict=True)}
    return {dim: labels for dim, labels in found.items() if len(labels) < len(coords[dim])}
