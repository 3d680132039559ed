"""Words for a sweep's task, corruption and metric, and for the positions in a prompt."""

from collections import Counter
from collections.abc import Mapping, Sequence

from patchkit import facts
from patchkit.display import listed, number, quantified, quoted, some
from patchkit.facts import Info
from patchkit.planning.where import as_slice

_CORRUPTIONS = {
    "token replacement": "token replacement",
    "noise": "Gaussian noise",
    "zero": "zero ablation",
    "mean": "mean ablation",
    "resample": "resample ablation",
}
_TASKS = {"ioi": "indirect object identification", "greater_than": "greater-than", "arithmetic": "arithmetic"}
_TASK_SETTINGS = {
    "operator": 'the operator "{}"',
    "shots": "{} solved examples in each prompt",
    "largest": "numbers up to {}",
    "seed": "seed {}",
}
_POSITIONS: dict[facts.PositionName, str] = {
    "last": "the last token",
    -1: "the last token",
    "all": "all tokens",
    "continuation": "the tokens after the prompt",
}
_SPAN_ENDS = {"first": "the first token of", "last": "the last token of", "next": "the token after"}
_MOST_LABELS = 12
MOST_NAMED = 4


def notable_examples(info: Info) -> list[facts.ExampleFacts]:
    """A group of a result has the records of the whole."""
    kept = set(info["kept"])
    return [example for example in info.get("example_facts", ()) if example["index"] in kept]


def merged_alternatives(info: Info) -> str | None:
    """Those that were left out, if any were."""
    merged = sum(example["merged"] for example in notable_examples(info))
    count = merged if "example_facts" in info else info.get("merged_alternatives")  # an older file has only the sum
    return f"{count:,} of the listed answers and foils" if count else None


def own(noun: str, function: facts.FunctionFacts | None, label: str | None = None) -> str:
    """Such as 'a metric of our own ("rank", with top 5)'."""
    name = label or (function and function["name"])
    details = [quoted(name)] if name else []
    if function and function["settings"]:
        settings = [f"{key.replace('_', ' ')} {value}" for key, value in function["settings"].items()]
        details.append(f"with {listed(settings)}")
    return f"a {noun} of our own ({', '.join(details)})" if details else f"a {noun} of our own"


def task(found: facts.TaskFacts) -> str | None:
    if found["built_in"] is None:
        return found["name"] and f"the task {quoted(found['name'])}"
    settings = [
        words.format(found["settings"][key]) for key, words in _TASK_SETTINGS.items() if key in found["settings"]
    ]
    part = f"part of {found['settings']['n']:,} " if found["is_part"] else ""
    return f"patchkit's {_TASKS[found['built_in']]} task ({part}generated with {listed(settings)})"


def has_corruption(info: Info) -> bool:
    """An ablation that no patch writes only says that there is no corrupted run."""
    if info["ablation"]:
        return any(kind["value"]["is_default"] for kind in info["patches"])
    return info["direction"] is not None


def corruption(info: Info) -> str:
    return corruption_name(info["corruption_facts"]) if has_corruption(info) else "no corruption"


def corruption_name(found: facts.CorruptionFacts) -> str:
    """The user's label, or a few words."""
    if found["label"]:
        return found["label"]
    if found["kind"] == "own":
        return found["function"]["name"] or "a custom corruption"
    settings = _noise_settings(found) if found["kind"] == "noise" else _reference_settings(found.get("source"))
    name = _CORRUPTIONS[found["kind"]]
    return f"{name} ({', '.join(settings)})" if settings else name


def _noise_settings(noise: facts.CorruptionFacts) -> list[str]:
    """Those that are not the default."""
    settings = [] if noise["span"] == "key" else [f"on {position(noise['span'])}"]
    if "std" in noise:
        settings.append(f"standard deviation {number(noise['std'])}")
    elif noise["scale"] != 3:
        settings.append(f"scale {noise['scale']:g}")
    return settings


def _reference_settings(source: facts.SourceFacts | None) -> list[str]:
    settings = []
    if source and "over" in source:
        settings.append(f"over {quantified(source['over']['count'], 'reference prompt')}")
    if source and "by" in source:
        settings.append(f"by {source['by']}")
    return settings


def metric(info: Info) -> str:
    """The user's label, or a few words."""
    found = info["metric_facts"]
    name = found["function"] and found["function"]["name"]
    return found["label"] or info["metric_traits"]["quantity"] or name or "custom metric"


def told_apart(words: Mapping[str, str]) -> dict[str, str]:
    """The words for each label. Parts that would have the same words keep their labels."""
    alike = Counter(words.values())
    return {label: own if alike[own] == 1 else label for label, own in words.items()}


def positions(together: Sequence[facts.PositionName]) -> str:
    if len(together) > MOST_NAMED and all(isinstance(at, int) and at >= 0 for at in together):
        return f"tokens {numbers(sorted(map(int, together)))}"
    return listed([position(at) for at in together])


def position(at: facts.PositionName) -> str:
    if at in _POSITIONS:
        return _POSITIONS[at]
    if isinstance(at, int):
        return f"token {at}" if at >= 0 else f"token {-at} from the end"
    if stretch := as_slice(at):
        return _stretch(stretch)
    span, _, end = at.rpartition(".")
    return f'{_SPAN_ENDS[end]} the "{span}" span' if span and end in _SPAN_ENDS else f'the "{at}" span'


def _stretch(stretch: slice) -> str:
    start = stretch.start or 0
    if start < -1 and stretch.stop is None:
        words = f"the last {-start} tokens"
    else:
        words = f"the tokens from {position(start)} through {position((stretch.stop or 0) - 1)}"
    return f"{words} in steps of {stretch.step}" if stretch.step else words


def labels(names: Sequence[facts.Label]) -> str:
    """Of an axis."""
    whole = [name for name in names if isinstance(name, int)]
    if len(whole) == len(names):
        return numbers(sorted(whole))
    return some([quoted(name) if isinstance(name, str) else f"{name:g}" for name in names], _MOST_LABELS)


def numbers(ascending: Sequence[int]) -> str:
    """Such as "0 to 5, 8 and 9"."""
    runs: list[list[int]] = []
    for value in ascending:
        if not runs or value != runs[-1][-1] + 1:
            runs.append([])
        runs[-1].append(value)
    names: list[str] = []
    for run in runs:
        names += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run)
    return some(names, _MOST_LABELS)
