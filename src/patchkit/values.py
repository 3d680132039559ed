"""What a patch writes: a source, which says where that comes from, and a way to combine it with what is there.

A new kind of value is a `Source` or a `Combination`, and a line in `Value`. A source that is known before the sweep
also needs a table in `runtime/tables.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from patchkit import facts
from patchkit.ablations import Ablation, MeanAblation, ResampleAblation, ZeroAblation
from patchkit.bases import AveragedFeatures, Basis, Directions, Features, Removed, Rows, Together
from patchkit.errors import PatchkitError, check_choice, takes
from patchkit.models.loading import language_model
from patchkit.own_values import From, Steer
from patchkit.planning.where import Position, ValueKind
from patchkit.vectors import Array, Labelled, Supplied, VectorsByLayer, has_positions

Function = Callable[[Rows, Rows | None], Rows]
RunName = Literal["clean", "corrupted"]
Taken = RunName | Ablation | Supplied | From | None  # a value that is written as it is
Patched = Float[Tensor, "token *unit feature"]  # all units of some tokens, or one unit of each
Components = Int[Tensor, " token"]

SWAPPED_AT_ONCE = 1024  # tokens; an autoencoder's features are many times as wide as an activation


class Component(NamedTuple):
    """The value of a cell on an axis of directions or features: one of them is swapped in from `taken`."""

    basis: Basis
    unit: int
    taken: object = None  # checked when it is parsed


PatchValue = Taken | Function | Together | Component | Steer


class Source(ABC):
    """Where a patch's value comes from. Equal sources give a token the same."""

    @property
    @abstractmethod
    def kind(self) -> ValueKind: ...

    @abstractmethod
    def recorded(self, patched_run: RunName) -> facts.SourceFacts:
        """As a result's `info` keeps it."""

    def depends_on_positions(self, *, onward: bool) -> bool:
        """Whether what it gives a token depends on the other positions of its patch."""
        return False


@dataclass(frozen=True)
class Run(Source):
    """One of the example's two runs, as it is without the patches."""

    is_patched_run: bool
    kind = ValueKind.RUN

    def recorded(self, patched_run: RunName) -> facts.SourceFacts:
        return facts.SourceFacts(kind="clean" if self.is_patched_run == (patched_run == "clean") else "corrupted")


@dataclass(frozen=True)
class Nothing(Source):
    """No rows at all. A function gets `other=None`, and anything else takes that for zeros."""

    name: Literal["zero", "nothing"]
    kind = ValueKind.MADE

    def recorded(self, patched_run: RunName) -> facts.SourceFacts:
        return facts.SourceFacts(kind=self.name)


OWN_RUN = Run(is_patched_run=True)
OTHER_RUN = Run(is_patched_run=False)
ZEROS = Nothing("zero")


@dataclass(frozen=True)
class UsersTensor(Source):
    array: Supplied = field(compare=False)
    address: int  # arrays cannot be hashed, so the same object counts as the same source

    @property
    def kind(self) -> ValueKind:
        return ValueKind.BY_POSITION if has_positions(self.array) else ValueKind.VECTOR

    def recorded(self, patched_run: RunName) -> facts.SourceFacts:
        return facts.SourceFacts(kind="tensor")

    def depends_on_positions(self, *, onward: bool) -> bool:
        return has_positions(self.array)


@dataclass(frozen=True)
class Mean(Source):
    ablation: MeanAblation
    features: Features | None = None  # which are averaged in place of the activation

    @property
    def kind(self) -> ValueKind:
        return ValueKind.BY_POSITION if self.ablation.by else ValueKind.VECTOR

    def recorded(self, patched_run: RunName) -> facts.SourceFacts:
        by = self.ablation.by
        return facts.SourceFacts(kind="mean", by=by) if by else facts.SourceFacts(kind="mean")

    def depends_on_positions(self, *, onward: bool) -> bool:
        return onward or not self.ablation.by


@dataclass(frozen=True)
class Donor(Source):
    """The run of another prompt, which is drawn for each sample."""

    ablation: ResampleAblation
    kind = ValueKind.BY_POSITION

    def recorded(self, patched_run: RunName) -> facts.SourceFacts:
        return facts.SourceFacts(kind="resample")

    def depends_on_positions(self, *, onward: bool) -> bool:
        return True


