"""Sweeps, edges and reproductions on a GPU, beside the peers, with random weights of the real shapes.

Random weights have no effect to speak of, so precision="auto" would always widen. The rows are under "model", but
for those that say float32. Downloads nothing. Pass section names to run only those.
The peers need the `benchmarks` extra.
"""

import argparse
from copy import deepcopy
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from common import GN, HEADS, LD, STR, cities, header, ioi, peak_gib, race, ragged, row, stories, sums, timed
from generation import length, steering_rivals
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, GPTJConfig, LlamaConfig, PreTrainedTokenizerFast

import patchkit as pk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FACT = pk.Example("The Space Need le is in downtown", "Seattle", spans={"key": "The Space Need le"})
GPT2_XL = {"n_layer": 48, "n_embd": 1600, "n_head": 25}
LLAMA_3_8B = {
    "max_position_embeddings": 8192,
    "vocab_size": 128_256,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
}
MLP, RESIDUAL = pk.SingleLayer(), pk.SingleLayer("resid_pre", "each")
NEURONS = pk.SingleLayer("neuron")
AT_KEY_AND_LAST = pk.SingleLayer("resid_pre", ["key", "last"])
COLUMNS = "first call, s", "later calls, s", "peak GiB", "tier"


def word_tokenizer():
    """A token for each word and number, which gives these prompts the lengths that GPT-2's tokenizer gives."""
    examples = [FACT, *ioi(256), *cities(), *stories([80] * 64)]
    texts = [text for e in examples for text in (e.prompt, e.counterfactual or "", *e.answers, *e.foils)]
    words = dict.fromkeys([*map(str, range(530)), *"+-*=,\n", *" ".join(texts).replace(",", " ").split()])
    vocabulary = {form: index for index, form in enumerate(lead + word for word in words for lead in ("", " "))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="\n"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[^\s,]+|\n|,"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


TOKENIZER = word_tokenizer()
SETTINGS = {"tokenizer": TOKENIZER, "progress": False, "precision": "model"}


def random_model(options, kind, dtype, **shape):
    if options.small:
        narrow = {"intermediate_size": 128, "num_key_value_heads": 2} if kind is LlamaConfig else {}
        shape = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 2048, **narrow}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(kind(**shape), dtype=getattr(torch, options.dtype or dtype)).eval()


def title(name, model, *more):
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    header(f"{name}, {model.config.num_hidden_layers} × {model.config.hidden_size} in {model.dtype}, {device}", *more)


