"""A folder that keeps finished work: a manifest, and one file per piece that is never rewritten."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from patchkit.engine.ledger import Piece
from patchkit.errors import PatchkitError
from patchkit.files import read_file, write_file
from patchkit.jobs.identity import Identity, mismatches

_MANIFEST = "manifest.safetensors"


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path).expanduser()
        if self.folder.is_file():
            raise PatchkitError(f"The checkpoint {str(self.folder)!r} is a file. Give a folder, or a new name.")

    def resume(self, identity: Identity) -> dict[str, Any] | None:
        """The selection of examples that the saved sweep made, or None for a new checkpoint."""
        if not (self.folder / _MANIFEST).exists():
            # Hidden files are writes that were cut short.
            if self.folder.exists() and any(not file.name.startswith(".") for file in self.folder.iterdir()):
                raise PatchkitError(
                    f"The folder {str(self.folder)!r} holds files but no checkpoint. Give a new or empty one."
                )
            return None
        manifest, _ = read_file(self.folder / _MANIFEST, "checkpoint")
        if found := mismatches(manifest["identity"], identity):
            raise self.refusal(found)
        return manifest["selection"]

    def refusal(self, differences: list[str]) -> PatchkitError:
        return PatchkitError(
            f"The checkpoint {str(self.folder)!r} is from another sweep, and is left as it is. It differs in "
            f"{'; '.join(differences)}. Repeat the original call, or give another folder."
        )

    def begin(self, identity: Identity, selection: dict[str, Any]) -> None:
        if not (self.folder / _MANIFEST).exists():
            write_file(self.folder / _MANIFEST, "checkpoint", {"identity": identity, "selection": selection}, {})

    def pieces(self, stage: str) -> Iterator[Piece]:
        for file in sorted(self.folder.glob(f"{stage}-*.safetensors")):
            try:
                yield Piece(**read_file(file, "piece")[1])
            except PatchkitError as error:
                raise PatchkitError(f"{error} Delete that one file, and its work is done again.") from None

    def keep(self, stage: str, piece: Piece) -> None:
        arrays = {name: np.asarray(array) for name, array in piece._asdict().items()}
        write_file(self.folder / f"{stage}-{uuid4().hex}.safetensors", "piece", {}, arrays)
