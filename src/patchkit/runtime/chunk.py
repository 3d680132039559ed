"""The clean and corrupted runs of a chunk of examples, and what is stored of them."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from patchkit.errors import PatchkitError
from patchkit.planning.alignment import Alignment, Positions, align
from patchkit.planning.answers import Answers, answer_tree
from patchkit.planning.edits import Edit, Kept, Operation, Source, keep
from patchkit.planning.passes import Pass, Strands
from patchkit.planning.ragged import NEVER, Ids, Index, Ragged
from patchkit.planning.taps import EMBEDDINGS, FROM_EMBEDDINGS, Entry, Tap
from patchkit.planning.tree import TokenTree, grow_tree
from patchkit.runtime.device import take, upload
from patchkit.runtime.engine import Engine, Outputs
from patchkit.runtime.forward import Order
from patchkit.runtime.inputs import Sample
from patchkit.runtime.store import Store
from patchkit.tasks.encoding import Encoded


class Case(NamedTuple):
    """An example, ready to run."""

    example: Encoded
    answers: tuple[Ids, ...]
    foils: tuple[Ids, ...]
    positions: Positions = ()
    samples: Sequence[Sample] = ()

    @property
    def length(self) -> int:
        """The longest sequence that scoring runs."""
        return len(self.example.tokens) + max(map(len, self.answers + self.foils)) - 1


@dataclass(frozen=True)
class Needs:
    """What a method asks of the clean and corrupted runs."""

    taps: Collection[Tap] = ()
    entries: Sequence[int] = (FROM_EMBEDDINGS,)  # the depths at which its tokens join, ascending
    direction: str = "denoise"
    last_only: bool = False  # a patch before the last position cannot matter
    values_per_sample: int = 0  # numbers that the method itself holds

    @cached_property
    def stored(self) -> list[Tap]:
        brought = (tap for depth in self.entries if depth != FROM_EMBEDDINGS for tap in Entry.at(depth).stored)
        return sorted({*self.taps, *brought})


class Override(NamedTuple):
    """Embeddings that are not those of the tokens."""

    operation: Operation
    source: Source
    row: Index  # of each node of the tree, or -1


@dataclass(frozen=True)
class Chunk:
    """Examples that run together. Sample i is run `len(cases) + i` of the tree."""

    engine: Engine
    cases: Sequence[Case]
    needs: Needs
    store: Store

    @cached_property
    def samples(self) -> list[Sample]:
        return [sample for case in self.cases for sample in case.samples]

    @cached_property
    def samples_of(self) -> Ragged:
        return Ragged(np.array([len(case.samples) for case in self.cases]))

    @property
    def clean_run(self) -> Index:
        """Of each sample. It is also the sample's example."""
        return self.samples_of.owner

    @property
    def corrupted_run(self) -> Index:
        return len(self.cases) + np.arange(len(self.samples))

    @property
    def base_run(self) -> Index:
        """The run of each sample that is patched."""
        return self.corrupted_run if self.needs.direction == "denoise" else self.clean_run

    @cached_property
    def answers(self) -> Answers:
        return Answers.of([answer_tree(case.answers, case.foils, self.engine.tier.forks) for case in self.cases])

    @cached_property
    def _changes(self) -> tuple[Ragged, Index]:
        return Ragged.flatten([sample.changed for sample in self.samples])

    @cached_property
    def _first_change(self) -> Index:
        changes, position = self._changes
        return position[changes.starts]

    @cached_property
    def tree(self) -> TokenTree:
        prompts = [case.example.tokens for case in self.cases] + [sample.tokens for sample in self.samples]
        return grow_tree(prompts, self.clean_run, self._first_change, self.answers, share=self.engine.tier.tokens)

    @cached_property
    def alignment(self) -> Alignment:
        tree, (changes, position) = self.tree, self._changes
        last = tree.prompt_length[tree.strands.starts[self.corrupted_run]] - 1
        floor = (last if self.needs.last_only else self._first_change) * self.engine.tier.layers
        changed_nodes, _ = tree.nodes_at(self.corrupted_run[changes.owner], position)
        return align(tree, [case.positions for case in self.cases], changed_nodes, floor, self.needs.direction)

    @cached_property
    def kept(self) -> Kept:
        """The tokens from which some cell may start."""
        tree = self.tree
        earliest = np.full(len(tree.start), NEVER if self.engine.tier.tokens or not self.needs.taps else 0)
        if self.needs.taps:
            alignment = self.alignment
            for strands in alignment.base, alignment.source:
                np.minimum.at(earliest, strands, alignment.first.min(1)[alignment.pairs.owner])
            # The audit may start a clean run at its last token.
            earliest = np.minimum(earliest, tree.prompt_length - 1)
        return keep(tree.slot, np.flatnonzero(tree.nodes.rank >= earliest[tree.nodes.owner]))

    @cached_property
    def _overrides(self) -> list[Override]:
        (changes, position), overrides = self._changes, []
        device = self.engine.device
        for operation, name in (Operation.ADD, "noise"), (Operation.REPLACE, "embeddings"):
            if chosen := [number for number, sample in enumerate(self.samples) if getattr(sample, name) is not None]:
                values = [getattr(self.samples[number], name) for number in chosen]
                table = upload(np.concatenate(values), device) if name == "noise" else torch.cat(values)
                _, change = changes.items(np.array(chosen))
                nodes, row_of_table = self.tree.nodes_at(self.corrupted_run[changes.owner[change]], position[change])
                row = np.full(len(self.tree.token), -1)
                row[nodes] = row_of_table
                overrides.append(Override(operation, source := Source(name, len(table)), row))
                self.store[source, EMBEDDINGS] = table[:, None]
        return overrides

    def order(self, work: Pass, edits: Sequence[Edit]) -> Order:
        """A pass with these edits, after those that put its corrupted embeddings in."""
        corrupting = []
        for operation, source, row in self._overrides:
            tokens = np.flatnonzero(row[work.node] >= 0)
            corrupting.append(Edit(EMBEDDINGS, operation, source, tokens, row[work.node[tokens]]))
        return Order(work, [*corrupting, *edits], self.kept)

    def reruns(self, like: Index, start: Index, entry: Index) -> Strands:
        """Strands that run those of the tree again, from `start` and `entry` as far as the tier can leave work out."""
        tier = self.engine.tier
        entry = entry if tier.layers else np.full_like(entry, FROM_EMBEDDINGS)
        return Strands(like, like, start * tier.tokens, entry, np.arange(len(like)))

    def run(self, strands: Strands, first_read: Index, order: Callable[[Pass], Order]) -> Outputs:
        """Run strands. The reads of strand i land from row `first_read[i]` of the outputs on."""
        outputs, places = [], []
        for work in self.engine.passes(self.tree, strands):
            outputs.append(self.engine.run(order(work), self.store))
            number = work.strands.number[work.tokens.owner[work.reads]]
            places.append(first_read[number] + self.tree.read[work.node[work.reads]])
        return take(torch.cat([part for part in outputs if part is not None]), np.argsort(np.concatenate(places)))

    @cached_property
    def outputs(self) -> Outputs:
        """Of every clean and corrupted run, which run when this is first read."""
        tree, every = self.tree, np.arange(len(self.tree.start))
        strands = Strands(every, tree.clean, tree.start, np.full_like(every, FROM_EMBEDDINGS), every)

        def order(work: Pass) -> Order:
            return replace(
                self.order(work, self.kept.edits(work, self.needs.stored, Operation.RECORD)), keeps_keys=True
            )

        return self.run(strands, tree.reads.starts[tree.strands.owner], order)

    def outputs_of(self, runs: Index) -> Outputs:
        return take(self.outputs, self.tree.reads.items(runs)[1])


