"""What all estimates share: gradients at the patched run, or on the way from it to the source."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.methods.empty_streams import StreamSizes, check_not_from_zeros
from patchkit.methods.metric_gradients import MetricGradient, backward_checked, check_not_flat, metric_gradients
from patchkit.metrics import Metric
from patchkit.models.sites import Activation, Sites
from patchkit.planning.batches import Batch, Sequences
from patchkit.planning.ragged import NEVER, Index, PerRun, PerSequence, Ragged
from patchkit.runtime.cells import Cells
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import take, upload
from patchkit.runtime.edits import Record
from patchkit.runtime.engine import Engine
from patchkit.runtime.estimated import Estimated, Kind
from patchkit.runtime.forward import Outputs, PassPlan
from patchkit.runtime.method import Estimates, Evidence, Measurement
from patchkit.runtime.scoring import Scorer
from patchkit.sites import EMBEDDINGS, Tap
from patchkit.values import REPLACE, Combination, Components, Patched

BACKWARD_SHARE = 4  # a backward pass keeps every layer's activations, so fewer tokens fit

_Changes = Float[Tensor, "sample cell"]


class Interpolation(NamedTuple):
    """Integrated gradients' way from the corrupted run to the clean one, as a cell of the taps that move along it."""

    steps: int
    embeddings: int | None  # the cell for samples whose input can be interpolated, if any can
    outputs: int | None  # the cell of all senders, for the others

    @staticmethod
    def added_to(cells: Cells, steps: int, start: Tap, sites: Sites, kinds: set[str]) -> tuple[Cells, "Interpolation"]:
        layers = range(len(sites.blocks))
        mixers = [Tap("head" if ("head", layer) in sites.places else "attn_out", layer) for layer in layers]
        senders = [tap for tap in (*mixers, *(Tap("mlp_out", layer) for layer in layers)) if tap in sites.places]
        numbers: dict[str, int] = {}
        for kind in sorted(kinds):
            numbers[kind] = len(cells.members.counts)
            cells = cells.with_cell([start] if kind == "embeddings" else [start, *senders])
        return cells, Interpolation(steps, numbers.get("embeddings"), numbers.get("outputs"))


@dataclass(frozen=True)
class _Move(Combination):
    """Each token moves its own number of steps to the source, or all, and gradients pass as if nothing were done."""

    steps: int

    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        gap = (REPLACE(current, other, None) - current).detach()
        if components is None:
            return current + gap
        return current + gap * (components.to(gap.dtype) / self.steps)[:, None, None]


class _Runs(NamedTuple):
    """Those whose gradients are taken: each sample that some cell can change, at each step."""

    sample: PerRun
    reads: Ragged  # of each run
    sequences: Sequences
    run: PerSequence
    base: PerSequence
    step: PerSequence


class _AtOutputs(NamedTuple):
    """The metrics' gradients at the outputs of some runs, and where one batch finds its own among them."""

    gradients: list[MetricGradient]
    read_places: Index
    run: PerSequence


class Probed(NamedTuple):
    """A batch that has been run forwards and backwards."""

    batch: Batch
    base: PerSequence
    step: PerSequence
    gradients: list[dict[Tap, Activation]]  # for each part of each metric, up to a factor for each token
    factors: Float[Tensor, "part token"]


