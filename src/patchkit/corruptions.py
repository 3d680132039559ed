"""Corruptions: functions `(prompt, rng) -> embeddings` that take away what decides the answer."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.ablations import Ablation, MeanAblation, ResampleAblation, ZeroAblation
from patchkit.errors import PatchkitError
from patchkit.facts import CorruptionSettings


class Prompt(Protocol):
    """One example as a corruption sees it. Tensors are on the model's device and are yours to change."""

    @property
    def tokens(self) -> Int[Tensor, " position"]:
        """The prompt's token ids."""

    @property
    def embeddings(self) -> Float[Tensor, "position width"]:
        """The embedding module's output for `tokens`."""

    @property
    def counterfactual_tokens(self) -> Int[Tensor, " position"]:
        """The counterfactual's token ids. Refused unless there are as many as the prompt has."""

    @property
    def embedding_std(self) -> float:
        """The standard deviation of the embeddings of all the task's prompt tokens, before filtering."""

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape width"]:
        """Embed any token ids."""

    def mask(self, span: str) -> Bool[Tensor, " position"]:
        """Mark the tokens of a span. Any single value of a patcher's `at` works."""


Corruption = Callable[[Prompt, torch.Generator], Float[Tensor, "position width"]]


@dataclass(frozen=True)
class SymmetricTokenReplacement:
    """Run the counterfactual prompt, which keeps the model on text like its training data."""

    def __call__(self, prompt: Prompt, rng: torch.Generator) -> Float[Tensor, "position width"]:
        return prompt.embed(prompt.counterfactual_tokens)


@dataclass(frozen=True)
class GaussianNoise:
    """Add noise to the embeddings of a span, as in causal tracing.

    Attributes:
        scale: The noise's standard deviation, in units of that of the task's prompt embeddings.
        std: The noise's standard deviation itself. It takes the place of `scale`.
        span: The span that receives the noise.
    """

    scale: float = 3.0
    _: KW_ONLY
    std: float | None = None
    span: str = "key"

    def __post_init__(self) -> None:
        for name in "scale", "std":
            if isinstance(value := getattr(self, name), Tensor) and value.numel() == 1:
                object.__setattr__(self, name, value.item())
        size: object = self.scale if self.std is None else self.std
        if not (isinstance(size, Real) and 0 < float(size) < math.inf):
            raise PatchkitError(f"GaussianNoise needs a positive, finite scale or std, not {size!r}.")

    def noise_std(self, embedding_std: float) -> float:
        """The standard deviation of the noise on a task whose embeddings have `embedding_std`."""
        return float(self.scale * embedding_std if self.std is None else self.std)

    def __call__(self, prompt: Prompt, rng: torch.Generator) -> Float[Tensor, "position width"]:
        embeddings = prompt.embeddings
        noise = standard_noise(embeddings.shape, rng).to(embeddings.device) * self.noise_std(prompt.embedding_std)
        return embeddings + noise * prompt.mask(self.span)[:, None]


def standard_noise(shape: tuple[int, ...], rng: torch.Generator) -> Float[Tensor, "position width"]:
    """Drawn on the host and for the whole prompt, so that no device or span changes a draw."""
    return torch.randn(shape, generator=rng, dtype=torch.float32, device="cpu")


_BUILT_IN: dict[str, type] = {
    kind.__name__: kind
    for kind in (SymmetricTokenReplacement, GaussianNoise, MeanAblation, ResampleAblation, ZeroAblation)
}


def settings_of(corruption: object) -> CorruptionSettings | None:
    """`None` for a corruption that holds a function or a task, and so cannot be made again from a file."""
    kind = type(corruption)
    if kind not in _BUILT_IN.values():
        return None
    arguments = {field.name: getattr(corruption, field.name) for field in fields(_BUILT_IN[kind.__name__])}
    if not all(isinstance(value, str | Real | None) for value in arguments.values()):
        return None
    return {"name": kind.__name__, **arguments}


def corruption_from(settings: CorruptionSettings) -> Corruption | Ablation:
    arguments = dict(settings)
    try:
        corruption: Corruption | Ablation = _BUILT_IN[str(arguments.pop("name"))](**arguments)
    except (KeyError, TypeError) as error:
        raise PatchkitError(
            f"The circuit was chosen under {settings}, which this patchkit does not know. Pass corruptions=."
        ) from error
    return corruption
