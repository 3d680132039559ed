"""Attribution patching: each cell's change in activation, times the metric's gradient there."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange, reduce
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.bases import both_coordinates
from patchkit.errors import PatchkitError
from patchkit.methods.activity import stored_pieces, tokens_at_once
from patchkit.methods.gradients import Gradients, Interpolation, Probed
from patchkit.methods.metric_gradients import EXACT_INSTEAD
from patchkit.models.sites import Activation
from patchkit.models.terms import dot
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index, PerMember, PerToken, Ragged, combined, groups
from patchkit.planning.tree import PADDING
from patchkit.runtime.cells import NONE, WHOLE, Axes, Cells
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import Indices, wide
from patchkit.runtime.edits import Present, Record, StoreKey, Write
from patchkit.runtime.engine import Engine
from patchkit.sites import EMBEDDINGS, Tap
from patchkit.values import SWAPPED_AT_ONCE, Call, Patched, Swap, Value, as_rows


class _Terms(NamedTuple):
    """Change times gradient at some tokens, for each part of a metric and each unit of a change."""

    change: Index  # of each of these tokens
    token: Index
    values: Float[Tensor, "part token unit"]


@dataclass(frozen=True)
class Attribution(Gradients):
    """A "change" is what all units of one tap have in common: a where and a value. Each is a cell of `cells`."""

    grid: Cells
    change: PerMember  # of the grid
    column: PerMember  # which unit of that change it is, or WHOLE

    @staticmethod
    def of(grid: Cells, direction: str | None, engine: Engine, steps: int | None, kinds: set[str]) -> "Attribution":
        """`steps` and `kinds` are an interpolation's."""
        is_function = np.array([_mixes_features(value) for value in grid.values])[grid.value]
        own_unit = np.where(is_function, grid.unit, WHOLE)  # a function of one head sees that alone
        traits = combined(grid.tap, grid.where, grid.value, grid.keys - NONE, own_unit - WHOLE, grid.strength - NONE)
        _, firsts, change = np.unique(traits, return_index=True, return_inverse=True)
        cells = replace(grid.with_members(firsts), unit=own_unit[firsts], component=np.full_like(firsts, NONE))
        interpolation = None
        if steps is not None:
            cells, interpolation = Interpolation.added_to(cells, steps, EMBEDDINGS, engine.sites, kinds)
        return Attribution(
            cells=cells,
            direction=direction,
            size=len(grid.members.counts),
            interpolation=interpolation,
            grid=grid,
            change=change,
            column=np.where(own_unit != WHOLE, WHOLE, np.maximum(grid.unit, grid.component)),
        )

    @cached_property
    def _members_by_change(self) -> tuple[Ragged, Index]:
        return Ragged(np.bincount(self.change)), np.argsort(self.change, kind="stable")

    @cached_property
    def _is_recomputed(self) -> Bool[np.ndarray, " change"]:
        """Attention saturates, and a router's gradient knows nothing of the experts that it did not choose.

        So what follows them is recomputed, and the gradient taken after that.
        """
        cells = self.cells
        changes = np.arange(self.change.max() + 1)
        is_score = np.array([tap.site in ("q", "k", "router") for tap in cells.taps])[cells.tap[changes]]
        by_component = np.array([value.is_component for value in cells.values])[cells.value[changes]]
        return (is_score & ~by_component) | (cells.keys[changes] != NONE)

    def _probed_taps(self) -> list[Tap]:
        taps = (self.cells.taps[tap] for tap in self.cells.tap)
        return sorted({_after(tap) if after else tap for tap, after in zip(taps, self._is_recomputed, strict=False)})

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return replace(super().needs(engine, cells), taps={*self.cells.taps, *self._probed_taps()})

    def _contract(self, chunk: Chunk, probed: Probed) -> tuple[Index, Float[Tensor, "part base cell"]]:
        bases, sequence_base = np.unique(probed.base, return_inverse=True)
        token_base = sequence_base[probed.batch.tokens.owner]
        by_cell = probed.factors.new_zeros(len(probed.gradients), len(bases), self.size)
        for terms in chain(self._direct_terms(chunk, probed), self._recomputed_terms(chunk, probed)):
            cell, sums = self._summed(terms, probed.factors, token_base, len(bases))
            by_cell.index_add_(2, cell.to(by_cell.device), sums.to(by_cell))
        return bases, by_cell

    def _summed(
        self, terms: _Terms, factors: Float[Tensor, "part token"], token_base: PerToken, bases: int
    ) -> tuple[Int[Tensor, " member"], Float[Tensor, "part base member"]]:
        """For each of the grid's members that these terms are of: its cell, and the sum over a base's tokens."""
        parts, _, units = terms.values.shape
        changes, token_change = np.unique(terms.change, return_inverse=True)
        members_of, by_change = self._members_by_change
        member_change, place = members_of.items(changes)
        members = by_change[place]
        cell = self.grid.members.owner[members]
        column = member_change * (units + 1) + self.column[members] % (units + 1)  # WHOLE comes after the units
        token_sum = token_base[terms.token] * len(changes) + token_change  # which sum each token goes into
        on_device = partial(Indices([terms.token, token_sum, cell, column]), device=terms.values.device)

        values = terms.values * factors.to(terms.values.device)[:, on_device(terms.token), None]
        sums = values.new_zeros(bases * len(changes), parts, units)
        sums.index_put_((on_device(token_sum),), values.transpose(0, 1), accumulate=True)
        with_whole = torch.cat([sums, sums.sum(-1, keepdim=True)], dim=-1)
        table = rearrange(with_whole, "(base change) part unit -> part base (change unit)", base=bases)
        return on_device(cell), table.index_select(2, on_device(column))

    def _edits(self, chunk: Chunk, probed: Probed, changes: Index) -> Iterator[tuple[Write, Index]]:
        """The edits that would make these changes in every sequence, each with its tokens' changes."""
        sequence = np.arange(len(probed.base)).repeat(len(changes))
        change = np.tile(changes, len(probed.base))
        for write, item in chunk.placement.edits(probed.batch, chunk.stored, sequence, probed.base[sequence], change):
            yield write, change[item]

    def _direct_terms(self, chunk: Chunk, probed: Probed) -> Iterator[_Terms]:
        for write, change in self._edits(chunk, probed, np.flatnonzero(~self._is_recomputed)):
            by_component = len(change) and self.cells.values[self.cells.value[change[0]]].is_component
            terms_of = _component_terms if by_component else _unit_terms
            most = tokens_at_once(chunk, write)
            if by_component:
                most = min(most, SWAPPED_AT_ONCE)
            whole = [own[write.tap] for own in probed.gradients]
            if write.tap.site == "expert":  # which has one gradient for all its units
                if write.units is None and not by_component:
                    terms_of = _expert_terms
                else:
                    whole = [own.expand(-1, *chunk.table(write.tap).shape[1:]) for own in whole]
            for present, current in stored_pieces(chunk, probed.batch, write, most=most):
                gradients = [wide(write.pick(own, present)) for own in whole]
                with chunk.engine.arithmetic.in_effect():
                    values = terms_of(write, present, current, gradients)
                yield _Terms(change[present.among], write.tokens[present.among], values)

    def _recomputed_terms(self, chunk: Chunk, probed: Probed) -> Iterator[_Terms]:
        cells = self.cells
        changes = np.flatnonzero(self._is_recomputed)
        changes = changes[~cells.is_idle[changes]]
        real = np.flatnonzero(probed.batch.node != PADDING)
        # Changes that differ in their layer alone share a pass.
        traits = cells.site, cells.where, cells.value, cells.keys - NONE, cells.unit - WHOLE, cells.strength - NONE
        for _, alike in groups(combined(*traits)[changes]):
            taps = [cells.taps[tap] for tap in cells.tap[changes[alike]]]
            patches = [write for write, _ in self._edits(chunk, probed, changes[alike])]
            differences = _changes_after(chunk, probed.batch, taps, patches)
            for tap, change, difference in zip(taps, changes[alike], differences, strict=True):
                terms = torch.stack([(difference * part[_after(tap)]).sum(-1) for part in probed.gradients])
                units = chunk.engine.sites.places[tap].units  # a key serves several heads
                terms = reduce(terms, "part token (unit group) -> part token unit", "sum", unit=units)
                own = real
                if tap.site == "router":  # at any other token, only rounding can have changed the choice
                    own = np.unique(np.concatenate([write.tokens for write in patches if write.tap == tap]))
                if len(own):
                    yield _Terms(np.full_like(own, change), own, terms[:, own] if len(own) < terms.shape[1] else terms)


