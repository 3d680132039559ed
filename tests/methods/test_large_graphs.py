"""What grows with the number of edges: estimates are reduced on the device, and edges stay numbers."""

import json
import pickle

import numpy as np
import pytest
import torch
from tiny import GN, LD, STR, TASK, edges, faithfulness
from torch.overrides import TorchFunctionMode

import patchkit as pk
from patchkit.coords import largest_first
from patchkit.graph import EdgeNames, Graph
from patchkit.jobs import studies
from patchkit.runtime.estimated import Estimated


class Downloads(TorchFunctionMode):
    """The rows that leave the device, of tensors that have a column for each cell."""

    def __init__(self, cells):
        self.cells, self.rows = cells, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.cpu and args[0].numel() % self.cells == 0:
            self.rows += args[0].numel() // self.cells
        return func(*args, **(kwargs or {}))


def test_only_the_sums_of_pools_leave_the_device(model, monkeypatch):
    task = pk.tasks.arithmetic("+", 40, shots=0, only_correct=False)
    whole = edges(model, task, GN, LD, method="attribution", draws=2)
    monkeypatch.setattr(studies, "_MOST_EDGE_VALUES", 1000)
    with Downloads(whole.effect.size) as downloads:
        pooled = edges(model, task, GN, LD, method="attribution", draws=2)
    assert downloads.rows == pooled.info["pooled"] == 16
    pool = np.random.default_rng(0).permutation(40) % 16
    for part in "numerator", "denominator":
        sums = [getattr(whole, part)[pool == number].sum(0) for number in range(16)]
        np.testing.assert_allclose(getattr(pooled, part), np.array(sums) * 16 / 40, atol=1e-5)


def test_estimates_are_the_array_that_they_stand_for():
    rng = np.random.default_rng(0)
    unpatched, changes = 1e6 * rng.normal(size=(2, 6)), rng.normal(size=(6, 5)).astype(np.float32)
    estimates = Estimated(unpatched, {(0,): torch.from_numpy(changes)}, 5)
    array = unpatched[..., None] + np.stack([changes, 0 * changes])
    np.testing.assert_array_equal(estimates, array)
    np.testing.assert_array_equal(estimates.peaks, [np.abs(changes).max(1), np.zeros(6)])
    np.testing.assert_array_equal(estimates.of_cells(np.array([1, 4])), array[..., [1, 4]])
    np.testing.assert_array_equal(estimates.dealt(2), [array[:, ::2], array[:, 1::2]])
    group, weights = np.array([1, 0, 1, 2, 2, 1]), rng.random(6)
    matrix = (np.arange(3)[:, None] == group) * weights
    np.testing.assert_allclose(estimates.summed(group, weights), matrix @ array, rtol=0, atol=1e-6)


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_one_broken_estimate_shows_in_its_row(broken):
    changes = torch.ones(2, 1000)
    changes[1, 500] = broken
    assert np.isfinite(Estimated(np.zeros(2), {(): changes}, 1000).peaks).tolist() == [True, False]


def test_no_edge_is_named_until_it_is_asked_for(model, monkeypatch):
    named, names = [], Graph.names
    monkeypatch.setattr(Graph, "names", lambda *given: named.extend(found := names(*given)) or found)
    result = edges(model, TASK, STR, LD, verify=2)
    faithfulness(model, TASK, STR, LD, result.circuits([0.5, 1.0]))
    top = result.top(3)
    repr(result)
    assert len(named) < 30 < result.effect.size

    every = names(Graph(**result.info["graph"]))
    copy = pickle.loads(pickle.dumps(result))
    assert json.loads(json.dumps(result.coords)) == copy.coords == {"edge": every}
    assert type(result.coords["edge"]) is list and result.coords["edge"] is result.coords["edge"]
    assert top == {name: result.effect[every.index(name)] for name in top}


def test_edges_as_numbers_are_their_names():
    graph = Graph(2, 2, False, 8)
    names = ["input->a0.h0<q>", "a0.h1->m0", "m1->logits"]
    numbered = EdgeNames(graph, graph.numbers(names))
    assert numbered == names and repr(numbered) == repr(names) and numbered[-1] == names[-1]
    assert numbered[1:] == names[1:] and numbered != names[::-1] and numbered != numbered[::-1]
    assert numbered != EdgeNames(Graph(3, 3, False, 8), numbered.edges)
    assert graph.numbers(graph.names()[::-1]).tolist() == list(range(len(graph)))[::-1]


@pytest.mark.parametrize("distinct", [1, 3, 10_000])
def test_equal_effects_keep_their_order(distinct):
    values = np.random.default_rng(0).integers(distinct, size=2000) - 1.0
    assert largest_first(values).tolist() == sorted(range(2000), key=lambda cell: -values[cell])
