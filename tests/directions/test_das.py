"""Training against bare hooks, which run one cell on one prompt at a time."""

from dataclasses import replace
from unittest import mock

import numpy as np
import planted
import pytest
import reference
import tiny
import torch
from counting import passes
from planted import find
from prompts import refused
from tiny import GN, STR

import patchkit as pk
from patchkit.methods.das import Das
from patchkit.runtime.attention import StreamAttention

MAP = pk.SingleLayer("resid_post", [-3, "last"], layers=[0, 1])
UNEQUAL = pk.Example("a red cat sat in", "New York", counterfactual="a big red dog sat in", foil="Rome")


def first_step(model, examples, patcher, **options):
    """What was found, and the weights of its cells with their gradient, as the optimizer first saw them."""
    seen = []
    step = torch.optim.Adam.step

    def spy(self):
        (weights,) = self.param_groups[0]["params"]
        seen.append((weights.detach().clone(), weights.grad.clone()))
        step(self)

    with mock.patch.object(torch.optim.Adam, "step", spy):
        found = find(model, pk.Task(examples), STR, patcher, steps=1, rank=2, **options)
    return found, *seen[-1]


def bare_loss(model, example, site, layer, at, weights, target):
    module, is_input, _ = reference._locate(model, site, layer)
    encode = tiny.tokenizer().encode
    clean, corrupted = encode(example.prompt), encode(example.counterfactual)

    def run(prompt, tail, change):
        """`change` gets the token, and if that is the last, all that follow it."""
        rows = slice(len(prompt) - 1, None) if at == "last" else slice(len(prompt) + at, len(prompt) + at + 1)

        def apply(value):
            tensor = value[0] if isinstance(value, tuple) else value
            flat = tensor.reshape(-1, tensor.shape[-1])
            changed = torch.cat([flat[: rows.start], change(flat[rows]), flat[rows.stop or len(flat) :]])
            return (changed.view_as(tensor), *value[1:]) if isinstance(value, tuple) else changed.view_as(tensor)

        pre, post = module.register_forward_pre_hook, module.register_forward_hook
        with pre(lambda _, args: apply(args)) if is_input else post(lambda _, __, output: apply(output)):
            logits = model.eval()(torch.tensor([prompt + tail[:-1]], device=model.device), use_cache=False).logits
        return logits[0, len(prompt) - 1 :].log_softmax(-1)

    def score(option):
        tail = encode(f"{example.prompt} {option}")[len(clean) :]
        source = []
        with torch.no_grad():
            run(clean, tail, lambda rows: source.append(rows.clone()) or rows)
        patched = run(corrupted, tail, lambda rows: rows + (source[0] - rows) @ torch.linalg.pinv(weights) @ weights)
        if target == "answer":
            return patched[range(len(tail)), tail].sum()
        with torch.no_grad():
            whole = run(corrupted, tail, lambda _: source[0])
        return (whole.exp() * (whole - patched)).sum()

    scores = torch.stack([*map(score, [example.answer] if isinstance(example.answer, str) else example.answer)])
    return -scores.logsumexp(0) if target == "answer" else scores.mean()


def assert_equals_bare_hooks(model, examples, patcher, target, bare_model=None, **options):
    found, weights, gradients = first_step(model, examples, patcher, target=target, **options)
    assert len(found) == len(weights) == len(patcher.layers) * len(patcher.at)
    for (layer, at), own, gradient in zip(found, weights, gradients, strict=True):
        own = own.clone().requires_grad_()
        loss = sum(bare_loss(bare_model or model, e, patcher.site, layer, at, own, target) for e in examples)
        (expected,) = torch.autograd.grad(loss / len(examples), own)
        assert found.losses[layer, at][0] == pytest.approx(loss.item() / len(examples), rel=1e-3, abs=1e-5)
        torch.testing.assert_close(gradient, expected, rtol=0, atol=1e-3 * expected.abs().max().item() + 1e-5)
    return found


@pytest.mark.parametrize("family", [*tiny.CONFIGS, *tiny.RECURRENT])
def test_one_steps_gradient_equals_bare_hooks(family):
    model = tiny.shared(family)
    found = assert_equals_bare_hooks(model, tiny.EXAMPLES[:3:2], MAP, "whole")
    assert family in tiny.RECURRENT or (found.origin.tier, found.warnings) == (tiny.fastest_tier(model), [])


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "mlp_out", "head", "v", "neuron"])
def test_each_site_on_an_unequal_pair(site):
    patcher = pk.SingleLayer(site, [-3, "last"], layers=[1])
    assert assert_equals_bare_hooks(tiny.shared("llama"), [UNEQUAL], patcher, "answer").origin.tier == "stream"


@pytest.mark.parametrize("target", ["whole", "answer"])
@pytest.mark.parametrize("options", [{}, {"engine": "plain"}, {"max_tokens": 4}])
def test_alternative_answers(target, options):
    assert_equals_bare_hooks(tiny.shared("llama"), tiny.EXAMPLES[3:], replace(MAP, at=[-2]), target, **options)


