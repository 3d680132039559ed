"""Giving each row a counterfactual and a foil from another row."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from patchkit.errors import PatchkitError
from patchkit.tasks.encoding import Encoder
from patchkit.tasks.example import Example
from patchkit.tasks.text import trimmed


class Row(NamedTuple):
    example: Example
    key: Hashable  # partners differ in this
    group: Hashable  # and agree in this


Rewrite = Callable[[Row, Row], str]


def paired(rows: Sequence[Row], rewrite: Rewrite, encoder: Encoder | None, seed: int) -> Iterator[Example]:
    """Each row's example, with `rewrite(row, partner)` as its counterfactual if it has a partner."""
    rng = Random(int(seed))
    groups: dict[Hashable, list[Row]] = {}
    right: dict[str, set[str]] = {}  # a prompt may stand in several rows, each with one of its answers
    for row in rng.sample(rows, len(rows)):
        groups.setdefault(row.group, []).append(row)
        right.setdefault(row.example.text, set()).update(_answers(row))
    if encoder is not None:
        encoder.prepare([row.example.text for row in rows])
    for row in rows:
        group = groups[row.group]
        start = rng.randrange(len(group))
        others = (o for o in group[start:] + group[:start] if o.key != row.key)
        yield _best_pair(row, (o for o in others if _contrast(row, o, right)), rewrite, encoder)


def _answers(row: Row) -> set[str]:
    return {answer.strip().casefold() for answer in row.example.answers}


def _contrast(row: Row, other: Row, right: dict[str, set[str]]) -> bool:
    return not (_answers(other) & right[row.example.text] or _answers(row) & right[other.example.text])


def _best_pair(row: Row, others: Iterable[Row], rewrite: Rewrite, encoder: Encoder | None) -> Example:
    own = row.example
    best, least = own, 3
    for other in others:
        prompt = rewrite(row, other)
        misfit = 0 if encoder is None else _misfit(encoder, own.text, trimmed(prompt, own.separator))
        if misfit >= least:
            continue
        try:
            example = replace(own, counterfactual=prompt, foil=other.example.answer)
            if encoder is not None:
                encoder.encode(example)
        except PatchkitError:  # one answer is a prefix of the other
            continue
        best, least = example, misfit
        if not misfit:
            break
    return best


def _misfit(encoder: Encoder, prompt: str, counterfactual: str) -> int:
    """0 if the tokens line up, 1 if only their counts do, and otherwise 2."""
    if len(encoder.tokens(prompt)) != len(encoder.tokens(counterfactual)):
        return 2
    return int(bool(encoder.shifted(prompt, counterfactual)))
