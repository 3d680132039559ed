"""Reading rows of data, as files and spreadsheets leave them."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeVar

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.tasks.invalid import EMPTY_ROW, ExampleError, Invalid, screen
from patchkit.tasks.meta import MetaValue, plain_value
from patchkit.tasks.text import SPACES, UNSEEN, refuse_written_list, stripped
from patchkit.tasks.tokens import plain

T = TypeVar("T")


@dataclass(frozen=True)
class DataTable:
    rows: list[dict[str, Any]]
    padded_names: Set[str] = frozenset()  # the columns whose names were typed after a space

    def texts(self, column: str) -> list[str]:
        """The texts in a column as they were typed, without the empty ones."""
        items = (item for row in self.rows for item in listed(plain(row.get(column))))
        return [item.lstrip(UNSEEN) for item in items if isinstance(item, str) and stripped(item)]

    def is_spaced(self, column: str) -> bool:
        """Whether a leading space is part of the data. A file with a space after each comma has it in the name too."""
        return column not in self.padded_names and {text[0] for text in self.texts(column)} == {" "}


def records(rows: Any) -> DataTable:
    """Rows as dicts, from anything that users keep rows in."""
    kind = type(rows).__name__
    if hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    is_sequence = isinstance(rows, Iterable) and not isinstance(rows, str | Mapping)
    typed = list(rows) if is_sequence else []
    if is_sequence and not typed:
        raise PatchkitError(f"This {kind} has no rows. Check the file, and any filter that was applied to it.")
    if not typed or not all(isinstance(row, Mapping) for row in typed):
        raise PatchkitError(
            f"rows must be a list of dicts, a DataFrame or one split of a dataset, not this {kind}. Read a file "
            "first, as with pandas.read_csv or json.load."
        )
    names = {column: column_name(column) for column in set().union(*typed)}
    padded = {name for column, name in names.items() if str(column).lstrip(UNSEEN).startswith(tuple(SPACES))}
    return DataTable([{names[column]: value for column, value in row.items()} for row in typed], padded)


def column_name(column: object) -> str:
    return stripped(str(column))


def check_columns(table: list[dict[str, Any]], columns: Iterable[str], remedy: str) -> None:
    """Refuse a column that no row has. That is a fault of the call or the header, and not one to skip."""
    for column in columns:
        if not any(column in row for row in table):
            close = [name for name in table[0] if name.lower() == column.lower()] or get_close_matches(column, table[0])
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise PatchkitError(f"There is no column {column!r} among {list(table[0])}.{hint} {remedy}")


def convert(table: list[dict[str, Any]], make: Callable[[dict[str, Any]], T], *, skip: bool) -> list[T | Invalid]:
    """Make something of every row. The rows that fail are refused together, or with `skip` marked."""

    def attempt(index: int, row: dict[str, Any]) -> T | Invalid:
        try:
            return make(row)
        except ExampleError as error:
            reason = EMPTY_ROW if all(map(_is_empty, row.values())) else error.reason
            return Invalid(reason, f"Row {index}: {error}")

    made = [attempt(index, row) for index, row in enumerate(table)]
    screen(made, skip=skip)
    return made


def cell(row: Mapping[str, Any], column: str, tidy: Callable[[str], str] = stripped) -> Any:
    """A cell's value, by default without stray spaces; a list if it holds alternatives."""
    if column not in row:
        raise ExampleError(f"there is no column {column!r}. Add it, or use one of {list(row)}.", "missing column")
    return _cleaned(row[column], column, tidy)


def leading_spaces(text: str) -> str:
    text = text.lstrip(UNSEEN)
    return text[: len(text) - len(text.lstrip(" "))]


def unpadded_end(prompt: str) -> str:
    """A final line break is the prompt's own, and spaces after it may be an indent. Other spaces at its end go."""
    stem = prompt.rstrip(SPACES + UNSEEN + "\r")
    return prompt if stem.endswith("\n") and prompt[len(stem) :] != " " else stem


def plain_breaks(text: str) -> str:
    return text.replace("\r\n", "\n")


def answer_cell(row: Mapping[str, Any], column: str, prompt: str, tidy: Callable[[str], str] = stripped) -> Any:
    if isinstance(value := cell(row, column, tidy), str):
        refuse_written_list(stripped(value), prompt)
    return value


def meta_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row's columns, with text and numbers read as `cell` reads them."""
    return {column: _tidy_value(plain_value(value)) for column, value in row.items()}


def _tidy_value(value: MetaValue) -> MetaValue:
    return (stripped(value) or None) if isinstance(value, str) else _tidy_number(value)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_empty(value: Any) -> bool:
    return not stripped(value) if isinstance(value, str) else repr(plain(value)) in _NOTHING


_NOTHING = ("None", "nan", "<NA>", "NaT", "[]", "()")


def _cleaned(value: Any, column: str, tidy: Callable[[str], str]) -> Any:
    value = plain(value)
    if isinstance(value, list | tuple | range) and value:
        return [_cleaned(item, column, tidy) for item in value]
    if isinstance(value, str) and (text := tidy(value)):
        return text
    if _is_empty(value):
        raise ExampleError(
            f"the column {column!r} is empty. Fill the cell or drop the row. If the file says None, NA or null "
            "there, read it with keep_default_na=False.",
            "empty cell",
        )
    return _tidy_number(value)


def _tidy_number(value: Any) -> Any:
    if isinstance(value, float) and len(repr(value)) > 16 and abs(value) < 1e30 and float(np.float32(value)) == value:
        value = float(str(np.float32(value)))  # a float32 column hands over 0.1 as 0.10000000149011612
    # One gap in a column, or a spreadsheet, turns its integers into floats.
    return int(value) if isinstance(value, float) and value.is_integer() else value
