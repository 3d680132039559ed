"""Titles, displays, warnings and methods paragraphs say what ran."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from made_up import result, said
from peft import LoraConfig, get_peft_model
from tiny import DEVICE, EXAMPLES, GN, LD, STR, TASK, build, compare, edges, faithfulness, sweep, tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import patchkit as pk

P = pk.Probability()
SHORT = pk.Task([EXAMPLES[0], pk.Example("a big red bird saw", "the", counterfactual="a big red cat saw", foil="a")])
MOVED = pk.Example("Ann met the big dog in", "a", counterfactual="the big dog met Ann in", foil="the")
CODE = re.compile(r"<lambda>|\w=|None|\w_\w|[a-z][A-Z][a-z]+[A-Z]|\w\(\)|Ablation|Patch\(|SingleLayer|Grid|tensor\[")
FACTS = "patches", "given_patches", "grid", "corruption_facts", "metric_facts", "model_facts", "task_facts"
VECTOR = torch.linspace(-1, 1, 32)


def methods(found):
    paragraph = found.methods().partition(" [Warning")[0]
    assert not CODE.search(paragraph), paragraph
    return paragraph


def title(found):
    return " ".join(found.plot().axes[0].get_title().split())


def as_released(found, path):
    """What 0.2.0 would have saved of this sweep."""
    newer = {*FACTS, "sample", "example_facts", "summed", "unequal_pairs"}
    replace(found, info={name: value for name, value in found.info.items() if name not in newer}).save(path / "old")
    return pk.Result.load(path / "old")


def steer(strength):
    return [pk.Patch("resid_pre", 1, value=lambda current, other: current + strength * VECTOR.to(current))]


def test_an_ablation_that_writes_nothing_is_not_said_to_ablate(model, tmp_path):
    steered = sweep(model, SHORT, pk.ZeroAblation(), LD, pk.Grid({"strength": [1, 2]}, steer))
    assert "changed block inputs in layer 1 at the last token with a function of our own" in methods(steered)
    assert title(steered).startswith("Steer: block inputs at the last token changed by a function 2 examples")
    grid = pk.Grid({"layer": [0, 1]}, lambda layer: [pk.Patch("resid_post", layer, value=VECTOR)])
    moved = sweep(model, SHORT, pk.ZeroAblation(), LD, grid)
    assert "in layers 0 and 1 (one at a time) at the last token with values that we supplied" in methods(moved)
    for found in steered, moved:
        assert "ablat" not in methods(found) + title(found) + said(found).partition("Warning")[0]
        assert "the fall, from the clean run to the patched run" in methods(found) and "lost" in said(found)
    assert "ablat" not in title(as_released(moved, tmp_path)) + methods(as_released(moved, tmp_path))
    zeroed = sweep(model, SHORT, pk.ZeroAblation(), LD)
    assert "set MLP outputs at the last token to zero" in methods(zeroed) and "zero ablation" in title(zeroed)


def test_with_no_corruption_an_effect_is_a_change(model):
    grid = pk.Grid({"strength": [0, 0.5, 4]}, steer, name="steering towards cats")
    both = compare(model, SHORT, [None], [LD, pk.KLDivergence()], grid)
    change, divergence = both.values()
    assert said(change).startswith("Result: change in logit difference (logits), with no corruption")
    assert "the rise, from the clean run to the patched run" in methods(change)
    assert title(change).startswith("Steering towards cats: block inputs")
    assert "KL(clean ‖ patched)" in methods(divergence) and divergence.effect[2] > 0
    assert "corrupted" not in said(change) + methods(change) + said(both.summary())
    assert re.findall(r"^([\d.]+) ", repr(change), re.MULTILINE) == ["0", "0.5", "4"]

    def share(clean, corrupted, patched):
        return pk.Ratio(patched.logprob, clean.logprob - corrupted.logprob)

    with pytest.raises(pk.PatchkitError, match="With no corruption the clean run stands in"):
        sweep(model, SHORT, None, share, grid)


def test_a_sum_of_layers_is_not_a_window(model, tmp_path):
    summed = sweep(model, SHORT, STR, LD).summed(3)
    for found in summed, as_released(summed, tmp_path):
        assert "the sum of the effects in a window of 3 layers" in methods(found) and "together" not in methods(found)
        assert "summed over 3 layers" in title(found) and "across" not in title(found)
    assert "which were patched together" in methods(sweep(model, SHORT, STR, LD, pk.SlidingWindow(3)))


@pytest.mark.parametrize("noise", [pk.GaussianNoise(np.float32(2)), pk.GaussianNoise(std=0.5, span="last")])
def test_a_released_file_keeps_the_settings_of_its_noise(model, noise, tmp_path):
    found = sweep(model, SHORT, noise, LD, draws=1)
    assert as_released(found, tmp_path).info["corruption_facts"] == found.info["corruption_facts"]


def test_a_knockout_names_its_keys(model, tmp_path):
    grid = pk.Grid({"layer": [0, 1]}, lambda layer: [pk.Patch("pattern", layer + n, keys="key") for n in (0, 1)])
    found = sweep(model, SHORT, pk.ZeroAblation(), P, grid)
    blocked = 'blocked attention from the last token to the "key" span in layers 0 to 2 (up to 2 at a time)'
    assert blocked in methods(found) and 'the "key" span was "cat"' in methods(found)
    assert title(found).startswith('Blocking attention from the last token to the "key" span')
    assert "we patched attention patterns under zero ablation." in methods(as_released(found, tmp_path)), (
        "its keys are unknown"
    )


def test_restoring_is_told_apart_from_holding(model):
    def restore(mlps, layer):
        held = [pk.Patch("mlp_out", later, at="key", value="corrupted") for later in range(layer, 3)]
        return [pk.Patch("resid_pre", layer, at="key", value="clean"), *(held if mlps == "severed" else [])]

    found = sweep(model, SHORT, GN, P, pk.Grid({"MLPs": ["free", "severed"], "layer": [0, 1]}, restore), draws=1)
    assert "replaced block inputs in layers 0 and 1 (one at a time)" in methods(found)
    assert 'where "MLPs" was "severed", we held MLP outputs in layers 0 to 2' in methods(found)
    assert "held" not in methods(found.sel(MLPs="free")) + title(found.sel(MLPs="free"))


def test_the_paragraph_has_the_data_and_the_given_patches(model, tmp_path):
    given = [pk.Patch("head", 1, unit=head, at="all", value=pk.MeanAblation(SHORT)) for head in (0, 2)]
    found = sweep(model, TASK, STR, lambda clean, corrupted, patched: patched.logprob, given=given)
    for fact in [
        'One prompt was "the cat sat on", with the answer "the", the foil "a" and the counterfactual "the dog sat on"',
        "up to 2 answers",
        "replaced the outputs of heads 1.0 and 1.2 at all tokens with the mean",
        '2 reference prompts (such as "the cat sat on")',
        "a metric of our own",
    ]:
        assert fact in methods(found)
    assert "answers" not in methods(found.sel(example=[1])) and '"the cat sat on", with' not in methods(
        found.sel(example=[1])
    )
    assert "we patched head outputs." in methods(as_released(found, tmp_path))
    assert json.loads(json.dumps(facts := [found.info[name] for name in FACTS])) == facts


def test_a_built_in_task_is_named_in_words():
    task = pk.tasks.arithmetic("+", n=6, shots=2, seed=3)[:2]
    words = methods(result([[1.0], [2.0]], task_facts=task.facts))
    assert (
        'arithmetic task (part of 6 generated with the operator "+", 2 solved examples' in words and "seed 3" in words
    )


def test_the_paragraph_has_hooks_and_the_adapters_that_are_on():
    adapted = get_peft_model(build("llama"), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    assert "with one LoRA adapter of rank 2" in methods(sweep(adapted, SHORT, STR, LD))
    with adapted.disable_adapter(), adapted.model.model.norm.register_forward_hook(lambda *_: None):
        words = methods(sweep(adapted, SHORT, STR, LD))
    assert "adapter" not in words and "Hooks or custom code on 1 of its modules" in words


@pytest.mark.parametrize(
    ("patcher", "fact"),
    [
        (pk.SingleLayer(), "The patches covered those tokens."),
        (pk.SingleLayer(onward=False), "The patches did not cover those tokens."),
        (pk.SingleLayer(at=slice(-2, None)), "MLP outputs at the last 2 tokens"),
        (pk.SingleLayer(at=["key", "last"], value=pk.ZeroAblation()), '"key" span did not cover those tokens.'),
    ],
)
def test_the_paragraph_says_what_was_done_after_the_prompt(model, patcher, fact):
    found = sweep(model, TASK, STR, P, patcher)
    assert fact in methods(found) and "In 3 examples an answer or foil had several tokens" in methods(found)
    assert "those tokens" not in methods(found.sel(example=[0]))


def test_a_circuit_has_its_size_and_selection_and_a_ladder_its_order(model):
    heads = sweep(model, SHORT, STR, LD, pk.SingleLayer("head", "all"))
    words = methods(faithfulness(model, SHORT, STR, LD, heads.circuit(3)))
    assert "had 3 attention heads: we selected the 3 of 12 components with the largest absolute effects" in words
    ladder = faithfulness(model, SHORT, STR, LD, heads.circuits([1, 2, 3, 5, 8, 12]))
    assert re.findall(r"^(\d+) ", repr(ladder), re.MULTILINE) == ["1", "2", "3", "5", "8", "12"]
    assert "1, 2, 3, 5, 8 and 12" in methods(ladder)


def test_positions_that_were_patched_together_are_no_member_of_a_circuit(model):
    found = sweep(model, SHORT, STR, LD, pk.SingleLayer(at=[0, ["key", "last"]]))
    with pytest.raises(pk.PatchkitError, match=r"'key \+ last' is several that were patched together"):
        found.circuit(1)


def test_the_display_says_that_one_unequal_pair_changed_the_path(model):
    longer = pk.Example("the cat sat in", "the", counterfactual="the big dog sat in", foil="a")
    found = edges(model, pk.Task([*SHORT, longer], align=True), STR, LD, steps=2)
    for words in said(found), methods(found):
        assert "over the components' outputs (not the input embeddings, since token counts differ in 1 pair)" in words


def test_moved_words_are_counted_wherever_positions_pair_them(model):
    def is_flagged(found):
        return any("In 1 of 3 examples, unchanged words stand at other tokens" in own for own in found.warnings)

    task = pk.Task([*SHORT, MOVED])
    both = compare(model, task, {"swap": STR, "noise": GN}, {"LD": LD}, pk.SingleLayer(at="all"), draws=1)
    assert is_flagged(both["swap", "LD"]) and not is_flagged(both["noise", "LD"])
    assert is_flagged(edges(model, task, STR, LD, method="attribution"))
    assert is_flagged(faithfulness(model, task, STR, LD, pk.Circuit([pk.Patch("mlp_out", 0, at="all")])))
    assert is_flagged(sweep(model, task, STR, LD, pk.SingleLayer("pattern"))), "its columns pair by position"
    assert not is_flagged(sweep(model, pk.Task([*SHORT, MOVED], align=True), STR, LD, pk.SingleLayer(at="all")))


def test_what_the_text_hides_is_a_warning(model):
    zeroed = partial(sweep, model, corruption=pk.ZeroAblation(), metric=P)
    merging = zeroed(pk.Task([pk.Example("the cat met Ann", ["a", "."], separator="")]))
    assert any("1 of the listed answers" in warning and "token_ids=True" in warning for warning in merging.warnings)
    assert "We left out 1 of the listed answers and foils" in methods(merging)
    spaced = zeroed(pk.Task([pk.Example("the\xa0cat sat on", "the"), EXAMPLES[0]]))
    assert "1 of 2 examples hold no-break spaces" in said(spaced) and "no-break" not in said(spaced.sel(example=[1]))


def test_the_paragraph_has_the_quantization(tmp_path):
    pytest.importorskip("bitsandbytes", reason="It has no build for some platforms.")
    build("llama", hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True)
    quantized = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)
    assert "quantized to 4 bits with bitsandbytes" in sweep(quantized, SHORT, STR, LD).methods()


def test_a_dropped_tier_is_a_warning():
    (warning,) = result([[1.0]], audits_failed={"stream": "It gives NaN."}).warnings
    assert '"stream"' in warning and "slower" in warning and "It gives NaN." in warning


def test_each_continuation_has_a_line_of_its_own(model):
    options = {"tokenizer": tokenizer(), "progress": False}
    found = pk.predict(model, SHORT[:1], corruption=STR, patches=[pk.Patch("mlp_out", 0)], new_tokens=3, **options)
    lines = repr(found).splitlines()[-3:]
    assert [line.split()[0] for line in lines] == ["clean", "corrupted", "patched"]
    assert all(repr(found[run][0].text) in line for run, line in zip(found.runs, lines, strict=True))
