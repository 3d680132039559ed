"""Examples read from a table that holds both prompts."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from patchkit.errors import PatchkitError, is_integer
from patchkit.tasks.example import Example, check_separator, is_range, span_parts
from patchkit.tasks.invalid import ExampleError, Invalid
from patchkit.tasks.rows import (
    answer_cell,
    cell,
    check_columns,
    column_name,
    convert,
    leading_spaces,
    listed,
    meta_of,
    plain_breaks,
    records,
    unpadded_end,
)
from patchkit.tasks.text import SPACES, UNSEEN, WRITTEN_LIST, stripped
from patchkit.tasks.tokens import Tokens

_Cells = Mapping[str, Any]


class Columns:
    """Which column holds each part of an example, and how its cells are read."""

    def __init__(
        self,
        prompt: Any,
        counterfactual: Any,
        answer: Any,
        foil: Any,
        spans: Any,
        token_ids: bool,
        separator: str | None,
    ) -> None:
        check_separator(separator)
        self.token_ids, self.separator = token_ids, separator
        self.prompt = column_name(prompt)
        self.counterfactual = None if counterfactual is None else column_name(counterfactual)
        self.answers, self.foils = _names(answer), _names(foil)
        if not self.answers:
            raise PatchkitError("answer= must name a column, or a list of them.")
        named = spans if isinstance(spans, Mapping) else {column: column for column in _names(spans)}
        self.spans = {span: column_name(column) for span, column in named.items()}
        self._spaced: set[str] = set()  # the columns whose leading spaces are data

    def read(self, rows: Any, *, skip: bool) -> list[Example | Invalid]:
        table = records(rows)
        prompts = [column for column in (self.prompt, self.counterfactual) if column is not None]
        remedy = "Give the names of columns. If the header was misread, set sep= or skiprows= in pandas.read_csv."
        check_columns(table.rows, [*prompts, *self.answers, *self.foils, *self.spans.values()], remedy)
        self._spaced = set(filter(table.is_spaced, self.answers + self.foils))
        if all(map(table.is_spaced, prompts)):
            self._spaced.update(prompts)
        return convert(table.rows, self._example, skip=skip)

    def _example(self, row: _Cells) -> Example:
        prompt = self._prompt(row, self.prompt)
        return Example(
            prompt,
            self._answer(row, self.answers, str(prompt)),
            counterfactual=None if self.counterfactual is None else self._prompt(row, self.counterfactual),
            foil=self._answer(row, self.foils, str(prompt)) if self.foils else None,
            spans={name: self._span(row, column, prompt) for name, column in self.spans.items()} or None,
            separator=self.separator,
            meta=meta_of(row),
        )

    def _prompt(self, row: _Cells, column: str) -> Any:
        value = cell(row, column, partial(self._tidy_prompt, column=column))
        if self.token_ids and (not isinstance(value, str) or WRITTEN_LIST.fullmatch(value.lstrip(" "))):
            return _tokens(_parsed(value))
        return _as_text(value, column)

    def _answer(self, row: _Cells, columns: list[str], prompt: str) -> Any:
        if self.token_ids:
            options = [_tokens(ids) for column in columns for ids in listed(_parsed(cell(row, column)))]
        else:
            cells = {name: answer_cell(row, name, prompt, partial(self._tidy_answer, column=name)) for name in columns}
            options = [_as_text(option, column) for column, value in cells.items() for option in listed(value)]
        return options[0] if len(options) == 1 else options

    def _span(self, row: _Cells, column: str, prompt: Any) -> list[Any]:
        def moved(index: int) -> int:
            """A range counts the characters of the cell as it was typed."""
            typed = row[self.prompt]
            if not (isinstance(prompt, str) and isinstance(typed, str) and 0 <= index <= len(typed)):
                return index
            return min(len(self._tidy_start(typed[:index], self.prompt)), len(prompt))

        parts = span_parts(cell(row, column))
        return [tuple(map(moved, part)) if is_range(part) else _as_text(part, column) for part in parts]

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
        return text if self.separator == "" else stripped(text) and text.rstrip(SPACES + UNSEEN + "\r")


def _names(columns: Any) -> list[str]:
    return [] if columns is None else [column_name(column) for column in listed(columns)]


def _as_text(value: Any, column: str) -> Any:
    if isinstance(value, bool):
        raise ExampleError(
            f"the column {column!r} holds the truth value {value}, which a file may spell in several ways. Give "
            "it as text, as with pandas.read_csv(..., dtype=str).",
            "not text",
        )
    return str(value) if isinstance(value, float) or is_integer(value) else value


def _parsed(value: Any) -> Any:
    """Ids that a CSV file wrote as text. `Tokens` refuses whatever else it is."""
    with suppress(TypeError, ValueError):
        return json.loads(value, parse_float=lambda number: int(number.removesuffix(".0")))
    return value


def _tokens(ids: Any) -> Tokens:
    return ids if isinstance(ids, Tokens) else Tokens(_parsed(ids))
