"""The `only_correct` filters: whether greedy decoding gives the answer and stops, or the answer beats the foil."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from patchkit.errors import PatchkitError
from patchkit.planning.answers import answer_tree
from patchkit.planning.ragged import Ids, Index
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download
from patchkit.runtime.engine import Engine
from patchkit.runtime.reading import read_chunks
from patchkit.runtime.readouts import Reader, Scores
from patchkit.tasks.encoding import Encoded, Encoder
from patchkit.tasks.text import splits_word

Advance = Callable[[int], object]


def read_clean_runs(
    engine: Engine, cases: Sequence[Case], read: Callable[[Scores], torch.Tensor], advance: Advance = int
) -> list[np.ndarray]:
    """For each case, its rows of what `read` gives for the clean runs: one row for each run, or for each read."""
    # Under hooks, the audit would run every example on the plain engine anyway.
    engine = engine.reference if engine.user_code else engine

    def rows(chunk: Chunk) -> list[np.ndarray]:
        reader, found = Reader(chunk), dict[int, np.ndarray]()
        tiles = list(reader.tiles(np.arange(len(chunk.cases)), whole_vocabulary=True))
        for runs, values in zip(tiles, download([read(reader.base(runs)) for runs in tiles]), strict=True):
            counts = np.ones_like(runs) if len(values) == len(runs) else chunk.answers.reads[runs]
            found.update(zip(runs.tolist(), np.split(values, np.cumsum(counts)[:-1]), strict=True))
        return [found[run] for run in range(len(chunk.cases))]

    return read_chunks(engine, cases, Needs(), rows, advance)


def beaten_answers(engine: Engine, encoder: Encoder, examples: Sequence[Encoded], advance: Advance) -> dict[int, str]:
    """The examples whose answer is no likelier than their foil, each with that foil."""
    if lacking := [example for example in examples if not example.foils]:
        raise PatchkitError(
            f'{lacking[0].name} has no foil, which only_correct="over_foil" compares the answer with. Add foil=, '
            "or use only_correct=True."
        )
    cases = [Case(example, example.answers, example.foils) for example in examples]
    gaps = read_clean_runs(engine, cases, lambda scores: scores.logit_diff, advance)
    return {e.index: encoder.decode(e.foils[0]) for e, gap in zip(examples, gaps, strict=True) if gap[0] <= 0}


def wrong_answers(engine: Engine, encoder: Encoder, examples: Sequence[Encoded], advance: Advance) -> dict[int, str]:
    """What the model says instead, for each example that it gets wrong."""
    paths = {e.index: (*e.answers, *_longer_foils(e)) for e in examples}
    said = _greedy(engine, examples, paths, advance)
    # "36." may end a sentence or begin 36.5, which only one more token tells.
    undecided = [
        example
        for example in examples
        if _is_correct(encoder, example, tokens := said[example.index])
        and encoder.decode(tokens).endswith((".", ","))
        and not _is_correct(encoder, example, tokens, then="0")
    ]
    said |= _greedy(engine, undecided, {e.index: (said[e.index],) for e in undecided}, int)
    return {e.index: encoder.decode(said[e.index]) for e in examples if not _is_correct(encoder, e, said[e.index])}


def _longer_foils(example: Encoded) -> Iterator[Ids]:
    return (foil for foil in example.foils if any(foil[: len(answer)] == answer for answer in example.answers))


def _is_correct(encoder: Encoder, example: Encoded, said: Ids, then: str = "") -> bool:
    answer = next((answer for answer in example.answers if said[: len(answer)] == answer), None)
    if answer is None or any(said[: len(foil)] == foil for foil in _longer_foils(example)):
        return False
    return not splits_word(encoder.decode(said) + then, len(encoder.decode(answer)))


def _greedy(
    engine: Engine, examples: Sequence[Encoded], paths: dict[int, tuple[Ids, ...]], advance: Advance
) -> dict[int, Ids]:
    """Greedy tokens for as long as they follow one of the example's paths, and one more. One run gives them."""
    cases = [Case(example, tuple((*path, 0) for path in paths[example.index]), ()) for example in examples]
    forks = (engine.reference if engine.user_code else engine).tier.forks
    said = {}
    for case, greedy in zip(cases, read_clean_runs(engine, cases, lambda scores: scores.greedy, advance), strict=True):
        prefixes = (option[:size] for option in case.answers for size in range(len(option)))
        reads: Index = answer_tree(case.answers, (), forks).step_reads
        following = dict(zip(prefixes, greedy[reads].astype(int).tolist(), strict=True))
        tokens: Ids = ()
        while tokens in following:
            tokens += (following[tokens],)
        said[case.example.index] = tokens
    return said
