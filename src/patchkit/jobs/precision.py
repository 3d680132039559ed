"""Deciding whether a model's own rounding would change the finding."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from patchkit.errors import PatchkitError
from patchkit.jobs.stage import Decision, Ledger, Measure, Piece, Stage
from patchkit.planning.ragged import Index
from patchkit.runtime.audit import extreme_examples
from patchkit.runtime.cases import Case
from patchkit.runtime.device import out_of_memory
from patchkit.runtime.lockstep import require_all_failed
from patchkit.runtime.runner import Runner

ALLOWED_ERROR = 0.03  # of the peak
_EXAMPLES = 8
_EXAMPLES_IN_DOUBT = 32
_EXAMPLES_LOOKED_AT = 4
_MOST_CELLS = 2048
_LARGEST_CELLS = 6

MeanEffects = Float[np.ndarray, "corruption metric cell"]
ExampleEffects = Float[np.ndarray, "corruption metric example cell"]
Look = Callable[[Runner, Sequence[Case]], list[np.ndarray]]


def in_fit_precision(stage: Stage, saved: Decision | None, measure: Measure) -> Stage:
    """The stage as it is, or in float32. A checkpoint's `saved` decision stands."""
    pilot = None
    if stage.job.request.precision == "float32":
        decision = Decision(float32=True)
    elif saved is None:
        decision, pilot = _decide(stage, measure)
    else:
        decision = saved
    if decision.float32:
        return replace(stage, runner=stage.runner.in_float32().with_tables_filled(), decision=decision)
    return replace(stage, decision=decision, pilot=pilot)


def fit_for_looking(runner: Runner, precision: str, look: Look) -> Runner:
    """The same rule for what is read off a run, such as activations, on a few examples."""
    if not runner.engine.arithmetic.is_reduced or precision == "model":
        return runner
    if precision == "float32":
        return runner.in_float32().with_tables_filled()
    cases = runner.cases
    extremes = extreme_examples([*map(runner.corrupted, cases)])  # which are then audited in float32
    few = [case for row, case in enumerate(cases) if row < _EXAMPLES_LOOKED_AT or case.example.index in extremes]

    def is_coarse(found: np.ndarray, true: np.ndarray) -> bool:
        return not np.abs(found - true).max(initial=0) <= ALLOWED_ERROR * np.abs(true).max(initial=0)

    if any(map(is_coarse, look(runner, few), look(runner.in_float32(), few))):
        return runner.in_float32().with_tables_filled()
    return runner


def _decide(stage: Stage, measure: Measure) -> tuple[Decision, Piece]:
    """Run a seeded sample, then its largest cells again in float32, where the audit is as strict as it can be.

    Also returns this rank's part of the sample, which need not be measured again.
    """
    request = stage.job.request
    rng = np.random.default_rng(request.seed)
    order = _sampling_order(stage, rng)
    rows = np.sort(order[:_EXAMPLES])
    cells = stage.cells
    if not stage.method.is_estimate:
        cells = cells[np.sort(rng.permutation(len(cells))[:_MOST_CELLS])]
    own = stage.part(rows, cells)
    measure(own, audited=False)
    pilot = own.ledger.part(np.arange(len(rows)))._replace(examples=rows).of_examples(np.isin(rows, stage.share))

    if not stage.method.is_estimate:
        effects, _ = _effects(*_values(own.ledger, own.ledger.cells))
        largest = np.argsort(-np.abs(effects), axis=-1)[..., :_LARGEST_CELLS]
        audited = [check.cell for check in own.runner.audit.kept]
        cells = np.unique([cells[0], cells[-1], *own.ledger.cells[largest.ravel()], *audited])
    true = replace(own, runner=own.runner.in_float32(), cells=cells)
    true.runner.audit.coarser = own.runner.audit
    try:
        measure(true, audited=True)
    except Exception as failure:
        accept_failure(failure, own.runner, request.precision)
        return Decision(), pilot

    total = len(stage.cases)
    error = _predicted_error(own.ledger, true.ledger, total, with_margin=False)
    if error <= ALLOWED_ERROR:
        error = _predicted_error(own.ledger, true.ledger, total, with_margin=True)
        if error > ALLOWED_ERROR and len(cells) <= _MOST_CELLS:
            # Only the margin for sampling speaks against the model's arithmetic, so more examples may clear it.
            own = stage.part(np.sort(order[:_EXAMPLES_IN_DOUBT]), cells)
            true = replace(own, runner=true.runner)
            measure(own, audited=False)
            measure(true, audited=False)
            error = _predicted_error(own.ledger, true.ledger, total, with_margin=True)
    return Decision(float32=request.precision == "auto" and error > ALLOWED_ERROR, error=error), pilot


