"""A folder that keeps finished work: a manifest, and files that are each written once."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.files import read_file, write_file
from patchkit.jobs.identity import Identity, as_version_2, digest, mismatches
from patchkit.jobs.ledger import Decision, Ledger, Piece

_MANIFEST = "manifest.safetensors"
_DELETE_IT = "Delete that one file, and its work is done again."


class Origin(NamedTuple):
    """How a piece was computed."""

    tier: str
    rounding_error: float


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path).expanduser()
        if self.folder.is_file():
            raise PatchkitError(f"The checkpoint {str(self.folder)!r} is a file. Give a folder, or a new name.")

    @property
    def is_begun(self) -> bool:
        return (self.folder / _MANIFEST).exists()

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        return read_file(self.folder / _MANIFEST, "checkpoint")[0]

    @cached_property
    def _sweep(self) -> str:
        """The mark of this folder's files."""
        return digest(json.dumps(self._manifest, sort_keys=True))

    @property
    def _is_version_1(self) -> bool:
        return "precision" not in self._manifest["identity"]

    def resume(self, identity: Identity) -> dict[str, Any] | None:
        """The selection of examples that the saved sweep made, or None for a new checkpoint."""
        # Hidden files are the lock, and writes that were cut short.
        has_files = self.folder.exists() and any(not file.name.startswith(".") for file in self.folder.iterdir())
        if not self.is_begun:
            if has_files:
                raise PatchkitError(
                    f"The folder {str(self.folder)!r} holds files but no checkpoint. Give a new or empty one."
                )
            return None
        saved = self._manifest["identity"]
        if found := mismatches(as_version_2(saved) if self._is_version_1 else saved, identity):
            raise self.refusal(found)
        return self._manifest["selection"]

    def refusal(self, differences: list[str]) -> PatchkitError:
        return PatchkitError(
            f"The checkpoint {str(self.folder)!r} is from another sweep, and is left as it is. It differs in "
            f"{'; '.join(differences)}. Repeat the original call, or give another folder."
        )

    def begin(self, identity: Identity, selection: dict[str, Any]) -> None:
        """Claim the folder. Another job may have done so since `resume` looked."""
        from filelock import FileLock

        if not self.is_begun:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with FileLock(self.folder / ".lock"):
                    if not self.is_begun:
                        write_file(
                            self.folder / _MANIFEST, "checkpoint", {"identity": identity, "selection": selection}, {}
                        )
            except OSError as error:
                raise PatchkitError(
                    f"Could not write to {str(self.folder)!r}: {error}. Choose another folder."
                ) from error
        saved = self.resume(identity) or {}
        if dict(saved["dropped"]) != dict(selection["dropped"]):
            raise self.refusal(["the examples that its filter kept"])

    def pieces(self, stage: str, ledger: Ledger) -> Iterator[tuple[Piece, Origin | None]]:
        """The stage's pieces, but for those of a tier that later failed its audit. Version 1 has no origins."""
        failed = self.failed_tiers()
        for file in sorted(self.folder.glob(f"{stage}-*.safetensors")):
            header, arrays = self._read(file, "piece")
            origin = Origin(**header["origin"]) if header else None
            if origin is None:  # there the signatures were the last of the baselines
                arrays |= {"baselines": arrays["baselines"][:, :-1], "signatures": arrays["baselines"][:, -1]}
            if not ledger.fits(piece := Piece(**arrays)):
                raise PatchkitError(f"{str(file)!r} is from another sweep. {_DELETE_IT}")
            if origin is None or origin.tier not in failed:
                yield piece, origin

    def keep(self, stage: str, piece: Piece, origin: Origin) -> None:
        arrays = {name: np.asarray(array) for name, array in piece._asdict().items()}
        self._write(f"{stage}-{uuid4().hex}", "piece", {"origin": origin._asdict()}, arrays)

    def decision(self, stage: str) -> Decision | None:
        if (file := self.folder / f"precision-{stage}.safetensors").exists():
            return Decision(**self._read(file, "note")[0]["decision"])
        return Decision() if self.is_begun and self._is_version_1 else None

    def keep_decision(self, stage: str, decision: Decision) -> None:
        if decision != Decision() and (saved := self.decision(stage)) != decision:
            if saved is not None:
                raise self.refusal(["the precision"])
            self._write(f"precision-{stage}", "note", {"decision": asdict(decision)}, {})

    def failed_tiers(self) -> dict[str, str]:
        notes = (self._read(file, "note")[0] for file in self.folder.glob("failed-*.safetensors"))
        return {note["tier"]: note["reason"] for note in notes}

    def keep_failure(self, tier: str, reason: str) -> None:
        if self.is_begun:
            self._write(f"failed-{tier}", "note", {"tier": tier, "reason": reason}, {})

    def _write(self, name: str, kind: str, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        write_file(self.folder / f"{name}.safetensors", kind, {"sweep": self._sweep, **header}, arrays)

    def _read(self, file: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            header, arrays = read_file(file, kind)
        except PatchkitError as error:
            raise PatchkitError(f"{error} {_DELETE_IT}") from None
        if header.get("sweep") != self._sweep and (header or not self._is_version_1):
            raise PatchkitError(f"{str(file)!r} is from another sweep. {_DELETE_IT}")
        return header, arrays
