"""Tiny random models, and a tokenizer that needs no download."""

import re
import resource
from contextlib import contextmanager
from functools import cache

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import patchkit as pk
from patchkit.sites import SITES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STR, GN, LD = pk.SymmetricTokenReplacement(), pk.GaussianNoise(), pk.LogitDifference()
WORDS = """the a cat dog bird fish red blue green small big sat ran saw ate on in near mat tree house is of capital
France Italy Spain Paris Rome Madrid New York Delhi Ann Anna met to and open then"""
VOCABULARY = 420


@cache
def tokenizer(bos=False, eos=False):
    """Byte-level BPE in which each of WORDS is one token and every digit is its own."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(r"\d"), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator([form for word in WORDS.split() for form in (word, f" {word}")], trainer)
    if bos or eos:
        template = "<s> " * bos + "$A" + " </s>" * eos
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")


_SIZE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_LLAMA = {**_SIZE, "intermediate_size": 24, "num_key_value_heads": 2}
_WIDE = {**_LLAMA, "head_dim": 12}
_MIXED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}

# A name is a model type, then perhaps a variant after a dash.
CONFIGS = {
    "gpt2": {**_SIZE, "scale_attn_by_inverse_layer_idx": True},
    "gptj": {**_SIZE, "rotary_dim": 4},
    "gpt_neo": {**_SIZE, "attention_types": [[["local", "global", "local"], 1]], "window_size": 3},
    "gpt_neox": {**_SIZE, "intermediate_size": 24},
    "gpt_neox-sequential": {**_SIZE, "intermediate_size": 24, "use_parallel_residual": False},
    "opt": {**_SIZE, "ffn_dim": 24, "word_embed_proj_dim": 32},
    "opt-post_norm": {**_SIZE, "ffn_dim": 24, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "bloom": _SIZE,
    "falcon": {**_SIZE, "bias": True},
    "falcon-grouped": {**_SIZE, "new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-alibi": {**_SIZE, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "phi": {**_LLAMA, "qk_layernorm": True},
    "phi3": {**_LLAMA, "sliding_window": 3},
    "llama": {**_WIDE, "attention_bias": True, "mlp_bias": True},
    "mistral": {**_WIDE, "sliding_window": 3},
    "mixtral": {**_LLAMA, **_EXPERTS},
    "qwen2": {**_LLAMA, **_MIXED, "use_sliding_window": True},
    "qwen3": _WIDE,
    "gemma": {**_WIDE, "num_key_value_heads": 1},
    "gemma2": {**_WIDE, **_MIXED, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 12},
    "gemma3_text": {**_WIDE, **_MIXED, "query_pre_attn_scalar": 12},
    "olmo2": _LLAMA,
    "cohere": {**_LLAMA, "use_qk_norm": True, "logit_scale": 0.5},
    "granite": {**_LLAMA, "residual_multiplier": 0.4, "logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "gpt_oss": {**_WIDE, **_MIXED, **_EXPERTS},
}
RECURRENT = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4},
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "qwen3_next": {
        **_LLAMA,
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
        **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
        **{"num_experts": 3, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    },
}
_ROUTED = {**_WIDE, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Few enough are chosen that many cells are skipped. Qwen's middle layer and DeepSeek's first are dense.
MIXTURES = {
    "mixtral-sparse": {**_LLAMA, **_EXPERTS, "num_local_experts": 8},
    "qwen3_moe": {**_ROUTED, "num_experts": 8, "mlp_only_layers": [1], "norm_topk_prob": True},
    "gpt_oss-sparse": {**CONFIGS["gpt_oss"], "num_local_experts": 8},
    "olmoe": {**_LLAMA, "num_experts": 8, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **_SIZE,
        **{"intermediate_size": 24, "moe_intermediate_size": 16, "first_k_dense_replace": 1, "num_key_value_heads": 4},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
        **{"q_lora_rank": 12, "kv_lora_rank": 12, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8},
    },
    "flex_olmo": {**_LLAMA, "num_experts": 8, "num_experts_per_tok": 2},  # with a norm after the MLP
}
OF_MIXTURES = "router", "expert"
DENSE_SITES = [site for site in SITES if site not in OF_MIXTURES]
PARALLEL = "gptj", "gpt_neox", "falcon", "falcon-grouped", "phi", "cohere"  # their MLP runs beside attention


def fastest_tier(model):
    return "rows" if own_attention(model) else "stream"


def own_attention(model):
    """Whether a model keeps an attention function of its own, so that it runs whole prompts in rows."""
    family = model.config.model_type
    is_old = transformers.__version__.startswith("5.23.")
    return family in ("gpt_neo", "bloom", *("gptj", "falcon") * is_old) or getattr(model.config, "alibi", False)


def build(name, attention=None, dtype=torch.float32, **settings):
    """Large weights and non-zero biases, or a misplaced patch would not show. It is left in train mode."""
    settings = {**{**CONFIGS, **RECURRENT, **MIXTURES}.get(name, _LLAMA), **settings}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model(name.split("-")[0], **{**tokens, **settings})
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for path, weight in model.named_parameters():
            centre = float(bool(re.search(r"(norm|ln)[^.]*\.weight$", path)) and "gemma" not in name)
            weight.copy_(centre + 0.2 * torch.randn(weight.shape, generator=rng))
    return model.to(DEVICE, dtype)


shared = cache(build)


@cache
def tuned(name, dtype=torch.float32):
    """Another model of the same shape."""
    model = build(name, "eager", dtype)
    for weight in model.parameters():
        weight.data *= 0.8
    return model


# Ragged prompts; answers of one to five tokens; a foil that forks from its answer, and one that need not; alternatives.
EXAMPLES = [
    pk.Example("the cat sat on", "the", counterfactual="the dog sat on", foil="a"),
    pk.Example(
        "a big red bird saw the small fish in", "1247", counterfactual="a big red cat saw the big fish in", foil="1358"
    ),
    pk.Example(
        "Ann met a dog near the tree in", "New York", counterfactual="Ann met a cat near the tree in", foil="New Delhi"
    ),
    pk.Example(
        "the capital of France is", ["Paris", "a big house"], counterfactual="the capital of Italy is", foil="Rome"
    ),
]
TASK = pk.Task(EXAMPLES)


def answer(clean, corrupted, patched):
    return patched.logprob


def foil(clean, corrupted, patched):
    return patched.foil_logprob


def gap(clean, corrupted, patched):
    return patched.logit_diff


def erase_key(prompt, rng):
    embeddings = prompt.embeddings.clone()
    embeddings[prompt.mask("key")] = 0
    return embeddings


@contextmanager
def full_disk(size):
    """The kernel fails any write that would take a file past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def _quietly(verb):
    """The audit would hide a fault in the fast engine behind a slower one, so a test must ask for that."""

    def call(*arguments, may_fall_back=False, **options):
        found = verb(*arguments, **{"tokenizer": tokenizer(), "progress": False, **options})
        result = found if isinstance(found, pk.Result) else found[found.labels[0]]
        assert may_fall_back or not result.info["audits_failed"], result.info["audits_failed"]
        return found

    return call


_VERBS = pk.patch_sweep, pk.compare, pk.path_sweep, pk.edge_sweep, pk.faithfulness
sweep, compare, paths, edges, faithfulness = map(_quietly, _VERBS)
