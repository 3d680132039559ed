"""What must hold of the tokens after the prompt, of sweeps with no corruption, and of circuits, by bare hooks."""

from dataclasses import replace
from itertools import product

import interventions
import numpy as np
import pytest
import reference
import tiny
import torch
from interventions import Experiment, marked
from patching import DONOR, MEAN, RESAMPLE, ZERO, blend, cell
from tiny import STR, faithfulness, gap, sweep
from transformers import AutoTokenizer

import patchkit as pk

FOUR_TOKENS = [
    marked("the[ cat| dog]{ sat} on", "a big house", ["the 358", "the 17"], template=0),
    marked("Ann[ met| saw]{ a} cat", "New York", "Spain is", template=0),
]
TASK = pk.Task(FOUR_TOKENS)
BY_TEMPLATE = pk.MeanAblation(by="template")
NEW_TOKENS = 4


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def continuations(model, patches, corruption=None, run="patched"):
    options = {"new_tokens": NEW_TOKENS, "tokenizer": tiny.tokenizer(), "progress": False}
    return [own.text for own in pk.predict(model, TASK, corruption=corruption, patches=patches, **options)[run]]


def generated(experiment, patches):
    found = [tiny.tokenizer().decode(experiment.generate(example, patches, NEW_TOKENS)) for example in FOUR_TOKENS]
    assert not experiment.refusals
    return found


@pytest.mark.parametrize("site", ["resid_post", "k", "mlp_out"])
@pytest.mark.parametrize("family", ["gpt2", "bloom", "gemma2"])
def test_writing_back_a_runs_own_activations_changes_nothing(family, site):
    model = tiny.shared(family)
    recorded = [reference.recorded(model, interventions.encode(e.prompt), [(site, 1)])[site, 1] for e in FOUR_TOKENS]
    own = torch.stack([torch.cat(units, 1) for units in recorded])
    cells = [
        [pk.Patch(site, 1, at="last", value=own[:, -1])],
        [pk.Patch(site, 1, at=position, value=own[:, position]) for position in range(4)],
        *([pk.Patch(site, 1, at=at, value=v)] for at in ("last", "all") for v in (lambda current, _: current, "clean")),
    ]
    repeated = [replace(cells[0][0], onward=True)]
    plain = Experiment(model, FOUR_TOKENS, None)
    found = sweep(model, TASK, None, gap, pk.Grid({"cell": range(7)}, [*cells, repeated].__getitem__)).per_example
    change = found - [[plain.gap(example)] for example in FOUR_TOKENS]
    np.testing.assert_allclose(change[:, :-1], 0, atol=1e-4)
    assert np.abs(change[:, -1]).min() > 1e-3, "the row would show if it were repeated"
    assert [continuations(model, patches) for patches in cells] == [generated(plain, [])] * len(cells)


def test_the_president_of_the_united_states(pretrained):
    model = pretrained("distilbert/distilgpt2")
    task = pk.Task([pk.Example("The president of the", "United States")])
    own = torch.tensor(pk.activations(model, task, "resid_post", layers=[3]).values).flatten()
    patch = pk.Patch("resid_post", 3, value=own)
    lost = pk.patch_sweep(model, task, ZERO, pk.Probability(), cell(patch), progress=False)
    assert lost.effect[0] == pytest.approx(0, abs=1e-5)
    said = pk.predict(model, task, patches=[patch], new_tokens=3, progress=False)
    assert said["patched"][0].text == said["clean"][0].text
    assert said["patched"][0].text.startswith(" United States")


CITIES = {
    "The Statue of Liberty is in": "New York",
    "The Golden Gate Bridge is in": "San Francisco",
    "The Hollywood Sign is located in": "Los Angeles",
    "The casinos of Nevada are in": "Las Vegas",
}


