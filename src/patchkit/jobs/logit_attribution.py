"""`logit_attribution`, from a request to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from patchkit.errors import PatchkitError, check_choice
from patchkit.facts import CorruptionFacts, GridFacts, Info, Label, MetricFacts
from patchkit.jobs import looks
from patchkit.jobs.assembly import info_of_run, meta_columns
from patchkit.jobs.preparing import opened, with_patches
from patchkit.jobs.request import Request
from patchkit.jobs.same_call import check_same_arguments
from patchkit.methods.direct import INPUT, WRITERS, DirectAttribution, Shares
from patchkit.methods.looked_at import Deciding, deciding_tokens
from patchkit.metrics import LogitDifference, traits_info
from patchkit.patchers import unit_axis_of
from patchkit.planning.where import Where
from patchkit.results.result import Result, baseline_means
from patchkit.runtime.cases import Case, Text
from patchkit.runtime.final_steps import FinalSteps
from patchkit.runtime.runner import Runner
from patchkit.sites import SITES, Tap


def read_attribution(request: Request, site: str, layers: Sequence[int] | None) -> Result:
    check_choice("site that writes to the stream", site, WRITERS)
    with opened(request) as runner:
        # The answer's tokens run, as in scoring.
        runner = with_patches(replace(runner, patching=replace(runner.patching, is_scored=True)), [])
        taps = looks.taps_of(runner.shape, site, layers)
        check_same_arguments("logit_attribution", taps)
        deciding = deciding_tokens(runner.patching.examples)
        _check_attributable(runner, taps, deciding)
        FinalSteps.of(runner).check()
        attribution = DirectAttribution(taps, deciding)
        layers = [tap.layer for tap in taps]
        axes = {"layer": layers, **unit_axis_of(site, layers, None, runner.shape)}
        coords: dict[str, list[Label]] = {dim: list(labels) for dim, labels in axes.items()}
        shape = [*map(len, coords.values())]

        def look(runner: Runner, cases: Sequence[Case]) -> list[Shares]:
            steps = FinalSteps.of(runner)
            cases = [*map(runner.corrupted, cases)]
            return looks.read(runner, cases, attribution.needs(steps), partial(attribution.read, steps))

        def trial(runner: Runner, cases: Sequence[Case]) -> list[np.ndarray]:
            return [shares.cells for shares in look(runner, cases)]

        def checked(runner: Runner, cases: Sequence[Case]) -> list[Shares]:
            found = look(runner, cases)
            for case, shares in zip(cases, found, strict=True):
                looks.check_finite(runner, case, "clean", shares.cells + shares.rest)
            return found

        measuring, selection, found = looks.looked(runner, request.precision, trial, checked)
        examples = [case.example for case in selection.kept(runner)]
        baselines = {name: np.array([shares.baselines[name] for shares in found]) for name in found[0].baselines}
        baselines["rest"] = np.array([shares.rest for shares in found])
        info = baseline_means(baselines) | _unpatched(site)
        info |= info_of_run(request, runner, measuring, selection, examples)
    return Result(
        numerator=np.stack([shares.cells for shares in found]).reshape(-1, *shape),
        coords=coords,
        info=info,
        prompts=[example.prompt for example in examples],
        baselines=baselines,
        meta=meta_columns(examples),
        exact=np.ones(shape, dtype=bool),
    )


def _unpatched(site: str) -> Info:
    """In place of what a sweep says of its corruption, metric and patches."""
    return traits_info(LogitDifference(normalize=None)) | Info(
        verb="logit_attribution",
        sites=[site],
        metric="direct logit attribution",  # so that it is never contrasted with a patch's effect
        metric_facts=MetricFacts(label=None, function=None),
        corruption="None",
        corruption_facts=CorruptionFacts(kind="none", label=None),
        ablation=False,
        noise_std=None,
        grid=GridFacts(width=None, name=None),
        patches=[],
        shifted=[],
    )


def _check_attributable(runner: Runner, taps: Sequence[Tap], deciding: Mapping[int, Deciding]) -> None:
    sites = runner.engine.sites
    if sites.residual_scale is None:
        raise PatchkitError(
            f"This {sites.family} model has no direct logit attribution: its residual stream is not the plain sum of "
            "its attn_out and mlp_out. Use logit_lens or patch_sweep."
        )
    for example in runner.patching.examples:
        if not example.foils:
            raise PatchkitError(
                f"{example.name} has no {'foil' if example.answers else 'answer'}, and logit_attribution divides up "
                "the answer's logit minus the foil's. Give both, as in Example(prompt, answer, foil=...)."
            )
    for tap, where in _overwriting(runner, taps):
        for example in runner.patching.examples:
            text = Text(example)
            if text.goes_onward(where) if deciding[example.index].lead else text.covers_last(where):
                raise PatchkitError(
                    f"{example.name}: a given patch overwrites {tap.site} of layer {tap.layer} at the token that is "
                    f"read, so what {SITES[taps[0].site].activations} wrote there no longer sums to the logits. Patch "
                    "other tokens or the components themselves, or use logit_lens."
                )


def _overwriting(runner: Runner, taps: Sequence[Tap]) -> list[tuple[Tap, Where]]:
    """The given patches that lie between these taps and the logits."""
    if (given := runner.engine.given) is None:
        return []
    sums = {Tap(WRITERS[tap.site], tap.layer) for tap in taps}.difference(taps)
    members = sorted({*zip(given.tap, given.where, strict=True)})
    pairs = [(given.taps[tap], given.wheres[where]) for tap, where in members]
    return [(tap, where) for tap, where in pairs if tap in sums or (SITES[tap.site].is_stream and tap != INPUT)]
