"""Texts in a checkpoint. Scores are not kept, since nothing shows for certain that a judge is still the same."""

from collections.abc import Mapping, Sequence

import numpy as np

from patchkit.jobs.checkpoint import Checkpoint
from patchkit.methods.generation.endings import Endings
from patchkit.methods.generation.generator import Continuation, Generator, TextKey, Texts
from patchkit.methods.generation.runs import last_outputs
from patchkit.planning.ragged import Ragged
from patchkit.runtime.cases import Case
from patchkit.runtime.device import download

NAME = "texts"
_RERUN = 4  # saved texts, to catch what no variable shows, such as a file that a function reads


def keep_texts(checkpoint: Checkpoint, generator: Generator, texts: Texts) -> None:
    tokens, flat = Ragged.flatten([own.tokens for own in texts.values()])
    arrays = {
        "keys": np.array([*texts]),
        "lengths": tokens.counts,
        "tokens": flat,
        "last_logits": np.array([own.last_logit for own in texts.values()]),
    }
    checkpoint.keep_arrays(NAME, generator.runner, arrays)


def saved_texts(checkpoint: Checkpoint, generator: Generator, cases: Sequence[Case]) -> Texts:
    """Those of these cases that still hold."""
    runner = generator.runner
    endings = Endings(runner, generator.decoding.stop)
    case_of = {case.example.index: case for case in cases}
    texts = Texts()
    for _, _, arrays, origin, doubts in checkpoint.saved_files(NAME):
        if origin.tier in runner.dropped_tiers or doubts:
            continue
        runner.audit.error = max(runner.audit.error, origin.rounding_error)
        keys = map(TextKey._make, arrays["keys"].tolist())
        said = (tuple(own.tolist()) for own in np.split(arrays["tokens"], arrays["lengths"].cumsum()[:-1]))
        for key, tokens, last_logit in zip(keys, said, arrays["last_logits"].tolist(), strict=True):
            if key.example in case_of:
                texts.setdefault(key, Continuation(tokens, *endings.text(tokens), last_logit))
    _check_runs(checkpoint, generator, texts, case_of)
    return texts


def _check_runs(checkpoint: Checkpoint, generator: Generator, texts: Texts, case_of: Mapping[int, Case]) -> None:
    engine = generator.runner.engine.reference
    by_cell = sorted(texts, key=lambda key: key.cell)
    for row in np.linspace(0, len(texts) - 1, min(len(texts), _RERUN)).astype(int):
        key = by_cell[row]
        case = generator.runner.corrupted(case_of[key.example])
        *read, last = texts[key].tokens
        outputs = last_outputs(engine, generator.needs, [generator.generations(case, [key.cell])[key]], [tuple(read)])
        logits = engine.logits(outputs)[0]
        logit, spread = download([logits[last], logits.nan_to_num(neginf=0).std()])
        if not abs(logit - texts[key].last_logit) <= 10 * engine.arithmetic.tolerance * spread:
            raise checkpoint.refusal([f"what the model writes after {case.example.name}, and so in it or a function"])
