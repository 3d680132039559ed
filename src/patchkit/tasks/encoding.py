"""Examples as tokens, and the positions that can be named in them."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import TypeVar

import numpy as np
from jaxtyping import Bool

from patchkit.errors import PatchkitError, excerpt, is_integer
from patchkit.planning.ragged import Ids
from patchkit.planning.where import Position
from patchkit.tasks.counterparts import (
    Counterparts,
    Pair,
    changed_tokens,
    refuse_unseen_difference,
    shifted_tokens,
)
from patchkit.tasks.example import Example, Invalid, both_answer_and_foil, same_as_prompt
from patchkit.tasks.text import (
    ExampleError,
    Range,
    TextOrTokens,
    Tokens,
    continuation,
    locate,
    lookalikes_in,
    plain_form,
    stripped,
    trimmed,
)
from patchkit.tasks.tokenizing import Encoder, Speller

T = TypeVar("T")
# Work that pauses to name the texts that it is about to tokenize.
Search = Generator[list[str], None, T]
Alternatives = tuple[Ids, ...]

_BATCH = 128  # searches whose texts are tokenized at once
_ENDS = "first", "last", "next"


def _end_of(span: Sequence[int], end: str, count: int) -> Sequence[int]:
    """A span's first or last token, or the next after it, among `count` tokens."""
    if end == "next":
        return [position + 1 for position in span[-1:] if position + 1 < count]
    return span[:1] if end == "first" else span[-1:]


def _name(index: int, prompt: str) -> str:
    return f"Example {index} ({excerpt(prompt)})"


@dataclass(frozen=True, eq=False)
class Encoded:
    """An example under one tokenizer."""

    index: int
    example: Example
    prompt: str  # the text to show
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
        return _name(self.index, self.prompt)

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


TaskRow = Example | Encoded | Invalid


def together(searches: Iterable[Search[T]], encoder: Encoder | None) -> list[T]:
    """Run searches in step, tokenizing at once all that they ask for, and return what each found."""
    found: dict[int, T] = {}
    waiting = enumerate(searches)
    while running := dict(islice(waiting, _BATCH)):
        while running:
            texts = []
            for number, search in list(running.items()):
                try:
                    texts += next(search)
                except StopIteration as finished:
                    found[number] = finished.value
                    del running[number]
            if encoder is not None:
                encoder.prepare(texts)
        if encoder is not None:
            encoder.make_room()
    return [found[number] for number in range(len(found))]


def resolve_all(rows: Sequence[TaskRow], encoder: Encoder) -> list[Encoded | Invalid]:
    searches = (attempt(row, index, encoder) for index, row in enumerate(rows) if isinstance(row, Example))
    resolved = iter(together(searches, encoder))
    return [next(resolved) if isinstance(row, Example) else row for row in rows]


def attempt(example: Example, index: int, encoder: Encoder) -> Search[Encoded | Invalid]:
    """The example as tokens, or why it cannot be scored."""
    text = example.text
    other = example.counterfactual_text
    prompt = example.prompt if isinstance(example.prompt, str) else encoder.decode(example.prompt.ids)
    try:
        answers = example.answers
        foils = example.foils
        if isinstance(text, Tokens):
            text = prompt
            answers = _after_tokens(prompt, answers, example.separator)
            foils = _after_tokens(prompt, foils, example.separator)
        wholes = [text + ending for ending in ("", *answers, *foils) if isinstance(ending, str)]
        yield [*wholes, other] if isinstance(other, str) else wholes
        right, merged_answers = _tails(text, answers, encoder)
        wrong, merged_foils = _tails(text, foils, encoder)
        right, wrong = _scored(right, wrong, encoder)
        tokens = _ids(example.text, encoder)
        counterfactual = None if other is None else _ids(other, encoder)
        lookalikes = _lookalikes(example, encoder)
        spans = _spans(example, text, encoder)
        shifted = shifted_tokens(tokens, counterfactual or (), encoder.speller)
        has_ids = isinstance(example.text, Tokens) or isinstance(other, Tokens)
        if counterfactual and has_ids:
            if counterfactual == tokens:
                raise same_as_prompt()
            if key := changed_tokens(tokens, counterfactual):
                spans.setdefault("key", key)
    except ExampleError as error:
        return Invalid(error.reason, f"{_name(index, prompt)}: {error}")
    return Encoded(
        index=index,
        example=example,
        prompt=prompt,
        tokens=tokens,
        counterfactual=counterfactual,
        answers=right,
        foils=wrong,
        spans=spans,
        shifted=shifted,
        merged=merged_answers + merged_foils,
        lookalikes=lookalikes,
        speller=encoder.speller,
    )


def overlaps(example: Encoded) -> bool:
    """Whether an answer's tokens begin a foil's, or the reverse."""
    return bool(_extends(example.answers, example.foils) or _extends(example.foils, example.answers))


