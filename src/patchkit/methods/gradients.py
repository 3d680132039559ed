"""What all estimates share: runs with probes, at the base run or along a path to the source, and their gradients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.methods.empty_streams import StreamSizes, check_not_from_zeros
from patchkit.methods.slopes import MetricGradient, backward_checked, check_not_flat, metric_gradients
from patchkit.metrics import Metric
from patchkit.models.sites import Activation, Sites
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import NEVER, Index, Ragged
from patchkit.runtime.cells import Cells
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import take, upload
from patchkit.runtime.edits import Edit, Operation, StoreKey
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.forward import PassPlan
from patchkit.runtime.method import Estimates, Evidence, Measurement
from patchkit.runtime.placement import cell_edits
from patchkit.runtime.scoring import Scorer
from patchkit.sites import EMBEDDINGS, Tap

_BACKWARD_SHARE = 4  # a backward pass keeps every layer's activations, so fewer tokens fit
_PROBES = StoreKey("probes", 0)
_LAST_PROBE = StoreKey("last probe", 0)


class Interpolation(NamedTuple):
    """Integrated gradients' way from the corrupted run to the clean one, as a cell of taps that move along it."""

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


class Probed(NamedTuple):
    """A pass that has been run forwards and backwards."""

    batch: Batch
    base: Index  # of each sequence, as is the step
    step: Index
    gradients: list[dict[Tap, Activation]]  # for each slope, up to a factor for each token
    factors: Float[Tensor, "slope token"]