@dataclass(frozen=True)
class Gradients(ABC):
    is_estimate: ClassVar[bool] = True
    only_writes_cells: ClassVar[bool] = False

    cells: Cells  # whose changes are multiplied by gradients, and then the interpolation's
    direction: str | None
    size: int  # of the grid
    interpolation: Interpolation | None
    _checked_modules: set[object] = field(default_factory=set, init=False)

    @abstractmethod
    def _probed_taps(self) -> list[Tap]:
        """Where gradients are wanted."""

    @abstractmethod
    def _contract(self, chunk: Chunk, probed: Probed) -> tuple[Index, Iterable[Float[Tensor, "base cell"]]]:
        """The batch's distinct bases, and for each part the change of every cell times its gradient."""

    def _records(self, batch: Batch) -> list[Record]:
        """Whatever else `_contract` needs of a pass."""
        return []

    @property
    def _step_count(self) -> int:
        return self.interpolation.steps if self.interpolation else 1

    def needs(self, engine: Engine, cells: Index) -> Needs:
        taps = [*self.cells.taps, *self._probed_taps()]
        entry = min(engine.depth_for(tap if tap == EMBEDDINGS else Tap("resid_pre", tap.layer)) for tap in taps)
        return Needs(self.cells.taps, self.cells, [entry], self.direction, values_per_sample=2 * self.size)

    def stand_ins(self, chunk: Chunk) -> Outputs | None:
        return None

    def steps(self, chunk: Chunk, cells: Index, most: int) -> list[Index]:
        return [cells]

    def measure(self, scorer: Scorer, cells: Index) -> Measurement:
        estimates = self._estimate(scorer)
        ran = scorer.chunk.placement.start[:, None] < NEVER
        evidence = cache(partial(_evidence, scorer, estimates))
        values = estimates if len(cells) == self.size else estimates.of_cells(cells)
        return Measurement(values, ran, lambda sample, _: evidence(sample))

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: PerRun, cell: PerRun) -> list[Evidence]:
        scorer = Scorer(chunk, metrics)
        estimates = self._estimate(scorer)
        return [_evidence(scorer, estimates, number) for number in sample]

    def _estimate(self, scorer: Scorer) -> Estimated:
        chunk = scorer.chunk
        if self.interpolation:
            check_not_from_zeros(chunk)
        changes: dict[Kind, _Changes] = {}
        runs = self._runs(chunk)
        of_all_runs = cache(partial(self._gradients_of_all, scorer, runs))
        for batch in chunk.batches(runs.sequences, share=BACKWARD_SHARE) if len(runs.sample) else ():
            outputs, probes = self._forward(chunk, self._plan(chunk, runs, batch))
            number = batch.sequences.number
            if self.interpolation and chunk.engine.tier.tokens:
                at_outputs = _gradients_of_batch(scorer, runs, batch, outputs)
            else:
                at_outputs = _AtOutputs(of_all_runs(), batch.read_places(runs.reads.starts[runs.run]), runs.run[number])
            gradients, factors = _backward(chunk.engine, batch, outputs, probes, at_outputs)
            probed = Probed(batch, runs.base[number], runs.step[number], gradients, factors / self._step_count)
            bases, terms = self._contract(chunk, probed)
            sample = chunk.placement.bases.owner[bases]
            for own, rows in zip(at_outputs.gradients, terms, strict=True):
                kind = own.metric, own.part
                sign = -1 if self.direction == "noise" and own.part == 0 else 1  # a loss counts as positive
                changes[kind] = _added(changes.get(kind), rows.mul_(sign), sample, len(chunk.samples))
        return Estimated(scorer.unpatched, changes, self.size)

    def _runs(self, chunk: Chunk) -> _Runs:
        placement = chunk.placement
        sample = np.flatnonzero(placement.start < NEVER).repeat(self._step_count)
        run, base = placement.bases.items(sample)
        entry = np.full_like(base, chunk.needs.entries[0])
        return _Runs(
            sample=sample,
            reads=Ragged(chunk.answers.reads[chunk.clean_run[sample]]),
            sequences=chunk.reruns(placement.sequence[base], placement.start[sample[run]], entry),
            run=run,
            base=base,
            step=run % self._step_count,
        )

    def _gradients_of_all(self, scorer: Scorer, runs: _Runs) -> list[MetricGradient]:
        """A metric needs all of a run's reads, which may lie in several batches. So an interpolation runs twice."""
        chunk = scorer.chunk
        if self.interpolation:
            plans = (self._plan(chunk, runs, batch) for batch in chunk.batches(runs.sequences))
            return metric_gradients(scorer, runs.sample, chunk.run(plans, runs.reads.starts[runs.run]))
        gradients = metric_gradients(scorer, runs.sample, chunk.outputs_of(chunk.patched_run[runs.sample]))
        check_not_flat(scorer, runs.sample, gradients)
        return gradients

    def _plan(self, chunk: Chunk, runs: _Runs, batch: Batch) -> PassPlan:
        """The pass at its sequences' steps. At step k of m, a run is k / m clean."""
        if self.interpolation is None:
            return chunk.plan(batch)
        steps, embeddings_cell, outputs_cell = self.interpolation
        base = runs.base[batch.sequences.number]
        step = runs.step[batch.sequences.number]
        samples = [chunk.samples[sample] for sample in chunk.placement.bases.owner[base]]
        moves_outputs = np.array([embeddings_cell is None or sample.ablation is not None for sample in samples])
        edits = []

        # Where the senders' outputs move, each starts from its stored one, whatever has moved before it.
        senders = [] if outputs_cell is None else self.cells.taps_of(np.array([outputs_cell]))
        for hold in chunk.stored.holds(batch, senders):
            chosen = moves_outputs[batch.tokens.owner[hold.tokens]]
            edits.append(replace(hold, tokens=hold.tokens[chosen], rows=hold.rows[chosen], combination=_Move(steps)))

        cell = np.where(moves_outputs, outputs_cell or 0, embeddings_cell or 0)
        steps_to_source = step if self.direction == "denoise" else steps - step
        for write in chunk.placement.cell_edits(batch, chunk.stored, base, cell):
            own_steps = steps_to_source[batch.tokens.owner[write.tokens]]
            edits.append(replace(write, combination=_Move(steps), components=own_steps))
        return chunk.plan(batch, edits)

    def _forward(self, chunk: Chunk, plan: PassPlan) -> tuple[Outputs, dict[Tap, Activation]]:
        """With the checks that a gradient will mean something."""
        taps = self._probed_taps()
        sizes = StreamSizes(chunk, plan.batch, taps, interpolates=self.interpolation is not None)
        plan = replace(plan, edits=[*plan.edits, *self._records(plan.batch), *sizes.edits()])
        is_first = plan.batch is chunk.remembered("first batch", lambda: plan.batch)
        with backward_checked(chunk.engine, self._checked_modules) if is_first else nullcontext():
            found = chunk.run_for_gradients(plan, taps)
        sizes.check()
        return found


