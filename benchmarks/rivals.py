"""The same sweeps in TransformerLens and in hand-tuned nnsight. Needs the `benchmarks` extra."""

from dataclasses import dataclass
from functools import partial, wraps
from inspect import signature

import nnsight
import numpy as np
import torch
from transformer_lens import patching
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from patchkit.runtime.kernels import linear

patching.tqdm = lambda steps: steps  # its progress bars


def share_matrix_kernel():
    """Send every linear layer in this process through the kernel that patchkit would choose for it."""
    torch.nn.Linear.forward = wraps(torch.nn.Linear.forward)(lambda self, x: linear(x, self.weight, self.bias))
    Conv1D.forward = wraps(Conv1D.forward)(lambda self, x: linear(x, self.weight.T, self.bias))


@dataclass
class Tokens:
    clean: torch.Tensor
    corrupted: torch.Tensor
    answers: torch.Tensor  # [example, answer or foil]

    @staticmethod
    def of(task, tokenizer, device="cpu"):
        examples = task.show(tokenizer).examples
        columns = [[e.prompt for e in examples], [e.counterfactual for e in examples]]
        columns.append([e.answers[0] + e.foils[0] for e in examples])
        return Tokens(*(tokenizer(texts, return_tensors="pt").input_ids.to(device) for texts in columns))

    @property
    def first_change(self):
        return int((self.clean != self.corrupted).any(0).nonzero()[0])

    def gap(self, logits):
        pair = logits[:, -1].gather(1, self.answers)
        return (pair[:, 0] - pair[:, 1]).mean()


def normalized(patched, clean, corrupted):
    return ((patched - corrupted) / (clean - corrupted)).float().cpu().numpy()


def transformer_lens(model, tokens, site):
    hook = {"mlp_out": "mlp", "head": "hook_z", "resid_pre": "hook_resid_pre"}[site]
    logits, cache = model.run_with_cache(
        tokens.clean, names_filter=lambda name: hook in name and "_in" not in name[-3:]
    )
    if site == "mlp_out":
        function = partial(
            patching.generic_activation_patch,
            patch_setter=lambda act, index, clean: patching.layer_pos_patch_setter(act, (index[0], -1), clean),
            activation_name="mlp_out",
            index_axis_names=("layer",),
        )
    else:
        function = patching.get_act_patch_attn_head_out_all_pos if site == "head" else patching.get_act_patch_resid_pre
    patched = function(model, tokens.corrupted, cache, tokens.gap)
    return normalized(patched, tokens.gap(logits), tokens.gap(model(tokens.corrupted)))


def transformer_lens_paths(model, tokens, receivers):
    """Path patching with hooks, as its users write it: the library has no sweep for it."""
    layers, head_count = model.cfg.n_layers, model.cfg.n_heads
    heads = [f"blocks.{layer}.attn.hook_z" for layer in range(layers)]
    clean_logits, clean = model.run_with_cache(tokens.clean, names_filter=heads)
    corrupted_logits, fixed = model.run_with_cache(tokens.corrupted, names_filter=heads)
    patched = torch.zeros(
        max((layer for layer, _ in receivers), default=layers), head_count, device=tokens.clean.device
    )
    for layer, head in np.ndindex(patched.shape):

        def hold(z, hook, name, sender=heads[layer], head=head):
            z = fixed[name].clone()
            if name == sender:
                z[:, :, head] = clean[name][:, :, head]
            return z

        def deliver(q, hook, at, received):
            chosen = [h for n, h in receivers if n == at]
            q[:, :, chosen] = received[at][:, :, chosen]
            return q

        hooks = [(name, partial(hold, name=name)) for name in heads]
        if receivers:
            received, queries = {}, {n: f"blocks.{n}.attn.hook_q" for n, _ in receivers}
            hooks += [(name, lambda q, hook, n=n, r=received: r.update({n: q.clone()})) for n, name in queries.items()]
            model.run_with_hooks(tokens.corrupted, fwd_hooks=hooks, stop_at_layer=max(queries) + 1)
            hooks = [(name, partial(deliver, at=n, received=received)) for n, name in queries.items()]
        patched[layer, head] = tokens.gap(model.run_with_hooks(tokens.corrupted, fwd_hooks=hooks))
    return normalized(patched, tokens.gap(clean_logits), tokens.gap(corrupted_logits))


