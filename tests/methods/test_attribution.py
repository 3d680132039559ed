"""Attribution against exact patching."""

import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import EXAMPLES, GN, LD, STR, TASK, compare, sweep

import patchkit as pk

RAW = pk.LogitDifference(None)


def both(*arguments, **options):
    return [sweep(*arguments, method=method, **options) for method in ("attribution", "exact")]


@pytest.mark.parametrize("site", tiny.DENSE_SITES)
@pytest.mark.parametrize(("family", "direction"), [("gpt2", "noise"), ("llama", "denoise")])
def test_the_estimate_converges_as_the_corruption_shrinks(family, site, direction):
    model, patcher = tiny.shared(family, None, torch.float64), pk.SingleLayer(site, ["all", "key", "last"])
    # Llama's norms round to float32, which sets a floor under its error.
    sizes, bound = ((1e-3, 1e-5), 1e-3) if family == "gpt2" else ((3e-2, 1e-3), 2e-2)
    errors = []
    for std in sizes:
        estimate, exact = both(model, TASK, pk.GaussianNoise(std=std), RAW, patcher, direction=direction, draws=2)
        errors.append(np.linalg.norm(estimate.per_example - exact.per_example) / np.linalg.norm(exact.per_example))
    assert errors[1] < bound
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize("family", [*tiny.CONFIGS, "lfm2"])
@pytest.mark.parametrize("site", ["mlp_out", "k"])
def test_every_family_under_both_engines(family, site):
    arguments = tiny.shared(family, "eager"), TASK, pk.GaussianNoise(std=0.003), RAW, pk.SingleLayer(site, "all")
    estimate, exact = both(*arguments, draws=1)
    plain = sweep(*arguments, draws=1, method="attribution", engine="plain")
    np.testing.assert_allclose(estimate.per_example, plain.per_example, atol=1e-4)
    assert np.median(np.abs(estimate.per_example - exact.per_example)) < 0.05 * np.abs(exact.per_example).mean()


@pytest.mark.parametrize("site", ["q", "k"])
def test_the_softmax_is_recomputed(site):
    """The estimate is the first-order effect of the heads' exact change, however large the patch."""
    model, example = tiny.shared("gpt2", None, torch.float64), EXAMPLES[0]
    found = sweep(model, pk.Task([example]), STR, RAW, pk.SingleLayer(site, "all"), method="attribution").effect[1, 2]

    def nudged(base, source, prompt):
        patch = reference.writer(reference.recorded(model, source, [(site, 1)]), site, 1, 2)
        before, after = (reference.recorded(model, base, [("head", 1)], p)["head", 1][2] for p in ([], [patch]))
        return reference.run(model, base, [("head", 1, lambda units: units[2].add_(1e-6 * (after - before)))])

    slope = np.subtract(*reference.scored(example, "denoise", nudged)) - np.subtract(
        *reference.patch(model, example, [])
    )
    assert found == pytest.approx(slope / 1e-6, rel=1e-3)


def test_metrics_share_a_run_and_keep_their_scale():
    def odd_ratio(clean, corrupted, patched):
        return pk.Ratio(patched.logprob - corrupted.logprob, 1 + 50 * (patched.foil_logprob - corrupted.foil_logprob))

    metrics = [LD, pk.Probability(), pk.StolfoRelative(), pk.KLDivergence(), odd_ratio]
    arguments = tiny.shared("gpt2", None, torch.float64), pk.Task(EXAMPLES[:3]), [pk.GaussianNoise(std=1e-4)], metrics
    estimate, exact = (compare(*arguments, method=method) for method in ("attribution", "exact"))
    for key in exact:
        if key[1] != "KLDivergence":  # which is of second order in a small corruption
            scale = np.abs(exact[key].per_example).max()
            np.testing.assert_allclose(estimate[key].per_example, exact[key].per_example, atol=0.02 * scale)
    np.testing.assert_allclose(estimate[exact.labels[-1]].denominator, exact[exact.labels[-1]].denominator, atol=1e-4)


def test_a_tiny_probability_survives_float16():
    arguments = pk.Task(EXAMPLES[1:2]), STR, pk.Probability()
    half, full = (
        sweep(tiny.build("gpt2", dtype=d), *arguments, method="attribution") for d in (torch.float16, torch.float32)
    )
    assert np.abs(full.effect).max() < 1e-7
    np.testing.assert_allclose(half.effect, full.effect, atol=0.05 * np.abs(full.effect).max())


@pytest.mark.parametrize(
    "metric",
    [
        lambda clean, corrupted, patched: (patched.logit_diff > 0).float(),
        lambda clean, corrupted, patched: (100 * patched.logit_diff).round(),
        lambda clean, corrupted, patched: patched.logprob.cpu().numpy(),
    ],
)
def test_a_metric_without_a_gradient_is_refused(model, metric):
    with pytest.raises(pk.PatchkitError, match=r"<lambda> has no gradient"):
        sweep(model, TASK, STR, metric, method="attribution")


