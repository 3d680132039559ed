"""From a run's outputs to what a metric reads, computing only what it asks for."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.errors import PatchkitError
from patchkit.planning.answers import ANSWER, ANY_OTHER, FOIL, UNREAD
from patchkit.planning.ragged import Index, Ragged, evenly, groups
from patchkit.runtime.chunk import Chunk
from patchkit.runtime.device import Indices, take, upload
from patchkit.runtime.forward import Outputs

AnswerAndFoil = Float[Tensor, "run answer_or_foil"]


class Reader:
    """Reads the unpatched runs of one chunk, and after them any `stand_ins`, one for each sample."""

    def __init__(self, chunk: Chunk, stand_ins: Outputs | None = None) -> None:
        self.chunk = chunk
        self.answers = answers = chunk.answers
        self.outputs = chunk.outputs
        self.run_example = chunk.tree.run_example
        if stand_ins is not None:
            self.outputs = torch.cat([self.outputs, stand_ins])
            self.run_example = np.append(self.run_example, chunk.clean_run)
        self.reads = Ragged(answers.reads[self.run_example])
        self.first_tokens, column = np.unique(answers.token[..., 0], return_inverse=True)
        self.column = column.reshape(answers.side.shape)  # of each option's first token among those
        self.indices = Indices([answers.side, answers.token, answers.read, self.first_tokens, self.column])
        self.has_answer = np.array([bool(case.example.answers) for case in chunk.cases])
        self.has_foil = (answers.side == FOIL).any(1)

    def tiles(self, example: Index, *, whole_vocabulary: bool) -> Iterator[Index]:
        """Runs whose answers are of one length, few enough for their logits to fit the budget."""
        engine = self.chunk.engine
        answers = self.answers
        for _, runs in groups(answers.emitting[example]):
            reads = answers.reads[example[runs]]
            narrow = not whole_vocabulary and self.can_narrow(reads)
            columns = len(self.first_tokens) if narrow else engine.sites.vocabulary
            yield from evenly(runs, engine.budget.logits // int(4 * columns * reads.mean()))

    def can_narrow(self, reads: Index) -> bool:
        """With one read, one softmax normalizes answer and foil, and cancels in their difference."""
        return self.chunk.engine.unembeds_tokens and bool((reads == 1).all())

    def unpatched(self, runs: Index) -> "Scores":
        return Scores(self, self.run_example[runs], take(self.outputs, self.reads.items(runs)[1]))


class Scores:
    """The model's verdict on some runs, each of one example."""

    def __init__(self, reader: Reader, example: Index, outputs: Outputs) -> None:
        self.reader = reader
        self.example = example
        self.outputs = outputs
        self.reads = Ragged(reader.answers.reads[example])
        self._indices = Indices([example, self.reads.starts])

    @cached_property
    def logits(self) -> Float[Tensor, "read vocabulary"]:
        return self.reader.chunk.engine.logits(self.outputs)

    def _of_runs(self, table: np.ndarray, device: torch.device) -> Tensor:
        return self.reader.indices(table, device).index_select(0, self._indices(self.example, device))

    @cached_property
    def _steps(
        self,
    ) -> tuple[Int[Tensor, "run option step"], Int[Tensor, "run option step"], Bool[Tensor, "run option step"]]:
        """Each step's row of the logits, its token, and whether it is only padding."""
        answers = self.reader.answers
        device = self.logits.device
        read = self._of_runs(answers.read, device)
        row = self._indices(self.reads.starts, device)[:, None, None] + read.clamp(min=0)
        return row, self._of_runs(answers.token, device), read == UNREAD

    @cached_property
    def _barred(self) -> Bool[Tensor, "read vocabulary"] | None:
        """The tokens that would continue a shorter option into a longer one."""
        answers = self.reader.answers
        run, item = answers.barred.items(self.example)
        if not len(item):
            return None
        places = np.array([self.reads.starts[run] + answers.barred_read[item], answers.barred_token[item]])
        barred = torch.zeros_like(self.logits, dtype=torch.bool)
        barred[tuple(upload(places, barred.device))] = True
        return barred

    @cached_property
    def logprobs(self) -> AnswerAndFoil:
        row, token, is_padding = self._steps
        logprobs = self.logits.log_softmax(-1)
        steps = logprobs[row, token]
        if self._barred is not None:
            steps = steps.where(token != ANY_OTHER, logprobs.masked_fill(self._barred, -torch.inf).logsumexp(-1)[row])
        return self._by_side(steps.masked_fill(is_padding, 0).sum(-1))

    @cached_property
    def logit_diff(self) -> Float[Tensor, " run"]:
        reader = self.reader
        if reader.can_narrow(self.reads.counts):
            logits = reader.chunk.engine.logits(self.outputs, reader.indices(reader.first_tokens, self.outputs.device))
            sides = self._by_side(logits.gather(1, self._of_runs(reader.column, logits.device)))
        else:
            sides = self.logprobs
        return sides[:, 0] - sides[:, 1]

    def _by_side(self, options: Float[Tensor, "run option"]) -> AnswerAndFoil:
        side = self._of_runs(self.reader.answers.side, options.device)
        return torch.stack([options.where(side == own, -torch.inf).logsumexp(-1) for own in (ANSWER, FOIL)], dim=1)

    @cached_property
    def greedy(self) -> Int[Tensor, " read"]:
        return self.logits.max(-1).indices

    @property
    def correct(self) -> Bool[Tensor, " run"]:
        """Whether greedy decoding begins with an answer."""
        row, token, is_padding = self._steps
        hits = (self.greedy[row] == token) | is_padding
        if self._barred is not None:
            hits |= (token == ANY_OTHER) & ~self._barred[row, self.greedy[row]]
        return (hits.all(-1) & (self._of_runs(self.reader.answers.side, hits.device) == ANSWER)).any(-1)

    @property
    def emitted(self) -> Float[Tensor, "run position vocabulary"]:
        """The logits that emit the answer, which must be of one length in all these runs."""
        return take(self.logits, self.reads.starts[:, None] + np.arange(self.reader.answers.emitting[self.example[0]]))


