"""Which examples a sweep keeps, by what the model says to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchkit.errors import PatchkitError
from patchkit.jobs.job import Job
from patchkit.jobs.stage import progress
from patchkit.planning.answers import answer_tree
from patchkit.planning.ragged import Ids, Index
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download
from patchkit.runtime.engine import Engine
from patchkit.runtime.reading import read_chunks
from patchkit.runtime.readouts import Reader, Scores
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.task import DrawnTask
from patchkit.tasks.text import splits_word
from patchkit.tasks.tokenizing import Encoder

_TRIED_FOR_IDS = 6


@dataclass(frozen=True)
class Selection:
    dropped: dict[int, str]  # by index in the task, each with its reason
    accuracy: float | None = None  # of the task's filter, if it has one

    def saved(self) -> dict[str, Any]:
        return {"dropped": sorted(self.dropped.items()), "accuracy": self.accuracy}

    @staticmethod
    def loaded(saved: dict[str, Any]) -> "Selection":
        return Selection(dict(saved["dropped"]), saved["accuracy"])

    def kept(self, job: Job) -> list[Case]:
        return [case for case in job.cases if case.example.index not in self.dropped]


def select(job: Job, engine: Engine) -> Selection:
    ranks = job.ranks
    ranks.together(lambda: _check_answers_are_text(job, engine))
    if not (rule := job.request.task.only_correct):
        return Selection(job.dropped)
    examples = [case.example for case in job.cases]
    share, over_foil = ranks.share(examples), rule == "over_foil"
    with progress(job, "Filtering", len(share)) as advance:
        found = ranks.together(
            lambda: (beaten_answers if over_foil else wrong_answers)(engine, job.encoder, share, advance)
        )
    wrong = {index: said for own in found for index, said in own.items()}
    if len(wrong) == len(examples):
        first = examples[0]
        raise PatchkitError(
            f"No example is left: the model's accuracy is 0% on {len(examples)}. {first.name} expects "
            f"{job.encoder.decode(first.answers[0])!r}, but the model {'prefers' if over_foil else 'continues with'} "
            f"{wrong[first.index]!r}. Use a stronger model or an easier task, or keep all examples with "
            "only_correct=False"
            + ("." if over_foil or not first.foils else ', or those whose answer beats the foil with "over_foil".')
        )
    reason = "foil beats answer" if over_foil else "wrong answer"
    return Selection(job.dropped | dict.fromkeys(wrong, reason), 1 - len(wrong) / len(examples))


def _check_answers_are_text(job: Job, engine: Engine) -> None:
    """Published files often hold token ids in their answer columns, which would be scored as digits."""
    if isinstance(job.request.task, DrawnTask):
        return
    cases = []
    for case in job.cases[:_TRIED_FOR_IDS]:
        answer = case.example.example.answer
        text = str(answer).strip() if isinstance(answer, str | int | np.integer) else ""
        if not (text.isdecimal() and int(text) < engine.sites.vocabulary and int(text) != case.answers[0][0]):
            return
        cases.append(Case(case.example, ((int(text),),), case.answers))
    as_id, as_text = np.concatenate(read_clean_runs(engine, cases, lambda scores: scores.logprobs)).T
    # Far likelier than chance, and than the digits.
    if np.median(as_id) > max(np.log(100 / engine.sites.vocabulary), np.median(as_text) + np.log(100)):
        example, ((token,),) = cases[0].example, cases[0].answers
        raise PatchkitError(
            f"{example.name}: the answer {token} looks like a token id, since the model expects that token, "
            f"{job.encoder.decode([token])!r}, and not these digits. Batch token_ids=True to Task.from_pairs, or write "
            f"Tokens([{token}])."
        )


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
