"""Circuits as JSON: that of EAP-IG and MIB for edges, and a list for patches."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from patchkit.circuits.provenance import METHODS, Provenance
from patchkit.errors import PatchkitError, check_choice, excerpt
from patchkit.files import FileHeader, FilePath, write_atomically
from patchkit.graph import Graph, split_edge
from patchkit.patchers import Patch

_VERSION = 1
_CFG = {"n_layers": "layers", "n_heads": "heads", "parallel_attn_mlp": "parallel", "d_model": "width"}
_TORCH_FILE_STARTS = (b"PK\x03\x04", b"\x80\x02")  # a zip archive, or before that a pickle
_KINDS = {dict: "an object", list: "a list", bool: "true or false", int: "a whole number", str: "text"}


def write(
    path: FilePath, content: FileHeader, *, inverted: bool, chosen_on: Iterable[str], provenance: Provenance | None
) -> None:
    own = {"version": _VERSION, "inverted": inverted, "chosen_on": sorted(chosen_on)}
    if provenance:
        own["provenance"] = asdict(provenance)
    write_atomically(path, json.dumps({**content, "patchkit": own}, default=lambda scalar: scalar.item()).encode())


def patches_as_json(
    patches: Iterable[Patch], sites: Sequence[str], scores: Mapping[str | Patch, float] | None
) -> FileHeader:
    entries = [
        {"site": p.site, "layer": p.layer, "unit": p.unit, "at": p.at} | ({"score": scores[p]} if scores else {})
        for p in patches
    ]
    return {"sites": sites, "patches": entries}


def edges_as_json(scores: Mapping[str, float], graph: Graph | None, *, inverted: bool) -> FileHeader:
    edges = {name: {"score": score, "in_graph": not inverted} for name, score in scores.items()}
    if graph is None:
        return {"cfg": None, "nodes": {}, "edges": edges}
    names = graph.names()
    other = {"score": 0.0, "in_graph": inverted}
    edges |= {name: other for name in names if name not in edges}
    senders, receivers = graph.ends(np.flatnonzero([edges[name]["in_graph"] for name in names]))
    touched = {*senders.tolist(), *graph.receiver_node[receivers].tolist()}
    return {
        "cfg": {key: getattr(graph, name) for key, name in _CFG.items()},
        "nodes": {name: {"in_graph": node in touched} for node, name in enumerate([*graph.senders, "logits"])},
        "edges": edges,
    }


@contextmanager
def naming_the_file(path: FilePath) -> Iterator[None]:
    """Turns whatever goes wrong in making a circuit from a file into a refusal."""
    name = repr(os.fspath(path))
    try:
        yield
    except PatchkitError as error:
        raise PatchkitError(f"{name} cannot be read as a circuit. {error}") from error
    except OSError as error:
        raise PatchkitError(f"Could not read {name} ({error}). Check the path.") from error
    except RecursionError as error:
        raise PatchkitError(f"{name} is nested too deeply to be a circuit. Check the path.") from error
    except ValueError as error:
        raise PatchkitError(
            f"{name} is truncated, damaged or not JSON ({error}). Copy it again from its source."
        ) from error


def _parsed(content: bytes) -> object:
    if content.startswith(_TORCH_FILE_STARTS):
        raise PatchkitError(
            "It is a zip archive or a pickle, such as the .pt files of EAP-IG and MIB, and patchkit reads only their "
            "JSON. Convert it in EAP-IG with Graph.from_pt(path).to_json(new_path)."
        )
    return json.loads(content, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, object]]) -> FileHeader:
    found = {}
    for key, value in pairs:
        if key in found:
            raise PatchkitError(f"It lists {key!r} twice. Keep one.")
        found[key] = value
    return found


def _entry(holder: object, key: str, kind: type, where: str) -> Any:
    if not (isinstance(holder, dict) and key in holder):
        raise PatchkitError(f"{where} has no {key!r}. Add it, or export the circuit again.")
    if kind is not object and type(holder[key]) is not kind:
        raise PatchkitError(f"{where} has {excerpt(json.dumps(holder[key]))} as {key!r}. Write {_KINDS[kind]}.")
    return holder[key]


def read(path: FilePath) -> dict[str, Any]:
    """The arguments of the `Circuit`."""
    content = _parsed(Path(path).expanduser().read_bytes())
    if not (isinstance(content, dict) and content.keys() & {"edges", "patches"}):
        raise PatchkitError("It has neither 'edges' nor 'patches'. Use a file from Circuit.save, EAP-IG or MIB.")
    own = content.get("patchkit", {"version": _VERSION, "inverted": False, "chosen_on": []})
    version = _entry(own, "version", int, "'patchkit'")
    if version > _VERSION:
        raise PatchkitError(f"It has version {version}, and this patchkit reads up to {_VERSION}. Upgrade patchkit.")
    inverted = _entry(own, "inverted", bool, "'patchkit'")
    chosen_on = list(map(str, _entry(own, "chosen_on", list, "'patchkit'")))
    members, shape = _edges(content, inverted) if "edges" in content else _patches(content)
    # EAP-IG's format has no way to leave a score out, and holds zeros instead.
    scored = any(score not in (None, 0) for score in members.values())
    provenance = _provenance(own["provenance"]) if "provenance" in own else None
    return dict(
        shape,
        members=members if scored else list(members),
        inverted=inverted,
        chosen_on=chosen_on,
        provenance=provenance,
    )


def _provenance(record: object) -> Provenance:
    kinds = {field.name: field.type if field.type in (bool, int, str) else object for field in fields(Provenance)}
    provenance = Provenance(**{key: _entry(record, key, kind, "'provenance'") for key, kind in kinds.items()})
    check_choice("method", provenance.method, list(METHODS))
    if provenance.corruption_settings is not None:
        _entry(record, "corruption_settings", dict, "'provenance'")
    return provenance


def _edges(content: FileHeader, inverted: bool) -> tuple[dict[object, object], dict[str, object]]:
    edges = _entry(content, "edges", dict, "It")
    graph = None
    if _entry(content, "cfg", object, "It") is None:
        for name in edges:
            split_edge(name)
    else:
        kinds = {key: bool if name == "parallel" else int for key, name in _CFG.items()}
        graph = Graph(*(_entry(content["cfg"], key, kind, "'cfg'") for key, kind in kinds.items()))
        graph.numbers(edges)  # an edge outside the circuit can show that 'cfg' is wrong, too
    for name, node in _entry(content, "nodes", dict, "It").items():
        partial = isinstance(node, dict) and "neurons" in node and not all(_entry(node, "neurons", list, name))
        if partial and node.get("in_graph"):
            raise PatchkitError(f"It keeps only some 'neurons' of {name}. Export a circuit of whole edges.")
    members = [name for name, edge in edges.items() if _entry(edge, "in_graph", bool, f"Edge {name!r}") != inverted]
    parts = [*edges.values(), *content["nodes"].values()]
    if not members and any(isinstance(part, dict) and part.get("score") for part in parts):
        raise PatchkitError(
            "It has scores but chooses no edge, as MIB's importances.json does, so it is a ranking and not a circuit. "
            "Choose edges in EAP-IG with graph.apply_topn(n) and export it again, or pass those that you want to "
            "Circuit({edge: score, ...})."
        )
    return {name: edges[name].get("score") for name in members}, {"graph": graph}


def _patches(content: FileHeader) -> tuple[dict[object, object], dict[str, object]]:
    members: dict[object, object] = {}
    for index, entry in enumerate(_entry(content, "patches", list, "It")):
        where = f"Patch {index}"
        at = _entry(entry, "at", object, where)
        patch = Patch(
            _entry(entry, "site", str, where),
            _entry(entry, "layer", int, where),
            at=_entry(entry, "at", str if isinstance(at, str) else int, where),
            unit=None if _entry(entry, "unit", object, where) is None else _entry(entry, "unit", int, where),
        )
        members[patch] = entry.get("score")
    sites = list(map(str, _entry(content, "sites", list, "It")))
    if not sites:
        raise PatchkitError("Its 'sites' are empty. List the sites of its patches.")
    return members, {"sites": sites}
