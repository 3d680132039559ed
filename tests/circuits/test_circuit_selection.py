"""Circuits from results, the areas of a ladder, and plots."""

import json
from dataclasses import asdict
from itertools import combinations

import made_up
import matplotlib.pyplot as plt
import numpy as np
import pytest
import tiny
from folders import DATA

import patchkit as pk
from patchkit.circuits.circuit import Circuit
from patchkit.graph import Graph, split_edge
from patchkit.plotting.graph_layout import NODE_WIDTH, place

GOLDEN = json.loads((DATA / "golden_edges.json").read_text())
GPT2 = Graph(12, 12, False, 768)
SHARES = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100


def edge_result(scores, names=None):
    names = names or GPT2.names()
    return made_up.result([[scores.get(name, 0) for name in names]], coords={"edge": names}, graph=asdict(GPT2))


def test_the_top_hundred_are_pruned_as_eap_ig_prunes_them():
    circuit = edge_result(GOLDEN["integrated"]).circuit(100)
    assert circuit.scores == {name: GOLDEN["integrated"][name] for name in GOLDEN["circuits"][0]["edges"]}
    assert circuit.graph == GPT2


def test_the_circuit_of_all_edges_saves_every_score_for_mib(tmp_path):
    graph = Graph(2, 2, False, 8)
    scores = np.random.default_rng(0).normal(size=len(graph))
    edges = made_up.result([scores], coords={"edge": graph.names()}, graph=asdict(graph))
    edges.circuit(edges.effect.size).save(tmp_path / "importances.json")
    saved = json.loads((tmp_path / "importances.json").read_text())["edges"]
    assert [saved[name]["score"] for name in graph.names()] == scores.tolist()


def test_a_circuit_says_how_it_was_selected(tmp_path):
    circuit = edge_result(GOLDEN["integrated"]).circuits([100], signed=True)["100"]
    circuit.without(circuit.edges[:2]).save(tmp_path / "c.json")
    assert Circuit.load(tmp_path / "c.json").selection == (
        "the 100 of 32,491 edges with the most positive effects on probability under token replacement, as measured by "
        "exact patching on 1 example, less those on no path from the input to the logits, and then removed 2 more"
    )


def test_eap_igs_larger_circuit_needs_no_pruning():
    edges = GOLDEN["circuits"][1]["edges"]
    assert GPT2.names(GPT2.connected(GPT2.numbers(edges))) == edges


def test_a_real_sweep_gives_its_top_cells():
    result = tiny.sweep(tiny.shared("llama"), tiny.TASK, tiny.STR, tiny.gap, pk.SingleLayer("head", ["key", "last"]))
    top = {pk.Patch("head", layer, at=at, unit=head): effect for (layer, at, head), effect in result.top(4).items()}
    assert result.circuit(4).scores == top


def test_a_ladder_has_mibs_sizes_and_can_rank_by_sign():
    result = edge_result(GOLDEN["integrated"])
    ladder = result.circuits()
    assert list(ladder) == ["0.1%", "0.2%", "0.5%", "1%", "2%", "5%", "10%", "20%", "50%", "100%"]
    assert json.loads(json.dumps(ladder.info))["sizes"] == [32, 64, 162, 324, 649, 1624, 3249, 6498, 16245, 32491]
    assert ladder["100%"].mask(GPT2).all()
    assert "a10.h7->logits" in result.circuits([100])["100"]
    assert min(result.circuits([100], signed=True)["100"].scores.values()) > 0


def test_patches_are_named_by_their_cells():
    values = np.zeros((1, 2, 2, 3))
    values[0, 1, 0, 2], values[0, 0, 1, 1], values[0, 0, 0, 0] = -3, 2, 1
    coords = {"layer": [4, 7], "position": ["key", -1], "head": [0, 1, 2]}
    ladder = made_up.result(values, coords=coords, sites=["head"]).circuits([2, 0.01])
    assert ladder["2"].scores == {pk.Patch("head", 7, at="key", unit=2): -3, pk.Patch("head", 4, at=-1, unit=1): 2}
    assert ladder["1%"] == Circuit([], sites=["head"])
    assert list(made_up.result([[1, 2]], at=["all"]).circuit(1)) == [pk.Patch("mlp_out", 1, at="all")]


@pytest.mark.parametrize(
    ("info", "size", "message"),
    [
        ({}, 3, "2 cells"),
        ({}, 0.5, "whole number"),
        ({"coords": {"circuit": ["a", "b"]}}, 1, "over circuit"),
        ({"patcher": "SlidingWindow(width=3)", "grid": {"width": 3}}, 1, "SlidingWindow"),
        ({"patcher": "Grid(cell=own)", "grid": {"width": None}}, 1, "Grid"),
        ({"sites": ["head"]}, 1, "head axis"),
        ({"at": ["key", "last"]}, 1, "position axis"),
        ({"coords": {"edge": ["m0->logits", "m1->logits"]}, "graph": asdict(GPT2)}, 1, "m1->logits"),
    ],
)
def test_what_names_no_circuit_is_refused(info, size, message):
    with pytest.raises(pk.PatchkitError, match=message):
        made_up.result([[1, 2]], **{"at": ["last"], **info}).circuit(size)


