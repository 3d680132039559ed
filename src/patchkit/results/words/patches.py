"""Words for the kinds of patch that a result records: a few for a title, and a clause for a paragraph."""

from collections.abc import Mapping, Sequence

from patchkit import sites
from patchkit.display import distinct, listed, quantified, quoted, some
from patchkit.facts import Info, Label, PatchFacts, PositionName, SourceFacts
from patchkit.results.words import parts
from patchkit.results.words.parts import MOST_NAMED
from patchkit.sites import UNIT_AXIS

SITES = {name: site.activations for name, site in sites.SITES.items()} | {"edge": "edges"}
_OF_UNITS = {"head": "the outputs", "neuron": "the activations", "expert": "the weighted outputs"}
_PARTS = {
    "direction": "the component along one direction of ",
    "directions": "a subspace of rank {rank} of ",
    "feature": "one autoencoder feature of ",
    "features": "all autoencoder features of ",
}
_PARTS_IN_BRIEF = {
    "direction": "directions of ",
    "directions": "a subspace of ",
    "feature": "features of ",
    "features": "all features of ",
}
_MOST_PLACES = 12  # that a paragraph names
_WRITTEN_IN_BRIEF = {
    "clean": "from the clean run",
    "corrupted": "from the corrupted run",
    "zero": "set to zero",
    "mean": "set to a mean",
    "resample": "resampled",
    "tensor": "set to supplied values",
}
_ELSEWHERE = {"model": "model", "over": "prompt", "layers": "layer", "at": "position"}


def patched_run(info: Info) -> str:
    return "corrupted" if info["direction"] == "denoise" else "clean"


def shown_kinds(info: Info, coords: Mapping[str, Sequence[Label]] | None = None) -> list[PatchFacts]:
    """Those of the cells that `sel` has left."""
    left = {**(coords or {}), **{dim: [label] for dim, label in info.get("selected", {}).items()}}
    return [
        kind
        for kind in info["patches"]
        if all(set(labels).intersection(left.get(dim, labels)) for dim, labels in kind.get("only", {}).items())
    ]


def in_brief(kind: PatchFacts, info: Info) -> str:
    """Such as "MLP outputs across 3 layers at the last token, set to zero"."""
    value = kind["value"]
    what = _PARTS_IN_BRIEF.get(value["combination"], "") + _activations(kind, _layers_in_brief(kind, info), MOST_NAMED)
    source = value["source"]["kind"]
    if value["combination"] == "function":
        name = value["function"]["name"]
        return f"{what} changed by {quoted(name) if name else 'a function'}"
    if value["combination"] == "steer":
        strengths = kind.get("strengths", ())
        return f"{what} steered with strength {strengths[0]:g}" if len(strengths) == 1 else f"{what} steered"
    if _is_removal(kind):
        return f"{what} removed"
    if _is_knockout(kind):
        return f"blocking {what}"
    if value["is_default"] or source == "unknown":
        return what
    if source == "elsewhere":
        others = [name for key, name in _ELSEWHERE.items() if key in value["source"]]
        return f"{what} taken from another {listed(others)}"
    return f"{what} held fixed" if source == patched_run(info) else f"{what} {_WRITTEN_IN_BRIEF[source]}"


def _layers_in_brief(kind: PatchFacts, info: Info) -> str:
    if width := info["grid"]["width"]:
        return f" across {width} layers" if width > 1 else ""
    together = kind.get("layers_together", 1)
    return f" in up to {together} layers" if together > 1 else ""


def clause(kind: PatchFacts, info: Info) -> str:
    """What follows "we", such as "set MLP outputs at the last token to zero"."""
    value = kind["value"]
    what = _PARTS.get(value["combination"], "").format(rank=value.get("rank")) + _activations(kind, _layers(kind))
    source = value["source"]
    if value["combination"] == "function":
        other = "" if source["kind"] == "nothing" else f", which could also read the {source['kind']} run's"
        return f"changed {what} with {parts.own('function', value['function'])}{other}"
    if value["combination"] == "steer":
        return f"added vectors that we supplied, times {_strength(kind)}, to {what}"
    if _is_removal(kind):
        return f"projected out {what}"
    if _is_knockout(kind):
        return f"blocked {what} before the softmax, so that the remaining attention was renormalized"
    if source["kind"] == "zero":
        return f"set {what} to zero"
    if source["kind"] == "unknown":
        return f"patched {what} under {parts.corruption(info)}" if value["is_default"] else f"patched {what}"
    if source["kind"] == patched_run(info):
        return f"held {what} fixed, as in the {source['kind']} run without patches"
    return f"replaced {what} with {written(source)}"


def _strength(kind: PatchFacts) -> str:
    if "strengths" not in kind:
        return "the strength"
    strengths = kind["strengths"]
    if len(strengths) > _MOST_PLACES:
        return f"one of {len(strengths):,} strengths from {strengths[0]:g} to {strengths[-1]:g}"
    return f"a strength of {' or '.join(f'{own:g}' for own in strengths)}"


