"""Finished work: values per example and cell, filled in piece by piece."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from patchkit.engine.arrays import Index

BASELINES = (
    *(f"{side}_{name}" for side in ("clean", "corrupted") for name in ("probability", "logprob", "logit_diff")),
    "correct",
    "signature",
)


class Piece(NamedTuple):
    """A rectangle of examples and cells, averaged over draws."""

    examples: Index
    cells: Index
    values: Float[np.ndarray, "corruption metric part example cell"]
    baselines: Float[np.ndarray, "corruption baseline example"]
    is_ratio: Bool[np.ndarray, " metric"]


class Ledger:
    def __init__(self, corruptions: int, metrics: int, examples: int, cells: int) -> None:
        self.values = np.zeros((corruptions, metrics, 2, examples, cells))
        self.baselines = np.zeros((corruptions, len(BASELINES), examples))
        self.is_ratio = np.zeros(metrics, dtype=bool)
        self.done = np.zeros((examples, cells), dtype=bool)

    def add(self, piece: Piece) -> None:
        rows = piece.examples[:, None]
        self.values[..., rows, piece.cells] = piece.values
        self.baselines[..., piece.examples] = piece.baselines
        self.is_ratio |= piece.is_ratio
        self.done[rows, piece.cells] = True

    def piece(self, examples: Index, cells: Index) -> Piece:
        values = self.values[..., examples[:, None], cells]
        return Piece(examples, cells, values, self.baselines[..., examples], self.is_ratio)
