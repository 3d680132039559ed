"""Drawing random examples that a tokenizer can score."""

from collections.abc import Callable, Iterator
from random import Random

from patchkit.errors import PatchkitError
from patchkit.tasks.encoding import Encoder
from patchkit.tasks.example import Example
from patchkit.tasks.task import DrawnTask, Task

_ATTEMPTS = 1000

Propose = Callable[[Random, int, Encoder | None], Example | None]


def random_task(name: str, n: int, seed: int, propose: Propose, *, only_correct: bool) -> Task:
    """A task that asks `propose(rng, index, encoder)` again until it returns an example that fits."""

    def draw(encoder: Encoder | None) -> Iterator[Example]:
        for index in range(n):
            # A generator per example, so that a longer task begins with the shorter one.
            rng = Random(f"{seed} {index}")
            proposals = (propose(rng, index, encoder) for _ in range(_ATTEMPTS))
            example = next((e for e in proposals if e and (encoder is None or encoder.fits(e))), None)
            if example is None:
                raise PatchkitError(
                    f"{name} found no example that this tokenizer can score and align in {_ATTEMPTS} tries. "
                    "Widen the task's ranges, or write the examples with Task([...])."
                )
            yield example

    return DrawnTask(name, n, draw, only_correct=only_correct)
