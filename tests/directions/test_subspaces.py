"""Means and probes, what is done with the subspaces that were found, and what is refused."""

from dataclasses import replace
from functools import cache

import numpy as np
import planted
import pytest
import reference
import tiny
import torch
from planted import LAST, LOGITS, USED, find
from prompts import refused
from sklearn.linear_model import LogisticRegression
from tiny import LD, STR

import patchkit as pk
from patchkit.methods.separation import CellActivations

ANIMALS = ["cat", "dog", "bird", "fish"]
MAP = pk.SingleLayer("resid_pre", ["animal.last", "last"])
TASK = pk.Task(
    pk.Example(
        f"the {colour} {animal} sat on",
        "the",
        counterfactual=f"the small green {animal} sat on",
        foil="a",
        spans={"animal": animal},
        meta={"colour": colour, "animal": animal, "same": 1},
    )
    for colour in ("red", "big blue")
    for animal in ANIMALS
)


@cache
def means():
    return find(tiny.shared("llama"), TASK, None, MAP, method="mean", by="colour", toward="red")


def bare(site, layer, position, text="prompt"):
    runs = (tiny.tokenizer().encode(getattr(example, text)) for example in TASK)
    units = (reference.recorded(tiny.shared("llama"), ids, [(site, layer)])[site, layer] for ids in runs)
    return torch.stack([torch.cat([unit[position] for unit in own]) for own in units]).cpu()


def test_means_equal_bare_hooks():
    assert means().empty == [(0, "animal.last"), (0, "last")] and not means().vectors[0, "last"].any()
    for at, position in ("animal.last", -3), ("last", -1):
        rows = bare("resid_pre", 2, position)
        torch.testing.assert_close(means().vectors[2, at], rows[:4].mean(0) - rows[4:].mean(0), rtol=0, atol=1e-4)


def test_without_classes_the_mean_is_of_clean_minus_corrupted():
    found = find(tiny.shared("llama"), TASK, STR, pk.SingleLayer("head", "animal.last", layers=[0]), method="mean")
    expected = (bare("head", 0, -3) - bare("head", 0, -3, "counterfactual")).mean(0)
    torch.testing.assert_close(found.vectors[0], expected, rtol=0, atol=1e-4)


def test_a_probe_is_that_of_scikit_learn_scaled_as_the_means():
    patcher = pk.SingleLayer("mlp_out", layers=[1])
    found = find(tiny.shared("llama"), TASK, None, patcher, method="probe", by="colour", toward="big blue", C=3)
    rows = bare("mlp_out", 1, -1).double().numpy()
    (weights,) = LogisticRegression(C=3, tol=1e-9, max_iter=10_000).fit(rows, np.arange(8) >= 4).coef_
    unit = weights / np.linalg.norm(weights)
    np.testing.assert_allclose(found.vectors[1], unit * (unit @ (rows[4:].mean(0) - rows[:4].mean(0))), atol=1e-3)
    assert '"big blue" against "red"' in found.methods() and "C = 3." in found.methods()


@pytest.mark.parametrize("method", ["mean", "probe", "das"])
def test_every_method_finds_a_planted_direction_at_one_size(method):
    found = find(planted.model(), planted.task(), STR, LAST, method=method, by="used", toward="odd")
    assert found[1].matrix[0] @ USED > 0.98
    assert found.vectors[1].norm() == pytest.approx(2, abs=0.05)


def test_prompts_with_no_answer_serve():
    prompts = pk.Task(pk.Example(e.prompt, counterfactual=e.counterfactual, meta=e.meta) for e in TASK)
    model, last = tiny.shared("llama"), pk.SingleLayer("resid_pre")
    found = find(model, prompts, None, last, method="mean", by="colour", toward="red")
    torch.testing.assert_close(found.vectors[2], means().vectors[2, "last"])
    with_answers, without = (find(model, task, STR, last, steps=2) for task in (TASK, prompts))
    torch.testing.assert_close(without[1].matrix, with_answers[1].matrix)
    with refused("Example 0.*no answer"):
        find(model, prompts, STR, last, target="answer")


