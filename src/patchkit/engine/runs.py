"""The clean and corrupted runs of a chunk of examples, and what is stored of them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from patchkit.engine.arrays import Index, beside, groups, take
from patchkit.engine.batches import Batch, pack
from patchkit.engine.inputs import Inputs
from patchkit.engine.plan import Plan
from patchkit.engine.runner import Pass, Runner, Stream, embed
from patchkit.engine.sequences import Sequences
from patchkit.errors import PatchkitError
from patchkit.models.sites import Activation, Tap

KeyName = tuple[int, str]  # a layer, and "keys" or "values"
Keys = Float[Tensor, "row position head feature"]


class Runs(Sequences):
    """Runs every sequence once. Keys and values are kept for all tokens, `taps` where a cell can need them."""

    def __init__(
        self, runner: Runner, chunk: Sequence[Inputs], plan: Plan | None = None, taps: Collection[Tap] = ()
    ) -> None:
        super().__init__(runner, chunk)
        self.runner = runner
        self.masks = self._masks(plan)
        self.earliest = np.array([_earliest(runner, *pair) for pair in zip(chunk, self.masks, strict=True)])
        needed = np.zeros(self.slot_count, dtype=bool)
        needed[self.slots[np.arange(self.width) >= self.earliest[self.example, None]]] = True
        needed[0] = False
        self.kept = (np.cumsum(needed) * needed)[self.slots]  # a token's row among the activations, or 0
        self._kept_count = int(needed.sum()) + 1
        self._embeddings = self._slot_embeddings(chunk)
        self._keys: dict[KeyName, Tensor] = {}
        self.activations: dict[Tap, Float[Tensor, "token unit feature"]] = {}
        self.hidden = Gathered(len(self.run_example), self)
        for _, sequences in groups(self.depth):
            for batch in pack(runner, self.start[sequences], self.stop[sequences]):
                self._run(sequences[batch.rows], batch, taps)

    def _masks(self, plan: Plan | None) -> Bool[np.ndarray, "example where position"]:
        masks = np.zeros((len(self.examples), len(plan.wheres) if plan else 0, self.width), dtype=bool)
        for mask, example, last in zip(masks, self.examples, self.last, strict=True) if plan else ():
            assert plan is not None
            mask[:, : last + 1] = plan.masks(example)
            mask[:, last + 1 :] = mask[:, last, None]  # the continuation counts as the last position
        return masks

    def _slot_embeddings(self, chunk: Sequence[Inputs]) -> Float[Tensor, "slot width"]:
        prompts = [inputs.clean for inputs in chunk] + [sample.embeddings for sample in self.samples]
        branches = [self.examples[e].branches[b] for e, b in zip(self.example, self.branch, strict=True)]
        tokens = torch.tensor([0, *(token for branch in branches for token in branch)])
        padding, *continuations = embed(self.runner.model, tokens).split([1, *map(len, branches)])
        pieces = [padding]
        for run, start, continuation in zip(self.run, self.start, continuations, strict=True):
            pieces += [prompts[run][start:], continuation[max(start - len(prompts[run]), 0) :]]
        return torch.cat(pieces)

    def _run(self, sequences: Index, batch: Batch, taps: Collection[Tap]) -> None:
        kept = self.kept[sequences, batch.positions].ravel()
        slots = self.slots[sequences, batch.positions].ravel()

        def keep_activation(tap: Tap, activation: Activation) -> Activation:
            features = self.width if tap.site == "pattern" else activation.shape[-1]
            _store(self.activations, tap, (self._kept_count, activation.shape[2], features), kept, activation)
            return activation

        def keep_keys(name: KeyName, keys: Keys) -> None:
            _store(self._keys, name, (self.slot_count, *keys.shape[2:]), slots, keys)

        reads, rows, contexts = self.reads(sequences, batch.positions)
        cache = self.cache(sequences, batch, keep=keep_keys)
        edits = {tap: partial(keep_activation, tap) for tap in taps}
        hidden = self.runner.run(Pass(self.embeddings(sequences, batch), reads, edits, cache=cache))
        if cache is not None and len(cache.updated) < len(self.runner.sites.blocks):
            raise PatchkitError("Some layers keep no keys and values, so their tokens cannot be left out.")
        self.hidden.put(self.run[sequences][rows], contexts, hidden)

    def embeddings(self, sequences: Index, batch: Batch) -> Stream:
        return take(self._embeddings, self.slots[sequences, batch.positions])

    def stored(self, tap: Tap, sequences: Index, batch: Batch) -> Activation:
        activation = take(self.activations[tap], self.kept[sequences, batch.positions])
        return activation[..., : batch.stop] if tap.site == "pattern" else activation

    def cache(self, sequences: Index, batch: Batch, *, keep: Any = None, revise: Any = None) -> Any:
        """A cache with the stored keys before the batch's start.

        `keep(name, keys)` is shown the new keys, and `revise(name, keys)` may overwrite the stored ones.
        """
        if not self.runner.shortcuts.tokens:
            return None
        from patchkit.engine.cache import PrefixCache  # imports transformers

        slots = self.slots[sequences, : batch.stop]
        on_device: dict[torch.device, Tensor] = {}

        def extend(name: KeyName, new: Float[Tensor, "row head position feature"]) -> Tensor:
            if keep is not None:
                keep(name, new.transpose(1, 2))
            if not batch.start:
                return new
            pool = self._keys[name]
            if pool.device not in on_device:
                on_device[pool.device] = beside(pool, slots)
            keys = pool.index_select(0, on_device[pool.device][: len(new)].flatten()).unflatten(0, (len(new), -1))
            if revise is not None:
                revise(name, keys)
            keys[:, batch.start :] = new.transpose(1, 2)
            return keys.transpose(1, 2)

        return PrefixCache(batch.start, extend)


class Gathered:
    """The unembedding's inputs, [row, context, width], filled in pass by pass."""

    def __init__(self, rows: int, sequences: Sequences) -> None:
        self._shape = rows, max(len(example.contexts) for example in sequences.examples)
        self.values = torch.empty(0)

    def put(self, rows: Index, contexts: Index, hidden: Tensor | None) -> None:
        assert hidden is not None
        if not self.values.numel():
            self.values = hidden.new_zeros(*self._shape, hidden.shape[-1])
        self.values[beside(hidden, rows), beside(hidden, contexts)] = hidden


