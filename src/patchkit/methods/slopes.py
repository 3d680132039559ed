"""The gradients of metrics, and the checks that a gradient says anything."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.models.hooks import first, observed
from patchkit.planning.ragged import Index, Ragged
from patchkit.runtime.budget import out_of_memory
from patchkit.runtime.device import download, take, upload
from patchkit.runtime.engine import Engine
from patchkit.runtime.readouts import PatchedReadout, Scores
from patchkit.runtime.scoring import Scorer
from patchkit.runtime.unembedding import wide

EXACT_INSTEAD = 'or use method="exact".'


class Slope(NamedTuple):
    """One part of one metric, by the outputs of each sample's base run.

    Samples are brought to a common size, or a tiny probability's gradient would vanish in float16.
    """

    metric: int
    part: int
    direction: Float[Tensor, "read feature"]
    size: Float[np.ndarray, " sample"]


def metric_slopes(scorer: Scorer) -> list[Slope]:
    chunk = scorer.chunk
    outputs, samples = wide(chunk.outputs_of(chunk.base_run)), np.arange(len(chunk.samples))
    reads = Ragged(chunk.tree.reads.counts[chunk.base_run])
    gradients: dict[tuple[int, int], Tensor] = {}
    for tile, scores in scorer.tiled(samples, outputs):
        scores.outputs.requires_grad_()
        rows = upload(reads.items(tile)[1], outputs.device)
        with torch.enable_grad():
            for metric, label in enumerate(scorer.metrics):
                for part, value in enumerate(_differentiable(scorer, label, tile, scores)):
                    if value.requires_grad:
                        (gradient,) = torch.autograd.grad(value.sum(), scores.outputs, retain_graph=True)
                        gradients.setdefault((metric, part), torch.zeros_like(outputs)).index_copy_(0, rows, gradient)
    gap = wide(chunk.outputs_of(chunk.corrupted_run)) - wide(chunk.outputs_of(chunk.clean_run))
    # The squares of a tiny gradient need float64, but its largest element does not.
    distances, *peaks = download([gap.norm(dim=1), *(gradient.abs().amax(1) for gradient in gradients.values())])
    slopes = []
    for (metric, part), gradient, peak in zip(gradients, gradients.values(), peaks, strict=True):
        size = reads.reduce(np.maximum, peak)
        divisor = take(upload(np.maximum(size, 1e-30).astype(np.float32), gradient.device), reads.owner)
        slopes.append(Slope(metric, part, gradient / divisor[:, None], np.maximum(size, 1e-30)))
        if part == 0:
            _check_not_flat(scorer, metric, size * np.sqrt(outputs.shape[1]) * reads.reduce(np.add, distances))
    return slopes


def _differentiable(scorer: Scorer, label: str, samples: Index, scores: Scores) -> list[Tensor]:
    problem = f"The metric {label} has no gradient. Compute it with differentiable torch operations, {EXACT_INSTEAD}"
    try:
        parts = scorer.parts(label, samples, PatchedReadout(scores))
    except RuntimeError as error:
        if "requires grad" not in str(error):  # as from .numpy()
            raise
        raise PatchkitError(problem) from error
    if not parts[0].requires_grad:
        raise PatchkitError(problem)
    return parts


def _check_not_flat(scorer: Scorer, metric: int, reach: Float[np.ndarray, " sample"]) -> None:
    """`reach` bounds how far the slope could carry the metric between the two runs."""
    noising = scorer.chunk.needs.direction == "noise"
    change = np.abs(scorer.at_clean[metric, 0] - scorer.at_corrupted[metric, 0])
    # A divergence is at its minimum on the clean run, where only rounding gives it a slope.
    if change.any() and (reach <= 1e-3 * change * noising).all():
        raise PatchkitError(
            f"The metric {list(scorer.metrics)[metric]} has no gradient at the {'clean' if noising else 'corrupted'} "
            f"run: it is flat there, so every estimate would be zero. Use another metric or direction, {EXACT_INSTEAD}"
        )


@contextmanager
def backward_checked(engine: Engine, checked: set[object]) -> Iterator[None]:
    """Refuse a module that passes no gradient back, as quantized layers may. One of each kind is tried."""

    def check(name: str, kind: object, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given, result = args[0] if args else kwargs.get("hidden_states"), first(output)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        if kind in checked or not (is_float and getattr(given, "requires_grad", False) and torch.is_grad_enabled()):
            return
        checked.add(kind)
        if _has_gradient(result, given):
            return
        with torch.no_grad():  # a module may rightly ignore its input
            nudged = module(1.5 * given + 0.5, *args[1:], **{k: v for k, v in kwargs.items() if v is not given})
        if not first(nudged).equal(result):
            checked.discard(kind)
            raise PatchkitError(
                f"The module {name} ({type(module).__name__}) passes no gradient back, so attribution would miss "
                f"all that goes through it. Load the model without quantization or any hook that detaches, "
                f"{EXACT_INSTEAD}"
            )

    if any(weight.is_inference() for weight in engine.model.parameters()):
        raise PatchkitError(
            "The model's weights were made under torch.inference_mode(), where no gradient can be taken. Load it "
            f"outside that block, {EXACT_INSTEAD}"
        )
    with ExitStack() as stack:
        for name, module in engine.model.named_modules():
            weight = getattr(module, "weight", None)
            kind = type(module), type(weight), getattr(weight, "dtype", None), name in engine.foreign and name
            is_glue = module._modules and weight is None and not module._parameters and name not in engine.foreign
            if kind not in checked and not is_glue:
                stack.enter_context(observed(module, partial(check, name, kind)))
        yield


def _has_gradient(result: Tensor, given: Tensor) -> bool:
    if not result.requires_grad:
        return False
    uneven = torch.arange(result.shape[-1], device=result.device).sin().to(result.dtype).expand_as(result)
    try:
        (gradient,) = torch.autograd.grad(result, given, uneven, retain_graph=True, allow_unused=True)
    except RuntimeError as error:  # no derivative is implemented
        if out_of_memory(error):
            raise
        return False
    return gradient is not None and bool(gradient.any())
