"""Attribution patching: each cell's change in activation, times the metric's gradient there."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from patchkit.bases import both_coordinates
from patchkit.errors import PatchkitError
from patchkit.methods.activity import BothSides, sides
from patchkit.methods.gradients import Gradients, Interpolation, Probed
from patchkit.methods.slopes import EXACT_INSTEAD
from patchkit.models.sites import Activation
from patchkit.planning.ragged import Index, Ragged, groups
from patchkit.planning.tree import PADDING
from patchkit.runtime.cells import NONE, WHOLE, Axes, Cells
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import Indices, download
from patchkit.runtime.edits import SWAPPED_AT_ONCE, Edit, Operation, StoreKey
from patchkit.runtime.engine import Engine
from patchkit.runtime.placement import patch_edits
from patchkit.runtime.unembedding import wide
from patchkit.sites import EMBEDDINGS, Tap


class _Terms(NamedTuple):
    """Change times gradient at some tokens, for each slope and each unit of a change."""

    change: Index  # of each token
    token: Index
    values: Float[Tensor, "slope token unit"]


@dataclass(frozen=True)
class Attribution(Gradients):
    """A "change" is what all units of one tap have in common: a where and a value. Each is a cell of `cells`."""

    grid: Cells
    change: Index  # of each member of the grid
    column: Index  # which unit of that change it is

    @staticmethod
    def of(grid: Cells, direction: str | None, engine: Engine, steps: int | None, paths: set[str]) -> "Attribution":
        own_unit = np.where(grid.is_function[grid.value], grid.unit, WHOLE)  # a function of one head sees that alone
        kinds = np.stack([grid.tap, grid.where, grid.value, grid.keys, own_unit])
        _, models, change = np.unique(kinds, axis=1, return_index=True, return_inverse=True)
        cells = replace(grid.with_members(models), unit=own_unit[models], component=np.full_like(models, NONE))
        column = np.where(own_unit != WHOLE, WHOLE, np.maximum(grid.unit, grid.component))
        path = None
        if steps is not None:
            cells, path = Interpolation.added_to(cells, steps, EMBEDDINGS, engine.sites, paths)
        return Attribution(cells, direction, len(grid.members.counts), path, grid, change.ravel(), column)

    @cached_property
    def _members(self) -> tuple[Ragged, Index]:
        """The grid's, by their change."""
        return Ragged(np.bincount(self.change)), np.argsort(self.change, kind="stable")

    @cached_property
    def _is_recomputed(self) -> np.ndarray:
        """Of each change. Attention saturates, so its softmax is recomputed, and the gradient taken after it."""
        cells, changes = self.cells, np.arange(self.change.max() + 1)
        is_score = np.array([tap.site in ("q", "k") for tap in cells.taps])[cells.tap[changes]]
        by_component = np.array([value.is_component for value in cells.values])[cells.value[changes]]
        return (is_score & ~by_component) | (cells.keys[changes] != NONE)

    def _probed_taps(self) -> list[Tap]:
        taps = (self.cells.taps[tap] for tap in self.cells.tap)
        return sorted(
            {Tap("head", tap.layer) if after else tap for tap, after in zip(taps, self._is_recomputed, strict=False)}
        )

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return replace(super().needs(engine, cells), taps={*self.cells.taps, *self._probed_taps()})

    def _contract(self, chunk: Chunk, probed: Probed) -> tuple[Index, Float[np.ndarray, "slope base cell"]]:
        bases, own_base = np.unique(probed.base, return_inverse=True)
        (members_of, by_change), places, pieces = self._members, [], []
        for change, token, values in (*self._direct_terms(chunk, probed), *self._recomputed_terms(chunk, probed)):
            changes, own_change = np.unique(change, return_inverse=True)
            member_change, member = members_of.items(changes)
            member, device = by_change[member], values.device
            total, column = own_base[probed.batch.tokens.owner[token]] * len(changes) + own_change, self.column[member]
            index = Indices([token, total, member_change, column])
            values = values * probed.factors.to(device)[:, index(token, device), None]
            sums = values.new_zeros(len(bases) * len(changes), len(values), values.shape[-1])
            sums.index_put_((index(total, device),), values.transpose(0, 1), accumulate=True)
            table = torch.cat([sums, sums.sum(-1, keepdim=True)], dim=-1).unflatten(
                0, (len(bases), -1)
            )  # WHOLE is last
            places.append(member)
            pieces.append(table.permute(2, 0, 1, 3)[:, :, index(member_change, device), index(column, device)])
        terms = np.zeros((len(probed.gradients), len(bases), len(self.change)))
        for member, piece in zip(places, download(pieces), strict=True):
            terms[..., member] += piece
        return bases, self.grid.members.reduce(np.add, terms, axis=2)

    def _edits(self, chunk: Chunk, probed: Probed, changes: Index) -> Iterator[tuple[Edit, Index]]:
        """The edits that would make these changes in every sequence, each with its tokens' changes."""
        sequence, which = np.divmod(np.arange(len(probed.base) * len(changes)), max(len(changes), 1))
        for edit in patch_edits(
            probed.batch, chunk.placement, chunk.kept, sequence, probed.base[sequence], changes[which]
        ):
            yield edit, changes[which[edit.item]]

    def _direct_terms(self, chunk: Chunk, probed: Probed) -> Iterator[_Terms]:
        for edit, change in self._edits(chunk, probed, np.flatnonzero(~self._is_recomputed)):
            by_component = len(change) and self.cells.values[self.cells.value[change[0]]].is_component
            for piece in sides(chunk, probed.batch, edit, most=SWAPPED_AT_ONCE if by_component else len(change)):
                part = piece.part
                slopes = [wide(part.pick(own[edit.tap], part.index(edit.tokens))) for own in probed.gradients]
                with chunk.engine.arithmetic.in_effect():
                    values = _component_terms(piece, slopes) if by_component else _unit_terms(piece, slopes)
                yield _Terms(change[part.present], edit.tokens[part.present], values)

    def _recomputed_terms(self, chunk: Chunk, probed: Probed) -> Iterator[_Terms]:
        cells, batch, changes = self.cells, probed.batch, np.flatnonzero(self._is_recomputed)
        site = np.unique([tap.site for tap in cells.taps], return_inverse=True)[1][cells.tap[changes]]
        kinds = np.stack([site, *(column[changes] for column in (cells.where, cells.value, cells.keys, cells.unit))])
        real = np.flatnonzero(batch.node != PADDING)
        for _, alike in groups(np.unique(kinds, axis=1, return_inverse=True)[1].ravel()):
            taps = [cells.taps[tap] for tap in cells.tap[changes[alike]]]
            patches = [edit for edit, _ in self._edits(chunk, probed, changes[alike])]
            for tap, change, difference in zip(
                taps, changes[alike], _head_changes(chunk, probed, taps, patches), strict=True
            ):
                terms = torch.stack([(difference * own[Tap("head", tap.layer)]).sum(-1) for own in probed.gradients])
                units = chunk.engine.sites.places[tap].units  # a key serves several heads
                terms = reduce(terms, "slope token (unit group) -> slope token unit", "sum", unit=units)
                yield _Terms(np.full_like(real, change), real, terms[:, real] if len(real) < terms.shape[1] else terms)


