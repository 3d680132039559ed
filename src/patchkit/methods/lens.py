"""The logit lens: each layer's stream through the model's final steps, a tile of logits at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from patchkit.methods.exact import Exact
from patchkit.methods.looked_at import Deciding, looked_at, spelled_at
from patchkit.planning.ragged import Index, Ragged, evenly
from patchkit.planning.where import Where
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download, upload
from patchkit.runtime.edits import StoredTokens
from patchkit.runtime.engine import Engine
from patchkit.runtime.final_steps import FinalSteps, Logits
from patchkit.sites import FROM_EMBEDDINGS, Tap

_LAST = Where(("last",))


class Reading(NamedTuple):
    """One run of one example."""

    tokens: Shaped[np.ndarray, " position"]  # at which it was read
    of_answer: Float[np.ndarray, "position layer probability_rank_logit_diff"]  # NaN without an answer or foil
    top_probability: Float[np.ndarray, "position layer top"]
    top_token: Float[np.ndarray, "position layer top"]  # ids


@dataclass(frozen=True, kw_only=True)
class LogitLens:
    taps: Sequence[Tap]
    wheres: Sequence[Where]
    has_axis: bool  # whether each of those is to be one token
    top: int
    deciding: Mapping[int, Deciding]  # by an example's index
    runs: Sequence[str]  # "clean", and perhaps "corrupted" and "patched"
    patcher: Exact | None  # of one cell

    def needs(self, engine: Engine) -> Needs:
        if self.patcher:
            needs = self.patcher.needs(engine, np.arange(1))
            return replace(needs, taps={*needs.taps, *self.taps}, reads_logits=False)
        # Where only the last token is wanted, the last block can leave the others out.
        is_last = list(self.wheres) == [_LAST]
        return Needs(self.taps, last_only=is_last, reads_logits=is_last)

    def read(self, steps: FinalSteps, chunk: Chunk) -> list[dict[str, Reading]]:
        runs = {"clean": chunk.clean_run, "corrupted": chunk.corrupted_run, "patched": chunk.patched_run}
        by_run = [self._read_runs(steps, chunk, runs[name], is_patched=name == "patched") for name in self.runs]
        return [dict(zip(self.runs, own, strict=True)) for own in zip(*by_run, strict=True)]

    def _read_runs(self, steps: FinalSteps, chunk: Chunk, runs: Index, *, is_patched: bool) -> list[Reading]:
        """One run for each of the chunk's examples."""
        deciding = [self.deciding[case.example.index] for case in chunk.cases]
        positions = [
            looked_at(chunk.runs.texts[run], self.wheres, has_axis=self.has_axis, lead=len(own.lead))
            for run, own in zip(runs, deciding, strict=True)
        ]
        tokens, position = Ragged.flatten(positions)
        nodes = chunk.tree.node(chunk.tree.sequences.starts[runs][tokens.owner], position)
        stored = self._store_patched(chunk, nodes) if is_patched else chunk.stored

        wanted = np.array([[own.answer, own.foil] for own in deciding], dtype=float)[tokens.owner]  # NaN for none
        of_answer, top_probability, top_token = self._through_lens(steps, chunk, stored, nodes, wanted)
        of_answer = np.where(np.isnan(wanted[:, None, [0, 0, 1]]), np.nan, of_answer)

        readings = []
        for number, run in enumerate(runs):
            whole = chunk.runs.prompts[run] + deciding[number].lead
            spelled = spelled_at(chunk.cases[number].example.speller, whole, positions[number])
            own = tokens.span(number)
            readings.append(Reading(spelled, of_answer[own], top_probability[own], top_token[own]))
        return readings

    def _store_patched(self, chunk: Chunk, nodes: Index) -> StoredTokens:
        """Runs the patches on whole prompts, and keeps the streams of these nodes."""
        kept = StoredTokens.of(chunk.tree, nodes)
        kept = replace(kept, key=replace(kept.key, name="patched"))
        original = chunk.placement.sequence
        for batch in chunk.batches(chunk.reruns(original, 0 * original, np.full_like(original, FROM_EMBEDDINGS))):
            base = batch.sequences.number
            writes = chunk.placement.cell_edits(batch, chunk.stored, base, cell=np.zeros_like(base))
            chunk.engine.run(chunk.plan(batch, [*writes, *kept.records(batch, self.taps)]), chunk.store)
        return kept

    def _through_lens(
        self,
        steps: FinalSteps,
        chunk: Chunk,
        stored: StoredTokens,
        nodes: Index,
        wanted: Float[np.ndarray, "token answer_or_foil"],
    ) -> list[Float[np.ndarray, "token layer value"]]:
        device = chunk.engine.device
        layers = len(self.taps)
        tables = [chunk.store[stored.key, tap] for tap in self.taps]
        indices = upload(np.column_stack([stored.row[nodes], np.nan_to_num(wanted).astype(int)]), device)
        found = []
        for tile in evenly(np.arange(len(nodes)), steps.tile // layers):
            own = indices[tile[0] : tile[-1] + 1]
            streams = torch.stack([table[own[:, 0].to(table.device), 0].to(device) for table in tables], dim=1)
            tokens = own[:, 1:].repeat_interleave(layers, dim=0)
            # One token's layers may be more than a tile.
            for part, of_part in zip(streams.flatten(0, 1).split(steps.tile), tokens.split(steps.tile), strict=True):
                found.append(self._summarize(steps.logits(part), of_part))
        values = download([torch.cat(parts) for parts in zip(*found, strict=True)])
        return [own.reshape(len(nodes), layers, -1) for own in values]

    def _summarize(self, logits: Logits, tokens: Int[Tensor, "token answer_or_foil"]) -> tuple[Tensor, Tensor, Tensor]:
        tokens = tokens.to(logits.device)
        answer, foil = logits.gather(1, tokens).split(1, dim=1)
        rank = 1 + (logits > answer).sum(1, keepdim=True, dtype=torch.int32)
        probabilities = logits.softmax(1)
        best = logits.topk(min(self.top, logits.shape[1])).indices
        of_answer = torch.cat([probabilities.gather(1, tokens[:, :1]), rank, answer - foil], dim=1)
        return of_answer, probabilities.gather(1, best), best
