"""patchkit beside TransformerLens and hand-tuned nnsight, on GPT-2 small. Needs the `benchmarks` extra."""

import argparse
import os
from dataclasses import dataclass
from functools import partial
from inspect import signature
from statistics import geometric_mean

os.environ["TQDM_DISABLE"] = "1"

import nnsight
import numpy as np
import torch
from common import GPT2, LD, STR, cities, header, ioi, race, row, sums, sweep, timed, warm
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer, DynamicCache

import patchkit as pk

LAYERS, HEADS, WIDTH = 12, 12, 768
NAME_MOVERS = [(9, 9), (9, 6), (10, 0)]


@dataclass
class Tokens:
    clean: torch.Tensor
    corrupted: torch.Tensor
    answers: torch.Tensor  # [example, answer or foil]

    @staticmethod
    def of(task, tokenizer):
        examples = task.show(tokenizer).examples
        columns = [[e.prompt for e in examples], [e.counterfactual for e in examples]]
        columns.append([e.answers[0] + e.foils[0] for e in examples])
        return Tokens(*(tokenizer(texts, return_tensors="pt").input_ids for texts in columns))

    @property
    def first_change(self):
        return int((self.clean != self.corrupted).any(0).nonzero()[0])

    def gap(self, logits):
        pair = logits[:, -1].gather(1, self.answers)
        return (pair[:, 0] - pair[:, 1]).mean()


def normalized(patched, clean, corrupted):
    return ((patched - corrupted) / (clean - corrupted)).numpy()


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
    heads = [f"blocks.{layer}.attn.hook_z" for layer in range(LAYERS)]
    clean_logits, clean = model.run_with_cache(tokens.clean, names_filter=heads)
    corrupted_logits, fixed = model.run_with_cache(tokens.corrupted, names_filter=heads)
    patched = torch.zeros(max((layer for layer, _ in receivers), default=LAYERS), HEADS)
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

    def __init__(self):
        self.raw = pk.load(GPT2)
        self.model = nnsight.NNsight(self.raw)
        parameters = signature(self.raw.forward).parameters
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"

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
        blocks, streams, values = self.model.transformer.h, [], []
        with self.model.trace(ids, use_cache=True, **cache) as tracer:
            for block in blocks:
                streams.append(block.input)
                if site != "resid_pre":
                    values.append(block.attn.c_proj.input if site == "head" else block.mlp.output)
            final = self.model.transformer.ln_f.output[:, -1].save()
            tracer.stop()
        return streams, values or streams, final

    def cells(self, ids, site, layer, stream, value, cache):
        blocks = self.model.transformer.h
        with self.model.trace(ids, use_cache=True, **cache) as tracer:
            for below in range(layer):
                blocks[below].skip(stream)
            if site == "resid_pre":
                blocks[layer].input = stream
            elif site == "mlp_out":
                blocks[layer].mlp.skip(value)
            else:
                heads = blocks[layer].attn.c_proj.input.view(HEADS, *value.shape[:2], HEADS, -1)
                for head in range(HEADS):
                    heads[head, :, :, head] = value.unflatten(-1, (HEADS, -1))[:, :, head]
            final = self.model.transformer.ln_f.output[:, -1].save()
            tracer.stop()
        return final

    def __call__(self, tokens, site):
        start, (count, length) = tokens.first_change, tokens.clean.shape
        rows = self.raw.lm_head.weight[tokens.answers]
        direction = rows[:, 0] - rows[:, 1]

        def gap(final):
            return (final.view(-1, count, WIDTH) * direction).sum(-1).mean(-1)

        cache = DynamicCache()
        _, clean, clean_final = self.record(tokens.clean, site, {self.cache_name: cache})
        options = self.prefix(cache, start)
        streams, _, corrupted_final = self.record(tokens.corrupted[:, start:], site, options)
        cache, grid = options[self.cache_name], []
        for layer in range(LAYERS):
            if site == "resid_pre":
                values = [gap(corrupted_final)] * start
                for at in range(start, length):
                    stream = streams[layer][:, at - start :].clone()
                    stream[:, 0] = clean[layer][:, at]
                    final = self.cells(tokens.corrupted[:, at:], site, layer, stream, None, self.prefix(cache, at))
                    values.append(gap(final))
                grid.append(torch.cat(values))
            else:
                at, copies = (length - 1, 1) if site == "mlp_out" else (start, HEADS)
                ids, stream = (
                    tokens.corrupted[:, at:].repeat(copies, 1),
                    streams[layer][:, at - start :].repeat(copies, 1, 1),
                )
                final = self.cells(
                    ids, site, layer, stream, clean[layer][:, at:], self.prefix(cache, at, copies, layer)
                )
                grid.append(gap(final).squeeze())
        return normalized(torch.stack(grid), gap(clean_final), gap(corrupted_final))


