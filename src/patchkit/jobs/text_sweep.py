"""A sweep whose metrics judge text: write, judge each batch as it is finished, and subtract the mean scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, cast, get_args

import numpy as np

from patchkit.facts import CLEAN, CORRUPTED, Ending, GenerationFacts, Info
from patchkit.jobs import text_checkpoint
from patchkit.jobs.assembly import Measured, Results, results_of
from patchkit.jobs.checkpoint import Checkpoint
from patchkit.jobs.judging import Judge, JudgeError
from patchkit.jobs.selection import select
from patchkit.jobs.stage import Decision
from patchkit.jobs.studies import Job
from patchkit.jobs.text_checkpoint import keep_texts, saved_texts
from patchkit.jobs.text_precision import decide
from patchkit.methods.generation.generator import Generator, TextKey, Texts, longest_first
from patchkit.results.texts import JudgedTexts
from patchkit.runtime.cases import Case
from patchkit.runtime.runner import Runner
from patchkit.text_score import TextScore

if TYPE_CHECKING:
    from pandas import DataFrame


def sweep_texts(job: Job, checkpoint: Checkpoint | None, runner: Runner) -> Results:
    request = job.request
    assert request.decoding is not None
    saved = checkpoint.selection() if checkpoint else None
    selection = saved or select(runner)
    cells = [CLEAN, CORRUPTED, *job.study.axes.order.tolist()]
    generator = Generator(runner.with_own_audit(), request.decoding, job.study.exact)

    decision = _decision(job, checkpoint, generator, selection.kept(runner), cells)
    if decision.float32:
        generator = replace(generator, runner=runner.in_float32().with_tables_filled())
        if runner.task.only_correct and not saved:  # the filter's rounding counts too
            selection = select(generator.runner.with_own_audit())
    if checkpoint:
        checkpoint.begin(selection)
        checkpoint.keep_decision(text_checkpoint.NAME, decision)

    cases = selection.kept(runner)
    examples = {case.example.index: case.example for case in cases}
    judges = {label: Judge(cast(TextScore, metric), examples) for label, metric in request.metrics.items()}
    texts = Texts()
    try:
        with runner.ranks.together():
            _write_and_judge(checkpoint, generator, cases, cells, judges, texts)
    except JudgeError as error:
        error.texts = _unfinished_table(job, generator, cases, texts, judges)
        raise
    for their_texts, their_scores in runner.ranks.gather((texts, [judge.scores for judge in judges.values()])):
        texts |= their_texts
        for judge, scores in zip(judges.values(), their_scores, strict=True):
            judge.scores |= scores

    def measured(corruption: int, metric: int) -> Measured:
        judged = _judged(job, generator, cases, texts, [*judges.values()][metric], corruption)
        scores = judged.mean_scores()
        effects = scores[:, :CORRUPTED] - scores[:, CORRUPTED if request.direction == "denoise" else CLEAN, None]
        return Measured(
            numerator=(0 - effects if request.direction == "noise" else effects).reshape(-1, *job.study.axes.shape),
            baselines={"clean_score": scores[:, CLEAN], "corrupted_score": scores[:, CORRUPTED]},
            info=Info(generation=_facts(generator, decision), precision_error=None),
            texts=judged,
        )

    return results_of(job, generator.runner, selection, cases, measured)


def _facts(generator: Generator, decision: Decision) -> GenerationFacts:
    decoding = generator.decoding
    return GenerationFacts(
        new_tokens=decoding.new_tokens,
        temperature=decoding.temperature,
        top_p=decoding.top_p,
        stop=list(decoding.stop),
        rounding_divergence=decision.error,
    )


def _decision(
    job: Job, checkpoint: Checkpoint | None, generator: Generator, cases: Sequence[Case], cells: Sequence[int]
) -> Decision:
    ranks = generator.runner.ranks
    if not generator.runner.engine.arithmetic.is_reduced:
        return Decision()
    if checkpoint and (saved := checkpoint.decision(text_checkpoint.NAME)):
        return saved
    with ranks.together():
        own = decide(generator, cases, cells, job.request.precision)
    return ranks.gather(own)[0]


def _write_and_judge(
    checkpoint: Checkpoint | None,
    generator: Generator,
    cases: Sequence[Case],
    cells: Sequence[int],
    judges: Mapping[str, Judge],
    texts: Texts,
) -> None:
    """This process's share."""
    runner = generator.runner
    share = runner.ranks.share(longest_first(cases))

    def judge_all(new: Texts) -> None:
        for judge in judges.values():
            judge.score((key.example, own.text) for key, own in new.items())

    def finished(new: Texts) -> None:
        if checkpoint:
            keep_texts(checkpoint, generator, new)
        judge_all(new)

    if checkpoint:
        texts |= saved_texts(checkpoint, generator, share)
        judge_all(texts)
    new_tokens = generator.decoding.new_tokens
    total = len(share) * len(cells) * sum(generator.draws)
    with runner.progress("Writing", total * new_tokens, len(texts) * new_tokens) as advance:
        generator.fill(texts, share, cells, finished, advance)
    if checkpoint:
        checkpoint.keep_dropped_tiers()


def _judged(
    job: Job, generator: Generator, cases: Sequence[Case], texts: Texts, judge: Judge, corruption: int
) -> JudgedTexts:
    columns = [*range(job.study.axes.size), CORRUPTED, CLEAN]  # so that the last two are found by those numbers
    has_corrupted_run = job.request.conditions[corruption].has_other_run
    shape = len(cases), len(columns), generator.draws[corruption]
    number_of: dict[tuple[int, str, Ending], int] = {}
    numbers = []
    for case, cell, draw in product(cases, columns, range(shape[2])):
        own = texts.get(TextKey(case.example.index, corruption, draw, cell))
        if own is None or (cell == CORRUPTED and not has_corrupted_run):
            numbers.append(JudgedTexts.ABSENT)
        else:
            numbers.append(number_of.setdefault((case.example.index, own.text, own.ending), len(number_of)))
    return JudgedTexts(
        number=np.reshape(numbers, shape),
        text=[text for _, text, _ in number_of],
        ending=np.array([get_args(Ending).index(ending) for *_, ending in number_of], dtype=np.int8),
        score=np.array([judge.scores.get((index, text), np.nan) for index, text, _ in number_of]),
    )


def _unfinished_table(
    job: Job, generator: Generator, cases: Sequence[Case], texts: Texts, judges: Mapping[str, Judge]
) -> "DataFrame":
    from patchkit.results.text_table import stacked

    indices = [case.example.index for case in cases]
    prompts = [case.example.prompt for case in cases]
    tables = {
        (corruption, metric): _judged(job, generator, cases, texts, judge, number).table(
            indices, prompts, job.study.axes.coords
        )
        for (number, corruption), (metric, judge) in product(enumerate(job.request.corruptions), judges.items())
    }
    return stacked(tables, ["corruption", "metric"])
