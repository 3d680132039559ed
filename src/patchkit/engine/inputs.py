"""Calling corruptions, and checking what they return."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.corruptions import Corruption
from patchkit.engine.runner import embed
from patchkit.errors import PatchkitError
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.tasks.encoding import Encoded, Encoder

Embeddings = Float[Tensor, "position width"]


class UnalignedError(PatchkitError):
    """A corruption read a counterfactual that is missing or of another length."""


@dataclass
class Variant:
    """One distinct corrupted input."""

    embeddings: Embeddings
    first_change: int
    corruption: int = 0
    weight: float = 1.0  # its share of the corruption's draws


@dataclass
class Inputs:
    example: Encoded
    clean: Embeddings
    variants: list[Variant] = field(default_factory=list)

    def signature(self, corruption: int) -> float:
        """A number that changes if the corruption does, and does not depend on the model's forward."""
        variants = [variant for variant in self.variants if variant.corruption == corruption]
        changes = torch.stack([variant.embeddings - self.clean for variant in variants]).cpu().double().numpy()
        weights = np.cos(np.arange(changes[0].size) * 0.7) + 1.5
        return float((np.square(changes.reshape(len(changes), -1) + 1e-3) * weights).sum())


class Corrupter:
    def __init__(
        self,
        model: Model,
        encoder: Encoder,
        examples: Sequence[Encoded],
        corruptions: Mapping[str, Corruption],
        draws: int,
        seed: int,
    ) -> None:
        self.model, self.encoder, self.examples = model, encoder, examples
        self.corruptions, self.draws, self.seed = corruptions, draws, seed
        self.device = input_device(model)
        self.reads_counterfactuals = False
        self._tried: dict[int, Inputs] = {}

    @cached_property
    def embedding_std(self) -> float:
        counts = Counter(token for example in self.examples for token in example.tokens)
        total = squares = size = 0.0
        for batch in torch.tensor(sorted(counts.items())).split(1024):
            values, weights = embed(self.model, batch[:, 0]).cpu().double(), batch[:, 1:]
            total += float((values * weights).sum())
            squares += float((values.square() * weights).sum())
            size += float(weights.sum()) * values.shape[1]
        return ((squares - total**2 / size) / (size - 1)) ** 0.5

    def screen(self, *, skip_unaligned: bool) -> dict[int, str]:
        """Try the corruptions on one example of each kind, so that they fail before any forward pass.

        Returns the examples to drop, each with its reason.
        """
        dropped: dict[int, str] = {}
        kinds: dict[object, list[Encoded]] = {}
        for example in self.examples:
            kind = (example.aligned, example.counterfactual is None, *example.spans)
            kinds.setdefault(kind, []).append(example)
        for example, *others in kinds.values():
            try:
                self._tried[example.index] = self.inputs(example)
            except UnalignedError:
                if not skip_unaligned:
                    raise
                reason = "no counterfactual" if example.counterfactual is None else "unequal token count"
                dropped |= {alike.index: reason for alike in (example, *others)}
        return dropped

    def inputs(self, example: Encoded) -> Inputs:
        if example.index in self._tried:
            return replace(self._tried.pop(example.index), example=example)
        inputs = clean_inputs(self.model, example)
        for number, (label, corruption) in enumerate(self.corruptions.items()):
            drawn = [self._draw(inputs, label, corruption, draw) for draw in range(self.draws)]
            inputs.variants += _distinct(torch.stack(drawn), inputs, label, number)
        return inputs

    def _draw(self, inputs: Inputs, label: str, corruption: Corruption, draw: int) -> Embeddings:
        example = inputs.example
        content = repr((int(self.seed), example.tokens, example.answers, draw)).encode()
        seed = int.from_bytes(hashlib.sha256(content).digest()[:7])
        # A corruption that forgets `rng` and uses torch's global one is then just as repeatable.
        torch.default_generator.manual_seed(seed + 1)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed + 1)
        result: object = corruption(_Prompt(self, inputs), torch.Generator().manual_seed(seed))
        if not isinstance(result, Tensor) or result.shape != inputs.clean.shape or not result.is_floating_point():
            got = f"{result.dtype} of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
            raise PatchkitError(
                f"{example.name}: the corruption {label} returned {got}. Return embeddings of shape "
                f"{tuple(inputs.clean.shape)}, [position, width]; prompt.embed turns token ids into them."
            )
        return result.detach().to(inputs.clean, copy=True)


def clean_inputs(model: Model, example: Encoded) -> Inputs:
    return Inputs(example, embed(model, torch.tensor(example.tokens)))


def _distinct(
    drawn: Float[Tensor, "draw position width"], inputs: Inputs, label: str, number: int
) -> Iterable[Variant]:
    # One transfer from the device answers every question about these draws.
    facts = torch.stack([(drawn - drawn).sum(-1), (drawn - inputs.clean).abs().amax(-1)]).float().cpu().numpy()
    finite, changed = facts[0] == 0, facts[1] > 0
    if not finite.all():
        raise PatchkitError(
            f"{inputs.example.name}: the corruption {label} returned NaN or infinity at position "
            f"{np.argwhere(~finite)[0, 1]}. Return values that are finite in {drawn.dtype}."
        )
    if not changed.any():
        raise PatchkitError(
            f"{inputs.example.name}: the corruption {label} changed nothing, so there is nothing to restore. "
            "Change at least one token's embedding."
        )
    counts: Counter[int] = Counter()
    for draw, embeddings in enumerate(drawn):
        alike = (d for d in counts if (facts[1, d] == facts[1, draw]).all() and drawn[d].equal(embeddings))
        counts[next(alike, draw)] += 1
    changed[:, -1] = True  # a draw that changed nothing runs from the last position
    return [Variant(drawn[d].clone(), int(changed[d].argmax()), number, n / len(drawn)) for d, n in counts.items()]


class _Prompt:
    def __init__(self, corrupter: Corrupter, inputs: Inputs) -> None:
        self._corrupter, self._example = corrupter, inputs.example
        self.embeddings = inputs.clean.clone()

    @cached_property
    def tokens(self) -> Int[Tensor, " position"]:
        return torch.tensor(self._example.tokens, device=self._corrupter.device)

    @cached_property
    def counterfactual_tokens(self) -> Int[Tensor, " position"]:
        example, pieces = self._example, self._corrupter.encoder.pieces
        ways_out = "use GaussianNoise, or drop such examples with skip_unaligned=True on the task."
        if example.counterfactual is None:
            raise UnalignedError(
                f"{example.name} has no counterfactual, which this corruption reads. Add counterfactual= (in a "
                f"template, a row that differs only in key and answer), {ways_out}"
            )
        if not example.aligned:
            raise UnalignedError(
                f"{example.name}: prompt and counterfactual have unequal token counts, so their positions do "
                f"not correspond.\n  prompt ({len(example.tokens)}): {pieces(example.tokens)}\n"
                f"  counterfactual ({len(example.counterfactual)}): {pieces(example.counterfactual)}\n"
                f"Choose a counterfactual of the same token count, {ways_out}"
            )
        self._corrupter.reads_counterfactuals = True
        return torch.tensor(example.counterfactual, device=self._corrupter.device)

    @property
    def embedding_std(self) -> float:
        return self._corrupter.embedding_std

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape width"]:
        if isinstance(tokens, str):
            raise PatchkitError(f"prompt.embed takes token ids, not the text {tokens!r}. Tokenize it first.")
        return embed(self._corrupter.model, torch.as_tensor(tokens))

    def mask(self, span: str) -> Bool[Tensor, " position"]:
        return torch.from_numpy(self._example.mask(span)).to(self._corrupter.device)
