"""What ran, as a result's `info` keeps it: plain JSON, from which titles and paragraphs are written."""

import re
from typing import Literal, NotRequired, TypedDict

PositionName = str | int
Label = str | int | float  # along an axis
CorruptionSettings = dict[str, str | float | None]  # a corruption's class as "name", and its arguments
ChatEnding = Literal["generation prompt", "continued", "closed"]
OnwardRule = Literal["always", "never", "if at last"]
SourceKind = Literal["clean", "corrupted", "zero", "mean", "resample", "tensor", "elsewhere", "nothing", "unknown"]
CorruptionKind = Literal["token replacement", "noise", "zero", "mean", "resample", "own", "none"]
CombinationKind = Literal["replace", "function", "direction", "directions", "feature", "features", "steer"]

Ending = Literal["end token", "stop string", "length"]  # of a generated text

# The unpatched runs, where a cell's number would stand.
CLEAN = -1
CORRUPTED = -2


class FunctionFacts(TypedDict):
    """A function of the user's own."""

    name: str | None  # in words; a lambda has none
    settings: dict[str, Label]


class ChatFacts(TypedDict):
    is_mixed: bool  # whether other prompts are text
    endings: list[ChatEnding]
    options: dict[str, str]  # for the template, each in words


class TaskFacts(TypedDict):
    built_in: str | None
    name: str | None  # the user's own
    settings: dict[str, Label]
    is_part: bool  # whether only some of its rows were taken
    chat: NotRequired[ChatFacts | None]


class ReferenceFacts(TypedDict):
    """The prompts of another task, which an ablation averages or draws from, or a `From` reads."""

    task: TaskFacts
    count: int
    sample: str | None


class SourceFacts(TypedDict):
    kind: SourceKind
    over: NotRequired[ReferenceFacts]
    by: NotRequired[str]
    model: NotRequired[str]  # this and the next two are of a `From`. It is empty if the model has no name.
    layers: NotRequired[list[int]]  # a patch takes from one of them
    at: NotRequired[list[PositionName]]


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
    strengths: NotRequired[list[float]]  # of steering, unless they are the axis `strength`
    only: NotRequired[dict[str, list[Label]]]  # the labels of the cells that have it, on axes where others lack it


class GridFacts(TypedDict):
    width: int | None  # of a built-in patcher's window; none for the user's own grid
    name: str | None


class AdapterFacts(TypedDict):
    kind: str
    rank: int | None


class ModelFacts(TypedDict, total=False):
    architecture: str  # only if the model has no name
    quantization: str  # the library or method
    bits: int
    number_formats: list[str]  # of the quantized weights, such as "nf4"
    quantizes_activations: bool
    shards: int  # the processes that its weights are divided among, if they are
    adapters: list[AdapterFacts]  # those that were switched on
    hooked_modules: list[str]


class SampleFacts(TypedDict):
    """The first kept example."""

    index: int
    answer: str | None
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


class TraitFacts(TypedDict):
    """The fields of `metrics.Traits`."""

    is_probability: bool
    divides_by: str
    quantity: str | None
    is_divergence: bool


class GraphFacts(TypedDict):
    """The fields of `graph.Graph`."""

    layers: int
    heads: int
    parallel: bool
    width: int


class CircuitFacts(TypedDict):
    members: int
    size: str  # such as "212 edges"
    selection: str | None  # as `Circuit.selection`
    seen: list[int]  # the examples that chose it


class LadderFacts(TypedDict):
    """Ever larger circuits from one ranking. Each list has an entry for each circuit."""

    labels: list[str]
    sizes: list[int]  # before pruning
    shares: list[float]  # of the total
    total: int  # the cells that were ranked
    members: list[int]  # after pruning
    signed: bool  # whether the most positive effects came first, and not the largest by size


class VerificationFacts(TypedDict):
    """How the estimates fared against exact patching."""

    top: int  # how many of the largest were patched
    sampled: int  # and how many of the rest
    rank_correlation: float | None
    largest_error: float
    largest_sampled: float
    missed: list[list[Label]]  # the sampled cells that proved large
    verdict: str
    precision: NotRequired[str]  # of the exact patching


class GenerationFacts(TypedDict):
    """How the texts of a `TextScore` were written."""

    new_tokens: int
    temperature: float
    top_p: float
    stop: list[str]
    rounding_divergence: float | None  # the mean KL by which the model's own arithmetic moved next-token distributions


class ContrastFacts(TypedDict):
    names: list[str]  # of the two sides
    paired: bool


