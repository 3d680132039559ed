"""What printing a result shows."""

from collections.abc import Iterator

import numpy as np

from patchkit.display import DisplayBlock, number
from patchkit.results.ranking import Ranking
from patchkit.results.record import Record, described
from patchkit.results.words import parts, patches, titles

_PLACES = {"layer", "position", "head", "neuron", "direction", "feature", "edge"}
_MOST_IN_ORDER = 50
_LARGEST = 5


def setting(result: Record) -> list[str]:
    """What was patched, in which model and on how many examples."""
    return list(dict.fromkeys(line for side in result._sweeps for line in _setting(side)))


def _setting(result: Record) -> Iterator[str]:
    info = result.info
    grid = " × ".join(f"{dim} ({len(labels):,})" for dim, labels in result.coords.items())
    what = parts.capitalized(titles.subject(info))
    yield f"{what}, in the {patches.patched_run(info)} run, over {grid}"
    if "example_facts" not in info:  # an older file tells these as code alone
        yield from (f"{name.capitalize()}: {'; '.join(info[name])}" for name in ("values", "given") if info.get(name))
    elif info["given_patches"]:
        yield f"Given: {'; '.join(patches.clause(kind, info) for kind in info['given_patches'])}"
    if info["method"] == "integrated":
        yield f"Integrated gradients{titles.integration(info)}"
    used = info.get("precision", info["dtype"])
    arithmetic = "" if used == info["dtype"] else f", computed in {used}"
    yield f"{info['model']} in {info['dtype']}{arithmetic}; {_examples(result)}"
    if info.get("pooled"):
        yield f"Values for each example were not kept, but pooled into {info['pooled']} random batches."


def _examples(result: Record) -> str:
    info = result.info
    words = f"{info['examples_kept']} of {info['examples_drawn']} examples kept"
    if info.get("group"):
        words += f" where {described(info['group'])}"
    if result._effects.examples < len(result.prompts):
        words += f", {result._effects.examples} of them distinct"
    dropped = [f"{len(indices)} dropped: {reason}" for reason, indices in info["dropped"].items()]
    dropped += [f"{n} dropped from the whole task: {why}" for why, n in info.get("dropped_from_whole", {}).items()]
    return "; ".join([words, *dropped])


def of_contrast(result: Record, detected: int) -> list[DisplayBlock]:
    contrast = result.info["contrast"]
    names = " minus ".join(contrast["names"])
    how = "paired" if contrast["paired"] else "treated as independent"
    return [
        f"Contrast in {titles.quantity(result.sides[0].info)}: {names}; examples are {how}",
        *setting(result),
        f"detected() finds {detected:,} of {result.effect.size:,} cells.",
        *_cells(result),
    ]


def of_sweep(result: Record) -> list[DisplayBlock]:
    info = result.info
    under = f" under {parts.corruption(info)}" if parts.has_corruption(info) else ""
    if info["direction"] is None:
        under = ", with no corruption"
    baselines = f"P(answer) is {number(info['clean_probability'])} clean"
    if titles.has_corrupted_run(info):
        other = "with the empty circuit" if info.get("verb") == "faithfulness" else "corrupted"
        baselines += f" and {number(info['corrupted_probability'])} {other}"
    if info["noise_std"]:
        baselines += f"; noise std {number(info['noise_std'])}"
    blocks: list[DisplayBlock] = [f"Result: {titles.quantity(info)}{under}", *setting(result), baselines]
    if "verification" in info:
        whole = "In the whole sweep: " if "group" in info or "selected" in info else ""
        blocks.append(whole + info["verification"]["verdict"])
    return [*blocks, *_cells(result)]


def _cells(result: Record) -> list[DisplayBlock]:
    """A curve, such as a ladder or a range of doses, is read along its axis. Places are read by their effect."""
    size = result.effect.size
    if len(result.dims) == 1 and result.dims[0] not in _PLACES and size <= _MOST_IN_ORDER:
        return [*Ranking(result, np.arange(size))._blocks()]
    return [*Ranking(result, result._effects.by_size[:_LARGEST])._blocks()]