def _sampling_order(stage: Stage, rng: np.random.Generator) -> Index:
    """The extremes of length come first, since a fault that half precision hides may show on those alone."""
    lengths = [case.length for case in stage.cases]
    runs = [max(map(case.longest_run, case.samples)) for case in map(stage.runner.corrupted, stage.cases)]
    rows = [np.argmax(lengths), np.argmin(lengths), np.argmax(runs), *rng.permutation(len(lengths))]
    return np.array([*dict.fromkeys(rows)])


def accept_failure(failure: Exception, runner: Runner, precision: str) -> None:
    """Of work in float32. It is raised again, unless the model cannot run so and the user asked for its own."""
    if out_of_memory(failure):
        raise failure
    require_all_failed(failure)
    if _can_run(runner.in_float32()):
        raise failure
    if precision != "model":
        raise PatchkitError(
            f"The model computes in {runner.engine.arithmetic.name} and fails in float32 ({failure}), so what "
            'rounding does to the effects is unknown. Load it in float32, or accept that with precision="model".'
        ) from failure


def _can_run(runner: Runner) -> bool:
    try:
        runner.engine.last_logits(runner.trial_prompt)
    except Exception:
        return False
    return True


def _values(ledger: Ledger, cells: Index) -> tuple[ExampleEffects, ExampleEffects]:
    """The numerators and the denominators."""
    values = ledger.values[..., np.searchsorted(ledger.cells, cells)]
    return values[:, :, 0], values[:, :, 1]


def _effects(above: ExampleEffects, below: ExampleEffects) -> tuple[MeanEffects, ExampleEffects]:
    """The mean effects, and each example's pull on them."""
    with np.errstate(divide="ignore", invalid="ignore"):
        effects = above.mean(2) / below.mean(2)
        return effects, (above - effects[:, :, None] * below) / below.mean(2, keepdims=True)


def _scatter(values: ExampleEffects) -> MeanEffects:
    return values.std(2, ddof=min(values.shape[2] - 1, 1))


def _predicted_error(own: Ledger, exact: Ledger, total: int, *, with_margin: bool) -> float:
    """The worst error of a mean over all examples, as a share of the peak of those means.

    The margin is for the examples that were not sampled, which may raise the error, and cancel what it is a share of.
    """
    above, below = _values(own, exact.cells)
    true_above, true_below = _values(exact, exact.cells)
    effects, pulls = _effects(above, below)
    true, true_pulls = _effects(true_above, true_below)
    margin = np.sqrt(1 / len(own.done) - 1 / total) if with_margin else 0.0  # a standard error, per unit of scatter

    scatter = _scatter(pulls - true_pulls)
    seen = np.abs(effects - true) + margin * scatter
    # The worst of many cells, those that were not tried too, lies some 2.5 standard errors out.
    unseen = 2.5 * np.sqrt(np.square(scatter).mean(-1) / total)
    # Where effects cancel altogether, chance still leaves a peak of the order of their standard error.
    by_chance = np.minimum(np.abs(true), 0.5 * _scatter(true_pulls) / np.sqrt(total))
    peak = np.maximum(np.abs(true) - 2 * margin * _scatter(true_pulls), by_chance)

    # A denominator near zero magnifies its own rounding.
    drift = np.abs((below - true_below).mean(2)) + margin * _scatter(below - true_below)
    denominator = np.maximum(np.abs(true_below.mean(2)) - 2 * margin * _scatter(true_below), 0)
    return max(_worst_share(np.maximum(seen.max(-1), unseen), peak.max(-1)), _worst_share(drift, denominator))


def _worst_share(error: Float[np.ndarray, "*any"], whole: Float[np.ndarray, "*any"]) -> float:
    """All of it, where there is no whole to speak of."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.nan_to_num(np.where(error == 0, 0, error / whole), nan=1, posinf=1).max())
