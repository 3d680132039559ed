"""The verbs that show a run."""

from collections.abc import Sequence
from typing import Any, Unpack

from patchkit.ablations import Ablation
from patchkit.corruptions import Corruption
from patchkit.jobs import looks
from patchkit.jobs.request import Request, check_options, labelled
from patchkit.models.loading import Model
from patchkit.patchers import Patch, Positions
from patchkit.results.predictions import Predictions
from patchkit.sweep import RunOptions
from patchkit.tasks.task import Task


def activations(
    model: Model,
    task: Task,
    site: str,
    at: Positions = "last",
    *,
    layers: Sequence[int] | None = None,
    corruption: Corruption | None = None,
    **options: Unpack[RunOptions],
) -> Any:
    """Read a site in the clean runs, or in one draw of the corrupted ones.

    Args:
        site: As for `SingleLayer`, and so are `layers`.
        at: One token; a list of single tokens; or `"all"`, a slice or a span, where a shorter one is padded with NaN.
        corruption: Read its runs. The other arguments are those of `patch_sweep`.

    Returns:
        An xarray `DataArray` over example, layer, position (unless `at` is one token), head (if the site has
            heads) and feature.
    """
    check_options(activations, options, RunOptions.__annotations__)
    return looks.activations(_request(model, task, corruption, options), site, at, layers)


def predict(
    model: Model,
    task: Task,
    *,
    corruption: Corruption | Ablation | None = None,
    patches: Sequence[Patch] = (),
    top: int = 5,
    new_tokens: int = 0,
    **options: Unpack[RunOptions],
) -> Predictions:
    """Show what the model says to each example: clean, corrupted and patched, side by side.

    Args:
        corruption: Adds one draw of the corrupted run, or says what `patches` with no value write.
        patches: Made together, in the corrupted run as a denoising sweep would, or else in the clean run.
        top: How many of the likeliest next tokens to give.
        new_tokens: The length of a greedy continuation, which a patch reaches if it goes `onward`. The other
            arguments are those of `patch_sweep`.
    """
    check_options(predict, options, RunOptions.__annotations__)
    return looks.predict(_request(model, task, corruption, options), patches, top, new_tokens)


def _request(model: Model, task: Task, corruption: Any, options: RunOptions) -> Request:
    return Request(model, task, labelled("corruption", [corruption]), draws=1, **options)
