"""The verbs that measure effects, and the options that they share with the others."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal, TypedDict, Unpack

from patchkit.ablations import Ablation
from patchkit.circuits.circuit import Circuit
from patchkit.corruptions import Corruption
from patchkit.errors import PatchkitError
from patchkit.jobs import studies
from patchkit.jobs.request import Request, check_options, labelled
from patchkit.jobs.run import run
from patchkit.metrics import Metric
from patchkit.models.families import Layout
from patchkit.models.loading import Model, Tokenizer
from patchkit.patchers import Patch, Patcher, SingleLayer
from patchkit.planning.where import Positions
from patchkit.results.comparison import Comparison
from patchkit.results.result import Result
from patchkit.tasks.task import Task
from patchkit.text_score import not_for_text

_LAST_MLP = SingleLayer()

Direction = Literal["denoise", "noise"] | None
MethodName = Literal["exact", "attribution", "integrated"]
Receivers = Literal["logits"] | Sequence[tuple[str, int, int] | tuple[str, int]]
Corruptions = Sequence[Corruption | Ablation | None] | Mapping[str, Corruption | Ablation | None]
Metrics = Sequence[Metric] | Mapping[str, Metric]


class RunOptions(TypedDict, total=False):
    """What every verb that runs the model takes."""

    tokenizer: Tokenizer | None
    layout: Layout | None
    given: Sequence[Patch]
    seed: int
    engine: Literal["auto", "plain"]
    precision: Literal["auto", "model", "float32"]
    max_tokens: int | None
    progress: bool


class Options(RunOptions, total=False):
    """And what every verb that measures effects takes besides. `patch_sweep` describes them all."""

    draws: int | None
    checkpoint: str | os.PathLike[str] | None
    distributed: bool


def patch_sweep(
    model: Model,
    task: Task,
    corruption: Corruption | Ablation | None,
    metric: Metric,
    patcher: Patcher = _LAST_MLP,
    *,
    direction: Direction = None,
    method: MethodName = "exact",
    steps: int = 5,
    verify: int = 0,
    **options: Unpack[Options],
) -> Result:
    """Measure which parts of a model carry a behaviour.

    The model runs each prompt clean, and again corrupted. Then, for each cell of the patcher's grid, it
    runs the corrupted prompt with that cell's activations restored from the clean run. The metric says how
    much of the answer came back.

    Args:
        model: A causal language model from transformers. It is left as it was found.
        task: The prompts and their answers.
        corruption: Such as `SymmetricTokenReplacement()`, any function `(prompt, rng) -> embeddings`, or an
            ablation, such as `MeanAblation()`. With `None`, every patch brings its own value and is made in the
            clean run, and its effect is what it adds there.
        metric: Such as `LogitDifference()`, any function `(clean, corrupted, patched) -> values`, or a `TextScore`.
        patcher: What to restore. By default each layer's MLP output at the last token.
        direction: `"denoise"`, the default, is as above. `"noise"` patches corrupted activations into the clean
            run, and is the only way under an ablation. In both, a positive effect helps the answer.
        method: `"attribution"` estimates the whole grid from gradients, and `"integrated"` from their mean on
            the way between the two runs.
        steps: How many gradients `"integrated"` takes.
        verify: Patch this many of the largest estimates exactly, and a sample of as many others.

    Other Parameters:
        tokenizer (Tokenizer): By default the one that belongs to the model.
        layout (Layout): Where the model keeps its sites, if patchkit cannot find them.
        given (list[Patch]): Patches that hold in every run, and so define the model under study.
        draws (int): How often to corrupt each example, and to sample each text. By default 10 for fewer than 20
            examples, and else once.
        seed (int): Seeds the corruption and the sampling. By default 0.
        engine (str): `"auto"` takes shortcuts, and audits them on cells of this sweep. `"plain"` runs one full
            forward pass per cell.
        precision (str): For a model in half precision, under autocast or with TF32. `"auto"` computes in
            float32 if rounding would move an effect by over 3% of the peak, `"float32"` always, `"model"` never.
        max_tokens (int): The most tokens in one forward pass. By default it follows the model and free memory.
        checkpoint (str): A folder that keeps finished work. The same call resumes from it.
        distributed (bool): Share the examples among the processes of `torchrun`. Each gets the whole result.
        progress (bool): Show a progress bar. By default it does.

    Raises:
        PatchkitError: For any input that would not give a right number.
    """
    check_options(patch_sweep, options, Options.__annotations__)
    parts = _parts([corruption], [metric])
    request = Request(model, task, *parts, direction=direction, method=method, steps=steps, verify=verify, **options)
    return _only(run(request, partial(studies.of_patches, patcher)))


def compare(
    model: Model,
    task: Task,
    corruptions: Corruptions,
    metrics: Metrics,
    patcher: Patcher | None = None,
    *,
    receivers: Receivers | None = None,
    direction: Direction = None,
    method: MethodName = "exact",
    steps: int = 5,
    verify: int = 0,
    **options: Unpack[Options],
) -> Comparison:
    """Run one sweep under several corruptions and metrics, to see whether a finding survives the method.

    All metrics come from one pass per corruption, and all results are of the same examples. Pass lists, or
    dicts from a label to a part. With an ablation among the corruptions, the direction is `"noise"` for all.
    The other arguments are those of `patch_sweep`.

    Args:
        patcher: By default each layer's MLP output at the last token; for paths, every head at all positions.
        receivers: Measure paths to these, as `path_sweep` does. The patcher is then `SingleLayer("head", ...)`.
    """
    check_options(compare, options, Options.__annotations__)
    patcher = patcher or (_LAST_MLP if receivers is None else SingleLayer("head", "all"))
    if receivers is not None and not (
        isinstance(patcher, SingleLayer) and patcher.site == "head" and patcher.units is None and method == "exact"
    ):
        raise PatchkitError(
            'Paths start at single heads and are exact. Pass SingleLayer("head", at), and leave method= out.'
        )
    parts = _parts(corruptions, metrics)
    request = Request(model, task, *parts, direction=direction, method=method, steps=steps, verify=verify, **options)
    if receivers is None:
        return run(request, partial(studies.of_patches, patcher))
    _refuse_text("A path", request)
    return run(request, partial(studies.of_paths, patcher, receivers))


def path_sweep(
    model: Model,
    task: Task,
    corruption: Corruption | Ablation,
    metric: Metric,
    *,
    receivers: Receivers,
    at: Positions | Sequence[Positions] = "all",
    layers: Sequence[int] | None = None,
    direction: Direction = None,
    **options: Unpack[Options],
) -> Result:
    """Measure what each head sends straight to some receivers (path patching, Wang et al.).

    One sender head is patched while every other head is held fixed and MLPs recompute. Only the receivers
    see the change; the model then runs on from them as usual. The other arguments, and the signs, are those
    of `patch_sweep`.

    Args:
        receivers: `"logits"`, or a list such as `[("q", 9, 6), ("v", 8, 10), ("mlp", 11)]` of (input, layer, head)
            and ("mlp", layer). For `"k"` and `"v"` the head is a key-value head.
        at: The senders' positions, as for `SingleLayer`.
        layers: The senders' layers. Only those before the last receiver are swept.
    """
    check_options(path_sweep, options, Options.__annotations__)
    _need_corruption("path_sweep", corruption)
    if receivers is None:
        raise PatchkitError('Pass receivers="logits", or a list such as [("q", 9, 6)] of (input, layer, head).')
    senders = SingleLayer("head", at, layers=layers)
    return _only(
        compare(model, task, [corruption], [metric], senders, receivers=receivers, direction=direction, **options)
    )


def edge_sweep(
    model: Model,
    task: Task,
    corruption: Corruption | Ablation,
    metric: Metric,
    *,
    method: MethodName = "integrated",
    steps: int = 5,
    verify: int = 0,
    senders: Sequence[str] | None = None,
    receivers: Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Measure every edge, from the input, a head or an MLP to a later head's q, k or v, an MLP or the logits.

    An edge's effect is what the clean run loses when that edge alone carries the corrupted activation, at all
    positions. The other arguments are those of `patch_sweep`.

    Args:
        method: `"integrated"` is EAP-IG (Hanna et al.), `"attribution"` is EAP, and `"exact"` runs each edge.
        senders: Only the edges from these, such as `["input", "a5.h5", "m0"]`.
        receivers: Only the edges to these, such as `["a8.h6<v>", "m11", "logits"]`. `"a8.h6"` is all three inputs.
    """
    check_options(edge_sweep, options, Options.__annotations__)
    _need_corruption("edge_sweep", corruption)
    parts = _parts([corruption], [metric])
    request = Request(model, task, *parts, direction="noise", method=method, steps=steps, verify=verify, **options)
    _refuse_text("An edge", request)
    return _only(run(request, partial(studies.of_edges, senders, receivers)))


