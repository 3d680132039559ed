"""Bringing the `info` of older files up to date."""

import re
from typing import Any

from patchkit import facts
from patchkit.metrics import KLDivergence, LogitDifference, Metric, Probability, StolfoRelative, traits_info

# Format version 1 knew a metric only by this description.
_VERSION_1_METRICS: dict[str, Metric] = {
    "Probability()": Probability(),
    "KLDivergence()": KLDivergence(),
    "StolfoRelative()": StolfoRelative(),
    "LogitDifference(normalize='mean')": LogitDifference("mean"),
    "LogitDifference(normalize='example')": LogitDifference("example"),
    "LogitDifference(normalize=None)": LogitDifference(None),
}
_CORRUPTIONS: dict[str, facts.CorruptionKind] = {
    "SymmetricTokenReplacement": "token replacement",
    "GaussianNoise": "noise",
}
_ABLATIONS: dict[str, facts.SourceKind] = {
    "ZeroAblation": "zero",
    "MeanAblation": "mean",
    "ResampleAblation": "resample",
}


def migrated(info: dict[str, Any]) -> dict[str, Any]:
    by_name = traits_info(_VERSION_1_METRICS.get(info["metric"]))["metric_traits"]
    info = {"ablation": False, **info, "metric_traits": by_name | info.get("metric_traits", {})}
    return info if "patches" in info else info | _facts(info)


def _facts(info: dict[str, Any]) -> dict[str, Any]:
    """Versions 0.1.0 and 0.2.0 kept their parts as code. What that does not tell is left unknown."""
    corruption = _corruption(info)
    summed = re.match(r"sum over (\d+) layers of ", info["patcher"])
    patcher = info["patcher"][summed.end() :] if summed else info["patcher"]
    grid = _grid(patcher)
    unnamed = re.fullmatch(r"(\w+)(ForCausalLM|LMHeadModel)", info["model"])
    found = {
        "model_facts": facts.ModelFacts(architecture=unnamed[1].lower()) if unnamed else facts.ModelFacts(),
        "task_facts": facts.task_facts(info["task"]),
        "corruption_facts": corruption,
        "metric_facts": facts.MetricFacts(
            label=_users_label(info, "metric"),
            function=None if info["metric"] in _VERSION_1_METRICS else _function(info["metric"]),
        ),
        "grid": grid,
        "patches": [_patch(info, site, corruption, is_built_in=bool(grid["width"])) for site in info["sites"]],
        "given_patches": [_unknown_patch(site, is_default=False) for site in _given_sites(info)],
    }
    return found | {"summed": int(summed[1])} if summed else found


def _corruption(info: dict[str, Any]) -> facts.CorruptionFacts:
    described = info["corruption"]
    name = described.partition("(")[0]
    found = facts.CorruptionFacts(kind=_CORRUPTIONS.get(name, "own"), label=_users_label(info, "corruption"))
    if name in _ABLATIONS:
        found["kind"] = _ABLATIONS[name]  # type: ignore[typeddict-item]
        found["source"] = _ablation(described)
    elif noise := re.fullmatch(r"GaussianNoise\(scale=(.*), std=(.*), span=['\"]?(.*?)['\"]?\)", described):
        found["span"] = noise[3]
        scale = re.fullmatch(r"(?:np\.\w+\()?([\d.e+-]+)\)?", noise[1])
        if scale and noise[2] == "None":
            found["scale"] = float(scale[1])
        else:
            found["std"] = info["noise_std"]
    elif found["kind"] != "token replacement":
        found["kind"] = "own"
        found["function"] = _function(described)
    return found


def _ablation(described: str) -> facts.SourceFacts:
    found = facts.SourceFacts(kind=_ABLATIONS[described.partition("(")[0]])
    if over := re.search(r"over=<(.*): (\d+) examples>", described):
        found["over"] = facts.ReferenceFacts(task=facts.task_facts(over[1]), count=int(over[2]), sample=None)
    if by := re.search(r"by=['\"](.*)['\"]\)$", described):
        found["by"] = by[1]
    return found


def _function(described: str) -> facts.FunctionFacts:
    return facts.FunctionFacts(name=facts.name_in_words(described.partition("(")[0]), settings={})


def _users_label(info: dict[str, Any], part: str) -> str | None:
    label: str = info["labels"][part]
    return None if label.partition("(")[0].strip() == info[part].partition("(")[0] else label


def _grid(patcher: str) -> facts.GridFacts:
    if patcher.startswith("SingleLayer("):
        return facts.GridFacts(width=1, name=None)
    if window := re.match(r"SlidingWindow\(width=(\d+)", patcher):
        return facts.GridFacts(width=int(window[1]), name=None)
    return facts.GridFacts(width=None, name=_function(patcher.removeprefix("Grid(cell=").removesuffix(")"))["name"])


def _patch(
    info: dict[str, Any], site: str, corruption: facts.CorruptionFacts, *, is_built_in: bool
) -> facts.PatchFacts:
    """A grid of the user's own did not record its keys, nor which site had which positions and values."""
    is_own_grid = not is_built_in and info.get("verb") not in ("edge_sweep", "faithfulness")
    if is_own_grid and (info.get("values") or site == "pattern"):
        return _unknown_patch(site, is_default=not info.get("values"))
    other_run = facts.SourceFacts(kind="corrupted" if info["direction"] == "noise" else "clean")
    value = facts.ValueFacts(source=corruption.get("source", other_run), is_default=True, combination="replace")
    if is_built_in and (basis := re.search(r"units=(Direction|Feature)s", info["patcher"])):
        value["combination"] = "direction" if basis[1] == "Direction" else "feature"
    named = [] if is_own_grid and len(info["sites"]) > 1 else info.get("at", [])
    places = [
        facts.PlaceFacts(positions=at if isinstance(at, list) else [at], keys=[], onward="if at last") for at in named
    ]
    return facts.PatchFacts(site=site, value=value, places=places)


def _given_sites(info: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(re.findall(r"Patch\(site='(\w+)'", " ".join(info.get("given", ())))))


def _unknown_patch(site: str, *, is_default: bool) -> facts.PatchFacts:
    value = facts.ValueFacts(source=facts.SourceFacts(kind="unknown"), is_default=is_default, combination="replace")
    return facts.PatchFacts(site=site, value=value, places=[])