def run_chunk(engine: Engine, cases: Sequence[Case], needs: Needs) -> Chunk:
    chunk = Chunk(engine, cases, needs, Store())
    _ = chunk.outputs
    return chunk


def chunks(engine: Engine, cases: Iterable[Case], needs: Needs, most: int) -> Iterator[list[Case]]:
    """Take examples until what is stored of them fills the budget."""
    footprint, chunk, size = _Footprint(engine, needs), [], 0
    for case in cases:
        size += footprint(case)
        chunk.append(case)
        if size >= engine.budget.store or len(chunk) >= most:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class _Footprint:
    """About how many bytes an example's runs take."""

    def __init__(self, engine: Engine, needs: Needs) -> None:
        self.engine, self.needs = engine, needs
        sites, item = engine.sites, 4 if engine.arithmetic.widened else engine.arithmetic.weights.itemsize
        key, places = sites.places.get(Tap("k", 0)), [sites.places[tap] for tap in needs.stored]
        self.key_bytes = item * 2 * len(sites.blocks) * (key.units * key.features if key else sites.width)
        self.tap_bytes = item * sum(place.units * place.features for place in places)
        self.pattern_bytes = item * sum(place.units for place in places if place.side == "pattern")
        self.read_bytes = 4 * (sites.vocabulary if engine.reads_logits else sites.width)

    def __call__(self, case: Case) -> int:
        tier, budget = self.engine.tier, self.engine.budget
        answers, prompt = answer_tree(case.answers, case.foils, tier.forks), len(case.example.tokens)
        runs, total = 1 + len(case.samples), len(answers.strand_sizes) * (prompt - 1) + len(answers.nodes)
        kept_bytes = self.tap_bytes + self.pattern_bytes * total
        if tier.tokens:
            starts = [sample.changed[0] for sample in case.samples]
            changed = prompt - 1 if self.needs.last_only else min(starts, default=prompt - 1)
            patched = [where[bisect_left(where, changed)] for where in case.positions if where[-1] >= changed]
            size = (runs * total - sum(starts)) * self.key_bytes + runs * (
                total - min(patched, default=prompt - 1)
            ) * kept_bytes
        else:
            size = runs * total * kept_bytes
        if size > budget.free:
            raise PatchkitError(
                f"{case.example.name}: its activations need {size / 2**30:.1f} GiB, and {budget.free / 2**30:.1f} "
                "GiB is free. Choose fewer layers=, positions or draws=, or a shorter prompt."
            )
        return size + runs * (answers.reads * self.read_bytes + 8 * self.needs.values_per_sample + 100 * total)
