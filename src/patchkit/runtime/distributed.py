"""Sharing work among the processes that torchrun starts."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from patchkit.errors import PatchkitError, UnfitError
from patchkit.models.loading import Model
from patchkit.models.sharding import shard_count
from patchkit.runtime.lockstep import host_group
from patchkit.runtime.runner import Ranks

T = TypeVar("T")
_FAILED = "failed"


@dataclass(frozen=True)
class _Failure:
    message: str


class _PeerFailedError(PatchkitError):
    pass


class _Group(Ranks):
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group = group
        self.rank = group.rank()
        self.size = group.size()

    def gather(self, value: T) -> list[T]:
        """Raises the error of a rank that has failed."""
        values = self._exchange(value)
        if failures := [other.message for other in values if isinstance(other, _Failure)]:
            raise _PeerFailedError(failures[0])
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        own = None
        try:
            yield
        except UnfitError as error:
            own = error
        if unfit := next(filter(None, self.gather(own)), None):
            raise unfit from (own.__cause__ if own else None)  # a cause does not travel, so each rank keeps its own

    def _exchange(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def stop_if_any_failed(self) -> None:
        if self._group.get_group_store().check([_FAILED]):
            self.gather(None)

    def report(self, error: Exception) -> None:
        """Tell the others, who answer at their next piece of work or their next `gather`."""
        self._group.get_group_store().set(_FAILED, "yes")
        self._exchange(_Failure(f"Rank {self.rank} failed with {type(error).__name__}: {error}"))


@contextmanager
def joined(model: Model) -> Iterator[Ranks]:
    if shard_count(model) > 1:
        raise PatchkitError(
            "distributed=True gives each process other examples, but this model is sharded, so every run needs all "
            "of them. Leave the option out: each gets the whole result as it is."
        )
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise PatchkitError(
                "distributed=True needs processes to share the work with. Start the script with "
                "torchrun --nproc-per-node N, or leave the option out."
            )
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    with host_group() as group:
        ranks = _Group(group)
        try:
            yield ranks
        except Exception as error:
            if not isinstance(error, _PeerFailedError | dist.DistError):
                try:
                    ranks.report(error)
                except RuntimeError as unreachable:
                    error.add_note(f"The other ranks could not be told: {unreachable}")
            raise
