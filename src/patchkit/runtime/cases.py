"""An example as it is run: its corrupted inputs, the runs that those make, and where a patch falls in each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from patchkit.ablations import Ablation
from patchkit.errors import PatchkitError
from patchkit.planning.answers import Forks, answer_tree
from patchkit.planning.ragged import NEVER, Ids, PerRun, PerSample, Ragged, common_prefix
from patchkit.planning.where import CONTINUATION, Position, Side, Where, as_slice
from patchkit.tasks.encoding import Encoded
from patchkit.values import Donor

Pairs = Sequence[tuple[int, int]]  # a position in the prompt, and its partner

_ALL = Where(("all",))


class Sample(NamedTuple):
    """One distinct draw of a corruption or an ablation for an example."""

    corruption: int
    weight: float  # its share of the corruption's draws
    tokens: Ids | None = None  # what the model is given in the corrupted run, if there is one
    changed: Sequence[int] = ()  # the positions at which that is not the clean input, ascending
    noise: Float[np.ndarray, "changed width"] | None = None  # added to the embeddings there
    embeddings: Float[Tensor, "changed width"] | None = None  # or put in their place
    lines_up: bool = True  # False if it has the counterfactual's positions, and those are not the prompt's
    ablation: Ablation | None = None
    donors: Mapping[Donor, Encoded] = MappingProxyType({})  # the prompts that were drawn


class Case(NamedTuple):
    """An example with the answers to score, and once it has been corrupted, with its samples."""

    example: Encoded
    answers: tuple[Ids, ...]
    foils: tuple[Ids, ...]
    samples: Sequence[Sample] = ()

    @staticmethod
    def of(example: Encoded) -> "Case":
        return Case(example, example.answers, example.foils) if example.answers else Case.of_prompt(example)

    @staticmethod
    def of_prompt(example: Encoded, continuation: Ids = ()) -> "Case":
        """For running a prompt with no answer in mind. It is read after each token of the continuation too."""
        return Case(example, ((*continuation, 0),), ())

    @property
    def length(self) -> int:
        """The longest sequence that scoring runs after the clean prompt."""
        return len(self.example.tokens) + max(map(len, self.answers + self.foils)) - 1

    def longest_run(self, sample: Sample) -> int:
        """Of the runs that a sample needs."""
        prompts = [self.example.tokens, sample.tokens or (), *(donor.tokens for donor in sample.donors.values())]
        return self.length - len(self.example.tokens) + max(map(len, prompts))

    @property
    def forks(self) -> int:
        """How often its answers and foils part ways before their last token."""
        if max(map(len, self.answers + self.foils)) == 1:
            return 0
        return len(answer_tree(self.answers, self.foils, Forks.LEAVES).sequence_sizes) - 1


class Text(NamedTuple):
    """A prompt, or a counterfactual that does not line up with it, as that in which positions are found."""

    example: Encoded
    is_counterfactual: bool = False

    @staticmethod
    def corrupted(example: Encoded, sample: Sample) -> "Text":
        return Text(example, is_counterfactual=not sample.lines_up)

    def positions(self, where: Where) -> Sequence[int]:
        find = self.example.counterfactual_positions if self.is_counterfactual else self.example.positions
        found = [find(at) for at in named_positions(self.example, where)]
        inside = found[0] if len(found) == 1 else sorted(set[int]().union(*found))
        return sorted({*find("all")}.difference(inside)) if where.side is Side.OUTSIDE else inside

    def covers_last(self, where: Where) -> bool:
        tokens = self.example.counterfactual if self.is_counterfactual else self.example.tokens
        return len(tokens or ()) - 1 in self.positions(where)

    def goes_onward(self, where: Where) -> bool:
        return where.goes_onward(covers_last=self.covers_last(where))


def named_positions(example: Encoded, where: Where) -> list[Position]:
    """What `where` names in the prompt, with each slice as its indices."""
    if CONTINUATION in where.named and CONTINUATION in example.spans:
        raise PatchkitError(f"{example.name} has a span named {CONTINUATION!r}, which is ambiguous. Rename it.")
    found: list[Position] = []
    for at in where.in_prompt:
        stretch = None if at in example.spans else as_slice(at)
        found += [at] if stretch is None else _indices(example, at, stretch)
    return found


def _indices(example: Encoded, name: Position, stretch: slice) -> range:
    """A slice that starts from the end counts from there, as in a counterfactual of another length."""
    count = len(example.tokens)
    every = range(-count, 0) if (stretch.start or 0) < 0 else range(count)
    if not every[stretch]:
        raise PatchkitError(f"{example.name} has {count} tokens, none of them in the slice {name}. Choose another.")
    return every[stretch]


def counterfactual_pairs(example: Encoded, where: Where) -> Pairs:
    if where.side:
        return _among(example, where, example.pairs("all"))
    return sorted({pair for at in named_positions(example, where) for pair in example.pairs(at)})


def donor_pairs(example: Encoded, donor: Encoded, where: Where) -> Pairs:
    """First tokens pair up, and the others from the end, for as long as the donor has any."""
    if where.side:
        return _among(example, where, donor_pairs(example, donor, _ALL))
    ours = Text(example).positions(where)
    later = [position for position in Text(donor).positions(where) if position] or [min(1, len(donor.tokens) - 1)]
    surplus = len(later) - len(ours)
    return [(own, later[max(surplus + index, 0)] if own else 0) for index, own in enumerate(ours)]


def _among(example: Encoded, where: Where, pairs: Pairs) -> Pairs:
    wanted = set(Text(example).positions(where))
    return [pair for pair in pairs if pair[0] in wanted]


class _Run(NamedTuple):
    example: int
    prompt: Ids
    text: Text
    shareable: int


@dataclass(frozen=True)
class Runs:
    """The unpatched runs of some cases: the clean ones, and then each sample's corrupted one and its donors'."""

    samples: list[Sample]
    samples_of: Ragged  # each case
    corrupted: PerSample  # its corrupted run, or the clean one if it has none
    donors: list[dict[Donor, int]]  # each sample's other runs
    example: PerRun
    prompts: list[Ids]
    texts: list[Text]
    shareable: PerRun  # how many first tokens it may take from another run that has them


def list_runs(cases: Sequence[Case], given: Sequence[Where]) -> Runs:
    """Two runs share a prefix only up to where their inputs or their `given` patches may differ."""

    def first_given(text: Text) -> int:
        return min((position for where in given for position in text.positions(where)), default=NEVER)

    texts = [Text(case.example) for case in cases]
    runs = [_Run(number, text.example.tokens, text, first_given(text)) for number, text in enumerate(texts)]
    corrupted = []
    donors = []
    for number, case in enumerate(cases):
        clean = runs[number]
        for sample in case.samples:
            corrupted.append(number if sample.tokens is None else len(runs))
            if sample.tokens is not None:
                text = Text.corrupted(case.example, sample)
                patched = NEVER if sample.lines_up else min(clean.shareable, first_given(text))
                runs.append(_Run(number, sample.tokens, text, min(sample.changed[0], patched)))
            donors.append({source: len(runs) + index for index, source in enumerate(sample.donors)})
            for donor in sample.donors.values():
                alike = min(common_prefix(clean.prompt, donor.tokens), len(donor.tokens) - 1, len(clean.prompt) - 1)
                shareable = min(alike, clean.shareable, first_given(Text(donor)))
                runs.append(_Run(number, donor.tokens, Text(donor), shareable))
    return Runs(
        samples=[sample for case in cases for sample in case.samples],
        samples_of=Ragged(np.array([len(case.samples) for case in cases])),
        corrupted=np.array(corrupted, dtype=int),
        donors=donors,
        example=np.array([run.example for run in runs]),
        prompts=[run.prompt for run in runs],
        texts=[run.text for run in runs],
        shareable=np.array([run.shareable for run in runs]),
    )
