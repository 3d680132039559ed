"""Refusing patches that would not give a right number, before anything runs."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from patchkit.errors import PatchkitError, StopsEarlyError
from patchkit.naming import describe_value
from patchkit.planning.ragged import Index, combined, groups, stretches
from patchkit.planning.where import Onward, Where
from patchkit.runtime.cases import Text, counterfactual_pairs, donor_pairs
from patchkit.runtime.cells import NONE, WHOLE, Cells
from patchkit.runtime.patching import Patching, Use
from patchkit.runtime.runner import Fingerprint, Runner
from patchkit.runtime.supplied import supplied_vectors
from patchkit.runtime.trials import try_combination
from patchkit.tasks.encoding import Encoded
from patchkit.values import (
    OTHER_RUN,
    REPLACE,
    ZEROS,
    Call,
    Condition,
    Donor,
    Mean,
    Nothing,
    Run,
    Swap,
    UsersTensor,
    Value,
)
from patchkit.vectors import Array, layers_of


def check_patches(patching: Patching) -> None:
    for use in patching.uses:
        _check_source(use)
        _check_pattern(use, patching.not_lined_up)
        _check_router(use)
        _check_positions(use, patching)
    for cells in [*patching.cells[:1], patching.given]:
        if cells is not None:
            _check_overlaps(cells, patching)


def try_values(runner: Runner) -> list[Fingerprint]:
    """Try each function, basis and tensor on each shape of activation that it will meet."""
    found: dict[object, Fingerprint] = {}
    for use in runner.patching.uses:
        combination = use.value.combination
        has_other = not isinstance(use.source, Nothing)
        for tap in use.taps:
            place = runner.engine.sites.places[tap]
            form = use.by_unit, has_other, place.units, place.features
            if isinstance(combination, Call | Swap) and (id(combination.written), form) not in found:
                numbers = try_combination(runner.engine, combination, tap, by_unit=use.by_unit, has_other=has_other)
                found[id(combination.written), form] = Fingerprint(combination.written, numbers)
            if not isinstance(use.source, UsersTensor):
                continue
            supplied = use.source.array
            if (key := (use.source, form, tap if layers_of(supplied) else None)) not in found:
                numbers, labels = supplied_vectors(supplied, tap, runner, by_unit=use.by_unit)
                found[key] = Fingerprint(supplied, numbers, "" if isinstance(supplied, Array) else repr(labels))
    return list(found.values())


def _check_source(use: Use) -> None:
    patch = f"patch of {use.taps[0].site} has value={describe_value(use.value)}"
    if use.is_given and isinstance(use.source, Run | Donor):
        raise PatchkitError(
            f"A given {patch}, but it holds in every run and so has no other run to take from. Give it "
            "ZeroAblation(), MeanAblation(), a tensor, Steer, From or a function."
        )
    if use.source == OTHER_RUN and not use.condition.has_other_run:
        raise PatchkitError(
            f"A {patch}, but there is no other run to take that from. Give it an ablation, a tensor or a function, "
            "or use a corruption."
        )


def _check_pattern(use: Use, not_lined_up: Sequence[Encoded]) -> None:
    site = use.taps[0].site  # a use is of patterns alone, or of none
    if site != "pattern":
        if use.keys:
            raise PatchkitError(
                f'keys= names attended positions, which {site!r} has none of. Patch the site "pattern".'
            )
        return
    if use.value.combination is not REPLACE or not isinstance(use.source, Run | Nothing):
        name = describe_value(use.value if use.value.written else use.condition.ablation)
        raise PatchkitError(
            f"A pattern cannot take {name}: its rows are as long as their prompts. Use the other run or "
            'ZeroAblation(), or patch "head", "q" or "k".'
        )
    for example in not_lined_up if use.source == OTHER_RUN else ():
        pairs = (pair for where in use.wheres_and_keys for pair in counterfactual_pairs(example, where))
        if not example.has_equal_lengths:
            cause = "prompt and counterfactual have unequal token counts"
        elif any(own != other for own, other in pairs):
            cause = "the patched words stand at other tokens in the counterfactual"
        else:
            continue
        raise PatchkitError(
            f'{example.name}: {cause}, so the columns of their patterns do not correspond. Patch "q", "k" or "head", '
            "or drop such examples with skip_unaligned=True on the task."
        )


def _check_router(use: Use) -> None:
    if not any(tap.site == "router" for tap in use.taps) or isinstance(use.value.combination, Call):
        return
    if use.value.combination is not REPLACE or isinstance(use.source, Mean | Nothing):
        name = describe_value(use.value if use.value.written else use.condition.ablation)
        raise PatchkitError(
            f"A router cannot take {name}: it is a choice of a few experts, which has no zero, mean or direction. "
            'Use the other run, ResampleAblation() or a function of the weights, or patch "expert" or "mlp_out".'
        )


def _check_positions(use: Use, patching: Patching) -> None:
    """Finding a position refuses one that is missing or ambiguous."""
    for text in patching.texts(with_corrupted=use.is_in_corrupted_run):
        found = {where: text.positions(where) for where in use.wheres_and_keys}
        for queries, keys in use.keys if use.source == ZEROS else ():
            _check_cut(text.example, found[queries], found[keys])
    donors = patching.prompts_of(use.source.ablation.over) if isinstance(use.source, Donor) else ()
    # A donor is paired with the prompt, and reaches a counterfactual through that.
    pairs_up = use.source == OTHER_RUN or (donors and use.is_in_corrupted_run)
    for where in use.wheres:
        for example in patching.not_lined_up if pairs_up else ():
            _check_one_partner(example, [where], use.condition)
        for donor in donors:
            donor_pairs(patching.examples[0], donor, where)


def _check_cut(example: Encoded, queries: Sequence[int], keys: Sequence[int]) -> None:
    first_uncut = next(position for position in range(len(keys) + 1) if position not in keys)
    if queries and queries[0] < first_uncut:
        raise PatchkitError(
            f"{example.name}: with these keys= cut, the token at position {queries[0]} has nothing left to attend "
            "to. Choose a later at=, or fewer keys."
        )


def _check_one_partner(example: Encoded, wheres: Sequence[Where], condition: Condition) -> None:
    """A token may be written to two places, but no place may take two tokens."""
    pairs = {pair for where in wheres for pair in counterfactual_pairs(example, where)}
    written = {other if condition.patched_run == "corrupted" else own for own, other in pairs}
    if len(written) < len(pairs):
        raise PatchkitError(
            f"{example.name}: the positions {', '.join(map(str, wheres))} write different values to the same "
            "place, since they are one token in the patched run and two in the other. Keep one of them."
        )


def check_answers_are_reached(patching: Patching) -> None:
    """A patch that stops at the prompt's last token seems idle if the answer is decided only after that."""
    for use in patching.uses if patching.is_scored else ():
        stopped = [where for where in use.wheres if where.onward is Onward.STOPS_BY_DEFAULT]
        for text in patching.texts(with_corrupted=use.is_in_corrupted_run) if stopped else ():
            reason = _why_decided_later(text.example)
            if reason and any(map(text.covers_last, stopped)):
                raise StopsEarlyError(
                    f"{text.example.name}: {reason}, so a later token decides it. The patch of {use.taps[0].site} at "
                    "the last prompt token stops before that, and would seem to do nothing. Move what is not decisive "
                    'into the prompt (with separator="" if it ends in a space); or, on a Patch or patcher, set '
                    "onward=True to patch the answer's tokens too, or onward=False to stop all the same."
                )


