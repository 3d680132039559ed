"""Both lenses on GPT-2 small beside TransformerLens, which is in the `benchmarks` extra.

With `record`, it writes TransformerLens's values for the tests.
"""

import json
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from common import GPT2, header, ioi, race, row, warm
from transformers import AutoTokenizer

import patchkit as pk

RECORDED = Path(__file__).parents[1] / "tests/data/lenses_of_transformer_lens.json"
CACHED = {"head": "attn.hook_z", "neuron": "mlp.hook_post", "attn_out": "hook_attn_out", "mlp_out": "hook_mlp_out"}


class TransformerLens:
    """With norms folded and weights centred, which its attribution needs. It caches only what each call reads."""

    def __init__(self):
        from transformer_lens.model_bridge import TransformerBridge

        self.model = TransformerBridge.boot_transformers(GPT2, device="cpu", dtype=torch.float32)
        # By default it would move each head's value bias out of that head, and into the layer's bias.
        self.model.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)

    def cache(self, tokens, *endings):
        endings = (*endings, "hook_resid_pre", "hook_resid_post", "ln_final.hook_scale")
        return self.model.run_with_cache(tokens.clean, names_filter=lambda name: name.endswith(endings))[1]

    def lens(self, tokens, at):
        """The five largest probabilities, as [example, layer, position, top]. Its first row is of the embeddings."""
        positions = -1 if at == "last" else None
        found = self.cache(tokens).logit_lens(positions=positions, return_type="probs", top_k=5)
        return found.values[1:].transpose(0, 1).squeeze().numpy()

    def attribution(self, tokens, site):
        cache = self.cache(tokens, CACHED[site])
        if site == "head":
            parts = cache.stack_head_results(pos_slice=-1)
        elif site == "neuron":
            parts = cache.stack_neuron_results(self.model.cfg.n_layers, pos_slice=-1)
        else:
            parts = cache.decompose_resid(mode=site.removesuffix("_out"), incl_embeds=False, pos_slice=-1)
        return cache.logit_attrs(parts, *tokens.answers.T, pos_slice=-1).T.numpy()


def lens(model, task, at):
    return pk.logit_lens(model, task, at, progress=False)["top_probability"].values.squeeze()


def attribution(model, task, site):
    return pk.logit_attribution(model, task, site, progress=False).per_example.reshape(len(task), -1)


def peers(model):
    from rivals import Tokens, share_matrix_kernel

    share_matrix_kernel()
    peer, tokenizer = TransformerLens(), AutoTokenizer.from_pretrained(GPT2)
    jobs = {
        "lens at the last token, 32 × 14": (lens, peer.lens, 32, "last"),
        "lens at every token, 2 × 14": (lens, peer.lens, 2, "all"),
        "heads, 32 × 14": (attribution, peer.attribution, 32, "head"),
        "MLPs, 32 × 14": (attribution, peer.attribution, 32, "mlp_out"),
        "neurons, 2 × 14": (attribution, peer.attribution, 2, "neuron"),
    }
    header("job", "patchkit, s", "TransformerLens", "largest gap")
    for name, (ours, theirs, size, what) in jobs.items():
        task = ioi(size)
        calls = {"ours": partial(ours, model, task, what), "theirs": partial(theirs, Tokens.of(task, tokenizer), what)}
        seconds, values = race(calls)
        gap = float(np.abs(values["ours"] - values["theirs"]).max())
        row(name, seconds["ours"], f"{seconds['theirs']:.3g} s, {seconds['theirs'] / seconds['ours']:.1f}×", gap)
        assert gap < 1e-3


def record(_):
    from rivals import Tokens

    peer, task = TransformerLens(), ioi(2)
    tokens = Tokens.of(task, AutoTokenizer.from_pretrained(GPT2))
    values = {site: peer.attribution(tokens, site) for site in CACHED}
    neurons = np.sort(np.argsort(-np.abs(values["neuron"][0]))[:16])
    values |= {"neuron": values["neuron"][:, neurons], "top_probability": peer.lens(tokens, "last")}
    recorded = {
        "source": f"Computed by TransformerLens {version('transformer_lens')} (Nanda and Bloom) on {GPT2}, with "
        "`python benchmarks/lenses.py record`.",
        "examples": [[example.prompt, example.answer, example.foil] for example in task],
        "neurons": neurons.tolist(),
        "values": {name: own.astype(float).round(5).tolist() for name, own in values.items()},
    }
    RECORDED.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    gpt2 = warm(GPT2)
    with torch.no_grad():
        for section in sys.argv[1:] or ["peers"]:
            globals()[section](gpt2)
