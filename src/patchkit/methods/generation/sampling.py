"""Choosing the next token: the largest of logits / temperature plus Gumbel noise.

Unlike one uniform number on a cumulative sum, that picks another token under rounding only at a near tie.
"""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from patchkit.runtime.device import take, upload
from patchkit.text_score import Decoding

Logits = Float[Tensor, "row vocabulary"]
Tokens = Int[Tensor, " row"]

# SplitMix64 (Steele, Lea and Flood), whose constants are given here as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXING = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def next_tokens(logits: Logits, decoding: Decoding, seeds: Int[np.ndarray, " row"], step: int) -> Tokens:
    if not decoding.is_sampled:
        return logits.max(-1).indices
    distinct, row = np.unique(seeds, return_inverse=True)
    noise = _gumbel(upload(distinct, logits.device), step, logits.shape[1])
    scores = logits.add(take(noise, row), alpha=decoding.temperature)
    if decoding.top_p == 1:
        return scores.max(-1).indices
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / decoding.temperature).softmax(-1)
    return _best_in_nucleus(scores, probabilities, decoding.top_p)


def _gumbel(seeds: Int[Tensor, " seed"], step: int, vocabulary: int) -> Float[Tensor, "seed vocabulary"]:
    """A function of seed, step and token alone. torch's generators would need a call for each seed."""
    counter = torch.arange(step * vocabulary + 1, (step + 1) * vocabulary + 1, device=seeds.device)
    bits = seeds[:, None] + counter * _INCREMENT
    for shift, factor in _MIXING:
        bits = bits.bitwise_xor_(_shifted(bits, shift)).mul_(factor)
    # The tokens that win are those with a small number here, and small numbers keep their precision.
    uniform = _shifted(bits, 11).float().mul_(2.0**-53).clamp_(2.0**-53, 1 - 2.0**-24)
    exponential = uniform.neg_().log1p_().neg_()
    return exponential.log_().neg_()


def _shifted(bits: Int[Tensor, "*any"], count: int) -> Int[Tensor, "*any"]:
    """To the right, as unsigned integers would be."""
    return (bits >> count).bitwise_and_(2 ** (64 - count) - 1)


def _best_in_nucleus(scores: Logits, probabilities: Logits, top_p: float) -> Tokens:
    """Without a sort: a winner is outside if likelier tokens fill the nucleus, and then so is every less likely one."""
    tokens = scores.max(-1).indices
    is_likelier = probabilities > probabilities.gather(1, tokens[:, None])
    outside = (probabilities.where(is_likelier, 0).sum(-1) >= top_p).nonzero()[:, 0]
    if len(outside):
        left = scores[outside].where(is_likelier[outside], -torch.inf)
        tokens[outside] = _best_in_nucleus(left, probabilities[outside], top_p)
    return tokens
