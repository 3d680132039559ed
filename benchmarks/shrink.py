"""A tiny random model of any causal type that transformers has."""

import re
from dataclasses import fields

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

VOCABULARY, LAYERS, MOST_WEIGHTS = 420, 4, 20_000_000

# A setting takes the value of the first pattern that matches its whole name, unless it was off.
SIZES = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|n_embd|d_model|embed_dim|emb_dim|dim|word_embed_proj_dim|(input_|output_)?embedding_(size|dim)": 32,
    r"(num_hidden|n|num|decoder|encoder|num_decoder|num_encoder)_layers?|depth|num_blocks": LAYERS,
    r"(num|n|num_attention|(de|en)coder_attention|swa_num_attention|index_n|num_query)_heads?": 4,
    r".*(key_value|kv|linear_num_key|linear_num_value)_heads": 2,
    r"qk_(nope|rope)_head_dim|rotary_dim|.*state_(size|dim)|.*d_state": 4,
    r".*head_(dim|size)|kv_channels|d_head|hidden_size_per_layer_input": 8,
    r".*(intermediate|ffn|ffn_hidden|ff)_(size|dim)(_mlp)?|n_inner|d_inner|dff|d_ff|dim_ff|.*_lora_rank": 24,
    r".*(experts_per_tok|experts_per_token|top_k|moe_k|moe_topk|top_k_experts)": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(mamba_)?chunk_size|sliding_window": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
SIZES_IF_OFF = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|num_experts|moe_intermediate_size"
FIXED = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 1, "is_decoder": True}

_LATENT = {"num_key_value_heads": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_QWEN4 = {**_INDEXER, "indexer_budget": 16, "indexer_compress_ratio": 4, "linear_num_value_heads": 2, "hc_lowrank": 6}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 2}
# What the patterns cannot know.
SETTINGS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"use_sliding_window": False, "per_layer_config": {}},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "granitemoeshared": {"shared_intermediate_size": 24},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **dict.fromkeys(("kimi_linear", "bailing_hybrid"), _HYBRID),
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {"mamba_num_heads": 8},
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"), _QWEN4),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _SECTIONS),
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    **dict.fromkeys(("zamba", "zamba2"), _ZAMBA),
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(kind):
    settings, own = {}, {field.name: field.default for field in fields(kind)}
    for name, default in own.items():
        is_number = type(default) is int and default > 0
        if is_number or (default is None and re.fullmatch(SIZES_IF_OFF, name)):
            settings |= next(({name: size} for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), {})
    settings |= {name: value for name, value in FIXED.items() if name in own}
    if "kv_lora_rank" in own:  # latent attention has keys for every head, and rotates only a part of each
        settings = {name: value for name, value in settings.items() if name != "head_dim"} | _LATENT
    if kind.sub_configs:
        default = kind()
        for name in kind.sub_configs:
            if (part := getattr(default, name, None)) is not None:
                settings[name] = {"model_type": part.model_type, **_shrunk(type(part))}
    return settings | SETTINGS.get(kind.model_type, {})


def tiny_config(family, **settings):
    return AutoConfig.for_model(family, **_shrunk(CONFIG_MAPPING[family]) | settings)


def tiny_model(family, auto=AutoModelForCausalLM, **settings):
    """With large weights and no zeros among them, or a misplaced patch would not show."""
    with torch.device("meta"):
        if auto.from_config(tiny_config(family, **settings)).num_parameters() > MOST_WEIGHTS:
            raise ValueError("It does not shrink.")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(tiny_config(family, **settings))
        for weight in model.parameters():
            is_gain = weight.ndim == 1 and bool((weight == 1).all())
            weight.normal_(float(is_gain), 0.2)
    return model.float().eval()
