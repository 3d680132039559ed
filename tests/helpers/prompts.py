"""Rows, tasks and shorthands that the tests of tasks share."""

import io

import pandas as pd
import pytest
import tiny

import patchkit as pk
from patchkit.tasks.tokenizing import Encoder

ROW = {"clean": "the cat is", "corrupt": "the dog is", "good": "red", "bad": "blue"}
ROWS = [
    {"country": "France", "city": "Paris", "n": 1},
    {"country": "Italy", "city": "Rome", "n": 1},
    {"country": "Spain", "city": "Madrid", "n": 2},
    {"country": "New Spain", "city": "Delhi", "n": 2},
    {"country": "Italy", "city": "Rome", "n": 2},
]


def capitals(rows, **options):
    return pk.Task.from_template("{n}: the capital of {country} is", "{city}", rows, key="country", **options)


def drawn(task, tokenizer=None):
    return task.encode(Encoder(tokenizer or tiny.tokenizer())).examples


def refused(message):
    return pytest.raises(pk.PatchkitError, match=f"(?s){message}")


def encode(example, tokenizer=None):
    return pk.Task([example]).encode(Encoder(tokenizer or tiny.tokenizer())).examples[0]


def pairs(rows, **options):
    columns = {"prompt": "clean", "counterfactual": "corrupt", "answer": "good", "foil": "bad"}
    return pk.Task.from_pairs(rows, **{**columns, **options})


def read(text, **options):
    return pd.read_csv(io.BytesIO(text.encode()), **options)


def ids(task):
    return [(e.tokens, e.counterfactual, e.answers, e.foils, e.spans) for e in drawn(task)]
