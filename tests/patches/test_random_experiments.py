"""Random combinations of everything that plans a patch, against bare hooks.

`PATCHKIT_DRAWS=5000` runs more of them, and `PATCHKIT_DRAWS=123:124` reruns one.
"""

import os
import re
from functools import cache
from random import Random

import interventions
import numpy as np
import pytest
import tiny
import torch
import xarray
from interventions import Experiment, marked
from patching import MEAN, ZERO, blend, size_of
from tiny import STR

import patchkit as pk

DRAWS = range(*map(int, os.environ.get("PATCHKIT_DRAWS", "40").split(":")))
FAMILIES = [*tiny.CONFIGS, *tiny.RECURRENT]
SITES = ["resid_pre", "q", "k", "v", "pattern", "head", "attn_out", "resid_mid", "neuron", "mlp_out", "resid_post"]
WITH_UNITS = ["q", "k", "v", "pattern", "head", "neuron"]
OF_WHOLE_SITES = ["directions", "features", "rows", "array", "array by position", "steer by array"]
PROMPTS = {
    "equal": [
        "the[ cat| dog] sat on{ a mat} in",
        "a big[ red bird| blue cat] saw the{ fish} near Rome and",
        "Ann met{ a dog} near the[ tree| house]",
        "[Ann|Anna] ran to{ the big house}",
        "the{ capital} of[ France| Italy] is",
    ],
    "unequal": [
        "the[ bird| small red dog] sat on{ a mat} in",
        "Ann met{ a dog} near[ New York| Rome]",
        "[Ann|New York] ran in{ the big house}",
        "the{ capital} of[ New Delhi Spain| big Italy] is",
    ],
    "moved": [
        "then[ New York| Anna] saw a{ cat} near[ Anna| New York] and ran to",
        "[Ann|New Delhi] met the{ big dog} in[ New Delhi| Ann] on",
    ],
}
ANSWERS = [
    ("Paris", "Rome"),
    ("New York", "Rome"),
    ("red", "a big house"),
    ("a 247", ["the 358", "the 17"]),
    (["Paris", "a big house", "a big tree"], "New Delhi"),
    (["New York", "Spain is"], "New Delhi"),
]
UNDECIDED = [("New York", "New Delhi"), ("1247", "1358"), ("12", "Rome")]
POSITIONS = [
    *["last", "last", "all", "all", "continuation", "continuation"],
    *["key", "key.first", "key.last", "noun", "noun.first", "noun.last"],
    *[0, 1, 3, 4, -1, -2, -4, slice(-2, None), slice(-3, -1), slice(1, 3), slice(0, 4, 2), slice(-3, None, 2)],
]
STORED = pk.MeanAblation | pk.ResampleAblation | pk.From
DONORS = [
    marked("a small[ dog| cat] ran to{ the tree} and sat on", "the", "a", template="long donor"),
    marked("[Anna|Ann] saw{ a red fish}", "in", "on", template="short donor"),
]


def with_sibling(example):
    """A group of two, for a mean by template."""
    text = re.sub(r"\{ \w+", "{ green", example.meta["marked"])
    return [example, marked(text, example.answer, example.foil, template=example.meta["template"])]


@cache
def taps(family):
    """The sites and layers that both the model and the bare hooks have."""
    lacking = {
        "mamba": SITES[1:-1],
        **dict.fromkeys(["mixtral", "gpt_oss"], ("neuron",)),
        **dict.fromkeys(tiny.PARALLEL, ("resid_mid",)),
        "qwen3_next": ["neuron", "q"],
    }
    attention = [1] if family in tiny.RECURRENT else range(3)
    sites = [site for site in SITES if site not in lacking.get(family, ())]
    return [(site, layer) for site in sites for layer in (attention if site in SITES[1:6] else range(3))]