@dataclass(frozen=True)
class Elsewhere(Source):
    origin: From

    @property
    def reads_along(self) -> bool:
        """Whether it is another model alone, which then reads the same continuation."""
        return all(part is None for part in (self.origin.task, self.origin.layer, self.origin.at))

    @property
    def kind(self) -> ValueKind:
        return ValueKind.MADE if self.reads_along else ValueKind.BY_POSITION

    def recorded(self, patched_run: RunName) -> facts.SourceFacts:
        origin = self.origin
        found = facts.SourceFacts(kind="elsewhere")
        if origin.model is not None:
            found["model"] = str(language_model(origin.model).name_or_path)
        if (task := origin.task) is not None:
            first = None if task.facts["built_in"] else next(iter(task)).prompt
            sample = first if isinstance(first, str) else None
            found["over"] = facts.ReferenceFacts(task=deepcopy(task.facts), count=len(task), sample=sample)
        if origin.layer is not None:
            found["layers"] = [origin.layer]
        if origin.at is not None:
            found["at"] = list(origin.at) if isinstance(origin.at, tuple) else [cast(Position, origin.at)]
        return found

    def depends_on_positions(self, *, onward: bool) -> bool:
        return not self.reads_along


FromPrompts = Mean | Donor  # the sources that run the prompts of their `ablation.over`


def ablation_source(ablation: Ablation, features: Features | None = None) -> Source:
    if isinstance(ablation, ZeroAblation):
        return ZEROS
    return Mean(ablation, features) if isinstance(ablation, MeanAblation) else Donor(ablation)


class Combination(ABC):
    """How a source meets the activation that is there."""

    # If not, a patch whose source equals the activation changes nothing, and is not run.
    changes_equal_values: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched: ...


class Replace(Combination):
    written = None
    name: facts.CombinationKind = "replace"

    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        return torch.zeros_like(current) if other is None else other


REPLACE = Replace()


@dataclass(frozen=True, eq=False)
class Call(Combination):
    """The user's function."""

    written: Function
    name: ClassVar[facts.CombinationKind] = "function"
    changes_equal_values = True

    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        return self.on_rows(*as_rows(current, other)).reshape(current.shape)

    def on_rows(self, current: Rows, other: Rows | None) -> Rows:
        return self.written(current.clone(), other)  # it may work in place


@dataclass(frozen=True, eq=False)
class Swap(Combination):
    """The source's part in some directions or features takes the place of the activation's."""

    written: Basis | Together  # one component for each token, or all of them

    @property
    def basis(self) -> Basis:
        return self.written.basis if isinstance(self.written, Together) else self.written

    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        ours, theirs = as_rows(current, other)
        pieces = []
        for start in range(0, len(ours), SWAPPED_AT_ONCE):
            rows = slice(start, start + SWAPPED_AT_ONCE)
            own_components = None if components is None else components[rows]
            pieces.append(self.basis.swap(ours[rows], None if theirs is None else theirs[rows], own_components))
        return torch.cat(pieces).view_as(current)

    def on_rows(self, current: Rows, other: Rows | None) -> Rows:
        return self.basis.swap(current, other, None)

    @property
    def name(self) -> facts.CombinationKind:
        if isinstance(self.written, Basis):
            return "direction" if isinstance(self.basis, Directions) else "feature"
        return "directions" if isinstance(self.basis, Directions) else "features"


@dataclass(frozen=True, eq=False)
class Steering(Combination):
    """The source is added, times a strength. The sum is in float32 or wider, so half precision rounds once."""

    written: Steer  # without its strength
    strengths: Sequence[float]  # a token's component says which is its own
    _on_device: dict[object, Float[Tensor, " strength"]] = field(default_factory=dict, init=False)
    name: ClassVar[facts.CombinationKind] = "steer"

    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        assert other is not None
        if len(self.strengths) == 1:
            return torch.add(current, other, alpha=self.strengths[0])
        if (form := (other.device, other.dtype, other.ndim)) not in self._on_device:
            self._on_device[form] = other.new_tensor(self.strengths).view(-1, *[1] * (other.ndim - 1))
        return torch.addcmul(current, other, self._on_device[form][components])


