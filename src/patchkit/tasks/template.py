"""Examples made of rows by a template."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, product
from string import Formatter
from typing import Any, NamedTuple

from patchkit.errors import PatchkitError, check_choice, excerpt
from patchkit.tasks.example import Example, check_separator
from patchkit.tasks.invalid import ExampleError, Invalid
from patchkit.tasks.pairing import Row
from patchkit.tasks.rows import (
    answer_cell,
    cell,
    check_columns,
    convert,
    leading_spaces,
    listed,
    meta_of,
    plain_breaks,
    records,
    unpadded_end,
)
from patchkit.tasks.text import SPACES, UNSEEN, Range, stripped
from patchkit.tasks.tokens import Tokens

_FORMATTER = Formatter()
_BREAKS = tuple(" \t\n.,:;?!)\"'")
_BRACES = 'Write a column as {name}, and double any other brace, as in \'{{"city": "{name}"}}\'.'


class Margins(NamedTuple):
    """The white space at the edges of a cell that is part of the data."""

    before: str = ""
    after: str = ""


def fill(
    template: str, values: Mapping[str, Any], margins: Mapping[str, Margins] | None = None
) -> tuple[str, dict[str, list[Range]]]:
    """The filled template, and where each field landed. A margin gives way where the template has its own break."""
    text = after = ""
    spans: dict[str, list[Range]] = {}
    for literal, column, spec, conversion in _FORMATTER.parse(template):
        text += literal if literal.startswith(_BREAKS) else after + literal
        after = ""
        if column is not None:
            name = column.strip()
            before, after = (margins or {}).get(name, Margins())
            if not text.endswith(" "):
                text += before
            if isinstance(values[name], Tokens):
                raise ExampleError(f"the column {name!r} holds Tokens. Give text, or use Task.from_pairs.", "not text")
            try:
                piece = format(_FORMATTER.convert_field(values[name], conversion), spec or "")
            except (TypeError, ValueError) as error:
                raise ExampleError(f"the column {column!r} does not fit its format: {error}.", "wrong format") from None
            spans.setdefault(name, []).append((len(text), len(text) + len(piece)))
            text += piece
    return text + after, spans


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
    if not (columns := _columns(prompt, table.rows)):
        raise PatchkitError(f"The template {excerpt(prompt)} has no column in single braces. {_BRACES}")
    for name in keys or [""]:
        check_choice("key among the prompt's columns:", name, columns)
    if "key" in columns and keys != ["key"]:
        raise PatchkitError("The prompt has a column named 'key' that is not the key. Rename the column.")
    endings = {form: _columns(form, table.rows) for form in listed(answer)}
    if bare := [form for form in endings if any(form.strip() in row for row in table.rows)]:
        raise PatchkitError(f"The answer {bare[0]!r} is a column's name. Write '{{{bare[0].strip()}}}'.")
    spaced = set(filter(table.is_spaced, chain(columns, *endings.values())))
    # A line break in one cell of many is a slip, unless the prompt would begin or end with it, as in from_pairs.
    fields = [(literal, (column or "").strip()) for literal, column, *_ in _FORMATTER.parse(prompt)]
    opens_line = {c for c in columns if fields[0] == ("", c) or all(text[0] in "\r\n" for text in table.texts(c))}
    ends_line = {c for c in columns if fields[-1][1] == c or all(text[-1] == "\n" for text in table.texts(c))}

    def margins(column: str, typed: object) -> Margins:
        if not isinstance(typed, str):
            return Margins()
        before, _, after = unpadded_end(plain_breaks(typed.lstrip(SPACES + UNSEEN))).partition(_inner(typed))
        lead = leading_spaces(typed) if column in spaced else ""
        return Margins(lead + before if column in opens_line else lead, after if column in ends_line else "")

    def filled(row: dict[str, Any]) -> Row:
        values = {column: cell(row, column, _inner) for column in columns}
        if several := [column for column in columns if isinstance(values[column], list)]:
            raise ExampleError(f"the prompt's column {several[0]!r} holds a list. Give each its own row.", "not text")
        text, spans = fill(prompt, values, {column: margins(column, row[column]) for column in columns})
        spans["key"] = [place for name in keys for place in spans[name]]
        answers = [each for form, used in endings.items() for each in _alternatives(form, used, row, text, spaced)]
        ending = answers[0] if len(answers) == 1 else answers
        example = Example(text, ending, spans=spans, separator=separator, meta=meta_of(row))
        others = tuple(str(values[column]) for column in columns if column not in keys)
        return Row(text, example, key=tuple(str(values[name]) for name in keys), group=others)

    return convert(table.rows, filled, skip=skip)


def _inner(text: str) -> str:
    return plain_breaks(stripped(text))


def _alternatives(
    template: str, columns: list[str], row: Mapping[str, Any], prompt: str, spaced: set[str]
) -> list[str]:
    options = [listed(answer_cell(row, column, prompt, _inner)) for column in columns]
    margins = {column: Margins(" ") for column in spaced}
    return [fill(template, dict(zip(columns, choice, strict=True)), margins)[0] for choice in product(*options)]
