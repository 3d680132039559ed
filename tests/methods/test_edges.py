"""Edges and circuits against bare hooks, and against EAP-IG's numbers on GPT-2."""

import json
from random import Random

import graph
import interventions
import numpy as np
import pytest
import reference
import tiny
import torch
from folders import DATA
from operations import count_operations
from patching import ALIGNED, MEAN, RESAMPLE, UNEQUAL, ZERO
from tiny import EXAMPLES, GN, LD, STR, TASK, edges, faithfulness, gap

import patchkit as pk
from patchkit.jobs import studies

RAW = pk.LogitDifference(None)
# Grouped queries, parallel blocks, post-norm contributions, experts, a fused projection, and scaled contributions.
FAMILIES = ["gpt2", "gptj", "gpt_neox", "llama", "gemma2", "mixtral", "phi3", "qwen3", "granite"]


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_edges_and_circuits_equal_bare_hooks(family):
    model, example = tiny.shared(family, "eager"), EXAMPLES[1]
    task = pk.Task([EXAMPLES[0], example])
    result = edges(model, task, STR, RAW, method="exact")
    names, clean = result.coords["edge"], graph.gap(model, example, [])
    assert clean == pytest.approx(np.subtract(*reference.patch(model, example, [], "noise")), abs=1e-4)
    for name in "input->a0.h1<k>", "a0.h2->a1.h3<q>", "m0->a2.h1<v>", "a1.h0->m2", "m1->m2", "a2.h3->logits":
        assert result.per_example[1, names.index(name)] == pytest.approx(
            clean - graph.gap(model, example, [name]), abs=1e-4
        ), name
    assert ("a1.h0->m1" in names) == (family not in ("gptj", "gpt_neox"))

    most = Random(0).sample(names, len(names) * 3 // 4)
    nodes = {"input", "a0.h1", "m0", "a1.h2", "a1.h3", "m2", "logits"}
    few = [name for name in names if {*name.split("<")[0].split("->")} <= nodes and not name.endswith("h2<k>")]
    circuits = {"most": most, "few": few, "none": [], "all": names}
    found = faithfulness(model, task, STR, gap, {name: pk.Circuit(kept) for name, kept in circuits.items()})
    expected = [graph.gap(model, example, sorted({*names} - {*kept})) for kept in (most, few)]
    expected += [np.subtract(*reference.patch(model, example, [])), clean]
    np.testing.assert_allclose(found.per_example[1], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", [*FAMILIES, "bloom"])
def test_estimates_converge_as_the_corruption_shrinks(family):
    model = tiny.shared(
        family, "eager", torch.float64, **({"experts_implementation": "eager"} if family == "mixtral" else {})
    )
    errors = []
    for std in (3e-2, 1e-3):
        arguments = model, pk.Task(EXAMPLES[:2]), pk.GaussianNoise(std=std), RAW
        methods = "exact", "attribution", "integrated"
        exact, *estimates = (edges(*arguments, method=method, draws=1).per_example for method in methods)
        errors.append(np.array([np.linalg.norm(own - exact) / np.linalg.norm(exact) for own in estimates]))
    assert (errors[1] < np.minimum(0.03, errors[0] / 5)).all()


@pytest.mark.parametrize(
    ("corruption", "method"),
    [
        pytest.param(corruption, method, id=f"{type(corruption).__name__}-{method}")
        for corruption in (STR, GN, MEAN, RESAMPLE, ZERO)
        for method in ("exact", "attribution", "integrated")
        if (corruption, method) != (ZERO, "integrated")
    ],
)
def test_both_engines_find_the_same_edges(model, corruption, method):
    task = pk.Task([UNEQUAL[1], EXAMPLES[3]], align=True)
    options = {
        "method": method,
        "steps": 2,
        "draws": 2,
        "receivers": ["a1.h2", "m2", "logits"],
        "senders": ["input", "a0.h1", "m1"],
    }
    fast, plain = (edges(model, task, corruption, RAW, engine=engine, **options) for engine in ("auto", "plain"))
    np.testing.assert_allclose(fast.per_example, plain.per_example, atol=1e-4, rtol=1e-4)
    assert np.median(np.abs(fast.effect)) > 1e-3
    assert fast.info["path"] == (None if method != "integrated" else "embeddings" if corruption == GN else "outputs")


@pytest.mark.parametrize("corruption", [STR, MEAN])
def test_integrated_edges_into_the_logits_add_up_to_the_whole_change(corruption):
    model, task = tiny.shared("gpt2"), pk.Task(UNEQUAL[1:] * 2 + EXAMPLES[:1], align=True)
    found = edges(model, task, corruption, RAW, steps=200, receivers=["logits"], draws=1)
    ends = faithfulness(model, task, corruption, LD, pk.Circuit([]), draws=1).info
    assert found.effect.sum() == pytest.approx(ends["clean_logit_diff"] - ends["corrupted_logit_diff"], rel=0.02)


@pytest.mark.parametrize("corruption", [STR, ZERO, RESAMPLE], ids=["STR", "zero", "resample"])
def test_a_circuit_of_patches_equals_bare_hooks(model, corruption):
    members = [
        pk.Patch("head", 0, unit=1, at="all"),
        pk.Patch("head", 2, unit=3, at="all"),
        pk.Patch("head", 1, at="all"),
    ]
    outside = [pk.Patch("head", layer, unit=unit, at="all") for layer in (0, 2) for unit in range(4)]
    outside = [patch for patch in outside if patch not in members]
    circuit = pk.Circuit(members)
    found = faithfulness(
        model, pk.Task(ALIGNED), corruption, LD, {"it": circuit, "rest": circuit.complement()}, draws=1
    )
    how = {"direction": "noise", "ablation": None if corruption == STR else corruption, "donor": RESAMPLE.over[0]}
    for example, gains, whole in zip(ALIGNED, found.numerator, found.denominator[:, 0], strict=True):
        clean, empty, *runs = (
            interventions.gap(model, ALIGNED, example, cell, **how)
            for cell in ([], outside + members, outside, members)
        )
        np.testing.assert_allclose([*gains, whole], np.array([*runs, clean]) - empty, atol=1e-4)


def test_the_rest_of_a_head_gets_the_mean_over_all_positions(model):
    example, tap = ALIGNED[0], ("mlp_out", 1)
    members = [pk.Patch("mlp_out", layer, at="all") for layer in (0, 2)] + [
        pk.Patch(*tap, at=at) for at in ("last", "key")
    ]
    found = faithfulness(model, pk.Task(ALIGNED), MEAN, gap, pk.Circuit(members)).per_example[0, 0]
    row_at = interventions.mean(model, ALIGNED, pk.Patch(*tap, at="all"), None)
    outside = [pk.Patch(*tap, at=position, value=row_at(position)[0]) for position in (0, 1, 2, 4, 5, 6, 7)]
    assert found == pytest.approx(interventions.gap(model, ALIGNED, example, outside, direction="noise"), abs=1e-4)


def test_verify_pooling_and_checkpoints(model, tmp_path, monkeypatch):
    task, options = pk.tasks.arithmetic("+", 40, shots=0, only_correct=False), {"steps": 2, "verify": 3}
    whole = edges(model, task, STR, LD, **options)
    exact = edges(model, task, STR, LD, method="exact", receivers=["logits"])
    verified = [name for name in exact.coords["edge"] if whole.exact[whole.coords["edge"].index(name)]]
    assert verified and all(
        whole.sel(edge=[name]).effect == pytest.approx(exact.sel(edge=[name]).effect, abs=1e-5) for name in verified
    )
    monkeypatch.setattr(studies, "_MOST_EDGE_VALUES", 1000)
    for _ in range(2):
        pooled = edges(model, task, STR, LD, checkpoint=tmp_path, **options)
        assert len(pooled.numerator) == pooled.info["pooled"] == 16 and "pooled into 16" in " ".join(
            repr(pooled).split()
        )
        np.testing.assert_allclose(pooled.numerator.mean(0), whole.numerator.mean(0), atol=1e-5)
        np.testing.assert_allclose(pooled.denominator.mean(0), whole.denominator.mean(0), atol=1e-5)
        for piece in sorted(tmp_path.glob("attribution-*"))[::2]:
            piece.unlink()


def test_the_operations_of_a_pass_do_not_grow_with_examples_or_edges(model):

    names = edges(model, TASK, STR, LD).coords["edge"]

    def counts(examples, size):
        task, options = (
            pk.tasks.arithmetic("+", examples, shots=0, largest=4, only_correct=False),
            {"max_tokens": 60_000},
        )
        calls = (
            lambda: edges(model, task, STR, LD, **options),
            lambda: faithfulness(model, task, STR, LD, pk.Circuit(names[-size:]), **options),
        )
        return np.array([count_operations(call) for call in calls])

    assert (counts(200, 200) < 1.1 * counts(20, 10)).all()


def test_mlps_receive_paths(model):
    example, heads = EXAMPLES[1], [("head", layer) for layer in range(3)]
    result = tiny.paths(model, pk.Task([example]), STR, gap, receivers=[("mlp", 1), ("q", 2, 0)])

    def patched_run(base, source, prompt, sender):
        fixed, changed = reference.recorded(model, base, heads), reference.recorded(model, source, heads)
        held = [*(reference.writer(fixed, *tap) for tap in heads), reference.writer(changed, "head", *sender)]
        received = reference.recorded(model, base, [("mlp_out", 1), ("q", 2)], held)
        return reference.run(
            model, base, [reference.writer(received, "mlp_out", 1), reference.writer(received, "q", 2, 0)]
        )

    for sender in (0, 1), (1, 2):
        expected = reference.scored(example, "denoise", lambda *runs, sender=sender: patched_run(*runs, sender))
        assert result.effect[sender] == pytest.approx(np.subtract(*expected), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: edges(tiny.shared("opt-post_norm"), TASK, STR, LD), "opt model has no edges: it norms"),
        (lambda m: edges(tiny.shared("lfm2"), TASK, STR, LD), "layer 0 has no 'head'"),
        (lambda m: edges(m, TASK, STR, LD, given=[pk.Patch("resid_pre", 1, value=ZERO)]), "given patch of resid_pre"),
        (lambda m: edges(m, TASK, STR, LD, senders=["a3.h0"]), "no sender 'a3.h0'"),
        (lambda m: edges(m, pk.Task(UNEQUAL), STR, LD), "align=True"),
        (lambda m: faithfulness(m, TASK, STR, LD, pk.Circuit(["a0.h4->logits"])), "no edge 'a0.h4->logits'"),
        (
            lambda m: faithfulness(m, TASK, STR, LD, edges(tiny.shared("gptj"), TASK, STR, LD).circuit(50)),
            "belongs to a model with 3 parallel",
        ),
        (lambda m: faithfulness(m, TASK, STR, LD, pk.Circuit([pk.Patch("head", 3, unit=0)])), "no layer 3"),
        (
            lambda m: faithfulness(m, TASK, STR, LD, {"a": pk.Circuit([]), "b": pk.Circuit([], sites=["head"])}),
            "share a scale",
        ),
        (lambda m: faithfulness(m, TASK, STR, LD, ["m0->logits"]), "Write Circuit"),
    ],
)
def test_refusals(model, call, message):
    with pytest.raises(pk.PatchkitError, match=f"(?s){message}"):
        call(model)


