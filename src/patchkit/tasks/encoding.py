"""Examples as tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Bool

from patchkit.errors import PatchkitError, excerpt, is_integer
from patchkit.models.loading import Tokenizer
from patchkit.tasks.example import Example, naming
from patchkit.tasks.text import Range, matched_words

Tokens = tuple[int, ...]


class Encoder:
    """A tokenizer, used the one way that patchkit tokenizes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise PatchkitError(
                f"tokenizer= needs a fast transformers tokenizer, for its character offsets, not a "
                f"{type(tokenizer).__name__}. Load one with AutoTokenizer.from_pretrained(name)."
            )
        self.tokenizer = tokenizer
        self._known: dict[str, tuple[Tokens, list[Range]]] = {}

    def tokens(self, text: str) -> Tokens:
        return self._encode(text)[0]

    def _encode(self, text: str) -> tuple[Tokens, list[Range]]:
        if text not in self._known:
            self.prepare([text])
        return self._known[text]

    def prepare(self, texts: Sequence[str]) -> None:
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
            typed = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
            if not typed:
                raise PatchkitError(f"the tokenizer gives no tokens for {excerpt(text)}. Check tokenizer=.")
            # Chat text brings its own BOS, and an added end-of-text token would stand before the answer.
            start = typed[0] if ids[typed[0]] in ids[: typed[0]] else 0
            self._known[text] = tuple(ids[start : typed[-1] + 1]), encoding.offsets[start : typed[-1] + 1]

    def tail(self, prompt: str, continuation: str) -> Tokens | None:
        """The tokens that a continuation adds, or None if it changes the prompt's own."""
        own, whole = self.tokens(prompt), self.tokens(prompt + continuation)
        return whole[len(own) :] if whole[: len(own)] == own and len(whole) > len(own) else None

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        # Decoded after another token, because some tokenizers drop a leading space.
        lead = self.tokens("a")[-1]
        skip = len(self.decode([lead]))
        return [self.decode([lead, token])[skip:] for token in tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)

    def encode_all(self, examples: Sequence[Example]) -> list["Encoded"]:
        encoded = []
        for start in range(0, len(examples), 256):
            batch = examples[start : start + 256]
            texts = [e.text + ending for e in batch for ending in ("", *e.answers, *e.foils)]
            self.prepare(texts + [e.counterfactual_text for e in batch if e.counterfactual_text])
            encoded += [self.encode(example, start + offset) for offset, example in enumerate(batch)]
            self._known.clear()
        return encoded

    def encode(self, example: Example, index: int = 0) -> "Encoded":
        name = f"Example {index} ({excerpt(example.prompt)})"
        with naming(name):
            tokens, offsets = self._encode(example.text)
            answers, foils = (self._tails(example.text, texts) for texts in (example.answers, example.foils))
            for shorter, longer in pairwise(sorted(answers + foils)):
                if longer[: len(shorter)] == shorter:
                    raise PatchkitError(
                        f"the tokens {self.pieces(shorter)} are a prefix of {self.pieces(longer)}, so the "
                        "probability of one answer or foil includes the other's. Choose another, or end both "
                        "with what follows them, such as a full stop."
                    )
            spans = {span: _covered(span, ranges, offsets) for span, ranges in example.ranges.items()}
            other = example.counterfactual_text
            counterfactual = None if other is None else self.tokens(other)
            shifted = range(0) if other is None else self.shifted(example.text, other)
        return Encoded(index, name, example, tokens, counterfactual, answers, foils, spans, shifted)

    def shifted(self, prompt: str, counterfactual: str) -> range:
        """From the first changed token to the last, if the counts are equal but words between them have moved."""
        (ours, here), (theirs, there) = self._encode(prompt), self._encode(counterfactual)
        changed = np.flatnonzero(np.not_equal(ours, theirs)) if len(ours) == len(theirs) else np.arange(0)
        if len(changed) > 1:
            for word, other in matched_words(prompt, counterfactual).items():
                if other and bisect_left(here, (word[1],)) != bisect_left(there, (other[1],)):
                    return range(changed[0], changed[-1] + 1)
        return range(0)

    def fits(self, example: Example) -> bool:
        """Whether an example can be scored, with a counterfactual of its own token count."""
        try:
            return self.encode(example).aligned
        except PatchkitError:
            return False

    def _tails(self, prompt: str, continuations: list[str]) -> tuple[Tokens, ...]:
        tails = []
        for continuation in continuations:
            if (tail := self.tail(prompt, continuation)) is None:
                raise PatchkitError(
                    f"{continuation!r} merges with the prompt's last token: the prompt ends in "
                    f"{self.pieces(self.tokens(prompt)[-3:])}, but with it in "
                    f"{self.pieces(self.tokens(prompt + continuation)[-3:])}. Move the end of the prompt "
                    "into the answer, so that the two meet between tokens."
                )
            tails.append(tail)
        return tuple(dict.fromkeys(tails))


