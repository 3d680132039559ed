"""The `only_correct` filter: whether greedy decoding gives the answer and stops there."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from patchkit.engine.inputs import Inputs, clean_inputs
from patchkit.engine.readouts import Answers, Scores
from patchkit.engine.runner import Runner
from patchkit.engine.runs import Runs, chunks
from patchkit.tasks.encoding import Encoded, Encoder, Ids
from patchkit.tasks.text import splits_word


def wrong_answers(
    runner: Runner, encoder: Encoder, examples: Sequence[Encoded], advance: Callable[[int], object]
) -> dict[int, str]:
    """What the model says instead, for each example that it gets wrong."""
    said = _greedy(runner, examples, advance)
    # "36." may end a sentence or begin 36.5, which only one more token tells.
    undecided = [
        replace(example, answers=(said[example.index],))
        for example in examples
        if _is_correct(encoder, example, said[example.index])
        and not _is_correct(
            encoder, example, said[example.index], then="0" * _ends_in_mark(encoder, said[example.index])
        )
    ]
    said |= _greedy(runner, undecided, lambda _: None)
    return {e.index: encoder.decode(said[e.index]) for e in examples if not _is_correct(encoder, e, said[e.index])}


def _ends_in_mark(encoder: Encoder, tokens: Ids) -> bool:
    return encoder.decode(tokens).endswith((".", ","))


def _is_correct(encoder: Encoder, example: Encoded, said: Ids, then: str = "") -> bool:
    answer = next((answer for answer in example.answers if said[: len(answer)] == answer), None)
    return answer is not None and not splits_word(encoder.decode(said) + then, len(encoder.decode(answer)))


def _greedy(runner: Runner, examples: Sequence[Encoded], advance: Callable[[int], object]) -> dict[int, Ids]:
    """Greedy tokens for as long as they follow an answer, and one more. One teacher-forced run gives them."""
    said: dict[int, Ids] = {}
    longer = [replace(e, answers=tuple((*answer, 0) for answer in e.answers), foils=()) for e in examples]
    longer.sort(key=lambda example: example.length)

    def decode(chunk: list[Inputs]) -> None:
        runs = Runs(runner, chunk)
        scores = Scores(runner, Answers(runs.examples), runs.run_example, runs.hidden.values)
        for example, first in zip(runs.examples, scores.first, strict=True):
            options = zip(example.answers, example.steps, strict=True)
            contexts = {option[:size]: step for option, steps in options for size, step in enumerate(steps)}
            tokens: Ids = ()
            while tokens in contexts:
                tokens += (int(scores.greedy[first + contexts[tokens]]),)
            said[example.index] = tokens
        advance(len(chunk))

    def work() -> None:
        pending = (clean_inputs(runner.model, example) for example in longer if example.index not in said)
        for chunk in chunks(runner, pending, None, (), len(longer)):
            decode(chunk)

    runner.budget.retry(work)
    return said