def _why_decided_later(example: Encoded) -> str | None:
    if example.scored_tokens == 1:
        return None
    openings = {answer[0] for answer in example.answers}
    if openings <= {foil[0] for foil in example.foils}:
        return f"answer and foil both begin with {example.speller.pieces([min(openings)])[0]!r}"
    is_longer = all(len(answer) > 1 for answer in example.answers)
    if is_longer and all(example.speller.pieces([token])[0].isspace() for token in openings):
        return "the answer's first token is a lone space"
    return None


def _check_overlaps(cells: Cells, patching: Patching) -> None:
    """Patches of one cell may meet only where they write the same. One that steers adds to what is there."""
    condition = cells.default_value.conditions[0]  # all corruptions patch the same run
    is_in_corrupted_run = condition.patched_run == "corrupted"
    texts = patching.texts(with_corrupted=is_in_corrupted_run or cells is patching.given)
    if is_in_corrupted_run and patching.only_replaces_tokens:  # a prompt then only stands for a run that lines up
        texts = [text for text in texts if text.is_counterfactual or text.example.lines_up]
    for pair in _on_one_unit(cells):
        wheres = [cells.wheres[number] for number in cells.where[pair]]
        values = [cells.values[number] for number in cells.value[pair]]
        keys = [cells.wheres[number] for number in cells.keys[pair] if number != NONE]
        if _write_the_same(values, wheres):
            for example in patching.not_lined_up if OTHER_RUN in values[0].sources else ():
                _check_one_partner(example, wheres, condition)
            continue
        for text in texts:
            if _meet(text, wheres, patching) and (len(keys) < 2 or _meet(text, keys, patching)):
                site, layer = cells.taps[cells.tap[pair[0]]]
                names = [*map(describe_value, values)]
                raise PatchkitError(
                    f"{text.example.name}: two patches of one cell write different values to the same place in {site} "
                    f"of layer {layer} ({names[0]} at {wheres[0]}, and {names[1]} at {wheres[1]}). Keep one, or give "
                    "them positions that do not overlap, with onward=False if they meet after the prompt."
                )


def _on_one_unit(cells: Cells) -> list[list[int]]:
    """Pairs of members of one cell that share a tap and a unit. One pair stands for all that are like it."""
    kind = combined(cells.value, cells.where, cells.keys - NONE, cells.unit == WHOLE)
    pairs = {}
    for members in _on_one_tap(cells):
        members = members[cells.strength[members] == NONE]
        kinds = [members[alike] for _, alike in groups(kind[members])]
        for ours, theirs in combinations(kinds, 2):
            our_units = set(cells.unit[ours])
            their_units = set(cells.unit[theirs])
            if our_units & their_units or WHOLE in our_units | their_units:
                pairs[kind[ours[0]], kind[theirs[0]]] = [ours[0], theirs[0]]
    return list(pairs.values())


def _on_one_tap(cells: Cells) -> Iterator[Index]:
    """The members of one cell at one tap, wherever there are several."""
    place = combined(cells.members.owner, cells.tap)
    order = np.argsort(place, kind="stable")
    alike = stretches(place[order])
    shared = order[alike.counts[alike.owner] > 1]
    return (shared[own] for _, own in groups(place[shared]))


def _write_the_same(values: Sequence[Value], wheres: Sequence[Where]) -> bool:
    ours, theirs = values
    if ours.combination is not REPLACE or theirs.combination is not REPLACE or ours.sources != theirs.sources:
        return False
    if wheres[0].named == wheres[1].named:
        return True
    both_go_onward = all(where.goes_onward(covers_last=True) for where in wheres)
    return not any(source.depends_on_positions(onward=both_go_onward) for source in ours.sources)


def _meet(text: Text, wheres: Sequence[Where], patching: Patching) -> bool:
    first, second = wheres
    if not set(text.positions(first)).isdisjoint(text.positions(second)):
        return True
    return patching.continues(text.example) and text.goes_onward(first) and text.goes_onward(second)
