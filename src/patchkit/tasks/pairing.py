"""Giving each row a counterfactual and a foil from another row."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

from patchkit.tasks.counterparts import shifted_tokens
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.example import Example, Invalid, PromptOrChat
from patchkit.tasks.resolving import Search, TaskRow, attempt, overlaps, resolve_all, together
from patchkit.tasks.text import ExampleError, trimmed
from patchkit.tasks.tokenizing import Encoder


@dataclass(frozen=True, eq=False)
class Row:
    """An example that still needs a partner."""

    example: Example
    key: Hashable  # partners differ in this
    group: Hashable  # and agree in this

    @cached_property
    def answers(self) -> frozenset[str]:
        return frozenset(str(answer).strip().casefold() for answer in self.example.answers)


Rewrite = Callable[[Row, Row], str]


def paired(
    rows: Sequence[Row | Invalid], encoder: Encoder | None, seed: int, rewrite: Rewrite | None = None
) -> list[TaskRow]:
    """Each row's example. Its counterfactual is its partner's prompt, or else `rewrite(row, partner)`."""
    given = [row.example if isinstance(row, Row) else row for row in rows]
    alone = given if encoder is None else resolve_all(given, encoder)
    valid = {
        row: own for row, own in zip(rows, alone, strict=True) if isinstance(row, Row) and not isinstance(own, Invalid)
    }
    rng = Random(int(seed))
    partners = _Partners(rng.sample(list(valid), len(valid)), valid, encoder, rewrite)
    searches = (partners.find(row, rng.randrange(partners.count(row))) for row in valid)
    found = iter(together(searches, encoder))
    return [own if isinstance(own, Invalid) else next(found) for own in alone]


class _Circle:
    """Rows of a group, to go round from any place. Neighbours with the same answers are passed over at once."""

    def __init__(self) -> None:
        self.places: list[int] = []
        self.rows: list[Row] = []
        self._run_starts: list[int] = []

    def add(self, place: int, row: Row) -> None:
        if not self.rows or self.rows[-1].answers != row.answers:
            self._run_starts.append(len(self.rows))
        self.places.append(place)
        self.rows.append(row)

    def without(self, answers: set[str], start: int) -> Iterator[Row]:
        """The rows that give none of these answers, from the group's place `start` on."""
        first = bisect_left(self.places, start)
        for at, stop in (first, len(self.rows)), (0, first):
            while at < stop:
                if answers.isdisjoint(self.rows[at].answers):
                    yield self.rows[at]
                    at += 1
                else:
                    run = bisect_left(self._run_starts, at + 1)
                    at = self._run_starts[run] if run < len(self._run_starts) else stop


class _Partners:
    """A row takes the first partner that lines up, or else the first of equal length, or else the first of all."""

    def __init__(
        self, shuffled: list[Row], alone: dict[Row, Example | Encoded], encoder: Encoder | None, rewrite: Rewrite | None
    ) -> None:
        self._encoder = encoder
        self._rewrite = rewrite
        self._encoded = {row: own for row, own in alone.items() if isinstance(own, Encoded)}
        self._groups: dict[Hashable, _Circle] = defaultdict(_Circle)
        self._by_length: dict[Hashable, _Circle] = defaultdict(_Circle)
        self._right: dict[object, set[str]] = defaultdict(set)  # a prompt may stand in several rows, an answer in each
        for row in shuffled:
            place = self.count(row)
            self._groups[row.group].add(place, row)
            self._right[row.example.text] |= row.answers
            if encoder is not None:
                self._by_length[row.group, len(self._encoded[row].tokens)].add(place, row)

    def count(self, row: Row) -> int:
        return len(self._groups[row.group].rows)

    def find(self, row: Row, start: int) -> Search[Example | Encoded]:
        everyone = self._contrasts(row, self._groups[row.group], start)
        encoder = self._encoder
        if encoder is None:
            return next(filter(None, (self._pair(row, other) for other in everyone)), row.example)
        own = self._encoded[row]
        # A rewritten prompt's length is not known until it is tokenized.
        likely = self._groups[row.group] if self._rewrite else self._by_length[row.group, len(own.tokens)]
        shifted = None
        for other in self._contrasts(row, likely, start):
            # Where many partners may fail, their prompts are checked before a whole example is made.
            if (self._rewrite or shifted) and not (yield from self._fits(row, other, encoder, exactly=bool(shifted))):
                continue
            found = yield from self._first(row, [other], encoder)
            if found and not found.shifted:
                return found
            shifted = shifted or found
        return shifted or (yield from self._first(row, everyone, encoder)) or own

    def _contrasts(self, row: Row, circle: _Circle, start: int) -> Iterator[Row]:
        for other in circle.without(self._right[row.example.text], start):
            if other.key != row.key and row.answers.isdisjoint(self._right[other.example.text]):
                yield other

    def _counterfactual(self, row: Row, other: Row) -> PromptOrChat:
        return self._rewrite(row, other) if self._rewrite else other.example.prompt

    def _fits(self, row: Row, other: Row, encoder: Encoder, *, exactly: bool) -> Search[bool]:
        """Whether the counterfactual has the prompt's length and, if `exactly`, lines up with it."""
        ours = self._encoded[row].tokens
        theirs = self._encoded[other].tokens
        if self._rewrite:
            text = trimmed(self._rewrite(row, other), row.example.separator)
            yield [text]
            theirs = encoder.tokens(text)
        return len(ours) == len(theirs) and not (exactly and shifted_tokens(ours, theirs, encoder.speller))

    def _pair(self, row: Row, other: Row) -> Example | None:
        try:
            return replace(row.example, counterfactual=self._counterfactual(row, other), foil=other.example.answer)
        except ExampleError:
            return None

    def _first(self, row: Row, others: Iterable[Row], encoder: Encoder) -> Search[Encoded | None]:
        """The pair with the first of these rows whose answers can be told from this one's."""
        own = self._encoded[row]
        for other in others:
            example = self._pair(row, other)
            if example is None:
                continue
            found = yield from attempt(example, own.index, encoder)
            may_merge = own.merged or self._encoded[other].merged
            if isinstance(found, Encoded) and not overlaps(found) and (may_merge or not found.merged):
                return found
        return None
