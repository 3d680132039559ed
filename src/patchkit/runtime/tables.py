"""Making the tables that patches write from: the user's tensors, and mean activations."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.ablations import MeanAblation
from patchkit.errors import PatchkitError
from patchkit.models.sites import Activation, Place
from patchkit.naming import describe
from patchkit.planning.alignment import Source
from patchkit.planning.cells import Outside, Where
from patchkit.planning.ragged import Index
from patchkit.planning.taps import UNIT_AXIS, Tap
from patchkit.runtime import positions
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.chunking import read_chunks
from patchkit.runtime.device import Indices, upload
from patchkit.runtime.engine import Engine
from patchkit.runtime.origins import Table
from patchkit.runtime.unembedding import wide
from patchkit.tasks.encoding import Encoded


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
    def row_of(examples: Sequence[Encoded], _: Sequence[Where], run: Index, *__: Index) -> Index:
        return np.array([example.index for example in examples])[run] * (rows > 1)

    return Table(Source(id(value), rows), row_of)


@dataclass(frozen=True)
class Means:
    """What an ablation averages. Row 0 is the first token's; the others are by where, or by group and position."""

    ablation: MeanAblation
    reference: Sequence[Encoded]
    wheres: Sequence[Where]

    @staticmethod
    def averaged(where: Where) -> Where:
        return ("all",) if isinstance(where, Outside) else where

    @cached_property
    def _first_row(self) -> dict[Hashable, int]:
        """Of each where, or of each group. The last item is the size of the table."""
        if self.ablation.by is None:
            sizes: dict[Hashable, int] = dict.fromkeys(map(self.averaged, self.wheres), 1)
        else:
            sizes = {self._group(example): len(example.tokens) for example in self.reference}
        return dict(zip([*sizes, Means], np.cumsum([1, *sizes.values()]).tolist(), strict=True))

    def _group(self, example: Encoded) -> Hashable:
        meta: Any = example.example.meta or {}
        if meta.get(self.ablation.by) is None:
            raise PatchkitError(
                f"{example.name} has no {self.ablation.by!r} in its meta, by which the means are taken. Add it, or "
                f"choose from {list(meta)}."
            )
        return meta[self.ablation.by]

    def check(self, examples: Sequence[Encoded], *, displaced: bool) -> None:
        """That there is a mean for every token of these examples that may get one."""
        name = describe(self.ablation, brief=True)
        if self.ablation.by is None:
            is_averaged = {row for example in self.reference for row, *_ in self._terms(example)}
            for where in self.wheres:
                is_asked_for = any(any(positions.in_prompt(example, where)) for example in examples)
                if is_asked_for and self._first_row[self.averaged(where)] not in is_averaged:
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
        if self.ablation.by is not None:
            first = self._first_row[self._group(example)]
            yield from ((first + position, position, 1.0) for position in range(len(example.tokens)))
            return
        for where in dict.fromkeys(map(self.averaged, self.wheres)):
            later = [position for position in positions.in_prompt(example, where) if position]
            yield from ((self._first_row[where], position, 1 / len(later)) for position in later)

    @property
    def table(self) -> Table:
        def row_of(
            examples: Sequence[Encoded], wheres: Sequence[Where], run: Index, where: Index, position: Index
        ) -> Index:
            if self.ablation.by is not None:
                return np.array([self._first_row[self._group(example)] for example in examples])[run] + position
            return np.array([self._first_row.get(self.averaged(own), 0) for own in wheres])[where] * (position > 0)

        return Table(Source(self.ablation, self._first_row[Means]), row_of)

    def compute(
        self, engine: Engine, taps: list[Tap], share: Sequence[Encoded], add_up: Callable[[Any], Any]
    ) -> dict[Tap, Activation]:
        """From this process's `share` of the reference. `add_up` sums a value over all processes."""
        places, size = engine.sites.places, self._first_row[Means]
        sums = {tap: torch.zeros(size, places[tap].units, places[tap].features) for tap in taps}
        weights = np.zeros(size)

        def add(chunk: Chunk) -> Sequence[Case]:
            terms = [(run, *term) for run, case in enumerate(chunk.cases) for term in self._terms(case.example)]
            run, row, position, weight = map(np.array, zip(*terms, strict=True))
            stored = chunk.kept.row[chunk.tree.node(run, position)]
            index, tables = Indices([row, stored]), {tap: chunk.store[chunk.kept.source, tap] for tap in taps}
            sums.update({tap: _added(sums[tap], tables[tap], index, row, stored, weight) for tap in taps})
            np.add.at(weights, row, weight)
            return chunk.cases

        read_chunks(engine, [Case.of_prompt(example) for example in share], Needs(taps), add)
        total = torch.from_numpy(np.maximum(add_up(weights), 1e-9))[:, None, None]
        return {tap: add_up(sums[tap]) / total.to(sums[tap]) for tap in taps}


def _added(
    sums: Activation, table: Activation, index: Indices, row: Index, stored: Index, weight: Float[np.ndarray, " term"]
) -> Activation:
    values = wide(table.index_select(0, index(stored, table.device)))
    values = (
        values
        * upload(weight.astype(np.float64 if values.dtype == torch.float64 else np.float32), values.device)[
            :, None, None
        ]
    )
    return sums.to(values).index_add(0, index(row, values.device), values)
