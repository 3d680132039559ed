"""Generated text against bare hooks that keep no cache."""

from functools import partial

import counting
import numpy as np
import pytest
import tiny
import torch
from interventions import Experiment, encode
from patching import ALIGNED, DONOR, MEAN, RESAMPLE, UNEQUAL, ZERO, autoencoder, blend
from tiny import EXAMPLES, GN, STR, TASK, sweep
from writing import QUIET, check, grid, length, said

import patchkit as pk
from patchkit.methods.generation import cached
from patchkit.runtime import key_cache, step_attention

VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", [*tiny.CONFIGS, *tiny.RECURRENT])
def test_every_family_writes_what_bare_hooks_do(family):
    """The windows of these models are 3 tokens."""
    model = tiny.shared(family)
    cells = [
        [pk.Patch("resid_pre", 1)],
        [pk.Patch("resid_post", 0, at="key"), pk.Patch("resid_pre", 2, at="last", value=VECTOR)],
        [pk.Patch("resid_post", 1, at="all", value=blend)],
    ]
    result = check(model, ALIGNED, cells, new_tokens=4)
    assert family in tiny.RECURRENT or result.info["tier"] == tiny.fastest_tier(model)

    table = result.texts().query("run == 'clean'")
    for example, text in zip(ALIGNED, table.text, strict=True):
        tokens = torch.tensor([encode(example.prompt)], device=model.device)
        expected = model.eval().generate(tokens, max_new_tokens=4, do_sample=False)[0, tokens.shape[1] :]
        assert text == tiny.tokenizer().decode(expected).removesuffix("</s>")


@pytest.mark.parametrize("onward", [None, True, False])
@pytest.mark.parametrize(("family", "direction"), [("llama", "denoise"), ("gemma2", "noise"), ("bloom", "denoise")])
def test_every_kind_of_value(family, direction, onward):
    model = tiny.shared(family)
    directions = pk.Directions(torch.randn(8, 32, generator=torch.Generator().manual_seed(1)))
    values = [None, ZERO, MEAN, RESAMPLE, 3 * VECTOR, blend, directions.together, autoencoder(model.device).together]
    values += [pk.Steer(VECTOR, 2), directions.removed, pk.From(tiny.shared("gpt2")), pk.From(layer=0, at=1)]
    cells = [[pk.Patch("mlp_out", 1, value=value, onward=onward)] for value in values]
    cells += [[pk.Patch("resid_pre", 0, value=ZERO, at=-2), pk.Patch("attn_out", 1, value="corrupted", onward=onward)]]
    cells += [[pk.Patch("head", 0, at=-2, value=ZERO), pk.Patch("mlp_out", 1, value="clean", onward=onward)]]
    assert check(model, ALIGNED, cells, direction=direction, new_tokens=3).info["tier"] == tiny.fastest_tier(model)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gpt_oss", "gpt_neo"])
def test_every_site(family):
    cells = [[pk.Patch(site, 1, at="all", unit=1)] for site in ("head", "q", "k", "v", "pattern")]
    cells += [[pk.Patch(site, 0, at="continuation", value=ZERO)] for site in ("resid_mid", "attn_out", "k")]
    cells += [[pk.Patch("pattern", 1, keys=keys, value=ZERO)] for keys in ("key", "continuation")]
    cells += [[pk.Patch("pattern", 1, keys=["key", "continuation"])]]
    check(tiny.shared(family, "eager"), ALIGNED, cells, new_tokens=4)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_given_patches_hold_in_every_run(engine):
    given = [pk.Patch("mlp_out", 0, at="all", value=blend), pk.Patch("pattern", 1, keys=[-2], value=ZERO)]
    given += [pk.Patch("attn_out", 0, value=pk.From(tiny.shared("gpt2")))]
    cells = [[pk.Patch("resid_post", 1)], [pk.Patch("head", 2, value=ZERO)]]
    check(tiny.shared("llama", "eager"), UNEQUAL, cells, held=given, engine=engine, new_tokens=3)


