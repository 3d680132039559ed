"""Checking that all ranks of a sharded model were given the same call, before they run any of it."""

from collections.abc import Sequence

from patchkit.jobs.identity import digest
from patchkit.jobs.request import Request
from patchkit.naming import describe
from patchkit.runtime.cells import Cells, Member
from patchkit.runtime.lockstep import check_alike, has_peers
from patchkit.runtime.patching import Patching
from patchkit.runtime.runner import Fingerprint
from patchkit.tasks.encoding import Encoded

VALUES = "the values that they write"


def check_same_request(request: Request, examples: Sequence[Encoded], new_tokens: int) -> None:
    if not has_peers():
        return
    check_alike("the task", (_contents(examples), request.task.only_correct))
    parts = [*request.corruptions.items(), *request.metrics.items()]
    check_alike("the corruptions or metrics", [(label, describe(part)) for label, part in parts])
    options = {name: value for name, value in vars(request).items() if isinstance(value, str | int | None)}
    options["checkpoint"] = request.checkpoint is None  # only the first rank's folder is used
    options["progress"] = None
    check_alike("their options, such as the seed", (options, request.decoding, new_tokens))


def check_same_arguments(*arguments: object) -> None:
    """Those that are a verb's own, such as its layers."""
    check_alike("what they ask for", arguments)


def check_same_patches(patching: Patching, fingerprints: Sequence[Fingerprint]) -> None:
    if not has_peers():
        return
    check_same_cells(*filter(None, [*patching.cells, patching.given]))
    prompts = [*map(_contents, patching.ablation_prompts.values())]
    check_alike(VALUES, prompts, [own.numbers for own in fingerprints])


def check_same_cells(*patches: Cells) -> None:
    def members(cells: Cells) -> object:
        columns = [getattr(cells, name) for name in Member._fields]
        return cells.taps, cells.wheres, cells.strengths, digest(cells.members.counts, *columns)

    check_alike("the cells that they patch", [*map(members, patches)])


def _contents(examples: Sequence[Encoded]) -> list[object]:
    return [
        (own.tokens, own.counterfactual, own.answers, own.foils, dict(own.spans), dict(own.example.meta or {}))
        for own in examples
    ]
