"""`patched`, around the user's own calls."""

import interventions
import pytest
import tiny
import torch
from patching import DECIDED, MEAN, ZERO, size_of

import patchkit as pk

EXAMPLES = DECIDED[:2]
VECTORS = torch.randn(3, 48, generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)
IDS = torch.tensor([interventions.encode(EXAMPLES[1].prompt)], device=tiny.DEVICE)


def everywhere(site, layer, value, **options):
    return pk.Patch(site, layer, at="all", value=value, **options)


def state(model):
    return [
        (module.training, dict(module._forward_hooks), dict(module._forward_pre_hooks), set(vars(module)))
        for module in model.modules()
    ] + [weight.requires_grad for weight in model.parameters()]


@pytest.mark.parametrize("family", ["gpt2", "llama", "falcon-grouped", "opt", "gemma2"])
def test_generate_with_a_cache_and_padding_equals_bare_hooks(family):
    model = tiny.build(family).eval()
    first, second, third = VECTORS[:, :32]
    patches = [
        everywhere("resid_pre", 1, pk.Directions(first).removed),
        everywhere("resid_pre", 1, pk.Steer(first, 0.5)),
        everywhere("head", 0, ZERO, unit=1),
        everywhere("k", 1, pk.Steer(VECTORS[0, : size_of(model, "k", 0)], -2), unit=0),
        everywhere("mlp_out", 0, second.clone()),
        everywhere("attn_out", 2, lambda current, _: current.tanh()),
        everywhere("resid_post", 2, pk.Steer({2: third}, 0.1)),
    ]
    experiment = interventions.Experiment(model, EXAMPLES, None)
    prompts = [example.prompt for example in EXAMPLES]
    inputs = tiny.tokenizer()(prompts, return_tensors="pt", padding=True, padding_side="left").to(tiny.DEVICE)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with pk.patched(model, patches):
        found = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask, **options)
    assert patches[4].value.equal(second)
    for row, example in enumerate(EXAMPLES):
        said = tuple(found.sequences[row, -3:-1].tolist())
        expected = experiment.logprobs(example, said, patches, is_scored=False)
        logprobs = torch.stack(found.logits)[:, row].log_softmax(-1)
        torch.testing.assert_close(logprobs, expected.to(logprobs), atol=2e-4, rtol=0)


def test_beams_equal_those_under_a_hook():
    model = tiny.build("llama").eval()
    vector = VECTORS[0, :32]
    options = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 3}
    with model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + 3 * vector):
        expected = model.generate(IDS, **options)
    with pk.patched(model, everywhere("mlp_out", 1, pk.Steer(vector, 3))):
        assert model.generate(IDS, **options).equal(expected)
    assert not model.generate(IDS, **options).equal(expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # its successor is not in 5.23
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("is_backward_inside", [False, True])
def test_gradients_equal_those_under_hooks(reentrant, is_backward_inside):
    """The loss also has a term from before the patches, which checkpointing must recompute without them."""
    model = tiny.build("llama")
    vector = VECTORS[0, :32].clone().requires_grad_()
    block = model.model.layers[1]

    def loss():
        return model(IDS, labels=IDS, use_cache=False).loss

    def gradients():
        found = [vector.grad, *(weight.grad for weight in model.parameters())]
        vector.grad = None
        model.zero_grad()
        return found

    with (
        block.register_forward_pre_hook(lambda _, args: (args[0] + vector, *args[1:])),
        block.self_attn.o_proj.register_forward_hook(lambda _, __, output: output + 2 * vector),
    ):
        steered = loss()
    (loss() + steered).backward()
    expected = gradients()

    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before = state(model), vars(block).get("_gradient_checkpointing_func")
    clean = loss()
    with (
        pk.patched(model, everywhere("resid_pre", 1, pk.Steer(vector))),
        pk.patched(model, everywhere("attn_out", 1, pk.Steer(vector, 2))),
    ):
        assert model.training
        total = clean + loss()
        if is_backward_inside:
            total.backward()
    if not is_backward_inside:
        total.backward()
    torch.testing.assert_close(gradients(), expected, atol=1e-5, rtol=1e-4)
    assert (state(model), vars(block).get("_gradient_checkpointing_func")) == before


@pytest.mark.parametrize("site", ["resid_mid", "mlp_out"])
def test_a_vector_trains_in_half_precision_on_a_frozen_model(site):
    model = tiny.build("llama", dtype=torch.bfloat16).requires_grad_(False)
    vector = torch.zeros(32, device=tiny.DEVICE, requires_grad=True)
    optimizer = torch.optim.Adam([vector], 0.3)
    losses = []
    with pk.patched(model, everywhere(site, 1, pk.Steer(vector))):
        with torch.inference_mode():
            model(IDS)
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(IDS, labels=IDS).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1


def test_what_it_cannot_take_is_refused_and_nothing_is_left_behind():
    model = tiny.build("llama")
    before = state(model)
    task = pk.Task(EXAMPLES)
    array = pk.activations(model, task, "resid_pre", tokenizer=tiny.tokenizer(), progress=False)
    fine = everywhere("mlp_out", 0, pk.Steer(array.mean("example")))
    refusals = [
        (pk.Patch("mlp_out", 1, value=ZERO), "at 'last'.*at=\"all\""),
        (everywhere("mlp_out", 1, ZERO, onward=False), "without onward=False"),
        (everywhere("mlp_out", 1, None), "None needs another run"),
        (everywhere("mlp_out", 1, MEAN), "MeanAblation needs another run"),
        (everywhere("mlp_out", 1, pk.From(layer=0)), "needs another run"),
        (everywhere("pattern", 1, ZERO), "pattern's columns"),
        (everywhere("mlp_out", 1, array), "one for each example"),
        (everywhere("mlp_out", 1, VECTORS[:, :32]), r"shape \(3, 32\). Give \(32,\)\."),
        (everywhere("mlp_out", 1, lambda current, _: current - current.mean(0)), "mixes tokens"),
        (everywhere("mlp_out", 7, ZERO), "no layer 7"),
    ]
    for patch, message in refusals:
        with pytest.raises(pk.PatchkitError, match=message), pk.patched(model, [fine, patch]):
            pass
    with pytest.raises(pk.PatchkitError, match="as given="), pk.patched(model, fine):
        tiny.sweep(model, task, ZERO, tiny.LD, pk.SingleLayer())
    assert state(model) == before


def test_hidden_states_show_the_patch_whatever_was_called_before():
    model = tiny.build("llama").eval()
    tokens = torch.tensor([[4, 5, 6]], device=model.device)
    before = model(tokens, output_hidden_states=True).hidden_states[2]
    with pk.patched(model, pk.Patch("resid_post", 1, at="all", value=pk.ZeroAblation())):
        assert not model(tokens, output_hidden_states=True).hidden_states[2].any()
    assert model(tokens, output_hidden_states=True).hidden_states[2].equal(before)
