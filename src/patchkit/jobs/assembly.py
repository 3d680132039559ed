"""Turning what a stage found into results."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import chain, product
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float

from patchkit.corruptions import GaussianNoise, settings_of
from patchkit.errors import is_integer
from patchkit.facts import GridFacts, Info, Label
from patchkit.graph import EdgeNames
from patchkit.jobs import recording
from patchkit.jobs.recording import PatchKinds
from patchkit.jobs.request import Request
from patchkit.jobs.selection import Selection
from patchkit.jobs.stage import BASELINES, Stage
from patchkit.jobs.studies import Job, interpolated
from patchkit.metrics import traits_info
from patchkit.naming import describe
from patchkit.planning.ragged import Index
from patchkit.planning.where import Where
from patchkit.results.result import Result, baseline_means
from patchkit.results.texts import JudgedTexts
from patchkit.results.verification import verified
from patchkit.runtime.cases import Case, named_positions
from patchkit.runtime.cells import Axes
from patchkit.runtime.elsewhere import StoredFrom
from patchkit.runtime.runner import Runner
from patchkit.runtime.supplied import TensorTable
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.preview import visible
from patchkit.values import OTHER_RUN

Labels = tuple[str, str]  # of a corruption and a metric
Results = dict[Labels, Result]


class Measured(NamedTuple):
    """Under one corruption and metric."""

    numerator: Float[np.ndarray, "example *grid"]
    baselines: dict[str, Float[np.ndarray, " example"]]
    info: Info
    denominator: Float[np.ndarray, "example *grid"] | None = None
    texts: JudgedTexts | None = None


def assemble(stage: Stage, selection: Selection) -> Results:
    ledger = stage.ledger
    has_answer = [bool(case.example.answers) for case in stage.cases]

    def measured(corruption: int, metric: int) -> Measured:
        numerator, denominator = ledger.values[corruption, metric].reshape(2, -1, *stage.job.study.axes.shape)
        return Measured(
            numerator=numerator,
            denominator=denominator if ledger.is_ratio[metric] else None,
            baselines=dict(zip(BASELINES, np.where(has_answer, ledger.baselines[corruption], np.nan), strict=True)),
            info=Info(precision_error=stage.decision.error),
        )

    return results_of(stage.job, stage.runner, selection, stage.cases, measured)


def results_of(
    job: Job, runner: Runner, selection: Selection, cases: Sequence[Case], measured: Callable[[int, int], Measured]
) -> Results:
    """`runner` is the one that measured."""
    axes = job.study.axes
    examples = [case.example for case in cases]
    shared = job.study.info | info_of_run(job.request, job.runner, runner, selection, examples)
    ticks = _token_ticks(axes, examples)
    patches = [_patches(job, number, examples) for number in range(len(job.request.corruptions))]
    results = {}
    for (corruption, metric), labels in _methods(job.request):
        own = measured(corruption, metric)
        info = _parts(job, *labels) | patches[corruption] | baseline_means(own.baselines) | shared | own.info
        results[labels] = Result(
            numerator=own.numerator,
            denominator=own.denominator,
            coords={dim: axis if isinstance(axis, EdgeNames) else list(axis) for dim, axis in axes.coords.items()},
            info=info,
            prompts=[example.prompt for example in examples],
            baselines=own.baselines,
            meta=meta_columns(examples),
            ticks=ticks,
            exact=np.full(axes.shape, job.request.method == "exact"),
            judged=own.texts,
        )
    return results


def info_of_run(
    request: Request, opened: Runner, runner: Runner, selection: Selection, examples: Sequence[Encoded]
) -> Info:
    """The model, the examples and the computation. `runner` is what became of `opened`, and measured."""
    info = _setting(request, opened, selection, examples) | _computation(request, opened, runner)
    if selection.accuracy is not None:  # a filter's own is of all the examples that it saw, and not just the kept
        info["accuracy_over_foil" if request.task.only_correct == "over_foil" else "accuracy"] = selection.accuracy
    patching = opened.patching
    given = []
    if patching.given is not None:
        given = PatchKinds(patching.given, 0, patching.ablation_prompts).listed({}, with_layers=True)
    return info | Info(given_patches=given, versions=recording.versions())


def with_verification(estimates: Results, exact: Stage, chosen: dict[Labels, tuple[Index, Index]]) -> Results:
    results = {}
    for index, labels in _methods(exact.job.request):
        results[labels] = verified(estimates[labels], exact.ledger.values[index], exact.ledger.cells, *chosen[labels])
        results[labels].info["verification"]["precision"] = exact.runner.engine.arithmetic.name
    return results


def _methods(request: Request) -> Iterator[tuple[tuple[int, int], Labels]]:
    """Each pair of a corruption and a metric, by their numbers and their labels."""
    numbers = product(range(len(request.corruptions)), range(len(request.metrics)))
    return zip(numbers, product(request.corruptions, request.metrics), strict=True)


def _parts(job: Job, corruption_label: str, metric_label: str) -> Info:
    request, runner, _ = job
    corruption = request.corruptions[corruption_label]
    metric = request.metrics[metric_label]
    return traits_info(metric) | Info(
        corruption=describe(corruption),
        corruption_settings=settings_of(corruption),
        corruption_facts=recording.of_corruption(corruption, corruption_label, runner.patching.ablation_prompts),
        metric=describe(metric),
        metric_facts=recording.of_metric(metric, metric_label),
        labels={"corruption": corruption_label, "metric": metric_label},
        ablation=corruption_label in request.ablations,
        path=interpolated(request, runner, corruption_label) if request.interpolation_steps else None,
        noise_std=corruption.noise_std(runner.corrupter.embedding_std)
        if isinstance(corruption, GaussianNoise)
        else None,
    )


def _patches(job: Job, corruption: int, examples: Sequence[Encoded]) -> Info:
    study = job.study
    patching = job.runner.patching
    grid = study.info.get("grid", GridFacts(width=None, name=None))
    kinds = PatchKinds(study.exact.cells, corruption, patching.ablation_prompts)
    if "grid" in study.info:
        patches = kinds.listed(study.axes.coords, with_layers=grid["width"] is None)
    else:
        patches = [kinds.everywhere(site) for site in study.info["sites"]]
    return Info(grid=grid, patches=patches, shifted=_shifted(job, corruption, examples))


def _setting(request: Request, runner: Runner, selection: Selection, examples: Sequence[Encoded]) -> Info:
    model = runner.engine.model
    dropped = selection.dropped
    by_index = {example.index: example for example in runner.encoded.examples}
    return Info(
        model=model.name_or_path or type(model).__name__,
        model_facts=recording.of_model(runner.engine),
        dtype=str(model.dtype).removeprefix("torch."),
        device=str(runner.engine.device),
        layers=len(runner.engine.sites.blocks),
        task=request.task.name,
        task_facts=deepcopy(request.task.facts),
        given=[describe(patch, brief=True) for patch in request.given],
        only_correct=request.task.only_correct,
        align=request.task.align,
        direction=request.direction,
        method=request.method,
        steps=request.interpolation_steps,
        seed=int(request.seed),
        draws=runner.corrupter.draws,
        examples_drawn=len(examples) + len(dropped),
        examples_kept=len(examples),
        kept=[example.index for example in examples],
        copies=_copies(runner, examples),
        mirrors=_mirrors(examples),
        dropped={why: sorted(i for i in dropped if dropped[i] == why) for why in sorted(set(dropped.values()))},
        dropped_meta=meta_columns([by_index.get(index) for index in sorted(dropped)]),
        merged_alternatives=runner.encoded.merged_alternatives,
        sample=recording.of_sample(examples[0]),
        example_facts=recording.of_examples(examples, runner.patching),
        unequal_pairs=sum(not example.has_equal_lengths for example in runner.patching.not_lined_up),
    )


def _computation(request: Request, opened: Runner, runner: Runner) -> Info:
    return Info(
        engine=request.engine,
        tier=runner.engine.tier.name,
        audits_failed=dict(runner.dropped_tiers),
        rounding_error=max(runner.ranks.gather(runner.audit.error)),
        precision=runner.engine.arithmetic.name,
        model_precision=opened.engine.arithmetic.name,
        processes=runner.ranks.size,
    )


def _copies(runner: Runner, examples: Sequence[Encoded]) -> list[list[int]]:
    """The index of each example that repeats an earlier one, with that one's. The values that it is given count too."""
    tables = [table for table in runner.tables if isinstance(table, TensorTable | StoredFrom)]
    firsts: dict[object, int] = {}
    copies = []
    for example in examples:
        counterfactual = example.counterfactual if runner.patching.reads_counterfactuals else None
        content = (example.tokens, counterfactual, example.answers, example.foils, frozenset(example.spans.items()))
        original = firsts.setdefault((content, *(table.of_example(example) for table in tables)), example.index)
        if original != example.index:
            copies.append([example.index, original])
    return copies


