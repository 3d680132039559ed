"""The users' tensors and functions, tried before anything runs, and the tables that patches write from."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor

from patchkit.ablations import ResampleAblation
from patchkit.bases import Basis
from patchkit.runtime.engine import Engine
from patchkit.runtime.patching import Patching, Use
from patchkit.runtime.placement import Tables
from patchkit.runtime.ranks import Ranks
from patchkit.runtime.tables import Means, tensor_rows, tensor_table
from patchkit.runtime.trials import try_basis, try_function
from patchkit.sites import Tap
from patchkit.values import Live, Mean, PatchValue, UsersTensor


@dataclass(frozen=True)
class Values:
    """All that a job's patches write."""

    patching: Patching
    engine: Engine
    task_size: int

    def check(self) -> None:
        patching = self.patching
        continues = any(map(patching.continues, patching.examples))
        in_corrupted_runs = [
            use.source for use in patching.uses if use.is_given or use.condition.patched_run != "clean"
        ]
        for mean, means in self._means.items():
            displaced = patching.displaced if mean in in_corrupted_runs else []
            means.check(patching.examples, displaced=displaced, continues=continues)
        given = [use.source for use in patching.uses if use.is_given and isinstance(use.source, Mean)]
        for source, donors in patching.references.items():
            for mean in given if isinstance(source, ResampleAblation) else ():  # they hold in the donors' runs too
                self._means[mean].check(donors, displaced=[], continues=continues)
        _ = self.fingerprints

    @cached_property
    def _means(self) -> dict[Mean, Means]:
        uses: dict[Mean, list[Use]] = {}
        for use in self.patching.uses:
            if isinstance(use.source, Mean):
                uses.setdefault(use.source, []).append(use)
        return {
            mean: Means(
                mean,
                reference=self.patching.reference(mean.over),
                wheres=[*dict.fromkeys(where for use in own for where in use.wheres)],
                taps=sorted({tap for use in own for tap in use.taps}),
                by_unit=own[0].by_unit,
            )
            for mean, own in uses.items()
        }

    @cached_property
    def fingerprints(self) -> list[tuple[PatchValue | Basis, Tensor]]:
        """Each tensor, function and basis, with numbers that change if it does. Getting those checks it."""
        found: dict[object, tuple[PatchValue | Basis, Tensor]] = {}
        for use in self.patching.uses:
            for tap in use.taps:
                place, combiner = self.engine.sites.places[tap], use.value.combiner
                form = use.by_unit, use.source is Live.NOTHING, place.units, place.features
                if combiner is not None and (id(combiner), form) not in found:
                    found[id(combiner), form] = combiner, self._try_combiner(use, tap)
                if isinstance(use.source, UsersTensor) and (use.source, form) not in found:
                    found[use.source, form] = use.source.array, self._rows(use.source, use, tap)
        return list(found.values())

    def _try_combiner(self, use: Use, tap: Tap) -> Tensor:
        if use.value.basis is not None:
            return try_basis(self.engine, use.value.basis, tap, by_unit=use.by_unit)
        has_other = use.source is not Live.NOTHING
        return try_function(self.engine, use.value.function, tap, by_unit=use.by_unit, has_other=has_other)

    def _rows(self, tensor: UsersTensor, use: Use, tap: Tap) -> Tensor:
        place = self.engine.sites.places[tap]
        return tensor_rows(tensor.array, tap, place, by_unit=use.by_unit, examples=self.task_size)

    def tables(self, engine: Engine, ranks: Ranks) -> Tables:
        """Means are taken on `engine`, without the given patches."""
        tables = Tables()
        for use in self.patching.uses:
            if isinstance(use.source, UsersTensor):
                for tap in use.taps:
                    rows = self._rows(use.source, use, tap).to(engine.device)
                    tables.by_origin[use.source] = table = tensor_table(use.source.array, len(rows))
                    tables.store[table.source, tap] = rows
        for mean, means in self._means.items():
            tables.by_origin[mean] = table = means.table
            sums = partial(means.sums, replace(engine, given=None), ranks.share(means.reference))
            for tap, rows in means.of(ranks.together(sums)).items():
                tables.store[table.source, tap] = rows.to(engine.device)
        return tables
