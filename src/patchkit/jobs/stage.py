"""One stage of a job, such as the estimates or their verification: resumed, shared among ranks, and saved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from patchkit.jobs.checkpoint import Checkpoint, Origin
from patchkit.jobs.job import Job
from patchkit.jobs.ledger import Decision, Ledger, Piece
from patchkit.jobs.loop import Loop, schedule
from patchkit.jobs.precision import decide, in_float32, pilot_sample
from patchkit.jobs.ranks import Ranks
from patchkit.jobs.resumption import check_saved_work
from patchkit.planning.ragged import Index
from patchkit.runtime.chunk import Case
from patchkit.runtime.engine import Engine


@dataclass(frozen=True)
class Finding:
    """A finished stage, and how it was computed."""

    ledger: Ledger
    engine: Engine
    decision: Decision
    rounding_error: float


@dataclass(frozen=True)
class Stage:
    job: Job
    ranks: Ranks
    checkpoint: Checkpoint | None
    name: str  # "patching" or "attribution"
    cells: Index

    def begin(self, engine: Engine, cases: Sequence[Case], decision: Decision | None = None) -> tuple[Loop, Decision]:
        """A loop in the arithmetic that the stage will use. Deciding that may already have filled in some cells."""
        loop = Loop(self.job, engine, self.job.method(self.name), cases)
        if not engine.arithmetic.is_reduced:
            return loop, Decision()
        if decision is None and self.checkpoint:
            decision = next(filter(None, self.ranks.gather(self.checkpoint.decision(self.name))), None)
        if decision is None and self.job.request.precision == "float32":
            decision = Decision(float32=True)
        decision = decision or decide(loop, *pilot_sample(loop, self.cells), self.ranks)
        return (Loop(self.job, in_float32(engine), loop.method, cases) if decision.float32 else loop), decision

    def finish(self, loop: Loop, decision: Decision) -> Finding:
        ledger, checkpoint, rows = loop.ledger, self.checkpoint, schedule(loop.cases)
        share = self.ranks.share(rows)
        if checkpoint:
            self.ranks.together(lambda: self._resume(checkpoint, loop, decision, share))
        done = ledger.done[np.ix_(share, self.cells)]
        with progress(self.job, self.ranks, self._title(loop, decision), done.size, int(done.sum())) as advance:

            def finished(piece: Piece) -> None:
                self._save(loop, piece)
                advance(int((~ledger.done[np.ix_(piece.examples, piece.cells)]).sum()))

            loop.fill_among(self.ranks, rows, self.cells, finished)
        return Finding(ledger, loop.engine, decision, max(self.ranks.gather(loop.audit.error)))

    def _resume(self, checkpoint: Checkpoint, loop: Loop, decision: Decision, share: Index) -> None:
        ledger = loop.ledger
        pilot = ledger.piece(np.flatnonzero(ledger.done.any(1)), np.flatnonzero(ledger.done.any(0)))
        ledger.done[:] = False
        repeats = [row for row, case in enumerate(loop.cases) if case.example.index in self.job.corrupter.repeats]
        for piece, origin in checkpoint.pieces(self.name, ledger):
            if origin is None:  # format version 1 gave an example's copies one draw of noise, so those run again
                piece = piece.of_examples(~np.isin(piece.examples, repeats))
            ledger.add(piece)
            loop.audit.error = max(loop.audit.error, origin.rounding_error if origin else 0)
        check_saved_work(checkpoint, loop, share)
        checkpoint.keep_decision(self.name, decision)
        if len(pilot.examples):
            loop.audit.run()
            ledger.add(pilot)
            if self.ranks.rank == 0:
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
def progress(job: Job, ranks: Ranks, title: str, total: int, initial: int = 0) -> Iterator[Callable[[int], None]]:
    from tqdm.auto import tqdm

    hidden = {} if job.request.progress and ranks.rank == 0 else {"disable": True}  # else TQDM_DISABLE has the say
    shown = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(desc=title, total=total, initial=initial, leave=False, bar_format=shown, **hidden) as bar:

        def advance(count: int) -> None:
            bar.update(count)
            ranks.stop_if_any_failed()

        yield advance
