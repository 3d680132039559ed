"""The methods paragraph of a paper, written from a result's `info`."""

from collections.abc import Iterator
from typing import Literal

from patchkit.coords import AxisLabels
from patchkit.display import described, distinct, listed, number, quantified, quoted
from patchkit.facts import AdapterFacts, ChatFacts, Info
from patchkit.results.effects import Effects
from patchkit.results.sampling import distinct_examples
from patchkit.results.words import direct, generation, parts, procedure, titles

_FILTERS = {
    True: "the model's greedy continuation was the answer",
    "over_foil": "the answer was likelier than the foil",
}
_ACCURACIES: dict[Literal["accuracy", "accuracy_over_foil"], tuple[str, str]] = {
    "accuracy": ("gave the answer greedily", "wrong answer"),
    "accuracy_over_foil": ("preferred the answer to the foil", "foil beats answer"),
}
_CHAT_ENDINGS = {
    "generation prompt": "in the template's generation prompt",
    "continued": "within its last message, which the model continued",
    "closed": "with its last message, without a generation prompt",
}
_ADAPTERS = {"LORA": "LoRA", "DORA": "DoRA", "ADALORA": "AdaLoRA"}
_ALONG_THE_ANSWER = ", summed along the answer"
_CLEAN_TO_PATCHED = f"KL(clean ‖ patched) between the next-token distributions{_ALONG_THE_ANSWER}"
_MEANINGS = {
    "logit difference": "the logit difference (the log-probability of the answer minus that of the foil)",
    "probability": "the probability of the answer",
    "accuracy": "the share of runs in which the answer was likelier than the foil",
    "KL divergence": f"the KL divergence from the clean run's next-token distributions{_ALONG_THE_ANSWER}",
    "relative probability": "the mean of the answer's relative rise in probability and the foil's relative fall",
}


def of_sweep(info: Info, coords: AxisLabels, first_prompt: str, *, is_ratio: bool) -> Iterator[str]:
    yield from _model(info)
    yield from _data(info, first_prompt)
    if "generation" not in info:
        yield from _answers(info)
    if direct.is_direct(info):
        yield from [*direct.sentences(info, coords), _precision(info)]
        return
    yield from procedure.sentences(info, coords)
    metric = _metric(info)
    if _lacks_answers(info):
        metric = metric.replace(_ALONG_THE_ANSWER, " after the prompt")
    yield f"An effect is {metric}, {_averaging(info, is_ratio)}."
    yield from _estimates(info)
    yield _precision(info)


def of_contrast(names: list[str], first: list[str], second: list[str]) -> Iterator[str]:
    """From the sentences of its two sides."""
    yield f"We subtracted the effects of one condition ({names[1]}) from those of another ({names[0]})."
    shared = [sentence for sentence in first if sentence in second]
    for name, sentences in zip(names, (first, second), strict=True):
        if own := [sentence for sentence in sentences if sentence not in shared]:
            yield f"For {name}: {' '.join(own)}"
    if set(first) != set(second):
        yield "In both:"
    yield from shared


def _model(info: Info) -> Iterator[str]:
    model = info["model_facts"]
    name = f"a model of the {model['architecture']} architecture" if "architecture" in model else info["model"]
    details = [quantified(info["layers"], "layer")]
    if "quantization" in model:
        bits = f" to {model['bits']} bits" if "bits" in model else ""
        formats = f" as {listed(model['number_formats'])}" if "number_formats" in model else ""
        inputs = ", with those layers' inputs quantized too" if model.get("quantizes_activations") else ""
        details.append(f"quantized{bits} with {model['quantization']}{formats}{inputs}")
        details.append(f"other weights in {info['dtype']}")
    else:
        details.append(f"weights in {info['dtype']}")
    if "shards" in model:
        details.append(f"sharded over {model['shards']} processes")
    adapters = f" with {listed([*map(_adapter, model['adapters'])])}" if model.get("adapters") else ""
    yield f"We studied {name} ({', '.join(details)}){adapters}."
    if hooked := model.get("hooked_modules"):
        where = "all its modules" if "every module" in hooked else f"{len(hooked):,} of its modules"
        yield f"Hooks or custom code on {where} stayed in place in every run."


