"""One prompt with its answer, its counterfactual and its spans, or the reason why a row gives none."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from torch import Tensor

from patchkit.errors import PatchkitError, check_choice, excerpt, is_integer
from patchkit.tasks.chat import (
    HOW_TO_CHAT,
    Chat,
    MessageRange,
    Messages,
    checked_messages,
    is_chat,
    refuse_written_chat,
)
from patchkit.tasks.counterparts import changed_words
from patchkit.tasks.text import (
    UNSEEN,
    ExampleError,
    Range,
    TextOrTokens,
    Tokens,
    continuation,
    locate,
    plain,
    plain_form,
    stripped,
    trimmed,
)

Answer = TextOrTokens | int | Sequence[TextOrTokens | int]
PromptOrChat = TextOrTokens | Messages
SpanPart = str | Range | tuple[int, int, int]
Span = SpanPart | Sequence[SpanPart]
MetaValue = str | int | float | bool | None

EMPTY_ROW = "empty row"
_ROWS_LISTED = 5


@dataclass(frozen=True)
class Example:
    """A prompt and its answer. `Tokens` may stand for any of the texts.

    Attributes:
        prompt: The text that the model reads, or a chat: a list of messages such as
            `{"role": "user", "content": "Hello"}`, which the tokenizer's chat template writes out.
        answer: What should follow, or a list of alternatives whose probabilities add. It may be left out wherever
            nothing reads one.
        counterfactual: A like prompt with another answer, for token replacement.
        foil: The counterfactual's answer, or a list of alternatives. It is the same under every corruption.
        spans: Names for parts of the prompt: whole words, a character range `(start, stop)`, or a list of
            either. `"key"` is what decides the answer; by default, the words in which prompt and
            counterfactual differ. In a prompt of `Tokens`, a range counts tokens. In a chat of several messages
            it is `(message, start, stop)`.
        separator: `""` or `" "`, to say what joins prompt and answer where that is ambiguous.
        meta: Columns to group by, such as `{"number": "plural"}`. Each value is kept as text, a number, a truth
            value or `None`. Examples that differ only in these are equal.
    """

    prompt: PromptOrChat
    answer: Answer | None = None
    _: KW_ONLY
    counterfactual: PromptOrChat | None = None
    foil: Answer | None = None
    spans: Mapping[str, Span] | None = field(default=None, hash=False)
    separator: str | None = None
    meta: Mapping[str, object] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_separator(self.separator)
        object.__setattr__(self, "prompt", self._checked("An example's prompt", self.prompt))
        try:
            self._check()
        except ExampleError as error:
            quoted = excerpt(str(self.text if isinstance(self.text, Chat) else self.prompt))
            name = quoted[1:-1] if isinstance(self.prompt, Tokens) else quoted
            raise ExampleError(f"Example {name}: {error}", error.reason) from None

    def __hash__(self) -> int:
        return hash(self.text)

    def _check(self) -> None:
        object.__setattr__(self, "meta", _plain_meta(self.meta))
        for role, given in ("answer", self.answer), ("foil", self.foil):
            if isinstance(given, Tensor):
                raise ExampleError(f"the {role} is a tensor. Write Tokens(ids) for token ids, or give text.")
            object.__setattr__(self, role, plain(given))
        if self.answer is None and self.foil is not None:
            raise ExampleError("it has a foil but no answer. Give the answer too, or neither.", "empty answer or foil")
        if self.counterfactual is not None:
            object.__setattr__(self, "counterfactual", self._checked("the counterfactual", self.counterfactual))
        sides = self.text, self.counterfactual_text
        if any(isinstance(side, Chat) for side in sides) and any(isinstance(side, str) for side in sides):
            raise ExampleError(
                "one of prompt and counterfactual is a chat, and the other would run without the chat template. Give "
                "both as messages; or, if that is meant, give the text as Tokens.",
                "chat paired with text",
            )
        if self.text == self.counterfactual_text:
            raise same_as_prompt()
        if shared := set(self.answers).intersection(self.foils):
            raise both_answer_and_foil(min(shared, key=str))
        _ = self.declared  # which refuses a span that is not there

    def _checked(self, what: str, prompt: object) -> PromptOrChat:
        if isinstance(prompt, str) and self.separator != "":
            refuse_written_chat(what, prompt)
        if isinstance(prompt, Tokens) or (isinstance(prompt, str) and stripped(prompt)):
            return prompt
        if is_chat(prompt):
            return checked_messages(what, prompt)
        remedy = "Fill it in, or leave the example out."
        if isinstance(plain(prompt), list | dict):
            remedy = f"{HOW_TO_CHAT} For token ids, write Tokens(ids), or token_ids=True in from_pairs."
        raise ExampleError(f"{what} must be text that is not empty, not {prompt!r}. {remedy}", "not text")

    @cached_property
    def text(self) -> TextOrTokens | Chat:
        return self._trimmed(self.prompt)

    @cached_property
    def counterfactual_text(self) -> TextOrTokens | Chat | None:
        return None if self.counterfactual is None else self._trimmed(self.counterfactual)

    @cached_property
    def answers(self) -> list[TextOrTokens]:
        return [] if self.answer is None else self._continuations("answer", self.answer)

    @cached_property
    def foils(self) -> list[TextOrTokens]:
        return [] if self.foil is None else self._continuations("foil", self.foil)

    @cached_property
    def declared(self) -> dict[str, list[Any]]:
        """The ranges of the declared spans. Words in a prompt of `Tokens` stay words until it is decoded."""
        spans = {} if self.spans is None else self.spans
        if not isinstance(spans, Mapping) or not all(isinstance(name, str) for name in spans):
            raise ExampleError(f'spans must be a dict such as {{"subject": "Rome"}}, not {spans!r}.')
        return {name: [self._range(name, part) for part in span_parts(span)] for name, span in spans.items()}

    @property
    def ranges(self) -> dict[str, list[Range]]:
        """The declared spans, and the key where two texts give it."""
        return with_key(self.declared, self.text, self.counterfactual_text)

    def _trimmed(self, prompt: PromptOrChat) -> TextOrTokens | Chat:
        if isinstance(prompt, str):
            return trimmed(prompt, self.separator)
        return prompt if isinstance(prompt, Tokens) else Chat(prompt)

    def _continuations(self, role: str, given: Any) -> list[TextOrTokens]:
        options = given if isinstance(given, list | tuple | range) else [given]
        if not options or not all(isinstance(option, TextOrTokens) or is_integer(option) for option in options):
            raise ExampleError(
                f"the {role} must be text, a whole number, Tokens or a list of them, not {given!r}.", "not text"
            )
        return list(dict.fromkeys(map(self._continuation, options)))

    def _continuation(self, option: TextOrTokens | int) -> TextOrTokens:
        if isinstance(option, Tokens):
            return option
        if not isinstance(self.prompt, str):  # the seam waits for a tokenizer
            return str(option)
        return continuation(self.prompt, str(option), self.separator)

    def _range(self, name: str, part: object) -> Range | MessageRange | str:
        prompt = self.prompt
        if not isinstance(prompt, TextOrTokens):
            return Chat(prompt).find(name, part)
        if isinstance(part, str):
            return locate(self.text, name, part) if isinstance(self.text, str) else part
        size = len(prompt if isinstance(prompt, str) else prompt.ids)
        unit = "character" if isinstance(prompt, str) else "token"
        if not (is_range(part) and 0 <= part[0] < part[1] <= size):
            raise ExampleError(
                f"the span {name!r}, {part!r}, must be text or a {unit} range (start, stop) within the "
                f"prompt's {size} {unit}s.",
                "span not found",
            )
        start, stop = map(int, part)
        if isinstance(prompt, Tokens):
            return start, stop
        if not prompt[start:stop].strip(" "):
            raise ExampleError(
                f"the span {name!r}, {part!r}, holds only spaces. A range counts characters, not tokens; "
                "or give the span's words.",
                "span covers no token",
            )
        lead = len(prompt) - len(prompt.lstrip(UNSEEN))  # invisible characters, which are trimmed
        return max(start - lead, 0), stop - lead


def with_key(spans: dict[str, list[Range]], prompt: object, counterfactual: object) -> dict[str, list[Range]]:
    """Unless the key is declared, it is the words in which two texts differ."""
    if "key" in spans or not (isinstance(prompt, str) and isinstance(counterfactual, str)):
        return spans
    key = changed_words(prompt, counterfactual)
    return {**spans, "key": key} if key else spans


def check_separator(separator: object) -> None:
    check_choice("separator", separator, (None, "", " "))


def same_as_prompt() -> ExampleError:
    return ExampleError(
        "the counterfactual equals the prompt. Change what decides the answer.", "counterfactual equals prompt"
    )


def both_answer_and_foil(shared: object) -> ExampleError:
    return ExampleError(
        f"{shared!r} is both answer and foil. The foil is the counterfactual's answer; choose a counterfactual "
        "with another one.",
        "answer equals foil",
    )


def is_range(value: object) -> TypeGuard[Range]:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(is_integer, value))


def span_parts(span: object) -> Sequence[object]:
    span = plain(span)
    return span if isinstance(span, list | tuple) and not all(map(is_integer, span)) else [span]


def _plain_meta(meta: object) -> dict[str, MetaValue]:
    if meta is None:
        return {}
    if not isinstance(meta, Mapping) or not all(isinstance(column, str) for column in meta):
        raise ExampleError(f'meta must be a dict with names as keys, such as {{"number": "plural"}}, not {meta!r}.')
    values = {str(column): plain_value(value) for column, value in meta.items()}
    # Texts that print alike are one group.
    return {column: plain_form(value) if isinstance(value, str) else value for column, value in values.items()}


def plain_value(value: Any) -> MetaValue:
    if value is None or type(value) in (str, int, bool):
        return value
    if not isinstance(value, np.datetime64 | np.timedelta64):  # which would become counts of nanoseconds
        value = plain(value)
    if isinstance(value, float):
        return None if np.isnan(value) else float(value)
    if value is None or type(value) in (int, bool):
        return value
    text = str(value)
    return None if text in ("<NA>", "NaT") and not isinstance(value, str) else text


class Invalid(NamedTuple):
    """What stands in a task in place of a bad row, so that the others keep their numbers."""

    reason: str
    message: str


def screen(rows: Sequence[object], *, skip: bool) -> dict[int, str]:
    """The reason for each invalid row. They are refused together, unless they may be skipped and others remain."""
    invalid = {index: row for index, row in enumerate(rows) if isinstance(row, Invalid)}
    faults = {index: row for index, row in invalid.items() if row.reason != EMPTY_ROW}
    if len(invalid) == len(rows):
        raise PatchkitError(_report(faults or invalid, len(rows)))
    if faults and not skip:
        raise PatchkitError(f"{_report(faults, len(rows))}\nMend them, or drop and count them with skip_invalid=True.")
    return {index: row.reason for index, row in invalid.items()}


def _report(faults: dict[int, Invalid], total: int) -> str:
    if total == 1:
        return faults[0].message
    by_reason: dict[str, list[int]] = {}
    for index, fault in faults.items():
        by_reason.setdefault(fault.reason, []).append(index)
    lines = [f"{len(faults):,} of {total:,} rows cannot be used. Rows count from 0."]
    for reason, indices in by_reason.items():
        first = ", ".join(map(str, indices[:_ROWS_LISTED]))
        more = ", …" if len(indices) > _ROWS_LISTED else ""
        lines.append(f"- {reason}: {len(indices):,} ({'rows' if indices[1:] else 'row'} {first}{more})")
        lines.append(f"  {faults[indices[0]].message}")
    return "\n".join(lines)
