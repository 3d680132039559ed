"""Ablations, values, given patches and unequal pairs against bare hooks."""

from dataclasses import replace

import interventions
import numpy as np
import pytest
import tiny
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from patching import (
    ALIGNED,
    DECIDED,
    DONOR,
    FAMILIES,
    MEAN,
    RESAMPLE,
    UNEQUAL,
    ZERO,
    autoencoder,
    blend,
    cell,
    check,
    size_of,
)
from tiny import EXAMPLES, GN, LD, STR, TASK, compare, gap, sweep

import patchkit as pk
from patchkit.sites import UNIT_AXIS


@pytest.mark.parametrize(
    ("family", "site"),  # each family at every other site
    [(family, site) for number, family in enumerate(FAMILIES) for site in tiny.DENSE_SITES[number % 2 :: 2]],
)
def test_every_value_equals_bare_hooks(family, site):
    if site == "neuron" and family == "gpt_oss":
        pytest.skip("experts have no neurons")
    if site == "resid_mid" and family in tiny.PARALLEL:
        pytest.skip("the MLP runs beside attention")
    model, unit = tiny.shared(family, "eager"), 1 if site in UNIT_AXIS else None
    values = [(ZERO, unit)]
    if site != "pattern":
        rng = torch.Generator().manual_seed(0)
        tensors = (
            torch.randn(size_of(model, site, unit), generator=rng),
            torch.randn(2, size_of(model, site), generator=rng),
        )
        span = pk.Directions(torch.randn(3, size_of(model, site), generator=rng)).together
        values += [(MEAN, None), (RESAMPLE, unit), (tensors[0], unit), (tensors[1], None), (blend, unit), (span, None)]
    cells = [[pk.Patch(site, 1, at="all", unit=own, value=value)] for value, own in values]
    cells.append([pk.Patch("resid_pre", 0, at="key"), pk.Patch(site, 1, at="all", unit=unit, value="corrupted")])
    assert (check(model, ALIGNED, cells)[:-1] > 1e-4).all()


@pytest.mark.parametrize("ablation", [ZERO, MEAN, RESAMPLE], ids=["zero", "mean", "resample"])
@pytest.mark.parametrize("family", [*FAMILIES, "mamba"])
def test_an_ablation_stands_for_the_corruption(family, ablation):
    sites = ["resid_pre"] if family == "mamba" else ["mlp_out", "v"]
    cells = [[pk.Patch(site, 1, at=at)] for site in sites for at in ("last", "key", 0)]
    cells += [[pk.Patch("resid_post", 2, at="all")], [pk.Patch("resid_pre", 1, at="all", value=blend)]]
    check(tiny.shared(family, "eager"), ALIGNED, cells, ablation)


def test_means_by_group_go_position_by_position(model):
    examples = [
        replace(example, prompt=example.prompt.replace(old, new), meta={"template": old})
        for example, old in zip(ALIGNED, ("bird", "France"), strict=True)
        for new in (old, "Rome")
    ]
    check(model, examples, [[pk.Patch("head", 1, at=at, unit=2)] for at in ("all", -2)], pk.MeanAblation(by="template"))


@pytest.mark.parametrize("family", FAMILIES[:-1])
def test_attention_is_cut_before_the_softmax(family):
    cells = [
        [pk.Patch("pattern", layer, keys="key", value=ZERO) for layer in (0, 1, 2)],
        [pk.Patch("pattern", 1, at="all", unit=1, keys=-2, value=ZERO)],
        [pk.Patch("pattern", 1, keys="last", value=ZERO)],
        [pk.Patch("pattern", 1, at="all", keys="key")],
    ]
    examples = ALIGNED if family not in ("gemma2", "gpt_oss") else [EXAMPLES[0]]  # their window is three tokens
    assert (check(tiny.shared(family, "eager"), examples, cells) > 1e-4).all()


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize("family", [*FAMILIES, "mamba"])
def test_unequal_pairs_need_no_option_where_the_position_is_clear(family, direction):
    sites = ["resid_pre"] if family == "mamba" else ["resid_pre", "k", "mlp_out"]
    cells = [[pk.Patch(site, 1, at=at)] for site in sites for at in ("last", "key.last", "key.first")]
    cells += [
        [pk.Patch("resid_post", 2)],
        [pk.Patch("resid_pre", 0, at="key.last")],
        [pk.Patch("resid_pre", 1, at="all", value=ZERO)],
    ]
    check(tiny.shared(family, "eager"), UNEQUAL, cells, direction=direction)


