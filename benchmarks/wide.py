"""Every feature through the public calls, beside the plain engine. Pass section names to run only those."""

import os
import subprocess
import sys
from functools import partial
from random import Random

import numpy as np
import torch
from common import (
    GN,
    GPT2,
    HEADS,
    LD,
    STR,
    header,
    ioi,
    peak_gib,
    race,
    ragged,
    row,
    stories,
    sums,
    sweep,
    timed,
    warm,
    with_kernels,
)
from every_call import GROUPS, SHARDED
from transformers import AutoTokenizer

import patchkit as pk


def batched_hooks(model, examples, tokenizer):
    """The last-token MLP sweep as most people write it: all prompts in a batch, one forward pass a layer."""
    columns = [[e.prompt for e in examples], [e.counterfactual for e in examples]]
    columns.append([e.answers[0] + e.foils[0] for e in examples])
    clean, corrupted, answers = (tokenizer(texts, return_tensors="pt").input_ids.to(model.device) for texts in columns)
    mlps, stored = [block.mlp for block in model.transformer.h], {}

    @torch.no_grad()
    def gap(tokens, modules=(), hook=None):
        handles = [module.register_forward_hook(hook) for module in modules]
        pair = model(tokens, logits_to_keep=1, use_cache=False).logits[:, -1].gather(1, answers)
        for handle in handles:
            handle.remove()
        return float((pair[:, 0] - pair[:, 1]).mean())

    def restore(module, _, output):
        output[:, -1] = stored[module]

    high, low = gap(clean, mlps, lambda module, _, output: stored.update({module: output[:, -1]})), gap(corrupted)
    return np.array([(gap(corrupted, [mlp], restore) - low) / (high - low) for mlp in mlps])


def hooks(model):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    by_hand = partial(batched_hooks, model, sums().show(tokenizer).examples, tokenizer)
    seconds, values = race({"ours": lambda: sweep(model, sums(), STR, LD).effect, "hooks": by_hand})
    np.testing.assert_allclose(values["ours"], values["hooks"], atol=1e-3)
    header("last-token MLP, 64 × 16 tokens", "patchkit, s", "batched hooks, s", "gain", "peak GiB of both")
    row("GPT-2", *seconds.values(), f"{seconds['hooks'] / seconds['ours']:.1f}×", peak_gib())


def beside_plain(name, model, task, corruption=STR, metric=LD, patcher=None, sample=None, **options):
    """The plain engine costs the same for every cell and example, so it runs on a sample and is scaled up."""
    arguments = corruption, metric, patcher or pk.SingleLayer()
    seconds, fast = timed(lambda: sweep(model, task, *arguments, **options))
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    examples = task.show(tokenizer).examples
    rows = Random(0).sample(range(len(examples)), min(sample or 2, len(examples)))
    cells = sorted(Random(0).sample(range(fast.effect.size), min(12, fast.effect.size)))

    def some_cells(shape):
        grid = arguments[2](shape)
        places = np.array(np.unravel_index(cells, fast.effect.shape)).T
        labels = [[axis[i] for axis, i in zip(fast.coords.values(), place, strict=True)] for place in places]
        return pk.Grid({"cell": range(len(cells))}, lambda cell: grid.cell(*labels[cell]))

    same_noise = pk.GaussianNoise(std=fast.info["noise_std"]) if fast.info["noise_std"] else corruption
    subset, options = pk.Task(examples[r] for r in rows), {**options, "draws": fast.info["draws"], "engine": "plain"}
    part, plain = timed(lambda: sweep(model, subset, same_noise, metric, some_cells, **options))
    fixed, _ = timed(lambda: sweep(model, ioi(1), STR, LD, pk.SingleLayer(layers=[0]), engine="plain"))
    gap = np.abs(fast.numerator.reshape(len(examples), -1)[np.ix_(rows, cells)] - plain.numerator).max()
    scale = len(examples) / len(rows) * (fast.effect.size + 2) / (len(cells) + 2)
    whole = fixed + (part - fixed) * scale  # what a call costs whatever its size is not scaled up
    row(name, f"{len(examples)} × {fast.effect.size}", seconds, f"{whole:.0f}", f"{whole / seconds:.0f}×", f"{gap:.0e}")


COLUMNS = "examples × cells", "patchkit, s", "plain engine, s", "gain", "largest gap"


def sites(model):
    header("site, at all of 16 tokens, corrupted at the ninth", *COLUMNS)
    for site in ("resid_pre", "resid_post", "attn_out", "mlp_out", "head", "q", "k", "v", "pattern"):
        beside_plain(f"`{site}`", model, stories([16] * 8), patcher=pk.SingleLayer(site, "all"))
    beside_plain("`neuron`, layer 6", model, stories([16]), patcher=pk.SingleLayer("neuron", "all", layers=[6]))


def erase_key(prompt, rng):
    return prompt.embeddings * ~prompt.mask("key")[:, None]