def test_as_a_patcher_each_cell_swaps_its_own_span():
    model, task = tiny.shared("llama"), tiny.TASK
    found = find(model, task, STR, pk.SingleLayer("resid_post", [-2, "last"], layers=[1, 0]), rank=3, steps=1)
    result = tiny.sweep(model, task, STR, LD, found)
    assert result.coords == found.coords and "DAS of rank 3" in repr(result)

    def cell(layer, at):
        basis = found[layer, at].matrix.to(tiny.DEVICE)
        torch.testing.assert_close(basis @ basis.T, torch.eye(3, device=tiny.DEVICE))
        return [pk.Patch("resid_post", layer, at=at, value=lambda own, other: own + (other - own) @ basis.T @ basis)]

    expected = tiny.sweep(model, task, STR, LD, pk.Grid(found.coords, cell))
    np.testing.assert_allclose(result.numerator, expected.numerator, atol=1e-4)


def test_a_direction_at_right_angles_to_a_made_up_row_is_not_taken_to_mix_tokens():
    rows = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))[0]  # as in runtime/trials.py
    direction = pk.Directions(torch.linalg.svd(rows).Vh[-1])
    patcher = pk.SingleLayer("resid_post", layers=[0], value=direction.together)
    assert tiny.sweep(tiny.shared("llama"), TASK, STR, LD, patcher).effect.all()


def steered(vector, model=None, site="resid_pre"):
    patcher = pk.SingleLayer(site, value=pk.Steer(vector, strength=[1, 2]))
    return tiny.sweep(model or tiny.shared("llama"), TASK, None, LD, patcher)


def test_each_layer_steers_with_its_own_vector():
    last = means().sel(position="last")
    rows = {layer: bare("resid_pre", layer, -1) for layer in range(3)}
    expected = steered({layer: own[:4].mean(0) - own[4:].mean(0) for layer, own in rows.items()})
    np.testing.assert_allclose(steered(last).numerator, expected.numerator, atol=1e-4)
    assert steered(last.sel(layer=2)).coords == {"layer": [2], "strength": [1, 2]}


def test_what_steer_refuses():
    model, task = planted.model(), planted.task(count=24)
    with refused(r"position axis.*sel\(position='last'\)"):
        steered(means())
    with refused("lie in resid_pre, and the patch is of resid_post"):
        steered(means().sel(position="last"), site="resid_post")
    with refused("toward='even' or toward='odd'"):
        steered(find(model, task, None, LAST, method="mean", by="used"), model)
    with refused(r"write value=Steer\(subspaces\)"):
        tiny.sweep(tiny.shared("llama"), TASK, STR, LD, pk.SingleLayer("resid_pre", value=means().sel(position="last")))
    with refused("rank 2 is no vector"):
        steered(find(model, task, STR, LAST, rank=2, steps=1), model)
    with refused("pairs that go both ways.*no sign or size"):
        steered(find(model, task, STR, LAST, steps=1), model)
    assert find(model, task, None, LAST, method="mean", by="unused").vectors[1] @ planted.UNUSED > 1.9


def test_subspaces_of_another_model_are_refused(model):
    last = means().sel(position="last")
    steered(last, tiny.build("llama", dtype=torch.bfloat16))
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.add_(0.02)
    for other in model, tiny.shared("gpt2"), tiny.build("llama", hidden_size=16):
        with refused("were found in LlamaForCausalLM, and this model has other weights"):
            tiny.sweep(other, TASK, STR, LD, means())
        with refused("has other weights"):
            steered(last, other)
    steered(last.vectors, model)


def test_subspaces_are_of_the_adapter_that_was_on(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    tuned.add_adapter("other", config)
    base = means().sel(position="last")
    own = find(tuned, TASK, None, pk.SingleLayer("resid_pre"), method="mean", by="colour", toward="red")
    steered(own, tuned)
    with refused("other weights or adapters"):
        steered(base, tuned)
    with tuned.disable_adapter():
        steered(base, tuned)
        with refused("other weights or adapters"):
            steered(own, tuned)
    tuned.set_adapter("other")
    with refused("other weights or adapters"):
        steered(own, tuned)


def test_a_huge_feature_does_not_hide_a_difference_in_the_others():
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(40, 64)) + 3000 * np.eye(64)[0]
    is_positive = np.arange(40) % 2 == 0

    def cell(difference):
        rows = np.repeat(clean[::2], 2, axis=0) + np.outer(is_positive, difference)
        return CellActivations(clean=rows, gaps=None, is_positive=is_positive, originals=np.arange(40), rounding=2**-7)

    assert cell(np.eye(64)[1]).means_differ
    assert not cell(16 * np.eye(64)[0] + rng.normal(size=64) * 2**-9).means_differ  # one step of bfloat16 in each


