"""Every causal model type of the installed transformers, shrunk, with each site checked three ways.

    python benchmarks/families.py [TYPE ...] [--site SITE]... [--docs]

The default engine must give what the plain one does; the plain one what bare hooks do; and the site must be what
its name says. `--docs` writes the table in docs/models.md, or with `--site` those columns.
"""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import transformers
from shrink import tiny_config, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

import patchkit as pk
from patchkit.models.hooks import attention_set_to, hooked
from patchkit.models.inspection import inspect_model
from patchkit.sites import SITES, UNIT_AXIS, Tap

PAGE = Path(__file__).parent.parent / "docs/models.md"
TABLE = re.compile(r"^\| `model_type`.*\n(\|.*\n)*", re.MULTILINE)
# A prompt, its counterfactual and the answer.
PAIRS = [
    ([11, 12, 13, 14, 15, 16, 17], [11, 12, 33, 14, 15, 16, 17], 40),
    ([21, 22, 23, 24, 25], [21, 32, 23, 24, 25], 41),
]
TASK = pk.Task(pk.Example(pk.Tokens(a), pk.Tokens([answer]), counterfactual=pk.Tokens(b)) for a, b, answer in PAIRS)
CLEAN, CORRUPTED, ANSWER = PAIRS[0]
WORKS, ABSENT = "✓", "–"
TOLERANCE = 2e-4
OF_MIXTURES = {"router", "expert"}
# Where an architecture breaks a rule by which a site is recognized, that rule alone is waived.
SECOND_MIXER = {"falcon_h1"}  # Mamba runs beside attention
SIDE_STREAM = {"gemma4_text", "zamba", "zamba2", "zaya"}  # blocks also get embeddings, or an earlier router's state
COUPLED_HEADS = {"bitnet", "doge"}  # by a norm over all heads, or a mask that is computed from all values


def word_tokenizer():
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def logprob(clean, corrupted, patched):
    return patched.logprob


