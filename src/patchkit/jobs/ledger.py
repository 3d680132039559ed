"""Finished work: values per example and cell, filled in piece by piece."""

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
    def __init__(self, corruptions: int, metrics: int, examples: int, cells: int) -> None:
        self.values = np.zeros((corruptions, metrics, 2, examples, cells))
        self.baselines = np.zeros((corruptions, len(BASELINES), examples))
        self.signatures = np.zeros((corruptions, examples))
        self.is_ratio = np.zeros(metrics, dtype=bool)
        self.done = np.zeros((examples, cells), dtype=bool)

    def fits(self, piece: Piece) -> bool:
        examples, cells = self.done.shape
        is_inside = (piece.examples < examples).all() and (piece.cells < cells).all()
        return bool(is_inside) and piece.values.shape[:2] == self.values.shape[:2]

    def add(self, piece: Piece) -> None:
        rows = piece.examples[:, None]
        self.values[..., rows, piece.cells] = piece.values
        self.baselines[..., piece.examples] = piece.baselines
        self.signatures[:, piece.examples] = piece.signatures
        self.is_ratio |= piece.is_ratio
        self.done[rows, piece.cells] = True

    def piece(self, examples: Index, cells: Index) -> Piece:
        values = self.values[..., examples[:, None], cells]
        return Piece(
            examples, cells, values, self.baselines[..., examples], self.signatures[:, examples], self.is_ratio
        )
