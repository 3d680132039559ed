"""One sweep, step by step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from patchkit.engine.accuracy import wrong_answers
from patchkit.engine.arrays import Index
from patchkit.engine.attribution import Attribution
from patchkit.engine.budget import choose_budget
from patchkit.engine.exact import Exact
from patchkit.engine.inputs import Corrupter
from patchkit.engine.kernels import fast_kernels, using
from patchkit.engine.ledger import Ledger, Piece
from patchkit.engine.paths import Paths, Receivers, find_receivers
from patchkit.engine.plan import Plan
from patchkit.engine.runner import Runner
from patchkit.engine.scheduler import Method, Scheduler, schedule
from patchkit.engine.selfcheck import choose_runner
from patchkit.engine.shortcuts import Shortcuts
from patchkit.errors import PatchkitError
from patchkit.jobs.checkpoint import Checkpoint
from patchkit.jobs.fit import check_fit, check_tokenizer, shifted_spans
from patchkit.jobs.identity import Identity, identify, mismatches
from patchkit.jobs.ranks import Ranks
from patchkit.jobs.request import Request
from patchkit.models.hooks import eager_attention
from patchkit.models.inspection import inspect_model
from patchkit.models.loading import Model, tokenizer_of
from patchkit.naming import describe
from patchkit.patchers import Grid, Shape
from patchkit.tasks.encoding import Encoded, Encoder


@dataclass
class Selection:
    """Which examples are left out, by their index in the task."""

    dropped: dict[int, str] = field(default_factory=dict)
    accuracy: float | None = None  # where the task filters by it

    def saved(self) -> dict[str, Any]:
        return {"dropped": sorted(self.dropped.items()), "accuracy": self.accuracy}


class Job:
    """Everything is checked in the order of its cost: text, corruptions, sites, then the model's answers."""

    def __init__(self, request: Request, model: Model, ranks: Ranks, stack: ExitStack) -> None:
        self.request, self.model, self.ranks = request, model, ranks
        self.checkpoint = None if request.checkpoint is None else Checkpoint(request.checkpoint)
        self.encoder = Encoder(tokenizer_of(model) if request.tokenizer is None else request.tokenizer)
        self.encoded = request.task.encode(self.encoder)
        self.drawn = self.encoded.examples
        check_fit(model, self.drawn, int(bool(request.task.only_correct)))
        check_tokenizer(model, self.encoder.tokenizer, self.drawn)
        self.corrupter = Corrupter(
            model, self.encoder, self.drawn, request.corruptions, request.draw_count, request.seed
        )
        self.selection = Selection(self.corrupter.screen(skip_unaligned=request.task.skip_unaligned))
        self.selection.dropped |= self.encoded.invalid
        if not self.kept:
            raise PatchkitError(
                f"No example is left: none of the {len(self.drawn)} has a counterfactual of its own token count. "
                "Look at task.show(model) and choose others, or use GaussianNoise."
            )
        kernels = fast_kernels(model) if request.engine == "auto" else {}
        with using(kernels):
            sites, self.witness = inspect_model(model, request.layout)
        self.plan, self.receivers = self._plan(Shape(sites, frozenset(len(e.tokens) for e in self.kept)), sites)
        if self.corrupter.reads_counterfactuals:
            skip = request.task.skip_unaligned
            self.selection.dropped |= shifted_spans(self.kept, self.plan, self.encoder, skip=skip)
        if self.plan.reads_patterns:
            stack.enter_context(eager_attention(model))
        plain = Runner(model, sites, Shortcuts(), choose_budget(model, sites, request.max_tokens), kernels)
        if request.method == "attribution":
            Attribution(plain, self.plan, request.direction)
        self.runner, self.engine_record = plain.budget.retry(
            lambda: choose_runner(plain, self.witness, self.plan, self.kept, request.engine)
        )
        if not self.runner.shortcuts.padding:
            self.drawn = [replace(example, apart=True) for example in self.drawn]
        self._select()

    @property
    def kept(self) -> list[Encoded]:
        return [example for example in self.drawn if example.index not in self.selection.dropped]

    @cached_property
    def shifted(self) -> list[int]:
        """The kept examples in which a patched token index holds another word in the counterfactual."""
        if not self.corrupter.reads_counterfactuals:
            return []
        places = {at for where in self.plan.wheres for at in where}
        return [e.index for e in self.kept if e.shifted and any(map(e.splits_shift, places))]

    def _plan(self, shape: Shape, sites: Any) -> tuple[Plan, Receivers | None]:
        request = self.request
        grid = request.patcher if isinstance(request.patcher, Grid) else request.patcher(shape)
        if not isinstance(grid, Grid):
            raise PatchkitError(f"The patcher {describe(request.patcher)} gave {grid!r}. Return a patchkit.Grid.")
        receivers = None
        if request.receivers is not None:
            layers = list(grid.coords["layer"])
            receivers = find_receivers(request.receivers, sites, layers)
            if receivers:
                before = [layer for layer in layers if layer < max(tap.layer for tap in receivers)]
                grid = Grid({**grid.coords, "layer": before}, grid.cell)
        plan = Plan(grid, sites, request.method, len(self.kept) * len(request.corruptions) * len(request.metrics))
        for example in self.kept:
            plan.masks(example)
        return plan, receivers

    @cached_property
    def _identity(self) -> Identity:
        request = self.request
        settings = {
            "seed": int(request.seed),
            "draws": request.draw_count,
            "direction": request.direction,
            "method": request.method,
            "layout": request.layout,
            "receivers": self.receivers and sorted((*tap, sorted(heads)) for tap, heads in self.receivers.items()),
            "task's filters": (request.task.only_correct, request.task.skip_unaligned),
        }
        parts = self.drawn, self.plan, request.corruptions, request.metrics
        return identify(self.model, self.witness, *parts, settings, request.engine)

    def _select(self) -> None:
        if self.ranks.size > 1 and (found := mismatches(self.ranks.gather(self._identity)[0], self._identity)):
            raise PatchkitError(f"This rank and rank 0 differ in {'; '.join(found)}. Make the same call on all.")
        saved = self.ranks.gather(self.checkpoint.resume(self._identity) if self.checkpoint else None)
        if (selection := next(filter(None, saved), None)) is not None:
            self.selection = Selection(dict(selection["dropped"]), selection["accuracy"])
        elif self.request.task.only_correct:
            self._drop_wrong_answers()
        if self.checkpoint:
            self.checkpoint.begin(self._identity, self.selection.saved())

    def _drop_wrong_answers(self) -> None:
        examples = self.kept
        share = self.ranks.share(examples)
        with self._progress("Filtering", len(share)) as advance:
            mine = wrong_answers(self.runner, self.encoder, share, advance)
        wrong = {index: said for found in self.ranks.gather(mine) for index, said in found.items()}
        if len(wrong) == len(examples):
            raise PatchkitError(
                f"No example is left: the model's accuracy is 0% on {len(examples)}. {examples[0].name} expects "
                f"{examples[0].example.answers[0]!r}, but the model continues with {wrong[examples[0].index]!r}. "
                "Use a stronger model or an easier task, or keep all examples with only_correct=False."
            )
        self.selection.dropped |= dict.fromkeys(wrong, "wrong answer")
        self.selection.accuracy = 1 - len(wrong) / len(examples)

    def exact(self, cells: Index | None = None) -> Ledger:
        arguments = self.runner, self.plan, self.request.direction
        method = Exact(*arguments) if self.receivers is None else Paths(*arguments, self.receivers)
        order = self.plan.order
        return self._stage("patching", method, order if cells is None else order[np.isin(order, cells)])

    def estimate(self) -> Ledger:
        method = Attribution(self.runner, self.plan, self.request.direction)
        return self._stage("attribution", method, np.arange(self.plan.size))

    def _stage(self, name: str, method: Method, cells: Index) -> Ledger:
        request, examples, checkpoint = self.request, self.kept, self.checkpoint
        ledger = Ledger(len(request.corruptions), len(request.metrics), len(examples), self.plan.size)
        share = self.ranks.share(schedule(examples))
        if checkpoint:
            for piece in checkpoint.pieces(name):
                ledger.add(piece)
            self._check_saved_inputs(checkpoint, ledger, examples, share)
        done = ledger.done[np.ix_(share, cells)]
        with self._progress(name.capitalize(), done.size, int(done.sum())) as advance:

            def finished(piece: Piece) -> None:
                if checkpoint:
                    checkpoint.keep(name, piece)
                advance(int((~ledger.done[np.ix_(piece.examples, piece.cells)]).sum()))

            Scheduler(method, self.corrupter, request.metrics, examples, ledger, finished, bool(checkpoint)).run(
                share, cells
            )
        if self.ranks.size > 1:
            for piece in self.ranks.gather(ledger.piece(share, cells)):
                ledger.add(piece)
        return ledger

    def _check_saved_inputs(
        self, checkpoint: Checkpoint, ledger: Ledger, examples: Sequence[Encoded], share: Index
    ) -> None:
        """Corrupt the finished examples again. That takes no forward pass, and shows an edit to any helper."""
        for row in share[ledger.done[share].any(1)]:
            inputs = self.corrupter.inputs(examples[row])
            for number, label in enumerate(self.request.corruptions):
                if not np.isclose(inputs.signature(number), ledger.baselines[number, -1, row], rtol=1e-6, atol=0):
                    raise checkpoint.refusal([f"what the corruption {label} does to {examples[row].name}"])

    @contextmanager
    def _progress(self, title: str, total: int, initial: int = 0) -> Iterator[Callable[[int], None]]:
        from tqdm.auto import tqdm

        hidden = not self.request.progress or self.ranks.rank > 0
        shown = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(desc=title, total=total, initial=initial, disable=hidden, leave=False, bar_format=shown) as bar:

            def advance(count: int) -> None:
                bar.update(count)
                self.ranks.stop_if_any_failed()

            yield advance
