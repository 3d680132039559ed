"""Results with chosen values, for what needs no model."""

from dataclasses import replace
from functools import cache

import numpy as np
import tiny

import patchkit as pk

DIMS = {1: ["layer"], 2: ["layer", "head"], 3: ["layer", "position", "head"]}


@cache
def _real():
    return tiny.sweep(tiny.shared("llama"), tiny.TASK, tiny.STR, pk.Probability())


def result(numerator, denominator=None, *, coords=None, baselines=None, **info):
    numerator = np.array(numerator, dtype=float)
    count, *shape = numerator.shape
    steady = {"clean_probability": 0.6, "corrupted_probability": 0.3, "kept": list(range(count)), "layers": shape[0]}
    return replace(
        _real(),
        numerator=numerator,
        denominator=None if denominator is None else np.broadcast_to(denominator, numerator.shape).astype(float),
        coords=coords or {dim: list(range(size)) for dim, size in zip(DIMS[len(shape)], shape, strict=True)},
        prompts=[f"prompt {index}" for index in range(count)],
        exact=np.ones(shape, dtype=bool),
        baselines={name: np.full(count, values[0]) for name, values in _real().baselines.items()} | (baselines or {}),
        info={**_real().info, **steady, **info},
    )
