"""An example as it is run: its corrupted inputs, its answers, and where a patch falls in it."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from patchkit.ablations import Ablation, ResampleAblation
from patchkit.errors import PatchkitError
from patchkit.planning.answers import Forks, answer_tree
from patchkit.planning.ragged import Ids
from patchkit.planning.where import CONTINUATION, Onward, Position, Side, Where, as_slice
from patchkit.tasks.encoding import Encoded


class Sample(NamedTuple):
    """One distinct draw of a corruption or an ablation for an example."""

    corruption: int
    weight: float  # its share of the corruption's draws
    tokens: Ids | None = None  # what the model is given in the corrupted run, if there is one
    changed: Sequence[int] = ()  # the positions at which that is not the clean input, ascending
    noise: Float[np.ndarray, "changed width"] | None = None  # added to the embeddings there
    embeddings: Float[Tensor, "changed width"] | None = None  # or put in their place
    is_displaced: bool = False  # it has the counterfactual's positions, and those are not the prompt's
    ablation: Ablation | None = None
    donors: Mapping[ResampleAblation, Encoded] = MappingProxyType({})  # the prompts that were drawn


class Case(NamedTuple):
    example: Encoded
    answers: tuple[Ids, ...]
    foils: tuple[Ids, ...]
    samples: Sequence[Sample] = ()

    @staticmethod
    def of_prompt(example: Encoded, continuation: Ids = ()) -> "Case":
        """For running a prompt with no answer in mind. It is read after each token of the continuation too."""
        return Case(example, ((*continuation, 0),), ())

    @property
    def length(self) -> int:
        """The longest sequence that scoring runs after the clean prompt."""
        return len(self.example.tokens) + max(map(len, self.answers + self.foils)) - 1

    @property
    def forks(self) -> int:
        """How often its answers and foils part ways before their last token."""
        if max(map(len, self.answers + self.foils)) == 1:
            return 0
        return len(answer_tree(self.answers, self.foils, Forks.LEAVES).sequence_sizes) - 1


Pairs = Sequence[tuple[int, int]]  # a position in the prompt, and its partner

_ALL = Where(("all",))


def named(example: Encoded, where: Where) -> list[Position]:
    """What `where` names in the prompt, with each slice as its indices."""
    if CONTINUATION in where.named and CONTINUATION in example.spans:
        raise PatchkitError(f"{example.name} has a span named {CONTINUATION!r}, which is ambiguous. Rename it.")
    found: list[Position] = []
    for at in where.in_prompt:
        stretch = None if at in example.spans else as_slice(at)
        found += [at] if stretch is None else _indices(example, at, stretch)
    return found


def _indices(example: Encoded, name: Position, stretch: slice) -> range:
    """A slice that starts from the end counts from there, as in a counterfactual of another length."""
    count = len(example.tokens)
    every = range(-count, 0) if (stretch.start or 0) < 0 else range(count)
    if not every[stretch]:
        raise PatchkitError(f"{example.name} has {count} tokens, none of them in the slice {name}. Choose another.")
    return every[stretch]


def in_prompt(example: Encoded, where: Where) -> Sequence[int]:
    return _found(example, example.positions, where)


def in_counterfactual(example: Encoded, where: Where) -> Sequence[int]:
    return _found(example, example.counterfactual_positions, where)


def _found(example: Encoded, find: Callable[[Position], Sequence[int]], where: Where) -> Sequence[int]:
    found = [find(at) for at in named(example, where)]
    inside = found[0] if len(found) == 1 else sorted(set[int]().union(*found))
    return sorted({*find("all")}.difference(inside)) if where.side is Side.OUTSIDE else inside


def goes_onward(where: Where, covers_last: bool) -> bool:
    return where.onward is Onward.GOES or (where.onward is Onward.IF_AT_LAST and covers_last)


def counterfactual_pairs(example: Encoded, where: Where) -> Pairs:
    if where.side:
        return _among(example, where, example.pairs("all"))
    return sorted({pair for at in named(example, where) for pair in example.pairs(at)})


def donor_pairs(example: Encoded, donor: Encoded, where: Where) -> Pairs:
    """First tokens pair up, and the others from the end, for as long as the donor has any."""
    if where.side:
        return _among(example, where, donor_pairs(example, donor, _ALL))
    ours = in_prompt(example, where)
    later = [position for position in in_prompt(donor, where) if position] or [min(1, len(donor.tokens) - 1)]
    surplus = len(later) - len(ours)
    return [(own, later[max(surplus + index, 0)] if own else 0) for index, own in enumerate(ours)]


def _among(example: Encoded, where: Where, pairs: Pairs) -> Pairs:
    wanted = set(in_prompt(example, where))
    return [pair for pair in pairs if pair[0] in wanted]
