"""Making the tables that patches write from: the user's tensors, and mean activations."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.errors import PatchkitError
from patchkit.models.sites import Activation, Place
from patchkit.naming import describe
from patchkit.planning.ragged import Index, evenly
from patchkit.planning.where import Onward, Targets, Where
from patchkit.runtime import cases as positions
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import take, upload
from patchkit.runtime.edits import SWAPPED_AT_ONCE, StoreKey
from patchkit.runtime.engine import Engine
from patchkit.runtime.placement import Table
from patchkit.runtime.reading import read_chunks
from patchkit.runtime.unembedding import wide
from patchkit.sites import UNIT_AXIS, Tap
from patchkit.tasks.encoding import Encoded
from patchkit.values import Mean


def tensor_rows(value: Any, tap: Tap, place: Place, *, by_unit: bool, examples: int) -> Activation:
    """A user's tensor as one row, or a row for each example of the task."""
    tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    tensor, shape = wide(tensor if tensor.is_floating_point() else tensor.float()), tuple(tensor.shape)
    forms = [(place.units * place.features,), (place.units, place.features), *[(place.features,)] * by_unit]
    forms += [(1, place.features)] * by_unit
    if by_unit and examples > 1 and shape == (examples, place.features) == (place.units, place.features):
        raise PatchkitError(
            f"The value for {tap.site} of layer {tap.layer} has the shape {shape}, which may be a row for each "
            f"example or for each {UNIT_AXIS[tap.site]}. Give {(examples, 1, place.features)} for the first, or "
            f"{(1, *shape)} for the second."
        )
    for count, lead in (1, ()), (1, (1,)), (examples, (examples,)):
        if any(shape == (*lead, *form) for form in forms):
            if not tensor.isfinite().all():
                raise PatchkitError(
                    f"The value for {tap.site} of layer {tap.layer} holds NaN or infinity. Give finite numbers."
                )
            return tensor.reshape(count, -1, place.features).expand(-1, place.units, -1)
    width = place.features if by_unit else place.units * place.features
    raise PatchkitError(
        f"The value for {tap.site} of layer {tap.layer} has the shape {shape}. Give ({width},), or "
        f"({examples}, {width}) with a row for each example of the task."
    )


def tensor_table(value: Any, rows: int) -> Table:
    def row_of(examples: Sequence[Encoded], _: Sequence[Where], run: Index, *__: object) -> Index:
        return np.array([example.index for example in examples])[run] * (rows > 1)

    return Table(StoreKey(id(value), rows), row_of)


class Sums(NamedTuple):
    """What one process has added up for each row of a table of means."""

    activations: dict[Tap, Activation]
    weights: Float[np.ndarray, " row"]