def _unit_terms(piece: BothSides, slopes: list[Tensor]) -> Float[Tensor, "slope token unit"]:
    difference = wide(piece.part.written(lambda: piece.current)) - piece.current
    return torch.stack([(difference * slope).sum(-1).view(len(slope), -1) for slope in slopes])


def _component_terms(piece: BothSides, slopes: list[Tensor]) -> Float[Tensor, "slope token component"]:
    basis, (current, other) = piece.part.edit.function, piece.flat()
    ours, theirs = both_coordinates(basis, current, other)
    difference = wide(theirs) - ours
    return torch.stack([difference * basis.gradients(current, slope.flatten(1)) for slope in slopes])


def _head_changes(chunk: Chunk, probed: Probed, taps: list[Tap], patches: list[Edit]) -> Iterator[Activation]:
    """Make a patch in every layer of one pass, and undo it at the heads so that the next layer sees no change."""
    batch, heads = probed.batch, [Tap("head", tap.layer) for tap in taps]
    every, rows = np.arange(batch.tokens.total), chunk.kept.row[batch.node]
    recorded, index = StoreKey("patched heads", len(every)), Indices([rows])
    records = [Edit(head, Operation.RECORD, recorded, every, every) for head in heads]
    chunk.engine.run(
        chunk.order(batch, [*patches, *records, *chunk.kept.edits(batch, heads, Operation.REPLACE)]), chunk.store
    )
    for head in heads:
        table = chunk.store[chunk.kept.source, head]
        yield wide(chunk.store.pop((recorded, head))) - table.index_select(0, index(rows, table.device))


def check_estimable(cells: Cells, axes: Axes, engine: Engine) -> None:
    def varies(values: np.ndarray) -> np.ndarray:
        return cells.members.reduce(np.minimum, values) != cells.members.reduce(np.maximum, values)

    is_lent = np.array([tap.site == "k" and tap.layer >= engine.first_shared_key_layer for tap in cells.taps])
    places = np.unique([cells.members.owner, cells.tap, cells.unit], axis=1)
    problems = {
        "spans layers": cells.layer_spread > 1,
        "spans sites": varies(cells.tap),
        "holds a site both whole and by unit": varies(cells.unit == WHOLE),
        "has several patches of one unit": np.bincount(places[0]) < cells.members.counts,
        "holds keys that later layers reuse": cells.members.reduce(np.logical_or, is_lent[cells.tap]),
    }
    for problem, found in problems.items():
        if found.any():
            raise PatchkitError(
                f"The cell at {axes.name(int(found.argmax()))} {problem}. Attribution adds up a cell's members, "
                f"which is wrong where one feeds or overlaps another. Use SingleLayer, {EXACT_INSTEAD}"
            )
