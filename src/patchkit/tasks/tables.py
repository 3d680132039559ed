"""Examples from the rows of a table, as files and spreadsheets leave them."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from itertools import filterfalse
from typing import Any, TypeVar

import numpy as np

from patchkit.errors import PatchkitError, is_integer
from patchkit.tasks.chat import is_chat
from patchkit.tasks.example import (
    EMPTY_ROW,
    Example,
    Invalid,
    check_separator,
    is_range,
    plain_value,
    screen,
    span_parts,
)
from patchkit.tasks.text import (
    SPACES,
    STRAY_END,
    UNSEEN,
    WRITTEN_LIST,
    ExampleError,
    Tokens,
    plain,
    refuse_written_list,
    stripped,
)

T = TypeVar("T")
TableRow = Mapping[str, object]
Tidy = Callable[[str], str]

_NOTHING = ("None", "nan", "<NA>", "NaT", "[]", "()")


class DataTable:
    """Rows as dicts, from anything that users keep rows in."""

    def __init__(self, rows: object) -> None:
        kind = type(rows).__name__
        if hasattr(rows, "iterrows") and hasattr(rows, "to_dict"):
            rows = rows.to_dict("records")
        typed = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) else None
        if typed == []:
            raise PatchkitError(f"This {kind} has no rows. Check the file, and any filter that was applied to it.")
        if not typed or not all(isinstance(row, Mapping) for row in typed):
            raise PatchkitError(
                f"rows must be a list of dicts, a DataFrame or one split of a dataset, not this {kind}. Read a file "
                "first, as with pandas.read_csv or json.load."
            )
        names = {column: _column_name(column) for column in set().union(*typed)}
        self.rows = [{names[column]: value for column, value in row.items()} for row in typed]
        # The columns whose names were typed after a space.
        self._padded = {name for column, name in names.items() if str(column).lstrip(UNSEEN).startswith(tuple(SPACES))}

    def has(self, column: str) -> bool:
        return any(column in row for row in self.rows)

    def texts(self, column: str) -> list[str]:
        """The texts in a column as they were typed, without the empty ones."""
        items = (item for row in self.rows for item in listed(plain(row.get(column))))
        return [item.lstrip(UNSEEN) for item in items if isinstance(item, str) and stripped(item)]

    def is_spaced(self, column: str) -> bool:
        """Whether a leading space is part of the data. A file with a space after each comma has it in the name too."""
        return column not in self._padded and {text[0] for text in self.texts(column)} == {" "}

    def check(self, columns: Iterable[str], remedy: str) -> None:
        """Refuse a column that no row has. That is a fault of the call or the header, and not one to skip."""
        names = list(self.rows[0])
        for column in filterfalse(self.has, columns):
            close = [name for name in names if name.lower() == column.lower()] or get_close_matches(column, names)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise PatchkitError(f"There is no column {column!r} among {names}.{hint} {remedy}")

    def convert(self, make: Callable[[TableRow], T], *, skip: bool) -> list[T | Invalid]:
        """Make something of every row. The rows that fail are refused together, or with `skip` marked."""
        made: list[T | Invalid] = []
        for index, row in enumerate(self.rows):
            try:
                made.append(make(row))
            except ExampleError as error:
                reason = EMPTY_ROW if all(map(_is_empty, row.values())) else error.reason
                made.append(Invalid(reason, f"Row {index}: {error}"))
        screen(made, skip=skip)
        return made


def _column_name(column: object) -> str:
    return stripped(str(column))


def cell(row: TableRow, column: str, tidy: Tidy = stripped) -> Any:
    """A cell's value, by default without stray spaces; a list if it holds alternatives."""
    if column not in row:
        raise ExampleError(f"there is no column {column!r}. Add it, or use one of {list(row)}.", "missing column")
    return _cleaned(row[column], column, tidy)


def leading_spaces(text: str) -> str:
    text = text.lstrip(UNSEEN)
    return text[: len(text) - len(text.lstrip(" "))]


def unpadded_end(prompt: str) -> str:
    """A final line break is the prompt's own, and spaces after it may be an indent. Other spaces at its end go."""
    stem = prompt.rstrip(STRAY_END)
    return prompt if stem.endswith("\n") and prompt[len(stem) :] != " " else stem


def plain_breaks(text: str) -> str:
    return text.replace("\r\n", "\n")


def answer_cell(row: TableRow, column: str, prompt: str, tidy: Tidy = stripped) -> Any:
    value = cell(row, column, tidy)
    if isinstance(value, str):
        refuse_written_list(stripped(value), prompt)
    return value


def meta_of(row: TableRow) -> TableRow:
    """A row's columns, with text and numbers read as `cell` reads them."""
    return {column: _tidy_value(plain_value(value)) for column, value in row.items()}


def _tidy_value(value: object) -> object:
    return (stripped(value) or None) if isinstance(value, str) else _tidy_number(value)


def listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_empty(value: object) -> bool:
    return not stripped(value) if isinstance(value, str) else repr(plain(value)) in _NOTHING


def _cleaned(value: object, column: str, tidy: Tidy) -> object:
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


