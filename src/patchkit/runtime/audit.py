"""Checking the fast engine on the sweep's own cells, against whole prompts through the whole model."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.errors import PatchkitError, UnfitError
from patchkit.metrics import Metric
from patchkit.models.hooks import hooked
from patchkit.planning.answers import finest_reads
from patchkit.planning.ragged import Index, Ragged, evenly
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.cells import Axes
from patchkit.runtime.chunk import Chunk, Needs, run_chunk
from patchkit.runtime.chunking import chunks
from patchkit.runtime.device import download, take
from patchkit.runtime.engine import PLAIN, Engine, Outputs
from patchkit.runtime.method import Estimates, Evidence, Measurement, Method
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


_ROUNDING_MARGIN = 4  # an error may be this many times what one step of rounding does to the reference


class _Readings(NamedTuple):
    """What an engine says of some spot_checks, in an order that all engines share."""

    engine: Engine
    outputs: Outputs
    reads: Index  # rows of the outputs
    estimates: list[Estimates]

    def logits(self, tile: Index) -> Float[Tensor, "read vocabulary"]:
        return self.engine.logits(take(self.outputs, self.reads[tile]))


@dataclass
class Audit:
    """Every check raises `UnfitError` if the engine's tier does not give the reference's numbers."""

    engine: Engine
    method: Method | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    spot_checks: AuditSample = field(default_factory=AuditSample)
    error: float = 0.0  # the largest that was seen, in logits

    @property
    def is_needed(self) -> bool:
        return self.engine.tier is not PLAIN

    def run(self) -> None:
        """Rerun the spot_checks that have been collected."""
        if spot_checks := self.spot_checks.distinct():
            self.check(spot_checks)
        self.spot_checks = AuditSample()

    def check(self, spot_checks: Sequence[SpotCheck]) -> None:
        if not self.is_needed:
            return
        cases: dict[int, list[SpotCheck]] = {}
        for spot_check in spot_checks:
            cases.setdefault(spot_check.case.example.index, []).append(spot_check)
        reference = self.engine.reference
        cells = np.array([spot_check.cell for spot_check in spot_checks if spot_check.cell is not None])
        needs = self.method.needs(reference, cells) if self.method and len(cells) else Needs()
        for group in chunks(reference, map(_merged, cases.values()), needs, len(cases)):
            chosen = [spot_check for case in group for spot_check in cases[case.example.index]]
            self._check_group(group, needs, chosen)

    def _check_group(self, cases: list[Case], needs: Needs, spot_checks: list[SpotCheck]) -> None:
        found, expected = _readings(self.engine, spot_checks), self._rerun(cases, needs, spot_checks)
        error, share = _disagreement(found, expected)
        if not share <= self.engine.arithmetic.tolerance:
            # Some models magnify rounding. Move every embedding by one step, and see what that does.
            with hooked(self.engine.model.get_input_embeddings(), "output", self._jitter):
                _, rounding = _disagreement(self._rerun(cases, needs, spot_checks), expected)
            if not share <= _ROUNDING_MARGIN * rounding:
                raise UnfitError(f"It is off by {share:.2g} of the spread, on {cases[0].example.name} or another.")
        self.error = max(self.error, error)

    def _jitter(self, embeddings: Tensor) -> Tensor:
        signs = torch.arange(embeddings.shape[-1], device=embeddings.device).sin().sign().to(embeddings.dtype)
        return embeddings + embeddings * (signs * self.engine.arithmetic.epsilon)

    def _rerun(self, cases: list[Case], needs: Needs, spot_checks: list[SpotCheck]) -> _Readings:
        chunk = run_chunk(self.engine.reference, cases, needs)
        number_of = {id(sample): number for number, sample in enumerate(chunk.samples)}
        example_of = {case.example.index: number for number, case in enumerate(cases)}
        replayed = []
        for spot_check in spot_checks:
            samples = [number_of[id(sample)] for sample in spot_check.case.samples]
            runs = unpatched_outputs(chunk, example_of[spot_check.case.example.index], samples)
            replayed.append(spot_check._replace(runs=runs))
        if patched := [number for number, spot_check in enumerate(spot_checks) if spot_check.cell is not None]:
            assert self.method is not None
            sample = np.array([number_of[id(spot_checks[number].case.samples[0])] for number in patched])
            cell = np.array([spot_checks[number].cell for number in patched])
            for number, evidence in zip(patched, self.method.replay(chunk, self.metrics, sample, cell), strict=True):
                replayed[number] = replayed[number]._replace(evidence=evidence)
        return _readings(chunk.engine, replayed)

    def check_hooks(self, chunk: Chunk, cells: int) -> None:
        """A user's code can single out any example or token, so a few cells do not speak for the rest."""
        if not (self.engine.user_code and self.is_needed):
            return
        self._check_copies(chunk, min(self.engine.budget.tokens, cells * chunk.tree.nodes.total))
        if not self.engine.arithmetic.is_reduced:
            self._check_every_example(chunk)
            return
        wide = replace(self.engine, arithmetic=self.engine.arithmetic.in_float32())  # rounding would hide a weak hook
        for cases in chunks(wide, chunk.cases, Needs(), len(chunk.cases)):
            Audit(wide)._check_every_example(run_chunk(wide, cases, Needs()))

    def _check_every_example(self, chunk: Chunk) -> None:
        for number in range(len(chunk.cases)):
            samples = range(len(chunk.samples))[chunk.runs.samples_of.span(number)]
            first_draws = {chunk.samples[sample].corruption: sample for sample in reversed(samples)}
            self.check([SpotCheck.of(chunk, number, list(first_draws.values()))])

    def _check_copies(self, chunk: Chunk, tokens: int) -> None:
        """Fill a pass with unpatched copies of one run, some of which join at each entry. All must agree with it."""
        tree, entries = chunk.tree, chunk.needs.entries
        # A copy is of the first clean run, in a stream from its last token on, so that every token of it is read.
        own_sequences = tree.sequences.span(0)
        left_out = tree.prompt_length[0] - 1 if self.engine.tier.tokens else 0
        copies = max(tokens // (tree.nodes.counts[own_sequences] - left_out).sum(), len(entries))
        entry = np.array([*entries, *[entries[0]] * (copies - len(entries))])
        copy, like = tree.sequences.items(np.zeros_like(entry))
        reads = Ragged(np.full_like(entry, tree.reads.counts[0]))
        sequences = chunk.reruns(like, tree.prompt_length[like] - 1, entry[copy])
        outputs = chunk.run(sequences, reads.starts[copy], lambda batch: chunk.order(batch, []))
        found = _Readings(self.engine, outputs, np.arange(reads.total), [])
        expected = _Readings(self.engine, chunk.outputs[tree.reads.span(0)], reads.rank, [])
        _, share = _disagreement(found, expected)
        if not share <= _ROUNDING_MARGIN * self.engine.arithmetic.tolerance:
            raise UnfitError("A token's output depends on where in a pass it stands.")

    def explain_overflow(self, case: Case) -> None:
        """For an example that gave NaN: raises the refusal if that is the model's doing."""
        chunk = run_chunk(replace(self.engine, tier=PLAIN), [case], Needs())
        (broken,) = download([(chunk.outputs.isnan() | chunk.outputs.isposinf()).any(1).float()])
        if not broken.any() and self.is_needed:
            raise UnfitError(f"It gives NaN on {case.example.name}.")
        run = "corrupted" if chunk.tree.reads.owner[broken.argmax()] else "clean"
        raise PatchkitError(
            f"{case.example.name}: the model gives NaN or infinity in the {run} run, in "
            f"{self.engine.arithmetic.name}. Load it in float32 or bfloat16, or weaken the corruption."
        )


def _merged(spot_checks: list[SpotCheck]) -> Case:
    """One example with the samples of all its spot_checks, each once."""
    samples = {id(sample): sample for spot_check in spot_checks for sample in spot_check.case.samples}
    return spot_checks[0].case._replace(samples=list(samples.values()))


def _readings(engine: Engine, spot_checks: Sequence[SpotCheck]) -> _Readings:
    def outputs(spot_check: SpotCheck) -> Iterator[Outputs]:
        yield from spot_check.runs
        if isinstance(spot_check.evidence, Tensor):
            yield spot_check.evidence

    runs = [(spot_check.case, run) for spot_check in spot_checks for run in outputs(spot_check)]
    first_read = Ragged(np.array([len(run) for _, run in runs])).starts
    rows: list[Index] = [
        first + finest_reads(case.answers, case.foils, engine.tier.forks)
        for first, (case, _) in zip(first_read, runs, strict=True)
    ]
    estimates = [spot_check.evidence for spot_check in spot_checks if isinstance(spot_check.evidence, Estimates)]
    return _Readings(engine, torch.cat([run for _, run in runs]), np.concatenate(rows), estimates)


def _disagreement(found: _Readings, expected: _Readings) -> tuple[float, float]:
    """In logits, and as a share that the arithmetic's tolerance applies to."""
    engine = found.engine
    tiles = evenly(np.arange(len(found.reads)), engine.budget.logits // (4 * engine.sites.vocabulary))
    error, share = np.max([logit_error(found.logits(tile), expected.logits(tile)) for tile in tiles], axis=0)
    for ours, theirs in zip(found.estimates, expected.estimates, strict=True):
        relative = np.abs(ours.values - theirs.values).max(1) / np.maximum(theirs.scale, 1e-300)
        share = np.maximum(share, relative.max() / 5)  # a gradient has been through the model twice
    return float(error), float(share)


def logit_error(found: Float[Tensor, "read token"], expected: Float[Tensor, "read token"]) -> tuple[float, float]:
    """The root mean square error of the worst read: in logits, and as a share of their spread."""
    expected = expected.to(found)
    # Models mask tokens with minus infinity, and a shift of all logits changes no probability.
    gap, expected = (values.where(expected.isfinite(), 0) for values in (found - expected, expected))
    error, spread = download([gap.std(1), expected.std(1)])
    return float(error.max()), float((error / np.maximum(spread, 1e-6)).max())
