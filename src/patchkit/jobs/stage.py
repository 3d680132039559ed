"""A stage of a job, and its ledger: values for each example and cell, filled in piece by piece."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float

from patchkit.jobs.studies import Job
from patchkit.planning.ragged import Index, Mask
from patchkit.runtime.cases import Case
from patchkit.runtime.estimated import Estimated
from patchkit.runtime.method import Method
from patchkit.runtime.runner import Runner
from patchkit.runtime.scoring import MetricNeeds, Scorer

BASELINES = (
    *(f"{side}_{name}" for side in ("clean", "corrupted") for name in ("probability", "logprob", "logit_diff")),
    "correct",
)


@dataclass(frozen=True)
class Decision:
    float32: bool = False  # whether to leave the model's own arithmetic
    error: float | None = None  # what that would do to an effect, as a share of the peak; None if unmeasured


class Piece(NamedTuple):
    """A rectangle of examples and cells, averaged over draws."""

    examples: Index  # as rows of the stage's cases
    cells: Index
    values: Float[np.ndarray, "corruption metric part example cell"] | Estimated
    baselines: Float[np.ndarray, "corruption baseline example"]
    signatures: Float[np.ndarray, "corruption example"]  # of the corrupted inputs, where a checkpoint keeps them
    is_ratio: Bool[np.ndarray, " metric"]

    def of_examples(self, chosen: Mask) -> "Piece":
        return self._replace(
            examples=self.examples[chosen],
            values=np.asarray(self.values)[..., chosen, :],
            baselines=self.baselines[..., chosen],
            signatures=self.signatures[:, chosen],
        )

    def of_cells(self, chosen: Index | Mask) -> "Piece":
        return self._replace(cells=self.cells[chosen], values=np.asarray(self.values)[..., chosen])


class Ledger:
    """Values for some cells of a grid. With `pools`, random batches of examples share a row each."""

    def __init__(
        self, methods: tuple[int, int], examples: int, cells: Index, *, at_once: bool, pools: int | None = None
    ) -> None:
        self.cells = np.sort(cells)
        corruptions, metrics = methods
        rows = min(pools or examples, examples)
        self.pool = None if rows == examples else np.random.default_rng(0).permutation(examples) % rows
        self.values = np.zeros((corruptions, metrics, 2, rows, len(cells)))
        self.baselines = np.zeros((corruptions, len(BASELINES), examples))
        self.signatures = np.zeros((corruptions, examples))
        self.is_ratio = np.zeros(metrics, dtype=bool)
        # An estimate gives all of an example's cells at once, and there may be millions.
        self.done = np.zeros((examples, 1 if at_once else len(cells)), dtype=bool)
        self._at_once = at_once

    def _columns(self, cells: Index) -> Index:
        return np.zeros(1, dtype=int) if self._at_once else np.searchsorted(self.cells, cells)

    def missing(self, examples: Index, cells: Index) -> Bool[np.ndarray, "example #cell"]:
        return ~self.done[np.ix_(examples, self._columns(cells))]

    def fits(self, piece: Piece) -> bool:
        return bool((piece.examples < len(self.done)).all()) and piece.values.shape[:2] == self.values.shape[:2]

    def add(self, piece: Piece) -> None:
        if not self._at_once:  # a checkpoint may hold cells that are no longer asked for
            piece = piece.of_cells(np.isin(piece.cells, self.cells))
        columns = slice(None) if self._at_once else self._columns(piece.cells)
        if isinstance(piece.values, Estimated):
            self._add_estimates(piece.examples, piece.values)
        elif self.pool is not None:
            scale = self.missing(piece.examples, piece.cells) * (self.values.shape[3] / len(self.pool))
            for number, example in enumerate(piece.examples):
                self.values[..., self.pool[example], columns] += piece.values[..., number, :] * scale[number]
        else:
            self.values[..., piece.examples if self._at_once else piece.examples[:, None], columns] = piece.values
        self._note(piece)

    def _add_estimates(self, examples: Index, estimates: Estimated) -> None:
        rows = examples if self.pool is None else self.pool[examples]
        weights = ~self.done[examples, 0] * (self.values.shape[3] / len(self.done))
        distinct, group = np.unique(rows, return_inverse=True)
        if 2 * len(distinct) <= len(rows):  # summing on the device costs a copy, and here saves more
            estimates.summed(group, weights).add_to(self.values, distinct, np.ones(len(distinct)))
        else:
            estimates.add_to(self.values, rows, weights)

    def _note(self, piece: Piece) -> None:
        self.baselines[..., piece.examples] = piece.baselines
        self.signatures[:, piece.examples] = piece.signatures
        self.is_ratio |= piece.is_ratio
        self.done[np.ix_(piece.examples, self._columns(piece.cells))] = True

    def part(self, examples: Index) -> Piece:
        """All that is known of these examples. Where they are pooled, it must know of no others."""
        values = self.values[..., examples, :] if self.pool is None else self.values
        return Piece(
            examples, self.cells, values, self.baselines[..., examples], self.signatures[:, examples], self.is_ratio
        )

    def unite(self, parts: Sequence[Piece]) -> None:
        """With every rank's part, its own among them."""
        if self.pool is not None:
            self.values = np.sum([part.values for part in parts], axis=0)
        for part in parts:
            (self.add if self.pool is None else self._note)(part)


