"""Patchers: labelled grids of cells, each cell a set of activations to restore together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from patchkit.bases import Basis, Component
from patchkit.errors import PatchkitError, check_choice, check_count, is_integer, takes
from patchkit.models.sites import Sites
from patchkit.planning.taps import SITES, UNIT_AXIS

Position = str | int


@dataclass(frozen=True, slots=True)
class Patch:
    """One activation to overwrite.

    Attributes:
        site: Where in the block, such as `"mlp_out"` or `"head"`.
        layer: The block, counted from zero, or from the end if negative.
        at: `"last"`, `"all"`, a token index, a span name, `"span.first"`, `"span.last"`, or `"span.next"`
            for the token after it; or a list of those, which are patched together.
        unit: A head or neuron, or `None` for the whole site.
        value: What is written. `None` is the other run's activation, or the sweep's ablation. Or else
            `"clean"` or `"corrupted"`; an ablation; a tensor, with one row for all examples or one for each;
            the `together` of `Directions` or `Features`; or a function `(current, other) -> new` of
            [token, feature] rows, where `other` is `None` if there is no other run.
        keys: On a `pattern`, the attended positions, given as for `at`. With `ZeroAblation` that attention
            is cut before the softmax, so the rest is renormalized.
    """

    site: str
    layer: int
    _: KW_ONLY  # or a head could be taken for a position
    at: Position | Sequence[Position] = "last"
    unit: int | None = None
    value: Any = None
    keys: Position | Sequence[Position] | None = None

    def __post_init__(self) -> None:
        for name in "at", "keys":
            given = getattr(self, name)
            if type(given) not in (str, int) and given is not None:
                given = given.tolist() if hasattr(given, "tolist") else given
                if isinstance(given, Iterable) and not isinstance(given, str) and not (given := tuple(given)):
                    raise PatchkitError(f"A Patch's {name}= is empty. List at least one position.")
                object.__setattr__(self, name, given)


@dataclass(frozen=True)
class Grid:
    """The cells of a sweep. A `Grid` is a patcher, and so is a function from a `Shape` to a `Grid`.

    Attributes:
        coords: The labels along each axis: numbers or strings.
        cell: Takes one label per axis, in order, and returns the patches to apply together.
    """

    coords: Mapping[str, Iterable[Any]] = field(repr=False)
    cell: Callable[..., Iterable[Patch]]

    def __post_init__(self) -> None:
        if not (isinstance(self.coords, Mapping) and self.coords and takes(self.cell, len(self.coords))):
            raise PatchkitError(
                "A Grid needs a dict of axes, and a function that takes one label of each, as in "
                'Grid({"layer": [0, 1]}, lambda layer: [Patch("mlp_out", layer)]).'
            )
        if taken := self.coords.keys() & {"example", "corruption", "metric", "effect", "exact", "prompt"}:
            raise PatchkitError(f"Results use the name {min(taken)!r} in their tables. Rename the axis.")


@dataclass(frozen=True)
class Shape:
    """What a patcher may ask about the model and the task."""

    _sites: Sites
    _lengths: frozenset[int]
    _count: Callable[[Basis, str, int], int]  # a basis's units at a site and layer

    def layers(self, site: str = "resid_pre") -> list[int]:
        """The layers that have a site."""
        return self._sites.layers(site)

    def units(self, site: str, layer: int) -> int:
        """How many heads or neurons a site has."""
        return self._sites.place(site, self._from_zero(layer)).units

    def _from_zero(self, layer: Any) -> Any:
        depth = len(self._sites.blocks)
        return layer + depth if is_integer(layer) and -depth <= layer < 0 else layer

    def positions(self) -> range:
        """The token indices of the prompts, which must be of equal length."""
        if len(self._lengths) > 1:
            raise PatchkitError(
                f'at="each" needs prompts of equal length, but these have {min(self._lengths)} to '
                f"{max(self._lengths)} tokens. Name spans and list them, as in "
                'at=["subject.first", "subject.last", "last"], or count from the end, as in at=[-2, -1].'
            )
        return range(*self._lengths)


Patcher = Grid | Callable[[Shape], Grid]


@dataclass(frozen=True)
class SingleLayer:
    """Patch one layer at a time, and one head or neuron at a time where the site has them.

    Attributes:
        site: `resid_pre`, `resid_post`, `attn_out`, `mlp_out`, `head`, `q`, `k`, `v`, `pattern` or `neuron`.
        at: One set of positions (see `Patch`), or a position axis: a list of those, or `"each"`.
        layers: The layers to sweep. By default, all that have the site. Negative ones count from the end.
        units: `Directions` or `Features` of the site's whole activation, in place of its heads or neurons.
    """

    site: str = "mlp_out"
    at: Position | Sequence[Position] = "last"
    _: KW_ONLY
    layers: Sequence[int] | None = None
    units: Basis | None = field(default=None, metadata={"named": "unless default"})

    def __post_init__(self) -> None:
        check_choice("site", self.site, SITES)

    def __call__(self, shape: Shape) -> Grid:
        return _window_grid(shape, 1, self.site, self.at, self.layers, self.units)


@dataclass(frozen=True)
class SlidingWindow:
    """Patch `width` neighbouring layers together. The other arguments are those of `SingleLayer`.

    The window at layer l starts at l − width // 2, and is clipped at both ends of the model.
    """

    width: int = 5
    site: str = "mlp_out"
    at: Position | Sequence[Position] = "last"
    _: KW_ONLY
    layers: Sequence[int] | None = None
    units: Basis | None = field(default=None, metadata={"named": "unless default"})

    def __post_init__(self) -> None:
        check_count("A window's width", self.width)
        check_choice("site", self.site, SITES)

    def __call__(self, shape: Shape) -> Grid:
        return _window_grid(shape, self.width, self.site, self.at, self.layers, self.units)


def window(layer: int, width: int) -> range:
    """The layers of a window, before clipping."""
    return range(layer - width // 2, layer - width // 2 + width)


def _window_grid(shape: Shape, width: int, site: str, at: Any, layers: Any, basis: Basis | None) -> Grid:
    available = shape.layers(site)
    layers, at = (value.tolist() if hasattr(value, "tolist") else value for value in (layers, at))
    if layers is None:
        layers = available
    listed = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    if not listed:
        raise PatchkitError("layers= is empty. List at least one, or leave it out for all.")
    coords: dict[str, Any] = {"layer": [shape._from_zero(layer) for layer in listed]}
    units = {shape.units(site, layer) for layer in coords["layer"]}
    if not isinstance(at, str) and isinstance(at, Iterable):
        coords["position"] = list(at)
    elif not is_integer(at) and at == "each":
        coords["position"] = shape.positions()
    if basis is not None:
        if not isinstance(basis, Basis):
            raise PatchkitError(
                f"units= takes Directions(matrix) or Features(encode, decode), not a {type(basis).__name__}."
            )
        coords[basis.axis] = range(min(shape._count(basis, site, layer) for layer in coords["layer"]))
    elif site in UNIT_AXIS:
        if len(units) > 1:
            raise PatchkitError(f"The layers differ in their number of {UNIT_AXIS[site]}s. Choose layers=[...].")
        coords[UNIT_AXIS[site]] = range(*units)
    members = {layer: [m for m in window(layer, width) if m in available] for layer in coords["layer"]}

    def cell(layer: int, *rest: Any) -> list[Patch]:
        position = rest[0] if "position" in coords else at
        unit = rest[-1] if site in UNIT_AXIS and basis is None else None
        value = None if basis is None else Component(basis, rest[-1])
        return [Patch(site, member, at=position, unit=unit, value=value) for member in members[layer]]

    return Grid(coords, cell)
