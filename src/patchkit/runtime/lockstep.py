"""Keeping the ranks of one sharded model in step.

Every pass needs all of them, so all must make the same passes. Each runs the same code on the same call, and whatever
could differ among them, such as free memory or the last bit of a logit, is agreed before any choice rests on it. On a
model that is whole, nothing here does anything.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from inspect import isgenerator
from traceback import walk_tb
from typing import ParamSpec, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

from patchkit.errors import PatchkitError
from patchkit.models.loading import Model
from patchkit.models.sharding import shard_count

T = TypeVar("T")
P = ParamSpec("P")

_PATIENCE = timedelta(seconds=60)  # for the others to fail likewise
_ROUNDING = 0.01  # between two ranks' values of one function, as a share of their size


@dataclass
class _Peers:
    group: "dist.ProcessGroup"
    failures: int = 0  # that all have had


_peers: ContextVar[_Peers | None] = ContextVar("patchkit_peers", default=None)


@contextmanager
def host_group() -> Iterator["dist.ProcessGroup"]:
    """All ranks, over gloo whatever the default group is, for what is on the host.

    A rank may wait long for a slower one. A dead one closes its socket, which ends the wait at once.
    """
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


@contextmanager
def in_lockstep(model: Model) -> Iterator[None]:
    if shard_count(model) == 1 or has_peers():
        yield
        return
    with host_group() as group, _among(_Peers(group)):
        yield


@contextmanager
def _among(peers: _Peers | None) -> Iterator[None]:
    before = _peers.set(peers)
    try:
        yield
    finally:
        _peers.reset(before)


def has_peers() -> bool:
    return _peers.get() is not None


def is_first() -> bool:
    peers = _peers.get()
    return peers is None or peers.group.rank() == 0


def from_first(value: T) -> T:
    """The first rank's value, in place of this one's."""
    if (peers := _peers.get()) is None:
        return value
    box = [value]
    dist.broadcast_object_list(box, 0, peers.group)
    return box[0]


def copy_from_first(tensor: Tensor) -> None:
    """In place, and without leaving the device."""
    if has_peers():
        dist.broadcast(tensor, 0)


def from_each(value: T) -> list[T]:
    if (peers := _peers.get()) is None:
        return [value]
    values = [value] * peers.group.size()
    dist.all_gather_object(values, value, peers.group)
    return values


def by_first(function: Callable[P, T]) -> Callable[P, T]:
    """For work on files, with no pass in it. The first rank does it, and all get its result or its refusal."""

    @wraps(function)
    def shared(*args: P.args, **kwargs: P.kwargs) -> T:
        if not has_peers():
            return function(*args, **kwargs)
        outcome: object = None
        if is_first():
            try:
                with _among(None):
                    outcome = function(*args, **kwargs)
                    outcome = iter([*outcome]) if isgenerator(outcome) else outcome
            except PatchkitError as refusal:
                outcome = refusal
        if isinstance(outcome := from_first(outcome), PatchkitError):
            raise outcome
        return cast(T, outcome)

    return shared


def check_alike(what: str, facts: object, tensors: Sequence[Tensor] = ()) -> None:
    """Ranks with different inputs would wait for each other for ever, or add up the shards of different runs."""
    if not has_peers():
        return
    own = [tensor.detach().cpu().double().nan_to_num() for tensor in tensors]
    first_facts, first = from_first(((what, facts), own))
    is_alike = (what, facts) == first_facts and len(own) == len(first) and all(map(_are_close, own, first))
    if not all(verdicts := from_each(is_alike)):
        raise PatchkitError(
            f"Rank {verdicts.index(False)} and rank 0 differ in {what}. The ranks of a sharded model compute every "
            "run together, so make the same call on all, and seed whatever is random in it."
        )


def _are_close(own: Tensor, first: Tensor) -> bool:
    """Entry by entry, since a few huge features would hide a difference in all others."""
    if own.shape != first.shape or not own.numel():
        return own.shape == first.shape
    sizes = first.abs()
    return own.allclose(first, _ROUNDING, _ROUNDING * float(sizes.median() + _ROUNDING**2 * sizes.max()))


def require_all_failed(error: BaseException) -> None:
    """Before going on after an exception. If the others lack it, they are inside a pass, and it must end the job."""
    if (peers := _peers.get()) is None:
        return
    cause = error.__cause__ or error
    lines = [line for _, line in walk_tb(cause.__traceback__)]
    key = f"failure {peers.failures} at {lines}"
    peers.failures += 1
    store = peers.group.get_group_store()  # a message to the group might be taken for another
    if store.add(key, 1) == peers.group.size():
        store.set(f"all had {key}", "yes")
    try:
        store.wait([f"all had {key}"], _PATIENCE)
    except dist.DistError:
        cause.add_note(f"This happened on rank {peers.group.rank()}, and not on all.")
        raise cause from None
