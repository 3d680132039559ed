"""The calls that `wide.py calls` times, in groups that share a model and a task."""

from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from common import GPT2, HEADS, LD, NAME_MOVERS, NAMES, STR, autoencoder, ioi, sweep, thin_mixture, with_kernels
from generation import CHAT_MODEL, chats, length
from transformers import AutoTokenizer, BitsAndBytesConfig, TorchAoConfig

import patchkit as pk

PYTHIA = "EleutherAI/pythia-160m"
SHARDED = "sharded"  # the group that runs under torchrun


def patches(model, task):
    """Each verb and option once, where it patches at the last token or else at the heads of one late layer."""
    patch, look = partial(sweep, model, task, metric=LD, draws=1), {"model": model, "task": task, "progress": False}
    measure = {**look, "corruption": STR, "metric": LD}
    movers = [pk.Patch("head", layer, unit=head, value=pk.MeanAblation()) for layer, head in NAME_MOVERS]
    vector, directions = torch.ones(model.config.hidden_size), pk.Directions(torch.eye(model.config.hidden_size)[:12])
    longer = pk.Task((replace(e, counterfactual=f"So, {e.counterfactual}") for e in task), align=True)

    def by_layer(site, **value):
        return pk.Grid({"layer": range(12)}, lambda layer: [pk.Patch(site, layer, **value)])

    def units(basis):
        return pk.SingleLayer("resid_pre", layers=[8], units=basis)

    scores = pk.edge_sweep(**measure, method="attribution")
    return {
        "token replacement": partial(patch, STR),
        "zero ablation": partial(patch, pk.ZeroAblation()),
        "mean ablation": partial(patch, pk.MeanAblation()),
        "resample ablation": partial(patch, pk.ResampleAblation()),
        "`given`": partial(patch, STR, given=movers),
        "unequal pairs": partial(sweep, model, longer, STR, LD),
        "a tensor": partial(patch, STR, patcher=by_layer("mlp_out", value=vector)),
        "a function": partial(patch, STR, patcher=by_layer("mlp_out", value=lambda own, other: (own + other) / 2)),
        "attention knockout": partial(patch, pk.ZeroAblation(), patcher=by_layer("pattern", keys="key")),
        "12 directions": partial(patch, STR, patcher=units(directions)),
        "4,096 features by attribution": partial(patch, STR, patcher=units(autoencoder(4096)), method="attribution"),
        "heads by integrated gradients": partial(patch, STR, patcher=HEADS, method="integrated"),
        "paths to the logits": partial(pk.path_sweep, **measure, receivers="logits"),
        "paths to an MLP": partial(pk.path_sweep, **measure, receivers=[("mlp", 11)], at="last"),
        "edges by attribution": partial(pk.edge_sweep, **measure, method="attribution"),
        "edges by integrated gradients": partial(pk.edge_sweep, **measure),
        "157 edges to the logits, exactly": partial(pk.edge_sweep, **measure, method="exact", receivers=["logits"]),
        "a circuit of 300 edges": partial(pk.faithfulness, **measure, circuits=scores.circuit(300)),
        "`check_circuit`, one method": partial(
            pk.check_circuit, **look, circuit=scores.circuit(300), corruptions=[STR], leave_out=4
        ),
        "`activations`": partial(pk.activations, **look, site="head"),
        "`predict`": partial(pk.predict, **look, corruption=STR, patches=[pk.Patch("mlp_out", 6)]),
        "`predict`, 8 new tokens": partial(pk.predict, **look, new_tokens=8),
    }


def values(model, task):
    other = deepcopy(model)
    other.transformer.h[8].attn.c_proj.weight.data *= 0.1
    vector = torch.ones(model.config.hidden_size)
    array = pk.activations(other, task, "resid_pre", at="all", progress=False)

    def written(value, at="last"):
        return partial(sweep, model, task, None, LD, pk.SingleLayer("resid_pre", at, value=value))

    @torch.no_grad()
    def own_pass():
        everywhere = [pk.Patch("resid_pre", layer, at="all", value=pk.Steer(vector)) for layer in range(12)]
        with pk.patched(model, everywhere), with_kernels(model):
            model(torch.randint(1000, (len(task), 14)), use_cache=False, logits_to_keep=1)

    longer = pk.Task(replace(e, answer=f"{e.answers[0]} and left", foil=f"{e.foils[0]} and left") for e in task)
    return {
        "`resid_mid`": partial(sweep, model, task, STR, LD, pk.SingleLayer("resid_mid")),
        "`onward`, answers of 3 tokens": partial(sweep, model, longer, STR, LD, pk.SingleLayer(onward=True)),
        "`Steer`, 4 strengths": written(pk.Steer(vector, [0.5, 1, 2, 4])),
        "`Directions.removed`": written(pk.Directions(vector).removed),
        "an array by position": written(array),
        "`From` another model": written(pk.From(other)),
        "`From` another position": written(pk.From(at=-2)),
        "a pass in `patched`, steered in 12 layers": own_pass,
    }