def _adapter(adapter: AdapterFacts) -> str:
    words = f"one {_ADAPTERS.get(adapter['kind'], adapter['kind'])} adapter"
    return f"{words} of rank {adapter['rank']}" if adapter["rank"] else words


def _data(info: Info, first_prompt: str) -> Iterator[str]:
    task = parts.task(info["task_facts"])
    source = f" of {task}" if task else ""
    group = f", those with {described(info['group'])}" if info.get("group") else ""
    yield f"We used {titles.counted(info)}{source}{group}."
    yield from filter_sentence(info.get("only_correct", False))
    if info["dropped"]:
        yield f"We dropped {listed([f'{len(indices):,} ({why})' for why, indices in info['dropped'].items()])}."
    if unassigned := info.get("dropped_from_whole"):
        yield f"From the whole task we had dropped {listed([f'{n:,} ({why})' for why, n in unassigned.items()])}."
    if chat := info["task_facts"].get("chat"):
        yield from _chats(chat)
    yield _sample(info, first_prompt)
    known = []
    for name, (words, why) in _ACCURACIES.items():
        if info.get(name) is not None:
            among = "examples before filtering" if why in info["dropped"] else "kept examples"
            known.append(f"{words} in {info[name]:.1%} of the {among}")
    if known:
        yield f"The model {listed(known)}."


def filter_sentence(only_correct: bool | str) -> Iterator[str]:
    if rule := _FILTERS.get(only_correct):
        yield f"We kept an example only if {rule}."


def _chats(chat: ChatFacts) -> Iterator[str]:
    options = dict(chat["options"])
    template = (
        "a chat template that we chose" if options.pop("chat_template", None) else "the tokenizer's chat template"
    )
    settings = [f"{name} set to {value}" for name, value in options.items()]
    given = f", with {listed(settings)}" if settings else ""
    yield f"{'Some' if chat['is_mixed'] else 'The'} prompts were chat messages, formatted by {template}{given}."
    yield f"A chat ended {', or '.join(_CHAT_ENDINGS[ending] for ending in chat['endings'])}."


def _sample(info: Info, prompt: str) -> str:
    opening = f"{'One' if len(info['kept']) > 1 else 'The'} prompt was {quoted(prompt)}"
    sample = info.get("sample")
    if sample is None or sample["index"] != info["kept"][0]:
        return f"{opening}."
    phrases = ["no set answer" if sample["answer"] is None else f"the answer {quoted(sample['answer'].strip())}"]
    if sample["foil"]:
        phrases.append(f"the foil {quoted(sample['foil'].strip())}")
    if sample["counterfactual"] and info["corruption_facts"]["kind"] == "token replacement":
        phrases.append(f"the counterfactual {quoted(sample['counterfactual'])}")
    used = _spans_used(info)
    spans = [f'the "{name}" span was {quoted(text)}' for name, text in sample["spans"].items() if name in used]
    return f"{opening}, with {listed(phrases)}; {listed(spans)}." if spans else f"{opening}, with {listed(phrases)}."


def _spans_used(info: Info) -> set[str]:
    places = [place for kind in info["patches"] + info["given_patches"] for place in kind["places"]]
    named = {str(at) for place in places for at in place["positions"] + place["keys"]}
    named.add(info["corruption_facts"].get("span", ""))
    return named | {at.rpartition(".")[0] for at in named}


def _answers(info: Info) -> Iterator[str]:
    examples = parts.notable_examples(info)
    most = {
        "answers": max((example["answers"] for example in examples), default=1),
        "foils": max((example["foils"] for example in examples), default=1),
    }
    sets = [f"up to {count:,} {noun}" for noun, count in most.items() if count > 1]
    if sets:
        yield f"An example had {listed(sets)}, and we added the probabilities within a set."
    if merged := parts.merged_alternatives(info):
        yield f"We left out {merged}, which the tokenizer would merge with the prompt's last token."


def _lacks_answers(info: Info) -> bool:
    """Whether some examples have none, and the others' are read at the same one position."""
    return info.get("clean_probability") is None and not any(own["continues"] for own in parts.notable_examples(info))


