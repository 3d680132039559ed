"""Bringing the `info` of older files up to date."""

import re
from typing import Literal, cast

from patchkit import facts
from patchkit.display import distinct
from patchkit.facts import Info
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
    "ZeroAblation": "zero",
    "MeanAblation": "mean",
    "ResampleAblation": "resample",
}
# The descriptions of corruptions with their default settings.
_DESCRIBED = {
    "SymmetricTokenReplacement()": "SymmetricTokenReplacement",
    "GaussianNoise(scale=3.0, std=None, span='key')": "GaussianNoise",
    "MeanAblation(over=None, by=None)": "MeanAblation",
    "ResampleAblation(over=None)": "ResampleAblation",
    "ZeroAblation()": "ZeroAblation",
}
# Each tier, by the shortcut that no slower one had.
_TIERS = {"tokens": "stream", "layers": "rows", "batch": "batches"}
_BUILT_IN_TASK = re.compile(r"(ioi|greater_than|arithmetic)\((?:'(.+?)')?([^)]*)\)(\[.*)?")


def migrated(saved: Info) -> Info:
    """Every saved entry is kept, and those that it lacks are derived."""
    traits = traits_info(_VERSION_1_METRICS.get(saved["metric"]))["metric_traits"]
    name = _DESCRIBED.get(saved["corruption"])
    info = Info(verb="patch_sweep", ablation=False, copies=[], corruption_settings={"name": name} if name else None)
    info |= saved
    info["metric_traits"] = traits | saved.get("metric_traits", traits)
    return info if "patches" in info else info | _facts(info)


def _tier(shortcuts: object) -> str:
    taken = shortcuts if isinstance(shortcuts, list) else []
    return next((tier for shortcut, tier in _TIERS.items() if shortcut in taken), "plain")


def _facts(info: Info) -> Info:
    """Versions 0.1.0 and 0.2.0 kept their parts as code. What that does not tell is left unknown."""
    corruption = _corruption(info)
    summed = re.match(r"sum over (\d+) layers of ", info["patcher"])
    patcher = info["patcher"][summed.end() :] if summed else info["patcher"]
    grid = _grid(patcher)
    unnamed = re.fullmatch(r"(\w+)(ForCausalLM|LMHeadModel)", info["model"])
    found: Info = {
        "model_facts": facts.ModelFacts(architecture=unnamed[1].lower()) if unnamed else facts.ModelFacts(),
        "task_facts": _task(info["task"]),
        "corruption_facts": corruption,
        "metric_facts": facts.MetricFacts(
            label=_users_label(info, "metric"),
            function=None if info["metric"] in _VERSION_1_METRICS else _function(info["metric"]),
        ),
        "grid": grid,
        "tier": _tier(info.get("shortcuts")),
        "patches": [_patch(info, site, corruption, is_built_in=bool(grid["width"])) for site in info["sites"]],
        "given_patches": [_unknown_patch(site, is_default=False) for site in _given_sites(info)],
    }
    if summed:
        found["summed"] = int(summed[1])
    return found


def _task(name: str) -> facts.TaskFacts:
    if found := _BUILT_IN_TASK.fullmatch(name):
        built_in, operator, arguments, rows = found.groups()
        settings: dict[str, facts.Label] = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", arguments)}
        if operator:
            settings["operator"] = operator
        return facts.TaskFacts(built_in=built_in, name=None, settings=settings, is_part=bool(rows))
    is_automatic = re.match(r"Task($|\[)|from_\w+\(", name)
    whole, bracket, _ = name.partition("[")
    return facts.TaskFacts(built_in=None, name=None if is_automatic else whole, settings={}, is_part=bool(bracket))


def _corruption(info: Info) -> facts.CorruptionFacts:
    described = info["corruption"]
    name = described.partition("(")[0]
    found = facts.CorruptionFacts(kind=_CORRUPTIONS.get(name, "own"), label=_users_label(info, "corruption"))
    if found["kind"] in ("zero", "mean", "resample"):
        found["source"] = _ablation(found["kind"], described)
    elif noise := re.fullmatch(r"GaussianNoise\(scale=(.*), std=(.*), span=['\"]?(.*?)['\"]?\)", described):
        found["span"] = noise[3]
        scale = re.fullmatch(r"(?:np\.\w+\()?([\d.e+-]+)\)?", noise[1])
        if scale and noise[2] == "None":
            found["scale"] = float(scale[1])
        else:
            found["std"] = cast(float, info["noise_std"])
    elif found["kind"] != "token replacement":
        found["kind"] = "own"
        found["function"] = _function(described)
    return found


def _ablation(kind: facts.SourceKind, described: str) -> facts.SourceFacts:
    found = facts.SourceFacts(kind=kind)
    if over := re.search(r"over=<(.*): (\d+) examples>", described):
        found["over"] = facts.ReferenceFacts(task=_task(over[1]), count=int(over[2]), sample=None)
    if by := re.search(r"by=['\"](.*)['\"]\)$", described):
        found["by"] = by[1]
    return found


def _function(described: str) -> facts.FunctionFacts:
    return facts.FunctionFacts(name=facts.name_in_words(described.partition("(")[0]), settings={})


def _users_label(info: Info, part: Literal["corruption", "metric"]) -> str | None:
    label = info["labels"][part]
    return None if label.partition("(")[0].strip() == info[part].partition("(")[0] else label


def _grid(patcher: str) -> facts.GridFacts:
    if patcher.startswith("SingleLayer("):
        return facts.GridFacts(width=1, name=None)
    if window := re.match(r"SlidingWindow\(width=(\d+)", patcher):
        return facts.GridFacts(width=int(window[1]), name=None)
    return facts.GridFacts(width=None, name=_function(patcher.removeprefix("Grid(cell=").removesuffix(")"))["name"])


def _patch(info: Info, site: str, corruption: facts.CorruptionFacts, *, is_built_in: bool) -> facts.PatchFacts:
    """A grid of the user's own did not record its keys, nor which site had which positions and values."""
    is_own_grid = not is_built_in and info["verb"] not in ("edge_sweep", "faithfulness")
    if is_own_grid and (info.get("values") or site == "pattern"):
        return _unknown_patch(site, is_default=not info.get("values"))
    other_run = facts.SourceFacts(kind="corrupted" if info["direction"] == "noise" else "clean")
    value = facts.ValueFacts(source=corruption.get("source", other_run), is_default=True, combination="replace")
    basis = re.search(r"units=(Direction|Feature)s", info["patcher"])
    if is_built_in and basis:
        value["combination"] = "direction" if basis[1] == "Direction" else "feature"
    named = [] if is_own_grid and len(info["sites"]) > 1 else info.get("at", [])
    places = [
        facts.PlaceFacts(positions=at if isinstance(at, list) else [at], keys=[], onward="if at last") for at in named
    ]
    return facts.PatchFacts(site=site, value=value, places=places)


def _given_sites(info: Info) -> list[str]:
    return distinct(re.findall(r"Patch\(site='(\w+)'", " ".join(info.get("given", ()))))


def _unknown_patch(site: str, *, is_default: bool) -> facts.PatchFacts:
    value = facts.ValueFacts(source=facts.SourceFacts(kind="unknown"), is_default=is_default, combination="replace")
    return facts.PatchFacts(site=site, value=value, places=[])