def _gradients_of_batch(scorer: Scorer, runs: _Runs, batch: Batch, outputs: Outputs) -> _AtOutputs:
    """In a stream a run is one sequence, so all its reads are among one batch's outputs."""
    run = batch.sequences.number
    first_read = np.zeros_like(runs.run)
    first_read[run] = Ragged(runs.reads.counts[run]).starts
    places = batch.read_places(first_read)
    gradients = metric_gradients(scorer, runs.sample[run], take(outputs.detach(), np.argsort(places)))
    return _AtOutputs(gradients, places, np.arange(len(run)))


def _backward(
    engine: Engine, batch: Batch, outputs: Outputs, probes: dict[Tap, Activation], at_outputs: _AtOutputs
) -> tuple[list[dict[Tap, Activation]], Float[Tensor, "part token"]]:
    gradients = []
    for own in at_outputs.gradients:
        outer = take(own.direction, at_outputs.read_places).to(outputs.dtype)
        is_last = own is at_outputs.gradients[-1]
        with engine.arithmetic.switched_on():
            found = torch.autograd.grad(
                outputs, [*probes.values()], outer, retain_graph=not is_last, materialize_grads=True
            )
        gradients.append(dict(zip(probes, found, strict=True)))
    run = upload(at_outputs.run[batch.tokens.owner], outputs.device)
    return gradients, torch.stack([own.size.to(run.device)[run] for own in at_outputs.gradients])


def _added(total: _Changes | None, rows: Float[Tensor, "base cell"], sample: Index, samples: int) -> _Changes:
    """Each base's row goes to its sample. Where they are one and the same, a second table would only cost memory."""
    if total is None and np.array_equal(sample, np.arange(samples)):
        return rows
    total = rows.new_zeros(samples, rows.shape[1]) if total is None else total
    return total.index_add_(0, upload(sample, rows.device), rows)


def _evidence(scorer: Scorer, estimates: Estimated, sample: int) -> Estimates:
    metrics = range(len(scorer.metrics))
    if estimates.changes:
        values = torch.stack([estimates.changes[metric, 0][sample] for metric in metrics])
    else:  # nothing was run
        values = torch.zeros(len(metrics), estimates.cells)
    whole_change = np.abs(scorer.at_clean[:, 0, sample] - scorer.at_corrupted[:, 0, sample])
    return Estimates(values, estimates.peaks[:, 0, sample] + whole_change / 10)
