"""What `check_circuit` found, as data and in words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan, nan
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from patchkit.circuits.circuit import Circuit, CircuitMember, label
from patchkit.circuits.controls import likeness
from patchkit.circuits.description import seen_examples, size_in_words
from patchkit.display import DisplayBlock, Displayed, MethodLabels, TextTable, listed, quantified

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FAITHFUL = (0.7, 1.3)  # far above 1, a circuit has left out what works against the answer
NO_COST = 0.02
_LEAD_OVER_RANDOM = 0.1
_MOST_LISTED = 8
_OUTCOMES = {
    "fails": "fails",
    "like random": "does no better than a random circuit",
    "unsettled": "needs more examples to be judged",
    "no gap": "cannot be judged",
}


def is_faithful(share: float) -> bool:
    return FAITHFUL[0] <= share <= FAITHFUL[1]


@dataclass(frozen=True)
class Trial:
    """A circuit under one corruption and metric. Shares run from 0, the empty circuit, to 1, the whole model.

    They are NaN where the whole model is not clearly better than the empty circuit.

    Attributes:
        ends: The mean logit difference of the whole model and of the empty circuit.
        faithfulness: The share that the circuit keeps.
        interval: Its 95% interval.
        lost_without: The share that the model loses when the circuit alone is corrupted.
        spread: The 10th and 90th percentile of single examples' faithfulness.
        faithful_examples: The share of examples whose own faithfulness is between 0.7 and 1.3.
        random: The faithfulness of each random circuit, where those were run.
    """

    ends: tuple[float, float]
    faithfulness: float = nan
    interval: tuple[float, float] = (nan, nan)
    lost_without: float = nan
    spread: tuple[float, float] = (nan, nan)
    faithful_examples: float = nan
    random: tuple[float, ...] = ()

    @property
    def judged(self) -> bool:
        return not isnan(self.faithfulness)

    @property
    def best_random(self) -> float:
        """The faithfulness of the random circuit that comes closest to the whole model."""
        return min(self.random, key=lambda share: abs(1 - share), default=nan)

    @property
    def outcome(self) -> str:
        """`"holds"`, `"fails"`, `"like random"`, `"unsettled"` or `"no gap"`."""
        low, high = self.interval
        if not self.judged:
            return "no gap"
        if high < FAITHFUL[0] or low > FAITHFUL[1]:
            return "fails"
        if abs(1 - self.best_random) < abs(1 - self.faithfulness) + _LEAD_OVER_RANDOM:
            return "like random"
        return "holds" if is_faithful(low) and is_faithful(high) and self.random else "unsettled"


@dataclass(frozen=True)
class Removal:
    """Which members can go. No cost is a change in faithfulness that is clearly within ±0.02.

    Attributes:
        method: The corruption and metric under which members were left out one at a time.
        costs: For each member that was tried, the faithfulness lost without it.
        alone: Those that can go singly, the cheapest first.
        together: Those of `alone` that can go at once, under every deciding method that has random circuits.
    """

    method: MethodLabels | None = None
    costs: Mapping[CircuitMember, float] = field(default_factory=dict)
    alone: tuple[CircuitMember, ...] = ()
    together: tuple[CircuitMember, ...] = ()


class _Measured(Protocol):
    """What a report reads of a `Result`, which itself makes circuits and so stands above them."""

    prompts: list[str]

    def methods(self) -> str: ...


ResultType = TypeVar("ResultType", bound=_Measured)


@dataclass(frozen=True, repr=False)
class CircuitReport(Displayed, Generic[ResultType]):
    """What `check_circuit` returns. It prints as a table and sentences, and holds the same as data.

    Attributes:
        circuit: The circuit that was checked.
        trials: A `Trial` for each (corruption, metric) pair of labels.
        deciding: The pairs that the verdict rests on. The others show how much the choice of corruption matters.
        corruptions: The words for each corruption's label.
        metrics: Each metric's label, and its name in words.
        removal: The members that can go, as in `report.circuit.without(report.removal.together)`.
        result: The circuit's `faithfulness` under the first deciding pair.
        seen: How many of the examples chose the circuit, or `None` if the circuit does not say.
        notes: Warnings, and what was not tried.
    """

    circuit: Circuit
    trials: Mapping[MethodLabels, Trial]
    deciding: tuple[MethodLabels, ...]
    corruptions: Mapping[str, str]
    metrics: Mapping[str, str]
    removal: Removal
    result: ResultType
    seen: int | None
    notes: Sequence[str]

    @property
    def examples(self) -> int:
        """The number of examples."""
        return len(self.result.prompts)

    @property
    def holds(self) -> bool:
        """Whether the circuit holds under every deciding corruption and metric."""
        return all(self.trials[method].outcome == "holds" for method in self.deciding)

    @property
    def verdict(self) -> str:
        """Where the circuit holds and where it does not, in a sentence or two."""
        clauses = [f"{words} under {self._under(key)}" for key, words in _OUTCOMES.items() if self._under(key)]
        if not self._under("holds"):
            return f"The circuit is not shown to hold: it {'; it '.join(clauses)}."
        holds = "holds, on examples that chose it," if self.seen else "holds"
        if clauses:
            return f"The circuit {holds} only under {self._under('holds')}. It {'; it '.join(clauses)}."
        if self._others:
            return f"The circuit {holds} under {self._under('holds')}."
        if len({corruption for corruption, _ in self.trials}) == 1:
            return f"The circuit {holds} under {self._under('holds')}, the only corruption tried. Others may differ."
        return f"The circuit {holds} under every corruption tried."

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the circuit's faithfulness under each corruption, beside that of the random circuits."""
        from patchkit.plotting.faithfulness import TrialRow, plot_trials

        rows = [
            TrialRow(self._name(method), trial.outcome, trial.faithfulness, trial.interval, trial.random)
            for method, trial in self.trials.items()
        ]
        return plot_trials(rows, len(self.deciding), FAITHFUL, self._title(), self._warnings(), ax)

    def methods(self) -> str:
        """The methods paragraph of a paper. Any warnings follow it in brackets."""
        measurement, _, _ = self.result.methods().partition(" [Warning")
        return " ".join([measurement, *self._procedure(), *(f"[{warning}]" for warning in self._warnings())])

    def _procedure(self) -> Iterator[str]:
        circuit = self.circuit
        yield f"The circuit had {size_in_words(circuit)}."
        if circuit.sites:
            yield "Only the other components of that kind, and its members at other positions, lay outside it."
        if circuit.selection:
            yield f"We selected {circuit.selection}."
        if self.seen == 0:
            yield "None of the examples on which we tested it had been used to select it."
        yield (
            f"We took the circuit to hold if, under {listed([*map(self._name, self.deciding)])}, the 95% interval of "
            f"its faithfulness (0 for the empty circuit and 1 for the whole model) lay within {FAITHFUL[0]} to "
            f"{FAITHFUL[1]}, and its faithfulness was at least {_LEAD_OVER_RANDOM} closer to 1 than that of any random "
            "circuit."
        )
        if count := max(len(trial.random) for trial in self.trials.values()):
            yield f"We drew {count} random circuits, each with {likeness(circuit)}."
        if self._others:
            yield f"To show sensitivity, we also measured it under {listed([*map(self._name, self._others)])}."
        if self.removal.method:
            yield (
                f"We left out {self._left_out()} under {self._name(self.removal.method)}, and called a member "
                f"dispensable if the 95% interval of the change in faithfulness lay within ±{NO_COST}."
            )

    def _left_out(self) -> str:
        tried = len(self.removal.costs)
        if tried == len(self.circuit):
            return "each member in turn"
        if tried == 1:
            return "one random member" if self.circuit.scores is None else "its weakest member"
        kind = "random members" if self.circuit.scores is None else "of its weakest members"
        return f"{tried:,} {kind} in turn"

    @property
    def _others(self) -> list[MethodLabels]:
        return [method for method in self.trials if method not in self.deciding]

    def _title(self) -> str:
        metrics = listed(list(self.metrics.values()))
        return f"A circuit of {size_in_words(self.circuit)}, by {metrics} on {quantified(self.examples, 'example')}"

    def _warnings(self) -> list[str]:
        seen = [self._provenance()] if self.seen else []
        return [*seen, *(note for note in self.notes if note.startswith("Warning"))]

    def _name(self, method: MethodLabels) -> str:
        corruption, metric = method
        words = self.corruptions[corruption]
        return f"{words} by {self.metrics[metric]}" if len(self.metrics) > 1 else words

    def _under(self, outcome: str) -> str:
        names = [self._name(method) for method in self.deciding if self.trials[method].outcome == outcome]
        return listed(names) if names else ""

    def _findings(self) -> Iterator[str]:
        judged = {method: trial for method, trial in self.trials.items() if trial.judged}
        if len(judged) > 1:
            least, *_, most = sorted(judged, key=lambda method: judged[method].faithfulness)
            low, high = (f"{_share(judged[end].faithfulness)} under {self._name(end)}" for end in (least, most))
            yield f"Its faithfulness runs from {low} to {high}."
        for method, trial in [item for item in judged.items() if item[1].random][:1]:
            others = ""
            if trial.lost_without < 0.5:
                others = ", so other parts can do the work"
            elif round(trial.lost_without, 2) > 1:
                others = ", and so does worse than the empty circuit"
            yield (
                f"Under {self._name(method)}, the model loses {trial.lost_without:z.0%} without the circuit{others}. "
                f"The circuit keeps {trial.faithfulness:z.0%}, and the best of {len(trial.random)} random circuits of "
                f"its size {trial.best_random:z.0%}. It is faithful on {trial.faithful_examples:.0%} of the examples "
                "taken singly."
            )
        if unjudged := [self._name(method) for method in self.trials if method not in judged]:
            yield f"Under {listed(unjudged)}, the whole model is not clearly better than the empty circuit."

    def _removable(self) -> Iterator[str]:
        removal = self.removal
        size = len(self.circuit)
        if removal.method is None:
            return
        tried = len(removal.costs)
        alone = len(removal.alone)
        together = len(removal.together)
        which = f"a sample of {tried:,}" if self.circuit.scores is None else f"the weakest {tried:,}"
        some = f"{which} were each" if tried > 1 else f"{'one' if self.circuit.scores is None else 'the weakest'} was"
        lead = "Each member was" if tried == size else f"Of its {size:,} members, {some}"
        lead += f" left out under {self._name(removal.method)}"
        if not alone:
            yield f"{lead}, and none can clearly go at no cost (within ±{NO_COST})."
            return
        names = ", ".join(map(label, removal.together[:_MOST_LISTED]))
        more = f" and {together - _MOST_LISTED:,} more" if together > _MOST_LISTED else ""
        if not together:
            joint = "but not under the other methods"
        elif together == alone:
            joint = f"{'also all at once' if alone > 1 else 'namely'}: {names}{more}"
        else:
            joint = f"but not all at once. These can go together: {names}{more}"
        yield f"{lead}: {alone:,} can go at no cost (within ±{NO_COST}), {joint}."

    def _provenance(self) -> str:
        if self.seen is None:
            return "The circuit does not record which examples chose it. Make sure that these are others."
        if not self.seen:
            return "None of these examples chose the circuit."
        return f"Warning: {seen_examples(self.seen, self.examples)}"

    def _table(self, methods: Sequence[MethodLabels]) -> TextTable:
        header = ["", "outcome", "kept", "95% interval", "by example", "best random", "lost without", "empty to whole"]
        rows = [
            [
                self._name(method),
                trial.outcome,
                _share(trial.faithfulness),
                _range(*trial.interval),
                _range(*trial.spread),
                _share(trial.best_random),
                _share(trial.lost_without),
                _range(*reversed(trial.ends)),
            ]
            for method, trial in self.trials.items()
            if method in methods
        ]
        return TextTable(header, rows)

    def _blocks(self) -> Sequence[DisplayBlock]:
        sensitivity: list[DisplayBlock] = [
            "Sensitivity to the corruption, outside the verdict:",
            self._table(self._others),
        ]
        return [
            self._title(),
            self.verdict,
            self._table(self.deciding),
            *(sensitivity if self._others else []),
            *self._findings(),
            *self._removable(),
            self._provenance(),
            *self.notes,
            "'kept' is faithfulness: 0 for the empty circuit and 1 for the whole model, whose logit differences are in "
            "the last column. 'by example' spans the middle 80% of examples. A circuit holds if its interval lies "
            f"within {FAITHFUL[0]} to {FAITHFUL[1]} and it is {_LEAD_OVER_RANDOM} closer to 1 than the best random "
            "circuit.",
        ]


def _share(value: float) -> str:
    return "" if isnan(value) else f"{value:z.2f}"


def _range(low: float, high: float) -> str:
    return "" if isnan(low) else f"{_share(low)} to {_share(high)}"
