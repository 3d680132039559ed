"""Running a circuit: the clean prompt, with everything outside the circuit corrupted or ablated."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from jaxtyping import Bool, Int

from patchkit.circuits.circuit import Circuit
from patchkit.methods.edges import replacer
from patchkit.methods.exact import Exact, PatchedSequences
from patchkit.methods.rewiring import Rewiring, Routes
from patchkit.methods.wiring import Wiring
from patchkit.patchers import Patch, Shape
from patchkit.planning.ragged import NEVER, Index, PerCell, groups
from patchkit.planning.where import Position, Side, Where
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.edits import Transform
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import Outputs, PassPlan
from patchkit.sites import UNIT_AXIS, Tap


def patches_outside(circuit: Circuit, shape: Shape) -> list[Patch]:
    """The rest of the sites that a circuit of patches names, at all positions."""
    inside: dict[Tap, dict[int | None, list[Position]]] = {}  # the members' positions, by tap and unit
    for patch in circuit.patches:
        inside.setdefault(Tap(patch.site, patch.layer), {}).setdefault(patch.unit, []).append(cast(Position, patch.at))
    patches = []
    for tap in [Tap(site, layer) for site in circuit.sites for layer in shape.layers(site)]:
        members = inside.get(tap, {})
        by_unit = tap.site in UNIT_AXIS and members.keys() - {None}
        for unit in range(shape.units(*tap)) if by_unit else [None]:
            kept = tuple(dict.fromkeys([*members.get(None, ()), *members.get(unit, ())]))
            if circuit.inverted and kept:
                patches.append(Patch(*tap, at=Where(kept, Side.INSIDE), unit=unit))
            elif not circuit.inverted and "all" not in kept:
                patches.append(Patch(*tap, at=Where(kept, Side.OUTSIDE), unit=unit))
    # The whole model is a circuit too. A cell needs a member, so it gets one that changes nothing.
    return patches or [Patch("resid_pre", 0, value="clean")]


@dataclass(frozen=True)
class Circuits(Exact):
    """Each cell is what lies outside a circuit. One more, the last, is the empty circuit's."""

    empty: int

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return super().needs(engine, np.append(cells, self.empty))

    def stand_ins(self, chunk: Chunk) -> Outputs:
        sample = np.arange(len(chunk.samples))
        starts = self._starts(chunk, np.array([self.empty]))[:, 0]
        return self.patch(chunk, sample, np.full_like(sample, self.empty), starts)[0]


@dataclass(frozen=True)
class EdgeCircuits(Circuits):
    """One pass runs a whole circuit."""

    only_writes_cells = False

    wiring: Wiring
    masks: Sequence[Bool[np.ndarray, " edge"]]  # the edges in each circuit

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return Needs(self.wiring.senders, self.cells, [engine.depth_for(self.wiring.input)], self.direction)

    def _entries(self, engine: Engine, cells: Index) -> PerCell:
        return np.full_like(cells, engine.depth_for(self.wiring.input))

    def _starts(self, chunk: Chunk, cells: Index) -> Int[np.ndarray, "sample cell"]:
        is_whole = np.array([self.masks[cell].all() for cell in cells]) & chunk.engine.tier.layers
        return np.where(is_whole, NEVER, chunk.placement.start[:, None])

    def _passes(self, chunk: Chunk, patched: PatchedSequences) -> Iterator[PassPlan]:
        graph = self.wiring.graph
        budget = chunk.engine.budget
        changes_bytes = 4 * len(graph.senders) * graph.width * budget.tokens  # if a pass were full
        share = math.ceil(changes_bytes / max(2 * budget.store, 1))
        for cell, own in groups(patched.cell):
            routes = Routes.of(graph, self.masks[cell])
            for batch in chunk.batches(patched.sequences[own], share=share):
                rewiring = Rewiring(self.wiring, routes, replacer(chunk, batch, patched.base[batch.sequences.number]))
                every = batch.every_token
                yield chunk.plan(batch, [Transform(tap, every, partial(step, tap)) for tap, step in rewiring.steps()])