@torch.no_grad()
def run(model, tokens, changes=()):
    """Log-probabilities under hooks, each a place and what it does to a [token, unit, feature] activation."""
    with ExitStack() as stack:
        for site, place, change in changes:
            stack.enter_context(hooked_at(site, place, change))
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def hooked_at(site, place, change):
    def change_copy(activation):
        return change(activation.clone())

    def change_stream(stream):
        return place.write(stream, change_copy(place.read(stream)))

    def before_block(_, args, kwargs):
        if args:
            return (change_stream(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": change_stream(kwargs["hidden_states"])}  # some models pass it by name

    if site == "resid_pre":
        return place.module.register_forward_pre_hook(before_block, with_kwargs=True)
    if site == "resid_post":
        return hooked(place.module, "output", change_stream)
    return place.hooked(change_copy)


class Probe:
    """Patching by hooks, one whole prompt at a time."""

    def __init__(self, model, places):
        self.model = model
        self.places = places
        self.family = model.config.get_text_config().model_type

    def read(self, tokens, tap, changes=()):
        found = []
        run(self.model, tokens, [*changes, (tap.site, self.places[tap], lambda x: found.append(x.clone()) or x)])
        return found[0]

    def restore(self, tap, tokens=slice(None), unit=slice(None)):
        source = self.read(CLEAN, tap)

        def change(activation):
            activation[tokens, unit] = source[tokens, unit]
            return activation

        return tap.site, self.places[tap], change

    def restores(self, layer, causes, effect):
        """Whether the clean values of `causes`, in the corrupted run, give the clean value of `effect`."""
        taps = [Tap(site, layer) for site in (*causes, effect)]
        if not all(tap in self.places for tap in taps):
            return True
        found = self.read(CORRUPTED, taps[-1], [self.restore(tap) for tap in taps[:-1]])
        return torch.allclose(found, self.read(CLEAN, taps[-1]), 1e-3, TOLERANCE)

    def moved(self, cause, effect, tokens=slice(None), unit=slice(None)):
        """Which [token, unit] of `effect` a change at `cause` reaches."""

        def change(activation):
            part = activation[tokens, unit]
            part += torch.arange(part.numel()).sin().view_as(part)
            return activation

        changed = self.read(CLEAN, effect, [(cause.site, self.places[cause], change)])
        return (changed - self.read(CLEAN, effect)).abs().amax(-1) > 1e-6

    def is_mixture(self, tap):
        """The terms add up to what the model's experts give, and each is proportional to its own weight alone."""
        router, expert, after = (Tap(name, tap.layer) for name in ("router", "expert", "resid_post"))
        outputs = []
        with self.places[expert].module.register_forward_hook(lambda *call: outputs.append(call[-1].clone())):
            run(self.model, CLEAN)
        terms = self.read(CLEAN, expert)
        adds_up = torch.allclose(terms.sum(1), outputs[0].view(len(CLEAN), -1), 1e-3, 1e-5)
        if tap == expert:
            reached = self.moved(tap, after, tokens=2).any(1)  # a convolution may carry it on, as in Inkling
            return adds_up and reached[2] and not reached[:2].any()
        weights = self.read(CLEAN, router)[:, 0]
        factors = 2.0 + torch.arange(weights.shape[1])
        scaled = self.read(CLEAN, expert, [("router", self.places[router], lambda x: x * factors)])
        return terms.any(-1).equal(weights != 0) and torch.allclose(scaled, terms * factors[:, None], 1e-3, 1e-5)

    def means_what_it_says(self, tap):
        site, layer = tap
        before, after, head = (Tap(name, layer) for name in ("resid_pre", "resid_post", "head"))
        if site in ("q", "k", "v", "pattern"):  # the last unit reaches its own heads and no others
            reached = self.moved(tap, head, unit=-1).any(0).view(self.places[tap].units, -1)
            # A query belongs to one token, and a key or a value is seen by later ones.
            spreads = bool(self.moved(tap, head, tokens=2)[3:].any())
            is_alone = not reached[:-1].any() and (site != "k" or self.restores(layer, "qk", "pattern"))
            return reached[-1].all() and spreads == (site in ("k", "v")) and (is_alone or self.family in COUPLED_HEADS)
        if site in ("head", "neuron"):
            return self.restores(layer, [site], "attn_out" if site == "head" else "mlp_out")
        if site in ("router", "expert"):
            return self.is_mixture(tap)
        if site == "attn_out":  # it mixes tokens, joins the stream, and does not follow the MLP
            mlp = Tap("mlp_out", layer)
            is_late = mlp in self.places and self.moved(mlp, tap).any()
            return (
                not is_late
                and self.moved(before, tap, tokens=2)[3:].any()
                and self.moved(tap, after, tokens=2)[2].any()
            )
        if site == "mlp_out":  # it does not, once attention is held
            mixer = Tap("attn_out", layer)
            held = [self.restore(mixer)] if mixer in self.places else []
            nudge = "resid_pre", self.places[before], lambda x: x.index_fill(0, torch.tensor([2]), 0.3)
            is_local = torch.allclose(self.read(CLEAN, tap, [nudge, *held])[3:], self.read(CLEAN, tap)[3:], 1e-3, 1e-5)
            return (is_local or self.family in SECOND_MIXER) and self.moved(tap, after, tokens=2)[2].any()
        if site == "resid_mid":  # it follows attention, and the MLP follows it
            mixer, mlp = Tap("attn_out", layer), Tap("mlp_out", layer)
            if self.moved(mlp, tap).any() or not (self.moved(mixer, tap).any() and self.moved(tap, mlp).any()):
                return False
        # The whole stream decides the output, unless the model also reads what came before it.
        restored = run(self.model, CORRUPTED, [self.restore(tap)])
        return self.family in SIDE_STREAM or torch.allclose(restored, run(self.model, CLEAN), 0, TOLERANCE)


def check_site(model, site, tokenizer):
    """A mark, or the fault; and the tiers that failed their audit."""
    sites = inspect_model(model, None, [CLEAN])
    layers = sites.layers(site)
    layers = sorted({layers[0], layers[-1]})
    units = {layer: sites.place(site, layer).units - 1 if site in UNIT_AXIS else None for layer in layers}
    grid = pk.Grid({"layer": layers, "at": ["all", -2]}, lambda n, at: [pk.Patch(site, n, at=at, unit=units[n])])
    arguments = model, TASK, pk.SymmetricTokenReplacement(), logprob, grid
    fast, plain = (
        pk.patch_sweep(*arguments, engine=engine, tokenizer=tokenizer, progress=False) for engine in ("auto", "plain")
    )
    failed = list(fast.info["audits_failed"])
    if not np.allclose(fast.per_example, plain.per_example, 0, TOLERANCE):
        return "WRONG: the engines differ", failed
    probe = Probe(model, sites.places)
    with attention_set_to(model, "eager"):
        for layer, values in zip(layers, plain.per_example[0], strict=True):
            for tokens, value in zip((slice(None), -2), values, strict=True):
                patch = probe.restore(Tap(site, layer), tokens, units[layer] or slice(None))
                if abs(run(model, CORRUPTED, [patch])[-1, ANSWER] - value) > TOLERANCE:
                    return f"WRONG: hooks differ in layer {layer}", failed
            if not probe.means_what_it_says(Tap(site, layer)):
                return f"WRONG: it is something else in layer {layer}", failed
    return WORKS, failed


def check_family(family, sites=SITES, **settings):
    """The marks by site, and the failed tiers. None for a type that does not build, or is not causal."""
    try:
        model = tiny_model(family, **settings)
        if not torch.allclose(run(model, CLEAN)[:2], run(model, CORRUPTED)[:2], 0, TOLERANCE):
            return None
    except Exception:
        return None
    marks = {}
    failed = set()
    tokenizer = word_tokenizer()
    for site in sites:
        try:
            marks[site], tiers = check_site(model, site, tokenizer)
            failed.update(tiers)
        except pk.PatchkitError:
            marks[site] = ABSENT
        except Exception as error:
            marks[site] = f"RAISES {error!r:.150}"
    return marks, sorted(failed)


def has_experts(family):
    """By the names of its modules, whatever patchkit finds."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family))
    return any("expert" in f"{name} {type(module).__name__}".lower() for name, module in model.named_modules())


def is_decoder_on_request(family):
    """By default such a type is an encoder or has one, and patchkit refuses it."""
    kind = transformers.CONFIG_MAPPING[family]
    return family in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(kind, "is_encoder_decoder", False)


def table(rows):
    alike = defaultdict(list)
    for family, marks in rows.items():
        name = f"`{family}`†" if is_decoder_on_request(family) else f"`{family}`"
        alike[tuple(marks[site] for site in SITES)].append(name)
    lines = [["`model_type`", *(site.replace("_", " ") for site in SITES)], ["---"] * (len(SITES) + 1)]
    lines += [[", ".join(alike[marks]), *marks] for marks in sorted(alike, key=lambda m: (m.count(ABSENT), m))]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def documented():
    """The marks of each family in the docs' table."""
    lines = TABLE.search(PAGE.read_text("utf-8")).group().splitlines()
    header, _, *rows = (line.strip("| ").split(" | ") for line in lines)
    sites = [title.replace(" ", "_") for title in header[1:]]
    return {
        name.strip("`†"): dict(zip(sites, marks, strict=True)) for names, *marks in rows for name in names.split(", ")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--docs", action="store_true")
    parser.add_argument("--site", choices=SITES, action="append")
    options = parser.parse_args()
    sites = options.site or SITES
    rows = {}
    if options.docs and len(options.types) < len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error("--docs writes the table of all types.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for family in options.types:
        if (found := check_family(family, sites)) is None:
            print(f"{family:28} does not build, or is not causal", flush=True)
            continue
        rows[family], failed = found
        print(f"{family:28}", *rows[family].values(), *(f"(not {tier})" for tier in failed), flush=True)
    print(f"\ntransformers {transformers.__version__}: {len(rows)} of {len(options.types)} types build and are causal.")
    mixtures = [family for family in rows if has_experts(family)] if OF_MIXTURES & {*sites} else []
    for site in sites:
        count = sum(marks[site] == WORKS for marks in rows.values())
        among = len(mixtures if site in OF_MIXTURES else rows)
        print(f"{site:12}{count:4} {count / max(among, 1):4.0%}" + f" of {among} mixtures" * (site in OF_MIXTURES))
    if faulty := [family for family, marks in rows.items() if set(marks.values()) - {WORKS, ABSENT}]:
        sys.exit(f"Wrong, or an error that is no refusal: {', '.join(faulty)}")
    if options.docs and options.site:
        known = documented()
        if unmatched := known.keys() ^ rows.keys():
            sys.exit(f"The table is of other types, so write all of it: {', '.join(sorted(unmatched))}")
        rows = {family: known[family] | marks for family, marks in rows.items()}
    if options.docs:
        PAGE.write_text(TABLE.sub(table(rows), PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
