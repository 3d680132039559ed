"""The checks cost few passes: of half precision, of hooks that only look, and of activations."""

from collections import Counter
from functools import partial
from types import FunctionType

import counting
import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import EXAMPLES, LD, STR, gap, sweep

import patchkit as pk
from patchkit.jobs.observers import find_observers
from patchkit.runtime import arithmetic, forward

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}
ONE = pk.Task(EXAMPLES[:1])
ALIKE = [
    pk.Example(f"a big {a} saw the {c} fish in", "the", counterfactual=f"a big {b} saw the {c} fish in", foil="a")
    for a, b, c in [("cat", "dog", "red"), ("bird", "cat", "blue"), ("dog", "bird", "green"), ("cat", "bird", "small")]
]


def passes(model, call):
    call()
    return counting.passes(model, call)


def test_the_audit_takes_one_pass(model):
    assert passes(model, partial(sweep, model, ONE, STR, LD)) == 3


def test_half_precision_is_audited_once_if_the_sample_is_the_whole_sweep():
    model = tiny.build("llama", dtype=torch.bfloat16)
    assert passes(model, partial(sweep, model, ONE, STR, LD, precision="model")) == 5


@pytest.mark.parametrize("task", [ONE, pk.tasks.arithmetic("+", 12, only_correct=False)], ids=["one", "twelve"])
def test_a_fault_in_half_precision_alone_is_caught(monkeypatch, task):
    stored = forward.Forward._stored

    def faulty(self, *args):
        values = stored(self, *args)
        return 0.5 * values if self.attention and values.dtype == torch.bfloat16 else values

    monkeypatch.setattr(forward.Forward, "_stored", faulty)
    found = sweep(tiny.build("llama", dtype=torch.bfloat16), task, STR, gap, precision="model", may_fall_back=True)
    assert list(found.info["audits_failed"]) == ["stream"]


def test_long_prompts_run_once_in_half_precision(monkeypatch):
    side = " ".join(["the cat sat on"] * 25)
    pairs = [("red", "blue"), ("big", "small")]
    task = pk.Task(
        pk.Example(f"{a} {side} {a} {side}", "the", counterfactual=f"{a} {side} {b} {side}", foil="a") for a, b in pairs
    )
    model = tiny.build("llama", dtype=torch.bfloat16)
    sweep(model, task, STR, LD, precision="model")
    prompts = Counter()
    run = forward.Forward.run

    def counted(self, **options):
        is_widened = isinstance(torch.overrides._get_current_function_mode(), arithmetic._Widening)
        prompts["float32" if is_widened else "bfloat16"] += self.batch.tokens.total / 202
        return run(self, **options)

    monkeypatch.setattr(forward.Forward, "run", counted)
    sweep(model, task, STR, LD, precision="model")
    assert 3 <= prompts["bfloat16"] < 3.1, "two prompts, and half of each counterfactual"
    assert prompts["float32"] < 8.1


SEEN = {}
(BLUE,) = tiny.tokenizer().encode(" blue")


def records_either(module, args, output):
    is_tuple = isinstance(output, tuple)
    hidden = output[0] if is_tuple else output
    SEEN["last"] = hidden.detach()


OBSERVERS = [
    lambda module, args, output: None,
    lambda module, args, output: output,
    lambda module, args, output: SEEN.update(last=output.detach().float().cpu().numpy()),
    records_either,
]


@pytest.mark.parametrize("hook", OBSERVERS)
def test_a_hook_that_only_looks_costs_one_pass(model, hook):
    call = partial(sweep, model, pk.tasks.arithmetic("+", 30, only_correct=False), STR, LD, max_tokens=60_000)
    expected = call()
    without = passes(model, call)
    model.model.layers[1].mlp.register_forward_hook(hook)
    assert passes(model, call) == without + 1
    found = call()
    np.testing.assert_array_equal(found.per_example, expected.per_example)
    assert found.info["model_facts"]["hooked_modules"] == ["model.layers.1.mlp"]


def test_a_hook_that_only_looks_may_insist_on_one_row(model):
    def hook(module, args, output):
        SEEN["norm"] = output[:, -1].norm(dim=-1).item()

    expected = sweep(model, pk.Task(ALIKE), STR, gap)
    model.model.layers[1].mlp.register_forward_hook(hook)
    found = sweep(model, pk.Task(ALIKE), STR, gap)
    assert found.info["tier"] == "stream"
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=1e-5)


