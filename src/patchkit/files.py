"""patchkit's files: safetensors with a JSON header, versioned, checksummed and written atomically."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from patchkit.errors import PatchkitError

FORMAT_VERSION = 2
FilePath = str | os.PathLike[str]
FileHeader = dict[str, Any]  # JSON
FileArrays = dict[str, np.ndarray]
# The header is an array, since safetensors limits its metadata to 100 MB and prompts can take more.
_HEADER = "__header__"


def write_file(path: FilePath, kind: str, header: object, arrays: Mapping[str, np.ndarray]) -> None:
    text = json.dumps(header, default=_plain, ensure_ascii=False).encode("utf-8", "surrogatepass")
    stored = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    stored[_HEADER] = np.frombuffer(text, np.uint8)
    metadata = {"format": "patchkit", "version": str(FORMAT_VERSION), "kind": kind, "sha256": _checksum(kind, stored)}
    write_atomically(path, save(stored, metadata))


def write_atomically(path: FilePath, content: bytes) -> None:
    path = Path(path).expanduser()
    unfinished = path.parent / f".{uuid4().hex}.unfinished"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise PatchkitError(
            f"Could not write {str(path)!r}: {error.strerror}. What was saved before is intact. "
            "Free some space or choose another path, and repeat the call."
        ) from error
    finally:
        with suppress(OSError):
            unfinished.unlink()


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise PatchkitError(f"{value!r} cannot be saved. Keep info to numbers, text, lists and dicts.")


def _checksum(kind: str, arrays: Mapping[str, np.ndarray]) -> str:
    """Covers names, types and shapes too: damage to those would give the same bytes another meaning."""
    digest = hashlib.sha256(f"{kind}\n".encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def read_file(path: FilePath, kind: str) -> tuple[FileHeader, FileArrays]:
    name = repr(os.fspath(path))
    try:
        with safe_open(Path(path).expanduser(), framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_format(name, metadata)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        header = _take_header(metadata, arrays)
        found = metadata["kind"]
    except PatchkitError:
        raise
    except OSError as error:
        raise PatchkitError(f"Could not read {name} ({error}). Check the path.") from error
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise PatchkitError(
            f"{name} is truncated, damaged or not a patchkit file ({error}). Copy it again from its source."
        ) from error
    if found != kind:
        remedy = f"Open it with {found}.load." if found in ("Result", "Comparison", "Subspaces") else "Check the path."
        raise PatchkitError(f"{name} holds a {found}, not a {kind}. {remedy}")
    return header, arrays


def _check_format(name: str, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != "patchkit":
        raise PatchkitError(f"{name} is a safetensors file that patchkit did not write. Check the path.")
    if int(metadata["version"]) > FORMAT_VERSION:
        raise PatchkitError(
            f"{name} has format version {metadata['version']}, and this patchkit reads up to "
            f"{FORMAT_VERSION}. Upgrade patchkit."
        )


def _take_header(metadata: Mapping[str, str], arrays: FileArrays) -> FileHeader:
    if metadata["version"] == "1":  # which has no checksum
        return json.loads(metadata["header"])
    if metadata["version"] != "2" or metadata["sha256"] != _checksum(metadata["kind"], arrays):
        raise ValueError("its checksum does not match")
    return json.loads(arrays.pop(_HEADER).tobytes())
