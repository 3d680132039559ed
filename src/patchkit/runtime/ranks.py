"""Sharing work among the processes that torchrun starts."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

from patchkit.errors import PatchkitError, UnfitError

T = TypeVar("T")
_FAILED = "failed"


@dataclass(frozen=True)
class _Failure:
    message: str


class _PeerFailedError(PatchkitError):
    pass


class Ranks:
    """This process's place among all. Without a group it is the only one."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1

    def share(self, items: Any) -> Any:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, or the error of one that failed."""
        values = self._exchange(value)
        if failures := [other.message for other in values if isinstance(other, _Failure)]:
            raise _PeerFailedError(failures[0])
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If the audit fails on one rank, it fails on all."""
        outcome: T | UnfitError
        try:
            outcome = work()
        except UnfitError as error:
            if self.size == 1:
                raise
            outcome = error
        outcomes = self.gather(outcome)
        for other in outcomes:
            if isinstance(other, UnfitError):  # a cause does not travel, so each rank keeps its own
                raise other from outcome.__cause__ if isinstance(outcome, UnfitError) else None
        return cast(list[T], outcomes)

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self._group:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def stop_if_any_failed(self) -> None:
        if self._group and self._group.get_group_store().check([_FAILED]):
            self.gather(None)

    def report(self, error: Exception) -> None:
        """Tell the others, who answer at their next piece of work or their next `gather`."""
        self._group.get_group_store().set(_FAILED, "yes")
        self._exchange(_Failure(f"Rank {self.rank} failed with {type(error).__name__}: {error}"))


@contextmanager
def joined(distributed: bool) -> Iterator[Ranks]:
    if not distributed:
        yield Ranks()
        return
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise PatchkitError(
                "distributed=True needs processes to share the work with. Start the script with "
                "torchrun --nproc-per-node N, or leave the option out."
            )
        dist.init_process_group("gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    # Results are on the host, so they travel by gloo whatever the default group is. A rank may wait long
    # for a slower one; a dead one closes its socket, which ends the wait at once.
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    ranks = Ranks(group)
    try:
        yield ranks
    except Exception as error:
        if not isinstance(error, _PeerFailedError | dist.DistError):
            try:
                ranks.report(error)
            except RuntimeError as unreachable:
                error.add_note(f"The other ranks could not be told: {unreachable}")
        raise
    finally:
        dist.destroy_process_group(group)
