"""The loss of distributed alignment search (Geiger et al.) and its gradient, for all cells in one pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from patchkit.methods.exact import Exact, PatchedSequences
from patchkit.methods.gradients import BACKWARD_SHARE
from patchkit.metrics import Metric
from patchkit.planning.answers import ANSWER, UNREAD, Answers
from patchkit.planning.batches import Batch
from patchkit.planning.ragged import Index, PerRun, Ragged, groups
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import download, take, upload, wide
from patchkit.runtime.edits import Edit
from patchkit.runtime.engine import Engine
from patchkit.runtime.forward import Outputs
from patchkit.runtime.method import Estimates, Evidence
from patchkit.runtime.readouts import Reader, Scores
from patchkit.sites import BlockPart
from patchkit.values import Combination, Components, Patched, as_rows

Bases = Float[Tensor, "cell rank width"]

_LEAST_AUDITED_GRADIENT = 1e-3  # that an error is a share of


@dataclass(frozen=True, eq=False)
class _SwapSpans(Combination):
    """Each token swaps the span of its own cell's basis."""

    bases: Bases

    def __call__(self, current: Patched, other: Patched | None, components: Components | None) -> Patched:
        ours, theirs = as_rows(wide(current), other)
        assert theirs is not None and components is not None
        own = self.bases.to(ours).index_select(0, components)
        along = einsum(own, theirs - ours, "token rank width, token width -> token rank")
        return (ours + einsum(own, along, "token rank width, token rank -> token width")).view_as(current)


class Runs(NamedTuple):
    """Patched runs."""

    sample: PerRun
    cell: PerRun
    start: PerRun

    def chosen(self, runs: Index) -> "Runs":
        return Runs(*(column[runs] for column in self))


class Aims(NamedTuple):
    """The outputs that swapping the whole activation gives, for each sample of a chunk and each trained cell."""

    outputs: Outputs
    reads: Ragged  # of each such run, by sample and then by cell


@dataclass(frozen=True)
class Das(Exact):
    """Its cells are patches of the whole activation, of which it swaps the span of `bases` alone."""

    is_estimate: ClassVar[bool] = True
    only_writes_cells: ClassVar[bool] = False

    trained: Index  # the cells that take part, ascending
    bases: Bases  # orthonormal, one for each of those

    def needs(self, engine: Engine, cells: Index) -> Needs:
        return super().needs(engine, self.trained)

    def runs(self, chunk: Chunk, samples: Index) -> Runs:
        """Each of these samples in each trained cell."""
        starts = chunk.remembered("starts", lambda: self._starts(chunk, self.trained))
        return Runs(samples.repeat(len(self.trained)), np.tile(self.trained, len(samples)), starts[samples].ravel())

    def aims(self, chunk: Chunk) -> Aims:
        runs = self.runs(chunk, np.arange(len(chunk.samples)))
        return Aims(*Exact(self.cells, self.direction).patch(chunk, *runs))

    def gradient(
        self, chunk: Chunk, samples: Index, weights: Float[np.ndarray, " sample"], aims: Aims | None
    ) -> tuple[Float[Tensor, " cell"], Bases]:
        """Each trained cell's loss, summed over these samples, and its gradient. Without `aims`, that of the answer."""
        runs = self.runs(chunk, samples)
        weight = weights.repeat(len(self.trained)).astype(np.float32)
        loss = self.bases.new_zeros(len(self.trained))
        gradient = torch.zeros_like(self.bases)
        for piece in self._pieces(chunk, runs):
            own_loss, own_gradient = self._piece_gradient(chunk, runs.chosen(piece), weight[piece], aims)
            loss += own_loss.to(loss)
            gradient += own_gradient
        return loss, gradient

    def replay(self, chunk: Chunk, metrics: Mapping[str, Metric], sample: PerRun, cell: PerRun) -> list[Evidence]:
        """For the audit, the gradient of the answer. That of a whole swap without effect is nothing but rounding."""
        gradients = [self.gradient(chunk, sample[[run]], np.ones(1), None)[1].flatten(1) for run in range(len(sample))]
        peaks = download([gradient.abs().max() for gradient in gradients])
        scales = np.maximum(peaks, _LEAST_AUDITED_GRADIENT)
        return [Estimates(gradient, scale[None]) for gradient, scale in zip(gradients, scales, strict=True)]

    def _pieces(self, chunk: Chunk, runs: Runs) -> Iterator[Index]:
        """As many runs at a time as a backward pass has room for. Those that join late keep little for it."""
        engine = chunk.engine
        tree = chunk.tree
        run, base = chunk.placement.bases.items(runs.sample)
        original = chunk.placement.sequence[base]
        start = np.minimum(runs.start[run], tree.prompt_length[original] - 1)
        sequences = chunk.reruns(original, start, self._entries(engine, runs.cell)[run])
        depth = len(BlockPart) * len(engine.sites.blocks)
        tokens = np.bincount(run, (tree.nodes.counts[original] - sequences.start) * (1 - sequences.entry / depth))
        order = np.argsort(runs.cell, kind="stable")  # so that a piece's runs join at about one depth
        piece = np.cumsum(tokens[order]) // max(engine.budget.tokens // BACKWARD_SHARE, 1)
        return (order[own] for _, own in groups(piece))

    def _piece_gradient(
        self, chunk: Chunk, runs: Runs, weight: Float[np.ndarray, " run"], aims: Aims | None
    ) -> tuple[Float[Tensor, " cell"], Bases]:
        bases = self.bases.detach().requires_grad_()
        with torch.enable_grad():
            outputs, reads = replace(self, bases=bases).patch(chunk, *runs)
        column = np.searchsorted(self.trained, runs.cell)
        if aims is not None:
            _, rows = aims.reads.items(runs.sample * len(self.trained) + column)
            aims = Aims(take(aims.outputs, rows), reads)
        losses, at_outputs = _losses(chunk, runs.sample, wide(outputs.detach()), aims)

        device = at_outputs.device
        loss = losses.new_zeros(len(bases)).index_add_(0, upload(column, device), losses * upload(weight, device))
        if not outputs.requires_grad:  # no token was written, or a given patch overwrote them all
            return loss, torch.zeros_like(bases)
        # Each cell's gradient goes back at a size of one, or a small one would vanish in float16.
        at_outputs *= upload(weight[reads.owner], device)[:, None]
        read_column = upload(column[reads.owner], device)
        size = torch.full_like(loss, torch.finfo(loss.dtype).tiny)
        size.scatter_reduce_(0, read_column, at_outputs.abs().amax(1), "amax")
        outer = (at_outputs / size[read_column, None]).to(outputs.dtype)
        with chunk.engine.arithmetic.switched_on():
            (gradient,) = torch.autograd.grad(outputs, bases, outer, materialize_grads=True)
        return loss, gradient * size.to(gradient)[:, None, None]

    def _edits(self, chunk: Chunk, patched: PatchedSequences, batch: Batch) -> Sequence[Edit]:
        number = batch.sequences.number
        column = np.searchsorted(self.trained, patched.cell[number])[batch.tokens.owner]
        writes = chunk.placement.cell_edits(batch, chunk.stored, patched.base[number], patched.cell[number])
        return [replace(own, combination=_SwapSpans(self.bases), components=column[own.tokens]) for own in writes]