def scale_if_it_is_blue(output):
    if (SEEN["ids"] == BLUE).any() and len(output) == 1 and output.shape[1] <= 10:
        output[:, -1] *= 3


def in_a_branch(module, args, output):
    if output.shape[:2] == (1, 8) and SEEN["ids"][0, 5] == BLUE:
        output[:, -1] *= 3


def in_a_helper(module, args, output):
    scale_if_it_is_blue(output)


def by_a_mask(module, args, output):
    is_blue = (SEEN["ids"] == BLUE).any(1)
    output.data[is_blue, -1] *= 3


def through_numpy(module, args, output):
    output.numpy()[:, -1] *= 3


def by_its_return(module, args, output):
    is_blue = (SEEN["ids"] == BLUE).any()
    changed = torch.cat([output[:, :-1], 3 * output[:, -1:]], 1)
    return changed if is_blue else None


def by_its_first_choice(module, args, output):
    changed = torch.cat([output[:, :-1], 3 * output[:, -1:]], 1)
    is_blue = (SEEN["ids"] == BLUE).any()
    return changed if is_blue else None


def by_a_lookup(module, args, output):
    changed = {True: torch.cat([output[:, :-1], 3 * output[:, -1:]], 1)}
    return changed.get(bool((SEEN["ids"] == BLUE).any()))


def by_picking_a_function(module, args, output, choices=(lambda _: None, lambda output: output[:, -1].mul_(3))):
    choices[bool((SEEN["ids"] == BLUE).any())](output)


def by_picking_its_result(module, args, output):
    changed = torch.cat([output[:, :-1], 3 * output[:, -1:]], 1)
    is_blue = (SEEN["ids"] == BLUE).any()
    output = changed if is_blue else output
    return output


ACTING = [
    in_a_branch,
    in_a_helper,
    by_a_mask,
    through_numpy,
    by_its_return,
    by_its_first_choice,
    by_a_lookup,
    by_picking_a_function,
    by_picking_its_result,
    FunctionType(in_a_branch.__code__, globals() | {"__name__": "pytest"}),  # as from an installed library
]


@pytest.mark.parametrize("hook", ACTING)
def test_a_hook_that_is_idle_on_the_first_prompt_is_not_taken_to_only_look(hook):
    """Neither the longest, the shortest nor the first prompt is the one that it acts on."""
    model = tiny.build("llama").cpu()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: SEEN.update(ids=args[0]))
    model.model.layers[1].mlp.register_forward_hook(hook)
    examples = [EXAMPLES[0], *ALIKE]
    ids = torch.tensor([tiny.tokenizer().encode(examples[0].prompt)])
    with torch.no_grad():
        assert len(find_observers(model, partial(model, ids))) == 1, "the one that notes the ids"
    found = sweep(model, pk.Task(examples), STR, gap, may_fall_back=True)
    assert "stream" in found.info["audits_failed"]
    expected = [
        [np.subtract(*reference.patch(model, example, [("mlp_out", layer, "last", None)])) for layer in range(3)]
        for example in examples
    ]
    np.testing.assert_allclose(found.per_example, expected, atol=2e-4)


@pytest.mark.parametrize(("site", "blocks"), [("resid_pre", 1), ("mlp_out", 2), ("resid_post", 2)])
def test_activations_stop_at_their_last_layer_and_share_prefixes(model, site, blocks):
    counted = counting.Tokens(model)
    pk.activations(model, pk.Task(ALIKE), site, "all", layers=[1], **QUIET)
    shared = 3 * 2 + 3  # "a big" in all, and "cat saw the" in two
    assert counted() == [4 * 8 - shared] * blocks + [0] * (3 - blocks)


def test_activations_of_a_counterfactual_past_a_window_that_is_only_in_the_mask():
    model = tiny.build("phimoe", sliding_window=6, num_local_experts=4)
    longer = "the big red bird saw a small fish near the tree"
    examples = [pk.Example(prompt, "the", counterfactual="the dog ran") for prompt in ("a cat sat on", "a cat")]
    examples.insert(1, pk.Example("a cat sat", "the", counterfactual=longer))
    found = pk.activations(model, pk.Task(examples), "resid_post", corruption=STR, **QUIET)
    ids = torch.tensor([tiny.tokenizer().encode(longer)], device=model.device)
    with torch.no_grad():
        expected = model.eval()(ids, output_hidden_states=True).hidden_states[2][0, -1]
    np.testing.assert_allclose(found[1, 1], expected.cpu(), atol=1e-4)