class Draw:
    """One random sweep of one cell."""

    def __init__(self, number):
        self.rng = rng = Random(number)
        self.generator = torch.Generator().manual_seed(number)
        self.family = rng.choice(FAMILIES)
        self.model = tiny.shared(self.family, "eager")
        kind = rng.choice(["equal", "equal", "unequal", "moved"])
        prompts = [rng.choice(PROMPTS[kind])]
        prompts.append(rng.choice([text for text in PROMPTS[kind] + PROMPTS["equal"] if text not in prompts]))
        answers = ANSWERS + UNDECIDED * (rng.random() < 0.3)
        self.examples = [marked(text, *rng.choice(answers), template=text) for text in rng.sample(prompts, 2)]
        self.align = rng.random() < (0.2 if kind == "equal" else 0.6)
        self.donor = rng.choice(DONORS)
        groups = [own for example in [*self.examples, self.donor] for own in with_sibling(example)]
        self.by_group = pk.MeanAblation(pk.Task(groups), by="template")
        self.ablations = [ZERO, MEAN, self.by_group, pk.ResampleAblation(pk.Task([self.donor]))]
        self.corruptions = [rng.choice([STR] * 5 + self.ablations + [None] * 2)]
        self.direction = rng.choice(["denoise", "noise"]) if self.corruptions == [STR] else None
        if self.corruptions != [None] and rng.random() < 0.2:
            self.corruptions = rng.sample([STR, *self.ablations], 2)
            self.direction = "noise"
        self.max_tokens = rng.choice([None, None, 9, 30])
        self.cell = [self.patch(tap, self.corruptions) for tap in rng.sample(taps(self.family), rng.randint(1, 3))]
        if rng.random() < 0.3:
            second = self.patch((self.cell[0].site, self.cell[0].layer), self.corruptions)
            if not all(map(self.reads_stored_rows, (self.cell[0], second))):  # when two such agree is not documented
                self.cell.append(second)
        # Often at one of the cell's sites, where the order of the two matters.
        held = [(patch.site, patch.layer) for patch in self.cell] + rng.sample(taps(self.family), 3)
        self.given = [self.patch(tap, None) for tap in rng.sample(sorted(set(held)), rng.choice([0, 0, 1, 2]))]

    def __repr__(self):
        shown = ["family", "examples", "align", "donor", "corruptions", "direction", "max_tokens", "cell", "given"]
        return "\n".join(f"{name}: {getattr(self, name)!r}" for name in shown)

    def reads_stored_rows(self, patch):
        sources = [interventions.source_of(patch, corruption) for corruption in self.corruptions]
        return any(isinstance(source, STORED) for source in sources)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.model.device)

    def strength(self):
        return self.rng.choice([0, 1, -0.5, 2])

    def positions(self):
        has_next = not any(example.meta["marked"].endswith("]") for example in self.examples)
        choices = [*POSITIONS, "key.next"] if has_next else POSITIONS
        return self.rng.choice(choices) if self.rng.random() < 0.7 else self.rng.sample(choices, 2)

    def patch(self, tap, corruptions):
        """`corruptions` is None for a given patch."""
        rng = self.rng
        site, layer = tap
        at = self.positions()
        onward = None if "continuation" in interventions.listed(at) else rng.choice([None, None, None, True, False])
        unit = rng.choice([None, 0, 0 if site in "kv" else 3]) if site in WITH_UNITS else None
        kinds = ["zero"]
        if corruptions not in (None, [None]):
            kinds += ["default"] * 3 + ["directions", "features"]
        if corruptions == [STR]:
            kinds += ["clean", "corrupted"]
        if site == "pattern":
            is_plain = corruptions and all(own in (STR, ZERO) for own in corruptions)
            value = rng.choice([None, None, ZERO]) if is_plain else ZERO
            keys = rng.choice([None, self.positions(), self.positions()])
            return pk.Patch(site, layer, at=at, unit=unit, value=value, keys=keys, onward=onward)
        kinds += ["mean", "mean by group", "vector", "rows", "function"] + ["donor", "clean"] * bool(corruptions)
        kinds += ["steer", "steer", "removed", *OF_WHOLE_SITES[3:], "other model", "elsewhere"]
        kind = rng.choice(kinds)
        unit = None if kind in OF_WHOLE_SITES else unit
        width = size_of(self.model, site, unit)
        value = self.origin(kind, site) if kind in ("other model", "elsewhere") else self.value(kind, width)
        return pk.Patch(site, layer, at=at, unit=unit, value=value, onward=onward)

    def origin(self, kind, site):
        rng = self.rng
        if kind == "other model":
            return pk.From(tiny.tuned(self.family))
        others = {
            "task": pk.Task(rng.choice([DONORS, DONORS[:1]])),
            "layer": rng.choice([layer for own, layer in taps(self.family) if own == site]),
            "at": rng.choice(["last", 1, "noun.last", slice(-2, None)]),
        }
        chosen = dict(rng.sample(sorted(others.items()), rng.randint(1, 2)))
        return pk.From(rng.choice([None, tiny.tuned(self.family)]), **chosen)

    def array(self, width, *, by_position):
        """With its labels out of order."""
        coords = {"layer": [2, 0, 1], "example": [1, 0]}
        numbers = self.randn(3, 2, 16, width).cpu().numpy()
        for row, index in enumerate(coords["example"]):
            numbers[:, row, len(interventions.encode(self.examples[index].prompt)) :] = np.nan
        array = xarray.DataArray(numbers, coords, ["layer", "example", "position", "feature"])
        return array if by_position else self.rng.choice([array, array.mean("example")]).isel(position=0)

    def value(self, kind, width):
        if kind == "steer":
            return pk.Steer(
                self.rng.choice([self.randn(width), dict(enumerate(self.randn(3, width)))]), self.strength()
            )
        if kind == "steer by array":
            return pk.Steer(self.array(width, by_position=self.rng.random() < 0.5), self.strength())
        if kind in ("array", "array by position"):
            return self.array(width, by_position=kind != "array")
        if kind == "removed":
            return pk.Directions(self.randn(2, width)).removed
        if kind == "directions":
            return pk.Directions(self.randn(2, width)).together
        if kind == "features":
            encoder, decoder = 0.3 * self.randn(2, width, 6)
            return pk.Features(lambda x: (x @ encoder + 0.1).relu(), lambda f: f @ decoder.T + 1).together
        return {
            "default": None,
            "zero": ZERO,
            "mean": MEAN,
            "mean by group": self.by_group,
            "donor": self.ablations[-1],
            "vector": self.randn(width),
            "rows": self.randn(len(self.examples), width),
            "function": blend,
        }.get(kind, kind)

    def by_patchkit(self):
        """[corruption, example]"""
        task = pk.Task(self.examples, align=self.align)
        grid = pk.Grid({"cell": [0]}, lambda _: self.cell)
        options = {"direction": self.direction, "given": self.given, "max_tokens": self.max_tokens, "draws": 1}
        if len(self.corruptions) == 1:
            return [tiny.sweep(self.model, task, self.corruptions[0], tiny.gap, grid, **options).per_example[:, 0]]
        found = tiny.compare(
            self.model, task, dict(zip("ab", self.corruptions, strict=True)), [tiny.gap], grid, **options
        )
        return [found[label, tiny.gap].per_example[:, 0] for label in "ab"]

    def by_hooks(self):
        """The same, and the refusals that are due."""
        effects = []
        refusals = set()
        # A cell is a set of patches, so one that is listed twice is made once.
        cell = list({(p.site, p.layer, p.at, p.unit, id(p.value), p.keys, p.onward): p for p in self.cell}.values())
        for corruption in self.corruptions:
            how = {"direction": self.direction, "given": self.given, "donor": self.donor, "align": self.align}
            experiment = Experiment(self.model, self.examples, corruption, beside=self.corruptions, **how)
            patched = np.array([experiment.gap(example, cell) for example in self.examples])
            is_loss = corruption is not None and experiment.base == "clean"
            if is_loss or self.given:
                clean = np.array([experiment.gap(example, side="clean") for example in self.examples])
            if corruption == STR and self.given:
                for example in self.examples:  # a given patch may be refused in this run alone
                    experiment.gap(example, side="corrupted")
            effects.append(clean - patched if is_loss else patched)
            refusals |= experiment.refusals
        return effects, refusals


