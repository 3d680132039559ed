"""One prompt with its answer, its counterfactual and its named spans."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from patchkit.errors import PatchkitError, check_choice, excerpt, is_integer
from patchkit.tasks import text
from patchkit.tasks.text import Range

Answer = str | int | Sequence[str | int]
Span = str | Range | Sequence[str | Range]


@dataclass(frozen=True)
class Example:
    """A prompt and its answer.

    Attributes:
        prompt: The text that the model reads.
        answer: What should follow, or a list of alternatives whose probabilities add.
        counterfactual: A like prompt with another answer, for token replacement.
        foil: The counterfactual's answer, or a list of alternatives. It is the same under every corruption.
        spans: Names for parts of the prompt: whole words, a character range `(start, stop)`, or a list of
            either. `"key"` is what decides the answer; by default, the words in which prompt and
            counterfactual differ.
        separator: `""` or `" "`, to say what joins prompt and answer where that is ambiguous.
    """

    prompt: str
    answer: Answer
    _: KW_ONLY
    counterfactual: str | None = None
    foil: Answer | None = None
    spans: Mapping[str, Span] | None = field(default=None, hash=False)
    separator: str | None = None

    def __post_init__(self) -> None:
        _check_text("An example's prompt", self.prompt)
        with naming(f"Example {excerpt(self.prompt)}"):
            if self.counterfactual is not None:
                _check_text("the counterfactual", self.counterfactual)
            check_choice("separator", self.separator, (None, "", " "))
            if self.text == self.counterfactual_text:
                raise PatchkitError("the counterfactual equals the prompt. Change what decides the answer.")
            if shared := set(self.answers) & set(self.foils):
                raise PatchkitError(
                    f"{min(shared)!r} is both answer and foil. The foil is the counterfactual's answer; "
                    "choose a counterfactual with another one."
                )
            self._declared_ranges()

    @property
    def text(self) -> str:
        return text.trimmed(self.prompt, self.separator)

    @property
    def counterfactual_text(self) -> str | None:
        return None if self.counterfactual is None else text.trimmed(self.counterfactual, self.separator)

    @property
    def answers(self) -> list[str]:
        return self._continuations("answer", self.answer)

    @property
    def foils(self) -> list[str]:
        return [] if self.foil is None else self._continuations("foil", self.foil)

    @property
    def ranges(self) -> dict[str, list[Range]]:
        ranges = self._declared_ranges()
        other = self.counterfactual_text
        if "key" not in ranges and other is not None and (key := text.differing_words(self.text, other)):
            ranges["key"] = key
        return ranges

    def _continuations(self, role: str, given: Any) -> list[str]:
        options = list(given) if isinstance(given, list | tuple | range) else [given]
        if not options or not all(isinstance(option, str) or is_integer(option) for option in options):
            raise PatchkitError(f"the {role} must be text, a whole number or a list of them, not {given!r}.")
        return list(dict.fromkeys(text.continuation(self.prompt, str(o), self.separator) for o in options))

    def _declared_ranges(self) -> dict[str, list[Range]]:
        spans = {} if self.spans is None else self.spans
        if not isinstance(spans, Mapping) or not all(isinstance(name, str) for name in spans):
            raise PatchkitError(f'spans must be a dict such as {{"subject": "Rome"}}, not {spans!r}.')
        return {name: [self._range(name, part) for part in _parts(span)] for name, span in spans.items()}

    def _range(self, name: str, part: Any) -> Range:
        if isinstance(part, str):
            return text.locate(self.text, name, part)
        if _is_range(part) and 0 <= part[0] < part[1] <= len(self.prompt):
            if not self.prompt[part[0] : part[1]].strip(" "):
                raise PatchkitError(
                    f"the span {name!r}, {part!r}, holds only spaces. A range counts characters, not tokens; "
                    "or give the span's words."
                )
            lead = text.hidden_lead(self.prompt)
            return max(int(part[0]) - lead, 0), int(part[1]) - lead
        raise PatchkitError(
            f"the span {name!r}, {part!r}, must be text or a character range (start, stop) within the "
            f"prompt's {len(self.prompt)} characters."
        )


def _check_text(what: str, value: object) -> None:
    if not (isinstance(value, str) and text.stripped(value)):
        chat = "Format chat messages with tokenizer.apply_chat_template(..., tokenize=False)."
        remedy = chat if isinstance(value, list | dict) else "Fill it in, or leave the example out."
        raise PatchkitError(f"{what} must be text that is not empty, not {value!r}. {remedy}")


def _is_range(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(is_integer, value))


def _parts(span: Any) -> Sequence[Any]:
    return span if isinstance(span, list | tuple) and span and not _is_range(span) else [span]


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put the example's or row's name in front of a refusal."""
    try:
        yield
    except PatchkitError as error:
        raise PatchkitError(f"{subject}: {error}") from None
