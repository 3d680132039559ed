"""A small call for each row of the table in docs/large-models.md, and the same numbers from bare hooks."""

import re
import tempfile
from pathlib import Path

import numpy as np
import reference
import tiny
import torch
from folders import ROOT
from tiny import STR, gap

import patchkit as pk

EXAMPLES = [pk.Example(e.prompt, "Paris", counterfactual=e.counterfactual, foil="Rome") for e in tiny.EXAMPLES[:3:2]]
TASK = pk.Task(EXAMPLES)
HEADS = pk.SingleLayer("head", "all", layers=[1])
QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}


def marks(column):
    """For each row of the docs' table, whether it works in this column. If not, it is said to be refused."""
    text = (ROOT / "docs/large-models.md").read_text("utf-8").partition("## What works with what")[2]
    table = re.search(r"(^\|.*\n)+", text, re.MULTILINE)[0]
    header, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.splitlines())
    return {row[0]: {"✓": True, "refused": False}[row[header.index(column)]] for row in rows}


def lose_half(checkpoint):
    for piece in sorted(Path(checkpoint).glob("patching-*"))[::2]:
        piece.unlink()


def _heads(model, corruption=STR, patcher=HEADS, **options):
    return tiny.sweep(model, TASK, corruption, gap, patcher, **options).per_example[:, 0]


def _resumed(model):
    with tempfile.TemporaryDirectory() as folder:
        _heads(model, checkpoint=folder)
        lose_half(folder)
        return _heads(model, checkpoint=folder)


def _circuits(model):
    circuits = {str(head): pk.Circuit([pk.Patch("head", 1, unit=head, at="all")]) for head in range(4)}
    return tiny.faithfulness(model, TASK, STR, gap, circuits).per_example


def _steered(model):
    """With what another layer's heads hold, and then further along a vector."""
    vector = torch.linspace(-1, 1, model.config.head_dim)
    patches = [pk.Patch("head", 1, value=pk.From(layer=2)), pk.Patch("head", 1, unit=3, value=pk.Steer(vector, 2))]
    return tiny.sweep(model, TASK, None, gap, pk.Grid({"cell": [0]}, lambda _: patches)).per_example


def _texts(model):
    """Their tokens, with each head zeroed."""
    zeroed = pk.SingleLayer("head", "all", layers=[1], value=pk.ZeroAblation())
    texts = tiny.sweep(model, TASK[:1], None, pk.TextScore(lambda text, _: len(text), new_tokens=3), zeroed).texts()
    return np.array([ord(letter) for letter in "|".join(texts.text[texts.run == "patched"])])


def _held(model):
    """In the model's own call."""
    with pk.patched(model, pk.Patch("head", 1, at="all", unit=3, value=pk.ZeroAblation())):
        return reference.run(model, [2, 3, 4]).cpu().numpy()


def _directions(model, method):
    options = {"steps": 2} if method == "das" else {}
    task = TASK if method == "das" else TASK[:1]
    found = pk.find_directions(model, task, STR, pk.SingleLayer("head", layers=[1]), method=method, **options, **QUIET)
    return np.stack([own.matrix.cpu().numpy() for own in found.values()])


# Each takes a tiny Llama, and gives numbers.
FEATURES = {
    "exact sweeps": _heads,
    "ablations": lambda model: _heads(model, pk.MeanAblation(), pk.SingleLayer("head", layers=[1])),
    "paths": lambda model: tiny.paths(model, TASK, STR, gap, receivers=[("v", 2, 1)], layers=[1]).per_example[:, 0],
    "attribution": lambda model: _heads(model, method="integrated", steps=2),
    "edges and their circuits": lambda model: tiny.edges(model, TASK[:1], STR, gap, steps=1).per_example,
    "circuits of patches": _circuits,
    "`activations`": lambda model: pk.activations(model, TASK, "head", layers=[1], **QUIET).values[:, 0],
    "`logit_lens`": lambda model: pk.logit_lens(model, TASK, **QUIET)["logit_diff"].values,
    "`logit_attribution`": lambda model: pk.logit_attribution(model, TASK, **QUIET).per_example,
    "`Steer` and `From`": _steered,
    "generation and `TextScore`": _texts,
    "`patched`": _held,
    "directions from means and probes": lambda model: _directions(model, "mean"),
    "DAS": lambda model: _directions(model, "das"),
    "checkpoints": _resumed,
}


def _for_each_head(scores):
    return np.array([[np.subtract(*scores(example, head)) for head in range(4)] for example in EXAMPLES])


def _patched_heads(model):
    return _for_each_head(lambda example, head: reference.patch(model, example, [("head", 1, "all", head)]))


def _unpatched(model, direction):
    return np.array([[np.subtract(*reference.patch(model, example, [], direction))] for example in EXAMPLES])


def _last_heads(model):
    runs = (reference.recorded(model, tiny.tokenizer().encode(own.prompt), [("head", 1)]) for own in EXAMPLES)
    return np.array([[head[-1].cpu().numpy() for head in run["head", 1]] for run in runs])


def _lost_to_means(model):
    means = _last_heads(model).mean(0)

    def scores(example, head):
        def write(units):
            units[head][-1] = units[head].new_tensor(means[head])

        return reference.scored(example, "noise", lambda base, *_: reference.run(model, base, [("head", 1, write)]))

    return _unpatched(model, "noise") - _for_each_head(scores)


def _one_head_kept(model):
    def scores(example, head):
        others = [("head", layer, "all", own) for layer in range(3) for own in range(4) if (layer, own) != (1, head)]
        return reference.patch(model, example, others, "noise")

    return _for_each_head(scores)


def _steered_by_hand(model):
    def run(tokens, *_):
        later = reference.recorded(model, tokens, [("head", 2)])["head", 2]

        def write(units):
            for own, other in zip(units, later, strict=True):
                own[-1] = other[-1]
            units[3][-1] += 2 * torch.linspace(-1, 1, model.config.head_dim).to(units[3])

        return reference.run(model, tokens, [("head", 1, write)])

    return np.array([[np.subtract(*reference.scored(example, "noise", run))] for example in EXAMPLES])


def _texts_by_hand(model):
    texts = []
    for head in range(4):
        prompt, said = tiny.tokenizer().encode(EXAMPLES[0].prompt), []
        while len(said) < 3 and tiny.tokenizer().eos_token_id not in said:
            zero = "head", 1, lambda units, head=head: units[head].zero_()
            said.append(int(reference.run(model, prompt + said, [zero])[-1].argmax()))
        texts.append(tiny.tokenizer().decode(said).removesuffix("</s>"))
    return np.array([ord(letter) for letter in "|".join(texts)])


# The rows that are short to write with bare hooks, one prompt at a time.
BY_HAND = {
    "exact sweeps": _patched_heads,
    "ablations": _lost_to_means,
    "paths": lambda model: _for_each_head(
        lambda own, head: reference.path(model, own, (1, head), "all", [("v", 2, 1)])
    ),
    "circuits of patches": _one_head_kept,
    "`activations`": _last_heads,
    "`Steer` and `From`": _steered_by_hand,
    "generation and `TextScore`": _texts_by_hand,
    "`patched`": lambda model: reference.run(model, [2, 3, 4], [("head", 1, lambda units: units[3].zero_())]).cpu(),
    "checkpoints": _patched_heads,
}
