"""What is kept between passes, and the edits that read and write it during one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from patchkit.models.sites import Activation
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index
from patchkit.runtime.device import Indices
from patchkit.sites import Tap


@dataclass(frozen=True)
class StoreKey:
    """A table in the store for each tap, with `size` rows of [unit, feature]."""

    name: object
    size: int


class Operation(Enum):
    REPLACE = auto()  # activation = source
    ADD = auto()  # activation += source
    CALL = auto()  # activation = function(activation, source)
    SWAP = auto()  # the source's component in a basis takes the place of the activation's
    CUT = auto()  # attention scores become minus infinity
    MOVE = auto()  # some steps of the way to the source, while gradients pass as if nothing were done
    RECORD = auto()  # source = activation
    PROBE = auto()  # the source becomes a zero that is added to the activation, to take a gradient by
    REWIRE = auto()  # activation = function(activation), for all tokens of the pass at once


@dataclass(frozen=True)
class Edit:
    """At `tap`, token `tokens[i]` meets row `rows[i]` of the source: whole, or in unit `units[i]` alone.

    The tokens of an earlier sequence come first. Edits of one tap are made in the order of their list.
    """

    tap: Tap
    operation: Operation
    source: StoreKey | None  # None for zeros, or for a function that gets nothing
    tokens: Index
    rows: Index | None = None
    units: Index | None = None
    function: Any = None  # to CALL or REWIRE with; to SWAP, the basis; to MOVE, the steps in the whole way
    components: Index | None = None  # which to SWAP, or how many steps to MOVE; None for all
    columns: Bool[np.ndarray, "token position"] | None = None  # of a pattern; None for all
    item: Index | None = None  # which of the members given to `patch_edits` each token is for

    @property
    def arrays(self) -> tuple[np.ndarray | None, ...]:
        return self.tokens, self.rows, self.units, self.components, self.columns


@dataclass(frozen=True)
class Kept:
    """Which tokens of the clean and corrupted runs have their activations stored, and in which row."""

    source: StoreKey
    row: Index  # of each node of the tree; 0, which holds zeros, if it is not kept

    def edits(self, batch: Batch, taps: list[Tap], operation: Operation) -> list[Edit]:
        """Record the kept tokens of a pass, or hold them at their stored activations."""
        rows = self.row[batch.node]
        tokens = np.flatnonzero(rows)
        rows = rows[tokens]
        return [Edit(tap, operation, self.source, tokens, rows) for tap in taps]


def keep(slot: Index, nodes: Index) -> Kept:
    wanted = np.zeros(slot.max() + 1, dtype=bool)
    wanted[slot[nodes]] = True
    return Kept(StoreKey("runs", int(wanted.sum()) + 1), (np.cumsum(wanted) * wanted)[slot])


SWAPPED_AT_ONCE = 1024  # tokens; an autoencoder's features are many times as wide as an activation


class Store(dict[tuple[StoreKey, Hashable], Tensor]):
    """A table of rows for each source and tap."""

    def record(self, source: StoreKey, name: Hashable, rows: Tensor, values: Tensor) -> None:
        if (source, name) not in self:
            self[source, name] = values.new_empty(source.size, *values.shape[1:])
            self[source, name][0] = 0  # for padding to read
        self[source, name].index_copy_(0, rows, values.detach())

    def drop(self, name: str) -> None:
        for key in [key for key in self if key[0].name == name]:
            del self[key]


class Editor:
    """The edits of one pass."""

    def __init__(self, edits: Sequence[Edit], store: Store, indices: Indices) -> None:
        self.store, self.indices = store, indices
        self.at: dict[Tap, list[Edit]] = {}
        for edit in edits:
            self.at.setdefault(edit.tap, []).append(edit)

    @staticmethod
    def apart(edits: Sequence[Edit], store: Store) -> "Editor":
        """For use outside the pass's own hooks."""
        return Editor(edits, store, Indices(array for edit in edits for array in edit.arrays))

    def touches(self, tap: Tap, tokens: range) -> bool:
        return any(_present(edit, tokens).stop > _present(edit, tokens).start for edit in self.at.get(tap, ()))

    def apply(self, tap: Tap, activation: Activation, first_token: int = 0) -> Activation:
        """`activation` is of the pass's tokens from `first_token` on, as far as they have joined."""
        for edit in self.at.get(tap, ()):
            present = _present(edit, range(first_token, first_token + len(activation)))
            if present.start < present.stop:
                activation = self._make(edit, present, activation, first_token)
        return activation

    def _make(self, edit: Edit, present: slice, activation: Activation, first_token: int) -> Activation:
        if edit.operation is Operation.REWIRE:
            return edit.function(activation)
        if edit.operation is Operation.PROBE:
            assert edit.source is not None
            probe = self.store[edit.source, edit.tap] = activation.new_zeros(()).expand_as(activation).requires_grad_()
            return activation + probe
        part = EditPart(edit, present, self.store, self.indices, activation.device)
        everywhere = edit.units is None and _is_range(edit.tokens[present], len(activation))

        def tokens() -> Tensor:
            return part.index(edit.tokens) - first_token if first_token else part.index(edit.tokens)

        def current() -> Tensor:
            return activation if everywhere else part.pick(activation, tokens())

        if edit.operation is Operation.RECORD:
            assert edit.source is not None
            self.store.record(edit.source, edit.tap, part.index(edit.rows), current())
            return activation
        values = part.written(current)
        if values.dtype != activation.dtype:
            values = values.to(activation.dtype)
        if edit.units is not None:
            return activation.index_put((tokens(), part.index(edit.units)), values)
        return values if everywhere else torch.index_copy(activation, 0, tokens(), values)


