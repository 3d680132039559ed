"""What is kept between passes, and making a pass's edits with it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patchkit.models.sites import Activation
from patchkit.planning.alignment import StoreKey
from patchkit.planning.edits import Edit, Operation
from patchkit.runtime.device import Indices
from patchkit.sites import Tap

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
