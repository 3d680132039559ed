"""A search for directions, from top to bottom: read the cells' activations, fit a basis in each, and sign it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float

from patchkit.circuits.circuit import digests
from patchkit.errors import PatchkitError
from patchkit.facts import Label
from patchkit.jobs import recording
from patchkit.jobs.preparing import opened, with_patches, without_shifted_spans
from patchkit.jobs.reading import Readings, read_cells
from patchkit.jobs.request import Request
from patchkit.jobs.same_call import check_same_arguments
from patchkit.jobs.selection import select
from patchkit.jobs.training import Training
from patchkit.methods.das import Das
from patchkit.methods.separation import CellActivations
from patchkit.naming import describe
from patchkit.patchers import SingleLayer
from patchkit.planning.ragged import Index, Mask
from patchkit.planning.where import CONTINUATION, Where
from patchkit.results.subspaces import Fitted, Subspaces
from patchkit.results.words import parts
from patchkit.runtime.cases import Case, Text
from patchkit.runtime.cells import Cells, as_where
from patchkit.runtime.device import upload
from patchkit.runtime.runner import Runner
from patchkit.sites import Entry, Tap
from patchkit.subspaces.classes import in_positive_class, two_classes
from patchkit.subspaces.origin import Origin, Search, adapter_samples, weight_samples
from patchkit.subspaces.places import Bases, Places
from patchkit.tasks.encoding import Encoded

_FLOAT32_ROUNDING = 1e-4  # of an activation's length, after many layers
_MOST_NUMBERS = 2**30  # in all bases together


def search_for(request: Request, patcher: SingleLayer, search: Search) -> Subspaces:
    _check_corruption(request, search)
    with opened(request) as runner:
        places = Places.of(patcher, runner.shape)
        check_same_arguments(places, search)
        runner, cells = _prepared(runner, places, search)
        if request.precision != "model":  # or a cell's result would depend on the others in its pass
            runner = runner.in_float32()

        reading = runner
        if runner.engine.arithmetic.is_reduced or runner.engine.user_code:  # which a few audited examples could hide
            reading = runner.on_whole_prompts()
        reading, cases, classes, readings = reading.on_fastest_tier(partial(_read, places, search))
        examples = [case.example for case in cases]
        is_positive = None if search.by is None else in_positive_class(examples, search.by, classes)
        originals = _originals(examples, search)
        rounding = max(_FLOAT32_ROUNDING, runner.engine.arithmetic.epsilon)

        def activations(cell: int) -> CellActivations:
            clean = readings.clean[:, cell].astype(float)
            gaps = None if readings.gaps is None else readings.gaps[:, cell]
            return CellActivations(
                clean=clean, gaps=gaps, is_positive=is_positive, originals=originals, rounding=rounding
            )

        count = len(places.cells)
        losses = np.zeros((count, 0))
        chosen_c = np.full(count, np.nan)
        if search.method == "das":
            differs = np.array([activations(cell).runs_differ for cell in range(count)])
            trained = np.flatnonzero(differs & _may_reach_answer(runner, places))
            runner, bases, losses = _train(runner, places, cells, search, cases, trained)
        else:
            runner = reading
            bases, chosen_c = _separate(runner, places, search, activations)
        fitted = _signed(bases, losses, chosen_c, search, activations)
        return Subspaces(places, fitted, search, _origin(request, runner, search, examples, classes))


def _check_corruption(request: Request, search: Search) -> None:
    if request.ablations or (search.needs_other_run and not request.is_corrupted):
        what = "DAS swaps between" if search.method == "das" else "Without by=, a direction lies between"
        raise PatchkitError(
            f"{what} a clean and a corrupted run, and {next(iter(request.corruptions))} has no such run. Pass a "
            'corruption such as SymmetricTokenReplacement(), or None with method="mean" and by=.'
        )


def _prepared(runner: Runner, places: Places, search: Search) -> tuple[Runner, Cells]:
    """With everything checked that can be before a pass."""
    if search.rank > places.width:
        raise PatchkitError(
            f"rank is {search.rank:,}, but {places.site} has a width of {places.width:,}, which no subspace of it can "
            "exceed. Choose a lower rank."
        )
    if (numbers := len(places.cells) * search.rank * places.width) > _MOST_NUMBERS:
        raise PatchkitError(
            f"The bases would hold {numbers:,} numbers (cells × rank × width), and the limit is {_MOST_NUMBERS:,}. "
            "Choose fewer layers= or positions, or a lower rank."
        )
    cells = runner.compile((key, [places.patch(cell)]) for cell, key in enumerate(places.keys))
    runner = without_shifted_spans(runner, cells.wheres)
    for example in runner.patching.examples:
        for where in cells.wheres:
            _check_one_token(example, where)
        if search.target == "answer" and not example.answers:
            raise PatchkitError(
                f'{example.name} has no answer for target="answer" to aim at. Give one, or leave that out.'
            )
    for where in cells.wheres:
        _check_first_tokens(runner.patching.examples, where)
    if search.by is not None:
        two_classes(runner.patching.examples, search.by, search.toward)
    return with_patches(runner, [cells] if search.needs_other_run else []), cells


def _check_one_token(example: Encoded, where: Where) -> None:
    if CONTINUATION in where.named or len(Text(example).positions(where)) != 1:
        raise PatchkitError(
            f"{example.name}: directions are found at single tokens of the prompt, and {where} is not one. Use "
            "\"last\", 'span.last' or a token index, or a list of those for a position axis."
        )


def _check_first_tokens(examples: Sequence[Encoded], where: Where) -> None:
    """One first token would outweigh all the other examples."""
    first = [example for example in examples if Text(example).positions(where)[0] == 0]
    if 0 < len(first) < len(examples):
        raise PatchkitError(
            f"{first[0].name}: {where} is its first token, but a later one in other examples. Models give a first "
            "token an activation many times as large, which would decide the direction. Put a word or the "
            "tokenizer's bos_token before it."
        )


def _read(places: Places, search: Search, runner: Runner) -> tuple[Runner, list[Case], list[Label], Readings]:
    """The kept cases, the classes among those, and their activations."""
    cases = select(runner).kept(runner)
    examples = [case.example for case in cases]
    classes = [] if search.by is None else two_classes(examples, search.by, search.toward)
    return runner, cases, classes, read_cells(runner, places, examples, with_gaps=search.needs_other_run)


def _originals(examples: Sequence[Encoded], search: Search) -> Index:
    """For each example, the row of the first with the same activations."""
    firsts: dict[object, int] = {}
    runs = ((example.tokens, example.counterfactual if search.by is None else None) for example in examples)
    spans = (frozenset(example.spans.items()) for example in examples)
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(zip(runs, spans, strict=True))])


def _separate(
    runner: Runner, places: Places, search: Search, activations: Callable[[int], CellActivations]
) -> tuple[Bases, Float[np.ndarray, " cell"]]:
    """Differences of means or probes, and the probes' C."""
    count = len(places.cells)
    bases = np.zeros((count, 1, places.width), dtype=np.float32)
    chosen_c = np.full(count, np.nan)
    is_clear = False
    with runner.progress("Fitting", count) as advance:
        for cell in range(count):
            own = activations(cell)
            if own.means_differ:
                vector = own.difference
                if search.method == "probe":
                    vector, chosen_c[cell] = own.probe(search.C, runner.corrupter.seed)
                bases[cell] = vector / np.linalg.norm(vector)
                is_clear = is_clear or own.means_differ_clearly()
            advance(1)
    if search.by is None and not is_clear:
        raise PatchkitError(
            "The mean of clean minus corrupted is within sampling error of zero in every cell: the pairs are too few, "
            "or they go both ways. Give more pairs that all go one way, or put each example's class in its meta and "
            "name that with by=."
        )
    if not bases.any():
        raise PatchkitError(
            f"The classes of {search.by!r} have the same mean in every cell, so there is nothing to find. Choose a "
            "token at or after the first in which they differ, or later layers."
        )
    return bases, chosen_c


