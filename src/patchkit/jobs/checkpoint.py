"""A folder that keeps finished work: a manifest, and files that are each written once."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from patchkit.errors import PatchkitError, UnfitError
from patchkit.files import FileArrays, FileHeader, read_file, write_file
from patchkit.jobs.identity import Identity, digest, identify, mismatches
from patchkit.jobs.released import Released, SavedSelection, is_released
from patchkit.jobs.selection import Selection
from patchkit.jobs.stage import Decision, Piece, Stage
from patchkit.jobs.studies import Job
from patchkit.jobs.variables import Variables, differing, read_variables
from patchkit.runtime.engine import Tier
from patchkit.runtime.lockstep import by_first, is_first
from patchkit.runtime.runner import Runner

_MANIFEST = "manifest"
_RESUMED = "manifest-resumed"  # today's, in a folder that a released version began
_DELETE_IT = "Delete that one file, and its work is done again."


class PieceOrigin(NamedTuple):
    """How a piece was computed."""

    tier: str | None = None
    rounding_error: float = 0.0
    variables: str | None = None  # the digest that names their note


class SavedFile(NamedTuple):
    path: Path
    header: FileHeader
    arrays: FileArrays
    origin: PieceOrigin
    doubts: set[str]  # the variables that may have had other values then


class Saved(NamedTuple):
    piece: Piece
    rounding_error: float
    doubts: set[str]


@contextmanager
def shared_work(job: Job) -> Iterator["Checkpoint | None"]:
    """For a job that shares its work with other ranks or earlier calls, which must then be the same job."""
    identity = identify(job)
    if found := mismatches(job.runner.ranks.gather(identity)[0], identity):
        raise PatchkitError(f"This rank and rank 0 differ in {'; '.join(found)}. Make the same call on all.")
    if job.request.checkpoint is None:
        yield None
        return
    checkpoint = Checkpoint(Path(job.request.checkpoint).expanduser(), job, identity)
    is_refused = False
    try:
        checkpoint.selection()  # which refuses another sweep's folder
        for dropped in job.runner.ranks.gather(checkpoint.dropped_tiers()):
            job.runner.dropped_tiers.update(dropped)
        yield checkpoint
    except PatchkitError:
        is_refused = True  # and the folder is left as it is
        raise
    finally:
        if is_first() and not is_refused:  # a function that fails may change a variable as it does so
            with suppress(PatchkitError, RuntimeError):  # a full disk or a broken device must not hide the outcome
                checkpoint.keep_state()


class Checkpoint:
    def __init__(self, folder: Path, job: Job, identity: Identity) -> None:
        self.folder = folder
        self._job = job
        self._identity = identity
        self._variables = read_variables(job)
        self._selection: SavedSelection | None = None
        self._manifests: dict[str, FileHeader] = {}
        self._retried: set[Tier] = set()
        self._marks: dict[str, str] = {}  # of the files that belong to each manifest

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _manifest(self, name: str) -> FileHeader | None:
        if name not in self._manifests and self._file(name).exists():
            self._manifests[name] = read_file(self._file(name), "checkpoint")[0]
            self._marks[name] = digest(json.dumps(self._manifests[name], sort_keys=True))
        return self._manifests.get(name)

    @property
    def _released(self) -> Released | None:
        first = self._manifest(_MANIFEST)
        return self._as_released if first and is_released(first["identity"]) else None

    @cached_property
    def _as_released(self) -> Released:
        first = self._manifests[_MANIFEST]
        return Released(first["identity"], first["selection"], self._job, self._identity)

    @property
    def _todays(self) -> str:
        """The name of the manifest that today's work belongs to."""
        return _RESUMED if self._released else _MANIFEST

    @by_first
    def selection(self) -> Selection | None:
        """The one that the saved sweep made, if any rank finds one."""
        saved = next(filter(None, self._job.runner.ranks.gather(self._saved_selection())), None)
        return saved and Selection(dict(saved["dropped"]), saved["accuracy"])

    def _saved_selection(self) -> SavedSelection | None:
        # Hidden files are the lock, and writes that were cut short.
        has_files = self.folder.exists() and any(not file.name.startswith(".") for file in self.folder.iterdir())
        if self._manifest(_MANIFEST) is None:
            if has_files:
                raise PatchkitError(
                    f"The folder {str(self.folder)!r} holds files but no checkpoint. Give a new or empty one."
                )
            return None
        if manifest := self._manifest(self._todays):
            if found := mismatches(manifest["identity"], self._identity):
                raise self.refusal(found)
            return manifest["selection"]
        if found := mismatches(self._as_released.identity, self._identity):
            raise self.refusal(found)
        return self._as_released.selection

    def refusal(self, differences: list[str]) -> PatchkitError:
        return PatchkitError(
            f"The checkpoint {str(self.folder)!r} is from another sweep, and is left as it is. It differs in "
            f"{'; '.join(differences)}. Repeat the original call, or give another folder."
        )

    @by_first
    def begin(self, selection: Selection) -> None:
        """A released folder is claimed only with the first new piece, once its saved work has been checked."""
        self._selection = SavedSelection(dropped=sorted(selection.dropped.items()), accuracy=selection.accuracy)
        if self._released is None:
            self._claim()

    def _claim(self) -> None:
        """Another job may have done so since this one looked."""
        from filelock import FileLock

        assert self._selection is not None
        if not (file := self._file(self._todays)).exists():
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with FileLock(self.folder / ".lock"):
                    if not file.exists():
                        manifest = {"identity": self._identity, "selection": self._selection}
                        write_file(file, "checkpoint", manifest, {})
            except OSError as error:
                raise PatchkitError(
                    f"Could not write to {str(self.folder)!r}: {error}. Choose another folder."
                ) from error
        if (saved := self._saved_selection()) and dict(saved["dropped"]) != dict(self._selection["dropped"]):
            raise self.refusal(["the examples that its filter kept"])

    @by_first
    def pieces(self, stage: Stage) -> Iterator[Saved]:
        """The stage's pieces that still hold, which those of a tier that has been dropped do not."""
        for file, header, arrays, origin, doubts in self.saved_files(stage.name):
            if self._is_released(header):
                piece = self._as_released.piece(arrays, origin.tier, stage.cases)
                doubts = self._as_released.unrecorded(self._variables)
            else:
                piece = Piece(**arrays)
            if piece is None or origin.tier in stage.runner.dropped_tiers:
                continue
            if not stage.ledger.fits(piece):
                raise PatchkitError(f"{str(file)!r} is from another sweep. {_DELETE_IT}")
            yield Saved(piece, origin.rounding_error, doubts)

    @by_first
    def saved_files(self, name: str) -> Iterator[SavedFile]:
        files = sorted(self.folder.glob(f"{name}-*.safetensors"))
        doubts = self._doubts()  # after the listing, since a piece is written after its notes
        for file in files:
            header, arrays = self._read(file, "piece")
            origin = PieceOrigin(**header.get("origin", {}))
            yield SavedFile(file, header, arrays, origin, doubts.get(origin.variables or "", set(self._variables)))

    def keep(self, stage: Stage, piece: Piece) -> None:
        self.keep_arrays(stage.name, stage.runner, {name: np.asarray(own) for name, own in piece._asdict().items()})

    @by_first
    def keep_arrays(self, name: str, runner: Runner, arrays: FileArrays) -> None:
        origin = PieceOrigin(runner.engine.tier.name, runner.audit.error, self._noted_variables)
        self._write(f"{name}-{uuid4().hex}", "piece", {"origin": origin._asdict()}, arrays)

    @cached_property
    def _noted_variables(self) -> str:
        """Writes what must be there before this call's first piece."""
        self._claim()
        name = digest(json.dumps(self._variables))
        if self._variables and not self._file(f"variables-{name}").exists():
            self._write(f"variables-{name}", "note", {"name": name, "variables": self._variables}, {})
        self.keep_state()
        return name

    def keep_state(self) -> None:
        """Note the variables that the functions change themselves, such as a counter. They are no settings."""
        if self._manifest(self._todays) and (state := differing(self._variables, read_variables(self._job))):
            names = sorted(state)
            if not self._file(name := f"state-{digest(*names)}").exists():
                self._write(name, "note", {"names": names}, {})

    def _doubts(self) -> dict[str, set[str]]:
        """For each note of variables, those that have been set otherwise since."""
        state = {name for note in self._notes("state") for name in note["names"]}
        noted: dict[str, Variables] = {note["name"]: note["variables"] for note in self._notes("variables")}
        return {name: differing(variables, self._variables) - state for name, variables in noted.items()}

    @by_first
    def decision(self, stage: str) -> Decision | None:
        """Of the precision, if any rank finds one."""
        return next(filter(None, self._job.runner.ranks.gather(self._saved_decision(stage))), None)

    def _saved_decision(self, stage: str) -> Decision | None:
        if (file := self._file(f"precision-{stage}")).exists():
            return Decision(**self._read(file, "note")[0]["decision"])
        return self._released.decision if self._released else None

    @by_first
    def keep_decision(self, stage: str, decision: Decision) -> None:
        if decision != Decision() and (saved := self._saved_decision(stage)) != decision:
            if saved is not None:
                raise self.refusal(["the precision"])
            self._claim()
            self._write(f"precision-{stage}", "note", {"decision": asdict(decision)}, {})

    @by_first
    def dropped_tiers(self) -> dict[str, str]:
        return {
            note["tier"]: note["reason"]
            for note in self._notes("failed")
            if not self._is_released(note) or self._as_released.stands(note["reason"])
        }

    @by_first
    def should_drop(self, tier: Tier, error: UnfitError) -> bool:
        """An exception that does not recur should not cost a tier's saved work. The audit's verdict is final."""
        was_raised = any(self._job.runner.ranks.gather(error.__cause__ is not None))
        if not was_raised:
            self._keep_dropped(tier.name, str(error))
        elif tier not in self._retried:
            self._retried.add(tier)
            return False
        return True

    @by_first
    def keep_dropped_tiers(self) -> None:
        """Only a lower tier's success shows that an exception was a tier's fault."""
        for tier, reason in self._job.runner.dropped_tiers.items():
            self._keep_dropped(tier, reason)

    def _keep_dropped(self, tier: str, reason: str) -> None:
        if self._selection is not None and tier not in self.dropped_tiers():
            self._claim()
            self._write(f"failed-{tier}", "note", {"tier": tier, "reason": reason}, {})

    def _notes(self, kind: str) -> list[FileHeader]:
        return [self._read(file, "note")[0] for file in sorted(self.folder.glob(f"{kind}-*.safetensors"))]

    def _is_released(self, header: FileHeader) -> bool:
        if (released := self._released) is None:
            return False
        return header.get("sweep") == self._marks[_MANIFEST] if header else released.is_version_1

    def _write(self, name: str, kind: str, header: FileHeader, arrays: dict[str, np.ndarray]) -> None:
        write_file(self._file(name), kind, {"sweep": self._marks[self._todays], **header}, arrays)

    def _read(self, file: Path, kind: str) -> tuple[FileHeader, dict[str, np.ndarray]]:
        try:
            header, arrays = read_file(file, kind)
        except PatchkitError as error:
            raise PatchkitError(f"{error} {_DELETE_IT}") from None
        is_todays = self._manifest(self._todays) and header.get("sweep") == self._marks[self._todays]
        if not (is_todays or self._is_released(header)):
            raise PatchkitError(f"{str(file)!r} is from another sweep. {_DELETE_IT}")
        return header, arrays
