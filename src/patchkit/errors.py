"""The exception behind every refusal, and the checks that many arguments share."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from inspect import signature
from itertools import islice
from numbers import Integral
from typing import TypeGuard, TypeVar

T = TypeVar("T")


class PatchkitError(ValueError):
    """A refusal. Its message names what was wrong, why, and what to do about it."""


class StopsEarlyError(PatchkitError):
    """A patch stops at the prompt's last token, and the answer is decided only after that."""


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value in list(choices):
        return
    by_text = {str(choice): choice for choice in choices}
    close = get_close_matches(str(value), by_text, n=1)
    hint = f" Did you mean {by_text[close[0]]!r}?" if close else ""
    raise PatchkitError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(map(repr, choices))}.")


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_count(what: str, value: object, least: int = 1, *, most: int | None = None) -> None:
    if not is_integer(value) or value < least:
        raise PatchkitError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    if most is not None and value > most:
        raise PatchkitError(f"{what} is {value:,}, and the limit is {most:,}. Choose less.")


def at_most(count: int, items: Iterable[T], what: str) -> list[T]:
    """The items as a list, refused before a huge or endless one fills the memory."""
    if len(listed := list(islice(items, count + 1))) > count:
        raise PatchkitError(f"{what} has over {count:,} entries, which is the limit. List fewer.")
    return listed


def takes(function: object, count: int) -> bool:
    """Whether `function` can be called with `count` arguments."""
    if not callable(function):
        return False
    try:
        signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in, which has no signature to check
        pass
    return True


def excerpt(text: str, width: int = 70) -> str:
    """Quote text for a message, with the middle of a long one left out."""
    return repr(text if len(text) <= width else f"{text[: width // 2]}…{text[-width // 2 :]}")


class UnfitError(Exception):
    """The tier does not give this model's numbers, so the work is done again on the next one."""
