"""Choosing the shortcuts that hold on the user's model, by trying them against the plain engine."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.engine.arrays import take
from patchkit.engine.budget import out_of_memory
from patchkit.engine.exact import Exact
from patchkit.engine.inputs import Variant, clean_inputs
from patchkit.engine.patches import differences
from patchkit.engine.plan import Plan
from patchkit.engine.runner import Pass, Runner, embed
from patchkit.engine.runs import Runs
from patchkit.engine.shortcuts import NEEDS, Shortcuts
from patchkit.errors import PatchkitError
from patchkit.models.inspection import Witness
from patchkit.patchers import Grid, Patch
from patchkit.tasks.encoding import Encoded

# The largest error in the logits that counts as rounding, as a share of their spread.
_TOLERANCE = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FULL_PRECISION_TOLERANCE = 3e-4


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE)


def choose_runner(
    plain: Runner, witness: Witness, plan: Plan, examples: Sequence[Encoded], engine: str
) -> tuple[Runner, dict[str, Any]]:
    """The runner to use, and a record of why."""
    limit = tolerance(witness.logits.dtype if witness.logits.dtype in _TOLERANCE else plain.model.dtype)
    batches = engine == "auto" and _agrees(plain, witness, limit, rows=2)
    if not (batches or _agrees(plain, witness, limit)):
        if plan.reads_patterns:
            raise PatchkitError(
                "Patterns need eager attention, under which this model gives other logits than it did. Upgrade "
                'transformers, or load the model with attn_implementation="eager" if that is the one to study. '
                "A hook that is random or that reads input_ids has the same effect."
            )
        raise PatchkitError(
            "The model gives other logits for token ids than for their embeddings, or differs from run to run, so "
            "corrupted embeddings cannot stand for a prompt. Remove any hook that is random or that reads input_ids."
        )
    if engine == "plain":
        return plain, {"engine": "plain", "shortcuts": []}
    probe = _Probe(plain, plan, examples)
    candidates = _candidates(plain, examples)
    ragged = min(len(e.tokens) for e in examples) < max(e.length for e in examples)
    # Under a hook, a token's output may depend on its row, or on how many tokens follow it.
    pads = batches and (not ragged or _agrees(plain, Witness(witness.tokens[:, :-1], witness.logits[:-1]), limit))
    possible = replace(candidates, batch=batches, padding=candidates.padding and pads)
    shortcuts, error = possible, probe.error(possible)
    if not error.share <= limit:
        shortcuts, error = plain.shortcuts, _Error(0.0, 0.0)
        for name in possible.names:
            if name not in shortcuts.names and NEEDS.get(name) in (None, *shortcuts.names):
                tried = probe.error(trial := replace(shortcuts, **{name: True}))
                if tried.share <= limit:
                    shortcuts, error = trial, tried
    record = {
        "engine": "auto",
        "shortcuts": ["kernels"] * bool(plain.kernels) + shortcuts.names,
        "shortcuts_failed": [name for name in candidates.names if name not in shortcuts.names],
        "rounding_error": error.logits,
    }
    return replace(plain, shortcuts=shortcuts), record


def _agrees(runner: Runner, witness: Witness, limit: float, rows: int = 1) -> bool:
    tokens = witness.tokens.repeat(rows, 1)
    try:
        hidden = runner.run(Pass(embed(runner.model, tokens), np.arange(tokens.numel())))
    except Exception as error:
        if rows == 1 or out_of_memory(error):
            raise
        return False
    assert hidden is not None
    return _compare(runner.unembed(hidden), witness.logits.repeat(rows, 1)).share <= 10 * limit


def _candidates(runner: Runner, examples: Sequence[Encoded]) -> Shortcuts:
    """Every shortcut but those that are known not to apply, which a probe could miss."""
    head = runner.model.get_output_embeddings()
    plain_head = type(head) is nn.Linear and type(head.weight) is nn.Parameter and not head.weight.is_meta
    # accelerate's wrapper only moves tensors, but any other could change the logits.
    plain_head &= "forward" not in vars(head) or hasattr(head, "_hf_hook")
    watched = any(m._forward_hooks for m in (head, runner.model))
    return replace(
        Shortcuts(**{field.name: True for field in fields(Shortcuts)}),
        first_block=runner.sites.residual_scale is not None,
        unembedding=plain_head and not watched,
        padding=not _angles_switch(runner.model.config.get_text_config(), examples),
    )


def _angles_switch(config: Any, examples: Sequence[Encoded]) -> bool:
    """LongRoPE takes other angles for a whole pass once any of its sequences is past a length."""
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else 0
    return min(len(e.tokens) for e in examples) <= switch < max(e.length for e in examples)


@dataclass(frozen=True)
class _Error:
    logits: float  # root mean square, in the worst row
    share: float


def _compare(found: Float[Tensor, "row token"], expected: Float[Tensor, "row token"]) -> _Error:
    expected = expected.to(found)
    # Models mask tokens with minus infinity, and a shift of all logits changes no probability.
    gap, expected = (values.where(expected.isfinite(), 0) for values in (found - expected, expected))
    error = gap.std(1)
    return _Error(float(error.max()), float((error / expected.std(1).clamp(min=1e-6)).max()))


class _Probe:
    """A tiny sweep of the user's sites on the longest prompt, and a padded run of the shortest."""

    def __init__(self, reference: Runner, plan: Plan, examples: Sequence[Encoded]) -> None:
        self.reference = reference
        longest = max(examples, key=lambda example: example.length)
        shortest = min(examples, key=lambda example: len(example.tokens))
        # With the answer's lead in the prompt, the corrupted run is a long pass on borrowed keys, and a cell
        # is a pass of one token.
        answer = max(longest.answers + longest.foils, key=len)
        tokens, count = longest.tokens + answer[:-1], longest.length
        self.chunk = [clean_inputs(reference.model, replace(longest, tokens=tokens, answers=(answer[-1:],), foils=()))]
        if len(shortest.tokens) < longest.length:
            short = replace(shortest, answers=(answer[:2],), foils=())  # read twice, if any example is
            self.chunk.append(clean_inputs(reference.model, short))
        # Nearly every token changes, so that no fault can hide in a part that the probe leaves out.
        start = min(1, count - 1)
        corrupted = [*tokens[:start], *(token - 1 if token else 1 for token in reversed(tokens[start:]))]
        self.chunk[0].variants.append(Variant(embed(reference.model, torch.tensor(corrupted)), start))
        # One cell runs through every layer, and one of each site joins it on the way.
        layers: dict[str, list[int]] = {}
        for tap in sorted(plan.taps):
            layers.setdefault(tap.site, []).append(tap.layer)
        cells = [Patch("resid_pre", 0), *(Patch(site, found[len(found) // 2]) for site, found in layers.items())]
        self.plan = Plan(Grid({"cell": range(len(cells))}, cells.__getitem__), reference.sites)
        self.expected = reference.unembed(self._hidden(reference))

    def _hidden(self, runner: Runner) -> Float[Tensor, "read width"]:
        method = Exact(runner, self.plan, "denoise")
        runs = Runs(runner, self.chunk, self.plan, method.taps)
        differs = differences(runs, self.plan) if runner.shortcuts.unchanged else None
        _, ran, hidden = method.patch(runs, np.arange(self.plan.size), differs)
        patched = take(runs.hidden.values, runs.sample_run.repeat(self.plan.size))
        if len(ran):
            patched[ran] = hidden
        rows = [runs.hidden.values[run, : len(runs.examples[e].contexts)] for run, e in enumerate(runs.run_example)]
        return torch.cat([*rows, patched.flatten(0, 1)])

    def error(self, shortcuts: Shortcuts) -> _Error:
        # Any padding is cheap to this budget, so the probe is sure to try some.
        budget = replace(self.reference.budget, pass_cost=2**30)
        runner = replace(self.reference, shortcuts=shortcuts, budget=budget)
        try:
            hidden = self._hidden(runner)
            errors = [_compare(runner.unembed(hidden), self.expected)]
            if shortcuts.unembedding:
                tokens = np.linspace(0, self.expected.shape[1] - 1, 32, dtype=int)
                errors.append(_compare(runner.unembed(hidden, tokens), self.expected[:, tokens]))
        except Exception as error:  # a model may reject a shortcut in any way
            if out_of_memory(error):
                raise
            return _Error(np.inf, np.inf)
        return max(errors, key=lambda error: np.nan_to_num(error.share, nan=np.inf))
