"""Looking at runs rather than scoring them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Float

from patchkit.errors import PatchkitError, check_choice
from patchkit.jobs.precision import Look, fit_for_looking
from patchkit.jobs.preparing import opened, use_eager_attention, with_patches, without_shifted_spans
from patchkit.jobs.request import Request
from patchkit.jobs.selection import select
from patchkit.patchers import Shape, check_labels, listed_layers, position_axis, unit_axis_of
from patchkit.planning.ragged import Ragged
from patchkit.planning.where import CONTINUATION, Positions, Where
from patchkit.runtime.cases import Case
from patchkit.runtime.cells import as_where
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import take, wide
from patchkit.runtime.patching import Patching
from patchkit.runtime.runner import Runner
from patchkit.sites import SITES, UNIT_AXIS, Tap

if TYPE_CHECKING:
    from xarray import DataArray

T = TypeVar("T")
ExampleActivations = Float[np.ndarray, "layer position unit feature"]  # of one example


def read_activations(request: Request, site: str, at: Positions, layers: Sequence[int] | None) -> "DataArray":
    if request.ablations:
        raise PatchkitError(
            f"{request.ablations[0]} has no run of its own to look at. Pass it in given=[Patch(..., value=...)]."
        )
    check_choice("site", site, SITES)
    with opened(request) as runner:
        taps = _taps(runner.shape, site, layers)
        axis = position_axis(at, runner.shape)
        labels = None if None in axis else list(axis)
        wheres = [as_where(positions) for positions in axis.values()]
        runner = with_patches(without_shifted_spans(runner, wheres), [])
        _check_positions(runner.patching, wheres)
        if site == "pattern":
            use_eager_attention(runner)

        def look(runner: Runner, cases: Sequence[Case]) -> list[ExampleActivations]:
            prompts = [runner.corrupted(Case.of_prompt(case.example)) for case in cases]
            read = partial(_stored_activations, taps, wheres, labels is not None)
            return _read(runner, prompts, Needs(taps, reads_logits=False), read)

        # Half precision could hide a fault of the stream, unless float32 is tried too. A hook may single out a prompt.
        is_unchecked = runner.engine.arithmetic.is_reduced and request.precision == "model"
        if is_unchecked or runner.engine.user_code:
            runner = runner.on_whole_prompts()
        runner, cases, blocks = _looked(runner, request.precision, look, look)
    array = np.full((len(blocks), *np.max([block.shape for block in blocks], axis=0)), np.nan, dtype=blocks[0].dtype)
    for row, block in zip(array, blocks, strict=True):
        row[tuple(map(slice, block.shape))] = block
    return _labelled(array, taps, cases, labels, runner.engine.arithmetic.name)


def _taps(shape: Shape, site: str, layers: Sequence[int] | None) -> list[Tap]:
    chosen = shape.layers(site) if layers is None else listed_layers(layers, shape)
    unit_axis_of(site, chosen, None, shape)  # which refuses layers that lack the site, or differ in it
    check_labels("layer", chosen)
    return [Tap(site, layer) for layer in chosen]


def _check_positions(patching: Patching, wheres: Sequence[Where]) -> None:
    for where in wheres:
        where.check()
        if CONTINUATION in where.named:
            raise PatchkitError("activations reads the prompts alone. Move the tokens that follow into the prompt.")
        for text in patching.texts(with_corrupted=True):
            text.positions(where)  # which refuses one that is missing


def _stored_activations(
    taps: Sequence[Tap], wheres: Sequence[Where], has_axis: bool, chunk: Chunk
) -> list[ExampleActivations]:
    texts = [chunk.runs.texts[run] for run in chunk.corrupted_run]
    for text in texts if has_axis else ():
        if any(len(text.positions(where)) != 1 for where in wheres):
            raise PatchkitError(
                f"{text.example.name}: each item of a list at= must be one token. Use 'span.last', or one span alone."
            )
    tokens, position = Ragged.flatten([[own for where in wheres for own in text.positions(where)] for text in texts])
    nodes, _ = chunk.tree.nodes_at(chunk.corrupted_run[tokens.owner], position)
    values = [wide(take(chunk.table(tap), chunk.stored.row[nodes])).cpu().numpy() for tap in taps]
    return np.split(np.stack(values), tokens.stops[:-1], axis=1)


def _labelled(
    array: np.ndarray, taps: Sequence[Tap], cases: Sequence[Case], labels: Sequence[object] | None, precision: str
) -> "DataArray":
    import xarray

    site = taps[0].site
    coords = {
        "example": [case.example.index for case in cases],
        "layer": [tap.layer for tap in taps],
        "prompt": ("example", [case.example.prompt for case in cases]),
        "position": np.arange(array.shape[2]) if labels is None else np.array(labels, dtype=object),
    }
    dims = ["example", "layer", "position"]
    if UNIT_AXIS.get(site) == "head":
        coords["head"] = np.arange(array.shape[3])
        dims += ["head", "key" if site == "pattern" else "feature"]
    else:
        array = array.reshape(*array.shape[:3], -1)
        dims += ["feature"]
    labelled = xarray.DataArray(array, coords, dims, site, {"precision": precision})
    return labelled.squeeze("position", drop=True) if labels is None and array.shape[2] == 1 else labelled


def _looked(
    runner: Runner, precision: str, trial: Look, look: Callable[[Runner, Sequence[Case]], T]
) -> tuple[Runner, list[Case], T]:
    """`trial` decides the precision."""

    def on_tier(runner: Runner) -> tuple[Runner, list[Case], T]:
        runner = fit_for_looking(runner, precision, trial)
        cases = select(runner).kept(runner)
        return runner, cases, look(runner, cases)

    return runner.on_fastest_tier(on_tier)


def _read(runner: Runner, cases: Sequence[Case], needs: Needs, read: Callable[[Chunk], list[T]]) -> list[T]:
    with runner.progress("Running", len(cases)) as advance:
        return runner.read(cases, needs, read, advance)
