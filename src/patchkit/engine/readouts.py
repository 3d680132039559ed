"""From the unembedding's input to what a metric reads, computing only what it asks for."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.engine.arrays import Index, beside, take
from patchkit.engine.runner import Runner
from patchkit.errors import PatchkitError
from patchkit.tasks.encoding import Encoded

_PADDING, _ANSWER, _FOIL = 0, 1, 2


class Answers:
    """The answers and foils of a chunk's examples as padded [example, alternative, step] arrays."""

    def __init__(self, examples: Sequence[Encoded]) -> None:
        self.examples = examples
        options = [example.answers + example.foils for example in examples]
        shape = len(examples), max(map(len, options)), max(len(o) for row in options for o in row)
        self.token, self.context = np.zeros((2, *shape), dtype=int)
        self.used = np.zeros(shape, dtype=bool)
        self.role = np.full(shape[:2], _PADDING)
        for e, example in enumerate(examples):
            for a, option in enumerate(options[e]):
                self.role[e, a] = _ANSWER if a < len(example.answers) else _FOIL
                self.token[e, a], self.used[e, a, : len(option)] = option[0], True
                self.token[e, a, : len(option)] = option
                self.context[e, a, : len(option)] = example.steps[a]
        self.contexts = np.array([len(example.contexts) for example in examples])
        self.emitting = np.array([example.emitting for example in examples])
        self.has_foil = (self.role == _FOIL).any(1)


class Scores:
    """The model's verdict on a batch of runs, each of one example."""

    def __init__(
        self, runner: Runner, answers: Answers, example: Index, hidden: Float[Tensor, "run context width"]
    ) -> None:
        self.runner, self.answers, self.example, self.hidden = runner, answers, example, hidden
        counts = answers.contexts[example]
        self.first = np.cumsum(counts) - counts  # each run's first row of `logits`
        self._reads = np.flatnonzero(np.arange(hidden.shape[1]) < counts[:, None])
        self.unembedded: list[Tensor] = []  # whatever logits have been computed, a row per read

    def _unembed(self, tokens: Index | None = None) -> Float[Tensor, "read token"]:
        self.unembedded.append(self.runner.unembed(take(self.hidden.flatten(0, 1), self._reads), tokens))
        return self.unembedded[-1]

    def by_context(self, values: Float[Tensor, " read"]) -> Float[Tensor, "run context"]:
        spread = values.new_zeros(self.hidden.shape[:2].numel()).index_copy(0, beside(values, self._reads), values)
        return spread.view(self.hidden.shape[:2]).to(self.hidden.device)

    @property
    def read_vocabulary(self) -> bool:
        return "logits" in vars(self)

    @cached_property
    def logits(self) -> Float[Tensor, "read vocabulary"]:
        return self._unembed()

    @cached_property
    def _steps(self) -> Int[np.ndarray, "run alternative step"]:
        return self.first[:, None, None] + self.answers.context[self.example]

    @cached_property
    def logprobs(self) -> Float[Tensor, "run answer_or_foil"]:
        logits, answers = self.logits, self.answers
        steps = logits.log_softmax(-1)[beside(logits, self._steps), beside(logits, answers.token[self.example])]
        return self._by_role(steps.where(beside(logits, answers.used[self.example]), 0).sum(-1))

    @cached_property
    def logit_diff(self) -> Float[Tensor, " run"]:
        if self.runner.shortcuts.unembedding and len(self._reads) == len(self.example):
            # One softmax normalizes answer and foil, and cancels.
            tokens, column = np.unique(self.answers.token[self.example, :, 0], return_inverse=True)
            logits = self._unembed(tokens)
            sides = self._by_role(logits.gather(1, beside(logits, column.reshape(len(logits), -1))))
        else:
            sides = self.logprobs
        return sides[:, 0] - sides[:, 1]

    def _by_role(self, options: Float[Tensor, "run alternative"]) -> Float[Tensor, "run answer_or_foil"]:
        role = beside(options, self.answers.role[self.example])
        return torch.stack([options.where(role == r, -torch.inf).logsumexp(-1) for r in (_ANSWER, _FOIL)], dim=1)

    @cached_property
    def greedy(self) -> Int[np.ndarray, " read"]:
        return self.logits.argmax(-1).cpu().numpy()

    @property
    def correct(self) -> Bool[np.ndarray, " run"]:
        """Whether greedy decoding begins with an answer."""
        answers = self.answers
        hits = (self.greedy[self._steps] == answers.token[self.example]) | ~answers.used[self.example]
        return (hits.all(-1) & (answers.role[self.example] == _ANSWER)).any(-1)


class RowReadout:
    """Some runs of a `Scores`, as a metric sees them. Each value is a copy, so a metric cannot spoil them."""

    def __init__(self, scores: Scores, runs: Index) -> None:
        self._scores, self.runs = scores, runs
        self._example = scores.example[runs]

    @cached_property
    def logprob(self) -> Float[Tensor, " run"]:
        return take(self._scores.logprobs[:, 0], self.runs)

    @cached_property
    def foil_logprob(self) -> Float[Tensor, " run"]:
        self._need_foil()
        return take(self._scores.logprobs[:, 1], self.runs)

    @cached_property
    def logit_diff(self) -> Float[Tensor, " run"]:
        self._need_foil()
        return take(self._scores.logit_diff, self.runs)

    @cached_property
    def logits(self) -> Float[Tensor, "run position vocabulary"]:
        emitting = self._scores.answers.emitting[self._example]
        self._need(
            emitting > 0,
            "the metric reads logits, but the answer's alternatives differ before their last token, so no "
            "one set of positions emits them. Keep one alternative, or use a metric that reads logprob.",
        )
        return take(self._scores.logits, self._scores.first[self.runs, None] + np.arange(emitting[0]))

    def _need_foil(self) -> None:
        self._need(
            self._scores.answers.has_foil[self._example],
            "the metric needs a foil, and this example has none. Add foil= (in a template, a row that differs "
            "only in key and answer), or use Probability or KLDivergence.",
        )

    def _need(self, present: Bool[np.ndarray, " run"], problem: str) -> None:
        if not present.all():
            raise PatchkitError(f"{self._scores.answers.examples[self._example[present.argmin()]].name}: {problem}")
