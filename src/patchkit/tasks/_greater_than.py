"""The greater-than task (Hanna et al.), as in Appendix E of Zhang and Nanda."""

from functools import lru_cache
from random import Random

from patchkit.tasks.drawing import random_task
from patchkit.tasks.encoding import Encoder
from patchkit.tasks.example import Example
from patchkit.tasks.task import OnlyCorrect, Task
from patchkit.tasks.template import fill

_TEMPLATE = "The {event} lasted from the year {century}{year} to the year {end}"
_EVENTS = """war siege dynasty reign famine feud rebellion voyage treaty alliance occupation dispute expedition
friendship drought truce marriage campaign trial migration""".split()  # noqa: SIM905
_CENTURIES = range(11, 18)
_YEARS = [f"{year:02}" for year in range(100)]


def greater_than(n: int = 300, seed: int = 0, *, only_correct: OnlyCorrect = False) -> Task:
    """Prompts such as "The war lasted from the year 1745 to the year 17".

    The answer is every later year and the foil every other one, less those that the tokenizer would merge
    with the century. The counterfactual starts in the year 01. Spans: `event`, `century`, `year` (also
    `key`) and `end`. Meta: `event`, `century` and `year`.

    Args:
        n: How many prompts to draw.
        seed: Chooses the prompts.
        only_correct: Drop the prompts that the model gets wrong.
    """

    def propose(rng: Random, index: int, encoder: Encoder | None) -> Example | None:
        centuries = _centuries(encoder)
        century, year = rng.choice(list(centuries)), rng.choice(_YEARS[2:99])
        endings = centuries[century]
        later = [ending for ending in endings if ending > year]
        if year not in endings or "01" not in endings or not later:
            return None
        words = {"event": rng.choice(_EVENTS), "century": century, "end": century}
        prompt, spans = fill(_TEMPLATE, {**words, "year": year})
        return Example(
            prompt,
            later,
            counterfactual=_TEMPLATE.format(**words, year="01"),
            foil=[ending for ending in endings if ending <= year],
            spans={**spans, "key": spans["year"]},
            separator="",
            meta={"event": words["event"], "century": century, "year": int(year)},
        )

    return random_task("greater_than", propose, only_correct, n=n, seed=seed)


@lru_cache(maxsize=1)
def _centuries(encoder: Encoder | None) -> dict[int, list[str]]:
    """The centuries in which about the most years split after two digits, each with those years."""
    if encoder is not None:
        encoder.prepare(f"year {century}{year}" for century in _CENTURIES for year in _YEARS)
    found = {c: [y for y in _YEARS if encoder is None or encoder.tail(f"year {c}", y)] for c in _CENTURIES}
    most = max(map(len, found.values()))
    return {century: years for century, years in found.items() if len(years) >= 0.9 * most}