@dataclass(frozen=True)
class Gradients(ABC):
    is_estimate: ClassVar[bool] = True

    cells: Cells  # whose changes are multiplied by gradients, and then the path's
    direction: str | None
    size: int  # of the grid
    path: Interpolation | None
    _checked_modules: set[object] = field(default_factory=set, init=False)

    @abstractmethod
    def _probed_taps(self) -> list[Tap]:
        """Where gradients are wanted."""

    @abstractmethod
    def _contract(self, chunk: Chunk, probed: Probed) -> tuple[Index, Float[np.ndarray, "slope base cell"]]:
        """The pass's distinct bases, and for each the change of every cell times its gradient."""

    def _records(self, batch: Batch) -> list[Edit]:
        """Whatever else `_contract` needs of a pass."""
        return []

    def needs(self, engine: Engine, cells: Index) -> Needs:
        taps = [*self.cells.taps, *self._probed_taps()]
        entry = min(engine.depth_for(tap if tap == EMBEDDINGS else Tap("resid_pre", tap.layer)) for tap in taps)
        return Needs(self.cells.taps, self.cells, [entry], self.direction, values_per_sample=4 * self.size)

    def reference(self, chunk: Chunk) -> Outputs | None:
        return None

    def steps(self, chunk: Chunk, cells: Index, most: int) -> list[Index]:
        return [cells]

    def measure(self, scorer: Scorer, cells: Index) -> Measurement:
        estimates = self._estimate(scorer)
        ran = scorer.chunk.placement.start[:, None] < NEVER
        values = estimates.take(cells, axis=-1)
        values += scorer.unpatched[..., None]
        return Measurement(values, ran, lambda sample, _: _evidence(scorer, estimates, sample))

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: Index, cell: Index) -> list[Evidence]:
        estimates = self._estimate(scorer := Scorer(chunk, metrics))
        return [_evidence(scorer, estimates, number) for number in sample]

    def _estimate(self, scorer: Scorer) -> Float[np.ndarray, "metric part sample cell"]:
        chunk, placement, steps = scorer.chunk, scorer.chunk.placement, self.path.steps if self.path else 1
        if self.path:
            check_not_from_zeros(chunk)
        estimates = np.zeros((len(scorer.metrics), 2, len(chunk.samples), self.size))
        # A run is a sample at a step of the path.
        run_sample = np.flatnonzero(placement.start < NEVER).repeat(steps)
        if not len(run_sample):
            return estimates
        run, base = placement.sequences.items(run_sample)
        entry = np.full_like(base, chunk.needs.entries[0])
        sequences = chunk.reruns(placement.sequence[base], placement.start[run_sample[run]], entry)
        reads = Ragged(chunk.answers.reads[chunk.clean_run[run_sample]])
        order = partial(self._order, chunk, base, run % steps)
        slopes: list[MetricGradient] = []
        for batch in chunk.engine.passes(chunk.tree, sequences, share=_BACKWARD_SHARE):
            outputs, number = self._probed_run(chunk, order(batch)), batch.sequences.number
            if self.path and chunk.engine.tier.tokens:  # a run is one sequence, so all its reads are here
                own_run, first_read = np.arange(len(number)), np.zeros_like(run)
                first_read[number] = Ragged(reads.counts[number]).starts
                places = batch.read_places(first_read)
                slopes = metric_gradients(scorer, run_sample[number], take(outputs.detach(), np.argsort(places)))
            else:
                own_run, places = run[number], batch.read_places(reads.starts[run])
                slopes = slopes or self._slopes(
                    scorer, run_sample, partial(chunk.run, sequences, reads.starts[run], order)
                )
            gradients, factors = self._backward(chunk, outputs, slopes, places, own_run[batch.tokens.owner])
            bases, terms = self._contract(
                chunk, Probed(batch, base[number], run[number] % steps, gradients, factors / steps)
            )
            for slope, rows in zip(slopes, terms, strict=True):
                sign = -1 if self.direction == "noise" and slope.part == 0 else 1
                for sample, row in zip(placement.sequences.owner[bases], rows, strict=True):
                    estimates[slope.metric, slope.part, sample] += sign * row
        return estimates

    def _slopes(self, scorer: Scorer, run_sample: Index, run_path: partial[Outputs]) -> list[MetricGradient]:
        if self.path:
            return metric_gradients(scorer, run_sample, run_path())
        slopes = metric_gradients(scorer, run_sample, scorer.chunk.outputs_of(scorer.chunk.base_run[run_sample]))
        check_not_flat(scorer, run_sample, slopes)
        return slopes

    def _order(self, chunk: Chunk, base: Index, step: Index, batch: Batch) -> PassPlan:
        """The pass at its sequences' steps. At step k of m, a run is k / m clean."""
        if self.path is None:
            return chunk.order(batch, [])
        path, base, step = self.path, base[batch.sequences.number], step[batch.sequences.number]
        is_ablated = np.array(
            [chunk.samples[sample].ablation is not None for sample in chunk.placement.sequences.owner[base]]
        )
        moves_outputs = is_ablated | (path.embeddings is None)
        cell = np.where(moves_outputs, path.outputs or 0, path.embeddings or 0)
        towards_source = step if self.direction == "denoise" else path.steps - step
        edits = []
        if path.outputs is not None:  # these stay as stored, whatever has moved before them
            for hold in chunk.kept.edits(batch, self.cells.taps_of(np.array([path.outputs])), Operation.MOVE):
                chosen = moves_outputs[batch.tokens.owner[hold.tokens]]
                edits.append(
                    replace(hold, tokens=hold.tokens[chosen], rows=chunk.kept.row[batch.node[hold.tokens[chosen]]])
                )
        for edit in cell_edits(batch, chunk.placement, chunk.kept, base, cell):
            shares = towards_source[batch.tokens.owner[edit.tokens]]
            edits.append(replace(edit, operation=Operation.MOVE, components=shares, function=path.steps))
        return chunk.order(batch, edits)

    def _probed_run(self, chunk: Chunk, order: PassPlan) -> Outputs:
        every = np.arange(order.batch.tokens.total)
        probes = [Edit(tap, Operation.PROBE, _PROBES, every) for tap in self._probed_taps()]
        if chunk.engine.given:  # which may cut off all other probes, and leave the outputs with no gradient at all
            last = Tap("resid_post", len(chunk.engine.sites.blocks) - 1)
            probes.append(Edit(last, Operation.PROBE, _LAST_PROBE, every))
        sizes = StreamSizes(chunk, order.batch, self._probed_taps(), has_path=self.path is not None)
        is_first = not chunk.memo.get("backward checked")
        chunk.memo["backward checked"] = True
        with backward_checked(chunk.engine, self._checked_modules) if is_first else nullcontext(), torch.enable_grad():
            edits = [*order.edits, *self._records(order.batch), *probes, *sizes.edits()]
            outputs = chunk.engine.run(replace(order, edits=edits), chunk.store)
        sizes.check()
        assert outputs is not None
        return outputs

    def _backward(
        self, chunk: Chunk, outputs: Outputs, slopes: list[MetricGradient], places: Index, token_run: Index
    ) -> tuple[list[dict[Tap, Activation]], Float[Tensor, "slope token"]]:
        probes = {tap: chunk.store.pop((_PROBES, tap)) for tap in self._probed_taps()}
        gradients = []
        for slope in slopes:
            outer, is_last = take(slope.direction, places).to(outputs.dtype), slope is slopes[-1]
            with chunk.engine.arithmetic.switched_on():
                found = torch.autograd.grad(
                    outputs, [*probes.values()], outer, retain_graph=not is_last, materialize_grads=True
                )
            gradients.append(dict(zip(probes, found, strict=True)))
        runs = upload(token_run, outputs.device)
        return gradients, torch.stack([slope.size.to(runs.device)[runs] for slope in slopes])


def _evidence(scorer: Scorer, estimates: Float[np.ndarray, "metric part sample cell"], sample: int) -> Estimates:
    values = estimates[:, 0, sample].copy()
    whole_change = np.abs(scorer.at_clean[:, 0, sample] - scorer.at_corrupted[:, 0, sample])
    return Estimates(values, np.abs(values).max(1) + whole_change / 10)
