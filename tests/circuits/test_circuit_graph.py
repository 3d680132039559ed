"""The graph, circuits as values, and their files."""

import json
import pickle

import numpy as np
import pytest
import tiny
import torch

from patchkit import Patch, PatchkitError
from patchkit.circuits.circuit import Circuit
from patchkit.graph import Graph

GRAPH = Graph(2, 2, False, 8)
SCORES = {"a1.h0->logits": 2.0, "input->a0.h1<k>": -0.5, "a0.h1->a1.h0<v>": 0.25}
HEADS = [Patch("head", 1, unit=0, at="all"), Patch("head", 0, unit=1, at=-2), Patch("mlp_out", 1)]


@pytest.mark.parametrize("parallel", [False, True])
def test_edges_are_those_of_a_walk_through_the_blocks(parallel):
    written, expected = ["input"], []
    for layer in range(3):
        heads = [f"a{layer}.h{head}" for head in range(2)]
        expected += [f"{sender}->{head}<{letter}>" for letter in "qkv" for head in heads for sender in written]
        expected += [f"{sender}->m{layer}" for sender in written + ([] if parallel else heads)]
        written += [*heads, f"m{layer}"]
    expected += [f"{sender}->logits" for sender in written]
    graph = Graph(3, 2, parallel, 8)
    assert (graph.senders, graph.names()) == (written, expected)
    assert graph.numbers(expected[::-1]).tolist() == list(range(len(graph)))[::-1]


def test_gpt2_has_the_published_graph():
    graph = Graph(12, 12, False, 768)
    assert (len(graph.senders), len(graph.receivers), len(graph)) == (157, 445, 32491)


def test_select_takes_a_head_for_its_three_inputs():
    chosen = GRAPH.names(GRAPH.select(["m0"], ["a1.h1", "a1.h0<k>", "m0"]))
    assert chosen == ["m0->a1.h1<q>", "m0->a1.h0<k>", "m0->a1.h1<k>", "m0->a1.h1<v>"]
    assert len(GRAPH.select()) == len(GRAPH)


