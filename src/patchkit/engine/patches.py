"""Writing stored activations into a pass."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from patchkit.engine.arrays import Index, beside, groups, take
from patchkit.engine.batches import Batch
from patchkit.engine.plan import WHOLE, Plan
from patchkit.engine.runs import Runs
from patchkit.models.sites import Activation, Tap


@dataclass(frozen=True)
class Restore:
    """Every element of one tap that a pass restores, by ascending row."""

    pool: Tensor
    row: Index
    position: Index
    unit: Index
    source: Index

    def __call__(self, activation: Activation, first_row: int = 0) -> Activation:
        present = np.arange(*np.searchsorted(self.row, [first_row, first_row + len(activation)]))
        pool = self.pool[..., : activation.shape[-1]]
        for whole, chosen in groups(self.unit[present] == WHOLE):
            columns = [self.row - first_row, self.position, self.unit, self.source]
            row, position, unit, source = beside(activation, np.stack(columns)[:, present[chosen]])
            if whole:
                activation = activation.index_put((row, position), pool.index_select(0, source))
            else:
                activation = activation.index_put((row, position, unit), pool[source, unit])
        return activation


def restores(runs: Runs, plan: Plan, cells: Index, sources: Index, batch: Batch) -> dict[Tap, Restore]:
    """The edits that give each row its cell's members, from that row's source sequence."""
    rows, members = plan.members(cells)
    kept = runs.kept[sources[rows], batch.positions]
    patched = runs.masks[runs.example[sources[rows]], plan.where[members], batch.positions]
    member, position = np.nonzero(patched & (kept > 0))
    columns = np.stack([rows[member], position, plan.unit[members[member]], kept[member, position]])
    return {
        plan.taps[tap]: Restore(runs.activations[plan.taps[tap]], *columns[:, chosen])
        for tap, chosen in groups(plan.tap[members[member]])
    }


def differences(runs: Runs, plan: Plan) -> np.ndarray:
    """[sample, tap, position]: where a sample's activation is not the clean run's."""
    clean, corrupted = runs.kept[runs.trunk[runs.sample_example]], runs.kept[runs.trunk[runs.sample_run]]
    sample, position = np.nonzero((clean != corrupted) & (clean > 0) & (corrupted > 0))
    differs = np.zeros((len(runs.samples), len(plan.taps), runs.width), dtype=bool)
    for index, tap in enumerate(plan.taps):
        pool = runs.activations[tap]
        gap = take(pool, clean[sample, position]) - take(pool, corrupted[sample, position])
        differs[sample, index, position] = (gap.flatten(1).abs_().amax(1) != 0).cpu().numpy()
    # Other branches were not compared, and every continuation counts as the last position.
    last = runs.last[runs.sample_example]
    continued = np.flatnonzero(runs.stop[runs.trunk[runs.sample_run]] > last + 1)
    differs[continued, :, last[continued]] = True
    return differs
