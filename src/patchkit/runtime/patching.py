"""The distinct ways in which a job's patches write their values. A grid of a million cells has only a few."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from patchkit.ablations import ResampleAblation
from patchkit.planning.ragged import groups
from patchkit.planning.where import Where
from patchkit.runtime import cases as positions
from patchkit.runtime.cells import NONE, WHOLE, Cells
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.task import Task
from patchkit.values import Condition, Mean, Source, Value


@dataclass(frozen=True)
class Use:
    """One value, as some patches write it under one corruption."""

    value: Value
    corruption: int
    taps: list[Tap]
    wheres: list[Where]
    by_unit: bool
    keys: list[tuple[Where, Where]]  # of a pattern: the tokens that attend, each with those that they attend to
    is_given: bool

    @property
    def source(self) -> Source:
        return self.value.sources[self.corruption]

    @property
    def condition(self) -> Condition:
        return self.value.conditions[self.corruption]


class PatchedText(NamedTuple):
    """A prompt or a counterfactual that patches are made in."""

    example: Encoded
    is_counterfactual: bool = False

    def positions(self, where: Where) -> Sequence[int]:
        find = positions.in_counterfactual if self.is_counterfactual else positions.in_prompt
        return find(self.example, where)

    def covers_last(self, where: Where) -> bool:
        tokens = self.example.counterfactual if self.is_counterfactual else self.example.tokens
        return len(tokens or ()) - 1 in self.positions(where)

    def goes_onward(self, where: Where) -> bool:
        return positions.goes_onward(where, self.covers_last(where))


@dataclass(frozen=True)
class Patching:
    """A job's patches, and the examples that they are made in."""

    cells: Sequence[Cells]  # the grid's, and then any that a method adds
    given: Cells | None
    examples: Sequence[Encoded]
    displaced: Sequence[Encoded]  # those whose corrupted run has other positions
    reference: Callable[[Task | None], Sequence[Encoded]]  # an ablation's prompts
    is_scored: bool  # whether answers are read
    only_replaces_tokens: bool  # whether every corrupted run is a counterfactual's
    generates: bool  # whether the model writes on after the prompt

    @cached_property
    def uses(self) -> list[Use]:
        given = [] if self.given is None else _uses(self.given, is_given=True)
        return [*given, *(use for cells in self.cells for use in _uses(cells, is_given=False))]

    @property
    def references(self) -> dict[Mean | ResampleAblation, Sequence[Encoded]]:
        """The prompts that are averaged or drawn from."""
        sources = (use.source for use in self.uses)
        return {own: self.reference(own.over) for own in sources if isinstance(own, Mean | ResampleAblation)}

    def donors_under(self, corruption: int) -> list[ResampleAblation]:
        """The ablations that draw a prompt for each sample of a corruption."""
        sources = (use.source for use in self.uses if use.corruption == corruption)
        return [source for source in dict.fromkeys(sources) if isinstance(source, ResampleAblation)]

    def texts(self, condition: Condition, *, is_given: bool) -> list[PatchedText]:
        """The counterfactuals count where they are patched and have positions of their own."""
        texts = [PatchedText(example) for example in self.examples]
        if is_given or condition.patched_run == "corrupted":
            texts += [PatchedText(example, is_counterfactual=True) for example in self.displaced]
        return texts

    def continues(self, example: Encoded) -> bool:
        """Whether any token runs after the prompt."""
        return self.generates or (self.is_scored and max(map(len, example.answers + example.foils)) > 1)


def _uses(cells: Cells, *, is_given: bool) -> Iterator[Use]:
    by_unit, has_keys = cells.unit != WHOLE, cells.keys != NONE
    is_pattern = np.array([tap.site == "pattern" for tap in cells.taps], dtype=bool)[cells.tap]
    kind = np.ravel_multi_index((cells.value, by_unit, has_keys, is_pattern), (len(cells.values), 2, 2, 2))
    for _, members in groups(kind):
        value = cells.values[cells.value[members[0]]]
        keyed = members[has_keys[members]]
        keys = sorted({*zip(cells.where[keyed], cells.keys[keyed], strict=True)})
        for corruption in range(len(value.conditions)):
            yield Use(
                value=value,
                corruption=corruption,
                taps=[cells.taps[number] for number in np.unique(cells.tap[members])],
                wheres=[cells.wheres[number] for number in np.unique(cells.where[members])],
                by_unit=bool(by_unit[members[0]]),
                keys=[(cells.wheres[queries], cells.wheres[own]) for queries, own in keys],
                is_given=is_given,
            )
