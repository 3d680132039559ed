"""Checkpoints that 0.1.0 and 0.2.0 began: how they are read, and which of their work still holds."""

import re
from ast import literal_eval
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np

from patchkit.ablations import ZeroAblation
from patchkit.errors import is_integer
from patchkit.jobs.identity import Identity
from patchkit.jobs.stage import Decision, Piece
from patchkit.jobs.studies import Job
from patchkit.jobs.variables import CODE, Variables
from patchkit.planning.where import Where
from patchkit.runtime.cases import Case, Text, counterfactual_pairs
from patchkit.runtime.patching import Patching, Use
from patchkit.tasks.counterparts import shared_lead
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.tables import listed
from patchkit.tasks.task import DrawnTask
from patchkit.tasks.tokenizing import ChatFrame, chat_frames
from patchkit.values import OTHER_RUN, Donor, Mean


class SavedSelection(TypedDict):
    dropped: list[tuple[int, str]]
    accuracy: float | None


# 0.1.0 knew no patch but a copy from the other run.
_VERSION_1_DEFAULTS: Identity = {"given patches": "none", "task's align": "False", "patches' values": "none"}
_REFERENCE = "ablations' reference prompts"
_FOLLOW_FROM_TOKENS = "task", "task's invalid rows", "patcher", "draws", _REFERENCE
_MEASURED_ON_EXAMPLES = "model's output", "values of metric"
_FILTERS_REASONS = "wrong answer", "foil beats answer"


def is_released(identity: Identity) -> bool:
    return "patches' onward" not in identity


@dataclass(frozen=True)
class Released:
    """A released manifest, beside the job that resumes it."""

    saved: Identity
    saved_selection: SavedSelection
    job: Job
    current: Identity

    @property
    def is_version_1(self) -> bool:
        """Its files have no header, and so no mark of their sweep."""
        return "precision" not in self.saved

    @property
    def identity(self) -> Identity:
        """As far as it can be compared with today's."""
        saved = _VERSION_1_DEFAULTS | self.saved
        if self.job.runner.engine.arithmetic.quantized:  # what 4-bit layers multiply in went unseen
            saved.pop("model's arithmetic", None)
        if self._is_read_anew:
            saved = {name: own for name, own in saved.items() if name not in _FOLLOW_FROM_TOKENS}
        if self.selection is None:
            saved = {name: own for name, own in saved.items() if not name.startswith(_MEASURED_ON_EXAMPLES)}
        return saved

    @property
    def selection(self) -> SavedSelection | None:
        """None if it must be made again."""
        dropped = dict(self.saved_selection["dropped"])
        by_text = {index: reason for index, reason in dropped.items() if reason not in _FILTERS_REASONS}
        return self.saved_selection if by_text == self.job.runner.dropped and not self._is_read_anew else None

    @property
    def decision(self) -> Decision | None:
        """For a stage without a note. 0.1.0 always kept to the model's arithmetic."""
        return Decision() if self.is_version_1 else None

    def stands(self, failure: str) -> bool:
        """Any exception marked a tier as failed, a user's too. If it was the model's, it is raised again."""
        return not re.match(r"\w+: ", failure)

    def unrecorded(self, variables: Variables) -> set[str]:
        """What shapes the saved work, and may have changed unseen."""
        names = {name for name in variables if not name.endswith(CODE)}
        return names if self.current["weights in buffers"] == "none" else {*names, "weights in buffers"}

    def piece(self, arrays: dict[str, np.ndarray], tier: str | None, cases: Sequence[Case]) -> Piece | None:
        """Those of its examples that mean what they did, as rows of `cases`. 0.1.0 recorded no tier."""
        if self._is_read_anew or self._has_new_method or self._is_ruled_out(tier):
            return None
        if tier is None:  # 0.1.0 kept the signatures as the last of the baselines
            arrays = arrays | {"baselines": arrays["baselines"][:, :-1], "signatures": arrays["baselines"][:, -1]}
        piece = Piece(**arrays)
        # 0.1.0 gave an example's copies one draw of noise.
        outdated = self._outdated if tier else self._outdated | self.job.runner.corrupter.repeats.keys()
        row_of = {case.example.index: row for row, case in enumerate(cases) if case.example.index not in outdated}
        rows = np.array([row_of.get(self._saved_examples.get(row, -1), -1) for row in piece.examples], dtype=int)
        return piece._replace(examples=rows).of_examples(rows >= 0)

    def _is_ruled_out(self, tier: str | None) -> bool:
        """More models are now known to be unfit for a tier, such as those that round by the batch."""
        allowed = [own.name for own in self.job.runner.tiers]
        return tier is not None and self.job.request.engine != "plain" and tier not in allowed

    @cached_property
    def _saved_examples(self) -> dict[int, int]:
        """For each of its rows, the index in the task."""
        dropped = dict(self.saved_selection["dropped"])
        indices = (example.index for example in self.job.runner.encoded.examples)
        return dict(enumerate(index for index in indices if index not in dropped))

    @cached_property
    def _is_read_anew(self) -> bool:
        """Whether the task has other tokens or spans than it had. One digest covers all examples."""
        saved = self.saved
        current = self.current
        if saved["task"] != current["task"]:
            if _row_count(saved) != _row_count(current):
                return False
            if isinstance(self.job.request.task, DrawnTask):  # which rows are paired depends on whose words have moved
                return True
            examples = list(self.job.runner.encoded.examples)
        elif saved.get(_REFERENCE, current[_REFERENCE]) != current[_REFERENCE]:
            examples = [example for own in self.job.runner.patching.ablation_prompts.values() for example in own]
        else:
            return False
        frames = chat_frames(self.job.runner.encoder.tokenizer)
        return any(_may_be_read_anew(example, frames) for example in examples)

    @cached_property
    def _has_new_method(self) -> bool:
        """4-bit layers rounded unchecked, a feature's mean was that of the mean, and zeros left edges only rounding."""
        job = self.job
        arithmetic = job.runner.engine.arithmetic
        if arithmetic.quantized and self.saved.get("model's arithmetic") != arithmetic.name:
            return True
        if any(isinstance(use.source, Mean) and use.source.features for use in job.runner.patching.uses):
            return True
        has_zeros = any(isinstance(part, ZeroAblation) for part in job.request.corruptions.values())
        return has_zeros and ("graph" in job.study.info or job.request.method == "integrated")

    @cached_property
    def _outdated(self) -> set[int]:
        return {*self._continued_otherwise(), *self._paired_otherwise()}

    def _continued_otherwise(self) -> Iterator[int]:
        """A patch, or its keys=, went into the continuation exactly if it covered the last prompt token."""
        patching = self.job.runner.patching
        for use in patching.uses:
            for text in patching.texts(with_corrupted=use.is_in_corrupted_run):
                if patching.continues(text.example) and (
                    any(text.covers_last(where) != text.goes_onward(where) for where in use.wheres_and_keys)
                    or any(_takes_other_tokens(use, text, at, patching) for at in use.wheres)
                ):
                    yield text.example.index

    def _paired_otherwise(self) -> Iterator[int]:
        job = self.job
        patching = job.runner.patching
        named = {at for use in patching.uses for where in use.wheres_and_keys for at in where.in_prompt}
        has_spans = any(not is_integer(at) and at not in ("last", "all") for at in named)
        if patching.reads_counterfactuals and (has_spans or job.request.task.align):
            yield from (example.index for example in patching.examples if _may_have_moved_words(example))


