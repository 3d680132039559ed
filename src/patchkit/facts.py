"""What ran, as a result's `info` keeps it: plain JSON, from which titles and paragraphs are written."""

import re
from typing import Literal, NotRequired, TypedDict

PositionName = str | int
Label = str | int | float
OnwardRule = Literal["always", "never", "if at last"]
SourceKind = Literal["clean", "corrupted", "zero", "mean", "resample", "tensor", "nothing", "unknown"]
CorruptionKind = Literal["token replacement", "noise", "zero", "mean", "resample", "own", "none"]
CombinationKind = Literal["replace", "function", "direction", "directions", "feature", "features"]

_BUILT_IN_TASK = re.compile(r"(ioi|greater_than|arithmetic)\((?:'(.+?)')?([^)]*)\)(\[.*)?")


class FunctionFacts(TypedDict):
    """A function of the user's own."""

    name: str | None  # in words; a lambda has none
    settings: dict[str, Label]


class TaskFacts(TypedDict):
    built_in: str | None
    name: str | None  # the user's own
    settings: dict[str, Label]
    is_part: bool  # whether only some of its rows were taken


class ReferenceFacts(TypedDict):
    """The prompts of another task, which an ablation averages or draws from."""

    task: TaskFacts
    count: int
    sample: str | None


class SourceFacts(TypedDict):
    kind: SourceKind
    over: NotRequired[ReferenceFacts]
    by: NotRequired[str]


class CorruptionFacts(TypedDict):
    kind: CorruptionKind
    label: str | None  # the user's own
    function: NotRequired[FunctionFacts]
    span: NotRequired[str]
    scale: NotRequired[float]  # of noise
    std: NotRequired[float]  # of noise, if it was given in place of a scale
    source: NotRequired[SourceFacts]  # of an ablation


class MetricFacts(TypedDict):
    label: str | None  # the user's own
    function: FunctionFacts | None  # none for a built-in metric


class PlaceFacts(TypedDict):
    """Positions that are patched together."""

    positions: list[PositionName]
    keys: list[PositionName]  # those attended to, if only some of a pattern is patched
    onward: OnwardRule


class ValueFacts(TypedDict):
    source: SourceFacts
    is_default: bool  # whether the sweep's corruption gave the source
    combination: CombinationKind
    function: NotRequired[FunctionFacts]
    rank: NotRequired[int]  # of directions that are swapped together


class PatchFacts(TypedDict):
    """One kind of patch. Its layers and units are listed where the axes do not give them."""

    site: str
    value: ValueFacts
    places: list[PlaceFacts]  # a cell has one of them
    layers: NotRequired[list[int]]
    layers_together: NotRequired[int]  # the most in one cell, if there are several cells
    unit_count: NotRequired[int]
    units: NotRequired[list[list[int]]]  # each as its layer and number, if they are few
    units_together: NotRequired[int]
    only: NotRequired[dict[str, list[Label]]]  # the labels of the cells that have it, on axes where others lack it


class GridFacts(TypedDict):
    width: int | None  # of a built-in patcher's window; none for the user's own grid
    name: str | None


class AdapterFacts(TypedDict):
    kind: str
    rank: int | None


class ModelFacts(TypedDict, total=False):
    architecture: str  # only if the model has no name
    quantization: str
    bits: int
    adapters: list[AdapterFacts]  # those that were switched on
    hooked_modules: list[str]


class SampleFacts(TypedDict):
    """The first kept example."""

    index: int
    answer: str
    foil: str | None
    counterfactual: str | None
    spans: dict[str, str]


class ExampleFacts(TypedDict):
    """An example that is more than a plain prompt with one token for its answer and one for its foil."""

    index: int  # in the task
    answers: int
    foils: int
    continues: bool  # whether an answer or foil has several tokens
    merged: int  # alternatives that were left out
    lookalikes: list[str]


def task_facts(name: str) -> TaskFacts:
    """A task keeps what made it in its name alone."""
    if found := _BUILT_IN_TASK.fullmatch(name):
        built_in, operator, arguments, rows = found.groups()
        settings: dict[str, Label] = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", arguments)}
        if operator:
            settings["operator"] = operator
        return TaskFacts(built_in=built_in, name=None, settings=settings, is_part=bool(rows))
    is_automatic = re.match(r"Task($|\[)|from_\w+\(", name)
    whole, bracket, _ = name.partition("[")
    return TaskFacts(built_in=None, name=None if is_automatic else whole, settings={}, is_part=bool(bracket))


def name_in_words(identifier: str) -> str | None:
    """Such as "erase key" for `erase_key` or `EraseKey`."""
    if not identifier.isidentifier():
        return None
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", identifier).split("_")
    return " ".join(word.lower() if word.istitle() else word for word in words if word) or None
