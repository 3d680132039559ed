"""Examples as tokens, and the positions that can be named in them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from patchkit.errors import PatchkitError, excerpt, is_integer
from patchkit.planning.ragged import Ids
from patchkit.planning.where import Position
from patchkit.tasks.chat import Chat
from patchkit.tasks.counterparts import (
    Counterparts,
    Pair,
    changed_tokens,
)
from patchkit.tasks.example import Example
from patchkit.tasks.text import (
    Tokens,
)
from patchkit.tasks.tokenizing import Speller

Alternatives = tuple[Ids, ...]

_ENDS = "first", "last", "next"


def _end_of(span: Sequence[int], end: str, count: int) -> Sequence[int]:
    """A span's first or last token, or the next after it, among `count` tokens."""
    if end == "next":
        return [position + 1 for position in span[-1:] if position + 1 < count]
    return span[:1] if end == "first" else span[-1:]


def name_of(index: int, example: Example, speller: Speller) -> str:
    """A chat is quoted by its contents, since an excerpt of its text would show only the template."""
    prompt = example.text if isinstance(example.text, Chat) else example.prompt
    return f"Example {index} ({excerpt(speller.decode(prompt.ids) if isinstance(prompt, Tokens) else str(prompt))})"


@dataclass(frozen=True, eq=False)
class Encoded:
    """An example under one tokenizer."""

    index: int
    example: Example
    prompt: str  # the text to show; of a chat, all that its template writes
    counterfactual_prompt: str | None  # likewise
    tokens: Ids
    counterfactual: Ids | None
    answers: Alternatives  # empty if the example has no answer
    foils: Alternatives
    spans: dict[str, Ids]
    shifted: range  # where the counterfactual has as many tokens, but words have moved
    merged: int  # alternatives left out because they merge with the prompt
    lookalikes: tuple[str, ...]  # "no-break spaces" or "decomposed accents", if they change either prompt's tokens
    speller: Speller = field(repr=False)
    align: bool = False  # the task's option

    @property
    def name(self) -> str:
        return name_of(self.index, self.example, self.speller)

    @property
    def scored_tokens(self) -> int:
        """How many the longest answer or foil has. With no answer, the next token is read all the same."""
        return max(map(len, self.answers + self.foils), default=1)

    @property
    def has_equal_lengths(self) -> bool:
        return self.counterfactual is not None and len(self.counterfactual) == len(self.tokens)

    @property
    def lines_up(self) -> bool:
        """Whether each position pairs with the same one of the counterfactual."""
        return self.has_equal_lengths and not self.shifted

    @cached_property
    def counterparts(self) -> Counterparts:
        return Counterparts(self.tokens, self._other, self.speller)

    def mask(self, at: Position) -> Bool[np.ndarray, " position"]:
        mask = np.zeros(len(self.tokens), dtype=bool)
        mask[list(self.positions(at))] = True
        return mask

    def splits_shift(self, at: Position) -> bool:
        """Whether `at` takes some of the shifted tokens but not all. The last token is the last in any prompt."""
        inside = self.mask(at)[self.shifted]
        return at != "last" and bool(inside.any() and not inside.all())

    def positions(self, at: Position) -> Sequence[int]:
        """`at` in the prompt, counted from 0 and ascending."""
        count = len(self.tokens)
        if is_integer(at):
            if not -count <= int(at) < count:
                raise PatchkitError(
                    f"{self.name} has no position {at}. Its {count} tokens are 0 to {count - 1}, or -1 "
                    f"to -{count} from the end."
                )
            return [int(at) % count]
        if at in ("last", "all"):
            if at in self.spans:
                raise PatchkitError(f"{self.name} has a span named {at!r}, which is ambiguous. Rename it.")
            return [count - 1] if at == "last" else range(count)
        if isinstance(at, str):
            if at in self.spans:
                return self.spans[at]
            span, _, end = at.rpartition(".")
            if span in self.spans and end in _ENDS:
                found = _end_of(self.spans[span], end, count)
                if not found:
                    raise PatchkitError(f"{self.name} has no token after the span {span!r}. Choose another position.")
                return found
        raise PatchkitError(
            f"{self.name} has no span or position {at!r}. Choose from 'last', 'all', a token index, or one of "
            f"its spans {list(self.spans)}, also with '.first', '.last' or '.next'. Declare a span with "
            "Example(..., spans={name: text}); 'key' must be declared where no counterfactual gives it."
        )

    def counterfactual_positions(self, at: Position) -> Sequence[int]:
        """`at` in the counterfactual by itself. A span may have another token count there, or none under `align`."""
        ours = self.positions(at)
        size = len(self._other)
        if at == "all":
            return range(size)
        if self.lines_up:
            return ours
        if at == "last" or not isinstance(at, str):
            return [there for _, there in self.pairs(at)]
        span, _, end = (at, "", "") if at in self.spans else at.rpartition(".")
        if self._holds_every_change(span):
            return ours
        theirs, clear_first, clear_last = self.counterparts.carry(self.spans[span])
        is_clear = (clear_first or end in ("last", "next")) and (clear_last or end == "first")
        if not self.align and not is_clear:
            raise self._unclear(at, "the span begins or ends in the midst of changed words")
        if not self.align and not theirs:
            raise self._unclear(at, "the counterfactual has no words in the span's place")
        return _end_of(theirs, end, size) if end else theirs

    def pairs(self, at: Position) -> Sequence[Pair]:
        """The positions of `at` that have a partner in the counterfactual, each with it, ascending."""
        ours = self.positions(at)
        surplus = len(self._other) - len(self.tokens)
        by_number = at == "all" or is_integer(at)
        if self.lines_up or (self.has_equal_lengths and by_number and not self.align):
            return list(zip(ours, ours, strict=True))
        if at == "last" or (is_integer(at) and int(at) < 0):
            there = ours[0] + surplus
            if there < 0 and not self.align:
                raise self._unclear(at, "the counterfactual is too short for it")
            return [(ours[0], there)] if there >= 0 else []
        cause = "prompt and counterfactual have unequal token counts"
        if not by_number:
            theirs = self.counterfactual_positions(at)
            if not theirs:
                return []
            sizes = [(len(ours), len(theirs))]
            if at in self.spans and not self._holds_every_change(str(at)):
                # Two names that swap places have as many tokens together, and yet not each.
                parts = self.counterparts.parts(ours)
                sizes += [(len(part), len(self.counterparts.carry(part).positions)) for part in parts]
            in_order = list(zip(ours, theirs, strict=False))
            if unequal := [(here, there) for here, there in sizes if here != there]:
                cause = "the span, or a part of it, has unequal token counts, {} and {}".format(*unequal[0])
            elif not (self.align and self.counterparts.mismatches(in_order)):
                return in_order
        if not self.align:
            raise self._unclear(at, cause)
        return self.counterparts.pairs(ours)

    def _holds_every_change(self, span: str) -> bool:
        """Such a span stands at the same positions in both prompts, however the words within it have moved."""
        return self.has_equal_lengths and set(self.spans[span]).issuperset(changed_tokens(self.tokens, self._other))

    @property
    def _other(self) -> Ids:
        if self.counterfactual is None:
            raise PatchkitError(f"{self.name} has no counterfactual to pair its positions with. Add counterfactual=.")
        return self.counterfactual

    def _unclear(self, at: Position, cause: str) -> PatchkitError:
        return PatchkitError(
            f"{self.name}: it is unclear what {at!r} pairs with, since {cause}.\n"
            f"  prompt ({len(self.tokens)}): {self.speller.spelled(self.tokens)}\n"
            f"  counterfactual ({len(self._other)}): {self.speller.spelled(self._other)}\n"
            "Patch where both prompts have a position, such as 'last'; set align=True on the task to pair the tokens "
            "as task.show draws them; or drop such examples with skip_unaligned=True."
        )


@dataclass(frozen=True, eq=False)
class EncodedTask:
    """A task under one tokenizer. Later sweeps share it, so nothing in it may be changed."""

    examples: list[Encoded]
    invalid: dict[int, str]  # the reason for each row that is left out
    merged_alternatives: int
