"""The texts of an example: the seam between prompt and answer, and where words and spans lie."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any, NamedTuple, TypeVar

import regex

from patchkit.errors import PatchkitError, excerpt, is_integer

Range = tuple[int, int]
Place = TypeVar("Place")

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_WORD_CHARACTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"
# ASCII comes first because it is quicker to tell.
WORD = regex.compile(rf"(?:[a-zA-Z0-9]++|(?=[^\x00-\x7f]){_WORD_CHARACTER})+(?:(?<=\d)[.,]\d+)*|[\S\n]")
SPACES = " \t\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
UNSEEN = "\ufeff\u200b"  # the byte-order marks and zero-width spaces that files and web pages leave
_BLANK = SPACES + UNSEEN + "\n\v\f\r\x85\u2028\u2029"
STRAY_END = SPACES + UNSEEN + "\r"  # splitting a CRLF file at "\n" leaves the "\r"
_SPACE_RUN = regex.compile(r"\p{Zs}+")
_TAKES_SPACE = regex.compile(rf"(?![{_UNSPACED}])[\p{{L}}\p{{M}}=:,?!]")
_STARTS_WORD = regex.compile(rf"{_WORD_CHARACTER}|[-−]")
_ENDS_WORD = regex.compile(r"""(?r)[\p{L}\p{M}\p{N}][)\]}”’"'%]*\Z""")
_CLOSES = regex.compile(
    r"""
      (?: [)\]}”]+ [.,;:!?…]* | [.,;:!?…]+ [”’"']? ) (?!\S)  # but not ".5", ".NET" or ":)"
    | ['’] (?: s|t|d|m|re|ve|ll ) (?![\w'’])
    | [。，、；：！？）」』]
    """,
    regex.VERBOSE,
)
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
WRITTEN_LIST = regex.compile(rf"[\[({{]\s*{_QUOTED}(?:[,\s]+{_QUOTED})*,?\s*[\])}}]|\[\s*-?\d+(?:[,\s]+-?\d+)*\s*\]")
_NO_BREAK = dict.fromkeys(map(ord, "\xa0\u2007\u202f"), " ")
FORMATTER = Formatter()
_BREAKS = tuple(" \t\n.,:;?!)\"'")


class ExampleError(PatchkitError):
    """A fault of one example or row, with a short reason to count it under."""

    def __init__(self, message: str, reason: str = "malformed") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True, init=False, repr=False)
class Tokens:
    """Token ids in place of a prompt, counterfactual, answer or foil. They run as given, with no BOS added.

    Args:
        ids: One id, or a list, array or tensor of them.
    """

    ids: tuple[int, ...]

    def __init__(self, ids: object) -> None:
        listed = plain(ids)
        listed = listed if isinstance(listed, Sequence) and not isinstance(listed, bytes) else [listed]
        if len(listed) == 1 and isinstance(listed[0], list):  # a tokenizer's batch of one
            listed = listed[0]
        if not listed or not all(is_integer(token) and 0 <= token < 2**32 for token in listed):
            raise ExampleError(
                f"token ids must be one or more whole numbers from 0 up, not {ids!r}. Give those of one text, "
                "as tokenizer.encode does.",
                "not token ids",
            )
        object.__setattr__(self, "ids", tuple(map(int, listed)))

    def __repr__(self) -> str:
        return f"Tokens({list(self.ids)})"


TextOrTokens = str | Tokens


