"""What is known of an example besides its text, as values that any file can hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from patchkit.tasks.invalid import ExampleError
from patchkit.tasks.lookalikes import plain_form
from patchkit.tasks.tokens import plain

MetaValue = str | int | float | bool | None


def plain_meta(meta: object) -> dict[str, MetaValue]:
    if meta is None:
        return {}
    if not isinstance(meta, Mapping) or not all(isinstance(column, str) for column in meta):
        raise ExampleError(f'meta must be a dict with names as keys, such as {{"number": "plural"}}, not {meta!r}.')
    values = {str(column): plain_value(value) for column, value in meta.items()}
    # Texts that print alike are one group.
    return {column: plain_form(value) if isinstance(value, str) else value for column, value in values.items()}


def plain_value(value: Any) -> MetaValue:
    if value is None or type(value) in (str, int, bool):
        return value
    if not isinstance(value, np.datetime64 | np.timedelta64):  # which would become counts of nanoseconds
        value = plain(value)
    if isinstance(value, float):
        return None if np.isnan(value) else float(value)
    if value is None or type(value) in (int, bool):
        return value
    text = str(value)
    return None if text in ("<NA>", "NaT") and not isinstance(value, str) else text
