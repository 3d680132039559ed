"""Models, hooks and faults under which a shortcut would give a wrong number."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import EXAMPLES, LD, STR, TASK, compare, gap, paths, sweep

import patchkit as pk
from patchkit.runtime import attention, device, forward

ALIKE = [
    pk.Example(f"a big {a} saw the {c} fish in", "the", counterfactual=f"a big {b} saw the {c} fish in", foil="a")
    for a, b, c in [("cat", "dog", "red"), ("bird", "cat", "blue"), ("dog", "bird", "green"), ("cat", "bird", "small")]
]
LONG = [*EXAMPLES[1:3], *ALIKE]  # each has more than five tokens


def by_hooks(model, examples, site, at="last", layers=range(3)):
    return np.array(
        [[np.subtract(*reference.patch(model, e, [(site, layer, at, None)])) for layer in layers] for e in examples]
    )


def token(word):
    (found,) = tiny.tokenizer().encode(f" {word}")
    return found


def on_output(path, change):
    """`change` works in place, on a copy."""

    def hook(_, __, output):
        change(output := output.clone())
        return output

    return lambda model: model.get_submodule(path).register_forward_hook(hook)


def at_word(word, path):
    def attach(model):
        seen = {}
        model.register_forward_pre_hook(lambda _, __, kwargs: seen.update(kwargs), with_kwargs=True)
        model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(input_ids=args[0]))
        on_output(path, lambda output: output.masked_fill_((seen["input_ids"] == token(word))[..., None], 0))(model)

    return attach


def carried(source, target):
    def attach(model):
        held = {}
        on_output(source, lambda output: held.update(value=output))(model)
        on_output(target, lambda output: output.add_(held["value"]))(model)

    return attach


PUSH = torch.linspace(-1, 1, 32, device=tiny.DEVICE)
HOOKS = {
    "last logits halved": on_output("lm_head", lambda logits: logits[:, -1].mul_(0.5)),
    "fifth logits halved": on_output("lm_head", lambda logits: logits[:, 5].mul_(0.5)),
    "last norm halved": on_output("model.norm", lambda h: h[:, -1].mul_(0.5)),
    "zero at a word": at_word("saw", "model.layers.1.mlp"),
    "zero at a word of one prompt": at_word("blue", "model.layers.0.mlp"),
    "zero at a changed word": at_word("bird", "model.layers.1"),
    "batch mean": on_output("model.layers.0.mlp", lambda h: h.copy_(h.mean(0, keepdim=True))),
    "mean over positions": on_output("model.layers.1.mlp", lambda h: h.sub_(h.mean(1, keepdim=True))),
    "last position copied back": on_output("model.layers.0.mlp", lambda h: h[:, 0].add_(h[:, -1].clone())),
    "running sum": on_output("model.layers.1.mlp", lambda h: h.copy_(h.cumsum(1))),
    "position 5, last block": on_output("model.layers.2", lambda h: h[:, 5].add_(PUSH)),
    "position 5, first block": on_output("model.layers.0", lambda h: h[:, 5].add_(PUSH)),
    "position 7 if there is one": on_output("model.layers.2", lambda h: h[:, 7:8].add_(PUSH)),
    "all but the first": on_output("model.layers.1", lambda h: h[:, 1:].add_(0.1 * PUSH)),
    "carried to the next layer": carried("model.layers.0.mlp", "model.layers.1.mlp"),
    "carried past a layer": carried("model.layers.0", "model.layers.2"),
    "carried from the embeddings": carried("model.embed_tokens", "model.layers.2.mlp"),
}


@pytest.mark.parametrize(("examples", "site", "at"), [(LONG, "mlp_out", "last"), (ALIKE, "resid_pre", 2)])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_acts_as_on_one_whole_prompt(model, hook, examples, site, at):
    HOOKS[hook](model)
    found = sweep(model, pk.Task(examples), STR, gap, pk.SingleLayer(site, at), may_fall_back=True)
    np.testing.assert_allclose(found.per_example, by_hooks(model, examples, site, at), atol=2e-4)


@pytest.mark.parametrize("hook", ["mean over positions", "last position copied back"])
def test_a_hook_may_carry_a_change_to_earlier_tokens(model, hook):
    """Then a patch before the corruption has an effect, while the cells after it are all right."""
    HOOKS[hook](model)
    found = sweep(model, pk.Task(ALIKE), STR, gap, pk.SingleLayer("resid_post", [0, "last"]), may_fall_back=True)
    np.testing.assert_allclose(found.per_example[..., 0], by_hooks(model, ALIKE, "resid_post", 0), atol=2e-4)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_under_paths_and_attribution(model, hook):
    HOOKS[hook](model)
    examples, receivers = [LONG[0], *ALIKE[:2]], [("v", 2, 1)]
    found = paths(model, pk.Task(examples), STR, gap, receivers=receivers, layers=[1], may_fall_back=True)
    expected = [np.subtract(*reference.path(model, e, (1, 2), "all", receivers)) for e in examples]
    np.testing.assert_allclose(found.per_example[:, 0, 2], expected, atol=2e-4)
    arguments = model, pk.Task(examples), STR, gap, pk.SingleLayer("mlp_out", "all", layers=[1])
    found = sweep(*arguments, method="attribution", may_fall_back=True)
    np.testing.assert_allclose(found.per_example[:, 0], [first_order(model, e, 1) for e in examples], atol=0.02)


def first_order(model, example, layer, step=0.02):
    """The gap after patching an MLP at all positions, estimated by a central difference."""

    def moved_by(share):
        def run(base, source, _):
            (target,) = reference.recorded(model, source, [("mlp_out", layer)])["mlp_out", layer]
            return reference.run(model, base, [("mlp_out", layer, lambda units: units[0].lerp_(target, share))])

        return np.subtract(*reference.scored(example, "denoise", run))

    return moved_by(0) + (moved_by(step) - moved_by(-step)) / (2 * step)


@pytest.mark.parametrize("precision", ["auto", "model"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("hook", ["all but the first", "position 5, first block", "zero at a word of one prompt"])
def test_a_hook_is_not_taken_for_rounding(hook, dtype, precision):
    HOOKS[hook](model := tiny.build("llama", dtype=dtype))
    arguments = model, pk.Task(LONG), STR, gap, pk.SingleLayer("attn_out")
    found = sweep(*arguments, precision=precision, may_fall_back=True)
    assert "stream" in found.info["audits_failed"]
    exact = by_hooks(model.float(), LONG, "attn_out")
    np.testing.assert_allclose(found.per_example, exact, atol=15 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weak_hook_on_one_of_many_prompts_is_not_taken_for_rounding(dtype):
    """That prompt is not among the few on which the precision is decided."""
    model = tiny.build("llama", dtype=dtype)
    on_output("model.layers.1", lambda h: h[:, -1].add_(0.05 * PUSH * (h.shape[1] == 7)))(model)
    examples = [replace(EXAMPLES[0], prompt=f"the {word} sat on") for word in tiny.WORDS.split()[4:]]
    examples += [replace(EXAMPLES[0], prompt="a cat sat on the big mat", counterfactual="a dog sat on the big mat")]
    found = sweep(model, pk.Task([*examples, EXAMPLES[1]]), STR, gap, may_fall_back=True)
    assert "stream" in found.info["audits_failed"]


def test_hooks_see_only_the_tasks_prompts(model):
    seen, encode = set(), tiny.tokenizer().encode
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(args[0].flatten().tolist()))
    HOOKS["position 5, first block"](model)
    sweep(model, pk.Task(ALIKE), STR, LD, may_fall_back=True)
    own = {t for e in ALIKE for t in encode(f"{e.prompt} {e.counterfactual} {e.answer} {e.foil}")}
    assert own >= seen - {0}  # which pads, and fills the idle call of the unembedding


GEMMA_4 = pk.Layout(attn_out="post_attention_layernorm", mlp_out="post_feedforward_layernorm", additive=False)


def gemma_4(layers, sharing):
    kinds = ["sliding_attention", "full_attention"] * (layers // 2)
    sizes = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "sliding_window": 3}
    settings = {"num_hidden_layers": layers, "num_kv_shared_layers": sharing, "layer_types": kinds}
    return tiny.build("gemma4_text", vocab_size_per_layer_input=tiny.VOCABULARY, **sizes, **settings)


@pytest.mark.parametrize(
    ("depth", "sharing", "layers"), [(4, 0, range(4)), (6, 2, range(6)), (6, 4, [5]), (42, 18, range(8))]
)
def test_gemma_4_reads_token_ids_in_every_layer_and_shares_keys(depth, sharing, layers):
    model, examples = gemma_4(depth, sharing), EXAMPLES[:2] if depth > 6 else EXAMPLES
    if depth > 6:  # or random layers would magnify rounding
        model.double()
    for site, at in ("resid_pre", 2), ("resid_post", "last"):
        found = sweep(model, pk.Task(examples), STR, gap, pk.SingleLayer(site, at, layers=layers), layout=GEMMA_4)
        np.testing.assert_allclose(found.per_example, by_hooks(model, examples, site, at, layers), atol=1e-3)


@pytest.mark.parametrize("examples", [[EXAMPLES[0], *ALIKE], ALIKE], ids=["ragged", "alike"])
def test_attention_in_both_directions(examples):
    model = tiny.build("gemma3_text", use_bidirectional_attention=True, sliding_window=64)
    found = sweep(model, pk.Task(examples), STR, gap, pk.SingleLayer("resid_post", [1, "last"]))
    np.testing.assert_allclose(found.per_example[..., 0], by_hooks(model, examples, "resid_post", 1), atol=2e-4)


def test_llama_4_scales_queries_by_their_place_in_the_call():
    """From token 8,192 on in the released models. Only a large pass gets there, and with few of its cells."""
    sizes = {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 24}
    model = tiny.build("llama4_text", floor_scale=200, no_rope_layers=[1, 0, 1], **sizes)
    words = tiny.WORDS.split()[2:15]
    examples = [
        pk.Example(f"the {a} {b} in", "the", counterfactual=f"the {b} {a} in", foil="a")
        for a in words[:8]
        for b in words[8:]
    ]
    found = sweep(model, pk.Task(examples), STR, gap, pk.SingleLayer("resid_pre"), layout=pk.Layout())
    np.testing.assert_allclose(found.per_example, by_hooks(model, examples, "resid_pre"), atol=2e-4)


def in_rows(**changes):
    """A fault in the tables that say who attends to whom."""

    def plant(monkeypatch):
        planned = attention.attention_rows

        def faulty(*args, **kwargs):
            rows = planned(*args, **kwargs)
            return replace(rows, **{name: change(rows) for name, change in changes.items()})

        monkeypatch.setattr(attention, "attention_rows", faulty)

    return plant


def in_stream(name, change, when=lambda run: True):
    """A fault in what a method of a stream's forward pass returns."""

    def plant(monkeypatch):
        method = getattr(forward.Forward, name)

        def faulty(self, *args, **kwargs):
            value = method(self, *args, **kwargs)
            return change(value) if self.attention and when(self) else value

        monkeypatch.setattr(forward.Forward, name, faulty)

    return plant