@settings(max_examples=60, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(st.data())
def test_any_combination_equals_bare_hooks(data):
    family, examples = data.draw(st.sampled_from(FAMILIES[:-2])), data.draw(st.sampled_from([ALIGNED, UNEQUAL]))
    corruption, direction = data.draw(
        st.sampled_from([(STR, "denoise"), (STR, "noise"), (MEAN, None), (RESAMPLE, None)])
    )
    clear = ["last", "key.last", "key.first"] + ["all", "key", 0, -2] * (examples is ALIGNED)

    sites = [s for s in tiny.DENSE_SITES if s != "pattern" and (s != "resid_mid" or family not in tiny.PARALLEL)]

    def patches(values, most):
        taps = data.draw(
            st.sets(
                st.tuples(st.sampled_from(sites), st.integers(0, 2)),
                min_size=most - 2,
                max_size=most,
            )
        )
        units = [data.draw(st.sampled_from([None, 1])) if site in UNIT_AXIS else None for site, _ in sorted(taps)]
        order = ["resid_pre", "q", "k", "v", "head", "attn_out", "resid_mid", "neuron", "mlp_out", "resid_post"]
        made = [
            pk.Patch(*tap, at=data.draw(st.sampled_from(clear)), unit=unit, value=data.draw(st.sampled_from(values)))
            for tap, unit in zip(sorted(taps), units, strict=True)
        ]
        return sorted(made, key=lambda patch: order.index(patch.site))

    held = patches([ZERO, MEAN, blend], 2)
    cells = [patches([None, None, "clean", ZERO, MEAN, blend], 3) for _ in range(2)]
    max_tokens = data.draw(st.sampled_from([None, 9]))
    check(
        tiny.shared(family, "eager"), examples, cells, corruption, direction=direction, held=held, max_tokens=max_tokens
    )


def test_a_given_patch_equals_the_users_own_hook(model):
    vector, heads = torch.linspace(-1, 1, 32, device=model.device), pk.SingleLayer("head", "all")
    given_patch = [pk.Patch("mlp_out", 1, at="all", value=lambda current, _: 2 * current + vector)]
    calls = [
        lambda **options: sweep(model, TASK, GN, LD, heads, **options),
        lambda **options: sweep(model, TASK, STR, LD, heads, method="attribution", **options),
        lambda **options: tiny.paths(model, TASK, STR, LD, receivers=[("q", 2, 1)], **options),
    ]
    found = [call(given=given_patch) for call in calls]
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output + vector)
    for result, call in zip(found, calls, strict=True):
        np.testing.assert_allclose(result.numerator, call().numerator, atol=1e-4)


@pytest.mark.parametrize("corruption", [STR, MEAN])
def test_swapping_a_full_basis_or_all_features_swaps_the_activation(model, corruption):
    matrix = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).to(model.device)
    exact = pk.Features(lambda x: torch.cat([x, -x], 1).relu(), lambda f: f[:, :32] - f[:, 32:])
    values = [None, pk.Directions(matrix).together, exact.together]
    grid = pk.Grid({"value": range(3)}, lambda value: [pk.Patch("mlp_out", 1, at="all", value=values[value])])
    whole, basis, features = sweep(model, TASK, corruption, gap, grid).per_example.T
    np.testing.assert_allclose([basis, features], [whole, whole], atol=1e-4)


def test_a_cell_swaps_one_direction_or_feature(model):
    features, matrix = autoencoder(model.device), torch.randn(3, 32, generator=torch.Generator().manual_seed(1))

    def swap_feature(unit):
        def swap(current, other):
            ours = features.encode(current)
            theirs = torch.where(torch.arange(12, device=ours.device) == unit, features.encode(other), ours)
            return current + features.decode(theirs) - features.decode(ours)

        return swap

    by_hand = {"feature": [*map(swap_feature, range(12))], "direction": [pk.Directions(row).together for row in matrix]}
    for units in (features, pk.Directions(matrix)):
        result = sweep(model, pk.Task(ALIGNED), STR, gap, pk.SingleLayer("resid_pre", "all", layers=[1], units=units))
        assert result.dims == ("layer", units.axis)
        cells = [[pk.Patch("resid_pre", 1, at="all", value=value)] for value in by_hand[units.axis]]
        expected = [[interventions.gap(model, ALIGNED, example, cell) for cell in cells] for example in ALIGNED]
        np.testing.assert_allclose(result.per_example[:, 0], expected, atol=1e-4)


def test_a_feature_that_does_not_differ_is_not_run(model):
    from counting import Tokens

    tokens, patcher = Tokens(model), pk.SingleLayer("resid_pre", layers=[2], units=autoencoder(model.device))
    result, count = tokens.of(lambda: sweep(model, pk.Task(EXAMPLES[:1]), STR, LD, patcher))
    assert (result.effect[0, 1::2] == 0).all()
    assert count == 4 + 3 + np.count_nonzero(result.effect) > 7


