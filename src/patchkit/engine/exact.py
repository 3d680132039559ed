"""Exact patching: one row per sample and cell, each run only from where it can differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from patchkit.engine.arrays import Index, evenly, groups, take
from patchkit.engine.batches import Batch, pack
from patchkit.engine.patches import Restore, differences, restores
from patchkit.engine.plan import Plan
from patchkit.engine.runner import Pass, Runner, Stream
from patchkit.engine.runs import Gathered, KeyName, Keys, Runs
from patchkit.engine.scoring import Scorer, Values
from patchkit.models.sites import Tap

_PASSES_PER_STEP = 12  # between two reports of progress


@dataclass(frozen=True)
class Rows:
    """Patched sequences. Each reruns `base` with its cell's members taken from `source`."""

    output: Index  # the row of the result that it fills in
    cell: Index
    base: Index
    source: Index
    start: Index
    entry: Index

    def pick(self, index: Index, branch: Index | int = 0) -> "Rows":
        return Rows(
            self.output[index],
            self.cell[index],
            self.base[index] + branch,
            self.source[index] + branch,
            self.start[index],
            self.entry[index],
        )


class Exact:
    def __init__(self, runner: Runner, plan: Plan, direction: str) -> None:
        self.runner, self.plan, self.direction = runner, plan, direction
        self.forks = runner.shortcuts.forks
        self.entry = plan.entry if runner.shortcuts.first_block else plan.entry // 2 * 2
        self.entry = self.entry * runner.shortcuts.layers

    @property
    def taps(self) -> set[Tap]:
        """What the clean and corrupted runs must store."""
        entries = np.unique(self.entry).tolist() if self.runner.shortcuts.layers else []
        return {*self.plan.taps, *map(_stream_at, entries)}

    def sweep(self, runs: Runs, scorer: Scorer, cells: Index, most: int) -> Iterator[tuple[Index, Values]]:
        tokens = int((runs.stop - runs.earliest[runs.example])[runs.trunk[runs.sample_run]].sum())
        step = _PASSES_PER_STEP * self.runner.budget.tokens // tokens if self.runner.shortcuts.batch else 8
        differs = differences(runs, self.plan) if self.runner.shortcuts.unchanged else None
        for part in evenly(cells, min(step, most)):
            sample, cell, hidden = self.patch(runs, part, differs)
            values = np.repeat(scorer.unpatched[..., None], len(part), axis=-1)
            if len(sample):
                values[..., sample, cell] = scorer.score(sample, hidden)
            yield part, values

    def patch(self, runs: Runs, cells: Index, differs: np.ndarray | None) -> tuple[Index, Index, Tensor]:
        """The sample and cell of each row that can differ from its base, and the unembedding's input there."""
        starts = self._starts(runs, cells, differs)
        sample, cell = np.nonzero(starts < runs.width)
        base, source = (runs.trunk[run[sample]] for run in sides(runs, self.direction))
        start = starts[sample, cell] * self.runner.shortcuts.tokens
        rows = Rows(np.arange(len(sample)), cells[cell], base, source, start, self.entry[cells[cell]])
        if not self.forks:
            rows = rows.pick(*runs.of_runs(runs.run[base]))
        hidden = Gathered(len(sample), runs)
        for batch in pack(self.runner, rows.start, runs.stop[rows.base], rows.entry):
            self._run_with_forks(runs, rows.pick(batch.rows), batch, hidden)
        return sample, cell, hidden.values

    def _starts(self, runs: Runs, cells: Index, differs: np.ndarray | None) -> np.ndarray:
        """[sample, cell]: the first position at which the cell changes anything, or `runs.width`."""
        if differs is None:
            return np.zeros((len(runs.samples), len(cells)), dtype=int)
        owner, members = self.plan.members(cells)
        pairs, pair = np.unique([self.plan.tap[members], self.plan.where[members]], axis=1, return_inverse=True)
        changed = differs[:, pairs[0]] & runs.masks[runs.sample_example[:, None], pairs[1]]
        first = np.where(changed.any(-1), changed.argmax(-1), runs.width)
        return np.minimum.reduceat(first[:, pair.ravel()], np.searchsorted(owner, np.arange(len(cells))), axis=1)

    def _run_with_forks(self, runs: Runs, rows: Rows, batch: Batch, hidden: Gathered) -> None:
        """Run the first answer's branch, then the others from where they part from it."""
        parent, branch = runs.of_runs(runs.run[rows.base], skip_trunk=True)
        if not (self.forks and len(parent)):
            self._run(runs, rows, batch, hidden, runs.cache(rows.base, batch))
            return
        patched_keys: dict[KeyName, Keys] = {}

        def keep(name: KeyName, keys: Keys) -> None:
            patched_keys[name] = keys.contiguous()

        def revise(parents: Index, stop: int, name: KeyName, keys: Keys) -> None:
            keys[:, batch.start : stop] = take(patched_keys[name][:, : stop - batch.start], parents[: len(keys)])

        self._run(runs, rows, batch, hidden, runs.cache(rows.base, batch, keep=keep))
        forks = rows.pick(parent, branch)
        for fork in pack(self.runner, runs.fork[forks.base], runs.stop[forks.base], forks.entry):
            chosen = forks.pick(fork.rows)
            cache = runs.cache(chosen.base, fork, revise=partial(revise, parent[fork.rows], fork.start))
            self._run(runs, chosen, fork, hidden, cache)

    def _run(self, runs: Runs, rows: Rows, batch: Batch, hidden: Gathered, cache: Any) -> None:
        edits = restores(runs, self.plan, rows.cell, rows.source, batch)
        self._read(runs, rows, batch, hidden, self._pass(runs, rows, batch, edits, cache))

    def _read(self, runs: Runs, rows: Rows, batch: Batch, hidden: Gathered, work: Pass) -> None:
        _, row, context = runs.reads(rows.base, batch.positions)
        hidden.put(rows.output[row], context, self.runner.run(work))

    def _pass(self, runs: Runs, rows: Rows, batch: Batch, edits: dict[Tap, Any], cache: Any) -> Pass:
        reads = runs.reads(rows.base, batch.positions)[0]
        if not self.runner.shortcuts.layers:
            return Pass(runs.embeddings(rows.base, batch), reads, edits, cache=cache)
        joins: dict[int, Callable[[], Stream]] = {
            entry: partial(self._joining, runs, rows.base[chosen], batch, entry, edits, int(chosen[0]))
            for entry, chosen in groups(rows.entry)
        }
        return Pass(runs.embeddings(rows.base[:1], batch), reads, edits, joins, cache)

    def _joining(
        self, runs: Runs, base: Index, batch: Batch, entry: int, edits: dict[Tap, Restore], first_row: int
    ) -> Stream:
        stream = runs.stored(_stream_at(entry), base, batch)
        mlp = Tap("mlp_out", entry // 2)
        if entry % 2 and mlp in edits:
            before = runs.stored(mlp, base, batch)
            change = edits[mlp](before, first_row) - before
            stream = stream.add_(change.to(stream.device), alpha=self.runner.sites.residual_scale or 1)
        return stream[:, :, 0]


def sides(runs: Runs, direction: str) -> tuple[Index, Index]:
    """For each sample, the run that is patched and the run that the patches come from."""
    corrupted, clean = runs.sample_run, runs.sample_example
    return (corrupted, clean) if direction == "denoise" else (clean, corrupted)


def _stream_at(entry: int) -> Tap:
    return Tap("resid_post" if entry % 2 else "resid_pre", entry // 2)