class Info(TypedDict, total=False):
    """A result's `info`. An example is given by its index in the task.

    A field is absent if it belongs to another verb, if an old file did not record it, or if the sides of a contrast
    differ in it.
    """

    # The model.
    model: str
    model_facts: ModelFacts
    dtype: str  # of its weights
    device: str
    layers: int  # how many it has

    # The examples.
    task: str
    task_facts: TaskFacts
    only_correct: bool | str
    align: bool
    examples_drawn: int  # kept or dropped
    examples_kept: int
    kept: list[int]
    dropped: dict[str, list[int]]  # by the reason
    dropped_meta: dict[str, list[Label | None]]  # by column, in the order of the dropped examples' indices
    copies: list[list[int]]  # each example that repeats an earlier one, with that one
    mirrors: list[list[int]]  # each example that is an earlier one's pair reversed, with that one
    shifted: list[int]  # those in which a patched token holds another word in the counterfactual
    unequal_pairs: int  # how many have a counterfactual of another token count
    merged_alternatives: int | None  # answers and foils that were left out; none in a group
    sample: SampleFacts
    example_facts: list[ExampleFacts]

    # The corruption and the metric. The plain names are descriptions for people, and the facts are for code.
    corruption: str
    corruption_facts: CorruptionFacts
    corruption_settings: CorruptionSettings | None  # what makes it again, unless it holds a function or a task
    ablation: bool  # whether one stands in the corruption's place
    noise_std: float | None
    draws: int  # for each example
    seed: int
    direction: str | None  # "denoise" or "noise"; none without a corruption
    metric: str
    metric_facts: MetricFacts
    metric_traits: TraitFacts
    generation: GenerationFacts
    labels: dict[str, str]  # of the "corruption" and the "metric", in a comparison

    # The patches.
    verb: str  # "patch_sweep", "path_sweep", "edge_sweep", "faithfulness" or "logit_attribution"
    patcher: str
    grid: GridFacts
    patches: list[PatchFacts]
    sites: list[str]  # or just "edge"
    at: list[PositionName | list[PositionName]]  # an inner list was patched together
    window: int  # the most layers that a cell spans
    values: list[str]  # descriptions of what patches write in place of the corruption's
    given: list[str]  # descriptions of the patches that held in every run
    given_patches: list[PatchFacts]
    receivers: str | list[list[str | int | None]]  # of paths: "logits", or each one's input, layer and head
    graph: GraphFacts  # for edges, and circuits of them
    edge_ends: dict[str, list[str] | None]  # the "senders" and "receivers" that were asked for
    circuits: dict[str, CircuitFacts]  # by label
    units: dict[str, dict[str, int]]  # for circuits of patches, how many there are by site and layer
    ladder: LadderFacts

    # The computation.
    method: str  # "exact", "attribution" or "integrated"
    steps: int | None  # of integrated gradients
    path: str | None  # what they interpolate: "embeddings" or "outputs"
    verification: VerificationFacts
    pooled: int | None  # into how many rows the examples' values were pooled, if they were too many to keep
    engine: str  # as it was asked for
    tier: str  # that ran: "stream", "rows", "batches", "single" or "plain"
    audits_failed: dict[str, str]  # the faster tiers that did not fit, each with its reason
    rounding_error: float  # the largest that the audit saw, in logits
    precision: str  # that the effects were computed in
    model_precision: str  # that the model computes in by itself
    precision_error: float | None  # how far that may move an effect, as a share of the peak
    processes: int
    versions: dict[str, str]  # by package

    # The kept examples' mean baselines. Those that lack a run, an answer or a foil are unknown.
    clean_probability: float | None
    clean_logprob: float | None
    clean_logit_diff: float | None
    corrupted_probability: float | None
    corrupted_logprob: float | None
    corrupted_logit_diff: float | None
    accuracy: float | None  # the share with the answer as greedy continuation; a filter's is of all that it saw
    accuracy_over_foil: float | None
    rest: float  # of logit attribution: what the embeddings, biases and components that are no cell contribute
    clean_score: float | None  # under a `TextScore`, which has none of the above
    corrupted_score: float | None

    # What was done to the result afterwards.
    selected: dict[str, Label]  # the label that `sel` took from each axis that it dropped
    group: dict[str, object]  # the examples that `sel` or `groupby` took: a value or a list for each column
    dropped_from_whole: dict[str, int]  # by the reason, where it is unknown whether they were of this group
    summed: int  # the width given to `summed`
    contrast: ContrastFacts


def name_in_words(identifier: str) -> str | None:
    """Such as "erase key" for `erase_key` or `EraseKey`."""
    if not identifier.isidentifier():
        return None
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", identifier).split("_")
    return " ".join(word.lower() if word.istitle() else word for word in words if word) or None
