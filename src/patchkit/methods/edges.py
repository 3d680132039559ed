"""Edges: what the clean run loses when one sender's change reaches one receiver alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from patchkit.methods.activity import stored_batch
from patchkit.methods.exact import Exact, PatchedSequences
from patchkit.methods.gradients import Gradients, Probed
from patchkit.methods.linear_parts import Norm
from patchkit.methods.wiring import PROJECTIONS, Wiring
from patchkit.models.sites import Activation
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index, PerCell, PerSequence, groups
from patchkit.planning.tree import PADDING
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import Indices, upload, wide
from patchkit.runtime.edits import Add, Editor, Record, StoreKey, Write
from patchkit.runtime.engine import Engine
from patchkit.runtime.kernels import linear
from patchkit.sites import Tap
from patchkit.values import REPLACE

SENDERS = 0  # the cell that holds them all

Changes = Float[Tensor, "base sender position width"]


def replacer(chunk: Chunk, batch: Batch, base: PerSequence) -> Editor:
    """Gives each sender's corrupted or ablated activation in place of its own."""
    return Editor(chunk.placement.cell_edits(batch, chunk.stored, base, np.full_like(base, SENDERS)), chunk.store)


def sender_changes(chunk: Chunk, wiring: Wiring, base: Index) -> tuple[Changes, Index]:
    """What each sender's replacement would add to the stream, and each base's first position there."""
    batch = stored_batch(chunk, base)
    editor = replacer(chunk, batch, base)
    rows = chunk.stored.row[batch.node]
    index = Indices([rows])
    changes = None
    for tap in wiring.senders:
        table = chunk.table(tap)
        current = wide(table.index_select(0, index(rows, table.device)))
        change = wiring.change(tap, current, editor.apply(tap, current))
        change = rearrange(change, "sender (base position) width -> base sender position width", base=len(base))
        if changes is None:
            changes = change.new_empty(len(base), len(wiring.graph.senders), *change.shape[2:])
        changes.narrow(1, wiring.first_sender(tap), change.shape[1]).copy_(change)
    assert changes is not None
    return changes, batch.sequences.start


def _receiving_taps(wiring: Wiring) -> list[Tap]:
    """In the order of the graph's receivers."""
    layers = range(wiring.graph.layers)
    return [*(Tap(site, layer) for layer in layers for site in (*PROJECTIONS, "mlp_in")), wiring.final_stream]


def _streams(wiring: Wiring) -> list[Tap]:
    return [Tap(site, layer) for layer in range(wiring.graph.layers) for site in ("resid_pre", "attn_out")]


