"""Circuits from a result's largest effects."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from patchkit.circuits.circuit import Circuit, digests
from patchkit.circuits.provenance import Provenance, settings_described_by
from patchkit.display import DisplayBlock, Displayed, TextTable, listed
from patchkit.errors import PatchkitError, check_count, is_integer
from patchkit.graph import Graph
from patchkit.patchers import Patch
from patchkit.results.words import parts
from patchkit.sites import UNIT_AXIS

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)

Builder = Callable[[Int[np.ndarray, " cell"]], Circuit]  # from indices into the flattened grid


class Swept(Protocol):
    """What selection reads of a result."""

    coords: dict[str, list[Any]]
    info: dict[str, Any]
    prompts: list[str]
    exact: Bool[np.ndarray, "*grid"]

    @property
    def effect(self) -> Float[np.ndarray, "*grid"]: ...


class Ladder(Displayed, dict[str, Circuit]):
    """A dict of ever larger circuits, under labels such as `"0.1%"` or `"300"`.

    Attributes:
        info: For each circuit its entry in `labels`, `sizes` (before pruning), `shares` (of the `total` number of
            cells) and `members` (after pruning); and whether the ranking was `signed`.
    """

    def __init__(self, circuits: Mapping[str, Circuit], info: dict[str, Any]) -> None:
        super().__init__(circuits)
        self.info = info

    def _blocks(self) -> Sequence[DisplayBlock]:
        info = self.info
        sizes = dict(zip(info["labels"], (f"{size:,}" for size in info["sizes"]), strict=True))
        rows = [[str(label), sizes.get(label, ""), f"{len(circuit):,}"] for label, circuit in self.items()]
        return [
            f"Circuits of the {'most positive' if info['signed'] else 'largest'} of {info['total']:,} effects",
            TextTable(["circuit", "chosen", "after pruning"], rows),
        ]


def circuit_of(result: Swept, size: int) -> Circuit:
    """The `size` largest effects, positive or negative, less the edges on no path from the input to the logits."""
    return _chooser(result, signed=False)(_checked_size(size, result.effect.size))


def ladder_of(result: Swept, sizes: Iterable[float] | None = None, signed: bool = False) -> Ladder:
    """A circuit for each size: a count, or a share such as 0.05, which is rounded down. By default MIB's ten shares."""
    choose = _chooser(result, bool(signed))
    total = result.effect.size
    sizes = MIB_SHARES if sizes is None else sizes
    given = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else []
    if not given:
        raise PatchkitError(f"sizes must list counts or shares, such as [100, 300] or [0.01, 0.1], not {sizes!r}.")
    shares, counts, labels = zip(*sorted({_share_count_and_label(size, total) for size in given}), strict=True)
    circuits = {label: choose(count) for label, count in zip(labels, counts, strict=True)}
    info = {"labels": list(labels), "sizes": list(counts), "shares": list(shares), "total": total}
    return Ladder(circuits, {**info, "members": list(map(len, circuits.values())), "signed": bool(signed)})


def _share_count_and_label(size: Any, total: int) -> tuple[float, int, str]:
    """A size as a share, a count and a label."""
    if is_integer(size):
        return int(size) / total, _checked_size(size, total), str(size)
    if not (isinstance(size, float | np.floating) and 0 < size <= 1):
        raise PatchkitError(f"A size is a whole number, or a share above 0 and up to 1.0, not {size!r}.")
    share = Fraction(str(size))  # in floating point, 0.29 * 100 would round down to 28
    return float(share), int(share * total), f"{float(share * 100):.12g}%"


def _checked_size(size: int, total: int) -> int:
    check_count("A circuit's size", size, 0)
    if size > total:
        raise PatchkitError(f"This result has {total:,} cells, too few for a circuit of {size:,}. Ask for fewer.")
    return int(size)


def _chooser(result: Swept, signed: bool) -> Callable[[int], Circuit]:
    """From a size to the circuit of that many cells."""
    build = _builder(result)
    effect = result.effect.ravel()
    ranked = np.argsort(-(effect if signed else np.abs(effect)), kind="stable")
    chosen_on = frozenset(digests(result.prompts))
    return lambda size: build(ranked[:size])._with(chosen_on=chosen_on, provenance=_provenance(result, size, signed))


def _provenance(result: Swept, size: int, signed: bool) -> Provenance:
    info = result.info
    return Provenance(
        size=size,
        total=result.effect.size,
        signed=signed,
        method=info["method"],
        verified=0 if info["method"] == "exact" else int(result.exact.sum()),
        metric=info["metric_traits"].get("quantity") or parts.metric(info),
        corruption=parts.corruption(info),
        corruption_settings=info.get("corruption_settings", settings_described_by(info["corruption"])),
        examples=len(result.prompts),
    )


def _builder(result: Swept) -> Builder:
    return (
        _edge_builder(result) if list(result.coords) == ["edge"] and "graph" in result.info else _patch_builder(result)
    )


def _edge_builder(result: Swept) -> Builder:
    graph = Graph(**result.info["graph"])
    swept = graph.numbers(result.coords["edge"])
    scores, has_path = np.zeros(len(graph)), np.zeros(len(graph), dtype=bool)
    scores[swept], has_path[graph.connected(swept)] = result.effect, True

    def build(cells: Int[np.ndarray, " cell"]) -> Circuit:
        chosen = swept[cells]
        if len(stranded := chosen[~has_path[chosen]]):
            raise PatchkitError(
                f"This result holds only some edges, and no path of them from the input to the logits goes through "
                f"{graph.names(stranded[:1])[0]}, so pruning would drop it whatever its effect. Sweep all edges, or "
                "keep the largest unpruned with Circuit(result.top(n))."
            )
        edges = graph.connected(chosen)
        return Circuit.numbered(graph, edges, scores[edges])

    return build


def _patch_builder(result: Swept) -> Builder:
    site = _swept_site(result)

    def patch(cell: int) -> Patch:
        indices = np.unravel_index(cell, result.effect.shape)
        place = {dim: labels[index] for (dim, labels), index in zip(result.coords.items(), indices, strict=True)}
        at = place["position"] if "position" in place else result.info["at"][0]
        return Patch(site, place["layer"], at=at, unit=place[UNIT_AXIS[site]] if site in UNIT_AXIS else None)

    return lambda cells: Circuit({patch(cell): result.effect.flat[cell] for cell in cells}, sites=[site])


def _swept_site(result: Swept) -> str:
    """The site of a result whose every cell is one patch, which its labels give in full."""
    info, dims = result.info, list(result.coords)
    remedy = "Use a result of edge_sweep, or of patch_sweep with SingleLayer, or list the members: Circuit([...])."
    if not set(dims) <= {"layer", "position", "head", "neuron"}:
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
    return str(site)
