"""What must run after a prompt, and be read, to score its answers and foils."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from patchkit.planning.ragged import NEVER, Ids, Index, PerExample, PerNode, Ragged

NEITHER, ANSWER, FOIL = 0, 1, 2  # an option's side
ANY_OTHER = -1  # in place of a token: whichever does not go on into a longer option
UNREAD = -1


class Forks(Enum):
    """How a run holds answers that part ways."""

    TREE = auto()  # one sequence with all of them, in which a token attends to its ancestors
    LEAVES = auto()  # a sequence for each that no other continues
    APART = auto()  # a sequence for each, of exactly its own length


class AnswerTree(NamedTuple):
    """One example's options, as small tables."""

    sequence_sizes: Ids
    nodes: Int[np.ndarray, "node 4"]  # token, depth, descendants, read; a sequence begins with the prompt's last token
    steps: Int[np.ndarray, "step 5"]  # option, step, side, read, token
    barred: Int[np.ndarray, "token 2"]  # read, token: what ANY_OTHER leaves out there
    reads: int
    emitting: int  # how many of the first reads emit the answer; 0 if its alternatives are read at different ones

    @property
    def step_reads(self) -> Index:
        return self.steps[:, 3]


@lru_cache(maxsize=2**14)
def answer_tree(answers: tuple[Ids, ...], foils: tuple[Ids, ...], forks: Forks) -> AnswerTree:
    inside_foils = _continuations(foils)
    inside_answers = _continuations(answers)
    options = [(ANSWER, form) for answer in answers for form in _forms(answer, inside_foils)]
    options += [(FOIL, form) for foil in foils for form in _forms(foil, inside_answers)]

    def context(stem: Ids, size: int) -> tuple[Ids, Ids]:
        """What tells one read from another: the tokens before it, and when run apart also those after it."""
        return (stem if forks is Forks.APART else ()), stem[:size]

    reads: dict[tuple[Ids, Ids], int] = {}
    steps = [
        (number, step, side, reads.setdefault(context(form[:-1], step), len(reads)), token)
        for number, (side, form) in enumerate(options)
        for step, token in enumerate(form)
    ]
    following = _continuations([form for _, form in options])
    barred = [
        (reads[context(form[:-1], len(form) - 1)], token)
        for _, form in options
        if form[-1] == ANY_OTHER
        for token in following[form[:-1]] - {ANY_OTHER}
    ]
    nodes = []
    sizes = []
    unread = dict(reads)
    for stems in _sequences(list(dict.fromkeys(form[:-1] for _, form in options)), forks):
        prefixes = sorted({stem[:size] for stem in stems for size in range(len(stem) + 1)})  # which is depth first
        sizes.append(len(prefixes))
        for index, prefix in enumerate(prefixes):
            descendants = bisect_left(prefixes, (*prefix, NEVER)) - index - 1
            read = unread.pop((context(stems[0], 0)[0], prefix), UNREAD)
            nodes.append((prefix[-1] if prefix else 0, len(prefix), descendants, read))
    deciding = {answer if answer in inside_foils else answer[:-1] for answer in answers}
    emitting = len(min(deciding)) + 1 if len(deciding) == 1 else 0
    return AnswerTree(
        sequence_sizes=tuple(sizes),
        nodes=np.array(nodes),
        steps=np.array(steps),
        barred=np.array(barred, dtype=int).reshape(-1, 2),
        reads=len(reads),
        emitting=emitting,
    )


def finest_reads(answers: tuple[Ids, ...], foils: tuple[Ids, ...], forks: Forks) -> Index:
    """For each read under `Forks.APART`, the read that stands for it under `forks`. That lines up two tiers."""
    apart = answer_tree(answers, foils, Forks.APART)
    found = np.empty(apart.reads, dtype=int)
    found[apart.step_reads] = answer_tree(answers, foils, forks).step_reads
    return found


def _continuations(options: Sequence[Ids]) -> dict[Ids, set[int]]:
    """For each proper prefix of an option, the tokens that follow it."""
    found: dict[Ids, set[int]] = {}
    for option in options:
        for size in range(1, len(option)):
            found.setdefault(option[:size], set()).add(option[size])
    return found


def _forms(option: Ids, longer: dict[Ids, set[int]]) -> list[Ids]:
    """The option, or where the other side continues it ("annoy", "annoys"), each way to leave that side's path."""
    if option not in longer:
        return [option]
    return [(*prefix, ANY_OTHER) for prefix in longer if prefix[: len(option)] == option]


def _sequences(stems: list[Ids], forks: Forks) -> list[list[Ids]]:
    if forks is Forks.TREE:
        return [stems]
    inner = set() if forks is Forks.APART else {stem[:size] for stem in stems for size in range(len(stem))}
    return [[stem] for stem in stems if stem not in inner]


@dataclass(frozen=True)
class Answers:
    """The answer trees of several examples, as flat and padded arrays."""

    sequences: Ragged  # of each example
    nodes: Ragged  # of each sequence
    node_token: PerNode
    node_depth: PerNode
    node_descendants: PerNode
    node_read: PerNode
    side: Int[np.ndarray, "example option"]
    token: Int[np.ndarray, "example option step"]
    read: Int[np.ndarray, "example option step"]  # UNREAD pads
    barred: Ragged  # of each example
    barred_read: Index
    barred_token: Index
    reads: PerExample  # how many
    emitting: PerExample

    @staticmethod
    def of(trees: Sequence[AnswerTree]) -> "Answers":
        sequence_sizes, nodes, steps, barred, reads, emitting = zip(*trees, strict=True)
        sequences, sizes = Ragged.flatten(sequence_sizes)
        example = Ragged(np.array([len(own) for own in steps])).owner
        option, step, step_side, step_read, step_token = np.concatenate(steps).T
        shape = len(trees), option.max() + 1, step.max() + 1
        side = np.full(shape[:2], NEITHER)
        side[example, option] = step_side
        token = np.zeros(shape, dtype=int)
        token[example, option, step] = step_token
        read = np.full(shape, UNREAD)
        read[example, option, step] = step_read
        node_token, node_depth, node_descendants, node_read = np.concatenate(nodes).T
        barred_read, barred_token = np.concatenate(barred).T
        return Answers(
            sequences=sequences,
            nodes=Ragged(sizes),
            node_token=node_token,
            node_depth=node_depth,
            node_descendants=node_descendants,
            node_read=node_read,
            side=side,
            token=token,
            read=read,
            barred=Ragged(np.array([len(own) for own in barred])),
            barred_read=barred_read,
            barred_token=barred_token,
            reads=np.array(reads),
            emitting=np.array(emitting),
        )
