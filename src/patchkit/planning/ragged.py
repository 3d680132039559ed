"""Index arithmetic on segments of differing lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from jaxtyping import Bool, Int

# An array's name says what its numbers are, and its type what it has one for: `token: PerNode` is each node's token.
PerExample = Int[np.ndarray, " example"]
PerSample = Int[np.ndarray, " sample"]
PerRun = Int[np.ndarray, " run"]
PerSequence = Int[np.ndarray, " sequence"]
PerNode = Int[np.ndarray, " node"]
PerToken = Int[np.ndarray, " token"]
PerCell = Int[np.ndarray, " cell"]
PerMember = Int[np.ndarray, " member"]
PerTarget = Int[np.ndarray, " target"]
Index = Int[np.ndarray, " item"]  # a selection, whose name says of what
Mask = Bool[np.ndarray, " item"]
Ids = tuple[int, ...]  # of tokens

NEVER = 2**30  # a position after every token


@dataclass(frozen=True)
class Ragged:
    """Segments laid end to end. With counts [2, 1], items 0 and 1 are segment 0's and item 2 is segment 1's."""

    counts: Index

    @staticmethod
    def flatten(segments: Sequence[Sequence[int]]) -> tuple["Ragged", Index]:
        counts = np.fromiter(map(len, segments), int, len(segments))
        return Ragged(counts), np.fromiter(chain.from_iterable(segments), int)

    @cached_property
    def stops(self) -> Index:
        return np.cumsum(self.counts)

    @cached_property
    def starts(self) -> Index:
        return self.stops - self.counts

    @property
    def total(self) -> int:
        return int(self.stops[-1]) if len(self.counts) else 0

    @cached_property
    def owner(self) -> Index:
        """Each item's segment."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def rank(self) -> Index:
        """Each item's place within its segment."""
        return np.arange(self.total) - self.starts[self.owner]

    def items(self, segments: Index) -> tuple[Index, Index]:
        """Every item of `segments`: which of those it belongs to, and the item."""
        chosen = Ragged(self.counts[segments])
        return chosen.owner, self.starts[segments][chosen.owner] + chosen.rank

    def span(self, segment: int) -> slice:
        return slice(int(self.starts[segment]), int(self.stops[segment]))

    def reduce(self, operation: np.ufunc, values: np.ndarray, *, axis: int = 0) -> np.ndarray:
        """One value for each segment, as by `np.minimum`. No segment may be empty."""
        return operation.reduceat(values, self.starts, axis=axis)

    def least(self, values: Index) -> Index:
        """Each segment's minimum, or `NEVER` if it is empty."""
        found = np.full(len(self.counts), NEVER)
        np.minimum.at(found, self.owner, values)
        return found


def stretches(keys: np.ndarray) -> Ragged:
    """The segments in which neighbouring keys are equal."""
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    return Ragged(np.diff(starts, append=len(keys)))


def groups(keys: np.ndarray) -> Iterator[tuple[int, Index]]:
    """Each distinct key in ascending order, with where it stands."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def evenly(items: Index, most: int) -> list[Index]:
    """The fewest pieces of at most `most` items, all of about one size."""
    return np.array_split(items, -(-len(items) // max(most, 1))) if len(items) else []


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def combined(*columns: np.ndarray) -> Index:
    """One number for each row of some columns of small counts. It orders the rows as the columns do, first to last."""
    return np.ravel_multi_index(columns, [int(column.max(initial=0)) + 1 for column in columns])
