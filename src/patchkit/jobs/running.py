"""Running a request: its stages in turn, on the fastest tier that passes the audit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from patchkit.errors import PatchkitError, UnfitError
from patchkit.jobs.assembly import Results, assemble, with_verification
from patchkit.jobs.checkpoint import Checkpoint, checked_folder
from patchkit.jobs.identity import identify, mismatches
from patchkit.jobs.job import Job, prepared
from patchkit.jobs.request import Request
from patchkit.jobs.selection import Selection, select
from patchkit.jobs.stage import Finding, Stage, Start
from patchkit.jobs.studies import MakeStudy
from patchkit.results.verification import cells_to_verify
from patchkit.runtime.engine import Engine


def run(request: Request, make_study: MakeStudy) -> Results:
    """A result for each corruption and metric."""
    folder = None if request.checkpoint is None else checked_folder(request.checkpoint)
    with prepared(request, make_study) as job:
        ranks = job.ranks
        identity = identify(job) if folder or ranks.size > 1 else {}
        if found := mismatches(ranks.gather(identity)[0], identity):
            raise PatchkitError(f"This rank and rank 0 differ in {'; '.join(found)}. Make the same call on all.")
        checkpoint = Checkpoint(folder, job, identity) if folder else None
        with _noting_state(checkpoint):
            return _Run(job, checkpoint).results()


@contextmanager
def _noting_state(checkpoint: Checkpoint | None) -> Iterator[None]:
    """A function that fails may change a variable as it does so. A refusal leaves the folder as it is."""
    try:
        yield
    except PatchkitError:
        checkpoint = None
        raise
    finally:
        if checkpoint:
            with suppress(PatchkitError, RuntimeError):  # a full disk or a broken device must not hide the outcome
                checkpoint.keep_state()


@dataclass
class _Run:
    job: Job
    checkpoint: Checkpoint | None
    failed: dict[str, str] = field(default_factory=dict)  # the tiers that are not used, each with its reason

    def results(self) -> Results:
        job, ranks, checkpoint = self.job, self.job.ranks, self.checkpoint
        self._saved_selection()  # which refuses another sweep's folder
        for saved in ranks.gather(checkpoint.failed_tiers() if checkpoint else {}):
            self.failed |= saved
        retried = set()
        while True:  # the last tier is the plain one, which cannot be unfit
            tier = next(tier for tier in job.tiers if tier.name not in self.failed)
            try:
                return self._attempt(job.with_tables(job.engine.on(tier)))
            except UnfitError as error:
                was_raised = any(ranks.gather(error.__cause__ is not None))  # by the model, and not by the audit
                if checkpoint and was_raised and tier not in retried:
                    retried.add(tier)  # an exception that does not recur should not cost the tier's saved work
                    continue
                self.failed[tier.name] = str(error)
                if checkpoint and not was_raised:
                    checkpoint.keep_failure(tier.name, str(error))

    def _saved_selection(self) -> Selection | None:
        saved = self.job.ranks.gather(self.checkpoint.resume() if self.checkpoint else None)
        return next((Selection.loaded(selection) for selection in saved if selection), None)

    def _finish(self, stage: Stage, start: Start) -> Finding:
        """Only a lower tier's success shows that an exception was a tier's fault."""
        finding = stage.finish(start, list(self.failed))
        if self.checkpoint:
            for tier, reason in self.failed.items():
                self.checkpoint.keep_failure(tier, reason)
        return finding

    def _attempt(self, engine: Engine) -> Results:
        job, request, study = self.job, self.job.request, self.job.study
        saved = self._saved_selection()
        selection = saved or select(job, engine)
        cells = study.axes.order if study.estimate is None else np.arange(study.axes.size)
        stage = Stage(job, self.checkpoint, study.estimate or study.exact, cells)
        start = stage.begin(engine, selection.kept(job))
        if start.decision.float32 and request.task.only_correct and not saved:  # the filter's rounding counts too
            selection = select(job, start.loop.engine)
            start = stage.begin(start.loop.engine, selection.kept(job), start.decision)
        if self.checkpoint:
            self.checkpoint.begin(selection.saved())
        finding = self._finish(stage, start)
        results = assemble(job, selection, finding, processes=job.ranks.size, audits_failed=self.failed)
        if not request.verify:
            return results
        chosen = {key: cells_to_verify(result, request.verify, request.seed) for key, result in results.items()}
        is_chosen = np.isin(study.axes.order, np.concatenate([part for pair in chosen.values() for part in pair]))
        stage = Stage(job, self.checkpoint, study.exact, study.axes.order[is_chosen])
        # It decides anew, since single cells can be too small for an arithmetic that served their estimates.
        start = stage.begin(start.loop.engine, start.loop.cases)
        return with_verification(job, results, self._finish(stage, start), chosen)
