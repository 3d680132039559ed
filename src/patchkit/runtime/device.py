"""Copies between host and device. Each costs an accelerator a call, and one to the host makes it wait."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    # Only CUDA has read a temporary array by the time that a copy without waiting returns.
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, non_blocking=device.type == "cuda")


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """All of them as float64, with one wait for each device and dtype."""
    alike: dict[object, list[int]] = {}
    for number, tensor in enumerate(tensors):
        alike.setdefault((tensor.device, tensor.dtype), []).append(number)
    found: dict[int, np.ndarray] = {}
    for numbers in alike.values():
        block = torch.cat([tensors[number].detach().flatten() for number in numbers]).cpu().double().numpy()
        ends = np.cumsum([tensors[number].numel() for number in numbers])
        found.update(zip(numbers, np.split(block, ends[:-1]), strict=True))
    return [found[number].reshape(tensor.shape) for number, tensor in enumerate(tensors)]


def take(tensor: Tensor, index: np.ndarray) -> Tensor:
    return tensor.index_select(0, upload(index.ravel(), tensor.device)).unflatten(0, index.shape)


class Indices:
    """Integer arrays that go to a device as one block, when the first of them is needed there."""

    def __init__(self, arrays: Iterable[np.ndarray | None]) -> None:
        self._arrays = {id(array): array for array in arrays if array is not None}
        self._copies: dict[torch.device, dict[int, Tensor]] = {}

    def __call__(self, array: np.ndarray, device: torch.device) -> Tensor:
        if device not in self._copies:
            block = upload(np.concatenate([array.ravel() for array in self._arrays.values()], dtype=np.int64), device)
            pieces = block.split([array.size for array in self._arrays.values()])
            self._copies[device] = dict(zip(self._arrays, pieces, strict=True))
        flat = self._copies[device][id(array)]
        return flat if array.ndim == 1 else flat.view(array.shape)