@pytest.mark.parametrize("method", ["attribution", "integrated"])
def test_estimates_of_every_value_converge_as_the_change_shrinks(method):
    model = tiny.shared("gpt2", "eager", torch.float64)
    matrix = torch.randn(3, 32, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    curved = pk.Features(lambda x: (x @ matrix.T.to(x)).tanh(), lambda f: f.sin() @ matrix.to(f))
    nudges = [lambda current, other: current + 1e-5 * current.sin() + other - current, None]
    patchers = [
        pk.SingleLayer(site, ["all", "last"], units=units)
        for site in ("resid_pre", "q")
        for units in (pk.Directions(matrix), curved)
    ]
    patchers += [
        pk.Grid(
            {"site": ["head", "k"], "unit": [0, 3]},
            lambda site, unit: [pk.Patch(site, 1, at="all", unit=unit, value=nudges[0])],
        ),
        pk.Grid({"layer": [1, 2]}, lambda layer: [pk.Patch("pattern", layer, at="all", keys="key")]),
    ]
    for patcher in patchers:
        arguments = model, TASK, pk.GaussianNoise(std=1e-5), pk.LogitDifference(None), patcher
        estimate, exact = (sweep(*arguments, method=own, draws=1).per_example for own in (method, "exact"))
        assert np.linalg.norm(estimate - exact) < 1e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("ablation", [ZERO, MEAN, RESAMPLE], ids=["zero", "mean", "resample"])
def test_attribution_of_an_ablation_is_the_slope_towards_it(ablation):
    """A metric of the last residual stream is nearly linear in one neuron there."""
    model = tiny.shared("gpt2", "eager", torch.float64)
    arguments = model, pk.Task(DECIDED), ablation, pk.LogitDifference(None), pk.SingleLayer("neuron", layers=[2])
    estimate, exact = (sweep(*arguments, method=method, draws=1).per_example for method in ("attribution", "exact"))
    assert np.linalg.norm(estimate - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_integrated_gradients_at_the_input_add_up_to_the_whole_change(engine, direction):
    patcher = pk.SingleLayer("resid_pre", "all", layers=[0])
    options = {"method": "integrated", "steps": 100, "direction": direction, "engine": engine, "draws": 1}
    result = sweep(tiny.shared("gpt2"), pk.Task(EXAMPLES[1:2]), pk.GaussianNoise(std=0.03), LD, patcher, **options)
    assert result.effect == pytest.approx(1, abs=0.01)


def test_align_changes_nothing_on_aligned_pairs_and_pairs_the_rest(model):
    patcher = pk.SingleLayer("head", ["all", "key", 2])
    plain, aligned = (sweep(model, pk.Task(EXAMPLES, align=align), STR, LD, patcher) for align in (False, True))
    np.testing.assert_array_equal(plain.numerator, aligned.numerator)
    with pytest.raises(pk.PatchkitError, match="align=True"):
        sweep(model, pk.Task(UNEQUAL), STR, LD, patcher)
    found = sweep(model, pk.Task(UNEQUAL[1:], align=True), STR, gap, pk.SingleLayer("resid_pre", "all", layers=[1]))
    patches = [pk.Patch("resid_pre", 1, at=at) for at in (0, 1, 2, "key.last", "last")]
    assert found.effect == pytest.approx(interventions.gap(model, UNEQUAL, UNEQUAL[1], patches, align=True), abs=1e-4)


def test_an_ablation_is_measured_against_chance(model):
    found = compare(
        model, pk.Task(DECIDED[:3]), [STR, MEAN], [LD, pk.LogitDifference(None), pk.Probability(), pk.KLDivergence()]
    )
    share, lost = found[MEAN, LD], found[MEAN, pk.LogitDifference(None)]
    assert {found[key].info["direction"] for key in found} == {"noise"}
    np.testing.assert_allclose(share.effect, lost.effect / share.info["clean_logit_diff"], atol=1e-5)
    assert share.info["corrupted_probability"] == pytest.approx(1 / tiny.VOCABULARY)
    assert (found[MEAN, pk.KLDivergence()].per_example > -1e-5).all(), "it is the divergence from the clean run"


def test_each_draw_resamples_another_prompt(model):
    patcher = pk.SingleLayer("resid_post", layers=[2])
    found = sweep(
        model, pk.Task([EXAMPLES[0], DONOR, EXAMPLES[3]]), pk.ResampleAblation(), tiny.answer, patcher, draws=200
    )
    each = [
        sweep(model, pk.Task(EXAMPLES[:1]), pk.ResampleAblation(pk.Task([e])), tiny.answer, patcher).effect[0]
        for e in (DONOR, EXAMPLES[3])
    ]
    assert found.per_example[0, 0] == pytest.approx(np.mean(each), abs=0.15 * abs(each[0] - each[1]))


def grouped(*groups):
    return pk.Task(replace(example, meta={"group": group}) for example, group in zip(EXAMPLES, groups, strict=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=torch.zeros(31)))}, r"shape \(31,\).*\(32,\)"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=torch.full((32,), torch.nan)))}, "NaN"),
        ({"patcher": pk.SingleLayer(units=pk.Directions(torch.ones(2, 31)))}, "token, 32.*width of 31"),
        ({"patcher": pk.SingleLayer(units=pk.Features(lambda x: x, lambda f: f[:, :3]))}, "does not fit mlp_out"),
        ({"patcher": pk.SingleLayer(units=torch.ones(2, 32))}, "Directions"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=lambda x, _: x - x.mean(0)))}, "mixes tokens"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=lambda x, _: x.cumsum(0)))}, "mixes tokens"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=lambda x, _: x + torch.randn_like(x)))}, "random"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=lambda x, _: x.sum(1)))}, r"returns \(4,\)"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=lambda x, other: other)), "corruption": MEAN}, "other=None"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=pk.ZeroAblation))}, "is a class"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value="corupted"))}, "Did you mean 'corrupted'"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value=0))}, "0 is not"),
        ({"patcher": cell(pk.Patch("mlp_out", 1, value="corrupted")), "corruption": ZERO}, "no other run"),
        ({"given": [pk.Patch("mlp_out", 1)]}, "value=None.*no other run"),
        ({"patcher": cell(pk.Patch("head", 1, at="all", value=ZERO), pk.Patch("head", 1, unit=2))}, "different values"),
        ({"patcher": cell(pk.Patch("head", 1, at="all"), pk.Patch("head", 1)), "corruption": MEAN}, "different values"),
        ({"patcher": cell(pk.Patch("head", 1, keys="key"))}, "keys="),
        ({"patcher": cell(pk.Patch("pattern", 1, keys="all", value=ZERO))}, "nothing left to attend to"),
        ({"patcher": pk.SingleLayer("pattern"), "corruption": MEAN}, "pattern cannot take"),
        ({"patcher": pk.SingleLayer("pattern"), "task": pk.Task(UNEQUAL)}, "columns of their patterns"),
        ({"corruption": MEAN, "direction": "denoise"}, "no corrupted run to denoise"),
        ({"corruption": MEAN, "metric": pk.StolfoRelative()}, "has no such run"),
        ({"corruption": pk.MeanAblation(by="group")}, "no 'group' in its meta"),
        ({"corruption": pk.MeanAblation(by="group"), "task": grouped(0, 0)}, "do not line up"),
        ({"corruption": pk.MeanAblation(by="group"), "task": grouped(0, 1)}, "this prompt alone"),
        ({"corruption": pk.MeanAblation(grouped(0), by="group"), "task": grouped(5)}, "no prompts to average"),
        ({"corruption": pk.ResampleAblation(), "task": pk.Task(EXAMPLES[:1] * 2)}, "no other prompt"),
    ],
)
def test_bad_values_are_refused(model, arguments, message):
    with pytest.raises(pk.PatchkitError, match=f"(?s){message}"):
        sweep(**{"model": model, "task": TASK, "corruption": STR, "metric": LD, **arguments})


def test_a_checkpoint_notices_a_changed_tensor_reference_or_function(model, tmp_path):
    strength, vector = [1.0], torch.ones(32)

    def call(over=TASK, held=vector):
        patcher = cell(pk.Patch("head", 1, value=lambda x, _: x * strength[0] + 1), pk.Patch("mlp_out", 1))
        options = {"given": [pk.Patch("resid_pre", 1, value=held)], "checkpoint": tmp_path}
        return sweep(model, pk.Task(DECIDED), pk.MeanAblation(over), LD, patcher, **options)

    assert call().effect == call(held=vector.clone()).effect
    other_prompts = pk.Task([*EXAMPLES[:3], DONOR])
    for change, named in ({"held": vector + 1e-3}, "tensor"), ({"over": other_prompts}, "reference prompts"):
        with pytest.raises(pk.PatchkitError, match=named):
            call(**change)
    strength[0] = 1.01
    with pytest.raises(pk.PatchkitError, match="lambda"):
        call()
