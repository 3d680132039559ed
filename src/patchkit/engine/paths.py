"""Path patching (Wang et al.): a sender's change reaches the receivers through MLPs, but no other head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from patchkit.engine.arrays import Index, beside
from patchkit.engine.batches import Batch
from patchkit.engine.exact import Exact, Rows
from patchkit.engine.patches import restores
from patchkit.engine.plan import Plan
from patchkit.engine.runner import Edit, Runner
from patchkit.engine.runs import Gathered, Runs
from patchkit.errors import PatchkitError, is_integer
from patchkit.models.sites import Activation, Sites, Tap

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


class Paths(Exact):
    def __init__(self, runner: Runner, plan: Plan, direction: str, receivers: Receivers) -> None:
        super().__init__(runner, plan, direction)
        self.receivers = receivers
        self.forks = False  # a fork would need the keys of two passes
        layers = [tap.layer for tap in receivers]
        self._first_receiver, self._last_receiver = min(layers, default=0), max(layers, default=None)
        stop = len(runner.sites.blocks) if self._last_receiver is None else self._last_receiver
        self._frozen = [Tap("head", layer) for layer in range(min(tap.layer for tap in plan.taps), stop)]

    @property
    def taps(self) -> set[Tap]:
        return {*super().taps, *self._frozen, *self.receivers, Tap("resid_pre", self._first_receiver)}

    def _starts(self, runs: Runs, cells: Index, differs: np.ndarray | None) -> np.ndarray:
        if differs is not None and not self.receivers:
            # With every head fixed, nothing moves from an earlier position to where the answer is read.
            differs = differs & (np.arange(runs.width) >= runs.last[runs.sample_example, None, None])
        return super()._starts(runs, cells, differs)

    def _run(self, runs: Runs, rows: Rows, batch: Batch, hidden: Gathered, cache: Any) -> None:
        senders = restores(runs, self.plan, rows.cell, rows.source, batch)

        def hold(tap: Tap, activation: Activation) -> Activation:
            fixed = runs.stored(tap, rows.base[: len(activation)], batch)
            return senders[tap](fixed) if tap in senders else fixed

        edits: dict[Tap, Edit] = {tap: partial(hold, tap) for tap in self._frozen}
        if self.receivers:
            # A row that joins after a receiver's layer leaves that receiver as it was.
            received = {tap: runs.stored(tap, rows.base, batch) for tap in self.receivers}
            edits |= {tap: _recorder(received[tap]) for tap in self.receivers}
            self.runner.run(replace(self._pass(runs, rows, batch, edits, cache), last_layer=self._last_receiver))
            edits = {tap: partial(_deliver, received[tap], heads) for tap, heads in self.receivers.items()}
            rows = replace(rows, entry=np.full_like(rows.entry, 2 * self._first_receiver))
        self._read(runs, rows, batch, hidden, self._pass(runs, rows, batch, edits, cache))


def _recorder(store: Activation) -> Callable[[Activation], Activation]:
    def record(activation: Activation) -> Activation:
        store[: len(activation)] = activation
        return activation

    return record


def _deliver(received: Activation, heads: list[int], activation: Activation) -> Activation:
    index = beside(activation, np.unique(heads))
    return activation.index_copy(2, index, received.index_select(2, index))