def outcome(draw):
    expected, refusals = draw.by_hooks()
    if refusals:
        with pytest.raises(pk.PatchkitError, match="|".join(refusals)):
            draw.by_patchkit()
        return "refused"
    np.testing.assert_allclose(draw.by_patchkit(), expected, atol=2e-4, rtol=0, err_msg=repr(draw))
    return "compared"


@pytest.mark.parametrize("number", DRAWS)
def test_a_random_experiment_equals_bare_hooks_or_is_refused_as_documented(number, record_property):
    record_property("outcome", outcome(Draw(number)))


# Patches that look as if they had to be refused, and need not be. Few draws are such.
RARE = {
    "two values meet in the prompt, but not in the counterfactual that is patched": (
        "gpt_oss",
        [PROMPTS["unequal"][1], PROMPTS["unequal"][0]],
        [pk.Patch("resid_post", 2, at="noun.last", onward=False), pk.Patch("resid_post", 2, at=-4, value=blend)],
    ),
    "a pattern stays in place while two patches of queries reach moved words": (
        "olmo2",
        [PROMPTS["moved"][0], PROMPTS["equal"][1]],
        [
            pk.Patch("q", 1, at=[-2, slice(-3, None, 2)], unit=0, value="clean", onward=True),
            pk.Patch("pattern", 2, at=["key.first", -2], unit=3, onward=False),
            pk.Patch("resid_post", 0, at=slice(0, 4, 2), value="corrupted"),
            pk.Patch("q", 1, at=[slice(-2, None), "all"], unit=0, onward=True),
        ],
    ),
    "a pattern stays in place while another site reaches moved words": (
        "falcon-alibi",
        [PROMPTS["moved"][1], PROMPTS["equal"][0]],
        [
            pk.Patch("attn_out", 0, at="all"),
            pk.Patch("mlp_out", 1, at=slice(-3, None, 2), value="clean"),
            pk.Patch("pattern", 1, at="key.first", onward=True),
        ],
    ),
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_experiment_is_not_refused(name):
    family, prompts, cell = RARE[name]
    model = tiny.shared(family, "eager")
    examples = [marked(text, "New York", "Rome") for text in prompts]
    expected = [interventions.gap(model, examples, example, cell, align=True) for example in examples]
    found = tiny.sweep(model, pk.Task(examples, align=True), STR, tiny.gap, pk.Grid({"cell": [0]}, lambda _: cell))
    np.testing.assert_allclose(found.per_example[:, 0], expected, atol=2e-4, rtol=0)
