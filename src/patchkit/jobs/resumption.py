"""Taking up the work in a checkpoint, if it is what this model and these functions would give."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from heapq import nlargest

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from patchkit.jobs.checkpoint import Checkpoint, Saved
from patchkit.jobs.ledger import BASELINES, Piece
from patchkit.jobs.loop import Loop, mean_of_draws
from patchkit.jobs.variables import CODE, users_functions
from patchkit.models.hooks import hooked
from patchkit.planning.ragged import Index
from patchkit.runtime.audit import Audit
from patchkit.runtime.chunk import run_chunk
from patchkit.runtime.chunking import chunks
from patchkit.runtime.device import download
from patchkit.runtime.ranks import Ranks
from patchkit.runtime.scoring import Scorer

Progress = Callable[[int], AbstractContextManager[Callable[[int], None]]]

_COMPARED = "clean_logprob", "corrupted_logprob"
_SAMPLED_PIECES = 2
_SAMPLED_CELLS = 8  # of a piece: the largest, and as many spread over the rest
_JITTERS = 4  # each is tried in both signs, so that a value on a threshold is seen from both sides
_LEAST_JITTER = 1e-5
_LEAST_DIFFERENCE = 1e-6


def resume(
    checkpoint: Checkpoint, loop: Loop, pieces: Callable[[], Iterator[Saved]], progress: Progress
) -> list[Piece]:
    """Fill the ledger with this rank's saved work. Returns the pieces that were measured again, to be saved.

    A changed variable may touch one run in a million, or none. Only running them all tells which.
    """
    ledger = loop.ledger
    samples: list[Piece] = []
    peak = np.zeros((*ledger.values.shape[:3], 1, 1))
    doubted = 0
    for piece, rounding_error, doubts in _own(pieces(), loop):
        peak = np.maximum(peak, np.abs(piece.values).max((-2, -1), keepdims=True))
        if doubts:
            doubted += 1
            continue
        ledger.add(piece)
        loop.audit.error = max(loop.audit.error, rounding_error)
        samples = nlargest(_SAMPLED_PIECES, [*samples, _sample(piece, loop)], lambda own: np.abs(own.values).max())
    _check_base_runs(checkpoint, loop)
    for sample in samples if users_functions(loop.job) else ():
        _checked(checkpoint, loop, sample, peak, set(), Audit(loop.engine, loop.method, loop.job.request.metrics))
    if not doubted:
        return []
    rerun = []
    with progress(doubted) as advance:
        for piece, _, doubts in (saved for saved in _own(pieces(), loop) if saved.doubts):
            is_missing = np.asarray(ledger.missing(piece.examples, piece.cells).any(1))
            if is_missing.any():
                ledger.add(new := _checked(checkpoint, loop, piece.of_examples(is_missing), peak, doubts, loop.audit))
                if ledger.pool is None:  # else they are too large to hold
                    rerun.append(new)
            advance(1)
    return rerun


def _own(pieces: Iterator[Saved], loop: Loop) -> Iterator[Saved]:
    """As far as they are of this rank's examples, and of cells that are still asked for."""
    for saved in pieces:
        piece = saved.piece.of_examples(np.isin(saved.piece.examples, loop.share))
        if not loop.method.is_estimate:
            piece = _of_cells(piece, np.flatnonzero(np.isin(piece.cells, loop.cells)))
        if piece.values.size:
            yield saved._replace(piece=piece)


def _of_cells(piece: Piece, columns: Index) -> Piece:
    return piece._replace(cells=piece.cells[columns], values=piece.values[..., columns])


def _sample(piece: Piece, loop: Loop) -> Piece:
    """One example, to catch what no variable shows, such as a file that a function reads."""
    sizes = np.abs(piece.values).sum((0, 1, 2))
    row = sizes.max(1).argmax()
    piece = piece.of_examples(np.arange(len(sizes)) == row)
    if loop.method.is_estimate:
        return piece
    spread = np.linspace(0, len(piece.cells) - 1, _SAMPLED_CELLS).astype(int)
    return _of_cells(piece, np.union1d(np.argsort(-sizes[row])[:_SAMPLED_CELLS], spread))


