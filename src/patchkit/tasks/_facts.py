"""Factual recall, from rows in the format of the known facts of Meng et al."""

from functools import partial
from typing import Any

from patchkit.tasks.example import Example
from patchkit.tasks.invalid import ExampleError
from patchkit.tasks.pairing import Row, paired
from patchkit.tasks.rows import answer_cell, cell, convert, leading_spaces, meta_of, records
from patchkit.tasks.task import DrawnTask, OnlyCorrect, Task
from patchkit.tasks.text import locate, occurrences

# Model-written common knowledge: a prompt, then subject=attribute pairs.
_BUILT_IN = {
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
    rows: Any = None,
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
    table = records(_built_in_rows() if rows is None else rows)
    filled = convert(table.rows, partial(_fact, is_spaced=table.is_spaced("prompt")), skip=skip_invalid)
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


def _built_in_rows() -> list[dict[str, Any]]:
    return [
        {"prompt": prompt.format(subject), "subject": subject, "attribute": attribute, "relation_id": prompt}
        for prompt, pairs in _BUILT_IN.items()
        for subject, attribute in (pair.strip().split("=") for pair in pairs.split(";"))
    ]


def _fact(row: dict[str, Any], *, is_spaced: bool) -> Row:
    prompt, subject, relation = (str(cell(row, name)) for name in ("prompt", "subject", "relation_id"))
    if is_spaced:
        prompt = leading_spaces(str(row["prompt"])) + prompt
    if "{}" in prompt:
        raise ExampleError("the prompt still holds '{}'. Write the subject into it.", "unfilled prompt")
    mentions = occurrences(prompt, subject) or [locate(prompt, "subject", subject)]
    spans = dict.fromkeys(("subject", "key"), mentions[0])
    example = Example(prompt, answer_cell(row, "attribute", prompt), spans=spans, separator=" ", meta=meta_of(row))
    return Row(prompt, example, key=prompt[slice(*mentions[0])], group=relation)


def _with_subject(row: Row, other: Row) -> str:
    prompt = row.prompt
    for start, stop in reversed(occurrences(prompt, str(row.key))):
        prompt = f"{prompt[:start]}{other.key}{prompt[stop:]}"
    return prompt
