"""Whether a circuit holds: which circuits to run for that, and what to read from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from patchkit import sweep
from patchkit.ablations import MeanAblation, ResampleAblation, ZeroAblation
from patchkit.circuits.circuit import Circuit, Member, digests
from patchkit.circuits.controls import random_edges, random_patches
from patchkit.circuits.graph import Graph
from patchkit.circuits.report import NO_COST, CircuitReport, Removal, Trial, is_faithful
from patchkit.corruptions import Corruption, SymmetricTokenReplacement
from patchkit.errors import PatchkitError, check_count
from patchkit.jobs.request import labelled
from patchkit.metrics import KLDivergence, LogitDifference, Metric
from patchkit.models.loading import Model, tokenizer_of
from patchkit.results.display import Method, merged_warnings
from patchkit.results.result import Result
from patchkit.results.statistics import Estimate, ratio_interval
from patchkit.tasks.encoding import Encoded, Encoder
from patchkit.tasks.task import Task

_RANDOM_CIRCUITS = 19  # so that a random circuit beats them all one time in twenty at most
_LEVEL = 0.95


class _Runs:
    """One method's values, on the scale from 0 for the empty circuit to 1 for the whole model, whatever the metric."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._values = dict(zip(result.coords["circuit"], result.per_example.T, strict=True))
        self._gaps = self._gain("whole", "empty")
        self._gap = Estimate.mean(self._gaps)
        self._sampled = self._gap.count > 1

    def _gain(self, circuit: str, over: str) -> Float[np.ndarray, "example 1"]:
        return (self._values[circuit] - self._values[over])[:, None].astype(float)

    def share(self, circuit: str, over: str = "empty") -> float:
        return float(self._gain(circuit, over).mean() / self._gap.value[0])

    def interval(self, circuit: str, over: str = "empty") -> tuple[float, float]:
        if not self._sampled:
            return -np.inf, np.inf
        low, high = ratio_interval(Estimate.mean(self._gain(circuit, over)), self._gap, _LEVEL).ravel().tolist()
        return low, high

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


_Measure = Callable[[str, Sequence[Method], Mapping[str, Circuit]], dict[Method, _Runs]]


