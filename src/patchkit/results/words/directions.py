"""Words for how subspaces were found."""

from collections.abc import Iterator, Sequence

from patchkit.display import number, quantified, quoted, some
from patchkit.results.words import paragraph, parts
from patchkit.results.words.patches import SITES
from patchkit.subspaces.origin import Origin, Search
from patchkit.subspaces.places import Places

_MOST_POSITIONS = 8
LOSSES = {"whole": "KL divergence from the whole swap", "answer": "cross-entropy of the answer"}


def name(search: Search) -> str:
    """For a title."""
    if search.method == "das":
        return f"DAS of rank {search.rank}{' aimed at the answer' if search.target == 'answer' else ''}"
    what = "probe" if search.method == "probe" else "difference of means"
    return what if search.by is None else f"{what} for {quoted(search.by)}"


def where(places: Places) -> str:
    """For a title. A position axis names its own tokens."""
    return SITES[places.site] if places.position_labels else f"{SITES[places.site]} at {_tokens(places)}"


def _tokens(places: Places) -> str:
    together = (at if isinstance(at, tuple) else [at] for at in places.positions)
    return some([*map(parts.positions, together)], _MOST_POSITIONS)


def _layers(layers: Sequence[int]) -> str:
    return f"{'layers' if len(layers) > 1 else 'layer'} {parts.numbers(sorted(layers))}"


def cells(places: Places, numbers: Sequence[int]) -> str:
    """Such as "layers 2 to 5 at position 3; layer 8 at position 4"."""
    by_position: dict[int, list[int]] = {}
    for cell in numbers:
        layer, position = divmod(cell, len(places.positions))
        by_position.setdefault(position, []).append(places.layers[layer])
    labels = places.position_labels
    names = [
        f"{_layers(layers)} at position {parts.labels([labels[position]])}" if labels else _layers(layers)
        for position, layers in sorted(by_position.items())
    ]
    return "; ".join(names if len(names) <= _MOST_POSITIONS else [*names[:_MOST_POSITIONS], "and more"])


def classes(origin: Origin) -> list[str]:
    return [parts.labels([value]) for value in origin.classes]


def sentences(search: Search, origin: Origin, places: Places, chosen_c: Sequence[float]) -> Iterator[str]:
    """Of a methods paragraph."""
    what = "a direction" if search.rank == 1 else f"a subspace of rank {search.rank}"
    each = ", one for each layer and token" if len(places.cells) > 1 else ""
    yield (
        f"We searched {origin.model} for {what} in {SITES[places.site]} of {_layers(places.layers)} at "
        f"{_tokens(places)}{each}, on {quantified(origin.examples, 'training example')} and in "
        f"{origin.precision}."
    )
    yield from paragraph.filter_sentence(origin.only_correct)
    if origin.given:
        yield f"We held {quantified(len(origin.given), 'fixed patch', 'fixed patches')} in every run of that search."
    if search.method == "das":
        yield from _training(search, origin)
    elif search.method == "probe":
        yield (
            f"It was the weight vector of a logistic regression for {quoted(str(search.by))} "
            f"({' against '.join(classes(origin)[::-1])}), with an intercept and an L2 penalty "
            f"{_penalty(search, chosen_c)}."
        )
    elif search.by is None:
        yield f"It was the mean of the clean minus the corrupted activations, under {origin.corruption}."
    else:
        negative, positive = classes(origin)
        yield f"It was the mean where {quoted(search.by)} was {positive}, minus the mean where it was {negative}."


def _training(search: Search, origin: Origin) -> Iterator[str]:
    losses = {
        "whole": "the KL divergence from the next-token distributions that swapping the whole activation gave, "
        "summed along the answer",
        "answer": "the cross-entropy of the answer",
    }
    yield (
        "We trained it by distributed alignment search (DAS): we swapped it from the clean run into the run under "
        f"{origin.corruption}, and minimized {losses[search.target]}."
    )
    batch = quantified(min(search.batch_size, origin.examples), "example")
    yield (
        f"We took {quantified(search.steps, 'step')} of Adam on {batch} each, with seed {origin.seed} and a learning "
        f"rate that rose to {search.learning_rate:g} over the first tenth and then fell linearly."
    )


def _penalty(search: Search, chosen_c: Sequence[float]) -> str:
    if search.C is not None:
        return f"of C = {search.C:g}"
    if not chosen_c:
        return "that was chosen by cross-validation"
    span = " to ".join(dict.fromkeys(map(number, (min(chosen_c), max(chosen_c)))))
    return f"that was chosen by cross-validation (C = {span})"
