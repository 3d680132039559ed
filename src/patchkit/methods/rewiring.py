"""One pass of a circuit of edges: a receiver gets all replacements, less the changes along the edges that it keeps.

Starting from the model's own stream would take the cut senders out by subtraction. Under a zero ablation that leaves
only rounding, which the receiver's norm would scale up to full size.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.graph import Graph
from patchkit.methods.wiring import PROJECTIONS, Wiring
from patchkit.models.sites import Activation
from patchkit.planning.ragged import Index, combined
from patchkit.runtime.device import Indices, upload, wide
from patchkit.runtime.edits import Editor
from patchkit.sites import Tap


class Routes(NamedTuple):
    """A circuit as a matrix. A layer's heads that have no edge in it act as one, so a small circuit's is small."""

    is_kept: Bool[np.ndarray, "row column"]
    row: Int[np.ndarray, " receiver"]
    column: Int[np.ndarray, " sender"]

    @staticmethod
    def of(graph: Graph, kept: Bool[np.ndarray, " edge"]) -> "Routes":
        is_kept = np.zeros((len(graph.receivers), len(graph.senders)), dtype=bool)
        is_kept[graph.is_edge] = kept
        receivers, row = _merged(np.any(is_kept, axis=1), graph.receiver_module)
        senders, column = _merged(np.any(is_kept, axis=0), graph.sender_module)
        return Routes(is_kept[receivers].take(senders, axis=1), row, column)


def _merged(has_edge: Bool[np.ndarray, " node"], module: Int[np.ndarray, " node"]) -> tuple[Index, Index]:
    """One node of each group, and each node's group. The groups go module by module."""
    own_name = np.where(has_edge, np.arange(len(has_edge)) + 1, 0)
    _, first, group = np.unique(combined(module, own_name), return_index=True, return_inverse=True)
    return first, group


