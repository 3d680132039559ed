"""The sites of a mixture of experts: values, skipped cells, estimates and what is stored."""

from random import Random

import interventions
import numpy as np
import pytest
import reference
import tiny
import torch
import writing
from patching import ALIGNED, MEAN, RESAMPLE, UNEQUAL, ZERO, blend, check
from shrink import tiny_model
from tiny import EXAMPLES, LD, STR, TASK, gap, sweep
from torch.utils._python_dispatch import TorchDispatchMode

import patchkit as pk
from patchkit.methods.exact import Exact
from patchkit.models.inspection import inspect_model
from patchkit.models.terms import Terms, dot
from patchkit.runtime.engine import TIERS, Engine

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}
EXPERTS, ROUTERS = pk.SingleLayer("expert", "all"), pk.SingleLayer("router", "all")
SHORT = pk.Task(EXAMPLES[:1])
PROMPT = interventions.encode(EXAMPLES[0].prompt)


def mixtral(**settings):
    return tiny.shared("mixtral-sparse", **settings)


def also_the_third(weights, _):
    return weights + 0.5 * (torch.arange(weights.shape[1], device=weights.device) == 2)


@pytest.mark.parametrize("family", [family for family in tiny.MIXTURES if family != "flex_olmo"])
def test_all_experts_together_are_the_mlp_but_for_a_shared_one(family):
    model = tiny.shared(family)
    mlp = model.model.layers[2].mlp
    terms, weights, whole = (
        pk.activations(model, SHORT, site, "all", layers=[2], **QUIET)[0, 0] for site in ("expert", "router", "mlp_out")
    )
    assert (terms.dims, weights.dims) == (("position", "expert", "feature"), ("position", "expert"))
    shared = [torch.zeros(())]
    with getattr(mlp, "shared_experts", torch.nn.Identity()).register_forward_hook(lambda *c: shared.append(c[-1][0])):
        expected = reference.recorded(model, PROMPT, [("router", 2), ("expert", 2)])
    assert len(shared) == 1 + (family == "deepseek_v3")
    np.testing.assert_allclose(terms.sum("expert") + shared[-1].cpu().numpy(), whole, atol=1e-5)
    np.testing.assert_allclose(terms, torch.stack(expected["expert", 2], 1).cpu(), atol=1e-5)
    np.testing.assert_allclose(weights, expected["router", 2][0].cpu(), atol=1e-5)
    assert ((weights != 0).sum("expert") == 2).all()


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_every_value_equals_bare_hooks(implementation):
    model = tiny.build("gpt_oss-sparse")
    model.set_experts_implementation(implementation)
    rng = torch.Generator().manual_seed(0)
    span = pk.Directions(torch.randn(3, 8 * 32, generator=rng)).together
    corrupted = interventions.encode(ALIGNED[1].counterfactual)
    chosen = int(reference.recorded(model, corrupted, [("router", 2)])["router", 2][0][-1].argmax())
    of_experts = [(value, unit) for value in (None, ZERO, MEAN, RESAMPLE, blend) for unit in (None, chosen)]
    of_experts += [(torch.randn(32, generator=rng), 3), (span, None)]
    cells = [[pk.Patch("expert", 2, at="all", unit=unit, value=value)] for value, unit in of_experts]
    of_routers = None, RESAMPLE, also_the_third, torch.eye(8)[:2]
    cells += [[pk.Patch("router", 2, at="all", value=value)] for value in of_routers]
    assert (check(model, ALIGNED, cells) > 1e-4).all()


def test_steering_and_values_from_elsewhere_equal_bare_hooks():
    model = mixtral()
    other = tiny.shared("olmoe")
    vector = torch.linspace(-1, 1, 32)
    cells = [[pk.Patch("expert", 1, unit=unit, value=pk.Steer(vector, 2))] for unit in (0, 5)]
    cells += [[pk.Patch("expert", 1, unit=5, at="all", value=pk.Directions(vector[None]).removed)]]
    for site in tiny.OF_MIXTURES:
        array = pk.activations(other, pk.Task(ALIGNED), site, "all", **QUIET)
        values = pk.From(other), pk.From(at=1), array
        cells += [[pk.Patch(site, 1, at="all", value=value)] for value in values]
    cells += [[pk.Patch("expert", 2, unit=unit, value=pk.From(other))] for unit in range(8)]
    assert (check(model, ALIGNED, cells) > 1e-4).sum() > len(cells) - 8