def test_a_mean_leaves_the_second_word_of_a_city_its_own_activation(gpt2):
    encode = AutoTokenizer.from_pretrained("openai-community/gpt2").encode
    prompts = [encode(prompt) for prompt in CITIES]
    rows = [reference.recorded(gpt2, ids, [("mlp_out", 0)])["mlp_out", 0][0][-1] for ids in prompts]
    mean = torch.stack(rows).mean(0)

    def logprob(ids, city, positions):
        def write(units):
            units[0][positions] = mean

        first, second = encode(f" {city}")
        logprobs = reference.run(gpt2, [*ids, first], [("mlp_out", 0, write)])
        return float(logprobs[-2, first] + logprobs[-1, second])

    task = pk.Task(pk.Example(prompt, city) for prompt, city in CITIES.items())
    for onward, positions in (None, [-2]), (True, [-2, -1]):
        patcher = pk.SingleLayer("mlp_out", layers=[0], onward=onward)
        found = pk.patch_sweep(gpt2, task, MEAN, tiny.answer, patcher, progress=False)
        cases = zip(prompts, CITIES.values(), strict=True)
        lost = [logprob(*case, []) - logprob(*case, positions) for case in cases]
        np.testing.assert_allclose(found.per_example[:, 0], lost, atol=1e-3)


@pytest.mark.parametrize("at", ["last", "all"])
def test_a_mean_by_template_after_the_last_layer_costs_only_the_first_answer_token(model, at):
    """No later token reads that activation, so a run of the prompt alone tells the whole loss."""
    found = sweep(model, TASK, BY_TEMPLATE, tiny.answer, pk.SingleLayer("resid_post", at, layers=[2])).per_example
    tap = "resid_post", 2
    prompts = [interventions.encode(example.prompt) for example in FOUR_TOKENS]
    mean = {tap: [torch.stack([reference.recorded(model, ids, [tap])[tap][0] for ids in prompts]).mean(0)]}
    for example, ids, lost in zip(FOUR_TOKENS, prompts, found[:, 0], strict=True):
        first = interventions.options(example)[0][0][0]
        change = reference.run(model, ids) - reference.run(model, ids, [reference.writer(mean, *tap)])
        assert lost == pytest.approx(float(change[-1, first]), abs=1e-4)


def test_an_index_patches_only_its_token_although_that_is_the_last(model):
    def by_hook(ids, positions):
        def write(units):
            units[0][positions] = 0

        for _ in range(NEW_TOKENS):
            ids = [*ids, int(reference.run(model, ids, [("resid_pre", 1, write)])[-1].argmax())]
        return tiny.tokenizer().decode(ids[4:])

    prompts = [interventions.encode(example.prompt) for example in FOUR_TOKENS]
    only, onward = ([by_hook(ids, positions) for ids in prompts] for positions in (3, slice(3, None)))
    assert only != onward
    assert continuations(model, [pk.Patch("resid_pre", 1, at=3, value=ZERO)]) == only
    assert continuations(model, [pk.Patch("resid_pre", 1, at=-1, value=ZERO)]) == onward


VALUES = {
    "the other run": (STR, None),
    "a function of the other run": (STR, blend),
    "directions of the other run": (STR, pk.Directions(randn(20, 32)).together),
    "directions of a mean": (MEAN, pk.Directions(randn(20, 32)).together),
    "zero": (ZERO, None),
    "a mean": (MEAN, None),
    "a mean by group": (None, BY_TEMPLATE),
    "a donor": (RESAMPLE, None),
    "a vector": (None, randn(32)),
    "a row for each example": (STR, randn(2, 32)),
    "a function": (None, blend),
}


@pytest.mark.parametrize(("corruption", "value"), VALUES.values(), ids=VALUES)
def test_generation_equals_bare_hooks(corruption, value):
    model = tiny.shared("llama")
    experiment = Experiment(model, FOUR_TOKENS, corruption, donor=DONOR)
    places = [
        *product(["last", "all", 3], [None]),
        ("last", False),
        ("last", True),
        ("key", True),
        ("continuation", None),
    ]
    said = set()
    for at, onward in places:
        patches = [pk.Patch("resid_pre", 1, at=at, value=value, onward=onward)]
        expected = generated(experiment, patches)
        assert continuations(model, patches, corruption) == expected, patches
        said.add(tuple(expected))
    assert len(said) > 2, "the texts tell the places apart"


def kl(clean, patched):
    return (clean.exp() * (clean - patched)).sum()


def stolfo(answer, foil, patched_answer, patched_foil):
    return ((patched_answer - answer).expm1() + (foil - patched_foil).expm1()) / 2


