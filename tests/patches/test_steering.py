"""Steering, removing directions, and arrays from `activations` as values."""

import interventions
import numpy as np
import pytest
import tiny
import torch
from patching import DECIDED, MEAN, UNEQUAL, ZERO, cell, check, size_of
from tiny import LD, STR, gap, sweep

import patchkit as pk
from patchkit.runtime.edits import Write

TASK = pk.Task(DECIDED)
ALL = {"at": "all"}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(tiny.DEVICE)


def activations(model, *arguments, task=TASK, **options):
    return pk.activations(model, task, *arguments, tokenizer=tiny.tokenizer(), progress=False, **options)


def by_hooks(model, patches):
    experiment = interventions.Experiment(model, DECIDED, None)
    return [experiment.gap(example, patches) for example in DECIDED]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_steering_and_removing_equal_bare_hooks(family):
    model = tiny.shared(family)
    first, second = randn(2, 32)
    removed = pk.Directions(torch.stack([first, second])).removed
    cells = [
        [pk.Patch("resid_pre", 1, value=pk.Steer(first, -2))],
        [pk.Patch("mlp_out", 1, at=slice(1, 3), value=pk.Steer(randn(4, 32), 0.5))],
        [pk.Patch("head", 1, unit=2, value=pk.Steer(randn(size_of(model, "head", 2)), 3), **ALL)],
        [pk.Patch("resid_post", layer, value=pk.Steer({0: first, 1: second}, 2)) for layer in (0, 1)],
        [pk.Patch("resid_pre", 2, value=removed, **ALL)],
        # Patches that share a place with steering are made in their order.
        [pk.Patch("resid_pre", 1, value=removed, **ALL), pk.Patch("resid_pre", 1, value=pk.Steer(first, 2))],
        [pk.Patch("resid_pre", 1, value=pk.Steer(first, 2)), pk.Patch("resid_pre", 1, value=removed, **ALL)],
        [pk.Patch("attn_out", 1, at=at, value=pk.Steer(first)) for at in ("all", "last", "last")],
    ]
    held = [pk.Patch("resid_pre", 1, value=pk.Steer(second, 0.3), **ALL), pk.Patch("mlp_out", 1, value=pk.Steer(first))]
    assert check(model, DECIDED, cells).min() > 1e-3
    assert check(model, DECIDED, cells[1::4], MEAN, held=held).min() > 1e-3


def test_a_list_of_strengths_is_an_axis_whose_cells_share_an_edit(monkeypatch):
    model = tiny.shared("llama")
    vectors = {1: randn(32), -1: randn(32, seed=1)}
    made = []
    make = Write.make
    monkeypatch.setattr(Write, "make", lambda write, *rest: made.append(write) or make(write, *rest))
    counts = []
    for strengths in [1, 2], np.array([-1, 0.5, 1, 2, 4]):
        made.clear()
        result = sweep(model, TASK, None, gap, pk.SingleLayer("resid_pre", value=pk.Steer(vectors, strengths)))
        counts.append(len(made))
    assert counts[0] == counts[1]
    assert dict(result.coords) == {"layer": [1, 2], "strength": [-1, 0.5, 1, 2, 4]}
    expected = by_hooks(model, [pk.Patch("resid_pre", 2, value=pk.Steer(vectors[-1], 0.5))])
    np.testing.assert_allclose(result.per_example[:, 1, 1], expected, atol=1e-4)

    vector = randn(12)
    heads = sweep(model, TASK, None, gap, pk.SlidingWindow(2, "head", [0, -1], value=pk.Steer(vector, [1, 3])))
    assert list(heads.coords) == ["layer", "position", "strength", "head"]
    expected = by_hooks(model, [pk.Patch("head", layer, at=-1, unit=2, value=pk.Steer(vector, 3)) for layer in (0, 1)])
    np.testing.assert_allclose(heads.per_example[:, 1, 1, 1, 2], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "site", "options"),
    [
        ("llama", "resid_pre", {}),
        ("llama", "resid_pre", {"engine": "plain"}),
        ("bloom", "mlp_out", {}),
        ("gpt2", "q", {"method": "attribution"}),
    ],
)
def test_a_strength_of_zero_gives_exactly_zero(family, site, options):
    model = tiny.shared(family, dtype=torch.bfloat16)
    patcher = pk.SingleLayer(site, "all", layers=[1], value=pk.Steer(randn(32), [0, 1]))
    result = sweep(model, TASK, None, LD, patcher, precision="model", **options)
    assert not result.per_example[:, :, 0].any()
    assert result.per_example[:, :, 1].any()


