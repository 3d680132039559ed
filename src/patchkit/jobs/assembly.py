"""Turning what a stage found into results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from patchkit.corruptions import GaussianNoise, settings_of
from patchkit.errors import is_integer
from patchkit.facts import GridFacts
from patchkit.jobs import recording
from patchkit.jobs.identity import versions
from patchkit.jobs.job import Job
from patchkit.jobs.ledger import BASELINES
from patchkit.jobs.recording import PatchKinds
from patchkit.jobs.selection import Selection
from patchkit.jobs.stage import Finding
from patchkit.metrics import traits_info
from patchkit.naming import describe
from patchkit.planning.ragged import Index
from patchkit.planning.where import Where
from patchkit.results.result import Result, baseline_means
from patchkit.results.verification import verified
from patchkit.runtime import cases as positions
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.preview import visible
from patchkit.values import Live

Labels = tuple[str, str]  # of a corruption and a metric
Results = dict[Labels, Result]


def assemble(job: Job, selection: Selection, finding: Finding, **record: Any) -> Results:
    request, axes, ledger = job.request, job.study.axes, finding.ledger
    examples = [case.example for case in selection.kept(job)]
    shared = {**_setting(job, selection, examples), **_computation(job, finding), **record}
    ticks, prompts = _token_ticks(job, examples), [example.prompt for example in examples]
    patches = [_patches(job, c, examples) for c in range(len(request.corruptions))]
    results = {}
    for (c, m), labels in _methods(job):
        numerator, denominator = ledger.values[c, m].reshape(2, -1, *axes.shape)
        baselines = dict(zip(BASELINES, ledger.baselines[c], strict=True))
        means = baseline_means(baselines) | _filter_accuracy(job, selection)
        results[labels] = Result(
            numerator=numerator,
            denominator=denominator if ledger.is_ratio[m] else None,
            coords={dim: list(own) for dim, own in axes.coords.items()},
            info={**_parts(job, *labels), **patches[c], **shared, **means, "versions": dict(versions())},
            prompts=list(prompts),
            baselines=baselines,
            meta=_meta(examples),
            ticks=ticks,
            exact=np.full(axes.shape, request.method == "exact"),
        )
    return results


def with_verification(
    job: Job, estimates: Results, exact: Finding, chosen: dict[Labels, tuple[Index, Index]]
) -> Results:
    results = {}
    for index, labels in _methods(job):
        results[labels] = verified(estimates[labels], exact.ledger.values[index], exact.ledger.cells, *chosen[labels])
        results[labels].info["verification"]["precision"] = exact.engine.arithmetic.name
    return results


def _methods(job: Job) -> Iterator[tuple[tuple[int, int], Labels]]:
    for c, corruption in enumerate(job.request.corruptions):
        for m, metric in enumerate(job.request.metrics):
            yield (c, m), (corruption, metric)


def _parts(job: Job, corruption: str, metric: str) -> dict[str, Any]:
    part = job.request.corruptions[corruption]
    return {
        "corruption": describe(part),
        "corruption_settings": settings_of(part),
        "corruption_facts": recording.of_corruption(part, corruption, job.patching.references),
        "metric_facts": recording.of_metric(job.request.metrics[metric], metric),
        "metric": describe(job.request.metrics[metric]),
        **traits_info(job.request.metrics[metric]),
        "labels": {"corruption": corruption, "metric": metric},
        "ablation": corruption in job.request.ablations,
        "path": job.setting.steps and job.setting.path_under(corruption),
        "noise_std": part.noise_std(job.corrupter.embedding_std) if isinstance(part, GaussianNoise) else None,
    }


def _patches(job: Job, corruption: int, examples: Sequence[Encoded]) -> dict[str, Any]:
    study = job.study
    references = job.patching.references
    grid = study.info.get("grid", GridFacts(width=None, name=None))
    kinds = PatchKinds(study.exact.cells, corruption, references)
    if study.info["verb"] in ("edge_sweep", "faithfulness"):
        patches = [kinds.everywhere(site) for site in study.info["sites"]]
    else:
        patches = kinds.listed(study.axes.coords, with_layers=grid["width"] is None)
    given = job.engine.given
    return {
        "grid": grid,
        "patches": patches,
        "given_patches": [] if given is None else PatchKinds(given, 0, references).listed({}, with_layers=True),
        "shifted": _shifted(job, corruption, examples),
    }


def _setting(job: Job, selection: Selection, examples: Sequence[Encoded]) -> dict[str, Any]:
    request, model, dropped = job.request, job.engine.model, selection.dropped
    by_index = {example.index: example for example in job.encoded.examples}
    return {
        "model": model.name_or_path or type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(job.engine.device),
        "task": request.task.name,
        **job.study.info,
        "given": [describe(patch, brief=True) for patch in request.given],
        "only_correct": request.task.only_correct,
        "align": request.task.align,
        "layers": len(job.engine.sites.blocks),
        "direction": request.base_direction,
        "method": request.method,
        "steps": job.setting.steps,
        "seed": int(request.seed),
        "draws": job.corrupter.draws,
        "examples_drawn": len(examples) + len(dropped),
        "examples_kept": len(examples),
        "kept": [example.index for example in examples],
        "copies": _copies(job, examples),
        "dropped": {why: sorted(i for i in dropped if dropped[i] == why) for why in sorted(set(dropped.values()))},
        "dropped_meta": _meta([by_index.get(index) for index in sorted(dropped)]),
        "merged_alternatives": job.encoded.merged_alternatives,
        "model_facts": recording.of_model(job.engine),
        "task_facts": request.task.facts,
        "sample": recording.of_sample(examples[0]),
        "example_facts": recording.of_examples(examples, job.patching),
        "unequal_pairs": sum(not example.has_equal_lengths for example in job.patching.displaced),
    }


def _copies(job: Job, examples: Sequence[Encoded]) -> list[list[int]]:
    """The index of each example that repeats an earlier one, with that one's."""
    request = job.request
    reads_counterfactuals = any(
        label not in request.ablations and not isinstance(corruption, GaussianNoise)
        for label, corruption in request.corruptions.items()
    )
    firsts: dict[object, int] = {}
    copies = []
    for example in examples:
        counterfactual = example.counterfactual if reads_counterfactuals else None
        content = (example.tokens, counterfactual, example.answers, example.foils, frozenset(example.spans.items()))
        original = firsts.setdefault(content, example.index)
        if original != example.index:
            copies.append([example.index, original])
    return copies