def _checked(
    checkpoint: Checkpoint, loop: Loop, saved: Piece, peak: Float[np.ndarray, "..."], doubts: set[str], audit: Audit
) -> Piece:
    """The piece as it is measured now. Refused if it differs by more than rounding explains."""
    now = _measured(loop, saved, audit)
    allowed = loop.engine.arithmetic.tolerance * peak + _LEAST_DIFFERENCE
    differs = np.abs(now.values - saved.values) > allowed
    if differs.any():
        audit.run()  # a tier that is unfit says nothing about the checkpoint
        differs &= _is_beyond_rounding(loop, saved, now, allowed)
    if not differs.any():
        return now
    place = tuple(np.argwhere(differs)[0])
    names = ", ".join(sorted(name.removesuffix(CODE) for name in doubts)[:3])
    cause = f"a function or a variable that it uses; see {names}" if names else "a function, or something that it reads"
    raise checkpoint.refusal(
        [
            f"what {loop.job.study.axes.name(saved.cells[place[-1]])} gives on "
            f"{loop.cases[saved.examples[place[-2]]].example.name} (there: {saved.values[place]:.4g}; here: "
            f"{now.values[place]:.4g}), and so in the model, {cause}"
        ]
    )


def _measured(loop: Loop, piece: Piece, audit: Audit | None = None) -> Piece:
    job = replace(loop.job, ranks=Ranks(), request=replace(loop.job.request, checkpoint=None))
    alone = Loop(job, loop.engine, loop.method, [loop.cases[row] for row in piece.examples], piece.cells)
    alone.audit = audit or alone.audit
    alone.fill(audited=False)
    ledger = alone.ledger
    return piece._replace(
        values=ledger.values[..., np.searchsorted(ledger.cells, piece.cells)],
        baselines=ledger.baselines,
        signatures=np.array([job.signatures(job.corrupted(case)) for case in alone.cases]).T,
        is_ratio=ledger.is_ratio,
    )


def _is_beyond_rounding(
    loop: Loop, saved: Piece, now: Piece, allowed: Float[np.ndarray, "..."]
) -> Bool[np.ndarray, "corruption metric part example cell"]:
    """Some models magnify rounding, and a threshold makes a jump of it. Move the embeddings, and see what that does."""
    size = max(2 * loop.engine.arithmetic.epsilon, _LEAST_JITTER)
    reach = np.zeros_like(now.values)
    for seed in range(_JITTERS):
        for step in size, -size:
            with hooked(loop.engine.model.get_input_embeddings(), "output", partial(_jittered, seed, step)):
                reach = np.maximum(reach, np.abs(_measured(loop, saved).values - now.values))
    return np.abs(now.values - saved.values) > allowed + 2 * reach


def _jittered(seed: int, step: float, embeddings: Tensor) -> Tensor:
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], embeddings.shape[-1])
    return embeddings + embeddings * torch.from_numpy(signs * step).to(embeddings)


def _check_base_runs(checkpoint: Checkpoint, loop: Loop) -> None:
    """Corrupt every finished example again, and rerun the longest and the shortest; under hooks, all."""
    job, ledger, reference = loop.job, loop.ledger, loop.engine.reference
    rows = sorted(np.flatnonzero(ledger.done.any(1)).tolist(), key=lambda row: loop.cases[row].length)
    rerun = rows if reference.user_code else sorted({*rows[:1], *rows[-1:]})
    for row in rows if job.corrupter.has_users_parts else ():
        case = job.corrupted(loop.cases[row])
        for label, saved, now in zip(
            job.request.corruptions, ledger.signatures[:, row], job.signatures(case), strict=True
        ):
            if now and not np.isclose(now, saved, rtol=1e-6, atol=0):
                raise checkpoint.refusal([f"what the corruption {label} does to {case.example.name}"])
    saved_rows, needs = iter(rerun), loop.method.needs(reference, loop.cells[:1])
    for group in chunks(reference, (job.corrupted(loop.cases[row]) for row in rerun), needs, len(rerun)):
        chunk = run_chunk(reference, group, needs)
        scorer = Scorer(chunk, {}, references=loop.method.reference(chunk))
        measured = scorer.baselines()
        found = mean_of_draws(chunk, np.array([measured[name] for name in _COMPARED])[..., None])[..., 0]
        (spread,) = download([scorer.reader.base(np.arange(1)).logits.nan_to_num(neginf=0).std()])
        for number, case in enumerate(group):
            saved = ledger.baselines[:, [BASELINES.index(name) for name in _COMPARED], next(saved_rows)]
            allowed = 10 * reference.arithmetic.tolerance * spread * max(map(len, case.answers))
            if not np.allclose(found[..., number], saved, rtol=0, atol=allowed):
                raise checkpoint.refusal([f"the model's output on {case.example.name} (its config or hooks)"])
