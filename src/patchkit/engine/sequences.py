"""The token sequences of a chunk of examples, as a tree in which shared tokens stand once."""

from collections.abc import Sequence

import numpy as np

from patchkit.engine.arrays import Index, expand
from patchkit.engine.inputs import Inputs
from patchkit.engine.runner import Runner
from patchkit.tasks.encoding import Encoded, Ids


class Sequences:
    """Who shares which tokens with whom.

    A run is an example's clean input (runs 0 to examples − 1) or one of its corrupted inputs, a "sample".
    A run has one sequence per branch of the answers: the prompt, then that continuation. A sequence takes
    its tokens before `start` from a parent. Every distinct token has a slot; slot 0 is padding.
    """

    def __init__(self, runner: Runner, chunk: Sequence[Inputs]) -> None:
        self.examples = [inputs.example for inputs in chunk]
        self.samples = [variant for inputs in chunk for variant in inputs.variants]
        self.sample_example = expand(np.array([len(inputs.variants) for inputs in chunk]))[0]
        self.sample_run = len(chunk) + np.arange(len(self.samples))
        self.run_example = np.concatenate([np.arange(len(chunk)), self.sample_example])
        self.branches = np.array([len(example.branches) for example in self.examples])[self.run_example]
        self.trunk = np.cumsum(self.branches) - self.branches  # each run's first sequence
        self.run, self.branch = expand(self.branches)
        self.example = self.run_example[self.run]
        self.last = np.array([len(example.tokens) - 1 for example in self.examples])
        self.width = max(example.length for example in self.examples)

        count = len(self.run)
        self.start, self.stop, self.fork, self.depth = np.zeros((4, count), dtype=int)
        self.slots = np.zeros((count, self.width), dtype=int)
        self.context = np.full((count, self.width), -1)  # which of the example's contexts is read here
        self.slot_count = 1
        shared = self._shared_opening(runner)
        for sequence in range(count):
            self._place(runner, sequence, shared)

    def _shared_opening(self, runner: Runner) -> int:
        """Tokens that all prompts begin with, such as a system prompt, if sharing them is worth a pass."""
        shared = min(_in_common([example.tokens for example in self.examples]), self.last.min())
        saving = shared * (len(self.examples) - 1)
        return int(shared) if runner.shortcuts.forks and saving > 4 * runner.budget.pass_cost else 0

    def _place(self, runner: Runner, sequence: int, shared: int) -> None:
        run, branch = self.run[sequence], self.branch[sequence]
        example: Encoded = self.examples[self.example[sequence]]
        prompt, continuation = len(example.tokens), example.branches[branch]
        self.fork[sequence] = prompt + _in_common([continuation, example.branches[0]])
        stop = self.stop[sequence] = prompt + len(continuation)
        if branch and runner.shortcuts.forks:
            parent, start = self.trunk[run], self.fork[sequence]
        elif run >= len(self.examples) and runner.shortcuts.tokens:
            parent = self.trunk[self.example[sequence]] + branch
            start = self.samples[run - len(self.examples)].first_change
        else:
            parent, start = 0, shared if sequence else 0
        self.start[sequence], self.depth[sequence] = start, self.depth[parent] + 1 if start else 0
        self.slots[sequence, :start] = self.slots[parent, :start]
        self.slots[sequence, start:stop] = self.slot_count + np.arange(stop - start)
        self.slot_count += int(stop - start)
        for context, (owner, size) in enumerate(example.contexts):
            if owner == branch:
                self.context[sequence, prompt - 1 + size] = context

    def of_runs(self, runs: Index, *, skip_trunk: bool = False) -> tuple[Index, Index]:
        """Every sequence of `runs`: which of them it belongs to, and its branch."""
        owner, branch = expand(self.branches[runs] - skip_trunk)
        return owner, branch + skip_trunk

    def reads(self, sequences: Index, positions: slice) -> tuple[Index, Index, Index]:
        """Where a pass is read: flat [row, position] indices, and the row and context of each."""
        contexts = self.context[sequences, positions]
        flat = np.flatnonzero(contexts >= 0)
        return flat, flat // contexts.shape[1], contexts.ravel()[flat]


def _in_common(sequences: Sequence[Ids]) -> int:
    """How many tokens all of them begin with."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((index for index, tokens in columns if len(set(tokens)) > 1), min(map(len, sequences)))
