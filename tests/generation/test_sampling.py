"""Sampled text follows the model's distribution, with the same noise wherever it is written."""

import numpy as np
import pytest
import reference
import tiny
import torch
from interventions import encode
from scipy.stats import chisquare
from tiny import EXAMPLES, TASK, sweep
from writing import QUIET, length, said

import patchkit as pk
from patchkit.methods.generation.sampling import next_tokens
from patchkit.text_score import Decoding


def nucleus(logits, temperature, top_p):
    """By a sort, as transformers finds it."""
    probabilities = (logits.cpu().double() / temperature).softmax(-1).numpy()
    order = np.argsort(-probabilities)
    probabilities[order[np.cumsum(probabilities[order]) - probabilities[order] >= top_p]] = 0
    return probabilities / probabilities.sum()


def fits(counts, probabilities):
    """Rare tokens are pooled, as the test needs."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    bins = np.where(expected < 10, np.argmax(expected), np.arange(len(expected)))
    used = np.unique(bins)
    assert len(used) > 3
    return chisquare(np.bincount(bins, counts)[used], np.bincount(bins, expected)[used]).pvalue > 1e-3


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1.3, 0.6)])
def test_first_tokens_follow_the_distribution(temperature, top_p):
    model = tiny.shared("gpt2")
    options = {"temperature": temperature, "top_p": top_p, "draws": 10_000}
    found = pk.predict(model, TASK[:1], new_tokens=1, top=1, **options, **QUIET)["clean"]
    pieces = [tiny.tokenizer().decode([token]) for token in range(tiny.VOCABULARY)]
    distinct, piece = np.unique(np.array(pieces, dtype=object), return_inverse=True)  # lone bytes all read alike
    counts = np.bincount(np.searchsorted(distinct, [own.text for own in found]), minlength=len(distinct))
    expected = nucleus(reference.run(model, encode(EXAMPLES[0].prompt))[-1], temperature, top_p)
    assert fits(counts, np.bincount(piece, expected))


def test_steps_and_neighbouring_seeds_are_independent():
    logits = torch.tensor([0.0, 1.0, -1.0, 0.5]).expand(20_000, -1)
    first, second = (next_tokens(logits, Decoding(2, 1), np.arange(20_000), step).numpy() for step in (0, 1))
    pairs = np.outer(*[nucleus(logits[0], 1, 1)] * 2).ravel()
    assert fits(np.bincount(4 * first + second), pairs)
    assert fits(np.bincount(4 * first[::2] + first[1::2]), pairs)


@pytest.mark.parametrize("seed", range(5))
def test_the_nucleus_is_that_of_a_sort(seed):
    rng = np.random.default_rng(seed)
    logits = torch.tensor(rng.normal(0, 2, (50, 300)), dtype=torch.float32)
    temperature, top_p = rng.uniform(0.3, 2), rng.uniform(0.01, 0.99)
    is_inside = torch.tensor(np.array([nucleus(own, temperature, top_p) for own in logits]) > 0)
    expected = next_tokens(logits.where(is_inside, -torch.inf), Decoding(1, temperature), np.arange(50), 0)
    assert next_tokens(logits, Decoding(1, temperature, top_p), np.arange(50), 0).equal(expected)


def test_the_noise_is_the_same_in_every_cell_batch_and_tier(model):
    score = pk.TextScore(length, new_tokens=5, temperature=1, top_p=0.9)
    patcher = pk.SingleLayer("mlp_out", "all", layers=[0, 2], value=lambda current, _: current)
    options = [{}, {"max_tokens": 3}, {"engine": "plain"}, {"seed": 1}]
    found, *others, reseeded = (sweep(model, TASK[1:3], None, score, patcher, draws=3, **own) for own in options)
    assert not found.per_example.any()
    assert len(set(said(found, "clean"))) == 6
    assert all(other.texts().equals(found.texts()) for other in others)
    assert said(reseeded) != said(found)
    assert said(sweep(model, TASK[2:3], None, score, patcher, draws=2), "clean") == said(found, "clean")[3:5]


def test_batching_changes_no_text_on_a_real_vocabulary(pretrained):
    model = pretrained("distilbert/distilgpt2")
    task = pk.Task(["The president of the", "Once upon a time, there was a", "I think"])
    found, cut = (
        pk.predict(model, task, new_tokens=8, temperature=1, draws=4, max_tokens=own, progress=False)["clean"]
        for own in (None, 5)
    )
    assert [own.text for own in found] == [own.text for own in cut]
    assert len({own.text for own in found}) == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": 1, "top_p": 0}, "top_p must be"),
        ({"top_p": 0.9}, "Add temperature=1"),
        ({"stop": ["\n", ""]}, "not empty"),
        ({"stop": 5}, "takes a string"),
        ({"new_tokens": 2.5}, "whole number"),
    ],
)
def test_bad_settings_are_refused(model, settings, message):
    with pytest.raises(pk.PatchkitError, match=message):
        pk.TextScore(length, **settings)
    with pytest.raises(pk.PatchkitError, match=message):
        pk.predict(model, TASK, **{"new_tokens": 2, **settings}, **QUIET)
