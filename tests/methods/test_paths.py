"""Path patching against its definition."""

from itertools import product

import numpy as np
import pytest
import reference
import tiny
from tiny import EXAMPLES, GN, LD, STR, TASK, gap, paths

import patchkit as pk

RECEIVERS = ["logits", [("q", 2, 1), ("q", 2, 3)], [("k", 2, 0), ("v", 1, 0), ("q", 1, 2)]]


@pytest.mark.parametrize("receivers", RECEIVERS, ids=["logits", "queries", "mixed"])
@pytest.mark.parametrize(
    ("family", "direction"),
    [
        *product(["gpt2", "gptj", "llama", "falcon"], ["denoise"]),
        *product(["gpt_neox", "bloom", "gemma3_text"], ["noise"]),
    ],
)
def test_paths_equal_the_definition(family, receivers, direction):
    model, examples = tiny.shared(family), EXAMPLES[:2]
    result = paths(model, pk.Task(examples), STR, gap, receivers=receivers, at=["all", -2], direction=direction)
    assert result.coords["layer"] == [0, 1, 2][: 3 if receivers == "logits" else 2]
    assert np.ptp(result.per_example[1]) > 1e-2
    for e, layer, (j, at), head in product(range(2), result.coords["layer"], enumerate(["all", -2]), (0, 3)):
        expected = np.subtract(*reference.path(model, examples[e], (layer, head), at, receivers, direction))
        if direction == "noise":
            expected = np.subtract(*reference.patch(model, examples[e], [], "noise")) - expected
        assert result.per_example[e, layer, j, head] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("receivers", RECEIVERS)
@pytest.mark.parametrize("max_tokens", [None, 20])
def test_both_engines_find_the_same_paths(model, receivers, max_tokens):
    options = {"receivers": receivers, "layers": [1, 0], "draws": 2, "max_tokens": max_tokens}
    fast, plain = (paths(model, TASK, GN, gap, engine=engine, **options) for engine in ("auto", "plain"))
    np.testing.assert_allclose(fast.per_example, plain.per_example, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"receivers": [("q", 7, 0)]}, r"\('q', 7, 0\) does not exist.*0 to 2"),
        ({"receivers": [("k", 2, 3)]}, r"\('k', 2, 3\) does not exist.*key-value heads 0 to 1"),
        ({"receivers": [("q", 2, 0), ("v", 0, 0)]}, r"No sender precedes the receiver \('v', 0, 0\)"),
        ({"receivers": [("q", 1, 0)], "layers": [1, 2]}, "No sender precedes"),
        ({"receivers": [("z", 1, 0)]}, "Unknown receiver"),
        ({"receivers": "logit"}, "Unknown receivers"),
        ({"receivers": []}, "Unknown receivers"),
    ],
)
def test_bad_receivers(model, options, message):
    with pytest.raises(pk.PatchkitError, match=message):
        paths(model, TASK, STR, LD, **options)


def test_the_ioi_circuit(gpt2):
    task = pk.tasks.ioi(24)

    def ranked(receivers):
        top = pk.path_sweep(gpt2, task, STR, LD, receivers=receivers, at="last").top(144)
        return sorted(top, key=top.get, reverse=True)

    to_logits = ranked("logits")
    assert set(to_logits[:3]) == {(9, 9), (9, 6), (10, 0)}
    assert set(to_logits[-2:]) == {(10, 7), (11, 10)}
    assert set(ranked([("q", *head) for head in to_logits[:3]])[:4]) == {(7, 3), (7, 9), (8, 6), (8, 10)}
