"""Listing the unpatched runs of some examples: the clean ones, then the corrupted ones and the donors'."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchkit.ablations import ResampleAblation
from patchkit.planning.cells import Cells
from patchkit.planning.ragged import NEVER, Ids, Index, Ragged, common_prefix
from patchkit.runtime import positions
from patchkit.runtime.cases import Case, Sample
from patchkit.tasks.encoding import Encoded


@dataclass(frozen=True)
class Runs:
    samples: list[Sample]
    samples_of: Ragged  # each case
    corrupted: Index  # each sample's corrupted run; its clean one if it has none
    donors: list[dict[ResampleAblation, int]]  # each sample's other runs
    example: Index  # of each run, as are the rest
    prompts: list[Ids]
    texts: list[Encoded]  # whose prompt or counterfactual that is
    is_displaced: list[bool]  # it has the counterfactual's positions, and those are not the prompt's
    shareable: Index  # how many first tokens it may take from another run that has them


def list_runs(cases: Sequence[Case], given: Cells | None) -> Runs:
    """Two runs share a prefix only up to where their inputs or their `given` patches may differ."""

    def first_given(text: Encoded, is_displaced: bool = False) -> int:
        if given is None:
            return NEVER
        find = positions.in_counterfactual if is_displaced else positions.in_prompt
        return min((position for where in given.wheres for position in find(text, where)), default=NEVER)

    rows = [
        (number, case.example.tokens, case.example, False, first_given(case.example))
        for number, case in enumerate(cases)
    ]
    corrupted, donors = [], []
    for number, case in enumerate(cases):
        example, clean_given = case.example, rows[number][-1]
        for sample in case.samples:
            corrupted.append(number if sample.tokens is None else len(rows))
            if sample.tokens is not None:
                patched = min(clean_given, first_given(example, True)) if sample.is_displaced else NEVER
                rows.append((number, sample.tokens, example, sample.is_displaced, min(sample.changed[0], patched)))
            donors.append({ablation: len(rows) + index for index, ablation in enumerate(sample.donors)})
            for donor in sample.donors.values():
                alike = min(common_prefix(example.tokens, donor.tokens), len(donor.tokens) - 1, len(example.tokens) - 1)
                rows.append((number, donor.tokens, donor, False, min(alike, clean_given, first_given(donor))))
    run_example, prompts, texts, is_displaced, shareable = map(list, zip(*rows, strict=True))
    return Runs(
        samples=[sample for case in cases for sample in case.samples],
        samples_of=Ragged(np.array([len(case.samples) for case in cases])),
        corrupted=np.array(corrupted, dtype=int),
        donors=donors,
        example=np.array(run_example),
        prompts=prompts,
        texts=texts,
        is_displaced=is_displaced,
        shareable=np.array(shareable),
    )
