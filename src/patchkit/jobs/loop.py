"""The loop of a sweep: chunks of examples, steps of cells, and the audit between them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.jobs.job import Job
from patchkit.jobs.ledger import BASELINES, Ledger, Piece
from patchkit.planning.ragged import Index, runs_of
from patchkit.runtime.audit import Audit
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Chunk, run_chunk
from patchkit.runtime.chunking import chunks
from patchkit.runtime.engine import PLAIN, Engine
from patchkit.runtime.method import Method
from patchkit.runtime.scoring import MetricNeeds, MetricValues, Scorer

_LEAST_PIECES = 10  # under a checkpoint, so that a short run loses little too
_EARLY_SHARE = 1 / 8  # if the first step is less of the work than this, it is audited at once


def schedule(cases: Sequence[Case]) -> Index:
    """Alike examples side by side, since they share passes. First come those that a metric or memory may refuse."""

    def key(row: int) -> tuple[object, ...]:
        case = cases[row]
        return bool(case.foils), len(case.answers) == 1, -len(case.example.tokens), case.example.tokens

    return np.array(sorted(range(len(cases)), key=key))


class Loop:
    """Fills a ledger of some cases and cells, by one method on one engine."""

    def __init__(
        self, job: Job, engine: Engine, method: Method, cases: Sequence[Case], cells: Index, pools: int | None = None
    ) -> None:
        self.job, self.engine, self.method, self.cases, self.cells = job, engine, method, cases, cells
        methods = len(job.request.corruptions), len(job.request.metrics)
        self.ledger = Ledger(methods, len(cases), cells, at_once=method.is_estimate, pools=pools)
        self.audit = Audit(engine, method, job.request.metrics)
        self.share: Index = job.ranks.share(schedule(cases))  # the rows that this process measures
        self._needs_of_metrics: MetricNeeds | None = None

    def fill(self, finished: Callable[[Piece], object] = id, *, audited: bool = True) -> None:
        """Each rank measures what is missing of its share, and gets the others'."""
        ranks = self.job.ranks

        def own_share() -> Piece | None:
            self.engine.budget.retry(lambda: self._fill(finished, audited))
            return self.ledger.part(self.share) if ranks.size > 1 else None

        if parts := [part for part in ranks.together(own_share) if part is not None]:
            self.ledger.unite(parts)

    def _fill(self, finished: Callable[[Piece], object], audited: bool) -> None:
        """The last piece is finished only after the audit."""
        rows, cells, ledger = self.share, self.cells, self.ledger
        pieces = _LEAST_PIECES if self.job.request.checkpoint else 1
        most_examples = max(len(rows) // pieces, 1)
        pieces_of_one_example = math.ceil(pieces / max(len(rows), 1))
        most_cells = math.ceil(len(cells) / pieces_of_one_example)
        needs, missing = self.method.needs(self.engine, cells), ledger.missing(rows, cells)
        row_of = {case.example.index: row for row, case in enumerate(self.cases)}
        left, is_first = int(missing.sum()), True
        pending = (self.job.corrupted(self.cases[row]) for row in rows[missing.any(1)])
        for group in chunks(self.engine, pending, needs, most_examples):
            chunk_rows = np.array([row_of[case.example.index] for case in group])
            chunk_cells = cells[np.broadcast_to(ledger.missing(chunk_rows, cells).any(0), cells.shape)]
            scorer, blank = self._begin(run_chunk(self.engine, group, needs), chunk_rows)
            for step in self.method.steps(scorer.chunk, chunk_cells, most_cells):
                piece = blank._replace(cells=step, values=self._measure(scorer, step))
                new = int(ledger.missing(chunk_rows, step).sum())
                if audited and (new == left or (is_first and new < _EARLY_SHARE * left)):
                    self.audit.run()
                finished(piece)
                ledger.add(piece)
                left, is_first = left - new, False
            del scorer  # so that two chunks are never in memory together
        if audited:
            self.audit.run()  # of what was measured before, if nothing was left

    def _begin(self, chunk: Chunk, rows: Index) -> tuple[Scorer, Piece]:
        """The chunk's scorer, and a piece with all that its steps have in common."""
        request = self.job.request
        scorer = Scorer(chunk, request.metrics, self._needs_of_metrics, self.method.reference(chunk))
        self._needs_of_metrics, measured = scorer.needs_of_metrics, scorer.baselines()
        if (broken := np.isnan(measured["clean_logprob"] + measured["corrupted_logprob"])).any():
            self.audit.explain_overflow(chunk.cases[chunk.clean_run[broken.argmax()]])
        self.audit.check_hooks(chunk, len(self.cells))
        baselines = mean_of_draws(chunk, np.array([measured[name] for name in BASELINES])[..., None])[..., 0]
        signatures = np.zeros((len(request.corruptions), len(rows)))
        if request.checkpoint:
            signatures = np.array([self.job.signatures(case) for case in chunk.cases]).T
        return scorer, Piece(rows, np.arange(0), np.zeros(0), baselines, signatures, scorer.needs_of_metrics.is_ratio)

    def _measure(self, scorer: Scorer, cells: Index) -> MetricValues:
        chunk, measured = scorer.chunk, self.method.measure(scorer, cells)
        if self.audit.is_needed:
            self.audit.spot_checks.offer(scorer, self.job.study.axes, cells, measured)
        if not np.isfinite(measured.values).all():
            metric, _, sample, cell = np.argwhere(~np.isfinite(measured.values))[0]
            self._explain_nan(chunk, sample, cells[cell])
            raise PatchkitError(
                f"{chunk.cases[chunk.clean_run[sample]].example.name}: the metric {list(scorer.metrics)[metric]} is "
                f"NaN or infinite at {self.job.study.axes.name(cells[cell])}. If it divides by something near "
                "zero, return Ratio(numerator, denominator); if the model overflows, load it in float32."
            )
        return mean_of_draws(chunk, measured.values)

    def _explain_nan(self, chunk: Chunk, sample: int, cell: int) -> None:
        """The plain engine refuses by name some patches that the others turn into NaN."""
        plain = self.engine.on(PLAIN)
        case = chunk.cases[chunk.clean_run[sample]]._replace(samples=[chunk.samples[sample]])
        alone = run_chunk(plain, [case], self.method.needs(plain, np.array([cell])))
        self.method.replay(alone, self.job.request.metrics, np.array([0]), np.array([cell]))


def mean_of_draws(chunk: Chunk, values: np.ndarray) -> np.ndarray:
    """From [..., sample, cell] to [corruption, ..., example, cell]. Samples lie by example, then corruption."""
    corruption = np.array([sample.corruption for sample in chunk.samples])
    draws = runs_of(chunk.clean_run * (corruption.max() + 1) + corruption)
    if len(draws.counts) < len(corruption):
        values = draws.reduce(np.add, values * np.array([sample.weight for sample in chunk.samples])[:, None], axis=-2)
    return np.moveaxis(values.reshape(*values.shape[:-2], len(chunk.cases), -1, values.shape[-1]), -2, 0)
