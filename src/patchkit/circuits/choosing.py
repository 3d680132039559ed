"""Circuits from a result's largest effects."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from jaxtyping import Float

from patchkit.circuits.circuit import Circuit, digests
from patchkit.circuits.ladder import MIB_SHARES, Ladder
from patchkit.circuits.provenance import Provenance
from patchkit.coords import AxisLabels, CellIndices, cell_labels, largest_first
from patchkit.display import listed
from patchkit.errors import PatchkitError, check_count, is_integer
from patchkit.facts import Info, Label, LadderFacts
from patchkit.graph import Graph
from patchkit.patchers import Patch
from patchkit.sites import UNIT_AXIS

_Builder = Callable[[CellIndices], Circuit]


class Chooser:
    """Takes a sweep's largest effects, or its most positive ones if the provenance is `signed`."""

    def __init__(
        self,
        info: Info,
        coords: AxisLabels,
        effect: Float[np.ndarray, " cell"],
        prompts: list[str],
        provenance: Provenance,
    ) -> None:
        is_of_edges = list(coords) == ["edge"] and "graph" in info
        self._build = (_edge_builder if is_of_edges else _patch_builder)(info, coords, effect)
        self._ranked = largest_first(effect if provenance.signed else np.abs(effect))
        self._chosen_on = frozenset(digests(prompts))
        self._provenance = provenance

    def circuit(self, size: int) -> Circuit:
        size = _checked_size(size, len(self._ranked))
        circuit = self._build(self._ranked[:size])
        return circuit._with(chosen_on=self._chosen_on, provenance=replace(self._provenance, size=size))

    def ladder(self, sizes: Iterable[float] | None) -> Ladder:
        """A circuit for each size: a count, or a share such as 0.05, which is rounded down."""
        total = len(self._ranked)
        sizes = MIB_SHARES if sizes is None else sizes
        given = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else []
        if not given:
            raise PatchkitError(f"sizes must list counts or shares, such as [100, 300] or [0.01, 0.1], not {sizes!r}.")
        ascending = sorted({_share_count_and_label(size, total) for size in given})
        shares, counts, labels = map(list, zip(*ascending, strict=True))
        circuits = dict(zip(labels, map(self.circuit, counts), strict=True))
        info = LadderFacts(
            labels=labels,
            sizes=counts,
            shares=shares,
            total=total,
            members=list(map(len, circuits.values())),
            signed=self._provenance.signed,
        )
        return Ladder(circuits, info)


def _share_count_and_label(size: float, total: int) -> tuple[float, int, str]:
    if is_integer(size):
        return int(size) / total, _checked_size(int(size), total), str(size)
    if not (isinstance(size, float | np.floating) and 0 < size <= 1):
        raise PatchkitError(f"A size is a whole number, or a share above 0 and up to 1.0, not {size!r}.")
    share = Fraction(str(size))  # in floating point, 0.29 * 100 would round down to 28
    return float(share), int(share * total), f"{float(share * 100):.12g}%"


def _checked_size(size: int, total: int) -> int:
    check_count("A circuit's size", size, 0)
    if size > total:
        raise PatchkitError(f"This result has {total:,} cells, too few for a circuit of {size:,}. Ask for fewer.")
    return int(size)


def _edge_builder(info: Info, coords: AxisLabels, effect: Float[np.ndarray, " cell"]) -> _Builder:
    graph = Graph(**info["graph"])
    swept = graph.numbers(coords["edge"])
    scores = np.zeros(len(graph))
    scores[swept] = effect
    has_path = np.zeros(len(graph), dtype=bool)
    has_path[graph.connected(swept)] = True

    def build(cells: CellIndices) -> Circuit:
        chosen = swept[cells]
        stranded = chosen[~has_path[chosen]]
        if len(stranded):
            raise PatchkitError(
                f"This result holds only some edges, and no path of them from the input to the logits goes through "
                f"{graph.names(stranded[:1])[0]}, so pruning would drop it whatever its effect. Sweep all edges, or "
                "keep the largest unpruned with Circuit(result.top(n))."
            )
        edges = graph.connected(chosen)
        return Circuit.numbered(graph, edges, scores[edges])

    return build


def _patch_builder(info: Info, coords: AxisLabels, effect: Float[np.ndarray, " cell"]) -> _Builder:
    site = _swept_site(info, list(coords))

    def patch(labels: tuple[Label, ...]) -> Patch:
        place: dict[str, Any] = dict(zip(coords, labels, strict=True))
        at = place["position"] if "position" in place else info["at"][0]
        return Patch(site, place["layer"], at=at, unit=place[UNIT_AXIS[site]] if site in UNIT_AXIS else None)

    def build(cells: CellIndices) -> Circuit:
        patches = map(patch, cell_labels(coords, cells))
        return Circuit(dict(zip(patches, effect[cells], strict=True)), sites=[site])

    return build


def _swept_site(info: Info, dims: list[str]) -> str:
    """The site of a result whose every cell is one patch, which its labels give in full."""
    remedy = "Use a result of edge_sweep, or of patch_sweep with SingleLayer, or list the members: Circuit([...])."
    if not set(dims) <= {"layer", "position", *UNIT_AXIS.values()}:
        raise PatchkitError(f"A result over {listed(dims)} does not name edges or patches. {remedy}")
    # A Grid of the user's own may use the same axes for other patches.
    has_own_units = any(kind["value"]["combination"] in ("direction", "feature") for kind in info["patches"])
    if info["grid"]["width"] != 1 or "summed" in info or has_own_units:
        raise PatchkitError(f"A cell of {info['patcher']} need not be the one patch that its labels name. {remedy}")
    together = [at for at in info.get("at", []) if isinstance(at, list)]
    if together:
        raise PatchkitError(
            f"The position {' + '.join(map(str, together[0]))!r} is several that were patched together, and a "
            "circuit's member is at one. Sweep them as entries of their own, or list the members: Circuit([...])."
        )
    (site,) = info["sites"]
    if "position" not in dims and "at" not in info:
        raise PatchkitError("This result is from a version that did not record the patched position. Sweep again.")
    needed = {"layer", UNIT_AXIS.get(site, "layer"), "layer" if len(info.get("at", [])) == 1 else "position"}
    if missing := needed - set(dims):
        raise PatchkitError(f"This result has lost its {min(missing)} axis. Take the circuit from the whole result.")
    return site
