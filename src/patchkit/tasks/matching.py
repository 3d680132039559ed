"""Which words of two prompts are unchanged. They keep their order, so words that swap places count as changed."""

from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise, product

import regex

Match = tuple[int, int]  # a word's number in each of two prompts

_LONGEST_NAME = 10  # in words
_ENDS_CLAUSE = regex.compile(r"[\n.,;?!。，；？！]\Z|\A<.+>\Z|\A\[.+\]\Z")  # the last two are special tokens


def shared_lead(ours: Sequence[object], theirs: Sequence[object]) -> int:
    size = min(len(ours), len(theirs))
    return next((position for position in range(size) if ours[position] != theirs[position]), size)


def shared_words(ours: list[str], theirs: list[str]) -> list[Match]:
    """The unchanged words, in order."""
    if len(ours) != len(theirs):
        return _from_the_end(ours, theirs)
    changed = [number for number, word in enumerate(ours) if word != theirs[number]]
    in_place = [(number, number) for number, word in enumerate(ours) if word == theirs[number]]
    if {ours[number] for number in changed}.isdisjoint(theirs[number] for number in changed):
        return in_place
    moved = _from_the_end(ours, theirs)
    # Numbers recur by chance, and "May June July" against "June July August" has three changed words.
    is_value = _is_name_or_number if adds_or_drops_words(moved, len(ours), len(theirs)) else _is_number
    gained = sum(not is_value(ours[here]) for here, _ in set(moved) - set(in_place))
    lost = sum(not is_value(ours[here]) for here, _ in set(in_place) - set(moved))
    is_chance = len(changed) > gained * (2 * _LONGEST_NAME + 1)
    # Words that keep their places among changed ones, as the commas of a list do, are the stronger evidence.
    return moved if gained > 2 * lost and not is_chance else in_place


def gaps(shared: list[Match], our_count: int, their_count: int) -> Iterator[tuple[slice, slice]]:
    """The changed words of each prompt before each shared word, and after the last. There may be none."""
    for (last_here, last_there), (here, there) in pairwise([(-1, -1), *shared, (our_count, their_count)]):
        yield slice(last_here + 1, here), slice(last_there + 1, there)


def adds_or_drops_words(shared: list[Match], our_count: int, their_count: int) -> bool:
    """Whether some changed words have none in their place in the other prompt."""
    return any((old.start == old.stop) != (new.start == new.stop) for old, new in gaps(shared, our_count, their_count))


def _is_number(word: str) -> bool:
    return word[:1].isdigit()


def _is_name_or_number(word: str) -> bool:
    return word[:1].isupper() or _is_number(word)


def _offset(matches: list[Match], our_start: int, their_start: int) -> list[Match]:
    return [(our_start + here, their_start + there) for here, there in matches]


def _run(our_start: int, their_start: int, size: int) -> list[Match]:
    return [(our_start + step, their_start + step) for step in range(size)]


def _from_the_end(ours: list[str], theirs: list[str]) -> list[Match]:
    """Where words occur twice, the later ones are shared: a few-shot prompt ends in its question."""
    if len(ours) < len(theirs):
        return [(here, there) for there, here in _from_the_end(theirs, ours)]
    tail = shared_lead(ours[::-1], theirs[::-1])
    ending = _run(len(ours) - tail, len(theirs) - tail, tail)
    ours = ours[: len(ours) - tail]
    theirs = theirs[: len(theirs) - tail]
    lead = shared_lead(ours, theirs)
    first, our_restarts = _restarts(ours, lead)
    _, their_restarts = _restarts(theirs, lead)
    if len(ours) > len(theirs) and len(our_restarts) > len(their_restarts):
        again = our_restarts[-1]
        question = _from_the_end(ours[again:], theirs[first:])
        return _from_the_end(ours[:again], theirs[:first]) + _offset(question, again, first) + ending
    return _run(0, 0, lead) + _offset(_middle(ours[lead:], theirs[lead:]), lead, lead) + ending


def _restarts(words: list[str], lead: int) -> tuple[int, list[int]]:
    """Where the clause in which two prompts part begins, and the later clauses that begin like it.

    A shot opens as the question does, so the shared lead may end in the first shot.
    """
    clauses = [0, *(number + 1 for number, word in enumerate(words) if _ENDS_CLAUSE.search(word))]
    first = max((start for start in clauses if start < lead), default=0)
    opening = words[first:lead]
    later = (start for start in clauses if start >= lead)
    return first, [start for start in later if 2 * shared_lead(opening, words[start:]) > len(opening)]


def _middle(ours: list[str], theirs: list[str]) -> list[Match]:
    """The shared words of two stretches that begin and end in changed ones."""
    if swap := _swap(ours, theirs):
        between, size = swap
        return between + _offset(_from_the_end(ours[size:], theirs[size:]), size, size)
    if swap := _swap(ours[::-1], theirs[::-1]):
        between, size = swap
        return _from_the_end(ours[:-size], theirs[:-size]) + _from_backwards(between, len(ours), len(theirs))
    # The words between names come first, or a long name that moved would be taken for what stayed.
    shared = _longest_runs(ours, theirs, _is_name_or_number)
    for old, new in list(gaps(shared, len(ours), len(theirs))):
        if ours[old] and theirs[new]:
            shared += _offset(_longest_runs(ours[old], theirs[new]), old.start, new.start)
    return sorted(shared)


def _swap(ours: list[str], theirs: list[str]) -> tuple[list[Match], int] | None:
    """If two stretches open with two names that swap places: the words between those, and the size of it all."""
    if not ours or ours[0] not in theirs or theirs[0] not in ours:
        return None
    for our_size, their_size in sorted(product(range(1, _LONGEST_NAME + 1), repeat=2), key=sum):
        # Of two neighbours of unequal size, the shorter has moved past the longer.
        least = 0 if our_size == their_size else 1
        for between in range(least, shared_lead(ours[our_size:], theirs[their_size:]) + 1):
            size = our_size + between + their_size
            swapped = ours[our_size + between : size] + ours[our_size : our_size + between] + ours[:our_size]
            if size <= len(ours) and swapped == theirs[:size]:
                return _run(our_size, their_size, between), size
    return None


def _longest_runs(ours: list[str], theirs: list[str], is_weak: Callable[[str], bool] | None = None) -> list[Match]:
    """Shared runs of words, the longest first. A weak word can extend a run, but not begin one."""
    blocks = SequenceMatcher(is_weak, ours[::-1], theirs[::-1], autojunk=False).get_matching_blocks()
    return _from_backwards([match for block in blocks for match in _run(*block)], len(ours), len(theirs))


def _from_backwards(matches: list[Match], our_count: int, their_count: int) -> list[Match]:
    return [(our_count - 1 - here, their_count - 1 - there) for here, there in reversed(matches)]
