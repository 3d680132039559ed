"""Rules about text: the seam between prompt and answer, words, and where a span lies."""

import unicodedata
from difflib import SequenceMatcher

import regex

from patchkit.errors import PatchkitError, excerpt

Range = tuple[int, int]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_WORD_CHARACTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"
_WORD = regex.compile(rf"{_WORD_CHARACTER}+(?:(?<=\d)[.,]\d+)*|\S")
_TRAILING_SPACE = regex.compile(r"(?r)[\p{Zs}\t]*\Z")
_LEADING_SPACE = regex.compile(r"[\p{Zs}\t]*")
_UNSEEN = "\ufeff\u200b"  # the byte-order marks and zero-width spaces that files and web pages leave
_EDGES = regex.compile(rf"\A[\s{_UNSEEN}]+|[\s{_UNSEEN}]+\Z")
_SPACES = regex.compile(r"\p{Zs}+")
_TAKES_SPACE = regex.compile(rf"(?![{_UNSPACED}])[\p{{L}}\p{{M}}=:,?!]")
_STARTS_WORD = regex.compile(rf"{_WORD_CHARACTER}|[-−]")


def stripped(text: str) -> str:
    return _EDGES.sub("", text)


def hidden_lead(prompt: str) -> int:
    """How many invisible characters stand before the prompt."""
    return len(prompt) - len(prompt.lstrip(_UNSEEN))


def trimmed(prompt: str, separator: str | None) -> str:
    """The prompt without an invisible lead, and without the space that belongs to the answer."""
    prompt = prompt[hidden_lead(prompt) :]
    return prompt if separator == "" else prompt[: _TRAILING_SPACE.search(prompt).start()]


def continuation(prompt: str, answer: str, separator: str | None) -> str:
    """The text that follows the trimmed prompt."""
    if not (answer if separator == "" else stripped(answer)):
        raise PatchkitError(
            f'the answer or foil {answer!r} is empty. Give its text; for white space itself, set separator="".'
        )
    if separator == "":
        return answer
    prompt, answer = prompt[hidden_lead(prompt) :], answer[hidden_lead(answer) :]
    stem, body = trimmed(prompt, separator), _tidied(answer[_LEADING_SPACE.match(answer).end() :], prompt)
    if separator is not None:
        return separator + body
    spaces = len(prompt) - len(stem) + _LEADING_SPACE.match(answer).end()
    new_line = stem.endswith(("\n", "\r"))
    indented = new_line and (spaces > 2 or "\t" in prompt[len(stem) :])
    if not indented and not body[0].isspace():
        if spaces or (_TAKES_SPACE.match(stem[-1]) and _STARTS_WORD.match(body)):
            return " " + body
        if new_line:
            return body
    raise PatchkitError(
        f"it is unclear what stands between the prompt's end, {excerpt(prompt[-20:])}, and {excerpt(answer)}. "
        'Set separator="" to join them exactly as typed, or separator=" " for one space.'
    )


def _tidied(answer: str, prompt: str) -> str:
    """An answer as a model would write it: with plain spaces and composed accents, unless it quotes the prompt."""
    body = stripped(answer)
    line_breaks = answer[: answer.index(body)].strip(_UNSEEN)
    if body not in prompt:
        body = min(body, unicodedata.normalize("NFC", body), key=len)
        body = body if "\n" in body else _SPACES.sub(" ", body)
    return line_breaks + body


def splits_word(text: str, index: int) -> bool:
    """Whether a word or number runs across `index`."""
    around = text[max(index - 2, 0) : index + 2]
    cut = min(index, 2)
    return any(word.start() < cut < word.end() for word in _WORD.finditer(around))


def locate(prompt: str, name: str, text: str) -> Range:
    """Where `text` stands in the prompt, as whole words and exactly once."""
    forms = {text.strip(), *(unicodedata.normalize(form, text.strip()) for form in ("NFC", "NFD"))}
    found = sorted({place for form in forms if form for place in occurrences(prompt, form)})
    if len(found) == 1:
        return found[0]
    if not found:
        raise PatchkitError(
            f"the span {name!r}, {text!r}, is not in the prompt as whole words. Check its spelling and case, "
            "or give a character range (start, stop)."
        )
    raise PatchkitError(
        f"the span {name!r}, {text!r}, occurs {len(found)} times. Give the character range of the one you "
        f"mean, or a list of ranges: {found}."
    )


def occurrences(prompt: str, text: str) -> list[Range]:
    matches = regex.finditer(regex.escape(text), prompt, overlapped=True)
    return [m.span() for m in matches if not splits_word(prompt, m.start()) and not splits_word(prompt, m.end())]


def matched_words(prompt: str, counterfactual: str) -> dict[Range, Range | None]:
    """Each word of the prompt, and where it stands in the counterfactual if it is unchanged."""
    ours, theirs = list(_WORD.finditer(prompt)), list(_WORD.finditer(counterfactual))
    if len(ours) == len(theirs):
        match = {index: index for index, word in enumerate(ours) if word[0] == theirs[index][0]}
    else:
        matcher = SequenceMatcher(None, [word[0] for word in ours], [word[0] for word in theirs], autojunk=False)
        match = {a + step: b + step for a, b, size in matcher.get_matching_blocks() for step in range(size)}
    return {word.span(): theirs[match[index]].span() if index in match else None for index, word in enumerate(ours)}


def differing_words(prompt: str, counterfactual: str) -> list[Range]:
    return [word for word, other in matched_words(prompt, counterfactual).items() if other is None]
