"""Rows of data, and examples made of them by a template."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from string import Formatter
from typing import Any

import numpy as np

from patchkit.errors import PatchkitError, check_choice
from patchkit.tasks.example import Example, naming
from patchkit.tasks.pairing import Row
from patchkit.tasks.text import Range, stripped


def records(rows: Any) -> list[dict[str, Any]]:
    """Rows as dicts, from anything that users keep rows in."""
    if hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    listed = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) else []
    if not listed or not all(isinstance(row, Mapping) for row in listed):
        raise PatchkitError(
            f"rows must be a list of dicts, a DataFrame or one split of a dataset, with at least one row, not "
            f"this {type(rows).__name__}. Read a file first, as with pandas.read_csv or json.load."
        )
    return [{stripped(str(column)): value for column, value in row.items()} for row in listed]


def cell(row: Mapping[str, Any], column: str) -> Any:
    """A cell's value without stray spaces; a list if it holds alternatives."""
    if column not in row:
        raise PatchkitError(f"there is no column {column!r}. Add it, or use one of {list(row)}.")
    return _cleaned(row[column], column)


def _cleaned(value: Any, column: str) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and value:
        return [_cleaned(item, column) for item in value]
    value = stripped(value) if isinstance(value, str) else value
    if repr(value) in ("None", "nan", "<NA>", "NaT", "''", "[]", "()"):
        raise PatchkitError(f"the column {column!r} is empty. Fill the cell or drop the row.")
    if isinstance(value, float) and len(repr(value)) > 16 and abs(value) < 1e30 and float(np.float32(value)) == value:
        value = float(str(np.float32(value)))  # a float32 column hands over 0.1 as 0.10000000149011612
    # One gap in a column, or a spreadsheet, turns its integers into floats.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def fill(template: str, values: Mapping[str, Any]) -> tuple[str, dict[str, list[Range]]]:
    """The filled template, and where each field landed."""
    text = ""
    spans: dict[str, list[Range]] = {}
    for literal, column, spec, _ in Formatter().parse(template):
        text += literal
        if column is not None:
            try:
                piece = format(values[column.strip()], spec or "")
            except (TypeError, ValueError) as error:
                raise PatchkitError(f"the column {column!r} does not fit its format: {error}.") from None
            spans.setdefault(column.strip(), []).append((len(text), len(text) + len(piece)))
            text += piece
    return text, spans


def _columns(template: str) -> list[str]:
    try:
        return [*dict.fromkeys(c.strip() for _, c, _, _ in Formatter().parse(template) if c is not None)]
    except (TypeError, ValueError) as error:
        raise PatchkitError(
            f"The template {template!r} is not a format string ({error}). Write columns as {{name}}, and "
            "double any other brace."
        ) from None


def fill_rows(
    prompt: str, answer: str | Sequence[str], rows: Any, key: str | Sequence[str], separator: str | None
) -> list[Row]:
    keys = list(key) if isinstance(key, Iterable) and not isinstance(key, str) else [key]
    columns = _columns(prompt)
    for name in keys or [""]:
        check_choice("key among the prompt's columns:", name, columns)
    if "key" in columns and keys != ["key"]:
        raise PatchkitError("The prompt has a column named 'key' that is not the key. Rename the column.")
    forms: Any = answer if isinstance(answer, list | tuple) else [answer]
    endings = {form: _columns(form) for form in forms}
    filled = []
    for index, row in enumerate(records(rows)):
        with naming(f"Row {index}"):
            values = {column: cell(row, column) for column in columns}
            if several := [column for column in columns if isinstance(values[column], list)]:
                raise PatchkitError(f"the prompt's column {several[0]!r} holds a list. Give each its own row.")
            if bare := [form for form in forms if form.strip() in row]:
                raise PatchkitError(f"the answer {bare[0]!r} is a column's name. Write '{{{bare[0].strip()}}}'.")
            text, spans = fill(prompt, values)
            spans["key"] = [place for name in keys for place in spans[name]]
            answers = [option for form, used in endings.items() for option in _alternatives(form, used, row)]
            example = Example(text, answers[0] if len(answers) == 1 else answers, spans=spans, separator=separator)
        others = tuple(str(values[column]) for column in columns if column not in keys)
        filled.append(Row(example, key=tuple(str(values[name]) for name in keys), group=others))
    return filled


def _alternatives(template: str, columns: list[str], row: Mapping[str, Any]) -> list[str]:
    options = [value if isinstance(value := cell(row, column), list) else [value] for column in columns]
    return [fill(template, dict(zip(columns, choice, strict=True)))[0] for choice in product(*options)]
