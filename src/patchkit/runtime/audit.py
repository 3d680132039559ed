"""Checking the fast engine on the sweep's own cells, against whole prompts through the whole model."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.errors import PatchkitError, UnfitError
from patchkit.metrics import Metric
from patchkit.models.hooks import hooked
from patchkit.models.sites import Activation
from patchkit.planning.answers import finest_reads
from patchkit.planning.ragged import Index, Ragged, evenly
from patchkit.runtime.cases import Case
from patchkit.runtime.cells import Axes
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.chunk_sizes import in_chunks
from patchkit.runtime.device import download, take, wide
from patchkit.runtime.engine import PLAIN, Engine
from patchkit.runtime.estimated import Estimated
from patchkit.runtime.forward import Outputs
from patchkit.runtime.method import Estimates, Evidence, Measurement, Method
from patchkit.runtime.scoring import MetricValues, Scorer

_ROUNDING_MARGIN = 4  # an error may be this many times what one step of rounding does to the reference

T = TypeVar("T")
Merit = Float[np.ndarray, "#sample #cell"]


class SpotCheck(NamedTuple):
    """What the fast engine found for one example, and perhaps for one cell on its one sample."""

    case: Case  # with the samples that the check is about
    runs: list[Outputs]  # the clean one, then the samples' corrupted ones, then their donors'
    cell: int | None = None
    evidence: Evidence = None
    draw: int = 0  # which of its example's samples that is

    @staticmethod
    def of(chunk: Chunk, example: int, samples: Sequence[int]) -> "SpotCheck":
        case = chunk.cases[example]._replace(samples=[chunk.samples[sample] for sample in samples])
        return SpotCheck(case, _unpatched_outputs(chunk, example, samples))

    @staticmethod
    def of_cell(chunk: Chunk, sample: int, cell: int, evidence: Evidence) -> "SpotCheck":
        check = SpotCheck.of(chunk, chunk.clean_run[sample], [sample])
        if evidence is None:  # the cell was not run, since it should change nothing
            evidence = check.runs[1 if chunk.patched_run[sample] == chunk.corrupted_run[sample] else 0]
        return check._replace(cell=cell, evidence=evidence, draw=chunk.runs.samples_of.rank[sample])

    @property
    def place(self) -> tuple[int, int, int | None]:
        return self.case.example.index, self.draw, self.cell


def _unpatched_outputs(chunk: Chunk, example: int, samples: Sequence[int]) -> list[Outputs]:
    donors = [run for sample in samples for run in chunk.runs.donors[sample].values()]
    runs = [example, *chunk.corrupted_run[list(samples)], *donors]
    return [chunk.outputs[chunk.tree.reads.span(run)].clone() for run in runs]


class _Readings(NamedTuple):
    """What an engine says in some spot checks, in an order that all engines share."""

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
    error: float = 0.0  # the largest that was seen, in logits
    coarser: "Audit | None" = None  # of the same work in half precision, if this one is in float32
    agreed: dict[Hashable, float] = field(default_factory=dict)  # the places of its checks that agree, and how well
    confirmed: set[Hashable] = field(default_factory=set)  # those of this one's that such an audit has vouched for
    # For each role, such as "an early layer on the longest example", the result that has fitted it best so far.
    _best: dict[Hashable, tuple[tuple[float, ...], SpotCheck]] = field(default_factory=dict)

    @property
    def is_needed(self) -> bool:
        return self.engine.tier is not PLAIN

    def offer(self, scorer: Scorer, axes: Axes, cells: Index, measured: Measurement) -> None:
        """Keep, of what has just been measured, the few results that are worth a rerun."""
        if not self.is_needed:
            return
        chunk = scorer.chunk
        if isinstance(measured.values, Estimated):  # the evidence is of all a sample's cells at once
            size = np.nan_to_num(measured.values.peaks[0, 0, :, None])
            cells = cells[:1]
        else:
            size = np.nan_to_num(np.abs(measured.values[0, 0] - scorer.unpatched[0, 0, :, None]))
        for role, criteria in _roles(chunk, axes, cells, size):
            merits = [measured.ran, *criteria, size]
            sample, cell = _best_place(merits)
            merit = tuple(float(np.broadcast_to(values, size.shape)[sample, cell]) for values in merits)
            if role in self._best and merit <= self._best[role][0]:
                continue
            self._best[role] = merit, SpotCheck.of_cell(chunk, sample, cells[cell], measured.evidence(sample, cell))
        if self.coarser:
            self._compare_with(self.coarser, chunk, cells, measured)

    @property
    def kept(self) -> list[SpotCheck]:
        """Those that wait for a rerun."""
        distinct = {check.place: check for _, check in self._best.values()}
        return [check for place, check in distinct.items() if place not in self.confirmed]

    def _compare_with(self, coarser: "Audit", chunk: Chunk, cells: Index, measured: Measurement) -> None:
        """What agrees with a result in float32, which is audited far more strictly, needs no rerun of its own."""
        first_sample = dict(
            zip((case.example.index for case in chunk.cases), chunk.runs.samples_of.starts, strict=True)
        )
        theirs = [check for check in coarser.kept if check.case.example.index in first_sample and check.cell in cells]
        ours = []
        for check in theirs:
            sample = first_sample[check.case.example.index] + check.draw
            column = int(np.argmax(cells == check.cell))
            ours.append(SpotCheck.of_cell(chunk, sample, cells[column], measured.evidence(sample, column)))
        if theirs:
            error, share = _disagreement(_readings(coarser.engine, theirs), _readings(self.engine, ours))
            if share <= coarser.engine.arithmetic.tolerance:
                self.agreed |= dict.fromkeys((check.place for check in theirs), error)

    def run(self) -> None:
        """Rerun the results that have been kept."""
        self._check(self.kept)
        self._best = {}
        if self.coarser:
            self.coarser.confirmed |= self.agreed.keys()
            self.coarser.error = max([self.coarser.error, *self.agreed.values()])

    def check_evidence(self, chunk: Chunk, sample: Index, cell: Index, evidence: Sequence[Evidence]) -> None:
        """What the method's `replay` gave on this engine, for pairs of a sample and a cell."""
        self._check([SpotCheck.of_cell(chunk, *place) for place in zip(sample, cell, evidence, strict=True)])

    def check_unpatched(self, chunk: Chunk, indices: set[int]) -> None:
        """The runs of the chunk's examples that have these indices in the task."""
        examples = [number for number, case in enumerate(chunk.cases) if case.example.index in indices]
        if chunk.needs.reads_logits:
            self._check([SpotCheck.of(chunk, example, _samples_of(chunk, example)) for example in examples])
            return
        taps = chunk.needs.taps
        for example in examples if self.is_needed else ():
            case = chunk.cases[example]
            found = [chunk.prompt_activations(tap, example) for tap in taps]

            def rerun(case: Case = case) -> list[Activation]:
                reference = Chunk(self.engine.reference, [case], chunk.needs)
                return [reference.prompt_activations(tap, 0) for tap in taps]

            self._require_agreement(found, rerun, _activation_error, case)

    def check_outputs(self, found: Outputs, rerun: Callable[[Engine], Outputs], case: Case) -> None:
        """`rerun` gives the same reads on another engine."""
        reads = np.arange(len(found))
        reference = self.engine.reference

        def expected() -> _Readings:
            return _Readings(reference, rerun(reference), reads, [])

        self._require_agreement(_Readings(self.engine, found, reads, []), expected, _disagreement, case)

    def _check(self, checks: Sequence[SpotCheck]) -> None:
        if not (checks and self.is_needed):
            return
        by_example: dict[int, list[SpotCheck]] = {}
        for check in checks:
            by_example.setdefault(check.case.example.index, []).append(check)
        reference = self.engine.reference
        cells = np.array([check.cell for check in checks if check.cell is not None])
        needs = self.method.needs(reference, cells) if self.method and len(cells) else Needs()
        for cases in in_chunks(reference, map(_merged, by_example.values()), needs, len(by_example)):
            own = [check for case in cases for check in by_example[case.example.index]]
            rerun = partial(self._rerun, cases, needs, own)
            self._require_agreement(_readings(self.engine, own), rerun, _disagreement, cases[0])

    def _require_agreement(
        self, found: T, rerun: Callable[[], T], compare: Callable[[T, T], tuple[float, float]], case: Case
    ) -> None:
        expected = rerun()
        error, share = compare(found, expected)
        if not share <= self.engine.arithmetic.tolerance:
            # Some models magnify rounding. Move every embedding by one step, and see what that does.
            with hooked(self.engine.model.get_input_embeddings(), "output", self._jitter):
                _, rounding = compare(rerun(), expected)
            if not share <= _ROUNDING_MARGIN * rounding:
                raise UnfitError(f"It is off by {share:.2g} of the spread, on {case.example.name} or another.")
        self.error = max(self.error, error)

    def _jitter(self, embeddings: Tensor) -> Tensor:
        signs = torch.arange(embeddings.shape[-1], device=embeddings.device).sin().sign().to(embeddings.dtype)
        return embeddings + embeddings * (signs * self.engine.arithmetic.epsilon)

    def _rerun(self, cases: list[Case], needs: Needs, checks: list[SpotCheck]) -> _Readings:
        reference = self.engine.reference
        patched = [number for number, check in enumerate(checks) if check.cell is not None]
        shares_a_pass = bool(patched and self.method and self.method.only_writes_cells and reference.tier.batch)
        chunk = Chunk(reference, cases, needs, is_run=not shares_a_pass)
        number_of = {id(sample): number for number, sample in enumerate(chunk.samples)}
        evidence: dict[int, Evidence] = {}
        if patched and self.method:
            sample = np.array([number_of[id(checks[number].case.samples[0])] for number in patched])
            cell = np.array([checks[number].cell for number in patched])
            along = chunk.run_along(sample, cell) if shares_a_pass else None
            evidence = dict(zip(patched, along or self.method.replay(chunk, self.metrics, sample, cell), strict=True))
        example_of = {case.example.index: number for number, case in enumerate(cases)}
        replayed = []
        for number, check in enumerate(checks):
            samples = [number_of[id(sample)] for sample in check.case.samples]
            runs = _unpatched_outputs(chunk, example_of[check.case.example.index], samples)
            replayed.append(check._replace(runs=runs, evidence=evidence.get(number)))
        return _readings(reference, replayed)

    def check_hooks(self, chunk: Chunk, cells: int) -> None:
        """A user's code can single out any example or token, so a few cells do not speak for the rest."""
        if not (self.engine.user_code and self.is_needed):
            return
        self._check_copies(chunk, min(self.engine.budget.tokens, cells * chunk.tree.nodes.total))
        if not self.engine.arithmetic.is_reduced:
            self._check_every_example(chunk)
            return
        engine = self.engine.in_float32()  # rounding would hide a weak hook
        for cases in in_chunks(engine, chunk.cases, Needs(), len(chunk.cases)):
            Audit(engine)._check_every_example(Chunk(engine, cases, Needs()))

    def _check_every_example(self, chunk: Chunk) -> None:
        for example in range(len(chunk.cases)):
            first_draws = {chunk.samples[sample].corruption: sample for sample in reversed(_samples_of(chunk, example))}
            self._check([SpotCheck.of(chunk, example, list(first_draws.values()))])

    def _check_copies(self, chunk: Chunk, tokens: int) -> None:
        """Fill a pass with unpatched copies of one run, some of which join at each entry. All must agree with it."""
        tree = chunk.tree
        entries = chunk.needs.entries
        # A copy is of the first clean run, in a stream from its last token on, so that every token of it is read.
        left_out = tree.prompt_length[0] - 1 if self.engine.tier.tokens else 0
        tokens_of_copy = (tree.nodes.counts[tree.sequences.span(0)] - left_out).sum()
        copies = max(tokens // tokens_of_copy, len(entries))
        entry = np.array([*entries, *[entries[0]] * (copies - len(entries))])
        copy, original = tree.sequences.items(np.zeros_like(entry))
        reads = Ragged(np.full_like(entry, tree.reads.counts[0]))
        sequences = chunk.reruns(original, tree.prompt_length[original] - 1, entry[copy])
        outputs = chunk.run(map(chunk.plan, chunk.batches(sequences)), reads.starts[copy])
        found = _Readings(self.engine, outputs, np.arange(reads.total), [])
        expected = _Readings(self.engine, chunk.outputs[tree.reads.span(0)], reads.rank, [])
        _, share = _disagreement(found, expected)
        if not share <= _ROUNDING_MARGIN * self.engine.arithmetic.tolerance:
            raise UnfitError("A token's output depends on where in a pass it stands.")

    def check_baselines(self, scorer: Scorer) -> None:
        """If an unpatched run gave NaN, find out whether that is the tier's doing or the model's."""
        is_broken = np.isnan(scorer.baselines["clean_logprob"] + scorer.baselines["corrupted_logprob"])
        if not is_broken.any():
            return
        case = scorer.chunk.cases[scorer.chunk.clean_run[is_broken.argmax()]]
        chunk = Chunk(replace(self.engine, tier=PLAIN), [case], Needs())
        (broken,) = download([(chunk.outputs.isnan() | chunk.outputs.isposinf()).any(1).float()])
        if not broken.any() and self.is_needed:
            raise UnfitError(f"It gives NaN on {case.example.name}.")
        run = "corrupted" if chunk.tree.reads.owner[broken.argmax()] else "clean"
        raise PatchkitError(
            f"{case.example.name}: the model gives NaN or infinity in the {run} run, in "
            f"{self.engine.arithmetic.name}. Load it in float32 or bfloat16, or weaken the corruption."
        )

    def check_finite(self, chunk: Chunk, axes: Axes, cells: Index, values: MetricValues | Estimated) -> None:
        if np.isfinite(values.unpatched + values.peaks if isinstance(values, Estimated) else values).all():
            return
        assert self.method is not None
        metric, _, sample, column = np.argwhere(~np.isfinite(values))[0]
        case = chunk.cases[chunk.clean_run[sample]]._replace(samples=[chunk.samples[sample]])
        cell = cells[[column]]
        # The plain engine refuses by name some patches that the others turn into NaN.
        plain = self.engine.on(PLAIN)
        self.method.replay(Chunk(plain, [case], self.method.needs(plain, cell)), self.metrics, np.array([0]), cell)
        raise PatchkitError(
            f"{case.example.name}: the metric {list(self.metrics)[metric]} is NaN or infinite at {axes.name(cell[0])}. "
            "If it divides by something near zero, return Ratio(numerator, denominator); if the model overflows, "
            "load it in float32."
        )


def extreme_examples(cases: Sequence[Case]) -> set[int]:
    """The indices of the longest, the shortest, the one with the longest run, and the one with the most answers."""
    criteria = (
        lambda case: case.length,
        lambda case: -case.length,
        lambda case: (max(map(case.longest_run, case.samples), default=0), case.length),
        lambda case: case.forks,
    )
    return {max(cases, key=criterion).example.index for criterion in criteria if cases}


def _roles(chunk: Chunk, axes: Axes, cells: Index, size: Merit) -> Iterator[tuple[Hashable, list[Merit]]]:
    """Each role with its criteria, the weightiest first."""
    cases = [chunk.cases[example] for example in chunk.clean_run]
    length = np.array([[case.length] for case in cases])
    # A counterfactual or a donor may be longer than any prompt, and so be alone in passing a window.
    longest = np.array([[case.longest_run(sample)] for case, sample in zip(cases, chunk.samples, strict=True)])
    forks = np.array([case.forks for case in chunk.cases])[chunk.clean_run, None]
    corruption = np.array([[sample.corruption] for sample in chunk.samples])
    depth = axes.depth[cells]
    kind = axes.kind[cells]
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


def _best_place(merits: list[Merit]) -> tuple[int, int]:
    best = np.ones(merits[0].shape, dtype=bool)
    for values in merits:
        spread = np.broadcast_to(values, best.shape)
        best &= spread == spread[best].max()
    sample, cell = np.unravel_index(best.argmax(), best.shape)
    return int(sample), int(cell)


def _samples_of(chunk: Chunk, example: int) -> range:
    return range(len(chunk.samples))[chunk.runs.samples_of.span(example)]


def _merged(checks: list[SpotCheck]) -> Case:
    """One example with the samples of all its checks, each once."""
    samples = {id(sample): sample for check in checks for sample in check.case.samples}
    return checks[0].case._replace(samples=list(samples.values()))


def _readings(engine: Engine, checks: Sequence[SpotCheck]) -> _Readings:
    runs = [(check.case, run) for check in checks for run in (*check.runs, check.evidence) if isinstance(run, Tensor)]
    first_read = Ragged(np.array([len(run) for _, run in runs])).starts
    rows = [
        first + finest_reads(case.answers, case.foils, engine.tier.forks)
        for first, (case, _) in zip(first_read, runs, strict=True)
    ]
    estimates = [check.evidence for check in checks if isinstance(check.evidence, Estimates)]
    return _Readings(engine, torch.cat([run for _, run in runs]), np.concatenate(rows), estimates)


def _disagreement(found: _Readings, expected: _Readings) -> tuple[float, float]:
    """In logits, and as a share that the arithmetic's tolerance applies to."""
    engine = found.engine
    tiles = evenly(np.arange(len(found.reads)), engine.budget.logits // (4 * engine.sites.vocabulary))
    error, share = np.max([logit_error(found.logits(tile), expected.logits(tile)) for tile in tiles], axis=0)
    pairs = zip(found.estimates, expected.estimates, strict=True)
    gaps = download([(ours.values.to(theirs.values.device) - theirs.values).abs().amax(1) for ours, theirs in pairs])
    for gap, theirs in zip(gaps, expected.estimates, strict=True):
        relative = gap / np.maximum(theirs.scale, 1e-300)
        share = np.maximum(share, relative.max() / 5)  # a gradient has been through the model twice
    return float(error), float(share)


def _activation_error(found: list[Activation], expected: list[Activation]) -> tuple[float, float]:
    """None in logits, and that of the worst token as a share of its size."""
    shares = []
    for ours, theirs in zip(found, expected, strict=True):
        theirs = wide(theirs)
        gap = ours[..., : theirs.shape[-1]] - theirs  # a pattern has a column for each position of its chunk
        shares.append((gap.flatten(1).norm(dim=1) / theirs.flatten(1).norm(dim=1).clamp(min=1e-6)).max())
    return 0.0, float(np.max(download(shares)))


def logit_error(found: Float[Tensor, "read token"], expected: Float[Tensor, "read token"]) -> tuple[float, float]:
    """The root mean square error of the worst read: in logits, and as a share of their spread."""
    expected = expected.to(found)
    # Models mask tokens with minus infinity, and a shift of all logits changes no probability.
    is_finite = expected.isfinite()
    gap = (found - expected).where(is_finite, 0)
    error, spread = download([gap.std(1), expected.where(is_finite, 0).std(1)])
    return float(error.max()), float((error / np.maximum(spread, 1e-6)).max())
