"""The report, on made-up models whose every circuit has a known value."""

import re
from collections import Counter, defaultdict
from dataclasses import asdict

import made_up
import numpy as np
import pytest
import tiny

import patchkit as pk
from patchkit.circuit_check import check_circuit
from patchkit.circuits.circuit import Circuit, digests
from patchkit.circuits.controls import random_edges, random_patches
from patchkit.circuits.description import circuit_records
from patchkit.graph import Graph
from patchkit.tasks.tokenizing import Encoder

GRAPH = Graph(6, 6, False, 8)
UNITS = {"head": {str(layer): 6 for layer in range(6)}}
PATH = ["input->a1.h1<v>", "a1.h1->a4.h2<q>", "a4.h2->logits"]
TWINS = ["a1.h1->logits", "input->a4.h2<k>"]
IDLE = ["input->m0", "m0->logits"]
CIRCUIT = Circuit(dict(zip(PATH + TWINS + IDLE, [3, -3, 3, 0.2, 0.2, 0.1, -0.1], strict=True)))
GAPS = np.linspace(2, 6, 50)[:, None]


def needs_path(kept):
    """The path gives 0.6, and either twin 0.3 more."""
    return 1.0 if kept.all() else kept[GRAPH.numbers(PATH)].all() * (0.6 + 0.3 * kept[GRAPH.numbers(TWINS)].any())


@pytest.fixture
def check(monkeypatch):
    """Takes, for each corruption's label, a function from what is kept to faithfulness."""

    def run(circuit, worlds, noise=0.01, task=tiny.TASK, metrics=(tiny.LD,), default=False, **options):
        def compare_circuits(model, task, corruptions, metrics, circuits, **options):
            run.calls.append((list(corruptions), list(metrics), circuits, options))
            assert len({circuit.sites for circuit in circuits.values()}) == 1
            results = {}
            for label in corruptions:
                shares = np.array([(worlds[label] if worlds else np.mean)(kept(c)) for c in circuits.values()])
                values = GAPS * shares + noise * made_up.unit_noise(50, 1) * (shares > 0) * (shares < 1)
                shape = {"units": UNITS} if circuit.sites else {"graph": asdict(GRAPH)}
                for metric in metrics:
                    parts = (values, GAPS) if metric == "LogitDifference" else (values - 7,)
                    results[label, metric] = made_up.result(*parts, coords={"circuit": list(circuits)}, **shape)
            return pk.Comparison(results)

        monkeypatch.setattr("patchkit.verbs.compare_circuits", compare_circuits)
        corruptions = None if default or not worlds else dict.fromkeys(worlds, tiny.STR)
        return check_circuit(
            tiny.shared("llama"), task, circuit, corruptions, metrics, tokenizer=tiny.tokenizer(), **options
        )

    run.calls = []
    return run


def kept(circuit):
    if not circuit.sites:
        return circuit.mask(GRAPH)
    heads = np.zeros((6, 6), dtype=bool)
    for patch in circuit:
        heads[patch.layer, patch.unit] = True
    return heads != circuit.inverted


@pytest.mark.parametrize("metric", [pk.LogitDifference(), tiny.gap])
def test_a_true_circuit_holds_on_one_scale_for_any_metric(check, metric):
    report = check(CIRCUIT, {"swap": needs_path, "mean": needs_path}, metrics=[metric])
    assert report.holds
    assert report.verdict == "The circuit holds under every corruption tried."
    trial = next(iter(report.trials.values()))
    assert (trial.faithfulness, trial.lost_without, trial.best_random) == pytest.approx((0.9, 1, 0))
    singly = 0.9 + 0.01 * made_up.unit_noise(50, 1) / GAPS
    assert trial.spread == pytest.approx(np.quantile(singly, [0.1, 0.9]))
    assert trial.interval[0] < 0.9 < trial.interval[1]


def test_members_that_back_each_other_up_do_not_go_together(check):
    report = check(CIRCUIT, {"swap": needs_path})
    assert report.removal.costs == pytest.approx(dict.fromkeys(PATH, 0.9) | dict.fromkeys(TWINS + IDLE, 0))
    assert set(report.removal.alone) == {*TWINS, *IDLE}
    assert set(report.removal.together) == set(IDLE)
    assert "4 can go at no cost (within ±0.02), but not all at once" in made_up.said(report)