def written(source: SourceFacts) -> str:
    if source["kind"] in ("clean", "corrupted"):
        return f"the {source['kind']} run's"
    if source["kind"] == "zero":
        return "zeros"
    if source["kind"] == "tensor":
        return "values that we supplied"
    if source["kind"] == "elsewhere":
        return _elsewhere(source)
    if source["kind"] == "resample":
        return f"the activations of another prompt, drawn at random from {_reference(source)}"
    if "by" in source:
        return f"the mean at each position over those of {_reference(source)} with the same {quoted(source['by'])}"
    return f"the mean over the patched positions of {_reference(source)}"


def _elsewhere(source: SourceFacts) -> str:
    words = "those"
    if "model" in source:
        words += f" of another model ({source['model']})" if source["model"] else " of another model"
    if layers := source.get("layers"):
        words += f" in {'one of layers' if len(layers) > 1 else 'layer'} {parts.numbers(layers)}"
    if "at" in source:
        words += f" at {parts.positions(source['at'])}"
    if "over" not in source:
        return f"{words} on the clean prompt"
    return f"{words} on {'the corresponding one of ' if source['over']['count'] > 1 else ''}{_reference(source)}"


def _reference(source: SourceFacts) -> str:
    if "over" not in source:
        return "the task's prompts"
    over = source["over"]
    words = quantified(over["count"], "reference prompt")
    if over["sample"]:
        words += f" (such as {quoted(over['sample'])})"
    task = parts.task(over["task"])
    return f"{words} of {task}" if task else words


def condition(kind: PatchFacts) -> str:
    """Which cells have the patch, or nothing if all do."""
    phrases = [f"{quoted(dim)} was {_any_of(labels)}" for dim, labels in kind.get("only", {}).items()]
    return f"where {listed(phrases)}, " if phrases else ""


def _any_of(labels: Sequence[Label]) -> str:
    if len(labels) <= MOST_NAMED:
        return " or ".join(quoted(label) if isinstance(label, str) else str(label) for label in labels)
    return f"one of {parts.labels(labels)}"


def _is_removal(kind: PatchFacts) -> bool:
    value = kind["value"]
    return value["combination"] == "directions" and value["source"]["kind"] == "zero" and not value["is_default"]


def _is_knockout(kind: PatchFacts) -> bool:
    return kind["value"]["source"]["kind"] == "zero" and any(place["keys"] for place in kind["places"])


def _activations(kind: PatchFacts, layers: str, most: int = _MOST_PLACES) -> str:
    at = _one_of([place["positions"] for place in kind["places"]], most)
    keys = [place["keys"] for place in kind["places"]]
    if any(keys):
        return f"attention from {at} to {_one_of(keys, most)}{layers}"
    names = SITES | _OF_UNITS if layers.startswith(" of ") else SITES
    site = names.get(kind["site"], kind["site"])
    return f"{site}{layers} at {at}" if at else f"{site}{layers}"


def _one_of(choices: Sequence[Sequence[PositionName]], most: int) -> str:
    indices = {at for at, *others in choices if not others and isinstance(at, int) and at >= 0}
    if len(indices) == len(choices) > MOST_NAMED:
        return f"one of tokens {parts.numbers(sorted(indices))}"
    names = distinct(map(parts.positions, choices))
    return " or ".join(names) if len(names) <= most else f"one of {len(names)} positions"


def _layers(kind: PatchFacts) -> str:
    if "layers" not in kind:
        return ""
    layers = kind["layers"]
    words = f"{'layers' if len(layers) > 1 else 'layer'} {parts.numbers(layers)}"
    if "unit_count" not in kind:
        return f" in {words}{_at_a_time(kind.get('layers_together'), len(layers))}"
    unit = UNIT_AXIS[kind["site"]]
    at_a_time = _at_a_time(kind.get("units_together"), kind["unit_count"])
    if "units" not in kind:
        return f" of {quantified(kind['unit_count'], unit)} in {words}{at_a_time}"
    names = [f"{layer}.{own}" for layer, own in kind["units"]]
    return f" of {unit}{'s' if len(names) > 1 else ''} {listed(names)}{at_a_time}"


def _at_a_time(together: int | None, count: int) -> str:
    if together is None or count == 1:
        return ""
    return " (one at a time)" if together == 1 else f" (up to {together} at a time)"


def in_continuation(kinds: Sequence[PatchFacts], name: str) -> str:
    """Of the tokens after the prompt, which the sentence before has named."""
    verbs = {
        "always": "covered those tokens",
        "if at last": "covered those tokens only if they reached the end of the prompt",
        "never": "did not cover those tokens",
    }
    by_rule: dict[str, list[str]] = {}
    for kind in kinds:
        for rule in verbs:
            if places := [place for place in kind["places"] if place["onward"] == rule]:
                by_rule.setdefault(rule, []).append(_activations({**kind, "places": places}, _layers(kind)))
    if len(by_rule) == 1:
        return f"The {name} {verbs[next(iter(by_rule))]}."
    return " ".join(f"The {name} of {some(own, MOST_NAMED)} {verbs[rule]}." for rule, own in by_rule.items())
