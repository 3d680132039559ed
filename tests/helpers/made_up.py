"""Results with chosen values, for what needs no model."""

from dataclasses import replace
from functools import cache

import numpy as np
import tiny

import patchkit as pk
from patchkit.metrics import traits_info
from patchkit.naming import describe

DIMS = {1: ["layer"], 2: ["layer", "head"], 3: ["layer", "position", "head"]}


@cache
def _real():
    return tiny.sweep(tiny.shared("llama"), tiny.TASK, tiny.STR, pk.Probability())


def result(numerator, denominator=None, *, coords=None, baselines=None, prompts=None, metric=None, meta=None, **info):
    numerator = np.array(numerator, dtype=float)
    count, *shape = numerator.shape
    steady = {"clean_probability": 0.6, "corrupted_probability": 0.3, "clean_logit_diff": 2, "corrupted_logit_diff": -1}
    prompts = prompts or [f"prompt {index}" for index in range(count)]
    count = len(prompts)  # more than the rows, in a pooled result
    counts = {"kept": list(range(count)), "examples_kept": count, "examples_drawn": count}
    info = {**_real().info, **steady, "correct": 1, **counts, "layers": shape[0], **info}
    if metric is not None:
        info |= {"metric": describe(metric), **traits_info(metric)}
    return replace(
        _real(),
        numerator=numerator,
        denominator=None if denominator is None else np.broadcast_to(denominator, numerator.shape).astype(float),
        coords=coords or {dim: list(range(size)) for dim, size in zip(DIMS[len(shape)], shape, strict=True)},
        prompts=prompts,
        meta=meta or {},
        exact=np.ones(shape, dtype=bool),
        baselines={name: np.full(count, info[name]) for name in _real().baselines} | (baselines or {}),
        info={name: value for name, value in info.items() if name != "correct"},
    )


def unit_noise(count, columns, seed=0):
    """Uncorrelated columns, each with a mean of exactly 0 and a standard error of exactly 1."""
    values = np.random.default_rng(seed).normal(size=(count, columns))
    orthonormal, _ = np.linalg.qr(values - values.mean(0))
    return orthonormal * np.sqrt(count * (count - 1))


def said(shown):
    return " ".join(repr(shown).split())
