"""Comparing two prompts: which words are unchanged, and which tokens of one stand for which of the other."""

from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise, product
from typing import NamedTuple

import regex

from patchkit.planning.ragged import Ids
from patchkit.tasks.text import WORD, ExampleError, Range, composed, lookalikes_in, plain_form
from patchkit.tasks.tokenizing import Speller, Word

Match = tuple[int, int]  # a word's number in each of two prompts
Pair = tuple[int, int]  # a position in the prompt, and one in the counterfactual

_LONGEST_NAME = 10  # in words
_ENDS_CLAUSE = regex.compile(r"[\n.,;?!。，；？！]\Z|\A<.+>\Z|\A\[.+\]\Z")  # the last two are special tokens


def shared_lead(ours: Sequence[object], theirs: Sequence[object]) -> int:
    size = min(len(ours), len(theirs))
    return next((position for position in range(size) if ours[position] != theirs[position]), size)


def _shared_words(ours: list[str], theirs: list[str]) -> list[Match]:
    """The unchanged words. They keep their order, so words that swap places count as changed."""
    if len(ours) != len(theirs):
        return _from_the_end(ours, theirs)
    changed = [number for number, word in enumerate(ours) if word != theirs[number]]
    in_place = [(number, number) for number, word in enumerate(ours) if word == theirs[number]]
    if {ours[number] for number in changed}.isdisjoint(theirs[number] for number in changed):
        return in_place
    shifted = _from_the_end(ours, theirs)
    # Numbers recur by chance, and "May June July" against "June July August" has three changed words.
    is_value = _is_name_or_number if _adds_or_drops_words(shifted, len(ours), len(theirs)) else _is_number
    gained = sum(not is_value(ours[here]) for here, _ in set(shifted) - set(in_place))
    lost = sum(not is_value(ours[here]) for here, _ in set(in_place) - set(shifted))
    is_chance = len(changed) > gained * (2 * _LONGEST_NAME + 1)
    # Words that keep their places among changed ones, as the commas of a list do, are the stronger evidence.
    return shifted if gained > 2 * lost and not is_chance else in_place


def _gaps(shared: list[Match], our_count: int, their_count: int) -> Iterator[tuple[slice, slice]]:
    """The changed words of each prompt before each shared word, and after the last. There may be none."""
    for (last_here, last_there), (here, there) in pairwise([(-1, -1), *shared, (our_count, their_count)]):
        yield slice(last_here + 1, here), slice(last_there + 1, there)


def _adds_or_drops_words(shared: list[Match], our_count: int, their_count: int) -> bool:
    """Whether some changed words have none in their place in the other prompt."""
    return any((old.start == old.stop) != (new.start == new.stop) for old, new in _gaps(shared, our_count, their_count))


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
    for old, new in list(_gaps(shared, len(ours), len(theirs))):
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


class Link(NamedTuple):
    """The tokens of a word in each prompt, or of changed words that differ in number. One side may be empty."""

    ours: range
    theirs: range


class Carried(NamedTuple):
    """A span in the counterfactual. An edge is unclear if it falls among changed words, with nothing to place it."""

    positions: list[int]
    clear_first: bool
    clear_last: bool


class Counterparts:
    """Two prompts cut into links, which cover both in order."""

    def __init__(self, ours: Ids, theirs: Ids, speller: Speller) -> None:
        self._ours = ours
        self._theirs = theirs
        self._our_blanks = _blanks(ours, speller)
        self._their_blanks = _blanks(theirs, speller)
        our_words = speller.words(ours)
        their_words = speller.words(theirs)
        shared = _shared_words([word.text for word in our_words], [word.text for word in their_words])
        self.has_shifted = any(our_words[here].tokens.stop != their_words[there].tokens.stop for here, there in shared)
        self._unchanged = {position for here, _ in shared for position in our_words[here].tokens}
        self.links = list(_links(our_words, their_words, shared))
        self._link_at = [link for link in self.links for _ in link.ours]
        self.partner: dict[int, int] = {}
        for link in self.links:  # whose tokens pair from the end
            self.partner.update(zip(link.ours[::-1], link.theirs[::-1], strict=False))

    def pairs(self, positions: Sequence[int]) -> list[Pair]:
        """The positions that have a partner, each with it."""
        return [(position, self.partner[position]) for position in positions if position in self.partner]

    def mismatches(self, pairs: Sequence[Pair]) -> bool:
        """Whether these pairs give some unchanged word another partner than itself."""
        return any(there != self.partner.get(here) for here, there in pairs if here in self._unchanged)

    def carry(self, span: Sequence[int]) -> Carried:
        """A span goes from the counterpart of its start to that of its end, and so does each part of a broken one."""
        parts = self.parts(span)
        edges = [(self._start(part[0]), self._stop(part[-1] + 1)) for part in parts]
        found = {position for (start, _), (stop, _) in edges for position in range(start, stop)}
        clear = [is_clear for part in edges for _, is_clear in part]
        inner = all(clear[1:-1])
        skips_blanks = any(part[-1] - part[0] >= len(part) for part in parts)
        positions = sorted(found - self._their_blanks if skips_blanks else found)
        return Carried(positions, clear[0] and inner, clear[-1] and inner)

    def parts(self, span: Sequence[int]) -> list[list[int]]:
        """The unbroken stretches of a span. One may skip spaces, as the default key does between its words."""
        parts = [[span[0]]]
        for before, position in pairwise(span):
            if not self._our_blanks.issuperset(range(before + 1, position)):
                parts.append([])
            parts[-1].append(position)
        return parts

    def _start(self, start: int) -> tuple[int, bool]:
        link = self._link_at[start]
        if start == _first_seen(link.ours, self._our_blanks) and start not in self._our_blanks:
            return _first_seen(link.theirs, self._their_blanks), True
        return (link.theirs.start, True) if start == link.ours.start else self._inside(link, start)

    def _stop(self, stop: int) -> tuple[int, bool]:
        link = self._link_at[stop - 1]
        return (link.theirs.stop, True) if stop == link.ours.stop else self._inside(link, stop)

    def _inside(self, link: Link, cut: int) -> tuple[int, bool]:
        """A cut within a link is clear if the tokens on one side of it are unchanged, as in 17|45 and 17|0|1."""
        ours = self._ours[link.ours.start : link.ours.stop]
        theirs = self._theirs[link.theirs.start : link.theirs.stop]
        before = cut - link.ours.start
        after = link.ours.stop - cut
        from_the_end = max(link.theirs.stop - after, link.theirs.start)
        if not theirs or after <= shared_lead(ours[::-1], theirs[::-1]):
            return from_the_end, True
        if before <= shared_lead(ours, theirs):
            return link.theirs.start + before, True
        return from_the_end, False