def _store(pools: dict[Any, Tensor], name: Any, shape: tuple[int, ...], index: Index, values: Tensor) -> None:
    """Write [row, position, ...] values to their rows of a pool. Row 0 stays zero, for padding to read."""
    if name not in pools:
        ragged = isinstance(name, Tap) and name.site == "pattern"
        pools[name] = values.new_zeros(shape) if ragged else values.new_empty(shape)
        pools[name][0] = 0
    wanted = np.flatnonzero(index)
    values = values.flatten(0, 1)
    values = values if len(wanted) == len(index) else take(values, wanted)
    pools[name][..., : values.shape[-1]].index_copy_(0, beside(values, index[wanted]), values)


def _earliest(runner: Runner, inputs: Inputs, masks: Bool[np.ndarray, "where position"]) -> int:
    """The first position at which any cell of this example can start."""
    if not runner.shortcuts.tokens:
        return 0
    last = len(inputs.example.tokens) - 1
    changed = min((variant.first_change for variant in inputs.variants), default=last)
    patched = np.flatnonzero(masks[:, changed:last].any(0))
    return changed + int(patched[0]) if len(patched) else last


def chunks(
    runner: Runner, examples: Iterable[Inputs], plan: Plan | None, taps: Collection[Tap], most: int
) -> Iterator[list[Inputs]]:
    """Take examples until what is stored of them fills the budget."""
    chunk: list[Inputs] = []
    size = 0
    for inputs in examples:
        size += _footprint(runner, inputs, plan, taps)
        chunk.append(inputs)
        if size >= runner.budget.store or len(chunk) >= most:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _footprint(runner: Runner, inputs: Inputs, plan: Plan | None, taps: Collection[Tap]) -> int:
    """About how many bytes an example's runs take."""
    sites, example = runner.sites, inputs.example
    earliest = _earliest(runner, inputs, plan.masks(example) if plan else np.zeros((0, 0), dtype=bool))
    total = len(example.tokens) + sum(map(len, example.branches))
    starts = [0, *(variant.first_change * runner.shortcuts.tokens for variant in inputs.variants)]
    copies = 1 if runner.shortcuts.forks else len(example.branches)
    key = sites.places.get(Tap("k", 0))
    keys = 2 * len(sites.blocks) * (key.units * key.features if key else sites.width)
    kept = sum(sites.places[tap].units * (sites.places[tap].features or example.length) for tap in taps)
    values = sum((total - start) * keys + (total - max(start, earliest)) * kept for start in starts)
    size = copies * values * inputs.clean.itemsize
    if size > runner.budget.free:
        raise PatchkitError(
            f"{example.name}: its activations need {size / 2**30:.1f} GiB, and {runner.budget.free / 2**30:.1f} "
            "GiB is free. Choose fewer layers=, positions or draws=, or a shorter prompt."
        )
    # Each run also holds its logits, and under attribution a value per cell.
    return size + len(starts) * (4 * len(example.contexts) * sites.vocabulary + 8 * (plan.size if plan else 0))