def test_only_the_weakest_are_left_out_and_each_call_has_its_checkpoint(check, tmp_path):
    report = check(CIRCUIT, {"swap": needs_path}, leave_out=2, checkpoint=tmp_path)
    assert set(report.removal.costs) == set(IDLE)
    assert "Of its 7 members, the weakest 2" in made_up.said(report)
    assert len({options["checkpoint"] for *_, options in check.calls}) == len(check.calls) == 3


def test_a_circuit_that_holds_under_one_corruption_is_said_to(check):
    report = check(CIRCUIT, {"<zero>": lambda kept: float(kept.all()), "swap": needs_path, "idle": lambda kept: 0.0})
    assert not report.holds
    assert report.verdict == "The circuit holds only under swap. It fails under <zero>; it cannot be judged under idle."
    assert "<zero>" not in report._repr_html_()
    assert "the only corruption tried" in check(CIRCUIT, {"swap": needs_path}).verdict


@pytest.mark.parametrize(("share", "outcome"), [(0.1, "fails"), (0.9, "like random")])
def test_a_random_circuit_is_not_endorsed_even_if_it_is_faithful(check, share, outcome):
    edges = np.random.default_rng(1).choice(len(GRAPH), int(share * len(GRAPH)), replace=False)
    report = check(Circuit.numbered(GRAPH, edges), {"swap": np.mean, "mean": np.mean}, leave_out=0)
    assert {trial.outcome for trial in report.trials.values()} == {outcome}
    assert "not shown to hold" in report.verdict


def test_noise_or_overshoot_does_not_hold(check):
    assert "needs more examples" in check(CIRCUIT, {"swap": needs_path}, noise=0.5).verdict
    assert "fails" in check(CIRCUIT, {"swap": lambda kept: 1.0 if kept.all() else 2 * needs_path(kept)}).verdict


def test_a_circuit_of_heads_with_a_backup(check):
    def world(heads):
        return max(heads.mean() ** 9, 0.95 * (heads[1, 1] & heads[4, 2]))

    heads = [pk.Patch("head", layer, unit=unit, at="all") for layer, unit in [(1, 1), (4, 2), (0, 0)]]
    report = check(Circuit(heads), {"swap": world})
    assert report.trials["swap", "LogitDifference"].lost_without == pytest.approx(1 - (33 / 36) ** 9)
    assert report.removal.together == (heads[2],)


def reversed_pairs(examples):
    return pk.Task(pk.Example(e.counterfactual, e.foil, counterfactual=e.prompt, foil=e.answer) for e in examples)


def test_the_report_says_which_examples_chose_the_circuit(check):
    def chosen_on(prompts, task=tiny.TASK):
        return check(Circuit(CIRCUIT, chosen_on=digests(prompts)), {"swap": needs_path}, task=task, leave_out=0)

    assert (chosen_on([]).seen, chosen_on(["other"]).seen) == (None, 0)
    for task in tiny.TASK, reversed_pairs(tiny.EXAMPLES):
        report = chosen_on([tiny.EXAMPLES[0].prompt, tiny.EXAMPLES[1].prompt, "other"], task)
        assert "2 of these 50 examples chose the circuit" in made_up.said(report)
        assert "on examples that chose it" in report.verdict
        assert report.methods().endswith("Check it on others.]")


def test_a_result_keeps_each_circuits_size_selection_and_examples():
    sweep = tiny.sweep(tiny.shared("llama"), tiny.TASK[:2], tiny.STR, tiny.LD, pk.SingleLayer("head"))
    circuits = {"found": sweep.circuit(3), "own": Circuit([pk.Patch("head", 0, unit=0)])}
    examples = reversed_pairs(tiny.EXAMPLES[:3]).encode(Encoder(tiny.tokenizer())).examples
    records = circuit_records(circuits, examples)
    assert records["own"] == {"members": 1, "size": "1 attention head at a set position", "selection": None, "seen": []}
    assert records["found"]["selection"] == (
        f"the 3 of {sweep.effect.size} components with the largest absolute effects on logit difference under token "
        "replacement, as measured by exact patching on 2 examples"
    )
    measured = made_up.result(np.ones((3, 2)), coords={"circuit": list(circuits)}, circuits=records)
    assert "2 of these 3 examples chose the circuit" in made_up.said(measured)
    assert measured.sel(circuit="own").warnings == measured.sel(example=2).warnings == []


