"""Looking at runs rather than scoring them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Float

from patchkit.errors import PatchkitError, UnfitError, check_choice, check_count
from patchkit.jobs.precision import Look, fit_for_looking
from patchkit.jobs.preparing import opened, use_eager_attention, with_patches, without_shifted_spans
from patchkit.jobs.request import Request
from patchkit.jobs.selection import select
from patchkit.methods.exact import Exact
from patchkit.patchers import Patch, Positions, Shape, check_labels, listed_layers, position_axis, unit_axis_of
from patchkit.planning.ragged import Ids, Ragged
from patchkit.planning.where import CONTINUATION, Where
from patchkit.results.predictions import Prediction, Predictions
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.cells import as_where
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download, take, wide
from patchkit.runtime.engine import PLAIN
from patchkit.runtime.patching import Patching
from patchkit.runtime.runner import Runner
from patchkit.sites import SITES, UNIT_AXIS, Tap

if TYPE_CHECKING:
    from xarray import DataArray

T = TypeVar("T")
ExampleActivations = Float[np.ndarray, "layer position unit feature"]  # of one example
Likeliest = Float[np.ndarray, "probability_or_token top"]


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
            runner = _on_whole_prompts(runner)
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


def read_predictions(request: Request, patches: Sequence[Patch] | Patch, top: int, new_tokens: int) -> Predictions:
    check_count("top", top)
    check_count("new_tokens", new_tokens, 0)
    patches = [patches] if isinstance(patches, Patch) else list(patches or ())
    if request.ablations and not patches:
        raise PatchkitError(
            f"{request.ablations[0]} has no run of its own. Say what to ablate with patches=[Patch(...)]."
        )
    with opened(request, new_tokens=new_tokens) as runner:
        cells = [runner.compile([("patches=", patches)])] if patches else []
        runner = with_patches(runner, cells)
        runs = {"clean": _Predicted("clean", top)}
        if request.direction == "denoise":
            runs["corrupted"] = _Predicted("corrupted", top)
        if patches:
            runs["patched"] = _Predicted("patched", top, Exact(cells[0], request.direction))

        def probabilities(runner: Runner, cases: Sequence[Case]) -> list[np.ndarray]:
            *_, last = runs.values()
            return [best[0] for best in last.next_tokens(runner, [*map(runner.corrupted, cases)], [()] * len(cases))]

        def decoded(runner: Runner, cases: Sequence[Case]) -> dict[str, list[Prediction]]:
            corrupted = [*map(runner.corrupted, cases)]
            return {name: run.decoded(runner, corrupted, new_tokens) for name, run in runs.items()}

        _, cases, found = _looked(_on_whole_prompts(runner), request.precision, probabilities, decoded)
    examples = [case.example for case in cases]
    answers = [runner.encoder.decode(example.answers[0]) if example.answers else None for example in examples]
    return Predictions(
        [example.index for example in examples], [example.prompt for example in examples], answers, found
    )


@dataclass(frozen=True)
class _Predicted:
    """What the model says in one of the runs."""

    name: str
    top: int
    patcher: Exact | None = None  # of one cell

    def decoded(self, runner: Runner, cases: Sequence[Case], new_tokens: int) -> list[Prediction]:
        said: list[Ids] = [()] * len(cases)
        first = self.next_tokens(runner, cases, said)
        for step in range(new_tokens):
            best = self.next_tokens(runner, cases, said) if step else first
            said = [(*own, int(tokens[0])) for own, (_, tokens) in zip(said, best, strict=True)]
        encoder = runner.encoder
        configured = getattr(getattr(runner.engine.model, "generation_config", None), "eos_token_id", [])
        ends = {encoder.tokenizer.eos_token_id, *np.ravel(configured)}
        said = [own[: next((index + 1 for index, token in enumerate(own) if token in ends), len(own))] for own in said]
        return [
            Prediction(
                list(zip(encoder.pieces(tokens.astype(int).tolist()), shares.tolist(), strict=True)),
                encoder.speller.within_text(own) if new_tokens else None,
            )
            for (shares, tokens), own in zip(first, said, strict=True)
        ]

    def next_tokens(self, runner: Runner, cases: Sequence[Case], said: Sequence[Ids]) -> list[Likeliest]:
        """The other run follows what this one has said."""
        continued = [
            Case.of_prompt(case.example, own)._replace(
                samples=[Sample(0, 1.0)] if self.name == "clean" else case.samples
            )
            for case, own in zip(cases, said, strict=True)
        ]
        needs = self.patcher.needs(runner.engine, np.arange(1)) if self.patcher else Needs()
        needs = replace(needs, values_per_sample=runner.engine.sites.vocabulary)
        return _read(runner, continued, needs, self._likeliest, audited=not said[0])

    def _likeliest(self, chunk: Chunk) -> list[Likeliest]:
        if self.patcher:
            sample = np.arange(len(chunk.samples))
            outputs, _ = self.patcher.patch(chunk, sample, cell=np.zeros_like(sample), start=np.zeros_like(sample))
        else:
            outputs = chunk.outputs_of(chunk.corrupted_run)  # which is the clean one where there is no other
        logits = chunk.engine.logits(take(outputs, Ragged(chunk.answers.reads).stops - 1))
        if logits.isnan().any():
            if chunk.engine.tier is not PLAIN:  # which refuses by name some patches that give NaN here
                raise UnfitError("It gives NaN.")
            raise PatchkitError(f"The model gives NaN in a {self.name} run. Load it in float32, or weaken the patch.")
        best = logits.softmax(-1).topk(min(self.top, logits.shape[1]))
        return list(np.stack(download([best.values, best.indices.to(best.values.dtype)]), axis=1))


def _looked(
    runner: Runner, precision: str, trial: Look, look: Callable[[Runner, Sequence[Case]], T]
) -> tuple[Runner, list[Case], T]:
    """`trial` decides the precision."""

    def on_tier(runner: Runner) -> tuple[Runner, list[Case], T]:
        runner = fit_for_looking(runner, precision, trial)
        cases = select(runner).kept(runner)
        return runner, cases, look(runner, cases)

    return runner.on_fastest_tier(on_tier)


def _on_whole_prompts(runner: Runner) -> Runner:
    """In batches if those pass the audit, and else one prompt at a time."""
    return replace(runner, tiers=[runner.engine.on(runner.tiers[0]).reference.tier, PLAIN])


def _read(
    runner: Runner, cases: Sequence[Case], needs: Needs, read: Callable[[Chunk], list[T]], *, audited: bool = True
) -> list[T]:
    with runner.progress("Running", len(cases)) as advance:
        return runner.read(cases, needs, read, advance, audited=audited)
