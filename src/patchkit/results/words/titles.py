"""A result's `info` in words, for displays, figures and the methods paragraph."""

from patchkit.display import listed
from patchkit.results.record import Record, described
from patchkit.results.words import parts, patches
from patchkit.results.words.parts import MOST_NAMED, Info, quantified

HEAD_INPUTS = {"q": "the query of head", "k": "the key of head", "v": "the value of head"}
_MOST_KINDS = 2  # that a title spells out


def is_loss(info: Info) -> bool:
    """Whether an effect is what the clean run loses, and not what the corrupted run regains."""
    if info.get("verb") == "faithfulness":
        return False
    return info["direction"] == "noise" or bool(info.get("ablation")) or info.get("verb") == "edge_sweep"


def has_corrupted_run(info: Info) -> bool:
    """For a circuit, that is the empty circuit's."""
    return info.get("verb") == "faithfulness" or not (info.get("ablation") or info["direction"] is None)


def quantity(info: Info) -> str:
    """What an effect measures, such as "logit difference restored"."""
    traits = info["metric_traits"]
    name = traits.get("quantity")
    is_share = traits["divides_by"] in ("mean gap", "gap")
    if name is None:
        return f"{parts.metric(info)} lost" if is_loss(info) else parts.metric(info)
    if is_share and info.get("verb") == "faithfulness":
        words = "faithfulness"
    elif info["direction"] is None:
        words = f"{name} from the clean run" if traits["is_divergence"] else f"change in {name}"
    elif traits["is_divergence"]:
        words = f"{name} {'added' if is_loss(info) else 'removed'}"
    elif is_share and info.get("ablation"):
        words = f"clean {name} lost"
    else:
        words = f"{name} {'lost' if is_loss(info) else 'restored'}"
    if traits["divides_by"] == "gap":
        return f"{words} (normalized by example)"
    return f"{words} (logits)" if name == "logit difference" and not is_share else words


def subject(info: Info) -> str:
    """What was patched and where, so that a figure on its own cannot pass for another experiment."""
    verb = info.get("verb")
    if verb in ("edge_sweep", "faithfulness"):
        what = "edges" if verb == "edge_sweep" else "circuits"
    else:
        what = _patches(info)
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
    names = list(dict.fromkeys(patches.in_brief(kind, info) for kind in kinds))
    if len(names) <= _MOST_KINDS:
        return ", and ".join(names)
    sites = dict.fromkeys(patches.SITES.get(kind["site"], kind["site"]) for kind in kinds)
    return f"{len(names)} kinds of patch of {listed(list(sites))}"


def receivers(info: Info, most: int = 64) -> str:
    if info["receivers"] == "logits":
        return "the logits"
    names = [
        f"MLP {layer}" if head is None else f"{HEAD_INPUTS[site]} {layer}.{head}"
        for site, layer, head in info["receivers"]
    ]
    return parts.some(names, most)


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


def counted(result: Record) -> str:
    """How many examples were kept."""
    if result.sides:
        first, second = (len(side.prompts) for side in result.sides)
        paired = result.info["contrast"]["paired"]
        return quantified(first, "paired example") if paired else f"{first:,} and {second:,} examples"
    kept = len(result.prompts)
    drawn = kept + sum(map(len, result.info["dropped"].values()))
    return f"{kept:,} of {drawn:,} examples" if drawn > kept else quantified(kept, "example")