def _mirrors(examples: Sequence[Encoded]) -> list[list[int]]:
    """Whatever the corruption, so that results on one task have the same samples, and can be paired."""
    firsts: dict[object, int] = {}
    mirrors = []
    for example in examples:
        if (original := firsts.get((example.counterfactual, example.tokens))) is not None:
            mirrors.append([example.index, original])
        else:
            firsts.setdefault((example.tokens, example.counterfactual), example.index)
    return mirrors


def _shifted(job: Job, corruption: int, examples: Sequence[Encoded]) -> list[int]:
    """The examples in which a patched token index holds another word in the counterfactual."""
    patching = job.runner.patching
    is_noise = type(list(job.request.corruptions.values())[corruption]) is GaussianNoise
    if job.request.task.align or is_noise or not patching.reads_counterfactuals:
        return []
    uses = [use for use in patching.uses if use.corruption == corruption and use.source == OTHER_RUN]
    wheres = {where for use in uses for where in use.wheres}
    copies_patterns = any(tap.site == "pattern" for use in uses if not use.keys for tap in use.taps)

    def is_mispaired(example: Encoded, where: Where) -> bool:
        named = named_positions(example, where)
        if copies_patterns or where.side or "all" in named:  # a pattern has a column for every token
            return True
        return any(map(example.splits_shift, filter(is_integer, named)))

    shifted = (example for example in examples if example.shifted)
    return [example.index for example in shifted if any(is_mispaired(example, where) for where in wheres)]


def meta_columns(examples: Sequence[Encoded | None]) -> dict[str, list[Label | None]]:
    rows = [(example and example.example.meta) or {} for example in examples]
    columns = dict.fromkeys(chain.from_iterable(rows))
    return {column: [cast(Label | None, row.get(column)) for row in rows] for column in columns}


def _token_ticks(axes: Axes, examples: Sequence[Encoded]) -> dict[str, list[str]]:
    """Name each token index on a position axis by its token, or by its span where the prompts differ."""
    if "position" not in axes.coords:
        return {}

    def tick(at: Label) -> str:
        if not is_integer(at) or any(not -len(own.tokens) <= at < len(own.tokens) for own in examples):
            return str(at)
        sample = visible(examples[0].speller.spelled(examples[0].tokens)[at]).strip() or "␣"
        if len({example.tokens[at] for example in examples}) == 1:
            return f"{at}: {sample}"
        spans = Counter(name for own in examples for name, span in own.spans.items() if at % len(own.tokens) in span)
        shared = [name for name, count in spans.items() if count == len(examples)]
        return f"{at}: [{min(shared, key=lambda name: name == 'key')}]" if shared else f"{at}: {sample}, …"

    return {"position": [tick(at) for at in axes.coords["position"]]}
