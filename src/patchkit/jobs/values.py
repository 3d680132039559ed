"""Checking what patches write and where, before anything runs, and making the tables that they write from."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, combinations, product
from typing import Any

import numpy as np
from torch import Tensor

from patchkit.ablations import Ablation, MeanAblation, ResampleAblation
from patchkit.bases import Basis, Together, basis_of
from patchkit.errors import PatchkitError, check_choice, takes
from patchkit.jobs.ranks import Ranks
from patchkit.naming import describe_value
from patchkit.planning.cells import NONE, WHOLE, Cells, Where
from patchkit.planning.ragged import groups
from patchkit.planning.taps import Tap
from patchkit.runtime import positions
from patchkit.runtime.cases import Sample
from patchkit.runtime.engine import Engine
from patchkit.runtime.origins import Origin, Tables, origin_of
from patchkit.runtime.tables import Means, tensor_rows, tensor_table
from patchkit.runtime.trials import try_basis, try_function
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.task import Task

Find = Callable[[Encoded, Where], Sequence[int]]


@dataclass(frozen=True)
class Use:
    """One way in which some cells write one value."""

    value: Any
    origin: Hashable
    corruption: int
    taps: list[Tap]
    wheres: list[Where]
    by_unit: bool
    keys: list[tuple[Where, Where]]  # each with its where; empty unless it writes only some columns of a pattern
    is_given: bool


@dataclass(frozen=True)
class Values:
    """All that a job's patches write."""

    cells: Sequence[Cells]
    engine: Engine
    direction: str
    kinds: Sequence[Sample]  # a sample of each corruption
    examples: Sequence[Encoded]
    displaced: Sequence[Encoded]  # those whose corrupted run has other positions
    reference: Callable[[Task | None], Sequence[Encoded]]  # an ablation's prompts
    task_size: int

    @cached_property
    def uses(self) -> list[Use]:
        given = [] if self.engine.given is None else self._uses(self.engine.given, [Sample(0, 1.0)], True)
        return [*given, *(use for cells in self.cells for use in self._uses(cells, self.kinds, False))]

    def _uses(self, cells: Cells, kinds: Sequence[Sample], is_given: bool) -> Iterator[Use]:
        for _, members in groups((cells.value * 2 + (cells.unit != WHOLE)) * 2 + (cells.keys != NONE)):
            value, by_unit = cells.values[cells.value[members[0]]], bool(cells.unit[members[0]] != WHOLE)
            _check_form(value, is_component=cells.component[members[0]] != NONE or cells is not self.cells[0])
            taps = [cells.taps[number] for number in np.unique(cells.tap[members])]
            wheres = [cells.wheres[number] for number in np.unique(cells.where[members])]
            keyed = members[cells.keys[members] != NONE]
            pairs = sorted({*zip(cells.where[keyed], cells.keys[keyed], strict=True)})
            keys = [(cells.wheres[where], cells.wheres[own]) for where, own in pairs]
            for kind in kinds:
                yield Use(
                    value,
                    origin_of(value, kind, self.direction),
                    kind.corruption,
                    taps,
                    wheres,
                    by_unit,
                    keys,
                    is_given,
                )

    def check(self) -> None:
        for use in self.uses:
            self._check_origin(use)
            self._check_positions(use)
        for cells in filter(None, [*self.cells[:1], self.engine.given]):
            self._check_overlaps(cells)
        for means in self._means.values():
            means.check(self.examples, displaced=bool(self.displaced))
        for mean in {use.origin for use in self.uses if use.is_given} & self._means.keys():
            for ablation in chain.from_iterable(self.resampled):  # a given patch holds in their runs too
                self._means[mean].check(self.reference(ablation.over), displaced=False)
        _ = self.fingerprints

    def _check_origin(self, use: Use) -> None:
        name, site = f"value={describe_value(use.value)}" if use.value is not None else "value=None", use.taps[0].site
        takes_run = isinstance(use.origin, ResampleAblation) or use.origin in (Origin.OTHER_RUN, Origin.OWN_RUN)
        if use.is_given and takes_run:
            raise PatchkitError(
                f"A given patch of {site} has {name}, but it holds in every run and so has no other run to take "
                "from. Give it ZeroAblation(), MeanAblation(), a tensor or a function."
            )
        if use.origin is Origin.OTHER_RUN and self.kinds[use.corruption].tokens is None:
            raise PatchkitError(
                f"A patch of {site} has {name}, but there is no other run to take that from. Give it an ablation, "
                "a tensor or a function, or use a corruption."
            )
        has_pattern = any(tap.site == "pattern" for tap in use.taps)
        if use.keys and (others := [tap.site for tap in use.taps if tap.site != "pattern"]):
            raise PatchkitError(
                f'keys= names attended positions, which {others[0]!r} has none of. Patch the site "pattern".'
            )
        is_plain = isinstance(use.value, str | Ablation | None) and isinstance(use.origin, Origin)
        if has_pattern and not is_plain:
            raise PatchkitError(
                f"A pattern cannot take {describe_value(use.value if use.value is not None else use.origin)}: its "
                "rows are "
                'as long as their prompts. Use the other run or ZeroAblation(), or patch "head", "q" or "k".'
            )
        if has_pattern and use.origin is Origin.OTHER_RUN and (unequal := [e for e in self.displaced if not e.aligned]):
            raise PatchkitError(
                f"{unequal[0].name}: prompt and counterfactual have unequal token counts, so the columns of their "
                "patterns "
                'do not correspond. Patch "q", "k" or "head", or drop such examples with skip_unaligned=True on the '
                "task."
            )

    def _check_positions(self, use: Use) -> None:
        """Finding a position refuses one that is missing or ambiguous."""
        is_corrupted = self.kinds[use.corruption].tokens is not None or use.is_given
        for example, find in self._patched_sides(is_corrupted and (use.is_given or self.direction == "denoise")):
            found = {where: find(example, where) for where in use.wheres}
            if use.origin is Origin.NOTHING:
                for where, keys in use.keys:
                    _check_cut(example, found[where], find(example, keys))
        pairs_up = use.origin is Origin.OTHER_RUN or (
            isinstance(use.origin, ResampleAblation) and self.direction == "denoise"
        )
        for where in use.wheres:
            for example in self.displaced if pairs_up and is_corrupted else ():
                self._check_pairs(example, where)
            for donor in self.reference(use.origin.over) if isinstance(use.origin, ResampleAblation) else ():
                positions.donor_pairs(self.examples[0], donor, where)

    def _patched_sides(self, with_counterfactuals: bool) -> list[tuple[Encoded, Find]]:
        sides: list[tuple[Encoded, Find]] = [(example, positions.in_prompt) for example in self.examples]
        return sides + [(example, positions.in_counterfactual) for example in self.displaced if with_counterfactuals]

    def _check_pairs(self, example: Encoded, *wheres: Where) -> None:
        """A token may be written to two places, but no place may take two tokens."""
        pairs = {pair for where in wheres for pair in positions.counterfactual_pairs(example, where)}
        if len({other if self.direction == "denoise" else own for own, other in pairs}) < len(pairs):
            raise PatchkitError(
                f"{example.name}: the positions {', '.join(map(str, wheres))} write different values to the same "
                "place, since they are one token in the patched run and two in the other. Keep one of them."
            )

    def _check_overlaps(self, cells: Cells) -> None:
        """Patches of one cell may meet only where they write the same."""
        place = cells.members.owner * len(cells.taps) + cells.tap
        shared = np.flatnonzero(np.bincount(place)[place] > 1)
        suspects, copies = {}, {}
        for _, alike in groups(place[shared]):
            members = shared[alike]
            # Members that differ only in which unit they have stand for each other.
            traits = [cells.value[members], cells.where[members], cells.keys[members], cells.unit[members] == WHOLE]
            kinds = groups(np.unique(traits, axis=1, return_inverse=True)[1].ravel())
            for ours, theirs in combinations([members[own] for _, own in kinds], 2):
                units = [{*cells.unit[own]} for own in (ours, theirs)]
                if not (units[0] & units[1] or WHOLE in units[0] | units[1]):
                    continue
                key = tuple(column[own[0]] for column in (cells.where, cells.keys) for own in (ours, theirs))
                if not self._agree(cells, ours[0], theirs[0]):
                    suspects[key] = ours[0], theirs[0]
                elif Origin.OTHER_RUN in self._origins(cells, ours[0]):
                    copies[key] = cells.wheres[key[0]], cells.wheres[key[1]]
        for wheres, example in product(copies.values(), self.displaced):
            self._check_pairs(example, *wheres)
        sides = self._patched_sides(cells is self.engine.given or self.direction == "denoise")
        for ours, theirs in suspects.values():
            for example, find in sides:
                columns = cells.where, cells.keys
                if all(_meet(partial(find, example), cells, column[ours], column[theirs]) for column in columns):
                    tap, names = (
                        cells.taps[cells.tap[ours]],
                        [describe_value(cells.values[cells.value[m]]) for m in (ours, theirs)],
                    )
                    raise PatchkitError(
                        f"{example.name}: two patches of one cell write different values to the same place in "
                        f"{tap.site} "
                        f"of layer {tap.layer} ({names[0]} at {cells.wheres[cells.where[ours]]}, and {names[1]} at "
                        f"{cells.wheres[cells.where[theirs]]}). Keep one, or give them positions that do not overlap."
                    )

    def _origins(self, cells: Cells, member: int) -> list[Hashable]:
        return [origin_of(cells.values[cells.value[member]], kind, self.direction) for kind in self.kinds]

    def _agree(self, cells: Cells, first: int, second: int) -> bool:
        if any(cells.functions[cells.value[member]] is not None for member in (first, second)):
            return False
        for ours, theirs in zip(self._origins(cells, first), self._origins(cells, second), strict=True):
            follows_where = isinstance(ours, ResampleAblation) or (isinstance(ours, MeanAblation) and ours.by is None)
            if ours != theirs or (follows_where and cells.where[first] != cells.where[second]):
                return False
        return True

    @cached_property
    def _means(self) -> dict[Hashable, Means]:
        wheres: dict[MeanAblation, list[Where]] = {}
        for use in self.uses:
            if isinstance(use.origin, MeanAblation):
                wheres.setdefault(use.origin, []).extend(use.wheres)
        return {mean: Means(mean, self.reference(mean.over), [*dict.fromkeys(own)]) for mean, own in wheres.items()}

    @cached_property
    def resampled(self) -> list[list[ResampleAblation]]:
        """For each corruption, the ablations that draw a prompt for its samples."""
        found = [(use.corruption, use.origin) for use in self.uses if isinstance(use.origin, ResampleAblation)]
        return [[origin for own, origin in dict.fromkeys(found) if own == kind.corruption] for kind in self.kinds]

    @cached_property
    def fingerprints(self) -> list[tuple[Any, Tensor]]:
        """Each tensor, function and basis, with numbers that change if it does. Getting those checks it."""
        found = {}
        for use in self.uses:
            for tap in use.taps if not isinstance(use.value, str | Ablation | None) else ():
                place = self.engine.sites.places[tap]
                key = id(use.value), use.by_unit, use.origin is Origin.NOTHING, place.units, place.features
                if key not in found:
                    found[key] = use.value, self._try(use, tap)
        return list(found.values())

    def _try(self, use: Use, tap: Tap) -> Tensor:
        if basis := basis_of(use.value):
            return try_basis(self.engine, basis, tap, by_unit=use.by_unit)
        if callable(use.value):
            return try_function(
                self.engine, use.value, tap, by_unit=use.by_unit, has_other=use.origin is not Origin.NOTHING
            )
        return tensor_rows(use.value, tap, self.engine.sites.places[tap], by_unit=use.by_unit, examples=self.task_size)

    def tables(self, engine: Engine, ranks: Ranks) -> Tables:
        """Means are taken on `engine`, without the given patches."""
        tables = Tables()
        for use in self.uses:
            for tap in use.taps if isinstance(use.origin, int) else ():
                rows = self._try(use, tap).to(engine.device)
                tables.by_origin[use.origin] = table = tensor_table(use.value, len(rows))
                tables.store[table.source, tap] = rows
        for origin, means in self._means.items():
            taps = sorted({tap for use in self.uses if use.origin == origin for tap in use.taps})
            tables.by_origin[origin] = table = means.table
            found = means.compute(
                replace(engine, given=None), taps, ranks.share(means.reference), partial(_add_up, ranks)
            )
            tables.store.update({(table.source, tap): mean for tap, mean in found.items()})
        return tables


