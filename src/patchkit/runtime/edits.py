"""What is stored between passes, and the edits that read and write it during one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from patchkit.models.sites import Activation
from patchkit.models.terms import Terms
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index, Mask, PerNode
from patchkit.planning.tree import TokenTree
from patchkit.runtime.arithmetic import widening_resumed
from patchkit.runtime.device import Indices
from patchkit.sites import Tap
from patchkit.values import REPLACE, Combination, Components, Patched


@dataclass(frozen=True)
class StoreKey:
    """Names a table in the store for each tap, with `size` rows of [unit, feature]."""

    name: object
    size: int


class Store(dict[tuple[StoreKey, Hashable], Tensor]):
    """A table of rows for each key and tap."""

    def record(self, key: StoreKey, tap: Hashable, rows: Tensor, values: Tensor) -> None:
        if (key, tap) not in self and isinstance(values, Terms):
            self[key, tap] = Terms.zeros(key.size, values)
        elif (key, tap) not in self:
            self[key, tap] = values.new_empty(key.size, *values.shape[1:])
            self[key, tap][0] = 0  # for padding to read
        table = self[key, tap]
        copy_in = table.index_copy if isinstance(table, Terms) else table.index_copy_
        self[key, tap] = copy_in(0, rows, values.detach())

    def drop(self, name: str) -> None:
        for key in [key for key in self if key[0].name == name]:
            del self[key]


@dataclass(frozen=True)
class Present:
    """Those of an edit's tokens that are in an activation, with the means to index by them on its device."""

    among: slice  # of the edit's tokens
    store: Store
    indices: Indices
    device: torch.device
    first_token: int = 0  # the batch's token with which the activation begins

    def of(self, array: np.ndarray) -> Tensor:
        """The part of an array that has an item for each of the edit's tokens."""
        whole = self.indices(array, self.device)
        return whole if self.among.stop - self.among.start == len(array) else whole[self.among]

    def rows(self, tokens: Index) -> Tensor:
        """Where the edit's tokens are in the activation."""
        return self.of(tokens) - self.first_token if self.first_token else self.of(tokens)

    def fill(self, activation: Activation, tokens: Index) -> bool:
        """Whether they are all of the activation, in its order."""
        own = tokens[self.among]
        return len(own) == len(activation) and bool((np.diff(own) == 1).all())


@dataclass(frozen=True)
class Edit(ABC):
    """Something that is done at a tap to some tokens of a batch. The tokens of an earlier sequence come first."""

    tap: Tap
    tokens: Index

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that it may index by, to be sent to the device together."""
        return [value for value in vars(self).values() if isinstance(value, np.ndarray)]

    def among(self, tokens: range) -> slice:
        """Which of its tokens are among these."""
        return slice(*np.searchsorted(self.tokens, [tokens.start, tokens.stop]).tolist())

    @abstractmethod
    def make(self, activation: Activation, present: Present) -> Activation: ...


@dataclass(frozen=True)
class Write(Edit):
    """Token `tokens[i]` meets row `rows[i]` of the source: whole, or in unit `units[i]` alone."""

    source: StoreKey | None  # None for zeros, or for a function that gets nothing
    rows: Index
    combination: Combination = REPLACE
    _: KW_ONLY
    units: Index | None = None
    components: Index | None = None  # for the combination, such as which direction to swap, or which strength
    columns: Bool[np.ndarray, "token position"] | None = None  # of a pattern; None for all

    def make(self, activation: Activation, present: Present) -> Activation:
        is_whole = self.units is None and present.fill(activation, self.tokens)
        values = self.values(present, lambda: activation if is_whole else self.pick(activation, present))
        if values.dtype != activation.dtype:
            values = values.to(activation.dtype)
        if self.units is not None:
            return activation.index_put((present.rows(self.tokens), present.of(self.units)), values)
        return values if is_whole else torch.index_copy(activation, 0, present.rows(self.tokens), values)

    def values(self, present: Present, read_current: Callable[[], Patched]) -> Patched:
        """What is written. The current values are gathered only if they are needed."""
        other = self.other(present)
        if self.combination is REPLACE and other is not None and self.columns is None:
            return other
        current = read_current()
        new = self.combination(current, other, None if self.components is None else present.of(self.components))
        if self.columns is None:
            return new
        columns = present.of(self.columns).bool()
        return new.where(columns if self.units is not None else columns[:, None], current)

    def other(self, present: Present) -> Patched | None:
        if self.source is None:
            return None
        table = present.store[self.source, self.tap]
        return self.pick(table if table.device == present.device else table.to(present.device), present, self.rows)

    def pick(self, table: Activation, present: Present, rows: Index | None = None) -> Patched:
        """The edit's units in some rows, by default those of its own tokens."""
        index = present.rows(self.tokens) if rows is None else present.of(rows)
        return table.index_select(0, index) if self.units is None else table[index, present.of(self.units)]


