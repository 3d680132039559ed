"""Ablations: what takes an activation's place when there is no corrupted run to take it from.

One stands where a corruption does, and then a cell's effect is what the clean run loses. One can also be
the `value` of a single `Patch`.
"""

from dataclasses import KW_ONLY, dataclass

from patchkit.errors import PatchkitError
from patchkit.tasks.task import Task


@dataclass(frozen=True)
class ZeroAblation:
    """Write zeros. Few activations are ever near zero, so this can break more than it removes."""


@dataclass(frozen=True)
class MeanAblation:
    """Write the mean activation, which keeps what is the same in all prompts and removes what varies.

    There is one mean for each site, layer and unit, over the tokens that the patch's `at` selects. Prompts
    weigh equally. A prompt's first token, an outlier in most models, has a mean of its own.

    Attributes:
        over: The task whose prompts are averaged. By default the sweep's own.
        by: A `meta` column. Prompts with the same value there are averaged position by position.
    """

    over: Task | None = None
    _: KW_ONLY
    by: str | None = None

    def __post_init__(self) -> None:
        _check_reference(self)
        if not isinstance(self.by, str | None):
            raise PatchkitError(f'by= takes the name of a meta column, such as "template", not {self.by!r}.')


@dataclass(frozen=True)
class ResampleAblation:
    """Write the activation of another prompt, a new one in each draw.

    The patch's `at` is found in both prompts. First tokens pair up, and the others pair from the end. Where
    the other prompt has fewer, its earliest is used again.

    Attributes:
        over: The task whose prompts are drawn. By default the sweep's own.
    """

    over: Task | None = None

    def __post_init__(self) -> None:
        _check_reference(self)


Ablation = ZeroAblation | MeanAblation | ResampleAblation


def _check_reference(ablation: MeanAblation | ResampleAblation) -> None:
    if not isinstance(ablation.over, Task | None):
        raise PatchkitError(
            f"{type(ablation).__name__} takes a Task as over=, not a {type(ablation.over).__name__}. Write "
            "Task([prompt, ...]); only its prompts and spans are used."
        )
