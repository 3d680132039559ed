"""Directions on Pythia-160M, by the protocol of CausalGym.

`map` races DAS in 12 layers by 4 regions against bare hooks, and against pyvene if that is installed. Those train one
cell at a time, so they are timed on `--cells` of the 48, spread evenly over layers and regions, and scaled up.
"""

import argparse
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from threading import Event, Thread

import psutil
import torch
from common import STR, header, row, sweep, timed, warm, with_kernels
from torch import nn
from transformers import AutoTokenizer, get_linear_schedule_with_warmup

import patchkit as pk
from patchkit.runtime.device import return_freed_pages

GYM = runpy.run_path(str(Path(__file__).parents[1] / "examples/causal_gym.py"))
tasks, cells = (partial(GYM[name], "filler_gap_obj") for name in ("tasks", "cells"))
find = partial(pk.find_directions, progress=False)


def batches(model, task, region):
    """Four examples at a time: both prompts padded on the right, the region's last token, the last, and the answer."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, pad_token="<|endoftext|>")
    examples = list(task)
    for first in range(0, len(examples), 4):
        own = examples[first : first + 4]
        columns = [e.prompt for e in own], [e.counterfactual for e in own], [e.answer for e in own]
        clean, corrupted, answers = (tokenizer(texts, return_tensors="pt", padding=True) for texts in columns)
        at = [clean.char_to_token(number, e.spans[region][1] - 1) for number, e in enumerate(own)]
        tensors = clean.input_ids, corrupted.input_ids, torch.tensor(at), clean.attention_mask.sum(1) - 1
        yield [tensor.to(model.device) for tensor in (*tensors, answers.input_ids[:, 0])]


def descend(parameters, loss_of, steps):
    optimizer = torch.optim.Adam(parameters, 5e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, len(steps) // 10, len(steps))
    for batch in steps:
        optimizer.zero_grad()
        loss_of(*batch).backward()
        optimizer.step()
        schedule.step()


def with_bare_hooks(model, steps, layer, target):
    """As one would write it: whole prompts in a batch, frozen weights, and logits at the last token alone."""
    weights = nn.functional.normalize(torch.randn(model.config.hidden_size, device=model.device), dim=0)

    def loss_of(clean, corrupted, at, last, answers):
        rows = torch.arange(len(at), device=at.device)
        source = []

        def run(tokens, change):
            def hook(_, __, output):
                return output.index_put((rows, at), change(output[rows, at]))

            with model.gpt_neox.layers[layer].register_forward_hook(hook):
                return model.gpt_neox(tokens, use_cache=False).last_hidden_state[rows, last]

        unembed = model.get_output_embeddings()
        with torch.no_grad():
            run(clean, lambda own: source.append(own) or own)
            aim = answers if target == "answer" else unembed(run(corrupted, lambda _: source[0])).softmax(-1)
        unit = weights / weights.norm()
        patched = run(corrupted, lambda own: own + ((source[0] - own) @ unit)[:, None] * unit)
        return nn.functional.cross_entropy(unembed(patched), aim)

    descend([weights.requires_grad_()], loss_of, steps)
    return weights.detach()


def with_pyvene(model, steps, layer, target):
    import pyvene

    place = {"layer": layer, "component": "block_output", "low_rank_dimension": 1}
    config = pyvene.IntervenableConfig([place], intervention_types=pyvene.LowRankRotatedSpaceIntervention)
    wrapped = pyvene.IntervenableModel(config, model)
    wrapped.set_device(model.device)
    wrapped.disable_model_gradients()

    def loss_of(clean, corrupted, at, last, answers):
        positions = [at[:, None].tolist()]
        _, output = wrapped({"input_ids": corrupted}, [{"input_ids": clean}], {"sources->base": (positions, positions)})
        return nn.functional.cross_entropy(output.logits[torch.arange(len(at)), last], answers)

    descend(wrapped.get_trainable_parameters(), loss_of, steps)
    (intervention,) = wrapped.interventions.values()
    return intervention.rotate_layer.weight.detach()[:, 0]


def full_map(options):
    model = warm(GYM["MODEL"]).requires_grad_(False)
    train, test = tasks(4 * options.steps)
    patcher = cells()
    ours, found = timed(lambda: find(model, train, STR, patcher, target=options.target, steps=options.steps))
    sample = [(12 * (2 * n + 1) // (2 * options.cells), patcher.at[n % 4]) for n in range(options.cells)]

    def mean_effect(directions):
        def cell(number):
            layer, at = sample[number]
            return [pk.Patch("resid_post", layer, at=at, value=directions[number].together)]

        grid = pk.Grid({"cell": [number for number, own in enumerate(directions) if own is not None]}, cell)
        return float(sweep(model, test, STR, GYM["LOG_ODDS_RATIO"], grid).effect.sum() / len(sample))

    title = f"48 cells, {options.steps} steps, aimed at the {options.target}"
    header(title, "cells timed", "all 48, s", "over patchkit's", f"mean effect in the {len(sample)} sampled cells")
    row("patchkit", 48, ours, "", mean_effect([found.get(cell) for cell in sample]))
    rivals = {"bare hooks": with_bare_hooks}
    if options.target == "answer" and find_spec("pyvene"):
        rivals["pyvene"] = with_pyvene
    steps = {at: list(batches(model, train, at.removesuffix(".last"))) for at in patcher.at}
    for name, rival in rivals.items():
        with with_kernels(model):
            rival(model, steps[patcher.at[0]][:2], 0, options.target)  # so that choosing the kernels is not timed
            runs = [timed(partial(rival, model, steps[at], layer, options.target)) for layer, at in sample]
        seconds = 48 / len(sample) * sum(own for own, _ in runs)
        row(name, len(sample), seconds, f"{seconds / ours:.1f}×", mean_effect([pk.Directions(own) for _, own in runs]))


def added_memory(count):
    """The most MiB that a search adds to the process, and those of the activations that it keeps."""
    model = warm(GYM["MODEL"])
    train, _ = tasks(400)
    task = pk.Task([*train][:count] * max(count // 400, 1))
    process, is_done = psutil.Process(), Event()
    return_freed_pages()  # or what loading left behind would hide the first of it
    sizes = [process.memory_info().rss]

    def watch():
        while not is_done.wait(0.005):
            sizes.append(process.memory_info().rss)

    Thread(target=watch, daemon=True).start()
    found = find(model, task, STR, cells([9, 10]), steps=40)
    is_done.set()
    return (max(sizes) - sizes[0]) / 2**20, count * len(found) * 2 * model.config.hidden_size * 4 / 2**20


def memory(_):
    header("examples, in 8 cells", "added at the peak, MiB", "of those, the examples' activations", "the rest")
    for count in 200, 2000:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            peak, kept = fresh.submit(added_memory, count).result()
        row(f"{count:,}", f"{peak:.0f}", f"{kept:.0f}", f"{peak - kept:.0f}")


if __name__ == "__main__":
    sections = {"map": full_map, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=sections, default="map")
    parser.add_argument("--target", choices=["answer", "whole"], default="answer")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--cells", type=int, default=2, help="how many the rivals are timed on; up to 48")
    arguments = parser.parse_args()
    sections[arguments.section](arguments)
