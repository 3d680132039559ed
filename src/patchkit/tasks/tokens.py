"""Token ids that stand in for text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from patchkit.errors import is_integer
from patchkit.tasks.invalid import ExampleError


@dataclass(frozen=True, init=False, repr=False)
class Tokens:
    """Token ids in place of a prompt, counterfactual, answer or foil. They run as given, with no BOS added.

    Args:
        ids: One id, or a list, array or tensor of them.
    """

    ids: tuple[int, ...]

    def __init__(self, ids: Any) -> None:
        listed = plain(ids)
        listed = listed if isinstance(listed, Sequence) and not isinstance(listed, bytes) else [listed]
        if len(listed) == 1 and isinstance(listed[0], list):  # a tokenizer's batch of one
            listed = listed[0]
        if not listed or not all(is_integer(token) and 0 <= token < 2**32 for token in listed):
            raise ExampleError(
                f"token ids must be one or more whole numbers from 0 up, not {ids!r}. Give those of one text, "
                "as tokenizer.encode does.",
                "not token ids",
            )
        object.__setattr__(self, "ids", tuple(map(int, listed)))

    def __repr__(self) -> str:
        return f"Tokens({list(self.ids)})"


def plain(value: Any) -> Any:
    """An array, Series or tensor as a list, and a NumPy number as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value
