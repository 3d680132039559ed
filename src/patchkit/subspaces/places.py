"""The cells in which subspaces lie: the whole activation of one site, at single tokens of some layers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from jaxtyping import Float

from patchkit.coords import CellKey, cell_keys
from patchkit.errors import PatchkitError
from patchkit.facts import Label
from patchkit.naming import describe
from patchkit.patchers import Patch, Shape, SingleLayer, check_labels, listed_layers, position_axis
from patchkit.planning.where import Position, together
from patchkit.sites import Tap
from patchkit.values import PatchValue

At = Position | tuple[Position, ...]  # which is one token of each training prompt
Bases = Float[np.ndarray, "cell rank width"]

_WITHOUT_DIRECTIONS = "pattern", "router", "expert"  # a coordinate of theirs is not the same thing at every token


@dataclass(frozen=True, kw_only=True)
class Places:
    """Cells are numbered as in a result: by layer, and then by position."""

    site: str
    layers: list[int]
    positions: list[At]
    position_labels: list[Label] | None  # None if the one position is no axis
    onward: bool | None
    width: int

    @staticmethod
    def of(patcher: object, shape: Shape) -> "Places":
        if type(patcher) is not SingleLayer or patcher.units is not None or patcher.value is not None:
            raise PatchkitError(
                f"Directions are found in the cells of a SingleLayer without units= or value=, and {describe(patcher)} "
                'is none. Pass one such as SingleLayer("resid_post", ["subject.last", "last"]).'
            )
        site = patcher.site
        if site in _WITHOUT_DIRECTIONS:
            raise PatchkitError(f'The site {site!r} has no directions. Choose "head", "mlp_out" or the stream.')
        layers = shape.layers(site) if patcher.layers is None else listed_layers(patcher.layers, shape)
        widths = {place.units * place.features for place in (shape._sites.place(site, layer) for layer in layers)}
        check_labels("layer", layers)
        if len(widths) > 1:
            raise PatchkitError(f"The layers differ in the width of {site!r}. Choose layers=[...] of one width.")
        axis = position_axis(patcher.at, shape)
        return Places(
            site=site,
            layers=layers,
            positions=[together(at, "at=") for at in axis.values()],
            position_labels=[label for label in axis if label is not None] or None,
            onward=patcher.onward,
            width=widths.pop(),
        )

    @property
    def coords(self) -> dict[str, list[Label]]:
        layers: dict[str, list[Label]] = {"layer": [*self.layers]}
        return layers if self.position_labels is None else layers | {"position": self.position_labels}

    @property
    def taps(self) -> list[Tap]:
        return [Tap(self.site, layer) for layer in self.layers]

    @cached_property
    def cells(self) -> list[tuple[int, At]]:
        return list(product(self.layers, self.positions))

    @cached_property
    def keys(self) -> list[CellKey]:
        return cell_keys(self.coords, np.arange(len(self.cells)))

    @cached_property
    def numbers(self) -> dict[CellKey, int]:
        return {key: cell for cell, key in enumerate(self.keys)}

    def number(self, labels: Sequence[Label]) -> int:
        """Of the cell that has one of these labels on each axis."""
        return self.numbers[tuple(labels) if len(labels) > 1 else labels[0]]

    def patch(self, cell: int, value: PatchValue = None) -> Patch:
        layer, at = self.cells[cell]
        return Patch(self.site, layer, at=at, value=value, onward=self.onward)

    def random_bases(self, rank: int, seed: int, purpose: str) -> Bases:
        """Orthonormal. A cell's is the same whichever other cells there are."""

        def drawn(layer: int, at: At) -> Float[np.ndarray, "rank width"]:
            name = f"{purpose} {seed} {self.site} {layer} {at}"
            rng = np.random.default_rng(list(hashlib.sha256(name.encode()).digest()))
            return np.linalg.qr(rng.normal(size=(self.width, rank))).Q.T

        return np.array([drawn(*cell) for cell in self.cells], dtype=np.float32)
