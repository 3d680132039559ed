"""Running a circuit: the clean prompt, with everything outside the circuit corrupted or ablated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from jaxtyping import Bool, Int

from patchkit.circuits.circuit import Circuit
from patchkit.methods.edges import replacer
from patchkit.methods.exact import Exact, Patched
from patchkit.methods.rewiring import Rewiring, Routes
from patchkit.methods.wiring import Wiring
from patchkit.patchers import Patch, Shape
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import NEVER, Index, groups
from patchkit.planning.where import Position, Side, Where
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.edits import Edit, Operation
from patchkit.runtime.engine import Engine, Outputs
from patchkit.sites import UNIT_AXIS, Tap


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
                patches.append(Patch(site, layer, at=Where(kept, Side.INSIDE), unit=unit))
            elif not circuit.inverted and "all" not in kept:
                patches.append(Patch(site, layer, at=Where(kept, Side.OUTSIDE), unit=unit))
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
    """One pass runs a whole circuit."""

    wiring: Wiring
    masks: Sequence[Bool[np.ndarray, " edge"]]  # the edges in each circuit

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return Needs(self.wiring.senders, self.cells, [engine.depth_for(self.wiring.input)], self.direction)

    def _entries(self, engine: Engine, cells: Index) -> Index:
        return np.full_like(cells, engine.depth_for(self.wiring.input))

    def _starts(self, chunk: Chunk, cells: Index) -> Int[np.ndarray, "sample cell"]:
        is_whole = np.array([self.masks[cell].all() for cell in cells]) & chunk.engine.tier.layers
        return np.where(is_whole, NEVER, chunk.placement.start[:, None])

    def _run(self, chunk: Chunk, patched: Patched) -> Outputs:
        graph, budget = self.wiring.graph, chunk.engine.budget
        changes_bytes = 4 * len(graph.senders) * graph.width * budget.tokens  # if a pass were full
        share = -(-changes_bytes // max(2 * budget.store, 1))
        passes = (
            chunk.engine.passes(chunk.tree, patched.sequences[own], share=share) for _, own in groups(patched.cell)
        )
        return chunk.run_passes(chain.from_iterable(passes), patched.first_read, partial(self._order, chunk, patched))

    def _edits(self, chunk: Chunk, patched: Patched, batch: Batch) -> list[Edit]:
        number, every = batch.sequences.number, np.arange(batch.tokens.total)
        routes = Routes.of(self.wiring.graph, self.masks[patched.cell[number[0]]])
        rewiring = Rewiring(self.wiring, routes, replacer(chunk, batch, patched.base[number]))
        return [Edit(tap, Operation.REWIRE, None, every, function=partial(step, tap)) for tap, step in rewiring.steps()]