def _add_up(ranks: Ranks, value: Any) -> Any:
    if ranks.size == 1:
        return value
    total = sum(ranks.gather(value.cpu() if isinstance(value, Tensor) else value))
    return total.to(value.device) if isinstance(total, Tensor) else total


def _check_form(value: Any, *, is_component: bool) -> None:
    if isinstance(value, str):
        check_choice("value", value, ("clean", "corrupted"))
    elif isinstance(value, type):
        raise PatchkitError(f"The value {value.__name__} is a class. Call it: {value.__name__}().")
    elif isinstance(value, Basis) and not is_component:
        raise PatchkitError(
            "To swap all of some directions or features, write value=units.together; to sweep them, units=."
        )
    elif not (isinstance(value, Ablation | Basis | Together | Tensor | np.ndarray | None) or takes(value, 2)):
        raise PatchkitError(
            'A patch\'s value is None, "clean", "corrupted", an ablation, a tensor or a function of (current, '
            f"other), and {value!r} is not."
        )


def _check_cut(example: Encoded, queries: Sequence[int], keys: Sequence[int]) -> None:
    uncut = next(position for position in range(len(keys) + 1) if position not in keys)
    if queries and queries[0] < uncut:
        raise PatchkitError(
            f"{example.name}: with these keys= cut, the token at position {queries[0]} has nothing left to attend "
            "to. "
            "Choose a later at=, or fewer keys."
        )


def _meet(find: Callable[[Where], Sequence[int]], cells: Cells, first: int, second: int) -> bool:
    return NONE in (first, second) or not {*find(cells.wheres[first])}.isdisjoint(find(cells.wheres[second]))
