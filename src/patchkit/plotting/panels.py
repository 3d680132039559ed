"""The figure of a result, of its groups, or of a comparison: its panels and titles."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal
from weakref import WeakKeyDictionary

from patchkit.display import MethodLabels, listed
from patchkit.errors import PatchkitError, check_count
from patchkit.plotting import heat_maps, series
from patchkit.plotting.figures import make_axes, plain, warn
from patchkit.plotting.series import Series
from patchkit.results.record import Record, described
from patchkit.results.subsets import select
from patchkit.results.words import parts, titles

# What each of a user's axes shows so far, so that a title is true of every line in it.
_SHOWN: WeakKeyDictionary[Any, list[Record]] = WeakKeyDictionary()


def plot_result(result: Record, ax: Any, label: str | None, vmax: float | None, top: int) -> Any:
    result = _squeezed(result)
    column = {label if len(result.dims) == 1 else None: result}
    return _plot_column(column, None, [f"Warning: {warning}" for warning in result.warnings], ax, vmax, top)


def plot_groups(
    name: str, groups: Mapping[Any, Record], warnings: Sequence[str], ax: Any, vmax: float | None, top: int
) -> Any:
    column: Series = {f"{value} ({titles.counted(result)})": _squeezed(result) for value, result in groups.items()}
    return _plot_column(column, name, warnings, ax, vmax, top)


def _plot_column(
    column: Series, grouped_by: str | None, warnings: Sequence[str], ax: Any, vmax: float | None, top: int
) -> Any:
    """Results that measure one quantity, on one scale."""
    _check(vmax, top)
    shown = list(column.values())
    if len(shown[0].dims) == 1:
        figure, grid = make_axes(ax, 1, 1, (6.0, _height(shown, top)))
        earlier = _SHOWN.get(grid[0], []) if grid[0].lines else []
        shown = [*earlier, *shown]
        series.draw_series(grid[0], column, _quantity(shown), vmax, top, earlier=len(earlier))
        _SHOWN[grid[0]] = shown
    else:
        panels = _panels(column)
        size = heat_maps.panel_size(panels[0], alone=len(panels) == 1)
        figure, grid = make_axes(ax, len(panels), min(len(panels), 4), size)
        heat_maps.draw_heat_maps(grid, panels, _quantity(shown), "right", vmax)
    title = _title(shown) + (f", by {grouped_by}" if grouped_by else "")
    notes = [_examples(shown, grouped_by), *_key(shown, top)]
    if len(grid) == 1:
        inches = figure.get_figwidth() - 1 if ax is None else grid[0].bbox.width / figure.dpi
        panel = panels[0].title if len(shown[0].dims) > 1 else ""
        grid[0].set_title(_heading(title, [panel, *notes], inches), size="medium")
    elif ax is None:
        figure.suptitle(_heading(title, notes, figure.get_figwidth()), size="medium")
    if len(shown[0].dims) > 1:
        heat_maps.draw_legend(grid, shown)
    warn(figure, grid[0], ax is None, warnings)
    return figure


def plot_comparison(
    results: Mapping[MethodLabels, Record], warnings: Sequence[str], ax: Any, vmax: float | None, top: int
) -> Any:
    """A column per metric. Corruptions share a line plot, or a colour scale."""
    _check(vmax, top)
    results = {method: _squeezed(result) for method, result in results.items()}
    columns: dict[str, dict[str | None, Record]] = {}
    corruptions = _in_words(results, "corruption")
    for (corruption, metric), result in results.items():
        columns.setdefault(metric, {})[corruptions[corruption]] = result
    shown = list(results.values())
    first = shown[0]
    if len(first.dims) == 1:
        size = (4.4 + series.has_bars(first), _height(shown[:: len(columns)], top))
        figure, grid = make_axes(ax, len(columns), min(len(columns), 3), size)
        for axes, (metric, column) in zip(grid, columns.items(), strict=True):
            own = list(column.values())
            series.draw_series(axes, column, _quantity(own), vmax, top, legend=axes is grid[0])
            axes.set_title(plain(_in_words(results, "metric")[metric], 40), size="medium")
    else:
        stacks = [_panels(column) for column in columns.values()]
        size = heat_maps.panel_size(stacks[0][0], alone=False)
        figure, grid = make_axes(ax, len(columns) * len(stacks[0]), len(columns), size)
        for index, (column, stack) in enumerate(zip(columns.values(), stacks, strict=True)):
            heat_maps.draw_heat_maps(grid[index :: len(columns)], stack, _quantity([*column.values()]), "bottom", vmax)
        heat_maps.draw_legend(grid, shown)
    if ax is None:
        title = listed(_distinct(map(titles.subject, _infos(shown))))
        figure.suptitle(_heading(title, [_examples(shown), *_key(shown, top)], figure.get_figwidth()), size="medium")
    warn(figure, grid[0], ax is None, warnings)
    return figure


def _in_words(results: Mapping[MethodLabels, Record], part: Literal["corruption", "metric"]) -> dict[str, str]:
    """For each label of a comparison."""
    words = parts.corruption if part == "corruption" else parts.metric
    found = {}
    for (corruption, metric), result in results.items():
        label = corruption if part == "corruption" else metric
        info = result._sweeps[0].info
        found[label] = words(info) if label == info["labels"][part] else label
    return parts.told_apart(found)


def _check(vmax: object, top: int) -> None:
    check_count("top", top)
    if vmax is not None and not (isinstance(vmax, Real) and 0 < float(vmax) < math.inf):
        raise PatchkitError(f"vmax must be a positive number, the largest effect on the scale, not {vmax!r}.")


def _squeezed(result: Record) -> Record:
    """The features or directions of one layer read better as bars or points than as a map of one row."""
    if result.dims[-1] not in ("feature", "direction"):
        return result
    return select(result, {dim: result.coords[dim][0] for dim in result.dims[:-1] if len(result.coords[dim]) == 1})


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _panels(column: Series) -> list[heat_maps.Panel]:
    return [panel for label, result in column.items() for panel in heat_maps.panels_of(result, label or "")]


def _height(shown: Sequence[Record], top: int) -> float:
    if not series.has_bars(shown[0]):
        return 3.9
    return 1.5 + (0.13 + 0.06 * len(shown)) * min(top, shown[0].effect.size)


def _key(shown: Sequence[Record], top: int) -> list[str]:
    return series.key(shown, top) if len(shown[0].dims) == 1 else []


def _infos(shown: Sequence[Record]) -> list[parts.Info]:
    return [side.info for result in shown for side in result._sweeps]


def _quantity(shown: Sequence[Record]) -> str:
    names = _distinct(map(titles.quantity, _infos(shown)))
    shortest = min(names, key=len)
    if set(names) == {shortest, f"clean {shortest}"}:
        names = [f"{shortest} (for an ablation, of the clean value)"]
    return "difference in " * all(result.sides for result in shown) + " or ".join(names)


def _title(shown: Sequence[Record]) -> str:
    infos = _infos(shown)
    what = listed(_distinct(map(titles.subject, infos)))
    how = _distinct(map(parts.corruption, infos))
    is_named_by_contrast = len(how) > 1 and all(result.sides for result in shown)
    if is_named_by_contrast or not any(map(parts.has_corruption, infos)):
        return what
    return f"{what}{',' if ',' in what else ''} under {listed(how)}"


def _examples(shown: Sequence[Record], grouped_by: str | None = None) -> str:
    """Which examples and how many, but for what each group's own label says."""

    def own(result: Record) -> str:
        sides = " minus ".join(result.info["contrast"]["names"]) if result.sides else ""
        group = described({name: value for name, value in result.info.get("group", {}).items() if name != grouped_by})
        return "; ".join(filter(None, [sides, group, "" if grouped_by else titles.counted(result)]))

    return " or ".join(_distinct(map(own, shown)))


def _heading(title: str, notes: Sequence[str], inches: float) -> str:
    lines = [parts.capitalized(title), "; ".join(filter(None, notes))]
    return "\n".join(plain(line, max(int(inches * 12), 30)) for line in lines if line)