def faithfulness(
    model: Model,
    task: Task,
    corruption: Corruption | Ablation,
    metric: Metric,
    circuits: Circuit | Mapping[str, Circuit],
    **options: Unpack[Options],
) -> Result:
    """Run the clean prompts with everything outside a circuit corrupted or ablated.

    The value is `metric(clean, the empty circuit's run, the circuit's run)`. Under `LogitDifference` that is
    0 for the empty circuit and 1 for the whole model. The other arguments are those of `patch_sweep`.

    Args:
        circuits: One circuit, or a dict from labels to circuits, such as `result.circuits()`.
    """
    check_options(faithfulness, options, Options.__annotations__)
    return _only(compare_circuits(model, task, [corruption], [metric], circuits, **options))


def compare_circuits(
    model: Model,
    task: Task,
    corruptions: Corruptions,
    metrics: Metrics,
    circuits: Circuit | Mapping[str, Circuit],
    **options: Unpack[Options],
) -> Comparison:
    """`faithfulness` under several corruptions and metrics."""
    for corruption in labelled("corruption", corruptions).values():
        _need_corruption("A circuit", corruption)
    labelled_circuits = circuits if isinstance(circuits, Mapping) else {"circuit": circuits}
    request = Request(model, task, *_parts(corruptions, metrics), direction="noise", **options)
    _refuse_text("A circuit", request)
    return run(request, partial(studies.of_circuits, labelled_circuits))


def _need_corruption(what: str, corruption: object) -> None:
    if corruption is None:
        raise PatchkitError(
            f"{what} takes its activations from a corruption or an ablation. Pass one, such as "
            "SymmetricTokenReplacement() or MeanAblation()."
        )


def _refuse_text(what: str, request: Request) -> None:
    if any(own.decoding for own in request.by_decoding()):
        raise not_for_text(what)


def _parts(
    corruptions: Corruptions, metrics: Metrics
) -> tuple[dict[str, Corruption | Ablation | None], dict[str, Metric]]:
    return labelled("corruption", corruptions), labelled("metric", metrics)


def _only(comparison: Comparison) -> Result:
    return comparison[comparison.labels[0]]
