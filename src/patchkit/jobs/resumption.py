"""Taking up the work in a checkpoint, if it is what this model and these functions would give."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from heapq import nlargest
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.jobs.checkpoint import Checkpoint, Saved
from patchkit.jobs.stage import BASELINES, Measure, Piece, Stage
from patchkit.jobs.variables import CODE, users_functions
from patchkit.models.hooks import hooked
from patchkit.runtime.device import download
from patchkit.runtime.runner import Ranks, Runner
from patchkit.runtime.scoring import Scorer

_COMPARED = "clean_logprob", "corrupted_logprob"
_SAMPLED_PIECES = 2
_SAMPLED_CELLS = 8  # of a piece: the largest, and as many spread over the rest
_JITTERS = 4  # each is tried in both signs, so that a value on a threshold is seen from both sides
_LEAST_JITTER = 1e-5
_LEAST_DIFFERENCE = 1e-6


def resume(checkpoint: Checkpoint, stage: Stage, measure: Measure) -> None:
    """Fill the ledger with this rank's saved work, and save what has been measured on the way here."""
    with stage.runner.ranks.together():
        unsaved = _Resumption(checkpoint, stage, measure).take_up()
        checkpoint.keep_decision(stage.name, stage.decision)
        if stage.pilot is not None and len(stage.pilot.examples):
            unsaved.append(stage.pilot)
        if unsaved:
            stage.runner.audit.run()
        for piece in unsaved:
            checkpoint.keep(stage, piece)