def measure(options, call, peers=None, *, compared=True):
    """A row's cells, and how many times as long each peer takes. To be `compared`, `call` must return a result."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    first, result = timed(call)
    memory = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else peak_gib()
    for peer in (peers or {}).values():
        values = peer()  # and warms it up
        if compared and result.info["model_precision"] == "float32":
            np.testing.assert_allclose(values, result.effect, atol=0.01 * np.abs(result.effect).max())
    seconds, _ = race({"patchkit": call, **(peers or {})}, options.runs)
    own = seconds.pop("patchkit")
    cells = first, own, memory, result.info["tier"] if isinstance(result, pk.Result) else ""
    return cells, [taken / own for taken in seconds.values()]


@torch.no_grad()
def beside_peers(options, name, model, shared, own):
    """`shared` are the sweeps that the peers can do too, and `own` the calls that they cannot."""
    if options.peers:
        from rivals import Tokens, TunedNnsight, transformer_lens
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        tuned = TunedNnsight(deepcopy(model))
        lens = build_bridge_from_module(
            deepcopy(model), type(model).__name__, hf_config=model.config, dtype=model.dtype
        )
    title(name, model, *COLUMNS, *["TransformerLens", "tuned nnsight"] * options.peers)
    gains = []
    for job, (task, patcher) in shared.items():
        peers = {}
        if options.peers:
            tokens = Tokens.of(task, TOKENIZER, DEVICE)
            peers["lens"] = partial(transformer_lens, lens, tokens, patcher.site)
            peers["nnsight"] = partial(tuned, tokens, patcher.site)
        cells, gain = measure(options, partial(pk.patch_sweep, model, task, STR, LD, patcher, **SETTINGS), peers)
        row(job, *cells, *(f"{times:.1f}×" for times in gain))
        gains.append(gain)
    for job, call in own.items():
        row(job, *measure(options, partial(call, **SETTINGS | call.keywords))[0])
    if options.peers:
        print("\nGeometric means: {:.1f}× and {:.1f}×".format(*map(geometric_mean, zip(*gains, strict=True))))


def gpt2(options):
    model, n = random_model(options, GPT2Config, "float32"), options.size
    shared = {
        "last-token MLP, one prompt": (ioi(1), MLP),
        "last-token MLP, 1,000 sums": (sums(n(1000)), MLP),
        "heads, 8 × 14 tokens": (ioi(n(8)), HEADS),
        "heads, 256 × 14 tokens": (ioi(n(256)), HEADS),
        "residual by position, 128 × 14": (cities(n(128)), RESIDUAL),
    }
    patch, paths = partial(pk.patch_sweep, model), partial(pk.path_sweep, model, receivers="logits")
    own = {
        "residual at key and last, 64 ragged prompts": partial(patch, ragged(n(64)), STR, LD, AT_KEY_AND_LAST),
        "paths to the logits, 5,000 prompts": partial(paths, ioi(n(5000)), STR, LD),
        "attribution of heads, 500 prompts": partial(patch, ioi(n(500)), STR, LD, HEADS, method="attribution"),
        "last-token MLP, 200 sums": partial(patch, sums(n(200)), STR, LD),
        "the same with a hook that does nothing": partial(with_idle_hook, model, sums(n(200))),
    }
    beside_peers(options, "GPT-2 small", model, shared, own)


def with_idle_hook(model, task, **settings):
    with model.transformer.h[1].mlp.register_forward_hook(lambda *_: None):
        return pk.patch_sweep(model, task, STR, LD, **settings)


def llama(options):
    model, n = random_model(options, LlamaConfig, "bfloat16", **LLAMA_3_8B), options.size
    shared = {
        "last-token MLP, one prompt": (ioi(1), MLP),
        "residual by position, one prompt": (cities(1), RESIDUAL),
        "last-token MLP, 200 sums": (sums(n(200)), MLP),
        "heads, 32 × 14": (ioi(n(32)), HEADS),
    }
    patch = partial(pk.patch_sweep, model)
    shorter = 20 if options.small else 1
    long_prompts = stories([2000 // shorter] * 4)
    own = {
        "heads, 8 × 14, in float32 arithmetic": partial(patch, ioi(n(8)), STR, LD, HEADS, precision="float32"),
        "last-token MLP, 2 × 8,000 tokens": partial(patch, stories([8000 // shorter] * 2), STR, LD),
        "heads by attribution, 100 prompts": partial(patch, ioi(n(100)), STR, LD, HEADS, method="attribution"),
        "neurons by attribution, 100 prompts": partial(patch, ioi(n(100)), STR, LD, NEURONS, method="attribution"),
        "activations of layer 1, 256 × 200 tokens": partial(
            pk.activations, model, stories([200] * n(256)), "resid_post", layers=[1]
        ),
        "residual at key and last, 64 ragged prompts": partial(patch, ragged(n(64)), STR, LD, AT_KEY_AND_LAST),
        "heads at the last token, 4 × 2,000 tokens": partial(patch, long_prompts, STR, LD, pk.SingleLayer("head")),
    }
    beside_peers(options, "Llama 3 8B", model, shared, own)
    title("Llama 3 8B", model, *COLUMNS)
    edges_and_ladder(options, model, 100)


def writing(options):
    model = random_model(options, LlamaConfig, "bfloat16", **LLAMA_3_8B)
    new_tokens = 8 if options.small else 64
    vector = torch.randn(model.config.hidden_size, device=DEVICE)
    layers = np.unique(np.linspace(0, model.config.num_hidden_layers - 1, 7).astype(int)).tolist()
    title("Llama 3 8B", model, *COLUMNS, *["a `generate` for each run", "one for all"] * options.peers)

    def beside_generate(job, call, task, patcher):
        prompts = TOKENIZER([example.prompt for example in task], return_tensors="pt").to(DEVICE)
        rivals = steering_rivals(model, prompts, patcher, new_tokens) if options.peers else {}
        cells, gains = measure(options, call, rivals, compared=False)
        row(job, *cells, *(f"{times:.1f}×" for times in gains))

    task = stories([200] * options.size(32))
    patches = [pk.Patch("resid_pre", 2, at="all", value=pk.Steer(vector))]
    call = partial(pk.predict, model, task, patches=patches, new_tokens=new_tokens, **SETTINGS)
    patcher = pk.SingleLayer("resid_pre", "all", layers=[2], value=pk.Steer(vector, [1]))
    beside_generate(f"predict, clean and steered, 32 × 200 tokens and {new_tokens} new", call, task, patcher)

    task = stories([40] * options.size(16))
    patcher = pk.SingleLayer("resid_pre", "all", layers=layers, value=pk.Steer(vector, [1, 2, 4, 8]))
    call = partial(pk.patch_sweep, model, task, None, pk.TextScore(length, new_tokens=new_tokens), patcher, **SETTINGS)
    beside_generate(f"{4 * len(layers)} steering cells, 16 × 40 tokens and {new_tokens} new", call, task, patcher)


def edges_and_ladder(options, model, pairs):
    arguments = model, ioi(options.size(pairs)), STR, LD
    scores = partial(pk.edge_sweep, *arguments, **SETTINGS)
    row(f"integrated edges, {pairs:,} pairs", *measure(options, scores)[0])
    result = scores()
    row("making a ladder of circuits", *measure(options, result.circuits)[0])
    row("running it", *measure(options, partial(pk.faithfulness, *arguments, result.circuits(), **SETTINGS))[0])


def edges(options):
    model = random_model(options, GPT2Config, "float32")
    title("GPT-2 small", model, *COLUMNS)
    edges_and_ladder(options, model, 1000)
    exact = partial(pk.edge_sweep, model, ioi(options.size(100)), STR, LD, method="exact", **SETTINGS)
    row("every edge exactly, 100 pairs", *measure(options, exact)[0])


def appendix(options):
    model = random_model(options, GPTJConfig, "float16")
    metrics = [LD, pk.Probability(), pk.StolfoRelative()]
    tasks = [pk.tasks.arithmetic(op, options.size(200), only_correct=False) for op in "+-*"]

    def run():
        *_, last = (pk.compare(model, task, [GN, STR], metrics, draws=1, **SETTINGS) for task in tasks)
        return last[STR, LD]

    title("GPT-J", model, *COLUMNS)
    row("the arithmetic appendix, 3 × 200 prompts", *measure(options, run)[0])


def tracing(options):
    model = random_model(options, GPT2Config, "float32", **GPT2_XL)
    maps = [pk.SingleLayer("resid_post", "each"), *(pk.SlidingWindow(10, s, "each") for s in ("mlp_out", "attn_out"))]

    def run():
        *_, last = (pk.patch_sweep(model, pk.Task([FACT]), GN, pk.Probability(), m, **SETTINGS) for m in maps)
        return last

    title("GPT-2 XL", model, *COLUMNS)
    row("three causal-tracing maps", *measure(options, run)[0])


def main():
    sections = {section.__name__: section for section in (gpt2, llama, writing, edges, appendix, tracing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    parser.add_argument("--small", action="store_true", help="four layers of width 256, for a CPU")
    parser.add_argument("--n", type=int, default=5000, help="the most prompts in a task")
    parser.add_argument("--dtype", help="by default float32 for GPT-2, bfloat16 for Llama and float16 for GPT-J")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    options.size = partial(min, options.n)
    for name in options.sections or sections:
        sections[name](options)


if __name__ == "__main__":
    main()
