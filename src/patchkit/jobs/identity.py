"""What makes two sweeps the same one, so that their work may be combined."""

import hashlib
import platform
import sys
from collections.abc import Mapping
from functools import partial
from inspect import unwrap
from types import CodeType, SimpleNamespace
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from patchkit.errors import excerpt
from patchkit.jobs.recording import versions
from patchkit.jobs.studies import Job
from patchkit.methods.generation.endings import end_tokens
from patchkit.metrics import Metric, Ratio, Readout
from patchkit.models.loading import Model
from patchkit.models.quantization import stored_parts
from patchkit.models.sharding import shard_count, whole_weight
from patchkit.naming import describe, describe_value
from patchkit.planning.answers import Forks, answer_tree
from patchkit.planning.ragged import Index
from patchkit.planning.where import Onward, Position, Side, Where
from patchkit.runtime.cells import NONE, Cells
from patchkit.runtime.elsewhere import FromTable
from patchkit.runtime.engine import Engine
from patchkit.runtime.lockstep import from_each, has_peers
from patchkit.runtime.runner import Runner


class Near(TypedDict):
    """Numbers that count as the same within a tolerance."""

    values: list[float]
    tolerance: float


Identity = dict[str, str | Near]
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
# Settings of a config that change no activation.
_IDLE_SETTINGS = (
    *("_", "output_", "use_cache", "return_dict", "pad_token_id", "architectures", "dtype", "transformers_"),
    "distributed_config",
)


def identify(job: Job) -> Identity:
    """Saved checkpoints hold these names and values, so none may change its meaning."""
    request, runner, study = job
    engine = runner.engine
    model = engine.model
    cells = study.exact.cells
    receivers = getattr(study.exact, "receivers", None)
    drawn = runner.encoded.examples
    contents = [(e.tokens, e.counterfactual, e.answers, e.foils, sorted(e.spans.items())) for e in drawn]
    named, where, _ = _positions(cells)
    wheres = [[str(at) for at in own] if isinstance(own, tuple) else own for own in named]
    positions = max([1, *(answer_tree(e.answers, e.foils, Forks.TREE).emitting for e in drawn if e.answers)])
    corruptions = request.corruptions.values()
    metrics = [] if request.decoding else request.metrics.values()  # texts do not depend on their judges
    settings = {
        "seed": int(request.seed),
        "draws": runner.corrupter.draws,
        "direction": request.direction,
        "method": request.method,
        "precision": request.precision,
        "steps": request.interpolation_steps,
        "task's align": request.task.align,
        "layout": request.layout,
        "receivers": receivers and sorted((*tap, sorted(heads)) for tap, heads in receivers.items()),
        "task's filters": (request.task.only_correct, request.task.skip_unaligned),
    }
    return {
        "model": f"{model.config.model_type} in {model.dtype}",
        "model's arithmetic": engine.arithmetic.name,
        "weights": _weights(model),
        "weights in buffers": _buffers(model),
        **_config(model.config.to_dict(), f"config under transformers {versions()['transformers']}, at "),
        **_behaviour(runner),
        **_values(job),
        **_other_sides(runner),
        "task": f"{len(drawn)} examples, {digest(repr(contents))}",
        "task's invalid rows": repr(sorted(runner.encoded.invalid)),
        "patcher": digest(
            repr((study.axes.coords, cells.taps, wheres)), cells.members.counts, cells.tap, cells.unit, where
        ),
        "corruption": ", ".join(map(describe, corruptions)),
        "metric": ", ".join(map(describe, metrics)) or f"text by {request.decoding}, up to {end_tokens(runner)}",
        f"corruption's code under {_PYTHON}": digest(*map(_code, corruptions)),
        f"metric's code under {_PYTHON}": digest(*map(_code, metrics)),
        **{f"values of metric {n}": _near(_exercise(m, engine, positions), 1e-4) for n, m in enumerate(metrics)},
        **{name: repr(value) for name, value in settings.items()},
    }


def _positions(cells: Cells) -> tuple[list[tuple[Position, ...] | str], Index, Index]:
    """The distinct positions whatever their `onward`, and which are each member's `at` and `keys`."""
    sides = {Side.OUTSIDE: "Outside(inside={})", Side.INSIDE: "Outside(inside=Outside(inside={}))"}
    names = [sides[where.side].format(where.named) if where.side else where.named for where in cells.wheres]
    distinct = {name: number for number, name in enumerate(dict.fromkeys(names))}
    numbers = np.array([*(distinct[name] for name in names), NONE])
    return list(distinct), numbers[cells.where], numbers[cells.keys]


