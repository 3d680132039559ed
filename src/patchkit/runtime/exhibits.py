"""Choosing, while a sweep runs, the few results that the audit will rerun."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchkit.planning.axes import Axes
from patchkit.planning.ragged import Index
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.chunk import Chunk
from patchkit.runtime.engine import Outputs
from patchkit.runtime.method import Evidence, Measurement
from patchkit.runtime.scoring import Scorer


class SpotCheck(NamedTuple):
    """What the fast engine found for one example, and perhaps for one cell on its one sample."""

    case: Case  # with the samples that the spot_check is about
    runs: list[Outputs]  # the clean one, then the samples' corrupted ones, then their donors'
    cell: int | None = None
    evidence: Evidence = None

    @staticmethod
    def of(chunk: Chunk, example: int, samples: Sequence[int] = ()) -> "SpotCheck":
        case = chunk.cases[example]._replace(samples=[chunk.samples[sample] for sample in samples])
        return SpotCheck(case, unpatched_outputs(chunk, example, samples))


def unpatched_outputs(chunk: Chunk, example: int, samples: Sequence[int]) -> list[Outputs]:
    donors = [run for sample in samples for run in chunk.runs.donors[sample].values()]
    runs = [example, *chunk.corrupted_run[list(samples)], *donors]
    return [chunk.outputs[chunk.tree.reads.span(run)].clone() for run in runs]


def longest_run(case: Case, sample: Sample) -> int:
    """A counterfactual or a donor may be longer than any prompt, and so be alone in passing a window."""
    prompts = [case.example.tokens, sample.tokens or (), *(donor.tokens for donor in sample.donors.values())]
    return case.length - len(case.example.tokens) + max(map(len, prompts))


class AuditSample:
    """For each role, such as "an early layer on the longest example", the result that has fitted it best."""

    def __init__(self) -> None:
        self._best: dict[Hashable, tuple[tuple[float, ...], SpotCheck]] = {}

    def offer(self, scorer: Scorer, axes: Axes, cells: Index, measured: Measurement) -> None:
        chunk = scorer.chunk
        size = np.nan_to_num(np.abs(measured.values[0, 0] - scorer.unpatched[0, 0, :, None]))
        if measured.ran.shape[1] < len(cells):  # the evidence is of all a sample's cells at once
            size, cells = size.max(1, keepdims=True), cells[:1]
        for role, criteria in _roles(chunk, axes, cells, size):
            merits = [measured.ran, *criteria, size]
            sample, cell = _best_place(merits)
            merit = tuple(float(np.broadcast_to(values, size.shape)[sample, cell]) for values in merits)
            if role not in self._best or merit > self._best[role][0]:
                spot_check, evidence = (
                    SpotCheck.of(chunk, chunk.clean_run[sample], [sample]),
                    measured.evidence(sample, cell),
                )
                unpatched = spot_check.runs[int(chunk.base_run[sample] == chunk.corrupted_run[sample])]
                self._best[role] = (
                    merit,
                    spot_check._replace(cell=cells[cell], evidence=unpatched if evidence is None else evidence),
                )

    def distinct(self) -> list[SpotCheck]:
        distinct = {
            (id(spot_check.case.samples[0]), spot_check.cell): spot_check for _, spot_check in self._best.values()
        }
        return list(distinct.values())


def _roles(chunk: Chunk, axes: Axes, cells: Index, size: np.ndarray) -> Iterator[tuple[Hashable, list[np.ndarray]]]:
    """Each role with its criteria, the weightiest first, as arrays that broadcast to [sample, cell]."""
    length = np.array([case.length for case in chunk.cases])[chunk.clean_run, None]
    longest = np.array(
        [[longest_run(chunk.cases[own], s)] for own, s in zip(chunk.clean_run, chunk.samples, strict=True)]
    )
    forks = np.array([case.forks for case in chunk.cases])[chunk.clean_run, None]
    corruption = np.array([sample.corruption for sample in chunk.samples])[:, None]
    depth, kind = axes.depth[cells], axes.kind[cells]
    # Ties go to the sample with the largest effect, so that roles share their clean and corrupted runs.
    peak = size.max(1, keepdims=True)
    for extreme, example in ("longest", length), ("longest run", longest), ("shortest", -length):
        yield (extreme, "early"), [example, -depth, peak]
        yield (extreme, "late"), [example, depth, peak]
    yield "most forks", [forks, length, -depth, peak]
    for number in np.unique(corruption).tolist():
        yield ("largest under", number), [corruption == number]
    for name in np.unique(kind).tolist():
        yield ("largest of kind", name), [kind == name]


def _best_place(merits: list[np.ndarray]) -> tuple[int, int]:
    best = np.ones(merits[0].shape, dtype=bool)
    for values in merits:
        spread = np.broadcast_to(values, best.shape)
        best &= spread == spread[best].max()
    sample, cell = np.unravel_index(best.argmax(), best.shape)
    return int(sample), int(cell)
