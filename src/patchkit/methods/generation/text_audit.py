"""Choosing the texts to audit. One flipped token changes all that follow, so their logits are compared, not they."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Bool

from patchkit.methods.generation.runs import Generation, all_outputs, last_outputs
from patchkit.planning.ragged import Ids, Index, evenly
from patchkit.runtime.audit import Audit
from patchkit.runtime.chunk import Needs
from patchkit.runtime.forward import Outputs

_CHECKED_AT_ONCE = 16


class WrittenRuns(Protocol):
    was_moved: Bool[np.ndarray, " sequence"]  # to another row of a cache

    def outputs_of(self, generation: int, steps: int) -> Outputs: ...


class TextAudit:
    """Checks, in each batch, the texts that fill some role better than any before, such as that of the longest."""

    def __init__(self) -> None:
        self._merit: dict[Hashable, int] = {}

    def check(
        self, audit: Audit, needs: Needs, runs: WrittenRuns, generations: Sequence[Generation], said: Sequence[Ids]
    ) -> None:
        if not audit.is_needed:
            return
        chosen = self._chosen(needs, runs, generations, said)
        if audit.engine.user_code:  # which may single out any example or token
            chosen = np.arange(len(generations))
        rerun = all_outputs if audit.engine.tier.tokens else last_outputs
        for part in evenly(chosen, _CHECKED_AT_ONCE):
            own = [generations[number] for number in part]
            read = [said[number][:-1] for number in part]
            found = torch.cat([runs.outputs_of(number, len(said[number])) for number in part])
            audit.check_outputs(found, partial(rerun, needs=needs, generations=own, said=read), own[0].along(()))

    def _chosen(self, needs: Needs, runs: WrittenRuns, generations: Sequence[Generation], said: Sequence[Ids]) -> Index:
        length = np.array(
            [own.along(tokens).longest_run(own.sample) for own, tokens in zip(generations, said, strict=True)]
        )
        cell = np.array([own.cell for own in generations])
        depth = np.full_like(cell, -1)
        if needs.cells:
            depth = np.where(cell >= 0, needs.cells.entries(lambda tap: tap.latest_entry.depth)[cell.clip(0)], -1)

        chosen: list[int] = []
        for role, merit in _roles(needs, generations, length, runs.was_moved[: len(generations)]):
            is_chosen = np.isin(np.arange(len(cell)), chosen)
            # Roles share a text where they can. Otherwise they take turns between early and late cells.
            best = np.lexsort((length, depth if len(chosen) % 2 else -depth, cell >= 0, is_chosen, merit))[-1]
            if merit[best] > self._merit.get(role, 0):
                self._merit[role] = merit[best]
                chosen.append(best)
        return np.unique(chosen).astype(int)


def _roles(
    needs: Needs, generations: Sequence[Generation], length: Index, was_moved: Bool[np.ndarray, " generation"]
) -> Iterator[tuple[Hashable, Index]]:
    """Each with how well every text fills it, where 0 is not at all."""
    cell = np.array([own.cell for own in generations])
    corruption = np.array([own.sample.corruption for own in generations])
    prompt_length = np.array([len(own.example.tokens) for own in generations])
    yield "longest", length
    yield "shortest prompt", np.iinfo(np.int32).max - prompt_length
    yield "moved", was_moved.astype(int)
    if needs.cells is None:
        return
    site = needs.cells.site[needs.cells.members.starts[cell.clip(0)]]
    for name, values in ("corruption", corruption), ("site", site):
        for value in np.unique(values).tolist():
            yield (name, value), ((values == value) & (cell >= 0)).astype(int)