def _values(job: Job) -> Identity:
    """What the patches write. A function's numbers change with any helper or variable that it uses."""
    _, runner, study = job
    given = runner.patching.given
    patches = [study.exact.cells, *filter(None, [given])]
    columns = [column for cells in patches for column in (cells.value, _positions(cells)[2], cells.component)]
    values = [value for cells in patches for value in cells.values]
    averaged = [
        [
            (e.tokens, sorted(e.spans.items()), (e.example.meta or {}).get(getattr(ablation, "by", "") or ""))
            for e in examples
        ]
        for ablation, prompts in runner.patching.ablation_prompts.items()
        for examples in (prompts, runner.encoded.examples)
    ]
    found: Identity = {
        "patches' values": "none",
        "given patches": "none",
        "patches' onward": digest(*(np.array([*map(_onward, own.wheres)])[own.where] for own in patches)),
        "ablations' reference prompts": digest(repr(averaged)),
        f"values' code under {_PYTHON}": digest(*(_code(value.combination.written) for value in values)),
    }
    if any(value.written for value in values) or study.identity or (study.exact.cells.keys != NONE).any():
        found["patches' values"] = f"{', '.join(map(describe_value, values))}; {digest(*columns, *study.identity)}"
    if given is not None:
        named, where, _ = _positions(given)
        found["given patches"] = digest(repr((given.taps, named)), given.tap, given.unit, where)
    if any(cells.strengths for cells in patches):
        strengths = [cells.strengths for cells in patches]
        order = digest(*(column for cells in patches for column in (cells.strength, cells.turn)))
        found["steering strengths"] = f"{excerpt(repr(strengths))}; {digest(repr(strengths), order)}"
    for number, (value, numbers, labels) in enumerate(runner.fingerprints):
        name = f"numbers of value {number}, {describe_value(value)}"
        if labels or isinstance(value, Tensor | np.ndarray):
            found[name] = digest(numbers.cpu().numpy(), labels)
        else:
            rows = numbers.cpu().double()
            mixed = rows @ torch.arange(rows.shape[1] * 16.0, dtype=rows.dtype).view(-1, 16).square().sin()
            scaled = mixed / mixed.norm(dim=1, keepdim=True).clamp(min=1e-30).sqrt()
            found[name] = _near(scaled.flatten(), max(1e-4, runner.engine.arithmetic.epsilon))
    return found


def _other_sides(runner: Runner) -> Identity:
    """The models and tasks of `From`."""
    sides = [table.other for table in runner.tables if isinstance(table, FromTable)]
    first_use: dict[int, int] = {}
    found: Identity = {}
    for number, other in enumerate(sides):
        model = other.engine.model
        prompts = [(e.index, e.tokens, sorted(e.spans.items())) for e in other.encoded.examples]
        own: Identity = {"task": digest(repr(prompts))}
        if model is runner.engine.model:
            own["weights"] = "the patched model's"
        elif first_use.setdefault(id(model), number) < number:
            own["weights"] = f"those of From {first_use[id(model)]}"
        else:
            own |= {"weights": digest(_weights(model), _buffers(model)), **_behaviour(other)}
        found |= {f"{name} of From {number}": value for name, value in own.items()}
    return found


def _onward(where: Where) -> int:
    return max(where.onward, Onward.STOPS_BY_DEFAULT)  # why a patch stops changes no number


