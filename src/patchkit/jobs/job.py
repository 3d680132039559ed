"""From a request to a job that is ready to run. Everything is checked in the order of its cost."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.jobs.fit import check_fit, check_tokenizer, shifted_spans
from patchkit.jobs.request import Request
from patchkit.jobs.setup import first_engine, tiers_to_try, use_eager_attention
from patchkit.methods.attribution import Attribution, check_estimable
from patchkit.methods.exact import Exact
from patchkit.methods.paths import Paths, Receivers, find_receivers
from patchkit.models.loading import Model, tokenizer_of
from patchkit.models.sites import Sites
from patchkit.naming import describe
from patchkit.patchers import Grid, Shape
from patchkit.planning.alignment import Positions
from patchkit.planning.cells import Cells, Where, compile_grid
from patchkit.runtime.chunk import Case
from patchkit.runtime.engine import Engine
from patchkit.runtime.inputs import Corrupter
from patchkit.runtime.method import Method
from patchkit.runtime.tiers import PLAIN, Tier
from patchkit.tasks.encoding import Encoded, EncodedTask, Encoder


@dataclass(frozen=True)
class Job:
    request: Request
    encoder: Encoder
    encoded: EncodedTask
    dropped: dict[int, str]  # those that their text rules out, by index, each with its reason
    cases: list[Case]  # the others, not yet corrupted
    corrupter: Corrupter
    reads_counterfactuals: bool
    cells: Cells
    receivers: Receivers | None  # for a path sweep
    engine: Engine  # with every shortcut that the request allows
    tiers: list[Tier]  # to try in turn

    def method(self, name: str) -> Method:
        direction = self.request.direction
        if name == "attribution":
            return Attribution(self.cells, direction)
        return Exact(self.cells, direction) if self.receivers is None else Paths(self.cells, direction, self.receivers)

    def corrupted(self, case: Case) -> Case:
        return case._replace(samples=self.corrupter.samples(case.example))

    def signatures(self, case: Case) -> list[float]:
        """Of a corrupted case, one for each corruption."""
        return [self.corrupter.signature(case.example, case.samples, n) for n in range(len(self.request.corruptions))]

    def engine_on(self, tier: Tier) -> Engine:
        return replace(self.engine, tier=tier, fused_kernels={} if tier is PLAIN else self.engine.fused_kernels)


def prepare(request: Request, model: Model, stack: ExitStack) -> Job:
    """`stack` takes back whatever is changed on the model for the length of the job."""
    task = request.task
    encoder = Encoder(tokenizer_of(model) if request.tokenizer is None else request.tokenizer)
    encoded = task.encode(encoder)
    drawn = encoded.examples
    check_fit(model, drawn, int(task.only_correct is True))
    check_tokenizer(model, encoder.tokenizer, drawn)

    draws = int(request.draws or (10 if len(drawn) < 20 else 1))
    corrupter = Corrupter(model, encoder, drawn, request.corruptions, draws, request.seed)
    dropped = encoded.invalid | corrupter.screen(skip_unaligned=task.skip_unaligned)
    reads_counterfactuals = corrupter.counterfactuals_read > 0
    if not (kept := [example for example in drawn if example.index not in dropped]):
        raise PatchkitError(
            f"No example is left: none of the {len(drawn)} has a counterfactual of its own token count. "
            "Look at task.show(model) and choose others, or use GaussianNoise."
        )

    engine = first_engine(request, model, kept, stack)
    cells, receivers = _compile(request, engine.sites, kept)
    if request.method == "attribution":
        check_estimable(cells, engine)
    cases = [Case(e, e.answers, e.foils, _positions(e, cells.wheres)) for e in kept]
    if reads_counterfactuals:
        dropped |= shifted_spans(kept, cells, encoder, skip=task.skip_unaligned)
        cases = [case for case in cases if case.example.index not in dropped]
    if any(tap.site == "pattern" for tap in cells.taps):
        use_eager_attention(engine, kept, stack)
    tiers = tiers_to_try(engine, cases)
    return Job(
        request, encoder, encoded, dropped, cases, corrupter, reads_counterfactuals, cells, receivers, engine, tiers
    )


def _compile(request: Request, sites: Sites, examples: Sequence[Encoded]) -> tuple[Cells, Receivers | None]:
    shape = Shape(sites, frozenset(len(example.tokens) for example in examples))
    grid: Any = request.patcher if isinstance(request.patcher, Grid) else request.patcher(shape)
    if not isinstance(grid, Grid):
        raise PatchkitError(f"The patcher {describe(request.patcher)} gave {grid!r}. Return a patchkit.Grid.")
    receivers = None
    if request.receivers is not None:
        layers = list(grid.coords["layer"])
        receivers = find_receivers(request.receivers, sites, layers)
        if receivers:
            before = [layer for layer in layers if layer < max(tap.layer for tap in receivers)]
            grid = Grid({**grid.coords, "layer": before}, grid.cell)
    copies = len(examples) * len(request.corruptions) * len(request.metrics)
    return compile_grid(grid, shape.units, request.method, copies), receivers


def _positions(example: Encoded, wheres: Sequence[Where]) -> Positions:
    count = len(example.tokens)
    return [sorted({position % count for at in where for position in example.positions(at)}) for where in wheres]