def _row_count(identity: Identity) -> int:
    return int(str(identity["task"]).split()[0]) + len(literal_eval(str(identity.get("task's invalid rows", "[]"))))


def _takes_other_tokens(use: Use, text: Text, where: Where, patching: Patching) -> bool:
    """The continuation took a donor's continuation, and the other run's only where the two last tokens paired."""
    example = text.example
    if not text.goes_onward(where):
        return False
    if use.source == OTHER_RUN and patching.reads_counterfactuals and not example.lines_up:
        last_tokens = len(example.tokens) - 1, len(example.counterfactual or ()) - 1
        return last_tokens not in counterfactual_pairs(example, where)
    return isinstance(use.source, Donor) or (isinstance(use.source, Mean) and len(example.tokens) == 1)


def _may_have_moved_words(example: Encoded) -> bool:
    """Words were matched by another rule, which agrees with today's where one stretch of them is replaced."""
    if example.shifted or example.counterfactual is None:
        return bool(example.shifted)
    ours, theirs = map(example.speller.words, (example.tokens, example.counterfactual))
    if [word.tokens for word in ours] == [word.tokens for word in theirs]:
        return False
    here, there = ([word.text for word in words] for words in (ours, theirs))
    for _ in "the start", "the end":
        shared = shared_lead(here, there)
        here = here[shared:][::-1]
        there = there[shared:][::-1]
    return example.has_equal_lengths or not set(here).isdisjoint(there)


def _may_be_read_anew(example: Encoded, frames: Sequence[ChatFrame]) -> bool:
    """Spaces around a cell were dropped, a chat's text got a BOS, and the default key follows the matched words."""
    own = example.example
    texts = [text for text in (own.prompt, *listed(own.answer), *listed(own.foil)) if isinstance(text, str)]
    is_chat = any(frame.frames(example.prompt) for frame in frames)
    return is_chat or any(text != text.strip() for text in texts) or _may_have_moved_words(example)