def _may_reach_answer(runner: Runner, places: Places) -> Mask:
    """For each cell. After the last attention nothing passes from token to token, unless a hook carries it."""
    engine = runner.engine
    texts = runner.patching.texts(with_corrupted=True)
    last_attention = Entry(len(engine.sites.blocks) - 1).depth

    def may_reach(layer: int, where: Where) -> bool:
        if engine.user_code or Tap(places.site, layer).latest_entry.depth <= last_attention:
            return True
        return any(text.covers_last(where) or (places.onward and text.example.scored_tokens > 1) for text in texts)

    return np.array([may_reach(layer, as_where(at)) for layer, at in places.cells])


def _train(
    runner: Runner, places: Places, cells: Cells, search: Search, cases: Sequence[Case], trained: Index
) -> tuple[Runner, Bases, Float[np.ndarray, "cell step"]]:
    if not len(trained):
        raise PatchkitError(
            "In every cell the clean and corrupted runs are the same, or nothing leads from it to the answer, so there "
            "is nothing to find. Choose a token at or after the first in which they differ, or other layers."
        )
    first_bases = places.random_bases(search.rank, runner.corrupter.seed, "start")
    start = Das(cells, "denoise", trained, upload(first_bases[trained], runner.engine.device))
    axes = cells.axes(dict(places.coords))
    runner, (found, own_losses) = runner.on_fastest_tier(
        lambda runner: (runner, Training(runner, start, cases, search, axes).run())
    )
    bases = np.zeros_like(first_bases)
    bases[trained] = found.numpy()
    losses = np.full((len(bases), search.steps), np.nan)
    losses[trained] = own_losses
    return runner, bases, losses


