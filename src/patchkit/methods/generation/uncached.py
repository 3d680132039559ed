"""Generation on the tiers that have no cache: every step runs whole prompts through the whole model."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from patchkit.methods.generation.runs import Generation, last_outputs
from patchkit.planning.ragged import Index
from patchkit.runtime.chunk import Needs
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import Outputs


class UncachedRuns:
    def __init__(self, engine: Engine, needs: Needs, generations: Sequence[Generation]) -> None:
        self._engine = engine
        self._needs = needs
        self._generations = generations
        self._latest: dict[int, Outputs] = {}
        self.was_moved = np.zeros(len(generations), dtype=bool)

    def outputs(self, live: Index, said: Int[np.ndarray, "generation step"]) -> Outputs:
        generations = [self._generations[number] for number in live]
        outputs = last_outputs(self._engine, self._needs, generations, [*map(tuple, said[live].tolist())])
        self._latest.update(zip(live.tolist(), outputs.clone().split(1), strict=True))
        return outputs

    def outputs_of(self, generation: int, steps: int) -> Outputs:
        """The last alone, since no step builds on another."""
        return self._latest[generation]
