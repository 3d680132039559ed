"""Reading each example's activations in the cells where directions are sought."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from patchkit.errors import PatchkitError, UnfitError
from patchkit.planning.where import Where
from patchkit.runtime.cases import Case, Sample, Text, counterfactual_pairs
from patchkit.runtime.cells import as_where
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import on_host, take, wide
from patchkit.runtime.engine import PLAIN
from patchkit.runtime.runner import Runner
from patchkit.subspaces.places import Places
from patchkit.tasks.encoding import Encoded

InCells = Float[np.ndarray, "row cell width"]

_NO_PARTNER = -1


class Readings(NamedTuple):
    """A row for each example."""

    clean: InCells
    gaps: InCells | None  # clean minus corrupted, averaged over draws


def read_cells(runner: Runner, places: Places, examples: Sequence[Encoded], *, with_gaps: bool) -> Readings:
    shape = len(examples), len(places.cells), places.width
    readings = Readings(np.empty(shape, np.float32), np.empty(shape, np.float32) if with_gaps else None)
    row_of = {example.index: row for row, example in enumerate(examples)}

    def fill(chunk: Chunk) -> list[int]:
        rows = [row_of[case.example.index] for case in chunk.cases]
        for table, values in zip(readings, _of_chunk(chunk, places), strict=True):
            if table is not None and values is not None:
                _check_finite(chunk, values, places.site)
                table[rows] = values
        return rows

    cases = [Case.of_prompt(example) for example in examples]
    if with_gaps:
        cases = [*map(runner.corrupted, cases)]
    with runner.progress("Reading", len(cases)) as advance:
        runner.read(cases, Needs(places.taps, reads_logits=False), fill, advance)
    return readings


def _of_chunk(chunk: Chunk, places: Places) -> Readings:
    wheres = [*map(as_where, places.positions)]
    examples = [case.example for case in chunk.cases]
    own = np.array([[Text(example).positions(where)[0] for where in wheres] for example in examples])
    clean = _stored(chunk, places, np.arange(len(examples))[:, None], own)
    if not chunk.samples:
        return Readings(clean, None)

    samples = zip(chunk.clean_run, chunk.samples, strict=True)
    partner = np.array([[_partner(examples[row], sample, where) for where in wheres] for row, sample in samples])
    # A token with no partner is not patched, so it is set against itself.
    has_partner = partner != _NO_PARTNER
    run = np.where(has_partner, chunk.corrupted_run[:, None], chunk.clean_run[:, None])
    position = np.where(has_partner, partner, own[chunk.clean_run])
    gaps = clean[chunk.clean_run] - _stored(chunk, places, run, position)
    gaps *= np.array([sample.weight for sample in chunk.samples])[:, None, None]
    return Readings(clean, chunk.runs.samples_of.reduce(np.add, gaps))


def _partner(example: Encoded, sample: Sample, where: Where) -> int:
    """The position of the corrupted run that corresponds to `where`."""
    if sample.lines_up:
        return Text(example).positions(where)[0]
    return max((other for _, other in counterfactual_pairs(example, where)), default=_NO_PARTNER)


def _stored(
    chunk: Chunk, places: Places, run: Int[np.ndarray, "row #position"], position: Int[np.ndarray, "row position"]
) -> InCells:
    rows = chunk.stored.row[chunk.tree.node(chunk.tree.sequences.starts[run], position)]
    by_layer = [on_host(wide(take(chunk.table(tap), rows)).flatten(2)) for tap in places.taps]
    return np.concatenate(by_layer, axis=1)


def _check_finite(chunk: Chunk, values: InCells, site: str) -> None:
    is_finite = np.isfinite(values).all((1, 2))
    if is_finite.all():
        return
    if chunk.engine.tier is not PLAIN:  # where one run's NaN may spread to others
        raise UnfitError("It gives NaN.")
    raise PatchkitError(
        f"{chunk.cases[is_finite.argmin()].example.name}: the model gives NaN or infinity at {site}, in "
        f"{chunk.engine.arithmetic.name}. Load it in float32 or bfloat16, or weaken the corruption."
    )
