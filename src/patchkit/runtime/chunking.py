"""Running examples in chunks that fit the budget."""

from collections.abc import Iterable, Iterator

from patchkit.errors import PatchkitError
from patchkit.planning.answers import answer_tree
from patchkit.runtime import cases as positions
from patchkit.runtime.cases import Case
from patchkit.runtime.chunk import Needs
from patchkit.runtime.device import return_freed_pages
from patchkit.runtime.engine import Engine
from patchkit.sites import Tap

_INDEX_BYTES = 100  # that planning takes for a token


def chunks(engine: Engine, cases: Iterable[Case], needs: Needs, most: int) -> Iterator[list[Case]]:
    """Take examples until what is stored of them fills the budget."""
    footprint, chunk, size = _Footprint(engine, needs), [], 0
    for case in cases:
        size += footprint(case)
        chunk.append(case)
        if size >= engine.budget.store or len(chunk) >= most:
            yield chunk
            if size >= engine.budget.store:
                return_freed_pages()
            chunk, size = [], 0
    if chunk:
        yield chunk


class _Footprint:
    """About how many bytes an example's runs take."""

    def __init__(self, engine: Engine, needs: Needs) -> None:
        self.engine, self.needs = engine, needs
        sites, item = engine.sites, 4 if engine.arithmetic.widened else engine.arithmetic.weights.itemsize
        key, places = sites.places.get(Tap("k", 0)), [sites.places[tap] for tap in needs.stored]
        self.key_bytes = item * 2 * len(sites.blocks) * (key.units * key.features if key else sites.width)
        self.tap_bytes = item * sum(place.units * place.features for place in places)
        self.pattern_bytes = item * sum(place.units for place in places if place.side == "pattern")
        self.read_bytes = 4 * (sites.vocabulary if engine.reads_logits else sites.width)

    def __call__(self, case: Case) -> int:
        tier, budget, needs = self.engine.tier, self.engine.budget, self.needs
        answers = answer_tree(case.answers, case.foils, tier.forks)
        prompts = [(len(case.example.tokens), 0)]  # each run's length, and where it leaves the clean run
        for sample in case.samples:
            prompts += [(len(donor.tokens), 0) for donor in sample.donors.values()]
            prompts += [] if sample.tokens is None else [(len(sample.tokens), sample.changed[0])]
        longest = max(prompts)[0]
        total = len(answers.sequence_sizes) * (longest - 1) + len(answers.nodes)
        kept = total - self._first_kept(case) if tier.tokens else total
        size = len(prompts) * kept * (self.tap_bytes + self.pattern_bytes * total)
        size += len(case.samples) * kept * 4 * needs.values_per_token
        if tier.tokens:
            size += sum(total - longest + length - start for length, start in prompts) * self.key_bytes
        if size > budget.free:
            raise PatchkitError(
                f"{case.example.name}: its activations need {size / 2**30:.1f} GiB, and {budget.free / 2**30:.1f} "
                "GiB is free. Choose fewer layers=, positions or draws=, or a shorter prompt."
            )
        size += len(prompts) * (answers.reads * self.read_bytes + _INDEX_BYTES * total)
        return size + len(case.samples) * 8 * needs.values_per_sample

    def _first_kept(self, case: Case) -> int:
        cells, last = self.needs.cells, len(case.example.tokens) - 1
        if cells is None or self.needs.last_only:
            return last * self.needs.last_only
        takes_other_run = not any(value.parts for value in cells.values)
        changed = min(sample.changed[0] if sample.changed else 0 for sample in case.samples) * takes_other_run
        patched = (position for where in cells.wheres for position in positions.in_prompt(case.example, where))
        return min((position for position in patched if position >= changed), default=last)
