"""Whether a circuit holds: which circuits to run for that, and what to read from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Unpack

import numpy as np
from jaxtyping import Float

from patchkit import verbs
from patchkit.ablations import Ablation, MeanAblation, ResampleAblation, ZeroAblation
from patchkit.circuits.circuit import Circuit, CircuitMember
from patchkit.circuits.controls import random_edges, random_patches
from patchkit.circuits.description import seen_by
from patchkit.circuits.report import NO_COST, CircuitReport, Removal, Trial, is_faithful
from patchkit.corruptions import Corruption, SymmetricTokenReplacement, corruption_from
from patchkit.display import MethodLabels, merged_warnings, method_name
from patchkit.errors import PatchkitError, check_count
from patchkit.facts import Info
from patchkit.graph import Graph
from patchkit.jobs import recording
from patchkit.jobs.request import check_options, labelled
from patchkit.metrics import KLDivergence, LogitDifference, Metric
from patchkit.models.loading import Model, tokenizer_of
from patchkit.results.result import Result
from patchkit.results.statistics import bounded_interval, ratio_interval
from patchkit.results.words import parts
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.task import Task
from patchkit.tasks.tokenizing import Encoder

_RANDOM_CIRCUITS = 19  # so that a random circuit beats them all one time in twenty at most
_LEVEL = 0.95


class _Runs:
    """One method's values, on the scale from 0 for the empty circuit to 1 for the whole model, whatever the metric."""

    def __init__(self, result: Result) -> None:
        # The report itself says how the circuit was chosen, and on which examples.
        self.result = replace(result, info=result.info.copy())
        self.result.info.pop("circuits", None)
        self._values = dict(zip(result.coords["circuit"], result.per_example.T, strict=True))
        self._gaps = self._gain("whole", "empty")
        self._mean = result._effects.sampling.mean
        self._gap = self._mean(self._gaps)
        self._sampled = self._gap.count > 1

    def _gain(self, circuit: str, over: str) -> Float[np.ndarray, "example 1"]:
        return (self._values[circuit] - self._values[over])[:, None].astype(float)

    def share(self, circuit: str, over: str = "empty") -> float:
        return float(self._gain(circuit, over).mean() / self._gap.value[0])

    def interval(self, circuit: str, over: str = "empty") -> tuple[float, float]:
        if not self._sampled:
            return -np.inf, np.inf
        gain = self._gain(circuit, over)
        ends = ratio_interval(self._mean(gain), self._gap, _LEVEL)
        if bounds := self.result._effects.scale.bounds:  # successes that all agree have no spread, yet are not certain
            share = self.share(circuit, over)
            width = bounds[1] - bounds[0]
            shifts = bounded_interval(self._mean(gain - share * self._gaps), (-width, width), _LEVEL)
            ends = np.append(ends, share + shifts / self._gap.value)
        return float(ends.min()), float(ends.max())

    def costs_nothing(self, reduced: str) -> bool:
        return max(map(abs, self.interval("circuit", reduced))) <= NO_COST

    def trial(self) -> Trial:
        clean, empty = (float(self.result.baselines[f"{end}_logit_diff"].mean()) for end in ("clean", "corrupted"))
        if not abs(self._gap.value[0]) > (self._gap.margin(_LEVEL)[0] if self._sampled else 0) or clean <= empty:
            return Trial((clean, empty))
        moved = self._gaps != 0
        per_example = self._gain("circuit", "empty")[moved] / self._gaps[moved]
        low, high = np.quantile(per_example, [0.1, 0.9]).tolist()
        return Trial(
            (clean, empty),
            faithfulness=self.share("circuit"),
            interval=self.interval("circuit"),
            lost_without=self.share("whole", "complement"),
            spread=(low, high),
            faithful_examples=float(np.mean([is_faithful(value) for value in per_example])),
        )


_Measure = Callable[[str, Sequence[MethodLabels], Mapping[str, Circuit]], dict[MethodLabels, _Runs]]