@dataclass(frozen=True)
class Means:
    """What an ablation averages. Row 0 is the first token's; the others are by where, or by group and position."""

    mean: Mean
    reference: Sequence[Encoded]
    wheres: Sequence[Where]
    taps: list[Tap]
    by_unit: bool  # whether features are of one head or neuron at a time

    @cached_property
    def _averaged(self) -> list[Where]:
        return [*dict.fromkeys(where.averaged for where in self.wheres)]

    @cached_property
    def _first_row(self) -> dict[Hashable, int]:
        """Of each where, or of each group. The last item is the size of the table."""
        if self.mean.by is None:
            sizes: dict[Hashable, int] = dict.fromkeys(self._averaged, 1)
        else:
            sizes = {self._group(example): len(example.tokens) for example in self.reference}
        return dict(zip([*sizes, Means], np.cumsum([1, *sizes.values()]).tolist(), strict=True))

    def _group(self, example: Encoded) -> Hashable:
        meta: Any = example.example.meta or {}
        if meta.get(self.mean.by) is None:
            raise PatchkitError(
                f"{example.name} has no {self.mean.by!r} in its meta, by which the means are taken. Add it, or "
                f"choose from {list(meta)}."
            )
        return meta[self.mean.by]

    def check(self, examples: Sequence[Encoded], *, displaced: Sequence[Encoded], continues: bool) -> None:
        """That there is a mean for every token of these examples that may get one, and of the counterfactuals of
        the `displaced`."""
        name = describe(self.mean.ablation, brief=True)
        if self.mean.by is None:
            if {example.tokens for example in [*self.reference, *examples]} == {examples[0].tokens}:
                raise PatchkitError(
                    f"{examples[0].name}: {name} has this prompt alone to average. Add prompts, or give over=."
                )
            is_averaged = {row for example in self.reference for row, *_ in self._terms(example)}
            for where in self.wheres:
                is_asked_for = any(any(positions.in_prompt(example, where)) for example in examples)
                is_asked_for |= any(any(positions.in_counterfactual(example, where)) for example in displaced)
                is_asked_for |= continues and where.onward >= Onward.IF_AT_LAST
                if is_asked_for and self._first_row[where.averaged] not in is_averaged:
                    raise PatchkitError(
                        f"{name} has nothing but first tokens to average at {where}. Give other prompts."
                    )
            return
        lengths: dict[Hashable, set[int]] = {}
        for example in self.reference:
            lengths.setdefault(self._group(example), set()).add(len(example.tokens))
        prompts = Counter(group for group, _ in {(self._group(e), e.tokens) for e in self.reference})
        for example in examples:
            group = self._group(example)
            own = {
                len(example.tokens),
                len(example.counterfactual or example.tokens) if displaced else len(example.tokens),
            }
            if group not in lengths:
                problem = "no prompts to average. Add some to over="
            elif len(lengths[group] | own) > 1:
                problem = f"prompts of {sorted(lengths[group] | own)} tokens, which do not line up. Split it"
            elif prompts[group] == 1 and any(other.tokens == example.tokens for other in self.reference):
                problem = "this prompt alone, whose mean is itself. Add prompts, or give over="
            else:
                continue
            raise PatchkitError(f"{example.name}: under {name}, the group {group!r} has {problem}.")

    def _terms(self, example: Encoded) -> Iterator[tuple[int, int, float]]:
        """The rows that a prompt goes into, each with a position and its share of the prompt's weight."""
        yield 0, 0, 1.0
        if self.mean.by is not None:
            first = self._first_row[self._group(example)]
            yield from ((first + position, position, 1.0) for position in range(len(example.tokens)))
            return
        for where in self._averaged:
            later = [position for position in positions.in_prompt(example, where) if position]
            yield from ((self._first_row[where], position, 1 / len(later)) for position in later)

    @property
    def table(self) -> Table:
        def row_of(
            examples: Sequence[Encoded], wheres: Sequence[Where], run: Index, where: Index, targets: Targets
        ) -> Index:
            if self.mean.by is not None:
                return np.array([self._first_row[self._group(example)] for example in examples])[run] + targets.position
            rows = np.array([self._first_row.get(own.averaged, 0) for own in wheres])[where]
            return np.where(targets.rank > 0, rows, 0)

        return Table(StoreKey(self.mean, self._first_row[Means]), row_of)

    def sums(self, engine: Engine, share: Sequence[Encoded]) -> Sums:
        """Over this process's `share` of the reference."""
        sums = Sums({}, np.zeros(self._first_row[Means]))

        def add(chunk: Chunk) -> Sequence[Case]:
            terms = [(run, *term) for run, case in enumerate(chunk.cases) for term in self._terms(case.example)]
            run, row, position, weight = map(np.array, zip(*terms, strict=True))
            stored = chunk.kept.row[chunk.tree.node(run, position)]
            totals = dict(sums.activations)  # so that a chunk which runs out of memory is not counted twice
            for tap in self.taps:
                for piece in evenly(np.arange(len(row)), SWAPPED_AT_ONCE if self.mean.features else len(row)):
                    values = self._averaged_values(engine, take(chunk.store[chunk.kept.source, tap], stored[piece]))
                    values = values * torch.from_numpy(weight[piece]).to(values)[:, None, None]
                    total = totals[tap] if tap in totals else values.new_zeros(len(sums.weights), *values.shape[1:])
                    totals[tap] = total.index_add(0, upload(row[piece], values.device), values)
            sums.activations.update(totals)
            np.add.at(sums.weights, row, weight)
            return chunk.cases

        read_chunks(engine, [Case.of_prompt(example) for example in share], Needs(self.taps), add)
        return sums._replace(activations={tap: total.cpu() for tap, total in sums.activations.items()})

    def _averaged_values(self, engine: Engine, activations: Activation) -> Activation:
        if self.mean.features is None:
            return wide(activations)
        rows = activations.flatten(0, 1) if self.by_unit else activations.flatten(1)
        with engine.arithmetic.in_effect():
            features = self.mean.features.coordinates(rows)
        return wide(features).unflatten(0, (len(activations), -1))

    def of(self, sums: Sequence[Sums]) -> dict[Tap, Activation]:
        """The means, from the sums of all processes."""
        weights = torch.from_numpy(np.maximum(sum(own.weights for own in sums), 1e-9))[:, None, None]
        totals = {
            tap: torch.stack([own.activations[tap] for own in sums if own.activations]).sum(0) for tap in self.taps
        }
        return {tap: total / weights.to(total) for tap, total in totals.items()}