def with_classes(count):
    """Each class needs two examples, so the small task has four."""
    rows = (replace(example, meta={"is_early": example.answers[0].strip() in NAMES[:5]}) for example in ioi(64))
    by_class = sorted(rows, key=lambda example: example.meta["is_early"])
    return pk.Task(by_class if count > 2 else [*by_class[:2], *by_class[-2:]])


def directions(model, task):
    search = partial(pk.find_directions, model, task, STR, pk.SingleLayer("resid_pre"), progress=False)
    means = search(method="mean", by="is_early")
    return {
        "directions by means (4 prompts for 2)": partial(search, method="mean", by="is_early"),
        "probes": partial(search, method="probe", by="is_early"),
        "DAS, 10 steps": partial(search, steps=10),
        "DAS of rank 16, 10 steps": partial(search, rank=16, steps=10),
        "`check_directions`": partial(pk.check_directions, model, task, STR, LD, means, progress=False),
    }


def lenses(model, task):
    look = {"model": model, "task": task, "progress": False}
    return {
        "`logit_lens`": partial(pk.logit_lens, **look),
        "`logit_lens`, three runs": partial(pk.logit_lens, **look, corruption=STR, patches=[pk.Patch("mlp_out", 6)]),
        "`logit_attribution` of heads": partial(pk.logit_attribution, **look),
        "`logit_attribution` of neurons": partial(pk.logit_attribution, **look, site="neuron"),
    }


def text(model, task):
    """8 new tokens of each run."""
    steering = pk.Steer(torch.ones(model.config.hidden_size), [0.5, 1])
    patcher = pk.SingleLayer("resid_pre", layers=[10, 20], value=steering)

    def judged(**sampling):
        return partial(sweep, model, task, None, pk.TextScore(length, new_tokens=8, **sampling), patcher, draws=1)

    return {
        "chats: `predict`": partial(pk.predict, model, task, new_tokens=8, progress=False),
        "chats: `TextScore` of 4 cells": judged(),
        "chats: the same, sampled": judged(temperature=0.7, top_p=0.9),
    }


def mixture(model, task):
    options = {"tokenizer": AutoTokenizer.from_pretrained(GPT2), "progress": False}
    patch = partial(pk.patch_sweep, model, task, metric=pk.LogitDifference(None), **options)
    return {
        "mixture: 4 MLP outputs": partial(patch, STR),
        "mixture: 4 routers": partial(patch, STR, patcher=pk.SingleLayer("router")),
        "mixture: 512 experts": partial(patch, STR, patcher=pk.SingleLayer("expert")),
        "mixture: those zeroed": partial(patch, pk.ZeroAblation(), patcher=pk.SingleLayer("expert")),
        "mixture: those by attribution": partial(patch, STR, patcher=pk.SingleLayer("expert"), method="attribution"),
        "mixture: `activations` of routers": partial(pk.activations, model, task, "router", **options),
    }


def held_as(name, model, task):
    return {f"{name}: MLP outputs": partial(sweep, model, task, STR, LD)}


def hooked():
    model = pk.load(GPT2)
    model.transformer.h[3].register_forward_hook(lambda module, args, output: None)
    return model


class Group(NamedTuple):
    load: object
    task_of: object
    calls_of: object


def quantized(config):
    return partial(pk.load, PYTHIA, quantization_config=config)


def with_torchao():
    from torchao.quantization import Int8WeightOnlyConfig

    return quantized(TorchAoConfig(Int8WeightOnlyConfig()))()


def pythia(name, load):
    return Group(load, ioi, partial(held_as, f"Pythia-160M, {name}"))


gpt2 = cache(partial(pk.load, GPT2))
GROUPS = {
    "patches": Group(gpt2, ioi, patches),
    "values": Group(gpt2, ioi, values),
    "directions": Group(gpt2, with_classes, directions),
    "lenses": Group(gpt2, ioi, lenses),
    "text": Group(partial(pk.load, CHAT_MODEL), lambda count: chats(count)[0], text),
    "mixture": Group(thin_mixture, ioi, mixture),
    "hooked": Group(hooked, ioi, partial(held_as, "a hook that looks")),
    "bfloat16": Group(partial(pk.load, GPT2, dtype=torch.bfloat16), ioi, partial(held_as, "bfloat16")),
    "whole": pythia("whole", partial(pk.load, PYTHIA)),
    "4-bit": pythia("4-bit", quantized(BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))),
    "8-bit": pythia("8-bit", quantized(BitsAndBytesConfig(load_in_8bit=True))),
    "torchao": pythia("8-bit weights", with_torchao),
    SHARDED: pythia("two ranks", partial(pk.load, PYTHIA, tp_plan="auto")),
}