@pytest.mark.parametrize("ablation", [ZERO, MEAN, RESAMPLE])
def test_ablations(ablation):
    check(tiny.shared("llama"), ALIGNED, [[pk.Patch("attn_out", 1, at=at)] for at in ("last", "all")], ablation)


def ending_early(model):
    """A third of all tokens end a text."""
    model.generation_config.eos_token_id = list(range(1, tiny.VOCABULARY, 3))
    return set(model.generation_config.eos_token_id)


@pytest.mark.parametrize("max_tokens", [None, 5])
def test_finished_sequences_leave_and_the_others_go_on_as_before(model, max_tokens):
    cells = [[pk.Patch(site, layer)] for site in ("mlp_out", "attn_out") for layer in range(3)]
    cells[0] = [pk.Patch("mlp_out", 0, value=pk.From(tiny.shared("gpt2")))]
    whole = Experiment(model, EXAMPLES)
    expected = [whole.generate(example, cell, 6) for example in EXAMPLES for cell in cells]
    ends = ending_early(model)
    lengths = [next((step for step, token in enumerate(own) if token in ends), 6) for own in expected]
    assert len(set(lengths)) > 3

    tokens = counting.Tokens(model)
    result = sweep(model, TASK, STR, pk.TextScore(length, new_tokens=6), grid(cells), max_tokens=max_tokens)
    assert said(result) == [tiny.tokenizer().decode(own[:count]) for own, count in zip(expected, lengths, strict=True)]
    assert list(result.texts().query("run == 'patched'").ending == "end token") == [count < 6 for count in lengths]
    if max_tokens is None:
        steps = tokens.sizes[-5:]
        assert steps == sorted(steps, reverse=True) and steps[-1] < steps[0] / 2


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_strength_of_zero_has_the_unpatched_text(engine):
    patcher = pk.SingleLayer("resid_pre", "all", layers=[1], value=pk.Steer(VECTOR, [0, 3]))
    score = pk.TextScore(length, new_tokens=3, temperature=1)
    model = tiny.shared("llama", dtype=torch.bfloat16)
    result = sweep(model, TASK, None, score, patcher, draws=2, engine=engine, precision="model")
    assert said(result.sel(strength=0)) == said(result, "clean") != said(result.sel(strength=3))
    assert not result.sel(strength=0).per_example.any()


def test_a_text_ends_before_a_stop_string(model):
    whole = pk.predict(model, TASK, new_tokens=8, **QUIET)["clean"]
    readable = [own.text for own in whole if "\ufffd" not in own.text[3:6]]
    stops = [text[3:6] for text in readable]
    assert stops
    found = pk.predict(model, TASK, new_tokens=8, stop=stops, **QUIET)["clean"]
    for own, before in zip(found, whole, strict=True):
        assert own.text == before.text[: min((before.text.index(s) for s in stops if s in before.text), default=None)]


def test_tokens_through_a_block_grow_linearly(model):
    model.generation_config.eos_token_id = None
    tokens = counting.Tokens(model)
    patcher = pk.SingleLayer("mlp_out", value=ZERO)

    def count(new_tokens):
        return tokens.of(lambda: sweep(model, TASK, None, pk.TextScore(length, new_tokens=new_tokens), patcher))[1]

    count(1)  # which inspects the model
    prompts = sum(len(encode(example.prompt)) for example in EXAMPLES)
    for new_tokens in 2, 8, 32:
        assert count(new_tokens) <= prompts + len(TASK) * 4 * (new_tokens + 1)


def test_the_next_token_of_three_runs_takes_under_two_passes_of_the_prompts(model):
    tokens = counting.Tokens(model)
    task = pk.Task(
        pk.Example(pk.Tokens([n, *range(20, 40), 7, 9]), counterfactual=pk.Tokens([n, *range(20, 40), 8, 9]))
        for n in range(50, 82)
    )
    look = partial(pk.predict, model, task, corruption=tiny.STR, tokenizer=tiny.tokenizer(), progress=False)
    look()  # which inspects the model
    assert tokens.of(partial(look, patches=[pk.Patch("mlp_out", 1)]))[1] < 2 * 32 * 23