@dataclass(frozen=True)
class EditPart:
    """Some tokens of an edit, on a device."""

    edit: Edit
    present: slice
    store: Store
    indices: Indices
    device: torch.device

    def index(self, array: np.ndarray | None) -> Tensor:
        assert array is not None
        whole = self.indices(array, self.device)
        return whole if self.present.stop - self.present.start == len(array) else whole[self.present]

    def pick(self, table: Activation, rows: Tensor) -> Tensor:
        """The edit's units in these rows."""
        return table.index_select(0, rows) if self.edit.units is None else table[rows, self.index(self.edit.units)]

    def other(self) -> Tensor | None:
        edit = self.edit
        if edit.source is None:
            return None
        table = self.store[edit.source, edit.tap]
        return self.pick(table if table.device == self.device else table.to(self.device), self.index(edit.rows))

    def written(self, read_current: Callable[[], Tensor]) -> Tensor:
        """The new values. The current ones are gathered only if they are needed."""
        edit, other = self.edit, self.other()
        if edit.operation is Operation.REPLACE and other is not None and edit.columns is None:
            return other
        current = read_current()
        if edit.operation in (Operation.CALL, Operation.SWAP):
            rows = None if other is None else other.flatten(1).to(current.dtype)
            if edit.operation is Operation.SWAP:
                return self._swapped(current.flatten(1), rows).view_as(current)
            return edit.function(current.flatten(1).clone(), rows).reshape(current.shape)
        if other is None:
            other = torch.full_like(current, -torch.inf if edit.operation is Operation.CUT else 0)
        if edit.operation is Operation.MOVE:
            gap = (other - current).detach()
            return current + (
                gap
                if edit.components is None
                else gap * (self.index(edit.components).to(gap.dtype) / edit.function)[:, None, None]
            )
        if edit.columns is not None:
            columns = self.index(edit.columns).bool()
            return other.where(columns if edit.units is not None else columns[:, None], current)
        return current + other if edit.operation is Operation.ADD else other

    def _swapped(self, current: Tensor, other: Tensor | None) -> Tensor:
        edit, pieces = self.edit, []
        for start in range(0, len(current), SWAPPED_AT_ONCE):
            rows = slice(start, start + SWAPPED_AT_ONCE)
            components = None if edit.components is None else self.index(edit.components)[rows]
            pieces.append(edit.function.swap(current[rows], None if other is None else other[rows], components))
        return torch.cat(pieces)


def _present(edit: Edit, tokens: range) -> slice:
    """Which of an edit's tokens are among these."""
    return slice(*np.searchsorted(edit.tokens, [tokens.start, tokens.stop]).tolist())


def _is_range(tokens: np.ndarray, count: int) -> bool:
    return len(tokens) == count and bool((np.diff(tokens) == 1).all())
