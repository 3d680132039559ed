"""Patchers: labelled grids of cells, each cell a set of activations to restore together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import cast

from patchkit.bases import Basis
from patchkit.errors import PatchkitError, at_most, check_choice, check_count, is_integer, takes
from patchkit.facts import Label
from patchkit.models.sites import Sites
from patchkit.own_values import Steer
from patchkit.planning.where import MOST_LISTED, Position, Where, is_list, plain, together
from patchkit.planning.where import Positions as Positions
from patchkit.sites import SITES, UNIT_AXIS
from patchkit.values import Component, PatchValue
from patchkit.vectors import VectorsByLayer, layers_of

_OPTIONAL = {"named": "unless default"}


@dataclass(frozen=True, slots=True)
class Patch:
    """One activation to overwrite.

    Attributes:
        site: Where in the block, such as `"mlp_out"` or `"head"`.
        layer: The block, counted from zero, or from the end if negative.
        at: `"last"`, `"all"`, a token index, a slice, a span name, `"span.first"`, `"span.last"`, `"span.next"`
            for the token after it, or `"continuation"` for the tokens after the prompt; or a list of those,
            which are patched together.
        unit: A head, neuron or expert, or `None` for the whole site.
        value: What is written. `None` is the other run's activation, or the sweep's ablation. Or else
            `"clean"` or `"corrupted"`; an ablation; a tensor, with one row for all examples or one for each;
            an array from `activations`; `From`; `Steer`; the `removed` of `Directions`; the `together` of
            `Directions` or `Features`; or a function `(current, other) -> new` of [token, feature] rows, where
            `other` is `None` if there is no other run.
        keys: On a `pattern`, the attended positions, given as for `at`. With `ZeroAblation` that attention
            is cut before the softmax, so the rest is renormalized.
        onward: Whether the tokens after the prompt are patched too: an answer's, or generated ones. By default
            a value that is made for each token goes onward from `"last"` and `"all"`, one stored vector from
            `"all"` alone, and a value that is stored for each position never.
    """

    site: str
    layer: int
    _: KW_ONLY  # or a head could be taken for a position
    at: Positions | Where = "last"
    unit: int | None = None
    value: PatchValue = None
    keys: Positions | None = None
    onward: bool | None = None

    def __post_init__(self) -> None:
        if type(self.at) not in (str, int):
            object.__setattr__(self, "at", together(self.at, "A Patch's at="))
        if self.keys is not None:
            object.__setattr__(self, "keys", together(self.keys, "A Patch's keys="))
        if self.onward is not None:
            check_choice("onward", self.onward, (True, False, None))
            object.__setattr__(self, "onward", bool(self.onward))


@dataclass(frozen=True)
class Grid:
    """The cells of a sweep. A `Grid` is a patcher, and so is a function from a `Shape` to a `Grid`.

    Attributes:
        coords: The labels along each axis: numbers or strings.
        cell: Takes one label per axis, in order, and returns the patches to apply together.
        name: What a cell does, in words for titles and `methods()`. By default the name of your function.
    """

    coords: Mapping[str, Iterable[Label]] = field(repr=False)
    cell: Callable[..., Iterable[Patch]]
    name: str | None = field(default=None, metadata=_OPTIONAL)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise PatchkitError(f'A Grid\'s name= is text, such as "steering towards plurals", not {self.name!r}.')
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
        """How many heads, neurons or experts a site has."""
        return self._sites.place(site, self._from_zero(layer)).units

    def _from_zero(self, layer: int) -> int:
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
    """Patch one layer at a time, and one head, neuron or expert at a time where the site has them.

    Attributes:
        site: One of the [sites](models.md), such as `"resid_pre"`, `"mlp_out"`, `"head"` or `"neuron"`.
        at: One set of positions (see `Patch`), or a position axis: a list of such sets, or `"each"`.
        layers: The layers to sweep. By default, all that have the site. Negative ones count from the end.
        units: `Directions` or `Features` of the site's whole activation, in place of its heads or neurons.
        value: What every cell writes (see `Patch`), or a dict with a value for each layer. The layers of a dict or
            an array are the default `layers`, and a list of strengths in a `Steer` is an axis. With `units`, the
            activation that a cell takes its direction or feature from.
        onward: As for `Patch`.
    """

    site: str = "mlp_out"
    at: Positions | Sequence[Positions] = "last"
    _: KW_ONLY
    layers: Sequence[int] | None = None
    units: Basis | None = field(default=None, metadata=_OPTIONAL)
    value: PatchValue | Mapping[int, PatchValue] = field(default=None, metadata=_OPTIONAL)
    onward: bool | None = field(default=None, metadata=_OPTIONAL)

    def __post_init__(self) -> None:
        check_choice("site", self.site, SITES)

    def __call__(self, shape: Shape) -> Grid:
        return _window_grid(self, 1, shape)


@dataclass(frozen=True)
class SlidingWindow:
    """Patch `width` neighbouring layers together. The other arguments are those of `SingleLayer`.

    The window at layer l starts at l − width // 2, and is clipped at both ends of the model.
    """

    width: int = 5
    site: str = "mlp_out"
    at: Positions | Sequence[Positions] = "last"
    _: KW_ONLY
    layers: Sequence[int] | None = None
    units: Basis | None = field(default=None, metadata=_OPTIONAL)
    value: PatchValue | Mapping[int, PatchValue] = field(default=None, metadata=_OPTIONAL)
    onward: bool | None = field(default=None, metadata=_OPTIONAL)

    def __post_init__(self) -> None:
        check_count("A window's width", self.width, most=MOST_LISTED)
        check_choice("site", self.site, SITES)

    def __call__(self, shape: Shape) -> Grid:
        return _window_grid(self, self.width, shape)


def is_built_in(patcher: Patcher) -> bool:
    """A subclass is not, since it may make any grid."""
    return type(patcher) in (SingleLayer, SlidingWindow)


def window(layer: int, width: int) -> range:
    """The layers of a window, before clipping."""
    return range(layer - width // 2, layer - width // 2 + width)


def _window_grid(patcher: SingleLayer | SlidingWindow, width: int, shape: Shape) -> Grid:
    site = patcher.site
    basis = patcher.units
    value_of = _layer_values(patcher, shape)
    own_layers = layers_of(patcher.value.vector if isinstance(patcher.value, Steer) else patcher.value)
    layers = listed_layers((own_layers or list(value_of)) if patcher.layers is None else patcher.layers, shape)
    unit_axis = unit_axis_of(site, layers, basis, shape)
    members = {layer: [own for own in shape.layers(site) if own in window(layer, width)] for layer in layers}
    if lacking := {own for layer in layers for own in members[layer]} - value_of.keys():
        raise PatchkitError(f"value= has no entry for layer {min(lacking)}. Add one, or choose other layers=.")
    positions = position_axis(patcher.at, shape)
    coords: dict[str, Iterable[Label]] = {"layer": layers}
    if None not in positions:
        coords["position"] = [label for label in positions if label is not None]
    coords |= _strength_axis(value_of.values())
    coords |= unit_axis

    def cell(layer: int, *others: Label) -> list[Patch]:
        labels = dict(zip(coords, (layer, *others), strict=True))
        at = positions[cast(Position | None, labels.get("position"))]
        unit = cast(int, others[-1]) if unit_axis else None
        patches = []
        for member in members[layer]:
            value = value_of[member]
            if isinstance(value, Steer) and isinstance(value.strength, list):
                value = replace(value, strength=cast(float, labels["strength"]))
            if basis is not None and unit is not None:
                value = Component(basis, unit, value)
            own_unit = unit if basis is None else None
            patches.append(Patch(site, member, at=at, unit=own_unit, value=value, onward=patcher.onward))
        return patches

    return Grid(coords, cell)


def _strength_axis(values: Iterable[PatchValue]) -> dict[str, list[float]]:
    lists = [value.strength for value in values if isinstance(value, Steer) and isinstance(value.strength, list)]
    if any(strengths != lists[0] for strengths in lists):
        raise PatchkitError("The layers of value= list different strengths, which make no axis. Give all the same.")
    return {"strength": lists[0]} if lists else {}


def listed_layers(layers: object, shape: Shape) -> list[int]:
    layers = plain(layers)
    listed = at_most(MOST_LISTED, layers, "layers=") if is_list(layers) else [layers]
    if not listed:
        raise PatchkitError("layers= is empty. List at least one, or leave it out for all.")
    return [shape._from_zero(cast(int, plain(layer))) for layer in listed]


def _layer_values(patcher: SingleLayer | SlidingWindow, shape: Shape) -> dict[int, PatchValue]:
    if not isinstance(patcher.value, Mapping) or isinstance(patcher.value, VectorsByLayer):
        return dict.fromkeys(shape.layers(patcher.site), patcher.value)
    if not patcher.value:
        raise PatchkitError("value= is an empty dict. Give a value for each layer, as in {8: vector}.")
    layers = listed_layers(list(patcher.value), shape)
    if len(set(layers)) < len(layers):
        raise PatchkitError(f"value= names one layer twice among {list(patcher.value)}. Keep one entry for each.")
    return dict(zip(layers, patcher.value.values(), strict=True))


def position_axis(at: object, shape: Shape) -> dict[Position | None, Positions]:
    """Each label with its positions. If there is no such axis, the one set of positions is under None."""
    at = plain(at)
    if at == "each":
        return {position: position for position in shape.positions()}
    if not is_list(at):
        return {None: together(at, "at=")}
    entries = [together(entry, "An entry of at=") for entry in at_most(MOST_LISTED, at, "at=")]
    labels = [" + ".join(map(str, entry)) if isinstance(entry, tuple) else entry for entry in entries]
    check_labels("position", labels)
    return dict(zip(labels, entries, strict=True))


def unit_axis_of(site: str, layers: list[int], basis: Basis | None, shape: Shape) -> dict[str, range]:
    counts = {shape.units(site, layer) for layer in layers}
    if isinstance(basis, Basis):
        return {basis.axis: range(min(shape._count(basis, site, layer) for layer in layers))}
    if basis is not None:
        raise PatchkitError(
            f"units= takes Directions(matrix) or Features(encode, decode), not a {type(basis).__name__}."
        )
    if site not in UNIT_AXIS:
        return {}
    if len(counts) > 1:
        raise PatchkitError(f"The layers differ in their number of {UNIT_AXIS[site]}s. Choose layers=[...].")
    return {UNIT_AXIS[site]: range(*counts)}


def check_labels(dim: str, labels: Sequence[object]) -> None:
    if not labels or not all(isinstance(label, Label) for label in labels):
        raise PatchkitError(f"The axis {dim!r} needs a list of at least one number or string, not {labels!r}.")
    if len(set(labels)) < len(labels):
        raise PatchkitError(f"The axis {dim!r} repeats a label in {labels}. List each once.")