def _mixes_features(value: Value) -> bool:
    return isinstance(value.combination, Call | Swap) and not value.is_component


def _unit_terms(
    write: Write, present: Present, current: Patched, gradients: list[Patched]
) -> Float[Tensor, "part token unit"]:
    difference = wide(write.values(present, lambda: current)) - current
    return torch.stack([(difference * gradient).sum(-1).view(len(gradient), -1) for gradient in gradients])


def _expert_terms(
    write: Write, present: Present, current: Patched, gradients: list[Patched]
) -> Float[Tensor, "part token expert"]:
    new = write.values(present, lambda: current)
    return torch.stack([dot(new, gradient[:, 0]) - dot(current, gradient[:, 0]) for gradient in gradients])


def _component_terms(
    write: Write, present: Present, current: Patched, gradients: list[Patched]
) -> Float[Tensor, "part token component"]:
    assert isinstance(write.combination, Swap)
    basis = write.combination.basis
    rows, other = as_rows(current, write.other(present))
    ours, theirs = both_coordinates(basis, rows, other)
    difference = wide(theirs) - ours
    return torch.stack([difference * basis.gradients(rows, gradient.flatten(1)) for gradient in gradients])


def _after(tap: Tap) -> Tap:
    """Up to where a change is recomputed."""
    return Tap("expert" if tap.site == "router" else "head", tap.layer)