@pytest.mark.parametrize("family", ["gpt_oss-sparse", "deepseek_v3"])
def test_generated_text_equals_bare_hooks(family):
    """A new token may choose an expert that no token of the prompt did."""
    cells = [[pk.Patch("expert", 2, unit=unit, value=ZERO)] for unit in range(8)]
    cells += [[pk.Patch(site, 1, at="all")] for site in tiny.OF_MIXTURES]
    cells += [[pk.Patch("expert", 1, unit=3)], [pk.Patch("router", 2, value=also_the_third)]]
    assert writing.check(tiny.shared(family), ALIGNED[1:], cells).info["tier"] == "stream"


def test_patched_holds_them_in_the_users_call_with_gradients(monkeypatch):
    model = tiny.build("deepseek_v3").eval()
    vector = torch.linspace(-1, 1, 32, device=model.device).requires_grad_()
    patches = [
        pk.Patch("router", 1, at="all", value=also_the_third),
        pk.Patch("expert", 1, at="all", unit=2, value=pk.Steer(vector)),
        pk.Patch("expert", 1, at="all", unit=4, value=ZERO),
        pk.Patch("expert", 2, at="all", value=ZERO),
    ]
    tokens = torch.tensor([PROMPT], device=model.device)
    monkeypatch.delattr(Terms, "_dense")
    with pk.patched(model, patches):
        found = model(tokens).logits[0, -1].log_softmax(-1)
    with (
        reference.touching(model, "router", 1, lambda units: units[0][:, 2].add_(0.5)),
        reference.touching(model, "expert", 1, lambda units: (units[2].add_(vector), units[4].zero_())),
        reference.touching(model, "expert", 2, lambda units: [unit.zero_() for unit in units]),
    ):
        expected = model(tokens).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(own[5], vector)[0] for own in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
    assert gradients[0].abs().max() > 1e-2


def test_a_site_can_be_hooked_twice():
    model = tiny.build("mixtral-sparse").eval()
    patches = [pk.Patch("expert", 1, at="all", unit=unit, value=ZERO) for unit in range(8)]
    with pk.patched(model, patches[:4]), pk.patched(model, patches[4:]):
        found = reference.run(model, PROMPT)
    torch.testing.assert_close(found, reference.run(model, PROMPT, [("mlp_out", 1, lambda units: units[0].zero_())]))


@pytest.mark.parametrize("seed", range(8))
def test_random_cells_equal_bare_hooks(seed):
    """An earlier member reroutes a later one, and given patches change what is stored."""
    rng = Random(seed)
    examples = rng.choice([ALIGNED, UNEQUAL])
    positions = ["last", "key.last", "key.first"] + ["all", -2] * (examples is ALIGNED)
    corruption, direction = rng.choice([(STR, "denoise"), (STR, "noise"), (RESAMPLE, None)])

    def patches(count, runs):
        made = []
        for site, layer in rng.sample([(site, layer) for site in tiny.OF_MIXTURES for layer in range(3)], count):
            values = runs + ([also_the_third] if site == "router" else [ZERO, MEAN, blend])
            unit = rng.choice([None, *range(8)]) if site == "expert" else None
            made.append(pk.Patch(site, layer, at=rng.choice(positions), unit=unit, value=rng.choice(values)))
        return made

    model = tiny.shared(rng.choice(["mixtral-sparse", "flex_olmo"]))
    cells = [patches(rng.randint(1, 4), [None, None, None, "clean"]) for _ in range(3)]
    held = patches(rng.randint(0, 3), [])
    check(model, examples, cells, corruption, direction=direction, held=held, max_tokens=rng.choice([None, 9]))


