"""From an example to its tokens, or to the reason why it cannot be scored."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Sequence
from itertools import islice
from operator import itemgetter
from typing import TypeVar

from patchkit.planning.ragged import Ids
from patchkit.tasks.chat import Chat
from patchkit.tasks.counterparts import changed_tokens, refuse_unseen_difference, shifted_tokens
from patchkit.tasks.encoding import Alternatives, Encoded, name_of
from patchkit.tasks.example import Example, Invalid, both_answer_and_foil, same_as_prompt, with_key
from patchkit.tasks.text import (
    ExampleError,
    Range,
    TextOrTokens,
    Tokens,
    continuation,
    locate,
    lookalikes_in,
    plain_form,
    stripped,
    trimmed,
)
from patchkit.tasks.tokenizing import Encoder

T = TypeVar("T")
# Work that pauses to name the texts that it is about to tokenize.
Search = Generator[list[str], None, T]
TaskRow = Example | Encoded | Invalid

_BATCH = 128  # searches whose texts are tokenized at once


def together(searches: Iterable[Search[T]], encoder: Encoder | None) -> list[T]:
    """Run searches in step, tokenizing at once all that they ask for, and return what each found."""
    found: dict[int, T] = {}
    waiting = enumerate(searches)
    while running := dict(islice(waiting, _BATCH)):
        while running:
            texts = []
            for number, search in list(running.items()):
                try:
                    texts += next(search)
                except StopIteration as finished:
                    found[number] = finished.value
                    del running[number]
            if encoder is not None:
                encoder.prepare(texts)
        if encoder is not None:
            encoder.make_room()
    return [found[number] for number in range(len(found))]


def resolve_all(rows: Sequence[TaskRow], encoder: Encoder) -> list[Encoded | Invalid]:
    searches = (attempt(row, index, encoder) for index, row in enumerate(rows) if isinstance(row, Example))
    resolved = iter(together(searches, encoder))
    return [next(resolved) if isinstance(row, Example) else row for row in rows]


def attempt(example: Example, index: int, encoder: Encoder) -> Search[Encoded | Invalid]:
    """The example as tokens, or why it cannot be scored."""
    try:
        return (yield from _encoded(example, index, encoder))
    except ExampleError as error:
        return Invalid(error.reason, f"{name_of(index, example, encoder.speller)}: {error}")


def _encoded(example: Example, index: int, encoder: Encoder) -> Search[Encoded]:
    own = _written(example.text, encoder)
    other = None if example.counterfactual_text is None else _written(example.counterfactual_text, encoder)
    text = _shown(own, encoder)
    answers = _following(example, text, example.answers, encoder)
    foils = _following(example, text, example.foils, encoder)
    wholes = [text + ending for ending in ("", *answers, *foils) if isinstance(ending, str)]
    yield [*wholes, other] if isinstance(other, str) else wholes

    has_chat = isinstance(example.text, Chat) or isinstance(example.counterfactual_text, Chat)
    encoder = encoder.for_chats if has_chat else encoder
    right, merged_answers = _tails(text, answers, encoder)
    wrong, merged_foils = _tails(text, foils, encoder)
    right, wrong = _scored(right, wrong, encoder)
    tokens = _ids(own, encoder)
    counterfactual = None if other is None else _ids(other, encoder)
    lookalikes = _lookalikes([side for side in (own, other) if isinstance(side, str)], encoder)
    spans = _spans(example, text, other, encoder)
    has_ids = isinstance(own, Tokens) or isinstance(other, Tokens)
    if (has_ids or has_chat) and counterfactual == tokens:
        raise same_as_prompt()
    if has_ids and counterfactual and (key := changed_tokens(tokens, counterfactual)):
        spans.setdefault("key", key)
    return Encoded(
        index=index,
        example=example,
        prompt=_as_typed(example.prompt, text),
        counterfactual_prompt=None if other is None else _as_typed(example.counterfactual, _shown(other, encoder)),
        tokens=tokens,
        counterfactual=counterfactual,
        answers=right,
        foils=wrong,
        spans=spans,
        shifted=shifted_tokens(tokens, counterfactual or (), encoder.speller),
        merged=merged_answers + merged_foils,
        lookalikes=lookalikes,
        speller=encoder.speller,
    )


def overlaps(example: Encoded) -> bool:
    """Whether an answer's tokens begin a foil's, or the reverse."""
    return bool(_extends(example.answers, example.foils) or _extends(example.foils, example.answers))


def _written(prompt: TextOrTokens | Chat, encoder: Encoder) -> TextOrTokens:
    return encoder.template.text(prompt) if isinstance(prompt, Chat) else prompt


def _shown(prompt: TextOrTokens, encoder: Encoder) -> str:
    return prompt if isinstance(prompt, str) else encoder.decode(prompt.ids)


def _as_typed(prompt: object, text: str) -> str:
    return prompt if isinstance(prompt, str) else text


def _following(example: Example, text: str, options: list[TextOrTokens], encoder: Encoder) -> list[TextOrTokens]:
    """Answers or foils, as what follows the prompt's text. `Example` has seen to that where the prompt is text."""
    if isinstance(example.text, Chat):
        return encoder.template.continuations(example.text, options, example.separator)
    return _after_tokens(text, options, example.separator) if isinstance(example.text, Tokens) else options


