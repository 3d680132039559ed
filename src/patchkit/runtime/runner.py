"""The runner, through which every verb reaches the model: one task, on one tier and in one arithmetic, audited."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from patchkit.errors import UnfitError
from patchkit.metrics import Metric
from patchkit.models.loading import Model
from patchkit.models.sites import Activation
from patchkit.patchers import Patch, Shape
from patchkit.planning.ragged import Ids
from patchkit.runtime.audit import Audit, extreme_examples
from patchkit.runtime.cases import Case
from patchkit.runtime.cells import Cells, compile_cells
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.chunk_sizes import in_chunks
from patchkit.runtime.corrupting import Corrupter
from patchkit.runtime.edits import Store
from patchkit.runtime.engine import PADDED, PLAIN, Engine, Tier
from patchkit.runtime.lockstep import check_alike, is_first, require_all_failed
from patchkit.runtime.method import Method
from patchkit.runtime.patching import Patching
from patchkit.runtime.placement import Table
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded, EncodedTask
from patchkit.tasks.task import Task
from patchkit.tasks.tokenizing import Encoder

T = TypeVar("T")
Advance = Callable[[int], object]  # a progress bar, by so many


class Ranks:
    """This process's place among those that share the work. Here it is the only one."""

    rank = 0
    size = 1

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def together(self) -> AbstractContextManager[None]:
        """If a tier is unfit on one rank within this, it is on all."""
        return nullcontext()

    def stop_if_any_failed(self) -> None:
        pass


class Fingerprint(NamedTuple):
    """A user's tensor, function or basis, with numbers that change if it does."""

    written: object
    numbers: Tensor
    labels: str = ""  # of an array


class FillableTable(Table, Protocol):
    def fill(self, runner: "Runner") -> dict[Tap, Activation]:
        """Its rows at each tap."""


