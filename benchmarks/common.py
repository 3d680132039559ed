"""Prompts, timing and tables for the benchmarks."""

import resource
import time
from random import Random
from statistics import median

import torch
import transformers

import patchkit as pk
from patchkit.models.hooks import shadowed
from patchkit.runtime.kernels import fused_kernels, product_kernels

STR, GN, LD = pk.SymmetricTokenReplacement(), pk.GaussianNoise(), pk.LogitDifference()
GPT2, HEADS = "openai-community/gpt2", pk.SingleLayer("head", "all")
GPT2_VOCABULARY = 50_257
NAMES = ["Mary", "John", "Paul", "Kate", "Mark", "Anna", "James", "Laura", "David", "Sarah"]
NAME_MOVERS = [(9, 9), (9, 6), (10, 0)]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def sums(n=64):
    """Two-shot sums of 16 GPT-2 tokens with one-token answers."""
    return pk.tasks.arithmetic("+", n, largest=150, only_correct=False)


def ioi(n=8):
    """14 GPT-2 tokens, corrupted at the tenth."""
    template = "When {} and {} went to the store, {} gave a drink to"
    pairs = [Random(index).sample(NAMES, 2) for index in range(n)]
    return pk.Task(
        pk.Example(template.format(a, b, b), a, counterfactual=template.format(a, b, a), foil=b) for a, b in pairs
    )


def cities(n=8):
    """14 GPT-2 tokens, corrupted at the second."""
    template = "In {} the people who live in the old town by the river mostly speak"
    known = [("Paris", "French"), ("Rome", "Italian"), ("Berlin", "German"), ("Madrid", "Spanish")]
    known += [("Moscow", "Russian"), ("Tokyo", "Japanese"), ("Warsaw", "Polish"), ("Athens", "Greek")]
    pairs = [(known[index % 8], known[(index + 3) % 8]) for index in range(n)]
    return pk.Task(
        pk.Example(template.format(a), x, counterfactual=template.format(b), foil=y) for (a, x), (b, y) in pairs
    )


def stories(lengths):
    """Random words of the given GPT-2 token counts, with a name to recall in the middle."""
    words = ["the", "old", "house", "stood", "near", "a", "river", "and", "people", "came", "to", "see", "it"]
    examples = []
    for index, length in enumerate(lengths):
        rng = Random(index)
        before, after = (" ".join(rng.choices(words, k=k)) for k in (length // 2 - 1, length - length // 2 - 4))
        a, b = rng.sample(NAMES, 2)
        template = f"{before} met {{}} {after}".rstrip() + " The name was"
        examples.append(pk.Example(template.format(a), a, counterfactual=template.format(b), foil=b))
    return pk.Task(examples)


def ragged(n=64):
    """Stories of 8 to 80 tokens."""
    return stories([Random(index).randint(8, 80) for index in range(n)])


def autoencoder(features, width=768):
    """Random weights, with the 64 largest features of a token active."""
    weights = torch.randn(features, width, generator=torch.Generator().manual_seed(0)) / width**0.5

    def encode(rows):
        scores = rows @ weights.T
        largest = scores.topk(64)
        return torch.zeros_like(scores).scatter(1, largest.indices, largest.values)

    return pk.Features(encode, lambda active: active @ weights)


def thin_llama(dtype=torch.float32, **sizes):
    """With GPT-2's vocabulary, and so thin that its arithmetic takes next to no time, as on a GPU."""
    usual = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 12}
    return _random_model(transformers.LlamaConfig(**{"vocab_size": GPT2_VOCABULARY, **usual, **sizes}), dtype)


def thin_mixture():
    """Four layers that each choose 8 of 128 experts."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 96, "num_attention_heads": 8, "num_hidden_layers": 4}
    routing = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(vocab_size=GPT2_VOCABULARY, tie_word_embeddings=True, **sizes, **routing)
    return _random_model(config, torch.float32)


def _random_model(config, dtype):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_kernels(model):
    """Gives a plain call of the model the kernels that patchkit would use."""
    return shadowed(product_kernels(model) | fused_kernels(model))


def sweep(*arguments, **options):
    return pk.patch_sweep(*arguments, progress=False, **options)


def warm(name):
    """A model whose tokenizer is loaded, as it is after a notebook's first sweep."""
    model = pk.load(name)
    sweep(model, ioi(1), STR, LD)
    return model


def timed(call):
    """Seconds, and the value. Results are on the host, so an accelerator has finished."""
    start = time.perf_counter()
    value = call()
    return time.perf_counter() - start, value


def race(calls, runs=3):
    """Alternate the calls. Returns each one's median seconds and last value."""
    rounds = [{name: timed(call) for name, call in calls.items()} for _ in range(runs)]
    return {name: median(r[name][0] for r in rounds) for name in calls}, {name: rounds[-1][name][1] for name in calls}


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def header(*cells):
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"\n{versions}, {torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}\n")
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)
