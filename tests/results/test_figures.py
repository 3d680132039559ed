"""Figures for a paper: words, scales, marks and text."""

import io
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from made_up import result, unit_noise
from matplotlib.backends.backend_pdf import PdfPages
from scipy import stats
from tiny import LD

import patchkit as pk


def values(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(
    ("metric", "info", "words"),
    [
        (LD, {}, "logit difference restored"),
        (LD, {"direction": "noise"}, "logit difference lost"),
        (LD, {"direction": "noise", "ablation": True}, "clean logit difference lost"),
        (LD, {"verb": "faithfulness", "direction": "noise", "ablation": True}, "faithfulness"),
        (pk.LogitDifference(None), {"verb": "edge_sweep"}, "logit difference lost (logits)"),
        (pk.KLDivergence(), {}, "KL divergence removed"),
        (len, {"metric_facts": {"label": "mine", "function": None}}, "mine"),
    ],
)
def test_a_label_is_in_words(metric, info, words):
    assert result(values(4, 2), metric=metric, **info).plot().axes[0].get_ylabel() == words


def test_dots_mark_the_cells_that_a_corrected_t_test_finds():
    sample = values(30, 4, 5) + np.linspace(0, 1.2, 20).reshape(4, 5)
    expected = np.argwhere(stats.ttest_1samp(sample, 0).pvalue < 0.05 / 20)
    assert 3 < len(expected) < 17
    assert result(sample, metric=LD).plot().axes[0].collections[0].get_offsets()[:, ::-1].tolist() == expected.tolist()


def test_a_legend_tells_the_two_kinds_of_dot_apart():
    found = result(unit_noise(400, 4).reshape(400, 2, 2) + np.array([[200, 10], [0, 0]]), metric=LD)
    axes = found.plot().axes[0]
    large, small = axes.collections[0].get_sizes()
    legend = axes.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [
        "clearly not zero",
        "the same, but under a tenth of the peak",
    ]
    assert large > small and legend.legend_handles[0].get_markersize() > legend.legend_handles[1].get_markersize()
    axes.figure.draw_without_rendering()
    assert (
        axes.bbox.y1
        <= legend.get_window_extent().y0
        < legend.get_window_extent().y1
        <= axes.title.get_window_extent().y0
    )
    assert result(values(1, 2, 2)).plot().axes[0].get_legend() is None, "one example has no dots"


def test_panels_share_a_scale_unless_vmax_sets_it():
    small, large = result(values(3, 2, 2)), result(5 * values(3, 2, 2))
    _, axes = plt.subplots(1, 4)
    small.plot(axes[0], vmax=0.1), small.plot(axes[1]), large.plot(axes[2])
    result(values(3, 2, 2), metric=LD).plot(axes[3])
    peak = np.abs(small.effect).max()
    assert [panel.images[0].get_clim()[1] for panel in axes] == pytest.approx([0.1, 5 * peak, 5 * peak, peak])
    groups = result(values(4, 2, 2), meta={"number": [1, 1, 2, 2]}).groupby("number")
    assert len({panel.images[0].get_clim() for panel in groups.plot().axes[:2]}) == 1
    assert result(values(3, 2)).plot(vmax=2).axes[0].get_ylim() == (-2, 2)
    with pytest.raises(pk.PatchkitError, match="vmax must be a positive"):
        small.plot(vmax=0)


@pytest.mark.parametrize(
    ("coords", "joined"),
    [
        ({"layer": [0, 1, 2]}, True),
        ({"position": [0, 1, 2]}, True),
        ({"position": [0, "key", "last"]}, False),
        ({"head": [0, 1, 2]}, False),
        ({"direction": [0, 1, 2]}, False),
        ({"circuit": ["a", "b", "c"]}, False),
    ],
)
def test_only_an_ordered_axis_is_joined(coords, joined):
    found = result(values(9, 3), coords=coords)
    (axes,) = found.plot().axes
    assert (axes.lines[-1].get_linestyle() != "None") == joined
    if not joined:
        np.testing.assert_allclose(np.array(axes.collections[-1].get_segments())[..., 1].T, found.interval())


@pytest.mark.parametrize("coords", [{"edge": [f"a0.h{i}->m1" for i in range(300)]}, {"feature": list(range(300))}])
def test_the_largest_of_many_are_bars_with_intervals(coords):
    found = result(unit_noise(400, 300) + np.arange(300) * (-1) ** np.arange(300), coords=coords)
    (axes,), (labels,) = found.plot(top=3).axes, coords.values()
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([-299, 298, -297])
    assert [tick.get_text() for tick in axes.get_yticklabels()] == [str(label) for label in labels[:-4:-1]]
    np.testing.assert_allclose(np.array(axes.collections[0].get_segments())[..., 0].T, found.interval()[:, :-4:-1])
    with pytest.raises(pk.PatchkitError, match="already hold bars"):
        found.plot(axes)


def test_the_features_of_one_layer_are_bars():
    found = result(values(4, 1, 300), coords={"layer": [8], "feature": list(range(300))})
    (axes,) = found.plot().axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(list(found.top(20).values()))
    assert "layer = 8" in " ".join(axes.get_title().split())


def test_a_title_is_true_of_every_line():
    first = result(values(4, 3))
    second = result(values(4, 3), corruption_facts={"kind": "noise", "label": None, "span": "key", "scale": 3})
    (axes,) = first.plot().axes
    second.plot(axes)
    assert "under token replacement and Gaussian noise" in " ".join(axes.get_title().split())


@pytest.mark.parametrize("own", [True, False])
def test_pdf_and_svg_keep_text_and_leave_the_settings_alone(own):
    before = dict(plt.rcParams)
    figure = pickle.loads(pickle.dumps(result(values(4, 3, 2)).plot(None if own else plt.subplots()[1])))
    figure.savefig(svg := io.StringIO(), format="svg")
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert ">probability restored</text>" in svg.getvalue()
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()
    with PdfPages(book := io.BytesIO()) as pages:
        pages.savefig(figure)
    assert b"/Type3" in book.getvalue()
    assert dict(plt.rcParams) == before
