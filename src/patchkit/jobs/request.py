"""The arguments of a verb, checked before any work is done."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from inspect import signature
from pathlib import Path
from typing import TypeVar, cast

from patchkit.ablations import Ablation
from patchkit.corruptions import Corruption
from patchkit.errors import PatchkitError, check_choice, check_count, takes
from patchkit.metrics import Metric, traits_of, without_gap
from patchkit.models.families import Layout
from patchkit.models.loading import Model, Tokenizer
from patchkit.naming import describe
from patchkit.patchers import Patch
from patchkit.tasks.task import Task
from patchkit.text_score import Decoding, TextScore, not_for_text
from patchkit.values import Condition, RunName

Part = TypeVar("Part")

_ARGUMENTS = {
    "corruption": ("prompt", "rng"),
    "metric": ("clean", "corrupted", "patched"),
    "patcher": ("shape",),
}
_MOST_REPEATS = 100_000
_EXAMPLES = {"corruption": "GaussianNoise()", "metric": "LogitDifference()", "patcher": 'SingleLayer("head")'}


@dataclass
class Request:
    model: Model
    task: Task
    corruptions: dict[str, Corruption | Ablation | None]
    metrics: dict[str, Metric] = field(default_factory=dict)
    _: KW_ONLY
    tokenizer: Tokenizer | None = None
    layout: Layout | None = None
    given: Sequence[Patch] = ()
    direction: str | None = None  # its default is filled in. There is none without a corruption.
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
        self.parts = self.corruptions, self.metrics  # as the user gave them
        if self.given is not None and not isinstance(self.given, Iterable):
            self.given = [self.given]
        self.given = () if self.given is None else tuple(self.given)
        if self.direction is not None:
            check_choice("direction", self.direction, ("denoise", "noise"))
        check_choice("method", self.method, ("exact", "attribution", "integrated"))
        check_choice("engine", self.engine, ("auto", "plain"))
        check_choice("precision", self.precision, ("auto", "model", "float32"))
        check_count("seed", self.seed, 0)
        check_count("verify", self.verify, 0)
        check_count("steps", self.steps, most=_MOST_REPEATS)
        if self.draws is not None:
            check_count("draws", self.draws, most=_MOST_REPEATS)
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens)
        if self.method != "exact" and any(isinstance(metric, TextScore) for metric in self.metrics.values()):
            raise not_for_text("An estimate from gradients")
        if self.verify and self.method == "exact":
            raise PatchkitError('verify= checks estimates. Add method="attribution", or leave it out.')
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise PatchkitError(f"checkpoint must be the path of a folder, not {self.checkpoint!r}.")
        if self.checkpoint is not None and (folder := Path(self.checkpoint).expanduser()).is_file():
            raise PatchkitError(f"The checkpoint {str(folder)!r} is a file. Give a folder, or a new name.")
        if self.ablations:
            self._check_ablated()
        if not self.is_corrupted:
            self._check_uncorrupted()
            self.metrics = {label: without_gap(own) for label, own in self.metrics.items()}
        elif self.direction is None:
            self.direction = "noise" if self.ablations else "denoise"

    @property
    def decoding(self) -> Decoding | None:
        """How its metrics have the model write, if they do. They must agree in that, as in those of `by_decoding`."""
        return next(map(_decoding, self.metrics.values()), None)

    def by_decoding(self) -> list["Request"]:
        """Metrics share a sweep if they score the answer, or judge the same texts. Each sweep has its own folder."""
        alike: dict[Decoding | None, dict[str, Metric]] = {}
        for label, metric in self.metrics.items():
            alike.setdefault(_decoding(metric), {})[label] = metric
        requests = []
        for number, metrics in enumerate(alike.values(), 1):
            own = copy(self)
            own.metrics = metrics
            if self.checkpoint is not None and len(alike) > 1:
                own.checkpoint = Path(self.checkpoint, f"sweep-{number}")
            requests.append(own)
        return requests

    @property
    def is_corrupted(self) -> bool:
        """Whether there is a corruption, or an ablation in its place."""
        return all(part is not None for part in self.corruptions.values())

    @property
    def ablations(self) -> list[str]:
        return [label for label, part in self.corruptions.items() if isinstance(part, Ablation)]

    @property
    def interpolation_steps(self) -> int | None:
        return int(self.steps) if self.method == "integrated" else None

    @property
    def conditions(self) -> list[Condition]:
        patched_run: RunName = "corrupted" if self.direction == "denoise" else "clean"
        return [
            Condition(part)
            if isinstance(part, Ablation | None)
            else Condition(has_other_run=True, patched_run=patched_run)
            for part in self.corruptions.values()
        ]

    def _check_uncorrupted(self) -> None:
        if len(self.corruptions) > 1:
            raise PatchkitError(
                "With no corruption an effect is what a patch adds, and under one what it restores or takes away, so "
                "the two cannot be compared. Sweep them apart."
            )
        if self.direction is not None:
            raise PatchkitError("With no corruption, patches are made in the clean run. Leave direction= out.")
        if self.method == "integrated":
            raise PatchkitError(
                'method="integrated" follows the way between two runs, and with no corruption there is one. Use '
                '"attribution" or "exact".'
            )

    def _check_ablated(self) -> None:
        name = self.ablations[0]
        if self.direction == "denoise":
            raise PatchkitError(f'{name} has no corrupted run to denoise. Leave direction= out, which then is "noise".')
        for label, metric in self.metrics.items():
            if traits_of(metric).divides_by == "probability":
                raise PatchkitError(
                    f"{label} divides by the corrupted run's probability, and {name} has no such run. Use "
                    "LogitDifference, Probability or KLDivergence."
                )


def _decoding(metric: Metric) -> Decoding | None:
    return metric.decoding if isinstance(metric, TextScore) else None


def check_options(verb: Callable[..., object], options: Mapping[str, object], shared: Iterable[str]) -> None:
    """`options` are what the verb's signature did not name, and may be any of `shared`."""
    own = [name for name, parameter in signature(verb).parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    for name in options:
        check_choice(f"option of {verb.__name__}", name, [*own, *shared])


def labelled(kind: str, parts: Mapping[str, Part] | Iterable[Part]) -> dict[str, Part]:
    """Corruptions or metrics under unique labels, from a dict, a list or a single one."""
    named: dict[str, Part] = {}
    if isinstance(parts, Mapping):
        named = {str(label): part for label, part in parts.items()}
    else:
        seen = Counter[str]()
        for part in parts if isinstance(parts, Iterable) and not isinstance(parts, str) else [cast(Part, parts)]:
            name = describe(part, brief=True)
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = part
    if not named:
        raise PatchkitError(f"Give at least one {kind}, such as {_EXAMPLES[kind]}.")
    for part in named.values():
        check_part(kind, part)
    return named


def check_part(kind: str, part: object) -> None:
    if isinstance(part, type):
        raise PatchkitError(f"The {kind} {part.__name__} is a class. Call it: {part.__name__}().")
    if not (kind == "corruption" and isinstance(part, Ablation | None)) and not takes(part, len(_ARGUMENTS[kind])):
        raise PatchkitError(
            f"A {kind} is a function of ({', '.join(_ARGUMENTS[kind])}), such as {_EXAMPLES[kind]}, and {part!r} "
            "is not. The order is model, task, corruption, metric, patcher; compare takes lists."
        )
