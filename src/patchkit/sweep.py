"""The verbs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from patchkit.corruptions import Corruption
from patchkit.errors import PatchkitError
from patchkit.jobs.request import Request, labelled
from patchkit.jobs.running import run
from patchkit.metrics import Metric
from patchkit.models.families import Layout
from patchkit.models.loading import Model, Tokenizer
from patchkit.patchers import Patcher, Position, SingleLayer
from patchkit.results.comparison import Comparison
from patchkit.results.result import Result
from patchkit.tasks.task import Task

_LAST_MLP = SingleLayer()


def patch_sweep(
    model: Model,
    task: Task,
    corruption: Corruption,
    metric: Metric,
    patcher: Patcher = _LAST_MLP,
    *,
    tokenizer: Tokenizer | None = None,
    layout: Layout | None = None,
    direction: Literal["denoise", "noise"] = "denoise",
    method: Literal["exact", "attribution"] = "exact",
    verify: int = 0,
    draws: int | None = None,
    seed: int = 0,
    engine: Literal["auto", "plain"] = "auto",
    precision: Literal["auto", "model", "float32"] = "auto",
    max_tokens: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Result:
    """Measure which parts of a model carry a behaviour.

    The model runs each prompt clean, and again corrupted. Then, for each cell of the patcher's grid, it
    runs the corrupted prompt with that cell's activations restored from the clean run. The metric says how
    much of the answer came back.

    Args:
        model: A causal language model from transformers. It is left as it was found.
        task: The prompts and their answers.
        corruption: Such as `SymmetricTokenReplacement()`, or any function `(prompt, rng) -> embeddings`.
        metric: Such as `LogitDifference()`, or any function `(clean, corrupted, patched) -> values`.
        patcher: What to restore. By default each layer's MLP output at the last token.
        tokenizer: By default the one that belongs to the model.
        layout: Where the model keeps its sites, if patchkit cannot find them.
        direction: `"noise"` patches corrupted activations into the clean run instead. Either way, a
            positive effect means that the component helps the answer.
        method: `"attribution"` estimates the whole grid from gradients.
        verify: Under attribution, patch this many of the largest estimates exactly, and a sample of as
            many others.
        draws: How often to corrupt each example. By default 10 for fewer than 20 examples, and else once.
        seed: Seeds the corruption.
        engine: `"auto"` takes shortcuts, and audits them on cells of this sweep. `"plain"` runs one full
            forward pass per cell.
        precision: For a model in half precision, under autocast or with TF32. `"auto"` computes in float32 if
            rounding would move an effect by over 3% of the peak, `"float32"` always, and `"model"` never.
        max_tokens: The most tokens in one forward pass. By default it follows the model and free memory.
        checkpoint: A folder that keeps finished work. The same call resumes from it.
        distributed: Share the examples among the processes of `torchrun`. Each gets the whole result.
        progress: Show a progress bar.

    Raises:
        PatchkitError: For any input that would not give a right number.
    """
    return _single(**locals())


def compare(
    model: Model,
    task: Task,
    corruptions: Sequence[Corruption] | Mapping[str, Corruption],
    metrics: Sequence[Metric] | Mapping[str, Metric],
    patcher: Patcher = _LAST_MLP,
    *,
    tokenizer: Tokenizer | None = None,
    layout: Layout | None = None,
    direction: Literal["denoise", "noise"] = "denoise",
    method: Literal["exact", "attribution"] = "exact",
    verify: int = 0,
    draws: int | None = None,
    seed: int = 0,
    engine: Literal["auto", "plain"] = "auto",
    precision: Literal["auto", "model", "float32"] = "auto",
    max_tokens: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Comparison:
    """Run one sweep under several corruptions and metrics, to see whether a finding survives the method.

    All metrics come from one pass per corruption, and all results are of the same examples. Pass lists, or
    dicts from a label to a part. The other arguments are those of `patch_sweep`.
    """
    corruptions, metrics = labelled("corruption", corruptions), labelled("metric", metrics)
    return Comparison(run(Request(**locals())), parts=(corruptions, metrics))


def path_sweep(
    model: Model,
    task: Task,
    corruption: Corruption,
    metric: Metric,
    *,
    receivers: Literal["logits"] | Sequence[tuple[str, int, int]],
    at: Position | Sequence[Position] = "all",
    layers: Sequence[int] | None = None,
    tokenizer: Tokenizer | None = None,
    layout: Layout | None = None,
    direction: Literal["denoise", "noise"] = "denoise",
    draws: int | None = None,
    seed: int = 0,
    engine: Literal["auto", "plain"] = "auto",
    precision: Literal["auto", "model", "float32"] = "auto",
    max_tokens: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Result:
    """Measure what each head sends straight to some receivers (path patching, Wang et al.).

    One sender head is patched while every other head is held fixed and MLPs recompute. Only the receivers
    see the change; the model then runs on from them as usual. The other arguments, and the signs, are those
    of `patch_sweep`.

    Args:
        receivers: `"logits"`, or a list such as `[("q", 9, 6), ("v", 8, 10)]` of (input, layer, head).
            For `"k"` and `"v"` the head is a key-value head.
        at: The senders' positions, as for `SingleLayer`.
        layers: The senders' layers. Only those before the last receiver are swept.
    """
    arguments = dict(locals())
    if receivers is None:
        raise PatchkitError('Pass receivers="logits", or a list such as [("q", 9, 6)] of (input, layer, head).')
    return _single(patcher=SingleLayer("head", arguments.pop("at"), layers=arguments.pop("layers")), **arguments)


def _single(corruption: Corruption, metric: Metric, **arguments: Any) -> Result:
    request = Request(
        corruptions=labelled("corruption", [corruption]), metrics=labelled("metric", [metric]), **arguments
    )
    (result,) = run(request).values()
    return result