@dataclass(frozen=True)
class ExactEdges(Exact):
    """Upstream of its receiver an edge's run is the clean one, so what the receiver gets is computed beforehand."""

    only_writes_cells = False

    wiring: Wiring
    edges: PerCell  # in the graph

    @cached_property
    def _tap(self) -> PerCell:
        """Among the receiving ones."""
        return np.searchsorted(self._first_receivers, self.wiring.graph.edge_receiver[self.edges], side="right") - 1

    @cached_property
    def _unit(self) -> PerCell:
        return self.wiring.graph.edge_receiver[self.edges] - self._first_receivers[self._tap]

    @cached_property
    def _first_receivers(self) -> Int[np.ndarray, " tap"]:
        return np.array([self.wiring.receivers(tap).start for tap in _receiving_taps(self.wiring)])

    def needs(self, engine: Engine, cells: Index) -> Needs:
        graph = self.wiring.graph
        entries = np.unique(self._entries(engine, cells)).tolist()
        taps = [*self.wiring.senders, *_streams(self.wiring)]
        return Needs(taps, self.cells, entries, self.direction, values_per_token=len(graph.senders) * graph.width)

    def _entries(self, engine: Engine, cells: Index) -> PerCell:
        return np.array([engine.depth_for(tap) for tap in _receiving_taps(self.wiring)])[self._tap[cells]]

    def _starts(self, chunk: Chunk, cells: Index) -> Int[np.ndarray, "sample cell"]:
        return np.repeat(chunk.placement.start[:, None], len(cells), axis=1)

    def _edits(self, chunk: Chunk, patched: PatchedSequences, batch: Batch) -> list[Write]:
        every_base = np.arange(chunk.placement.bases.total)
        changes, first_position = chunk.remembered("changes", partial(sender_changes, chunk, self.wiring, every_base))
        token = np.flatnonzero(batch.node != PADDING)
        sequence = batch.sequences.number[batch.tokens.owner[token]]
        base = patched.base[sequence]
        cell = patched.cell[sequence]
        sender = self.wiring.graph.edge_sender[self.edges[cell]]
        position = batch.rank[token] - first_position[base]
        change_row = np.ravel_multi_index((base, sender, position), changes.shape[:3])
        stream_row = chunk.stored.row[batch.node[token]]

        taps = _receiving_taps(self.wiring)
        by_tap = {taps[number]: chosen for number, chosen in groups(self._tap[cell])}
        rows = {tap: np.stack([change_row[chosen], stream_row[chosen]]) for tap, chosen in by_tap.items()}
        index = Indices(rows.values())
        chunk.store.drop("received")  # the last pass's
        edits = []
        for tap, chosen in by_tap.items():
            change_rows, stream_rows = index(rows[tap], changes.device)
            key = StoreKey("received", len(chosen))
            change = changes.flatten(0, 2).index_select(0, change_rows)
            chunk.store[key, tap] = self._received(chunk, tap, change, stream_rows)
            combination = Add() if tap == self.wiring.final_stream else REPLACE
            units = self._unit[cell[chosen]] if tap.site in PROJECTIONS else None
            edits.append(Write(tap, token[chosen], key, np.arange(len(chosen)), combination, units=units))
        return edits

    def _received(self, chunk: Chunk, tap: Tap, change: Float[Tensor, "token width"], rows: Tensor) -> Activation:
        wiring = self.wiring
        block = wiring.blocks[tap.layer]

        def stored(site: str) -> Float[Tensor, "token width"]:
            table = chunk.table(Tap(site, tap.layer))
            return wide(table.index_select(0, rows.to(table.device))[:, 0])

        if tap == wiring.final_stream:
            return change[:, None]
        stream = stored("resid_pre")
        if tap.site == "mlp_in":
            return block.mlp_norm(wiring.mlp_stream(stream, stored("attn_out")) + change.to(stream.device))[:, None]
        weight, bias = wiring.projection(tap, stream)
        standardized = block.attention_norm.standardized(stream + change.to(stream.device))
        return linear(standardized, weight.flatten(0, 1), bias.flatten()).unflatten(1, bias.shape)


class _AtReceivers(NamedTuple):
    tap: Tap
    gradient: Float[Tensor, "receiver position width"]