@pytest.mark.parametrize("tier", TIERS, ids=lambda tier: tier.name)
def test_every_expert_on_every_tier(tier, monkeypatch):
    on = Engine.on
    monkeypatch.setattr(Engine, "on", lambda engine, _: on(engine, tier))
    cells = [[pk.Patch("expert", 1, at="all", unit=unit)] for unit in range(8)] + [[pk.Patch("router", 1, at="all")]]
    assert (check(mixtral(), ALIGNED[1:], cells) > 1e-4).sum() > 4


@pytest.mark.parametrize("corruption", [STR, ZERO], ids=["other run", "zero"])
def test_a_cell_runs_just_if_one_of_the_runs_chose_its_expert(corruption, monkeypatch):
    ran = []
    patch = Exact.patch
    monkeypatch.setattr(Exact, "patch", lambda *call: ran.extend(call[3]) or patch(*call))
    result = sweep(mixtral(), SHORT, corruption, gap, pk.SingleLayer("expert"))
    prompts = [PROMPT, interventions.encode(EXAMPLES[0].counterfactual)][: 1 + (corruption == STR)]
    taps = [("router", layer) for layer in range(3)]
    routings = [reference.recorded(mixtral(), prompt, taps) for prompt in prompts]
    is_chosen = torch.stack([sum(own[tap][0][-1] for own in routings) > 0 for tap in taps]).cpu().numpy()
    assert set(ran) == set(np.flatnonzero(is_chosen))
    assert len(set(ran)) <= result.effect.size / 2


def first_order(model, example, patch):
    """A patch's change of the MLP's output times the gradient there, as a central difference."""
    experiment = interventions.Experiment(model, ALIGNED, donor=None)
    mlp = model.model.layers[patch.layer].mlp
    outputs = []
    with mlp.register_forward_hook(lambda *call: outputs.append(call[-1])):
        experiment.gap(example), experiment.gap(example, [patch])
    before, *_, after = outputs
    gaps = []
    for step in 1e-3, -1e-3:
        with mlp.register_forward_hook(lambda *_, step=step: before + step * (after - before)):
            gaps.append(experiment.gap(example))
    return (gaps[0] - gaps[1]) / 2e-3


def test_attribution_is_the_first_order_effect():
    """Also of the experts that the run did not choose, and that a gradient by the router's weights would miss."""
    model = mixtral(dtype=torch.float64, experts_implementation="eager")
    example = pk.Example("the cat sat on", "the", counterfactual="the dog sat on", foil="a")
    patches = [pk.Patch("router", layer, at="all") for layer in range(3)]
    patches += [pk.Patch("router", 1, at=at, value=also_the_third) for at in ("all", -2, "continuation")]
    patches += [pk.Patch("expert", 1, at="all", unit=unit) for unit in (None, *range(8))]
    patches += [pk.Patch("expert", 2, unit=unit, value=value) for unit in (None, 3) for value in (ZERO, MEAN, blend)]
    patches = [
        p if p.value != MEAN else pk.Patch("expert", 2, unit=p.unit, value=pk.MeanAblation(TASK)) for p in patches
    ]
    patches += [pk.Patch("expert", 1, unit=3, value=pk.Steer(torch.linspace(-1, 1, 32), own)) for own in (1, -2)]
    grid = pk.Grid({"cell": range(len(patches))}, lambda cell: [patches[cell]])
    result = sweep(model, pk.Task([example]), STR, gap, grid, method="attribution")
    unpatched = interventions.Experiment(model, [example]).gap(example)
    expected = np.array([first_order(model, example, patch) for patch in patches])
    np.testing.assert_allclose(result.per_example[0] - unpatched, expected, atol=1e-3)
    assert (np.abs(expected) > 1e-2).sum() > 10


