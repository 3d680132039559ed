"""Path patching (Wang et al.): a sender's change reaches the receivers through MLPs, but no other head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchkit.errors import PatchkitError, is_integer
from patchkit.methods.exact import Exact, PatchedSequences
from patchkit.models.sites import Sites
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index, Ragged
from patchkit.planning.tree import PADDING
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.edits import Record, StoreKey, Write
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import PassPlan
from patchkit.sites import Tap

ReceivingHeads = dict[Tap, list[int]]  # the heads at each tap, and none at an MLP; empty for the logits

_FORM = 'Pass "logits", or a list such as [("q", 9, 6), ("v", 8, 10), ("mlp", 11)].'


def find_receivers(receivers: object, sites: Sites, senders: Sequence[int]) -> ReceivingHeads:
    if len(sites.layers("head")) < len(sites.blocks):
        raise PatchkitError(
            "Path patching holds every head fixed, and this model mixes tokens in layers that have no heads. "
            "Use patch_sweep."
        )
    if isinstance(receivers, str) and receivers == "logits":
        return {}
    if not isinstance(receivers, list | tuple) or not receivers:
        raise PatchkitError(f"Unknown receivers {receivers!r}. {_FORM}")
    found: ReceivingHeads = {}
    for receiver in [receivers] if isinstance(receivers[0], str) and receivers[1:] else receivers:
        tap, heads = _parsed(receiver, sites)
        if senders_stop(tap) <= min(senders):
            raise PatchkitError(
                f"No sender precedes the receiver {receiver!r}: the first sender is in layer {min(senders)}. "
                "Choose a later receiver, or earlier layers=."
            )
        found.setdefault(tap, []).extend(heads)
    return found


def _parsed(receiver: object, sites: Sites) -> tuple[Tap, list[int]]:
    sizes = {"q": 3, "k": 3, "v": 3, "mlp": 2}
    if not (isinstance(receiver, list | tuple) and receiver and sizes.get(str(receiver[0])) == len(receiver)):
        raise PatchkitError(f"Unknown receiver {receiver!r}. {_FORM}")
    site, layer, *heads = receiver
    try:
        count = sites.place("mlp_out" if site == "mlp" else site, layer).units
    except PatchkitError as error:
        raise PatchkitError(f"The receiver {receiver!r} does not exist. {error}") from None
    tap = Tap("mlp_in" if site == "mlp" else site, int(layer))
    if tap not in sites.places:
        raise PatchkitError(f"The receiver {receiver!r} has an input that cannot be found. Choose heads or the logits.")
    if not all(is_integer(head) and 0 <= head < count for head in heads):
        kind = "heads" if site == "q" else "key-value heads"
        raise PatchkitError(f"The receiver {receiver!r} does not exist. Choose from {kind} 0 to {count - 1}.")
    return tap, [int(head) for head in heads]


def senders_stop(receiver: Tap) -> int:
    """The first layer whose heads come too late for a receiver."""
    return receiver.layer + (receiver.site == "mlp_in")


@dataclass(frozen=True)
class Paths(Exact):
    only_writes_cells = False

    receivers: ReceivingHeads

    def _held_layers(self, engine: Engine) -> range:
        stop = max(map(senders_stop, self.receivers), default=len(engine.sites.blocks))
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

    def _passes(self, chunk: Chunk, patched: PatchedSequences) -> Iterator[PassPlan]:
        """With receivers, a first run records what reaches them, and a second delivers that alone."""
        sequences = patched.sequences
        if not self.receivers:
            yield from (self._with_heads_held(chunk, patched, batch) for batch in chunk.batches(sequences))
            return
        tokens = Ragged(chunk.tree.nodes.counts[sequences.original] - sequences.start)
        received = StoreKey("received", 1 + tokens.total)
        sender_layer = self.cells.layer[self.cells.members.starts][patched.cell]

        def reached(batch: Batch, tap: Tap) -> tuple[Index, Index]:
            """The tokens whose sender comes before a receiver, and their rows of what is received."""
            sequence = batch.sequences.number[batch.tokens.owner]
            chosen = np.flatnonzero((sender_layer[sequence] < senders_stop(tap)) & (batch.node != PADDING))
            return chosen, 1 + tokens.starts[sequence[chosen]] + batch.tokens.rank[chosen]

        def record(batch: Batch, tap: Tap) -> Record:
            chosen, rows = reached(batch, tap)
            return Record(tap, chosen, received, rows)

        def delivery(batch: Batch, tap: Tap) -> Write:
            chosen, rows = reached(batch, tap)
            units = np.unique(self.receivers[tap] or [0])
            count = len(units)
            return Write(tap, chosen.repeat(count), received, rows.repeat(count), units=np.tile(units, len(chosen)))

        last = max(self.receivers, key=lambda tap: (tap.layer, senders_stop(tap)))
        stop_at = Tap("mlp_out" if last.site == "mlp_in" else "head", last.layer)
        for batch in chunk.batches(sequences):
            plan = self._with_heads_held(chunk, patched, batch)
            records = [record(batch, tap) for tap in self.receivers]
            chunk.engine.run(replace(plan, edits=[*plan.edits, *records], stop_at=stop_at), chunk.store)
        entry = np.full_like(sequences.entry, min(map(chunk.engine.depth_for, self.receivers)))
        for batch in chunk.batches(replace(sequences, entry=entry)):
            yield chunk.plan(batch, [delivery(batch, tap) for tap in self.receivers])
        chunk.store.drop("received")

    def _with_heads_held(self, chunk: Chunk, patched: PatchedSequences, batch: Batch) -> PassPlan:
        """Every head is held at its own activation, but for the sender."""
        engine = chunk.engine
        heads = [Tap("head", layer) for layer in self._held_layers(engine)]
        receiving = {tap.layer for tap in self.receivers if tap.site != "mlp_in"}
        skippable = {tap.layer for tap in heads if engine.can_skip_attention(tap.layer) and not engine.is_given(tap)}
        idle = skippable - receiving  # there, attention need not run at all
        holds = chunk.stored.holds(batch, [tap for tap in heads if tap.layer not in idle])
        return replace(chunk.plan(batch, [*holds, *self._edits(chunk, patched, batch)]), held_layers=idle)
