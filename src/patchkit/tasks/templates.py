"""Examples from format strings, filled from the rows of a table."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, product
from typing import cast

from patchkit.errors import PatchkitError, check_choice, excerpt
from patchkit.tasks.chat import Chat, Messages, checked_messages, is_chat
from patchkit.tasks.example import Example, Invalid, SpanPart, check_separator
from patchkit.tasks.pairing import Row
from patchkit.tasks.tables import (
    DataTable,
    TableRow,
    answer_cell,
    cell,
    leading_spaces,
    listed,
    meta_of,
    plain_breaks,
    unpadded_end,
)
from patchkit.tasks.text import FORMATTER, SPACES, UNSEEN, ExampleError, Margins, fill, stripped

_BRACES = 'Write a column as {name}, and double any other brace, as in \'{{"city": "{name}"}}\'.'


def _template_columns(template: str, table: DataTable) -> list[str]:
    try:
        columns = [column.strip() for _, column, *_ in FORMATTER.parse(template) if column is not None]
    except (TypeError, ValueError) as error:
        raise PatchkitError(f"The template {template!r} is not a format string ({error}). {_BRACES}") from None
    if "" in columns:
        raise PatchkitError(f"The template {excerpt(template)} has braces with no column's name in them. {_BRACES}")
    table.check(columns, f"The template {excerpt(template)} asks for it. {_BRACES}")
    return list(dict.fromkeys(columns))


def fill_rows(
    prompt: str | Messages,
    answer: str | Sequence[str] | None,
    rows: object,
    key: str | Sequence[str],
    separator: str | None,
    *,
    skip: bool,
) -> list[Row | Invalid]:
    """Each row written into the templates of the prompt and the answer."""
    check_separator(separator)
    table = DataTable(rows)
    keys = list(key) if isinstance(key, Iterable) and not isinstance(key, str) else [key]
    form = Chat(checked_messages("The template", prompt)) if is_chat(prompt) else cast(str, prompt)
    columns = _template_columns(str(form) if isinstance(form, Chat) else form, table)
    if not columns:
        raise PatchkitError(f"The template {excerpt(str(form))} has no column in single braces. {_BRACES}")
    for name in keys or [""]:
        check_choice("key among the prompt's columns:", name, columns)
    if "key" in columns and keys != ["key"]:
        raise PatchkitError("The prompt has a column named 'key' that is not the key. Rename the column.")
    endings = {ending: _template_columns(ending, table) for ending in ([] if answer is None else listed(answer))}
    if bare := [ending for ending in endings if table.has(ending.strip())]:
        raise PatchkitError(f"The answer {bare[0]!r} is a column's name. Write '{{{bare[0].strip()}}}'.")
    spaced = set(filter(table.is_spaced, chain(columns, *endings.values())))
    # A line break in one cell of many is a slip, unless the prompt would begin or end with it, as in from_pairs.
    first, last = _columns_at_edges(form)
    opens_line = {name for name in columns if name == first or all(text[0] in "\r\n" for text in table.texts(name))}
    ends_line = {name for name in columns if name == last or all(text[-1] == "\n" for text in table.texts(name))}

    def margins(column: str, typed: object) -> Margins:
        if not isinstance(typed, str):
            return Margins()
        before, _, after = unpadded_end(plain_breaks(typed.lstrip(SPACES + UNSEEN))).partition(_inner(typed))
        lead = leading_spaces(typed) if column in spaced else ""
        return Margins(lead + before if column in opens_line else lead, after if column in ends_line else "")

    def filled(row: TableRow) -> Row:
        values = {column: cell(row, column, _inner) for column in columns}
        if several := [column for column in columns if isinstance(values[column], list)]:
            raise ExampleError(f"the prompt's column {several[0]!r} holds a list. Give each its own row.", "not text")
        own, spans = _filled_prompt(form, values, {column: margins(column, row[column]) for column in columns})
        text = str(own)
        spans["key"] = [place for name in keys for place in spans[name]]
        answers = [
            each for ending, used in endings.items() for each in _filled_answers(ending, used, row, text, spaced)
        ]
        right = answers[0] if len(answers) == 1 else answers
        written = own.messages if isinstance(own, Chat) else own
        example = Example(
            written, None if answer is None else right, spans=spans, separator=separator, meta=meta_of(row)
        )
        others = tuple(str(values[column]) for column in columns if column not in keys)
        return Row(example, key=tuple(str(values[name]) for name in keys), group=others)

    return table.convert(filled, skip=skip)


def _columns_at_edges(template: str | Chat) -> tuple[str, str]:
    """Those that the prompt begins and ends with, if any. A chat has an edge only in a reply that it has begun."""
    fields = [(literal, (column or "").strip()) for literal, column, *_ in FORMATTER.parse(str(template))]
    literal, first = fields[0]
    _, last = fields[-1]
    if isinstance(template, Chat):
        return "", last if template.messages[-1]["role"] == "assistant" else ""
    return "" if literal else first, last


def _filled_prompt(
    template: str | Chat, values: TableRow, margins: Mapping[str, Margins]
) -> tuple[str | Chat, dict[str, list[SpanPart]]]:
    """With the span of each column."""
    if isinstance(template, str):
        text, ranges = fill(template, values, margins)
        return text, {name: [*own] for name, own in ranges.items()}
    contents = {}
    spans: dict[str, list[SpanPart]] = {}
    for number, content in enumerate(template.contents):
        if content:
            contents[number], ranges = fill(content, values, margins)
            for name, own in ranges.items():
                spans.setdefault(name, []).extend((number, *place) for place in own)
    return template.with_contents(contents), spans


def _inner(text: str) -> str:
    return plain_breaks(stripped(text))


def _filled_answers(template: str, columns: list[str], row: TableRow, prompt: str, spaced: set[str]) -> list[str]:
    options = [listed(answer_cell(row, column, prompt, _inner)) for column in columns]
    margins = {column: Margins(" ") for column in spaced}
    return [fill(template, dict(zip(columns, choice, strict=True)), margins)[0] for choice in product(*options)]
