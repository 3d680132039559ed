"""The tokens of a patch: some of the prompt, and perhaps the continuation, which is all that follows it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import TypeGuard, cast

import numpy as np

from patchkit.errors import PatchkitError, at_most, is_integer
from patchkit.planning.ragged import Index, PerTarget, Ragged
from patchkit.planning.tree import TokenTree

Position = str | int
Positions = Position | slice | Sequence[Position | slice]  # that are patched together

CONTINUATION = "continuation"
MOST_LISTED = 32_768  # layers or positions
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?")


class Onward(IntEnum):
    """Whether a patch goes on into the continuation. A later one does so more often."""

    STOPS = auto()
    STOPS_BY_DEFAULT = auto()
    IF_AT_LAST = auto()  # in the examples whose last prompt token it covers
    GOES = auto()


class ValueKind(Enum):
    """What a value holds, which decides whether its patch goes onward by default."""

    RUN = auto()  # the activations of a run that reads the same continuation
    MADE = auto()  # something that is made for each token, such as zero
    VECTOR = auto()  # one stored vector, which belongs to the tokens that it was stored for
    BY_POSITION = auto()  # a stored vector for each position


class Side(Enum):
    """A circuit is run by ablating one side of its members, with what a patch of all positions would write."""

    OUTSIDE = auto()
    INSIDE = auto()


@dataclass(frozen=True)
class Where:
    """Positions that are patched together."""

    named: tuple[Position, ...]  # as the user wrote them
    side: Side | None = None
    onward: Onward = Onward.STOPS

    def __str__(self) -> str:
        return ", ".join(map(repr, self.named))

    @property
    def in_prompt(self) -> tuple[Position, ...]:
        return tuple(at for at in self.named if at != CONTINUATION)

    @property
    def averaged(self) -> "Where":
        """The tokens over which a mean for this patch is taken."""
        return Where(("all",) if self.side else self.in_prompt or ("last",))

    def check(self) -> None:
        for at in self.named:
            if not (isinstance(at, str) or is_integer(at)):
                raise PatchkitError(
                    f"Unknown position {at!r}. Choose 'last', 'all', 'continuation', a token index, a slice, a span "
                    "name, 'span.first', 'span.last' or 'span.next'."
                )

    def settled(self, asked: bool | None, kinds: Iterable[ValueKind], *, is_scored: bool) -> "Where":
        """With its `onward`, which is the same under all the corruptions that give it values of these kinds."""
        if CONTINUATION in self.named and self.side is None:
            if asked is False:
                raise PatchkitError('onward=False stops a patch before "continuation", which it names. Drop one.')
            onward = Onward.GOES
        elif asked is None:
            onward = min(self._default_onward(kind, is_scored) for kind in kinds)
        else:
            onward = Onward.GOES if asked else Onward.STOPS
        return replace(self, onward=onward)

    def split_at_continuation(self) -> list["Where"]:
        if CONTINUATION in self.named and self.in_prompt and self.side is None:
            return [Where(self.in_prompt), replace(self, named=(CONTINUATION,))]
        return [self]

    def goes_onward(self, *, covers_last: bool) -> bool:
        return self.onward is Onward.GOES or (self.onward is Onward.IF_AT_LAST and covers_last)

    def _default_onward(self, kind: ValueKind, is_scored: bool) -> Onward:
        if kind is ValueKind.BY_POSITION:
            return Onward.STOPS_BY_DEFAULT
        if CONTINUATION in self.named:
            return Onward.STOPS if self.side is Side.OUTSIDE else Onward.GOES
        if self.side:
            return Onward.IF_AT_LAST
        if "all" in self.named:
            return Onward.GOES
        if kind is ValueKind.VECTOR:
            return Onward.STOPS_BY_DEFAULT
        if any(map(_names_last, self.named)):
            return Onward.GOES
        # A run that reads the same answer has the right value for each of its tokens.
        return Onward.IF_AT_LAST if kind is ValueKind.RUN and is_scored else Onward.STOPS_BY_DEFAULT


def _names_last(at: Position) -> bool:
    if (stretch := as_slice(at)) is None:
        return at in ("last", -1)
    from_the_end = range(min(stretch.start or 0, 0), 0, stretch.step or 1)
    return stretch.stop is None and (stretch.step is None or -1 in from_the_end)


def plain(given: object) -> object:
    """Python's own numbers and lists in place of those of NumPy, pandas or torch."""
    return given.tolist() if hasattr(given, "tolist") else given


