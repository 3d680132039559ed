"""What a patch writes: where that comes from, and how it meets the activation that is there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from patchkit.ablations import Ablation, MeanAblation, ResampleAblation, ZeroAblation
from patchkit.bases import AveragedFeatures, Basis, Features, Rows, Together
from patchkit.errors import PatchkitError, check_choice, takes
from patchkit.tasks.task import Task

Array = Tensor | np.ndarray
Function = Callable[[Rows, Rows | None], Rows]
Taken = Literal["clean", "corrupted"] | Ablation | Array | None  # a value that is written as it is


class Component(NamedTuple):
    """The value of a cell on an axis of directions or features: one of them is swapped in from `taken`."""

    basis: Basis
    unit: int
    taken: Taken = None


PatchValue = Taken | Function | Together | Component


class Live(Enum):
    """The sources that have something of its own for every token."""

    OTHER_RUN = auto()
    OWN_RUN = auto()  # the run that is patched, as it was without the patches
    NOTHING = auto()  # zeros; to a function, `other=None`


@dataclass(frozen=True)
class UsersTensor:
    array: Array = field(compare=False)
    address: int  # arrays cannot be hashed, so the same object counts as the same source


@dataclass(frozen=True)
class Mean:
    ablation: MeanAblation
    features: Features | None = None  # which are averaged in place of the activation

    @property
    def over(self) -> Task | None:
        return self.ablation.over

    @property
    def by(self) -> str | None:
        return self.ablation.by


Source = Live | UsersTensor | Mean | ResampleAblation


@dataclass(frozen=True)
class Condition:
    """What one corruption of a sweep offers its patches."""

    default: Ablation | Literal[Live.OTHER_RUN] | None = None  # the source of a patch with no value
    patched_run: Literal["clean", "corrupted"] = "clean"

    @property
    def has_other_run(self) -> bool:
        return self.default is Live.OTHER_RUN


@dataclass(frozen=True, eq=False)
class Value:
    """A patch's value, parsed."""

    taken: Taken
    combiner: Function | Basis | Together | None  # None if the source simply takes the activation's place
    conditions: Sequence[Condition]

    @staticmethod
    def parse(value: PatchValue, conditions: Sequence[Condition]) -> "Value":
        if isinstance(value, Component):
            _check_taken(value.taken, "With units=, a value is")
            return Value(value.taken, value.basis, conditions)
        if isinstance(value, type):
            raise PatchkitError(f"The value {value.__name__} is a class. Call it: {value.__name__}().")
        if isinstance(value, Basis):
            raise PatchkitError(
                "To swap all of some directions or features, write value=units.together; to sweep them, units=."
            )
        if isinstance(value, Together) or (callable(value) and takes(value, 2)):
            return Value(None, value, conditions)
        _check_taken(value, "A patch's value is a function of (current, other), or")
        return Value(value, None, conditions)  # type: ignore[arg-type]

    @property
    def function(self) -> Function | None:
        return self.combiner if callable(self.combiner) else None

    @property
    def basis(self) -> Basis | None:
        if isinstance(self.combiner, Together):
            return self.combiner.basis
        return self.combiner if isinstance(self.combiner, Basis) else None

    @property
    def is_component(self) -> bool:
        return isinstance(self.combiner, Basis)

    @property
    def parts(self) -> list[PatchValue | Basis]:
        """What the user wrote; nothing for the default."""
        return [part for part in (self.combiner, self.taken) if part is not None]

    @cached_property
    def sources(self) -> list[Source]:
        """One for each condition."""
        return [self._source(condition) for condition in self.conditions]

    def _source(self, condition: Condition) -> Source:
        if self.function is not None:
            return Live.OTHER_RUN if condition.has_other_run else Live.NOTHING
        taken = condition.default if self.taken is None else self.taken
        if taken is None:
            return Live.OTHER_RUN  # there is none, which the checks report
        if isinstance(taken, str):
            return Live.OWN_RUN if taken == condition.patched_run else Live.OTHER_RUN
        if isinstance(taken, ZeroAblation):
            return Live.NOTHING
        if isinstance(taken, MeanAblation):
            return Mean(taken, self.basis if isinstance(self.basis, Features) else None)
        return UsersTensor(taken, id(taken)) if isinstance(taken, Array) else taken

    def basis_for(self, source: Source) -> Basis | None:
        """The basis that reads the rows of this source."""
        if isinstance(source, Mean) and source.features:
            return AveragedFeatures(source.features.encode, source.features.decode)
        return self.basis


def _check_taken(value: object, opening: str) -> None:
    if isinstance(value, str):
        check_choice("value", value, ("clean", "corrupted"))
    elif not isinstance(value, Ablation | Array | None):
        raise PatchkitError(f'{opening} None, "clean", "corrupted", an ablation or a tensor, and {value!r} is not.')
