"""Refusing gradients at a stream of zeros. A norm divides by the stream's size, so they grow there with every layer."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.ablations import ZeroAblation
from patchkit.errors import PatchkitError
from patchkit.methods.wiring import PROJECTIONS
from patchkit.models.sites import Activation
from patchkit.planning.batches import Batch
from patchkit.planning.tree import PADDING
from patchkit.runtime.chunk import Chunk
from patchkit.runtime.device import download, upload, wide
from patchkit.runtime.edits import Edit, Transform
from patchkit.sites import Tap

_SMALLEST_STREAM = 0.02  # as a share of the median token embedding
_CAUSE = "where the model's norms magnify gradients without bound"


def check_not_from_zeros(chunk: Chunk) -> None:
    """For integrated gradients. Position embeddings and biases remain in such a stream, and are too small to help."""
    if any(isinstance(sample.ablation, ZeroAblation) for sample in chunk.samples):
        raise PatchkitError(
            f'Under ZeroAblation, the path of method="integrated" begins at a stream of zeros, {_CAUSE}. Use '
            'method="attribution" with verify=, method="exact", or MeanAblation.'
        )


class StreamSizes:
    """Watches one pass, if its runs have embeddings of the user's own, or lie on the way to an ablation."""

    def __init__(self, chunk: Chunk, batch: Batch, probed: Sequence[Tap], *, interpolates: bool) -> None:
        self.chunk = chunk
        self.batch = batch
        self.sizes: list[Float[Tensor, " token"]] = []
        is_at_risk = any(
            sample.embeddings is not None or (interpolates and sample.ablation) for sample in chunk.samples
        )
        # The streams through whose norms a gradient goes.
        first = min(tap.layer if tap.site in ("resid_pre", *PROJECTIONS) else tap.layer + 1 for tap in probed)
        self.layers = range(first, len(chunk.engine.sites.blocks)) if is_at_risk else range(0)

    def edits(self) -> list[Edit]:
        return [Transform(Tap("resid_pre", layer), self.batch.every_token, self._note) for layer in self.layers]

    def _note(self, stream: Activation) -> Activation:
        self.sizes.append(wide(stream.detach()).flatten(1).norm(dim=1).to(self.chunk.engine.device))
        return stream

    def check(self) -> None:
        if not self.sizes:
            return
        engine = self.chunk.engine
        tree = self.chunk.tree
        batch = self.batch
        embeddings = engine.model.get_input_embeddings().forward(upload(np.unique(tree.token), engine.device))
        (shares,) = download([torch.stack(self.sizes) / wide(embeddings).norm(dim=1).median()])
        layer, token = np.nonzero((shares < _SMALLEST_STREAM) & (batch.node != PADDING))
        if len(token):
            run = tree.sequences.owner[batch.sequences.original[batch.tokens.owner[token[0]]]]
            raise PatchkitError(
                f"{self.chunk.cases[tree.run_example[run]].example.name}: the corruption leaves a stream of nearly "
                f"zeros at position {tree.position[batch.node[token[0]]]} of layer {self.layers[layer[0]]}, {_CAUSE}. "
                'Use a corruption that keeps its size, such as token replacement, or method="exact".'
            )