def logprob_gain(clean, corrupted, patched):
    return patched.logprob - corrupted.logprob


def inputs(model):
    header("last-token MLP on GPT-2, unless said", *COLUMNS)
    beside_plain("one prompt of 8 tokens", model, stories([8]))
    beside_plain("2,000 prompts of 8 tokens", model, stories([8] * 2000))
    beside_plain("one prompt of 500 tokens", model, stories([500]))
    beside_plain("16 prompts of 500 tokens", model, stories([500] * 16), sample=1)
    beside_plain("500 tokens, heads at the last", model, stories([500] * 2), patcher=pk.SingleLayer("head"), sample=1)
    beside_plain("8 to 80 tokens", model, ragged(), sample=6)
    beside_plain("8 to 80 tokens, at the key", model, ragged(), patcher=pk.SingleLayer(at="key"), sample=6)
    beside_plain("windows of 5", model, pk.tasks.ioi(64), patcher=pk.SlidingWindow(5))
    beside_plain("ten noise draws", model, pk.tasks.ioi(16), GN, sample=1)
    beside_plain("custom corruption and metric", model, pk.tasks.ioi(64), erase_key, logprob_gain)
    beside_plain("noising", model, pk.tasks.ioi(64), direction="noise")
    beside_plain("heads, KL divergence", model, pk.tasks.ioi(8), metric=pk.KLDivergence(), patcher=HEADS)
    beside_plain("100 alternative answers", model, pk.tasks.greater_than(64))
    beside_plain("Pythia-160M, heads", warm("EleutherAI/pythia-160m"), pk.tasks.ioi(8), patcher=HEADS)
    smol = warm("HuggingFaceTB/SmolLM2-360M")
    beside_plain("SmolLM2-360M, answers of 4 tokens", smol, pk.tasks.arithmetic("+", 24, only_correct=False), sample=1)


def ratio(name, first, second, runs=3):
    seconds, values = race({"first": first, "second": second}, runs)
    row(name, *seconds.values(), seconds["first"] / seconds["second"])
    return values.values()


def features(model):
    header("first / second", "first, s", "second, s", "ratio")
    metrics = [LD, pk.Probability(), pk.StolfoRelative()]
    ratio(
        "`compare` of 2 × 3 methods / one `Probability` sweep, 64 sums",
        lambda: pk.compare(model, sums(), [GN, STR], metrics, progress=False),
        lambda: sweep(model, sums(), STR, pk.Probability()),
    )
    task = pk.tasks.ioi(32)
    exact = partial(sweep, model, task, STR, LD, HEADS)
    measured, estimated = ratio(
        "exact / attribution, IOI heads, 32 prompts", exact, partial(exact, method="attribution")
    )
    neurons = partial(sweep, model, task, STR, LD, pk.SingleLayer("neuron", "all"), method="attribution", verify=50)
    ratio("36,864 neurons with `verify=50` / exact heads, 32 prompts", neurons, exact)
    found = len(set(measured.top(10)) & set(estimated.top(20)))
    print(f"\n{found} of the exact top ten heads are in attribution's top twenty. Peak memory: {peak_gib():.2f} GiB")


def on_two_ranks():
    """They share the cores that the other groups had."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    own = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // 2, 1))}
    own["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run([*command, "--nproc-per-node=2", __file__], env=os.environ | own, check=True)


def time_group(load, task_of, calls_of):
    model = load()
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path or GPT2, pad_token="<|endoftext|>")
    for call in calls_of(model, task_of(2)).values():  # the first imports libraries, or times kernels
        call()
    columns = {}
    for task in task_of(2), task_of(64):
        prompts = [example.prompt for example in task.show(tokenizer).examples]
        if tokenizer.chat_template:
            prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(prompts, return_tensors="pt", padding=True).input_ids
        with torch.no_grad(), with_kernels(model):
            unit, _ = race({"pass": partial(model, tokens, use_cache=False, logits_to_keep=1)}, 5)
        for name, call in calls_of(model, task).items():
            seconds, _ = timed(call)
            columns.setdefault(name, []).extend([seconds, seconds / unit["pass"]])
    if os.environ.get("RANK", "0") == "0":
        for name, cells in columns.items():
            row(name, *cells)


def calls(_):
    """Each on 2 and on 64 prompts, beside one forward pass of those. Other arguments choose among the groups."""
    header("call", "2 prompts, s", "in forward passes", "64 prompts, s", "in forward passes")
    for group in [name for name in sys.argv[1:] if name in GROUPS] or GROUPS:
        if group == SHARDED:
            on_two_ranks()
        else:
            time_group(*GROUPS[group])


if __name__ == "__main__" and "RANK" in os.environ:
    time_group(*GROUPS[SHARDED])
elif __name__ == "__main__":
    gpt2 = warm(GPT2)
    sections = [name for name in sys.argv[1:] if name not in GROUPS]
    for section in sections or ["hooks", "features", "sites", "inputs", "calls"]:
        globals()[section](gpt2)
