"""Calling the user's judges, and checking what they return."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from patchkit.errors import PatchkitError, excerpt
from patchkit.naming import describe
from patchkit.runtime.lockstep import from_first
from patchkit.tasks.encoding import Encoded
from patchkit.text_score import TextScore

if TYPE_CHECKING:
    from pandas import DataFrame

Judged = tuple[int, str]  # an example's index in the task, and a text
Scores = dict[Judged, float]


class JudgeError(PatchkitError):
    """A judge failed. `texts` is the table of all that had been written, with the scores that were known."""

    texts: "DataFrame"


class Judge:
    """Scores each distinct text of an example once, so equal texts have equal scores even if it is random."""

    def __init__(self, metric: TextScore, examples: Mapping[int, Encoded]) -> None:
        self._metric = metric
        self._examples = examples
        self.scores = Scores()

    def score(self, texts: Iterable[Judged]) -> None:
        new = [judged for judged in dict.fromkeys(texts) if judged not in self.scores]
        if self._metric.batched and len(new) > 1:
            with suppress(JudgeError):  # one by one, it shows which text is the cause
                self._score(new)
        for judged in new:
            if judged not in self.scores:
                self._score([judged])

    def _score(self, batch: Sequence[Judged]) -> None:
        """All ranks of a sharded model call the judge, since it may use the model. What the first's says counts."""
        scores = Scores()
        own_failure = None
        try:
            self._call(batch, scores)
        except JudgeError as error:
            own_failure = error
        scores, failure = from_first((scores, own_failure))
        self.scores |= scores
        if failure:
            raise own_failure or failure

    def _call(self, batch: Sequence[Judged], scores: Scores) -> None:
        texts = [text for _, text in batch]
        examples = [self._examples[index].example for index, _ in batch]
        judge = self._metric.judge
        try:
            returned = judge(texts, examples) if self._metric.batched else [judge(texts[0], examples[0])]
            values = [*returned] if isinstance(returned, Iterable) and not isinstance(returned, str | dict) else None
        except Exception as error:
            raise self._error(batch[0], f"fails with {type(error).__name__}: {error}", "Mend it") from error
        if values is None or len(values) != len(batch):
            raise self._error(batch[0], f"returned {_shown(returned)}", "With batched=True, return one score for each")

        numbers = [*map(_as_number, values)]
        scores |= {judged: own for judged, own in zip(batch, numbers, strict=True) if math.isfinite(own)}
        for judged, value in zip(batch, values, strict=True):
            if judged not in scores:
                raise self._error(judged, f"returned {_shown(value)}", "Return a finite number or a truth value")

    def _error(self, judged: Judged, problem: str, remedy: str) -> JudgeError:
        index, text = judged
        return JudgeError(
            f"{self._examples[index].name}: on the text {excerpt(text, 200)}, the judge {describe(self._metric.judge)} "
            f"{problem}. {remedy}. What was written is in this error's .texts, and with checkpoint= it is not "
            "written again."
        )


def _as_number(value: object) -> float:
    """NaN for what is none."""
    with suppress(AttributeError, ValueError, RuntimeError):
        value = value.item()  # type: ignore[attr-defined]
    return float(value) if isinstance(value, Real | np.bool_) else math.nan


def _shown(value: object) -> str:
    return excerpt(repr(value))[1:-1]
