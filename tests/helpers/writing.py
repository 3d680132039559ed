"""The comparison of generated text with bare hooks, and shorthands for its tests."""

import tiny
from interventions import Experiment
from patching import DONOR
from tiny import STR, sweep

import patchkit as pk

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}


def length(text, example):
    return len(text)


def grid(cells):
    return pk.Grid({"cell": range(len(cells))}, cells.__getitem__)


def said(result, run="patched"):
    table = result.texts()
    return list(table.text[table.run == run])


def check(model, examples, cells, corruption=STR, *, direction=None, held=(), new_tokens=4, **options):
    """Sweep these cells, and compare each text and effect with the reference."""
    score = pk.TextScore(length, new_tokens=new_tokens)
    options = {"direction": direction, "given": held, "draws": 1, **options}
    result = sweep(model, pk.Task(examples), corruption, score, grid(cells), **options)
    experiment = Experiment(model, examples, corruption, direction=result.info["direction"], given=held, donor=DONOR)
    unpatched, *patched = (
        [tiny.tokenizer().decode(experiment.generate(own, cell, new_tokens)).removesuffix("</s>") for own in examples]
        for cell in [[], *cells]
    )
    assert not experiment.refusals
    assert said(result, experiment.base) == unpatched
    assert said(result) == [text for texts in zip(*patched, strict=True) for text in texts]
    assert any(texts != unpatched for texts in patched), "no patch shows"

    sign = -1 if result.info["direction"] == "noise" else 1
    effects = [[sign * (len(texts[row]) - len(text)) for texts in patched] for row, text in enumerate(unpatched)]
    assert result.per_example.tolist() == effects
    return result
