"""The difference between two results."""

from dataclasses import replace
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.results.record import AnyRecord, Record, check_one_grid, described, pairing
from patchkit.results.words import parts, titles


def contrast(a: AnyRecord, b: AnyRecord) -> AnyRecord:
    """The effects of `a` minus those of `b`, as a `Result` with intervals, findings and a plot.

    Examples are paired where both results have the same prompts, and are otherwise treated as independent.

    Args:
        a: A result, such as a group, a task or a model.
        b: Another, of the same cells and metric.
    """
    for side in a, b:
        if not isinstance(side, Record) or side.sides:
            found = "a contrast" if isinstance(side, Record) else f"a {type(side).__name__}"
            raise PatchkitError(f"contrast takes the Results of two sweeps or groups, not {found}. Pick one of each.")
    check_one_grid([("The first result", a), ("the second", b)])
    if a.info["metric"] != b.info["metric"]:
        raise PatchkitError(
            f"{a.info['metric']} and {b.info['metric']} are in different units, so their difference means nothing. "
            "Use one metric in both, or set them side by side with Comparison.summary."
        )
    shared = {name: value for name, value in a.info.items() if name in b.info and b.info[name] == value}
    return replace(
        a,
        numerator=(a.effect - b.effect)[None],
        denominator=None,
        info={**shared, "contrast": {"names": _names(a, b), "paired": pairing(a, b).paired}},
        prompts=[],
        baselines={},
        meta={},
        ticks={dim: ticks for dim, ticks in a.ticks.items() if b.ticks.get(dim) == ticks},
        exact=a.exact & b.exact,
        estimate=None,
        sides=(a, b),
    )


def _names(a: Record, b: Record) -> list[str]:
    """Each side by what sets it apart."""
    differing = [pair for pair in zip(_marks(a.info), _marks(b.info), strict=True) if pair[0] != pair[1]]
    return [", ".join(marks) for marks in zip(*differing, strict=True)] or ["first", "second"]


def _marks(info: dict[str, Any]) -> list[str]:
    return [
        described(info.get("group", {})) or "all examples",
        info["model"],
        parts.task(info["task_facts"]) or "our own task",
        parts.corruption(info),
        titles.subject(info),
        info["method"],
    ]
