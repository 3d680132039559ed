"""Patches of one cell may meet only where they write the same."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from patchkit.ablations import ResampleAblation
from patchkit.errors import PatchkitError
from patchkit.jobs.uses import PatchedText, Patching
from patchkit.naming import describe_value
from patchkit.planning.cells import NONE, WHOLE, Cells
from patchkit.planning.ragged import Index, groups
from patchkit.planning.where import Onward, Where
from patchkit.runtime import positions
from patchkit.tasks.encoding import Encoded
from patchkit.values import Condition, Live, Mean


def check_overlaps(cells: Cells, patching: Patching) -> None:
    condition = cells.default_value.conditions[0]  # all corruptions patch the same run
    texts = patching.texts(condition, is_given=cells is patching.given)
    if patching.only_replaces_tokens and condition.patched_run == "corrupted":
        displaced = {example.index for example in patching.displaced}
        texts = [text for text in texts if text.is_counterfactual or text.example.index not in displaced]
    for first, second in _on_one_unit(cells):
        wheres = [cells.wheres[cells.where[member]] for member in (first, second)]
        if _write_the_same(cells, first, second):
            takes_other_run = Live.OTHER_RUN in cells.values[cells.value[first]].sources
            for example in patching.displaced if takes_other_run else ():
                check_one_partner(example, wheres, condition)
            continue
        keys = [cells.wheres[cells.keys[member]] for member in (first, second) if cells.keys[member] != NONE]
        for text in texts:
            if _meet(text, wheres, patching) and (len(keys) < 2 or _meet(text, keys, patching)):
                site, layer = cells.taps[cells.tap[first]]
                names = [describe_value(cells.values[cells.value[member]]) for member in (first, second)]
                raise PatchkitError(
                    f"{text.example.name}: two patches of one cell write different values to the same place in {site} "
                    f"of layer {layer} ({names[0]} at {wheres[0]}, and {names[1]} at {wheres[1]}). Keep one, or give "
                    "them positions that do not overlap, with onward=False if they meet after the prompt."
                )


def check_one_partner(example: Encoded, wheres: Sequence[Where], condition: Condition) -> None:
    """A token may be written to two places, but no place may take two tokens."""
    pairs = {pair for where in wheres for pair in positions.counterfactual_pairs(example, where)}
    written = {other if condition.patched_run == "corrupted" else own for own, other in pairs}
    if len(written) < len(pairs):
        raise PatchkitError(
            f"{example.name}: the positions {', '.join(map(str, wheres))} write different values to the same "
            "place, since they are one token in the patched run and two in the other. Keep one of them."
        )


def _on_one_unit(cells: Cells) -> list[tuple[int, int]]:
    """Pairs of members of one cell that share a tap and a unit. One pair stands for all that are like it."""
    pairs = {}
    for members in _on_one_tap(cells):
        traits = np.stack(
            [cells.value[members], cells.where[members], cells.keys[members], cells.unit[members] == WHOLE]
        )
        kinds = [members[own] for _, own in groups(np.unique(traits, axis=1, return_inverse=True)[1].ravel())]
        for ours, theirs in combinations(kinds, 2):
            our_units, their_units = set(cells.unit[ours]), set(cells.unit[theirs])
            if our_units & their_units or WHOLE in our_units | their_units:
                pair = [ours[0], theirs[0]]
                pairs[*cells.value[pair], *cells.where[pair], *cells.keys[pair]] = ours[0], theirs[0]
    return list(pairs.values())


def _on_one_tap(cells: Cells) -> Iterator[Index]:
    """The members of one cell at one tap, wherever there are several."""
    place = cells.members.owner * len(cells.taps) + cells.tap
    shared = np.flatnonzero(np.bincount(place)[place] > 1)
    return (shared[own] for _, own in groups(place[shared]))


def _write_the_same(cells: Cells, first: int, second: int) -> bool:
    ours, theirs = (cells.values[cells.value[member]] for member in (first, second))
    if ours.combiner is not None or theirs.combiner is not None or ours.sources != theirs.sources:
        return False
    wheres = [cells.wheres[cells.where[member]] for member in (first, second)]
    if wheres[0].named == wheres[1].named:
        return True
    # What these give a token depends on the patch's other positions.
    both_go_onward = min(where.onward for where in wheres) >= Onward.IF_AT_LAST
    return not any(
        isinstance(source, ResampleAblation) or (isinstance(source, Mean) and (both_go_onward or not source.by))
        for source in ours.sources
    )


def _meet(text: PatchedText, wheres: Sequence[Where], patching: Patching) -> bool:
    first, second = wheres
    if not set(text.positions(first)).isdisjoint(text.positions(second)):
        return True
    return patching.continues(text.example) and text.goes_onward(first) and text.goes_onward(second)
