"""Which cells or examples `sel` and `groupby` take, and what `info` then says."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Literal, NamedTuple

from patchkit.display import UnknownKeyError
from patchkit.errors import PatchkitError, check_choice, excerpt
from patchkit.facts import Info, Label

# Why a filter drops an example, and the accuracy that it measures on the way.
_FILTERS: dict[str, Literal["accuracy", "accuracy_over_foil"]] = {
    "wrong answer": "accuracy",
    "foil beats answer": "accuracy_over_foil",
}


class ChosenExamples(NamedTuple):
    rows: list[int]  # among the kept examples
    dropped_rows: list[int] | None  # among the dropped ones, if it is known which of those belong here
    group: dict[str, object]  # what was asked for


def label_indices(dim: str, axis: Sequence[Label], wanted: object) -> tuple[list[int], bool]:
    """Where some labels stand on an axis, and whether a single one was asked for."""
    labels, is_single = _asked_for(dim, wanted)
    known = _rows_by_value(axis)
    _check_known(dim, labels, known)
    return [known[label][-1] for label in dict.fromkeys(labels)], is_single


def info_of_cells(whole: Info, dim: str, labels: list[Label], *, drops_axis: bool) -> Info:
    info = whole.copy()
    info.pop("ladder", None)
    if dim == "circuit" and "circuits" in info:
        info["circuits"] = {str(label): info["circuits"][str(label)] for label in labels}
    info["selected"] = info.get("selected", {}) | ({dim: labels[0]} if drops_axis else {})
    return info


def groups(info: Info, meta: Mapping[str, Sequence[object]], column: str) -> dict[Hashable, ChosenExamples]:
    """For each value of a `meta` column, in order of appearance."""
    if not meta:
        raise PatchkitError(f"These examples have no meta, so no column {column!r}. Give each Example a meta= dict.")
    check_choice("meta column", column, list(meta))
    dropped_values = info.get("dropped_meta", {}).get(column)
    dropped = _rows_by_value(dropped_values or [])
    return {
        value: ChosenExamples(rows, None if dropped_values is None else dropped.get(value, []), {column: value})
        for value, rows in _rows_by_value(meta[column]).items()
    }


def matching(info: Info, meta: Mapping[str, Sequence[object]], conditions: Mapping[str, object]) -> ChosenExamples:
    """The examples that meet every condition, on a `meta` column or on `example`."""
    kept_columns = {**meta, "example": info["kept"]}
    dropped_columns: dict[str, Sequence[object]] = {**info.get("dropped_meta", {}), "example": _dropped(info)}
    rows = set(range(len(info["kept"])))
    dropped_rows = set(range(len(dropped_columns["example"])))
    group: dict[str, object] = {}
    knows_dropped = conditions.keys() <= dropped_columns.keys()
    for name, wanted in conditions.items():
        labels, is_single = _asked_for(name, wanted)
        if name == "example" and all(isinstance(label, bool) for label in labels):
            labels = _masked(info["kept"], labels)
            knows_dropped = False
        kept = _rows_by_value(kept_columns[name])
        dropped = _rows_by_value(dropped_columns.get(name, []))
        _check_known(name, labels, kept | dropped)
        rows &= {row for label in labels for row in kept.get(label, ())}
        dropped_rows &= {row for label in labels for row in dropped.get(label, ())}
        group[name] = labels[0] if is_single else labels
    if not rows:
        raise PatchkitError(f"No kept example has {excerpt(str(group))[1:-1]}. Ask for less.")
    return ChosenExamples(sorted(rows), sorted(dropped_rows) if knows_dropped else None, group)


def info_of_examples(whole: Info, chosen: ChosenExamples) -> Info:
    """With every count taken anew."""
    kept = [whole["kept"][row] for row in chosen.rows]
    dropped_rows = chosen.dropped_rows or []
    all_dropped = _dropped(whole)
    ours = {all_dropped[row] for row in dropped_rows}
    by_reason = {why: sorted(ours.intersection(indices)) for why, indices in whole["dropped"].items()}
    info = whole | Info(
        examples_drawn=len(kept) + len(ours),
        examples_kept=len(kept),
        kept=kept,
        dropped={why: indices for why, indices in by_reason.items() if indices},
        shifted=sorted(set(whole["shifted"]).intersection(kept)),
        group=whole.get("group", {}) | chosen.group,
    )
    unassigned = dict(whole.get("dropped_from_whole", {}))
    if chosen.dropped_rows is None:
        unassigned |= {why: unassigned.get(why, 0) + len(indices) for why, indices in whole["dropped"].items()}
    if unassigned:
        info["dropped_from_whole"] = unassigned
    # A filter's own accuracy is of all that it saw.
    for why, accuracy in _FILTERS.items():
        if why in unassigned:
            info[accuracy] = None
        elif why in by_reason:
            info[accuracy] = len(kept) / (len(kept) + len(by_reason[why]))
    if "dropped_meta" in whole:
        info["dropped_meta"] = {name: [own[row] for row in dropped_rows] for name, own in whole["dropped_meta"].items()}
    if whole.get("merged_alternatives"):
        info["merged_alternatives"] = None  # counted for the whole task alone
    return info


def some_of(labels: Iterable[object]) -> str:
    return excerpt(", ".join(map(repr, labels)), 120)[1:-1]


def _as_key(value: object) -> Hashable:
    """A list is what a file makes of a tuple, and NaN is a table's missing value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_as_key, value))
    if value != value:
        return None
    return value if isinstance(value, Hashable) else str(value)


def _rows_by_value(values: Iterable[object]) -> dict[Hashable, list[int]]:
    rows: dict[Hashable, list[int]] = {}
    for row, value in enumerate(values):
        rows.setdefault(_as_key(value), []).append(row)
    return rows


def _asked_for(name: str, wanted: object) -> tuple[list[Hashable], bool]:
    """The labels, and whether that was a single one."""
    wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        return [_as_key(wanted)], True
    labels = list(map(_as_key, wanted))
    if not labels:
        raise PatchkitError(f"{name}= is empty. List at least one label, or leave it out for all.")
    return labels, False


def _check_known(name: str, wanted: Iterable[Hashable], known: Mapping[Hashable, object]) -> None:
    for label in wanted:
        if label not in known:
            raise UnknownKeyError(f"This result has no {name} {label!r}. Pass one or a list of: {some_of(known)}.")


def _masked(kept: Sequence[int], mask: Sequence[object]) -> list[Hashable]:
    if len(mask) != len(kept):
        raise PatchkitError(f"example= has {len(mask)} booleans, but {len(kept)} examples were kept. Give one each.")
    return list(compress(kept, mask))


def _dropped(info: Info) -> list[int]:
    """In the order of `info["dropped_meta"]`."""
    return sorted(index for indices in info["dropped"].values() for index in indices)
