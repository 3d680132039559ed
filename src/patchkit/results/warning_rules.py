"""What a reader must know before trusting a result's numbers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from patchkit.circuits.description import seen_examples
from patchkit.coords import CellIndices
from patchkit.display import capitalized, described, listed, number
from patchkit.facts import Info
from patchkit.results.effects import Effects
from patchkit.results.sampling import distinct_examples
from patchkit.results.words import generation, parts
from patchkit.text_score import ALLOWED_DIVERGENCE

Baselines = Mapping[str, Float[np.ndarray, " example"]]

_UNLIKELY = 1e-5
_KEPT_PROBABILITY = 0.8
_SMALL_GAP = 0.5
_ALLOWED_ROUNDING = 0.03  # of the peak


def of_sweep(info: Info, effects: Effects, baselines: Baselines, exact: Bool[np.ndarray, "*grid"]) -> list[str]:
    return [
        *_unclear_denominator(effects, info),
        *_many_copies(effects, info),
        *_chose_the_circuit(info),
        *(() if "generation" in info else _unlikely_answers(baselines)),
        *weak_corruption(baselines, info),
        *_merged_alternatives(info),
        *_lookalikes(info),
        *dropped_tiers(info.get("audits_failed")),
        *_coarse_rounding(info),
        *_shifted_words(info),
        *_estimated_cells(exact, info),
    ]


def zero_denominator(info: Info) -> str:
    """A refusal."""
    group = described(info.get("group", {}))
    where = f" where {group}" if group else ""
    remedy = "a metric that does not divide, such as LogitDifference(normalize=None)."
    if info["direction"] is None:
        return (
            f"The mean denominator of {info['metric']} is zero{where}. With no corruption the clean run stands in for "
            f"the corrupted one, so there is no gap between them to divide by. Use {remedy}"
        )
    stronger = ""
    if info["verb"] == "faithfulness":
        cause = "the empty circuit does as well as the whole model"
    elif info["ablation"]:
        cause = "the clean run does no better than chance, which an ablation is measured against"
    else:
        cause = "the corruption does not move what the metric divides by"
        stronger = "a stronger corruption, or "
    opening = "Leave that group out with sel, or use " if group else f"Use {stronger}"
    return (
        f"The mean denominator of {info['metric']} is zero under {info['corruption']}{where}: on average {cause}. "
        f"{opening}{remedy}"
    )


def _unclear_denominator(effects: Effects, info: Info) -> Iterator[str]:
    def lower_bounds(cells: CellIndices) -> Float[np.ndarray, " cell"]:
        below = effects.mean_denominator(cells)
        return below.value - (below.margin(0.95) if effects.count > 1 else 0)

    # A gap of a hundredth of a logit is no corruption to speak of, however steady it is.
    in_logits = info["metric_traits"]["divides_by"] == "mean gap"
    floor = max(0.01, 2 * info.get("rounding_error", 0)) if in_logits else 0
    lowest = effects.in_chunks(lower_bounds, effects.distinct_denominators)
    if lowest.min() <= floor:
        worst = lowest.argmin(0, keepdims=True)
        below = effects.mean_denominator(worst)
        margin = below.margin(0.95)[0] if effects.count > 1 else 0
        size = number(below.value[0]) + (f" ± {number(margin)} at 95%" if effects.count > 1 else "")
        if below.value[0] + margin < -floor:
            yield (
                f"The mean denominator, {size}, is below zero, so the effects' signs are reversed: a patch that "
                "helps the answer has a negative effect. Check that answers and foils are not swapped."
            )
            return
        unbounded = effects.count > 1 and np.isinf(effects.interval(0.95, worst)).any()
        yield (
            f"The mean denominator, {size}, is not clearly above zero, so the effects' "
            f"scale and sign are unreliable{', and their intervals unbounded' if unbounded else ''}."
        )


def _many_copies(effects: Effects, info: Info) -> Iterator[str]:
    count = len(info["kept"])
    copies = count - distinct_examples(info)
    if 2 * copies >= count:
        yield (
            f"{copies:,} of {count:,} examples are copies of another. Copies are no evidence, so intervals and "
            f"findings rest on {effects.examples:,}."
        )


def _chose_the_circuit(info: Info) -> Iterator[str]:
    circuits = info.get("circuits", {})
    seen = {index for circuit in circuits.values() for index in circuit["seen"]}.intersection(info["kept"])
    if seen:
        yield seen_examples(len(seen), len(info["kept"]))


def _unlikely_answers(baselines: Baselines) -> Iterator[str]:
    unlikely = baselines["clean_probability"] < _UNLIKELY
    # Counted, since one likely answer would hide any number of these in a mean.
    if unlikely.mean() >= 0.1:
        yield (
            f"The model hardly gives the answer even on the clean prompts: P(answer) is below {number(_UNLIKELY)} in "
            f"{_counted(unlikely)}. Check the text with task.show(model)."
        )


def weak_corruption(baselines: Baselines, info: Info) -> Iterator[str]:
    """A corruption that fails to lower the answer on average, or in most examples."""
    if info["ablation"] or info["direction"] is None:  # there is no corrupted run
        return
    name = info["corruption_facts"]["label"] or capitalized(parts.corruption(info))
    if "generation" in info:
        is_unchanged = baselines["clean_score"] == baselines["corrupted_score"]
        if is_unchanged.mean() > 0.5:
            yield f"{name} leaves the score as it is in {_counted(is_unchanged)}, where there is nothing to restore."
        return
    clean = baselines["clean_probability"]
    corrupted = baselines["corrupted_probability"]
    gap = np.nan_to_num(baselines["clean_logit_diff"] - baselines["corrupted_logit_diff"])  # 0 without a foil
    unharmed = (corrupted > _KEPT_PROBABILITY * clean) & (gap < _SMALL_GAP)
    unharmed_on_average = corrupted.mean() > _KEPT_PROBABILITY * clean.mean() and gap.mean() < _SMALL_GAP
    if unharmed.mean() > 0.5 or (unharmed_on_average and unharmed.any()):
        raised = _KEPT_PROBABILITY * corrupted[unharmed].mean() > clean[unharmed].mean()
        yield (
            f"{name} {'does not lower' if raised else 'hardly moves'} the answer: in "
            f"{_counted(unharmed)}, P(answer) averages {number(clean[unharmed].mean())} clean and "
            f"{number(corrupted[unharmed].mean())} corrupted, so there is little for a patch to restore."
        )


def _coarse_rounding(info: Info) -> Iterator[str]:
    error = info.get("precision_error") or 0
    if error > _ALLOWED_ROUNDING and info["precision"] == info.get("model_precision"):
        yield (
            f"In {info['precision']}, rounding may move effects by {error:.0%} of the peak. Confirm the finding "
            'with precision="float32".'
        )
    divergence = info["generation"]["rounding_divergence"] if "generation" in info else None
    if divergence and divergence > ALLOWED_DIVERGENCE and info["precision"] == info["model_precision"]:
        yield f'{capitalized(*generation.rounding(info))}. Confirm the finding with precision="float32".'
    # For results from before sweeps chose their precision.
    # Against float32, an example's logit difference errs by several times what the self-check sees.
    rounding = info.get("rounding_error", 0)
    if "precision" not in info and "16" in info["dtype"] and rounding > 0.03:
        yield (
            f"In {info['dtype']}, rounding alone moves this model's logits by {number(rounding)}, and effects "
            "by more. Confirm the finding in float32, which pk.load gives."
        )


def _shifted_words(info: Info) -> Iterator[str]:
    if shifted := info["shifted"]:
        yield (
            f"In {len(shifted)} of {len(info['kept'])} examples, unchanged words stand at other tokens in the "
            "counterfactual, so patching by position puts one word onto another. To pair the words, set align=True on "
            "the task."
        )


def _lookalikes(info: Info) -> Iterator[str]:
    affected = [example["lookalikes"] for example in parts.notable_examples(info) if example["lookalikes"]]
    if affected:
        kinds = listed(sorted({kind for own in affected for kind in own}))
        yield (
            f"{len(affected):,} of {len(info['kept']):,} examples hold {kinds}, which look like plain text but give "
            'other tokens. Unless that is meant, pass the prompts through unicodedata.normalize("NFKC", text).'
        )


def _merged_alternatives(info: Info) -> Iterator[str]:
    if merged := parts.merged_alternatives(info):
        yield (
            f"The scores leave out {merged}, which the tokenizer would merge with the prompt's last token. To score "
            "them all, give them as token ids: token_ids=True in from_pairs, or Tokens(ids)."
        )


def dropped_tiers(failed: Mapping[str, str] | None) -> Iterator[str]:
    if failed:
        tier, reason = next(iter(failed.items()))
        yield f'The "{tier}" way of running did not fit this model, so the numbers come from a slower one. {reason}'


def _estimated_cells(exact: Bool[np.ndarray, "*grid"], info: Info) -> Iterator[str]:
    if not exact.all():
        kind = "integrated-gradient" if info.get("method") == "integrated" else "attribution"
        yield f"{(~exact).sum():,} of {exact.size:,} cells are {kind} estimates, not measurements."


def of_contrast(warnings: Mapping[str, Sequence[str]], infos: Sequence[Info]) -> Iterator[str]:
    """The warnings of its sides, each with its side's name unless both have it."""
    for warning in dict.fromkeys(warning for own in warnings.values() for warning in own):
        names = [name for name, own in warnings.items() if warning in own]
        yield warning if len(names) == len(warnings) else f"For {names[0]}: {warning}"
    if on_other_scales(infos):
        yield (
            "One side is measured against chance, under an ablation, and the other against a corrupted run, so they "
            "may differ in scale alone. LogitDifference(normalize=None) puts both in logits."
        )


def on_other_scales(infos: Sequence[Info]) -> bool:
    """Whether a metric that may divide by the corruption's gap is under an ablation and under a corruption."""
    divides = all(info["metric_traits"]["divides_by"] != "nothing" for info in infos)
    return divides and len({info["ablation"] for info in infos}) > 1


def _counted(examples: Bool[np.ndarray, " example"]) -> str:
    return f"{examples.sum():,} of {len(examples):,} examples"
