"""The tokens at which a run is looked at, and those that are looked for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from patchkit.errors import PatchkitError
from patchkit.planning.ragged import Ids, common_prefix
from patchkit.planning.where import Where
from patchkit.runtime.cases import Text
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.tokenizing import Speller


class Deciding(NamedTuple):
    """The first token in which an example's answer and foil differ."""

    lead: Ids = ()  # their tokens before it
    answer: int | None = None
    foil: int | None = None

    @staticmethod
    def of(example: Encoded) -> "Deciding":
        """With no foil, the answer's first token that is more than a space."""
        if max(len(example.answers), len(example.foils)) > 1:
            raise PatchkitError(
                f"{example.name} has a set of answers or foils, and a lens follows one token of each. Keep one of "
                "each, or use patch_sweep, which adds up a set."
            )
        if not example.answers:
            return Deciding()
        (answer,) = example.answers
        if not example.foils:
            pieces = example.speller.pieces(answer)
            spaces = next((count for count, piece in enumerate(pieces) if not piece.isspace()), 0)
            return Deciding(answer[:spaces], answer[spaces])
        (foil,) = example.foils
        shared = common_prefix(answer, foil)
        if shared == min(len(answer), len(foil)):
            shorter, longer = map(example.speller.within_text, sorted([answer, foil]))
            raise PatchkitError(
                f"{example.name}: {longer!r} begins with all the tokens of {shorter!r}, so no two logits tell them "
                "apart. Add what follows to the shorter one, such as a full stop."
            )
        return Deciding(answer[:shared], answer[shared], foil[shared])


def deciding_tokens(examples: Sequence[Encoded]) -> dict[int, Deciding]:
    """By an example's index."""
    return {example.index: Deciding.of(example) for example in examples}


def looked_at(text: Text, wheres: Sequence[Where], *, has_axis: bool, lead: int = 0) -> list[int]:
    """Positions in a run. The prompt's last token moves on by `lead` tokens, and a stretch that ends there grows."""
    found = []
    for where in wheres:
        positions = list(text.positions(where))
        if has_axis and len(positions) != 1:
            raise PatchkitError(
                f"{text.example.name}: each item of a list at= must be one token. Use 'span.last', or one span alone."
            )
        if lead and text.covers_last(where):
            last = positions[-1]
            positions = [last + lead] if len(positions) == 1 else [*positions, *range(last + 1, last + lead + 1)]
        found += positions
    return found


def spelled_at(speller: Speller, tokens: Ids, positions: Sequence[int]) -> Shaped[np.ndarray, " position"]:
    """The whole text is spelled only if one of these tokens is part of a character."""
    pieces = speller.pieces([tokens[position] for position in positions])
    if "\ufffd" in "".join(pieces):
        spelled = speller.spelled(tokens)
        pieces = [spelled[position] for position in positions]
    return np.array(pieces, dtype=str)