@pytest.mark.parametrize("strengths", [[0.37], [0.37, 1.0]])
def test_half_precision_rounds_the_sum_once(strengths):
    model = tiny.shared("llama", dtype=torch.bfloat16)
    vector = randn(32)

    def rounded_once(strength):
        return [pk.Patch("resid_pre", 1, value=lambda own, _: (own.double() + strength * vector).to(own), **ALL)]

    options = {"precision": "model", "engine": "plain"}
    patcher = pk.SingleLayer("resid_pre", "all", layers=[1], value=pk.Steer(vector, strengths))
    expected = sweep(model, TASK, None, gap, pk.Grid({"strength": strengths}, rounded_once), **options)
    np.testing.assert_array_equal(
        sweep(model, TASK, None, gap, patcher, **options).per_example[:, 0], expected.per_example
    )


@pytest.mark.parametrize("site", ["resid_pre", "q"])
def test_attribution_is_the_limit_of_weak_steering(site):
    model = tiny.shared("gpt2", dtype=torch.float64)
    patcher = pk.SingleLayer(site, "all", layers=[1, 2], value=pk.Steer(randn(32), [1e-3, -2e-3]))
    exact = sweep(model, TASK, None, LD, patcher).per_example
    estimate = sweep(model, TASK, None, LD, patcher, method="attribution").per_example
    np.testing.assert_allclose(estimate, exact, atol=0.02 * np.abs(exact).max())


def test_attribution_removes_a_direction_of_one_head_at_a_time():
    model = tiny.shared("gpt2")
    direction = torch.nn.functional.normalize(randn(1, 8))
    values = pk.Directions(direction).removed, lambda own, _: own - own @ direction.T @ direction
    ours, theirs = (sweep(model, TASK, None, LD, pk.SingleLayer("head", value=v), method="attribution") for v in values)
    np.testing.assert_allclose(ours.per_example, theirs.per_example, atol=1e-5)


def test_arrays_are_matched_by_their_labels():
    model = tiny.shared("llama")
    donor = tiny.shared("gpt2")
    last = activations(donor, "resid_pre").isel(example=[2, 0, 3, 1], layer=[2, 1])
    every = activations(donor, "resid_pre", at="all")
    named = activations(donor, "resid_pre", at=["last", 1, "key.first"])
    difference = last - activations(donor, "resid_pre", corruption=STR)
    values = [
        ("last", last),
        ("all", last.mean("example")),
        (2, last.sel(layer=2, example=1)),
        ("last", pk.Steer(difference, 2)),
        ("all", pk.Steer(difference.mean("example").sel(layer=2), 3)),
        ("all", every),
        ([1, -2], every),
        ("continuation", every),
        (["last", 1], named),
        ("last", pk.Steer(named.mean("example"))),
        (slice(0, 2), activations(donor, "resid_pre", at=slice(-2, None))),
    ]
    cells = [[pk.Patch("resid_pre", 1, at=at, value=value)] for at, value in values]
    cells.append([pk.Patch("resid_pre", 1, at="key.first", value=named, onward=True)])
    cells.append([pk.Patch("head", 1, unit=1, value=activations(model, "head").mean("example"))])
    assert check(model, DECIDED, cells).min() > 1e-3
    assert check(model, UNEQUAL, [[pk.Patch("resid_pre", 1, at="last", value=named)]]).min() > 1e-3

    result = sweep(model, TASK, None, gap, pk.SingleLayer("resid_pre", value=last.transpose()))
    assert result.coords["layer"] == [2, 1]
    np.testing.assert_allclose(result.per_example[:, 1], by_hooks(model, cells[0]), atol=1e-4)


