"""Choosing some of a result's cells or examples."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Int

from patchkit.display import UnknownKeyError
from patchkit.errors import PatchkitError, check_choice, excerpt
from patchkit.results.contrasts import contrast
from patchkit.results.effects import compact
from patchkit.results.record import AnyRecord, Record

Rows = Int[np.ndarray, " example"]

# Why a filter drops an example, and the accuracy that it measures on the way.
_FILTERS = {"wrong answer": "accuracy", "foil beats answer": "accuracy_over_foil"}


def select(result: AnyRecord, labels: Mapping[str, Any]) -> AnyRecord:
    if result.sides:
        return contrast(*(select(side, labels) for side in result.sides))
    for name in labels:
        check_choice("axis or meta column", name, [*result.dims, "example", *result.meta])
    on_axes = {name: wanted for name, wanted in labels.items() if name in result.dims}
    of_examples = {name: wanted for name, wanted in labels.items() if name not in on_axes}
    for dim, wanted in on_axes.items():
        result = _along(result, dim, wanted)
    return _examples(result, of_examples) if of_examples else result


def split(result: AnyRecord, column: str) -> dict[Any, AnyRecord]:
    """A result for each value of a `meta` column, in order of appearance."""
    if result.sides:
        first, second = (split(side, column) for side in result.sides)
        if first.keys() != second.keys():
            raise PatchkitError(
                f"The sides of this contrast have different groups of {column!r}: {_some(first)} against "
                f"{_some(second)}. Choose those that they share with sel."
            )
        return {value: contrast(first[value], second[value]) for value in first}
    result._need_examples("groupby")
    if not result.meta:
        raise PatchkitError(f"These examples have no meta, so no column {column!r}. Give each Example a meta= dict.")
    check_choice("meta column", column, list(result.meta))
    kept, dropped = _members(result.meta[column]), result.info.get("dropped_meta", {}).get(column)
    places = None if dropped is None else _members(dropped)
    return {
        value: _subset(result, np.array(rows), None if places is None else places.get(value, []), {column: value})
        for value, rows in kept.items()
    }


def _label(value: Any) -> Hashable:
    """A value as a key. A list is what a file makes of a tuple, and NaN is a table's missing value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_label, value))
    return None if value != value else value if isinstance(value, Hashable) else str(value)


def _members(values: Iterable[Any]) -> dict[Hashable, list[int]]:
    members: dict[Hashable, list[int]] = {}
    for row, value in enumerate(values):
        members.setdefault(_label(value), []).append(row)
    return members


def _listed(name: str, wanted: Any) -> tuple[list[Any], bool]:
    """The labels asked for, and whether that was a single one."""
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        return [_label(wanted)], True
    if not (labels := [*map(_label, wanted)]):
        raise PatchkitError(f"{name}= is empty. List at least one label, or leave it out for all.")
    return labels, False


def _check_known(name: str, wanted: Iterable[Any], known: Mapping[Any, Any]) -> None:
    for label in wanted:
        if label not in known:
            raise UnknownKeyError(f"This result has no {name} {label!r}. Pass one or a list of: {_some(known)}.")


def _some(labels: Iterable[Any]) -> str:
    return excerpt(", ".join(map(repr, labels)), 120)[1:-1]


