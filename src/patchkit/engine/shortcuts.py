"""The work that the fast engine leaves out. With none of these, the engine is the plain one."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Shortcuts:
    batch: bool = False  # many rows in a pass
    padding: bool = False  # sequences of different lengths share passes and keys
    unchanged: bool = False  # a cell that restores what is already there is not run
    layers: bool = False  # a cell starts at its layer
    first_block: bool = False  # or after it, if it only changes what the MLP adds
    tokens: bool = False  # a cell starts at its position, on stored keys and values
    last_mlp: bool = False  # the last MLP runs only where the answer is read
    unembedding: bool = False  # only the rows that a metric reads

    @property
    def names(self) -> list[str]:
        return [name for name, used in asdict(self).items() if used]

    @property
    def forks(self) -> bool:
        """Whether a sequence may take keys from one of another length."""
        return self.tokens and self.padding


NEEDS = {"padding": "batch", "first_block": "layers", "tokens": "unchanged"}