def _blanks(tokens: Ids, speller: Speller) -> set[int]:
    return {position for position, piece in enumerate(speller.pieces(tokens)) if piece.isspace()}


def _first_seen(tokens: range, blanks: set[int]) -> int:
    """A word's first token past its space, where that is a token of its own."""
    return next((position for position in tokens if position not in blanks), tokens.start)


def changed_tokens(ours: Ids, theirs: Ids) -> Ids:
    """Where a prompt differs from another. With unequal lengths, that is all between their shared start and end."""
    if len(ours) == len(theirs):
        return tuple([position for position, token in enumerate(ours) if token != theirs[position]])
    start = shared_lead(ours, theirs)
    return tuple(range(start, len(ours) - shared_lead(ours[start:][::-1], theirs[start:][::-1])))


def shifted_tokens(ours: Ids, theirs: Ids, speller: Speller) -> range:
    """From the first changed token to the last, if the lengths are equal but unchanged words have shifted."""
    if len(ours) != len(theirs):
        return range(0)
    changed = changed_tokens(ours, theirs)
    old = {piece.strip(" ") for piece in speller.pieces([ours[at] for at in changed])}
    new = {piece.strip(" ") for piece in speller.pieces([theirs[at] for at in changed])}
    # A shifted word's tokens recur, unless it is at the very start, where it is split in its own way.
    may_have_shifted = len(changed) > 1 and (old & new or changed[0] <= 1)
    if may_have_shifted and Counterparts(ours, theirs, speller).has_shifted:
        return range(changed[0], changed[-1] + 1)
    return range(0)


def _links(ours: list[Word], theirs: list[Word], shared: list[Match]) -> Iterator[Link]:
    our_cuts = [0, *(word.tokens.stop for word in ours)]
    their_cuts = [0, *(word.tokens.stop for word in theirs)]
    for old, new in _gaps(shared, len(ours), len(theirs)):
        if len(ours[old]) == len(theirs[new]):
            yield from (Link(word.tokens, other.tokens) for word, other in zip(ours[old], theirs[new], strict=True))
        else:
            yield Link(
                range(our_cuts[old.start], our_cuts[old.stop]), range(their_cuts[new.start], their_cuts[new.stop])
            )
        if old.stop < len(ours):
            yield Link(ours[old.stop].tokens, theirs[new.stop].tokens)


def changed_words(prompt: str, counterfactual: str) -> list[Range]:
    """The changed words of the prompt."""
    found = list(WORD.finditer(prompt))
    ours = [word[0] for word in found]
    theirs = WORD.findall(counterfactual)
    shared = _shared_words(ours, theirs)
    unchanged = {here for here, _ in shared}
    if len(ours) == len(theirs) and _adds_or_drops_words(shared, len(ours), len(theirs)):
        # "one two three" against "two three four" differs in every place, and not only in "one".
        unchanged = {number for number, word in enumerate(ours) if word == theirs[number]}
    return [word.span() for number, word in enumerate(found) if number not in unchanged and word[0] != "\n"]


def refuse_unseen_difference(prompt: str, counterfactual: str) -> None:
    """Refuse two prompts in which an unchanged word, or a space beside one, is typed in two ways."""
    ours = list(WORD.finditer(prompt))
    theirs = list(WORD.finditer(counterfactual))
    for here, there in _shared_words([composed(word[0]) for word in ours], [composed(word[0]) for word in theirs]):
        our_parts = _with_neighbours(prompt, *ours[here].span())
        their_parts = _with_neighbours(counterfactual, *theirs[there].span())
        for old, new in zip(our_parts, their_parts, strict=True):
            if old != new and plain_form(old) == plain_form(new):
                kinds = " and ".join(lookalikes_in(old + new))
                raise ExampleError(
                    f"prompt and counterfactual differ unseen, by {kinds}: {''.join(our_parts)!a} against "
                    f"{''.join(their_parts)!a}. Type them alike, as unicodedata.normalize('NFKC', text) does. If "
                    "the difference is meant, give both as Tokens.",
                    f"differs by {kinds}",
                )


def _with_neighbours(text: str, start: int, stop: int) -> tuple[str, str, str]:
    return text[max(start - 1, 0) : start], text[start:stop], text[stop : stop + 1]
