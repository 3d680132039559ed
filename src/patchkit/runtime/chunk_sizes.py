"""How much memory an example's runs take, and so how many examples make a chunk."""

from collections.abc import Iterable, Iterator

from patchkit.errors import PatchkitError
from patchkit.planning.answers import answer_tree
from patchkit.runtime.cases import Case, Text
from patchkit.runtime.chunk import Needs, along_tables
from patchkit.runtime.device import return_freed_pages
from patchkit.runtime.engine import Engine
from patchkit.sites import Tap

_INDEX_BYTES = 100  # that planning takes for a token


def in_chunks(
    engine: Engine, cases: Iterable[Case], needs: Needs, most: int, *, store: int | None = None
) -> Iterator[list[Case]]:
    """Take examples until what is stored of them fills `store` bytes, by default the budget's."""
    store = store or engine.budget.store
    footprint = _Footprint(engine, needs)
    taken = []
    size = 0
    for case in cases:
        size += footprint(case)
        taken.append(case)
        if size >= store or len(taken) >= most:
            yield taken
            if size >= store:
                return_freed_pages()
            taken = []
            size = 0
    if taken:
        yield taken


def cache_bytes(engine: Engine) -> int:
    """Of one token's keys and values."""
    sites = engine.sites
    key = sites.places.get(Tap("k", 0))
    return _item_bytes(engine) * 2 * len(sites.blocks) * (key.units * key.features if key else sites.width)


def _item_bytes(engine: Engine) -> int:
    return 4 if engine.arithmetic.widened else engine.arithmetic.weights.itemsize


class _Footprint:
    """About how many bytes an example's runs take."""

    def __init__(self, engine: Engine, needs: Needs) -> None:
        self.engine = engine
        self.needs = needs
        sites = engine.sites
        item = _item_bytes(engine)
        self.cache_bytes = cache_bytes(engine)
        places = [sites.places[tap] for tap in needs.stored_taps]
        self.tap_bytes = item * sum(place.stored_size for place in places)
        self.pattern_bytes = item * sum(place.units for place in places if place.side == "pattern")
        self.along_bytes = sum(table.row_bytes for table in along_tables(engine, needs))
        self.read_bytes = 4 * (sites.vocabulary if engine.reads_logits else sites.width)

    def __call__(self, case: Case) -> int:
        tier = self.engine.tier
        answers = answer_tree(case.answers, case.foils, tier.forks)
        prompts = [(len(case.example.tokens), 0)]  # each run's length, and where it leaves the clean run
        for sample in case.samples:
            prompts += [(len(donor.tokens), 0) for donor in sample.donors.values()]
            prompts += [] if sample.tokens is None else [(len(sample.tokens), sample.changed[0])]
        longest = max(prompts)[0]
        tokens = len(answers.sequence_sizes) * (longest - 1) + len(answers.nodes)  # of a run
        stored = tokens - self._first_stored(case) if tier.tokens else tokens
        size = len(prompts) * stored * (self.tap_bytes + self.pattern_bytes * tokens)
        size += len(case.samples) * stored * 4 * self.needs.values_per_token
        size += tokens * self.along_bytes
        if tier.tokens:
            size += sum(tokens - longest + length - start for length, start in prompts) * self.cache_bytes
        if size > (free := self.engine.budget.free):
            raise PatchkitError(
                f"{case.example.name}: its activations need {size / 2**30:.1f} GiB, and {free / 2**30:.1f} "
                "GiB is free. Choose fewer layers=, positions or draws=, or a shorter prompt."
            )
        size += len(prompts) * (answers.reads * self.read_bytes + _INDEX_BYTES * tokens)
        return size + len(case.samples) * 8 * self.needs.values_per_sample

    def _first_stored(self, case: Case) -> int:
        cells = self.needs.cells
        last = len(case.example.tokens) - 1
        if self.needs.last_only:
            return last
        if cells is None:
            return 0
        changed = 0
        if not any(value.written for value in cells.values):  # the other run is the same before its first change
            changed = min(sample.changed[0] if sample.changed else 0 for sample in case.samples)
        patched = (position for where in cells.wheres for position in Text(case.example).positions(where))
        return min((position for position in patched if position >= changed), default=last)
