"""Packing rows into forward passes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from patchkit.engine.arrays import Index, evenly, groups
from patchkit.engine.runner import Runner

_KEYS_PER_TOKEN = 8  # how many borrowed keys weigh as much as a token that runs


class Batch(NamedTuple):
    rows: Index  # in the order in which they join
    start: int
    stop: int

    @property
    def positions(self) -> slice:
        return slice(self.start, self.stop)


def pack(
    runner: Runner, starts: Index, stops: Index, entries: Index | None = None, *, share: int = 1
) -> Iterator[Batch]:
    """Rows share a pass if they start at one position. Shorter ones are padded on the right."""
    for start, alike in groups(starts):
        for rows in _similar_lengths(runner, alike, stops):
            if entries is not None:
                rows = rows[np.argsort(entries[rows], kind="stable")]
            stop = stops[rows].max()
            fitting = runner.budget.tokens // share // max(stop - start, stop // _KEYS_PER_TOKEN)
            for piece in evenly(rows, fitting if runner.shortcuts.batch else 1):
                yield Batch(piece, start, int(stops[piece].max()))


def _similar_lengths(runner: Runner, rows: Index, stops: Index) -> list[Index]:
    """Pad shorter rows only where that costs less than a pass of their own."""
    merged: list[Index] = []
    longest = 0
    for stop, alike in reversed(list(groups(stops[rows]))):
        if merged and runner.shortcuts.padding and len(alike) * (longest - stop) <= runner.budget.pass_cost:
            merged[-1] = np.concatenate([merged[-1], rows[alike]])
        else:
            merged.append(rows[alike])
            longest = stop
    return merged
