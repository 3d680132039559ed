"""Calling corruptions, and checking what they return."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from patchkit.ablations import Ablation
from patchkit.corruptions import Corruption, GaussianNoise, SymmetricTokenReplacement, standard_noise
from patchkit.errors import PatchkitError
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model
from patchkit.planning.ragged import Ids, common_prefix
from patchkit.runtime.cases import Case, Sample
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
    lines_up: bool


class Corrupter:
    """Draws each example's samples, under all of a job's corruptions."""

    def __init__(
        self,
        model: Model,
        examples: Sequence[Encoded],
        corruptions: Mapping[str, Corruption | Ablation | None],
        *,
        draws: int,
        seed: int,
        skips_unaligned: bool,
    ) -> None:
        self.model = model
        self.examples = examples
        self.corruptions = corruptions
        self.draws = draws
        self.seed = seed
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
            values = self.embed(batch[:, 0]).cpu().double()
            weights = batch[:, 1:]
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
            content = example.tokens, example.answers
            if seen[content]:
                found[example.index] = seen[content]
            seen[content] += 1
        return found

    @property
    def has_users_parts(self) -> bool:
        return any(type(part) not in _BUILT_IN for part in self.corruptions.values())

    def is_random(self, number: int) -> bool:
        """Whether a corruption's draws may differ in their input."""
        part = [*self.corruptions.values()][number]
        return not (type(part) is SymmetricTokenReplacement or isinstance(part, Ablation | None))

    def screen(self) -> dict[int, str]:
        """Try the corruptions on one example of each kind, so that they fail before any forward pass.

        Returns the examples to drop, each with its reason.
        """
        dropped: dict[int, str] = {}
        kinds: dict[object, list[Encoded]] = {}
        reads_spans = any(map(self.is_random, range(len(self.corruptions))))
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
                samples += self._called(example, number, label, corruption)
        return samples

    def check_is_text(self, example: Encoded, samples: Sequence[Sample]) -> None:
        """For a model that reads token ids elsewhere than in its embeddings."""
        for sample in samples:
            if sample.noise is not None or sample.embeddings is not None:
                raise PatchkitError(
                    f"{example.name}: {list(self.corruptions)[sample.corruption]} changes embeddings, but this "
                    "model also reads the token ids elsewhere, so the clean prompt would leak through. Use "
                    "SymmetricTokenReplacement, or a corruption that returns prompt.embed(tokens)."
                )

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
        return Sample(number, 1.0, tokens, changed, lines_up=example.lines_up)

    def _noised(self, example: Encoded, number: int, corruption: GaussianNoise) -> Iterator[Sample]:
        std, width = self._embedding_statistics
        rng = torch.Generator()
        changed = list(example.positions(corruption.span))
        for seed in self.seeds(example):
            noise = standard_noise((len(example.tokens), width), rng.manual_seed(seed)).numpy()[changed]
            yield Sample(number, 1 / self.draws, example.tokens, changed, noise * np.float32(corruption.noise_std(std)))

    def _called(self, example: Encoded, number: int, label: str, corruption: Corruption) -> Iterator[Sample]:
        clean = self.embed(torch.tensor(example.tokens))
        draws = [self._draw(example, clean, label, corruption, seed) for seed in self.seeds(example)]
        distances = _checked_distances(example, label, clean, draws)
        counts = Counter[int]()  # of each distinct draw, under its first number

        def are_equal(first: int, second: int) -> bool:
            is_as_far = np.array_equal(distances[first], distances[second])
            return is_as_far and draws[first].embeddings.equal(draws[second].embeddings)

        for own in range(len(draws)):
            counts[next((earlier for earlier in counts if are_equal(earlier, own)), own)] += 1
        for own, count in counts.items():
            draw = draws[own]
            # A lone draw may change nothing.
            changed: Sequence[int] = np.flatnonzero(distances[own]).tolist() or [len(clean) - 1]
            if len(draw.embeddings) != len(clean):
                first_change = min(changed[0], common_prefix(example.tokens, draw.tokens))
                changed = _from_first_change(first_change, example, len(draw.tokens))
            embeddings = None if draw.is_text else draw.embeddings[list(changed)]
            yield Sample(
                number, count / self.draws, draw.tokens, changed, embeddings=embeddings, lines_up=draw.lines_up
            )

    def _draw(self, example: Encoded, clean: Embeddings, label: str, corruption: Corruption, seed: int) -> _Draw:
        # A corruption that forgets `rng` and uses a global generator is then just as repeatable.
        torch.default_generator.manual_seed(seed + 1)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed + 1)
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        prompt = _Prompt(self, example, clean)
        read_before = self.counterfactuals_read
        try:
            result: object = corruption(prompt, torch.Generator().manual_seed(seed))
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
        embeddings = result.detach().to(clean, copy=True)
        embedded = prompt.last_embedded
        lines_up = other is None or len(other) != len(embeddings) or example.lines_up
        if embedded is not None and self.embed(embedded).equal(embeddings):
            return _Draw(embeddings, tuple(embedded.tolist()), is_text=True, lines_up=lines_up)
        return _Draw(embeddings, shapes[len(embeddings), clean.shape[1]], is_text=False, lines_up=lines_up)

    def signatures(self, cases: Sequence[Case]) -> Float[np.ndarray, "corruption example"]:
        """Numbers that change if a user's corruption does, and do not depend on the model's forward."""
        return np.array([[self._signature(case, number) for case in cases] for number in range(len(self.corruptions))])

    def _signature(self, case: Case, corruption: int) -> float:
        if type([*self.corruptions.values()][corruption]) in _BUILT_IN:
            return 0.0
        clean = self.embed(torch.tensor(case.example.tokens))
        changes = []
        for sample in (sample for sample in case.samples if sample.corruption == corruption):
            embeddings = self.embed(torch.tensor(sample.tokens)).clone()
            if sample.embeddings is not None:
                embeddings[list(sample.changed)] = sample.embeddings
            changes.append((embeddings - clean if len(embeddings) == len(clean) else embeddings).flatten())
        squares = (np.square(change + 1e-3) for change in download(changes))
        return float(sum(own @ (np.cos(np.arange(len(own)) * 0.7) + 1.5) for own in squares))


def _checked_distances(
    example: Encoded, label: str, clean: Embeddings, draws: Sequence[_Draw]
) -> list[Float[np.ndarray, " position"]]:
    """How far each draw is from the clean embeddings, at the positions that both have."""
    nan_where_not_finite = [(draw.embeddings - draw.embeddings).sum(-1) for draw in draws]
    gaps = [(draw.embeddings[: len(clean)] - clean[: len(draw.embeddings)]).abs().amax(-1) for draw in draws]
    found = download([*nan_where_not_finite, *gaps])
    if broken := [np.flatnonzero(flags)[0] for flags in found[: len(draws)] if flags.any()]:
        raise PatchkitError(
            f"{example.name}: the corruption {label} returned NaN or infinity at position {broken[0]}. Return "
            f"values that are finite in {clean.dtype}."
        )
    distances = found[len(draws) :]
    if not any(distance.any() for distance in distances) and all(len(draw.embeddings) == len(clean) for draw in draws):
        raise _changed_nothing(example, label)
    return distances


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
        self._corrupter = corrupter
        self._example = example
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
