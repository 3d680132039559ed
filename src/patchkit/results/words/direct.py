"""Words for direct logit attribution, in which nothing is patched."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from patchkit.coords import AxisLabels, cell_count
from patchkit.display import number, quantified
from patchkit.facts import Info
from patchkit.results.words import parts, patches
from patchkit.sites import SITES

QUANTITY = "direct contribution to the logit difference (logits)"


def is_direct(info: Info) -> bool:
    return info.get("verb") == "logit_attribution"


def subject(info: Info) -> str:
    return f"direct logit attribution of {_components(info)}s"


def balance(info: Info, effect: Float[np.ndarray, "*grid"]) -> Iterator[str]:
    if is_direct(info):
        yield (
            f"The cells sum to {number(effect.sum())} and the rest is {number(info['rest'])}, which makes a logit "
            f"difference of {number(effect.sum() + info['rest'])} before any soft cap."
        )
        if any(example["continues"] for example in parts.notable_examples(info)):
            yield "That is at the first token in which answer and foil differ, and not of the whole answers."
        yield "No cell was patched, so what a component does through later ones is not counted."


def sentences(info: Info, coords: AxisLabels) -> Iterator[str]:
    component = _components(info)
    places = {**coords, **{dim: [label] for dim, label in info.get("selected", {}).items()}}
    layers = f"{'layers' if len(places['layer']) > 1 else 'layer'} {parts.labels(places['layer'])}"
    if info["given_patches"]:
        clauses = [patches.clause(kind, info) for kind in info["given_patches"]]
        yield f"As fixed patches in every run, we {'; we '.join(clauses)}."
    yield (
        f"We measured what each of {quantified(cell_count(coords), component)} in {layers} wrote straight to the "
        f"logits in the clean run (direct logit attribution), and patched nothing{' else' * bool(info['given'])}."
    )
    yield (
        f"An effect is the {component}'s contribution to the logit of the answer minus that of the foil, with the "
        "scale of every norm on its way held as it was in the run and before any soft cap, averaged over examples."
    )
    examples = [example for example in parts.notable_examples(info) if example["continues"]]
    if examples:
        yield (
            f"In {quantified(len(examples), 'example')} an answer or foil had several tokens; we took the first in "
            "which they differed, after the model had read those that they shared."
        )
        if info["given_patches"]:
            yield patches.in_continuation(info["given_patches"], "fixed patches")
    yield f"The embeddings, biases and all other components contributed {number(info['rest'])} logits."


def _components(info: Info) -> str:
    return SITES[info["sites"][0]].component
