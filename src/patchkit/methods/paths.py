"""Path patching (Wang et al.): a sender's change reaches the receivers through MLPs, but no other head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchkit.errors import PatchkitError, is_integer
from patchkit.methods.exact import Exact, Patched
from patchkit.models.sites import Sites
from patchkit.planning.edits import Edit, Operation, Source
from patchkit.planning.passes import Pass
from patchkit.planning.ragged import Index, Ragged
from patchkit.planning.taps import Tap
from patchkit.planning.tree import PADDING
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.forward import Order

Receivers = dict[Tap, list[int]]  # empty for the logits


def find_receivers(receivers: Any, sites: Sites, senders: Sequence[int]) -> Receivers:
    if len(sites.layers("head")) < len(sites.blocks):
        raise PatchkitError(
            "Path patching holds every head fixed, and this model mixes tokens in layers that have no heads. "
            "Use patch_sweep."
        )
    if isinstance(receivers, str) and receivers == "logits":
        return {}
    form = 'Pass "logits", or a list such as [("q", 9, 6), ("v", 8, 10)] of (input, layer, head).'
    if not isinstance(receivers, list | tuple) or not receivers:
        raise PatchkitError(f"Unknown receivers {receivers!r}. {form}")
    found: Receivers = {}
    for receiver in [receivers] if isinstance(receivers[0], str) and len(receivers) == 3 else receivers:
        if not isinstance(receiver, list | tuple) or len(receiver) != 3 or receiver[0] not in ("q", "k", "v"):
            raise PatchkitError(f"Unknown receiver {receiver!r}. {form}")
        site, layer, head = receiver
        try:
            heads = sites.place(site, layer).units
        except PatchkitError as error:
            raise PatchkitError(f"The receiver {receiver!r} does not exist. {error}") from None
        if not (is_integer(head) and 0 <= head < heads):
            kind = "heads" if site == "q" else "key-value heads"
            raise PatchkitError(f"The receiver {receiver!r} does not exist. Choose from {kind} 0 to {heads - 1}.")
        if layer <= min(senders):
            raise PatchkitError(
                f"No sender precedes the receiver {receiver!r}: the first sender is in layer {min(senders)}. "
                "Choose a later receiver, or earlier layers=."
            )
        found.setdefault(Tap(site, int(layer)), []).append(int(head))
    return found


@dataclass(frozen=True)
class Paths(Exact):
    receivers: Receivers

    def _held_layers(self, engine: Engine) -> range:
        stop = max((tap.layer for tap in self.receivers), default=len(engine.sites.blocks))
        return range(min(tap.layer for tap in self.cells.taps), stop)

    def needs(self, engine: Engine, cells: Index) -> Needs:
        needs = super().needs(engine, cells)
        return replace(
            needs,
            taps={*needs.taps, *(Tap("head", layer) for layer in self._held_layers(engine))},
            entries=sorted({*needs.entries, *map(engine.depth_for, self.receivers)}),
            # With every head held, nothing moves from an earlier position to where the answer is read.
            last_only=not self.receivers,
        )

    def _order(self, chunk: Chunk, patched: Patched, work: Pass) -> Order:
        """Every head is held at its own activation, but for the sender."""
        layers, senders = self._held_layers(chunk.engine), self._restorations(chunk, patched, work)
        skipped = set(filter(chunk.engine.can_skip_attention, layers)) - {tap.layer for tap in self.receivers}
        heads = [Tap("head", layer) for layer in layers if layer not in skipped]
        return replace(
            chunk.order(work, chunk.kept.edits(work, heads, Operation.REPLACE) + senders), held_layers=skipped
        )

    def _run(self, chunk: Chunk, patched: Patched) -> Outputs:
        """With receivers, one run records what reaches them, and a second delivers that alone."""
        if not self.receivers:
            return super()._run(chunk, patched)
        strands = patched.strands
        tokens = Ragged(chunk.tree.nodes.counts[strands.like] - strands.start)
        received = Source("received", 1 + tokens.total)
        sender_layer = np.array([tap.layer for tap in self.cells.taps])[self.cells.tap[self.cells.members.starts]]

        def reached(work: Pass, tap: Tap) -> tuple[Index, Index]:
            """The tokens whose sender comes before a receiver, and their rows of what is received."""
            strand = work.strands.number[work.tokens.owner]
            chosen = np.flatnonzero((sender_layer[patched.cell[strand]] < tap.layer) & (work.node != PADDING))
            return chosen, 1 + tokens.starts[strand[chosen]] + work.tokens.rank[chosen]

        def delivery(work: Pass) -> Order:
            edits = []
            for tap, heads in self.receivers.items():
                units, (chosen, rows) = np.unique(heads), reached(work, tap)
                target = chosen.repeat(len(units)), rows.repeat(len(units)), np.tile(units, len(chosen))
                edits.append(Edit(tap, Operation.REPLACE, received, *target))
            return chunk.order(work, edits)

        stop_at = Tap("head", max(tap.layer for tap in self.receivers))
        for work in chunk.engine.passes(chunk.tree, strands):
            order = self._order(chunk, patched, work)
            records = [Edit(tap, Operation.RECORD, received, *reached(work, tap)) for tap in self.receivers]
            chunk.engine.run(replace(order, edits=[*order.edits, *records], stop_at=stop_at), chunk.store)
        entry = np.full_like(strands.entry, min(map(chunk.engine.depth_for, self.receivers)))
        outputs = chunk.run(replace(strands, entry=entry), patched.first_read, delivery)
        chunk.store.drop(received)
        return outputs
