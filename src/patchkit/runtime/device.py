"""The device: how much a batch may hold there, and copies to and from it."""

import ctypes
import gc
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from patchkit.errors import PatchkitError
from patchkit.models.loading import Model
from patchkit.models.sites import Sites
from patchkit.runtime.lockstep import from_each, from_first, has_peers

_MIB = 2**20
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OWN_GROUPS = Path("/proc/self/cgroup")


@dataclass
class Budget:
    tokens: int  # in one forward pass
    store: int  # bytes of keys, values and activations kept for a chunk of examples
    cache: int  # bytes of keys and values of the sequences that are generated together
    logits: int  # bytes of logits in one call of a metric
    free: int  # bytes that nothing can exceed
    _ran_out: bool = False

    @contextmanager
    def halved_if_memory_runs_out(self) -> Iterator[None]:
        """Swallows that error, for a loop to try again. The work must keep what it finishes, and skip that then."""
        if self._ran_out:  # only now has the exception let go of its tensors
            self._ran_out = False
            gc.collect()
            torch.cuda.empty_cache()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            if has_peers():  # who may be inside the pass, where they cannot be told
                error.add_note(f"A pass held up to {self.tokens:,} tokens. Call again with a lower max_tokens=.")
                raise
            if self.tokens == 1:
                raise PatchkitError(
                    "Memory ran out with one prompt at a time. Use shorter prompts, fewer draws or "
                    'layers, a smaller dtype, or load(name, device_map="auto").'
                ) from error
            self._ran_out = True
            self.tokens = max(self.tokens // 2, 1)
            self.store //= 2
            self.cache //= 2
            self.logits //= 2


def return_freed_pages() -> None:
    """glibc keeps them, and passes of ever different sizes would leave it gigabytes of holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def out_of_memory(error: BaseException) -> bool:
    # The allocators of CPUs, Windows, Apple GPUs, cuBLAS and cuDNN raise a bare RuntimeError.
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


def choose_budget(model: Model, sites: Sites, max_tokens: int | None) -> Budget:
    weights = list(model.parameters())
    stream_bytes = sites.width * model.dtype.itemsize
    if gpus := {weight.device for weight in weights if weight.is_cuda}:
        free = min(from_each(min(map(_free_on, gpus))))
        # An MLP's hidden layer and its temporaries come to a few dozen times the stream.
        tokens = max(1, min(32_768, free // 4 // (40 * stream_bytes)))
        logits = min(free // 32, 1024 * _MIB)
        return Budget(tokens=max_tokens or tokens, store=free // 3, cache=free // 3, logits=logits, free=free)
    # On a CPU, larger batches only leave the cache and fault in new pages.
    free = min(from_each(_free_on_host()))
    asked_for = 4 * (max_tokens or 0) * len(sites.blocks) * stream_bytes  # keys, values and two taps in each layer
    store = max(128 * _MIB, sum(weight.nbytes for weight in weights) // 5, asked_for)
    store = min(store, free // 3)
    cache = min(max(store, 1024 * _MIB), free // 3)  # a step reads all weights, however few sequences it has
    return Budget(tokens=max_tokens or 1024, store=store, cache=cache, logits=30 * _MIB, free=free)


def _free_on(gpu: torch.device) -> int:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + cached


def _free_on_host() -> int:
    """The machine's free memory, or what this process's container or job has left if that is less."""
    free = psutil.virtual_memory().available
    for name in _limit_files():
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            free = min(free, int(name.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 64 * _MIB)


def _limit_files() -> Iterator[Path]:
    """A container's limit is at the root. Slurm's is on a control group between that and the process's own."""
    groups = [Path()]
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):  # version 2 names none
                own = Path(group.lstrip("/"))
                groups += [own, *own.parents]
    return (root.parent / group / root.name for root in _CONTAINER_LIMITS for group in groups)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    # Only CUDA has read a temporary array by the time that a copy without waiting returns.
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, non_blocking=device.type == "cuda")


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """All of them as float64, with one wait for each device and dtype. A sharded model's ranks get the first's."""
    alike: dict[object, list[int]] = {}
    for number, tensor in enumerate(tensors):
        alike.setdefault((tensor.device, tensor.dtype), []).append(number)
    found: dict[int, np.ndarray] = {}
    for numbers in alike.values():
        block = torch.cat([tensors[number].detach().flatten() for number in numbers]).cpu().double().numpy()
        ends = np.cumsum([tensors[number].numel() for number in numbers])
        found.update(zip(numbers, np.split(block, ends[:-1]), strict=True))
    return from_first([found[number].reshape(tensor.shape) for number, tensor in enumerate(tensors)])


def on_host(tensor: Tensor) -> np.ndarray:
    """In its own dtype. Like `download`, it gives all ranks of a sharded model the same numbers to choose by."""
    return from_first(tensor.cpu().numpy())


def take(tensor: Tensor, index: np.ndarray) -> Tensor:
    return tensor.index_select(0, upload(index.ravel(), tensor.device)).unflatten(0, index.shape)


class Indices:
    """Integer arrays that go to a device as one block, when the first of them is needed there."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._arrays: dict[int, np.ndarray] = {}
        self._copies: dict[torch.device, dict[int, Tensor]] = {}
        self.add(arrays)

    def add(self, arrays: Iterable[np.ndarray]) -> None:
        """Before any is needed."""
        self._arrays |= {id(array): array for array in arrays}

    def __call__(self, array: np.ndarray, device: torch.device) -> Tensor:
        if device not in self._copies:
            block = upload(np.concatenate([array.ravel() for array in self._arrays.values()], dtype=np.int64), device)
            pieces = block.split([array.size for array in self._arrays.values()])
            self._copies[device] = dict(zip(self._arrays, pieces, strict=True))
        flat = self._copies[device][id(array)]
        return flat if array.ndim == 1 else flat.view(array.shape)


def wide(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider."""
    return tensor if tensor.itemsize >= 4 else tensor.float()
