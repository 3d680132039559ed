"""What each verb measures: its axes, and the methods that fill them in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

import numpy as np

from patchkit.circuits.circuit import Circuit
from patchkit.circuits.description import circuit_records
from patchkit.errors import PatchkitError
from patchkit.jobs import recording
from patchkit.jobs.request import Request, check_part
from patchkit.jobs.setup import trial_prompts
from patchkit.methods.attribution import Attribution, check_estimable
from patchkit.methods.circuits import Circuits, EdgeCircuits, patches_outside
from patchkit.methods.edges import EstimatedEdges, ExactEdges
from patchkit.methods.exact import Exact
from patchkit.methods.gradients import Gradients, Interpolation
from patchkit.methods.paths import Paths, find_receivers, senders_stop
from patchkit.methods.wiring import Wiring, find_wiring, with_mlp_inputs
from patchkit.models.sites import Sites
from patchkit.naming import describe, describe_value
from patchkit.patchers import Grid, Patch, Patcher, Shape
from patchkit.runtime.cells import MOST_CELLS, Axes, Cells, checked_coords, compile_cells
from patchkit.runtime.engine import Engine
from patchkit.tasks.encoding import Encoded

_NO_HEAD: list[Any] = [None]  # of an MLP
_MOST_EDGE_VALUES = 64_000_000  # beyond that, examples are pooled


@dataclass(frozen=True)
class Setting:
    """What is known when a study is drawn up."""

    request: Request
    engine: Engine
    shape: Shape
    examples: Sequence[Encoded]
    has_unequal_runs: bool
    stack: ExitStack  # takes back whatever is changed on the model

    @property
    def copies(self) -> int:
        """How many values a result holds for each cell."""
        return len(self.examples) * max(len(self.request.corruptions) * len(self.request.metrics), 1)

    @property
    def steps(self) -> int | None:
        return int(self.request.steps) if self.request.method == "integrated" else None

    @property
    def paths(self) -> set[str]:
        """What integrated gradients interpolate, under one corruption or another."""
        return {self.path_under(label) for label in self.request.corruptions}

    def path_under(self, corruption: str) -> str:
        has_no_embeddings = self.has_unequal_runs or self.engine.sites.reads_token_ids
        return "outputs" if has_no_embeddings or corruption in self.request.ablations else "embeddings"

    def compile(self, cells: Iterable[tuple[object, Iterable[Patch]]]) -> Cells:
        return compile_cells(cells, self.shape, self.request.conditions, is_scored=bool(self.request.metrics))


@dataclass(frozen=True)
class Study:
    axes: Axes
    sites: Sites
    exact: Exact
    estimate: Gradients | None = None
    info: dict[str, Any] = field(default_factory=dict)
    identity: Sequence[Any] = ()  # what a checkpoint must know besides the axes and the patches
    pools: int | None = None  # in how many rows the examples' values are pooled, if they are too many to keep

    @property
    def cells(self) -> list[Cells]:
        """The patches that its methods make."""
        return [self.exact.cells, *([self.estimate.cells] if self.estimate and self.estimate.path else [])]


MakeStudy = Callable[[Setting], Study]


def of_patches(patcher: Patcher, receivers: Any, setting: Setting) -> Study:
    request, sites, direction = setting.request, setting.engine.sites, setting.request.base_direction
    grid, found = _grid(patcher, setting.shape), None
    grid_facts = recording.of_grid(patcher, grid)
    if receivers is not None:
        sites, layers = with_mlp_inputs(sites), list(grid.coords["layer"])
        if found := find_receivers(receivers, sites, layers):
            grid = Grid(
                {**grid.coords, "layer": [layer for layer in layers if layer < max(map(senders_stop, found))]},
                grid.cell,
            )
    coords = checked_coords(grid.coords, request.method, setting.copies)
    cells = setting.compile((place, grid.cell(*place)) for place in product(*coords.values()))
    axes = cells.axes(coords)
    info = {"verb": "patch_sweep", "patcher": describe(patcher), "grid": grid_facts, **_describe(cells)}
    if found is not None:
        named = [
            [tap.site.removesuffix("_in"), tap.layer, head]
            for tap, heads in found.items()
            for head in heads or _NO_HEAD
        ]
        info |= {"verb": "path_sweep", "receivers": named or "logits"}
        return Study(axes, sites, Paths(cells, direction, found), info=info)
    if request.method == "exact":
        return Study(axes, sites, Exact(cells, direction), info=info)
    check_estimable(cells, axes, setting.engine)
    return Study(
        axes,
        sites,
        Exact(cells, direction),
        Attribution.of(cells, direction, setting.engine, setting.steps, setting.paths),
        info,
    )


def _grid(patcher: Patcher, shape: Shape) -> Grid:
    if isinstance(patcher, Grid):
        return patcher
    check_part("patcher", patcher)
    grid: Any = patcher(shape)
    if not isinstance(grid, Grid):
        raise PatchkitError(f"The patcher {describe(patcher)} gave {grid!r}. Return a patchkit.Grid.")
    return grid


def _describe(cells: Cells) -> dict[str, Any]:
    wheres = [cells.wheres[number] for number in np.unique(cells.where)]
    plain = [
        [at if isinstance(at, str) else int(at) for at in named]
        for named in dict.fromkeys(where.named for where in wheres)
    ]
    return {
        "sites": sorted({tap.site for tap in cells.taps}),
        "window": int(cells.layer_spread.max()),
        "at": [where[0] if len(where) == 1 else where for where in plain],
        "values": [*dict.fromkeys(describe_value(value) for value in cells.values if value.parts)],
    }


def _wiring(setting: Setting) -> tuple[Wiring, Cells, dict[str, Any]]:
    """And a cell of all senders, and what a result says of them."""
    engine = setting.engine
    for tap in engine.given.taps if engine.given else ():
        if tap.site in ("resid_pre", "resid_post", "attn_out"):
            raise PatchkitError(
                f"Edges need the stream to be the sum of the heads and MLPs, which a given patch of {tap.site} "
                'undoes. Put it on "head" or "mlp_out".'
            )
    with engine.arithmetic.in_float32().in_effect():
        wiring = find_wiring(
            engine.model, engine.sites, trial_prompts(setting.examples, whole=bool(engine.user_code))[0], setting.stack
        )
    if lost := [tap for tap in (engine.given.taps if engine.given else ()) if tap not in wiring.sites.places]:
        raise PatchkitError(
            f"Edges give every query head keys and values of its own, so {lost[0].site!r} cannot be given. Patch "
            '"head".'
        )
    info = {"graph": asdict(wiring.graph), "sites": ["edge"], "window": 1, "at": ["all"], "values": []}
    return wiring, setting.compile([]).with_cell(wiring.senders), info


def _names(given: object) -> object:
    """A list of plain strings, from an array, a Series or an iterator."""
    return [str(name) for name in given] if isinstance(given, Iterable) and not isinstance(given, str) else given


def _listed(names: object) -> object:
    return [names] if isinstance(names, str) else names


def of_edges(senders: Any, receivers: Any, setting: Setting) -> Study:
    request, (wiring, cells, info) = setting.request, _wiring(setting)
    senders, receivers = _names(senders), _names(receivers)
    graph, edges = wiring.graph, wiring.graph.select(senders, receivers)
    if len(edges) > (most := MOST_CELLS["exact" if request.method == "exact" else "attribution"]):
        raise PatchkitError(
            f"There are {len(edges):,} edges, and the limit for this method is {most:,}. Choose senders= or "
            "receivers=, or estimate them and add verify=."
        )
    depth = graph.edge_receiver[edges]
    layer, in_layer = np.divmod(depth, 3 * graph.heads + 1)
    kind = np.where(layer == graph.layers, 4, in_layer // graph.heads)  # q, k, v, an MLP or the logits
    axes = Axes({"edge": graph.names(edges)}, depth, kind, np.arange(len(edges)))
    estimate = None
    if request.method != "exact":
        path, with_path = None, cells
        if setting.steps is not None:
            with_path, path = Interpolation.added_to(cells, setting.steps, wiring.input, wiring.sites, setting.paths)
        estimate = EstimatedEdges(with_path, "noise", len(edges), path, wiring, edges)
    values, pools = setting.copies * len(edges), None
    if values > _MOST_EDGE_VALUES and len(setting.examples) > (
        rows := max(len(setting.examples) * _MOST_EDGE_VALUES // values // 2, 16)
    ):
        pools = min(rows, 100)
    ends = ["all" if names is None else names for names in (senders, receivers)]
    chosen = "all edges" if len(edges) == len(graph) else f"edges from {ends[0]} to {ends[1]}"
    info |= {"verb": "edge_sweep", "patcher": chosen, "pooled": pools}
    info["edge_ends"] = {"senders": _listed(senders), "receivers": _listed(receivers)}
    return Study(axes, wiring.sites, ExactEdges(cells, "noise", wiring, edges), estimate, info, pools=pools)


def of_circuits(circuits: Mapping[str, Circuit], setting: Setting) -> Study:
    for label, circuit in circuits.items():
        if not isinstance(circuit, Circuit):
            raise PatchkitError(f"The circuit {label!r} is a {type(circuit).__name__}. Write Circuit(members).")
    if len(kinds := {circuit.sites for circuit in circuits.values()}) != 1:
        raise PatchkitError(
            "Circuits share a scale only if all are of edges, or all name the same sites. Give at least one, and "
            "measure each kind in a call of its own, or give them the same sites=."
        )
    coords, (sites,), count = checked_coords({"circuit": list(circuits)}, "exact", setting.copies), kinds, len(circuits)
    sizes = np.array([len(circuit) for circuit in circuits.values()])
    axes = Axes(coords, sizes, np.zeros_like(sizes), np.arange(count))
    info: dict[str, Any] = {"verb": "faithfulness", "patcher": f"{count} circuit{'s' * (count > 1)}"}
    info |= {"ladder": ladder} if (ladder := getattr(circuits, "info", None)) else {}
    info["circuits"] = circuit_records(circuits, setting.examples)
    with_empty = [*circuits.values(), Circuit([], sites=sites)]
    if not sites:
        wiring, cells, edge_info = _wiring(setting)
        masks = [circuit.mask(wiring.graph) for circuit in with_empty]
        return Study(
            axes, wiring.sites, EdgeCircuits(cells, "noise", count, wiring, masks), None, info | edge_info, masks
        )
    shape = setting.shape
    setting.compile(
        (label, circuit.patches) for label, circuit in circuits.items() if circuit.patches
    )  # which checks them
    cells = setting.compile(("circuit", patches_outside(circuit, shape)) for circuit in with_empty)
    units = {site: {str(layer): shape.units(site, layer) for layer in shape.layers(site)} for site in sites}
    info |= {"sites": list(sites), "window": 1, "at": ["all"], "values": [], "units": units}
    return Study(axes, setting.engine.sites, Circuits(cells, "noise", count), None, info)