@pytest.mark.parametrize("method", ["attribution", "integrated"])
def test_estimates_of_the_experts_add_up_to_the_mlps(method):
    experts, mlps = (
        sweep(mixtral(), TASK, STR, LD, pk.SingleLayer(site, "all"), method=method) for site in ("expert", "mlp_out")
    )
    np.testing.assert_allclose(experts.effect.sum(1), mlps.effect, atol=1e-4)


def test_attribution_to_directions_adds_up_to_that_of_the_experts():
    axes = pk.SingleLayer("expert", "all", units=pk.Directions(torch.eye(8 * 32)))
    fine, coarse = (sweep(mixtral(), SHORT, STR, LD, own, method="attribution") for own in (axes, EXPERTS))
    np.testing.assert_allclose(fine.effect.reshape(3, 8, 32).sum(-1), coarse.effect, atol=1e-4)


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("patcher", [EXPERTS, ROUTERS], ids=["expert", "router"])
def test_half_precision_weights_in_float32_arithmetic(patcher, method):
    model = tiny.build("deepseek_v3", dtype=torch.bfloat16)
    found = sweep(model, SHORT, STR, gap, patcher, method=method, precision="float32")
    own = sweep(model, SHORT, STR, gap, patcher, method=method, precision="model")
    expected = sweep(model.float(), SHORT, STR, gap, patcher, method=method)
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=1e-4, rtol=0)
    assert own.info["precision"] == "bfloat16"


def test_a_users_hook_on_the_experts_sees_the_patched_sum():
    model = tiny.build("mixtral-sparse")
    mlp = model.model.layers[1].mlp
    with mlp.register_forward_hook(lambda *call: 2 * call[-1]):
        expected = [sweep(model, SHORT, STR, gap, EXPERTS, method=method) for method in ("exact", "attribution")]
    mlp.experts.register_forward_hook(lambda *call: 2 * call[-1])
    for method, own in zip(("exact", "attribution"), expected, strict=True):
        np.testing.assert_allclose(sweep(model, SHORT, STR, gap, EXPERTS, method=method).effect, own.effect, atol=1e-5)


def test_experts_with_an_adapter_equal_the_merged_ones():
    peft = pytest.importorskip("peft")
    weights = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=weights, init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(tiny.build("mixtral-sparse"), config)
    found = [sweep(model, SHORT, STR, gap, patcher).effect for patcher in (EXPERTS, ROUTERS)]
    merged = model.merge_and_unload()
    for patcher, own in zip((EXPERTS, ROUTERS), found, strict=True):
        np.testing.assert_allclose(own, sweep(merged, SHORT, STR, gap, patcher).effect, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("corruption", "settings", "name"),
    [
        (ZERO, {}, "ZeroAblation"),
        (MEAN, {}, "MeanAblation"),
        (STR, {"value": ZERO}, "ZeroAblation"),
        (None, {"value": pk.Steer(torch.ones(8))}, "Steer"),
        (None, {"value": pk.Directions(torch.eye(8)[:1]).removed}, "Removed"),
        (STR, {"units": pk.Directions(torch.eye(8))}, "Directions"),
    ],
)
def test_what_is_no_choice_of_experts_is_refused(corruption, settings, name):
    with pytest.raises(pk.PatchkitError, match=f"A router cannot take .*{name}"):
        sweep(mixtral(), pk.Task(ALIGNED), corruption, LD, pk.SingleLayer("router", "all", **settings))


@pytest.mark.parametrize("site", tiny.OF_MIXTURES)
def test_dense_models_and_layers_are_refused(site):
    with pytest.raises(pk.PatchkitError, match=f"has no site '{site}'"):
        sweep(tiny.shared("llama"), TASK, STR, LD, pk.SingleLayer(site))
    with pytest.raises(pk.PatchkitError, match="Choose from layers 0, 2"):
        sweep(tiny.shared("qwen3_moe"), TASK, STR, LD, pk.SingleLayer(site, layers=[1]))


def test_a_router_that_also_weighs_something_else_is_no_site():
    with torch.no_grad():
        sites = {tap.site for tap in inspect_model(tiny_model("longcat_flash"), None, [PROMPT]).places}
    assert "router" not in sites


