"""The built-in tasks: indirect objects, greater-than, arithmetic and factual recall."""

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from random import Random

from patchkit.errors import PatchkitError, check_choice, check_count
from patchkit.tasks.encoding import Encoded
from patchkit.tasks.example import Example
from patchkit.tasks.pairing import Row, paired
from patchkit.tasks.resolving import Search, TaskRow, attempt, overlaps, together
from patchkit.tasks.tables import DataTable, TableRow, answer_cell, cell, leading_spaces, meta_of
from patchkit.tasks.task import DrawnTask, OnlyCorrect, Task
from patchkit.tasks.text import ExampleError, fill, locate, occurrences
from patchkit.tasks.tokenizing import Encoder

_ATTEMPTS = 1000

Propose = Callable[[Random, int, Encoder | None], Example | None]


def _random_task(kind: str, propose: Propose, only_correct: OnlyCorrect, *, sign: str = "", **settings: int) -> Task:
    """A task that asks `propose(rng, index, encoder)` again until it returns an example that fits."""
    arguments = ", ".join(f"{key}={value}" for key, value in settings.items())
    name = f"{kind}({sign!r}, {arguments})" if sign else f"{kind}({arguments})"

    def find(index: int, encoder: Encoder | None) -> Search[TaskRow]:
        rng = Random(f"{settings['seed']} {index}")  # its own, so that a longer task begins with the shorter one
        for example in filter(None, (propose(rng, index, encoder) for _ in range(_ATTEMPTS))):
            if encoder is None:
                return example
            found = yield from attempt(example, index, encoder)
            if isinstance(found, Encoded) and found.has_equal_lengths and not found.merged and not overlaps(found):
                return found
        raise PatchkitError(
            f"{name} found no example that this tokenizer can score and align in {_ATTEMPTS} tries. "
            "Widen the task's ranges, or write the examples with Task([...])."
        )

    def draw(encoder: Encoder | None) -> list[TaskRow]:
        return together((find(index, encoder) for index in range(settings["n"])), encoder)

    task = DrawnTask(name, settings["n"], draw, only_correct=only_correct)
    task.facts["built_in"] = kind
    task.facts["settings"] = {key: int(value) for key, value in settings.items() if str(value).isdigit()}
    if sign:
        task.facts["settings"]["operator"] = sign
    return task


