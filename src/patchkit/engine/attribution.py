"""Attribution patching: every cell estimated from one backward pass per batch and metric."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from einops import einsum, reduce
from jaxtyping import Float
from torch import Tensor

from patchkit.engine.arrays import Index, beside, groups, take
from patchkit.engine.batches import Batch, pack
from patchkit.engine.exact import sides
from patchkit.engine.plan import WHOLE, Plan
from patchkit.engine.readouts import Scores
from patchkit.engine.runner import Edit, Pass, Runner
from patchkit.engine.runs import Runs
from patchkit.engine.scoring import Scorer, Values
from patchkit.errors import PatchkitError
from patchkit.models.sites import Activation, Tap

Gradients = dict[tuple[int, int], Float[Tensor, "sample context width"]]  # by metric and part
_TINY = 1e-30
_EXACT_INSTEAD = 'or use method="exact".'


class Attribution:
    def __init__(self, runner: Runner, plan: Plan, direction: str) -> None:
        self.runner, self.plan, self.direction = runner, plan, direction
        _check_cells(plan)
        # The softmax is recomputed for q and k, so their gradient is taken after it, at the heads.
        self._measured = {tap: Tap("head", tap.layer) if tap.site in ("q", "k") else tap for tap in plan.taps}
        self.taps = {*plan.taps, *self._measured.values()}
        self._members = {plan.taps[tap]: members for tap, members in groups(plan.tap)}
        self._recomputed = sorted(
            {
                (tap.site, where)
                for tap, members in self._members.items()
                for where in np.unique(plan.where[members]).tolist()
                if tap.site in ("q", "k")
            }
        )

    def sweep(self, runs: Runs, scorer: Scorer, cells: Index, most: int) -> Iterator[tuple[Index, Values]]:
        base, source = sides(runs, self.direction)
        gradients = self._metric_gradients(runs, scorer, base, source)
        values = np.repeat(scorer.unpatched[..., None], self.plan.size, axis=-1)
        # Each branch holds its own copy of the prompt, and their estimates add.
        sample, branch = runs.of_runs(base)
        base, source = runs.trunk[base[sample]] + branch, runs.trunk[source[sample]] + branch
        # A backward pass keeps every layer's activations, so fewer tokens fit.
        for batch in pack(self.runner, runs.earliest[runs.example[base]], runs.stop[base], share=4):
            rows = batch.rows
            for (metric, part), members in self._estimate(
                runs, sample[rows], base[rows], source[rows], batch, gradients
            ):
                sign = -1 if self.direction == "noise" and part == 0 else 1
                np.add.at(values[metric, part], sample[rows], sign * np.add.reduceat(members, self.plan.offsets, 1))
        yield cells, values[..., cells]

    def _metric_gradients(self, runs: Runs, scorer: Scorer, base: Index, source: Index) -> Gradients:
        hidden = take(runs.hidden.values, base)
        gradients: Gradients = {}
        for tile in scorer.tiles(np.arange(len(base))):
            with torch.enable_grad():
                patched = scorer.scores(tile, take(hidden, tile).requires_grad_())
                for metric, label in enumerate(scorer.metrics):
                    for part, value in enumerate(_differentiable(scorer, label, tile, patched)):
                        if value.requires_grad:
                            total = gradients.setdefault((metric, part), torch.zeros_like(hidden, dtype=_wide(hidden)))
                            total[beside(total, tile)] = _gradient(value, patched)
        distance = (take(runs.hidden.values, source) - hidden).flatten(1).norm(dim=1, dtype=_wide(hidden))
        for metric, label in enumerate(scorer.metrics):
            reach = (gradients[metric, 0].flatten(1).norm(dim=1) * distance).cpu().numpy()
            change = np.abs(scorer.at_clean[metric, 0] - scorer.at_corrupted[metric, 0])
            # A divergence is at its minimum on the clean run, where only rounding gives it a slope.
            if change.any() and (reach <= (1e-4 * change if self.direction == "noise" else 0)).all():
                run = "clean" if self.direction == "noise" else "corrupted"
                raise PatchkitError(
                    f"The metric {label} has no gradient at the {run} "
                    "run: it is flat there, so every estimate would be zero. Use another metric or direction, "
                    f"{_EXACT_INSTEAD}"
                )
        return gradients

    def _estimate(
        self, runs: Runs, sample: Index, base: Index, source: Index, batch: Batch, gradients: Gradients
    ) -> Iterator[tuple[tuple[int, int], Float[np.ndarray, "row member"]]]:
        probes: dict[Tap, Tensor] = {}

        def probe(tap: Tap, activation: Activation) -> Activation:
            probes[tap] = torch.zeros_like(activation, requires_grad=True)
            return activation + probes[tap]

        reads, row, context = runs.reads(base, batch.positions)
        work = partial(Pass, runs.embeddings(base, batch), reads, cache=runs.cache(base, batch))
        with torch.enable_grad():
            hidden = self.runner.run(work({tap: partial(probe, tap) for tap in self._measured.values()}))
        assert hidden is not None
        real = runs.kept[base, batch.positions] > 0
        masks = runs.masks[runs.example[base], :, batch.positions] & real[:, None]
        slopes, scales = {}, {}
        for key, gradient in gradients.items():
            outer = gradient[beside(gradient, sample[row]), beside(gradient, context)]
            # Rows are scaled to a common size, or a tiny probability's gradient would vanish in float16.
            scale = take(gradient, sample).flatten(1).abs().amax(1).clamp(min=_TINY)
            outer = (outer / take(scale, row)[:, None]).to(hidden.dtype)
            found = torch.autograd.grad(hidden, list(probes.values()), outer, retain_graph=True, materialize_grads=True)
            slopes[key], scales[key] = dict(zip(probes, found, strict=True)), scale.cpu().double().numpy()
        estimates = {key: np.zeros((len(base), len(self.plan.tap))) for key in gradients}
        for tap, change, covered, members in self._changes(runs, base, source, batch, masks, work):
            for key, estimate in estimates.items():
                slope = slopes[key][self._measured[tap]]
                terms = (change.to(_wide(slope)) * slope).sum(-1)
                units = self.runner.sites.places[tap].units  # a key-value head serves several heads
                terms = reduce(terms, "row position (unit group) -> row position unit", "sum", unit=units)
                weights = beside(terms, covered).to(terms.dtype)
                sums = einsum(weights, terms, "row where position, row position unit -> row where unit")
                table = torch.cat([sums, sums.sum(-1, keepdim=True)], dim=-1).cpu().numpy()  # WHOLE comes last
                estimate[:, members] = table[:, self.plan.where[members], self.plan.unit[members]]
        return ((key, estimate * scales[key][:, None]) for key, estimate in estimates.items())

    def _changes(
        self, runs: Runs, base: Index, source: Index, batch: Batch, masks: np.ndarray, work: partial[Pass]
    ) -> Iterator[tuple[Tap, Activation, np.ndarray, Index]]:
        """For each tap: what a patch changes, the positions at which that counts, and the members it serves."""
        for tap, members in self._members.items():
            if tap.site not in ("q", "k"):
                yield tap, runs.stored(tap, source, batch) - runs.stored(tap, base, batch), masks, members
        real = np.broadcast_to((runs.kept[base, batch.positions] > 0)[:, None], masks.shape)
        for site, where in self._recomputed:
            taps = [tap for tap in self._members if tap.site == site]
            for tap, change in self._head_changes(runs, base, source, batch, taps, masks[:, where], work).items():
                members = self._members[tap]
                yield tap, change, real, members[self.plan.where[members] == where]

    def _head_changes(
        self,
        runs: Runs,
        base: Index,
        source: Index,
        batch: Batch,
        taps: list[Tap],
        mask: np.ndarray,
        work: partial[Pass],
    ) -> dict[Tap, Activation]:
        """Patch q or k in every layer of one pass, and undo it at the heads so that the next sees no change."""
        changes: dict[Tap, Activation] = {}

        def patch(tap: Tap, activation: Activation) -> Activation:
            return runs.stored(tap, source, batch).where(beside(activation, mask)[..., None, None], activation)

        def undo(tap: Tap, activation: Activation) -> Activation:
            unpatched = runs.stored(self._measured[tap], base, batch)
            changes[tap] = activation - unpatched
            return unpatched

        edits: dict[Tap, Edit] = {tap: partial(patch, tap) for tap in taps}
        self.runner.run(work(edits | {self._measured[tap]: partial(undo, tap) for tap in taps}))
        return changes


def _differentiable(scorer: Scorer, label: str, samples: Index, patched: Scores) -> list[Tensor]:
    problem = f"The metric {label} has no gradient. Compute it with differentiable torch operations, {_EXACT_INSTEAD}"
    try:
        parts = scorer.metric_parts(label, samples, patched, np.arange(len(samples)))
    except RuntimeError as error:
        if "requires grad" not in str(error):  # as from .numpy()
            raise
        raise PatchkitError(problem) from error
    if not parts[0].requires_grad:
        raise PatchkitError(problem)
    return parts


def _gradient(value: Float[Tensor, " row"], patched: Scores) -> Float[Tensor, "row context width"]:
    """Taken in two steps, so that each row can be scaled before it meets a half-precision unembedding."""
    gradient = torch.zeros_like(patched.hidden, dtype=_wide(patched.hidden))
    logits = patched.unembedded
    slopes = torch.autograd.grad(value.sum(), logits, retain_graph=True, materialize_grads=True)
    for output, slope in zip(logits, slopes, strict=True):
        scale = slope.abs().amax(1).clamp(min=_TINY)
        inner = torch.autograd.grad(output, patched.hidden, slope / scale[:, None], retain_graph=True)[0]
        gradient += inner * patched.by_context(scale)[..., None]
    return gradient


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _check_cells(plan: Plan) -> None:
    def varies(values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, plan.offsets) != np.maximum.reduceat(values, plan.offsets)

    problems = {
        "spans layers": plan.spread > 1,
        "spans sites": varies(plan.tap),
        "holds a site both whole and by unit": varies(plan.unit == WHOLE),
    }
    for problem, found in problems.items():
        if found.any():
            raise PatchkitError(
                f"The cell at {plan.name(int(found.argmax()))} {problem}. Attribution adds up a cell's members, "
                f"which is wrong where one feeds or overlaps another. Use SingleLayer, {_EXACT_INSTEAD}"
            )
