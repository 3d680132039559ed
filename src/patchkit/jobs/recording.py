"""Recording a job's model, examples and parts as facts for its results."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial

import numpy as np

from patchkit import facts
from patchkit.ablations import Ablation, MeanAblation, ResampleAblation, ZeroAblation
from patchkit.corruptions import GaussianNoise, SymmetricTokenReplacement
from patchkit.jobs.uses import Patching
from patchkit.models.adapters import adapters_of
from patchkit.naming import describe
from patchkit.patchers import Grid, Patcher, SingleLayer, SlidingWindow
from patchkit.planning.ragged import Ids
from patchkit.runtime.engine import Engine
from patchkit.tasks.encoding import Encoded
from patchkit.values import Mean

References = Mapping[Mean | ResampleAblation, Sequence[Encoded]]


def of_model(engine: Engine) -> facts.ModelFacts:
    model = engine.model
    found = facts.ModelFacts(adapters=_active_adapters(engine), hooked_modules=list(engine.user_code))
    if not model.name_or_path:
        found["architecture"] = model.config.model_type
    if method := getattr(model, "quantization_method", None):
        found["quantization"] = getattr(method, "value", method)
        if bits := _bits(getattr(model.config, "quantization_config", None)):
            found["bits"] = bits
    return found


def _bits(quantization: object) -> int | None:
    if getattr(quantization, "load_in_4bit", False):
        return 4
    return 8 if getattr(quantization, "load_in_8bit", False) else getattr(quantization, "bits", None)


def _active_adapters(engine: Engine) -> list[facts.AdapterFacts]:
    if not (configs := adapters_of(engine.model)):
        return []
    layers = (module for module in engine.model.modules() if getattr(module, "disable_adapters", None) is False)
    active = {name for layer in layers for name in getattr(layer, "active_adapters", ())}
    return [
        facts.AdapterFacts(
            kind="DORA" if getattr(config, "use_dora", False) else getattr(config.peft_type, "value", config.peft_type),
            rank=getattr(config, "r", None),
        )
        for name, config in configs.items()
        if name in active
    ]


def of_sample(example: Encoded) -> facts.SampleFacts:
    decode = example.speller.decode
    written = example.example.counterfactual
    return facts.SampleFacts(
        index=example.index,
        answer=decode(example.answers[0]),
        foil=decode(example.foils[0]) if example.foils else None,
        counterfactual=written if isinstance(written, str) else decode(example.counterfactual or ()) or None,
        spans={name: _span_text(example, span) for name, span in example.spans.items()},
    )


def _span_text(example: Encoded, span: Ids) -> str:
    """A span may have gaps."""
    parts = np.split(span, np.flatnonzero(np.diff(span) > 1) + 1)
    return " … ".join(example.speller.decode([example.tokens[at] for at in part]).strip() for part in parts)


def of_examples(examples: Sequence[Encoded], patching: Patching) -> list[facts.ExampleFacts]:
    every = (
        facts.ExampleFacts(
            index=example.index,
            answers=len(example.answers),
            foils=len(example.foils),
            continues=patching.continues(example),
            merged=example.merged,
            lookalikes=list(example.lookalikes),
        )
        for example in examples
    )
    return [
        own
        for own in every
        if max(own["answers"], own["foils"]) > 1 or own["continues"] or own["merged"] or own["lookalikes"]
    ]


def of_corruption(corruption: object, label: str, references: References) -> facts.CorruptionFacts:
    found = facts.CorruptionFacts(kind="own", label=_users_label(corruption, label))
    if corruption is None:
        found["kind"] = "none"
    elif type(corruption) is SymmetricTokenReplacement:
        found["kind"] = "token replacement"
    elif type(corruption) is GaussianNoise:
        found["kind"] = "noise"
        found["span"] = corruption.span
        if corruption.std is None:
            found["scale"] = float(corruption.scale)
        else:
            found["std"] = float(corruption.std)
    elif isinstance(corruption, Ablation):
        found["source"] = of_ablation(corruption, references)
        found["kind"] = found["source"]["kind"]  # type: ignore[typeddict-item]
    else:
        found["function"] = of_function(corruption)
    return found


def of_ablation(ablation: Ablation, references: References) -> facts.SourceFacts:
    if isinstance(ablation, ZeroAblation):
        return facts.SourceFacts(kind="zero")
    found = facts.SourceFacts(kind="mean" if isinstance(ablation, MeanAblation) else "resample")
    if isinstance(ablation, MeanAblation) and ablation.by:
        found["by"] = ablation.by
    if ablation.over is not None:
        # An ablation that no patch writes has no encoded prompts.
        prompts = next((own for source, own in references.items() if source.over is ablation.over), ())
        found["over"] = facts.ReferenceFacts(
            task=facts.task_facts(ablation.over.name),
            count=len(prompts or ablation.over),
            sample=prompts[0].prompt if prompts else None,
        )
    return found


def of_metric(metric: object, label: str) -> facts.MetricFacts:
    return facts.MetricFacts(
        label=_users_label(metric, label), function=None if _is_ours(metric) else of_function(metric)
    )


def of_grid(patcher: Patcher, grid: Grid) -> facts.GridFacts:
    if type(patcher) in (SingleLayer, SlidingWindow):
        return facts.GridFacts(width=int(getattr(patcher, "width", 1)), name=None)
    names = (of_function(function)["name"] for function in (patcher, grid.cell) if not _is_ours(function))
    return facts.GridFacts(width=None, name=grid.name or next(filter(None, names), None))


def of_function(function: object) -> facts.FunctionFacts:
    settings: dict[str, object] = {}
    while isinstance(function, partial):
        settings = function.keywords | settings
        function = function.func
    if is_dataclass(function):
        settings |= {field.name: getattr(function, field.name) for field in fields(function) if field.repr}
    return facts.FunctionFacts(
        name=facts.name_in_words(getattr(function, "__name__", type(function).__name__)),
        settings={name: value for name, value in settings.items() if isinstance(value, str | int | float)},
    )


def _is_ours(part: object) -> bool:
    return str(getattr(part, "__module__", "")).startswith("patchkit.")


def _users_label(part: object, label: str) -> str | None:
    """A part in a list is labelled by its description, with a number if that is taken."""
    automatic = describe(part, brief=True)
    return None if label == automatic or label.startswith(f"{automatic} (") else label
