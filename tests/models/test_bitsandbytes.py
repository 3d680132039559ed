"""Models that bitsandbytes has quantized, with the real library."""

import bare_lenses
import numpy as np
import pytest
import reference
import tiny
import torch
from prompts import refused
from tiny import EXAMPLES, STR, TASK, gap, sweep
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import patchkit as pk

bitsandbytes = pytest.importorskip("bitsandbytes", reason="It has no build for some platforms.")

HALF = {"bnb_4bit_compute_dtype": torch.bfloat16}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.build("llama", hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(folder)

    def load(dtype=torch.float32, **settings):
        config = BitsAndBytesConfig(**{"load_in_4bit": "load_in_8bit" not in settings, **settings})
        return AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, dtype=dtype, device_map=tiny.DEVICE
        )

    return load


def four_bit_layers(model):
    return [module for module in model.modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]


def dequantized(model):
    """A float32 copy of a 4-bit model that has not run, in plain linear layers."""
    plain = tiny.build("llama", hidden_size=64, intermediate_size=64, head_dim=32)
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            state = bitsandbytes.functional.QuantState.from_dict(state.as_dict(), weight.device)
            state.dtype = torch.float32
            weight = bitsandbytes.functional.dequantize_4bit(weight.data, state)
        plain.get_parameter(name).data.copy_(weight)
    return plain


def by_bare_hooks(model, examples=EXAMPLES):
    return [
        [np.subtract(*reference.patch(model, e, [("mlp_out", n, "last", None)])) for n in range(3)] for e in examples
    ]


@pytest.mark.parametrize("skipped", [["lm_head"], []], ids=["plain", "in 8 bits"])
def test_8_bit_layers_equal_bare_hooks_under_either_unembedding(quantized, skipped):
    model = quantized(load_in_8bit=True, llm_int8_skip_modules=skipped)
    assert (type(model.lm_head) is torch.nn.Linear) == bool(skipped)
    examples = [pk.Example(e.prompt, "Paris", counterfactual=e.counterfactual, foil="Rome") for e in EXAMPLES]
    result = sweep(model, pk.Task(examples), STR, gap)
    np.testing.assert_allclose(result.per_example, by_bare_hooks(model, examples), atol=1e-4)
    assert result.info["tier"] == "single"


@pytest.mark.hub
def test_8_bit_outliers_are_those_of_one_prompt():
    """Pythia magnifies rounding so much that the audit would take another batch's outliers for it."""
    model = pk.load("EleutherAI/pythia-160m", quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    unembedding = model.get_output_embeddings().weight.data
    unembedding -= unembedding.mean(0)  # all its logits are in the hundreds, where float32 has steps of 6e-5
    arguments = model, pk.tasks.ioi(1), STR, gap, pk.SingleLayer("attn_out", layers=[9])
    found, expected = (pk.patch_sweep(*arguments, engine=engine, progress=False) for engine in ("auto", "plain"))
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=1e-4)


def test_8_bit_layers_get_float16_from_a_widened_model(quantized, monkeypatch):
    """Their kernel on a GPU takes nothing else."""
    seen, quantize = set(), bitsandbytes.functional.int8_vectorwise_quant
    model = quantized(torch.float16, load_in_8bit=True)
    monkeypatch.setattr(
        bitsandbytes.functional, "int8_vectorwise_quant", lambda x, **own: seen.add(x.dtype) or quantize(x, **own)
    )
    sweep(model, pk.Task(EXAMPLES[:1]), STR, gap, precision="float32")
    assert seen == {torch.float16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_4_bit_layers_that_compute_in_bfloat16_are_checked_and_widened(quantized, dtype):
    model = quantized(dtype, **HALF)
    expected = by_bare_hooks(dequantized(model))
    # The first sweep inspects the model in its own arithmetic, which must leave no bias rounded.
    wide, own = (sweep(model, TASK, STR, gap, precision=precision) for precision in ("float32", "model"))
    assert own.info["precision"] == "bfloat16" and own.info["precision_error"] > 0
    assert wide.info["precision"] == "float32"
    np.testing.assert_allclose(wide.per_example, expected, atol=2e-4)


def test_widened_gradients_take_the_unrounded_weights(quantized):
    model = quantized(torch.bfloat16, **HALF)
    found, expected = (
        sweep(own, TASK, STR, gap, method="attribution", precision="float32") for own in (model, dequantized(model))
    )
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=2e-4)


