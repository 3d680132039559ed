"""The metric that judges what a model writes, and the settings by which it writes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import ClassVar, NoReturn

from patchkit.errors import PatchkitError, at_most, check_choice, check_count, takes
from patchkit.metrics import Readout, Traits

Stop = str | Sequence[str] | None
ALLOWED_DIVERGENCE = 0.01  # the mean KL by which rounding may move next-token distributions
_MOST_STOPS = 1000


@dataclass(frozen=True)
class Decoding:
    new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()

    @staticmethod
    def checked(new_tokens: int, temperature: float, top_p: float, stop: Stop) -> "Decoding":
        check_count("new_tokens", new_tokens, 0)
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise PatchkitError(f"temperature must be 0 for greedy text, or a positive number, not {temperature!r}.")
        if not (_is_number(top_p) and 0 < top_p <= 1):
            raise PatchkitError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
        if top_p < 1 and not temperature:
            raise PatchkitError("top_p limits sampling, and temperature=0 is greedy. Add temperature=1, or drop top_p.")
        return Decoding(int(new_tokens), float(temperature), float(top_p), _stop_strings(stop))

    @property
    def is_sampled(self) -> bool:
        return self.temperature > 0


@dataclass(frozen=True)
class TextScore:
    """Let the model write, and judge the text. An effect is a change in the mean score.

    Attributes:
        judge: A function `(text, example) -> number or truth value`. `text` is the continuation alone, without its
            end token. Each distinct text of an example is judged once.
        new_tokens: The most tokens to write. An end token of the tokenizer or the generation config ends a text too.
        temperature: 0 is greedy. Above that, the sweep's `draws=` counts samples, with the same noise in every cell.
        top_p: Sample only from the likeliest tokens that have this much probability together.
        stop: A string or a list of them. A text ends before the first that it holds.
        batched: The judge takes a list of texts and a list of examples, and returns a list of scores.
    """

    traits: ClassVar[Traits] = Traits(divides_by="nothing", quantity="text score")

    judge: Callable[..., object]
    _: KW_ONLY
    new_tokens: int = 32
    temperature: float = 0
    top_p: float = 1
    stop: Stop = None
    batched: bool = False

    def __post_init__(self) -> None:
        if not takes(self.judge, 2):
            raise PatchkitError(
                f'A judge is a function of (text, example), such as lambda text, example: "sorry" in text, and '
                f"{self.judge!r} is not."
            )
        check_count("new_tokens", self.new_tokens)
        check_choice("batched", self.batched, (True, False))
        object.__setattr__(self, "stop", self.decoding.stop or None)

    @property
    def decoding(self) -> Decoding:
        return Decoding.checked(self.new_tokens, self.temperature, self.top_p, self.stop)

    def __call__(self, clean: Readout, corrupted: Readout, patched: Readout) -> NoReturn:
        raise not_for_text("A function of logits")


def not_for_text(what: str) -> PatchkitError:
    return PatchkitError(
        f"{what} cannot use TextScore, which needs the model to write. Pass it to patch_sweep or compare with "
        'method="exact", or score an answer with LogitDifference, Probability or KLDivergence.'
    )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    is_list = isinstance(stop, Iterable) and not isinstance(stop, str)
    strings = at_most(_MOST_STOPS, stop, "stop=") if is_list and isinstance(stop, Iterable) else [stop]
    if not all(isinstance(own, str) and own for own in strings):
        raise PatchkitError(f'stop= takes a string that is not empty, such as "\\n", or a list of them, not {stop!r}.')
    return tuple(sorted({str(own) for own in strings}))
