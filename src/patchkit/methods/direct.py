"""Direct logit attribution. With every norm's scale held, the logit difference is linear in what joins the stream.

So each example has one direction in the stream, and a component's share is its output along that. For heads and
neurons, the direction is carried back through their projection, and no unit's output is ever formed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.display import some
from patchkit.errors import PatchkitError
from patchkit.methods.linear_parts import Norm
from patchkit.methods.looked_at import Deciding
from patchkit.models.hooks import shadowed
from patchkit.models.quantization import dequantized_for_now, quantizes_activations
from patchkit.models.sites import Sites
from patchkit.planning.ragged import Index, evenly
from patchkit.runtime.chunk import Chunk, Needs
from patchkit.runtime.device import Indices, download, wide
from patchkit.runtime.engine import Engine
from patchkit.runtime.final_steps import FinalSteps, Streams, is_norm
from patchkit.runtime.scoring import Scorer
from patchkit.sites import Tap

# The sites that write to the stream, each with the output that it is a part of.
WRITERS = {"head": "attn_out", "neuron": "mlp_out", "attn_out": "attn_out", "mlp_out": "mlp_out"}
INPUT = Tap("resid_pre", 0)
_EIGHT_BIT_TOLERANCE = 0.1  # such layers round their inputs, and so are only nearly linear

Rows = Float[Tensor, "example feature"]
PerRow = Float[Tensor, " example"]
InLogits = Float[np.ndarray, " example"]


class Shares(NamedTuple):
    """Of one example's logit difference."""

    cells: Float[np.ndarray, "layer unit"]
    rest: float
    baselines: dict[str, float]


class _Linear(NamedTuple):
    """A function of some rows, as `rows · slope + constant`."""

    slope: Rows
    constant: PerRow
    value: PerRow  # at those rows, from the function itself

    @staticmethod
    def of(function: Callable[[Rows], PerRow], rows: Rows) -> "_Linear":
        """By its gradient, which adapters, quantized and offloaded layers all have."""
        rows = rows.detach().requires_grad_()
        with torch.enable_grad():
            value = function(rows)
            (slope,) = torch.autograd.grad(value.sum(), rows)
        return _Linear(slope, function(torch.zeros_like(rows)), value.detach())


@dataclass(frozen=True)
class DirectAttribution:
    taps: Sequence[Tap]  # of one site
    deciding: Mapping[int, Deciding]  # by an example's index

    def needs(self, steps: FinalSteps) -> Needs:
        sites = steps.engine.sites
        taps = {INPUT, steps.stream, *_outputs(sites), *self.taps}
        cells = sum(sites.places[tap].units for tap in self.taps)
        return Needs(taps, direction=None, last_only=True, values_per_sample=cells)

    def read(self, steps: FinalSteps, chunk: Chunk) -> list[Shares]:
        scorer = Scorer(chunk, {})
        found: list[Shares] = []
        for tile in evenly(np.arange(len(chunk.cases)), steps.tile):
            for example, cells, rest in zip(tile, *self._shares(steps, chunk, tile), strict=True):
                baselines = {name: values[example] for name, values in scorer.baselines.items()}
                found.append(Shares(cells.astype(np.float32), rest, baselines))
        return found

    def _shares(
        self, steps: FinalSteps, chunk: Chunk, examples: Index
    ) -> tuple[Float[np.ndarray, "example layer unit"], InLogits]:
        engine = chunk.engine
        tree = chunk.tree
        lead, answer, foil = zip(*(self.deciding[chunk.cases[own].example.index] for own in examples), strict=True)
        sequence = tree.sequences.starts[examples]  # each of a run's sequences begins with the lead
        rows = chunk.stored.row[tree.node(sequence, tree.prompt_length[sequence] - 1 + [*map(len, lead)])]
        indices = Indices([rows])

        def stored(tap: Tap) -> Rows:
            table = chunk.table(tap)
            return wide(table.index_select(0, indices(rows, table.device))).flatten(1)

        stream = stored(steps.stream)
        final = _final(steps, stream, np.array(answer), np.array(foil))
        direction = final.slope * (engine.sites.residual_scale or 1)

        def along(slope: Rows, tap: Tap) -> PerRow:
            return torch.linalg.vecdot(slope, stored(tap).to(slope.device))

        cells = []
        measured = {Tap(WRITERS[tap.site], tap.layer) for tap in self.taps}
        rest = [final.constant, along(final.slope, INPUT)]
        rest += [along(direction, tap) for tap in _outputs(engine.sites) if tap not in measured]
        for tap in self.taps:
            if tap.site == WRITERS[tap.site]:
                cells.append(along(direction, tap)[:, None])
                continue
            units = stored(tap)
            projection = _projection(engine, tap, units, direction)
            by_unit = (units * projection.slope).unflatten(1, (engine.sites.places[tap].units, -1))
            cells.append(by_unit.sum(2).to(stream.device))
            rest.append(projection.constant)

        terms = torch.stack([term.to(stream.device) for term in rest], dim=1)
        shares, others, expected, size = download([torch.stack(cells, 1), terms, final.value, _size(final, stream)])
        self._check_sums(chunk, examples, shares.sum((1, 2)) + others.sum(1), expected, size)
        return shares, others.sum(1)

    def _check_sums(self, chunk: Chunk, examples: Index, total: InLogits, expected: InLogits, size: InLogits) -> None:
        """This catches whatever else a family or a hook does between a unit and the logits."""
        engine = chunk.engine
        tolerance = _EIGHT_BIT_TOLERANCE if quantizes_activations(engine.model) else engine.arithmetic.tolerance
        is_off = np.abs(total - expected) > tolerance * size  # NaN is refused by the caller
        if not is_off.any():
            return
        row = is_off.argmax()
        site = self.taps[0].site
        if engine.user_code:
            cause = f"A hook may change them on the way; there is code of yours at {some(engine.user_code, 3)}."
        else:
            cause = f"This {engine.sites.family} model does more than project and norm them on the way."
        coarser = f'site="{WRITERS[site]}" or ' if WRITERS[site] != site else ""
        raise PatchkitError(
            f"{chunk.cases[examples[row]].example.name}: what the components write sums to {total[row]:.4g}, and the "
            f'logit difference is {expected[row]:.4g}. {cause} Try {coarser}path_sweep(receivers="logits").'
        )


