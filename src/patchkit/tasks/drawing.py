"""Drawing random examples that a tokenizer can score."""

from collections.abc import Callable
from random import Random

from patchkit.errors import PatchkitError
from patchkit.tasks.encoding import Encoded, Encoder
from patchkit.tasks.example import Example
from patchkit.tasks.resolving import Search, attempt, overlaps, together
from patchkit.tasks.task import DrawnTask, OnlyCorrect, Task

_ATTEMPTS = 1000

Propose = Callable[[Random, int, Encoder | None], Example | None]


def random_task(kind: str, propose: Propose, only_correct: OnlyCorrect, *, sign: str = "", **settings: int) -> Task:
    """A task that asks `propose(rng, index, encoder)` again until it returns an example that fits."""
    arguments = ", ".join(f"{key}={value}" for key, value in settings.items())
    name = f"{kind}({sign!r}, {arguments})" if sign else f"{kind}({arguments})"

    def find(index: int, encoder: Encoder | None) -> Search[Example | Encoded]:
        rng = Random(f"{settings['seed']} {index}")  # its own, so that a longer task begins with the shorter one
        for example in filter(None, (propose(rng, index, encoder) for _ in range(_ATTEMPTS))):
            if encoder is None:
                return example
            found = yield from attempt(example, index, encoder)
            if isinstance(found, Encoded) and found.has_equal_lengths and not found.merged and not overlaps(found):
                return found
        raise PatchkitError(
            f"{name} found no example that this tokenizer can score and align in {_ATTEMPTS} tries. "
            "Widen the task's ranges, or write the examples with Task([...])."
        )

    def draw(encoder: Encoder | None) -> list[Example | Encoded]:
        return together((find(index, encoder) for index in range(settings["n"])), encoder)

    task = DrawnTask(name, settings["n"], draw, only_correct=only_correct)
    task.facts["built_in"] = kind
    task.facts["settings"] = {key: int(value) for key, value in settings.items() if str(value).isdigit()}
    if sign:
        task.facts["settings"]["operator"] = sign
    return task