def siblings_see_each_other(rows):
    """An answer's token takes the last descendant of the token before it, if that comes later."""
    last = rows.key_last.copy()
    is_own = (rows.key_token[:, :-1] + 1 == rows.key_token[:, 1:]) & (rows.key_token[:, 1:] <= last[:, :-1])
    last[:, 1:] = np.where(is_own, last[:, :-1], last[:, 1:])
    return last


def window_ignored(monkeypatch):
    visible = attention.StreamAttention._visible
    monkeypatch.setattr(attention.StreamAttention, "_visible", lambda self, device, _: visible(self, device, None))


def heads_not_held(monkeypatch):
    start = forward.Forward.__init__

    def faulty(self, model, sites, order, stored):
        start(self, model, sites, replace(order, held_layers=()), stored)

    monkeypatch.setattr(forward.Forward, "__init__", faulty)


def steeper_attention(monkeypatch):
    """The values stay as they are."""
    attend = attention.StreamAttention.attend

    def faulty(*args, **kwargs):
        output, pattern = attend(*args, **kwargs)
        return output + (output - output.detach()) / 2, pattern

    monkeypatch.setattr(attention.StreamAttention, "attend", faulty)


def exact(model, **options):
    found = sweep(model, TASK, STR, gap, pk.SingleLayer("attn_out"), may_fall_back=True, **options)
    return found, found.per_example, lambda: by_hooks(model, EXAMPLES, "attn_out")


