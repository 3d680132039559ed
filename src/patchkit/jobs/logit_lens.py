"""`logit_lens`, from a request to a table of what each layer would predict."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from einops import rearrange

from patchkit.display import listed, quantified, some
from patchkit.errors import check_count
from patchkit.jobs import looks, recording
from patchkit.jobs.preparing import opened, with_patches, without_shifted_spans
from patchkit.jobs.request import Request
from patchkit.jobs.same_call import check_same_arguments
from patchkit.jobs.selection import Selection
from patchkit.methods.exact import Exact
from patchkit.methods.lens import LogitLens, Reading
from patchkit.methods.looked_at import deciding_tokens
from patchkit.naming import describe
from patchkit.patchers import Patch
from patchkit.planning.where import Positions
from patchkit.results import warning_rules
from patchkit.results.lens import QUANTITIES, Lens
from patchkit.results.words import parts
from patchkit.runtime.cases import Case
from patchkit.runtime.final_steps import FinalSteps
from patchkit.runtime.runner import Runner

if TYPE_CHECKING:
    from xarray import Dataset

Readings = dict[str, Reading]  # of one example, by run


def read_lens(
    request: Request, at: Positions, layers: Sequence[int] | None, patches: Sequence[Patch] | Patch, top: int
) -> Lens:
    check_count("top", top)
    patches = looks.patches_of(request, patches)
    with opened(request) as runner:
        taps = looks.taps_of(runner.shape, "resid_post", layers)
        wheres, labels = looks.positions_of(runner.shape, at)
        check_same_arguments("logit_lens", taps, wheres, top)
        runner = without_shifted_spans(runner, wheres)
        deciding = deciding_tokens(runner.patching.examples)
        # Where the model reads some of an answer, patches go onward as they do in scoring.
        is_scored = any(own.lead for own in deciding.values())
        runner = replace(runner, patching=replace(runner.patching, is_scored=is_scored))
        patcher = Exact(runner.compile([("patches=", patches)]), request.direction) if patches else None
        runner = with_patches(runner, [patcher.cells] if patcher else [])
        looks.check_positions(runner.patching, wheres)
        FinalSteps.of(runner).check()

        runs = {"clean": True, "corrupted": request.direction == "denoise", "patched": bool(patches)}
        lens = LogitLens(
            taps=taps,
            wheres=wheres,
            has_axis=labels is not None,
            top=top,
            deciding=deciding,
            runs=[name for name, is_made in runs.items() if is_made],
            patcher=patcher,
        )

        def look(runner: Runner, cases: Sequence[Case]) -> list[Readings]:
            led = [runner.corrupted(Case.of_prompt(case.example, deciding[case.example.index].lead)) for case in cases]
            return looks.read(runner, led, lens.needs(runner.engine), partial(lens.read, FinalSteps.of(runner)))

        def trial(runner: Runner, cases: Sequence[Case]) -> list[np.ndarray]:
            readings = [reading for own in look(runner, cases) for reading in own.values()]
            gaps = [np.nan_to_num(reading.of_answer[..., -1]) for reading in readings]
            return [*(reading.top_probability for reading in readings), *gaps]

        def checked(runner: Runner, cases: Sequence[Case]) -> list[Readings]:
            found = look(runner, cases)
            for case, readings in zip(cases, found, strict=True):
                for run, reading in readings.items():
                    looks.check_finite(runner, case, run, reading.top_probability)
            return found

        runner, selection, found = looks.looked(runner, request.precision, trial, checked)
    data = _dataset(runner, selection.kept(runner), lens, labels, found)
    data.attrs = {
        "at": listed([parts.positions(recording.of_positions(where)) for where in wheres]),
        "corruption": _corruption_name(request, runner),
        "precision": runner.engine.arithmetic.name,
    }
    return Lens(
        _data=data,
        _names_positions=labels is not None or data.sizes["position"] == 1,
        setting=_setting(request, runner, selection, patches, data),
        warnings=list(warning_rules.dropped_tiers(runner.dropped_tiers)),
    )


def _dataset(
    runner: Runner, cases: Sequence[Case], lens: LogitLens, labels: Sequence[object] | None, found: Sequence[Readings]
) -> "Dataset":
    import xarray

    readings = [own[run] for run in lens.runs for own in found]
    tokens, of_answer, top_probability, top_token = (
        rearrange(looks.padded(own), "(run example) ... -> run example ...", run=len(lens.runs))
        for own in zip(*readings, strict=True)
    )
    # Each distinct token is spelled once. Padding becomes -1.
    ids, which = np.unique(np.nan_to_num(top_token, nan=-1).astype(int), return_inverse=True)
    pieces = np.array([runner.encoder.pieces([token])[0] if token >= 0 else "" for token in ids.tolist()], dtype=object)

    def spelled(token: int | None) -> str:
        return "" if token is None else runner.encoder.pieces([token])[0]

    dims = "run", "example", "position", "layer"
    examples = [case.example for case in cases]
    deciding = [lens.deciding[example.index] for example in examples]
    variables = {
        **{name: (dims, of_answer[..., column]) for column, name in enumerate(QUANTITIES)},
        "top_token": ((*dims, "top"), pieces[which]),
        "top_probability": ((*dims, "top"), top_probability),
    }
    coords = {
        **looks.coords_of(cases, lens.taps, labels, tokens.shape[2]),
        "run": list(lens.runs),
        "top": 1 + np.arange(top_token.shape[-1]),
        "token": (dims[:3], tokens),
        "answer": ("example", [spelled(own.answer) for own in deciding]),
        "foil": ("example", [spelled(own.foil) for own in deciding]),
    }
    return xarray.Dataset(variables, coords).transpose("run", "example", "layer", "position", "top")


def _corruption_name(request: Request, runner: Runner) -> str:
    ((label, corruption),) = request.corruptions.items()
    if corruption is None:
        return "no corruption"
    return parts.corruption_name(recording.of_corruption(corruption, label, runner.patching.ablation_prompts))


def _setting(
    request: Request, runner: Runner, selection: Selection, patches: Sequence[Patch], data: "Dataset"
) -> list[str]:
    model = runner.engine.model
    under = f", under {data.attrs['corruption']}" if request.is_corrupted else ""
    reasons = list(selection.dropped.values())
    dropped = "".join(f"; {reasons.count(why)} dropped: {why}" for why in sorted(set(reasons)))
    lines = [
        f"Logit lens at {data.attrs['at']}{under}",
        f"{model.name_or_path or type(model).__name__}, computed in {data.attrs['precision']}; "
        f"{quantified(data.sizes['example'], 'example')}{dropped}",
    ]
    patched_run = "corrupted" if request.direction == "denoise" else "clean"
    for heading, own in {f"Patched in the {patched_run} run": patches, "Given": request.given}.items():
        if own:
            lines.append(f"{heading}: {some([describe(patch, brief=True) for patch in own], parts.MOST_NAMED)}")
    return lines
