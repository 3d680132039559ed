"""The loop of generation: which texts to write, in which batches, a token at a time."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from patchkit.errors import PatchkitError, UnfitError
from patchkit.facts import CLEAN, CORRUPTED, Ending
from patchkit.methods.exact import Exact
from patchkit.methods.generation.cached import CachedRuns
from patchkit.methods.generation.endings import Endings
from patchkit.methods.generation.runs import ChunkRuns, Generation
from patchkit.methods.generation.sampling import next_tokens
from patchkit.methods.generation.text_audit import TextAudit
from patchkit.methods.generation.uncached import UncachedRuns
from patchkit.planning.ragged import NEVER, Ids, Index, evenly
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.chunk_sizes import cache_bytes, in_chunks
from patchkit.runtime.device import download
from patchkit.runtime.elsewhere import AlongFrom
from patchkit.runtime.engine import PLAIN
from patchkit.runtime.forward import Outputs
from patchkit.runtime.runner import Advance, Runner
from patchkit.text_score import Decoding
from patchkit.values import Run

Likeliest = Float[np.ndarray, "probability_or_token top"]


class TextKey(NamedTuple):
    example: int  # its index in the task
    corruption: int
    draw: int
    cell: int  # or CLEAN or CORRUPTED


class Continuation(NamedTuple):
    tokens: Ids  # with any end token or stop string
    text: str  # without
    ending: Ending
    last_logit: float  # of its last token, by which a later call can tell that the run is still the same
    top: Likeliest | None = None  # for its first token


Texts = dict[TextKey, Continuation]


@dataclass(frozen=True)
class Generator:
    runner: Runner
    decoding: Decoding
    patcher: Exact | None = None
    top: int = 0  # how many of the likeliest first tokens to keep
    first_draw_only: bool = False
    _audit: TextAudit = field(default_factory=TextAudit, init=False)

    def fill(
        self,
        texts: Texts,
        cases: Sequence[Case],
        cells: Sequence[int],
        finished: Callable[[Texts], object] = id,
        advance: Advance = int,
    ) -> None:
        """Add what `texts` lacks. `finished` gets each batch after its audit, and `advance` counts tokens."""
        while True:  # until it fits in memory
            with self.runner.engine.budget.halved_if_memory_runs_out():
                pending = [
                    case for case in longest_first(cases) if not all(key in texts for key in self.keys(case, cells))
                ]
                for group in self._groups(pending, cells):
                    self._fill_chunk(texts, group, cells, finished, advance)
                return

    def keys(self, case: Case, cells: Sequence[int]) -> Iterator[TextKey]:
        for cell in cells:
            for corruption, draws in enumerate(self.draws):
                for draw in range(1 if self.first_draw_only else draws):
                    yield TextKey(case.example.index, corruption, draw, cell)

    @cached_property
    def draws(self) -> list[int]:
        """How many texts an example has in each cell, under each corruption."""
        corrupter = self.runner.corrupter
        return [
            corrupter.draws
            if self.decoding.is_sampled or corrupter.is_random(number) or number in self.runner.patching.donors
            else 1
            for number in range(len(corrupter.corruptions))
        ]

    def generations(self, case: Case, cells: Sequence[int]) -> dict[TextKey, Generation]:
        """Of a corrupted case."""
        samples: list[list[Sample]] = [[] for _ in self.draws]
        for sample in case.samples:  # draws that came out alike share one
            samples[sample.corruption] += [sample] * round(sample.weight * self.draws[sample.corruption])
        seeds = [*self.runner.corrupter.seeds(case.example)] if self.decoding.is_sampled else [0] * max(self.draws)
        return {
            key: Generation(case.example, samples[key.corruption][key.draw], key.cell, seeds[key.draw])
            for key in self.keys(case, cells)
        }

    @cached_property
    def needs(self) -> Needs:
        if self.patcher is None:
            return Needs()
        return self.patcher.needs(self.runner.engine, np.arange(len(self.patcher.cells.members.counts)))

    def _groups(self, cases: Sequence[Case], cells: Sequence[int]) -> Iterator[list[Case]]:
        """Corrupted, and about a batch's worth at a time. An example with more has several batches."""
        engine = self.runner.engine
        made_up = (0,) if engine.tier.tokens or self.decoding.new_tokens > 1 else ()  # it stands for all new tokens
        while cases:
            fitting = max(self._batch_size(len(cases[0].example.tokens)) // len([*self.keys(cases[0], cells)]), 1)
            count = math.ceil(len(cases) / math.ceil(len(cases) / fitting))
            group = (self.runner.corrupted(Case.of_prompt(case.example, made_up)) for case in cases[:count])
            yield from in_chunks(engine, group, self.needs, count, store=engine.budget.cache)
            cases = cases[count:]

    def _batch_size(self, prompt_length: int) -> int:
        engine = self.runner.engine
        values = self.patcher.cells.values if self.patcher else []
        companions = len({source for value in values for source in value.sources if isinstance(source, Run)})
        size = 4 * engine.sites.vocabulary
        if engine.tier.tokens:
            others = [table.matching(engine).engine for table in engine.tables.values() if isinstance(table, AlongFrom)]
            size = (prompt_length + self.decoding.new_tokens) * sum(map(cache_bytes, [engine, *others]))
            size += self.decoding.new_tokens * 4 * engine.sites.width
        return max(min(engine.budget.tokens, engine.budget.cache // size) // (1 + companions), 1)

    def _fill_chunk(
        self,
        texts: Texts,
        cases: Sequence[Case],
        cells: Sequence[int],
        finished: Callable[[Texts], object],
        advance: Advance,
    ) -> None:
        engine = self.runner.engine
        chunk = Chunk(engine, cases, self.needs, is_run=engine.tier.tokens or bool(engine.user_code))
        if engine.arithmetic.is_reduced:  # or else the audit of every text shows more
            self.runner.audit.check_hooks(chunk, len(cells))
        starts = _starts(chunk, cells)
        wanted = self._wanted(chunk, texts, starts)

        known = [own for own in wanted if own.continuation is not None]
        unknown = [own for own in wanted if own.continuation is None]
        most = self._batch_size(int(chunk.tree.prompt_length.max()))
        for batch in [known, *([unknown[number] for number in part] for part in evenly(np.arange(len(unknown)), most))]:
            if batch is not known:
                self._write(chunk, batch, advance)
            new = {key: own.continuation for own in batch for key in own.keys if own.continuation}
            texts.update(new)
            if new:
                finished(new)

    def _wanted(self, chunk: Chunk, texts: Texts, starts: Mapping[int, Index]) -> list["_Wanted"]:
        """Each distinct run once. A cell that changes nothing has the very text of the unpatched run."""
        unpatched = CORRUPTED if self.needs.direction == "denoise" else CLEAN
        number_of = {id(sample): number for number, sample in enumerate(chunk.samples)}
        wanted: dict[Hashable, _Wanted] = {}
        for case in chunk.cases:
            for key, generation in self.generations(case, list(starts)).items():
                sample = number_of[id(generation.sample)]
                start = starts[key.cell][sample]
                cell = unpatched if start == NEVER else key.cell
                if cell == CORRUPTED and generation.sample.tokens is None:
                    cell = CLEAN
                run = key.example, None if cell == CLEAN else sample, cell, generation.seed
                if run not in wanted:
                    wanted[run] = _Wanted(generation._replace(cell=cell), sample, start)
                if key in texts:
                    wanted[run].continuation = texts[key]
                else:
                    wanted[run].keys.append(key)
        return list(wanted.values())

    def _write(self, chunk: Chunk, batch: Sequence["_Wanted"], advance: Advance) -> None:
        """Gives each its continuation."""
        new_tokens = self.decoding.new_tokens
        generations = [own.generation for own in batch]
        runs = self._runs(chunk, batch)
        endings = Endings(self.runner, self.decoding.stop)
        seeds = np.array([generation.seed for generation in generations])
        key_count = np.array([len(own.keys) for own in batch])

        said = np.zeros((len(batch), new_tokens), dtype=int)
        lengths = np.zeros(len(batch), dtype=int)
        last_logits = np.zeros(len(batch))
        tops: Sequence[Likeliest | None] = [None] * len(batch)
        live = np.arange(len(batch))
        for step in range(new_tokens):
            outputs = runs.outputs(live, said[:, :step])
            if self.top and not step:
                tops = self._likeliest(outputs)
            said[live, step], last_logits[live] = self._chosen(outputs, seeds[live], step)
            self._check_finite(generations, last_logits)
            lengths[live] += 1
            has_ended = endings.reached(said[live, : step + 1])
            advance(int(key_count[live] @ np.where(has_ended, new_tokens - step, 1)))
            live = live[~has_ended]
            if not len(live):
                break

        tokens = [tuple(own[:length]) for own, length in zip(said.tolist(), lengths, strict=True)]
        self._audit.check(self.runner.audit, self.needs, runs, generations, tokens)
        for own, own_tokens, last_logit, top in zip(batch, tokens, last_logits.tolist(), tops, strict=True):
            own.continuation = Continuation(own_tokens, *endings.text(own_tokens), last_logit, top)

    def _runs(self, chunk: Chunk, batch: Sequence["_Wanted"]) -> CachedRuns | UncachedRuns:
        if not chunk.engine.tier.tokens:
            return UncachedRuns(chunk.engine, self.needs, [own.generation for own in batch])
        sample, cell, start = np.array([(own.sample, own.generation.cell, own.start) for own in batch]).T
        return CachedRuns(ChunkRuns(chunk, sample, cell), start, self.decoding.new_tokens)

    def _logits(self, outputs: Outputs) -> Iterator[tuple[slice, Float[torch.Tensor, "row vocabulary"]]]:
        engine = self.runner.engine
        for tile in evenly(np.arange(len(outputs)), engine.budget.logits // (4 * engine.sites.vocabulary)):
            rows = slice(tile[0], tile[-1] + 1)
            yield rows, engine.logits(outputs[rows])

    def _chosen(self, outputs: Outputs, seeds: Index, step: int) -> Float[np.ndarray, "token_or_logit row"]:
        """With one wait for the device. A NaN counts as the largest, and so is chosen."""
        found = []
        for rows, logits in self._logits(outputs):
            tokens = next_tokens(logits, self.decoding, seeds[rows], step)
            found.append(torch.stack([tokens.to(logits.dtype), logits.gather(1, tokens[:, None])[:, 0]]))
        return np.concatenate(download(found), axis=1)

    def _likeliest(self, outputs: Outputs) -> list[Likeliest]:
        found = []
        for _, logits in self._logits(outputs):
            best = logits.softmax(-1).topk(min(self.top, logits.shape[1]))
            found.append(torch.stack([best.values, best.indices.to(best.values.dtype)], dim=1))
        return list(np.concatenate(download(found)))

    def _check_finite(self, generations: Sequence[Generation], logits: Float[np.ndarray, " generation"]) -> None:
        if np.isfinite(logits).all():
            return
        example, _, cell, _ = generations[np.isfinite(logits).argmin()]
        if self.runner.engine.tier is not PLAIN:  # which refuses by name some patches that give NaN here
            raise UnfitError(f"It gives NaN on {example.name}.")
        run = {CLEAN: "the clean run", CORRUPTED: "the corrupted run"}.get(cell, "a patched run")
        raise PatchkitError(
            f"{example.name}: the model gives NaN or infinity in {run}, in {self.runner.engine.arithmetic.name}. Load "
            "it in float32 or bfloat16, or weaken the patch or corruption."
        )


@dataclass
class _Wanted:
    generation: Generation
    sample: int  # in the chunk
    start: int  # the first position that its cell changes
    keys: list[TextKey] = field(default_factory=list)  # that wait for it
    continuation: Continuation | None = None


def longest_first(cases: Sequence[Case]) -> list[Case]:
    """Alike prompts stand side by side, since they share passes."""
    return sorted(cases, key=lambda case: (-len(case.example.tokens), case.example.tokens))


def _starts(chunk: Chunk, cells: Sequence[int]) -> dict[int, Index]:
    """For each cell and sample, the first position that is changed, or NEVER. An unpatched run counts from 0."""
    starts = dict.fromkeys(cells, np.zeros(len(chunk.samples), dtype=int))
    if patched := [cell for cell in cells if cell >= 0]:
        starts.update(zip(patched, chunk.placement.cell_starts(np.array(patched)).T, strict=True))
    return starts
