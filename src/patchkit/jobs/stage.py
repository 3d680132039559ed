"""One stage of a job, such as the estimates or their verification: resumed, shared among ranks, and saved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from patchkit.jobs.checkpoint import Checkpoint
from patchkit.jobs.job import Job
from patchkit.jobs.ledger import Decision, Ledger, Piece
from patchkit.jobs.loop import Loop
from patchkit.jobs.precision import decide, in_float32
from patchkit.jobs.resumption import resume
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

    def finish(self, start: Start, failed_tiers: Sequence[str]) -> Finding:
        (loop, decision, pilot), ranks = start, self.job.ranks
        if checkpoint := self.checkpoint:
            ranks.together(lambda: self._resume(checkpoint, start, failed_tiers))
        if pilot is not None:
            loop.ledger.add(pilot)
        missing = loop.ledger.missing(loop.share, self.cells)
        with progress(self.job, self._title(loop, decision), missing.size, int((~missing).sum())) as advance:

            def finished(piece: Piece) -> None:
                self._save(loop, piece)
                advance(int(loop.ledger.missing(piece.examples, piece.cells).sum()))

            loop.fill(finished)
        return Finding(loop.ledger, loop.engine, decision, max(ranks.gather(loop.audit.error)))

    def _resume(self, checkpoint: Checkpoint, start: Start, failed_tiers: Sequence[str]) -> None:
        loop, decision, pilot = start
        saved = partial(checkpoint.pieces, self.name, loop.ledger, loop.cases, failed_tiers)
        unsaved = resume(checkpoint, loop, saved, partial(progress, self.job, "Checking saved work"))
        checkpoint.keep_decision(self.name, decision)
        if pilot is not None and len(pilot.examples):
            unsaved.append(pilot)
        if unsaved:
            loop.audit.run()
            for piece in unsaved:
                self._save(loop, piece)

    def _save(self, loop: Loop, piece: Piece) -> None:
        if self.checkpoint:
            self.checkpoint.keep(self.name, piece, loop.engine.tier.name, loop.audit.error)

    def _title(self, loop: Loop, decision: Decision) -> str:
        title = self.name.capitalize()
        if decision.float32 and decision.error is not None:
            own = self.job.engine.arithmetic.name
            title += f" in float32, since {own} could be off by {decision.error:.0%} of the peak"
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
