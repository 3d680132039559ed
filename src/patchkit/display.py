"""Text and tables that show in a terminal and in a notebook. Users' text is escaped here, once."""

import textwrap
from collections.abc import Mapping, Sequence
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
        # The classes keep MathJax from reading a prompt's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_as_html, self._blocks()))}</div>'


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0:.3g}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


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