def _metric(info: Info) -> str:
    traits = info["metric_traits"]
    own = info["metric_facts"]["function"]
    if traits["quantity"] is None:
        what = parts.own("metric", own, info["metric_facts"]["label"])
        if not titles.is_loss(info):
            return f"the value of {what}"
    elif "generation" in info:
        what = generation.score(info)
    elif own is None:
        what = _MEANINGS[traits["quantity"]]
    else:
        what = f"{traits['quantity']}, as measured by {parts.own('metric', own)}"
    is_in_clean_run = info["direction"] != "denoise" and info["verb"] != "faithfulness"
    if own is None and traits["is_divergence"] and is_in_clean_run:
        return _CLEAN_TO_PATCHED
    if is_in_clean_run:
        runs = "from the clean run to the patched run"
        is_fall = titles.is_loss(info) and not traits["is_divergence"]
    else:
        is_circuit = info["verb"] == "faithfulness"
        runs = "from the empty circuit to the circuit" if is_circuit else "from the corrupted run to the patched run"
        is_fall = traits["is_divergence"]
    return f"the {'fall' if is_fall else 'rise'}, {runs}, in {what}"


def _averaging(info: Info, is_ratio: bool) -> str:
    if info["verb"] == "faithfulness":
        gap = "the gap between the whole model and the empty circuit"
    else:
        gap = "the clean value" if info["ablation"] else "the gap between the clean and corrupted runs"
    divides_by = info["metric_traits"]["divides_by"]
    if divides_by == "mean gap":
        return f"averaged over examples and divided by the mean of {gap}"
    if divides_by == "gap":
        return f"divided by {gap} in each example and then averaged"
    return "as a ratio of two means over examples" if is_ratio else "averaged over examples"


def _estimates(info: Info) -> Iterator[str]:
    if info["method"] == "attribution":
        yield "Effects were estimated from gradients (attribution patching)."
    elif info["method"] == "integrated":
        count = info.get("steps")
        steps = f" in {quantified(count, 'step')}" if count else ""
        yield f"Effects were estimated by integrated gradients{titles.integration(info)}{steps}."
    if checked := info.get("verification"):
        agreement = checked["rank_correlation"]
        yield (
            f"The whole sweep's {checked['top']:,} largest estimates and {checked['sampled']:,} others at random were "
            f"replaced by exact patching ({'' if agreement is None else f'rank correlation {agreement:.2f}, '}"
            f"largest error {number(checked['largest_error'])})."
        )


def _precision(info: Info) -> str:
    own = info.get("model_precision")
    error = info.get("precision_error")
    rounding = f"; rounding in {own} may move an effect by {error:.1%} of the peak" if own and error else ""
    if "generation" in info:
        rounding = "".join(f"; {words}" for words in generation.rounding(info))
    return f"We computed in {info.get('precision', info['dtype'])}{rounding}."


def intervals(info: Info, effects: Effects) -> Iterator[str]:
    if effects.count < 2:
        return
    if "contrast" not in info:
        pooled = info.get("pooled")
        over = f"{pooled} random batches of examples" if pooled else "examples"
        if effects.scale.bounds:
            yield f"Intervals are the 95% intervals of Agresti and Coull over {over}."
        else:
            kind = "Fieller's" if effects.is_ratio else "Student's"
            yield f"Intervals are {kind} 95% intervals over {over}, widened for skew."
        if (distinct_count := distinct_examples(info)) < len(info["kept"]):
            yield f"Copies of an example counted as one, which left {distinct_count:,}."
        if effects.examples < distinct_count:
            yield f"A pair and its mirror image counted as one sample, which left {effects.examples:,}."
    elif info["contrast"]["paired"]:
        yield "Intervals are Student's 95% intervals of the paired differences, by the jackknife and widened for skew."
    else:
        yield (
            "Intervals are 95% intervals for independent samples, from the larger of Welch's and the pooled jackknife "
            "error, widened for skew."
        )
    if info.get("verb") != "faithfulness":
        correction = f", Bonferroni-corrected for {effects.cells.size:,} cells" if effects.cells.size > 1 else ""
        test = "if such an interval leaves zero out" if effects.scale.bounds else "by a two-sided t test at 5%"
        yield f"An effect counts as clearly not zero {test}{correction}."


def closing(infos: list[Info], warnings: list[str]) -> Iterator[str]:
    software = distinct(f"{name} {version}" for info in infos for name, version in info["versions"].items())
    yield f"We used {listed(software)}."
    yield from (f"[Warning: {warning}]" for warning in warnings)
