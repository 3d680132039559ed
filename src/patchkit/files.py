"""patchkit's files: safetensors with a JSON header, versioned and written atomically."""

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

FORMAT_VERSION = 1
FilePath = str | os.PathLike[str]


def write_file(path: FilePath, kind: str, header: Any, arrays: Mapping[str, np.ndarray]) -> None:
    path = Path(path).expanduser()
    metadata = {
        "format": "patchkit",
        "version": str(FORMAT_VERSION),
        "kind": kind,
        "header": json.dumps(header, default=_plain),
    }
    content = save({name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata)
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


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise PatchkitError(f"{value!r} cannot be saved. Keep info to numbers, text, lists and dicts.")


def read_file(path: FilePath, kind: str) -> tuple[Any, dict[str, np.ndarray]]:
    name = repr(os.fspath(path))
    try:
        with safe_open(Path(path).expanduser(), framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "patchkit":
                raise PatchkitError(f"{name} is a safetensors file that patchkit did not write. Check the path.")
            if int(metadata["version"]) > FORMAT_VERSION:
                raise PatchkitError(
                    f"{name} has format version {metadata['version']}, and this patchkit reads up to "
                    f"{FORMAT_VERSION}. Upgrade patchkit."
                )
            if (found := metadata["kind"]) != kind:
                remedy = f"Open it with {found}.load." if found in ("Result", "Comparison") else "Check the path."
                raise PatchkitError(f"{name} holds a {found}, not a {kind}. {remedy}")
            return json.loads(metadata["header"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except PatchkitError:
        raise
    except OSError as error:
        raise PatchkitError(f"Could not read {name} ({error}). Check the path.") from error
    except (SafetensorError, KeyError, ValueError) as error:
        raise PatchkitError(
            f"{name} is truncated, damaged or not a patchkit file ({error}). Copy it again from its source."
        ) from error
