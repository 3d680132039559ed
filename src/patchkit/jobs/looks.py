"""Looking at runs rather than scoring them: `activations`, and the steps that the lenses share with it."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Shaped

from patchkit.errors import PatchkitError, UnfitError, check_choice
from patchkit.jobs import recording
from patchkit.jobs.precision import Look, fit_for_looking
from patchkit.jobs.preparing import opened, use_eager_attention, with_patches, without_shifted_spans
from patchkit.jobs.request import Request
from patchkit.jobs.same_call import check_same_arguments
from patchkit.jobs.selection import Selection, select
from patchkit.methods.looked_at import looked_at, spelled_at
from patchkit.patchers import Patch, Shape, check_labels, listed_layers, position_axis, unit_axis_of
from patchkit.planning.ragged import Ragged
from patchkit.planning.where import CONTINUATION, Positions, Where
from patchkit.runtime.cases import Case
from patchkit.runtime.cells import as_where
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import take, wide
from patchkit.runtime.engine import PLAIN
from patchkit.runtime.patching import Patching
from patchkit.runtime.runner import Runner
from patchkit.sites import SITES, UNIT_AXIS, Tap
from patchkit.tasks.preview import visible

if TYPE_CHECKING:
    from xarray import DataArray

T = TypeVar("T")


class _Activations(NamedTuple):
    """Of one example."""

    values: Float[np.ndarray, "layer position unit feature"]
    tokens: Shaped[np.ndarray, " position"]
    keys: Shaped[np.ndarray, " key"]  # the tokens that a pattern attends to


def read_activations(request: Request, site: str, at: Positions, layers: Sequence[int] | None) -> "DataArray":
    if request.ablations:
        raise PatchkitError(
            f"{request.ablations[0]} has no run of its own to look at. Pass it in given=[Patch(..., value=...)]."
        )
    check_choice("site", site, SITES)
    with opened(request) as runner:
        taps = taps_of(runner.shape, site, layers)
        wheres, labels = positions_of(runner.shape, at)
        check_same_arguments("activations", taps, wheres)
        runner = with_patches(without_shifted_spans(runner, wheres), [])
        check_positions(runner.patching, wheres)
        if site == "pattern":
            use_eager_attention(runner)
        if site == "expert":
            _check_terms_fit(runner, taps, wheres)

        def look(runner: Runner, cases: Sequence[Case]) -> list[_Activations]:
            prompts = [runner.corrupted(Case.of_prompt(case.example)) for case in cases]
            stored = partial(_stored_activations, taps, wheres, labels is not None)
            return read(runner, prompts, Needs(taps, reads_logits=False), stored)

        def trial(runner: Runner, cases: Sequence[Case]) -> list[np.ndarray]:
            return [own.values for own in look(runner, cases)]

        runner, selection, found = looked(runner, request.precision, trial, look)
    array = _labelled(found, taps, selection.kept(runner), labels, runner.engine.arithmetic.name)
    if "position" not in array.dims:
        return array
    # Unlike an attribute, this outlasts arithmetic; and unlike the labels' dtype, a file.
    stretch = "" if labels else json.dumps(recording.of_positions(wheres[0]))
    return array.assign_coords(stretch=("position", [stretch] * array.sizes["position"]))


def _check_terms_fit(runner: Runner, taps: Sequence[Tap], wheres: Sequence[Where]) -> None:
    """The runs keep the chosen experts' terms alone, but the array holds all."""
    place = runner.engine.sites.places[taps[0]]
    texts = runner.patching.texts(with_corrupted=True)
    tokens = len(runner.patching.examples) * max(sum(len(text.positions(own)) for own in wheres) for text in texts)
    size = 4 * len(taps) * tokens * place.units * place.features
    if 2 * size > runner.engine.budget.free:  # it is copied once
        raise PatchkitError(
            f"The terms of all {place.units} experts would take {size / 2**30:.1f} GiB, which is over half of what is "
            'free. Choose fewer layers=, positions or examples, or read "router" for the weights alone.'
        )


def _stored_activations(
    taps: Sequence[Tap], wheres: Sequence[Where], has_axis: bool, chunk: Chunk
) -> list[_Activations]:
    positions = [looked_at(chunk.runs.texts[run], wheres, has_axis=has_axis) for run in chunk.corrupted_run]
    tokens, position = Ragged.flatten(positions)
    nodes, _ = chunk.tree.nodes_at(chunk.corrupted_run[tokens.owner], position)
    values = np.stack([wide(take(chunk.table(tap), chunk.stored.row[nodes])).cpu().numpy() for tap in taps])
    found = []
    for number, run in enumerate(chunk.corrupted_run):
        prompt = chunk.runs.prompts[run]
        spelled = partial(spelled_at, chunk.cases[number].example.speller, prompt)
        keys = range(len(prompt) if taps[0].site == "pattern" else 0)
        found.append(_Activations(values[:, tokens.span(number)], spelled(positions[number]), spelled(keys)))
    return found


