"""Every site of every family against bare hooks."""

from functools import cache
from itertools import product

import families
import numpy as np
import pytest
import reference
import tiny
import torch
import transformers
from shrink import tiny_model
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, compare, foil, gap, sweep

import patchkit as pk
from patchkit.models.families import FAMILIES
from patchkit.models.inspection import inspect_model
from patchkit.sites import SITES, UNIT_AXIS, Tap

LACKS = {"mixtral": ["neuron"], "gpt_oss": ["neuron"], "qwen3_next": ["neuron"]}
LACKS |= {family: ["resid_mid"] for family in tiny.PARALLEL}
LACKS["lfm2"] = tiny.OF_MIXTURES
LACKS["mamba"] = [site for site in SITES if site not in ("resid_pre", "resid_post", "attn_out")]
EAGER_ONLY = ("gptj", "gpt_neo", "bloom", "gpt_oss", "gemma2")


@cache
def by_hooks(model, example, patch):
    return reference.patch(model, EXAMPLES[example], [patch])


def check_site(model, site, oracle=None, **options):
    """Compare a sweep with the reference: every layer, two kinds of position, and the end units in turn."""
    found = compare(
        model, pk.Task(EXAMPLES[:2]), [STR], [answer, foil, gap], pk.SingleLayer(site, ["all", -3]), **options
    )
    coords = found[STR, answer].coords
    units = [0, coords[UNIT_AXIS[site]][-1]] if site in UNIT_AXIS else [None]
    spread = []
    for e, (i, layer), (j, at) in product(range(2), enumerate(coords["layer"]), enumerate(["all", -3])):
        unit = units[(e + i + j) % len(units)]
        r, other = by_hooks(oracle or model, e, (site, layer, at, unit))
        index = (e, i, j) if unit is None else (e, i, j, unit)
        values = [found[STR, metric].per_example[index] for metric in (answer, foil, gap)]
        np.testing.assert_allclose(values, [r, other, r - other], atol=1e-4, rtol=0, err_msg=str(index))
        spread += [r] * e
    assert np.ptp(spread) > 1e-3, "the patches must matter for the comparison to mean anything"
    return found[STR, answer]


def kinds_of_attention(family, site):
    if family in EAGER_ONLY:
        return ["eager"]
    return ["sdpa", "eager"] if site in ("resid_pre", "k", "pattern") else ["sdpa"]


@pytest.mark.parametrize(
    ("family", "attention", "site"),
    [(f, a, site) for f, site in product(tiny.CONFIGS, tiny.DENSE_SITES) for a in kinds_of_attention(f, site)],
)
def test_site_equals_bare_hooks(family, attention, site):
    model = tiny.shared(family, attention)
    if site in LACKS.get(family, ()):
        with pytest.raises(pk.PatchkitError, match=f"has no site '{site}'"):
            sweep(model, TASK, STR, LD, pk.SingleLayer(site))
        return
    oracle = tiny.shared(family, "eager")
    # In transformers 5.23, Falcon's eager attention adds ALiBi twice, so it is another model.
    if family == "falcon-alibi" and not reference.run(model, [2, 3, 4]).allclose(
        reference.run(oracle, [2, 3, 4]), 1e-3
    ):
        oracle = model
        if site == "pattern":
            with pytest.raises(pk.PatchkitError, match="Patterns need eager attention"):
                check_site(model, site)
            return
    result = check_site(model, site, oracle)
    assert result.info["tier"] == tiny.fastest_tier(model)
    assert model.config._attn_implementation == attention


