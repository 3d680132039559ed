"""Running a request: its stages in turn, on the fastest tier that passes the audit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.jobs.assembly import Results, assemble, with_verification
from patchkit.jobs.checkpoint import Checkpoint
from patchkit.jobs.identity import Identity, identify, mismatches
from patchkit.jobs.job import Job, prepared
from patchkit.jobs.request import Request
from patchkit.jobs.selection import Selection, select
from patchkit.jobs.stage import Stage
from patchkit.jobs.studies import DrawUp
from patchkit.results.verification import cells_to_verify
from patchkit.runtime.engine import Engine
from patchkit.runtime.tiers import UnfitError


def run(request: Request, draw_up: DrawUp) -> Results:
    """A result for each corruption and metric."""
    checkpoint = None if request.checkpoint is None else Checkpoint(request.checkpoint)
    with prepared(request, draw_up) as job:
        return _Run(job, checkpoint).results()


@dataclass
class _Run:
    job: Job
    checkpoint: Checkpoint | None

    @cached_property
    def _identity(self) -> Identity:
        return identify(self.job)

    def results(self) -> Results:
        job, ranks, checkpoint = self.job, self.job.ranks, self.checkpoint
        if ranks.size > 1 and (found := mismatches(ranks.gather(self._identity)[0], self._identity)):
            raise PatchkitError(f"This rank and rank 0 differ in {'; '.join(found)}. Make the same call on all.")
        saved = checkpoint.failed_tiers() if self._saved_selection() and checkpoint else {}
        failed = {tier: reason for own in ranks.gather(saved) for tier, reason in own.items()}
        while True:  # the last tier is the plain one, which cannot be unfit
            tier = next(tier for tier in job.tiers if tier.name not in failed)
            try:
                return self._attempt(job.with_tables(job.engine.on(tier)), failed)
            except UnfitError as error:
                failed[tier.name] = str(error)
                if checkpoint:
                    checkpoint.keep_failure(tier.name, str(error))

    def _saved_selection(self) -> Selection | None:
        saved = self.job.ranks.gather(self.checkpoint.resume(self._identity) if self.checkpoint else None)
        return next((Selection.loaded(selection) for selection in saved if selection), None)

    def _attempt(self, engine: Engine, failed: dict[str, str]) -> Results:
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
            self.checkpoint.begin(self._identity, selection.saved())
        results = assemble(job, selection, stage.finish(start), processes=job.ranks.size, audits_failed=failed)
        if not request.verify:
            return results
        chosen = {key: cells_to_verify(result, request.verify, request.seed) for key, result in results.items()}
        is_chosen = np.isin(study.axes.order, np.concatenate([part for pair in chosen.values() for part in pair]))
        stage = Stage(job, self.checkpoint, study.exact, study.axes.order[is_chosen])
        # It decides anew, since single cells can be too small for an arithmetic that served their estimates.
        return with_verification(job, results, stage.finish(stage.begin(start.loop.engine, start.loop.cases)), chosen)