def _signed(
    bases: Bases,
    losses: Float[np.ndarray, "cell step"],
    chosen_c: Float[np.ndarray, " cell"],
    search: Search,
    activations: Callable[[int], CellActivations],
) -> Fitted:
    """Each direction points the way of the difference of means, and is given the size of that along it."""
    sizes = np.zeros(len(bases), dtype=np.float32)
    classifiers = np.zeros((len(bases), bases.shape[2] + 1))
    for cell in np.flatnonzero(bases.any((1, 2))).tolist():
        own = activations(cell)
        classifiers[cell] = own.classifier(bases[cell])
        sizes[cell] = np.nan
        if search.rank == 1:
            along = bases[cell, 0] @ own.difference
            bases[cell] *= np.copysign(1, along)
            if search.method != "das" or own.means_differ_clearly(bases[cell]):
                sizes[cell] = abs(along)
    return Fitted(bases, sizes, classifiers, losses, chosen_c)


def _origin(
    request: Request, runner: Runner, search: Search, examples: Sequence[Encoded], classes: list[Label]
) -> Origin:
    engine = runner.engine
    ((label, corruption),) = request.corruptions.items()
    return Origin(
        model=engine.model.name_or_path or type(engine.model).__name__,
        depth=len(engine.sites.blocks),
        weights=weight_samples(engine.sites),
        adapters=adapter_samples(engine.sites),
        examples=len(examples),
        prompts=sorted(set(digests(example.prompt for example in examples))),
        classes=classes,
        corruption=parts.corruption_name(recording.of_corruption(corruption, label, {}))
        if search.needs_other_run
        else None,
        only_correct=request.task.only_correct,
        given=[describe(patch, brief=True) for patch in request.given],
        seed=int(request.seed),
        precision=engine.arithmetic.name,
        tier=engine.tier.name,
        audits_failed=dict(runner.dropped_tiers),
        versions=recording.versions(),
    )
