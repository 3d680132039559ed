"""Finding a where in a prompt, in its counterfactual, and in a prompt that was drawn in its place."""

from collections.abc import Callable, Sequence

from patchkit.patchers import Position
from patchkit.planning.cells import Outside, Where
from patchkit.tasks.encoding import Encoded

Pairs = Sequence[tuple[int, int]]  # a position in the prompt, and its partner


def in_prompt(example: Encoded, where: Where) -> Sequence[int]:
    return _union(example.positions, where)


def in_counterfactual(example: Encoded, where: Where) -> Sequence[int]:
    return _union(example.counterfactual_positions, where)


def _union(find: Callable[[Position], Sequence[int]], where: Where) -> Sequence[int]:
    if isinstance(where, Outside):
        return sorted({*find("all")} - {*_union(find, where.inside)})
    return find(where[0]) if len(where) == 1 else sorted({position for at in where for position in find(at)})


def counterfactual_pairs(example: Encoded, where: Where) -> Pairs:
    if isinstance(where, Outside):
        return _outside(example, where, example.pairs("all"))
    return sorted({pair for at in where for pair in example.pairs(at)})


def donor_pairs(example: Encoded, donor: Encoded, where: Where) -> Pairs:
    """First tokens pair up, and the others from the end, for as long as the donor has any."""
    if isinstance(where, Outside):
        return _outside(example, where, donor_pairs(example, donor, ("all",)))
    ours, theirs = in_prompt(example, where), in_prompt(donor, where)
    later = [position for position in theirs if position] or [min(1, len(donor.tokens) - 1)]
    return [(own, later[max(len(later) - len(ours) + index, 0)] if own else 0) for index, own in enumerate(ours)]


def _outside(example: Encoded, where: Outside, pairs: Pairs) -> Pairs:
    wanted = set(in_prompt(example, where))
    return [pair for pair in pairs if pair[0] in wanted]
