"""Calling corruptions, and checking what they return."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.ablations import Ablation
from patchkit.corruptions import GaussianNoise, SymmetricTokenReplacement, standard_noise
from patchkit.errors import PatchkitError
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.planning.ragged import Ids, common_prefix
from patchkit.runtime.cases import Sample
from patchkit.runtime.device import download, upload
from patchkit.tasks.encoding import Encoded

Embeddings = Float[Tensor, "position width"]

_BUILT_IN = SymmetricTokenReplacement, GaussianNoise, type(None), *get_args(Ablation)


class UnalignedError(PatchkitError):
    """A corruption read a counterfactual that is missing, or of another length under skip_unaligned."""


class _Draw(NamedTuple):
    """What one call of a user's corruption gave."""

    embeddings: Embeddings
    tokens: Ids
    is_text: bool  # the embeddings are just those of the tokens
    is_displaced: bool


class Corrupter:
    def __init__(
        self,
        model: Model,
        examples: Sequence[Encoded],
        corruptions: Mapping[str, Any],
        draws: int,
        seed: int,
        skips_unaligned: bool,
    ) -> None:
        self.model, self.examples = model, examples
        self.corruptions, self.draws, self.seed = corruptions, draws, seed
        self.skips_unaligned = skips_unaligned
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

    def screen(self) -> dict[int, str]:
        """Try the corruptions on one example of each kind, so that they fail before any forward pass.

        Returns the examples to drop, each with its reason.
        """
        dropped: dict[int, str] = {}
        kinds: dict[object, list[Encoded]] = {}
        reads_spans = any(
            type(part) is not SymmetricTokenReplacement and not isinstance(part, Ablation | None)
            for part in self.corruptions.values()
        )
        for example in self.examples:
            kind = (example.has_equal_lengths, example.counterfactual is None, *(example.spans if reads_spans else ()))
            kinds.setdefault(kind, []).append(example)
        for example, *others in kinds.values():
            try:
                self._tried[example.index] = self.samples(example)
            except UnalignedError:
                if not self.skips_unaligned:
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
            elif isinstance(corruption, Ablation | None):
                samples.append(Sample(number, 1.0, ablation=corruption))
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
        if self.skips_unaligned and not example.has_equal_lengths:
            raise UnalignedError(f"{example.name} is dropped.")
        self.counterfactuals_read += 1
        return example.counterfactual

    def seeds(self, example: Encoded) -> Iterator[int]:
        occurrence = (self.repeats[example.index],) if example.index in self.repeats else ()
        for draw in range(self.draws):
            content = repr((int(self.seed), example.tokens, example.answers, draw, *occurrence)).encode()
            yield int.from_bytes(hashlib.sha256(content).digest()[:7])

    def _replaced(self, example: Encoded, number: int, label: str) -> Sample:
        tokens = self.counterfactual(example)
        if example.has_equal_lengths:
            changed: Sequence[int] = [
                position for position, token in enumerate(example.tokens) if token != tokens[position]
            ]
        else:
            changed = _from_first_change(common_prefix(example.tokens, tokens), example, len(tokens))
        if not changed:
            raise _changed_nothing(example, label)
        return Sample(number, 1.0, tokens, changed, is_displaced=not example.lines_up)

    def _noised(self, example: Encoded, number: int, corruption: GaussianNoise) -> Iterator[Sample]:
        (std, width), rng = self._embedding_statistics, torch.Generator()
        changed = list(example.positions(corruption.span))
        for seed in self.seeds(example):
            noise = standard_noise((len(example.tokens), width), rng.manual_seed(seed)).numpy()[changed]
            yield Sample(number, 1 / self.draws, example.tokens, changed, noise * np.float32(corruption.noise_std(std)))

    def _called(self, example: Encoded, number: int, label: str) -> Iterator[Sample]:
        clean = self.embed(torch.tensor(example.tokens))
        draws = [self._draw(example, clean, label, seed) for seed in self.seeds(example)]
        facts = [(draw.embeddings - draw.embeddings).sum(-1) for draw in draws]
        facts += [(draw.embeddings[: len(clean)] - clean[: len(draw.embeddings)]).abs().amax(-1) for draw in draws]
        found = download(facts)
        not_finite, distances = found[: len(draws)], found[len(draws) :]
        if broken := [np.flatnonzero(flags)[0] for flags in not_finite if flags.any()]:
            raise PatchkitError(
                f"{example.name}: the corruption {label} returned NaN or infinity at position {broken[0]}. Return "
                f"values that are finite in {clean.dtype}."
            )
        if not any(
            distance.any() or len(draw.embeddings) != len(clean)
            for draw, distance in zip(draws, distances, strict=True)
        ):
            raise _changed_nothing(example, label)
        counts = Counter[int]()
        for own, draw in enumerate(draws):
            alike = (
                d
                for d in counts
                if np.array_equal(distances[d], distances[own]) and draws[d].embeddings.equal(draw.embeddings)
            )
            counts[next(alike, own)] += 1
        for own, count in counts.items():
            embeddings, tokens, is_text, is_displaced = draws[own]
            changed: Sequence[int] = np.flatnonzero(distances[own]).tolist() or [
                len(clean) - 1
            ]  # a lone draw may change nothing
            if len(embeddings) != len(clean):
                changed = _from_first_change(
                    min(changed[0], common_prefix(example.tokens, tokens)), example, len(tokens)
                )
            values = None if is_text else embeddings[list(changed)]
            yield Sample(number, count / self.draws, tokens, changed, None, values, is_displaced)

    def _draw(self, example: Encoded, clean: Embeddings, label: str, seed: int) -> _Draw:
        # A corruption that forgets `rng` and uses a global generator is then just as repeatable.
        torch.default_generator.manual_seed(seed + 1)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed + 1)
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        prompt, read_before = _Prompt(self, example, clean), self.counterfactuals_read
        try:
            result: object = self.corruptions[label](prompt, torch.Generator().manual_seed(seed))
        except (RuntimeError, IndexError) as error:
            if example.has_equal_lengths or self.counterfactuals_read == read_before:
                raise
            raise PatchkitError(
                f"{example.name}: prompt and counterfactual have unequal token counts, on which the corruption {label} "
                f"fails ({error}). Let it allow for that, or drop such examples with skip_unaligned=True on the task."
            ) from error
        other = example.counterfactual if self.counterfactuals_read > read_before else None
        shapes = {(len(tokens), clean.shape[1]): tokens for tokens in (other or example.tokens, example.tokens)}
        if not isinstance(result, Tensor) or result.shape not in shapes or not result.is_floating_point():
            got = f"{result.dtype} of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
            raise PatchkitError(
                f"{example.name}: the corruption {label} returned {got}. Return embeddings of shape "
                f"{' or '.join(map(str, shapes))}, [position, width]; prompt.embed turns token ids into them."
            )
        embeddings, embedded = result.detach().to(clean, copy=True), prompt.last_embedded
        is_displaced = other is not None and len(other) == len(embeddings) and not example.lines_up
        if embedded is not None and self.embed(embedded).equal(embeddings):
            return _Draw(embeddings, tuple(embedded.tolist()), True, is_displaced)
        return _Draw(embeddings, shapes[len(embeddings), clean.shape[1]], False, is_displaced)

    def signature(self, example: Encoded, samples: Sequence[Sample], corruption: int) -> float:
        """A number that changes if a user's corruption does, and does not depend on the model's forward."""
        if type([*self.corruptions.values()][corruption]) in _BUILT_IN:
            return 0.0
        clean, changes = self.embed(torch.tensor(example.tokens)), []
        for sample in (sample for sample in samples if sample.corruption == corruption):
            embeddings = self.embed(torch.tensor(sample.tokens)).clone()
            if sample.embeddings is not None:
                embeddings[list(sample.changed)] = sample.embeddings
            changes.append((embeddings - clean if len(embeddings) == len(clean) else embeddings).flatten())
        squares = (np.square(change + 1e-3) for change in download(changes))
        return float(sum(own @ (np.cos(np.arange(len(own)) * 0.7) + 1.5) for own in squares))


def _from_first_change(first: int, example: Encoded, length: int) -> range:
    """In an input of another length. A last token is read, so it is never shared."""
    return range(min(first, length - 1, len(example.tokens) - 1), length)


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
