"""The few words in which titles and displays say what was measured, where, and on which examples."""

from patchkit.display import described, distinct, listed, quantified, some
from patchkit.facts import Info
from patchkit.planning.where import CONTINUATION
from patchkit.results.words import direct, generation, parts, patches
from patchkit.results.words.parts import MOST_NAMED

HEAD_INPUTS = {"q": "the query of head", "k": "the key of head", "v": "the value of head"}
_MOST_KINDS = 2  # that a title spells out


def is_loss(info: Info) -> bool:
    """Whether an effect is what the clean run loses, and not what the corrupted run regains."""
    if info["verb"] == "faithfulness":
        return False
    return info["direction"] == "noise" or info["ablation"] or info["verb"] == "edge_sweep"


def has_corrupted_run(info: Info) -> bool:
    """For a circuit, that is the empty circuit's."""
    return info["verb"] == "faithfulness" or not (info["ablation"] or info["direction"] is None)


def quantity(info: Info) -> str:
    """What an effect measures, such as "logit difference restored"."""
    if direct.is_direct(info):
        return direct.QUANTITY
    traits = info["metric_traits"]
    name = traits["quantity"]
    is_share = traits["divides_by"] in ("mean gap", "gap")
    if name is None:
        return f"{parts.metric(info)} lost" if is_loss(info) else parts.metric(info)
    if is_share and info["verb"] == "faithfulness":
        words = "faithfulness"
    elif info["direction"] is None:
        words = f"{name} from the clean run" if traits["is_divergence"] else f"change in {name}"
    elif traits["is_divergence"]:
        words = f"{name} {'added' if is_loss(info) else 'removed'}"
    elif is_share and info["ablation"]:
        words = f"clean {name} lost"
    else:
        words = f"{name} {'lost' if is_loss(info) else 'restored'}"
    if "generation" in info and (judge := generation.judge_name(info)):
        return f"{words} ({judge})"
    if traits["divides_by"] == "gap":
        return f"{words} (normalized by example)"
    return f"{words} (logits)" if name == "logit difference" and not is_share else words


def subject(info: Info) -> str:
    """What was patched and where, so that a figure on its own cannot pass for another experiment."""
    verb = info["verb"]
    if verb in ("edge_sweep", "faithfulness"):
        what = "edges" if verb == "edge_sweep" else "circuits"
    elif direct.is_direct(info):
        what = direct.subject(info)
    else:
        what = _patches(info) + _in_new_tokens(info)
        if info.get("receivers"):
            what = f"paths from {what} to {receivers(info, MOST_NAMED)}"
    if "summed" in info:
        what += f", summed over {quantified(info['summed'], 'layer')}"
    if info.get("selected"):
        what += f" ({described(info['selected'])})"
    if info["given_patches"]:
        what += f", given {quantified(len(info['given']), 'fixed patch', 'fixed patches')}"
    return f"{info['grid']['name']}: {what}" if info["grid"]["name"] else what


def _patches(info: Info) -> str:
    kinds = patches.shown_kinds(info)
    names = distinct(patches.in_brief(kind, info) for kind in kinds)
    if len(names) <= _MOST_KINDS:
        return ", and ".join(names)
    sites = distinct(patches.SITES.get(kind["site"], kind["site"]) for kind in kinds)
    return f"{len(names)} kinds of patch of {listed(sites)}"


def _in_new_tokens(info: Info) -> str:
    """A patch of the last token does far more if it goes on while the model writes."""
    places = [place for kind in patches.shown_kinds(info) for place in kind["places"]]
    goes_on = {place["onward"] == "always" for place in places if CONTINUATION not in place["positions"]}
    if "generation" not in info or True not in goes_on:
        return ""
    return ", also at each new token" if all(goes_on) else ", some also at each new token"


def receivers(info: Info, most: int = 64) -> str:
    if isinstance(info["receivers"], str):
        return "the logits"
    names = [
        f"MLP {layer}" if head is None else f"{HEAD_INPUTS[str(site)]} {layer}.{head}"
        for site, layer, head in info["receivers"]
    ]
    return some(names, most)


def integration(info: Info) -> str:
    """What integrated gradients interpolated, with the reason if some pairs chose that for all."""
    if info.get("path") == "embeddings":
        return " over the input embeddings"
    if info.get("path") != "outputs":
        return ""
    words = " over the components' outputs"
    if info.get("unequal_pairs") and not info["ablation"]:
        words += (
            f" (not the input embeddings, since token counts differ in {quantified(info['unequal_pairs'], 'pair')})"
        )
    return words


def counted(info: Info) -> str:
    """How many examples were kept."""
    kept = len(info["kept"])
    drawn = kept + sum(map(len, info["dropped"].values()))
    return f"{kept:,} of {drawn:,} examples" if drawn > kept else quantified(kept, "example")


def examples(info: Info, count: str, grouped_by: str | None) -> str:
    """Which examples a figure shows and how many, but for what each group's own label says."""
    sides = " minus ".join(info["contrast"]["names"]) if "contrast" in info else ""
    group = described({name: value for name, value in info.get("group", {}).items() if name != grouped_by})
    return "; ".join(filter(None, [sides, group, "" if grouped_by else count]))


def side_names(first: Info, second: Info) -> list[str]:
    """Each side of a contrast by what sets it apart."""
    differing = [pair for pair in zip(_marks(first), _marks(second), strict=True) if pair[0] != pair[1]]
    return [", ".join(marks) for marks in zip(*differing, strict=True)] or ["first", "second"]


def _marks(info: Info) -> list[str]:
    return [
        described(info.get("group", {})) or "all examples",
        info["model"],
        parts.task(info["task_facts"]) or "our own task",
        parts.corruption(info),
        subject(info),
        info["method"],
        generation.in_brief(info) if "generation" in info else "",
    ]
