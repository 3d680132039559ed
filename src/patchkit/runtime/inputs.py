"""Calling corruptions, and checking what they return."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.corruptions import Corruption, GaussianNoise, SymmetricTokenReplacement, standard_noise
from patchkit.errors import PatchkitError
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.planning.ragged import Ids
from patchkit.runtime.device import download, upload
from patchkit.tasks.encoding import Encoded, Encoder

Embeddings = Float[Tensor, "position width"]

_BUILT_IN = SymmetricTokenReplacement, GaussianNoise


class UnalignedError(PatchkitError):
    """A corruption read a counterfactual that is missing or of another length."""


class Sample(NamedTuple):
    """One distinct corrupted input of an example."""

    corruption: int
    weight: float  # its share of the corruption's draws
    tokens: Ids  # what the model is given
    changed: Sequence[int]  # the positions at which it is not the clean input, ascending
    noise: Float[np.ndarray, "changed width"] | None = None  # added to the embeddings there
    embeddings: Float[Tensor, "changed width"] | None = None  # or put in their place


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
        self.counterfactuals_read = 0
        self._tried: dict[int, list[Sample]] = {}

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape width"]:
        return self.model.get_input_embeddings()(tokens.reshape(1, -1).to(self.device)).reshape(*tokens.shape, -1)

    @cached_property
    def _embedding_statistics(self) -> tuple[float, int]:
        counts = Counter(token for example in self.examples for token in example.tokens)
        total = squares = size = 0.0
        for batch in torch.tensor(sorted(counts.items())).split(1024):
            values, weights = self.embed(batch[:, 0]).cpu().double(), batch[:, 1:]
            total += float((values * weights).sum())
            squares += float((values.square() * weights).sum())
            size += float(weights.sum()) * values.shape[1]
        return ((squares - total**2 / size) / (size - 1)) ** 0.5, values.shape[1]

    @property
    def embedding_std(self) -> float:
        return self._embedding_statistics[0]

    @cached_property
    def repeats(self) -> dict[int, int]:
        """For an example that stood in the task before, by its index: how often."""
        seen = Counter[object]()
        found = {}
        for example in self.examples:
            if count := seen[content := (example.tokens, example.answers)]:
                found[example.index] = count
            seen[content] += 1
        return found

    @property
    def has_users_parts(self) -> bool:
        return any(type(part) not in _BUILT_IN for part in self.corruptions.values())

    def screen(self, *, skip_unaligned: bool) -> dict[int, str]:
        """Try the corruptions on one example of each kind, so that they fail before any forward pass.

        Returns the examples to drop, each with its reason.
        """
        dropped: dict[int, str] = {}
        kinds: dict[object, list[Encoded]] = {}
        reads_spans = any(type(part) is not SymmetricTokenReplacement for part in self.corruptions.values())
        for example in self.examples:
            kind = (example.aligned, example.counterfactual is None, *(example.spans if reads_spans else ()))
            kinds.setdefault(kind, []).append(example)
        for example, *others in kinds.values():
            try:
                self._tried[example.index] = self.samples(example)
            except UnalignedError:
                if not skip_unaligned:
                    raise
                reason = "no counterfactual" if example.counterfactual is None else "unequal token count"
                dropped |= {alike.index: reason for alike in (example, *others)}
        return dropped

    def samples(self, example: Encoded) -> list[Sample]:
        """The built-in corruptions touch no device. A subclass may do anything, and is called like any function."""
        if example.index in self._tried:
            return self._tried.pop(example.index)
        samples = []
        for number, (label, corruption) in enumerate(self.corruptions.items()):
            if type(corruption) is SymmetricTokenReplacement:
                samples.append(self._replaced(example, number, label))
            elif type(corruption) is GaussianNoise:
                samples += self._noised(example, number, corruption)
            else:
                samples += self._called(example, number, label)
        return samples

    def counterfactual(self, example: Encoded) -> Ids:
        ways_out = "use GaussianNoise, or drop such examples with skip_unaligned=True on the task."
        if example.counterfactual is None:
            raise UnalignedError(
                f"{example.name} has no counterfactual, which this corruption reads. Add counterfactual= (in a "
                f"template, a row that differs only in key and answer), {ways_out}"
            )
        if not example.aligned:
            pieces = self.encoder.pieces
            raise UnalignedError(
                f"{example.name}: prompt and counterfactual have unequal token counts, so their positions do "
                f"not correspond.\n  prompt ({len(example.tokens)}): {pieces(example.tokens)}\n"
                f"  counterfactual ({len(example.counterfactual)}): {pieces(example.counterfactual)}\n"
                f"Choose a counterfactual of the same token count, {ways_out}"
            )
        self.counterfactuals_read += 1
        return example.counterfactual

    def _seeds(self, example: Encoded) -> Iterator[int]:
        occurrence = (self.repeats[example.index],) if example.index in self.repeats else ()
        for draw in range(self.draws):
            content = repr((int(self.seed), example.tokens, example.answers, draw, *occurrence)).encode()
            yield int.from_bytes(hashlib.sha256(content).digest()[:7])

    def _replaced(self, example: Encoded, number: int, label: str) -> Sample:
        tokens = self.counterfactual(example)
        changed = [position for position, token in enumerate(example.tokens) if token != tokens[position]]
        if not changed:
            raise _changed_nothing(example, label)
        return Sample(number, 1.0, tokens, changed)

    def _noised(self, example: Encoded, number: int, corruption: GaussianNoise) -> Iterator[Sample]:
        (std, width), rng = self._embedding_statistics, torch.Generator()
        changed = sorted(position % len(example.tokens) for position in example.positions(corruption.span))
        for seed in self._seeds(example):
            noise = standard_noise((len(example.tokens), width), rng.manual_seed(seed)).numpy()[changed]
            yield Sample(number, 1 / self.draws, example.tokens, changed, noise * np.float32(corruption.noise_std(std)))

    def _called(self, example: Encoded, number: int, label: str) -> Iterator[Sample]:
        clean = self.embed(torch.tensor(example.tokens))
        drawn, tokens = zip(*(self._draw(example, clean, label, seed) for seed in self._seeds(example)), strict=True)
        stacked = torch.stack(drawn)
        not_finite, distance = download([(stacked - stacked).sum(-1), (stacked - clean).abs().amax(-1)])
        if (not_finite != 0).any():
            raise PatchkitError(
                f"{example.name}: the corruption {label} returned NaN or infinity at position "
                f"{np.argwhere(not_finite != 0)[0, 1]}. Return values that are finite in {stacked.dtype}."
            )
        if not distance.any():
            raise _changed_nothing(example, label)
        counts = Counter[int]()
        for draw, embeddings in enumerate(drawn):
            alike = (d for d in counts if (distance[d] == distance[draw]).all() and drawn[d].equal(embeddings))
            counts[next(alike, draw)] += 1
        for draw, count in counts.items():
            changed = np.flatnonzero(distance[draw]).tolist() or [len(clean) - 1]  # a lone draw may change nothing
            embeddings = None if tokens[draw] else drawn[draw][changed]
            yield Sample(number, count / self.draws, tokens[draw] or example.tokens, changed, None, embeddings)

    def _draw(self, example: Encoded, clean: Embeddings, label: str, seed: int) -> tuple[Embeddings, Ids | None]:
        """One call's embeddings, and their token ids if the corruption did nothing but embed those."""
        # A corruption that forgets `rng` and uses a global generator is then just as repeatable.
        torch.default_generator.manual_seed(seed + 1)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed + 1)
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        prompt = _Prompt(self, example, clean)
        result: object = self.corruptions[label](prompt, torch.Generator().manual_seed(seed))
        if not isinstance(result, Tensor) or result.shape != clean.shape or not result.is_floating_point():
            got = f"{result.dtype} of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
            raise PatchkitError(
                f"{example.name}: the corruption {label} returned {got}. Return embeddings of shape "
                f"{tuple(clean.shape)}, [position, width]; prompt.embed turns token ids into them."
            )
        embeddings, tokens = result.detach().to(clean, copy=True), prompt.last_embedded
        is_text = tokens is not None and self.embed(tokens).equal(embeddings)
        return embeddings, tuple(tokens.tolist()) if tokens is not None and is_text else None

    def signature(self, example: Encoded, samples: Sequence[Sample], corruption: int) -> float:
        """A number that changes if a user's corruption does, and does not depend on the model's forward."""
        if type([*self.corruptions.values()][corruption]) in _BUILT_IN:
            return 0.0
        clean, changes = self.embed(torch.tensor(example.tokens)), []
        for sample in (sample for sample in samples if sample.corruption == corruption):
            embeddings = self.embed(torch.tensor(sample.tokens)).clone()
            if sample.embeddings is not None:
                embeddings[list(sample.changed)] = sample.embeddings
            changes.append((embeddings - clean).flatten())
        weights = np.cos(np.arange(clean.numel()) * 0.7) + 1.5
        return float((np.square(np.array(download(changes)) + 1e-3) * weights).sum())


