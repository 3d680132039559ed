"""Rows that cannot be used, and the one report of them all."""

from collections.abc import Sequence
from typing import NamedTuple

from patchkit.errors import PatchkitError

EMPTY_ROW = "empty row"
_ROWS_LISTED = 5


class ExampleError(PatchkitError):
    """A fault of one example or row, with a short reason to count it under."""

    def __init__(self, message: str, reason: str = "malformed") -> None:
        super().__init__(message)
        self.reason = reason


class Invalid(NamedTuple):
    """What stands in a task in place of a bad row, so that the others keep their numbers."""

    reason: str
    message: str


def screen(rows: Sequence[object], *, skip: bool) -> dict[int, str]:
    """The reason for each invalid row. They are refused together, unless they may be skipped and others remain."""
    invalid = {index: row for index, row in enumerate(rows) if isinstance(row, Invalid)}
    faults = {index: row for index, row in invalid.items() if row.reason != EMPTY_ROW}
    if len(invalid) == len(rows):
        raise PatchkitError(_report(faults or invalid, len(rows)))
    if faults and not skip:
        raise PatchkitError(f"{_report(faults, len(rows))}\nMend them, or drop and count them with skip_invalid=True.")
    return {index: row.reason for index, row in invalid.items()}


def _report(faults: dict[int, Invalid], total: int) -> str:
    if total == 1:
        return faults[0].message
    by_reason: dict[str, list[int]] = {}
    for index, fault in faults.items():
        by_reason.setdefault(fault.reason, []).append(index)
    lines = [f"{len(faults):,} of {total:,} rows cannot be used. Rows count from 0."]
    for reason, indices in by_reason.items():
        first = ", ".join(map(str, indices[:_ROWS_LISTED])) + ", …" * (len(indices) > _ROWS_LISTED)
        lines += [f"- {reason}: {len(indices):,} ({'rows' if indices[1:] else 'row'} {first})"]
        lines += [f"  {faults[indices[0]].message}"]
    return "\n".join(lines)
