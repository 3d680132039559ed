"""Deciding whether a model's own rounding would change the finding."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from patchkit.errors import PatchkitError
from patchkit.jobs.ledger import Decision, Ledger, Piece
from patchkit.jobs.loop import Loop
from patchkit.jobs.setup import last_logits, trial_prompts
from patchkit.planning.ragged import Index
from patchkit.runtime.audit import longest_run
from patchkit.runtime.device import out_of_memory
from patchkit.runtime.engine import Engine

ALLOWED_ERROR = 0.03  # of the peak
_EXAMPLES = 8
_EXAMPLES_IN_DOUBT = 32
_MOST_CELLS = 2048
_LARGEST_CELLS = 6

PerCell = Float[np.ndarray, "corruption metric cell"]
PerExample = Float[np.ndarray, "corruption metric example cell"]


def in_float32(engine: Engine) -> Engine:
    return replace(engine, arithmetic=engine.arithmetic.in_float32())


def decide(loop: Loop) -> tuple[Decision, Piece]:
    """Run a seeded sample, then its largest cells again in float32, where the audit is as strict as it can be.

    Also returns this rank's part of the sample, which `loop` need not measure again.
    """
    job, precision = loop.job, loop.job.request.precision
    rng = np.random.default_rng(job.request.seed)
    order = _sampling_order(loop, rng)
    rows = np.sort(order[:_EXAMPLES])
    cells = (
        loop.cells if loop.method.is_estimate else loop.cells[np.sort(rng.permutation(len(loop.cells))[:_MOST_CELLS])]
    )
    pilot = Loop(job, loop.engine, loop.method, [loop.cases[row] for row in rows], cells)
    pilot.audit = loop.audit
    pilot.fill(audited=False)
    piece = pilot.ledger.part(np.arange(len(rows)))._replace(examples=rows)
    piece = piece.of_examples(np.isin(rows, loop.share))

    effects, _ = _effects(*_values(pilot.ledger, pilot.ledger.cells))
    largest = np.argsort(-np.abs(effects), axis=-1)[..., :_LARGEST_CELLS]
    tried = cells if loop.method.is_estimate else np.unique([cells[0], cells[-1], *pilot.ledger.cells[largest.ravel()]])
    wide = Loop(job, in_float32(loop.engine), loop.method, pilot.cases, tried)
    try:
        wide.fill()
    except Exception as failure:
        if out_of_memory(failure) or _can_run(wide):
            raise
        if precision == "model":
            return Decision(), piece
        raise PatchkitError(
            f"The model computes in {loop.engine.arithmetic.name} and fails in float32 ({failure}), so what rounding "
            'does to the effects is unknown. Load it in float32, or accept that with precision="model".'
        ) from failure
    error = _error_of_all(loop, pilot, wide, order)
    return Decision(precision == "auto" and error > ALLOWED_ERROR, error), piece


def _error_of_all(loop: Loop, own: Loop, wide: Loop, order: Index) -> float:
    """Where only the margin for sampling speaks against the model's arithmetic, more examples may clear it."""
    total = len(loop.cases)
    if (likely := _predicted_error(own.ledger, wide.ledger, total, with_margin=False)) > ALLOWED_ERROR:
        return likely
    error = _predicted_error(own.ledger, wide.ledger, total, with_margin=True)
    if error <= ALLOWED_ERROR or len(wide.cells) > _MOST_CELLS:
        return error
    cases = [loop.cases[row] for row in np.sort(order[:_EXAMPLES_IN_DOUBT])]
    larger = [Loop(loop.job, sample.engine, loop.method, cases, wide.cells) for sample in (own, wide)]
    for sample in larger:
        sample.fill(audited=False)
    return _predicted_error(larger[0].ledger, larger[1].ledger, total, with_margin=True)


def _sampling_order(loop: Loop, rng: np.random.Generator) -> Index:
    """The extremes of length come first, since a fault that half precision hides may show on those alone."""
    lengths = [case.length for case in loop.cases]
    corrupted = map(loop.job.corrupted, loop.cases)
    runs = [max(longest_run(case, sample) for sample in case.samples) for case in corrupted]
    rows = [np.argmax(lengths), np.argmin(lengths), np.argmax(runs), *rng.permutation(len(lengths))]
    return np.array([*dict.fromkeys(rows)])


def _can_run(wide: Loop) -> bool:
    try:
        last_logits(
            wide.engine, trial_prompts([case.example for case in wide.cases], whole=bool(wide.engine.user_code))[0]
        )
    except Exception:
        return False
    return True


def _values(ledger: Ledger, cells: Index) -> tuple[PerExample, PerExample]:
    """The numerators and the denominators."""
    values = ledger.values[..., np.searchsorted(ledger.cells, cells)]
    return values[:, :, 0], values[:, :, 1]


def _effects(above: PerExample, below: PerExample) -> tuple[PerCell, PerExample]:
    """The mean effects, and each example's pull on them."""
    with np.errstate(divide="ignore", invalid="ignore"):
        effects = above.mean(2) / below.mean(2)
        return effects, (above - effects[:, :, None] * below) / below.mean(2, keepdims=True)


def _scatter(values: PerExample) -> PerCell:
    return values.std(2, ddof=min(values.shape[2] - 1, 1))


def _predicted_error(own: Ledger, wide: Ledger, total: int, *, with_margin: bool) -> float:
    """The worst error of a mean over all examples, as a share of the peak of those means.

    The margin is for the examples that were not sampled, which may raise the error, and cancel what it is a share of.
    """
    above, below = _values(own, wide.cells)
    true_above, true_below = _values(wide, wide.cells)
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
