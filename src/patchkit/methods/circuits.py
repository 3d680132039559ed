"""Running a circuit: the clean prompt, with everything outside the circuit corrupted or ablated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.circuits.circuit import Circuit
from patchkit.methods.edges import replacer
from patchkit.methods.exact import Exact, Patched
from patchkit.models.sites import Activation
from patchkit.models.wiring import PROJECTIONS, Wiring
from patchkit.patchers import Patch, Position, Shape
from patchkit.planning.cells import Outside
from patchkit.planning.edits import Edit, Operation
from patchkit.planning.passes import Pass
from patchkit.planning.ragged import NEVER, Index, groups
from patchkit.planning.taps import UNIT_AXIS, Tap
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import upload
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.store import Editor
from patchkit.runtime.unembedding import wide


def patches_outside(circuit: Circuit, shape: Shape) -> list[Patch]:
    """The rest of the sites that a circuit of patches names, at all positions."""
    inside: dict[tuple[str, int], dict[int | None, list[Position]]] = {}
    for patch in circuit.patches:
        inside.setdefault((patch.site, patch.layer), {}).setdefault(patch.unit, []).append(patch.at)  # type: ignore[arg-type]
    patches = []
    for site, layer in [Tap(own, layer) for own in circuit.sites for layer in shape.layers(own)]:
        members = inside.get((site, layer), {})
        by_unit = site in UNIT_AXIS and members.keys() - {None}
        for unit in range(shape.units(site, layer)) if by_unit else [None]:
            kept = tuple(dict.fromkeys([*members.get(None, ()), *members.get(unit, ())]))
            if circuit.inverted and kept:
                patches.append(Patch(site, layer, at=Outside(Outside(kept)), unit=unit))  # type: ignore[arg-type]
            elif not circuit.inverted and "all" not in kept:
                patches.append(Patch(site, layer, at=Outside(kept), unit=unit))  # type: ignore[arg-type]
    # The whole model is a circuit too. A cell needs a member, so it gets one that changes nothing.
    return patches or [Patch("resid_pre", 0, value="clean")]


@dataclass(frozen=True)
class Circuits(Exact):
    """Each cell is what lies outside a circuit. One more, the last, is the empty circuit's."""

    empty: int

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return super().needs(engine, np.append(cells, self.empty))

    def reference(self, chunk: Chunk) -> Outputs:
        sample = np.arange(len(chunk.samples))
        starts = self._starts(chunk, np.array([self.empty]))[:, 0]
        return self.patch(chunk, sample, np.full_like(sample, self.empty), starts)[0]


