"""Which examples a sweep keeps, by what the model says to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from patchkit.errors import PatchkitError
from patchkit.planning.answers import answer_tree
from patchkit.planning.ragged import Ids
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download
from patchkit.runtime.readouts import Reader, Scores
from patchkit.runtime.runner import Advance, Runner
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.task import DrawnTask
from patchkit.tasks.text import splits_word
from patchkit.tasks.tokenizing import Encoder

_TRIED_FOR_IDS = 6


@dataclass(frozen=True)
class Selection:
    dropped: dict[int, str]  # by index in the task, each with its reason
    accuracy: float | None = None  # of the task's filter, if it has one

    def kept(self, runner: Runner) -> list[Case]:
        return [case for case in runner.cases if case.example.index not in self.dropped]


def select(runner: Runner) -> Selection:
    """By `only_correct`: whether greedy decoding gives the answer and stops, or the answer beats the foil."""
    if runner.engine.user_code:  # the audit would run every example on the plain engine anyway
        runner = runner.with_engine(runner.engine.reference)
    ranks = runner.ranks
    with ranks.together():
        _check_answers_are_text(runner)
    if not runner.task.only_correct:
        return Selection(runner.dropped)
    examples = runner.patching.examples
    if lacking := [example for example in examples if not example.answers]:
        raise PatchkitError(
            f"{lacking[0].name} has no answer, so only_correct={runner.task.only_correct!r} has nothing to check. Give "
            "one, as in Example(prompt, answer), or leave only_correct out."
        )
    share = ranks.share(examples)
    over_foil = runner.task.only_correct == "over_foil"
    with runner.progress("Filtering", len(share)) as advance, ranks.together():
        own = (_beaten_answers if over_foil else _wrong_answers)(runner, share, advance)
    wrong = {index: said for found in ranks.gather(own) for index, said in found.items()}
    if len(wrong) == len(examples):
        first = examples[0]
        verb = "prefers" if over_foil else "continues with"
        remedy = "" if over_foil or not first.foils else ', or those whose answer beats the foil with "over_foil"'
        raise PatchkitError(
            f"No example is left: the model's accuracy is 0% on {len(examples)}. {first.name} expects "
            f"{runner.encoder.decode(first.answers[0])!r}, but the model {verb} {wrong[first.index]!r}. Use a stronger "
            f"model or an easier task, or keep all examples with only_correct=False{remedy}."
        )
    reason = "foil beats answer" if over_foil else "wrong answer"
    return Selection(runner.dropped | dict.fromkeys(wrong, reason), accuracy=1 - len(wrong) / len(examples))


def _check_answers_are_text(runner: Runner) -> None:
    """Published files often hold token ids in their answer columns, which would be scored as digits."""
    if isinstance(runner.task, DrawnTask):
        return
    vocabulary = runner.engine.sites.vocabulary
    cases = []
    for example in runner.patching.examples[:_TRIED_FOR_IDS]:
        answer = example.example.answer
        text = str(answer).strip() if isinstance(answer, str | int | np.integer) else ""
        if not (text.isdecimal() and int(text) < vocabulary and int(text) != example.answers[0][0]):
            return
        cases.append(Case(example, answers=((int(text),),), foils=example.answers))
    as_id, as_text = np.concatenate(_read_clean_runs(runner, cases, lambda scores: scores.logprobs)).T
    # Far likelier than chance, and than the digits.
    if np.median(as_id) > max(np.log(100 / vocabulary), np.median(as_text) + np.log(100)):
        token = cases[0].answers[0][0]
        raise PatchkitError(
            f"{cases[0].example.name}: the answer {token} looks like a token id, since the model expects that token, "
            f"{runner.encoder.decode([token])!r}, and not these digits. Pass token_ids=True to Task.from_pairs, or "
            f"write Tokens([{token}])."
        )


def _read_clean_runs(
    runner: Runner, cases: Sequence[Case], read: Callable[[Scores], Tensor], advance: Advance = int
) -> list[np.ndarray]:
    """For each case, its rows of what `read` gives for the clean runs: one row for each run, or for each read."""

    def rows(chunk: Chunk) -> list[np.ndarray]:
        reader = Reader(chunk)
        found: dict[int, np.ndarray] = {}
        tiles = list(reader.tiles(np.arange(len(chunk.cases)), whole_vocabulary=True))
        for runs, values in zip(tiles, download([read(reader.unpatched(runs)) for runs in tiles]), strict=True):
            counts = np.ones_like(runs) if len(values) == len(runs) else chunk.answers.reads[runs]
            found.update(zip(runs.tolist(), np.split(values, np.cumsum(counts)[:-1]), strict=True))
        return [found[run] for run in range(len(chunk.cases))]

    return runner.read(cases, Needs(), rows, advance)


def _beaten_answers(runner: Runner, examples: Sequence[Encoded], advance: Advance) -> dict[int, str]:
    """The examples whose answer is no likelier than their foil, each with that foil."""
    if lacking := [example for example in examples if not example.foils]:
        raise PatchkitError(
            f'{lacking[0].name} has no foil, which only_correct="over_foil" compares the answer with. Add foil=, '
            "or use only_correct=True."
        )
    cases = [Case.of(example) for example in examples]
    gaps = _read_clean_runs(runner, cases, lambda scores: scores.logit_diff, advance)
    beaten = (example for example, gap in zip(examples, gaps, strict=True) if gap[0] <= 0)
    return {example.index: runner.encoder.decode(example.foils[0]) for example in beaten}


def _wrong_answers(runner: Runner, examples: Sequence[Encoded], advance: Advance) -> dict[int, str]:
    """What the model says instead, for each example that it gets wrong."""
    encoder = runner.encoder
    said = _greedy(runner, {example: (*example.answers, *longer_foils(example)) for example in examples}, advance)
    # "36." may end a sentence or begin 36.5, which only one more token tells.
    undecided = {
        example: (tokens,)
        for example, tokens in said.items()
        if _is_correct(encoder, example, tokens)
        and encoder.decode(tokens).endswith((".", ","))
        and not _is_correct(encoder, example, tokens, then="0")
    }
    said |= _greedy(runner, undecided, int)
    return {own.index: encoder.decode(tokens) for own, tokens in said.items() if not _is_correct(encoder, own, tokens)}


def longer_foils(example: Encoded) -> Iterator[Ids]:
    return (foil for foil in example.foils if any(foil[: len(answer)] == answer for answer in example.answers))


def _is_correct(encoder: Encoder, example: Encoded, said: Ids, then: str = "") -> bool:
    answer = next((answer for answer in example.answers if said[: len(answer)] == answer), None)
    if answer is None or any(said[: len(foil)] == foil for foil in longer_foils(example)):
        return False
    return not splits_word(encoder.decode(said) + then, len(encoder.decode(answer)))


def _greedy(runner: Runner, paths: Mapping[Encoded, Sequence[Ids]], advance: Advance) -> dict[Encoded, Ids]:
    """Greedy tokens for as long as they follow one of the example's paths, and one more. One run gives them."""
    cases = [Case(example, tuple((*path, 0) for path in own), ()) for example, own in paths.items()]
    said = {}
    for case, greedy in zip(cases, _read_clean_runs(runner, cases, lambda scores: scores.greedy, advance), strict=True):
        prefixes = (option[:size] for option in case.answers for size in range(len(option)))
        reads = answer_tree(case.answers, (), runner.engine.tier.forks).step_reads
        following = dict(zip(prefixes, greedy[reads].astype(int).tolist(), strict=True))
        tokens: Ids = ()
        while tokens in following:
            tokens += (following[tokens],)
        said[case.example] = tokens
    return said
