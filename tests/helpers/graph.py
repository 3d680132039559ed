"""Edges by bare hooks: every query head is run on streams of its own, with the model's own modules."""

from contextlib import ExitStack

import reference
import torch

NAMES = {  # the norms before attention and the MLP, and the one after attention
    "gpt2": ("ln_1", "ln_2", None),
    "gptj": ("ln_1", "ln_1", None),
    "gemma2": ("input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm"),
}


class Senders(dict):
    """Each sender's output in one run, [position, width]."""


@torch.no_grad()
def run(model, tokens, cut=(), replacements=None):
    """Log-probabilities and the senders' outputs, where each edge in `cut` carries its sender's replacement."""
    config, sent, streams = model.config, Senders(), {}
    heads, family = config.num_attention_heads, config.model_type
    before_attention, before_mlp, after_attention = NAMES.get(
        family, ("input_layernorm", "post_attention_layernorm", None)
    )
    is_parallel = family == "gptj" or getattr(config, "use_parallel_residual", False)
    cut_into = {}
    for edge in cut:
        sender, receiver = edge.split("->")
        cut_into.setdefault(receiver, []).append(sender)

    def stream_for(receiver, stream):
        return stream + sum(replacements[sender] - sent[sender] for sender in cut_into.get(receiver, ()))

    def attention_of(layer, block, attention, projection):
        """Replace the heads by those of one call of the attention module for each, on its own q, k and v."""
        forward, norm = attention.forward, getattr(block, before_attention)

        def attend(*args, **kwargs):
            def call(stream, actions=()):
                found = {}
                with ExitStack() as stack:
                    for site in ("q", "k", "v", "head"):
                        keep = dict(actions).get(site) or (
                            lambda units, site=site: found.update({site: [u.clone() for u in units]})
                        )
                        stack.enter_context(reference.touching(model, site, layer, keep))
                    given = {**kwargs, "hidden_states": norm(stream)}
                    return found, forward(*args[1:], **given)

            stream, own = streams[layer], []
            unchanged = call(stream)[0]
            for head in range(heads):
                names = {letter: f"a{layer}.h{head}<{letter}>" for letter in "qkv"}
                if not any(name in cut_into for name in names.values()):
                    own.append(unchanged["head"][head])
                    continue
                inputs = {(letter, layer): call(stream_for(name, stream))[0][letter] for letter, name in names.items()}
                writers = [(letter, reference.writer(inputs, letter, layer)[2]) for letter in "qkv"]
                own.append(call(stream, writers)[0]["head"][head])
            output = call(stream, [("head", reference.writer({("head", layer): own}, "head", layer)[2])])[1]
            bias = projection(torch.cat(own, -1) * 0)
            gain = 1
            if after_attention is not None:  # an output of zeros makes it 0 / 0
                gain = (getattr(block, after_attention)(output[0])[0] / output[0][0]).nan_to_num()
            for head in range(heads):
                alone = torch.cat([z * (other == head) for other, z in enumerate(own)], -1)
                sent[f"a{layer}.h{head}"] = (
                    (projection(alone) - bias) * gain * getattr(config, "residual_multiplier", 1)
                )
            streams[layer, "attended"] = output[0] * gain * getattr(config, "residual_multiplier", 1)
            return output

        return attend

    with ExitStack() as stack:
        scale = getattr(config, "embedding_multiplier", 1)
        stack.enter_context(
            model.get_input_embeddings().register_forward_hook(lambda _, __, out: sent.update(input=out[0] * scale))
        )
        for layer, block in enumerate(blocks := reference.blocks(model)):
            attention, projection = (reference._locate(model, site, layer)[0] for site in ("pattern", "head"))
            stack.enter_context(
                block.register_forward_pre_hook(lambda _, args, layer=layer: streams.update({layer: args[0]}))
            )
            attention.forward = attention_of(layer, block, attention, projection)
            stack.callback(vars(attention).pop, "forward")

            def read(_, __, layer=layer, block=block):
                stream = streams[layer] if is_parallel else streams[layer] + streams[layer, "attended"]
                return getattr(block, before_mlp)(stream_for(f"m{layer}", stream))

            def note(units, layer=layer):
                sent[f"m{layer}"] = units[0] * getattr(config, "residual_multiplier", 1)

            stack.enter_context(block.mlp.register_forward_pre_hook(read))
            stack.enter_context(reference.touching(model, "mlp_out", layer, note))
        stack.enter_context(
            blocks[-1].register_forward_hook(
                lambda _, __, out: (
                    (stream_for("logits", out[0]), *out[1:]) if isinstance(out, tuple) else stream_for("logits", out)
                )
            )
        )
        return reference.run(model, tokens), sent


def gap(model, example, cut):
    """log P(answer) − log P(foil) on the clean prompt, with these edges corrupted."""
    answer, foil = reference.scored(
        example, "noise", lambda clean, corrupted, _: run(model, clean, cut, run(model, corrupted)[1])[0]
    )
    return answer - foil
