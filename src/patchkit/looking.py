"""The verbs that show a run: its activations, its predictions, and both lenses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from patchkit.ablations import Ablation
from patchkit.corruptions import Corruption
from patchkit.errors import PatchkitError
from patchkit.jobs.logit_attribution import read_attribution
from patchkit.jobs.logit_lens import read_lens
from patchkit.jobs.looks import read_activations
from patchkit.jobs.predicting import read_predictions
from patchkit.jobs.request import Request, check_options, labelled
from patchkit.models.loading import Model
from patchkit.patchers import Patch
from patchkit.planning.where import Positions
from patchkit.results.lens import Lens
from patchkit.results.predictions import Predictions
from patchkit.results.result import Result
from patchkit.tasks.task import Task
from patchkit.text_score import Decoding, Stop
from patchkit.verbs import RunOptions

if TYPE_CHECKING:
    from xarray import DataArray


def activations(
    model: Model,
    task: Task,
    site: str,
    at: Positions = "last",
    *,
    layers: Sequence[int] | None = None,
    corruption: Corruption | None = None,
    **options: Unpack[RunOptions],
) -> "DataArray":
    """Read a site in the clean runs, or in one draw of the corrupted ones.

    Args:
        site: As for `SingleLayer`, and so are `layers`.
        at: One token; a list of single tokens; or `"all"`, a slice or a span, where a shorter one is padded with NaN.
        corruption: Read its runs. The other arguments are those of `patch_sweep`.

    Returns:
        An xarray `DataArray` over example, layer, position (unless `at` is one token), head (if the site has
            heads) and feature. Its coordinate `token` spells the positions. A pattern also has `query_label` and
            `key_label`, to plot by.
    """
    check_options(activations, options, RunOptions.__annotations__)
    return read_activations(_request(model, task, corruption, options), site, at, layers)


def predict(
    model: Model,
    task: Task,
    *,
    corruption: Corruption | Ablation | None = None,
    patches: Sequence[Patch] = (),
    top: int = 5,
    new_tokens: int = 0,
    temperature: float = 0,
    top_p: float = 1,
    stop: Stop = None,
    draws: int = 1,
    **options: Unpack[RunOptions],
) -> Predictions:
    """Show what the model says to each example: clean, corrupted and patched, side by side.

    Args:
        corruption: Adds the corrupted run, or says what `patches` with no value write.
        patches: Made together, in the corrupted run as a denoising sweep would, or else in the clean run.
        top: How many of the likeliest next tokens to give.
        new_tokens: The most tokens of a continuation, which a patch reaches if it goes `onward`.
        temperature: As for `TextScore`, and so are `top_p` and `stop`.
        draws: How often to sample each text and to corrupt each prompt. The other arguments are those of
            `patch_sweep`.
    """
    check_options(predict, options, RunOptions.__annotations__)
    decoding = Decoding.checked(new_tokens, temperature, top_p, stop)
    if not new_tokens and decoding != Decoding(new_tokens):
        raise PatchkitError("temperature=, top_p= and stop= shape a continuation. Ask for one, as with new_tokens=32.")
    return read_predictions(_request(model, task, corruption, options, draws), patches, top, decoding)


def logit_lens(
    model: Model,
    task: Task,
    at: Positions = "last",
    *,
    top: int = 5,
    layers: Sequence[int] | None = None,
    corruption: Corruption | Ablation | None = None,
    patches: Sequence[Patch] = (),
    **options: Unpack[RunOptions],
) -> Lens:
    """Show what each layer would predict: its `resid_post`, sent through the final norm and the unembedding.

    It follows the first token in which answer and foil differ, and needs neither for the likeliest tokens.

    Args:
        at: As for `activations`, and so are `layers`.
        top: How many of the likeliest tokens to give.
        corruption: As for `predict`, and so are `patches`. Each adds a run. The other arguments are those of
            `patch_sweep`.
    """
    check_options(logit_lens, options, RunOptions.__annotations__)
    return read_lens(_request(model, task, corruption, options), at, layers, patches, top)


def logit_attribution(
    model: Model, task: Task, site: str = "head", *, layers: Sequence[int] | None = None, **options: Unpack[RunOptions]
) -> Result:
    """Measure what each component writes straight to the answer's logit minus the foil's. Nothing is patched.

    The final norm's scale is held as it was in the run. With `info["rest"]`, which is what the embeddings, biases and
    other components write, the cells sum to the difference of the two logits before any soft cap. Those are of the
    first token in which answer and foil differ.

    Args:
        site: `"head"`, `"neuron"`, `"attn_out"` or `"mlp_out"`.
        layers: By default all that have the site. The other arguments are those of `patch_sweep`.
    """
    check_options(logit_attribution, options, RunOptions.__annotations__)
    return read_attribution(_request(model, task, None, options), site, layers)


def _request(
    model: Model, task: Task, corruption: Corruption | Ablation | None, options: RunOptions, draws: int = 1
) -> Request:
    return Request(model, task, labelled("corruption", [corruption]), draws=draws, **options)
