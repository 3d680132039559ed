"""The ways to run a model, from the fastest to the one that is right by definition."""

from dataclasses import dataclass

from patchkit.planning.answers import Forks


@dataclass(frozen=True)
class Tier:
    name: str
    batch: bool = False  # many sequences share a pass
    padding: bool = False  # whatever their lengths
    layers: bool = False  # a cell starts at its layer, and does not run if it changes nothing
    tokens: bool = False  # a cell starts at its position, in one stream, on stored keys

    @property
    def forks(self) -> Forks:
        return Forks.TREE if self.tokens else Forks.LEAVES if self.padding else Forks.APART


STREAM = Tier("stream", batch=True, padding=True, layers=True, tokens=True)
ROWS = Tier("rows", batch=True, padding=True, layers=True)
BATCHES = Tier("batches", batch=True)
PLAIN = Tier("plain")
TIERS = STREAM, ROWS, BATCHES, PLAIN

PADDED = Tier("padded", batch=True, padding=True)  # the audit's reference, on a model without hooks


class UnfitError(Exception):
    """The tier does not give this model's numbers, so the work is done again on the next one."""