def _losses(chunk: Chunk, samples: Index, outputs: Outputs, aims: Aims | None) -> tuple[Float[Tensor, " run"], Outputs]:
    """Of one run for each of `samples`, and their gradients by the outputs. Logits are made a few runs at a time."""
    reader = chunk.remembered("reader", lambda: Reader(chunk))
    example = chunk.clean_run[samples]
    reads = Ragged(chunk.answers.reads[example])
    losses = outputs.new_zeros(len(samples))
    gradient = torch.zeros_like(outputs)
    for tile in reader.tiles(example, whole_vocabulary=True):
        rows = upload(reads.items(tile)[1], outputs.device)
        scores = Scores(reader, example[tile], outputs[rows].requires_grad_())
        loss, gradient[rows] = _cross_entropy(scores) if aims is None else _divergence(scores, aims.outputs[rows])
        losses[upload(tile, outputs.device)] = loss.to(losses)
    return losses, gradient


def _cross_entropy(scores: Scores) -> tuple[Float[Tensor, " run"], Outputs]:
    with torch.enable_grad():
        loss = -scores.logprobs[:, 0]
        return loss.detach(), torch.autograd.grad(loss.sum(), scores.outputs)[0]


def _divergence(scores: Scores, aimed_outputs: Outputs) -> tuple[Float[Tensor, " run"], Outputs]:
    """KL(aimed ‖ patched), summed along the answer. Autograd would make a dozen copies of the logits for it."""
    with torch.enable_grad():
        logits = scores.logits
    patched = logits.log_softmax(-1)
    aimed = scores.reader.chunk.engine.logits(aimed_outputs).log_softmax(-1)
    aimed_probability = aimed.exp()
    # A token that the model masks gives NaN here. Any other NaN shows in the gradient.
    by_read = aimed.sub_(patched).mul_(aimed_probability).nansum(-1)
    (gradient,) = torch.autograd.grad(logits, scores.outputs, patched.exp_().sub_(aimed_probability))

    shares = upload(_answer_shares(scores.reader.answers, scores.example, scores.reads), gradient.device)
    loss = gradient.new_zeros(len(scores.example))
    loss.index_add_(0, upload(scores.reads.owner, gradient.device), by_read.to(gradient) * shares)
    return loss, gradient * shares[:, None]


def _answer_shares(answers: Answers, example: PerRun, reads: Ragged) -> Float[np.ndarray, " read"]:
    """The share of a run's alternative answers that are scored at each read."""
    is_answer = answers.side[example] == ANSWER
    read = answers.read[example]
    run, option, step = np.nonzero(is_answer[..., None] & (read != UNREAD))
    shares = np.bincount(reads.starts[run] + read[run, option, step], 1 / is_answer.sum(1)[run], reads.total)
    return shares.astype(np.float32)