def _lookalikes(texts: list[str], encoder: Encoder) -> tuple[str, ...]:
    """Those that change the tokens of either prompt. Some tokenizers read them as the plain characters."""
    affected = [text for text in texts if encoder.tokens(text) != encoder.tokens(plain_form(text))]
    if not affected:
        return ()
    if len(texts) == 2:
        refuse_unseen_difference(*texts)
    return tuple(lookalikes_in(" ".join(affected)))


def _ids(text: TextOrTokens, encoder: Encoder) -> Ids:
    return encoder.tokens(text) if isinstance(text, str) else text.ids


def _after_tokens(prompt: str, options: list[TextOrTokens], separator: str | None) -> list[TextOrTokens]:
    """Join text to a decoded prompt. A space at its end cannot move to the answer, since its ids are fixed."""
    if all(isinstance(option, Tokens) for option in options):
        return options
    if separator != "" and (not stripped(prompt) or not trimmed(prompt, separator).endswith(prompt[-1])):
        raise ExampleError(
            "the prompt's tokens end in white space or in no text, so it is unclear how the answer follows. Give "
            'the answer as Tokens, or set separator="" to join it exactly as typed.',
            "unclear separator",
        )
    return [continuation(prompt, option, separator) if isinstance(option, str) else option for option in options]


def _scored(right: Alternatives, wrong: Alternatives, encoder: Encoder) -> tuple[Alternatives, Alternatives]:
    """The answers and foils that count."""
    if shared := set(right).intersection(wrong):
        raise both_answer_and_foil(encoder.decode(min(shared)))
    if len(right) > 1 or len(wrong) > 1:
        return _shortest(right, wrong, encoder), _shortest(wrong, right, encoder)
    return right, wrong


def _tails(prompt: str, options: list[TextOrTokens], encoder: Encoder) -> tuple[Alternatives, int]:
    """The tokens that each option adds, and how many are left out because they merge with the prompt."""
    tails = [encoder.tail(prompt, option) if isinstance(option, str) else option.ids for option in options]
    if options and not any(tails):
        raise ExampleError(
            f"{options[0]!r} merges with the prompt's last token: the prompt ends in "
            f"{encoder.pieces(encoder.tokens(prompt)[-3:])}, but with it in "
            f"{encoder.pieces(encoder.tokens(f'{prompt}{options[0]}')[-3:])}. Move the end of the prompt "
            "into the answer, so that the two meet between tokens.",
            "merges with the prompt",
        )
    return tuple(dict.fromkeys(filter(None, tails))), tails.count(None)


def _shortest(options: Alternatives, others: Alternatives, encoder: Encoder) -> Alternatives:
    """An alternative that another one begins adds nothing, since the shorter one's probability includes it."""
    included = _extends(options, options)
    nested = included and _extends(included, _extends(others, options))
    if nested:
        raise ExampleError(
            f"the tokens {encoder.pieces(nested[0])} begin with both an answer and a foil, so it is unclear which "
            "they count for. End the alternatives with what follows them, such as a full stop.",
            "nested answers and foils",
        )
    return tuple(option for option in options if option not in included)


def _extends(options: Sequence[Ids], prefixes: Sequence[Ids]) -> list[Ids]:
    """The options that go on from one of the prefixes."""
    known = set(prefixes)
    return [option for option in options if option[1:] and any(option[:n] in known for n in range(1, len(option)))]


def _spans(example: Example, text: str, other: TextOrTokens | None, encoder: Encoder) -> dict[str, Ids]:
    prompt = example.text
    if not isinstance(prompt, Tokens):
        ranges = example.ranges
        if isinstance(prompt, Chat):
            ranges = with_key(encoder.template.ranges(prompt, example.declared), text, other)
        offsets = encoder.offsets(text)
        return {name: _covered(name, parts, offsets) for name, parts in ranges.items()}
    ids = prompt.ids
    spans = {}
    for name, parts in example.declared.items():
        found: set[int] = set()
        for part in parts:
            found.update(_word_tokens(name, part, ids, text, encoder) if isinstance(part, str) else range(*part))
        spans[name] = tuple(sorted(found))
    return spans


def _word_tokens(name: str, words: str, ids: Ids, decoded: str, encoder: Encoder) -> Ids:
    """Where words stand in a prompt of ids. Only the tokenizer's own split of its text has offsets."""
    if encoder.tokens(decoded)[-len(ids) :] != ids:
        raise ExampleError(
            f"the span {name!r}, {words!r}, cannot be placed, since the tokenizer splits the prompt's text into "
            "other tokens. Give a range of tokens (start, stop).",
            "span not found",
        )
    return _covered(name, [locate(decoded, name, words)], encoder.offsets(decoded)[-len(ids) :])


def _covered(name: str, ranges: list[Range], offsets: list[Range]) -> Ids:
    found: set[int] = set()
    for start, stop in ranges:
        first = bisect_right(offsets, start, key=itemgetter(1))
        found.update(range(first, bisect_left(offsets, (stop,))))
    if not found:
        raise ExampleError(
            f"the span {name!r} covers no token. Give a range that holds more than spaces.", "span covers no token"
        )
    return tuple(sorted(found))