def check_circuit(
    model: Model,
    task: Task,
    circuit: Circuit,
    corruptions: Sequence[Corruption] | Mapping[str, Corruption] | None = None,
    metrics: Sequence[Metric] | Mapping[str, Metric] | None = None,
    *,
    leave_out: int = 32,
    **options: Unpack[verbs.Options],
) -> CircuitReport[Result]:
    """Test whether a circuit explains a task, and whether that depends on how the test is made.

    A circuit costs about one forward pass of the task for each corruption. Four are run under every corruption.
    Under those that find the circuit faithful, or else under the first, there follow 19 random circuits and about
    ten others, and under one of them the `leave_out` circuits that each lack a member.

    Args:
        model: A causal language model from transformers.
        task: Preferably other examples than those that chose the circuit. The report says if they are not.
        circuit: Of edges or of patches.
        corruptions: The circuit must hold under all of them. By default it must hold under the one that chose it, or
            else token replacement, or else mean ablation; the other built-in ones only show how much that matters.
        metrics: By default `LogitDifference()`, or `KLDivergence()` for a task without foils.
        leave_out: The most members to try leaving out: the weakest, or a sample if the circuit has no scores.
        options: As for `faithfulness`. `seed` draws the random circuits too.
    """
    check_options(check_circuit, options, verbs.Options.__annotations__)
    _check_arguments(task, circuit)
    check_count("leave_out", leave_out, 0)
    seed = options.get("seed", 0)
    check_count("seed", seed, 0)
    tokenizer = options.get("tokenizer")
    examples = task.encode(Encoder(tokenizer_of(model) if tokenizer is None else tokenizer)).examples
    if metrics is None:
        metrics = [LogitDifference() if all(example.foils for example in examples) else KLDivergence()]
    metrics_by_label = labelled("metric", metrics)
    if corruptions is None:
        corruptions_by_label, decisive, notes = _default_corruptions(task, examples, circuit)
    else:
        corruptions_by_label = labelled("corruption", corruptions)
        decisive = list(corruptions_by_label)
        notes = []
    empty = Circuit([], sites=circuit.sites)
    references = {"circuit": circuit, "empty": empty, "whole": empty.complement()}

    def measure(
        stage: str, methods: Sequence[MethodLabels], circuits: Mapping[str, Circuit]
    ) -> dict[MethodLabels, _Runs]:
        own_options = options.copy()
        if folder := options.get("checkpoint"):
            own_options["checkpoint"] = Path(folder, stage)
        # The references are run each time, since other corruptions may keep other examples.
        comparison = verbs.compare_circuits(
            model,
            task,
            {label: corruptions_by_label[label] for label, _ in methods},
            {label: metrics_by_label[label] for _, label in methods},
            {**references, **circuits},
            **own_options,
        )
        return {method: _Runs(comparison[method]) for method in methods}

    def measure_circuit(stage: str, labels: Iterable[str]) -> dict[MethodLabels, _Runs]:
        return measure(stage, list(product(labels, metrics_by_label)), {"complement": circuit.complement()})

    corruption_words = parts.told_apart(
        {
            label: parts.corruption_name(recording.of_corruption(corruption, label, {}))
            for label, corruption in corruptions_by_label.items()
        }
    )
    runs, refusals = _under_each(measure_circuit, corruption_words, decisive)
    deciding = tuple(product(decisive, metrics_by_label))
    trials = {method: runs[method].trial() for method in dict.fromkeys([*deciding, *runs])}
    first = runs[deciding[0]].result
    removal = Removal()
    if tested := _worth_controls(trials, deciding):
        rng = np.random.default_rng([seed, _RANDOM_CIRCUITS])  # not the stream that a user's own seed would give
        controls = {f"random {index}": _random(circuit, first.info, rng) for index in range(_RANDOM_CIRCUITS)}
        removal = _leave_each_out(measure, tested[0], circuit, _weakest(circuit, leave_out, rng))
        groups = _ever_fewer(removal.alone)
        reduced = {name: circuit.without(gone) for name, gone in groups.items()}
        later = measure("random circuits", tested, controls | reduced)
        for method, own in later.items():
            trials[method] = replace(trials[method], random=tuple(map(own.share, controls)))
        judges = [own for method, own in later.items() if method in (*deciding, removal.method)]
        harmless = (gone for name, gone in groups.items() if all(own.costs_nothing(name) for own in judges))
        removal = replace(removal, together=next(harmless, ()))
    metric_words = parts.told_apart(
        {label: parts.metric(runs[decisive[0], label].result.info) for label in metrics_by_label}
    )
    warnings = merged_warnings(
        {method_name((corruption_words[c], metric_words[m])): own.result.warnings for (c, m), own in runs.items()}
    )
    return CircuitReport(
        circuit=circuit,
        trials=trials,
        deciding=deciding,
        corruptions=corruption_words,
        metrics=metric_words,
        removal=removal,
        result=first.sel(circuit=["circuit"]),
        seen=len({*seen_by(circuit.chosen_on, examples)} & {*first.info["kept"]}) if circuit.chosen_on else None,
        notes=[*notes, *refusals, *warnings],
    )


