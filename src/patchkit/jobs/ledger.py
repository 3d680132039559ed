"""Finished work: values per example and cell, filled in piece by piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from patchkit.planning.ragged import Index, Mask

BASELINES = (
    *(f"{side}_{name}" for side in ("clean", "corrupted") for name in ("probability", "logprob", "logit_diff")),
    "correct",
)


@dataclass(frozen=True)
class Decision:
    float32: bool = False  # whether to leave the model's own arithmetic
    error: float | None = None  # what that would do to an effect, as a share of the peak; None if unmeasured


class Piece(NamedTuple):
    """A rectangle of examples and cells, averaged over draws."""

    examples: Index
    cells: Index
    values: Float[np.ndarray, "corruption metric part example cell"]
    baselines: Float[np.ndarray, "corruption baseline example"]
    signatures: Float[np.ndarray, "corruption example"]  # of the corrupted inputs, where a checkpoint keeps them
    is_ratio: Bool[np.ndarray, " metric"]

    def of_examples(self, chosen: Mask) -> "Piece":
        arrays = self.values[..., chosen, :], self.baselines[..., chosen], self.signatures[:, chosen]
        return Piece(self.examples[chosen], self.cells, *arrays, self.is_ratio)


class Ledger:
    """Values for some cells of a grid. With `pools`, random batches of examples share a row each."""

    def __init__(
        self, methods: tuple[int, int], examples: int, cells: Index, *, at_once: bool, pools: int | None = None
    ) -> None:
        self.cells = np.sort(cells)
        self.pool = (
            None if pools is None or pools >= examples else np.random.default_rng(0).permutation(examples) % pools
        )
        self.values = np.zeros((*methods, 2, examples if self.pool is None else self.pool.max() + 1, len(cells)))
        self.baselines = np.zeros((methods[0], len(BASELINES), examples))
        self.signatures = np.zeros((methods[0], examples))
        self.is_ratio = np.zeros(methods[1], dtype=bool)
        # An estimate gives all of an example's cells at once, and there may be millions.
        self.done = np.zeros((examples, 1 if at_once else len(cells)), dtype=bool)
        self._at_once = at_once

    def _columns(self, cells: Index) -> Index:
        return np.zeros(1, dtype=int) if self._at_once else np.searchsorted(self.cells, cells)

    def missing(self, examples: Index, cells: Index) -> Bool[np.ndarray, "example #cell"]:
        return ~self.done[np.ix_(examples, self._columns(cells))]

    def fits(self, piece: Piece) -> bool:
        return bool((piece.examples < len(self.done)).all()) and piece.values.shape[:2] == self.values.shape[:2]

    def add(self, piece: Piece) -> None:
        if not self._at_once:  # a checkpoint may hold cells that are no longer asked for
            is_wanted = np.isin(piece.cells, self.cells)
            piece = piece._replace(cells=piece.cells[is_wanted], values=piece.values[..., is_wanted])
        columns = slice(None) if self._at_once else self._columns(piece.cells)
        if self.pool is not None:
            scale = self.missing(piece.examples, piece.cells) * (self.values.shape[3] / len(self.pool))
            for number, example in enumerate(piece.examples):
                self.values[..., self.pool[example], columns] += piece.values[..., number, :] * scale[number]
        else:
            self.values[..., piece.examples if self._at_once else piece.examples[:, None], columns] = piece.values
        self._note(piece)

    def _note(self, piece: Piece) -> None:
        self.baselines[..., piece.examples] = piece.baselines
        self.signatures[:, piece.examples] = piece.signatures
        self.is_ratio |= piece.is_ratio
        self.done[np.ix_(piece.examples, self._columns(piece.cells))] = True

    def part(self, examples: Index) -> Piece:
        """All that is known of these examples. Where they are pooled, it must know of no others."""
        values = self.values[..., examples, :] if self.pool is None else self.values
        return Piece(
            examples, self.cells, values, self.baselines[..., examples], self.signatures[:, examples], self.is_ratio
        )

    def unite(self, parts: Sequence[Piece]) -> None:
        """With every rank's part, its own among them."""
        if self.pool is not None:
            self.values = np.sum([part.values for part in parts], axis=0)
        for part in parts:
            (self.add if self.pool is None else self._note)(part)
