"""Examples made of rows by a template."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from string import Formatter
from typing import Any

from patchkit.errors import PatchkitError, check_choice, excerpt
from patchkit.tasks.example import Example, check_separator
from patchkit.tasks.invalid import ExampleError, Invalid
from patchkit.tasks.pairing import Row
from patchkit.tasks.rows import answer_cell, cell, check_columns, convert, listed, meta_of, records
from patchkit.tasks.text import Range
from patchkit.tasks.tokens import Tokens

_FORMATTER = Formatter()
_BRACES = 'Write a column as {name}, and double any other brace, as in \'{{"city": "{name}"}}\'.'


def fill(template: str, values: Mapping[str, Any]) -> tuple[str, dict[str, list[Range]]]:
    """The filled template, and where each field landed."""
    text = ""
    spans: dict[str, list[Range]] = {}
    for literal, column, spec, conversion in _FORMATTER.parse(template):
        text += literal
        if column is not None:
            name = column.strip()
            if isinstance(values[name], Tokens):
                raise ExampleError(f"the column {name!r} holds Tokens. Give text, or use Task.from_pairs.", "not text")
            try:
                piece = format(_FORMATTER.convert_field(values[name], conversion), spec or "")
            except (TypeError, ValueError) as error:
                raise ExampleError(f"the column {column!r} does not fit its format: {error}.", "wrong format") from None
            spans.setdefault(name, []).append((len(text), len(text) + len(piece)))
            text += piece
    return text, spans


def _columns(template: str, table: list[dict[str, Any]]) -> list[str]:
    try:
        columns = [*dict.fromkeys(c.strip() for _, c, _, _ in _FORMATTER.parse(template) if c is not None)]
    except (TypeError, ValueError) as error:
        raise PatchkitError(f"The template {template!r} is not a format string ({error}). {_BRACES}") from None
    if "" in columns:
        raise PatchkitError(f"The template {excerpt(template)} has braces with no column's name in them. {_BRACES}")
    check_columns(table, columns, f"The template {excerpt(template)} asks for it. {_BRACES}")
    return columns


def fill_rows(
    prompt: str, answer: str | Sequence[str], rows: Any, key: str | Sequence[str], separator: str | None, *, skip: bool
) -> list[Row | Invalid]:
    check_separator(separator)
    table = records(rows)
    keys = list(key) if isinstance(key, Iterable) and not isinstance(key, str) else [key]
    if not (columns := _columns(prompt, table)):
        raise PatchkitError(f"The template {excerpt(prompt)} has no column in single braces. {_BRACES}")
    for name in keys or [""]:
        check_choice("key among the prompt's columns:", name, columns)
    if "key" in columns and keys != ["key"]:
        raise PatchkitError("The prompt has a column named 'key' that is not the key. Rename the column.")
    endings = {form: _columns(form, table) for form in listed(answer)}
    if bare := [form for form in endings if any(form.strip() in row for row in table)]:
        raise PatchkitError(f"The answer {bare[0]!r} is a column's name. Write '{{{bare[0].strip()}}}'.")

    def filled(row: dict[str, Any]) -> Row:
        values = {column: cell(row, column) for column in columns}
        if several := [column for column in columns if isinstance(values[column], list)]:
            raise ExampleError(f"the prompt's column {several[0]!r} holds a list. Give each its own row.", "not text")
        text, spans = fill(prompt, values)
        spans["key"] = [place for name in keys for place in spans[name]]
        answers = [option for form, used in endings.items() for option in _alternatives(form, used, row, text)]
        ending = answers[0] if len(answers) == 1 else answers
        example = Example(text, ending, spans=spans, separator=separator, meta=meta_of(row))
        others = tuple(str(values[column]) for column in columns if column not in keys)
        return Row(text, example, key=tuple(str(values[name]) for name in keys), group=others)

    return convert(table, filled, skip=skip)


def _alternatives(template: str, columns: list[str], row: Mapping[str, Any], prompt: str) -> list[str]:
    options = [listed(answer_cell(row, column, prompt)) for column in columns]
    return [fill(template, dict(zip(columns, choice, strict=True)))[0] for choice in product(*options)]
