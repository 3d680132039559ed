"""The sentences of a methods paragraph that say what was corrupted and patched."""

import re
from collections.abc import Iterator, Sequence
from typing import cast

from patchkit.coords import AxisLabels, cell_count
from patchkit.display import capitalized, listed, number, quantified, quoted, some
from patchkit.facts import Info, Label, PatchFacts
from patchkit.results.words import generation, parts, patches, titles
from patchkit.results.words.parts import MOST_NAMED

_COUNTED_AXES = ("position", "head", "neuron", "expert", "direction", "feature")
_MOST_KINDS = 12
_MOST_ENDS = 12


def sentences(info: Info, coords: AxisLabels) -> Iterator[str]:
    kinds = patches.shown_kinds(info, coords)
    yield from _corruption(info)
    if info["given_patches"]:
        clauses = [patches.clause(kind, info) for kind in info["given_patches"]]
        yield f"As fixed patches in every run, baselines included, we {'; we '.join(clauses)}."
    if info["verb"] == "faithfulness":
        yield from _circuits(info, coords)
    elif info["verb"] == "edge_sweep":
        yield _edges(info, coords)
    else:
        yield from _patches(info, coords, kinds)
    if any(kind["value"]["combination"] in ("feature", "features") for kind in kinds + info["given_patches"]):
        yield "A change of features was decoded and added to the activation, which kept the reconstruction error."
    if _is_random(info):
        yield f"We averaged over {quantified(info['draws'], 'draw')} for each example, with seed {info['seed']}."
    yield from _continuation(info, kinds)


def _corruption(info: Info) -> Iterator[str]:
    """An ablation is told with the patches that write it."""
    found = info["corruption_facts"]
    if found["kind"] == "token replacement":
        yield "We corrupted each prompt by replacing it with its counterfactual (symmetric token replacement)."
    elif found["kind"] == "noise":
        std = number(cast(float, info["noise_std"]))
        scale = f" ({found['scale']:g} × that of the prompts' embeddings)" if "scale" in found else ""
        yield (
            f"We corrupted each prompt by adding Gaussian noise to the embeddings of "
            f"{parts.position(found['span'])}, with a standard deviation of {std}{scale}."
        )
    elif found["kind"] == "own":
        yield f"We corrupted each prompt with {parts.own('function', found['function'], found['label'])}."
    if info.get("align") and found["kind"] in ("token replacement", "own"):
        yield (
            "Where a prompt and its counterfactual differed in length or words had moved, unchanged words were paired "
            "with themselves and changed words from their ends, and tokens with no partner were not patched."
        )


def _is_random(info: Info) -> bool:
    resamples = any(kind["value"]["source"]["kind"] == "resample" for kind in info["patches"])
    is_sampled = "generation" in info and info["generation"]["temperature"] > 0
    return resamples or is_sampled or info["corruption_facts"]["kind"] in ("noise", "own")


def _patches(info: Info, coords: AxisLabels, kinds: list[PatchFacts]) -> Iterator[str]:
    name = f" ({quoted(info['grid']['name'])})" if info["grid"]["name"] else ""
    yield f"We measured {quantified(cell_count(coords), 'intervention')}{name}{_axes(info, coords)}."
    clauses = [f"{patches.condition(kind)}we {patches.clause(kind, info)}" for kind in kinds[:_MOST_KINDS]]
    if len(kinds) > _MOST_KINDS:
        clauses.append(f"we made {len(kinds) - _MOST_KINDS:,} more kinds of patch")
    yield f"In the {patches.patched_run(info)} run{_direction(info, kinds)}, {'; '.join(clauses)}."
    width = info["grid"]["width"] or 1
    if width > 1:
        yield f"A layer stands for {_window(width)}, which were patched together."
    if summed := info.get("summed"):
        yield f"We patched one layer at a time, and report for each layer the sum of the effects in {_window(summed)}."
    if info.get("receivers"):
        yield (
            f"The change reached only {titles.receivers(info)}, while other heads were held fixed and MLPs "
            "recomputed (path patching)."
        )


def _window(width: int) -> str:
    return f"a window of {width} layers (starting {width // 2} before it, and clipped at the model's ends)"


def _direction(info: Info, kinds: list[PatchFacts]) -> str:
    """The usual names, where some patch does what they say."""
    other_run = "clean" if info["direction"] == "denoise" else "corrupted"
    if not any(kind["value"]["source"]["kind"] == other_run for kind in kinds):
        return ""
    return " (denoising)" if info["direction"] == "denoise" else " (noising)"


