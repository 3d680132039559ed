"""A result as the header and arrays of a file."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.results.contrasts import contrast
from patchkit.results.effects import compact
from patchkit.results.migration import migrated
from patchkit.results.record import AnyRecord, Record

FileHeader = dict[str, Any]
Arrays = dict[str, np.ndarray]

_ARRAYS = ("numerator", "denominator", "exact", "estimate")


def pack(result: Record, prefix: str = "") -> tuple[FileHeader, Arrays]:
    if result.sides:
        headers, arrays = pack_all(result.sides, prefix)
        return {"sides": headers, "info": result.info}, arrays
    arrays = {name: array for name in _ARRAYS if (array := getattr(result, name)) is not None}
    if result.denominator is not None:
        arrays["denominator"] = compact(result.denominator)
    arrays |= {f"baselines/{name}": values for name, values in result.baselines.items()}
    header = {name: getattr(result, name) for name in ("coords", "info", "prompts", "meta", "ticks")}
    return {**header, "baselines": list(result.baselines)}, {prefix + name: array for name, array in arrays.items()}


def pack_all(results: Iterable[Record], prefix: str = "") -> tuple[list[FileHeader], Arrays]:
    packed = [pack(result, f"{prefix}{index}/") for index, result in enumerate(results)]
    return [header for header, _ in packed], {name: array for _, arrays in packed for name, array in arrays.items()}


def unpack(kind: type[AnyRecord], header: FileHeader, arrays: Arrays, prefix: str = "") -> AnyRecord:
    try:
        return _unpack(kind, header, arrays, prefix)
    except PatchkitError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise PatchkitError(
            f"The file's header does not describe a result ({error!r}). Copy it again from its source."
        ) from error


def _unpack(kind: type[AnyRecord], header: FileHeader, arrays: Arrays, prefix: str) -> AnyRecord:
    if "sides" in header:
        difference = contrast(*unpack_all(kind, header["sides"], arrays, prefix))
        difference.info = header["info"]
        return difference
    fields: dict[str, Any] = {**header, **{name: arrays.get(prefix + name) for name in _ARRAYS}}
    fields["info"] = migrated(header["info"])
    fields["baselines"] = {name: arrays[f"{prefix}baselines/{name}"] for name in header["baselines"]}
    if fields["denominator"] is not None and fields["denominator"].shape != fields["numerator"].shape:
        fields["denominator"] = np.broadcast_to(fields["denominator"], fields["numerator"].shape)
    return kind(**fields)


def unpack_all(kind: type[AnyRecord], headers: list[FileHeader], arrays: Arrays, prefix: str = "") -> list[AnyRecord]:
    return [unpack(kind, header, arrays, f"{prefix}{index}/") for index, header in enumerate(headers)]
