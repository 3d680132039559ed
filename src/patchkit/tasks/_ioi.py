"""Indirect object identification (Wang et al.)."""

from random import Random

from patchkit.tasks.drawing import random_task
from patchkit.tasks.encoding import Encoder
from patchkit.tasks.example import Example
from patchkit.tasks.task import OnlyCorrect, Task
from patchkit.tasks.template import fill

_TEMPLATES = (
    "When {names} went to the {place}, {S2} gave a {thing} to",
    "After {names} arrived at the {place}, {S2} handed a {thing} to",
    "While {names} were waiting at the {place}, {S2} gave a {thing} to",
    "When {names} found a {thing} at the {place}, {S2} decided to give it to",
    "Then, {names} walked to the {place}. {S2} gave a {thing} to",
    "Later, {names} spent an hour at the {place}. {S2} passed a {thing} to",
)
_NAMES = """Adam Alice Amy Andrew Anna Brian Daniel David Emily Emma Eric George Henry Jack James Jane Jason
Jennifer Jessica John Kate Kevin Laura Lisa Mark Martin Mary Michael Paul Peter Rachel Richard Robert Ryan Sam
Sarah Scott Steven Susan Thomas""".split()  # noqa: SIM905
_PLACES = ("store", "park", "school", "office", "station", "market", "library", "beach")
_THINGS = ("drink", "book", "ring", "ball", "letter", "snack", "ticket", "key")


def ioi(n: int = 500, seed: int = 0, *, only_correct: OnlyCorrect = False) -> Task:
    """Prompts such as "When Mary and John went to the store, John gave a drink to", in both name orders.

    The counterfactual writes the other name at the repeated one. Spans: `IO`, `S1`, `S2` (also `key`),
    `place` and `thing`. Meta: `template` (the sentence with its name order), `order`, `IO`, `S`, `place`
    and `thing`.

    Args:
        n: How many prompts to draw.
        seed: Chooses the prompts.
        only_correct: Drop the prompts that the model gets wrong.
    """

    def propose(rng: Random, index: int, encoder: Encoder | None) -> Example:
        receiver, giver = rng.sample(_NAMES, 2)
        template = rng.choice(_TEMPLATES).replace("{names}", "{S1} and {IO}" if index % 2 else "{IO} and {S1}")
        words = {"IO": receiver, "S1": giver, "place": rng.choice(_PLACES), "thing": rng.choice(_THINGS)}
        prompt, spans = fill(template, {**words, "S2": giver})
        counterfactual = template.format(**words, S2=receiver)
        spans["key"] = spans["S2"]
        meta = {"template": template, "order": "BABA" if index % 2 else "ABBA", **words}
        meta["S"] = meta.pop("S1")
        return Example(prompt, receiver, counterfactual=counterfactual, foil=giver, spans=spans, meta=meta)

    return random_task("ioi", propose, only_correct, n=n, seed=seed)
