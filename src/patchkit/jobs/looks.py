"""Looking at runs rather than scoring them. These run whole prompts through the whole model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from patchkit.ablations import ZeroAblation
from patchkit.errors import PatchkitError, UnfitError, check_count
from patchkit.jobs.job import Job, prepared
from patchkit.jobs.precision import ALLOWED_ERROR, in_float32
from patchkit.jobs.request import Request
from patchkit.jobs.selection import select
from patchkit.jobs.stage import progress
from patchkit.jobs.studies import of_patches
from patchkit.patchers import Grid, Patch, Shape, SingleLayer
from patchkit.planning.ragged import Ids, Ragged
from patchkit.planning.where import CONTINUATION
from patchkit.results.predictions import Prediction, Predictions
from patchkit.runtime import cases as positions
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download, take
from patchkit.runtime.engine import PLAIN, Engine, Tier
from patchkit.runtime.reading import read_chunks
from patchkit.runtime.unembedding import wide
from patchkit.sites import UNIT_AXIS, Tap

T = TypeVar("T")
_TRIED_IN_FLOAT32 = 4


def activations(request: Request, site: str, at: Any, layers: Any) -> Any:
    if request.ablations:
        raise PatchkitError(
            f"{request.ablations[0]} has no run of its own to look at. Batch it in given=[Patch(..., value=...)]."
        )
    layer_patcher = SingleLayer(site, at, layers=layers, value=ZeroAblation())

    def whole_sites(shape: Shape) -> Grid:
        """Patches that are never made, but have the site and the positions checked."""
        grid = layer_patcher(shape)
        coords = {dim: labels for dim, labels in grid.coords.items() if dim in ("layer", "position")}
        first_unit = [0] * (len(grid.coords) - len(coords))
        return Grid(coords, lambda *labels: grid.cell(*labels, *first_unit))

    with prepared(request, partial(of_patches, whole_sites, None)) as job:
        coords, wheres = job.study.axes.coords, job.study.exact.cells.wheres
        taps, has_axis = [Tap(site, layer) for layer in coords["layer"]], "position" in coords
        if any(CONTINUATION in where.named for where in wheres):
            raise PatchkitError("activations reads the prompts alone. Move the tokens that follow into the prompt.")

        def read(chunk: Chunk) -> list[Float[np.ndarray, "layer position unit feature"]]:
            found = []
            for case in chunk.cases:
                find = positions.in_counterfactual if case.samples[0].is_displaced else positions.in_prompt
                found.append([find(case.example, where) for where in wheres])
                if has_axis and any(len(own) != 1 for own in found[-1]):
                    raise PatchkitError(
                        f"{case.example.name}: each item of a list at= must be one token. Use 'span.last', or one "
                        "span alone."
                    )
            tokens, position = Ragged.flatten([[position for own in example for position in own] for example in found])
            nodes, _ = chunk.tree.nodes_at(chunk.corrupted_run[tokens.owner], position)
            values = [
                wide(take(chunk.store[chunk.kept.source, tap], chunk.kept.row[nodes])).cpu().numpy() for tap in taps
            ]
            return np.split(np.stack(values), tokens.stops[:-1], axis=1)

        def look(engine: Engine, cases: Sequence[Case]) -> list[np.ndarray]:
            return _each_chunk(
                job, engine, [job.corrupted(Case.of_prompt(c.example)) for c in cases], Needs(taps), read
            )

        engine, cases, blocks = _looked(job, look, look)
    array = np.full((len(blocks), *np.max([block.shape for block in blocks], axis=0)), np.nan, dtype=blocks[0].dtype)
    for row, block in zip(array, blocks, strict=True):
        row[tuple(map(slice, block.shape))] = block
    return _labelled(array, site, cases, coords["layer"], list(coords["position"]) if has_axis else None, engine)


def _labelled(
    array: np.ndarray, site: str, cases: Sequence[Case], layers: Any, labels: list[Any] | None, engine: Engine
) -> Any:
    import xarray

    coords = {
        "example": [case.example.index for case in cases],
        "layer": list(layers),
        "prompt": ("example", [case.example.prompt for case in cases]),
        "position": np.arange(array.shape[2]) if labels is None else np.array(labels, dtype=object),
    }
    dims = ["example", "layer", "position", "head", "key" if site == "pattern" else "feature"]
    if UNIT_AXIS.get(site) == "head":
        coords["head"] = np.arange(array.shape[3])
    else:
        array, dims = array.reshape(*array.shape[:3], -1), [*dims[:3], "feature"]
    labelled = xarray.DataArray(array, coords, dims, site, {"precision": engine.arithmetic.name})
    return labelled.squeeze("position", drop=True) if labels is None and array.shape[2] == 1 else labelled


def predict(request: Request, patches: Any, top: int, new_tokens: int) -> Predictions:
    check_count("top", top)
    check_count("new_tokens", new_tokens, 0)
    patches = [patches] if isinstance(patches, Patch) else list(patches)
    if request.ablations and not patches:
        raise PatchkitError(
            f"{request.ablations[0]} has no run of its own. Say what to ablate with patches=[Patch(...)]."
        )
    runs = ["clean", *["corrupted"] * (request.base_direction == "denoise"), *["patched"] * bool(patches)]
    grid = Grid(
        {"cell": [0]}, lambda _: patches or [Patch("resid_pre", 0, value=ZeroAblation())]
    )  # the latter is never made
    with prepared(request, partial(of_patches, grid, None), extra_tokens=new_tokens) as job:
        method = job.study.exact

        def read(run: str, chunk: Chunk) -> list[Float[np.ndarray, "probability_or_token top"]]:
            sample = np.arange(len(chunk.samples))
            if run == "patched":
                outputs = method.patch(chunk, sample, 0 * sample, 0 * sample)[0]
            else:
                outputs = chunk.outputs_of(chunk.clean_run if run == "clean" else chunk.corrupted_run)
            logits = chunk.engine.logits(take(outputs, Ragged(chunk.answers.reads).stops - 1))
            if logits.isnan().any():
                if chunk.engine.tier is not PLAIN:  # which refuses by name some patches that give NaN here
                    raise UnfitError("It gives NaN.")
                raise PatchkitError(f"The model gives NaN in a {run} run. Load it in float32, or weaken the patch.")
            best = logits.softmax(-1).topk(min(top, logits.shape[1]))
            return list(np.stack(download([best.values, best.indices.to(best.values.dtype)]), axis=1))

        def next_tokens(engine: Engine, run: str, cases: Sequence[Case], said: Sequence[Ids]) -> list[np.ndarray]:
            """The other run follows what this one has said."""
            cases = [
                Case.of_prompt(c.example, own)._replace(samples=c.samples if run != "clean" else [Sample(0, 1.0)])
                for c, own in zip(cases, said, strict=True)
            ]
            needs = method.needs(engine, np.arange(1)) if run == "patched" else Needs()
            return _each_chunk(
                job,
                engine,
                cases,
                replace(needs, values_per_sample=engine.sites.vocabulary),
                partial(read, run),
                audited=not said[0],
            )

        def probabilities(engine: Engine, cases: Sequence[Case]) -> list[np.ndarray]:
            return [best[0] for best in next_tokens(engine, runs[-1], [*map(job.corrupted, cases)], [()] * len(cases))]

        def decode(engine: Engine, kept: Sequence[Case]) -> dict[str, list[Prediction]]:
            cases = [job.corrupted(case) for case in kept]
            return {run: _decode(job, partial(next_tokens, engine, run, cases), len(cases), new_tokens) for run in runs}

        _, cases, found = _looked(job, probabilities, decode)
    examples = [case.example for case in cases]
    answers = [job.encoder.decode(example.answers[0]) for example in examples]
    return Predictions([e.index for e in examples], [e.prompt for e in examples], answers, found)


def _decode(
    job: Job, next_tokens: Callable[[list[Ids]], list[np.ndarray]], count: int, new_tokens: int
) -> list[Prediction]:
    said: list[Ids] = [()] * count
    first = best = next_tokens(said)
    for step in range(new_tokens):
        best = next_tokens(said) if step else first
        said = [(*own, int(tokens[0])) for own, (_, tokens) in zip(said, best, strict=True)]
    configured = getattr(getattr(job.engine.model, "generation_config", None), "eos_token_id", [])
    ends = {job.encoder.tokenizer.eos_token_id, *np.ravel(configured)}
    said = [own[: next((index + 1 for index, token in enumerate(own) if token in ends), len(own))] for own in said]
    return [
        Prediction(
            list(zip(job.encoder.pieces(tokens.astype(int).tolist()), shares.tolist(), strict=True)),
            job.encoder.speller.within_text(own) if new_tokens else None,
        )
        for (shares, tokens), own in zip(first, said, strict=True)
    ]


Look = Callable[[Engine, Sequence[Case]], T]


def _looked(job: Job, trial: Look[list[np.ndarray]], look: Look[T]) -> tuple[Engine, list[Case], T]:
    """In batches if those pass the audit, and else one prompt at a time."""

    def on(tier: Tier) -> tuple[Engine, list[Case], T]:
        engine = _in_fit_precision(job, job.with_tables(job.engine.on(tier)), trial)
        cases = select(job, engine).kept(job)
        return engine, cases, look(engine, cases)

    try:
        return on(job.engine.on(job.tiers[0]).reference.tier)
    except UnfitError:
        return on(PLAIN)


def _in_fit_precision(job: Job, engine: Engine, look: Look[list[np.ndarray]]) -> Engine:
    """In float32 if rounding moves what is looked at, on a few examples, by more than a sweep would allow."""
    if engine.arithmetic.is_reduced and job.request.precision != "model":
        few = job.cases[:_TRIED_IN_FLOAT32]
        pairs = zip(look(engine, few), look(in_float32(engine), few), strict=True)
        is_coarse = (
            not np.abs(found - true).max(initial=0) <= ALLOWED_ERROR * np.abs(true).max(initial=0)
            for found, true in pairs
        )
        if job.request.precision == "float32" or any(is_coarse):
            engine = job.with_tables(in_float32(engine))
    return engine


def _each_chunk(
    job: Job,
    engine: Engine,
    cases: Sequence[Case],
    needs: Needs,
    read: Callable[[Chunk], list[T]],
    *,
    audited: bool = True,
) -> list[T]:
    with progress(job, "Running", len(cases)) as advance:
        return read_chunks(engine, cases, needs, read, advance, audited=audited)
