"""Numbers, lists and tables as text, for a terminal and for a notebook. Users' text is escaped here, once."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from patchkit.errors import PatchkitError
from patchkit.tasks.preview import visible


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


DisplayBlock = str | TextTable
MethodLabels = tuple[str, str]  # the labels of a corruption and a metric

_LONGEST_QUOTATION = 300


class UnknownKeyError(PatchkitError, KeyError):
    """A refusal that `in` and `get` understand."""

    __str__ = PatchkitError.__str__  # KeyError would put the message in quotes


class Displayed:
    """Gives a class both reprs from its `_blocks`."""

    def _blocks(self) -> Sequence[DisplayBlock]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(_as_text, self._blocks())).strip().replace("\n\n\n", "\n\n")

    def _repr_html_(self) -> str:
        return as_plain_html("".join(map(_as_html, self._blocks())))


def as_plain_html(html: str) -> str:
    """The classes keep MathJax from reading a prompt's dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0:.3g}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def quantified(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quoted(text: str) -> str:
    """The end of a long prompt is what the answer follows, so the middle is left out."""
    if len(text) > _LONGEST_QUOTATION:
        text = f"{text[: _LONGEST_QUOTATION // 2]} … {text[-_LONGEST_QUOTATION // 2 :]}"
    return f'"{visible(text)}"'


def some(names: Sequence[str], most: int) -> str:
    return listed(names if len(names) <= most else [*names[:most], f"{len(names) - most:,} more"])


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def described(labels: Mapping[str, object]) -> str:
    """Such as "number = plural, layer = 9"."""
    return ", ".join(f"{name} = {shortened(str(value), 40)}" for name, value in labels.items())


def merged_warnings(warnings: Mapping[str, Sequence[str]]) -> list[str]:
    """Each warning once, with the names of the results that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for name, own in warnings.items():
        for warning in own:
            concerned.setdefault(warning, []).append(name)
    return [
        f"Warning{'' if len(names) == len(warnings) else ' for ' + listed(names)}: {warning}"
        for warning, names in concerned.items()
    ]


def method_name(method: MethodLabels) -> str:
    return f"{method[1]} under {method[0]}"


def _as_text(block: DisplayBlock) -> str:
    if isinstance(block, str):
        return textwrap.fill(
            visible(block), 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    rows = [[visible(cell) for cell in row] for row in (block.header, *block.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
    return "\n" + "\n".join(lines) + "\n"


def _as_html(block: DisplayBlock) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(visible(c))}</{tag}>' for c in cells) + "</tr>"

    if isinstance(block, str):
        return f'<p style="margin:0.4em 0">{escape(visible(block))}</p>'
    body = "".join(row("td", cells) for cells in block.rows)
    return f'<table style="margin:0.6em 0"><thead>{row("th", block.header)}</thead><tbody>{body}</tbody></table>'