def _labelled(
    found: Sequence[_Activations],
    taps: Sequence[Tap],
    cases: Sequence[Case],
    labels: Sequence[object] | None,
    precision: str,
) -> "DataArray":
    import xarray

    site = taps[0].site
    array, tokens, keys = map(padded, zip(*found, strict=True))
    coords = coords_of(cases, taps, labels, array.shape[2]) | {"token": (("example", "position"), tokens)}
    dims = ["example", "layer", "position"]
    if UNIT_AXIS.get(site) == "head":
        coords["head"] = np.arange(array.shape[3])
        dims += ["head", "key" if site == "pattern" else "feature"]
    elif site == "expert":
        coords["expert"] = np.arange(array.shape[3])
        dims += ["expert", "feature"]
    elif site == "router":
        array = array[:, :, :, 0]
        coords["expert"] = np.arange(array.shape[3])
        dims += ["expert"]
    else:
        array = array.reshape(*array.shape[:3], -1)
        dims += ["feature"]
    if site == "pattern":  # whose columns are as many as the longest run of a chunk has, read or not
        keys = np.pad(keys, ((0, 0), (0, array.shape[-1] - keys.shape[1])), constant_values="")
        coords["query_label"] = ("example", "position"), _plot_labels(tokens, labels)
        coords["key_label"] = ("example", "key"), _plot_labels(keys, None)
    labelled = xarray.DataArray(array, coords, dims, site, {"precision": precision})
    return labelled.squeeze("position", drop=True) if labels is None and array.shape[2] == 1 else labelled


def _plot_labels(tokens: Shaped[np.ndarray, "example position"], labels: Sequence[object] | None) -> list[list[str]]:
    """Numbered, since matplotlib merges equal labels, and kept from being read as mathematics."""
    names = labels or range(tokens.shape[1])
    rows = ([f"{name}: {visible(token)}" for name, token in zip(names, row, strict=True)] for row in tokens.tolist())
    return [[label.replace("$", r"\$") for label in row] for row in rows]


def taps_of(shape: Shape, site: str, layers: Sequence[int] | None) -> list[Tap]:
    chosen = shape.layers(site) if layers is None else listed_layers(layers, shape)
    unit_axis_of(site, chosen, None, shape)  # which refuses layers that lack the site, or differ in it
    check_labels("layer", chosen)
    return [Tap(site, layer) for layer in chosen]


def positions_of(shape: Shape, at: Positions) -> tuple[list[Where], list[object] | None]:
    """With their labels, if `at` lists single tokens."""
    axis = position_axis(at, shape)
    return [*map(as_where, axis.values())], None if None in axis else list(axis)


def check_positions(patching: Patching, wheres: Sequence[Where]) -> None:
    for where in wheres:
        where.check()
        if CONTINUATION in where.named:
            raise PatchkitError("at= reads the prompts alone. Move the tokens that follow into the prompt.")
        for text in patching.texts(with_corrupted=True):
            text.positions(where)  # which refuses one that is missing


def patches_of(request: Request, patches: Sequence[Patch] | Patch) -> list[Patch]:
    patches = [patches] if isinstance(patches, Patch) else list(patches or ())
    if request.ablations and not patches:
        raise PatchkitError(
            f"{request.ablations[0]} has no run of its own. Say what to ablate with patches=[Patch(...)]."
        )
    return patches


def looked(
    runner: Runner,
    precision: str,
    trial: Look,
    look: Callable[[Runner, Sequence[Case]], T],
) -> tuple[Runner, Selection, T]:
    """On the fastest tier that fits, and in the precision that `trial` needs."""

    def on_tier(runner: Runner) -> tuple[Runner, Selection, T]:
        runner = fit_for_looking(runner, precision, trial)
        selection = select(runner)
        return runner, selection, look(runner, selection.kept(runner))

    # Half precision could hide a fault of the stream, unless float32 is tried too. A hook may single out a prompt.
    is_unchecked = runner.engine.arithmetic.is_reduced and precision == "model"
    # And the audit is of unpatched runs.
    if is_unchecked or runner.engine.user_code or runner.patching.cells:
        runner = runner.on_whole_prompts()
    return runner.on_fastest_tier(on_tier)


def read(runner: Runner, cases: Sequence[Case], needs: Needs, of_chunk: Callable[[Chunk], list[T]]) -> list[T]:
    with runner.progress("Running", len(cases)) as advance:
        return runner.read(cases, needs, of_chunk, advance)


def check_finite(runner: Runner, case: Case, run: str, values: np.ndarray) -> None:
    if np.isfinite(values).all():
        return
    if runner.engine.tier is not PLAIN:  # which refuses by name some patches that give NaN here
        raise UnfitError(f"It gives NaN on {case.example.name}.")
    raise PatchkitError(
        f"{case.example.name}: the model gives NaN or infinity in the {run} run, in {runner.engine.arithmetic.name}. "
        "Load it in float32, or weaken the patch."
    )


def padded(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Stacked. Numbers are padded with NaN, and text with empty strings."""
    dtype = np.result_type(*{block.dtype for block in blocks})
    shape = len(blocks), *np.max([block.shape for block in blocks], axis=0)
    array = np.full(shape, "" if dtype.kind == "U" else np.nan, dtype)
    for row, block in zip(array, blocks, strict=True):
        row[tuple(map(slice, block.shape))] = block
    return array


def coords_of(
    cases: Sequence[Case], taps: Sequence[Tap], labels: Sequence[object] | None, positions: int
) -> dict[str, object]:
    return {
        "example": [case.example.index for case in cases],
        "layer": [tap.layer for tap in taps],
        "prompt": ("example", [case.example.prompt for case in cases]),
        "position": np.arange(positions) if labels is None else np.array(labels, dtype=object),
    }