def test_results_name_experts_and_give_circuits():
    result = sweep(mixtral(), pk.Task(ALIGNED), ZERO, gap, EXPERTS)
    assert result.dims == ("layer", "expert")
    assert "expert outputs" in result.methods()
    assert result.plot().axes[0].get_xlabel() == "expert"
    circuit = result.circuit(20)
    outside = [pk.Patch("expert", layer, at="all", unit=unit) for layer in range(3) for unit in range(8)]
    outside = [patch for patch in outside if patch not in circuit.patches]
    found = tiny.faithfulness(mixtral(), pk.Task(ALIGNED), STR, gap, {"top": circuit})
    expected = [interventions.gap(mixtral(), ALIGNED, example, outside, direction="noise") for example in ALIGNED]
    assert len(outside) == 4
    np.testing.assert_allclose(found.per_example[:, 0], expected, atol=1e-4)


class Largest(TorchDispatchMode):
    """The most numbers that any operation has put in memory."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.shape[-1:] == (32,) and not func.is_view:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(
    ("patcher", "corruption", "method"),
    [(EXPERTS, STR, "attribution"), (ROUTERS, STR, "attribution"), (EXPERTS, STR, "exact"), (EXPERTS, ZERO, "exact")],
)
def test_the_terms_of_experts_that_were_not_chosen_take_no_memory(patcher, corruption, method):
    sizes = []
    for experts in 8, 512:
        model = tiny.build("mixtral-sparse", num_local_experts=experts, experts_implementation="eager")
        with Largest() as largest:
            sweep(model, SHORT, corruption, gap, patcher, method=method, max_tokens=16)
        sizes.append(largest.size)
    assert sizes[1] <= 2 * sizes[0] < len(PROMPT) * 512 * 32


def test_an_array_of_terms_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("patchkit.runtime.device._free_on_host", lambda: 2**17)
    assert pk.activations(mixtral(), TASK, "router", "all", **QUIET).sizes["expert"] == 8
    with pytest.raises(pk.PatchkitError, match="terms of all 8 experts would take"):
        pk.activations(mixtral(), TASK, "expert", "all", **QUIET)


@pytest.mark.parametrize("seed", range(5))
def test_terms_act_as_the_dense_tensor_does(seed):
    rng = torch.Generator().manual_seed(seed)
    chosen = torch.rand(6, 5, generator=rng).topk(2).indices
    values = torch.randn(6, 2, 3, generator=rng)
    dense = torch.zeros(6, 5, 3).scatter(1, chosen[..., None].expand(-1, -1, 3), values)
    tokens = torch.randperm(6, generator=rng)[:3]
    pairs = tokens, torch.randint(5, (3,), generator=rng)
    sparse_steps = [
        lambda terms: terms.index_put(pairs, terms[pairs] + 1),
        lambda terms: torch.index_copy(terms, 0, tokens, terms.index_select(0, pairs[1])),
        lambda terms: terms.index_copy(0, tokens[:1], dense[:1] + 1),
        lambda terms: terms.index_copy(0, tokens[1:2], torch.zeros_like(terms.index_select(0, tokens[:1]))),
        lambda terms: terms.select_scatter(terms[:, 1] + 1, 1, 2),
        lambda terms: terms.detach().to(torch.float32),
    ]
    readings = [lambda x: x.sum(1), lambda x: x.any(-1), lambda x: dot(x, values[:, 0]), lambda x: 2 * x.flatten(1)]
    terms, expected = Terms.of_chosen(values, chosen, 5), dense
    for step in Random(seed).choices(sparse_steps, k=8):
        terms, expected = step(terms), step(expected)
        assert isinstance(terms, Terms)
        for read in readings:
            torch.testing.assert_close(read(terms), read(expected))
    assert len(terms.index_copy(0, torch.arange(6), torch.zeros_like(terms)).rows) == 1
    with pytest.raises(TypeError, match="a copy"):
        terms[0] = 0