def climbed(numerator, gaps, signed, sizes=None, metric=None):
    ladder = made_up.result(np.ones((1, 200)), at=["all"]).circuits(sizes, signed)
    metric = metric or pk.LogitDifference()
    return made_up.result(numerator, gaps, coords={"circuit": list(ladder)}, metric=metric, ladder=ladder.info)


@pytest.mark.parametrize("signed", [False, True])
def test_areas_are_trapezoids_and_their_intervals_cover(signed):
    def trapezoids(f):
        heights = f if signed else abs(1 - f)
        return sum((SHARES[i + 1] - SHARES[i]) * (heights[i] + heights[i + 1]) / 2 for i in range(9))

    truth, rng, covered = np.array([0, 0.1, 0.4, 0.7, 0.9, 1.3, 1.2, 1.02, 1, 1]), np.random.default_rng(0), []
    for _ in range(100):
        gaps = rng.normal(5, 1, (40, 1))
        values = truth * gaps + rng.normal(size=(40, 10)) * (SHARES < 1)
        found = (pk.Result.cpr if signed else pk.Result.cmd)(climbed(values, gaps, signed))
        assert found.value == pytest.approx(trapezoids(values.mean(0) / gaps.mean()))
        low, high = found.interval
        assert low <= found.value <= high < low + 0.15
        covered.append(low <= trapezoids(truth) <= high)
    assert np.mean(covered) >= 0.9


def test_an_area_that_would_not_be_mibs_is_refused():
    values = np.ones((2, 10))
    for function, result, message in [
        (pk.Result.cpr, climbed(values, 1, False), "signed=True"),
        (pk.Result.cmd, climbed(values, 1, True), "signed=False"),
        (pk.Result.cpr, climbed(values[:, :2], 1, True, [1, 2]), "ten sizes"),
        (pk.Result.cpr, climbed(values, None, True, metric=pk.KLDivergence()), "LogitDifference"),
        (pk.Result.cpr, made_up.result(values), "not of a ladder"),
    ]:
        with pytest.raises(pk.PatchkitError, match=message):
            function(result)


def test_a_ladder_is_a_curve_over_size():
    figure = climbed([SHARES, 3 * SHARES], 2, False).plot(label="_$x^$")
    figure.canvas.draw()
    x, y = figure.axes[0].lines[-1].get_data()
    assert x.tolist() == [0, 0, 1, 2, 4, 10, 20, 40, 100, 200]
    assert y == pytest.approx(SHARES)


def test_nothing_overlaps_a_node():
    edges = [split_edge(name)[:2] for name in GOLDEN["integrated"]]
    placement = place(edges)
    for (x, row), (other, other_row) in combinations(placement.nodes.values(), 2):
        assert row != other_row or abs(x - other) > NODE_WIDTH
    for (sender, receiver), route in zip(edges, placement.routes, strict=True):
        first = placement.nodes[sender][1]
        assert (route[-1], first + len(route) - 1) == placement.nodes[receiver]
        for row, lane in enumerate(route[1:-1], first + 1):
            assert all(abs(lane - x) > NODE_WIDTH / 2 for x, own in placement.nodes.values() if own == row)


def test_a_drawing_shows_sign_strength_and_input():
    scores = {"input->a0.h0<q>": 1, "input->a0.h0<k>": -4, "input->a0.h1<q>": 0.1}
    lines = {patch.get_gid(): patch for patch in Circuit(scores).plot().axes[0].patches}
    query, key, weak = (lines[name] for name in scores)
    assert key.get_linewidth() > query.get_linewidth() > weak.get_linewidth()
    assert query.get_linestyle() == weak.get_linestyle() != key.get_linestyle()
    assert query.get_edgecolor()[:3] == weak.get_edgecolor()[:3] != key.get_edgecolor()[:3]


@pytest.mark.parametrize(
    ("circuit", "shown"),
    [
        (Circuit([]), {"input", "logits"}),
        (Circuit(["m0->a1.h2<v>"]), {"input", "logits", "MLP 0", "1.2", "v"}),
        (Circuit([], sites=["head"]), set()),
        (Circuit({pk.Patch("head", 3, unit=1, at="$^$"): -1, pk.Patch("mlp_out", 0, at=2): 2}), {"3.1", "0"}),
        (Circuit([pk.Patch("neuron", 1, unit=u) for u in range(40)]), {"+29", *(f"1.{u}" for u in range(11))}),
    ],
)
def test_members_are_labelled_on_given_axes(circuit, shown):
    figure, axes = plt.subplots()
    assert circuit.plot(axes) is figure
    figure.canvas.draw()
    assert {text.get_text() for text in axes.texts} == shown