@dataclass(frozen=True)
class EdgeCircuits(Circuits):
    """One pass runs a whole circuit: a receiver gets the stream plus the changes of the senders that it is cut from."""

    wiring: Wiring
    masks: Sequence[Bool[np.ndarray, " edge"]]  # the edges in each circuit

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return Needs(self.wiring.senders, self.cells, [engine.depth_for(self.wiring.input)], self.direction)

    def _entries(self, engine: Engine, cells: Index) -> Index:
        return np.full_like(cells, engine.depth_for(self.wiring.input))

    def _starts(self, chunk: Chunk, cells: Index) -> Int[np.ndarray, "sample cell"]:
        is_whole = np.array([self.masks[cell].all() for cell in cells]) & chunk.engine.tier.layers
        return np.where(is_whole, NEVER, chunk.alignment.start[:, None])

    def _run(self, chunk: Chunk, patched: Patched) -> Outputs:
        graph, budget = self.wiring.graph, chunk.engine.budget
        changes_bytes = 4 * len(graph.senders) * graph.width * budget.tokens  # if a pass were full
        share = -(-changes_bytes // max(2 * budget.store, 1))
        passes = (chunk.engine.passes(chunk.tree, patched.strands[own], share=share) for _, own in groups(patched.cell))
        return chunk.run_passes(chain.from_iterable(passes), patched.first_read, partial(self._order, chunk, patched))

    def _edits(self, chunk: Chunk, patched: Patched, work: Pass) -> list[Edit]:
        graph, number = self.wiring.graph, work.strands.number
        is_cut = np.zeros((len(graph.receivers), len(graph.senders)), dtype=np.float32)
        is_cut[graph.edge_receiver, graph.edge_sender] = ~self.masks[patched.cell[number[0]]]
        rewiring = _Rewiring(
            self.wiring, upload(is_cut, chunk.engine.device), replacer(chunk, work, patched.base[number])
        )
        every = np.arange(work.tokens.total)
        return [Edit(tap, Operation.REWIRE, None, every, function=partial(step, tap)) for tap, step in rewiring.steps()]


class _Rewiring:
    """Follows one pass, noting what each sender's replacement would change and handing that to the receivers."""

    def __init__(self, wiring: Wiring, is_cut: Float[Tensor, "receiver sender"], replacements: Editor) -> None:
        self.wiring, self.is_cut, self.replacements = wiring, is_cut, replacements
        self.changes: Float[Tensor, "sender token width"] = torch.empty(0)
        self.stream = self.attention = torch.empty(0)
        self.head_streams: dict[str, Float[Tensor, "head token width"]] = {}

    def steps(self) -> Iterator[tuple[Tap, Callable[[Tap, Activation], Activation]]]:
        yield from ((tap, self._send) for tap in self.wiring.senders)
        for layer in range(self.wiring.graph.layers):
            yield Tap("resid_pre", layer), self._enter_block
            yield Tap("attn_out", layer), self._note_attention
            yield from ((Tap(site, layer), self._receive_heads) for site in PROJECTIONS)
            yield Tap("mlp_in", layer), self._receive_mlp
        yield self.wiring.final_stream, lambda tap, stream: (stream + self._gathered(tap).transpose(0, 1)).to(stream)

    def _send(self, tap: Tap, activation: Activation) -> Activation:
        current = wide(activation)
        change = self.wiring.change(tap, current, self.replacements.apply(tap, current))
        if tap == self.wiring.input:
            self.changes = change.new_empty(len(self.wiring.graph.senders), *change.shape[1:])
        self.changes.narrow(0, self.wiring.first_sender(tap), len(change)).copy_(change)
        return activation

    def _enter_block(self, tap: Tap, activation: Activation) -> Activation:
        """The streams of q, k and v come from one product, since reading the changes is most of its cost."""
        self.stream = wide(activation)[:, 0].clone()
        streams = self._gathered(*(Tap(site, tap.layer) for site in PROJECTIONS)).add_(self.stream)
        self.head_streams = dict(zip(PROJECTIONS, streams.chunk(len(PROJECTIONS)), strict=True))
        return activation

    def _note_attention(self, tap: Tap, activation: Activation) -> Activation:
        self.attention = wide(activation)[:, 0].clone()
        return activation

    def _gathered(self, *taps: Tap) -> Float[Tensor, "receiver token width"]:
        """What the cut edges add to the stream of each receiver, at taps that follow one another."""
        receivers = slice(self.wiring.receivers(taps[0]).start, self.wiring.receivers(taps[-1]).stop)
        senders = self.changes[: self.wiring.graph.reach[receivers.start]]
        weights = self.is_cut[receivers, : len(senders)].to(senders)
        return (weights @ senders.flatten(1)).unflatten(1, senders.shape[1:]).to(self.stream.device)

    def _receive_heads(self, tap: Tap, activation: Activation) -> Activation:
        streams = self.wiring.blocks[tap.layer].attention_norm.standardized(self.head_streams[tap.site])
        weight, bias = self.wiring.projection(tap, self.stream)
        projected = torch.baddbmm(bias[:, None], streams, weight.mT)
        return rearrange(projected, "head token feature -> token head feature").to(activation)

    def _receive_mlp(self, tap: Tap, activation: Activation) -> Activation:
        stream = self.wiring.mlp_stream(self.stream, self.attention) + self._gathered(tap)[0]
        return self.wiring.blocks[tap.layer].mlp_norm(stream)[:, None].to(activation)