class _Resumption:
    def __init__(self, checkpoint: Checkpoint, stage: Stage, measure: Measure) -> None:
        self.checkpoint = checkpoint
        self.stage = stage
        self.measure = measure
        self.runner = replace(stage.runner, ranks=Ranks())  # each rank checks its own pieces
        self.peak = np.zeros((*stage.ledger.values.shape[:3], 1, 1))

    def take_up(self) -> list[Piece]:
        """Returns the pieces that were measured again.

        A changed variable may touch one run in a million, or none. Only running them all tells which.
        """
        ledger = self.stage.ledger
        audit = self.runner.audit
        samples: list[Piece] = []
        doubted = 0
        for piece, rounding_error, doubts in self._own_pieces():
            self.peak = np.maximum(self.peak, np.abs(piece.values).max((-2, -1), keepdims=True))
            if doubts:
                doubted += 1
                continue
            ledger.add(piece)
            audit.error = max(audit.error, rounding_error)
            samples = nlargest(_SAMPLED_PIECES, [*samples, self._sample(piece)], lambda own: np.abs(own.values).max())
        self._check_unpatched_runs()
        for sample in samples if users_functions(self.stage.job) else ():
            self._checked(self.runner.with_own_audit(), sample, set())
        if not doubted:
            return []
        rerun = []
        with self.stage.runner.progress("Checking saved work", doubted) as advance:
            for piece, _, doubts in (saved for saved in self._own_pieces() if saved.doubts):
                is_missing = np.asarray(ledger.missing(piece.examples, piece.cells).any(1))
                if is_missing.any():
                    new = self._checked(self.runner, piece.of_examples(is_missing), doubts)
                    ledger.add(new)
                    if ledger.pool is None:  # else they are too large to hold
                        rerun.append(new)
                advance(1)
        return rerun

    def _own_pieces(self) -> Iterator[Saved]:
        """As far as they are of this rank's examples, and of cells that are still asked for."""
        stage = self.stage
        for saved in self.checkpoint.pieces(stage):
            piece = saved.piece.of_examples(np.isin(saved.piece.examples, stage.share))
            if not stage.method.is_estimate:
                piece = piece.of_cells(np.isin(piece.cells, stage.cells))
            if all(piece.values.shape):
                yield saved._replace(piece=piece)

    def _sample(self, piece: Piece) -> Piece:
        """One example, to catch what no variable shows, such as a file that a function reads."""
        sizes = np.abs(piece.values).sum((0, 1, 2))
        row = sizes.max(1).argmax()
        piece = piece.of_examples(np.arange(len(sizes)) == row)
        if self.stage.method.is_estimate:
            return piece
        spread = np.linspace(0, len(piece.cells) - 1, _SAMPLED_CELLS).astype(int)
        return piece.of_cells(np.union1d(np.argsort(-sizes[row])[:_SAMPLED_CELLS], spread))

    def _checked(self, runner: Runner, saved: Piece, doubts: set[str]) -> Piece:
        """The piece as it is measured now. Refused if it differs by more than rounding explains."""
        now = self._measured(runner, saved)
        gap = np.abs(np.subtract(now.values, saved.values))
        allowed = runner.engine.arithmetic.tolerance * self.peak + _LEAST_DIFFERENCE
        if (gap > allowed).any():
            runner.audit.run()  # a tier that is unfit says nothing about the checkpoint
            allowed = allowed + 2 * self._reach_of_rounding(now)
        if not (gap > allowed).any():
            return now
        place = tuple(np.argwhere(gap > allowed)[0])
        cell = self.stage.job.study.axes.name(saved.cells[place[-1]])
        example = self.stage.cases[saved.examples[place[-2]]].example
        names = ", ".join(sorted(name.removesuffix(CODE) for name in doubts)[:3])
        cause = f"or a variable that it uses; see {names}" if names else "or something that it reads"
        there, here = (np.asarray(piece.values)[place] for piece in (saved, now))
        raise self.checkpoint.refusal(
            [
                f"what {cell} gives on {example.name} (there: {there:.4g}; here: "
                f"{here:.4g}), and so in the model, a function{'' if names else ','} {cause}"
            ]
        )

    def _measured(self, runner: Runner, piece: Piece) -> Piece:
        alone = replace(self.stage.part(piece.examples, piece.cells), runner=runner, is_saved=False)
        self.measure(alone, audited=False)
        ledger = alone.ledger
        return piece._replace(
            values=ledger.values[..., np.searchsorted(ledger.cells, piece.cells)],
            baselines=ledger.baselines,
            signatures=runner.corrupter.signatures([*map(runner.corrupted, alone.cases)]),
            is_ratio=ledger.is_ratio,
        )

    def _reach_of_rounding(self, now: Piece) -> Float[np.ndarray, "corruption metric part example cell"]:
        """Some models magnify rounding, and a threshold makes a jump of it. So move the embeddings a little."""
        engine = self.runner.engine
        size = max(2 * engine.arithmetic.epsilon, _LEAST_JITTER)
        reach = np.zeros_like(now.values)
        for seed, step in product(range(_JITTERS), (size, -size)):
            with hooked(engine.model.get_input_embeddings(), "output", partial(_jittered, seed, step)):
                jittered = self._measured(self.runner.with_own_audit(), now)
                reach = np.maximum(reach, np.abs(np.subtract(jittered.values, now.values)))
        return reach

    def _check_unpatched_runs(self) -> None:
        """Corrupt every finished example again, and rerun the longest and the shortest; under hooks, all."""
        stage = self.stage
        ledger = stage.ledger
        runner = self.runner.with_engine(self.runner.engine.reference)
        rows = sorted(np.flatnonzero(ledger.done.any(1)).tolist(), key=lambda row: stage.cases[row].length)
        for row in rows if runner.corrupter.has_users_parts else ():
            case = runner.corrupted(stage.cases[row])
            signatures = runner.corrupter.signatures([case])[:, 0]
            for label, saved, now in zip(
                runner.corrupter.corruptions, ledger.signatures[:, row], signatures, strict=True
            ):
                if now and not np.isclose(now, saved, rtol=1e-6, atol=0):
                    raise self.checkpoint.refusal([f"what the corruption {label} does to {case.example.name}"])

        rerun = rows if runner.engine.user_code else sorted({*rows[:1], *rows[-1:]})
        saved_rows = iter(rerun)
        compared = [BASELINES.index(name) for name in _COMPARED]
        needs = stage.method.needs(runner.engine, stage.cells[:1])
        for cases in runner.corrupted_chunks([stage.cases[row] for row in rerun], needs, len(rerun)):
            chunk = runner.run(cases, needs)
            scorer = Scorer(chunk, {}, stand_ins=stage.method.stand_ins(chunk))
            found = chunk.mean_of_draws(np.array([scorer.baselines[name] for name in _COMPARED])[..., None])[..., 0]
            (spread,) = download([scorer.reader.unpatched(np.arange(1)).logits.nan_to_num(neginf=0).std()])
            for number, case in enumerate(cases):
                allowed = 10 * runner.engine.arithmetic.tolerance * spread * max(map(len, case.answers))
                if not np.allclose(found[..., number], ledger.baselines[:, compared, next(saved_rows)], 0, allowed):
                    raise self.checkpoint.refusal([f"the model's output on {case.example.name} (its config or hooks)"])


def _jittered(seed: int, step: float, embeddings: Tensor) -> Tensor:
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], embeddings.shape[-1])
    return embeddings + embeddings * torch.from_numpy(signs * step).to(embeddings)