GOLDEN = json.loads((DATA / "golden_edges.json").read_text())


@pytest.fixture(scope="module")
def golden(gpt2):
    return gpt2, pk.Task(pk.Example(a, b, counterfactual=c, foil=d) for a, b, c, d in GOLDEN["pairs"]), STR


@pytest.mark.parametrize("method", ["attribution", "integrated", "exact"])
def test_scores_equal_the_golden_ones(golden, method):
    expected = GOLDEN[method]
    ends = dict(zip(("senders", "receivers"), zip(*(name.split("->") for name in expected), strict=True), strict=True))
    result = edges(*golden, RAW, method=method, tokenizer=None, **ends if method == "exact" else {})
    np.testing.assert_allclose(result.sel(edge=list(expected)).effect, list(expected.values()), atol=1e-3, rtol=0)
    if method == "integrated":
        circuits = {str(own["top"]): result.circuit(own["top"]) for own in GOLDEN["circuits"]}
        assert [set(circuit) for circuit in circuits.values()] == [set(own["edges"]) for own in GOLDEN["circuits"]]
        found = faithfulness(*golden, gap, circuits, tokenizer=None)
        np.testing.assert_allclose(found.effect, [own["logit_diff"] for own in GOLDEN["circuits"]], atol=1e-3, rtol=0)
        assert found.info["corrupted_logit_diff"] == pytest.approx(GOLDEN["corrupted"], abs=1e-3)
