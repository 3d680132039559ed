"""A job's patches beside its examples, and the distinct ways in which they write. A huge grid has only a few."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from random import Random

import numpy as np

from patchkit.ablations import MeanAblation, ResampleAblation
from patchkit.errors import PatchkitError
from patchkit.naming import describe
from patchkit.planning.ragged import combined, groups
from patchkit.planning.where import Where
from patchkit.runtime.cases import Sample, Text
from patchkit.runtime.cells import NONE, WHOLE, Cells
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.task import Task
from patchkit.values import Condition, Donor, FromPrompts, Source, Value


@dataclass(frozen=True, kw_only=True)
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

    @property
    def wheres_and_keys(self) -> list[Where]:
        return [*self.wheres, *(keys for _, keys in self.keys)]

    @property
    def is_in_corrupted_run(self) -> bool:
        return self.is_given or self.condition.patched_run == "corrupted"


@dataclass(frozen=True, kw_only=True)
class Patching:
    examples: Sequence[Encoded]
    conditions: Sequence[Condition]  # one for each corruption
    prompts_of: Callable[[Task | None], Sequence[Encoded]]  # an ablation's `over`
    reads_counterfactuals: bool
    only_replaces_tokens: bool  # whether every corrupted run is a counterfactual's
    is_scored: bool  # whether answers are read
    new_tokens: int  # that the model writes after the prompt
    given: Cells | None
    cells: Sequence[Cells] = ()  # the grid's, and then any that a method adds

    @cached_property
    def not_lined_up(self) -> list[Encoded]:
        """The examples whose corrupted run has other positions."""
        return [example for example in self.examples if self.reads_counterfactuals and not example.lines_up]

    @cached_property
    def uses(self) -> list[Use]:
        given = [] if self.given is None else _uses(self.given, is_given=True)
        return [*given, *(use for cells in self.cells for use in _uses(cells, is_given=False))]

    @property
    def ablation_prompts(self) -> dict[MeanAblation | ResampleAblation, Sequence[Encoded]]:
        """Those that are averaged or drawn from."""
        ablations = (use.source.ablation for use in self.uses if isinstance(use.source, FromPrompts))
        return {ablation: self.prompts_of(ablation.over) for ablation in ablations}

    def texts(self, *, with_corrupted: bool) -> list[Text]:
        """The prompts, and the counterfactuals that have positions of their own."""
        counterfactuals = [Text(example, is_counterfactual=True) for example in self.not_lined_up if with_corrupted]
        return [*map(Text, self.examples), *counterfactuals]

    def patched_texts(self, use: Use) -> list[Text]:
        """Those of the runs in which it is made."""
        texts = self.texts(with_corrupted=use.is_in_corrupted_run)
        if use.is_given or not (use.is_in_corrupted_run and self.only_replaces_tokens):
            return texts
        return [text for text in texts if text.is_counterfactual or text.example.lines_up]

    def continues(self, example: Encoded) -> bool:
        """Whether any token runs after the prompt."""
        return self.new_tokens > 1 or (self.is_scored and example.scored_tokens > 1)

    @cached_property
    def donors(self) -> dict[int, list[Donor]]:
        """For each corruption that has any, the sources that draw a prompt for each of its samples."""
        found: dict[int, list[Donor]] = {}
        for corruption, source in dict.fromkeys((use.corruption, use.source) for use in self.uses):
            if isinstance(source, Donor):
                found.setdefault(corruption, []).append(source)
        return found

    def with_donors(self, example: Encoded, samples: Sequence[Sample], seeds: Sequence[int]) -> Iterator[Sample]:
        """Draws that were alike now differ in the prompts that they resample from."""
        seeds_left = {corruption: iter(seeds) for corruption in self.donors}
        for sample in samples:
            if sample.corruption not in self.donors:
                yield sample
                continue
            for seed in islice(seeds_left[sample.corruption], round(sample.weight * len(seeds))):
                drawn = {donor: self._draw(example, donor.ablation, seed) for donor in self.donors[sample.corruption]}
                yield sample._replace(weight=1 / len(seeds), donors=drawn)

    def _draw(self, example: Encoded, ablation: ResampleAblation, seed: int) -> Encoded:
        rng = Random(seed)
        prompts = self.prompts_of(ablation.over)
        drawn = rng.choice(prompts)
        if drawn.tokens != example.tokens:
            return drawn
        others = [other for other in prompts if other.tokens != example.tokens]
        if not others:
            raise PatchkitError(
                f"{example.name}: {describe(ablation, brief=True)} has no other prompt to draw. Add examples, or "
                "give over=."
            )
        return rng.choice(others)


def _uses(cells: Cells, *, is_given: bool) -> Iterator[Use]:
    by_unit = cells.unit != WHOLE
    has_keys = cells.keys != NONE
    is_pattern = np.array([tap.site == "pattern" for tap in cells.taps], dtype=bool)[cells.tap]
    for _, members in groups(combined(cells.value, by_unit, has_keys, is_pattern)):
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