@dataclass
class Stage:
    """Some cells on some cases, by one method and on one runner. A copy starts a ledger of its own."""

    job: Job
    runner: Runner
    method: Method
    cases: Sequence[Case]
    cells: Index
    _: KW_ONLY
    is_saved: bool  # in a checkpoint
    pools: int | None = None
    decision: Decision = field(default_factory=Decision)
    pilot: Piece | None = None  # what was measured to make that decision
    metric_needs: MetricNeeds | None = field(default=None, init=False)  # known after the first chunk

    @property
    def name(self) -> str:
        return "attribution" if self.method.is_estimate else "patching"

    @property
    def title(self) -> str:
        title = self.name.capitalize()
        if self.decision.float32 and self.decision.error is not None:
            own = self.job.runner.engine.arithmetic.name
            title += f" in float32, since {own} could be off by {self.decision.error:.0%} of the peak"
        if self.runner.engine.tier is not self.runner.tiers[0]:
            title += ", with fewer shortcuts after the audit"
        return title

    @cached_property
    def ledger(self) -> Ledger:
        methods = len(self.job.request.corruptions), len(self.job.request.metrics)
        return Ledger(methods, len(self.cases), self.cells, at_once=self.method.is_estimate, pools=self.pools)

    @cached_property
    def share(self) -> Index:
        """The rows that this process measures. Alike examples stand side by side, since they share passes."""

        def key(row: int) -> tuple[object, ...]:
            case = self.cases[row]  # first come those that a metric or memory may refuse
            example = case.example
            return bool(example.answers), bool(case.foils), len(case.answers) == 1, -len(example.tokens), example.tokens

        return np.array(self.runner.ranks.share(sorted(range(len(self.cases)), key=key)), dtype=int)

    def part(self, rows: Index, cells: Index) -> "Stage":
        """Of some examples and cells, with a row for each example."""
        return replace(self, cases=[self.cases[row] for row in rows], cells=cells, pools=None)

    def missing_cells(self, rows: Index) -> Index:
        is_missing = self.ledger.missing(rows, self.cells).any(0)
        return self.cells if is_missing.all() else self.cells[np.broadcast_to(is_missing, self.cells.shape)]

    def blank_piece(self, scorer: Scorer) -> Piece:
        """With all that the steps of one chunk have in common."""
        chunk = scorer.chunk
        baselines = np.array([scorer.baselines[name] for name in BASELINES])
        signatures = np.zeros((len(self.job.request.corruptions), len(chunk.cases)))
        return Piece(
            examples=np.array([self._row_of[case.example.index] for case in chunk.cases]),
            cells=np.arange(0),
            values=np.zeros(0),
            baselines=chunk.mean_of_draws(baselines[..., None])[..., 0],
            signatures=self.runner.corrupter.signatures(chunk.cases) if self.is_saved else signatures,
            is_ratio=scorer.metric_needs.is_ratio,
        )

    @cached_property
    def _row_of(self) -> dict[int, int]:
        return {case.example.index: row for row, case in enumerate(self.cases)}


class Measure(Protocol):
    """The loop that fills a stage's ledger, for those that it calls and that measure too."""

    def __call__(self, stage: Stage, *, audited: bool) -> None: ...
