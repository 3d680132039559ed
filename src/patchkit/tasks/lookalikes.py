"""Characters that look like plain ones but give other tokens: no-break spaces and decomposed accents."""

from patchkit.tasks.invalid import ExampleError
from patchkit.tasks.matching import shared_words
from patchkit.tasks.text import WORD, composed

_NO_BREAK = dict.fromkeys(map(ord, "\xa0\u2007\u202f"), " ")


def plain_form(text: str) -> str:
    return text if text.isascii() else composed(text).translate(_NO_BREAK)


def lookalikes_in(text: str) -> list[str]:
    """The kinds of them that a text holds, in words."""
    found = {"no-break spaces": text.translate(_NO_BREAK) != text, "decomposed accents": composed(text) != text}
    return [kind for kind, is_there in found.items() if is_there]


def refuse_unseen_difference(prompt: str, counterfactual: str) -> None:
    """Refuse two prompts in which an unchanged word, or a space beside one, is typed in two ways."""
    ours, theirs = (list(WORD.finditer(text)) for text in (prompt, counterfactual))
    for here, there in shared_words([composed(word[0]) for word in ours], [composed(word[0]) for word in theirs]):
        our_parts = _with_neighbours(prompt, *ours[here].span())
        their_parts = _with_neighbours(counterfactual, *theirs[there].span())
        for old, new in zip(our_parts, their_parts, strict=True):
            if old != new and plain_form(old) == plain_form(new):
                kinds = " and ".join(lookalikes_in(old + new))
                raise ExampleError(
                    f"prompt and counterfactual differ unseen, by {kinds}: {''.join(our_parts)!a} against "
                    f"{''.join(their_parts)!a}. Type them alike, as unicodedata.normalize('NFKC', text) does. If "
                    "the difference is meant, give both as Tokens.",
                    f"differs by {kinds}",
                )


def _with_neighbours(text: str, start: int, stop: int) -> tuple[str, str, str]:
    return text[max(start - 1, 0) : start], text[start:stop], text[stop : stop + 1]
