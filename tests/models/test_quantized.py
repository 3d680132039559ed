"""Each way to hold a large model in one process, against the table in docs/large-models.md."""

from copy import deepcopy
from functools import cache

import features
import numpy as np
import pytest
import reference
import tiny
import torch
from features import BY_HAND, EXAMPLES, FEATURES, TASK
from test_bitsandbytes import dequantized as dequantized_from_4_bits
from tiny import STR, gap, sweep
from transformers import BitsAndBytesConfig, TorchAoConfig

import patchkit as pk

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}


def torchao_config(form):
    ao = pytest.importorskip("torchao.quantization", reason="It is in the test extra.")
    if form == "torchao packed":  # as its 4-bit weights are for a GPU
        return pytest.importorskip("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig(32)
    return {
        "torchao weights": ao.Int8WeightOnlyConfig(),
        "torchao int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "torchao float8": ao.Float8WeightOnlyConfig(),
        "torchao activations": ao.Int8DynamicActivationInt8WeightConfig(),
        "torchao int8 by int8": ao.Int8DynamicActivationIntxWeightConfig(),
    }[form]


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.build("llama", **SIZES).save_pretrained(folder)

    def load(form, dtype=torch.float32):
        if form == "offloaded":
            places = {"model.layers.0": "cpu", "model.layers.1": "disk", "model.layers.2": "disk", "lm_head": "disk"}
            places |= dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
            return pk.load(folder, device_map=places, offload_folder=folder / "offload")
        if form.startswith("torchao"):
            return pk.load(folder, dtype=dtype, quantization_config=TorchAoConfig(torchao_config(form)))
        config = BitsAndBytesConfig(load_in_4bit=form == "4-bit", load_in_8bit=form == "8-bit")
        model = pk.load(folder, dtype=dtype, quantization_config=config)
        for layer in model.modules():  # or on some processors a bare call would repack it for bfloat16
            layer.support_avx512bf16_for_cpu = False
        return model

    return cache(load)


def dequantized(model):
    """A float32 model of plain layers, with the weights that the quantized ones stand for."""
    if getattr(model, "is_loaded_in_4bit", False):
        return dequantized_from_4_bits(model)
    plain = tiny.build("llama", **SIZES)
    for name, layer in model.named_modules():
        if name.endswith("_proj") and not layer.weight.is_meta:
            axes = torch.eye(layer.in_features, dtype=model.dtype, device=tiny.DEVICE)
            if hasattr(layer, "state"):  # 8 bits
                scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
                weight = layer.weight.data * scales[:, None] / 127
            elif type(layer.weight).__name__ == "Int8Tensor":
                weight = (layer.weight.qdata * layer.weight.scale).to(model.dtype)
            else:
                weight = torch.nn.functional.linear(axes, layer.weight).T
            plain.get_submodule(name).weight.data = weight.detach().float().contiguous()
    for weight in plain.parameters():
        weight.data = weight.data.to(model.dtype).float()
    return plain


def around_float32(model):
    """The same quantized layers, in a model of float32."""
    wide = deepcopy(model)
    for module in wide.modules():
        for name, weight in module.named_parameters(recurse=False):
            module._parameters[name] = torch.nn.Parameter(weight.to(torch.float32), requires_grad=False)
    return wide


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("form", ["offloaded", "4-bit", "8-bit", "torchao weights", "torchao activations"])
def test_each_mark_of_the_docs_table(held, form, feature):
    model = held(form)
    if not features.marks(form)[feature]:
        with pytest.raises(pk.PatchkitError, match="quantize"):
            FEATURES[feature](model)
        return
    found = FEATURES[feature](model)
    if feature in BY_HAND and form != "offloaded":
        np.testing.assert_allclose(found, BY_HAND[feature](model), atol=1e-4)
        return
    expected = FEATURES[feature](dequantized(model))
    allowed = 0.2 if form in ("8-bit", "torchao activations") else 1e-4  # a plain model does not round activations
    assert np.abs(found - expected).max() <= allowed * np.abs(expected).max()


def test_the_table_has_a_row_for_each_feature():
    assert features.marks("4-bit").keys() == FEATURES.keys()


FORMS = {
    "4-bit": ("stream", "4 bits with bitsandbytes as fp4,"),
    "8-bit": ("single", "8 bits with bitsandbytes as int8, with those layers' inputs quantized too"),
    "torchao weights": ("stream", "8 bits with torchao as int8,"),
    "torchao int4": ("stream", "4 bits with torchao as int4,"),
    "torchao float8": ("stream", "8 bits with torchao as float8,"),
    "torchao packed": ("stream", "4 bits with torchao as int4,"),
    "torchao activations": ("single", "8 bits with torchao as int8, with those layers' inputs quantized too"),
    "torchao int8 by int8": ("single", "8 bits with torchao as int8, with those layers' inputs quantized too"),
}
PATCHES = [
    (site, 1, "all", 1 if site in ("head", "k", "neuron") else None)
    for site in ("resid_pre", "head", "k", "neuron", "mlp_out")
]
GRID = pk.Grid({"patch": range(len(PATCHES))}, lambda n: [pk.Patch(*PATCHES[n][:2], at="all", unit=PATCHES[n][3])])


def by_bare_hooks(model):
    return [[np.subtract(*reference.patch(model, example, [patch])) for patch in PATCHES] for example in EXAMPLES]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_equals_bare_hooks_on_that_model(held, form):
    tier, words = FORMS[form]
    result = sweep(held(form), TASK, STR, gap, GRID)
    np.testing.assert_allclose(result.per_example, by_bare_hooks(held(form)), atol=1e-4)
    assert result.info["tier"] == tier
    assert f"quantized to {words}" in result.methods()


@pytest.mark.parametrize("form", [form for form in FORMS if form.startswith("torchao")])
def test_torchao_in_bfloat16_computes_in_float32_if_asked(held, form):
    model = held(form, torch.bfloat16)
    result = sweep(model, TASK, STR, gap, GRID, precision="float32")
    wide = around_float32(model) if FORMS[form][0] == "single" else dequantized(model)
    np.testing.assert_allclose(result.per_example, by_bare_hooks(wide), atol=1e-4)
    assert sweep(model, TASK, STR, gap, GRID).info["precision_error"] > 0


def test_a_kernel_with_no_gradient_is_refused(held):
    with pytest.raises(pk.PatchkitError, match=r"_proj \(Linear\) passes no gradient back"):
        sweep(held("torchao packed"), TASK, STR, gap, method="attribution")


def test_logit_attribution_needs_no_gradient_of_the_kernel(held):
    model, attribute = held("torchao packed"), FEATURES["`logit_attribution`"]
    np.testing.assert_allclose(attribute(model), attribute(dequantized(model)), atol=1e-4)


def test_a_model_that_was_quantized_after_loading_says_so_and_refuses_the_others_checkpoint(model, tmp_path):
    config = torchao_config("torchao weights")
    from torchao.quantization import quantize_

    quantize_(model, config)
    result = sweep(model, TASK, STR, gap, checkpoint=tmp_path)
    assert result.info["model_facts"]["quantization"] == "torchao"
    model.model.layers[1].mlp.up_proj.weight.qdata[0, 0] += 1
    with pytest.raises(pk.PatchkitError, match="differs in the weights"):
        sweep(model, TASK, STR, gap, checkpoint=tmp_path)
