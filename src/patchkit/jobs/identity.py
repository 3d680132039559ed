"""What makes two sweeps the same one, so that their work may be combined."""

import hashlib
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import version
from inspect import unwrap
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchkit.engine.plan import Plan
from patchkit.engine.selfcheck import tolerance
from patchkit.metrics import Metric, Ratio
from patchkit.models.inspection import Witness
from patchkit.models.loading import Model
from patchkit.naming import describe
from patchkit.tasks.encoding import Encoded

Identity = dict[str, Any]  # a dict value is {"values", "tolerance"}, and is compared within that tolerance
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


def identify(
    model: Model,
    witness: Witness,
    examples: Sequence[Encoded],
    plan: Plan,
    corruptions: Mapping[str, Any],
    metrics: Mapping[str, Metric],
    settings: Mapping[str, Any],
    engine: str,
) -> Identity:
    contents = [(e.tokens, e.counterfactual, e.answers, e.foils, sorted(e.spans.items())) for e in examples]
    wheres = [[str(at) for at in where] for where in plan.wheres]
    logits = witness.logits[-1].float().log_softmax(-1).nan_to_num(neginf=0)[:256]
    logits -= logits.mean()
    setup = _digest(repr((platform.node(), model.device, torch.get_num_threads(), versions(), engine)))
    fake = partial(_exercise, witness=witness, positions=max(1, *(example.emitting for example in examples)))
    return {
        "model": f"{model.config.model_type} in {model.dtype}",
        "weights": _weights(model),
        "model's output (its config or hooks)": _near(logits, 10 * tolerance(model.dtype)),
        # Half precision rounds so differently elsewhere that only a repeat in one setup can be held tightly.
        f"model's output on this machine (its config or hooks; setup {setup})": _near(logits, 1e-3),
        "task": f"{len(examples)} examples, {_digest(repr(contents))}",
        "patcher": _digest(repr((plan.coords, plan.taps, wheres)), plan.counts, plan.tap, plan.unit, plan.where),
        "corruption": ", ".join(map(describe, corruptions.values())),
        "metric": ", ".join(map(describe, metrics.values())),
        f"corruption's code under {_PYTHON}": _digest(*map(_code, corruptions.values())),
        f"metric's code under {_PYTHON}": _digest(*map(_code, metrics.values())),
        **{f"values of metric {n}": _near(fake(m), 1e-4) for n, m in enumerate(metrics.values())},
        **{name: repr(value) for name, value in settings.items()},
    }


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("patchkit", "torch", "transformers")}


def mismatches(saved: Identity, current: Identity) -> list[str]:
    """What differs. What another Python or machine wrote is under another name, and is not compared."""
    found = []
    for name in (name for name in current if name in saved):
        before, now = saved[name], current[name]
        if not isinstance(now, dict):
            found += [f"the {name} (there: {before}; here: {now})"] * (before != now)
        elif len(before["values"]) != len(now["values"]) or not _close(before["values"], **now):
            found.append(f"the {name}")
    return found


def _near(values: Tensor, share: float) -> dict[str, Any]:
    return {"values": values.cpu().double().nan_to_num(0, 0, 0).tolist(), "tolerance": share}


def _close(before: list[float], values: list[float], tolerance: float) -> bool:
    return np.allclose(before, values, rtol=tolerance, atol=tolerance * float(np.median(np.abs(values))))


def _digest(*parts: str | np.ndarray) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part.tobytes())
    return digest.hexdigest()[:16]


def _weights(model: Model) -> str:
    """Wrapping sums of each row's bits: exact on any device, and as fast as memory can be read."""
    from accelerate.utils import align_module_device

    sums = []
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            with align_module_device(module):  # fetches offloaded weights
                for weight in module.parameters(recurse=False):
                    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.itemsize]
                    bits = weight.data.contiguous().view(kind)
                    sums.append((bits.sum(-1, dtype=kind) if bits.ndim > 1 else bits).cpu().numpy())
    return _digest(*sums)


def _code(part: Callable[..., Any]) -> str:
    """A user's function as bytecode, which ignores comments and layout. patchkit's own parts have none."""
    while isinstance(part, partial):
        part = part.func
    function = unwrap(part if hasattr(part, "__code__") else type(part).__call__)
    if not hasattr(function, "__code__") or (function.__module__ or "").startswith("patchkit."):
        return ""

    def flatten(value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, [flatten(constant) for constant in value.co_consts]
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return repr(flatten(function.__code__))


def _exercise(metric: Metric, witness: Witness, positions: int) -> Tensor:
    """A metric's values on fixed, made-up readouts. They change with any helper or variable that it uses."""
    rng, runs = np.random.RandomState(0), max(64 // positions, 2)
    like = torch.zeros(0, device=witness.logits.device)

    def readout() -> Any:
        answer, foil = torch.tensor(-rng.exponential(1, (2, runs)) * np.geomspace(0.05, 10, runs)).to(like)
        logits = torch.tensor(rng.normal(0, 3, (positions, witness.logits.shape[-1]))).to(like)
        logits = logits * torch.linspace(0.1, 1, runs).to(like)[:, None, None]
        return SimpleNamespace(logprob=answer, foil_logprob=foil, logit_diff=answer - foil, logits=logits)

    value = metric(readout(), readout(), readout())
    parts = value if isinstance(value, Ratio) else [value]
    return torch.cat([torch.as_tensor(part).cpu().flatten() for part in parts])