def needed_flops(tokens, site):
    """The matrix products that an exact sweep cannot leave out. A block is 4 w² of attention and 8 w² of MLP."""
    total = 0
    length = tokens.clean.shape[1]

    def run(blocks, positions):
        return 12 * blocks * positions - 10 * (positions - 1) * (blocks > 0)  # the last needs only keys and values

    for clean, corrupted in zip(tokens.clean, tokens.corrupted, strict=True):
        changed = (clean != corrupted).nonzero()[:, 0].tolist()
        suffix = length - changed[0]
        total += run(LAYERS, length) + run(LAYERS, suffix)
        for layer in range(LAYERS):
            if site == "mlp_out":
                total += run(LAYERS - layer - 1, 1)
            elif site == "head":
                total += HEADS * (run(LAYERS - layer, suffix) - 3 * suffix * (layer < LAYERS - 1))
            else:
                total += sum(
                    run(LAYERS - layer, length - at) for at in (range(changed[0], length) if layer else changed)
                )
    return 2 * total * WIDTH**2


def multiply_rates():
    """The best FLOP/s of torch's default product and of oneDNN's, at an MLP's shape."""
    x, weight = torch.randn(1024, WIDTH), torch.randn(4 * WIDTH, WIDTH)
    kernels = (lambda: x @ weight.T, lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    return [2 * x.numel() * len(weight) / min(timed(kernel)[0] for _ in range(30)) for kernel in kernels]


def check(values):
    error = max(float(np.abs(value - values["patchkit"]).max()) for value in values.values())
    assert error < 1e-3, f"the values differ by {error}"
    return error


def without_onednn(call):
    torch.backends.mkldnn.enabled = False
    value = call()
    torch.backends.mkldnn.enabled = True
    return value


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    model, tokenizer, tuned = warm(GPT2), AutoTokenizer.from_pretrained(GPT2), TunedNnsight()
    lens = TransformerBridge.boot_transformers(GPT2, device="cpu", dtype=torch.float32)
    sweeps = {
        "last-token MLP, 64 × 16 tokens": (sums(), "mlp_out", "last"),
        "heads, 8 × 14": (ioi(), "head", "all"),
        "residual by position, 8 × 14": (cities(), "resid_pre", "each"),
        "last-token MLP, one prompt": (ioi(1), "mlp_out", "last"),
    }
    rates, gains = multiply_rates(), []
    print(f"Matrix products: {rates[0] / 1e9:.0f} GFLOP/s by default, {rates[1] / 1e9:.0f} with oneDNN")
    header(
        "sweep", "patchkit, s", "TransformerLens", "tuned nnsight", "without oneDNN, s", "share of peak", "largest gap"
    )
    for name, (task, site, at) in sweeps.items():
        tokens = Tokens.of(task, tokenizer)
        ours = partial(lambda *arguments: sweep(*arguments).effect, model, task, STR, LD, pk.SingleLayer(site, at))
        calls = {"patchkit": ours, "lens": partial(transformer_lens, lens, tokens, site)}
        seconds, values = race(
            {**calls, "nnsight": partial(tuned, tokens, site), "mkl": partial(without_onednn, ours)}, runs
        )
        gains.append([seconds[peer] / seconds[own] for own in ("patchkit", "mkl") for peer in ("lens", "nnsight")])
        peers = [f"{seconds[peer]:.3g} s, {seconds[peer] / seconds['patchkit']:.1f}×" for peer in ("lens", "nnsight")]
        share = needed_flops(tokens, site) / seconds["patchkit"] / max(rates)
        row(name, seconds["patchkit"], *peers, seconds["mkl"], f"{share:.0%}", check(values))
    means = [geometric_mean(column) for column in zip(*gains[:3], strict=True)]
    print(
        "\nGeometric means of the first three: {:.1f}× and {:.1f}×; without oneDNN {:.1f}× and {:.1f}×".format(*means)
    )

    header("paths, 8 × 14", "patchkit, s", "TransformerLens", "largest gap")
    for name, heads in ("to the logits", []), ("to three queries", NAME_MOVERS):
        receivers = [("q", *head) for head in heads] or "logits"
        calls = {
            "patchkit": lambda r=receivers: pk.path_sweep(model, ioi(), STR, LD, receivers=r, progress=False).effect,
            "lens": partial(transformer_lens_paths, lens, Tokens.of(ioi(), tokenizer), heads),
        }
        seconds, values = race(calls, runs)
        row(
            name,
            seconds["patchkit"],
            f"{seconds['lens']:.3g} s, {seconds['lens'] / seconds['patchkit']:.1f}×",
            check(values),
        )


if __name__ == "__main__":
    main()