def _changes_after(chunk: Chunk, batch: Batch, taps: list[Tap], patches: list[Write]) -> Iterator[Activation]:
    """Make a patch in every layer of one pass, and undo it at the heads or experts, so that the next sees no change."""
    ends = [_after(tap) for tap in taps]
    every = batch.every_token
    recorded = StoreKey("recomputed", len(every))
    records = [Record(end, every, recorded, every) for end in ends]
    chunk.engine.run(chunk.plan(batch, [*patches, *records, *chunk.stored.holds(batch, ends)]), chunk.store)
    rows = chunk.stored.row[batch.node]
    index = Indices([rows])
    for end in ends:
        table = chunk.table(end)
        new = wide(chunk.store.pop((recorded, end)))
        old = table.index_select(0, index(rows, table.device))
        yield (new.sum(1) - wide(old).sum(1))[:, None] if end.site == "expert" else new - old


def check_estimable(cells: Cells, axes: Axes, engine: Engine) -> None:
    def varies(values: PerMember) -> Bool[np.ndarray, " cell"]:
        return cells.members.reduce(np.minimum, values) != cells.members.reduce(np.maximum, values)

    is_shared = np.array([tap.site == "k" and tap.layer >= engine.first_shared_key_layer for tap in cells.taps])
    places = np.sort(combined(cells.members.owner, cells.tap, cells.unit - WHOLE))  # still cell by cell
    problems = {
        "spans layers": cells.layer_spread > 1,
        "spans sites": varies(cells.tap),
        "holds a site both whole and by unit": varies(cells.unit == WHOLE),
        "has several patches of one unit": cells.members.reduce(np.logical_or, np.diff(places, prepend=-1) == 0),
        "holds keys that later layers reuse": cells.members.reduce(np.logical_or, is_shared[cells.tap]),
    }
    for problem, found in problems.items():
        if found.any():
            raise PatchkitError(
                f"The cell at {axes.name(int(found.argmax()))} {problem}. Attribution adds up a cell's members, "
                f"which is wrong where one feeds or overlaps another. Use SingleLayer, {EXACT_INSTEAD}"
            )
