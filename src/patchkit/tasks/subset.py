"""Choosing rows of a task."""

from typing import Any

from patchkit.errors import PatchkitError, is_integer
from patchkit.tasks.tokens import plain


def chosen_rows(index: Any, size: int) -> tuple[list[int], str]:
    """The rows that a slice, a list of indices or a mask chooses, and how a task's name says so."""
    rows = range(size)
    if isinstance(index, slice):
        bounds = index.start, index.stop, *([] if index.step is None else [index.step])
        return list(rows[index]), ":".join("" if bound is None else str(bound) for bound in bounds)
    items = list(map(plain, index)) if isinstance(index, list | tuple | range) else [index]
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