@pytest.mark.parametrize("site", tiny.OF_MIXTURES)
@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_sites_of_a_mixture_equal_bare_hooks(family, site):
    result = check_site(tiny.shared(family), site)
    assert result.info["tier"] == "stream"
    assert result.coords["layer"] == {"qwen3_moe": [0, 2], "deepseek_v3": [1, 2]}.get(family, [0, 1, 2])


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_recurrent_models_skip_layers_but_not_tokens(family, site):
    # In float32 the delta rule alone rounds by more than the tolerance.
    model = tiny.shared(family, "eager", torch.float64, experts_implementation="eager")
    if site in LACKS.get(family, ()):
        with pytest.raises(pk.PatchkitError, match="has no site"):
            sweep(model, TASK, STR, LD, pk.SingleLayer(site))
        return
    result = check_site(model, site)
    assert result.info["tier"] == "rows"
    assert result.coords["layer"] == ([1] if UNIT_AXIS.get(site) == "head" else [0, 1, 2])


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("family", ["gptj", "gpt2", "gpt_neox", "llama"])
def test_fast_engine_equals_plain(family, width):
    model = tiny.shared(family, None, num_hidden_layers=5)
    arguments = model, TASK, [STR, GN, tiny.erase_key], [answer, foil, gap], pk.SlidingWindow(width)
    fast, plain = (compare(*arguments, draws=2, engine=engine) for engine in ("auto", "plain"))
    for key in fast:
        assert fast[key].info["tier"] == tiny.fastest_tier(model)
        np.testing.assert_allclose(fast[key].per_example, plain[key].per_example, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["starcoder2", "stablelm", "smollm3", "olmo3"])
@pytest.mark.parametrize("site", ["attn_out", "mlp_out", "head", "k"])
def test_unlisted_family_is_found_and_checked(family, site):
    model = tiny.shared(family, "eager")
    oracle = model
    if family == "olmo3":  # the reference knows this layout as olmo2's
        oracle = tiny.build(family, "eager")
        oracle.config.model_type = "olmo2"
    check_site(model, site, oracle)


def renamed(model):
    """A Llama under names that no family has."""
    model.config.model_type = "homemade"
    for block in model.model.layers:
        block.mixer, block.ffn = block._modules.pop("self_attn"), block._modules.pop("mlp")
        wrappers = {"self_attn": block.mixer, "mlp": block.ffn}
        vars(block).update({name: lambda *a, m=module, **k: m(*a, **k) for name, module in wrappers.items()})
    return model


def test_unknown_names_are_found_or_can_be_described(model):
    patcher = pk.SingleLayer("head", "all")
    expected = sweep(model, TASK, STR, LD, patcher).effect
    model = renamed(model)
    np.testing.assert_allclose(sweep(model, TASK, STR, LD, patcher).effect, expected, atol=1e-5)
    layout = pk.Layout(blocks="model.layers", attn_out="mixer", mlp_out="ffn", head="mixer.o_proj")
    np.testing.assert_allclose(sweep(model, TASK, STR, LD, patcher, layout=layout).effect, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (pk.Layout(attn_out="self_attn", mlp_out="mlp"), "does not give its output"),
        (pk.Layout(attn_out="attention", mlp_out="mlp"), "attn_out='attention' is not a module"),
        (pk.Layout(blocks="layers"), "Did you mean 'model.layers'"),
    ],
)
def test_wrong_layout_is_refused(layout, message):
    with pytest.raises(pk.PatchkitError, match=message):
        sweep(tiny.shared("gemma2", "eager"), TASK, STR, LD, layout=layout)


def test_longrope_takes_each_sequence_at_its_own_length():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny.build("phi3", rope_parameters=rope, original_max_position_embeddings=6, max_position_embeddings=64)
    assert check_site(model, "attn_out").info["tier"] in ("batches", "plain")


def test_gemma3_with_a_vision_tower():
    from transformers import AutoConfig, AutoModelForCausalLM

    text = tiny.shared("gemma3_text", "sdpa")
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForCausalLM.from_config(config).to(tiny.DEVICE)
    model.model.language_model.load_state_dict(text.model.state_dict())
    for site in ("mlp_out", "pattern"):
        found, expected = (sweep(m, TASK, STR, answer, pk.SingleLayer(site, "all")) for m in (model, text))
        torch.testing.assert_close(found.per_example, expected.per_example, atol=1e-4, rtol=0)


