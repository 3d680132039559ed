"""Both lenses from their definitions: bare hooks, one prompt at a time, and each family's last steps written out."""

import reference
import tiny
import torch
from interventions import encode

import patchkit as pk

QUIET = {"tokenizer": tiny.tokenizer(), "progress": False}
FAMILIES = [*tiny.CONFIGS, *tiny.RECURRENT]
# Ragged. Answer and foil share no token, a space and a digit, and one word.
EXAMPLES = tiny.EXAMPLES[:3]
TASK = pk.Task(EXAMPLES)


def tokens_of(example, prompt=None):
    """The tokens up to the first in which answer and foil differ, and those two."""
    own = encode(example.prompt)
    answer, foil = (encode(f"{example.prompt} {text}")[len(own) :] for text in (example.answer, example.foil))
    shared = next(step for step, pair in enumerate(zip(answer, foil, strict=False)) if pair[0] != pair[1])
    return encode(prompt or example.prompt) + answer[:shared], answer[shared], foil[shared]


def lens(model, tokens, layer, actions=()):
    """Log-probabilities at every position, with the last block's output replaced by that of `layer`."""
    found = reference.recorded(model, tokens, [("resid_post", layer)], actions)
    last = "resid_post", len(reference.blocks(model)) - 1
    return reference.run(model, tokens, [reference.writer({last: found["resid_post", layer]}, *last)]).cpu()


def _through(norm, part, whole):
    """What a norm makes of a part of its input, at the scale of the whole, and without its bias."""
    name = type(norm).__name__
    if "RMS" not in name:
        part, whole = (rows - rows.mean(-1, keepdim=True) for rows in (part, whole))
    eps = getattr(norm, "eps", None) or norm.variance_epsilon
    gain = norm.weight + name.startswith(("Gemma", "Qwen3Next"))
    return gain * part / (whole.square().mean() + eps).sqrt()


@torch.no_grad()
def attribution(model, example, site, layer, actions=()):
    """Each unit's own vector is formed, and sent to the two logits."""
    tokens, answer, foil = tokens_of(example)
    last = "resid_post", len(reference.blocks(model)) - 1
    found = reference.recorded(model, tokens, {(site, layer), last}, actions)
    parts = [unit[-1].reshape(-1) for unit in found[site, layer]]
    if site in ("head", "neuron"):
        projection, *_ = reference._locate(model, site, layer)
        whole = projection(torch.cat(parts))
        alone = torch.block_diag(*parts)
        parts = projection(alone) - projection(0 * alone)
        after, *_ = reference._locate(model, "attn_out" if site == "head" else "mlp_out", layer)
        if "Norm" in type(after).__name__:
            parts = _through(after, parts, whole)
    else:
        parts = torch.stack(parts)
    config = model.config
    decoder = model.get_decoder()
    norm = reference._child(decoder, "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm", "norm")
    parts = _through(norm, parts * getattr(config, "residual_multiplier", 1), found[last][0][-1])
    if getattr(decoder, "project_out", None):
        parts = decoder.project_out(parts)
    head = model.get_output_embeddings()
    logits = (head(parts) - head(0 * parts)) * getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
    return (logits[:, answer] - logits[:, foil]).cpu()


def logit_difference(model, example, actions=()):
    """Before any soft cap."""
    tokens, answer, foil = tokens_of(example)
    cap = getattr(model.config, "final_logit_softcapping", None)
    if cap:
        model.config.final_logit_softcapping = None
    logprobs = reference.run(model, tokens, actions)[-1]
    if cap:
        model.config.final_logit_softcapping = cap
    return float(logprobs[answer] - logprobs[foil])