class RunReadout:
    """Some runs as a metric sees them. Each value is a copy, so a metric cannot spoil it for the next."""

    def __init__(self, reader: Reader, example: Index) -> None:
        self._reader = reader
        self._example = example
        self.read: set[str] = set()

    def _value(self, name: str) -> Tensor:
        raise NotImplementedError

    def _get(self, name: str) -> Tensor:
        self.read.add(name)
        if name != "logits":
            self._need(
                self._reader.has_answer,
                f"the metric reads {name}, and this example has no answer. Give one, as in Example(prompt, answer), "
                "or use a metric that needs none, such as KLDivergence.",
            )
        if name in ("foil_logprob", "logit_diff"):
            self._need(
                self._reader.has_foil,
                "the metric needs a foil, and this example has none. Add foil= (in a template, a row that differs "
                "only in key and answer), or use Probability or KLDivergence.",
            )
        if name == "logits":
            self._need(
                self._reader.answers.emitting > 0,
                "the metric reads logits, but the answer's alternatives differ before their last token, so no "
                "one set of positions emits them. Keep one alternative, or use a metric that reads logprob.",
            )
        return self._value(name)

    def _need(self, present: Bool[np.ndarray, " example"], problem: str) -> None:
        if not (here := present[self._example]).all():
            raise PatchkitError(f"{self._reader.chunk.cases[self._example[here.argmin()]].example.name}: {problem}")

    @cached_property
    def logprob(self) -> Float[Tensor, " run"]:
        return self._get("logprob")

    @cached_property
    def foil_logprob(self) -> Float[Tensor, " run"]:
        return self._get("foil_logprob")

    @cached_property
    def logit_diff(self) -> Float[Tensor, " run"]:
        return self._get("logit_diff")

    @cached_property
    def logits(self) -> Float[Tensor, "run position vocabulary"]:
        return self._get("logits")


class PatchedReadout(RunReadout):
    def __init__(self, scores: Scores) -> None:
        super().__init__(scores.reader, scores.example)
        self._scores = scores

    def _value(self, name: str) -> Tensor:
        if name == "logits":
            return self._scores.emitted
        return (self._scores.logit_diff if name == "logit_diff" else _pick(self._scores.logprobs, name)).clone()


class UnpatchedReadout(RunReadout):
    """Of unpatched runs. Their log-probabilities are known; their logits are too large to keep.

    The last row of `logprobs` is of no run, but of a model that knows nothing. Its logits are flat.
    """

    def __init__(
        self,
        reader: Reader,
        logprobs: AnswerAndFoil,
        example: Index,
        runs: Index,
        indices: Indices,
        scale: np.ndarray | None = None,
    ) -> None:
        """`indices` has `runs`, with those of the metric's other arguments."""
        super().__init__(reader, example)
        self._logprobs = logprobs
        self._runs = runs
        self._indices = indices
        self._scale = scale

    def _value(self, name: str) -> Tensor:
        if name == "logits":
            is_flat = self._runs == len(self._logprobs) - 1
            distinct, index = np.unique(np.where(is_flat, self._example, self._runs), return_inverse=True)
            value = take(self._reader.unpatched(distinct).emitted, index)
            if is_flat.any():
                value.masked_fill_(upload(is_flat, value.device)[:, None, None], 0)
        else:
            value = _pick(self._logprobs.index_select(0, self._indices(self._runs, self._logprobs.device)), name)
        if self._scale is None:
            return value
        return value * upload(self._scale, value.device).view(-1, *[1] * (value.ndim - 1))


def _pick(logprobs: AnswerAndFoil, name: str) -> Float[Tensor, " run"]:
    answer, foil = logprobs.unbind(1)
    if name == "logit_diff":
        return answer - foil
    return answer if name == "logprob" else foil
