"""The two classes of a `meta` column."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from patchkit.display import some
from patchkit.errors import PatchkitError, check_choice
from patchkit.facts import Label
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.text import plain_form

IsPositive = Bool[np.ndarray, " example"]

_MOST_NAMED = 6


def two_classes(examples: Sequence[Encoded], by: str, toward: Label | None) -> list[Label]:
    """The positive one last: `toward`, or else the greater."""
    distinct = dict.fromkeys((_class_of(own, by), own.tokens, frozenset(own.spans.items())) for own in examples)
    counts = Counter(value for value, _, _ in distinct)
    if len(counts) != 2:
        values = some([*map(repr, counts)], _MOST_NAMED)
        problem = f"is {values} in every kept example" if len(counts) == 1 else f"has the values {values}"
        raise PatchkitError(
            f"A direction lies between exactly two classes, but {by!r} {problem}. Choose another column, or a task "
            "with examples of two of its values."
        )
    rarer = min(counts, key=counts.__getitem__)
    if counts[rarer] == 1:
        alone = next(example for example in examples if _class_of(example, by) == rarer)
        raise PatchkitError(
            f"{alone.name} is the only kept example whose {by!r} is {rarer!r}, copies aside, so a direction would show "
            "all that is peculiar to it. Add examples of that class."
        )
    if toward is None:
        return sorted(counts, key=lambda value: (isinstance(value, str), value))
    positive = plain_form(toward) if isinstance(toward, str) else toward
    check_choice(f"value of {by!r} for toward=", positive, counts)
    return sorted(counts, key=lambda value: value == positive)


def in_positive_class(examples: Sequence[Encoded], by: str, classes: Sequence[Label]) -> IsPositive:
    values = [_class_of(example, by) for example in examples]
    for example, value in zip(examples, values, strict=True):
        if value not in classes:
            raise PatchkitError(
                f"{example.name} has {value!r} as its {by!r}, but the directions lie between {classes[0]!r} and "
                f"{classes[1]!r}. Keep to examples of those."
            )
    return np.array([value == classes[1] for value in values])


def _class_of(example: Encoded, by: str) -> Label:
    meta = example.example.meta or {}
    if by in meta and meta[by] is None:
        raise PatchkitError(f"{example.name} has None or NaN as its {by!r}. Give it a class, or leave it out.")
    if not isinstance(value := meta.get(by), Label):
        others = [column for column in meta if column != by]
        raise PatchkitError(
            f"{example.name} has no {by!r} in its meta, which by= names. Add it, as in Example(..., meta={{{by!r}: "
            f"...}}){f', or choose from {others}' if others else ''}."
        )
    return value
