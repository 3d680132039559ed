"""Reading unpatched runs, with the audit that a sweep gets."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from patchkit.runtime.audit import Audit, SpotCheck
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Chunk, Needs, run_chunk
from patchkit.runtime.chunking import chunks
from patchkit.runtime.engine import Engine

T = TypeVar("T")


def read_chunks(
    engine: Engine,
    cases: Sequence[Case],
    needs: Needs,
    read: Callable[[Chunk], Sequence[T]],
    advance: Callable[[int], object] = int,
    *,
    audited: bool = True,
) -> list[T]:
    """`read` gives an item for each case of a chunk. The longest run first, and the items keep the cases' order."""
    order = sorted(range(len(cases)), key=lambda number: (-cases[number].length, cases[number].example.tokens))
    criteria = (lambda case: case.length, lambda case: -case.length, lambda case: case.forks)
    extremes = {max(cases, key=criterion).example.index for criterion in criteria if cases and audited}
    found: list[T] = []

    def work() -> None:
        for group in chunks(engine, (cases[number] for number in order[len(found) :]), needs, len(cases)):
            chunk = run_chunk(engine, group, needs)
            _audit(chunk, [number for number, case in enumerate(group) if case.example.index in extremes])
            found.extend(read(chunk))
            advance(len(group))
            del chunk  # so that two are never in memory together

    engine.budget.retry(work)
    return [found[place] for place in np.argsort(order)]


def _audit(chunk: Chunk, examples: list[int]) -> None:
    samples = range(len(chunk.samples))
    if examples:
        spot_checks = [
            SpotCheck.of(chunk, example, samples[chunk.runs.samples_of.span(example)]) for example in examples
        ]
        Audit(chunk.engine).check(spot_checks)
