"""Attribution patching: every cell estimated from one backward pass per batch and metric."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from einops import reduce
from jaxtyping import Float

from patchkit.errors import PatchkitError
from patchkit.methods.slopes import EXACT_INSTEAD, Slope, backward_checked, metric_slopes
from patchkit.metrics import Metric
from patchkit.models.sites import Activation
from patchkit.planning.cells import WHOLE, Cells
from patchkit.planning.edits import Edit, Operation, Source, Targets, targets
from patchkit.planning.passes import Pass
from patchkit.planning.ragged import NEVER, Index, Ragged, groups
from patchkit.planning.taps import Tap
from patchkit.planning.tree import PADDING
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import Indices, download, take
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.method import Estimates, Evidence, Measurement
from patchkit.runtime.scoring import Scorer
from patchkit.runtime.unembedding import wide

_BACKWARD_SHARE = 4  # a backward pass keeps every layer's activations, so fewer tokens fit
_PROBES = Source("probes", 0)


class _Change(NamedTuple):
    """What patching some members does at the tap where the gradient is taken."""

    tap: Tap
    members: Index
    difference: Activation
    token: Index  # the tokens that count, and for each
    total: Index  # which sum it goes to: strand × wheres + where


@dataclass(frozen=True)
class Attribution:
    is_estimate: ClassVar[bool] = True

    cells: Cells
    direction: str
    _checked_modules: set[object] = field(default_factory=set)

    @cached_property
    def _members(self) -> dict[Tap, Index]:
        return {self.cells.taps[tap]: members for tap, members in groups(self.cells.tap)}

    def needs(self, engine: Engine, cells: Index) -> Needs:
        taps = {*self.cells.taps, *map(_measured_at, self.cells.taps)}
        entry = engine.depth_for(Tap("resid_pre", min(tap.layer for tap in taps)))
        return Needs(taps, [entry], self.direction, values_per_sample=4 * self.cells.size)

    def steps(self, chunk: Chunk, cells: Index, most: int) -> list[Index]:
        return [cells]

    def measure(self, scorer: Scorer, cells: Index) -> Measurement:
        estimates = self._estimate(scorer)
        ran = np.repeat(scorer.chunk.alignment.first.min(1)[:, None] < NEVER, len(cells), axis=1)
        values = scorer.unpatched[..., None] + estimates[..., cells]
        return Measurement(values, ran, lambda sample, _: _evidence(scorer, estimates, sample))

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: Index, cell: Index) -> list[Evidence]:
        estimates = self._estimate(scorer := Scorer(chunk, metrics))
        return [_evidence(scorer, estimates, number) for number in sample]

    def _estimate(self, scorer: Scorer) -> Float[np.ndarray, "metric part sample cell"]:
        chunk, alignment = scorer.chunk, scorer.chunk.alignment
        estimates = np.zeros((len(scorer.metrics), 2, len(chunk.samples), self.cells.size))
        start = alignment.first.min(1)[alignment.pairs.owner]
        pairs = np.flatnonzero(start < NEVER)
        if not len(pairs):
            return estimates
        strands = chunk.reruns(alignment.base[pairs], start[pairs], np.full_like(pairs, chunk.needs.entries[0]))
        slopes: list[Slope] = []
        for work in chunk.engine.passes(chunk.tree, strands, share=_BACKWARD_SHARE):
            pair = pairs[work.strands.number]
            with nullcontext() if slopes else backward_checked(chunk.engine, self._checked_modules):
                outputs = self._probed_run(chunk, work)
            slopes = slopes or metric_slopes(scorer)
            sample = alignment.pairs.owner[pair]
            for slope, of_members in zip(slopes, self._members_terms(chunk, work, pair, outputs, slopes), strict=True):
                sign = -1 if self.direction == "noise" and slope.part == 0 else 1
                of_cells = self.cells.members.reduce(np.add, of_members, axis=1) * (sign * slope.size[sample, None])
                for own, row in zip(sample, of_cells, strict=True):  # a run's strands add up
                    estimates[slope.metric, slope.part, own] += row
        return estimates

    def _probed_run(self, chunk: Chunk, work: Pass) -> Outputs:
        every = np.arange(work.tokens.total)
        probes = [Edit(tap, Operation.PROBE, _PROBES, every, every) for tap in {*map(_measured_at, self._members)}]
        with torch.enable_grad():
            outputs = chunk.engine.run(chunk.order(work, probes), chunk.store)
        assert outputs is not None
        return outputs

    def _members_terms(
        self, chunk: Chunk, work: Pass, pair: Index, outputs: Outputs, slopes: list[Slope]
    ) -> Float[np.ndarray, "slope strand member"]:
        """Each member's change times the gradient, summed over its tokens."""
        cells, wheres = self.cells, len(self.cells.wheres)
        probes = {tap: chunk.store[_PROBES, tap] for tap in map(_measured_at, self._members)}
        chunk.store.drop(_PROBES)
        read_sample = chunk.alignment.pairs.owner[pair[work.tokens.owner[work.reads]]]
        reads = (
            Ragged(chunk.tree.reads.counts[chunk.base_run]).starts[read_sample] + chunk.tree.read[work.node[work.reads]]
        )
        gradients = []
        for slope in slopes:
            outer = take(slope.direction, reads).to(outputs.dtype)
            with chunk.engine.arithmetic.switched_on():
                found = torch.autograd.grad(
                    outputs, [*probes.values()], outer, retain_graph=True, materialize_grads=True
                )
            gradients.append(dict(zip(probes, found, strict=True)))
        places, pieces = [], []
        for change in self._changes(chunk, work, pair):
            where, unit = cells.where[change.members], cells.unit[change.members]
            units, device = chunk.engine.sites.places[change.tap].units, change.difference.device
            index = Indices([change.token, change.total, where, unit])
            for number, gradient in enumerate(gradients):
                terms = (change.difference * gradient[_measured_at(change.tap)]).sum(-1)
                terms = reduce(
                    terms, "token (unit group) -> token unit", "sum", unit=units
                )  # a key serves several heads
                sums = terms.new_zeros(len(pair) * wheres, units)
                sums.index_put_((index(change.total, device),), terms[index(change.token, device)], accumulate=True)
                table = torch.cat([sums, sums.sum(-1, keepdim=True)], dim=-1)  # WHOLE comes last
                places.append((number, change.members))
                pieces.append(table.view(len(pair), wheres, -1)[:, index(where, device), index(unit, device)])
        found_terms = np.zeros((len(slopes), len(pair), len(cells.tap)))
        for (number, members), piece in zip(places, download(pieces), strict=True):
            found_terms[number][:, members] = piece
        return found_terms

    def _changes(self, chunk: Chunk, work: Pass, pair: Index) -> Iterator[_Change]:
        wheres, kept = len(self.cells.wheres), chunk.kept
        strand, where = np.divmod(np.arange(len(pair) * wheres), wheres)
        patched = targets(work, chunk.alignment, strand, pair[strand], where)
        base_rows = kept.row[work.node]
        source_rows = base_rows.copy()
        source_rows[patched.token] = kept.row[patched.source_node]
        index = Indices([base_rows, source_rows])

        def stored(tap: Tap, rows: Index) -> Activation:
            table = chunk.store[kept.source, tap]
            return wide(table.index_select(0, index(rows, table.device)))

        recomputed: dict[tuple[str, int], dict[Tap, Index]] = {}
        for tap, members in self._members.items():
            if _measured_at(tap) == tap:
                yield _Change(
                    tap, members, stored(tap, source_rows) - stored(tap, base_rows), patched.token, patched.member
                )
            else:
                for number, alike in groups(self.cells.where[members]):
                    recomputed.setdefault((tap.site, number), {})[tap] = members[alike]
        real = np.flatnonzero(work.node != PADDING)
        for (_, number), members_at in recomputed.items():
            here = where[patched.member] == number
            heads = _patched_heads(
                chunk,
                work,
                list(members_at),
                Targets(patched.member[here], patched.token[here], patched.source_node[here]),
            )
            for tap, members in members_at.items():
                difference = wide(heads[tap]) - stored(_measured_at(tap), base_rows)
                yield _Change(tap, members, difference, real, work.tokens.owner[real] * wheres + number)