def inspected(model):
    with torch.no_grad():
        return inspect_model(model.eval(), None, [(11, 12, 13, 14, 15)])


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", [*tiny.CONFIGS, "lfm2", "qwen3_next"])
def test_discovery_agrees_with_the_table(family, attention, monkeypatch):
    def described(sites):
        modules = {tap: place.module for tap, place in sites.places.items()}
        if family == "gpt_neo":  # its attention lies in a wrapper that adds nothing
            modules = {tap: getattr(module, "attention", module) for tap, module in modules.items()}
        return {
            tap: (modules[tap], p.side, p.units, p.features, p.heads_first, p.columns is None or p.columns.tolist())
            for tap, p in sites.places.items()
            if family != "bloom" or tap.site != "pattern"  # its heads are folded into the batch
        }

    model = tiny.shared(family, attention)
    listed = inspected(model)
    monkeypatch.delitem(FAMILIES, model.config.model_type)
    found = inspected(model)
    assert described(found) == described(listed)
    assert found.residual_scale == listed.residual_scale


# Modules as the model's source has them, in one layer: attn_out, mlp_out, head and neuron.
BY_NAME = {
    "glm4": (1, "post_self_attn_layernorm", "post_mlp_layernorm", "self_attn.o_proj", "mlp.down_proj"),
    "llama4_text": (1, "self_attn", "feed_forward", "self_attn.o_proj", None),
    "granitemoe": (1, "self_attn", "block_sparse_moe", "self_attn.o_proj", None),
    "olmo_hybrid": (0, "linear_attn", "mlp", None, "mlp.down_proj"),
    "falcon_h1": (1, "self_attn", "feed_forward", "self_attn.o_proj", "feed_forward.down_proj"),
    "jamba": (0, "mamba", "feed_forward", None, "feed_forward.down_proj"),
    "mamba2": (1, "mixer", None, None, None),
    "mpt": (1, "attn", "ffn.down_proj", "attn.out_proj", "ffn.down_proj"),
    "openai-gpt": (1, "attn", "mlp", "attn.c_proj", "mlp.c_proj"),
    "granitemoeshared": (1, "self_attn", None, "self_attn.o_proj", None),  # two MLPs, and no module for their sum
}


@pytest.mark.parametrize("family", BY_NAME)
def test_discovery_finds_the_modules_that_the_source_names(family):
    layer, *expected = BY_NAME[family]
    sites = inspected(tiny_model(family))
    names = {module: name for name, module in sites.blocks[layer].named_modules()}
    places = [sites.places.get((site, layer)) for site in ("attn_out", "mlp_out", "head", "neuron")]
    assert [place and names[place.module] for place in places] == expected


def test_keys_that_are_written_through_a_view_are_followed():
    found = [{tap.site for tap in inspected(tiny.build("deepseek_v3", kind)).places} for kind in ("eager", "sdpa")]
    assert found[0] == found[1] >= {"head", "q", "v", "pattern"}


POPULAR = """gemma4_text qwen3_moe qwen3_5_text qwen4_text glm4 llama4_text deepseek_v3 granitemoe olmo_hybrid
nemotron_h falcon_h1 jamba mamba2 mpt gpt_bigcode mllama openai-gpt dots3_note_text"""
# They mix tokens by more than attention.
SLOWER = ["qwen4_text", "falcon_h1"]
if transformers.__version__.startswith("5.23."):
    SLOWER.append("dots3_note_text")  # which there needs a mask of the whole pass