def chosen_under(corruption, tmp_path):
    """A circuit that has been through a file."""
    found = tiny.sweep(tiny.shared("llama"), tiny.TASK, corruption, tiny.LD, pk.SingleLayer("head", "all")).circuit(2)
    found.save(tmp_path / "circuit.json")
    return Circuit.load(tmp_path / "circuit.json")


@pytest.mark.parametrize(
    ("corruption", "decides"),
    [
        (tiny.STR, "SymmetricTokenReplacement"),
        (pk.ZeroAblation(), "ZeroAblation"),
        (pk.GaussianNoise(2), "GaussianNoise(scale=2)"),
        (pk.MeanAblation(tiny.TASK), "SymmetricTokenReplacement"),
    ],
)
def test_the_corruption_that_chose_a_circuit_decides(check, tmp_path, corruption, decides):
    report = check(chosen_under(corruption, tmp_path), None, leave_out=0)
    assert report.deciding == ((decides, "LogitDifference"),)
    assert ("pass it in corruptions=" in made_up.said(report)) == isinstance(corruption, pk.MeanAblation)


def test_an_older_result_knows_a_default_corruption_by_its_description(tmp_path):
    older = made_up.result(np.ones((2, 2)), corruption="ZeroAblation()")
    del older.info["corruption_settings"]
    older.save(tmp_path / "older")
    older = pk.Result.load(tmp_path / "older")
    assert older.circuit(1).provenance.corruption_settings == {"name": "ZeroAblation"}


def by_default(check, **worlds):
    """Under the default corruptions, of which all but those named find nothing but the whole model enough."""
    return check(CIRCUIT, defaultdict(lambda: lambda kept: float(kept.all()), worlds), default=True)


def test_by_default_other_corruptions_only_show_sensitivity(check):
    report = by_default(check, SymmetricTokenReplacement=needs_path)
    assert report.holds and report.verdict == "The circuit holds under token replacement."
    assert [trial.outcome for trial in report.trials.values()] == ["holds", "fails", "fails", "fails"]
    assert "Sensitivity to the corruption" in made_up.said(report)
    report = by_default(check, ZeroAblation=needs_path)
    assert not report.holds and report.verdict == "The circuit is not shown to hold: it fails under token replacement."


def test_a_refusal_outside_the_verdict_is_a_note(check):
    def refused(kept):
        raise pk.PatchkitError("No such run.")

    report = by_default(check, SymmetricTokenReplacement=needs_path, MeanAblation=refused)
    assert report.holds and len(report.trials) == 3
    assert report.notes == ["Not tried under mean ablation: No such run."]
    with pytest.raises(pk.PatchkitError, match="No such run"):
        by_default(check, SymmetricTokenReplacement=refused)


def test_the_plot_and_the_paragraph_show_what_was_found(check):
    report = by_default(check, SymmetricTokenReplacement=needs_path)
    drawn = {line.get_label(): list(line.get_xdata()) for line in report.plot().axes[0].lines}
    assert drawn["the circuit"] == pytest.approx([0.9])
    assert (drawn["random circuits"], drawn["outside the verdict"]) == ([0] * 19, [0] * 3)
    for words in "had 7 edges", "hold if, under token replacement,", "19 random circuits", "left out each member":
        assert words in report.methods()
    named = check(CIRCUIT, {"$x^$": needs_path, "idle": lambda kept: 0.0}).plot()
    named.canvas.draw()
    assert named.axes[0].get_yticklabels()[0].get_text() == r"\$x^\$"