def test_a_divergence_is_flat_at_the_clean_run(model):
    with pytest.raises(pk.PatchkitError, match="KLDivergence has no gradient at the clean run"):
        sweep(model, pk.Task(EXAMPLES[:3]), STR, pk.KLDivergence(), method="attribution", direction="noise")


def test_cells_whose_members_interact_are_refused(model):
    with pytest.raises(pk.PatchkitError, match="layer 0 spans layers"):
        sweep(model, TASK, STR, LD, pk.SlidingWindow(3), method="attribution")
    grid = pk.Grid({"layer": [1]}, lambda layer: [pk.Patch("attn_out", layer), pk.Patch("mlp_out", layer)])
    with pytest.raises(pk.PatchkitError, match="spans sites"):
        sweep(model, TASK, STR, LD, grid, method="attribution")


def test_overlapping_positions_count_once(model):
    cells = {
        "both": [pk.Patch("head", 1, at=at, unit=0) for at in ("all", "last")],
        "one": [pk.Patch("head", 1, at="all", unit=0)],
    }
    both_, one = sweep(model, TASK, STR, LD, pk.Grid({"cell": list(cells)}, cells.get), method="attribution").effect
    assert both_ == pytest.approx(one)


def test_weights_get_no_gradient(model):
    seen = []
    for weight in model.parameters():
        weight.register_hook(seen.append)
    sweep(model, TASK, GN, LD, method="attribution")
    assert not seen
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_verify_patches_the_largest_and_a_sample(model, tmp_path):
    arguments = model, TASK, STR, RAW, pk.SingleLayer("neuron", "all")
    estimate, exact = both(*arguments)
    checked = sweep(*arguments, method="attribution", verify=5)
    assert (checked.exact.sum(), estimate.exact.sum(), exact.exact.sum()) == (10, 0, 72)
    assert all(checked.exact[place] for place in estimate.top(5))
    np.testing.assert_allclose(checked.effect, np.where(checked.exact, exact.effect, estimate.effect), atol=1e-5)
    np.testing.assert_array_equal(checked.estimate, estimate.effect)
    error = np.abs(exact.effect - estimate.effect)[checked.exact].max()
    assert checked.info["verification"]["largest_error"] == pytest.approx(error, abs=1e-5)
    checked.save(tmp_path / "result")
    for result in (checked, pk.Result.load(tmp_path / "result")):
        assert "62 of 72 cells are attribution estimates" in repr(result)
        assert len(result.top(72).estimated) == 62
        assert result.to_pandas()["exact"].sum() == result.to_xarray().exact.sum() == 10


def test_verify_reports_what_attribution_missed(model):
    def misleading(clean, corrupted, patched):
        """Its slope follows the change, but its value is largest where the change is smallest."""
        change = patched.logit_diff - corrupted.logit_diff
        return 1e-6 * change + ((change != 0) / (1 + 10 * change.abs())).detach()

    result = sweep(model, TASK, STR, misleading, pk.SingleLayer("neuron", "all"), method="attribution", verify=20)
    assert result.info["verification"]["missed"]
    assert "Attribution missed" in " ".join(repr(result).split())


def test_attribution_finds_the_ioi_heads(gpt2):
    arguments = gpt2, pk.tasks.ioi(16), STR, LD, pk.SingleLayer("head", "all")
    exact, estimate = (pk.patch_sweep(*arguments, method=method) for method in ("exact", "attribution"))
    assert len(set(exact.top(10)) & set(estimate.top(20))) >= 9
    assert set(exact.detected(sd=2)) >= {(5, 5), (7, 9), (8, 6), (8, 10), (10, 7), (11, 10)}


@pytest.mark.parametrize("method", ["attribution", "integrated"])
@pytest.mark.parametrize(
    ("site", "layer"), [("resid_post", 2), ("resid_pre", 2), ("resid_post", 1), ("attn_out", 2), ("mlp_out", 2)]
)
def test_estimates_under_a_given_patch_that_blocks_gradients(site, layer, method):
    """A stream that is given at every token leaves nothing for the heads before it to change."""
    model = tiny.shared("llama", "eager", torch.float64)
    given = [pk.Patch(site, layer, at="all", value=torch.linspace(-1, 2, 32))]
    arguments = model, pk.Task(EXAMPLES[:2]), pk.GaussianNoise(std=1e-4), RAW
    exact, estimate = (
        sweep(*arguments, pk.SingleLayer("head", layers=[0, 1]), given=given, method=own, draws=1).per_example
        for own in ("exact", method)
    )
    assert (np.abs(exact).max() < 1e-6) == site.startswith("resid")
    np.testing.assert_allclose(estimate, exact, atol=1e-6, rtol=0.01)