def _lookalikes(example: Example, encoder: Encoder) -> tuple[str, ...]:
    """Those that change the tokens of either prompt. Some tokenizers read them as the plain characters."""
    texts = [text for text in (example.text, example.counterfactual_text) if isinstance(text, str)]
    affected = [text for text in texts if encoder.tokens(text) != encoder.tokens(plain_form(text))]
    if not affected:
        return ()
    if len(texts) == 2:
        refuse_unseen_difference(*texts)
    return tuple(lookalikes_in(" ".join(affected)))


def _ids(text: TextOrTokens, encoder: Encoder) -> Ids:
    return encoder.tokens(text) if isinstance(text, str) else text.ids


def _after_tokens(prompt: str, options: list[TextOrTokens], separator: str | None) -> list[TextOrTokens]:
    """Join text to a decoded prompt. A space at its end cannot move to the answer, since its ids are fixed."""
    if all(isinstance(option, Tokens) for option in options):
        return options
    if separator != "" and (not stripped(prompt) or not trimmed(prompt, separator).endswith(prompt[-1])):
        raise ExampleError(
            "the prompt's tokens end in white space or in no text, so it is unclear how the answer follows. Give "
            'the answer as Tokens, or set separator="" to join it exactly as typed.',
            "unclear separator",
        )
    return [continuation(prompt, option, separator) if isinstance(option, str) else option for option in options]


def _scored(right: Alternatives, wrong: Alternatives, encoder: Encoder) -> tuple[Alternatives, Alternatives]:
    """The answers and foils that count."""
    if shared := set(right).intersection(wrong):
        raise both_answer_and_foil(encoder.decode(min(shared)))
    if len(right) > 1 or len(wrong) > 1:
        return _shortest(right, wrong, encoder), _shortest(wrong, right, encoder)
    return right, wrong


def _tails(prompt: str, options: list[TextOrTokens], encoder: Encoder) -> tuple[Alternatives, int]:
    """The tokens that each option adds, and how many are left out because they merge with the prompt."""
    tails = [encoder.tail(prompt, option) if isinstance(option, str) else option.ids for option in options]
    if options and not any(tails):
        raise ExampleError(
            f"{options[0]!r} merges with the prompt's last token: the prompt ends in "
            f"{encoder.pieces(encoder.tokens(prompt)[-3:])}, but with it in "
            f"{encoder.pieces(encoder.tokens(f'{prompt}{options[0]}')[-3:])}. Move the end of the prompt "
            "into the answer, so that the two meet between tokens.",
            "merges with the prompt",
        )
    return tuple(dict.fromkeys(filter(None, tails))), tails.count(None)


def _shortest(options: Alternatives, others: Alternatives, encoder: Encoder) -> Alternatives:
    """An alternative that another one begins adds nothing, since the shorter one's probability includes it."""
    included = _extends(options, options)
    nested = included and _extends(included, _extends(others, options))
    if nested:
        raise ExampleError(
            f"the tokens {encoder.pieces(nested[0])} begin with both an answer and a foil, so it is unclear which "
            "they count for. End the alternatives with what follows them, such as a full stop.",
            "nested answers and foils",
        )
    return tuple(option for option in options if option not in included)


def _extends(options: Sequence[Ids], prefixes: Sequence[Ids]) -> list[Ids]:
    """The options that go on from one of the prefixes."""
    known = set(prefixes)
    return [option for option in options if option[1:] and any(option[:n] in known for n in range(1, len(option)))]


def _spans(example: Example, text: str, encoder: Encoder) -> dict[str, Ids]:
    if isinstance(example.prompt, str):
        offsets = encoder.offsets(text)
        return {name: _covered(name, ranges, offsets) for name, ranges in example.ranges.items()}
    ids = example.prompt.ids
    spans = {}
    for name, parts in example.declared.items():
        found: set[int] = set()
        for part in parts:
            found.update(_word_tokens(name, part, ids, text, encoder) if isinstance(part, str) else range(*part))
        spans[name] = tuple(sorted(found))
    return spans


def _word_tokens(name: str, words: str, ids: Ids, decoded: str, encoder: Encoder) -> Ids:
    """Where words stand in a prompt of ids. Only the tokenizer's own split of its text has offsets."""
    if encoder.tokens(decoded)[-len(ids) :] != ids:
        raise ExampleError(
            f"the span {name!r}, {words!r}, cannot be placed, since the tokenizer splits the prompt's text into "
            "other tokens. Give a range of tokens (start, stop).",
            "span not found",
        )
    return _covered(name, [locate(decoded, name, words)], encoder.offsets(decoded)[-len(ids) :])


def _covered(name: str, ranges: list[Range], offsets: list[Range]) -> Ids:
    found: set[int] = set()
    for start, stop in ranges:
        first = bisect_right(offsets, start, key=itemgetter(1))
        found.update(range(first, bisect_left(offsets, (stop,))))
    if not found:
        raise ExampleError(
            f"the span {name!r} covers no token. Give a range that holds more than spaces.", "span covers no token"
        )
    return tuple(sorted(found))
