"""What printing a result shows."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from patchkit.coords import AxisLabels, CellIndices
from patchkit.display import capitalized, described, number
from patchkit.facts import ContrastFacts, Info
from patchkit.results.words import direct, generation, parts, patches, titles

_PLACES = {"layer", "position", "head", "neuron", "expert", "direction", "feature", "edge"}
_MOST_IN_ORDER = 50
_LARGEST = 5


def setting(info: Info, coords: AxisLabels, distinct_examples: int) -> Iterator[str]:
    """What was patched, in which model and on how many examples."""
    grid = " × ".join(f"{dim} ({len(labels):,})" for dim, labels in coords.items())
    what = capitalized(titles.subject(info))
    yield f"{what}, in the {patches.patched_run(info)} run, over {grid}"
    if "example_facts" not in info:  # an older file tells these as code alone
        yield from (f"{name.capitalize()}: {'; '.join(info[name])}" for name in ("values", "given") if info.get(name))
    elif info["given_patches"]:
        yield f"Given: {'; '.join(patches.clause(kind, info) for kind in info['given_patches'])}"
    if info["method"] == "integrated":
        yield f"Integrated gradients{titles.integration(info)}"
    used = info.get("precision", info["dtype"])
    arithmetic = "" if used == info["dtype"] else f", computed in {used}"
    yield f"{info['model']} in {info['dtype']}{arithmetic}; {_examples(info, distinct_examples)}"
    if info.get("pooled"):
        yield f"Values for each example were not kept, but pooled into {info['pooled']} random batches."


def _examples(info: Info, distinct_examples: int) -> str:
    words = f"{info['examples_kept']} of {info['examples_drawn']} examples kept"
    if info.get("group"):
        words += f" where {described(info['group'])}"
    if distinct_examples < len(info["kept"]):
        words += f", {distinct_examples} of them distinct"
    dropped = [f"{len(indices)} dropped: {reason}" for reason, indices in info["dropped"].items()]
    dropped += [f"{n} dropped from the whole task: {why}" for why, n in info.get("dropped_from_whole", {}).items()]
    return "; ".join([words, *dropped])


def contrast_heading(contrast: ContrastFacts, first_side: Info) -> str:
    how = "paired" if contrast["paired"] else "treated as independent"
    return f"Contrast in {titles.quantity(first_side)}: {' minus '.join(contrast['names'])}; examples are {how}"


def of_sweep(info: Info, setting: list[str]) -> list[str]:
    under = f" under {parts.corruption(info)}" if parts.has_corruption(info) else ""
    if info["direction"] is None and not direct.is_direct(info):
        under = ", with no corruption"
    baselines = generation.baselines(info) if "generation" in info else _probabilities(info)
    if info["noise_std"]:
        baselines += f"; noise std {number(info['noise_std'])}"
    lines = [f"Result: {titles.quantity(info)}{under}", *setting, baselines]
    if "verification" in info:
        whole = "In the whole sweep: " if "group" in info or "selected" in info else ""
        lines.append(whole + info["verification"]["verdict"])
    return lines


def _probabilities(info: Info) -> str:
    clean = info["clean_probability"]
    baselines = "P(answer) is unknown, for lack of answers" if clean is None else f"P(answer) is {number(clean)} clean"
    if clean is not None and titles.has_corrupted_run(info):
        other = "with the empty circuit" if info["verb"] == "faithfulness" else "corrupted"
        baselines += f" and {number(cast(float, info['corrupted_probability']))} {other}"
    return baselines


def shown_cells(dims: tuple[str, ...], by_size: CellIndices) -> CellIndices:
    """A curve, such as a ladder or a range of doses, is read along its axis. Places are read by their effect."""
    is_curve = len(dims) == 1 and dims[0] not in _PLACES and len(by_size) <= _MOST_IN_ORDER
    return np.sort(by_size) if is_curve else by_size[:_LARGEST]