def _along(result: AnyRecord, dim: str, wanted: Any) -> AnyRecord:
    labels, single = _listed(dim, wanted)
    known = {label: index for index, label in enumerate(result.coords[dim])}
    _check_known(dim, labels, known)
    indices, axis = list(dict.fromkeys(known[label] for label in labels)), result.dims.index(dim)
    drop = single and len(result.dims) > 1

    def taken(values: Any, axis: int) -> Any:
        return None if values is None else values.take(indices[0] if drop else indices, axis)

    def relabelled(axes: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        return {d: [own[i] for i in indices] if d == dim else own for d, own in axes.items() if d != dim or not drop}

    numerator, below = taken(result.numerator, axis + 1), result.denominator
    if below is not None:
        below = compact(below)
        shared = below.shape[axis + 1] == 1
        below = (below.squeeze(axis + 1) if drop else below) if shared else taken(below, axis + 1)
    info = {name: value for name, value in result.info.items() if name != "ladder"}
    if dim == "circuit" and "circuits" in info:
        info["circuits"] = {str(label): info["circuits"][str(label)] for label in labels}
    return replace(
        result,
        numerator=numerator,
        denominator=None if below is None else np.broadcast_to(below, numerator.shape),
        coords=relabelled(result.coords),
        ticks=relabelled(result.ticks),
        exact=taken(result.exact, axis),
        estimate=taken(result.estimate, axis),
        info={**info, "selected": info.get("selected", {}) | ({dim: labels[0]} if drop else {})},
    )


def _examples(result: AnyRecord, conditions: Mapping[str, Any]) -> AnyRecord:
    result._need_examples("A subset of examples")
    info = result.info
    kept_columns = {**result.meta, "example": info["kept"]}
    dropped_columns = {**info.get("dropped_meta", {}), "example": _dropped(result)}
    rows, group = set(range(len(result.prompts))), {}
    places: set[int] | None = set(range(len(dropped_columns["example"])))
    for name, wanted in conditions.items():
        labels, single = _listed(name, wanted)
        dropped = _members(dropped_columns[name]) if name in dropped_columns else None
        if name == "example" and all(isinstance(label, bool) for label in labels):
            labels, dropped = _masked(info["kept"], labels), None
        kept = _members(kept_columns[name])
        _check_known(name, labels, {**kept, **(dropped or {})})
        rows &= {row for label in labels for row in kept.get(label, ())}
        if places is not None:
            places = None if dropped is None else places & {p for label in labels for p in dropped.get(label, ())}
        group[name] = labels[0] if single else labels
    if not rows:
        raise PatchkitError(f"No kept example has {excerpt(str(group))[1:-1]}. Ask for less.")
    return _subset(result, np.array(sorted(rows)), None if places is None else sorted(places), group)


def _masked(kept: Sequence[int], mask: Sequence[bool]) -> list[int]:
    if len(mask) != len(kept):
        raise PatchkitError(f"example= has {len(mask)} booleans, but {len(kept)} examples were kept. Give one each.")
    return [index for index, chosen in zip(kept, mask, strict=True) if chosen]


def _dropped(result: Record) -> list[int]:
    """In the order of `info["dropped_meta"]`."""
    return sorted(index for indices in result.info["dropped"].values() for index in indices)


def _subset(result: AnyRecord, rows: Rows, places: Sequence[int] | None, group: Mapping[str, Any]) -> AnyRecord:
    """The kept examples at `rows`, which stand with the dropped ones at `places`, if it is known which those are."""
    numerator = result.numerator[rows]
    below = result.denominator
    if below is not None:
        below = compact(below)
        below = np.broadcast_to(below[rows] if len(below) > 1 else below, numerator.shape)
    baselines = {name: values[rows] for name, values in result.baselines.items()}
    return replace(
        result,
        numerator=numerator,
        denominator=below,
        prompts=[result.prompts[row] for row in rows],
        baselines=baselines,
        meta={column: [values[row] for row in rows] for column, values in result.meta.items()},
        estimate=None,  # a mean over all examples
        info=_recounted(result, rows, places, baselines) | {"group": {**result.info.get("group", {}), **group}},
    )


def _recounted(
    result: Record, rows: Rows, places: Sequence[int] | None, baselines: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    whole, all_dropped = result.info, _dropped(result)
    kept, ours = [whole["kept"][row] for row in rows], {all_dropped[place] for place in places or ()}
    dropped = {why: own for why, indices in whole["dropped"].items() if (own := sorted(ours.intersection(indices)))}
    unassigned = dict(whole.get("dropped_from_whole", {}))
    if places is None:
        unassigned |= {why: unassigned.get(why, 0) + len(indices) for why, indices in whole["dropped"].items()}
    info = {
        **whole,
        **baseline_means(baselines),
        "examples_drawn": len(kept) + len(ours),
        "examples_kept": len(kept),
        "kept": kept,
        "dropped": dropped,
        "shifted": sorted(set(whole["shifted"]).intersection(kept)),
    }
    # A filter's own accuracy is of all that it saw.
    for why, accuracy in _FILTERS.items():
        if why in unassigned:
            info[accuracy] = None
        elif why in whole["dropped"]:
            info[accuracy] = len(kept) / (len(kept) + len(dropped.get(why, ())))
    if unassigned:
        info["dropped_from_whole"] = unassigned
    if "dropped_meta" in whole:
        info["dropped_meta"] = {name: [own[p] for p in places or ()] for name, own in whole["dropped_meta"].items()}
    if whole.get("merged_alternatives"):
        info["merged_alternatives"] = None  # counted for the whole task alone
    return info


def baseline_means(baselines: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """The entries of `info` that follow from the kept examples' baselines; `None` for what is unknown."""
    means = {name: float(values.mean()) if np.isfinite(values).all() else None for name, values in baselines.items()}
    accuracy, gaps = means.pop("correct", None), baselines["clean_logit_diff"]
    over_foil = None if np.isnan(gaps).any() else float((gaps > 0).mean())
    return {**means, "accuracy": accuracy, "accuracy_over_foil": over_foil}
