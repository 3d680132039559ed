"""The tables of the sources that are known before a sweep, and that of mean activations."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from patchkit.ablations import ResampleAblation
from patchkit.errors import PatchkitError
from patchkit.models.sites import Activation
from patchkit.models.terms import dense_tokens
from patchkit.naming import describe
from patchkit.planning.ragged import Ids, PerTarget, evenly
from patchkit.planning.where import Targets, Where
from patchkit.runtime.cases import Case, Text
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import take, upload, wide
from patchkit.runtime.edits import StoreKey
from patchkit.runtime.elsewhere import from_table
from patchkit.runtime.engine import Engine
from patchkit.runtime.patching import Use
from patchkit.runtime.placement import PatchedRuns
from patchkit.runtime.runner import FillableTable, Runner
from patchkit.runtime.supplied import TensorTable
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded
from patchkit.values import SWAPPED_AT_ONCE, Elsewhere, Mean, Source, UsersTensor


class _Sums(NamedTuple):
    """What one process has added up for each row of a table of means."""

    activations: dict[Tap, Activation]
    weights: Float[np.ndarray, " row"]


class MeanTable:
    """What an ablation averages. Row 0 is the first token's; the others are by where, or by group and position."""

    def __init__(self, source: Mean, uses: Sequence[Use], runner: Runner) -> None:
        patching = runner.patching
        self._features = source.features
        self._by = source.ablation.by
        self._name = describe(source.ablation, brief=True)
        self._prompts = patching.prompts_of(source.ablation.over)
        self._wheres = [*dict.fromkeys(where for use in uses for where in use.wheres)]
        self._averaged = [*dict.fromkeys(where.averaged for where in self._wheres)]
        self._taps = sorted({tap for use in uses for tap in use.taps})
        self._by_unit = uses[0].by_unit  # whether features are of one head or neuron at a time

        if self._by is None:
            sizes: dict[Hashable, int] = dict.fromkeys(self._averaged, 1)
        else:
            sizes = {self._group(example): len(example.tokens) for example in self._prompts}
        *first_rows, size = np.cumsum([1, *sizes.values()]).tolist()
        self._first_row = dict(zip(sizes, first_rows, strict=True))  # of each where, or of each group
        self.key = StoreKey(source, size)

        continues = any(map(patching.continues, patching.examples))
        check = partial(self._check_wheres, continues=continues) if self._by is None else self._check_groups
        check(patching.examples, patching.not_lined_up if any(use.is_in_corrupted_run for use in uses) else [])
        for ablation, donors in patching.ablation_prompts.items():
            if isinstance(ablation, ResampleAblation) and any(use.is_given for use in uses):
                check(donors, [])  # a given patch holds in their runs too

    def _group(self, example: Encoded) -> Hashable:
        meta = example.example.meta or {}
        if (group := meta.get(str(self._by))) is None:
            raise PatchkitError(
                f"{example.name} has no {self._by!r} in its meta, by which the means are taken. Add it, or "
                f"choose from {list(meta)}."
            )
        return group

    def _check_wheres(self, examples: Sequence[Encoded], not_lined_up: Sequence[Encoded], *, continues: bool) -> None:
        """That there is a mean for every token that may get one."""
        if {example.tokens for example in [*self._prompts, *examples]} == {examples[0].tokens}:
            raise PatchkitError(
                f"{examples[0].name}: {self._name} has this prompt alone to average. Add prompts, or give over=."
            )
        averaged_rows = {row for example in self._prompts for row, *_ in self._terms(example)}
        texts = [*map(Text, examples), *(Text(example, is_counterfactual=True) for example in not_lined_up)]
        for where in self._wheres:
            has_later_tokens = any(any(text.positions(where)) for text in texts)
            is_needed = has_later_tokens or (continues and where.goes_onward(covers_last=True))
            if is_needed and self._first_row[where.averaged] not in averaged_rows:
                raise PatchkitError(
                    f"{self._name} has nothing but first tokens to average at {where}. Give other prompts."
                )

    def _check_groups(self, examples: Sequence[Encoded], not_lined_up: Sequence[Encoded]) -> None:
        """That each example's group has other prompts, all of its length."""
        prompts: dict[Hashable, set[Ids]] = {}
        for example in self._prompts:
            prompts.setdefault(self._group(example), set()).add(example.tokens)
        lengths = {group: {*map(len, own)} for group, own in prompts.items()}
        for example in examples:
            group = self._group(example)
            own_lengths = {len(example.tokens)}
            if not_lined_up and example.counterfactual:
                own_lengths.add(len(example.counterfactual))
            if group not in prompts:
                problem = "no prompts to average. Add some to over="
            elif len(lengths[group] | own_lengths) > 1:
                problem = f"prompts of {sorted(lengths[group] | own_lengths)} tokens, which do not line up. Split it"
            elif len(prompts[group]) == 1 and any(other.tokens == example.tokens for other in self._prompts):
                problem = "this prompt alone, whose mean is itself. Add prompts, or give over="
            else:
                continue
            raise PatchkitError(f"{example.name}: under {self._name}, the group {group!r} has {problem}.")

    def _terms(self, example: Encoded) -> Iterator[tuple[int, int, float]]:
        """The rows that a prompt goes into, each with a position and its share of the prompt's weight."""
        yield 0, 0, 1.0
        if self._by is not None:
            first = self._first_row[self._group(example)]
            yield from ((first + position, position, 1.0) for position in range(len(example.tokens)))
            return
        for where in self._averaged:
            later = [position for position in Text(example).positions(where) if position]
            yield from ((self._first_row[where], position, 1 / len(later)) for position in later)

    def rows(
        self, runs: PatchedRuns, wheres: Sequence[Where], run: PerTarget, where: PerTarget, targets: Targets
    ) -> PerTarget:
        if self._by is not None:
            return np.array([self._first_row[self._group(text.example)] for text in runs.texts])[run] + targets.position
        rows = np.array([self._first_row.get(own.averaged, 0) for own in wheres])[where]
        return np.where(targets.rank > 0, rows, 0)

    def fill(self, runner: Runner) -> dict[Tap, Activation]:
        """Each process adds up its share of the prompts."""
        own = _Sums({}, np.zeros(self.key.size))
        cases = [Case.of_prompt(example) for example in runner.ranks.share(self._prompts)]
        with runner.ranks.together():
            runner.read(cases, Needs(self._taps), partial(self._add, own))
        sums = runner.ranks.gather(
            own._replace(activations={tap: total.cpu() for tap, total in own.activations.items()})
        )
        weights = torch.from_numpy(np.maximum(sum(each.weights for each in sums), 1e-9))[:, None, None]
        means = {}
        for tap in self._taps:
            total = torch.stack([each.activations[tap] for each in sums if each.activations]).sum(0)
            means[tap] = total / weights.to(total)
        return means

    def _add(self, sums: _Sums, chunk: Chunk) -> Sequence[Case]:
        terms = [(run, *term) for run, case in enumerate(chunk.cases) for term in self._terms(case.example)]
        run, row, position, weight = map(np.array, zip(*terms, strict=True))
        stored_row = chunk.stored.row[chunk.tree.node(run, position)]
        totals = dict(sums.activations)  # so that a chunk which runs out of memory is not counted twice
        for tap in self._taps:
            most = dense_tokens(chunk.table(tap)) if tap.site == "expert" else len(row)
            for piece in evenly(np.arange(len(row)), min(most, SWAPPED_AT_ONCE) if self._features else most):
                values = self._averaged_values(chunk.engine, take(chunk.table(tap), stored_row[piece]))
                values = values * torch.from_numpy(weight[piece]).to(values)[:, None, None]
                total = totals[tap] if tap in totals else values.new_zeros(self.key.size, *values.shape[1:])
                totals[tap] = total.index_add(0, upload(row[piece], values.device), values)
        sums.activations.update(totals)
        np.add.at(sums.weights, row, weight)
        return chunk.cases

    def _averaged_values(self, engine: Engine, activations: Activation) -> Activation:
        if self._features is None:
            return wide(activations)
        rows = activations.flatten(0, 1) if self._by_unit else activations.flatten(1)
        with engine.arithmetic.in_effect():
            features = self._features.coordinates(rows)
        return wide(features).unflatten(0, (len(activations), -1))


# Each checks its source against the model and the task as it is made.
TABLES: dict[type[Source], Callable[..., FillableTable]] = {
    UsersTensor: TensorTable,
    Mean: MeanTable,
    Elsewhere: from_table,
}
