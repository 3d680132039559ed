"""A DataFrame of generated texts. It is imported only when one is made, since pandas is slow to load."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import pandas

from patchkit.display import as_plain_html
from patchkit.tasks.preview import visible

Key = TypeVar("Key", str, tuple[str, str])
_SHOWN_CHARACTERS = 200


class TextFrame(pandas.DataFrame):
    """It shows more of a text than pandas would, and shows mathematics and control characters as they were written."""

    @property
    def _constructor(self) -> type["TextFrame"]:
        return TextFrame

    def __repr__(self) -> str:
        with _wide():
            return repr(self._shown())

    def _repr_html_(self) -> str | None:
        with _wide():
            html = self._shown()._repr_html_()
        return html and as_plain_html(html)

    def _shown(self) -> pandas.DataFrame:
        shown = pandas.DataFrame(self).copy()
        for column in {"text", "prompt"}.intersection(shown):
            shown[column] = shown[column].map(lambda text: visible(text) if isinstance(text, str) else text)
        return shown


def stacked(tables: Mapping[Key, pandas.DataFrame], names: Sequence[str]) -> pandas.DataFrame:
    """One below the other, with their keys in the first columns."""
    return pandas.concat(tables, names=names).reset_index(list(names)).reset_index(drop=True)


def _wide() -> AbstractContextManager[None]:
    width = pandas.get_option("display.max_colwidth")
    width = width and max(width, _SHOWN_CHARACTERS)
    return pandas.option_context("display.max_colwidth", width, "display.max_columns", None)
