"""The arguments of a verb, checked before any work is done."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from patchkit.ablations import Ablation
from patchkit.corruptions import Corruption
from patchkit.errors import PatchkitError, check_choice, check_count, takes
from patchkit.metrics import Metric, traits_info
from patchkit.models.families import Layout
from patchkit.models.loading import Model, Tokenizer
from patchkit.naming import describe
from patchkit.patchers import Patch
from patchkit.tasks.task import Task

_ARGUMENTS = {
    "corruption": ("prompt", "rng"),
    "metric": ("clean", "corrupted", "patched"),
    "patcher": ("shape",),
}
_EXAMPLES = {"corruption": "GaussianNoise()", "metric": "LogitDifference()", "patcher": 'SingleLayer("head")'}


@dataclass(frozen=True)
class Request:
    model: Model
    task: Task
    corruptions: dict[str, Corruption | Ablation]
    metrics: dict[str, Metric] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None
    layout: Layout | None = None
    given: Sequence[Patch] = ()
    direction: str | None = None
    method: str = "exact"
    steps: int = 5
    verify: int = 0
    draws: int | None = None
    seed: int = 0
    engine: str = "auto"
    precision: str = "auto"
    max_tokens: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    distributed: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.task, Task):
            raise PatchkitError(
                f"The task must be a Task, not a {type(self.task).__name__}. Write Task([Example(prompt, answer)]), "
                "or call a built-in one, such as tasks.ioi()."
            )
        given: Any = () if self.given is None else self.given
        object.__setattr__(self, "given", tuple(given) if isinstance(given, Iterable) else (given,))
        if self.direction is not None:
            check_choice("direction", self.direction, ("denoise", "noise"))
        check_choice("method", self.method, ("exact", "attribution", "integrated"))
        check_choice("engine", self.engine, ("auto", "plain"))
        check_choice("precision", self.precision, ("auto", "model", "float32"))
        check_count("seed", self.seed, 0)
        check_count("verify", self.verify, 0)
        check_count("steps", self.steps)
        for name in ("draws", "max_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.verify and self.method == "exact":
            raise PatchkitError('verify= checks estimates. Add method="attribution", or leave it out.')
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise PatchkitError(f"checkpoint must be the path of a folder, not {self.checkpoint!r}.")
        if self.ablations:
            self._check_ablated()

    @property
    def ablations(self) -> list[str]:
        return [label for label, part in self.corruptions.items() if isinstance(part, Ablation)]

    @property
    def base_direction(self) -> str:
        """The direction, with its default filled in."""
        return self.direction or ("noise" if self.ablations or not self.corruptions else "denoise")

    def _check_ablated(self) -> None:
        name = self.ablations[0]
        if self.direction == "denoise":
            raise PatchkitError(f'{name} has no corrupted run to denoise. Leave direction= out, which then is "noise".')
        for label, metric in self.metrics.items():
            if traits_info(metric)["metric_traits"]["divides_by"] == "probability":
                raise PatchkitError(
                    f"{label} divides by the corrupted run's probability, and {name} has no such run. Use "
                    "LogitDifference, Probability or KLDivergence."
                )


def labelled(kind: str, parts: Any) -> dict[str, Any]:
    """Corruptions or metrics under unique labels, from a dict, a list or a single one."""
    if isinstance(parts, Mapping):
        named = {str(label): part for label, part in parts.items()}
    else:
        named, seen = {}, Counter[str]()
        for part in parts if isinstance(parts, Iterable) and not isinstance(parts, str) else [parts]:
            seen[name := describe(part, brief=True)] += 1
            named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = part
    if not named:
        raise PatchkitError(f"Give at least one {kind}, such as {_EXAMPLES[kind]}.")
    for part in named.values():
        check_part(kind, part)
    return named


def check_part(kind: str, part: Any) -> None:
    if isinstance(part, type):
        raise PatchkitError(f"The {kind} {part.__name__} is a class. Call it: {part.__name__}().")
    if not (kind == "corruption" and isinstance(part, Ablation)) and not takes(part, len(_ARGUMENTS[kind])):
        raise PatchkitError(
            f"A {kind} is a function of ({', '.join(_ARGUMENTS[kind])}), such as {_EXAMPLES[kind]}, and {part!r} "
            "is not. The order is model, task, corruption, metric, patcher; compare takes lists."
        )
