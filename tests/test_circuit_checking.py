"""The report, on made-up models whose every circuit has a known value."""

from dataclasses import asdict

import made_up
import numpy as np
import pytest
import tiny

import patchkit as pk
from patchkit.circuits.checking import check_circuit
from patchkit.circuits.circuit import Circuit, digests
from patchkit.circuits.controls import random_edges, random_patches
from patchkit.circuits.graph import Graph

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

    def run(circuit, worlds, noise=0.01, task=tiny.TASK, metrics=(pk.LogitDifference(),), **options):  # noqa: B008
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

        monkeypatch.setattr("patchkit.sweep.compare_circuits", compare_circuits)
        corruptions = worlds and dict.fromkeys(worlds, tiny.STR)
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


def test_the_report_says_which_examples_chose_the_circuit(check):
    def chosen_on(prompts):
        return check(Circuit(CIRCUIT, chosen_on=digests(prompts)), {"swap": needs_path}, leave_out=0)

    assert (chosen_on([]).seen, chosen_on(["other"]).seen) == (None, 0)
    report = chosen_on(["prompt 3", "prompt 4", "other"])
    assert "2 of these 50 examples chose the circuit" in made_up.said(report)
    assert "on examples that chose it" in report.verdict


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


def test_random_circuits_match_in_size_and_kind():
    rng = np.random.default_rng(0)
    controls = [random_edges(CIRCUIT, GRAPH, rng) for _ in range(10)]
    assert len(set(controls)) == 10
    assert {len(GRAPH.connected(GRAPH.numbers(control))) for control in controls} == {len(CIRCUIT)}
    every = [pk.Patch("head", layer, unit=unit, at=1) for layer, count in [(2, 1), (5, 3)] for unit in range(count)]
    circuit = Circuit([*every, pk.Patch("head", 2), pk.Patch("head", 5)])
    assert random_patches(circuit, {"head": {"2": 1, "5": 3}}, rng) == circuit
