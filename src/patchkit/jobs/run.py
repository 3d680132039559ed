"""A whole sweep, from top to bottom.

A job has one stage, or two if estimates are verified. A stage takes its examples in chunks that fit in memory. For each
chunk it runs the clean and corrupted prompts once, and then the cells, a step at a time. The audit reruns a few of
those as whole prompts. If it finds another number it raises `UnfitError`, and the sweep starts again one tier down.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from patchkit.jobs.assembly import Results, assemble, with_verification
from patchkit.jobs.checkpoint import Checkpoint, shared_work
from patchkit.jobs.precision import in_fit_precision
from patchkit.jobs.preparing import opened, with_patches
from patchkit.jobs.request import Request
from patchkit.jobs.resumption import resume
from patchkit.jobs.same_call import check_same_arguments
from patchkit.jobs.selection import select
from patchkit.jobs.stage import Piece, Stage
from patchkit.jobs.studies import Job, MakeStudy
from patchkit.jobs.text_sweep import sweep_texts
from patchkit.planning.ragged import Index
from patchkit.results.comparison import Comparison
from patchkit.results.verification import cells_to_verify
from patchkit.runtime.cases import Case
from patchkit.runtime.method import Method
from patchkit.runtime.runner import Runner
from patchkit.runtime.scoring import Scorer

_EARLY_SHARE = 1 / 8  # if the first step is less of the work than this, it is audited at once
_LEAST_PIECES = 10  # under a checkpoint, so that a short run loses little too


def run(request: Request, make_study: MakeStudy) -> Comparison:
    """A result for each corruption and metric."""
    results = Results()
    for own in request.by_decoding():
        results |= _run(own, make_study)
    in_order = {labels: results[labels] for labels in product(request.corruptions, request.metrics)}
    return Comparison(in_order, parts=request.parts)


def _run(request: Request, make_study: MakeStudy) -> Results:
    with opened(request, new_tokens=request.decoding.new_tokens if request.decoding else 0) as runner:
        study = make_study(request, runner)
        check_same_arguments(study.info)
        job = Job(request, with_patches(runner, study.cells, study.sites), study)
        is_shared = request.checkpoint is not None or runner.ranks.size > 1
        with shared_work(job) if is_shared else nullcontext() as checkpoint:
            sweep = partial(sweep_texts if request.decoding else _sweep, job, checkpoint)
            return job.runner.on_fastest_tier(sweep, checkpoint.should_drop if checkpoint else None)


def _sweep(job: Job, checkpoint: Checkpoint | None, runner: Runner) -> Results:
    study = job.study
    saved = checkpoint.selection() if checkpoint else None
    selection = saved or select(runner)
    cells = study.axes.order if study.estimate is None else np.arange(study.axes.size)
    stage = _begin(job, checkpoint, runner, study.estimate or study.exact, selection.kept(runner), cells)
    if stage.decision.float32 and runner.task.only_correct and not saved:  # the filter's rounding counts too
        selection = select(stage.runner.with_own_audit())
        stage = replace(stage, cases=selection.kept(runner))
    if checkpoint:
        checkpoint.begin(selection)
    _finish(stage, checkpoint)
    results = assemble(stage, selection)
    if not job.request.verify:
        return results

    chosen = {key: cells_to_verify(result, job.request.verify, job.request.seed) for key, result in results.items()}
    is_chosen = np.isin(study.axes.order, np.concatenate([part for pair in chosen.values() for part in pair]))
    # Its precision is decided anew, since single cells can be too small for an arithmetic that served their estimates.
    exact = _begin(job, checkpoint, stage.runner, study.exact, stage.cases, study.axes.order[is_chosen])
    _finish(exact, checkpoint)
    return with_verification(results, exact, chosen)


def _begin(
    job: Job, checkpoint: Checkpoint | None, runner: Runner, method: Method, cases: Sequence[Case], cells: Index
) -> Stage:
    """A stage, in the arithmetic that it needs."""
    runner = runner.auditing(method, job.request.metrics)
    stage = Stage(job, runner, method, cases, cells, is_saved=checkpoint is not None, pools=job.study.pools)
    if not runner.engine.arithmetic.is_reduced:
        return stage
    return in_fit_precision(stage, checkpoint.decision(stage.name) if checkpoint else None, measure)


def _finish(stage: Stage, checkpoint: Checkpoint | None) -> None:
    """Take up what is saved or was measured for the precision, and measure the rest."""
    if checkpoint:
        resume(checkpoint, stage, measure)
    ledger = stage.ledger
    if stage.pilot is not None:
        ledger.add(stage.pilot)
    missing = ledger.missing(stage.share, stage.cells)
    with stage.runner.progress(stage.title, missing.size, int((~missing).sum())) as advance:

        def finished(piece: Piece) -> None:
            if checkpoint:
                checkpoint.keep(stage, piece)
            advance(int(ledger.missing(piece.examples, piece.cells).sum()))

        measure(stage, finished, audited=True)
    if checkpoint:
        checkpoint.keep_dropped_tiers()


def measure(stage: Stage, finished: Callable[[Piece], object] = id, *, audited: bool) -> None:
    """Fill the stage's ledger. Each process measures what is missing of its share, and gets the others'."""
    runner = stage.runner
    with runner.ranks.together():
        while True:  # until it fits in memory
            with runner.engine.budget.halved_if_memory_runs_out():
                _measure_share(stage, finished, audited)
                break
    if runner.ranks.size > 1:
        stage.ledger.unite(runner.ranks.gather(stage.ledger.part(stage.share)))


def _measure_share(stage: Stage, finished: Callable[[Piece], object], audited: bool) -> None:
    runner = stage.runner
    audit = runner.audit
    method = stage.method
    ledger = stage.ledger
    axes = stage.job.study.axes

    pieces = _LEAST_PIECES if stage.is_saved else 1
    most_examples = max(len(stage.share) // pieces, 1)
    most_cells = math.ceil(len(stage.cells) / math.ceil(pieces / max(len(stage.share), 1)))
    missing = ledger.missing(stage.share, stage.cells)
    left = total = int(missing.sum())
    pending = [stage.cases[row] for row in stage.share[missing.any(1)]]
    needs = method.needs(runner.engine, stage.cells)

    for cases in runner.corrupted_chunks(pending, needs, most_examples):
        chunk = runner.run(cases, needs)
        scorer = Scorer(chunk, stage.job.request.metrics, stage.metric_needs, method.stand_ins(chunk))
        stage.metric_needs = scorer.metric_needs
        audit.check_baselines(scorer)
        audit.check_hooks(chunk, len(stage.cells))
        blank = stage.blank_piece(scorer)

        for cells in method.steps(chunk, stage.missing_cells(blank.examples), most_cells):
            measured = method.measure(scorer, cells)
            audit.offer(scorer, axes, cells, measured)
            audit.check_finite(chunk, axes, cells, measured.values)
            piece = blank._replace(cells=cells, values=chunk.mean_of_draws(measured.values))
            del measured

            new = int(ledger.missing(piece.examples, cells).sum())
            is_early = left == total and new < _EARLY_SHARE * total
            if audited and (is_early or new == left):  # the last piece is finished only after the audit
                audit.run()
            finished(piece)
            ledger.add(piece)
            left -= new
        del chunk, scorer  # so that two chunks are never in memory together
    if audited:
        audit.run()  # of what was measured before, if nothing was left
