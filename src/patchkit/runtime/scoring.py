"""Calling metrics, and checking what they return."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from patchkit.errors import PatchkitError
from patchkit.metrics import Metric, Ratio, traits_of
from patchkit.planning.ragged import Index, PerSample, Ragged
from patchkit.runtime.chunk import Chunk
from patchkit.runtime.device import Indices, download, take
from patchkit.runtime.forward import Outputs
from patchkit.runtime.readouts import AnswerAndFoil, PatchedReadout, Reader, RunReadout, Scores, UnpatchedReadout

# A part is the numerator or the denominator, which is 1 for a metric that is no Ratio.
MetricValues = Float[np.ndarray, "metric part *runs"]
Parts = list[Tensor]  # of one metric: one, or a Ratio's two


@dataclass(frozen=True)
class MetricNeeds:
    """What a trial of the metrics showed."""

    is_ratio: Bool[np.ndarray, " metric"]
    whole_vocabulary: bool  # whether they read more of a patched run than its logit difference
    logits: bool  # whether they read the logits of any run


class Scorer:
    """Scores the runs of one chunk. `metric_needs` is known after the first chunk.

    As the corrupted run, metrics see flat logits under an ablation and the clean run under no corruption. One of
    `stand_ins` takes the place of any of those.
    """

    def __init__(
        self,
        chunk: Chunk,
        metrics: Mapping[str, Metric],
        metric_needs: MetricNeeds | None = None,
        stand_ins: Outputs | None = None,
    ) -> None:
        self.chunk = chunk
        self.metrics = metrics
        self.reader = Reader(chunk, stand_ins)
        self._flat_run = len(self.reader.run_example)
        if stand_ins is None:
            is_ablated = [sample.ablation is not None for sample in chunk.samples]
            self._seen_as_corrupted: PerSample = np.where(is_ablated, self._flat_run, chunk.corrupted_run)
        else:
            self._seen_as_corrupted = np.arange(self._flat_run - len(chunk.samples), self._flat_run)
        # Noising asks what a patch takes away. Against a stand-in, the metric says what is left.
        self._subtracts = chunk.needs.direction == "noise" and stand_ins is None
        self.logprobs, self._correct = self._read_unpatched()
        self.metric_needs = metric_needs or self._try_metrics()

    def _read_unpatched(self) -> tuple[AnswerAndFoil, Bool[Tensor, " run"]]:
        logprobs = []
        correct = []
        tiles = list(self.reader.tiles(self.reader.run_example, whole_vocabulary=True))
        for runs in tiles:
            scores = self.reader.unpatched(runs)
            logprobs.append(scores.logprobs)
            is_clean = runs[0] < len(self.chunk.cases)
            correct.append(scores.correct if is_clean else scores.logprobs.new_zeros(len(runs), dtype=torch.bool))
        chance = logprobs[0].new_full((1, 2), -math.log(self.chunk.engine.sites.vocabulary))
        order = np.argsort(np.concatenate(tiles))
        return torch.cat([take(torch.cat(logprobs), order), chance]), take(torch.cat(correct), order)

    def _try_metrics(self) -> MetricNeeds:
        """Give one example's two runs each other's roles and three sizes, so that it makes a mixed batch."""
        roles = np.array([[0, 1, 0], [0, 1, 1], [1, 0, 1]]) * self._seen_as_corrupted[0]  # [row, argument]
        sizes = np.array([1, 0.6, 0.3], dtype=np.float32)
        is_ratio = []
        read_patched = set[str]()
        read_any = set[str]()
        for label, metric in self.metrics.items():
            is_built_in = type(metric).__module__ == Ratio.__module__
            batches = [slice(1)] if is_built_in else [slice(3), slice(1), slice(1, 2), slice(2, 3)]
            trials = []
            for rows in batches:
                arguments = list(roles[rows].T)
                indices = Indices(arguments)
                scale = None if is_built_in else sizes[rows]
                readouts = [
                    UnpatchedReadout(self.reader, self.logprobs, 0 * runs, runs, indices, scale) for runs in arguments
                ]
                trials.append(self._call(label, readouts, len(sizes[rows])))
                read_patched |= readouts[-1].read
                read_any = read_any.union(*(readout.read for readout in readouts))
            is_ratio.append(len(trials[0]) == 2)
            if not is_built_in:
                _check_elementwise(label, trials)
        return MetricNeeds(
            np.array(is_ratio), whole_vocabulary=bool(read_patched - {"logit_diff"}), logits="logits" in read_any
        )

    @cached_property
    def _at_unpatched(self) -> MetricValues:
        """The metrics where the patched run is the clean one, and where it is the corrupted one or else flat."""
        chunk = self.chunk
        calls = []
        sample = np.tile(np.arange(len(chunk.samples)), 2)
        flat = np.full_like(chunk.clean_run, self._flat_run)
        run = np.concatenate([chunk.clean_run, flat if chunk.needs.direction is None else self._seen_as_corrupted])
        for tile in self.reader.tiles(chunk.clean_run[sample], whole_vocabulary=self.metric_needs.logits):
            parts = [self.parts(label, sample[tile], run[tile]) for label in self.metrics]
            calls.append((tile, parts))
        return self._collect(calls, len(sample)).reshape(len(self.metrics), 2, 2, -1)

    @property
    def at_clean(self) -> MetricValues:
        return self._at_unpatched[:, :, 0]

    @property
    def at_corrupted(self) -> MetricValues:
        return self._at_unpatched[:, :, 1]

    @cached_property
    def unpatched(self) -> MetricValues:
        """Each sample's values for a cell that changes nothing."""
        values = self.at_corrupted if self.chunk.needs.direction == "denoise" else self.at_clean
        return self._as_effects(values.copy(), np.arange(len(self.chunk.samples)))

    def score(self, samples: Index, outputs: Outputs) -> MetricValues:
        """Of patched runs, one for each of `samples`."""
        calls = [
            (tile, [self.parts(label, samples[tile], PatchedReadout(scores)) for label in self.metrics])
            for tile, scores in self.tiled(samples, outputs)
        ]
        return self._as_effects(self._collect(calls, len(samples)), samples)

    def tiled(self, samples: Index, outputs: Outputs) -> Iterator[tuple[Index, Scores]]:
        example = self.chunk.clean_run[samples]
        reads = Ragged(self.chunk.answers.reads[example])
        for tile in self.reader.tiles(
            example, whole_vocabulary=self.metric_needs.whole_vocabulary or self.metric_needs.logits
        ):
            yield tile, Scores(self.reader, example[tile], take(outputs, reads.items(tile)[1]))

    def parts(self, label: str, samples: Index, patched: RunReadout | Index) -> Parts:
        """In place of the patched runs there may be some unpatched ones, by their numbers."""
        example = self.chunk.clean_run[samples]
        arguments = example, self._seen_as_corrupted[samples], patched
        indices = Indices(runs for runs in arguments if isinstance(runs, np.ndarray))
        readouts = [
            UnpatchedReadout(self.reader, self.logprobs, example, own, indices) if isinstance(own, np.ndarray) else own
            for own in arguments
        ]
        return self._call(label, readouts, len(samples))

    def _call(self, label: str, readouts: Sequence[RunReadout], count: int) -> Parts:
        value = self.metrics[label](*readouts)
        parts = [_checked(label, part, count) for part in (value if isinstance(value, Ratio) else [value])]
        if self.chunk.needs.direction is None and traits_of(self.metrics[label]).is_divergence:
            parts[0] = -parts[0]
        return parts

    def _collect(self, calls: list[tuple[Index, list[Parts]]], count: int) -> MetricValues:
        values = np.ones((len(self.metrics), 2, count))
        found = [
            ((metric, number, tile), part)
            for tile, call in calls
            for metric, parts in enumerate(call)
            for number, part in enumerate(parts)
        ]
        for (place, _), part in zip(found, download([part for _, part in found]), strict=True):
            values[place] = part
        return values

    def _as_effects(self, values: MetricValues, samples: Index) -> MetricValues:
        if self._subtracts:
            values[:, 0] = self.at_clean[:, 0, samples] - values[:, 0]
        return values

    @cached_property
    def baselines(self) -> dict[str, Float[np.ndarray, " sample"]]:
        """With no answer they are of an arbitrary token. That serves the audit and checkpoints, and no result."""
        chunk = self.chunk
        logprobs, correct = download([self.logprobs, self._correct.to(self.logprobs.dtype)])
        baselines: dict[str, np.ndarray] = {}
        for side, run in {"clean": chunk.clean_run, "corrupted": self._seen_as_corrupted}.items():
            answer, foil = logprobs[run].T
            with np.errstate(invalid="ignore"):
                gap = np.where(self.reader.has_foil[chunk.clean_run], answer - foil, np.nan)
            baselines |= {f"{side}_probability": np.exp(answer), f"{side}_logprob": answer, f"{side}_logit_diff": gap}
        return {**baselines, "correct": correct[chunk.clean_run]}


def _check_elementwise(label: str, trials: list[Parts]) -> None:
    """The first trial is of a batch, and the others of its runs one by one."""
    for parts in zip(*trials, strict=True):
        together, *alone = download(parts)
        scale = np.abs(together[np.isfinite(together)]).max(initial=0)
        if not np.allclose(together, np.concatenate(alone), rtol=1e-3, atol=max(1e-3 * scale, 1e-5), equal_nan=True):
            raise PatchkitError(
                f"The metric {label} gives a run another value in a batch than alone, so its result would "
                "depend on batching. Work elementwise over the leading axes; to divide by a mean, return "
                "Ratio(numerator, denominator)."
            )


def _checked(label: str, value: object, count: int) -> Tensor:
    value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, Tensor) or value.shape != (count,):
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise PatchkitError(
            f"The metric {label} returned {got} for {count} runs. Return a tensor with one value per run, "
            "shaped like patched.logprob, or a Ratio of two. patchkit does the averaging."
        )
    return value
