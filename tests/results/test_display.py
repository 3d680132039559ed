"""Plots, notebook output and tables."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from made_up import result
from tiny import EXAMPLES, GN, LD, STR, TASK, compare, paths, sweep, tokenizer

import patchkit as pk

AWKWARD = "<b>$5_^{ & $\nnext"


def values(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_a_line_has_the_effect_and_its_band():
    found = result(values(20, 6))
    (axes,) = found.plot().axes
    np.testing.assert_allclose(axes.lines[-1].get_ydata(), found.effect)
    band = axes.collections[-1].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[:, 1]), np.unique(found.interval()))


def test_a_heat_map_is_centred_and_names_tokens_and_metric(model):
    found = sweep(model, pk.Task(EXAMPLES[:1]), STR, pk.Probability(), pk.SingleLayer("resid_pre", "each"))
    axes, bar = found.plot().axes
    np.testing.assert_allclose(axes.images[0].get_array(), found.effect)
    assert axes.images[0].get_clim() == (-np.abs(found.effect).max(), np.abs(found.effect).max())
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0: the", "1: cat", "2: sat", "3: on"]
    assert (axes.get_ylabel(), axes.get_xlabel(), bar.get_ylabel()) == ("layer", "position", "probability restored")


def test_a_title_says_what_was_patched_where_and_on_how_many(model):
    titles = {
        "MLP outputs at the last token under token replacement 4 examples": sweep(model, TASK, STR, LD),
        'across 2 layers at the "key" span and token 1 under Gaussian noise (scale 1)': sweep(
            model, TASK, pk.GaussianNoise(1), LD, pk.SlidingWindow(2, at=[["key", 1]])
        ),
        "Paths from head outputs at all tokens to the query of head 2.1 and the value of head 1.0 under": paths(
            model, TASK, STR, LD, receivers=[("q", 2, 1), ("v", 1, 0)]
        ),
        "to the logits under": paths(model, TASK, STR, LD, receivers="logits"),
        "to MLP 3 under": result(values(4, 2), receivers=[["mlp", 3, None]]),
        "4 of 6 examples": result(values(4, 2), dropped={"wrong answer": [4, 5]}),
    }
    for expected, found in titles.items():
        assert expected in " ".join(found.plot().axes[0].get_title().split())
    both = compare(model, TASK, [GN, STR], [LD], direction="noise").plot()
    assert both.get_suptitle().startswith("MLP outputs") and both.axes[0].get_ylabel() == "logit difference lost"


def test_three_axes_are_small_multiples_on_one_scale():
    found = result(values(2, 4, 3, 5))
    images = [axes.images[0] for axes in found.plot().axes if axes.images]
    np.testing.assert_allclose(np.stack([image.get_array() for image in images], 1), found.effect)
    assert len({image.get_clim() for image in images}) == 1


def test_one_strong_neuron_among_thousands_is_drawn():
    effects = np.zeros((1, 2, 3072))
    effects[0, 1, 1234] = -7
    assert result(effects).plot().axes[0].images[0].get_array().min() == -7


def test_a_comparison_has_a_panel_per_metric_and_draws_on_given_axes(model):
    found = compare(model, TASK, {"GN": GN, "STR": STR}, {"LD": LD, "P": pk.Probability()})
    figure, axes = plt.subplots(1, 2)
    assert found.plot(axes) is figure
    for panel, metric in zip(axes, ["LD", "P"], strict=True):
        assert panel.get_title() == metric
        np.testing.assert_allclose(
            [line.get_ydata() for line in panel.lines[1:]], [found[c, metric].effect for c in ("GN", "STR")]
        )
    with pytest.raises(pk.PatchkitError, match="2 panels"):
        found.plot(axes[0])


@pytest.mark.parametrize("at", ["last", "each"])
def test_users_text_stays_text(model, at):
    task = pk.Task([pk.Example(f"{AWKWARD} cat sat on", "the", counterfactual=f"{AWKWARD} dog sat on", foil="a")])
    found = compare(model, task, {AWKWARD: STR}, {AWKWARD: pk.Probability()}, pk.SingleLayer("resid_pre", at))
    single = found[AWKWARD, AWKWARD]
    for shown in found, found.summary(), single:
        assert "<b>" not in shown._repr_html_() and "&lt;b&gt;$5_^{ &amp; $" in shown._repr_html_()
    assert "<b>" not in task.show(tokenizer())._repr_html_()
    for figure in found.plot(), single.plot():
        figure.savefig(svg := io.StringIO(), format="svg")
        assert "&lt;b&gt;$5_^{ &amp; $" in svg.getvalue()


def test_tables_hold_each_value_under_its_labels(model):
    found = compare(
        model, TASK, {"GN": GN, "STR": STR}, {"LD": LD, "P": pk.Probability()}, pk.SingleLayer("head", [1, "last"])
    )
    expected = found["STR", "P"]
    frame = found.to_pandas().set_index(["corruption", "metric", "layer", "position", "head"])
    assert frame.effect["STR", "P", 2, "last", 3] == expected.effect[2, 1, 3]
    rows = expected.to_pandas(per_example=True).set_index(["example", "layer", "position", "head"])
    assert rows.effect[3, 2, 1, 0] == expected.per_example[3, 2, 0, 0]
    array = found.to_xarray(per_example=True)
    assert array.dims == ("corruption", "metric", "example", "layer", "position", "head")
    assert (array.sel(corruption="STR", metric="P", position=1) == expected.per_example[:, :, 0]).all()


def test_tables_carry_the_parts_from_which_a_groups_effect_follows():
    gaps = np.array([[4.0], [5], [2], [1]])
    both = pk.Comparison({("noise", "ratio"): result(gaps, gaps), ("noise", "plain"): result(gaps)})
    rows = both.to_pandas(per_example=True)
    sums = rows.groupby(["metric", rows.example < 2])[["numerator", "denominator"]].sum()
    assert (sums.numerator / sums.denominator).tolist() == [1.5, 4.5, 1, 1]
    group = both.to_xarray(per_example=True).sel(example=[0, 1])
    assert (group.numerator.sum("example") / group.denominator.sum("example")).values.ravel().tolist() == [1, 4.5]
