"""Examples as tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool

from patchkit.errors import PatchkitError, excerpt, is_integer
from patchkit.models.loading import Tokenizer
from patchkit.planning.ragged import Ids
from patchkit.tasks.chat import ChatFrame, chat_frames
from patchkit.tasks.counterparts import Counterparts, Pair, changed_tokens
from patchkit.tasks.example import Example
from patchkit.tasks.invalid import ExampleError
from patchkit.tasks.text import Range
from patchkit.tasks.words import Speller

_ENDS = "first", "last", "next"
_REMEMBERED_CHARACTERS = 1_000_000


class Encoder:
    """A tokenizer, used the one way that patchkit tokenizes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise PatchkitError(
                f"tokenizer= needs a fast transformers tokenizer, for its character offsets, not a "
                f"{type(tokenizer).__name__}. Load one with AutoTokenizer.from_pretrained(name)."
            )
        self.tokenizer = tokenizer
        self.speller = Speller(tokenizer.backend_tokenizer)
        self._known: dict[str, tuple[Ids, Any, int]] = {}  # the ids, their encoding, and where in it they start
        self._characters = 0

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
        if not (ids := self._known[text][0]):
            raise ExampleError(f"the tokenizer gives no tokens for {excerpt(text)}. Check tokenizer=.", "no tokens")
        return ids

    def offsets(self, text: str) -> list[Range]:
        """The characters of each token."""
        count = len(self.tokens(text))
        _, encoding, start = self._known[text]
        return encoding.offsets[start : start + count]

    def prepare(self, texts: Iterable[str]) -> None:
        """Tokenize many texts in one call, which is several times faster."""
        if not (texts := [text for text in dict.fromkeys(texts) if text not in self._known]):
            return
        backend = self.tokenizer.backend_tokenizer
        padding, truncation = backend.padding, backend.truncation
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
        if not (typed := sequence.count(0)):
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
            self._known, self._characters = {}, 0

    def tail(self, prompt: str, continuation: str) -> Ids | None:
        """The tokens that a continuation adds, or None if it changes the prompt's own."""
        own, whole = self.tokens(prompt), self.tokens(prompt + continuation)
        return whole[len(own) :] if whole[: len(own)] == own and len(whole) > len(own) else None

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return self.speller.pieces(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.speller.decode(tokens)


def _end_of(span: Sequence[int], end: str, count: int) -> Sequence[int]:
    """A span's first or last token, or the next after it, among `count` tokens."""
    if end == "next":
        return [position + 1 for position in span[-1:] if position + 1 < count]
    return span[:1] if end == "first" else span[-1:]


def example_name(index: int, prompt: str) -> str:
    return f"Example {index} ({excerpt(prompt)})"


@dataclass(frozen=True, eq=False)
class Encoded:
    """An example under one tokenizer."""

    index: int
    example: Example
    prompt: str  # the text to show
    tokens: Ids
    counterfactual: Ids | None
    answers: tuple[Ids, ...]
    foils: tuple[Ids, ...]
    spans: dict[str, Ids]
    shifted: range  # tokens that do not correspond to the counterfactual's
    merged: int  # alternatives left out because they merge with the prompt
    lookalikes: tuple[str, ...]  # "no-break spaces" or "decomposed accents", if they change either prompt's tokens
    speller: Speller = field(repr=False)
    align: bool = False

    @property
    def name(self) -> str:
        return example_name(self.index, self.prompt)

    @property
    def has_equal_lengths(self) -> bool:
        return self.counterfactual is not None and len(self.counterfactual) == len(self.tokens)

    @property
    def lines_up(self) -> bool:
        """Whether each position pairs with the same one of the counterfactual."""
        return self.has_equal_lengths and not self.shifted

    @cached_property
    def counterparts(self) -> Counterparts:
        return Counterparts(self.tokens, self._other, self.speller)

    def mask(self, at: Any) -> Bool[np.ndarray, " position"]:
        mask = np.zeros(len(self.tokens), dtype=bool)
        mask[list(self.positions(at))] = True
        return mask

    def splits_shift(self, at: Any) -> bool:
        """Whether `at` takes some of the shifted tokens but not all. The last token is the last in any prompt."""
        inside = self.mask(at)[self.shifted]
        return at != "last" and bool(inside.any() and not inside.all())

    def positions(self, at: Any) -> Sequence[int]:
        """`at` in the prompt, counted from 0 and ascending."""
        count = len(self.tokens)
        if is_integer(at):
            if not -count <= at < count:
                raise PatchkitError(
                    f"{self.name} has no position {at}. Its {count} tokens are 0 to {count - 1}, or -1 "
                    f"to -{count} from the end."
                )
            return [int(at) % count]
        if at in ("last", "all"):
            if at in self.spans:
                raise PatchkitError(f"{self.name} has a span named {at!r}, which is ambiguous. Rename it.")
            return [count - 1] if at == "last" else range(count)
        if isinstance(at, str):
            if at in self.spans:
                return self.spans[at]
            span, _, end = at.rpartition(".")
            if span in self.spans and end in _ENDS:
                if not (found := _end_of(self.spans[span], end, count)):
                    raise PatchkitError(f"{self.name} has no token after the span {span!r}. Choose another position.")
                return found
        raise PatchkitError(
            f"{self.name} has no span or position {at!r}. Choose from 'last', 'all', a token index, or one of "
            f"its spans {list(self.spans)}, also with '.first', '.last' or '.next'. Declare a span with "
            "Example(..., spans={name: text}); 'key' must be declared where no counterfactual gives it."
        )

    def counterfactual_positions(self, at: Any) -> Sequence[int]:
        """`at` in the counterfactual by itself. A span may have another token count there, or none under `align`."""
        ours, size = self.positions(at), len(self._other)
        if at == "all":
            return range(size)
        if self.lines_up:
            return ours
        if at == "last" or is_integer(at):
            return [there for _, there in self.pairs(at)]
        span, _, end = (at, "", "") if at in self.spans else at.rpartition(".")
        if self._holds_every_change(span):
            return ours
        theirs, clear_first, clear_last = self.counterparts.carry(self.spans[span])
        if not self.align and not ((clear_first or end in ("last", "next")) and (clear_last or end == "first")):
            raise self._unclear(at, "the span begins or ends in the midst of changed words")
        if not self.align and not theirs:
            raise self._unclear(at, "the counterfactual has no words in the span's place")
        return _end_of(theirs, end, size) if end else theirs

    def pairs(self, at: Any) -> Sequence[Pair]:
        """The positions of `at` that have a partner in the counterfactual, each with it, ascending."""
        ours, surplus = self.positions(at), len(self._other) - len(self.tokens)
        by_number = at == "all" or is_integer(at)
        if self.lines_up or (self.has_equal_lengths and by_number and not self.align):
            return list(zip(ours, ours, strict=True))
        if at == "last" or (is_integer(at) and at < 0):
            if (there := ours[0] + surplus) < 0 and not self.align:
                raise self._unclear(at, "the counterfactual is too short for it")
            return [(ours[0], there)] if there >= 0 else []
        cause = "prompt and counterfactual have unequal token counts"
        if not by_number:
            theirs = self.counterfactual_positions(at)
            if not theirs:
                return []
            sizes = [(len(ours), len(theirs))]
            if at in self.spans and not self._holds_every_change(at):
                # Two names that swap places have as many tokens together, and yet not each.
                parts = self.counterparts.parts(ours)
                sizes += [(len(part), len(self.counterparts.carry(part).positions)) for part in parts]
            in_order = list(zip(ours, theirs, strict=False))
            if unequal := [(here, there) for here, there in sizes if here != there]:
                cause = "the span, or a part of it, has unequal token counts, {} and {}".format(*unequal[0])
            elif not (self.align and self.counterparts.mismatches(in_order)):
                return in_order
        if not self.align:
            raise self._unclear(at, cause)
        return self.counterparts.pairs(ours)

    def _holds_every_change(self, span: str) -> bool:
        """Such a span stands at the same positions in both prompts, however the words within it have moved."""
        return self.has_equal_lengths and set(self.spans[span]).issuperset(changed_tokens(self.tokens, self._other))

    @property
    def _other(self) -> Ids:
        if self.counterfactual is None:
            raise PatchkitError(f"{self.name} has no counterfactual to pair its positions with. Add counterfactual=.")
        return self.counterfactual

    def _unclear(self, at: Any, cause: str) -> PatchkitError:
        return PatchkitError(
            f"{self.name}: it is unclear what {at!r} pairs with, since {cause}.\n"
            f"  prompt ({len(self.tokens)}): {self.speller.spelled(self.tokens)}\n"
            f"  counterfactual ({len(self._other)}): {self.speller.spelled(self._other)}\n"
            "Patch where both prompts have a position, such as 'last'; set align=True on the task to pair the tokens "
            "as task.show draws them; or drop such examples with skip_unaligned=True."
        )


@dataclass(frozen=True, eq=False)
class EncodedTask:
    """A task under one tokenizer. Later sweeps share it, so nothing in it may be changed."""

    examples: list[Encoded]
    invalid: dict[int, str]  # the reason for each row that is left out
    merged_alternatives: int
