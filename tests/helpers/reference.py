"""Patching from its definition: bare hooks, one prompt and one cell at a time, none of patchkit's engine."""

from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import tiny
import torch

BLOCKS = {
    **dict.fromkeys(("gpt2", "gptj", "gpt_neo", "bloom", "falcon"), "transformer.h"),
    "gpt_neox": "gpt_neox.layers",
    "opt": "model.decoder.layers",
    "mamba": "backbone.layers",
}
ATTENTION = {
    **dict.fromkeys(("gpt2", "gptj"), "attn"),
    **dict.fromkeys(("bloom", "falcon"), "self_attention"),
    "gpt_neo": "attn.attention",
    "gpt_neox": "attention",
}


def blocks(model):
    return model.get_submodule(BLOCKS.get(model.config.model_type, "model.layers"))


def _child(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def _locate(model, site, layer):
    """The module, whether its input is meant, and a function from its tensor to a [position, ...] view per unit."""
    config, family, block = model.config, model.config.model_type, blocks(model)[layer]
    whole = lambda x: [x.view(-1, x.shape[-1])]  # noqa: E731
    if site.startswith("resid"):
        return block, site == "resid_pre", whole
    mlp = block if family in ("opt", "mamba") else _child(block, "mlp", "feed_forward")
    if site == "neuron" or (site == "mlp_out" and family in ("opt", "bloom")):
        down = _child(mlp, "down_proj", "c_proj", "fc_out", "dense_4h_to_h", "fc2", "w2")
        return down, site == "neuron", whole if site == "mlp_out" else lambda x: whole(x)[0].T
    post_norm = family in ("gemma2", "gemma3_text", "olmo2", "flex_olmo")
    if site == "mlp_out":
        return block.post_feedforward_layernorm if post_norm else mlp, False, whole
    attention = block.get_submodule(ATTENTION[family]) if family in ATTENTION else None
    attention = attention or _child(block, "self_attn", "conv", "linear_attn", "mixer")
    if site == "pattern":
        return attention, False, lambda x: x[0]
    out = _child(attention, "o_proj", "c_proj", "out_proj", "dense")
    if site == "attn_out":
        return block.post_attention_layernorm if post_norm else out, False, whole
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    split = lambda x: list(x[0].split(size, dim=-1))  # noqa: E731
    if site == "head":
        return out, True, split
    if family in ("gpt2", "phi3") or (
        family == "falcon" and config.multi_query and not config.new_decoder_architecture
    ):
        shared = {"gpt2": heads, "phi3": 2, "falcon": 1}[family]
        part = {"q": slice(heads), "k": slice(heads, heads + shared), "v": slice(heads + shared, None)}[site]
        return _child(attention, "c_attn", "qkv_proj", "query_key_value"), False, lambda x: split(x)[part]
    if family in ("gpt_neox", "bloom", "falcon"):
        order = "qqkvqqkv" if getattr(config, "new_decoder_architecture", False) else "qkv" * heads
        return (
            attention.query_key_value,
            False,
            lambda x: [p for p, o in zip(split(x), order, strict=True) if o == site],
        )
    module = _child(attention, f"{site}_norm", f"{site}_layernorm", f"{site}_proj")
    if site == "v" or family not in ("qwen3", "cohere", "lfm2", "qwen3_next", "gemma3_text", "phi"):
        return module, False, split
    return module, False, lambda x: x[0] if family in ("gemma3_text", "phi") else x[0].transpose(0, 1)


@contextmanager
def _touching_middle(model, layer, action):
    """Work out the block's input plus attention, and have attention add whatever makes that sum the new value."""
    block = blocks(model)[layer]
    attention, *_ = _locate(model, "attn_out", layer)
    forward = block.forward
    inputs = []

    def keep_input(stream, *args, **kwargs):
        inputs.append(stream.clone())
        with during_block:
            return forward(stream, *args, **kwargs)

    def add(_, __, output):
        before = inputs.pop()
        scale = getattr(block, "residual_multiplier", 1)
        stream = before + scale * output
        action([stream.view(-1, stream.shape[-1])])
        if scale != 1:  # dividing by it would round, and leave no true zero
            block.residual_multiplier = 1
            undo = block.mlp.register_forward_pre_hook(lambda *_: setattr(block, "residual_multiplier", scale))
            during_block.enter_context(undo)
        return stream - before

    def hook_attention(*_):  # this late, so as to follow any hook for attn_out
        during_block.enter_context(attention.register_forward_hook(add))

    during_block = ExitStack()
    with mock.patch.object(block, "forward", keep_input), block.register_forward_pre_hook(hook_attention):
        yield


def _touching_router(model, layer, action):
    """Have the router itself choose every expert, most with a weight of zero."""

    def reroute(_, __, output):
        logits, weights, chosen = output
        dense = weights.new_zeros(logits.shape).scatter(1, chosen, weights)
        action([dense])
        return logits, dense, torch.arange(dense.shape[1], device=dense.device).repeat(len(dense), 1)

    return _child(blocks(model)[layer].mlp, "gate", "router").register_forward_hook(reroute)


def _touching_experts(model, layer, action):
    """An expert's term is what the experts give with all other weights at zero."""

    def add_up(experts, args, output):
        inputs, chosen, weights = args
        terms = getattr(output, "terms", None)  # as an earlier hook has left them
        terms = terms or [experts.forward(inputs, chosen, weights * (chosen == n)) for n in range(experts.num_experts)]
        action(terms)
        total = sum(terms)
        total.terms = terms
        return total

    return blocks(model)[layer].mlp.experts.register_forward_hook(add_up)


@contextmanager
def touching(model, site, layer, action):
    """Call `action(units)` on views of the activation, which it may overwrite."""
    if special := {"resid_mid": _touching_middle, "router": _touching_router, "expert": _touching_experts}.get(site):
        with special(model, layer, action):
            yield
        return
    module, is_input, units = _locate(model, site, layer)

    def apply(value):
        tensor = (value[0] if isinstance(value, tuple) else value).clone()
        action(units(tensor))
        return (tensor, *value[1:]) if isinstance(value, tuple) else tensor

    if site == "pattern":
        softmax, forward = torch.nn.functional.softmax, module.forward

        def attend(*args, **kwargs):
            with mock.patch("torch.nn.functional.softmax", lambda *a, **k: apply(softmax(*a, **k))):
                return forward(*args, **kwargs)

        with mock.patch.object(module, "forward", attend):
            yield
    elif is_input:
        with module.register_forward_pre_hook(lambda _, args: apply(args)):
            yield
    else:
        with module.register_forward_hook(lambda _, __, output: apply(output)):
            yield


@torch.no_grad()
def run(model, tokens, actions=()):
    with ExitStack() as stack:
        for site, layer, action in actions:
            stack.enter_context(touching(model, site, layer, action))
        return model.eval()(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].log_softmax(-1)


def recorded(model, tokens, taps, actions=()):
    found = {}
    keep = [(*tap, lambda units, tap=tap: found.update({tap: [u.clone() for u in units]})) for tap in taps]
    run(model, tokens, [*actions, *keep])
    return found


def writer(values, site, layer, unit=None, positions=slice(None)):
    def write(units):
        for index in range(len(units)) if unit is None else [unit]:
            units[index][positions] = values[site, layer][index][positions]

    return site, layer, write


def scored(example, direction, patched_run):
    """[log P(answer), log P(foil)], where `patched_run(base, source, prompt_length)` gives log-probabilities."""
    encode = tiny.tokenizer().encode
    clean, corrupted = encode(example.prompt), encode(example.counterfactual)
    base, source = (corrupted, clean) if direction == "denoise" else (clean, corrupted)
    logprobs_after = cache(lambda *tokens: patched_run([*base, *tokens], [*source, *tokens], len(clean)))
    sides = []
    for given in (example.answer, example.foil):
        options = []
        for option in [given] if isinstance(given, str) else given:
            tail = encode(f"{example.prompt} {option}")[len(clean) :]
            logprobs = logprobs_after(*tail[:-1])
            options.append(sum(logprobs[len(clean) - 1 + step, token] for step, token in enumerate(tail)))
        sides.append(float(torch.stack(options).logsumexp(0)))
    return sides


def _positions(at, prompt, total):
    chosen = {"all": list(range(prompt)), "last": [prompt - 1]}.get(at) or [at % prompt]
    return chosen + list(range(prompt, total)) * (prompt - 1 in chosen)


def patch(model, example, patches, direction="denoise"):
    """The scores with the (site, layer, at, unit) patches applied together."""

    def patched_run(base, source, prompt):
        values = recorded(model, source, {(site, layer) for site, layer, *_ in patches})
        writers = [writer(values, s, layer, unit, _positions(at, prompt, len(base))) for s, layer, at, unit in patches]
        return run(model, base, writers)

    return scored(example, direction, patched_run)


def path(model, example, sender, at, receivers, direction="denoise"):
    """Wang et al.'s four passes: source, base, base with all heads fixed but the sender, base with the receivers."""
    heads = [("head", layer) for layer in range(len(blocks(model)))]

    def patched_run(base, source, prompt):
        fixed, changed = recorded(model, base, heads), recorded(model, source, heads)
        third = [writer(fixed, *tap) for tap in heads]
        third.append(writer(changed, "head", *sender, _positions(at, prompt, len(base))))
        if receivers == "logits":
            return run(model, base, third)
        received = recorded(model, base, {(site, layer) for site, layer, _ in receivers}, third)
        return run(model, base, [writer(received, *receiver) for receiver in receivers])

    return scored(example, direction, patched_run)
