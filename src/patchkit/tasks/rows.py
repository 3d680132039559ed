"""A task's rows: from what the user lists, and those that an index chooses."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import cast

from patchkit.errors import PatchkitError, is_integer
from patchkit.tasks.chat import HOW_TO_CHAT, is_chat
from patchkit.tasks.example import Example, Invalid, PromptOrChat, plain_value, screen
from patchkit.tasks.text import ExampleError, TextOrTokens, plain

Rows = tuple[Example | Invalid, ...]

_HOW_TO_LIST = "Write Example(prompt, answer), or use Task.from_pairs or Task.from_template for rows of data."


def as_rows(examples: object, *, skip: bool) -> Rows:
    if isinstance(examples, Mapping) or hasattr(examples, "iterrows"):  # its column names would pass for prompts
        raise PatchkitError(f"A task takes a list of examples, not a {type(examples).__name__}. {_HOW_TO_LIST}")
    items = list(examples) if isinstance(examples, Iterable) and not isinstance(examples, str) else [examples]
    if not items:
        raise PatchkitError("A task needs at least one example. Pass a list of Example(prompt, answer).")
    if _is_one_chat(items):
        items = [items]
    rows = tuple(_as_row(item, index) for index, item in enumerate(items))
    screen(rows, skip=skip)
    return rows


def _is_one_chat(items: list[object]) -> bool:
    """Messages of one role after another are more likely meant as a prompt each, and are refused."""
    roles = [item.get("role") if isinstance(item, Mapping) else None for item in items]
    return all(isinstance(role, str) for role in roles) and all(first != second for first, second in pairwise(roles))


def _as_row(item: object, index: int) -> Example | Invalid:
    if isinstance(item, Example | Invalid):
        return item
    is_gap = plain_value(item) is None  # as in a column of a table
    if not (isinstance(item, TextOrTokens) or is_chat(item) or is_gap):
        raise PatchkitError(
            f"Item {index} of the task is {item!r:.200}, not an Example or a prompt. {_HOW_TO_LIST} {HOW_TO_CHAT}"
        )
    try:
        return Example(cast(PromptOrChat, item))
    except ExampleError as error:
        return Invalid(error.reason, f"Item {index}: {error}")


def chosen_rows(index: object, size: int) -> tuple[list[int], str]:
    """The rows that a slice, a list of indices or a mask chooses, and how a task's name says so."""
    rows = range(size)
    if isinstance(index, slice):
        bounds = (index.start, index.stop) if index.step is None else (index.start, index.stop, index.step)
        return list(rows[index]), ":".join("" if bound is None else str(bound) for bound in bounds)
    items = [plain(item) for item in (index if isinstance(index, list | tuple | range) else [index])]
    if items and all(isinstance(item, bool) for item in items):
        if len(items) != size:
            raise PatchkitError(
                f"The mask has {len(items)} entries, but the task has {size} rows. Give one for each row, also "
                "for those that gave no example."
            )
        chosen = [row for row in rows if items[row]]
    elif all(map(is_integer, items)):
        if outside := [item for item in items if not -size <= item < size]:
            raise PatchkitError(f"The task has no row {outside[0]}. Its {size} rows count from 0.")
        chosen = [rows[item] for item in items]
    else:
        raise PatchkitError(
            f"A task takes an index, a slice, a list of indices or a mask of True and False, not {index!r:.80}."
        )
    return chosen, f"{len(chosen)} of {size} rows"
