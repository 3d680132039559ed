"""Tokens read back as words."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from patchkit.tasks.text import splits_word

_MOST_FRAGMENTS = 8  # of bytes, before they are taken to spell no character


class Word(NamedTuple):
    text: str  # without spaces, so that it reads the same at the start of a line
    tokens: range  # with any tokens of spaces before it


class Speller:
    """Ids as text. It holds only a tokenizer's backend, so the tokenizer itself can be freed."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._pieces: dict[int, str] = {}

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token by itself. Some of a character's bytes read as a replacement mark."""
        for token in set(tokens).difference(self._pieces):
            self._pieces[token] = self.within_text([token])
        return [self._pieces[token] for token in tokens]

    def spelled(self, tokens: Sequence[int]) -> list[str]:
        """Each token of a text. Where several share a character, the first shows it and the others a dotted line."""
        return [piece for text, place in self._whole_characters(tokens) for piece in [text, *"⋯" * len(place[1:])]]

    def _whole_characters(self, tokens: Sequence[int]) -> Iterator[tuple[str, range]]:
        """The text of each token, or of the few tokens that share the bytes of a character."""
        start = 0
        for stop, piece in enumerate(self.pieces(tokens), 1):
            text = piece if stop == start + 1 else self.within_text(tokens[start:stop])
            if not text.endswith("\ufffd") or stop == min(len(tokens), start + _MOST_FRAGMENTS):
                yield text, range(start, stop)
                start = stop

    def words(self, tokens: Sequence[int]) -> list[Word]:
        """Every token belongs to one word. A mark or a line break is a word too."""
        words: list[Word] = []
        text = ""
        start = 0
        for piece, place in self._whole_characters(tokens):
            if text.strip(" ") and (piece.startswith(" ") or not splits_word(text + piece, len(text))):
                words.append(Word(text.strip(" "), range(start, place.start)))
                text = ""
                start = place.start
            text += piece
        return [*words, Word(text.strip(" "), range(start, len(tokens)))]

    def within_text(self, tokens: Sequence[int]) -> str:
        # Decoded after another token, because some tokenizers drop a leading space.
        lead, skip = self._lead
        return self.decode([*lead, *tokens])[skip:]

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        encoding = self._backend.encode("a", add_special_tokens=False)
        lead = [token for token, is_typed in zip(encoding.ids, encoding.attention_mask, strict=True) if is_typed]
        return lead, len(self.decode(lead))
