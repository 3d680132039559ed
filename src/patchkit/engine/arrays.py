"""Index arithmetic. It stays in NumPy, so that an accelerator is never waited for."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

Index = Int[np.ndarray, " item"]


def beside(tensor: Tensor, array: np.ndarray) -> Tensor:
    """An array as a tensor on another's device."""
    return torch.from_numpy(np.array(array, order="C")).to(tensor.device, non_blocking=True)


def take(tensor: Tensor, index: np.ndarray) -> Tensor:
    return tensor.index_select(0, beside(tensor, index.ravel())).unflatten(0, index.shape)


def expand(counts: Index) -> tuple[Index, Index]:
    """For counts [2, 1]: the owners [0, 0, 1], and each item's rank [0, 1, 0] within its owner."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def groups(keys: np.ndarray) -> Iterator[tuple[Any, Index]]:
    """Each distinct key in ascending order, with where it stands."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def evenly(items: Index, most: int) -> list[Index]:
    """The fewest pieces of at most `most` items, all of about one size."""
    return np.array_split(items, -(-len(items) // max(most, 1))) if len(items) else []
