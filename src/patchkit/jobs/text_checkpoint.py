"""Texts in a checkpoint. They do not depend on the judges, so a mended judge only scores them again."""

from collections.abc import Mapping, Sequence

import numpy as np

from patchkit.jobs.checkpoint import Checkpoint
from patchkit.jobs.judging import Judge, Judged
from patchkit.jobs.variables import JUDGE
from patchkit.methods.generation.endings import Endings
from patchkit.methods.generation.generator import Continuation, Generator, TextKey, Texts
from patchkit.methods.generation.runs import last_outputs
from patchkit.planning.ragged import Ragged
from patchkit.runtime.cases import Case
from patchkit.runtime.device import download

NAME = "texts"
_RERUN = 4  # saved texts, to catch what no variable shows, such as a file that a function reads
_REJUDGED = 4


def keep_texts(checkpoint: Checkpoint, generator: Generator, texts: Texts, judges: Mapping[str, Judge]) -> None:
    tokens, flat = Ragged.flatten([own.tokens for own in texts.values()])
    scores = [[judge.scores.get(judged, np.nan) for judged in to_judge(texts)] for judge in judges.values()]
    arrays = {
        "keys": np.array([*texts]),
        "lengths": tokens.counts,
        "tokens": flat,
        "last_logits": np.array([own.last_logit for own in texts.values()]),
        "scores": np.array(scores),
    }
    checkpoint.keep_arrays(NAME, generator.runner, arrays, judges=list(judges))


def saved_texts(
    checkpoint: Checkpoint, generator: Generator, cases: Sequence[Case], judges: Mapping[str, Judge]
) -> tuple[Texts, Texts]:
    """Those of these cases that still hold, and of them, those that lack a saved score. The judges get the scores."""
    runner = generator.runner
    endings = Endings(runner, generator.decoding.stop)
    case_of = {case.example.index: case for case in cases}
    texts = Texts()
    scores: dict[str, dict[Judged, float]] = {label: {} for label in judges}
    for _, header, arrays, origin, doubts in checkpoint.saved_files(NAME):
        if origin.tier in runner.dropped_tiers or not all(name.startswith(JUDGE) for name in doubts):
            continue
        runner.audit.error = max(runner.audit.error, origin.rounding_error)
        said = np.split(arrays["tokens"], arrays["lengths"].cumsum()[:-1])
        for row, key in enumerate(map(TextKey._make, arrays["keys"].tolist())):
            if key.example not in case_of:
                continue
            tokens = tuple(said[row].tolist())
            found = Continuation(tokens, *endings.text(tokens), arrays["last_logits"][row])
            texts.setdefault(key, found)
            for label, score in zip(header["judges"], arrays["scores"][:, row].tolist(), strict=True):
                if label in scores and not doubts and np.isfinite(score):
                    scores[label][key.example, found.text] = score

    _check_runs(checkpoint, generator, texts, case_of)
    for label, judge in judges.items():
        _restore_scores(judge, scores[label])
    is_scored = [all(judged in judge.scores for judge in judges.values()) for judged in to_judge(texts)]
    return texts, {key: texts[key] for key, is_done in zip(texts, is_scored, strict=True) if not is_done}


def to_judge(texts: Texts) -> list[Judged]:
    return [(key.example, own.text) for key, own in texts.items()]


def _restore_scores(judge: Judge, saved: Mapping[Judged, float]) -> None:
    """If it gives some of them again, from the lowest to the highest."""
    by_score = sorted(saved, key=saved.__getitem__)
    sample = [by_score[row] for row in _spread(len(by_score), _REJUDGED)]
    judge.score(sample)
    if np.allclose([judge.scores[own] for own in sample], [saved[own] for own in sample], rtol=1e-4, atol=1e-6):
        judge.scores |= saved


def _check_runs(checkpoint: Checkpoint, generator: Generator, texts: Texts, case_of: Mapping[int, Case]) -> None:
    engine = generator.runner.engine.reference
    by_cell = sorted(texts, key=lambda key: key.cell)
    for key in (by_cell[row] for row in _spread(len(by_cell), _RERUN)):
        case = generator.runner.corrupted(case_of[key.example])
        *read, last = texts[key].tokens
        outputs = last_outputs(engine, generator.needs, [generator.generations(case, [key.cell])[key]], [tuple(read)])
        logits = engine.logits(outputs)[0]
        logit, spread = download([logits[last], logits.nan_to_num(neginf=0).std()])
        if not abs(logit - texts[key].last_logit) <= 10 * engine.arithmetic.tolerance * spread:
            raise checkpoint.refusal([f"what the model writes after {case.example.name}, and so in it or a function"])


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
