"""An example as it is run: with its corrupted inputs, and the answers to score."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from patchkit.ablations import Ablation, ResampleAblation
from patchkit.planning.answers import Forks, answer_tree
from patchkit.planning.ragged import Ids
from patchkit.tasks.encoding import Encoded


class Sample(NamedTuple):
    """One distinct draw of a corruption or an ablation for an example."""

    corruption: int
    weight: float  # its share of the corruption's draws
    tokens: Ids | None = None  # what the model is given in the corrupted run, if there is one
    changed: Sequence[int] = ()  # the positions at which that is not the clean input, ascending
    noise: Float[np.ndarray, "changed width"] | None = None  # added to the embeddings there
    embeddings: Float[Tensor, "changed width"] | None = None  # or put in their place
    is_displaced: bool = False  # it has the counterfactual's positions, and those are not the prompt's
    ablation: Ablation | None = None
    donors: Mapping[ResampleAblation, Encoded] = MappingProxyType({})  # the prompts that were drawn


class Case(NamedTuple):
    example: Encoded
    answers: tuple[Ids, ...]
    foils: tuple[Ids, ...]
    samples: Sequence[Sample] = ()

    @staticmethod
    def of_prompt(example: Encoded, continuation: Ids = ()) -> "Case":
        """For running a prompt with no answer in mind. It is read after each token of the continuation too."""
        return Case(example, ((*continuation, 0),), ())

    @property
    def length(self) -> int:
        """The longest sequence that scoring runs after the clean prompt."""
        return len(self.example.tokens) + max(map(len, self.answers + self.foils)) - 1

    @property
    def forks(self) -> int:
        """How often its answers and foils part ways before their last token."""
        if max(map(len, self.answers + self.foils)) == 1:
            return 0
        return len(answer_tree(self.answers, self.foils, Forks.LEAVES).sequence_sizes) - 1
