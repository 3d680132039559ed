"""How subspaces were found and in which model, in a form that a file can hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import nn

from patchkit.errors import PatchkitError, check_choice, check_count
from patchkit.facts import Label
from patchkit.models.loading import active_adapters
from patchkit.models.sites import Sites
from patchkit.tasks.task import OnlyCorrect

SearchMethod = Literal["das", "mean", "probe"]
Target = Literal["whole", "answer"]
WeightSamples = dict[str, list[float]]  # by the name of a weight

_MOST_STEPS = 100_000
_SAMPLED_NUMBERS = 8
_BFLOAT16_STEP = 2**-7
_OWN_OPTIONS = {"das": ("rank", "target", "steps", "batch_size", "learning_rate"), "probe": ("C",)}


@dataclass(frozen=True, kw_only=True)
class Search:
    """The arguments of `find_directions` that say what to look for."""

    method: SearchMethod = "das"
    rank: int = 1
    by: str | None = None
    toward: Label | None = None
    target: Target = "whole"
    steps: int = 100
    batch_size: int = 4
    learning_rate: float = 5e-3
    C: float | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("das", "mean", "probe"))
        check_choice("target", self.target, ("whole", "answer"))
        check_count("rank", self.rank)
        check_count("steps", self.steps, most=_MOST_STEPS)
        check_count("batch_size", self.batch_size)
        _check_positive("learning_rate", self.learning_rate)
        if self.C is not None:
            _check_positive("C", self.C)
        for method, names in _OWN_OPTIONS.items():
            changed = [name for name in names if getattr(self, name) != getattr(Search, name)]
            if changed and method != self.method:
                raise PatchkitError(
                    f'{changed[0]}= belongs to method="{method}", and "{self.method}" would ignore it. Leave it out.'
                )
        if not isinstance(self.by, str | None):
            raise PatchkitError(f'by= names a column of the examples\' meta, such as "number", not {self.by!r}.')
        if self.by is None and (self.method == "probe" or self.toward is not None):
            what = "A probe tells two classes apart" if self.method == "probe" else "toward= names one of two classes"
            raise PatchkitError(f"{what}. Add by=, with the column of the examples' meta that holds the class.")

    @property
    def needs_other_run(self) -> bool:
        return self.method == "das" or self.by is None


def _check_positive(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not 0 < float(value) < np.inf:
        raise PatchkitError(f"{what} must be a positive number, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What subspaces were found in.

    Attributes:
        model: Its name.
        depth: How many layers it has.
        weights: A few of its weights, by which it is known again.
        adapters: Likewise, of its active adapters.
        examples: How many were kept.
        prompts: A digest of each of their prompts.
        classes: The two values of `by`, the positive one last.
        corruption: In words, if the search used one.
        only_correct: The task's filter.
        given: The patches that held in every run.
        audits_failed: The faster tiers that did not fit, each with its reason.
    """

    model: str
    depth: int
    weights: WeightSamples
    adapters: WeightSamples
    examples: int
    prompts: list[str]
    classes: list[Label]
    corruption: str | None
    only_correct: OnlyCorrect
    given: list[str]
    seed: int
    precision: str
    tier: str
    audits_failed: dict[str, str]
    versions: dict[str, str]

    def is_of(self, sites: Sites) -> bool:
        """Whether it is the same model, in whatever dtype. A quantized or offloaded weight says nothing."""
        weights = weight_samples(sites)
        adapters = adapter_samples(sites)
        is_unrelated = bool(weights and self.weights) and weights.keys().isdisjoint(self.weights)
        if is_unrelated or len(sites.blocks) != self.depth or adapters.keys() != self.adapters.keys():
            return False
        ours = self.weights | self.adapters
        theirs = weights | adapters
        return all(np.allclose(ours[name], theirs[name], _BFLOAT16_STEP, atol=1e-6) for name in ours.keys() & theirs)


def weight_samples(sites: Sites) -> WeightSamples:
    """The first numbers of each plain weight in the blocks. A name would not tell a tuned copy apart."""
    return _samples(
        (f"{layer}.{name}", weight)
        for layer, block in enumerate(sites.blocks)
        for name, weight in block.named_parameters()
    )


def adapter_samples(sites: Sites) -> WeightSamples:
    """Those of the adapters that are switched on."""
    return _samples(
        (f"{layer}.{path}.{name.replace(f'.{adapter}', '', 1)}", weight)
        for layer, block in enumerate(sites.blocks)
        for path, module in block.named_modules()
        for adapter in active_adapters(module)
        for name, weight in module.named_parameters()
        if adapter in name.split(".")
    )


def _samples(weights: Iterable[tuple[str, nn.Parameter]]) -> WeightSamples:
    return {
        f"{name.replace('.base_layer', '')} {list(weight.shape)}": weight.detach().flatten()[:_SAMPLED_NUMBERS].tolist()
        for name, weight in weights
        if type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta
    }
