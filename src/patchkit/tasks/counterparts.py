"""Which tokens of a counterfactual stand for which of its prompt, where the two do not line up."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from patchkit.planning.ragged import Ids
from patchkit.tasks.matching import Match, gaps, shared_lead, shared_words
from patchkit.tasks.words import Speller, Word

Pair = tuple[int, int]  # a position in the prompt, and one in the counterfactual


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
        self._ours, self._theirs = ours, theirs
        self._our_blanks, self._their_blanks = (
            {position for position, piece in enumerate(speller.pieces(ids)) if piece.isspace()}
            for ids in (ours, theirs)
        )
        our_words, their_words = speller.words(ours), speller.words(theirs)
        shared = _shared(our_words, their_words)
        self._unchanged = {position for here, _ in shared for position in our_words[here].tokens}
        self.links = list(_links(our_words, their_words, shared))
        self._link_at = [link for link in self.links for _ in link.ours]
        self.partner = {
            here: there
            for link in self.links
            for here, there in reversed(list(zip(reversed(link.ours), reversed(link.theirs), strict=False)))
        }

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
        ours, theirs = [self._ours[p] for p in link.ours], [self._theirs[p] for p in link.theirs]
        before, after = cut - link.ours.start, link.ours.stop - cut
        from_the_end = max(link.theirs.stop - after, link.theirs.start)
        if not theirs or after <= shared_lead(ours[::-1], theirs[::-1]):
            return from_the_end, True
        if before <= shared_lead(ours, theirs):
            return link.theirs.start + before, True
        return from_the_end, False


def _first_seen(tokens: range, blanks: set[int]) -> int:
    """A word's first token past its space, where that is a token of its own."""
    return next((position for position in tokens if position not in blanks), tokens.start)


def changed_tokens(ours: Ids, theirs: Ids) -> Ids:
    """The positions at which two prompts of one token count differ."""
    return tuple([position for position, token in enumerate(ours) if token != theirs[position]])


def shifted_tokens(ours: Ids, theirs: Ids, speller: Speller) -> range:
    """From the first changed token to the last, if the counts are equal but unchanged words have moved."""
    if len(ours) != len(theirs):
        return range(0)
    changed = changed_tokens(ours, theirs)
    old, new = ({piece.strip(" ") for piece in speller.pieces([ids[p] for p in changed])} for ids in (ours, theirs))
    # A word at the very start is split in its own way, so its tokens may not recur.
    if len(changed) < 2 or (old.isdisjoint(new) and changed[0] > 1):
        return range(0)
    our_words, their_words = speller.words(ours), speller.words(theirs)
    for here, there in _shared(our_words, their_words):
        if our_words[here].tokens.stop != their_words[there].tokens.stop:
            return range(changed[0], changed[-1] + 1)
    return range(0)


def _shared(ours: list[Word], theirs: list[Word]) -> list[Match]:
    return shared_words([word.text for word in ours], [word.text for word in theirs])


def _links(ours: list[Word], theirs: list[Word], shared: list[Match]) -> Iterator[Link]:
    our_cuts, their_cuts = ([0, *(word.tokens.stop for word in words)] for words in (ours, theirs))
    for old, new in gaps(shared, len(ours), len(theirs)):
        if len(ours[old]) == len(theirs[new]):
            yield from (Link(word.tokens, other.tokens) for word, other in zip(ours[old], theirs[new], strict=True))
        else:
            yield Link(
                range(our_cuts[old.start], our_cuts[old.stop]), range(their_cuts[new.start], their_cuts[new.stop])
            )
        if old.stop < len(ours):
            yield Link(ours[old.stop].tokens, theirs[new.stop].tokens)