def _measured_at(tap: Tap) -> Tap:
    """The softmax is recomputed for q and k, so their gradient is taken after it, at the heads."""
    return Tap("head", tap.layer) if tap.site in ("q", "k") else tap


def _patched_heads(chunk: Chunk, work: Pass, taps: list[Tap], patched: Targets) -> dict[Tap, Activation]:
    """Patch q or k in every layer of one pass, and undo it at the heads so that the next sees no change."""
    kept, heads, every = chunk.kept, [*map(_measured_at, taps)], np.arange(work.tokens.total)
    recorded, source_rows = Source("patched heads", len(every)), kept.row[patched.source_node]
    edits = [Edit(tap, Operation.REPLACE, kept.source, patched.token, source_rows) for tap in taps]
    edits += [Edit(head, Operation.RECORD, recorded, every, every) for head in heads]
    chunk.engine.run(chunk.order(work, edits + kept.edits(work, heads, Operation.REPLACE)), chunk.store)
    return {tap: chunk.store.pop((recorded, head)) for tap, head in zip(taps, heads, strict=True)}


def _evidence(scorer: Scorer, estimates: Float[np.ndarray, "metric part sample cell"], sample: int) -> Estimates:
    values = estimates[:, 0, sample].copy()
    whole_change = np.abs(scorer.at_clean[:, 0, sample] - scorer.at_corrupted[:, 0, sample])
    return Estimates(values, np.abs(values).max(1) + whole_change / 10)


def check_estimable(cells: Cells, engine: Engine) -> None:
    def varies(values: np.ndarray) -> np.ndarray:
        return cells.members.reduce(np.minimum, values) != cells.members.reduce(np.maximum, values)

    is_lent = np.array([tap.site == "k" and tap.layer >= engine.first_lending_layer for tap in cells.taps])
    problems = {
        "spans layers": cells.layer_spread > 1,
        "spans sites": varies(cells.tap),
        "holds a site both whole and by unit": varies(cells.unit == WHOLE),
        "holds keys that later layers reuse": cells.members.reduce(np.logical_or, is_lent[cells.tap]),
    }
    for problem, found in problems.items():
        if found.any():
            raise PatchkitError(
                f"The cell at {cells.name(int(found.argmax()))} {problem}. Attribution adds up a cell's members, "
                f"which is wrong where one feeds or overlaps another. Use SingleLayer, {EXACT_INSTEAD}"
            )
