"""A result's `info` in words, for displays, figures and the methods paragraph."""

from collections.abc import Mapping
from typing import Any

from patchkit.errors import is_integer
from patchkit.results.display import listed
from patchkit.results.record import Record, described

Info = Mapping[str, Any]

_SITES = {
    "resid_pre": "block inputs",
    "resid_post": "block outputs",
    "attn_out": "attention outputs",
    "mlp_out": "MLP outputs",
    "head": "head outputs",
    "q": "queries",
    "k": "keys",
    "v": "values",
    "pattern": "attention patterns",
    "neuron": "neurons",
}
_CORRUPTIONS = {
    "SymmetricTokenReplacement": "token replacement",
    "GaussianNoise": "Gaussian noise",
    "ZeroAblation": "zero ablation",
    "MeanAblation": "mean ablation",
    "ResampleAblation": "resample ablation",
}
_MOST_NAMED = 4


def is_loss(info: Info) -> bool:
    """Whether an effect is what the clean run loses, and not what the corrupted run regains."""
    if info.get("verb") == "faithfulness":
        return False
    return info["direction"] == "noise" or bool(info.get("ablation")) or info.get("verb") == "edge_sweep"


def is_against_chance(info: Info) -> bool:
    """Whether the corrupted baselines are chance, for want of a corrupted run."""
    return bool(info.get("ablation")) and info.get("verb") != "faithfulness"


def quantity(info: Info) -> str:
    """What an effect measures, such as "logit difference restored"."""
    traits = info["metric_traits"]
    name, lost, is_share = traits.get("quantity"), is_loss(info), traits["divides_by"] in ("mean gap", "gap")
    if name is None:
        return info["labels"]["metric"] + " lost" * lost
    if is_share and info.get("verb") == "faithfulness":
        words = "faithfulness"
    elif name == "KL divergence":
        words = f"{name} {'added' if lost else 'removed'}"
    else:
        words = f"{'clean ' * (is_share and bool(info.get('ablation')))}{name} {'lost' if lost else 'restored'}"
    if traits["divides_by"] == "gap":
        return f"{words} (normalized by example)"
    return words + " (logits)" * (name == "logit difference" and not is_share)


def metric(info: Info, label: str) -> str:
    """The user's label, or words for a label that is only the name of a class."""
    return (info["metric_traits"].get("quantity") or label) if info["metric"].startswith(f"{label}(") else label


def corruption(info: Info) -> str:
    return in_words(info["labels"]["corruption"])


def in_words(part: str) -> str:
    """Such as "Gaussian noise (scale=1)" for "GaussianNoise(scale=1)"."""
    name, bracket, settings = part.removesuffix("()").partition("(")
    if name.strip() not in _CORRUPTIONS:
        return part
    return f"{_CORRUPTIONS[name.strip()]} {bracket}{settings}".strip()


def subject(info: Info) -> str:
    """What was patched and where, so that a figure on its own cannot pass for another experiment."""
    verb = info.get("verb")
    if verb in ("edge_sweep", "faithfulness"):
        what = "edges" if verb == "edge_sweep" else "circuits"
    else:
        what = listed([_SITES.get(site, site) for site in info["sites"]] or ["activations"])
        what += f" across {info['window']} layers" * (info["window"] > 1) + positions(info)
        if info.get("receivers"):
            what = f"paths from {what} to {receivers(info, _MOST_NAMED)}"
    return what + (f" ({described(info['selected'])})" if info.get("selected") else "")


def positions(info: Info) -> str:
    at = info.get("at") or []
    names = {"last": "the last token", "all": "all tokens", "each": "each token"}
    if len(at) > _MOST_NAMED:
        return f" at {len(at)} positions"
    return f" at {listed([f'token {p}' if is_integer(p) else names.get(str(p), str(p)) for p in at])}" if at else ""


def receivers(info: Info, most: int | None = None) -> str:
    if info["receivers"] == "logits":
        return "the logits"
    names = [f"MLP {layer}" if head is None else f"{site} {layer}.{head}" for site, layer, head in info["receivers"]]
    return listed(names if most is None or len(names) <= most else [*names[:most], f"{len(names) - most} more"])


def experiment(info: Info) -> str:
    """The subject, with what sets this run of it apart from a plain one."""
    given, values = info.get("given") or [], info.get("values") or []
    extras = [f", set to {listed([in_words(value) for value in values])}" if values else ""]
    extras.append(f", given {len(given)} other patch{'es' * (len(given) > 1)}" if given else "")
    return subject(info) + "".join(extras)


def counted(result: Record) -> str:
    """How many examples were kept."""
    if result.sides:
        first, second = (len(side.prompts) for side in result.sides)
        paired = result.info["contrast"]["paired"]
        return f"{first:,} paired example{'s' * (first > 1)}" if paired else f"{first:,} and {second:,} examples"
    kept = len(result.prompts)
    drawn = kept + sum(map(len, result.info["dropped"].values()))
    return f"{kept:,}{f' of {drawn:,}' * (drawn > kept)} example{'s' * (drawn > 1)}"