def _covered(name: str, ranges: list[Range], offsets: list[Range]) -> Tokens:
    found = tuple(i for i, (a, b) in enumerate(offsets) if any(a < stop and start < b for start, stop in ranges))
    if not found:
        raise PatchkitError(f"the span {name!r} covers no token. Give a range that holds more than spaces.")
    return found


@dataclass(frozen=True, eq=False)
class Encoded:
    """An example under one tokenizer."""

    index: int
    name: str
    example: Example
    tokens: Tokens
    counterfactual: Tokens | None
    answers: tuple[Tokens, ...]
    foils: tuple[Tokens, ...]
    spans: dict[str, Tokens]
    shifted: range  # tokens that do not correspond to the counterfactual's
    apart: bool = False  # whether each alternative needs a sequence of exactly its own length

    @property
    def aligned(self) -> bool:
        return self.counterfactual is not None and len(self.counterfactual) == len(self.tokens)

    @cached_property
    def branches(self) -> list[Tokens]:
        """The continuations that scoring runs after the prompt."""
        own = list(dict.fromkeys(option[:-1] for option in self.answers + self.foils))
        inner = set() if self.apart else {branch[:size] for branch in own for size in range(len(branch))}
        return [branch for branch in own if branch not in inner]

    @cached_property
    def contexts(self) -> list[tuple[int, int]]:
        """Where tokens are read, as (branch, tokens of it that come before); the first answer's first."""
        return list(dict.fromkeys(place for places in self._places for place in places))

    @cached_property
    def steps(self) -> list[list[int]]:
        """For each answer and then each foil, the context in which each of its tokens is read."""
        index = {place: number for number, place in enumerate(self.contexts)}
        return [[index[place] for place in places] for places in self._places]

    @cached_property
    def _places(self) -> list[list[tuple[int, int]]]:
        def branch_of(option: Tokens, size: int) -> int:
            if self.apart:
                return self.branches.index(option[:-1])
            return next(number for number, branch in enumerate(self.branches) if branch[:size] == option[:size])

        return [[(branch_of(o, size), size) for size in range(len(o))] for o in self.answers + self.foils]

    @cached_property
    def emitting(self) -> int:
        """How many positions emit the answer; 0 if its alternatives are read at different ones."""
        return len(self.answers[0]) if len({answer[:-1] for answer in self.answers}) == 1 else 0

    @cached_property
    def length(self) -> int:
        """The longest sequence that scoring runs."""
        return len(self.tokens) + max(map(len, self.branches))

    def mask(self, at: Any) -> Bool[np.ndarray, " position"]:
        mask = np.zeros(len(self.tokens), dtype=bool)
        mask[list(self._positions(at))] = True
        return mask

    def splits_shift(self, at: Any) -> bool:
        """Whether `at` takes some of the shifted tokens but not all. The last token is the last in any prompt."""
        inside = self.mask(at)[self.shifted]
        return at != "last" and bool(inside.any() and not inside.all())

    def _positions(self, at: Any) -> Sequence[int]:
        count = len(self.tokens)
        if is_integer(at):
            if not -count <= at < count:
                raise PatchkitError(
                    f"{self.name} has no position {at}. Its {count} tokens are 0 to {count - 1}, or -1 "
                    f"to -{count} from the end."
                )
            return [at]
        if at in ("last", "all"):
            if at in self.spans:
                raise PatchkitError(f"{self.name} has a span named {at!r}, which is ambiguous. Rename it.")
            return [count - 1] if at == "last" else range(count)
        if isinstance(at, str):
            if at in self.spans:
                return self.spans[at]
            span, _, end = at.rpartition(".")
            if span in self.spans and end in ("first", "last"):
                return [self.spans[span][0 if end == "first" else -1]]
        raise PatchkitError(
            f"{self.name} has no span or position {at!r}. Choose from 'last', 'all', a token index, or one of "
            f"its spans {list(self.spans)}, also with '.first' or '.last'. Declare a span with "
            "Example(..., spans={name: text}); 'key' must be declared where no counterfactual gives it."
        )
