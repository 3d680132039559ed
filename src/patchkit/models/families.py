"""Layouts: where a model keeps its sites, by name."""

from dataclasses import dataclass, replace
from typing import Literal

ModuleName = str | tuple[str, ...]  # or several, of which a block may have any


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a model keeps its sites, for a model that patchkit cannot work out by itself.

    Paths are module names inside one block. In a tuple, the first that a block has is used.
    A site that is left out is refused.

    Attributes:
        blocks: The list of blocks, from the model's root. By default, the one list with a block per layer.
        attn_out: The module whose output joins the residual stream from attention.
        mlp_out: The same for the MLP.
        head: The attention's output projection, whose input holds the heads.
        neuron: The MLP's last projection, whose input holds the neurons.
        pattern: The module that computes attention.
        q: The module whose output holds the queries, after their norm if they have one.
        k: The same for keys.
        v: The same for values.
        fused: How one projection holds all three: `"stacked"` is all queries, all keys, all values;
            `"grouped"` is each key-value head's queries, key and value in turn.
        additive: Whether a block's output is its input plus `attn_out` and `mlp_out`. That is checked on
            the model. Set it to `False` for blocks that normalize the stream itself.
    """

    blocks: str | None = None
    attn_out: ModuleName = ()
    mlp_out: ModuleName = ()
    head: ModuleName = ()
    neuron: ModuleName = ()
    pattern: ModuleName = ()
    q: ModuleName = ()
    k: ModuleName = ()
    v: ModuleName = ()
    fused: Literal["stacked", "grouped"] | None = None
    additive: bool = True


def _layout(attention: str, head: str, neuron: str, *, mlp: str = "mlp") -> Layout:
    def normed(letter: str) -> ModuleName:
        return tuple(f"{attention}.{letter}_{kind}" for kind in ("norm", "layernorm", "proj"))

    return Layout(
        attn_out=attention,
        mlp_out=mlp,
        head=f"{attention}.{head}",
        neuron=neuron,
        pattern=attention,
        q=normed("q"),
        k=normed("k"),
        v=f"{attention}.v_proj",
    )


def _fused(layout: Layout, projection: str, order: Literal["stacked", "grouped"]) -> Layout:
    path = f"{layout.pattern}.{projection}"
    return replace(layout, q=path, k=path, v=path, fused=order)


_LLAMA = _layout("self_attn", "o_proj", "mlp.down_proj")
_EXPERTS = replace(_LLAMA, neuron=())
_POST_NORM = replace(_LLAMA, attn_out="post_attention_layernorm", mlp_out="post_feedforward_layernorm")
_FALCON = _fused(_layout("self_attention", "dense", "mlp.dense_4h_to_h"), "query_key_value", "grouped")

# By the text model's type. Any other model's sites are discovered, and so would most of these be; but a name
# also holds where a fused kernel or a wrapper hides what a module does.
FAMILIES: dict[str, Layout] = {
    "gpt2": _fused(_layout("attn", "c_proj", "mlp.c_proj"), "c_attn", "stacked"),
    "gptj": _layout("attn", "out_proj", "mlp.fc_out"),
    "gpt_neo": _layout("attn.attention", "out_proj", "mlp.c_proj"),
    "gpt_neox": _fused(_layout("attention", "dense", "mlp.dense_4h_to_h"), "query_key_value", "grouped"),
    "opt": _layout("self_attn", "out_proj", "fc2", mlp="fc2"),
    # BLOOM's attention and MLP modules add the residual themselves.
    "bloom": replace(_FALCON, attn_out="self_attention.dense", mlp_out="mlp.dense_4h_to_h"),
    "falcon": _FALCON,
    "phi": _layout("self_attn", "dense", "mlp.fc2"),
    "phi3": _fused(_LLAMA, "qkv_proj", "stacked"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _EXPERTS,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "gemma2": _POST_NORM,
    "gemma3_text": _POST_NORM,
    # Its blocks add a third branch, from the token's own embedding for that layer.
    "gemma4_text": replace(_POST_NORM, v="self_attn.v_norm"),
    "olmo2": _POST_NORM,
    "cohere": _LLAMA,
    "granite": _LLAMA,
    "gpt_oss": _EXPERTS,
    "lfm2": replace(
        _layout("self_attn", "out_proj", "feed_forward.w2", mlp="feed_forward"),
        attn_out=("self_attn", "conv"),
    ),
    "qwen3_next": replace(_LLAMA, attn_out=("self_attn", "linear_attn")),
}
