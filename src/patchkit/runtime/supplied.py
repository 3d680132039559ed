"""The table of a user's tensor or labelled array, and which of its rows each token takes."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from patchkit.errors import PatchkitError
from patchkit.models.sites import Activation
from patchkit.naming import describe_value
from patchkit.planning.ragged import PerTarget, Ragged
from patchkit.planning.where import Targets, Where
from patchkit.runtime.cases import Text
from patchkit.runtime.device import wide
from patchkit.runtime.edits import StoreKey
from patchkit.runtime.patching import Use
from patchkit.runtime.placement import PatchedRuns
from patchkit.runtime.runner import Runner
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded
from patchkit.values import UsersTensor
from patchkit.vectors import Labels, Supplied, Vectors, vectors_at

RowsAt = Callable[[Encoded, Text, Where], Sequence[int]]  # for an example, one for each of a text's `served_tokens`

_LAST = Where(("last",))


def served_tokens(text: Text, where: Where) -> tuple[Where, Sequence[int]]:
    """The prompt tokens that need a stored row. A patch of the continuation alone takes that of the last."""
    positions = text.positions(where)
    return (where, positions) if positions else (_LAST, text.positions(_LAST))


def rows_by_token(
    runs: PatchedRuns, wheres: Sequence[Where], uses: Sequence[Use], rows_at: RowsAt, targets: Targets
) -> PerTarget:
    """Tokens past the end of a list of rows repeat its last, as the whole continuation does."""
    is_given = runs.partners is None
    used = {where for use in uses if use.is_given == is_given for where in use.wheres}
    lists, rows = Ragged.flatten(
        [
            rows_at(example, text, where) if where in used else [0]
            for example, text in zip(runs.examples, runs.texts, strict=True)
            for where in wheres
        ]
    )
    base, where = np.divmod(targets.of.owner, len(wheres))
    pair = runs.tree.sequences.items(runs.run)[0][base] * len(wheres) + where
    return rows[lists.starts[pair] + np.minimum(targets.of.rank, lists.counts[pair] - 1)]


def supplied_vectors(supplied: Supplied, tap: Tap, runner: Runner, *, by_unit: bool) -> Vectors:
    rows, labels = vectors_at(supplied, tap, runner.engine.sites, examples=len(runner.task), by_unit=by_unit)
    return Vectors(wide(rows if rows.is_floating_point() else rows.float()).detach(), labels)


class TensorTable:
    """One row, or one for each example, or for each position, or for both."""

    def __init__(self, source: UsersTensor, uses: Sequence[Use], runner: Runner) -> None:
        self._name = f"the value {describe_value(source.array)}"
        self._uses = uses
        self._vectors = {
            tap: supplied_vectors(source.array, tap, runner, by_unit=use.by_unit) for use in uses for tap in use.taps
        }
        labelled = [own for own in self._vectors.values() if own.labels != Labels()] or [*self._vectors.values()]
        rows, self._labels = labelled[0]
        self.key = StoreKey(source, len(rows))
        if any(own.labels != self._labels for own in labelled):
            raise PatchkitError(f"The layers of {self._name} differ in their examples or positions. Give all the same.")

        count = len(self._labels.positions or [0])  # how many rows an example has
        self._first_row = {index: number * count for number, index in enumerate(self._labels.examples or ())}
        self._check_order(runner.patching.examples)
        for use in uses:
            for text in runner.patching.patched_texts(use):
                # The filter may yet drop an example that the array lacks.
                if text.example.index in self._first_row or not runner.task.only_correct:
                    for where in use.wheres:
                        self._rows_at(text.example, text, where)

    def _check_order(self, examples: Sequence[Encoded]) -> None:
        """A part of a task counts its examples anew."""
        prompt_of = dict(zip(self._labels.examples or (), self._labels.prompts or (), strict=False))
        if not {example.prompt for example in examples} <= set(prompt_of.values()):
            return
        for example in examples:
            if prompt_of.get(example.index, example.prompt) != example.prompt:
                raise PatchkitError(
                    f"{example.name}: {self._name} has this task's prompts under other labels, and example "
                    f"{example.index} is {prompt_of[example.index]!r} there. Read the activations of this very task; "
                    'or, to match by label all the same, use array.drop_vars("prompt").'
                )

    def _first_row_of(self, example: Encoded) -> int:
        if self._labels.examples is None:
            return 0
        if example.index not in self._first_row:
            raise PatchkitError(
                f"{example.name}: {self._name} has no example {example.index}. Read the activations of this very task, "
                'or give one vector for all, with .mean("example") or .sel(example=...).'
            )
        return self._first_row[example.index]

    def _rows_at(self, example: Encoded, text: Text, where: Where) -> list[int]:
        first = self._first_row_of(example)
        if self._labels.positions is None:
            return [first]
        where, tokens = served_tokens(text, where)
        entries = {at: row for row, at in enumerate(self._labels.positions, first) if not self._labels.is_padding[row]}
        length = text.positions(_LAST)[0] + 1
        row_of: dict[object, int] = {}
        if self._labels.names_positions:
            named = [at for at in entries if at in where.named]
            for at in named if len(named) == len(where.named) else entries:  # two labels may be one token here
                row_of |= dict.fromkeys(text.positions(Where((at,))), entries[at])
        else:
            read = self._tokens_read(text, len(entries))
            row_of = {token: entries[count] for count, token in enumerate(read) if count in entries}
            if not row_of.keys() >= set(tokens) and len(entries) == len(tokens):
                return list(entries.values())
        if not row_of.keys() >= set(tokens):
            has = f"the positions {list(entries)}" if self._labels.names_positions else f"{len(entries)} positions"
            raise PatchkitError(
                f"{example.name}: {self._name} has {has}, and the patch at {where} covers {len(tokens)} of the "
                f"{length} tokens. Read the activations with the patch's at=, or give one vector for all its tokens "
                "with .sel(position=...)."
            )
        return [row_of[token] for token in tokens]

    def _tokens_read(self, text: Text, entries: int) -> Sequence[int]:
        """Those of this text that the entries count along, if they can be of such a text."""
        try:
            tokens = text.positions(Where(self._labels.stretch or ("all",)))
        except PatchkitError:  # they are of another task, whose spans this one lacks
            return []
        is_of_any_length = self._labels.stretch is not None and self._labels.examples is None
        return tokens if is_of_any_length or len(tokens) == entries else []

    def of_example(self, example: Encoded) -> Hashable:
        if self._labels.examples is None:
            return None
        rows = slice(self._first_row_of(example), self._first_row_of(example) + len(self._labels.positions or [0]))
        return tuple(
            hash(own.rows.expand(self.key.size, -1, -1)[rows].cpu().numpy().tobytes()) for own in self._vectors.values()
        )

    def rows(
        self, runs: PatchedRuns, wheres: Sequence[Where], run: PerTarget, where: PerTarget, targets: Targets
    ) -> PerTarget:
        if self._labels.positions is None:
            return np.array([*map(self._first_row_of, runs.examples)])[run]
        return rows_by_token(runs, wheres, self._uses, self._rows_at, targets)

    def fill(self, runner: Runner) -> dict[Tap, Activation]:
        return {tap: own.rows.expand(self.key.size, -1, -1) for tap, own in self._vectors.items()}