def _config(settings: Mapping[str, object], prefix: str) -> Identity:
    found: Identity = {}
    for name, value in settings.items():
        if not str(name).startswith(_IDLE_SETTINGS):
            found |= _config(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": repr(value)}
    return found


def _behaviour(runner: Runner) -> Identity:
    """What the model says to the longest and the shortest prompt; under hooks, which may single any out, to all."""
    engine = runner.engine
    examples = runner.patching.examples
    texts = {example.tokens for example in examples}
    if engine.hooked_modules:
        texts |= {e.tokens + option[:-1] for e in examples for option in e.answers + e.foils}
        texts |= {e.counterfactual for e in examples if e.counterfactual and runner.patching.reads_counterfactuals}
    prompts = sorted(texts, key=lambda ids: (len(ids), ids))
    prompts = prompts if engine.hooked_modules else sorted({prompts[0], prompts[-1]})
    kept = max(512 // len(prompts), 8)
    logits = torch.cat([engine.last_logits(ids).log_softmax(-1)[:, :kept] for ids in prompts]).nan_to_num(neginf=0)
    logits = (logits - logits.mean(1, keepdim=True)).flatten()
    attention = engine.model.config.get_text_config()._attn_implementation
    shards = [shard_count(engine.model)] if has_peers() else []
    setup = digest(repr((platform.node(), engine.device, torch.get_num_threads(), versions(), attention, *shards)))
    return {
        "modules with hooks": ", ".join(engine.hooked_modules) or "none",
        "model's output on the task's prompts (its config or hooks)": _near(logits, 30 * engine.arithmetic.tolerance),
        # Half precision rounds so differently elsewhere that only a repeat in one setup can be held tightly.
        f"model's output on the task's prompts here (its config or hooks; setup {setup})": _near(logits, 1e-3),
    }


def mismatches(saved: Identity, current: Identity) -> list[str]:
    """What differs. What another Python or machine wrote is under another name, and is not compared."""
    found = []
    for name in (name for name in current if name in saved):
        before = saved[name]
        now = current[name]
        if isinstance(before, str) or isinstance(now, str):
            if before != now:
                found.append(f"the {name} (there: {before}; here: {now})")
        elif not _is_close(before["values"], now):
            found.append(f"the {name}")
    return found


def _near(values: Tensor, share: float) -> Near:
    return Near(values=values.cpu().double().nan_to_num(0, 0, 0).tolist(), tolerance=share)


def _is_close(before: list[float], now: Near) -> bool:
    least = now["tolerance"] * float(np.median(np.abs(now["values"])))
    return len(before) == len(now["values"]) and np.allclose(before, now["values"], rtol=now["tolerance"], atol=least)


def digest(*parts: str | np.ndarray) -> str:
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
                    sums += [_bit_sums(part, -1) for part in stored_parts(whole_weight(weight))]
    return " and ".join(dict.fromkeys(from_each(digest(*sums))))  # ranks differ in the shards that are quantized


def _buffers(model: Model) -> str:
    """Quantized layers keep their weights there. What a state dict leaves out is derived, as rotary angles are."""
    from accelerate.utils import align_module_device

    sums = []
    for module in model.modules():
        names = [name for name, _ in module.named_buffers(recurse=False) if "inv_freq" not in name]
        if names := [name for name in names if name not in module._non_persistent_buffers_set]:
            with align_module_device(module):
                sums += [_bit_sums(module.get_buffer(name), axis) for name in names for axis in (0, -1)]
    return digest(*sums) if sums else "none"


def _bit_sums(weight: Tensor, axis: int) -> np.ndarray:
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(weight.itemsize, torch.int64)
    bits = weight.data.contiguous().view(kind)
    return (bits.sum(axis, dtype=kind) if bits.ndim > 1 else bits).cpu().numpy()


def _code(part: object) -> str:
    """A user's function as bytecode, which ignores comments and layout. patchkit's own parts have none."""
    while isinstance(part, partial):
        part = part.func
    if not callable(part):
        return ""
    function = unwrap(part if hasattr(part, "__code__") else type(part).__call__)
    if not hasattr(function, "__code__") or (function.__module__ or "").startswith("patchkit."):
        return ""
    return bytecode(function.__code__)


def bytecode(code: CodeType) -> str:
    def flatten(value: object) -> object:
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, [flatten(constant) for constant in value.co_consts]
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return repr(flatten(code))


def _exercise(metric: Metric, engine: Engine, positions: int) -> Tensor:
    """A metric's values on fixed, made-up readouts. They change with any helper or variable that it uses."""
    rng = np.random.RandomState(0)
    runs = max(64 // positions, 2)
    like = torch.zeros(0, device=engine.device)

    def readout() -> Readout:
        answer, foil = torch.tensor(-rng.exponential(1, (2, runs)) * np.geomspace(0.05, 10, runs)).to(like)
        logits = torch.tensor(rng.normal(0, 3, (positions, engine.sites.vocabulary))).to(like)
        logits = logits * torch.linspace(0.1, 1, runs).to(like)[:, None, None]
        return cast(
            Readout, SimpleNamespace(logprob=answer, foil_logprob=foil, logit_diff=answer - foil, logits=logits)
        )

    value = metric(readout(), readout(), readout())
    parts = value if isinstance(value, Ratio) else [value]
    return torch.cat([torch.as_tensor(part).cpu().flatten() for part in parts])
