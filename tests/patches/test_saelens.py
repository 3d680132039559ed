"""Autoencoders that keep state between encode and decode, as SAELens's do, against bare hooks."""

import numpy as np
import pytest
import reference
import tiny
import torch
from tiny import EXAMPLES, STR, gap, sweep

import patchkit as pk

WIDTH, HEADS, FEATURES = 32, 4, 6
EXAMPLE = EXAMPLES[0]


class StandIn:
    """It scales each row to length one, forgets the scale once it is undone, and may want an axis of heads."""

    def __init__(self, by_head):
        generator = torch.Generator().manual_seed(0)
        self.weights = torch.randn(2, WIDTH, FEATURES, generator=generator).to(tiny.DEVICE, torch.float64)
        self.hook_z_reshaping_mode = by_head
        self.stored = {}

    def turn_off_forward_pass_hook_z_reshaping(self):
        self.hook_z_reshaping_mode = False

    def encode(self, rows):
        rows = rows.flatten(-2) if self.hook_z_reshaping_mode else rows
        self.stored["scale"] = rows.norm(dim=-1, keepdim=True)
        return (rows / self.stored["scale"] @ self.weights[0]).relu()

    def decode(self, features):
        rows = features @ self.weights[1].T * self.stored.pop("scale")
        return rows.unflatten(-1, (HEADS, -1)) if self.hook_z_reshaping_mode else rows


def from_saelens(kind, normalize, by_head):
    """Installing SAELens downgrades transformers, so it is not among the test extras."""
    sae_lens = pytest.importorskip("sae_lens")
    config = getattr(sae_lens, f"{kind}Config")(
        d_in=WIDTH,
        d_sae=FEATURES,
        dtype="float64",
        device=tiny.DEVICE,
        normalize_activations=normalize,
        reshape_activations="hook_z" if by_head else "none",
        **({"k": 3} if "TopK" in kind else {}),
    )
    sae = getattr(sae_lens, kind)(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in sae.parameters():
            weight.copy_(0.2 * torch.randn(weight.shape, generator=generator))
    return sae


def by_hand(model, sae, site, corruption, feature, share=1.0):
    """The gap with a share of one feature's swap made at the last token."""
    by_head = site == "head"
    shaped = lambda units: torch.stack([unit[-1:] for unit in units], 1) if by_head else units[0][-1:]  # noqa: E731

    def patched_run(base, source, prompt):
        theirs = sae.encode(shaped(reference.recorded(model, source, [(site, 1)])[site, 1]))

        def swap(units):
            current = shaped(units)
            before = sae.decode(sae.encode(current))
            features = sae.encode(current).clone()
            features[:, feature] = theirs[:, feature] if corruption is STR else 0
            change = share * (sae.decode(features) - before)
            for unit, part in zip(units, change[0] if by_head else change, strict=True):
                unit[-1] += part

        return reference.run(model, base, [(site, 1, swap)])

    answer, foil = reference.scored(EXAMPLE, "denoise" if corruption is STR else "noise", patched_run)
    return answer - foil


def check(sae, site, corruption):
    model, task = tiny.shared("gpt2", "eager", torch.float64), pk.Task([EXAMPLE])
    patcher = pk.SingleLayer(site, layers=[1], units=pk.Features(sae.encode, sae.decode))
    exact, estimated = (
        sweep(model, task, corruption, gap, patcher, method=method).per_example[0, 0]
        for method in ("exact", "attribution")
    )
    whole, none, above, below = (
        np.array([by_hand(model, sae, site, corruption, feature, share) for feature in range(FEATURES)])
        for share in (1, 0, 1e-4, -1e-4)
    )
    assert np.abs(whole - none).max() > 1e-3
    for found, patched, rtol in (exact, whole, 0), (estimated, none + (above - below) / 2e-4, 1e-3):
        np.testing.assert_allclose(found, patched if corruption is STR else none - patched, atol=1e-5, rtol=rtol)
    assert sae.hook_z_reshaping_mode == (site == "head")


@pytest.mark.parametrize(("site", "corruption"), [("resid_pre", STR), ("head", pk.ZeroAblation())])
def test_decode_may_use_up_what_encode_stored(site, corruption):
    check(StandIn(by_head=site == "head"), site, corruption)


@pytest.mark.parametrize(("site", "corruption"), [("resid_pre", pk.ZeroAblation()), ("head", STR)])
@pytest.mark.parametrize("normalize", ["none", "expected_average_only_in", "constant_norm_rescale", "layer_norm"])
@pytest.mark.parametrize("kind", ["StandardSAE", "GatedSAE", "TopKSAE", "JumpReLUSAE", "AbsTopKSAE"])
def test_saelens_autoencoders_run_as_they_are(kind, normalize, site, corruption):
    check(from_saelens(kind, normalize, by_head=site == "head"), site, corruption)
