"""The methods paragraph of a paper, written from a result's `info`."""

from collections.abc import Iterator

from patchkit.results import wording
from patchkit.results.display import listed, number
from patchkit.results.record import Record, described
from patchkit.results.wording import Info

_FILTERS = {
    True: "the model's greedy continuation was the answer",
    "over_foil": "the answer was likelier than the foil",
}
_CORRUPTIONS = {
    "SymmetricTokenReplacement": "We corrupted each prompt by replacing it with its counterfactual (symmetric token "
    "replacement)",
    "GaussianNoise": "We corrupted each prompt by adding Gaussian noise to embeddings",
    "ZeroAblation": "We ablated activations by setting them to zero",
    "MeanAblation": "We ablated activations by replacing them with their mean over reference prompts",
    "ResampleAblation": "We ablated activations by replacing them with those of another prompt",
}
_UNITS = {
    "direction": "A cell changed only the component along one direction.",
    "feature": "A cell changed one feature, and added the resulting change in the decoder's output to the activation.",
}
_MEANINGS = {
    "logit difference": "the log-probability of the answer minus that of the foil",
    "probability": "that of the answer",
    "KL divergence": "from the clean run's distribution where the answer is emitted",
    "relative probability": "the mean of the answer's relative rise and the foil's relative fall",
}


def methods_paragraph(result: Record) -> str:
    if not result.sides:
        return " ".join([*_sweep(result), *_intervals(result), *_closing(result)])
    names, (first, second) = result.info["contrast"]["names"], (list(_sweep(side)) for side in result.sides)
    ours = [sentence for sentence in first if sentence not in second]
    theirs = [sentence for sentence in second if sentence not in first]
    return " ".join(
        [
            f"We subtracted the effects of one condition ({names[1]}) from those of another ({names[0]}).",
            *(sentence for sentence in first if sentence in second),
            *(f"For {name}: {' '.join(own)}" for name, own in zip(names, (ours, theirs), strict=True) if own),
            *_intervals(result),
            *_closing(result),
        ]
    )


def _sweep(result: Record) -> Iterator[str]:
    info = result.info
    yield f"We studied {info['model']} ({info['layers']} layers, weights in {info['dtype']})."
    yield from _data(result)
    yield from _corruption(info)
    yield from _patch(result)
    yield _metric(info)
    yield from _estimates(info)
    yield from _precision(info)


def _data(result: Record) -> Iterator[str]:
    info = result.info
    is_users = info["task"].startswith(("Task", "from_"))  # whose name says only how it was made
    source = "" if is_users else f" of the task {info['task']}"
    group = f", those with {described(info['group'])}" if info.get("group") else ""
    yield f"We used {wording.counted(result)}{source}{group}."
    if rule := _FILTERS.get(info.get("only_correct", False)):
        yield f"We kept an example only if {rule}."
    if info["dropped"]:
        yield f"We dropped {listed([f'{len(indices):,} ({why})' for why, indices in info['dropped'].items()])}."
    if unassigned := info.get("dropped_from_whole"):
        yield f"From the whole task we had dropped {listed([f'{n:,} ({why})' for why, n in unassigned.items()])}."
    accuracies = {"accuracy": "gave the answer greedily", "accuracy_over_foil": "preferred the answer to the foil"}
    filtered = {
        "accuracy": "wrong answer" in info["dropped"],
        "accuracy_over_foil": "foil beats answer" in info["dropped"],
    }
    known = [
        f"{words} in {info[name]:.1%} of the {'examples before filtering' if filtered[name] else 'kept examples'}"
        for name, words in accuracies.items()
        if info.get(name) is not None
    ]
    if known:
        yield f"The model {listed(known)}."
    if info.get("align"):
        yield (
            "Where a prompt and its counterfactual differed in length, unchanged words were paired with themselves and "
            "changed words from their ends, and tokens with no partner were not patched."
        )


def _corruption(info: Info) -> Iterator[str]:
    part = info["corruption"]
    name, _, settings = part.removesuffix(")").partition("(")
    if name in _CORRUPTIONS:
        sentence = _CORRUPTIONS[name] + f" ({settings})" * bool(settings)
    else:
        sentence = f"We {'ablated activations' if info.get('ablation') else 'corrupted each prompt'} with {part}"
    if info["noise_std"]:
        sentence += f", with a standard deviation of {number(info['noise_std'])}"
    # Token replacement and the fixed ablations give the same run at every draw.
    if name not in ("SymmetricTokenReplacement", "ZeroAblation", "MeanAblation"):
        sentence += f", in {info['draws']} draw{'s' * (info['draws'] > 1)} for each example with seed {info['seed']}"
    yield f"{sentence}."


