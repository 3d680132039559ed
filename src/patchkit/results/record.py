"""What a result holds. The modules that select, draw and save one know it as a `Record`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Bool, Float

from patchkit.display import Displayed
from patchkit.errors import PatchkitError, excerpt
from patchkit.results import warning_rules
from patchkit.results.effects import Difference, Effects
from patchkit.results.sampling import Pooled, Sampling, WithCopies
from patchkit.results.scales import scale_of
from patchkit.results.statistics import Pairing


@dataclass(eq=False, repr=False, kw_only=True)
class Record(Displayed):
    numerator: Float[np.ndarray, "example *grid"]
    denominator: Float[np.ndarray, "example *grid"] | None = None
    coords: dict[str, list[Any]]
    info: dict[str, Any]
    prompts: list[str]
    baselines: dict[str, Float[np.ndarray, " example"]] = field(default_factory=dict)
    meta: dict[str, list[Any]] = field(default_factory=dict)
    ticks: dict[str, list[str]] = field(default_factory=dict)
    exact: Bool[np.ndarray, "*grid"]
    estimate: Float[np.ndarray, "*grid"] | None = None
    sides: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if self._effects.divides_by_zero:
            group = described(self.info.get("group", {}))
            raise PatchkitError(warning_rules.zero_denominator(self.info, group))

    @cached_property
    def _effects(self) -> Effects:
        if self.sides:
            first, second = self.sides
            return Difference(first._effects, second._effects, pairing(first, second))
        scale = scale_of(self.info, self.numerator, is_ratio=self.denominator is not None)
        return Effects(self.numerator, self.denominator, self._sampling(), scale)

    def _sampling(self) -> Sampling:
        original_of = dict(self.info.get("copies", ()))
        originals = [original_of.get(index, index) for index in self.info["kept"]]
        if self.info.get("pooled"):
            return Pooled(len(self.numerator), originals)
        return WithCopies(originals) if original_of else Sampling(len(self.numerator))

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the grid's axes."""
        return tuple(self.coords)

    @cached_property
    def per_example(self) -> Float[np.ndarray, "example *grid"]:
        """The kept examples' values, in the task's order. For a `Ratio`, over the mean denominator."""
        self._need_examples("per_example")
        return self.numerator if self.denominator is None else self.numerator / self.denominator.mean(0)

    @cached_property
    def effect(self) -> Float[np.ndarray, "*grid"]:
        """The mean over examples."""
        return self._effects.values.reshape(self.numerator.shape[1:])

    @property
    def warnings(self) -> list[str]:
        """What a reader must know before trusting the numbers. Every display shows these."""
        if self.sides:
            named = dict(zip(self.info["contrast"]["names"], self.sides, strict=True))
            return [
                *warning_rules.of_either_side({name: side.warnings for name, side in named.items()}),
                *warning_rules.other_scales([side.info for side in self.sides]),
            ]
        return [
            *warning_rules.unclear_denominator(self._effects, self.info),
            *warning_rules.many_copies(self._effects, len(self.prompts)),
            *warning_rules.chose_the_circuit(self.info),
            *warning_rules.unlikely_answers(self.baselines),
            *warning_rules.weak_corruption(self.baselines, self.info),
            *warning_rules.merged_alternatives(self.info),
            *warning_rules.lookalikes(self.info),
            *warning_rules.dropped_tiers(self.info),
            *warning_rules.coarse_rounding(self.info),
            *warning_rules.shifted_words(self.info, len(self.prompts)),
            *warning_rules.estimated_cells(self.exact, self.info),
        ]

    @property
    def _sweeps(self) -> tuple["Record", ...]:
        """The results that came from a model: this one, or a contrast's two."""
        return self.sides or (self,)

    def _need_examples(self, what: str) -> None:
        if self.sides:
            raise PatchkitError(f"{what} needs each example's values, which a contrast lacks. Use one of its sides.")
        if self.info.get("pooled"):
            raise PatchkitError(
                f"{what} needs each example's values, but this result pooled its {len(self.prompts):,} examples into "
                f"{self.info['pooled']} batches to save memory. Sweep fewer cells, or each group as a task of its own."
            )

    def _place(self, cell: int) -> tuple[Any, ...]:
        indices = np.unravel_index(cell, self.effect.shape)
        return tuple(labels[index] for labels, index in zip(self.coords.values(), indices, strict=True))

    def _key(self, cell: int) -> Any:
        place = self._place(cell)
        return place if len(place) > 1 else place[0]

    def _name(self, cell: int) -> str:
        place = self._place(cell)
        if self.dims in (("layer", "head"), ("layer", "neuron")):
            return f"{place[0]}.{place[1]}"
        if self.dims == ("edge",):
            return str(place[0])
        name = ", ".join(f"{dim} {label}" for dim, label in zip(self.dims, place, strict=True))
        return name if len(place) == 1 else f"({name})"


AnyRecord = TypeVar("AnyRecord", bound=Record)


def pairing(first: Record, second: Record) -> Pairing:
    if first.info.get("pooled") or second.info.get("pooled"):
        return Pairing(first.prompts, second.prompts, pooled=True)
    return Pairing(_distinct_prompts(first), _distinct_prompts(second))


def _distinct_prompts(result: Record) -> list[str]:
    return [result.prompts[row] for row in result._effects.sampling.first_rows]


def described(labels: Mapping[str, Any]) -> str:
    """Such as "number = plural, layer = 9"."""
    texts = {name: str(value) for name, value in labels.items()}
    return ", ".join(f"{name} = {text if len(text) <= 40 else text[:39] + '…'}" for name, text in texts.items())


def check_one_grid(named: Iterable[tuple[str, Record]]) -> None:
    (name, first), *others = named
    for other_name, other in others:
        if list(other.coords.items()) != list(first.coords.items()):
            raise PatchkitError(
                f"{name} and {other_name} cover different cells, so they cannot be set side by side: "
                f"{excerpt(str(first.coords))} against {excerpt(str(other.coords))}. Sweep the same layers, "
                "positions and units in both, or choose those that they share with sel."
            )