def _axes(info: Info, coords: AxisLabels) -> str:
    fixed = {dim: labels[0] for dim, labels in coords.items() if len(labels) == 1}
    fixed |= info.get("selected", {})
    words = f" at {listed([f'{dim} {parts.labels([label])}' for dim, label in fixed.items()])}" if fixed else ""
    swept = [_axis(dim, labels) for dim, labels in coords.items() if dim not in fixed]
    return f"{words}, one for each {listed(swept)}" if swept else words


def _axis(dim: str, labels: Sequence[Label]) -> str:
    if dim in _COUNTED_AXES:
        return f"{dim} ({len(labels):,} in all)"
    if dim == "strength":  # a range of whole numbers would pass for all between them
        return f"{dim} ({parts.labels([float(own) if isinstance(own, int) else own for own in labels])})"
    name = dim if dim == "layer" else f"value of {quoted(dim)}"
    return f"{name} ({parts.labels(labels)})"


def _written(info: Info) -> str:
    source = info["patches"][0]["value"]["source"]
    return "the corrupted run's activations" if source["kind"] == "corrupted" else patches.written(source)


def _edges(info: Info, coords: AxisLabels) -> str:
    chosen = ""
    for word, end in ("from", "senders"), ("to", "receivers"):
        if names := info.get("edge_ends", {}).get(end):
            chosen += f" {word} {some([*map(_node, names)], _MOST_ENDS)}"
    return (
        f"We measured {quantified(cell_count(coords), 'edge')}{chosen}; an edge leads from the input, a head or an MLP "
        "to a later head's query, key or value, an MLP or the logits. In the clean run, we replaced what that edge "
        f"alone carried, at all tokens, with {_written(info)}."
    )


def _node(name: str) -> str:
    """Such as "head 5.5" for "a5.h5"."""
    if head := re.fullmatch(r"a(\d+)\.h(\d+)(?:<([qkv])>)?", name):
        return f"{titles.HEAD_INPUTS.get(head[3], 'head')} {head[1]}.{head[2]}"
    return f"MLP {name[1:]}" if name.startswith("m") else f"the {name}"


def _circuits(info: Info, coords: AxisLabels) -> Iterator[str]:
    sites = listed([patches.SITES.get(site, site) for site in info["sites"]])
    yield f"We ran each clean prompt with all {sites} outside the circuit replaced with {_written(info)}."
    records = info.get("circuits", {})
    if "ladder" in info and len(records) > 1 and records.keys() == set(info["ladder"]["labels"]):
        sizes = listed([f"{size:,}" for size in info["ladder"]["sizes"]])
        largest = records[info["ladder"]["labels"][-1]]
        yield f"We took circuits of the sizes {sizes} from one ranking; the largest had {largest['selection']}."
        return
    if len(coords["circuit"]) > 1:
        yield f"We measured {len(coords['circuit']):,} circuits."
    for label, record in list(records.items())[:MOST_NAMED]:
        name = "the circuit" if len(records) == 1 else f"the circuit {quoted(label)}"
        selection = f": we selected {record['selection']}" if record["selection"] else ""
        yield f"{capitalized(name)} had {record['size']}{selection}."
    others = [record["members"] for record in records.values()][MOST_NAMED:]
    if others:
        yield f"The others had {min(others):,} to {max(others):,} members."


def _continuation(info: Info, kinds: list[PatchFacts]) -> Iterator[str]:
    if "generation" in info:
        yield generation.decoding(info)
        if info["generation"]["new_tokens"] > 1:
            yield patches.in_continuation(kinds, "patches")
            if info["given_patches"]:
                yield patches.in_continuation(info["given_patches"], "fixed patches")
        return
    if "example_facts" not in info:  # an older file, which does not say whether there was one
        yield "A patch of the prompt's last token also covered any tokens of the answer that the model read after it."
        return
    count = sum(example["continues"] for example in parts.notable_examples(info))
    if not count:
        return
    yield (
        f"In {quantified(count, 'example')} an answer or foil had several tokens, which the model read after the "
        "prompt to score it whole."
    )
    if info["verb"] != "faithfulness" or info["sites"] == ["edge"]:
        yield patches.in_continuation(kinds, "patches")
    elif kinds[0]["places"][0]["onward"] == "never":
        yield "Nothing was replaced at those tokens."
    else:
        yield (
            "What lay outside the circuit was replaced at those tokens too, and a member was kept there if it covered "
            "the prompt's last token."
        )
    if info["given_patches"]:
        yield patches.in_continuation(info["given_patches"], "fixed patches")
