"""The loop of a sweep: chunks of examples, pieces of the grid, and what is still to do."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from patchkit.engine.arrays import Index
from patchkit.engine.inputs import Corrupter, Inputs
from patchkit.engine.ledger import BASELINES, Ledger, Piece
from patchkit.engine.plan import Plan
from patchkit.engine.runner import Runner
from patchkit.engine.runs import Runs, chunks
from patchkit.engine.scoring import Scorer, Values
from patchkit.errors import PatchkitError
from patchkit.metrics import Metric
from patchkit.models.sites import Tap
from patchkit.tasks.encoding import Encoded

_LEAST_PIECES = 10  # under a checkpoint, so that a short run loses little too


class Method(Protocol):
    runner: Runner
    plan: Plan
    direction: str

    @property
    def taps(self) -> Collection[Tap]:
        """What the clean and corrupted runs must store."""

    def sweep(self, runs: Runs, scorer: Scorer, cells: Index, most: int) -> Iterator[tuple[Index, Values]]:
        """Values for [sample, cell], if possible for at most `most` cells at a time."""


def schedule(examples: Sequence[Encoded]) -> Index:
    """Alike examples side by side, since they share passes. Those that a metric may refuse come first."""

    def key(example: Encoded) -> tuple[int, ...]:
        change = example.spans.get("key", (0,))[0]
        return bool(example.foils), example.emitting > 0, len(example.tokens), change, example.length

    return np.array(sorted(range(len(examples)), key=lambda index: key(examples[index])))


@dataclass
class Scheduler:
    method: Method
    corrupter: Corrupter
    metrics: Mapping[str, Metric]
    examples: Sequence[Encoded]
    ledger: Ledger
    finished: Callable[[Piece], None]
    checkpointed: bool = False

    def run(self, share: Index, cells: Index) -> None:
        """Fill in the ledger for these examples and cells."""
        method, runner = self.method, self.method.runner
        row_of = {example.index: row for row, example in enumerate(self.examples)}
        pieces = _LEAST_PIECES if self.checkpointed else 1
        most_examples = max(len(share) // pieces, 1)
        most_cells = -(-len(cells) // -(-pieces // max(len(share), 1)))
        taps = method.taps

        def work() -> None:
            pending = [row for row in share if not self.ledger.done[row, cells].all()]
            inputs = (self.corrupter.inputs(self.examples[row]) for row in pending)
            for chunk in chunks(runner, inputs, method.plan, taps, most_examples):
                rows = np.array([row_of[item.example.index] for item in chunk])
                missing = cells[~self.ledger.done[np.ix_(rows, cells)].all(0)]
                self._run_chunk(Runs(runner, chunk, method.plan, taps), chunk, rows, missing, most_cells)

        runner.budget.retry(work)

    def _run_chunk(self, runs: Runs, chunk: list[Inputs], rows: Index, cells: Index, most: int) -> None:
        self._check_runs(runs)
        scorer = Scorer(runs, self.metrics, self.method.direction)
        corruptions = range(len(self.corrupter.corruptions))
        measured = scorer.baselines()
        baselines = np.zeros((len(corruptions), len(BASELINES), len(chunk)))
        baselines[:, :-1] = _mean_of_draws(runs, np.array([measured[n] for n in BASELINES[:-1]])[..., None])[..., 0]
        if self.checkpointed:
            baselines[:, -1] = [[inputs.signature(number) for inputs in chunk] for number in corruptions]
        for part, values in self.method.sweep(runs, scorer, cells, most):
            self._check_values(runs, part, values)
            piece = Piece(rows, part, _mean_of_draws(runs, values), baselines, np.array([*scorer.is_ratio.values()]))
            self.finished(piece)
            self.ledger.add(piece)

    def _check_runs(self, runs: Runs) -> None:
        finite = runs.hidden.values.isfinite().flatten(1).all(1).cpu().numpy()
        if not finite.all():
            run = finite.argmin()
            raise PatchkitError(
                f"{runs.examples[runs.run_example[run]].name}: the model gives NaN or infinity in the "
                f"{'clean' if run < len(runs.examples) else 'corrupted'} run, in {runs.hidden.values.dtype}. "
                "Load it in float32 or bfloat16, or weaken the corruption."
            )

    def _check_values(self, runs: Runs, cells: Index, values: Values) -> None:
        if not np.isfinite(values).all():
            metric, _, sample, cell = np.argwhere(~np.isfinite(values))[0]
            raise PatchkitError(
                f"{runs.examples[runs.sample_example[sample]].name}: the metric {list(self.metrics)[metric]} is "
                f"NaN or infinite at {self.method.plan.name(cells[cell])}. If it divides by something near "
                "zero, return Ratio(numerator, denominator); if the model overflows, load it in float32."
            )


def _mean_of_draws(runs: Runs, values: np.ndarray) -> np.ndarray:
    """From [..., sample, cell] to [corruption, ..., example, cell]. Samples lie by example, then corruption."""
    corruption = np.array([sample.corruption for sample in runs.samples])
    weighted = values * np.array([sample.weight for sample in runs.samples])[:, None]
    firsts = np.flatnonzero(np.diff(runs.sample_example, prepend=-1) | np.diff(corruption, prepend=-1))
    means = np.add.reduceat(weighted, firsts, axis=-2)
    return np.moveaxis(means.reshape(*values.shape[:-2], len(runs.examples), -1, values.shape[-1]), -2, 0)
