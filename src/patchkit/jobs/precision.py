"""Deciding whether a model's own rounding would change the finding."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from patchkit.errors import PatchkitError
from patchkit.jobs.ledger import Decision, Ledger, Piece
from patchkit.jobs.loop import Loop
from patchkit.jobs.setup import last_logits, witnesses
from patchkit.planning.ragged import Index
from patchkit.runtime.budget import out_of_memory
from patchkit.runtime.engine import Engine

ALLOWED_ERROR = 0.03  # of the peak
_EXAMPLES, _MOST_CELLS, _LARGEST_CELLS = 8, 2048, 6


def in_float32(engine: Engine) -> Engine:
    return replace(engine, arithmetic=engine.arithmetic.in_float32())


def decide(loop: Loop) -> tuple[Decision, Piece]:
    """Run a seeded sample, then its largest cells again in float32, where the audit is as strict as it can be.

    Also returns this rank's part of the sample, which `loop` need not measure again.
    """
    job, precision = loop.job, loop.job.request.precision
    rng, lengths = np.random.default_rng(job.request.seed), [case.length for case in loop.cases]
    rows = np.sort(
        [*dict.fromkeys([np.argmax(lengths), np.argmin(lengths), *rng.permutation(len(lengths))])][:_EXAMPLES]
    )
    cells = (
        loop.cells if loop.method.is_estimate else loop.cells[np.sort(rng.permutation(len(loop.cells))[:_MOST_CELLS])]
    )
    pilot = Loop(job, loop.engine, loop.method, [loop.cases[row] for row in rows], cells)
    pilot.audit = loop.audit
    pilot.fill(audited=False)
    piece = pilot.ledger.part(np.arange(len(rows)))._replace(examples=rows)
    piece = piece.of_examples(np.isin(rows, loop.share))

    largest = np.argsort(-np.abs(_effects(pilot.ledger, slice(None))[0]), axis=-1)[..., :_LARGEST_CELLS]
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
    error = _predicted_error(pilot.ledger, wide.ledger, len(loop.cases))
    return Decision(
        precision == "auto" and not error <= ALLOWED_ERROR, float(np.nan_to_num(error, nan=1, posinf=1))
    ), piece


def _can_run(wide: Loop) -> bool:
    try:
        last_logits(wide.engine, witnesses([case.example for case in wide.cases], whole=bool(wide.engine.foreign))[0])
    except Exception:
        return False
    return True


def _effects(
    ledger: Ledger, columns: Index | slice
) -> tuple[Float[np.ndarray, "corruption metric cell"], Float[np.ndarray, "corruption metric example cell"]]:
    """The mean effects, and each example's pull on them."""
    above, below = np.moveaxis(ledger.values[..., columns], 2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        effects = above.mean(2) / below.mean(2)
        return effects, (above - effects[:, :, None] * below) / below.mean(2, keepdims=True)


def _predicted_error(own: Ledger, wide: Ledger, total: int) -> float:
    """The worst error of a mean over all examples. A bias stays in it, while scatter averages out."""
    (effects, pulls), (true, true_pulls) = (
        _effects(own, np.searchsorted(own.cells, wide.cells)),
        _effects(wide, slice(None)),
    )
    sampled = len(own.done)
    scatter = (pulls - true_pulls).std(2, ddof=1) if sampled > 1 else np.zeros_like(true)
    bias = np.abs(effects - true) - 1.5 * scatter * np.sqrt(1 / sampled - 1 / total)
    # The worst of many cells, those that were not tried too, lies some 2.5 standard errors out.
    unseen = 2.5 * np.sqrt(np.square(scatter).mean(-1) / total)
    error, peak = np.maximum(bias.max(-1), unseen), np.abs(true).max(-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(error == 0, 0, error / peak).max())
