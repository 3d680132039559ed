"""The figure of a result, of its groups, or of a comparison: its panels and titles."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from weakref import WeakKeyDictionary

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchkit.display import MethodLabels, capitalized, distinct, listed
from patchkit.errors import PatchkitError, check_count
from patchkit.plotting import heat_maps, series
from patchkit.plotting.figures import UsersAxes, make_axes, plain, warn
from patchkit.plotting.plotted import Plotted
from patchkit.plotting.series import Series

# What each of a user's axes shows so far, so that a title is true of every line in it.
_SHOWN: WeakKeyDictionary[Axes, list[Plotted]] = WeakKeyDictionary()


def plot_on_one_scale(
    column: Series, warnings: Sequence[str], ax: UsersAxes, vmax: float | None, top: int, grouped_by: str | None = None
) -> Figure:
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
    notes = _notes(shown, top)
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
    results: Mapping[MethodLabels, Plotted], warnings: Sequence[str], ax: UsersAxes, vmax: float | None, top: int
) -> Figure:
    """A column per metric. Corruptions share a line plot, or a colour scale. The keys are in words."""
    _check(vmax, top)
    columns: dict[str, dict[str | None, Plotted]] = {}
    for (corruption, metric), result in results.items():
        columns.setdefault(metric, {})[corruption] = result
    shown = list(results.values())
    first = shown[0]
    if len(first.dims) == 1:
        size = (5.4 if series.has_bars(first) else 4.4, _height(shown[:: len(columns)], top))
        figure, grid = make_axes(ax, len(columns), min(len(columns), 3), size)
        for axes, (metric, column) in zip(grid, columns.items(), strict=True):
            own = list(column.values())
            series.draw_series(axes, column, _quantity(own), vmax, top, legend=axes is grid[0])
            axes.set_title(plain(metric, 40), size="medium")
    else:
        stacks = [_panels(column) for column in columns.values()]
        size = heat_maps.panel_size(stacks[0][0], alone=False)
        figure, grid = make_axes(ax, len(columns) * len(stacks[0]), len(columns), size)
        for index, (column, stack) in enumerate(zip(columns.values(), stacks, strict=True)):
            heat_maps.draw_heat_maps(grid[index :: len(columns)], stack, _quantity([*column.values()]), "bottom", vmax)
        heat_maps.draw_legend(grid, shown)
    if ax is None:
        figure.suptitle(_heading(_subject(shown), _notes(shown, top), figure.get_figwidth()), size="medium")
    warn(figure, grid[0], ax is None, warnings)
    return figure


def _check(vmax: object, top: int) -> None:
    check_count("top", top)
    if vmax is not None and not (isinstance(vmax, Real) and 0 < float(vmax) < math.inf):
        raise PatchkitError(f"vmax must be a positive number, the largest effect on the scale, not {vmax!r}.")


def _panels(column: Series) -> list[heat_maps.Panel]:
    return [panel for label, result in column.items() for panel in heat_maps.panels_of(result, label or "")]


def _height(shown: Sequence[Plotted], top: int) -> float:
    if not series.has_bars(shown[0]):
        return 3.9
    return 1.5 + (0.13 + 0.06 * len(shown)) * min(top, shown[0].effect.size)


def _quantity(shown: Sequence[Plotted]) -> str:
    names = distinct(name for result in shown for name in result.quantities)
    shortest = min(names, key=len)
    if set(names) == {shortest, f"clean {shortest}"}:
        names = [f"{shortest} (for an ablation, of the clean value)"]
    words = " or ".join(names)
    return f"difference in {words}" if all(result.is_contrast for result in shown) else words


def _subject(shown: Sequence[Plotted]) -> str:
    return listed(distinct(subject for result in shown for subject in result.subjects))


def _title(shown: Sequence[Plotted]) -> str:
    what = _subject(shown)
    how = distinct(corruption for result in shown for corruption in result.corruptions)
    is_named_by_contrast = len(how) > 1 and all(result.is_contrast for result in shown)
    if is_named_by_contrast or not any(result.has_corruption for result in shown):
        return what
    return f"{what}{',' if ',' in what else ''} under {listed(how)}"


def _notes(shown: Sequence[Plotted], top: int) -> list[str]:
    """Which examples are shown, and what the marks mean."""
    examples = " or ".join(distinct(result.examples for result in shown))
    return [examples, *series.key(shown, top)] if len(shown[0].dims) == 1 else [examples]


def _heading(title: str, notes: Sequence[str], inches: float) -> str:
    lines = [capitalized(title), "; ".join(filter(None, notes))]
    return "\n".join(plain(line, max(int(inches * 12), 30)) for line in lines if line)
