"""From text to tokens and back."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

from patchkit.errors import PatchkitError, excerpt
from patchkit.models.loading import Tokenizer
from patchkit.planning.ragged import Ids
from patchkit.tasks.chat import ChatOptions
from patchkit.tasks.chat_template import ChatTemplate
from patchkit.tasks.text import ExampleError, Range, splits_word

_MOST_FRAGMENTS = 8  # of bytes, before they are taken to spell no character
_CONTENT = "\ue000"  # a private character, which no template writes
_REMEMBERED_CHARACTERS = 1_000_000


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
        pieces = ["⋯"] * len(tokens)
        for text, place in self._whole_characters(tokens):
            pieces[place.start] = text
        return pieces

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


class ChatFrame(NamedTuple):
    """What a template writes before the first message, and after the user's."""

    opening: str
    closing: str

    def frames(self, text: str) -> bool:
        return text.startswith(self.opening) and self.closing in text


def chat_frames(tokenizer: Tokenizer) -> list[ChatFrame]:
    """Those of chats that open with the user, and with a system message."""
    frames = []
    for roles in ["user"], ["system", "user"]:
        # A template is a program of its own, and many refuse a system message. A base model may have none.
        with suppress(Exception):
            messages = [{"role": role, "content": _CONTENT} for role in roles]
            opening, *_, closing = tokenizer.apply_chat_template(messages, tokenize=False).split(_CONTENT)
            frames.append(ChatFrame(opening.rstrip(), closing.strip()))
    return [frame for frame in frames if frame.opening]


class Encoder:
    """A tokenizer, used the one way that patchkit tokenizes."""

    def __init__(self, tokenizer: Tokenizer, chat: ChatOptions | None = None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise PatchkitError(
                f"tokenizer= needs a fast transformers tokenizer, for its character offsets, not a "
                f"{type(tokenizer).__name__}. Load one with AutoTokenizer.from_pretrained(name)."
            )
        self.tokenizer = tokenizer
        self.speller = Speller(tokenizer.backend_tokenizer)
        self.pieces = self.speller.pieces
        self.decode = self.speller.decode
        self._chat = chat or {}
        self._adds_tokens = True
        self._known: dict[str, tuple[Ids, Any, int]] = {}  # the ids, their encoding, and where in it they start
        self._characters = 0

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._chat)

    @cached_property
    def for_chats(self) -> "Encoder":
        """One that adds no BOS, as `apply_chat_template` adds none. The two share the texts that they know."""
        bare = copy(self)
        bare.template = self.template
        bare._adds_tokens = False
        return bare

    def state(self) -> object:
        """Equal for as long as the tokenizer is unchanged. The vocabulary is sampled, as it is slow to read whole."""
        backend = self.tokenizer.backend_tokenizer
        size = backend.get_vocab_size(with_added_tokens=False)
        try:
            steps = repr((backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder))
        except Exception:  # a step written in Python cannot be read, so it may always have changed
            return object()
        return (
            backend,
            backend.encode_special_tokens,
            repr(backend.get_added_tokens_decoder()),
            steps,
            repr(self.tokenizer.chat_template),
            size,
            [backend.id_to_token(token) for token in range(0, size, size // 64 + 1)],
        )

    def tokens(self, text: str) -> Ids:
        if text not in self._known:
            self.prepare([text])
        ids, encoding, start = self._known[text]
        if not ids:
            raise ExampleError(f"the tokenizer gives no tokens for {excerpt(text)}. Check tokenizer=.", "no tokens")
        return ids if self._adds_tokens else ids[encoding.sequence_ids.index(0) - start :]

    def offsets(self, text: str) -> list[Range]:
        """The characters of each token."""
        count = len(self.tokens(text))
        ids, encoding, start = self._known[text]
        stop = start + len(ids)
        return encoding.offsets[stop - count : stop]

    def prepare(self, texts: Iterable[str]) -> None:
        """Tokenize many texts in one call, which is several times faster."""
        texts = [text for text in dict.fromkeys(texts) if text not in self._known]
        if not texts:
            return
        backend = self.tokenizer.backend_tokenizer
        padding = backend.padding
        truncation = backend.truncation
        try:
            backend.no_padding()
            backend.no_truncation()
            encodings = backend.encode_batch(texts)
        finally:
            if padding:
                backend.enable_padding(**padding)
            if truncation:
                backend.enable_truncation(**truncation)
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            start, stop = self._own_tokens(text, ids, encoding.sequence_ids)
            self._known[text] = tuple(ids[start:stop]), encoding, start
        self._characters += sum(map(len, texts))

    def _own_tokens(self, text: str, ids: list[int], sequence: list[int | None]) -> Range:
        """Chat text has a BOS only if it brings one, and an added end-of-text token would stand before the answer."""
        typed = sequence.count(0)
        if not typed:
            return 0, 0
        first = sequence.index(0)
        if first and (ids[first] in ids[:first] or any(frame.frames(text) for frame in self._chat_frames)):
            return first, first + typed
        return 0, first + typed

    @cached_property
    def _chat_frames(self) -> list[ChatFrame]:
        return chat_frames(self.tokenizer)

    def make_room(self) -> None:
        """Forget the texts seen so far, if they have grown many."""
        if self._characters > _REMEMBERED_CHARACTERS:
            self._known.clear()
            self._characters = 0

    def tail(self, prompt: str, continuation: str) -> Ids | None:
        """The tokens that a continuation adds, or None if it changes the prompt's own."""
        own = self.tokens(prompt)
        whole = self.tokens(prompt + continuation)
        return whole[len(own) :] if whole[: len(own)] == own and len(whole) > len(own) else None
