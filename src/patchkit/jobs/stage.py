"""One stage of a job, such as the estimates or their verification: resumed, shared among ranks, and saved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from patchkit.jobs.checkpoint import Checkpoint, Origin
from patchkit.jobs.job import Job
from patchkit.jobs.ledger import Decision, Ledger, Piece
from patchkit.jobs.loop import Loop
from patchkit.jobs.precision import decide, in_float32
from patchkit.jobs.resumption import check_saved_work
from patchkit.planning.ragged import Index
from patchkit.runtime.cases import Case
from patchkit.runtime.engine import Engine
from patchkit.runtime.method import Method


@dataclass(frozen=True)
class Finding:
    """A finished stage, and how it was computed."""

    ledger: Ledger
    engine: Engine
    decision: Decision
    rounding_error: float


class Start(NamedTuple):
    """A stage that has settled its arithmetic."""

    loop: Loop
    decision: Decision
    pilot: Piece | None = None  # what was measured to settle it


@dataclass(frozen=True)
class Stage:
    job: Job
    checkpoint: Checkpoint | None
    method: Method
    cells: Index

    @property
    def name(self) -> str:
        return "attribution" if self.method.is_estimate else "patching"

    def begin(self, engine: Engine, cases: Sequence[Case], decision: Decision | None = None) -> Start:
        job, pilot = self.job, None
        loop_on = partial(Loop, job, method=self.method, cases=cases, cells=self.cells, pools=job.study.pools)
        if not engine.arithmetic.is_reduced:
            return Start(loop_on(engine), decision or Decision())
        if decision is None and job.request.precision == "float32":
            decision = Decision(float32=True)
        if decision is None and self.checkpoint:
            decision = next(filter(None, job.ranks.gather(self.checkpoint.decision(self.name))), None)
        loop = loop_on(engine)
        if decision is None:
            decision, pilot = decide(loop)
        return (
            Start(loop_on(job.with_tables(in_float32(engine))), decision)
            if decision.float32
            else Start(loop, decision, pilot)
        )

    def finish(self, start: Start) -> Finding:
        (loop, decision, pilot), ranks = start, self.job.ranks
        if checkpoint := self.checkpoint:
            ranks.together(lambda: self._resume(checkpoint, start))
        if pilot is not None:
            loop.ledger.add(pilot)
        missing = loop.ledger.missing(loop.share, self.cells)
        with progress(self.job, self._title(loop, decision), missing.size, int((~missing).sum())) as advance:

            def finished(piece: Piece) -> None:
                self._save(loop, piece)
                advance(int(loop.ledger.missing(piece.examples, piece.cells).sum()))

            loop.fill(finished)
        return Finding(loop.ledger, loop.engine, decision, max(ranks.gather(loop.audit.error)))

    def _resume(self, checkpoint: Checkpoint, start: Start) -> None:
        loop, decision, pilot = start
        is_repeat = np.array([case.example.index in self.job.corrupter.repeats for case in loop.cases])
        for piece, origin in checkpoint.pieces(self.name, loop.ledger):
            # Format version 1, which has no origin, gave an example's copies one draw of noise. Those run again.
            is_usable = np.isin(piece.examples, loop.share) & ~(is_repeat[piece.examples] & (origin is None))
            loop.ledger.add(piece.of_examples(is_usable))
            loop.audit.error = max(loop.audit.error, origin.rounding_error if origin else 0)
        check_saved_work(checkpoint, loop)
        checkpoint.keep_decision(self.name, decision)
        if pilot is not None and len(pilot.examples):
            loop.audit.run()
            self._save(loop, pilot)

    def _save(self, loop: Loop, piece: Piece) -> None:
        if self.checkpoint:
            self.checkpoint.keep(self.name, piece, Origin(loop.engine.tier.name, loop.audit.error))

    def _title(self, loop: Loop, decision: Decision) -> str:
        title = self.name.capitalize()
        if decision.float32 and decision.error is not None:
            own = self.job.engine.arithmetic.name
            title += f" in float32, since {own} would be off by {decision.error:.0%} of the peak"
        return title if loop.engine.tier is self.job.tiers[0] else f"{title}, with fewer shortcuts after the audit"


@contextmanager
def progress(job: Job, title: str, total: int, initial: int = 0) -> Iterator[Callable[[int], None]]:
    from tqdm.auto import tqdm

    hidden = {} if job.request.progress and job.ranks.rank == 0 else {"disable": True}  # else TQDM_DISABLE has the say
    shown = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(desc=title, total=total, initial=initial, leave=False, bar_format=shown, **hidden) as bar:

        def advance(count: int) -> None:
            bar.update(count)
            job.ranks.stop_if_any_failed()

        yield advance
