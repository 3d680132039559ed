"""What each verb measures: its axes, and the methods that fill them in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import NamedTuple, cast

import numpy as np

from patchkit.circuits.circuit import Circuit
from patchkit.circuits.description import circuit_records
from patchkit.errors import PatchkitError
from patchkit.facts import GraphFacts, Info
from patchkit.graph import EdgeNames
from patchkit.jobs import recording
from patchkit.jobs.request import Request, check_part
from patchkit.methods.attribution import Attribution, check_estimable
from patchkit.methods.circuits import Circuits, EdgeCircuits, patches_outside
from patchkit.methods.edges import EstimatedEdges, ExactEdges
from patchkit.methods.exact import Exact
from patchkit.methods.gradients import Gradients, Interpolation
from patchkit.methods.paths import Paths, find_receivers, senders_stop
from patchkit.methods.wiring import Wiring, find_wiring, with_mlp_inputs
from patchkit.models.quantization import quantizes_activations
from patchkit.models.sharding import shard_count
from patchkit.models.sites import Sites
from patchkit.naming import describe, describe_value
from patchkit.patchers import Grid, Patcher, Shape, is_built_in
from patchkit.runtime.cells import MOST_CELLS, Axes, Cells, checked_coords
from patchkit.runtime.runner import Runner
from patchkit.sites import SITES

_MOST_EDGE_VALUES = 64_000_000  # beyond that, examples are pooled


@dataclass(frozen=True, kw_only=True)
class Study:
    axes: Axes
    sites: Sites  # the model's, and any that its methods add
    exact: Exact
    estimate: Gradients | None = None
    info: Info
    identity: Sequence[np.ndarray] = ()  # what a checkpoint must know besides the axes and the patches
    pools: int | None = None  # in how many rows the examples' values are pooled, if they are too many to keep

    @property
    def cells(self) -> list[Cells]:
        """The patches that its methods make."""
        if self.estimate and self.estimate.interpolation:
            return [self.exact.cells, self.estimate.cells]
        return [self.exact.cells]


class Job(NamedTuple):
    request: Request
    runner: Runner  # with the study's patches, and every shortcut that the request allows
    study: Study


MakeStudy = Callable[[Request, Runner], Study]


def of_patches(patcher: Patcher, request: Request, runner: Runner) -> Study:
    grid = _grid(patcher, runner.shape)
    cells, axes = _compiled(patcher, grid, request, runner)
    estimate = None
    if request.method != "exact":
        check_estimable(cells, axes, runner.engine)
        kinds = _interpolated_kinds(request, runner)
        estimate = Attribution.of(cells, request.direction, runner.engine, request.interpolation_steps, kinds)
    return Study(
        axes=axes,
        sites=runner.engine.sites,
        exact=Exact(cells, request.direction),
        estimate=estimate,
        info=_grid_info("patch_sweep", patcher, grid, cells),
    )


def of_paths(senders: Patcher, receivers: object, request: Request, runner: Runner) -> Study:
    sites = with_mlp_inputs(runner.engine.sites)
    grid = _grid(senders, runner.shape)
    layers = [int(layer) for layer in grid.coords["layer"]]
    found = find_receivers(receivers, sites, layers)
    if found:
        stop = max(map(senders_stop, found))
        grid = Grid({**grid.coords, "layer": [layer for layer in layers if layer < stop]}, grid.cell)
    cells, axes = _compiled(senders, grid, request, runner)
    info = _grid_info("path_sweep", senders, grid, cells)
    named: list[list[str | int | None]] = []
    for tap, heads in found.items():
        named += [[tap.site, tap.layer, head] for head in heads] or [["mlp", tap.layer, None]]
    info["receivers"] = named or "logits"
    return Study(axes=axes, sites=sites, exact=Paths(cells, request.direction, found), info=info)


def of_edges(senders: Iterable[str] | None, receivers: Iterable[str] | None, request: Request, runner: Runner) -> Study:
    wiring, cells, info = _wiring(runner)
    graph = wiring.graph
    senders = _names(senders)
    receivers = _names(receivers)
    edges = graph.select(senders, receivers)
    most = MOST_CELLS["exact" if request.method == "exact" else "attribution"]
    if len(edges) > most:
        raise PatchkitError(
            f"There are {len(edges):,} edges, and the limit for this method is {most:,}. Choose senders= or "
            "receivers=, or estimate them and add verify=."
        )
    receiver = graph.edge_receiver[edges]
    axes = Axes({"edge": EdgeNames(graph, edges)}, receiver, graph.receiver_kind[receiver], np.arange(len(edges)))

    estimate = None
    if request.method != "exact":
        moved = cells
        interpolation = None
        if (steps := request.interpolation_steps) is not None:
            kinds = _interpolated_kinds(request, runner)
            moved, interpolation = Interpolation.added_to(cells, steps, wiring.input, wiring.sites, kinds)
        estimate = EstimatedEdges(moved, "noise", len(edges), interpolation, wiring, edges)

    pools = _pools(len(runner.patching.examples), _copies(request, runner) * len(edges))
    chosen = "all edges" if len(edges) == len(graph) else f"edges from {senders or 'all'} to {receivers or 'all'}"
    info |= Info(verb="edge_sweep", patcher=chosen, pooled=pools)
    info["edge_ends"] = {"senders": _listed(senders), "receivers": _listed(receivers)}
    exact = ExactEdges(cells, "noise", wiring, edges)
    return Study(axes=axes, sites=wiring.sites, exact=exact, estimate=estimate, info=info, pools=pools)


def of_circuits(circuits: Mapping[str, Circuit], request: Request, runner: Runner) -> Study:
    for label, circuit in circuits.items():
        if not isinstance(circuit, Circuit):
            raise PatchkitError(f"The circuit {label!r} is a {type(circuit).__name__}. Write Circuit(members).")
    kinds = {circuit.sites for circuit in circuits.values()}
    if len(kinds) != 1:
        raise PatchkitError(
            "Circuits share a scale only if all are of edges, or all name the same sites. Give at least one, and "
            "measure each kind in a call of its own, or give them the same sites=."
        )
    (sites,) = kinds
    count = len(circuits)
    coords = checked_coords({"circuit": list(circuits)}, "exact", _copies(request, runner))
    sizes = np.array([len(circuit) for circuit in circuits.values()])
    axes = Axes(coords, sizes, np.zeros_like(sizes), np.arange(count))
    info = Info(verb="faithfulness", patcher=f"{count} circuit{'s' if count > 1 else ''}")
    if ladder := getattr(circuits, "info", None):
        info["ladder"] = ladder
    info["circuits"] = circuit_records(circuits, runner.patching.examples)
    with_empty = [*circuits.values(), Circuit([], sites=sites)]

    if not sites:
        wiring, cells, edge_info = _wiring(runner)
        masks = [circuit.mask(wiring.graph) for circuit in with_empty]
        exact = EdgeCircuits(cells, "noise", count, wiring, masks)
        return Study(axes=axes, sites=wiring.sites, exact=exact, info=info | edge_info, identity=masks)
    shape = runner.shape
    runner.compile((label, circuit.patches) for label, circuit in circuits.items() if circuit.patches)  # checks them
    cells = runner.compile(("circuit", patches_outside(circuit, shape)) for circuit in with_empty)
    info |= _everywhere(sites)
    info["units"] = {site: {str(layer): shape.units(site, layer) for layer in shape.layers(site)} for site in sites}
    return Study(axes=axes, sites=runner.engine.sites, exact=Circuits(cells, "noise", count), info=info)


def interpolated(request: Request, runner: Runner, corruption: str) -> str:
    """What integrated gradients move under one corruption."""
    has_unequal_runs = not all(example.has_equal_lengths for example in runner.patching.not_lined_up)
    has_no_embeddings = has_unequal_runs or runner.engine.sites.reads_token_ids or corruption in request.ablations
    return "outputs" if has_no_embeddings else "embeddings"


def _interpolated_kinds(request: Request, runner: Runner) -> set[str]:
    return {interpolated(request, runner, label) for label in request.corruptions}


def _copies(request: Request, runner: Runner) -> int:
    """How many values the results hold for each cell."""
    return len(runner.patching.examples) * len(request.corruptions) * len(request.metrics)


def _pools(examples: int, values: int) -> int | None:
    rows = max(examples * _MOST_EDGE_VALUES // values // 2, 16)
    return min(rows, 100) if values > _MOST_EDGE_VALUES and examples > rows else None


def _grid(patcher: Patcher, shape: Shape) -> Grid:
    if isinstance(patcher, Grid):
        return patcher
    check_part("patcher", patcher)
    grid: object = patcher(shape)
    if not isinstance(grid, Grid):
        raise PatchkitError(f"The patcher {describe(patcher)} gave {grid!r}. Return a patchkit.Grid.")
    return grid


def _compiled(patcher: Patcher, grid: Grid, request: Request, runner: Runner) -> tuple[Cells, Axes]:
    coords = checked_coords(grid.coords, request.method, _copies(request, runner))
    *outer, inner = coords.values()
    by_unit = is_built_in(patcher) and [*coords][-1] not in ("layer", "position", "strength")
    # The cells of other units differ in that number alone. The last is compiled, since a layer may lack it.
    places = product(*outer, inner[-1:] if by_unit else inner)
    cells = runner.compile((place, grid.cell(*place)) for place in places)
    if by_unit:
        cells = cells.for_each_unit(len(inner))
    return cells, cells.axes(coords)


def _grid_info(verb: str, patcher: Patcher, grid: Grid, cells: Cells) -> Info:
    wheres = {cells.wheres[number].named: cells.wheres[number] for number in np.unique(cells.where)}
    positions = map(recording.of_positions, wheres.values())
    return Info(
        verb=verb,
        patcher=describe(patcher),
        grid=recording.of_grid(patcher, grid),
        sites=sorted({tap.site for tap in cells.taps}),
        window=int(cells.layer_spread.max()),
        at=[together[0] if len(together) == 1 else together for together in positions],
        values=[*dict.fromkeys(describe_value(value) for value in cells.values if value.written)],
    )


def _everywhere(sites: Iterable[str]) -> Info:
    return Info(sites=list(sites), window=1, at=["all"], values=[])


def _wiring(runner: Runner) -> tuple[Wiring, Cells, Info]:
    """And a cell of all senders, and what a result says of them."""
    engine = runner.engine
    if shard_count(engine.model) > 1:
        raise PatchkitError(
            "Edges need every head's weights in one process, and this model is sharded by tensor parallelism. Use "
            'path_sweep or a circuit of patches, or load it with device_map="auto".'
        )
    if quantizes_activations(engine.model):
        raise PatchkitError(
            "Edges need linear projections, and this model quantizes their inputs. Use path_sweep or a circuit of "
            "patches, or quantize the weights alone, as bitsandbytes does in 4 bits."
        )
    given = engine.given.taps if engine.given else []
    for tap in given:
        if SITES[tap.site].is_stream or tap.site == "attn_out":
            raise PatchkitError(
                f"Edges need the stream to be the sum of the heads and MLPs, which a given patch of {tap.site} "
                'undoes. Put it on "head" or "mlp_out".'
            )
    with engine.arithmetic.in_float32().in_effect():
        wiring = find_wiring(engine.model, engine.sites, runner.trial_prompt, runner.undo)
    if lost := [tap for tap in given if tap not in wiring.sites.places]:
        raise PatchkitError(
            f"Edges give every query head keys and values of its own, so {lost[0].site!r} cannot be given. Patch "
            '"head".'
        )
    info = Info(graph=cast(GraphFacts, asdict(wiring.graph))) | _everywhere(["edge"])
    return wiring, runner.compile([]).with_cell(wiring.senders), info


def _names(given: Iterable[str] | None) -> list[str] | str | None:
    """Plain strings, from an array, a Series or an iterator."""
    return [str(name) for name in given] if isinstance(given, Iterable) and not isinstance(given, str) else given


def _listed(names: list[str] | str | None) -> list[str] | None:
    return [names] if isinstance(names, str) else names