@dataclass(frozen=True, kw_only=True)
class Runner:
    """It lasts for as long as the model is borrowed. Each method that changes something gives another runner."""

    engine: Engine
    audit: Audit  # of that engine
    tiers: Sequence[Tier]  # to try in turn
    dropped_tiers: dict[str, str] = field(default_factory=dict)  # each with its reason; all variants share them
    task: Task
    encoder: Encoder
    encoded: EncodedTask
    dropped: dict[int, str]  # the examples that their text rules out, by index, each with its reason
    shape: Shape
    corrupter: Corrupter
    patching: Patching
    tables: Sequence[FillableTable] = ()
    fingerprints: Sequence[Fingerprint] = ()  # of what the patches write
    open_other: Callable[[Model | None, Task | None, bool], "Runner"]  # for a `From`, which may read along
    ranks: Ranks
    undo: ExitStack  # takes back whatever is changed on the model
    shows_progress: bool

    @property
    def cases(self) -> list[Case]:
        """Not yet corrupted."""
        return [Case.of(example) for example in self.patching.examples]

    @property
    def trial_prompt(self) -> Ids:
        return trial_prompts(self.patching.examples, whole=bool(self.engine.hooked_modules))[0]

    def compile(self, cells: Iterable[tuple[object, Iterable[Patch]]]) -> Cells:
        """From each cell's name and patches."""
        return compile_cells(cells, self.shape, self.patching.conditions, is_scored=self.patching.is_scored)

    def with_engine(self, engine: Engine) -> "Runner":
        """An audit is of one engine, so that starts anew."""
        return replace(self, engine=engine, audit=Audit(engine, self.audit.method, self.audit.metrics))

    def with_own_audit(self) -> "Runner":
        """For work whose results should stay out of this one's."""
        return self.with_engine(self.engine)

    def auditing(self, method: Method, metrics: Mapping[str, Metric]) -> "Runner":
        """With a new audit, which can rerun the method's cells."""
        return replace(self, audit=Audit(self.engine, method, metrics))

    def in_float32(self) -> "Runner":
        return self.with_engine(self.engine.in_float32())

    def on_whole_prompts(self) -> "Runner":
        """In batches if those pass the audit, and else one prompt at a time."""
        return replace(self, tiers=[self.engine.on(self.tiers[0]).reference.tier, PLAIN])

    def with_tables_filled(self) -> "Runner":
        """Means are of whole prompts through the whole model, without the given patches."""
        engine = self.engine
        tier = PADDED if engine.tier is PADDED else engine.reference.tier
        averaging = self.with_engine(replace(engine, tier=tier, given=None))
        rows = Store()
        for table in self.tables:
            rows |= {(table.key, tap): own.to(engine.device) for tap, own in table.fill(averaging).items()}
        return self.with_engine(replace(engine, table_rows=rows))

    def on_fastest_tier(
        self, work: Callable[["Runner"], T], should_drop: Callable[[Tier, UnfitError], bool] | None = None
    ) -> T:
        """Do `work` on each tier in turn until one fits. The last is the plain one, which cannot be unfit."""
        engine = self.engine
        while True:
            tier = next(tier for tier in self.tiers if tier.name not in self.dropped_tiers)
            try:
                return work(self.with_engine(engine.on(tier)).with_tables_filled())
            except UnfitError as error:
                require_all_failed(error)
                has_observers = engine.user_code != engine.hooked_modules
                if has_observers and any(self.ranks.gather(error.__cause__ is not None)):
                    # A hook that only looks may still insist on a shape. Try again as with any other hook.
                    engine = replace(engine, user_code=engine.hooked_modules)
                elif should_drop is None or should_drop(tier, error):
                    self.dropped_tiers[tier.name] = str(error)

    def corrupted(self, case: Case) -> Case:
        """With its samples, which are the same each time."""
        example = case.example
        samples = self.corrupter.samples(example)
        if self.corrupter.has_users_parts:
            embeddings = [sample.embeddings for sample in samples if sample.embeddings is not None]
            check_alike(f"how {example.name} is corrupted", [sample.tokens for sample in samples], embeddings)
        if self.engine.sites.reads_token_ids:
            self.corrupter.check_is_text(example, samples)
        if self.patching.donors:
            samples = list(self.patching.with_donors(example, samples, list(self.corrupter.seeds(example))))
        return case._replace(samples=samples)

    def corrupted_chunks(self, cases: Iterable[Case], needs: Needs, most: int) -> Iterator[list[Case]]:
        """As many at a time as fit in memory, and at most `most`."""
        return in_chunks(self.engine, map(self.corrupted, cases), needs, most)

    def run(self, cases: Sequence[Case], needs: Needs) -> Chunk:
        """Their unpatched runs. The chunk then runs patches from what it has stored, with gradients if asked."""
        return Chunk(self.engine, cases, needs)

    def read(
        self,
        cases: Sequence[Case],
        needs: Needs,
        read: Callable[[Chunk], Sequence[T]],
        advance: Advance = int,
        *,
        audited: bool = True,
    ) -> list[T]:
        """`read` gives an item for each case of a chunk. The longest run first, and the items keep the cases' order."""
        order = sorted(range(len(cases)), key=lambda number: (-cases[number].length, cases[number].example.tokens))
        audited_examples = extreme_examples(cases) if audited else set()
        found: list[T] = []
        while len(found) < len(cases):
            with self.engine.budget.halved_if_memory_runs_out():
                left = (cases[number] for number in order[len(found) :])
                for group in in_chunks(self.engine, left, needs, len(cases)):
                    found += self._read_chunk(group, needs, read, audited_examples)
                    advance(len(group))
        return [found[place] for place in np.argsort(order)]

    def _read_chunk(
        self, cases: Sequence[Case], needs: Needs, read: Callable[[Chunk], Sequence[T]], audited_examples: set[int]
    ) -> Sequence[T]:
        """The chunk is let go on return, so that two are never in memory together."""
        chunk = self.run(cases, needs)
        self.audit.check_unpatched(chunk, audited_examples)
        return read(chunk)

    @contextmanager
    def progress(self, title: str, total: int, initial: int = 0) -> Iterator[Advance]:
        from tqdm.auto import tqdm

        is_shown = self.shows_progress and self.ranks.rank == 0 and is_first()
        hidden = {} if is_shown else {"disable": True}  # else TQDM_DISABLE decides
        shown = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(desc=title, total=total, initial=initial, leave=False, bar_format=shown, **hidden) as bar:

            def advance(count: int) -> None:
                bar.update(count)
                self.ranks.stop_if_any_failed()

            yield advance


def trial_prompts(examples: Sequence[Encoded], *, whole: bool) -> list[Ids]:
    """Short inputs of several lengths, all from the task. A user's hook may count on seeing a whole prompt."""
    by_length = {len(example.tokens): example for example in examples}
    shortest = by_length[min(by_length)]
    prompts = [by_length[length].tokens for length in sorted(by_length)] if whole else [shortest.tokens[:3]]
    answered = shortest.tokens + (shortest.answers[0] if shortest.answers else shortest.tokens)
    return [*prompts, *(answered[: len(prompts[0]) + extra] for extra in (1, 2))]