class TunedNnsight:
    """Batched cells, `skip` below the layer, cached prefixes, `stop` before the unembedding, two of its rows."""

    def __init__(self, model):
        self.raw, self.model = model, nnsight.NNsight(model)
        self.heads, self.is_gpt2 = model.config.num_attention_heads, model.config.model_type == "gpt2"
        body = self.model.transformer if self.is_gpt2 else self.model.model
        self.blocks, self.norm = (body.h, body.ln_f) if self.is_gpt2 else (body.layers, body.norm)
        parameters = signature(self.raw.forward).parameters
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"

    def projection(self, block):
        return block.attn.c_proj if self.is_gpt2 else block.self_attn.o_proj

    def prefix(self, cache, stop, copies=1, first_layer=0):
        """Keys before `stop`. Skipped layers get views, which cost nothing."""
        made = DynamicCache()
        for index, layer in enumerate(cache.layers):
            made.update(layer.keys[:, :, :0], layer.values[:, :, :0], index)
            tiles = (copies if index >= first_layer else 1, 1, 1, 1)
            pair = (
                x[:, :, :stop].repeat(tiles) if tiles[0] > 1 else x[:, :, :stop] for x in (layer.keys, layer.values)
            )
            made.layers[index].keys, made.layers[index].values = pair
        return {self.cache_name: made}

    def record(self, ids, site, cache):
        blocks, streams, values = self.blocks, [], []
        with self.model.trace(ids, use_cache=True, **cache) as tracer:
            for block in blocks:
                streams.append(block.input)
                if site != "resid_pre":
                    values.append(self.projection(block).input if site == "head" else block.mlp.output)
            final = self.norm.output[:, -1].save()
            tracer.stop()
        return streams, values or streams, final

    def cells(self, ids, site, layer, stream, value, cache):
        blocks = self.blocks
        with self.model.trace(ids, use_cache=True, **cache) as tracer:
            for below in range(layer):
                blocks[below].skip(stream)
            if site == "resid_pre":
                blocks[layer].input = stream
            elif site == "mlp_out":
                blocks[layer].mlp.skip(value)
            else:
                heads = self.projection(blocks[layer]).input.view(self.heads, *value.shape[:2], self.heads, -1)
                for head in range(self.heads):
                    heads[head, :, :, head] = value.unflatten(-1, (self.heads, -1))[:, :, head]
            final = self.norm.output[:, -1].save()
            tracer.stop()
        return final

    def __call__(self, tokens, site):
        start, length = tokens.first_change, tokens.clean.shape[1]
        rows = self.raw.lm_head.weight[tokens.answers]
        direction = rows[:, 0] - rows[:, 1]

        def gap(final):
            return (final.view(-1, *direction.shape) * direction).sum(-1).mean(-1)

        cache = DynamicCache()
        _, clean, clean_final = self.record(tokens.clean, site, {self.cache_name: cache})
        options = self.prefix(cache, start)
        streams, _, corrupted_final = self.record(tokens.corrupted[:, start:], site, options)
        cache, grid = options[self.cache_name], []
        for layer in range(len(self.blocks)):
            if site == "resid_pre":
                values = [gap(corrupted_final)] * start
                for at in range(start, length):
                    stream = streams[layer][:, at - start :].clone()
                    stream[:, 0] = clean[layer][:, at]
                    final = self.cells(tokens.corrupted[:, at:], site, layer, stream, None, self.prefix(cache, at))
                    values.append(gap(final))
                grid.append(torch.cat(values))
            else:
                at, copies = (length - 1, 1) if site == "mlp_out" else (start, self.heads)
                ids, stream = (
                    tokens.corrupted[:, at:].repeat(copies, 1),
                    streams[layer][:, at - start :].repeat(copies, 1, 1),
                )
                final = self.cells(
                    ids, site, layer, stream, clean[layer][:, at:], self.prefix(cache, at, copies, layer)
                )
                grid.append(gap(final).squeeze())
        return normalized(torch.stack(grid), gap(clean_final), gap(corrupted_final))