def check_circuit(
    model: Model,
    task: Task,
    circuit: Circuit,
    corruptions: Sequence[Corruption] | Mapping[str, Corruption] | None = None,
    metrics: Sequence[Metric] | Mapping[str, Metric] | None = None,
    *,
    leave_out: int = 32,
    **options: Any,
) -> CircuitReport:
    """Test whether a circuit explains a task, and whether that depends on how the test is made.

    A circuit costs about one forward pass of the task for each corruption. Four are run under every corruption.
    Under those that find the circuit faithful, or else under the first, there follow 19 random circuits and about
    ten others, and under one of them the `leave_out` circuits that each lack a member.

    Args:
        model: A causal language model from transformers.
        task: Preferably other examples than those that chose the circuit. The report says if they are not.
        circuit: Of edges or of patches.
        corruptions: By default token replacement, if the task allows it, and mean, resample and zero ablation.
        metrics: By default `LogitDifference()`, or `KLDivergence()` for a task without foils.
        leave_out: The most members to try leaving out: the weakest, or a sample if the circuit has no scores.
        options: As for `faithfulness`. `seed` draws the random circuits too.
    """
    _check_arguments(task, circuit)
    check_count("leave_out", leave_out, 0)
    check_count("seed", seed := options.get("seed", 0), 0)
    notes: list[str] = []
    if corruptions is None or metrics is None:
        tokenizer = options.get("tokenizer")
        examples = task.encode(Encoder(tokenizer_of(model) if tokenizer is None else tokenizer)).examples
        if corruptions is None:
            corruptions, notes = _default_corruptions(task, examples)
        if metrics is None:
            metrics = [LogitDifference() if all(example.foils for example in examples) else KLDivergence()]
    corruptions_by_label, metrics_by_label = labelled("corruption", corruptions), labelled("metric", metrics)
    empty = Circuit([], sites=circuit.sites)
    references = {"circuit": circuit, "empty": empty, "whole": empty.complement()}

    def measure(stage: str, methods: Sequence[Method], circuits: Mapping[str, Circuit]) -> dict[Method, _Runs]:
        folder: dict[str, Any] = {"checkpoint": Path(options["checkpoint"], stage)} if options.get("checkpoint") else {}
        # The references are run each time, since other corruptions may keep other examples.
        comparison = sweep.compare_circuits(
            model,
            task,
            {label: corruptions_by_label[label] for label, _ in methods},
            {label: metrics_by_label[label] for _, label in methods},
            {**references, **circuits},
            **{**options, **folder},
        )
        return {method: _Runs(comparison[method]) for method in methods}

    methods = [(corruption, metric) for corruption in corruptions_by_label for metric in metrics_by_label]
    runs = measure("circuit", methods, {"complement": circuit.complement()})
    trials = {method: own.trial() for method, own in runs.items()}
    first, removal = runs[methods[0]].result, Removal()
    judged = [method for method in methods if trials[method].judged]
    if tested := [method for method in judged if is_faithful(trials[method].faithfulness)] or judged[:1]:
        rng = np.random.default_rng([seed, _RANDOM_CIRCUITS])  # not the stream that a user's own seed would give
        controls = {f"random {index}": _random(circuit, first.info, rng) for index in range(_RANDOM_CIRCUITS)}
        removal = _leave_each_out(measure, tested[0], circuit, _weakest(circuit, leave_out, rng))
        groups = _ever_fewer(removal.alone)
        later = measure("controls", tested, controls | {name: circuit.without(gone) for name, gone in groups.items()})
        for method, own in later.items():
            trials[method] = replace(trials[method], random=tuple(map(own.share, controls)))
        harmless = (gone for name, gone in groups.items() if all(own.costs_nothing(name) for own in later.values()))
        removal = replace(removal, together=next(harmless, ()))
    seen = sum(digest in circuit.chosen_on for digest in digests(first.prompts)) if circuit.chosen_on else None
    notes += merged_warnings({f"{metric} under {label}": own.result.warnings for (label, metric), own in runs.items()})
    return CircuitReport(circuit, trials, removal, len(first.prompts), seen, notes)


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


def _default_corruptions(task: Task, examples: Sequence[Encoded]) -> tuple[list[Any], list[str]]:
    ablations = [MeanAblation(), ResampleAblation(), ZeroAblation()]
    paired = [example.aligned or (task.align and example.counterfactual is not None) for example in examples]
    if all(paired) or (task.skip_unaligned and any(paired)):
        return [SymmetricTokenReplacement(), *ablations], []
    return ablations, [
        f"Token replacement was not tried: {paired.count(False):,} of {len(paired):,} examples have no counterfactual "
        "of their own token count."
    ]


def _random(circuit: Circuit, info: Mapping[str, Any], rng: np.random.Generator) -> Circuit:
    if circuit.sites:
        return random_patches(circuit, info["units"], rng)
    return random_edges(circuit, Graph(**info["graph"]), rng)


def _weakest(circuit: Circuit, most: int, rng: np.random.Generator) -> list[Member]:
    members, scores = list(circuit), circuit.scores
    if scores is None:
        return [members[index] for index in np.sort(rng.permutation(len(members))[:most])]
    return sorted(members, key=lambda member: abs(scores[member]))[:most]


def _leave_each_out(measure: _Measure, method: Method, circuit: Circuit, members: Sequence[Member]) -> Removal:
    if not members:
        return Removal()
    names = {member: f"without member {index}" for index, member in enumerate(members)}
    runs = measure("members", [method], {name: circuit.without([member]) for member, name in names.items()})[method]
    costs = {member: runs.share("circuit", name) for member, name in names.items()}
    cheapest_first = sorted(members, key=lambda member: abs(costs[member]))
    return Removal(method, costs, tuple(member for member in cheapest_first if runs.costs_nothing(names[member])))


def _ever_fewer(members: tuple[Member, ...]) -> dict[str, tuple[Member, ...]]:
    """All members, the first half, the first quarter and so on: two that back each other up cannot both go."""
    counts = [len(members) // 2**halvings for halvings in range(len(members).bit_length())]
    return {f"without {count}": members[:count] for count in counts}