def as_rows(current: Patched, other: Patched | None) -> tuple[Rows, Rows | None]:
    return current.flatten(1), None if other is None else other.flatten(1).to(current.dtype)


@dataclass(frozen=True)
class Condition:
    """What one corruption of a sweep offers its patches."""

    ablation: Ablation | None = None  # which a patch with no value writes
    has_other_run: bool = False
    patched_run: RunName = "clean"


@dataclass(frozen=True, eq=False)
class Value:
    """A patch's value, parsed."""

    taken: Taken
    combination: Replace | Call | Swap | Steering
    conditions: Sequence[Condition]

    @staticmethod
    def parse(value: PatchValue, conditions: Sequence[Condition], strengths: Sequence[float] = ()) -> "Value":
        """`strengths` are those of all the patches that it is compiled with."""
        if isinstance(value, Steer):
            return Value(value.vector, Steering(Steer(value.vector), strengths), conditions)
        if isinstance(value, Component):
            return Value(_checked(value.taken, "With units=, a value is"), Swap(value.basis), conditions)
        if isinstance(value, type):
            raise PatchkitError(f"The value {value.__name__} is a class. Call it: {value.__name__}().")
        if isinstance(value, VectorsByLayer):
            raise PatchkitError(
                "To add subspaces, write value=Steer(subspaces). To swap them, pass them as the patcher, or one cell's "
                "as value=subspaces[cell].together."
            )
        if isinstance(value, Basis):
            raise PatchkitError(
                "To swap all of some directions or features, write value=units.together; to sweep them, units=."
            )
        if isinstance(value, Together):
            return Value(ZeroAblation() if isinstance(value, Removed) else None, Swap(value), conditions)
        if callable(value) and takes(value, 2):
            return Value(None, Call(value), conditions)
        return Value(_checked(value, "A patch's value is a function of (current, other), or"), REPLACE, conditions)

    @property
    def written(self) -> list[PatchValue | Basis]:
        """What the user wrote; nothing for the default."""
        if isinstance(self.combination.written, Steer | Removed):
            return [self.combination.written]
        return [part for part in (self.combination.written, self.taken) if part is not None]

    @property
    def is_component(self) -> bool:
        return isinstance(self.combination.written, Basis)

    @property
    def features(self) -> Features | None:
        basis = self.combination.basis if isinstance(self.combination, Swap) else None
        return basis if isinstance(basis, Features) else None

    @cached_property
    def sources(self) -> list[Source]:
        """One for each condition."""
        return [self._source(condition) for condition in self.conditions]

    @property
    def kinds(self) -> list[ValueKind]:
        kinds = [source.kind for source in self.sources]
        if isinstance(self.combination, Steering):  # a sum is made for each token
            return [ValueKind.MADE if kind is ValueKind.VECTOR else kind for kind in kinds]
        return kinds

    def _source(self, condition: Condition) -> Source:
        if isinstance(self.combination, Call):
            return OTHER_RUN if condition.has_other_run else Nothing("nothing")
        taken = condition.ablation if self.taken is None else self.taken
        if taken is None:
            return OTHER_RUN  # if there is none, the checks report that
        if isinstance(taken, str):
            return OWN_RUN if taken == condition.patched_run else OTHER_RUN
        if isinstance(taken, From):
            return Elsewhere(taken)
        return ablation_source(taken, self.features) if isinstance(taken, Ablation) else UsersTensor(taken, id(taken))

    def combination_for(self, source: Source) -> Combination:
        """A mean of features holds features already, where any other source holds activations."""
        if isinstance(source, Mean) and source.features:
            return Swap(AveragedFeatures(source.features.encode, source.features.decode))
        return self.combination


def _checked(value: object, opening: str) -> Taken:
    if isinstance(value, str):
        check_choice("value", value, ("clean", "corrupted"))
        return "clean" if value == "clean" else "corrupted"
    if not isinstance(value, Ablation | Array | Labelled | From | None):
        raise PatchkitError(
            f'{opening} None, "clean", "corrupted", an ablation or a tensor, an array from activations or a From, and '
            f"{value!r} is not."
        )
    return value
