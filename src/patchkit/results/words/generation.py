"""Words for a sweep that judged generated text."""

from collections.abc import Iterator

from patchkit.display import described, listed, number, quantified, quoted
from patchkit.facts import Info
from patchkit.results.words import parts


def decoding(info: Info) -> str:
    found = info["generation"]
    how = "greedily"
    if found["temperature"]:
        nucleus = f" and top-p {found['top_p']:g}" if found["top_p"] < 1 else ""
        how = f"by sampling at temperature {found['temperature']:g}{nucleus}, with the same random numbers in every run"
    stop = "".join(f" or before {quoted(string)}" for string in found["stop"])
    length = quantified(found["new_tokens"], "token")
    return f"The model wrote up to {length} after the prompt, {how}, and stopped at an end token{stop}."


def in_brief(info: Info) -> str:
    found = info["generation"]
    return described({name: value for name, value in found.items() if name != "rounding_divergence"})


def score(info: Info) -> str:
    facts = info["metric_facts"]
    return f"the score that {parts.own('judge', facts['function'], facts['label'])} gave the text"


def judge_name(info: Info) -> str | None:
    facts = info["metric_facts"]
    return facts["label"] or (facts["function"] and facts["function"]["name"])


def baselines(info: Info) -> str:
    scores = {"clean": info["clean_score"], "corrupted": info["corrupted_score"]}
    known = [f"{number(value)} {run}" for run, value in scores.items() if value is not None]
    return f"The mean score is {listed(known)}; texts() shows what was written"


def rounding(info: Info) -> Iterator[str]:
    if (divergence := info["generation"]["rounding_divergence"]) is not None:
        own = info["model_precision"]
        yield f"rounding in {own} moves next-token distributions by a mean KL of {number(divergence)}"