def test_six_successes_do_not_settle_a_circuit_but_two_hundred_do(monkeypatch):
    def success(clean, corrupted, patched):
        return (patched.logit_diff > 0).float()

    def outcome(count):
        def compare_circuits(model, task, corruptions, metrics, circuits, **options):
            values = np.tile([name in ("circuit", "whole") for name in circuits], (count, 1))
            found = made_up.result(values, coords={"circuit": list(circuits)}, metric=success, graph=asdict(GRAPH))
            return pk.Comparison({("swap", "success"): found})

        monkeypatch.setattr("patchkit.verbs.compare_circuits", compare_circuits)
        options = {"tokenizer": tiny.tokenizer(), "leave_out": 0}
        report = check_circuit(tiny.shared("llama"), tiny.TASK, CIRCUIT, {"swap": tiny.STR}, [success], **options)
        return report.trials["swap", "success"].outcome

    assert (outcome(6), outcome(200)) == ("unsettled", "holds")


def test_copies_of_one_example_cannot_show_that_a_circuit_holds():
    model = tiny.shared("llama")
    heads = tiny.sweep(model, tiny.TASK, tiny.STR, tiny.LD, pk.SingleLayer("head", "all"))
    options = {"tokenizer": tiny.tokenizer(), "progress": False, "leave_out": 0}
    reports = [check_circuit(model, pk.Task([e] * 5), heads.circuit(6), **options) for e in tiny.EXAMPLES]
    intervals = [trial.interval for report in reports for trial in report.trials.values() if trial.judged]
    assert intervals and set(intervals) == {(-np.inf, np.inf)}
    assert not any(report.holds for report in reports)


def test_defaults_follow_the_task(check):
    ablations = ["MeanAblation", "ResampleAblation", "ZeroAblation"]
    check(CIRCUIT, None, metrics=None)
    assert check.calls[0][:2] == (["SymmetricTokenReplacement", *ablations], ["LogitDifference"])
    check.calls.clear()
    bare = pk.Task([pk.Example(example.prompt, example.answer) for example in tiny.EXAMPLES])
    assert "Token replacement was not tried" in made_up.said(check(CIRCUIT, None, task=bare, metrics=None))
    assert check.calls[0][:2] == (ablations, ["KLDivergence"])


@pytest.mark.parametrize(
    ("circuit", "message"), [(Circuit([]), "empty"), (CIRCUIT.complement(), "inverted"), (PATH, "list")]
)
def test_refusals(check, circuit, message):
    with pytest.raises(pk.PatchkitError, match=message):
        check(circuit, {"swap": needs_path})


def without_head_numbers(circuit):
    return Counter(re.sub(r"\.h\d+", "", edge) for edge in circuit)


@pytest.mark.parametrize("parallel", [False, True])
def test_random_edges_are_connected_and_match_in_layer_and_kind(parallel):
    graph = Graph(6, 6, parallel, 8)
    rng = np.random.default_rng(0)
    circuit = Circuit.numbered(graph, graph.connected(rng.choice(len(graph), 600, replace=False)))
    assert len(circuit) > 100
    controls = [random_edges(circuit, graph, rng) for _ in range(10)]
    assert len({circuit, *controls}) == 11
    for control in controls:
        assert len(graph.connected(graph.numbers(control))) == len(set(control)) == len(circuit)
        assert without_head_numbers(control) == without_head_numbers(circuit)


@pytest.mark.parametrize("edges", [PATH, ["input->m1", "m1->m4", "m4->logits"]])
def test_a_random_circuit_is_a_path_too_but_never_the_same(edges):
    rng = np.random.default_rng(0)
    controls = [random_edges(Circuit(edges), GRAPH, rng) for _ in range(100)]
    assert Circuit(edges) not in controls
    assert {len(GRAPH.connected(GRAPH.numbers(control))) for control in controls} == {3}


def test_random_patches_match_in_site_and_position():
    rng = np.random.default_rng(0)
    every = [pk.Patch("head", layer, unit=unit, at=1) for layer, count in [(2, 1), (5, 3)] for unit in range(count)]
    circuit = Circuit([*every, pk.Patch("head", 2), pk.Patch("head", 5)])
    assert random_patches(circuit, {"head": {"2": 1, "5": 3}}, rng) == circuit
