"""Recording a job's model, examples, parts and patches as facts for its results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, is_dataclass
from functools import partial

import numpy as np
import torch

from patchkit import facts
from patchkit.ablations import Ablation, MeanAblation, ResampleAblation
from patchkit.bases import Directions, Together
from patchkit.corruptions import GaussianNoise, SymmetricTokenReplacement
from patchkit.models.loading import active_adapters, adapters_of
from patchkit.models.quantization import quantization_facts
from patchkit.models.sharding import shard_count
from patchkit.naming import describe
from patchkit.patchers import Grid, Patcher, is_built_in
from patchkit.planning.ragged import Ids, Index, combined, groups
from patchkit.planning.where import Onward, Where
from patchkit.runtime.cells import NONE, WHOLE, Cells, Coords
from patchkit.runtime.engine import Engine
from patchkit.runtime.patching import Patching
from patchkit.tasks.encoding import Encoded
from patchkit.text_score import TextScore
from patchkit.values import Call, FromPrompts, RunName, Source, Value, ablation_source
from patchkit.version import __version__

AblationPrompts = Mapping[MeanAblation | ResampleAblation, Sequence[Encoded]]


def versions() -> dict[str, str]:
    import transformers

    return {"patchkit": __version__, "torch": str(torch.__version__), "transformers": transformers.__version__}


def of_model(engine: Engine) -> facts.ModelFacts:
    model = engine.model
    found = facts.ModelFacts(adapters=_active_adapters(engine), hooked_modules=list(engine.hooked_modules))
    if not model.name_or_path:
        found["architecture"] = model.config.model_type
    if (shards := shard_count(model)) > 1:
        found["shards"] = shards
    return found | quantization_facts(model)


def _active_adapters(engine: Engine) -> list[facts.AdapterFacts]:
    if not (configs := adapters_of(engine.model)):
        return []
    active = {name for module in engine.model.modules() for name in active_adapters(module)}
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
    return facts.SampleFacts(
        index=example.index,
        answer=decode(example.answers[0]) if example.answers else None,
        foil=decode(example.foils[0]) if example.foils else None,
        counterfactual=example.counterfactual_prompt,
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


def of_corruption(corruption: object, label: str, prompts: AblationPrompts) -> facts.CorruptionFacts:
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
        found["source"] = _of_source(ablation_source(corruption), "clean", prompts)
        found["kind"] = found["source"]["kind"]  # type: ignore[typeddict-item]
    else:
        found["function"] = of_function(corruption)
    return found


def _of_source(source: Source, patched_run: RunName, prompts: AblationPrompts) -> facts.SourceFacts:
    found = source.recorded(patched_run)
    if isinstance(source, FromPrompts) and (over := source.ablation.over) is not None:
        # An ablation that no patch writes has no encoded prompts.
        own = next((own for ablation, own in prompts.items() if ablation.over is over), ())
        found["over"] = facts.ReferenceFacts(
            task=deepcopy(over.facts), count=len(own or over), sample=own[0].prompt if own else None
        )
    return found


def of_metric(metric: object, label: str) -> facts.MetricFacts:
    if isinstance(metric, TextScore):
        return facts.MetricFacts(label=_users_label(metric, label), function=of_function(metric.judge))
    return facts.MetricFacts(
        label=_users_label(metric, label), function=None if _is_ours(metric) else of_function(metric)
    )


def of_grid(patcher: Patcher, grid: Grid) -> facts.GridFacts:
    if is_built_in(patcher):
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


_MOST_UNITS = 32  # that are listed
_ONWARD: dict[Onward, facts.OnwardRule] = {Onward.GOES: "always", Onward.IF_AT_LAST: "if at last"}


@dataclass(frozen=True)
class PatchKinds:
    """Some cells under one corruption."""

    cells: Cells
    corruption: int
    prompts: AblationPrompts

    def everywhere(self, site: str) -> facts.PatchFacts:
        """Edges and circuits write the corruption at all positions."""
        value = self._value(self.cells.default_value)
        return facts.PatchFacts(site=site, value=value, places=[_place(self.cells.everywhere, None)])

    def listed(self, coords: Coords, *, with_layers: bool) -> list[facts.PatchFacts]:
        """In the order in which the cells first make them. A built-in patcher's axes give its layers."""
        cells = self.cells
        values = [self._value(value) for value in cells.values]
        kinds = sorted(self._kinds(values), key=lambda members: members[0])
        found = []
        for members in kinds:
            first = members[0]
            kind = facts.PatchFacts(
                site=cells.taps[cells.tap[first]].site, value=values[cells.value[first]], places=self._places(members)
            )
            if "layers" in kind["value"]["source"]:
                sources = (values[number]["source"] for number in np.unique(cells.value[members]))
                kind["value"] = deepcopy(kind["value"])
                kind["value"]["source"]["layers"] = sorted({layer for own in sources for layer in own["layers"]})
            if cells.strength[first] != NONE:
                strengths = sorted(cells.strengths[number] for number in np.unique(cells.strength[members]))
                if set(strengths) != set(coords.get("strength", ())):  # or else the axis gives them
                    kind["strengths"] = strengths
            if with_layers:
                self._add_layers(kind, members)
            if len(kinds) > 1:
                kind["only"] = _labels_with(cells.members.owner[members], coords)
            found.append(kind)
        return found

    def _kinds(self, values: list[facts.ValueFacts]) -> Iterator[Index]:
        """The members of each. Those that one cell makes at different positions are of different kinds."""
        cells = self.cells
        value = np.unique([*map(_kind_of_value, values)], return_inverse=True)[1]
        for _, members in groups(combined(value[cells.value], cells.site, cells.unit != WHOLE, cells.keys != NONE)):
            place = self._place_numbers(members)
            in_one_cell = np.diff(cells.members.owner[members]) == 0
            if np.diff(place)[in_one_cell].any():
                yield from (members[own] for _, own in groups(place))
            else:
                yield members

    def _place_numbers(self, members: Index) -> Index:
        return combined(self.cells.where[members], self.cells.keys[members] - NONE)

    def _places(self, members: Index) -> list[facts.PlaceFacts]:
        cells = self.cells
        _, firsts = np.unique(self._place_numbers(members), return_index=True)
        return [
            _place(cells.wheres[cells.where[own]], None if cells.keys[own] == NONE else cells.wheres[cells.keys[own]])
            for own in members[firsts]
        ]

    def _add_layers(self, kind: facts.PatchFacts, members: Index) -> None:
        cells = self.cells
        cell = cells.members.owner[members]
        layer = cells.layer[members]
        has_several_cells = len(cells.members.counts) > 1
        kind["layers"] = np.unique(layer).tolist()
        if has_several_cells:
            kind["layers_together"] = _most_in_a_cell(cell, layer)
        if cells.unit[members[0]] == WHOLE:
            return
        per_layer = cells.unit.max() + 1
        unit = layer * per_layer + cells.unit[members]
        distinct = np.unique(unit)
        kind["unit_count"] = len(distinct)
        if has_several_cells:
            kind["units_together"] = _most_in_a_cell(cell, unit)
        if len(distinct) <= _MOST_UNITS:
            kind["units"] = np.column_stack(np.divmod(distinct, per_layer)).tolist()

    def _value(self, value: Value) -> facts.ValueFacts:
        combination = value.combination
        patched_run = value.conditions[self.corruption].patched_run
        found = facts.ValueFacts(
            source=_of_source(value.sources[self.corruption], patched_run, self.prompts),
            is_default=value.taken is None and not isinstance(combination, Call),
            combination=combination.name,
        )
        if isinstance(combination, Call):
            found["function"] = of_function(combination.written)
        elif isinstance(combination.written, Together) and isinstance(combination.written.basis, Directions):
            found["rank"] = len(combination.written.basis.matrix)
        return found


def _kind_of_value(value: facts.ValueFacts) -> str:
    """Those that take from different layers are told together."""
    return json.dumps({**value, "source": {name: name == "layers" or own for name, own in value["source"].items()}})


def _place(where: Where, keys: Where | None) -> facts.PlaceFacts:
    return facts.PlaceFacts(
        positions=of_positions(where),
        keys=[] if keys is None else of_positions(keys),
        onward=_ONWARD.get(where.onward, "never"),
    )


def of_positions(where: Where) -> list[facts.PositionName]:
    return [at if isinstance(at, str) else int(at) for at in where.named]


def _most_in_a_cell(cell: Index, item: Index) -> int:
    count = item.max() + 1
    return int(np.bincount(np.unique(cell * count + item) // count).max())


def _labels_with(cells: Index, coords: Coords) -> dict[str, list[facts.Label]]:
    """The labels of these cells, on each axis that has others too."""
    if not coords:
        return {}
    indices = np.unravel_index(cells, [len(labels) for labels in coords.values()])
    found = {dim: [coords[dim][index] for index in np.unique(own)] for dim, own in zip(coords, indices, strict=True)}
    return {dim: labels for dim, labels in found.items() if len(labels) < len(coords[dim])}
