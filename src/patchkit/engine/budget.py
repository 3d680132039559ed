"""How much one batch may hold, and halving it when memory runs out."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch

from patchkit.errors import PatchkitError
from patchkit.models.loading import Model
from patchkit.models.sites import Sites

T = TypeVar("T")
_MIB = 2**20


@dataclass
class Budget:
    tokens: int  # in one forward pass
    store: int  # bytes of keys, values and activations kept for a chunk of examples
    logits: int  # bytes of logits in one call of a metric
    pass_cost: int  # tokens that take as long as starting one more pass
    free: int  # bytes that nothing can exceed

    def retry(self, work: Callable[[], T]) -> T:
        """Call `work` until it fits in memory. It must keep what it finishes and skip that next time."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if self.tokens == 1:
                    raise PatchkitError(
                        "Memory ran out with one prompt at a time. Use shorter prompts, fewer draws or "
                        'layers, a smaller dtype, or load(name, device_map="auto").'
                    ) from error
            self.tokens, self.store, self.logits = max(self.tokens // 2, 1), self.store // 2, self.logits // 2
            gc.collect()
            torch.cuda.empty_cache()


def out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a bare RuntimeError.
    phrases = ("can't allocate memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


def choose_budget(model: Model, sites: Sites, max_tokens: int | None) -> Budget:
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    if gpus:
        free = min(_free_on(gpu) for gpu in gpus)
        # An MLP's hidden layer and its temporaries come to a few dozen times the stream.
        tokens = max(1, min(32_768, free // 4 // (40 * sites.width * model.dtype.itemsize)))
        return Budget(max_tokens or tokens, free // 3, min(free // 32, 1024 * _MIB), 512, free)
    # On a CPU, larger batches only leave the cache and fault in new pages.
    weights = sum(weight.nbytes for weight in model.parameters())
    free = psutil.virtual_memory().available
    return Budget(max_tokens or 1024, min(max(128 * _MIB, weights // 5), free // 3), 30 * _MIB, 24, free)


def _free_on(gpu: torch.device) -> int:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + cached
