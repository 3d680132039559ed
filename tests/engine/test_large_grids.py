"""A built-in patcher's units are compiled all at once, to the arrays that its cells give one by one."""

from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from patching import autoencoder, blend
from tiny import LD, STR, TASK, sweep

import patchkit as pk
from patchkit.jobs.identity import identify
from patchkit.jobs.preparing import opened, with_patches
from patchkit.jobs.request import Request
from patchkit.jobs.studies import Job, of_patches
from patchkit.runtime.cells import Member

DIRECTIONS = pk.Directions(torch.eye(32)[:5])
MEAN = pk.MeanAblation(TASK)
PATCHERS = {
    "no units": pk.SlidingWindow(2, "mlp_out", [0, "last"]),
    "heads": pk.SingleLayer("head", "all"),
    "neurons by position": pk.SingleLayer("neuron", [1, ["key", "last"]], layers=[2, 0]),
    "clipped windows": pk.SlidingWindow(3, "k", [-2, -1], onward=True),
    "a value for each layer": pk.SlidingWindow(2, "head", 1, value={0: blend, 1: torch.ones(12), 2: "clean"}),
    "patches that split": pk.SlidingWindow(2, "head", [["last", "continuation"], 1], value=MEAN),
    "directions": pk.SlidingWindow(2, "resid_post", [1, 2], units=DIRECTIONS),
    "one direction": pk.SingleLayer(units=pk.Directions(torch.ones(32))),
    "directions of heads": pk.SingleLayer("head", units=pk.Directions(torch.eye(48)[:7])),
    "features": pk.SingleLayer(units=autoencoder(tiny.DEVICE), value={0: MEAN, 2: pk.ZeroAblation()}, onward=True),
}


@pytest.fixture
def llama():
    return tiny.shared("llama").eval()


@pytest.mark.parametrize("name", PATCHERS)
def test_the_arrays_and_digests_are_those_of_the_cells_one_by_one(llama, name):
    request = Request(llama, TASK, {"STR": STR}, {"LD": LD}, tokenizer=tiny.tokenizer(), progress=False)
    with opened(request) as runner:
        studies = [of_patches(patcher, request, runner) for patcher in (PATCHERS[name], PATCHERS[name](runner.shape))]
        identities = [identify(Job(request, with_patches(runner, own.cells, own.sites), own)) for own in studies]
    at_once, one_by_one = (study.exact.cells for study in studies)
    for column in Member._fields:
        np.testing.assert_array_equal(getattr(at_once, column), getattr(one_by_one, column), strict=True)
    np.testing.assert_array_equal(at_once.members.counts, one_by_one.members.counts, strict=True)
    assert (at_once.taps, at_once.wheres) == (one_by_one.taps, one_by_one.wheres)
    assert identities[0] == identities[1]


def test_a_patch_is_made_for_each_layer_and_not_for_each_neuron():
    model = tiny.build("llama", intermediate_size=2000).eval()
    with mock.patch.object(pk.Patch, "__post_init__", autospec=True, side_effect=pk.Patch.__post_init__) as made:
        result = sweep(model, TASK, STR, LD, pk.SingleLayer("neuron"), method="attribution")
    assert result.effect.shape == (3, 2000)
    assert made.call_count == 3


def test_a_subclass_is_asked_for_every_cell(llama):
    class Backwards(pk.SingleLayer):
        def __call__(self, shape):
            grid = super().__call__(shape)
            return pk.Grid(grid.coords, lambda layer, head: grid.cell(layer, 3 - head))

    forwards, backwards = (sweep(llama, TASK, STR, LD, kind("head")).effect for kind in (pk.SingleLayer, Backwards))
    np.testing.assert_allclose(backwards, forwards[:, ::-1], atol=1e-5)


def test_a_window_over_a_layer_with_fewer_neurons_is_refused():
    model = tiny.build("llama").eval()
    model.model.layers[1].mlp = tiny.build("llama", intermediate_size=10).model.layers[1].mlp
    with pytest.raises(pk.PatchkitError, match=r"of layer 1 has no unit \d+. Choose 0 to 9"):
        sweep(model, TASK, STR, LD, pk.SlidingWindow(3, "neuron", layers=[0]))


def test_attribution_names_the_cell_that_patches_one_unit_twice(llama):
    heads = {"apart": [3, 0, 1], "repeated": [2, 0, 2], "alone": [2]}

    def cell(name):
        return [pk.Patch("head", 1, at=at, unit=head, value=pk.ZeroAblation()) for at, head in enumerate(heads[name])]

    with pytest.raises(pk.PatchkitError, match="at heads repeated has several patches of one unit"):
        sweep(llama, TASK, STR, LD, pk.Grid({"heads": heads}, cell), method="attribution")
