"""Refusing patches that would not give a right number, before anything runs."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from patchkit.ablations import ResampleAblation
from patchkit.errors import PatchkitError, StopsEarlyError
from patchkit.naming import describe_value
from patchkit.planning.ragged import Index, groups
from patchkit.planning.where import Onward, Where
from patchkit.runtime import cases as positions
from patchkit.runtime.cells import NONE, WHOLE, Cells
from patchkit.runtime.patching import PatchedText, Patching, Use
from patchkit.tasks.encoding import Encoded
from patchkit.values import Condition, Live, Mean


def check_patches(patching: Patching) -> None:
    for use in patching.uses:
        _check_source(use)
        _check_pattern(use, patching.displaced)
        _check_positions(use, patching)
    for cells in [*patching.cells[:1], patching.given]:
        if cells is not None:
            check_overlaps(cells, patching)


def _check_source(use: Use) -> None:
    patch = f"patch of {use.taps[0].site} has value={describe_value(use.value)}"
    if use.is_given and (isinstance(use.source, ResampleAblation) or use.source in (Live.OTHER_RUN, Live.OWN_RUN)):
        raise PatchkitError(
            f"A given {patch}, but it holds in every run and so has no other run to take from. Give it "
            "ZeroAblation(), MeanAblation(), a tensor or a function."
        )
    if use.source is Live.OTHER_RUN and not use.condition.has_other_run:
        raise PatchkitError(
            f"A {patch}, but there is no other run to take that from. Give it an ablation, a tensor or a function, "
            "or use a corruption."
        )


def _check_pattern(use: Use, displaced: Sequence[Encoded]) -> None:
    other_sites = [tap.site for tap in use.taps if tap.site != "pattern"]
    if use.keys and other_sites:
        raise PatchkitError(
            f'keys= names attended positions, which {other_sites[0]!r} has none of. Patch the site "pattern".'
        )
    if len(other_sites) == len(use.taps):
        return
    if use.value.combiner is not None or not isinstance(use.source, Live):
        name = describe_value(use.value) if use.value.parts else describe_value(use.condition.default)
        raise PatchkitError(
            f"A pattern cannot take {name}: its rows are as long as their prompts. Use the other run or "
            'ZeroAblation(), or patch "head", "q" or "k".'
        )
    for example in displaced if use.source is Live.OTHER_RUN else ():
        wheres = [*use.wheres, *(keys for _, keys in use.keys)]
        pairs = (pair for where in wheres for pair in positions.counterfactual_pairs(example, where))
        if example.has_equal_lengths and all(own == other for own, other in pairs):
            continue
        cause = "the patched words stand at other tokens in the counterfactual"
        if not example.has_equal_lengths:
            cause = "prompt and counterfactual have unequal token counts"
        raise PatchkitError(
            f"{example.name}: {cause}, "
            'so the columns of their patterns do not correspond. Patch "q", "k" or "head", or drop such examples '
            "with skip_unaligned=True on the task."
        )


def _check_positions(use: Use, patching: Patching) -> None:
    """Finding a position refuses one that is missing or ambiguous."""
    for text in patching.texts(use.condition, is_given=use.is_given):
        found = {where: text.positions(where) for where in use.wheres}
        for queries, keys in use.keys:
            attended = text.positions(keys)
            if use.source is Live.NOTHING:
                _check_cut(text.example, found[queries], attended)
    is_donors = isinstance(use.source, ResampleAblation)
    # A donor is paired with the prompt, and reaches a counterfactual through that.
    pairs_up = use.source is Live.OTHER_RUN or (is_donors and use.condition.patched_run == "corrupted")
    for where in use.wheres:
        for example in patching.displaced if pairs_up else ():
            check_one_partner(example, [where], use.condition)
        for donor in patching.reference(use.source.over) if isinstance(use.source, ResampleAblation) else ():
            positions.donor_pairs(patching.examples[0], donor, where)


def _check_cut(example: Encoded, queries: Sequence[int], keys: Sequence[int]) -> None:
    first_uncut = next(position for position in range(len(keys) + 1) if position not in keys)
    if queries and queries[0] < first_uncut:
        raise PatchkitError(
            f"{example.name}: with these keys= cut, the token at position {queries[0]} has nothing left to attend "
            "to. Choose a later at=, or fewer keys."
        )


def check_answers_are_reached(patching: Patching) -> None:
    """A patch that stops at the prompt's last token seems idle if the answer is decided only after that."""
    for use in patching.uses if patching.is_scored else ():
        if not (stopped := [where for where in use.wheres if where.onward is Onward.STOPS_BY_DEFAULT]):
            continue
        for text in patching.texts(use.condition, is_given=use.is_given):
            if (reason := _why_decided_later(text.example)) and any(map(text.covers_last, stopped)):
                raise StopsEarlyError(
                    f"{text.example.name}: {reason}, so a later token decides it. The patch of {use.taps[0].site} at "
                    "the last prompt token stops before that, and would seem to do nothing. Move what is not decisive "
                    'into the prompt (with separator="" if it ends in a space); or, on a Patch or patcher, set '
                    "onward=True to patch the answer's tokens too, or onward=False to stop all the same."
                )


def _why_decided_later(example: Encoded) -> str | None:
    if max(map(len, example.answers + example.foils)) == 1:
        return None
    openings = {answer[0] for answer in example.answers}
    if openings <= {foil[0] for foil in example.foils}:
        return f"answer and foil both begin with {example.speller.pieces([min(openings)])[0]!r}"
    is_longer = all(len(answer) > 1 for answer in example.answers)
    if is_longer and all(example.speller.pieces([token])[0].isspace() for token in openings):
        return "the answer's first token is a lone space"
    return None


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