# Indirect object identification (Wang et al.).
_IOI_TEMPLATES = (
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
        template = rng.choice(_IOI_TEMPLATES).replace("{names}", "{S1} and {IO}" if index % 2 else "{IO} and {S1}")
        words = {"IO": receiver, "S1": giver, "place": rng.choice(_PLACES), "thing": rng.choice(_THINGS)}
        prompt, spans = fill(template, {**words, "S2": giver})
        counterfactual = template.format(**words, S2=receiver)
        spans["key"] = spans["S2"]
        meta = {"template": template, "order": "BABA" if index % 2 else "ABBA", **words}
        meta["S"] = meta.pop("S1")
        return Example(prompt, receiver, counterfactual=counterfactual, foil=giver, spans=spans, meta=meta)

    return _random_task("ioi", propose, only_correct, n=n, seed=seed)


# Greater-than (Hanna et al.), as in Appendix E of Zhang and Nanda.
_YEAR_TEMPLATE = "The {event} lasted from the year {century}{year} to the year {end}"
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
        century = rng.choice(list(centuries))
        year = rng.choice(_YEARS[2:99])
        endings = centuries[century]
        later = [ending for ending in endings if ending > year]
        if year not in endings or "01" not in endings or not later:
            return None
        words = {"event": rng.choice(_EVENTS), "century": century, "end": century}
        prompt, spans = fill(_YEAR_TEMPLATE, {**words, "year": year})
        return Example(
            prompt,
            later,
            counterfactual=_YEAR_TEMPLATE.format(**words, year="01"),
            foil=[ending for ending in endings if ending <= year],
            spans={**spans, "key": spans["year"]},
            separator="",
            meta={"event": words["event"], "century": century, "year": int(year)},
        )

    return _random_task("greater_than", propose, only_correct, n=n, seed=seed)


@lru_cache(maxsize=1)
def _centuries(encoder: Encoder | None) -> dict[int, list[str]]:
    """The centuries in which about the most years split after two digits, each with those years."""
    if encoder is not None:
        encoder.prepare(f"year {century}{year}" for century in _CENTURIES for year in _YEARS)
    found = {
        century: [year for year in _YEARS if encoder is None or encoder.tail(f"year {century}", year)]
        for century in _CENTURIES
    }
    most = max(map(len, found.values()))
    return {century: years for century, years in found.items() if len(years) >= 0.9 * most}


# Few-shot arithmetic, as in Appendix C of Zhang and Nanda.
_OPERATORS = {"+": (operator.add, 250), "-": (operator.sub, 250), "*": (operator.mul, 23)}
_SPELLINGS = {"−": "-", "–": "-", "×": "*", "x": "*"}


def arithmetic(
    op: str = "+",
    n: int = 200,
    shots: int = 2,
    seed: int = 0,
    *,
    largest: int | None = None,
    only_correct: OnlyCorrect = True,
) -> Task:
    """Solved equations, a line each, and a last one that ends in `=`.

    The counterfactual redraws the last two operands. Spans: `left`, `operator`, `right`, and `key` for
    both operands. Meta: `operator`, `left`, `right` and `result`.

    Args:
        op: `"+"`, `"-"` or `"*"`; `"−"` and `"×"` mean the same.
        n: How many prompts to draw.
        shots: How many solved equations come first.
        seed: Chooses the prompts.
        largest: The largest operand. By default the paper's: 250, and 23 for products.
        only_correct: Drop the prompts that the model gets wrong, as the paper does.
    """
    check_choice("operator", op, [*_OPERATORS, *_SPELLINGS])
    sign = _SPELLINGS.get(op, op)
    compute, default = _OPERATORS[sign]
    top = default if largest is None else largest
    check_count("shots", shots, 0)
    check_count("largest", top, 2)

    def operands(rng: Random) -> tuple[int, int]:
        while True:
            left = rng.randint(1, top)
            right = rng.randint(1, top)
            if compute(left, right) >= 0:
                return left, right

    def propose(rng: Random, index: int, encoder: Encoder | None) -> Example | None:
        def size(text: str) -> int:
            return len(encoder.tokens(text)) if encoder else 0

        def sizes(left: int, right: int) -> tuple[int, int]:
            return size(f"\n{left}" if shots else str(left)), size(f" {right}")

        solved = "".join(f"{a} {sign} {b} = {compute(a, b)}\n" for a, b in (operands(rng) for _ in range(shots)))
        pair = operands(rng)
        result = compute(*pair)
        counts = sizes(*pair)
        redrawn = (operands(rng) for _ in range(5000))
        other = next((new for new in redrawn if compute(*new) != result and sizes(*new) == counts), None)
        if other is None:
            return None
        template = solved + "{left} {operator} {right} ="
        prompt, spans = fill(template, {"left": pair[0], "operator": sign, "right": pair[1]})
        return Example(
            prompt,
            str(result),
            counterfactual=template.format(left=other[0], operator=sign, right=other[1]),
            foil=str(compute(*other)),
            spans={**spans, "key": spans["left"] + spans["right"]},
            meta={"operator": sign, "left": pair[0], "right": pair[1], "result": result},
        )

    return _random_task("arithmetic", propose, only_correct, sign=sign, n=n, shots=shots, seed=seed, largest=top)


# Factual recall, in the format of the known facts of Meng et al.
# Model-written common knowledge: a prompt, then subject=attribute pairs.
_FACTS = {
    "{} is located in the city of": """The Eiffel Tower=Paris; The Louvre=Paris; The Colosseum=Rome;
        The Space Needle=Seattle; The Brandenburg Gate=Berlin; The British Museum=London; The Kremlin=Moscow;
        The Acropolis=Athens; The Golden Gate Bridge=San Francisco; The Empire State Building=New York;
        The Burj Khalifa=Dubai; The Forbidden City=Beijing; Fenway Park=Boston; Wrigley Field=Chicago""",
    "The official language of {} is": """France=French; Germany=German; Italy=Italian; Russia=Russian;
        Japan=Japanese; Mexico=Spanish; Brazil=Portuguese; Egypt=Arabic; Poland=Polish; Sweden=Swedish;
        Turkey=Turkish; Greece=Greek; Austria=German; Argentina=Spanish""",
    "{} plays the sport of": """Lionel Messi=soccer; Michael Jordan=basketball; Roger Federer=tennis;
        Tiger Woods=golf; Wayne Gretzky=hockey; Tom Brady=football; Serena Williams=tennis;
        LeBron James=basketball; Derek Jeter=baseball; Sachin Tendulkar=cricket; Rafael Nadal=tennis""",
    "{} is a product made by": """The iPhone=Apple; The Xbox=Microsoft; The PlayStation=Sony; The Wii=Nintendo;
        The Kindle=Amazon; The iPad=Apple; The Corolla=Toyota; The Mustang=Ford; Photoshop=Adobe;
        Gmail=Google; PowerPoint=Microsoft""",
}


def facts(
    rows: object = None,
    seed: int = 0,
    *,
    only_correct: OnlyCorrect = True,
    skip_unaligned: bool | None = None,
    skip_invalid: bool = False,
    align: bool = False,
) -> Task:
    """Prompts that state a fact about a subject. Spans: `subject` (also `key`), at its first mention.

    The counterfactual writes in the subject of another row with the same relation, another attribute and,
    where there is one, the same token count. `meta` holds the row's columns.

    Args:
        rows: Dicts, a DataFrame or a dataset with `prompt`, `subject`, `attribute` and `relation_id`.
            By default, fifty built-in facts.
        seed: Chooses among the possible counterfactuals.
        only_correct: Drop the facts that the model does not recall.
        skip_unaligned: Under token replacement, drop and count the facts with no partner of equal length.
            By default it is on, unless `align` is.
        skip_invalid: As for `Task`.
        align: As for `Task`.
    """
    table = DataTable(_fact_rows() if rows is None else rows)
    filled = table.convert(partial(_fact, is_spaced=table.is_spaced("prompt")), skip=skip_invalid)
    name = f"facts({'built-in' if rows is None else 'own'} rows, seed={seed})"
    task = DrawnTask(
        name,
        len(filled),
        lambda encoder: paired(filled, encoder, seed, _with_subject),
        only_correct=only_correct,
        skip_unaligned=not align if skip_unaligned is None else skip_unaligned,
        skip_invalid=skip_invalid,
        align=align,
    )
    task.facts["name"] = name  # methods paragraphs have no other words for it
    return task


def _fact_rows() -> list[TableRow]:
    return [
        {"prompt": prompt.format(subject), "subject": subject, "attribute": attribute, "relation_id": prompt}
        for prompt, pairs in _FACTS.items()
        for subject, attribute in (pair.strip().split("=") for pair in pairs.split(";"))
    ]


def _fact(row: TableRow, *, is_spaced: bool) -> Row:
    prompt, subject, relation = (str(cell(row, name)) for name in ("prompt", "subject", "relation_id"))
    if is_spaced:
        prompt = leading_spaces(str(row["prompt"])) + prompt
    if "{}" in prompt:
        raise ExampleError("the prompt still holds '{}'. Write the subject into it.", "unfilled prompt")
    mentions = occurrences(prompt, subject) or [locate(prompt, "subject", subject)]
    spans = dict.fromkeys(("subject", "key"), mentions[0])
    example = Example(prompt, answer_cell(row, "attribute", prompt), spans=spans, separator=" ", meta=meta_of(row))
    return Row(example, key=prompt[slice(*mentions[0])], group=relation)


def _with_subject(row: Row, other: Row) -> str:
    prompt = str(row.example.prompt)
    for start, stop in reversed(occurrences(prompt, str(row.key))):
        prompt = f"{prompt[:start]}{other.key}{prompt[stop:]}"
    return prompt
