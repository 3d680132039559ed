"""CausalGym (Arora et al.) on Pythia-160M, with model-written pairs in the frames of two of its tasks."""

import argparse
from itertools import product
from pathlib import Path
from random import Random

import patchkit as pk

MODEL = "EleutherAI/pythia-160m"
PEOPLE = ["nurse", "lawyer", "student", "painter", "sailor", "banker", "editor", "farmer", "doctor", "teacher"]
OPENINGS = ["I know", "I remember", "We heard", "She forgot", "They noticed", "He told us", "You can guess"]
CLAUSES = [f"that has {verb} the {whom}" for verb in ("helped", "liked", "called") for whom in ("guard", "manager")]
# The words that may fill each region. The two of the class come with their answers.
FRAMES = {
    "filler_gap_obj": {
        "opening": OPENINGS,
        "class": {"that": " him", "what": "."},
        "article": ["the"],
        "subject": PEOPLE,
        "verb": ["watched", "chose", "pushed", "dropped", "kicked", "hid", "found", "grabbed"],
    },
    "npi_any_subj-relc": {
        "class": {"The": " some", "No": " any"},
        "subject": PEOPLE,
        "clause": CLAUSES,
        "auxiliary": ["has"],
        "verb": ["shown", "had", "gotten", "received", "made", "caused"],
    },
}
PUBLISHED = {"filler_gap_obj": [4.09, 4.07, 4.09, 10.14], "npi_any_subj-relc": [2.74, 2.57, 2.57, 8.09]}
SEARCHES = {
    "mean": {"method": "mean", "by": "class"},
    "probe": {"method": "probe", "by": "class", "C": 1e-4},
    "DAS, aimed at the answer": {"target": "answer"},
    "DAS, aimed at the whole": {},
}
SWAP, LOG_ODDS_RATIO = pk.SymmetricTokenReplacement(), pk.LogitDifference(normalize=None)


def sentence(words):
    """Behind the end-of-text token, and with each region's range of characters."""
    text, spans = "<|endoftext|>", {}
    for region, word in words.items():
        text += " " if spans else ""
        spans[region] = len(text), len(text) + len(word)
        text += word
    return text, spans


def mirrored_pair(frame, words):
    answers = frame["class"]
    for own, other in list(answers), list(answers)[::-1]:
        prompt, spans = sentence(words | {"class": own})
        counterfactual, _ = sentence(words | {"class": other})
        yield pk.Example(
            prompt,
            answers[own],
            counterfactual=counterfactual,
            foil=answers[other],
            spans=spans,
            separator="",
            meta={"class": own},
        )


def tasks(name, training=400, held_out=100):
    """That many examples, each beside its mirror. No sentence is in both tasks."""
    frame = FRAMES[name]
    fillings = list(product(*(frame | {"class": [None]}).values()))
    drawn = Random(0).sample(fillings, (training + held_out) // 2)
    examples = [example for own in drawn for example in mirrored_pair(frame, dict(zip(frame, own, strict=True)))]
    return pk.Task(examples[:training]), pk.Task(examples[training:])


def cells(name, layers=None):
    """Each block's output at the last token of each region. Before the class nothing differs."""
    regions = list(FRAMES[name])
    return pk.SingleLayer("resid_post", [f"{own}.last" for own in regions[regions.index("class") :]], layers=layers)


def score(result):
    """The largest effect over the regions, averaged over the layers."""
    return f"{result.effect.max(1).mean():.2f}"


def reproduce(model, name, options):
    train, test = tasks(name, options.n, options.n // 4)
    patcher = cells(name, options.layers)
    scores = [score(pk.patch_sweep(model, test, SWAP, LOG_ODDS_RATIO, patcher))]
    for label, search in SEARCHES.items():
        steps = {} if "method" in search else {"steps": options.n // 4}
        found = pk.find_directions(model, train, SWAP, patcher, **search, **steps)
        found.save(options.out / f"{name} {label}.safetensors")
        scores.append(score(pk.patch_sweep(model, test, SWAP, LOG_ODDS_RATIO, found)))
    print(f"| `{name}` | {' | '.join(scores)} |")
    print(f"| published | {' | '.join(map(str, PUBLISHED[name]))} | |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=FRAMES, default=list(FRAMES))
    parser.add_argument("--n", type=int, default=400, help="training examples, which DAS sees once each")
    parser.add_argument("--layers", type=int, nargs="+", help="by default all")
    parser.add_argument("--out", type=Path, default="results", help="the folder for the directions")
    arguments = parser.parse_args()
    pythia = pk.load(MODEL)
    print(f"| task | whole activation | {' | '.join(SEARCHES)} |\n{'|---' * (2 + len(SEARCHES))}|")
    for task_name in arguments.tasks:
        reproduce(pythia, task_name, arguments)