class Add(Combination):
    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        return current if other is None else current + other


class Cut(Combination):
    """For attention scores."""

    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        return torch.full_like(current, -torch.inf)


@dataclass(frozen=True)
class Record(Edit):
    """Token `tokens[i]` is stored in row `rows[i]`."""

    key: StoreKey
    rows: Index

    def make(self, activation: Activation, present: Present) -> Activation:
        is_whole = present.fill(activation, self.tokens)
        values = activation if is_whole else activation.index_select(0, present.rows(self.tokens))
        present.store.record(self.key, self.tap, present.of(self.rows), values)
        return activation


@dataclass(frozen=True)
class Probe(Edit):
    """Adds a zero, and stores it, so that a gradient can be taken by it."""

    key: StoreKey

    def make(self, activation: Activation, present: Present) -> Activation:
        zero = activation.new_zeros(()).expand_as(activation).requires_grad_()
        present.store[self.key, self.tap] = zero
        return activation + zero


class SumProbe(Probe):
    """For units that are only added up, as experts are. All have one gradient, so the first alone gets the zero."""

    def make(self, activation: Activation, present: Present) -> Activation:
        tokens = torch.arange(len(activation), device=activation.device)
        first = tokens, torch.zeros_like(tokens)
        return activation.index_put(first, super().make(activation[first][:, None], present)[:, 0])


@dataclass(frozen=True)
class Transform(Edit):
    """Passes all tokens of the batch through a function at once."""

    function: Callable[[Activation], Activation]

    def make(self, activation: Activation, present: Present) -> Activation:
        return self.function(activation)


class Editor:
    """The edits of one pass. Those of one tap are made in the order of their list."""

    def __init__(self, edits: Sequence[Edit], store: Store, indices: Indices | None = None) -> None:
        self.store = store
        self.indices = indices or Indices(array for edit in edits for array in edit.arrays)
        self.at: dict[Tap, list[Edit]] = {}
        for edit in edits:
            self.at.setdefault(edit.tap, []).append(edit)

    def touches(self, tap: Tap, tokens: range) -> bool:
        return any(among.start < among.stop for among in (edit.among(tokens) for edit in self.at.get(tap, ())))

    def apply(self, tap: Tap, activation: Activation, first_token: int = 0) -> Activation:
        """`activation` is of the batch's tokens from `first_token` on, as far as they have joined."""
        for edit in self.at.get(tap, ()):
            among = edit.among(range(first_token, first_token + len(activation)))
            if among.start < among.stop:
                present = Present(among, self.store, self.indices, activation.device, first_token)
                with widening_resumed():
                    activation = edit.make(activation, present)
        return activation


@dataclass(frozen=True)
class StoredTokens:
    """Which tokens of the unpatched runs have their activations stored, and in which row."""

    key: StoreKey
    row: PerNode  # 0, which holds zeros, if the token is not stored

    @staticmethod
    def of(tree: TokenTree, nodes: Index) -> "StoredTokens":
        is_wanted = np.zeros(tree.slot_count, dtype=bool)
        is_wanted[tree.slot[nodes]] = True
        row_of_slot = np.where(is_wanted, np.cumsum(is_wanted), 0)
        return StoredTokens(StoreKey("runs", int(is_wanted.sum()) + 1), row_of_slot[tree.slot])

    def records(self, batch: Batch, taps: Sequence[Tap], among: Mask | bool = True) -> list[Record]:
        tokens, rows = self._in(batch, among)
        return [Record(tap, tokens, self.key, rows) for tap in taps]

    def holds(self, batch: Batch, taps: Sequence[Tap]) -> list[Write]:
        """The edits that hold a batch's tokens at their stored activations."""
        tokens, rows = self._in(batch)
        return [Write(tap, tokens, self.key, rows) for tap in taps]

    def _in(self, batch: Batch, among: Mask | bool = True) -> tuple[Index, Index]:
        rows = self.row[batch.node]
        tokens = np.flatnonzero((rows > 0) & among)
        return tokens, rows[tokens]