def along_paths(model, **options):
    found = paths(model, TASK, STR, gap, receivers="logits", may_fall_back=True, **options)
    expected = lambda: [np.subtract(*reference.path(model, e, (0, 1), "all", "logits")) for e in EXAMPLES]  # noqa: E731
    return found, found.per_example[:, 0, 1], expected


def estimated(model, **options):
    arguments = model, TASK, STR, gap, pk.SingleLayer("mlp_out", "all")
    found = sweep(*arguments, method="attribution", may_fall_back=True, **options)
    return found, found.per_example, lambda: sweep(*arguments, method="attribution", engine="plain").per_example


FAULTS = {
    "mask: no window": (window_ignored, exact),
    "mask: a key too many": (in_rows(query_start=lambda rows: rows.query_start + 1), exact),
    "mask: a key too few": (in_rows(query_start=lambda rows: rows.query_start - 1), exact),
    "join: scaled": (in_stream("_stored", lambda stream: 0.95 * stream), exact),
    "join: another token's": (in_stream("_stored", lambda stream: stream.roll(1, 0)), exact),
    "stored keys": (in_rows(key_slot=lambda r: np.where(r.key_token > 2**20, r.key_slot // 2, r.key_slot)), exact),
    "forks": (in_rows(key_last=siblings_see_each_other), exact),
    "paths": (heads_not_held, along_paths),
    "gradients": (steeper_attention, estimated),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    plant, call = FAULTS[fault]
    plant(monkeypatch)
    result, found, expected = call(tiny.shared("qwen2"))
    assert list(result.info["audits_failed"]) == ["stream"]
    assert result.info["audits_failed"]["stream"].startswith("It is off by"), "and not stopped by an exception"
    np.testing.assert_allclose(found, expected(), atol=2e-4)


@pytest.mark.parametrize("precision", ["auto", "model", "float32"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_in_half_precision(monkeypatch, fault, precision):
    plant, call = FAULTS[fault]
    plant(monkeypatch)
    result, found, expected = call(model := tiny.build("qwen2", dtype=torch.bfloat16), precision=precision)
    assert list(result.info["audits_failed"]) == ["stream"]
    model.float()
    np.testing.assert_allclose(found, expected(), atol=2e-4 if result.info["precision"] == "float32" else 0.12)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_checkpoint_keeps_nothing_of_a_faulty_tier(monkeypatch, tmp_path, fault):
    plant, call = FAULTS[fault]
    with monkeypatch.context() as patched:
        plant(patched)
        first = call(tiny.shared("qwen2"), checkpoint=tmp_path)
    for result, found, expected in first, call(tiny.shared("qwen2"), checkpoint=tmp_path):
        assert list(result.info["audits_failed"]) == ["stream"]
        np.testing.assert_allclose(found, expected(), atol=2e-4)


def test_a_fork_is_audited_beside_a_longer_answer_without_one(monkeypatch):
    """The fork is in neither the longest nor the shortest example, nor has it the most reads or the largest effect."""
    forked = pk.Example("the cat sat on the", "12", counterfactual="the cat sat on a", foil="Ann met")
    others = [EXAMPLES[0], replace(EXAMPLES[1], answer="123456", foil="a")]
    FAULTS["forks"][0](monkeypatch)

    def metric(clean, corrupted, patched):
        return patched.logit_diff - corrupted.logit_diff + (patched.logprob - corrupted.logprob) * corrupted.logprob**2

    arguments = tiny.shared("qwen2"), pk.Task([forked, *others]), STR, metric
    found = sweep(*arguments, may_fall_back=True)
    assert list(found.info["audits_failed"]) == ["stream"]
    np.testing.assert_allclose(found.per_example, sweep(*arguments, engine="plain").per_example, atol=0.01)


@pytest.mark.parametrize("kept", [False, True], ids=["alone", "under a checkpoint"])
@pytest.mark.parametrize("fault", ["forks", "mask: no window", "mask: a key too few"])
def test_a_fault_does_not_reach_the_filter(monkeypatch, tmp_path, fault, kept):
    """The longest and the shortest examples do not fork."""
    model, words = tiny.shared("qwen2"), tiny.WORDS.split()[2:16]
    examples = [pk.Example("the cat", "a", counterfactual="the dog", foil="the")]
    examples += [replace(EXAMPLES[1], prompt=f"the {w} sat on", counterfactual="the the sat on") for w in words]
    examples += [replace(EXAMPLES[1], answer="the", foil="a")]
    right = [n for n, e in enumerate(examples) if np.subtract(*reference.patch(model, e, [], "noise")) > 0]
    FAULTS[fault][0](monkeypatch)
    task = pk.Task(examples, only_correct="over_foil")
    found = sweep(model, task, STR, gap, checkpoint=tmp_path if kept else None, may_fall_back=True)
    assert found.info["kept"] == right and "stream" in found.info["audits_failed"]


class NoBackward(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = linear.weight

    def forward(self, inputs):
        return inputs.detach() @ self.weight.T


def quantize(model):
    torch.ao.quantization.quantize_dynamic(model.model.layers, {torch.nn.Linear}, inplace=True)


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (quantize, r"model\.layers\.\d"),
        (lambda m: setattr(mlp := m.model.layers[2].mlp, "up_proj", NoBackward(mlp.up_proj)), r"layers\.2\.mlp\.up_"),
        (lambda m: m.model.layers[1].register_forward_hook(lambda _, __, out: out.detach()), r"layers\.1 "),
        (lambda m: m.model.layers[1].mlp.register_forward_pre_hook(lambda _, a: (a[0].detach(),)), r"layers\.1\.mlp"),
    ],
)
def test_attribution_through_a_layer_without_a_gradient_is_refused(spoil, named):
    spoil(model := tiny.build("llama").cpu())
    with pytest.raises(pk.PatchkitError, match=f"{named}.*no gradient"):
        sweep(model, TASK, STR, LD, pk.SingleLayer("resid_pre"), method="attribution")


@pytest.mark.parametrize(
    "scaled",
    [
        lambda gain, gap: gain / gap.abs().mean(),
        lambda gain, gap: gain / gap.abs().max(),
        lambda gain, gap: gain - gain.mean(),
    ],
)
def test_a_metric_that_mixes_runs_is_refused(model, scaled):
    def metric(clean, corrupted, patched):
        return scaled(patched.logit_diff - corrupted.logit_diff, clean.logit_diff - corrupted.logit_diff)

    with pytest.raises(pk.PatchkitError, match=r"depend on batching.*Ratio"):
        sweep(model, TASK, STR, metric)


def test_threads_take_turns(model):
    calls = [
        lambda: sweep(model, TASK, STR, gap, pk.SingleLayer("pattern")).per_example,
        lambda: sweep(model, TASK, tiny.erase_key, gap, method="attribution").per_example,
        lambda: paths(model, TASK, STR, gap, receivers="logits").per_example,
        lambda: compare(model, TASK, [STR], [gap])[STR, gap].per_example,
    ]
    alone = [call() for call in calls]
    with ThreadPoolExecutor(4) as threads:
        for found, expected in zip(threads.map(lambda call: call(), calls * 2), alone * 2, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(by_hooks(model, EXAMPLES, "mlp_out"), alone[-1], atol=1e-4)


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_only_cuda_is_copied_to_without_waiting(monkeypatch, kind):
    monkeypatch.setattr(torch.Tensor, "to", lambda _, __, non_blocking: non_blocking)
    assert device.upload(np.arange(3), torch.device(kind)) == (kind == "cuda")