@pytest.mark.parametrize("family", POPULAR.split())
def test_popular_families_are_as_the_docs_say(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("This release of transformers does not have it.")
    documented = families.documented()[family]
    marks, failed_tiers = families.check_family(family, ["mlp_out", "head", "k"])
    assert marks.items() <= documented.items()
    found = {tap.site for tap in inspected(tiny_model(family)).places}
    assert {site: "✓" if site in found else "–" for site in SITES} == documented
    assert family in SLOWER or not failed_tiers


@pytest.mark.parametrize("family", ["bert", "bart", "whisper", "gpt2"])
def test_the_docs_mark_the_types_that_are_refused_as_they_come(family, tmp_path):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises((pk.PatchkitError, OSError)) as failure:  # there are no weights to load
        pk.load(tmp_path)
    assert (f"`{family}`†" in families.PAGE.read_text("utf-8")) == ("encoder" in str(failure.value))


@pytest.mark.parametrize(
    ("site", "other"),
    [("q", "k"), ("v", "q"), ("mlp_out", "attn_out"), ("attn_out", "mlp_out"), ("resid_mid", "attn_out")],
)
def test_the_benchmark_notices_a_wrong_site(site, other):
    model = tiny.build("gpt2", "eager").cpu().eval()
    places = inspected(model).places
    assert families.Probe(model, places).means_what_it_says(Tap(site, 1))
    swapped = places | {Tap(site, 1): places[other, 1], Tap(other, 1): places[site, 1]}
    assert not families.Probe(model, swapped).means_what_it_says(Tap(site, 1))


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("gemma4_text", {}, True),
        ("gemma4_text", {"hidden_size_per_layer_input": 0}, False),
        ("gemma4", {}, True),
        ("deepseek_v4", {}, True),  # its first layers choose experts by a table of ids
        ("gemma3", {}, False),  # it only looks for the id of an image
        ("roberta", {}, False),  # it only looks for padding
        ("gpt2", {}, False),
    ],
)
def test_whether_a_model_reads_token_ids(family, settings, expected):
    assert inspected(tiny_model(family, **settings)).reads_token_ids == expected


def test_a_hook_that_reads_token_ids_does_not_count(model):
    table, seen = torch.nn.Embedding(tiny.VOCABULARY, 2, device=tiny.DEVICE), []
    model.register_forward_pre_hook(lambda _, args: seen.append(table(args[0]) + table.weight[args[0]]))
    assert not inspected(model).reads_token_ids
    assert seen


def test_a_hook_that_replaces_an_output_hides_no_site():
    model = tiny.build("smollm3")
    expected = inspected(model).places.keys()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: torch.zeros_like(output))
    model.model.layers[2].self_attn.q_proj.register_forward_hook(lambda _, __, output: torch.ones_like(output))
    assert inspected(model).places.keys() == expected


@pytest.mark.parametrize(("family", "layers"), [("llama", 4), ("glm4", 4), ("bloom", 0), ("bert", 0)])
def test_attention_is_skipped_only_where_its_projection_is_last(family, layers):
    assert inspected(tiny_model(family)).projection_is_last == set(range(layers))


@pytest.mark.parametrize(
    ("family", "layout", "cause"),
    [
        ("reformer", None, "first argument of block 0"),
        ("gemma3n_text", None, "takes 4 streams"),
        ("gemma3n_text", pk.Layout(blocks="model.layers"), "takes 4 streams"),
    ],
)
def test_blocks_without_one_stream_are_refused_for_their_cause(family, layout, cause):
    with pytest.raises(pk.PatchkitError, match=cause) as refusal:
        sweep(tiny_model(family), TASK, STR, LD, pk.SingleLayer("resid_pre"), layout=layout)
    assert "layout" not in str(refusal.value)


def test_a_layout_with_the_wrong_list_is_not_told_to_pass_a_layout(model):
    model.probes = torch.nn.ModuleList([torch.nn.Identity()])
    with pytest.raises(pk.PatchkitError, match=r"block 0 does not run\. Check that the layout's blocks='probes'"):
        sweep(model, TASK, STR, LD, layout=pk.Layout(blocks="probes"))