def test_half_precision_trains_in_float32_unless_told_otherwise():
    half = tiny.build("llama", dtype=torch.float16)
    found = assert_equals_bare_hooks(half, [UNEQUAL], MAP, "whole", tiny.build("llama", dtype=torch.float16).float())
    assert found.origin.precision == "float32"
    (_, _, wide), (own, _, narrow) = (first_step(half, [UNEQUAL], MAP, precision=p) for p in ("auto", "model"))
    assert own.origin.precision == "float16"
    assert torch.cosine_similarity(wide.flatten(1), narrow.flatten(1)).min() > 0.99


@pytest.mark.parametrize("corruption", [STR, GN])
def test_a_cell_depends_on_the_seed_and_not_on_its_company(corruption):
    def trained(patcher, **options):
        return find(tiny.shared("llama"), tiny.TASK, corruption, patcher, steps=3, batch_size=3, draws=2, **options)

    together = trained(MAP)
    alone = pk.SingleLayer("resid_post", layers=[-2])
    for other in trained(alone)[1], trained(MAP, max_tokens=16)[1, "last"]:
        torch.testing.assert_close(other.matrix, together[1, "last"].matrix, rtol=0, atol=1e-4)
    assert (trained(alone, seed=1)[1].matrix - together[1, "last"].matrix).abs().max() > 0.05


def test_runs_that_are_stored_a_few_at_a_time_give_the_same():
    def trained():
        return find(planted.model(), planted.task(count=12), STR, planted.LAST, steps=8)[1].matrix

    at_once = trained()
    with mock.patch("patchkit.runtime.chunk_sizes._Footprint.__call__", return_value=2**24):
        torch.testing.assert_close(trained(), at_once, rtol=0, atol=1e-5)


def test_a_step_is_one_pass_for_all_cells():
    model = tiny.shared("llama")
    find(model, tiny.TASK, STR, MAP, steps=1)
    few, more = (passes(model, lambda n=n: find(model, tiny.TASK, STR, MAP, steps=n)) for n in (2, 5))
    assert more - few == 3


def test_cells_with_nothing_to_find_are_empty_on_every_tier():
    patcher = pk.SingleLayer("resid_post", [0, -2, "last"], layers=[0, 2])
    for engine in "auto", "plain":
        found = find(tiny.shared("llama"), tiny.TASK, STR, patcher, steps=1, engine=engine)
        assert found.empty == [(0, 0), (2, 0), (2, -2)]
    assert not tiny.sweep(tiny.shared("llama"), tiny.TASK, STR, tiny.LD, found).effect[:, 0].any()
    with refused("is empty, since the two runs do not differ"):
        found[0, 0]
    with refused("nothing to find"):
        find(tiny.shared("llama"), tiny.TASK, STR, replace(patcher, at=0))


def test_the_model_is_left_alone(model):
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    with torch.inference_mode():
        find(model, tiny.TASK, STR, MAP, steps=2)
    assert model.training and all(w.requires_grad and w.equal(before[name]) for name, w in model.named_parameters())
    assert [w.grad.unique().tolist() for w in model.parameters() if w.grad is not None] == [[1]]


def test_given_patches_and_hooks_hold_in_training(model):
    hooked = tiny.build("llama")
    hooked.model.layers[2].mlp.register_forward_hook(lambda _, __, output: 0 * output)
    given = [pk.Patch("mlp_out", 2, at="all", value=pk.ZeroAblation())]
    assert_equals_bare_hooks(model, [UNEQUAL], MAP, "whole", hooked, given=given)
    assert_equals_bare_hooks(hooked, [UNEQUAL], MAP, "whole")


def test_the_audit_catches_a_wrong_gradient_in_the_stream():
    attend = StreamAttention.attend

    def without_gradient_of_values(self, module, query, key, value, *args, **kwargs):
        return attend(self, module, query, key, value.detach(), *args, **kwargs)

    with mock.patch.object(StreamAttention, "attend", without_gradient_of_values):
        found = assert_equals_bare_hooks(tiny.shared("llama"), tiny.EXAMPLES[:1], MAP, "answer")
    assert found.origin.tier == "rows" and '"stream" way of running did not fit' in repr(found)


def test_a_module_that_passes_no_gradient_is_refused(model):
    model.model.layers[2].mlp.register_forward_hook(lambda _, __, output: output.detach())
    with refused('passes no gradient back.*method="mean"'):
        find(model, tiny.TASK, STR, MAP)


def test_a_loss_that_becomes_nan_names_its_cell_and_example(model):
    with torch.no_grad():
        model.lm_head.weight[7] = np.nan
    with refused(r"Example \d.*became NaN or infinite at layer 0, position -3, in step 1"):
        find(model, tiny.TASK, STR, MAP)


def test_running_out_of_memory_loses_no_step():
    expected = find(tiny.shared("llama"), tiny.TASK, STR, MAP, steps=4)
    gradient = Das.gradient
    failures = iter([False, False, True])

    def fail_once(self, chunk, samples, weights, aims):
        if aims is not None and next(failures, False):
            raise torch.OutOfMemoryError
        return gradient(self, chunk, samples, weights, aims)

    with mock.patch.object(Das, "gradient", fail_once):
        found = find(tiny.shared("llama"), tiny.TASK, STR, MAP, steps=4)
    torch.testing.assert_close(found[0, "last"].matrix, expected[0, "last"].matrix, rtol=0, atol=1e-4)
