"""The gradients of metrics, and the checks that a gradient says anything."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.models.hooks import first, observed
from patchkit.models.quantization import blocks_gradients
from patchkit.planning.ragged import Index, Ragged
from patchkit.runtime.device import download, out_of_memory, upload, wide
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import Outputs
from patchkit.runtime.readouts import PatchedReadout, Scores
from patchkit.runtime.scoring import Scorer

EXACT_INSTEAD = 'or use method="exact".'
_TINY = 1e-30


class MetricGradient(NamedTuple):
    """One part of one metric, by the outputs of some runs.

    Runs are brought to a common size, or a tiny probability's gradient would vanish in float16.
    """

    metric: int
    part: int
    direction: Float[Tensor, "read feature"]
    size: Float[Tensor, " run"]


def metric_gradients(scorer: Scorer, samples: Index, outputs: Outputs) -> list[MetricGradient]:
    """At runs with these outputs, one for each of `samples`."""
    outputs = wide(outputs)
    reads = Ragged(scorer.chunk.answers.reads[scorer.chunk.clean_run[samples]])
    gradients: dict[tuple[int, int], Tensor] = {}
    for tile, scores in scorer.tiled(samples, outputs):
        scores.outputs.requires_grad_()
        rows = upload(reads.items(tile)[1], outputs.device)
        with torch.enable_grad():
            for metric, label in enumerate(scorer.metrics):
                for part, value in enumerate(_differentiable(scorer, label, samples[tile], scores)):
                    if value.requires_grad:
                        (gradient,) = torch.autograd.grad(value.sum(), scores.outputs, retain_graph=True)
                        gradients.setdefault((metric, part), torch.zeros_like(outputs)).index_copy_(0, rows, gradient)
    run = upload(reads.owner, outputs.device)
    found = []
    for (metric, part), gradient in gradients.items():
        size = gradient.new_full((len(samples),), _TINY).scatter_reduce_(0, run, gradient.abs().amax(1), "amax")
        found.append(MetricGradient(metric, part, gradient / size[run, None], size))
    return found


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


def check_not_flat(scorer: Scorer, samples: Index, gradients: list[MetricGradient]) -> None:
    """Refuse a metric whose gradient at the patched run could carry it nowhere."""
    chunk = scorer.chunk
    is_at_clean = chunk.needs.direction != "denoise"
    clean, corrupted = (wide(chunk.outputs_of(runs[samples])) for runs in (chunk.clean_run, chunk.corrupted_run))
    norms = (corrupted - clean).norm(dim=1), clean.norm(dim=1)
    distance, length, *sizes = download([*norms, *(gradient.size for gradient in gradients)])
    reads = Ragged(chunk.answers.reads[chunk.clean_run[samples]])
    way = reads.reduce(np.add, np.where(distance > 0, distance, length))  # an ablation has no corrupted run
    for gradient, size in zip(gradients, sizes, strict=True):
        change = np.abs(scorer.at_clean[gradient.metric, 0] - scorer.at_corrupted[gradient.metric, 0])[samples]
        reach = np.where(size > 2 * _TINY, size, 0) * np.sqrt(clean.shape[1]) * way
        # A divergence is at its minimum on the clean run, where only rounding gives it a gradient.
        least_reach = 1e-3 * change if is_at_clean else 0
        if gradient.part == 0 and change.any() and (reach <= least_reach).all():
            raise PatchkitError(
                f"The metric {list(scorer.metrics)[gradient.metric]} has no gradient at the "
                f"{'clean' if is_at_clean else 'corrupted'} run: it is flat there, so every estimate would be zero. "
                f'Use another metric or direction, method="integrated", {EXACT_INSTEAD}'
            )


@contextmanager
def backward_checked(engine: Engine, checked: set[object], instead: str = EXACT_INSTEAD) -> Iterator[None]:
    """Refuse a module that passes no gradient back, as quantized layers may. One of each kind is tried."""

    def check(
        name: str, kind: object, module: nn.Module, args: Sequence[Tensor], kwargs: dict[str, Tensor], output: object
    ) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        result = first(output)
        if kind in checked or not (isinstance(given, Tensor) and given.requires_grad and torch.is_grad_enabled()):
            return
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return
        checked.add(kind)
        if _has_gradient(result, given):
            return
        with torch.no_grad():  # a module may rightly ignore its input
            nudged = module(1.5 * given + 0.5, *args[1:], **{k: v for k, v in kwargs.items() if v is not given})
        if not first(nudged).equal(result):
            checked.discard(kind)
            raise PatchkitError(
                f"The module {name} ({type(module).__name__}) passes no gradient back, so a gradient would miss "
                f"all that goes through it. Load the model without quantization or any hook that detaches, "
                f"{instead}"
            )

    if any(weight.is_inference() for weight in engine.model.parameters()):
        raise PatchkitError(
            "The model's weights were made under torch.inference_mode(), where no gradient can be taken. Load it "
            f"outside that block, {instead}"
        )
    if blocks_gradients(engine.model):
        raise PatchkitError(
            "torchao quantizes this model's activations, and passes no gradient back through them. Quantize the "
            f"weights alone, as with Int8WeightOnlyConfig, {instead}"
        )
    with ExitStack() as stack:
        for name, module in engine.model.named_modules():
            weight = getattr(module, "weight", None)
            kind = type(module), type(weight), getattr(weight, "dtype", None), name in engine.user_code and name
            is_glue = module._modules and weight is None and not module._parameters and name not in engine.user_code
            if kind not in checked and not is_glue:
                stack.enter_context(observed(module, partial(check, name, kind)))
        yield


def _has_gradient(result: Tensor, given: Tensor) -> bool:
    if not result.requires_grad:
        return False
    uneven = torch.arange(result.shape[-1], device=result.device).cos().to(result.dtype).expand_as(result)
    try:
        (gradient,) = torch.autograd.grad(result, given, uneven, retain_graph=True, allow_unused=True)
    except RuntimeError as error:  # no derivative is implemented
        if out_of_memory(error):
            raise
        return False
    return gradient is not None and bool(gradient.any())