def test_a_step_waits_once_and_copies_little(model):
    def traffic(new_tokens, layers):
        with counting.Traffic(audit=False) as found:
            patcher = pk.SingleLayer("head", layers=layers, value=ZERO)
            sweep(model, TASK, None, pk.TextScore(length, new_tokens=new_tokens), patcher)
        return np.array([found.waits, found.copies])

    for layers in [0], [0, 1, 2]:
        traffic(6, layers)  # which times the kernels
        assert (traffic(6, layers) - traffic(2, layers) <= [4, 4 * 4]).all()


def forgetful(keep):
    return lambda self, name, new, indices: keep(self, name, 0.5 * new if name[1] == 1 else new, indices)


FAULTS = {
    "a layer's new keys are scaled": (key_cache.CachedTokens, "keep", forgetful),
    "rows do not move": (key_cache.KeyCache, "copy_rows", lambda _: lambda *_: None),
    "the window is ignored": (
        step_attention.StepAttention,
        "_mask",
        lambda mask: lambda self, device, dtype, window: mask(self, device, dtype, None),
    ),
    "companions read nothing": (cached.CachedRuns, "_run_read", lambda _: lambda *_: None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_in_the_cache_is_caught(monkeypatch, fault):
    model = tiny.build("mistral")
    model.generation_config.eos_token_id = list(range(1, tiny.VOCABULARY, 9))
    arguments = model, TASK, STR, pk.TextScore(length, new_tokens=6), pk.SingleLayer("attn_out")
    expected = sweep(*arguments)
    owner, name, spoil = FAULTS[fault]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    found = sweep(*arguments, may_fall_back=True)
    assert list(found.info["audits_failed"]) == ["stream"]
    assert said(found) == said(expected)


def test_half_precision_does_not_hide_a_fault(monkeypatch):
    keep = key_cache.CachedTokens.keep
    monkeypatch.setattr(key_cache.CachedTokens, "keep", lambda self, name, new, at: keep(self, name, 0.98 * new, at))
    model = tiny.build("llama", dtype=torch.bfloat16)
    found = sweep(model, TASK, STR, pk.TextScore(length, new_tokens=3), may_fall_back=True)
    assert list(found.info["audits_failed"]) == ["stream"]


def test_a_hook_that_counts_on_the_last_position_gets_whole_prompts(model):
    def steer(_, __, output):
        output[:, -1] += VECTOR.to(output)

    model.model.layers[1].mlp.register_forward_hook(steer)
    check(model, ALIGNED, [[pk.Patch("attn_out", 1)]], may_fall_back=True)


def test_each_draw_of_noise_writes_its_own_text(model):
    score = pk.TextScore(length, new_tokens=3)
    found, plain = (sweep(model, TASK, GN, score, draws=3, engine=engine).texts() for engine in ("auto", "plain"))
    assert found.equals(plain)
    distinct = found.groupby(["run", "example"]).text.nunique()
    assert (distinct["clean"] == 1).all() and (distinct["corrupted"] > 1).all()


def test_donors_are_drawn_for_each_text(model):
    donors = pk.ResampleAblation(pk.Task([DONOR, *EXAMPLES[1:]]))
    table = sweep(model, TASK[:1], donors, pk.TextScore(length, new_tokens=2), pk.SingleLayer("resid_post")).texts()
    assert table.query("layer == 2").text.nunique() > 1 and table.draw.max() == 9


def test_nan_names_its_example(model):
    patcher = pk.SingleLayer("mlp_out", layers=[1], at="continuation", value=lambda current, _: current / 0)
    with pytest.raises(pk.PatchkitError, match=r"Example \d.*NaN or infinity in a patched run"):
        sweep(model, TASK, None, pk.TextScore(length, new_tokens=3), patcher)
