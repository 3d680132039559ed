"""Random sweeps on which the two engines must agree, and identities that hold on every model."""

import numpy as np
import pytest
import reference
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, compare, foil, gap, sweep

import patchkit as pk

WORDS = tiny.WORDS.split()
words = st.sampled_from(WORDS)


@st.composite
def examples(draw, length):
    prompt = draw(st.lists(words, min_size=length, max_size=length))
    changed = draw(st.sets(st.integers(0, length - 1), min_size=1, max_size=2))
    other = [WORDS[WORDS.index(word) - 1] if index in changed else word for index, word in enumerate(prompt)]
    stems = st.lists(st.sampled_from(["red", "big"]), max_size=2)
    first, second, third = (" ".join([*draw(stems), end]) for end in ("cat", "dog", "fish"))
    answers = draw(st.sampled_from([[first], [first, third]]))
    return pk.Example(" ".join(prompt), answers, counterfactual=" ".join(other), foil=second)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_engines_agree(data):
    family = data.draw(st.sampled_from(list(tiny.CONFIGS)))
    lacks = {"neuron": ("mixtral", "gpt_oss"), "resid_mid": tiny.PARALLEL}
    site = data.draw(st.sampled_from([s for s in tiny.DENSE_SITES if family not in lacks.get(s, ())]))
    lengths = data.draw(st.lists(st.integers(2, 8), min_size=1, max_size=3))
    task = pk.Task([data.draw(examples(length)) for length in lengths])
    positions = ["last", "all", 0, -2, "key", "key.first", "key.last"]
    at = data.draw(st.sampled_from([*positions, ["key", "last"], *["each"] * (len(set(lengths)) == 1)]))
    window = pk.SlidingWindow(data.draw(st.integers(1, 4)), site, at)

    def patcher(shape):
        grid = window(shape)
        return pk.Grid({d: list(c)[-2:] if d in ("head", "neuron") else c for d, c in grid.coords.items()}, grid.cell)

    options = {"direction": data.draw(st.sampled_from(["denoise", "noise"])), "draws": data.draw(st.integers(1, 2))}
    model = tiny.shared(family, "eager" if family == "gemma2" else None)
    arguments = model, task, [data.draw(st.sampled_from([STR, GN]))], [answer, foil, gap], patcher
    fast = compare(*arguments, max_tokens=data.draw(st.sampled_from([None, 1, 7, 40])), **options)
    plain = compare(*arguments, engine="plain", **options)
    for key in fast:
        assert fast[key].info["tier"] == tiny.fastest_tier(model)
        np.testing.assert_allclose(fast[key].per_example, plain[key].per_example, atol=1e-4, rtol=0)


@pytest.fixture(params=tiny.CONFIGS)
def family(request):
    return tiny.shared(request.param, "eager")


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_last_residual_restores_everything(family, direction):
    result = sweep(family, TASK, STR, pk.LogitDifference("example"), pk.SingleLayer("resid_post"), direction=direction)
    np.testing.assert_allclose(result.per_example[:, -1], 1, atol=1e-3)


def test_resid_pre_is_the_previous_resid_post(family):
    pre, post = (
        sweep(family, TASK, GN, answer, pk.SingleLayer(s, "key"), draws=1) for s in ("resid_pre", "resid_post")
    )
    np.testing.assert_allclose(pre.per_example[:, 1:], post.per_example[:, :-1], atol=1e-4)


def test_window_of_one_is_a_single_layer(model):
    window, single = (sweep(model, TASK, STR, LD, patcher) for patcher in (pk.SlidingWindow(1), pk.SingleLayer()))
    np.testing.assert_array_equal(window.per_example, single.per_example)


def test_values_with_their_patterns_are_the_heads(family):
    def patcher(shape):
        group = range(4 - 4 // shape.units("v", 0), 4)
        cells = {
            "parts": [
                pk.Patch("v", 1, at="all", unit=shape.units("v", 1) - 1),
                *(pk.Patch("pattern", 1, at="all", unit=h) for h in group),
            ],
            "heads": [pk.Patch("head", 1, at="all", unit=head) for head in group],
            "every head": [pk.Patch("head", 1, at="all", unit=head) for head in range(4)],
            "attn_out": [pk.Patch("attn_out", 1, at="all")],
        }
        return pk.Grid({"cell": list(cells)}, cells.get)

    parts, heads, every_head, attn_out = sweep(family, TASK, STR, answer, patcher).per_example.T
    np.testing.assert_allclose(parts, heads, atol=1e-4)
    np.testing.assert_allclose(every_head, attn_out, atol=1e-4)


def test_replacement_equals_running_the_counterfactual(family):
    expected = [reference.patch(family, example, [])[0] for example in EXAMPLES]
    np.testing.assert_allclose(sweep(family, TASK, STR, LD).baselines["corrupted_logprob"], expected, atol=1e-4)


@pytest.mark.parametrize(("width", "layer", "members"), [(4, 2, [0, 1, 2, 3]), (3, 0, [0, 1]), (2, 4, [3, 4])])
def test_noising_a_window_equals_bare_hooks(width, layer, members):
    model = tiny.shared("llama", None, num_hidden_layers=5)
    result = sweep(model, TASK, STR, answer, pk.SlidingWindow(width, layers=[layer]), direction="noise")
    for example, found in zip(EXAMPLES, result.per_example[:, 0], strict=True):
        clean = reference.patch(model, example, [], "noise")[0]
        patched = reference.patch(model, example, [("mlp_out", m, "last", None) for m in members], "noise")[0]
        assert found == pytest.approx(clean - patched, abs=1e-4)