def _tidy_number(value: object) -> object:
    if isinstance(value, float) and len(repr(value)) > 16 and abs(value) < 1e30 and float(np.float32(value)) == value:
        value = float(str(np.float32(value)))  # a float32 column hands over 0.1 as 0.10000000149011612
    # One gap in a column, or a spreadsheet, turns its integers into floats.
    return int(value) if isinstance(value, float) and value.is_integer() else value


class PairColumns:
    """Which column holds each part of an example, and how its cells are read."""

    def __init__(
        self,
        prompt: object,
        counterfactual: object,
        answer: object,
        foil: object,
        spans: object,
        token_ids: bool,
        separator: str | None,
    ) -> None:
        check_separator(separator)
        self.token_ids = token_ids
        self.separator = separator
        self.prompt = _column_name(prompt)
        self.counterfactual = None if counterfactual is None else _column_name(counterfactual)
        self.answers = _names(answer)
        self.foils = _names(foil)
        if not self.answers and (answer is not None or self.foils):
            raise PatchkitError("answer= must name a column, or a list of them. With no answers, leave out foil= too.")
        named = spans if isinstance(spans, Mapping) else {column: column for column in _names(spans)}
        self.spans = {span: _column_name(column) for span, column in named.items()}
        self._spaced: set[str] = set()  # the columns whose leading spaces are data

    def read(self, rows: object, *, skip: bool) -> list[Example | Invalid]:
        table = DataTable(rows)
        prompts = [column for column in (self.prompt, self.counterfactual) if column is not None]
        remedy = "Give the names of columns. If the header was misread, set sep= or skiprows= in pandas.read_csv."
        table.check([*prompts, *self.answers, *self.foils, *self.spans.values()], remedy)
        self._spaced = set(filter(table.is_spaced, self.answers + self.foils))
        if all(map(table.is_spaced, prompts)):
            self._spaced.update(prompts)
        return table.convert(self._example, skip=skip)

    def _example(self, row: TableRow) -> Example:
        prompt = self._prompt(row, self.prompt)
        return Example(
            prompt,
            self._answer(row, self.answers, str(prompt)) if self.answers else None,
            counterfactual=None if self.counterfactual is None else self._prompt(row, self.counterfactual),
            foil=self._answer(row, self.foils, str(prompt)) if self.foils else None,
            spans={name: self._span(row, column, prompt) for name, column in self.spans.items()} or None,
            separator=self.separator,
            meta=meta_of(row),
        )

    def _prompt(self, row: TableRow, column: str) -> Any:
        if is_chat(row.get(column)):  # whose contents run as they are
            return row[column]
        value = cell(row, column, partial(self._tidy_prompt, column=column))
        if self.token_ids and (not isinstance(value, str) or WRITTEN_LIST.fullmatch(value.lstrip(" "))):
            return _tokens(_parsed(value))
        return _as_text(value, column)

    def _answer(self, row: TableRow, columns: list[str], prompt: str) -> Any:
        if self.token_ids:
            options = [_tokens(ids) for column in columns for ids in listed(_parsed(cell(row, column)))]
        else:
            cells = {name: answer_cell(row, name, prompt, partial(self._tidy_answer, column=name)) for name in columns}
            options = [_as_text(option, column) for column, value in cells.items() for option in listed(value)]
        return options[0] if len(options) == 1 else options

    def _span(self, row: TableRow, column: str, prompt: object) -> list[Any]:
        def after_tidying(index: int) -> int:
            """A range counts the characters of the cell as it was typed."""
            typed = row[self.prompt]
            if not (isinstance(prompt, str) and isinstance(typed, str) and 0 <= index <= len(typed)):
                return index
            return min(len(self._tidy_start(typed[:index], self.prompt)), len(prompt))

        parts = span_parts(cell(row, column))
        return [tuple(map(after_tidying, part)) if is_range(part) else _as_text(part, column) for part in parts]

    def _tidy_start(self, text: str, column: str) -> str:
        if self.separator == "":
            return plain_breaks(text)
        lead = leading_spaces(text) if column in self._spaced else ""
        return lead + plain_breaks(text.lstrip(SPACES + UNSEEN))

    def _tidy_prompt(self, text: str, column: str) -> str:
        text = self._tidy_start(text, column)
        return text if self.separator == "" else unpadded_end(text)

    def _tidy_answer(self, text: str, column: str) -> str:
        text = self._tidy_start(text, column)
        # A line break may begin an answer, so it is left for Example to judge.
        return text if self.separator == "" else stripped(text) and text.rstrip(STRAY_END)


def _names(columns: object) -> list[str]:
    return [] if columns is None else [_column_name(column) for column in listed(columns)]


def _as_text(value: object, column: str) -> Any:
    if isinstance(value, bool):
        raise ExampleError(
            f"the column {column!r} holds the truth value {value}, which a file may spell in several ways. Give "
            "it as text, as with pandas.read_csv(..., dtype=str).",
            "not text",
        )
    return str(value) if isinstance(value, float) or is_integer(value) else value


def _parsed(value: Any) -> object:
    """Ids that a CSV file wrote as text. `Tokens` refuses whatever else it is."""
    with suppress(TypeError, ValueError):
        return json.loads(value, parse_float=lambda number: int(number.removesuffix(".0")))
    return value


def _tokens(ids: object) -> Tokens:
    return ids if isinstance(ids, Tokens) else Tokens(_parsed(ids))