def _patch(result: Record) -> Iterator[str]:
    info = result.info
    replaced = "ablated" if info.get("ablation") else "corrupted"
    grid = " × ".join(f"{len(labels):,} {dim}{'s' * (len(labels) > 1)}" for dim, labels in result.coords.items())
    if info.get("verb") == "faithfulness":
        yield f"For each of {grid}, we ran the clean prompt with everything outside the circuit {replaced}."
    elif info.get("verb") == "edge_sweep":
        yield f"An edge's effect is what the clean run loses when that edge alone is {replaced}; we report {grid}."
    else:
        what = wording.subject({**info, "receivers": None})
        if info.get("values"):
            how = f"We patched {what} with {listed(info['values'])}"
            how += f" in the {'clean' if wording.is_loss(info) else 'corrupted'} run"
        elif info.get("ablation"):
            how = f"We ablated {what} in the clean run"
        elif wording.is_loss(info):
            how = f"We patched {what} from the corrupted run into the clean run (noising)"
        else:
            how = f"We patched {what} from the clean run into the corrupted run (denoising)"
        yield f"{how}, one cell at a time over {grid}."
        axes = {*result.dims, *info.get("selected", ())}
        yield from (sentence for dim, sentence in _UNITS.items() if dim in axes)
        if info.get("receivers"):
            yield (
                f"The change reached only {wording.receivers(info)}, while other heads were held fixed and MLPs "
                "recomputed (path patching)."
            )
    if info.get("given"):
        yield f"These patches held in every run: {'; '.join(info['given'])}."


def _metric(info: Info) -> str:
    traits = info["metric_traits"]
    name, divides_by = traits.get("quantity"), traits["divides_by"]
    if name is None:
        return f"Effects are means over examples of {info['metric']}."
    if info.get("verb") == "faithfulness":
        gap = "the gap between the whole model and the empty circuit"
    else:
        gap = "the clean value" if info.get("ablation") else "the gap between the clean and corrupted runs"
    averaging = {
        "mean gap": f"averaged over examples and divided by the mean of {gap}",
        "gap": f"divided by {gap} in each example and then averaged",
    }.get(divides_by, "averaged over examples")
    meaning = f" ({_MEANINGS[name]})" if name in _MEANINGS else ""
    return f"We report the change in {name}{meaning}, {averaging}; what helps the answer has a positive effect."


def _estimates(info: Info) -> Iterator[str]:
    if info["method"] == "attribution":
        yield "Effects were estimated from gradients (attribution patching)."
    elif info["method"] == "integrated":
        paths = {"embeddings": " over the input embeddings", "outputs": " over the components' outputs"}
        steps = f" in {info['steps']} steps" if info.get("steps") else ""
        yield f"Effects were estimated by integrated gradients{paths.get(info.get('path', ''), '')}{steps}."
    if checked := info.get("verification"):
        agreement = checked["rank_correlation"]
        yield (
            f"The whole sweep's {checked['top']:,} largest estimates and {checked['sampled']:,} others at random were "
            f"replaced by exact patching ({'' if agreement is None else f'rank correlation {agreement:.2f}, '}"
            f"largest error {number(checked['largest_error'])})."
        )


def _precision(info: Info) -> Iterator[str]:
    used, own, error = info.get("precision", info["dtype"]), info.get("model_precision"), info.get("precision_error")
    rounding = f"; rounding in {own} moves an effect by an estimated {error:.1%} of the peak" if own and error else ""
    yield f"We computed in {used}{rounding}."


def _intervals(result: Record) -> Iterator[str]:
    if result._effects.count < 2:
        return
    if not result.sides:
        kind = "Student's" if result.denominator is None else "Fieller's"
        pooled = result.info.get("pooled")
        over = f"{pooled} random batches of examples" if pooled else "examples"
        yield f"Intervals are {kind} 95% intervals over {over}, widened for skew."
    elif result.info["contrast"]["paired"]:
        yield "Intervals are Student's 95% intervals of the paired differences, by the jackknife and widened for skew."
    else:
        yield (
            "Intervals are 95% intervals for independent samples, from the larger of Welch's and the pooled jackknife "
            "error, widened for skew."
        )
    yield (
        "An effect counts as clearly not zero by a two-sided t test at 5%, Bonferroni-corrected for "
        f"{result.effect.size:,} cell{'s' * (result.effect.size > 1)}."
    )


def _closing(result: Record) -> Iterator[str]:
    software = {f"{name} {version}": None for side in result._sweeps for name, version in side.info["versions"].items()}
    yield f"We used {listed(list(software))}."
    yield from (f"[Warning: {warning}]" for warning in result.warnings)
