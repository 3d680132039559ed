"""Running a request: its stages in turn, on the fastest tier that passes the audit."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.jobs.assembly import Results, assemble, with_verification
from patchkit.jobs.checkpoint import Checkpoint
from patchkit.jobs.identity import Identity, identify, mismatches
from patchkit.jobs.job import Job, prepare
from patchkit.jobs.ranks import Ranks, joined
from patchkit.jobs.request import Request
from patchkit.jobs.selection import Selection, select
from patchkit.jobs.stage import Stage
from patchkit.models.borrowing import borrowed
from patchkit.models.loading import language_model
from patchkit.results.verification import cells_to_verify
from patchkit.runtime.engine import Engine
from patchkit.runtime.tiers import UnfitError


def run(request: Request) -> Results:
    """A result for each corruption and metric."""
    model = language_model(request.model)
    with joined(request.distributed) as ranks, borrowed(model), ExitStack() as stack:
        checkpoint = None if request.checkpoint is None else Checkpoint(request.checkpoint)
        return _Run(prepare(request, model, stack), ranks, checkpoint).results()


@dataclass
class _Run:
    job: Job
    ranks: Ranks
    checkpoint: Checkpoint | None

    @cached_property
    def _identity(self) -> Identity:
        return identify(self.job)

    def results(self) -> Results:
        job, ranks, checkpoint = self.job, self.ranks, self.checkpoint
        if ranks.size > 1 and (found := mismatches(ranks.gather(self._identity)[0], self._identity)):
            raise PatchkitError(f"This rank and rank 0 differ in {'; '.join(found)}. Make the same call on all.")
        saved = checkpoint.failed_tiers() if self._saved_selection() and checkpoint else {}
        failed = {tier: reason for own in ranks.gather(saved) for tier, reason in own.items()}
        while True:  # the last tier is the plain one, which cannot be unfit
            tier = next(tier for tier in job.tiers if tier.name not in failed)
            try:
                return self._attempt(job.engine_on(tier), failed)
            except UnfitError as error:
                failed[tier.name] = str(error)
                if checkpoint:
                    checkpoint.keep_failure(tier.name, str(error))

    def _saved_selection(self) -> Selection | None:
        saved = self.ranks.gather(self.checkpoint.resume(self._identity) if self.checkpoint else None)
        return next((Selection.loaded(selection) for selection in saved if selection), None)

    def _attempt(self, engine: Engine, failed: dict[str, str]) -> Results:
        job, request, ranks = self.job, self.job.request, self.ranks
        saved = self._saved_selection()
        selection = saved or select(job, engine, ranks)
        stage = Stage(
            job, ranks, self.checkpoint, "patching" if request.method == "exact" else "attribution", job.cells.order
        )
        loop, decision = stage.begin(engine, selection.kept(job))
        if decision.float32 and request.task.only_correct and not saved:  # the filter's rounding counts too
            selection = select(job, loop.engine, ranks)
            loop, _ = stage.begin(engine, selection.kept(job), decision)
        if self.checkpoint:
            self.checkpoint.begin(self._identity, selection.saved())
        results = assemble(job, selection, stage.finish(loop, decision), processes=ranks.size, audits_failed=failed)
        if not request.verify:
            return results
        chosen = {key: cells_to_verify(result, request.verify, request.seed) for key, result in results.items()}
        is_chosen = np.isin(job.cells.order, np.concatenate([part for pair in chosen.values() for part in pair]))
        stage = Stage(job, ranks, self.checkpoint, "patching", job.cells.order[is_chosen])
        # Single cells can be too small for an arithmetic that served their estimates.
        exact = stage.finish(*stage.begin(engine, loop.cases, decision if decision.float32 else None))
        return with_verification(job, results, exact, np.sort(stage.cells), chosen)
