"""Training a basis for each cell by DAS. All cells take the same examples in the same steps, in one pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int

from patchkit.errors import PatchkitError, UnfitError
from patchkit.jobs.selection import longer_foils
from patchkit.methods.das import Aims, Bases, Das
from patchkit.methods.metric_gradients import backward_checked
from patchkit.planning.ragged import Index
from patchkit.runtime.audit import extreme_examples
from patchkit.runtime.cases import Case
from patchkit.runtime.cells import Axes
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download, return_freed_pages
from patchkit.runtime.engine import PLAIN
from patchkit.runtime.lockstep import copy_from_first
from patchkit.runtime.runner import Advance, Runner
from patchkit.subspaces.origin import Search

Schedule = Int[np.ndarray, "step example"]

# An entry of a unit vector of CausalGym's width. Entries start at this size in any model, so that a step of Adam
# turns a basis equally far whatever its width.
_ENTRY_SIZE = 768**-0.5
_WARM_UP = 0.1  # of the steps
_AUDITED_CELLS = 4


class Training:
    """One run of DAS from its start, on one tier."""

    def __init__(self, runner: Runner, start: Das, cases: Sequence[Case], search: Search, axes: Axes) -> None:
        self.runner = runner
        self.start = start
        # Only a foil that goes on from an answer, as "annoys" from "annoy", has a say in that answer's probability.
        self.cases = [case._replace(foils=tuple(longer_foils(case.example))) for case in cases]
        self.search = search
        self.axes = axes
        self.schedule = _schedule(len(cases), search, runner.corrupter.seed)
        self.weights = start.bases * (_ENTRY_SIZE * start.bases.shape[-1] ** 0.5)  # whose rows span the subspace
        self.optimizer = torch.optim.Adam([self.weights.requires_grad_()])
        self.losses: list[Float[np.ndarray, " cell"]] = []  # of the steps so far

    def run(self) -> tuple[Bases, Float[np.ndarray, "cell step"]]:
        runner = self.runner
        with runner.progress("Training", self.search.steps) as advance:
            while len(self.losses) < self.search.steps:
                with runner.engine.budget.halved_if_memory_runs_out():
                    if not self.losses:
                        self._audit()
                    self._train_on_a_chunk(advance)
        return orthonormal(self.weights.detach().cpu().double()), np.array(self.losses).T

    def _audit(self) -> None:
        """A few cells' gradients on a few examples, in float32, where rounding hides no fault."""
        start = self.start
        few = np.unique(np.linspace(0, len(start.trained) - 1, _AUDITED_CELLS).astype(int))
        das = replace(start, trained=start.trained[few], bases=start.bases[few])
        runner = self.runner.in_float32().auditing(das, {})
        extremes = extreme_examples([*map(runner.corrupted, self.cases)])
        cases = [case for case in self.cases if case.example.index in extremes]
        needs = das.needs(runner.engine, das.trained)
        checked_modules: set[object] = set()
        for group in runner.corrupted_chunks(cases, needs, len(cases)):
            chunk = runner.run(group, needs)
            sample = chunk.runs.samples_of.starts
            cell = np.full_like(sample, das.trained[0])
            with backward_checked(runner.engine, checked_modules, 'or use method="mean" or "probe".'):
                evidence = das.replay(chunk, {}, sample, cell)
            runner.audit.check_evidence(chunk, sample, cell, evidence)

    @property
    def _needs(self) -> Needs:
        engine = self.runner.engine
        needs = self.start.needs(engine, self.start.trained)
        if self.search.target == "answer":
            return needs
        reads = max(sum(map(len, case.answers + case.foils)) for case in self.cases)
        features = engine.sites.vocabulary if engine.reads_logits else engine.sites.width
        return replace(needs, values_per_sample=len(self.start.trained) * reads * features)  # the aims

    def _train_on_a_chunk(self, advance: Advance) -> None:
        """The next steps, for as long as their examples' runs can be stored together."""
        return_freed_pages()  # of the chunk before, or of reading the activations
        runner = self.runner
        needs = self._needs
        steps = self._steps_that_fit(needs)
        rows = sorted(np.unique(steps).tolist(), key=lambda row: self.cases[row].example.tokens)  # to share prefixes
        chunk = runner.run([runner.corrupted(self.cases[row]) for row in rows], needs)
        runner.audit.check_hooks(chunk, len(self.start.trained))
        aims = self._aims(chunk)
        example_of = {row: example for example, row in enumerate(rows)}
        for step in steps.tolist():
            self._step(chunk, np.array([example_of[row] for row in step]), aims)
            advance(1)

    def _steps_that_fit(self, needs: Needs) -> Schedule:
        """At least one."""
        ahead = self.schedule[len(self.losses) :]
        rows = list(dict.fromkeys(ahead.ravel().tolist()))
        fitting = next(self.runner.corrupted_chunks((self.cases[row] for row in rows), needs, len(rows)))
        fits = np.isin(ahead, rows[: len(fitting)]).all(1)
        return ahead if fits.all() else ahead[: max(int(fits.argmin()), 1)]

    def _aims(self, chunk: Chunk) -> Aims | None:
        return self.start.aims(chunk) if self.search.target == "whole" else None

    def _step(self, chunk: Chunk, examples: Index, aims: Aims | None) -> None:
        _, samples = chunk.runs.samples_of.items(examples)
        shares = np.array([chunk.samples[sample].weight for sample in samples]) / len(examples)
        with torch.enable_grad():
            bases = orthonormal(self.weights)
        das = replace(self.start, bases=bases.detach())
        loss, gradient = das.gradient(chunk, samples, shares, aims)
        losses, peaks = download([loss, gradient.abs().amax((1, 2))])
        if not np.isfinite(losses + peaks).all():
            self._refuse_nan(das, [chunk.cases[example] for example in examples])
        (self.weights.grad,) = torch.autograd.grad(bases, self.weights, gradient)
        copy_from_first(self.weights.grad)  # or the ranks of a sharded model could drift apart
        self.optimizer.param_groups[0]["lr"] = _learning_rate(self.search, len(self.losses))
        self.optimizer.step()
        self.losses.append(losses)

    def _refuse_nan(self, das: Das, cases: Sequence[Case]) -> None:
        """In a shared pass one run's NaN spreads to others, so the plain engine finds out whose it is."""
        engine = self.runner.engine.on(PLAIN)
        for case in cases:
            chunk = Chunk(engine, [case], das.needs(engine, das.trained))
            samples = np.arange(len(chunk.samples))
            loss, gradient = das.gradient(chunk, samples, np.ones(len(samples)), self._aims(chunk))
            is_finite = np.isfinite(np.sum(download([loss, gradient.sum((1, 2))]), axis=0))
            if not is_finite.all():
                raise PatchkitError(
                    f"{case.example.name}: the loss of DAS or its gradient became NaN or infinite at "
                    f"{self.axes.name(das.trained[is_finite.argmin()])}, in step {len(self.losses) + 1} and in "
                    f"{engine.arithmetic.name}. Check that the model gives finite logits for it; if it overflows, "
                    'pass precision="float32"; or lower learning_rate=.'
                )
        if self.runner.engine.tier is PLAIN:
            raise PatchkitError('The gradient of DAS overflows. Pass precision="float32", or a smaller batch_size=.')
        raise UnfitError("It gives NaN.")


def orthonormal(weights: Bases) -> Bases:
    """Gram and Schmidt's basis of the same rows. Unlike QR, these kernels take all cells at once on an accelerator."""
    for _ in range(2):  # once is not exact if training has drawn the rows together
        lower = torch.linalg.cholesky_ex(weights @ weights.mT).L
        weights = torch.linalg.solve_triangular(lower, weights, upper=False)
    return weights


def _schedule(examples: int, search: Search, seed: int) -> Schedule:
    """All examples in a random order, again and again."""
    rng = np.random.default_rng(seed)
    batch = min(search.batch_size, examples)
    draws = search.steps * batch
    order = np.concatenate([rng.permutation(examples) for _ in range(-(-draws // examples))])
    return order[:draws].reshape(-1, batch)


def _learning_rate(search: Search, step: int) -> float:
    warm_up = max(round(_WARM_UP * search.steps), 1)
    return search.learning_rate * min((step + 1) / warm_up, (search.steps - step) / (search.steps - warm_up + 1))
