"""What is kept between passes, and making a pass's edits with it."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from patchkit.models.sites import Activation
from patchkit.planning.edits import Edit, Operation, Source
from patchkit.planning.taps import Tap
from patchkit.runtime.device import Indices


class Store(dict[tuple[Source, Hashable], Tensor]):
    """A table of rows for each source and tap."""

    def record(self, source: Source, name: Hashable, rows: Tensor, values: Tensor) -> None:
        if (source, name) not in self:
            self[source, name] = values.new_empty(source.size, *values.shape[1:])
            self[source, name][0] = 0  # for padding to read
        self[source, name].index_copy_(0, rows, values.detach())

    def drop(self, source: Source) -> None:
        for key in [key for key in self if key[0] == source]:
            del self[key]


def arrays_of(edits: Sequence[Edit]) -> Iterator[np.ndarray | None]:
    return (array for edit in edits for array in (edit.tokens, edit.rows, edit.units))


class Editor:
    """The edits of one pass."""

    def __init__(self, edits: Sequence[Edit], store: Store, indices: Indices) -> None:
        self.store, self.indices = store, indices
        self.at: dict[Tap, list[Edit]] = {}
        for edit in edits:
            self.at.setdefault(edit.tap, []).append(edit)

    def apply(self, tap: Tap, activation: Activation, first_token: int = 0) -> Activation:
        """`activation` is of the pass's tokens from `first_token` on, as far as they have joined."""
        for edit in self.at.get(tap, ()):
            first, stop = np.searchsorted(edit.tokens, [first_token, first_token + len(activation)]).tolist()
            if first < stop:
                activation = self._make(edit, slice(first, stop), activation, first_token)
        return activation

    def _make(self, edit: Edit, present: slice, activation: Activation, first_token: int) -> Activation:
        key = edit.source, edit.tap
        if edit.operation is Operation.PROBE:
            self.store[key] = activation.new_zeros(()).expand_as(activation).requires_grad_()
            return activation + self.store[key]

        def index(array: np.ndarray) -> Tensor:
            whole = self.indices(array, activation.device)
            return whole if present.stop - present.start == len(array) else whole[present]

        def tokens() -> Tensor:
            return index(edit.tokens) - first_token if first_token else index(edit.tokens)

        everywhere = edit.units is None and _is_range(edit.tokens[present], len(activation))
        if edit.operation is Operation.RECORD:
            self.store.record(
                *key, index(edit.rows), activation if everywhere else activation.index_select(0, tokens())
            )
            return activation
        table = self.store[key]
        if edit.units is not None:
            units = index(edit.units)
            return activation.index_put((tokens(), units), table[index(edit.rows), units])
        values = table.index_select(0, index(edit.rows))
        if edit.operation is Operation.ADD:  # in the wider of the two types, with one rounding
            values = activation.index_select(0, tokens()) + values
        if values.dtype != activation.dtype:
            values = values.to(activation.dtype)
        return values if everywhere else torch.index_copy(activation, 0, tokens(), values)


def _is_range(tokens: np.ndarray, count: int) -> bool:
    return len(tokens) == count and bool((np.diff(tokens) == 1).all())