class Rewiring:
    """Follows one pass, noting what each sender's replacement would change and handing that to the receivers."""

    def __init__(self, wiring: Wiring, routes: Routes, replacements: Editor) -> None:
        self.wiring = wiring
        self.routes = routes
        self.replacements = replacements
        self.index = Indices([routes.row, routes.column])
        self.weights: Float[Tensor, "row column"] = torch.empty(0)  # -1 for a kept edge, which undoes a change
        self.changes: Float[Tensor, "column token width"] = torch.empty(0)
        self.head_streams: Float[Tensor, "row token width"] = torch.empty(0)
        self.stream: Float[Tensor, "token width"] = torch.empty(0)  # with every sender so far replaced
        self.mlp_stream = self.stream  # the same, as far as this block's MLP sees it
        self.from_earlier_blocks = self.stream  # what their kept edges add to this block's MLP
        self.all_changes: Float[Tensor, "token width"] = torch.empty(0)  # their sum
        self.largest: Float[Tensor, "token 1"] = torch.empty(0)  # the size that the model's stream has reached
        self.first_head_row = 0

    def steps(self) -> Iterator[tuple[Tap, Callable[[Tap, Activation], Activation]]]:
        yield self.wiring.input, self._send_input
        for layer in range(self.wiring.graph.layers):
            yield Tap("resid_pre", layer), self._enter_block
            yield Tap("head", layer), self._send_heads
            yield Tap("mlp_out", layer), self._send_mlp
            yield from ((Tap(site, layer), self._receive_heads) for site in PROJECTIONS)
            yield Tap("mlp_in", layer), self._receive_mlp
        yield self.wiring.final_stream, self._receive_logits

    def _send_input(self, tap: Tap, activation: Activation) -> Activation:
        self.all_changes = torch.zeros_like(wide(activation)[:, 0])
        self.largest = torch.zeros_like(self.all_changes[:, :1])
        self.changes = self.all_changes.new_zeros(self.routes.is_kept.shape[1], *self.all_changes.shape)
        self.weights = -upload(self.routes.is_kept, self.changes.device).to(self.changes)
        self.stream = self._send(tap, activation)[:, 0].clone()
        return activation

    def _send_heads(self, tap: Tap, activation: Activation) -> Activation:
        output = self.wiring.attention_output(tap, wide(activation), self._send(tap, activation))
        self.stream = self.stream + output
        if not self.wiring.graph.parallel:
            self.mlp_stream = self.stream
        return activation

    def _send_mlp(self, tap: Tap, activation: Activation) -> Activation:
        self.stream = self.stream + self.wiring.scale * self._send(tap, activation)[:, 0]
        return activation

    def _send(self, tap: Tap, activation: Activation) -> Activation:
        """Notes the senders' changes, and gives their replacement."""
        current = wide(activation)
        replacement = self.replacements.apply(tap, current)
        change = self.wiring.change(tap, current, replacement)
        columns = self.index(self.routes.column, self.changes.device)
        own_columns = columns.narrow(0, self.wiring.first_sender(tap), len(change))
        self.changes.index_add_(0, own_columns, change.to(self.changes))
        self.all_changes += change.sum(0).to(self.all_changes)
        return replacement

    def _take_in_the_rest(self, activation: Activation) -> None:
        """What the model's stream holds that is no sender's and is not rounding: positions, or what a hook adds."""
        own = wide(activation)[:, 0]
        self.stream = self.stream.to(own.device)
        self.largest = self.largest.to(own.device).maximum(own.norm(dim=1, keepdim=True))
        rest = own + self.all_changes.to(own.device) - self.stream
        rounding = max(1e-4, 4 * torch.finfo(activation.dtype).eps) * self.largest
        self.stream = self.stream + rest.where(rest.norm(dim=1, keepdim=True) > rounding, 0)

    def _enter_block(self, tap: Tap, activation: Activation) -> Activation:
        """The streams of q, k, v and the MLP come from one product, since reading the changes is much of its cost."""
        self._take_in_the_rest(activation)
        self.mlp_stream = self.stream
        queries = Tap(PROJECTIONS[0], tap.layer)
        rows = self._rows(queries, Tap("mlp_in", tap.layer))
        gathered = self._gathered(rows, slice(self._columns_before(queries)))
        self.from_earlier_blocks = gathered[-1].clone()  # so that the rest can be freed
        self.head_streams = self.wiring.blocks[tap.layer].attention_norm.standardized(gathered[:-1].add_(self.stream))
        self.first_head_row = rows.start
        return activation

    def _rows(self, *taps: Tap) -> slice:
        """Those of whole modules, from the first tap to the last."""
        rows = self.routes.row[self.wiring.receivers(taps[0]).start : self.wiring.receivers(taps[-1]).stop]
        return slice(int(rows.min()), int(rows.max()) + 1)

    def _columns_before(self, tap: Tap) -> int:
        """How many of the first columns feed a tap."""
        earlier_senders = self.wiring.graph.reach[self.wiring.receivers(tap).start]
        return int(self.routes.column[:earlier_senders].max()) + 1

    def _gathered(self, rows: slice, columns: slice) -> Float[Tensor, "row token width"]:
        """What the kept edges from some columns add to each row's stream."""
        added = self.weights[rows, columns] @ self.changes[columns].flatten(1)
        return added.unflatten(1, self.changes.shape[1:]).to(self.stream.device)

    def _receive_heads(self, tap: Tap, activation: Activation) -> Activation:
        rows = self.index(self.routes.row, self.stream.device)[self.wiring.receivers(tap)] - self.first_head_row
        weight, bias = self.wiring.projection(tap, self.stream)
        projected = torch.baddbmm(bias[:, None], self.head_streams.index_select(0, rows), weight.mT)
        return rearrange(projected, "head token feature -> token head feature").to(activation)

    def _receive_mlp(self, tap: Tap, activation: Activation) -> Activation:
        own_heads = slice(self._columns_before(Tap(PROJECTIONS[0], tap.layer)), self._columns_before(tap))
        stream = self.mlp_stream + self.from_earlier_blocks + self._gathered(self._rows(tap), own_heads)[0]
        return self.wiring.blocks[tap.layer].mlp_norm(stream)[:, None].to(activation)

    def _receive_logits(self, tap: Tap, activation: Activation) -> Activation:
        self._take_in_the_rest(activation)
        return (self.stream + self._gathered(self._rows(tap), slice(None))[0])[:, None].to(activation)