def test_what_does_not_fit_is_refused():
    model = tiny.shared("llama")
    last = activations(model, "resid_pre", layers=[1])
    vector = randn(32)
    refusals = [
        (lambda: pk.Steer("plural"), "this str is not"),
        (lambda: pk.Steer(vector, []), "at least one"),
        (lambda: pk.Steer(vector, float("nan")), "finite"),
        (lambda: pk.Steer(vector, torch.ones((), requires_grad=True)), "no gradient"),
        (lambda: pk.Steer(vector, [1, 2]), "one strength"),
        (lambda: pk.Steer(randn(31)), r"shape \(31,\)"),
        (lambda: pk.Steer({0: vector}), "no entries for that layer"),
        (lambda: last.isel(example=[0, 1]), "has no example 2"),
        (lambda: last.isel(example=[0, 0]), "one entry for each example"),
        (lambda: last.assign_coords(example=[1, 0, 2, 3]), "under other labels"),
        (lambda: last.expand_dims("seed"), "the axis 'seed'"),
        (lambda: last * np.nan, "NaN"),
        (lambda: activations(model, "resid_pre", at=slice(0, 2)), "has 2 positions, and the patch at 'last'"),
        (lambda: activations(model, "resid_pre", at=[0, 1]), r"has the positions \[0, 1\]"),
    ]
    for make, message in refusals:
        with pytest.raises(pk.PatchkitError, match=message):
            sweep(model, TASK, ZERO, gap, cell(pk.Patch("resid_pre", 1, value=make())))


def test_a_checkpoint_refuses_another_vector_label_or_strength(tmp_path):
    model = tiny.shared("llama")
    array = activations(model, "resid_pre", layers=[1, 2]).drop_vars("prompt")

    def run(vector, strength):
        patches = [pk.Patch("resid_pre", layer, value=pk.Steer(vector, strength)) for layer in (1, 2)]
        return sweep(model, TASK, None, LD, cell(*patches), checkpoint=tmp_path).per_example

    np.testing.assert_array_equal(run(array, 2), run(array.copy(), 2.0))
    with pytest.raises(pk.PatchkitError, match="steering strengths"):
        run(array, 3)
    for changed in array.where(array.layer == 1, 1.0), array.assign_coords(example=[1, 0, 2, 3]):
        with pytest.raises(pk.PatchkitError, match="numbers of value"):
            run(changed, 2)


def test_words_say_what_was_steered_and_removed():
    model = tiny.shared("llama")
    vector = randn(32)
    given = [
        pk.Patch("resid_post", 0, value=pk.Directions(vector).removed, **ALL),
        pk.Patch("mlp_out", 0, value=pk.Steer(vector, 0.5)),
    ]
    result = sweep(model, TASK, None, LD, pk.SingleLayer("resid_pre", value=pk.Steer(vector, [1, 2])), given=given)
    assert "Block inputs at the last token steered" in str(result)
    assert result.info["patcher"].endswith("value=Steer(vector=tensor[32], strength=[1, 2]))")
    for words in (
        "projected out a subspace of rank 1 of block outputs in layer 0",
        "times a strength of 0.5, to MLP outputs in layer 0",
        "and strength (1 and 2)",
        "added vectors that we supplied, times the strength, to block inputs at the last token",
    ):
        assert words in result.methods()


@pytest.mark.parametrize("noise", [0, 3e-5, 4e-4])
def test_a_direction_that_is_only_rounding_is_not_removed(noise):
    rows = torch.eye(32)[:2]
    directions = pk.Directions(torch.cat([rows, -rows.sum(0, keepdim=True) + noise * torch.eye(32)[2]]))
    if noise < 1e-4:
        assert len(directions.removed.basis.matrix) == 2
        assert directions.removed.basis.matrix[:, 2:].abs().max() < 1e-4
    else:
        with pytest.raises(pk.PatchkitError, match="a direction or only rounding"):
            _ = directions.removed


@pytest.mark.parametrize("at", [slice(1, None), slice(2, 4), [-1, -2], [3, 1]])
def test_an_array_remembers_where_it_was_read(at):
    """The longer prompt begins with the shorter one, so from the start its activations are that one's too."""
    model = tiny.shared("llama")
    options = {"tokenizer": tiny.tokenizer(), "progress": False}
    task = pk.Task(["the cat sat on"])
    source = task if isinstance(at, list) else pk.Task(["the cat sat on the mat"])
    array = pk.activations(model, source, "resid_post", at, **options).mean("example")
    saved = type(array).from_dict(array.to_dict())
    said = pk.predict(model, task, patches=[pk.Patch("resid_post", 1, at=at, value=saved)], **options)
    clean, patched = ([share for _, share in said[run][0].top] for run in ("clean", "patched"))
    np.testing.assert_allclose(patched, clean, atol=1e-5)
