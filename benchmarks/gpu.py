"""The appendix on GPT-J and causal tracing on GPT-2 XL, with random weights of the real shapes. Downloads nothing."""

import argparse

import torch
from common import GN, LD, STR, header, peak_gib, race, row, sweep
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, GPTJConfig, PreTrainedTokenizerFast

import patchkit as pk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"n_layer": 4, "n_embd": 256, "n_head": 4}
FACT = pk.Example("The Space Need le is in downtown", "Seattle", spans={"key": "The Space Need le"})


def word_tokenizer():
    """A token for each word and number, which gives these prompts the lengths that GPT-2's tokenizer gives."""
    words = [*map(str, range(530)), *"+-*=\n", *FACT.prompt.split(), FACT.answer]
    vocabulary = {form: index for index, form in enumerate(lead + word for word in words for lead in ("", " "))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="\n"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(r" ?\S+|\n"), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def random_model(config, dtype):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))


def appendix(options):
    model = random_model(GPTJConfig(**SMALL if options.small else {}), options.dtype or "float16")
    metrics, tokenizer = [LD, pk.Probability(), pk.StolfoRelative()], word_tokenizer()
    tasks = [pk.tasks.arithmetic(op, options.n, only_correct=False) for op in "+-*"]
    settings = {"tokenizer": tokenizer, "draws": 1, "progress": False}
    return model, lambda: [pk.compare(model, task, [GN, STR], metrics, **settings)[STR, LD] for task in tasks]


def tracing(options):
    shape = SMALL if options.small else {"n_layer": 48, "n_embd": 1600, "n_head": 25}
    model, tokenizer = random_model(GPT2Config(**shape), options.dtype or "float32"), word_tokenizer()
    maps = [pk.SingleLayer("resid_post", "each"), *(pk.SlidingWindow(10, s, "each") for s in ("mlp_out", "attn_out"))]
    return model, lambda: [sweep(model, pk.Task([FACT]), GN, pk.Probability(), m, tokenizer=tokenizer) for m in maps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["appendix", "tracing"])
    parser.add_argument("--small", action="store_true", help="four layers of width 256, for a CPU")
    parser.add_argument("--n", type=int, default=200, help="prompts per operator")
    parser.add_argument("--dtype", help="by default float16 for the appendix, float32 for tracing")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    model, call = globals()[options.benchmark](options)
    seconds, results = race({"all": call}, options.runs)
    info, on_gpu = results["all"][0].info, DEVICE == "cuda"
    header("benchmark", "device", "layers × width", "dtype", "seconds", "peak GiB", "shortcuts that failed")
    row(
        options.benchmark,
        torch.cuda.get_device_name() if on_gpu else "CPU",
        f"{model.config.n_layer} × {model.config.n_embd}",
        info["dtype"],
        seconds["all"],
        torch.cuda.max_memory_allocated() / 2**30 if on_gpu else peak_gib(),
        ", ".join(info["shortcuts_failed"]) or "none",
    )


if __name__ == "__main__":
    main()