# Each is a function of log P(answer), log P(foil) and the answer's distributions, in the clean and the patched run.
CHANGES = [
    (pk.LogitDifference(), lambda cl, pt: (pt[0] - pt[1]) - (cl[0] - cl[1])),
    (pk.LogitDifference(None), lambda cl, pt: (pt[0] - pt[1]) - (cl[0] - cl[1])),
    (pk.LogitDifference("example"), lambda cl, pt: (pt[0] - pt[1]) - (cl[0] - cl[1])),
    (pk.Probability(), lambda cl, pt: pt[0].exp() - cl[0].exp()),
    (pk.StolfoRelative(), lambda cl, pt: stolfo(*cl[:2], *pt[:2])),
    (pk.KLDivergence(), lambda cl, pt: kl(cl[2], pt[2])),
]


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize(("metric", "change"), CHANGES, ids=[repr(metric) for metric, _ in CHANGES])
def test_with_no_corruption_the_effect_is_what_the_patch_adds(metric, change, method):
    """An estimate is the slope of that change on the way to the patch's value."""
    model = tiny.shared("gpt2", "eager", torch.float64)
    examples = [replace(FOUR_TOKENS[0], foil="the 358"), FOUR_TOKENS[1]]
    experiment = Experiment(model, examples, None)
    vector = randn(32).to(model.device, torch.float64)
    # Each value, what it writes, and whether that goes onward.
    values = [
        (vector, lambda x: vector, False),
        (ZERO, torch.zeros_like, True),
        (blend, lambda x: blend(x, None), True),
    ]
    grid = pk.Grid({"value": range(3)}, lambda index: [pk.Patch("mlp_out", 1, value=values[index][0])])
    if method == "attribution" and isinstance(metric, pk.KLDivergence):
        with pytest.raises(pk.PatchkitError, match="flat"):
            sweep(model, pk.Task(examples), None, metric, grid, method=method)
        return

    def readout(example, patches):
        (answer,), (foil,) = interventions.options(example)
        ours, theirs = (experiment.logprobs(example, tuple(tokens[:-1]), patches) for tokens in (answer, foil))
        return ours[range(len(answer)), answer].sum(), theirs[range(len(foil)), foil].sum(), ours

    def slope(example, written, onward, share=1 if method == "exact" else 1e-6):
        patch = pk.Patch("mlp_out", 1, value=lambda x, _: x + share * (written(x) - x), onward=onward)
        return float(change(readout(example, []), readout(example, [patch]))) / share

    found = sweep(model, pk.Task(examples), None, metric, grid, method=method)
    expected = [[slope(example, *value[1:]) for value in values] for example in examples]
    np.testing.assert_allclose(found.per_example, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "corruption", [STR, ZERO, MEAN, BY_TEMPLATE, RESAMPLE], ids=["STR", "zero", "mean", "by", "donor"]
)
@pytest.mark.parametrize("at", ["last", 3, "all", "key", [0, -2], [1, "continuation"]], ids=str)
def test_a_member_is_kept_onward_if_it_covers_the_last_token(at, corruption):
    """The circuit is one head at `at`. What is ablated gets just what a patch of all positions would write."""
    model = tiny.shared("llama")
    # In these the key ends the prompt, and token 3 does not.
    longer = [
        marked(f"Ann met{{ a {noun}}} in[ Rome| Paris]", "a big tree", "12", template=1) for noun in ("dog", "cat")
    ]
    examples = [*FOUR_TOKENS, *longer]
    circuit = pk.Circuit([pk.Patch("head", 1, unit=2, at=own) for own in interventions.listed(at)])
    circuits = {"it": circuit, "rest": circuit.complement()}
    found = faithfulness(model, pk.Task(examples), corruption, gap, circuits, draws=1)

    class Partial(Experiment):
        def _rows(self, run, patch, is_given):
            inside = run.text.find(at)
            inside += run.continuation if run.text.last in inside or "continuation" in interventions.listed(at) else []
            is_member = (patch.layer, patch.unit) == (1, 2)
            rows = super()._rows(run, patch, is_given)
            return {token: row for token, row in rows.items() if (is_member and token in inside) == self.inverted}

    experiment = Partial(model, examples, corruption, direction="noise", donor=DONOR)
    heads = [pk.Patch("head", layer, unit=unit, at="all") for layer in range(3) for unit in range(4)]
    for column, experiment.inverted in enumerate([False, True]):
        expected = [experiment.gap(example, heads) for example in examples]
        np.testing.assert_allclose(found.per_example[:, column], expected, atol=1e-4)