def _under_each(
    measure: Callable[[str, Iterable[str]], dict[MethodLabels, _Runs]],
    names: Mapping[str, str],
    decisive: Sequence[str],
) -> tuple[dict[MethodLabels, _Runs], list[str]]:
    """The runs, and a note for each corruption that was refused but has no say in the verdict."""
    labels = list(names)
    try:
        return measure("circuit", labels), []
    except PatchkitError:
        if labels == decisive:
            raise
    runs = measure("verdict", decisive)
    refusals = []
    for index, label in enumerate(label for label in labels if label not in decisive):
        try:
            runs |= measure(f"sensitivity {index}", [label])
        except PatchkitError as error:
            refusals.append(f"Not tried under {names[label]}: {error}")
    return runs, refusals


def _worth_controls(trials: Mapping[MethodLabels, Trial], deciding: Sequence[MethodLabels]) -> list[MethodLabels]:
    """Where the circuit is faithful, and at least one method that decides."""
    faithful = [method for method, trial in trials.items() if is_faithful(trial.faithfulness)]
    if any(method in deciding for method in faithful):
        return faithful
    return [method for method in deciding if trials[method].judged][:1] + faithful


def _check_arguments(task: object, circuit: object) -> None:
    if not (isinstance(task, Task) and isinstance(circuit, Circuit)):
        raise PatchkitError(
            f"check_circuit takes a model, a Task and one Circuit, not a {type(task).__name__} and a "
            f"{type(circuit).__name__}. Get a circuit from result.circuit(size) or Circuit([...])."
        )
    if circuit.inverted:
        raise PatchkitError("This circuit is inverted. Check its .complement(); the report covers both.")
    if not circuit:
        raise PatchkitError("This circuit is empty, as a small one may be after pruning. Take a larger one.")


def _default_corruptions(
    task: Task, examples: Sequence[Encoded], circuit: Circuit
) -> tuple[dict[str, Corruption | Ablation], list[str], list[str]]:
    """The corruptions by their labels, the label that decides, and notes."""
    corruptions: list[Corruption | Ablation] = [MeanAblation(), ResampleAblation(), ZeroAblation()]
    notes = []
    paired = [example.has_equal_lengths or (task.align and example.counterfactual is not None) for example in examples]
    if all(paired) or (task.skip_unaligned and any(paired)):
        corruptions.insert(0, SymmetricTokenReplacement())
    else:
        notes.append(
            f"Token replacement was not tried: {paired.count(False):,} of {len(paired):,} examples have no "
            "counterfactual of their own token count."
        )
    decisive = corruptions[0]
    provenance = circuit.provenance
    if provenance and provenance.corruption_settings:
        chosen = corruption_from(provenance.corruption_settings)
        if not isinstance(chosen, SymmetricTokenReplacement):  # which comes first anyway, if the task allows it
            decisive = chosen
    elif provenance:
        notes.append(
            f"The circuit was chosen under {provenance.corruption}, which it cannot hold on record. To judge it under "
            "that, pass it in corruptions=."
        )
    by_label = labelled("corruption", corruptions if decisive in corruptions else [decisive, *corruptions])
    return by_label, [label for label, corruption in by_label.items() if corruption == decisive], notes


def _random(circuit: Circuit, info: Info, rng: np.random.Generator) -> Circuit:
    if circuit.sites:
        return random_patches(circuit, info["units"], rng)
    return random_edges(circuit, Graph(**info["graph"]), rng)


def _weakest(circuit: Circuit, most: int, rng: np.random.Generator) -> list[CircuitMember]:
    members = list(circuit)
    scores = circuit.scores
    if scores is None:
        return [members[index] for index in np.sort(rng.permutation(len(members))[:most])]
    return sorted(members, key=lambda member: abs(scores[member]))[:most]


def _leave_each_out(
    measure: _Measure, method: MethodLabels, circuit: Circuit, members: Sequence[CircuitMember]
) -> Removal:
    if not members:
        return Removal()
    names = {member: f"without member {index}" for index, member in enumerate(members)}
    runs = measure("left out", [method], {name: circuit.without([member]) for member, name in names.items()})[method]
    costs = {member: runs.share("circuit", name) for member, name in names.items()}
    cheapest_first = sorted(members, key=lambda member: abs(costs[member]))
    return Removal(method, costs, tuple(member for member in cheapest_first if runs.costs_nothing(names[member])))


def _ever_fewer(members: tuple[CircuitMember, ...]) -> dict[str, tuple[CircuitMember, ...]]:
    """All members, the first half, the first quarter and so on: two that back each other up cannot both go."""
    counts = [len(members) // 2**halvings for halvings in range(len(members).bit_length())]
    return {f"without {count}": members[:count] for count in counts}