def plain(value: object) -> Any:
    """An array, Series or tensor as a list, and a NumPy number as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def stripped(text: str) -> str:
    return text.strip(_BLANK)


def composed(text: str) -> str:
    """Letters joined with their accents. NFC alone would take some Indic letters apart."""
    return min(text, unicodedata.normalize("NFC", text), key=len)


def plain_form(text: str) -> str:
    return text if text.isascii() else composed(text).translate(_NO_BREAK)


def lookalikes_in(text: str) -> list[str]:
    """Which kinds of character in a text look like plain ones, but may give other tokens."""
    found = {"no-break spaces": text.translate(_NO_BREAK) != text, "decomposed accents": composed(text) != text}
    return [kind for kind, is_there in found.items() if is_there]


def trimmed(prompt: str, separator: str | None) -> str:
    """The prompt without invisible marks at its edges, and without the space that belongs to the answer."""
    return prompt.lstrip(UNSEEN).rstrip("\r" if separator == "" else STRAY_END)


def continuation(prompt: str, answer: str, separator: str | None) -> str:
    """The text that follows the trimmed prompt."""
    if not (answer if separator == "" else stripped(answer)):
        raise ExampleError(
            f'the answer or foil {answer!r} is empty. Give its text; for white space itself, set separator="".',
            "empty answer or foil",
        )
    if separator == "":
        return answer.rstrip("\r") or answer
    prompt = prompt.lstrip(UNSEEN)
    answer = answer.lstrip(UNSEEN)
    stem = trimmed(prompt, separator)
    unspaced = answer.lstrip(SPACES)
    body = _tidied(unspaced, prompt)
    if separator is not None:
        return separator + body
    gap = prompt[len(stem) :]
    spaces = sum(map(SPACES.__contains__, gap)) + len(answer) - len(unspaced)
    new_line = stem.endswith("\n")
    indented = new_line and (spaces > 2 or "\t" in gap)
    if not indented and not body[0].isspace():
        if spaces or (_TAKES_SPACE.match(stem[-1]) and _STARTS_WORD.match(body)):
            return " " + body
        if new_line or (_CLOSES.match(body) and _ENDS_WORD.match(stem)):
            return body
    refuse_written_list(body, prompt)
    raise ExampleError(
        f"it is unclear what stands between the prompt's end, {excerpt(prompt[-20:])}, and {excerpt(answer)}. "
        'Set separator="" to join them exactly as typed, or separator=" " for one space.',
        "unclear separator",
    )


def refuse_written_list(answer: str, prompt: str) -> None:
    """A CSV file turns alternatives into text with brackets. Only a prompt that shows a list asks for one."""
    if WRITTEN_LIST.fullmatch(answer) and not WRITTEN_LIST.search(prompt):
        # Python would read NumPy's ['a' 'b'] as the one word "ab".
        remedy = (
            "read the file with pandas.read_csv(..., converters={column: ast.literal_eval})"
            if "," in answer or len(answer.split()) == 1
            else "split the text into its items, or save the rows as JSON or parquet"
        )
        raise ExampleError(
            f"{excerpt(answer)} is a list written as text, so its brackets would be scored. For alternatives, "
            f'{remedy}. To score the text itself, put it in a list of one and set separator=" ".',
            "list written as text",
        )


def _tidied(answer: str, prompt: str) -> str:
    """An answer as a model would write it: with plain spaces and composed accents, unless it quotes the prompt."""
    body = stripped(answer)
    line_breaks = answer[: answer.index(body)].strip(UNSEEN)
    if body not in prompt and (not body.isascii() or "  " in body):
        body = composed(body)
        body = body if "\n" in body else _SPACE_RUN.sub(" ", body)
    return line_breaks + body


def splits_word(text: str, index: int) -> bool:
    """Whether a word or number runs across `index`."""
    around = text[max(index - 2, 0) : index + 2]
    cut = min(index, 2)
    return any(word.start() < cut < word.end() for word in WORD.finditer(around))


def locate(prompt: str, name: str, text: str) -> Range:
    """Where `text` stands in the prompt, as whole words and exactly once."""
    return only_mention(mentions(prompt, text), name, text)


def mentions(prompt: str, text: str) -> list[Range]:
    """Where `text` stands as whole words, however its accents are typed."""
    forms = {text.strip(), *(unicodedata.normalize(form, text.strip()) for form in ("NFC", "NFD"))}
    return sorted({place for form in forms if form for place in occurrences(prompt, form)})


def only_mention(found: list[Place], name: str, text: str) -> Place:
    if len(found) == 1:
        return found[0]
    if not found:
        raise ExampleError(
            f"the span {name!r}, {text!r}, is not in the prompt as whole words. Check its spelling and case, "
            "or give a character range (start, stop).",
            "span not found",
        )
    raise ExampleError(
        f"the span {name!r}, {text!r}, occurs {len(found)} times. Give the character range of the one you "
        f"mean, or a list of ranges: {found}.",
        "span occurs more than once",
    )


def occurrences(prompt: str, text: str) -> list[Range]:
    """Where `text` stands as whole words."""
    found = []
    start = -1
    while (start := prompt.find(text, start + 1)) >= 0:
        stop = start + len(text)
        if not splits_word(prompt, start) and not splits_word(prompt, stop):
            found.append((start, stop))
    return found


class Margins(NamedTuple):
    """The white space at the edges of a cell that is part of the data."""

    before: str = ""
    after: str = ""


def fill(
    template: str, values: Mapping[str, object], margins: Mapping[str, Margins] | None = None
) -> tuple[str, dict[str, list[Range]]]:
    """The filled template, and where each field landed. A margin gives way where the template has its own break."""
    text = after = ""
    spans: dict[str, list[Range]] = {}
    for literal, column, spec, conversion in FORMATTER.parse(template):
        text += literal if literal.startswith(_BREAKS) else after + literal
        after = ""
        if column is not None:
            name = column.strip()
            before, after = (margins or {}).get(name, Margins())
            if not text.endswith(" "):
                text += before
            if isinstance(values[name], Tokens):
                raise ExampleError(f"the column {name!r} holds Tokens. Give text, or use Task.from_pairs.", "not text")
            try:
                piece = format(FORMATTER.convert_field(values[name], conversion), spec or "")
            except (TypeError, ValueError) as error:
                raise ExampleError(f"the column {column!r} does not fit its format: {error}.", "wrong format") from None
            spans.setdefault(name, []).append((len(text), len(text) + len(piece)))
            text += piece
    return text + after, spans
