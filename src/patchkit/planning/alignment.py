"""Which tokens of the patched run a patch writes to, and which tokens of the other run it takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from patchkit.planning.ragged import NEVER, Index, Ragged
from patchkit.planning.tree import TokenTree

Positions = Sequence[Sequence[int]]  # of one prompt: for each "where" of the grid, ascending


@dataclass(frozen=True)
class Alignment:
    """A pair is a corrupted strand with its clean twin: one is the base that is patched, the other the source.

    A target is a token of a pair at which a "where" of the grid writes.
    """

    pairs: Ragged  # of each sample
    base: Index  # each pair's strands
    source: Index
    wheres: int
    targets: Ragged  # of each pair and where
    rank: Index  # each target's place in its strands
    first: Int[np.ndarray, "sample where"]  # the first target's place, or NEVER
    first_changed: Int[np.ndarray, "sample where"]  # the same among tokens that the corruption itself changed

    def targets_of(self, pair: Index, where: Index) -> tuple[Index, Index]:
        """Every target of these pairs and wheres: which of them it belongs to, and its place in the strands."""
        which, target = self.targets.items(pair * self.wheres + where)
        return which, self.rank[target]


def align(
    tree: TokenTree, positions: Sequence[Positions], changed_nodes: Index, floor: Index, direction: str
) -> Alignment:
    """Targets before a sample's `floor` are left out. A continuation counts as the prompt's last position."""
    examples, wheres = len(positions), len(positions[0])
    sample_runs = np.arange(examples, len(tree.run_example))
    sample, corrupted = tree.strands.items(sample_runs)
    clean = tree.clean[corrupted]

    chosen, position = Ragged.flatten([where for example in positions for where in example])
    pair_example = tree.run_example[sample_runs][sample]
    pair_where, item = chosen.items((pair_example[:, None] * wheres + np.arange(wheres)).ravel())
    wanted = position[item] >= floor[sample[pair_where // wheres]]
    pair_where, position = pair_where[wanted], position[item[wanted]]

    strand = corrupted[pair_where // wheres]
    is_last = position == tree.prompt_length[strand] - 1
    covered = Ragged(np.where(is_last, tree.nodes.counts[strand] - position, 1))
    rank = position[covered.owner] + covered.rank
    targets = Ragged(np.bincount(pair_where[covered.owner], minlength=len(corrupted) * wheres))

    is_changed = np.zeros(len(tree.token), dtype=bool)
    is_changed[changed_nodes] = True
    changed = is_changed[tree.node(strand[covered.owner], rank)]
    pairs = Ragged(tree.strands.counts[sample_runs])

    def first(ranks: Index) -> Int[np.ndarray, "sample where"]:
        return targets.least(ranks).reshape(len(corrupted), wheres)[pairs.starts]

    base, source = (corrupted, clean) if direction == "denoise" else (clean, corrupted)
    return Alignment(pairs, base, source, wheres, targets, rank, first(rank), first(np.where(changed, rank, NEVER)))
