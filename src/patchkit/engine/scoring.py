"""Calling metrics, and checking what they return."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.engine.arrays import Index, evenly, groups, take
from patchkit.engine.readouts import Answers, RowReadout, Scores
from patchkit.engine.runs import Runs
from patchkit.errors import PatchkitError
from patchkit.metrics import Metric, Ratio

# A part is the numerator or the denominator, which is 1 for a metric that is no Ratio.
Values = Float[np.ndarray, "metric part *rows"]


class Scorer:
    """Scores the patched runs of one chunk."""

    def __init__(self, runs: Runs, metrics: Mapping[str, Metric], direction: str) -> None:
        self.runs, self.metrics, self.direction = runs, metrics, direction
        self.answers = Answers(runs.examples)
        self.base = Scores(runs.runner, self.answers, runs.run_example, runs.hidden.values)
        self.is_ratio = dict.fromkeys(metrics, False)
        self._reads_vocabulary = True
        self.at_clean = self._at(runs.sample_example)
        self.at_corrupted = self._at(runs.sample_run)
        self._reads_vocabulary = self.base.read_vocabulary
        self._check_elementwise()

    def _at(self, run: Index) -> Values:
        """The metrics where the patched run is one of the base runs."""
        samples = np.arange(len(run))
        return self._collect([(t, self.parts(t, self.base, run[t])) for t in self.tiles(samples)], len(run))

    @cached_property
    def unpatched(self) -> Values:
        """Each sample's values for a cell that changes nothing."""
        samples = np.arange(len(self.runs.samples))
        return self._effect((self.at_corrupted if self.direction == "denoise" else self.at_clean).copy(), samples)

    def score(self, samples: Index, hidden: Float[Tensor, "row context width"]) -> Values:
        tiles = []
        for tile in self.tiles(samples):
            patched = self.scores(samples[tile], take(hidden, tile))
            tiles.append((tile, self.parts(samples[tile], patched, np.arange(len(tile)))))
        return self._effect(self._collect(tiles, len(samples)), samples)

    def scores(self, samples: Index, hidden: Float[Tensor, "row context width"]) -> Scores:
        return Scores(self.runs.runner, self.answers, self.runs.sample_example[samples], hidden)

    def tiles(self, samples: Index) -> Iterator[Index]:
        """Rows whose answers are of one length, few enough for their logits to fit the budget."""
        runner, example = self.runs.runner, self.runs.sample_example[samples]
        for _, rows in groups(self.answers.emitting[example]):
            size = 4 * runner.sites.vocabulary * int(self.answers.contexts[example[rows]].mean())
            yield from evenly(rows, runner.budget.logits // size if self._reads_vocabulary else len(rows))

    def parts(self, samples: Index, patched: Scores, rows: Index) -> list[list[Tensor]]:
        """[metric][part], each with a value per sample."""
        return [self.metric_parts(label, samples, patched, rows) for label in self.metrics]

    def metric_parts(self, label: str, samples: Index, patched: Scores, rows: Index) -> list[Tensor]:
        clean, corrupted = (RowReadout(self.base, r[samples]) for r in (self.runs.sample_example, self.runs.sample_run))
        return self._call(label, clean, corrupted, RowReadout(patched, rows))

    def _call(self, label: str, clean: RowReadout, corrupted: RowReadout, patched: RowReadout) -> list[Tensor]:
        value, count = self.metrics[label](clean, corrupted, patched), len(patched.runs)
        self.is_ratio[label] = isinstance(value, Ratio)
        pair = value if isinstance(value, Ratio) else (value, torch.ones(count))
        return [_checked(label, part, count) for part in pair]

    def _check_elementwise(self) -> None:
        """Give one example's two runs each other's roles, so that even a lone example makes a mixed batch."""
        roles = np.array([[0, 1, 0], [0, 1, 1], [1, 0, 1]]) * self.runs.sample_run[0]  # [row, argument]

        def values(label: str, rows: Index) -> Float[np.ndarray, "part row"]:
            return _on_host(self._call(label, *(RowReadout(self.base, runs) for runs in rows.T)))

        for label in self.metrics:
            together, alone = values(label, roles), np.hstack([values(label, row[None]) for row in roles])
            if not np.allclose(together, alone, rtol=1e-3, atol=1e-5, equal_nan=True):
                raise PatchkitError(
                    f"The metric {label} gives a run another value in a batch than alone, so its result would "
                    "depend on batching. Work elementwise over the leading axes; to divide by a mean, return "
                    "Ratio(numerator, denominator)."
                )

    def _collect(self, tiles: list[tuple[Index, list[list[Tensor]]]], count: int) -> Values:
        values = np.empty((len(self.metrics), 2, count))
        for rows, parts in tiles:
            values[:, :, rows] = [_on_host(pair) for pair in parts]
        return values

    def _effect(self, values: Values, samples: Index) -> Values:
        if self.direction == "noise":
            values[:, 0] = self.at_clean[:, 0, samples] - values[:, 0]
        return values

    def baselines(self) -> dict[str, Float[np.ndarray, " sample"]]:
        logprobs = self.base.logprobs.cpu().double().numpy()
        gap = np.where(self.answers.has_foil[self.runs.run_example], logprobs[:, 0] - logprobs[:, 1], np.nan)
        measures = {"probability": np.exp(logprobs[:, 0]), "logprob": logprobs[:, 0], "logit_diff": gap}
        sides = {"clean": self.runs.sample_example, "corrupted": self.runs.sample_run}
        baselines = {f"{side}_{name}": v[run] for side, run in sides.items() for name, v in measures.items()}
        return {**baselines, "correct": self.base.correct[self.runs.sample_example].astype(float)}


def _on_host(parts: list[Tensor]) -> Float[np.ndarray, "part row"]:
    return np.array([part.detach().cpu().double().numpy() for part in parts])


def _checked(label: str, value: object, count: int) -> Tensor:
    value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, Tensor) or value.shape != (count,):
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise PatchkitError(
            f"The metric {label} returned {got} for {count} runs. Return a tensor with one value per run, "
            "shaped like patched.logprob, or a Ratio of two. patchkit does the averaging."
        )
    return value