def _outputs(sites: Sites) -> list[Tap]:
    return [tap for tap in sites.places if tap.site in WRITERS.values()]


def _final(steps: FinalSteps, stream: Streams, answer: Index, foil: Index) -> _Linear:
    """The logit difference, by the last stream."""
    module = steps.first_norm(stream)
    shadows = {}
    if module is not None and (norm := _norm_of(steps.engine, module, stream)):
        shadows[module] = lambda _, rows: norm.held(rows, like=rows.detach())
    with shadowed(shadows), dequantized_for_now(steps.engine.unembedding.head):
        return _Linear.of(partial(steps.differences, answer=answer, foil=foil), stream)


def _size(final: _Linear, stream: Streams) -> PerRow:
    """What rounding is a share of: the logit difference, the terms that cancel in it, and what chance would give."""
    by_chance = final.slope.norm(dim=1) * stream.norm(dim=1) / stream.shape[1] ** 0.5
    return final.value.abs().to(stream.device) + (final.slope * stream).norm(dim=1) + by_chance


def _projection(engine: Engine, tap: Tap, units: Rows, direction: Streams) -> _Linear:
    """What attention or the MLP writes along `direction`, by its heads or neurons."""
    places = engine.sites.places
    last = places[Tap(WRITERS[tap.site], tap.layer)].module
    place = places[tap]

    def project(rows: Rows) -> Rows:
        own = place.own_part(rows.unflatten(1, (place.units, -1))).flatten(1)
        with dequantized_for_now(place.module):
            return _forward(engine, place.module, own)

    norm = None
    if is_norm(last):  # as in Gemma 2 and OLMo 2
        projected = project(units)
        norm = _norm_of(engine, last, projected)

    def written(rows: Rows) -> PerRow:
        output = project(rows) if norm is None else norm.held(project(rows), like=projected)
        return torch.linalg.vecdot(output, direction.to(output.device))

    return _Linear.of(written, units)


def _norm_of(engine: Engine, module: nn.Module, rows: Rows) -> Norm | None:
    normed = _forward(engine, module, rows)
    with engine.arithmetic.in_float32().in_effect():
        return Norm.of(module, rows.to(normed.device), normed)


def _forward(engine: Engine, module: nn.Module, rows: Rows) -> Rows:
    """In float32, and without the user's hooks, which have had their turn."""
    with engine.arithmetic.in_float32().in_effect():
        return module.forward(rows[None])[0]