def _shifted(job: Job, corruption: int, examples: Sequence[Encoded]) -> list[int]:
    """The examples in which a patched token index holds another word in the counterfactual."""
    if job.request.task.align or type(list(job.request.corruptions.values())[corruption]) is GaussianNoise:
        return []
    uses = [use for use in job.patching.uses if use.corruption == corruption and use.source is Live.OTHER_RUN]
    wheres = {where for use in uses for where in use.wheres}
    copies_patterns = any(tap.site == "pattern" for use in uses if not use.keys for tap in use.taps)
    displaced = {example.index for example in job.patching.displaced}

    def is_mispaired(example: Encoded, where: Where) -> bool:
        named = positions.named(example, where)
        if copies_patterns or where.side or "all" in named:  # a pattern has a column for every token
            return True
        return any(map(example.splits_shift, filter(is_integer, named)))

    shifted = (example for example in examples if example.index in displaced and example.shifted)
    return [example.index for example in shifted if any(is_mispaired(example, where) for where in wheres)]


def _computation(job: Job, finding: Finding) -> dict[str, Any]:
    used = finding.engine.shortcuts
    return {
        "engine": job.request.engine,
        "shortcuts": used,
        "shortcuts_failed": [name for name in job.engine.shortcuts if name not in used],
        "rounding_error": finding.rounding_error,
        "precision": finding.engine.arithmetic.name,
        "model_precision": job.engine.arithmetic.name,
        "precision_error": finding.decision.error,
    }


def _filter_accuracy(job: Job, selection: Selection) -> dict[str, float]:
    """A filter's own accuracy is of all the examples that it saw, and not just of those that it kept."""
    name = "accuracy_over_foil" if job.request.task.only_correct == "over_foil" else "accuracy"
    return {} if selection.accuracy is None else {name: selection.accuracy}


def _meta(examples: Sequence[Encoded | None]) -> dict[str, list[Any]]:
    rows = [(example and example.example.meta) or {} for example in examples]
    return {column: [row.get(column) for row in rows] for column in dict.fromkeys(chain.from_iterable(rows))}


def _token_ticks(job: Job, examples: Sequence[Encoded]) -> dict[str, list[str]]:
    """Name each token index on a position axis by its token, or by its span where the prompts differ."""
    if "position" not in job.study.axes.coords:
        return {}

    def tick(at: Any) -> str:
        if not is_integer(at) or any(not -len(e.tokens) <= at < len(e.tokens) for e in examples):
            return str(at)
        tokens = {example.tokens[at] for example in examples}
        spans = Counter(name for e in examples for name, found in e.spans.items() if at % len(e.tokens) in found)
        shared = [name for name, count in spans.items() if count == len(examples)]
        sample = visible(examples[0].speller.spelled(examples[0].tokens)[at]).strip() or "␣"
        if len(tokens) == 1:
            return f"{at}: {sample}"
        return f"{at}: [{min(shared, key=lambda name: name == 'key')}]" if shared else f"{at}: {sample}, …"

    return {"position": [tick(at) for at in job.study.axes.coords["position"]]}
