"""How a circuit was chosen, in a form that a file can hold."""

from dataclasses import dataclass

from patchkit.display import quantified
from patchkit.facts import CorruptionSettings

METHODS = {
    "exact": "measured by exact patching",
    "attribution": "estimated by attribution patching",
    "integrated": "estimated by integrated gradients",
}


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The sweep that chose a circuit, and how.

    Attributes:
        size: How many cells were taken, before any were pruned.
        total: How many cells were swept.
        signed: Whether the most positive effects were taken, and not the largest by size.
        method: `"exact"`, `"attribution"` or `"integrated"`.
        verified: How many estimates were replaced by exact patching.
        metric: In words.
        corruption: In words.
        corruption_settings: What makes the corruption again, unless it holds a function or a task.
        examples: The number of examples.
        removed: How many members were taken out afterwards, with `without`.
    """

    size: int
    total: int
    signed: bool
    method: str
    verified: int
    metric: str
    corruption: str
    corruption_settings: CorruptionSettings | None
    examples: int
    removed: int = 0

    def in_words(self, *, of_edges: bool) -> str:
        """Ends the sentence "We selected ..."."""
        ranking = "most positive" if self.signed else "largest absolute"
        words = (
            f"the {self.size:,} of {self.total:,} {'edges' if of_edges else 'components'} with the {ranking} effects "
            f"on {self.metric} under {self.corruption}, as {METHODS[self.method]} on "
            f"{quantified(self.examples, 'example')}"
        )
        if self.verified:
            words += f" (with {self.verified:,} estimates replaced by exact patching)"
        if of_edges:
            words += ", less those on no path from the input to the logits"
        return f"{words}, and then removed {self.removed:,} more" if self.removed else words
