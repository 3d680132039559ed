"""What corruptions and metrics mean."""

import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import EXAMPLES, GN, LD, STR, TASK, answer, compare, sweep

import patchkit as pk


def test_noise_lands_on_the_key_at_three_standard_deviations(model):
    added = []

    def spy(prompt, rng):
        noisy = GN(prompt, rng)
        assert torch.equal(noisy[~prompt.mask("key")], prompt.embeddings[~prompt.mask("key")])
        added.append((noisy - prompt.embeddings)[prompt.mask("key")])
        return noisy

    result = compare(model, TASK, [GN, spy], [answer], draws=100)
    tokens = [token for example in EXAMPLES for token in tiny.tokenizer().encode(example.prompt)]
    expected = 3 * float(model.get_input_embeddings().weight.detach()[tokens].std())
    assert result[GN, answer].info["noise_std"] == pytest.approx(expected, rel=1e-5)
    assert float(torch.cat(added).std()) == pytest.approx(expected, rel=0.02)
    np.testing.assert_allclose(result[GN, answer].effect, result[spy, answer].effect, atol=1e-5)


def test_noise_follows_the_seed_and_the_embedding_modules_output():
    model = tiny.shared("gemma")
    first, again, other = (sweep(model, TASK, GN, answer, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.effect, again.effect)
    assert not np.allclose(first.effect, other.effect, atol=1e-3)
    assert first.info["noise_std"] == pytest.approx(3 * 0.2 * 32**0.5, rel=0.1)


def test_repeated_draws_keep_their_weight(model):
    heads = []

    def coin(prompt, rng):
        heads.append(bool(torch.rand(1, generator=rng) < 0.3))
        return STR(prompt, rng) if heads[-1] else tiny.erase_key(prompt, rng)

    task = pk.Task(EXAMPLES[:1])
    mixed = sweep(model, task, coin, LD, draws=20)
    share = np.mean(heads)
    a, b = (sweep(model, task, corruption, LD) for corruption in (STR, tiny.erase_key))
    assert 0 < share < 1
    expected = (share * a.numerator + (1 - share) * b.numerator) / (share * a.denominator + (1 - share) * b.denominator)
    np.testing.assert_allclose(mixed.per_example, expected, atol=1e-4)


def test_parts_may_change_what_they_are_given(model):
    def erase_in_place(prompt, rng):
        prompt.embeddings[prompt.mask("key")] = 0
        return prompt.embeddings

    def gain_in_place(clean, corrupted, patched):
        return corrupted.logprob.neg_().add_(patched.logprob)

    def gain(clean, corrupted, patched):
        return patched.logprob - corrupted.logprob

    found = compare(model, TASK, [erase_in_place, STR], [gain_in_place, gain])[erase_in_place, gain]
    np.testing.assert_allclose(found.effect, sweep(model, TASK, tiny.erase_key, gain).effect, atol=1e-5)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_logit_difference_is_a_ratio_of_means(model, direction):
    def gaps(patches, direction):
        return np.array([np.subtract(*reference.patch(model, e, patches, direction)) for e in EXAMPLES])

    clean, corrupted, patched = gaps([], "noise"), gaps([], "denoise"), gaps([("mlp_out", 1, "last", None)], direction)
    gain = patched - corrupted if direction == "denoise" else clean - patched
    by_example = pk.LogitDifference("example")
    found = compare(model, TASK, [STR], [LD, by_example], direction=direction)
    np.testing.assert_allclose(found[STR, LD].per_example[:, 1], gain / (clean - corrupted).mean(), atol=1e-4)
    np.testing.assert_allclose(found[STR, LD].denominator[:, 1], clean - corrupted, atol=1e-4)
    np.testing.assert_allclose(found[STR, by_example].per_example[:, 1], gain / (clean - corrupted), atol=1e-3)


def test_kl_divergence_sums_over_the_answers_positions(model):
    result = sweep(model, pk.Task(EXAMPLES[:3]), STR, pk.KLDivergence())
    encode = tiny.tokenizer().encode
    for example, found in zip(EXAMPLES[:3], result.per_example[:, 1], strict=True):
        tail = encode(f" {example.answer}")[:-1]
        read = slice(len(encode(example.prompt)) - 1, None)
        clean, corrupted = encode(example.prompt) + tail, encode(example.counterfactual) + tail
        restore = reference.writer(reference.recorded(model, clean, [("mlp_out", 1)]), "mlp_out", 1, None, read)
        target, *others = (reference.run(model, *run)[read] for run in ((clean,), (corrupted,), (corrupted, [restore])))
        before, after = (torch.nn.functional.kl_div(q, target, reduction="sum", log_target=True) for q in others)
        assert found == pytest.approx(float(before - after), abs=1e-4)


def test_stolfo_needs_no_epsilon():
    from types import SimpleNamespace

    corrupted = SimpleNamespace(logprob=torch.tensor([-300.0]), foil_logprob=torch.tensor([-200.0]))
    patched = SimpleNamespace(logprob=torch.tensor([-100.0]), foil_logprob=torch.tensor([-200.0]))
    assert float(pk.StolfoRelative()(None, corrupted, patched)) == pytest.approx(np.expm1(200) / 2)
