"""The exception behind every refusal, and the checks that many arguments share."""

from collections.abc import Collection
from difflib import get_close_matches
from inspect import signature
from numbers import Integral
from typing import Any


class PatchkitError(ValueError):
    """A refusal. Its message names what was wrong, why, and what to do about it."""


def check_choice(what: str, value: object, choices: Collection[Any]) -> None:
    if value in list(choices):
        return
    close = get_close_matches(str(value), [str(choice) for choice in choices], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise PatchkitError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(map(repr, choices))}.")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_count(what: str, value: Any, least: int = 1) -> None:
    if not is_integer(value) or value < least:
        raise PatchkitError(f"{what} must be a whole number of at least {least}, not {value!r}.")


def takes(function: Any, count: int) -> bool:
    """Whether `function` can be called with `count` arguments."""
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
