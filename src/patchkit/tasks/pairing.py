"""Giving each row a counterfactual and a foil from another row."""

from collections.abc import Callable, Hashable, Iterator, Sequence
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
    for row in rng.sample(rows, len(rows)):
        groups.setdefault(row.group, []).append(row)
    if encoder is not None:
        encoder.prepare([row.example.text for row in rows])
    for row in rows:
        group = groups[row.group]
        start = rng.randrange(len(group))
        yield _best_pair(row, group[start:] + group[:start], rewrite, encoder)


def _best_pair(row: Row, others: list[Row], rewrite: Rewrite, encoder: Encoder | None) -> Example:
    own, unaligned = row.example, None
    for other in others:
        if other.key == row.key:
            continue
        prompt = rewrite(row, other)
        aligned = encoder is None or (
            len(encoder.tokens(trimmed(prompt, own.separator))) == len(encoder.tokens(own.text))
        )
        if not aligned and unaligned:
            continue
        try:
            example = replace(own, counterfactual=prompt, foil=other.example.answer)
            if encoder is not None:
                encoder.encode(example)
        except PatchkitError:  # the same answer, or one that is a prefix of the other
            continue
        if aligned:
            return example
        unaligned = example
    return unaligned or own
