"""Running a request, and turning what it found into results."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import numpy as np

from patchkit.corruptions import GaussianNoise
from patchkit.engine.ledger import BASELINES, Ledger
from patchkit.errors import is_integer
from patchkit.jobs.identity import versions
from patchkit.jobs.job import Job
from patchkit.jobs.ranks import joined
from patchkit.jobs.request import Request
from patchkit.metrics import traits_info
from patchkit.models.hooks import borrowed
from patchkit.models.loading import language_model
from patchkit.naming import describe
from patchkit.results.result import Result
from patchkit.results.verification import cells_to_verify, verified
from patchkit.tasks.preview import visible

Results = dict[tuple[str, str], Result]


def run(request: Request) -> Results:
    """A result for each corruption and metric."""
    model = language_model(request.model)
    with joined(request.distributed) as ranks, borrowed(model), ExitStack() as stack:
        job = Job(request, model, ranks, stack)
        if request.method == "exact":
            return _results(job, job.exact())
        estimates = _results(job, job.estimate())
        if not request.verify:
            return estimates
        chosen = {key: cells_to_verify(result, request.verify, request.seed) for key, result in estimates.items()}
        cells = np.unique(np.concatenate([part for pair in chosen.values() for part in pair]))
        exact = job.exact(cells)
        return {
            key: verified(estimates[key], exact.values[index][..., cells], cells, *chosen[key])
            for index, key in _methods(request)
        }


def _methods(request: Request) -> list[tuple[tuple[int, int], tuple[str, str]]]:
    return [
        ((c, m), (corruption, metric))
        for c, corruption in enumerate(request.corruptions)
        for m, metric in enumerate(request.metrics)
    ]


def _results(job: Job, ledger: Ledger) -> Results:
    request, plan = job.request, job.plan
    ticks = _token_ticks(job)
    results = {}
    for (c, m), key in _methods(request):
        numerator, denominator = ledger.values[c, m].reshape(2, -1, *plan.shape)
        baselines = dict(zip(BASELINES, ledger.baselines[c], strict=True))
        del baselines["signature"]
        correct = baselines.pop("correct")
        results[key] = Result(
            numerator=numerator,
            denominator=denominator if ledger.is_ratio[m] else None,
            coords={dim: list(labels) for dim, labels in plan.coords.items()},
            info=_info(job, *key, baselines, float(correct.mean())),
            prompts=[example.prompt for example in job.kept],
            baselines=baselines,
            ticks=ticks,
            exact=np.full(plan.shape, request.method == "exact"),
        )
    return results


def _info(job: Job, corruption: str, metric: str, baselines: dict[str, np.ndarray], accuracy: float) -> dict[str, Any]:
    request, model, dropped = job.request, job.model, job.selection.dropped
    part = request.corruptions[corruption]
    means = {name: float(v.mean()) if np.isfinite(v).all() else None for name, v in baselines.items()}
    info = {
        "model": model.name_or_path or type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(job.corrupter.device),
        "task": request.task.name,
        "corruption": describe(part),
        "metric": describe(request.metrics[metric]),
        **traits_info(request.metrics[metric]),
        "patcher": describe(request.patcher),
        "labels": {"corruption": corruption, "metric": metric},
        "sites": sorted({tap.site for tap in job.plan.taps}),
        "layers": len(job.runner.sites.blocks),
        "window": int(job.plan.spread.max()),
        "direction": request.direction,
        "method": request.method,
        "seed": int(request.seed),
        "draws": request.draw_count,
        "examples_drawn": len(request.task),
        "examples_kept": len(job.kept),
        "kept": [example.index for example in job.kept],
        "dropped": {why: sorted(i for i in dropped if dropped[i] == why) for why in sorted(set(dropped.values()))},
        "shifted": job.shifted,
        "accuracy": accuracy if job.selection.accuracy is None else job.selection.accuracy,
        **means,
        "noise_std": part.noise_std(job.corrupter.embedding_std) if isinstance(part, GaussianNoise) else None,
        **job.engine_record,
        "processes": job.ranks.size,
        "versions": dict(versions()),
    }
    if job.receivers is not None:
        info["receivers"] = [[*tap, head] for tap, heads in job.receivers.items() for head in heads] or "logits"
    return info


def _token_ticks(job: Job) -> dict[str, list[str]]:
    """Name each token index on a position axis by its token, or by its span where the prompts differ."""
    if "position" not in job.plan.coords:
        return {}
    examples = job.kept

    def tick(at: Any) -> str:
        if not is_integer(at) or any(not -len(e.tokens) <= at < len(e.tokens) for e in examples):
            return str(at)
        tokens = {example.tokens[at] for example in examples}
        spans = Counter(name for e in examples for name, found in e.spans.items() if at % len(e.tokens) in found)
        shared = [name for name, count in spans.items() if count == len(examples)]
        sample = visible(job.encoder.pieces([examples[0].tokens[at]])[0]).strip() or "␣"
        if len(tokens) == 1:
            return f"{at}: {sample}"
        return f"{at}: [{min(shared, key=lambda name: name == 'key')}]" if shared else f"{at}: {sample}, …"

    return {"position": [tick(at) for at in job.plan.coords["position"]]}
