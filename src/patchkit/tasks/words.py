"""Tokens read back as words, and the words that two prompts share."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any, NamedTuple

import regex

from patchkit.tasks.text import splits_word

Match = tuple[int, int]  # a word's number in each of two prompts

_MOST_FRAGMENTS = 8  # of bytes, before they are taken to spell no character
_ENDS_CLAUSE = regex.compile(r"[\n.,;?!。，；？！]\Z|\A<.+>\Z|\A\[.+\]\Z")  # the last two are special tokens


class Word(NamedTuple):
    text: str  # without spaces, so that it reads the same at the start of a line
    tokens: range  # with any tokens of spaces before it


class Speller:
    """Ids as text. It holds only a tokenizer's backend, so the tokenizer itself can be freed."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [self.within_text([token]) for token in tokens]

    def words(self, tokens: Sequence[int]) -> list[Word]:
        """Every token belongs to one word. A mark or a line break is a word too."""
        words: list[Word] = []
        text, start, spelled = "", 0, 0
        for stop in range(1, len(tokens) + 1):
            piece = self.within_text(tokens[spelled:stop])
            if piece.endswith("\ufffd") and stop < min(len(tokens), spelled + _MOST_FRAGMENTS):
                continue
            if text.strip(" ") and not splits_word(text + piece, len(text)):
                words.append(Word(text.strip(" "), range(start, spelled)))
                text, start = "", spelled
            text, spelled = text + piece, stop
        return [*words, Word(text.strip(" "), range(start, spelled))]

    def within_text(self, tokens: Sequence[int]) -> str:
        # Decoded after another token, because some tokenizers drop a leading space.
        lead, skip = self._lead
        return self.decode([*lead, *tokens])[skip:]

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        encoding = self._backend.encode("a", add_special_tokens=False)
        lead = [token for token, is_typed in zip(encoding.ids, encoding.attention_mask, strict=True) if is_typed]
        return lead, len(self.decode(lead))


def shared_lead(ours: Sequence[object], theirs: Sequence[object]) -> int:
    size = min(len(ours), len(theirs))
    return next((position for position in range(size) if ours[position] != theirs[position]), size)


def shared_words(ours: list[str], theirs: list[str]) -> list[Match]:
    """The unchanged words, in order. Two names that swap places are both changed, and neither has moved."""
    moved = _from_the_end(ours, theirs)
    if len(ours) != len(theirs):
        return moved
    in_place = [(number, number) for number, word in enumerate(ours) if word == theirs[number]]
    replacements, insertions_and_deletions = len(ours) - len(in_place), 2 * (len(ours) - len(moved))
    return in_place if replacements <= insertions_and_deletions else moved


def _from_the_end(ours: list[str], theirs: list[str]) -> list[Match]:
    """Where words occur twice, the later ones are shared: a few-shot prompt ends in its question."""
    if len(ours) < len(theirs):
        return [(here, there) for there, here in _from_the_end(theirs, ours)]
    tail = shared_lead(ours[::-1], theirs[::-1])
    ending = [(len(ours) - back, len(theirs) - back) for back in range(tail, 0, -1)]
    ours, theirs = ours[: len(ours) - tail], theirs[: len(theirs) - tail]
    lead = shared_lead(ours, theirs)
    if restart := _restart(ours, lead):
        again, first = restart
        question = _from_the_end(ours[again:], theirs[first:])
        opening = _from_the_end(ours[:again], theirs[:first])
        return opening + [(again + here, first + there) for here, there in question] + ending
    backwards = SequenceMatcher(None, ours[lead:][::-1], theirs[lead:][::-1], autojunk=False)
    middle = [
        (len(ours) - 1 - here - step, len(theirs) - 1 - there - step)
        for here, there, size in backwards.get_matching_blocks()
        for step in range(size)
    ]
    return [(number, number) for number in range(lead)] + middle[::-1] + ending


def _restart(words: list[str], lead: int) -> Match | None:
    """Where the clause in which two prompts part begins for the last time, and where it first began.

    A shot opens as the question does, so the shared lead may end in the first shot.
    """
    clauses = [0, *(number + 1 for number, word in enumerate(words) if _ENDS_CLAUSE.search(word))]
    first = max((start for start in clauses if start < lead), default=0)
    opening = words[first:lead]
    for again in reversed(clauses):
        if again >= lead and 2 * shared_lead(opening, words[again:]) > len(opening):
            return again, first
    return None