def is_list(given: object) -> TypeGuard[Iterable[object]]:
    return isinstance(given, Iterable) and not isinstance(given, str)


def together(positions: object, what: str) -> Position | tuple[Position, ...]:
    """One position, or a flat tuple of several. Whether each is one is checked later, against the prompts."""
    positions = plain(positions)
    if isinstance(positions, slice):
        return slice_name(positions)
    if not is_list(positions):
        return cast(Position, positions)
    items = [together(item, what) for item in at_most(MOST_LISTED, positions, what)]
    if not items:
        raise PatchkitError(f"{what} is empty. List at least one position.")
    return tuple(at for item in items for at in (item if isinstance(item, tuple) else (item,)))


def slice_name(stretch: slice) -> str:
    """Such as "-5:", which unlike a slice can be a key, a label and part of a file."""
    step = () if stretch.step in (None, 1) else (stretch.step,)
    name = ":".join("" if bound is None else str(bound) for bound in (stretch.start, stretch.stop, *step))
    if as_slice(name) is None:
        raise PatchkitError(f"A slice of positions needs whole numbers and a positive step, unlike {stretch}.")
    return name


def as_slice(at: Position) -> slice | None:
    found = _SLICE.fullmatch(at) if isinstance(at, str) else None
    return slice(*(int(bound) if bound else None for bound in found.groups())) if found else None


PromptPositions = Sequence[Sequence[int]]  # of one prompt: for each where of the cells, ascending


@dataclass(frozen=True)
class Targets:
    """The tokens at which each where writes: those of the prompt, and then any of the continuation."""

    of: Ragged  # of each pair of a patched sequence and a where
    rank: PerTarget  # its place in that sequence
    position: PerTarget  # in the prompt. The continuation counts as the last that is patched, or else the last of all.
    start: PerTarget  # where a run must begin for it, which is no later than its first read
    partner: PerTarget  # the node of another run that it corresponds to


def find_targets(
    tree: TokenTree,
    wheres: Sequence[Where],
    run: Index,
    positions: Sequence[PromptPositions],
    partner_run: Index,
    partners: Sequence[PromptPositions],
    *,
    partner_continues: bool = True,
) -> Targets:
    """For each of some runs: its positions, and as many in a partner run, which may be the same one.

    The continuation pairs with the partner's own if `partner_continues`, and else with its last paired token.
    """
    lists, position = Ragged.flatten([own for of_run in positions for own in of_run])
    partner = position if partners is positions else Ragged.flatten([own for of_run in partners for own in of_run])[1]

    # From here on, arrays have an item for each pair of a sequence and a where.
    which_run, sequence = tree.sequences.items(run)
    sequence = sequence.repeat(len(wheres))
    partner_sequence = tree.sequences.items(partner_run)[1].repeat(len(wheres))
    own_list = (which_run[:, None] * len(wheres) + np.arange(len(wheres))).ravel()
    in_prompt = lists.counts[own_list]
    last = tree.prompt_length[sequence] - 1
    partner_last = tree.prompt_length[partner_sequence] - 1
    final = lists.stops[own_list] - 1
    final_position = np.where(in_prompt > 0, np.append(position, 0)[final], last)
    final_partner = np.where(in_prompt > 0, np.append(partner, 0)[final], partner_last)
    covers_last = (in_prompt > 0) & (final_position == last)
    onward = np.tile([where.onward for where in wheres], len(which_run))
    goes_onward = (onward == Onward.GOES) | ((onward == Onward.IF_AT_LAST) & covers_last)
    targets = Ragged(in_prompt + np.where(goes_onward, tree.nodes.counts[sequence] - 1 - last, 0))

    # And now one for each target.
    pair = targets.owner
    past_prompt = targets.rank - in_prompt[pair] + 1
    is_continuation = past_prompt > 0
    rank = last[pair] + past_prompt
    partner_rank = partner_last[pair] + past_prompt if partner_continues else final_partner[pair]
    _, item = lists.items(own_list)
    rank[~is_continuation] = position[item]
    partner_rank[~is_continuation] = partner[item]
    return Targets(
        of=targets,
        rank=rank,
        position=np.where(is_continuation, final_position[pair], rank),
        start=np.minimum(rank, last[pair]),
        partner=tree.node(partner_sequence[pair], partner_rank),
    )
