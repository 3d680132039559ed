"""`Steer` and `From`, the values that bring a source of their own, as users write them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from numbers import Real

import torch

from patchkit.errors import PatchkitError, at_most, is_integer
from patchkit.models.loading import Model
from patchkit.planning.where import MOST_LISTED, Positions, is_list, plain, together
from patchkit.tasks.task import Task
from patchkit.vectors import Array, Labelled, Supplied, VectorsByLayer

_OPTIONAL = {"named": "unless default"}


@dataclass(frozen=True, eq=False)
class Steer:
    """A value that adds strength × vector to the activation.

    Attributes:
        vector: A tensor, an array from `activations`, a dict with one of those for each layer, or `Subspaces` of
            rank 1. Its length counts.
        strength: A number. In `SingleLayer` and `SlidingWindow`, a list of them is an axis named `strength`.
    """

    vector: Supplied
    strength: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.vector, VectorsByLayer):
            entries = list(self.vector.values()) if isinstance(self.vector, dict) else [self.vector]
            if not entries or not all(isinstance(entry, Array | Labelled) for entry in entries):
                raise PatchkitError(
                    "Steer's vector is a tensor, an array from activations, or a dict with one of those for each "
                    f"layer, and this {type(self.vector).__name__} is not."
                )
        object.__setattr__(self, "strength", _checked_strength(self.strength))


def _checked_strength(given: object) -> object:
    """In Python's own numbers."""
    if getattr(given, "requires_grad", False):
        raise PatchkitError("A strength gets no gradient. Multiply it into the vector, which does.")
    given = plain(given)
    listed = [*map(plain, at_most(MOST_LISTED, given, "strength="))] if is_list(given) else [given]
    are_numbers = all(isinstance(own, Real) and not isinstance(own, bool) and isfinite(own) for own in listed)
    if not (listed and are_numbers) or isinstance(given, Mapping):
        raise PatchkitError(f"Steer's strength is a finite number, or a list of at least one, and {given!r} is not.")
    return listed if is_list(given) else given


@dataclass(frozen=True, repr=False)
class From:
    """A value: the activation at the patch's site in another model, task, layer or position.

    What is left out is the patch's own. The other side runs clean, and without the patches of `given`.

    Attributes:
        model: A model with the same width at the site. Without `task`, it runs this task's own tokens.
        task: Its row i feeds row i, and a task of one row feeds all.
        layer: The block, counted from zero, or from the end if negative.
        at: One token, or as many as the patch covers, named as for `Patch`.
    """

    model: Model | None = field(default=None, metadata=_OPTIONAL)
    task: Task | None = field(default=None, metadata=_OPTIONAL)
    layer: int | None = field(default=None, metadata=_OPTIONAL)
    at: Positions | None = field(default=None, metadata=_OPTIONAL)

    def __post_init__(self) -> None:
        if all(part is None for part in vars(self).values()):
            raise PatchkitError('From needs a model, task, layer or at. For the clean run, write value="clean".')
        if not isinstance(self.model, torch.nn.Module | None):
            raise PatchkitError(
                f"From's model is a loaded model, not a {type(self.model).__name__}. Write From(load(name)), or name "
                "the argument, as in From(task=...)."
            )
        if not isinstance(self.task, Task | None):
            raise PatchkitError(f'From\'s task is a Task, not a {type(self.task).__name__}. Write Task(["a prompt"]).')
        object.__setattr__(self, "layer", plain(self.layer))
        if not (self.layer is None or is_integer(self.layer)):
            raise PatchkitError(f"From's layer is one whole number, not {self.layer!r}. Sweep several with a Grid.")
        if self.at is not None:
            object.__setattr__(self, "at", together(self.at, "From's at="))

    def __repr__(self) -> str:
        model = None if self.model is None else type(self.model).__name__  # its own repr lists every module
        return f"From(model={model}, task={self.task!r}, layer={self.layer}, at={self.at!r})"