@pytest.mark.parametrize("directions", [1, 3, 60])
def test_chance_seldom_passes_for_a_difference_of_means(directions):
    rng = np.random.default_rng(0)

    def share_clear(shift):
        cells = (
            CellActivations(clean=0 * gaps, gaps=gaps, is_positive=None, originals=np.arange(6), rounding=0)
            for gaps in rng.normal(size=(1000, 6, directions)) + shift
        )
        return np.mean([cell.means_differ_clearly() for cell in cells])

    assert share_clear(0) < 0.07  # 5%, and three standard errors of this count
    assert share_clear(0.8) > 0.9 or directions < 60


def test_a_file_gives_the_same_and_shows_damage(tmp_path):
    path = tmp_path / "found.safetensors"
    found = find(planted.model(), planted.task(count=8), STR, replace(LAST, at=[0, -1]), steps=np.int64(3), by="used")
    found.save(path)
    loaded = pk.Subspaces.load(path)
    assert (repr(loaded), loaded.methods(), loaded.empty) == (repr(found), found.methods(), [(1, 0)])
    assert loaded[1, -1].matrix.equal(found[1, -1].matrix) and (loaded.losses[1, -1] == found.losses[1, -1]).all()
    assert tiny.sweep(planted.model(), planted.task(count=8), STR, LOGITS, loaded).effect[0, 1]
    with refused("Subspaces.load"):
        pk.Result.load(path)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with refused("checksum"):
        pk.Subspaces.load(path)


def test_the_loss_curves_are_drawn():
    found = find(tiny.shared("llama"), TASK, STR, MAP, steps=3)
    panels = found.plot().axes[:2]
    assert [line.get_ydata().tolist() for line in panels[1].lines] == [found.losses[n, "last"].tolist() for n in (1, 2)]
    with refused("trains nothing"):
        means().plot()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": TASK[3:]}, "Example 0.*only kept example whose 'colour' is 'red'"),
        ({"task": TASK[[3, 3, 3, 4, 5]]}, "Example 0.*only kept example whose 'colour' is 'red', copies aside"),
        ({"task": pk.Task([*TASK, replace(TASK[0], meta={"colour": np.nan})])}, "Example 8.*None or NaN as its"),
        ({"task": pk.Task([*TASK, replace(TASK[0], prompt="cat sat on")])}, "Example 8.*is its first token"),
        ({"by": "same"}, "'same' is 1 in every kept example"),
        ({"by": "animal"}, "exactly two classes.*'cat', 'dog', 'bird' and 'fish'"),
        ({"by": "color"}, "Example 0.*has no 'color' in its meta.*colour"),
        ({"toward": "Red"}, "Did you mean 'red'"),
        ({"by": None}, "Without by=.*has no such run"),
        ({"by": None, "method": "probe"}, "A probe tells two classes apart"),
        ({"by": None, "toward": "red"}, "toward= names one of two classes"),
        ({"method": "das"}, "DAS swaps between.*None has no such run"),
        ({"method": "das", "corruption": pk.MeanAblation()}, "MeanAblation has no such run"),
        ({"method": "das", "corruption": STR, "rank": 33}, "rank is 33.*width of 32"),
        ({"method": "das", "learning_rate": np.nan}, "learning_rate must be a positive number"),
        ({"rank": 2}, 'rank= belongs to method="das"'),
        ({"C": 1}, 'C= belongs to method="probe"'),
        ({"checkpoint": "folder"}, "Unknown option of find_directions 'checkpoint'"),
        ({"patcher": pk.SlidingWindow(2)}, "cells of a SingleLayer"),
        ({"patcher": pk.SingleLayer("pattern")}, "has no directions"),
        ({"patcher": pk.SingleLayer("resid_pre", "all")}, "Example 0.*single tokens"),
        ({"patcher": pk.SingleLayer("resid_pre", "continuation")}, "single tokens"),
        ({"patcher": pk.SingleLayer("resid_pre", 0)}, "same mean in every cell"),
    ],
)
def test_refusals(changes, message):
    arguments = {"task": TASK, "corruption": None, "patcher": MAP, "method": "mean", "by": "colour"}
    with refused(message):
        find(tiny.shared("llama"), **arguments | changes)


def test_the_mean_of_mirrored_pairs_is_refused():
    mirrored = [replace(e, prompt=e.counterfactual, counterfactual=e.prompt) for e in TASK]
    uneven = [*TASK, *mirrored[1:]]
    for task in map(pk.Task, ([*TASK, *mirrored], uneven, uneven * 200)):  # copies are no further evidence
        with refused("within sampling error of zero in every cell"):
            find(tiny.shared("llama"), task, STR, MAP, method="mean")
