"""A tiny model whose answer is read from one known direction of its last token, with tasks for it."""

from functools import cache, partial

import numpy as np
import tiny
import torch

import patchkit as pk

USED, UNUSED = torch.linalg.qr(torch.randn(32, 2, generator=torch.Generator().manual_seed(1))).Q.T
LOGITS = pk.LogitDifference(normalize=None)
LAST = pk.SingleLayer("resid_pre", layers=[1])
_YES, _NO, _FIRST_WORD = 10, 11, 20

find = partial(pk.find_directions, tokenizer=tiny.tokenizer(), progress=False)
check = partial(pk.check_directions, tokenizer=tiny.tokenizer(), progress=False)


@cache
def model():
    """Its blocks add nothing. A word's lowest bit sets its sign along USED, and the next that along UNUSED."""
    built = tiny.build("llama").cpu().requires_grad_(False)
    for block in built.model.layers:
        for weight in *block.self_attn.o_proj.parameters(), *block.mlp.down_proj.parameters():
            weight.zero_()
    embeddings = built.model.embed_tokens.weight
    word = torch.arange(len(embeddings))[:, None]
    planted = torch.stack([USED, UNUSED])
    embeddings -= embeddings @ planted.T @ planted
    embeddings /= embeddings.norm(dim=1, keepdim=True)
    embeddings += (2 * (word % 2) - 1) * USED + (2 * (word // 2 % 2) - 1) * UNUSED
    built.model.norm.weight.fill_(1)
    built.lm_head.weight.zero_()
    built.lm_head.weight[[_YES, _NO]] = torch.stack([2 * USED, -2 * USED])
    return built.to(tiny.DEVICE)


def task(flipped="used", *, held_out=False, count=96):
    """The counterfactual is another word, with one bit flipped. The answer follows that bit, used or not."""
    bit = {"used": 1, "unused": 2}[flipped]
    words = np.arange(count) + _FIRST_WORD + 200 * held_out
    others = (np.roll(words, 4) ^ bit).tolist()
    return pk.Task(
        pk.Example(
            pk.Tokens([5 + held_out, word]),
            pk.Tokens([_YES if word & bit else _NO]),
            counterfactual=pk.Tokens([5 + held_out, other]),
            foil=pk.Tokens([_NO if word & bit else _YES]),
            meta={"used": "odd" if word & 1 else "even", "unused": bool(word & 2)},
        )
        for word, other in zip(words.tolist(), others, strict=True)
    )
