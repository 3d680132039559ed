"""Deciding whether a model's own rounding would change what it writes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patchkit.facts import CLEAN
from patchkit.jobs.precision import accept_failure
from patchkit.jobs.stage import Decision
from patchkit.methods.generation.generator import Generator, Texts
from patchkit.methods.generation.runs import all_outputs
from patchkit.planning.ragged import evenly
from patchkit.runtime.cases import Case
from patchkit.runtime.device import download
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import Outputs
from patchkit.text_score import ALLOWED_DIVERGENCE

_EXAMPLES = 4
_TOKENS = 8


def decide(generator: Generator, cases: Sequence[Case], cells: Sequence[int], precision: str) -> Decision:
    """Write a few short texts in float32, where the audit is strict, and read them again in both arithmetics.

    The sample depends on nothing but the task and the grid, and the decision's error is the mean divergence.
    """
    if precision == "float32":
        return Decision(float32=True)
    runner = generator.runner
    by_length = sorted(cases, key=lambda case: len(case.example.tokens))
    sampled = [by_length[row] for row in np.unique(np.linspace(0, len(cases) - 1, _EXAMPLES).astype(int))[::-1]]
    patched = [cell for cell in cells if cell >= 0]
    tried = [CLEAN, *{*patched[:1], *patched[-1:]}]
    short = replace(generator.decoding, new_tokens=min(generator.decoding.new_tokens, _TOKENS), temperature=0, top_p=1)
    true = replace(generator, runner=runner.in_float32(), decoding=short, first_draw_only=True)

    texts = Texts()
    try:
        true.fill(texts, sampled, tried)
    except Exception as failure:
        accept_failure(failure, runner, precision)
        return Decision()

    generations = {
        key: own for case in sampled for key, own in true.generations(true.runner.corrupted(case), tried).items()
    }
    read = [texts[key].tokens[:-1] for key in generations]
    engines = runner.engine.reference, true.runner.engine.reference
    own, exact = (all_outputs(engine, true.needs, [*generations.values()], read) for engine in engines)
    divergence = _mean_divergence(engines[1], exact, own)
    return Decision(float32=precision == "auto" and not divergence <= ALLOWED_DIVERGENCE, error=divergence)


def _mean_divergence(engine: Engine, exact: Outputs, rounded: Outputs) -> float:
    sums = []
    for tile in evenly(np.arange(len(exact)), engine.budget.logits // (4 * engine.sites.vocabulary)):
        true, found = (engine.logits(own[tile[0] : tile[-1] + 1]).log_softmax(-1) for own in (exact, rounded))
        sums.append((true.exp() * (true - found)).where(true.isfinite(), 0).sum())
    return float(np.nan_to_num(np.sum(download(sums)), nan=len(exact)).clip(0) / len(exact))