def test_pruning_equals_dropping_dead_ends_until_none_is_left():
    graph, rng = Graph(4, 3, False, 8), np.random.default_rng(0)
    for size in range(0, 80, 4):
        edges = rng.choice(len(graph), size, replace=False)
        left = {name: name.split("<")[0].split("->") for name in graph.names(edges)}
        for _ in range(size):
            fed, read = {"input", *(b for _, b in left.values())}, {"logits", *(a for a, _ in left.values())}
            left = {name: (a, b) for name, (a, b) in left.items() if a in fed and b in read}
        assert graph.names(graph.connected(edges)) == list(left)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GRAPH.numbers(["a2.h0->logits"]), "'a2.h0->logits': it has no a2.h0"),
        (lambda: GRAPH.numbers(["m1->m0"]), "m0 does not come after m1"),
        (lambda: Graph(2, 2, True, 8).numbers(["a0.h0->m0"]), "parallel.*'a0.h0->m0'"),
        (lambda: GRAPH.select(["logits"]), "no sender 'logits'"),
        (lambda: GRAPH.select(["m1"], ["m0"]), "No edge leads"),
        (lambda: Circuit(["m0->a1.h0"]), "'m0->a1.h0' is not the name of an edge"),
        (lambda: Circuit("m0->m1"), "in a list"),
        (lambda: Circuit([(9, 9)]), r"\(9, 9\) cannot be a member"),
        (lambda: Circuit(["m0->m1", *HEADS]), "not both"),
        (lambda: Circuit([Patch("head", 0, at=[1, 2])]), "one position"),
        (lambda: Circuit({"m0->m1": np.nan}), "score of m0->m1"),
        (lambda: Circuit(HEADS).mask(GRAPH), "has no edges"),
        (lambda: Circuit(["m0->m2"]).mask(GRAPH), "no edge 'm0->m2'"),
        (lambda: Circuit(SCORES, graph=GRAPH).mask(Graph(2, 2, False, 16)), "width 8, but .* width 16"),
        (lambda: Circuit(SCORES).without(["m0->m1"]), "not a member"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(PatchkitError, match=message):
        call()


@pytest.mark.parametrize("graph", [None, GRAPH])
def test_a_circuit_is_a_set_of_edges(graph):
    circuit = Circuit(SCORES, graph=graph)
    assert {circuit} == {Circuit([*reversed(SCORES), *SCORES]), pickle.loads(pickle.dumps(circuit))}
    assert circuit.mask(GRAPH).tolist() == [name in SCORES for name in GRAPH.names()]
    assert (circuit.complement().mask(GRAPH) != circuit.mask(GRAPH)).all()
    assert circuit.without(["input->a0.h1<k>"]).scores == {"a1.h0->logits": 2.0, "a0.h1->a1.h0<v>": 0.25}
    assert "input-&gt;a0.h1&lt;k&gt;" in circuit._repr_html_()
    with pytest.raises(AttributeError):
        circuit.inverted = True


def test_sites_outlive_their_members():
    emptied = Circuit(HEADS).without(HEADS)
    assert emptied == Circuit([], sites=["mlp_out", "head"]) != Circuit([])


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize(
    ("members", "shape"),
    [
        (SCORES, {"graph": GRAPH}),
        (list(SCORES), {}),
        ([], {"graph": GRAPH}),
        (HEADS, {"sites": ["neuron"]}),
        ({Patch("head", np.int64(1), unit=np.int64(0)): np.float32(0.5)}, {}),
        ([], {"sites": ["head"]}),
    ],
)
def test_files_keep_everything(tmp_path, members, shape, inverted):
    circuit = Circuit(members, **shape, inverted=inverted, chosen_on=["abc"])
    circuit.save(tmp_path / "c.json")
    loaded = Circuit.load(tmp_path / "c.json")
    assert loaded == circuit
    assert list(loaded) == list(circuit)
    assert (loaded.scores, loaded.graph, loaded.chosen_on) == (circuit.scores, circuit.graph, {"abc"})


def theirs():
    return {
        "cfg": {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 8},
        "nodes": {
            name: {"in_graph": name in ("input", "a0.h1", "a1.h0", "logits")} for name in [*GRAPH.senders, "logits"]
        },
        "edges": {name: {"score": SCORES.get(name, 0.0), "in_graph": name in SCORES} for name in GRAPH.names()},
    }


def test_files_are_those_of_eap_ig(tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps(theirs()), "utf-8-sig")
    assert Circuit.load(path).scores == SCORES
    Circuit(SCORES, graph=GRAPH).save(path)
    assert json.loads(path.read_text()).items() >= theirs().items()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"edges": {', '"edges": ', "not JSON"),
        ('"edges"', '"links"', "neither"),
        ('"n_heads": 2, ', "", "no 'n_heads'"),
        ('"n_heads": 2', '"n_heads": 1', "no a0.h1"),
        ('2.0, "in_graph": true', '2.0, "in_graph": "false"', "'a1.h0->logits'.*true or false"),
        ("2.0", "NaN", "score of a1.h0->logits"),
        ('"m0->m1"', '"a1.h0->logits"', "twice"),
        ('"a1.h0": {', '"a1.h0": {"neurons": [1, 0], ', "neurons"),
        ('"in_graph": true', '"in_graph": false', "chooses no edge, as MIB's importances.json"),
        ('"n_layers": 2', '"n_layers": 1000000000', "too large"),
        ('"n_heads": 2', '"n_heads": 1000000000', "too large"),
        pytest.param("2.0", "[" * 200_000, "nested too deeply", id="nesting"),
    ],
)
def test_a_malformed_file_is_refused_by_name(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(json.dumps(theirs()).replace(old, new))
    with pytest.raises(PatchkitError, match=rf"bad\.json.*{message}"):
        Circuit.load(tmp_path / "bad.json")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_pt_file_is_named(tmp_path, zipped):
    torch.save({"cfg": {"n_layers": 2}}, tmp_path / "circuit.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(PatchkitError, match=r"\.pt files of EAP-IG and MIB.*to_json"):
        Circuit.load(tmp_path / "circuit.pt")


@pytest.mark.parametrize("member", ["m1000000000->logits", Patch("mlp_out", 10**9)])
def test_a_member_of_no_model_is_refused_before_it_is_drawn(member):
    with pytest.raises(PatchkitError, match="below 1,000"):
        Circuit([member])


def test_a_small_circuit_of_a_huge_model_needs_no_table_of_all_edges():
    graph = Graph(126, 128, False, 16384)
    assert list(Circuit(["a3.h127->a125.h5<k>"], graph=graph)) == ["a3.h127->a125.h5<k>"]
    assert not {"edge_sender", "edge_receiver"} & set(vars(graph))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    Circuit(HEADS).save(tmp_path / "c.json")
    with pytest.raises(PatchkitError, match="Could not write"), tiny.full_disk(100):
        Circuit(SCORES, graph=GRAPH).save(tmp_path / "c.json")
    assert Circuit.load(tmp_path / "c.json") == Circuit(HEADS)


def test_a_graph_knows_the_kind_and_module_of_each_end():
    graph = Graph(2, 2, False, 8)
    assert graph.receiver_kind.tolist() == [0, 0, 1, 1, 2, 2, 3] * 2 + [4]
    assert graph.sender_module.tolist() == [0, 1, 1, 2, 3, 3, 4]
    assert graph.receiver_module.tolist() == [1] * 6 + [2] + [3] * 6 + [4, 5]