def test_an_8_bit_model_has_no_one_activation_before_answers_that_fork(quantized):
    forked = pk.Task([pk.Example("the cat sat on", "New York", foil="a big tree")])
    patcher = pk.SingleLayer(value=pk.From(quantized(load_in_8bit=True)))
    with refused("quantizes activations, and so reads the prompt differently"):
        sweep(dequantized(quantized()), forked, None, gap, patcher)


def weights(model):
    return [(weight.dtype, weight.shape, weight.data.clone()) for weight in model.parameters()]


def assert_same(found, expected):
    for (*kind, values), (*expected_kind, expected_values) in zip(found, expected, strict=True):
        assert kind == expected_kind and values.equal(expected_values)


@pytest.mark.parametrize("settings", [{}, HALF, {"bnb_4bit_use_double_quant": True}])
def test_4_bit_weights_are_left_as_they_were_and_still_pass_gradients(quantized, settings):
    def gradient(model):
        embeddings = model.get_input_embeddings()(torch.tensor([[2, 3, 4]], device=tiny.DEVICE)).detach()
        model.train()(inputs_embeds=embeddings.requires_grad_()).logits.sum().backward()
        return embeddings.grad

    model = quantized(**settings)
    before = weights(model)
    sweep(model, TASK, STR, gap)
    assert_same(weights(model), before)
    assert gradient(model).equal(gradient(quantized(**settings)))


@pytest.mark.parametrize("nested", [False, True])
def test_4_bit_weights_that_the_users_own_call_has_repacked(quantized, nested):
    """Their kernel computes in bfloat16 whatever was asked for. Packing also rounds the scales, once and for all."""
    model = quantized(bnb_4bit_use_double_quant=nested)
    if not four_bit_layers(model)[0].support_avx512bf16_for_cpu or tiny.DEVICE != "cpu":
        pytest.skip("Only processors with AVX512-BF16 repack.")
    plain = dequantized(model)
    for name, layer in model.named_modules():
        if layer in four_bit_layers(model):
            blocks = plain.get_submodule(name).weight.data.view(-1, layer.weight.blocksize)
            scales = blocks.abs().amax(1, keepdim=True)
            blocks *= scales.bfloat16() / scales
    reference.run(model, [2, 3, 4])
    before = weights(model)
    np.testing.assert_allclose(sweep(model, TASK, STR, gap).per_example, by_bare_hooks(plain), atol=2e-4)
    assert_same(weights(model), before)


@pytest.mark.parametrize("settings", [{}, HALF, {"load_in_8bit": True}], ids=["4 bits", "in bfloat16", "8 bits"])
def test_both_lenses(quantized, settings):
    model = quantized(**settings)
    plain = model if "load_in_8bit" in settings else dequantized(model)
    # Each product of 8-bit layers is rounded by about a hundredth.
    atol = 0.1 if plain is model else 1e-3
    expected = [bare_lenses.logit_difference(plain, example) for example in bare_lenses.EXAMPLES]
    options = {"precision": "float32", **bare_lenses.QUIET}
    np.testing.assert_allclose(
        pk.logit_lens(model, bare_lenses.TASK, **options)["logit_diff"][:, -1], expected, atol=1e-3
    )
    result = pk.logit_attribution(model, bare_lenses.TASK, "neuron", **options)
    np.testing.assert_allclose(result.per_example.sum((1, 2)) + result.baselines["rest"], expected, atol=atol)
    if plain is not model:
        units = bare_lenses.attribution(plain, bare_lenses.EXAMPLES[0], "neuron", 1)
        np.testing.assert_allclose(result.per_example[0, 1], units, atol=atol)


def test_das_trains_through_four_bits_as_through_their_values(quantized):
    model = quantized()
    options = {"steps": 3, "tokenizer": tiny.tokenizer(), "progress": False}
    cells = pk.SingleLayer("resid_post", layers=[0])
    expected, found = (pk.find_directions(own, TASK, STR, cells, **options) for own in (dequantized(model), model))
    torch.testing.assert_close(found[0].matrix, expected[0].matrix, rtol=0, atol=1e-3)