def _changed_nothing(example: Encoded, label: str) -> PatchkitError:
    return PatchkitError(
        f"{example.name}: the corruption {label} changed nothing, so there is nothing to restore. "
        "Change at least one token's embedding."
    )


class _Prompt:
    def __init__(self, corrupter: Corrupter, example: Encoded, clean: Embeddings) -> None:
        self._corrupter, self._example = corrupter, example
        self.embeddings = clean.clone()
        self.last_embedded: Int[Tensor, " position"] | None = None

    @cached_property
    def tokens(self) -> Int[Tensor, " position"]:
        return torch.tensor(self._example.tokens, device=self._corrupter.device)

    @cached_property
    def counterfactual_tokens(self) -> Int[Tensor, " position"]:
        return torch.tensor(self._corrupter.counterfactual(self._example), device=self._corrupter.device)

    @property
    def embedding_std(self) -> float:
        return self._corrupter.embedding_std

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape width"]:
        if isinstance(tokens, str):
            raise PatchkitError(f"prompt.embed takes token ids, not the text {tokens!r}. Tokenize it first.")
        self.last_embedded = torch.as_tensor(tokens).clone()
        return self._corrupter.embed(self.last_embedded)

    def mask(self, span: str) -> Bool[Tensor, " position"]:
        return upload(self._example.mask(span), self._corrupter.device)
