"""The fields of a result as the header and arrays of a file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.files import FileArrays, FileHeader
from patchkit.results.effects import compact
from patchkit.results.migration import migrated
from patchkit.results.texts import JudgedTexts

Packed = tuple[FileHeader, FileArrays]

_IN_HEADER = ("coords", "info", "prompts", "meta", "ticks")
_AS_ARRAYS = ("numerator", "denominator", "exact", "estimate")
_OF_TEXTS = ("number", "ending", "score")


def pack(fields: Mapping[str, Any]) -> Packed:
    header = {name: fields[name] for name in _IN_HEADER}
    header["baselines"] = list(fields["baselines"])
    arrays = {name: fields[name] for name in _AS_ARRAYS if fields[name] is not None}
    if "denominator" in arrays:
        arrays["denominator"] = compact(arrays["denominator"])
    arrays |= {f"baselines/{name}": values for name, values in fields["baselines"].items()}
    if judged := fields["judged"]:
        header["judged"] = judged.text
        arrays |= {f"judged/{name}": getattr(judged, name) for name in _OF_TEXTS}
    return header, arrays


def unpack(header: FileHeader, arrays: FileArrays) -> dict[str, Any]:
    fields = header | {name: arrays.get(name) for name in _AS_ARRAYS}
    fields["info"] = migrated(header["info"])
    fields["baselines"] = {name: arrays[f"baselines/{name}"] for name in header["baselines"]}
    if "judged" in header:
        fields["judged"] = JudgedTexts(text=header["judged"], **{name: arrays[f"judged/{name}"] for name in _OF_TEXTS})
    if "denominator" in arrays and arrays["denominator"].shape != arrays["numerator"].shape:
        fields["denominator"] = np.broadcast_to(arrays["denominator"], arrays["numerator"].shape)
    return fields


def join(results: Iterable[Packed]) -> tuple[list[FileHeader], FileArrays]:
    """Several results for one file. The names of each one's arrays begin with its number."""
    headers = []
    arrays: FileArrays = {}
    for index, (header, own) in enumerate(results):
        headers.append(header)
        arrays |= {f"{index}/{name}": array for name, array in own.items()}
    return headers, arrays


def split(headers: list[FileHeader], arrays: FileArrays) -> Iterator[Packed]:
    for index, header in enumerate(headers):
        prefix = f"{index}/"
        yield header, {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@contextmanager
def refusing_odd_headers() -> Iterator[None]:
    try:
        yield
    except PatchkitError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise PatchkitError(
            f"The file's header does not describe a result ({error!r}). Copy it again from its source."
        ) from error
