"""The tokens of a chunk's clean and corrupted runs, as a tree in which shared tokens stand once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from patchkit.planning.answers import UNREAD, Answers
from patchkit.planning.ragged import Ids, Index, PerExample, PerNode, PerRun, PerSequence, Ragged

PADDING = -1  # the node that fills rows; every table of nodes ends with it


@dataclass(frozen=True)
class TokenTree:
    """A run is an example under one input: the clean runs come first, then the corrupted ones and any others.

    A run has one or more sequences, each the prompt and some continuations. A sequence's nodes are its tokens in
    depth-first order. It computes those from `start` on, and the earlier ones are a prefix that another has cached.
    A computed node has a slot in the cache of keys and values, and a cached one shares that. Slot 0 is for padding.
    """

    run_example: PerRun
    sequences: Ragged  # of each run
    reads: Ragged  # of each run
    clean: PerSequence  # the same sequence of its example's clean run
    prompt_length: PerSequence
    start: PerSequence
    nodes: Ragged  # of each sequence
    token: PerNode
    position: PerNode
    descendants: PerNode  # how many
    read: PerNode  # which of its run's reads the node is, or UNREAD
    slot: PerNode

    @cached_property
    def slot_count(self) -> int:
        return int(self.slot.max()) + 1

    @cached_property
    def width(self) -> int:
        """One more than the highest position."""
        return int(self.position.max()) + 1

    def node(self, sequence: Index, rank: Index) -> Index:
        return self.nodes.starts[sequence] + rank

    def nodes_at(self, run: Index, position: Index) -> tuple[Index, Index]:
        """The nodes at these prompt positions, one in each sequence of the run, and which position each is for."""
        which, sequence = self.sequences.items(run)
        return self.node(sequence, position[which]), which


def grow_tree(
    prompts: Sequence[Ids], run_example: PerRun, shareable: PerRun, answers: Answers, *, share: bool
) -> TokenTree:
    """With `share`, a prefix that two runs have is computed once, up to each run's `shareable` tokens."""
    examples = len(answers.reads)
    prompt_tokens, prompt_ids = Ragged.flatten(prompts)
    sequences = Ragged(answers.sequences.counts[run_example])
    sequence_run, branch = answers.sequences.items(run_example)  # a sequence's branch is its part of the answer tree
    last = prompt_tokens.counts[sequence_run] - 1
    nodes = Ragged(last + answers.nodes.counts[branch])

    sequence = nodes.owner
    past_last = nodes.rank - last[sequence]
    in_answers = answers.nodes.starts[branch][sequence] + np.maximum(past_last, 0)
    in_prompts = prompt_tokens.starts[sequence_run][sequence] + np.minimum(nodes.rank, last[sequence])
    token = np.where(past_last > 0, answers.node_token[in_answers], prompt_ids[in_prompts])
    position = np.where(past_last > 0, last[sequence] + answers.node_depth[in_answers], nodes.rank)
    descendants = answers.node_descendants[in_answers] + np.maximum(-past_last, 0)
    read = np.where(past_last >= 0, answers.node_read[in_answers], UNREAD)

    clean = sequences.starts[run_example[sequence_run]] + sequences.rank
    start = np.zeros_like(clean)
    prefix_from = clean.copy()
    if share:  # then each run is one sequence
        prefix_from[1:examples] -= 1  # a clean run takes its prefix from the one before it
        openings = _shared_openings(prompt_tokens, prompt_ids, examples)
        start = shareable.copy()
        start[:examples] = np.minimum.reduce([openings, shareable[:examples], shareable[prefix_from[:examples]]])
        start = np.minimum(start, last)  # the last token is read, and so is a run's own
    return TokenTree(
        run_example=run_example,
        sequences=sequences,
        reads=Ragged(answers.reads[run_example]),
        clean=clean,
        prompt_length=last + 1,
        start=start,
        nodes=nodes,
        token=np.append(token, 0),
        position=np.append(position, 0),
        descendants=np.append(descendants, 0),
        read=np.append(read, UNREAD),
        slot=np.append(_slots(nodes, start, prefix_from), 0),
    )


def _shared_openings(prompts: Ragged, ids: Index, examples: int) -> PerExample:
    """How many tokens each clean prompt begins with that the one before it begins with too."""
    clean = Ragged(prompts.counts[:examples])
    example = clean.owner
    position = clean.rank
    previous = np.maximum(example - 1, 0)
    comparable = (example > 0) & (position < clean.counts[previous])
    same = comparable & (ids[: clean.total] == ids[np.where(comparable, clean.starts[previous] + position, 0)])
    return clean.least(np.where(same, clean.counts[example], position))


def _slots(nodes: Ragged, start: PerSequence, prefix_from: PerSequence) -> PerNode:
    own = nodes.rank >= start[nodes.owner]
    origin = np.where(own, np.arange(nodes.total), nodes.starts[prefix_from][nodes.owner] + nodes.rank)
    while not own[origin].all():  # a prefix may itself begin with a cached one
        origin = origin[origin]
    return np.cumsum(own)[origin]