@dataclass(frozen=True)
class EstimatedEdges(Gradients):
    """No head needs a copy of the stream: the gradient at its input follows from that at its q, k or v."""

    wiring: Wiring
    edges: PerCell

    def _probed_taps(self) -> list[Tap]:
        return _receiving_taps(self.wiring)

    def _records(self, batch: Batch) -> list[Record]:
        every = batch.every_token
        taps = [*_streams(self.wiring), *(tap for tap in self._probed_taps() if tap.site in PROJECTIONS)]
        return [Record(tap, every, StoreKey("seen", len(every)), every) for tap in taps]

    def _contract(self, chunk: Chunk, probed: Probed) -> tuple[Index, list[Float[Tensor, "base cell"]]]:
        bases, sequence_base = np.unique(probed.base, return_inverse=True)
        changes, first_position = sender_changes(chunk, self.wiring, bases)
        positions = changes.shape[2]
        sequence = probed.batch.tokens.owner
        base = sequence_base[sequence]
        position = np.minimum(probed.batch.rank - first_position[base], positions - 1)
        place = (base * positions + position) * self._step_count + probed.step[sequence]
        by_step = _ByStep(upload(place, changes.device), len(bases) * positions, self._step_count)
        scores = []
        for gradients, factor in zip(probed.gradients, probed.factors, strict=True):
            scores.append(self._scores(self._at_receivers(chunk, gradients, factor, by_step), changes))
        chunk.store.drop("seen")
        if len(self.edges) == len(self.wiring.graph):
            return bases, scores
        edges = upload(self.edges, changes.device)
        return bases, [own.index_select(1, edges) for own in scores]

    def _scores(self, at_receivers: Iterable[_AtReceivers], changes: Changes) -> Float[Tensor, "base edge"]:
        """Of all edges. A layer's receivers share one product, since reading the changes is much of its cost."""
        graph = self.wiring.graph
        bases, _, positions, _ = changes.shape
        scores = changes.new_empty(bases, len(graph))
        for _, of_layer in groupby(at_receivers, lambda own: own.tap.layer):
            taps, gradients = zip(*of_layer, strict=True)
            by_base = [own.to(changes.device).unflatten(1, (bases, positions)).transpose(0, 1) for own in gradients]
            receivers = [self.wiring.receivers(tap).start for tap in taps]
            senders = changes[:, : graph.reach[receivers[-1]]]
            products = torch.cat(by_base, dim=1).flatten(2) @ senders.flatten(2).mT
            for first, own in zip(receivers, products.split([*map(len, gradients)], dim=1), strict=True):
                edges = own[..., : graph.reach[first]]
                scores.narrow(1, graph.first_edge[first], edges.shape[1:].numel()).view_as(edges).copy_(edges)
        return scores

    def _at_receivers(
        self, chunk: Chunk, gradients: dict[Tap, Activation], factor: Float[Tensor, " token"], by_step: "_ByStep"
    ) -> Iterator[_AtReceivers]:
        """The gradients at the receivers' own streams, before their norms, summed over the steps."""
        wiring = self.wiring

        def seen(site: str, layer: int) -> Activation:
            return wide(chunk.store[StoreKey("seen", len(factor)), Tap(site, layer)])

        for tap in self._probed_taps():
            gradient = gradients[tap] * factor.to(gradients[tap].device)[:, None, None]
            block = wiring.blocks[tap.layer]
            if tap.site in PROJECTIONS:
                stream = seen("resid_pre", tap.layer)[:, 0]
                weight, bias = wiring.projection(tap, stream)
                found = _through_norm(block.attention_norm, stream, gradient, seen(*tap) - bias, weight, by_step)
            elif tap.site == "mlp_in":
                stream = wiring.mlp_stream(seen("resid_pre", tap.layer), seen("attn_out", tap.layer))[:, 0]
                gained = block.mlp_norm.centered(gradient * block.mlp_norm.gain)
                output = block.mlp_norm.standardized(stream)[:, None]
                found = _through_norm(block.mlp_norm, stream, gained, output, None, by_step)
            else:
                found = by_step(gradient).sum(1).transpose(0, 1)
            yield _AtReceivers(tap, found)


@dataclass(frozen=True)
class _ByStep:
    """Lays a pass's tokens out by position and step. Padding has no gradient, so it may land anywhere."""

    place: Int[Tensor, " token"]
    positions: int
    steps: int

    def __call__(self, values: Float[Tensor, "token *rest"]) -> Float[Tensor, "position step *rest"]:
        table = values.new_zeros(self.positions * self.steps, *values.shape[1:])
        return table.index_add_(0, self.place.to(values.device), values).unflatten(0, (self.positions, self.steps))


def _through_norm(
    norm: Norm,
    stream: Float[Tensor, "token width"],
    gradient: Float[Tensor, "token receiver feature"],
    output: Float[Tensor, "token receiver feature"],
    weight: Float[Tensor, "receiver feature width"] | None,
    by_step: _ByStep,
) -> Float[Tensor, "receiver position width"]:
    """From the gradient at `output = weight @ standardized(stream)` to that at the stream.

    Standardizing divides by the spread and takes out the part along the stream itself. Both can be done on the
    narrow side of the matrix, so that the steps are added up before it.
    """
    gradient = gradient / norm.spread(stream)[..., None]
    summed = by_step(gradient).sum(1).transpose(0, 1)
    direct = summed if weight is None else summed @ norm.centered(weight)
    if norm.eps is None:
        return direct
    along = by_step((gradient * output).sum(-1) / stream.shape[1])
    return direct - einsum(
        along,
        by_step(norm.standardized(stream)),
        "position step receiver, position step width -> receiver position width",
    )
