"""Setting the engine up for a model: its sites, its arithmetic, and which tiers are worth a try."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.jobs.fit import looks_ahead
from patchkit.jobs.request import Request
from patchkit.models.borrowing import rounds_by_batch
from patchkit.models.families import Layout
from patchkit.models.hooks import attention_set_to, find_user_code, shadowed
from patchkit.models.inspection import inspect_model
from patchkit.models.loading import Model
from patchkit.models.sites import Sites
from patchkit.planning.ragged import Ids
from patchkit.runtime.arithmetic import Arithmetic
from patchkit.runtime.attention import takes_any_attention
from patchkit.runtime.audit import logit_error
from patchkit.runtime.device import choose_budget
from patchkit.runtime.engine import PLAIN, STREAM, TIERS, Engine, Tier
from patchkit.runtime.forward import logits_of
from patchkit.runtime.kernels import fused_kernels, product_kernels
from patchkit.runtime.unembedding import wide
from patchkit.tasks.encoding import Encoded

_inspected: WeakKeyDictionary[Model, tuple[object, Sites]] = WeakKeyDictionary()


def first_engine(request: Request, model: Model, examples: Sequence[Encoded], stack: ExitStack) -> Engine:
    user_code = find_user_code(model)
    arithmetic = Arithmetic.of(model)
    is_plain = request.engine == "plain" or rounds_by_batch(model)
    products, fused = ({}, {}) if is_plain else (product_kernels(model), fused_kernels(model))
    with shadowed(products):
        sites = _sites(model, request.layout, examples, user_code)
    # Autocast and TF32 are the model's, and are switched on again around its passes alone.
    stack.enter_context(arithmetic.in_float32().switched_on())
    budget = choose_budget(model, sites, request.max_tokens)
    engine = Engine(model, sites, user_code, arithmetic, budget, products, fused, PLAIN if is_plain else STREAM)
    if user_code:
        prompt = trial_prompts(examples, whole=True)[0]
        if not _agree(engine, last_logits(engine, prompt), last_logits(engine, prompt)):
            raise PatchkitError(
                "The model's output differs from run to run, so a patch's effect cannot be told from chance. Remove "
                f"or seed the random hook; the model has code of yours at {', '.join(user_code[:3])}."
            )
    return engine


def _sites(model: Model, layout: Layout | None, examples: Sequence[Encoded], user_code: list[str]) -> Sites:
    """Inspecting costs a pass, so it is done again only if the model has changed, or may have."""
    if user_code:
        return inspect_model(model, layout, trial_prompts(examples, whole=True))
    settings = repr((vars(model.config), vars(model.config.get_text_config()), layout))
    places = [(weight.device, weight.shape) for weight in model.parameters()]
    # Modules are held weakly, since one may come to refer to the model, which would then never be freed.
    state = settings, places, [ref(module) for module in model.modules()]
    if model not in _inspected or _inspected[model][0] != state:
        sites = inspect_model(model, layout, trial_prompts(examples, whole=False))
        _inspected[model] = state, sites.with_modules(lambda module: cast(nn.Module, ref(module)))
    return _inspected[model][1].with_modules(lambda weak: weak())


def trial_prompts(examples: Sequence[Encoded], *, whole: bool) -> list[Ids]:
    """Short inputs of several lengths, all from the task. A user's hook may count on seeing a whole prompt."""
    by_length = {len(example.tokens): example for example in examples}
    shortest = by_length[min(by_length)]
    prompts = [by_length[length].tokens for length in sorted(by_length)] if whole else [shortest.tokens[:3]]
    answered = shortest.tokens + shortest.answers[0]
    return [*prompts, *(answered[: len(prompts[0]) + extra] for extra in (1, 2))]


def last_logits(engine: Engine, prompt: Ids) -> Float[Tensor, "1 vocabulary"]:
    """As the user would get them."""
    with engine.arithmetic.in_effect():
        return wide(logits_of(engine.model, input_ids=torch.tensor([prompt], device=engine.device))[:, -1])


def _agree(engine: Engine, first: Tensor, second: Tensor, *, margin: int = 1) -> bool:
    return logit_error(first, second)[1] <= margin * engine.arithmetic.tolerance


def use_eager_attention(engine: Engine, examples: Sequence[Encoded], stack: ExitStack) -> None:
    """Only eager attention has a pattern to patch."""
    if engine.model.config.get_text_config()._attn_implementation == "eager":
        return
    prompt = trial_prompts(examples, whole=bool(engine.user_code))[0]
    before = last_logits(engine, prompt)
    stack.enter_context(attention_set_to(engine.model, "eager"))
    if not _agree(engine, last_logits(engine, prompt), before, margin=10):
        raise PatchkitError(
            "Patterns need eager attention, under which this model gives other logits than it did. Upgrade "
            'transformers, or load the model with attn_implementation="eager" if that is the one to study.'
        )


def tiers_to_try(engine: Engine, shortest: int, longest: int) -> list[Tier]:
    """Without those that are known not to fit, where the audit would be too late or could miss it."""
    if engine.tier is PLAIN:
        return [PLAIN]
    config = engine.model.config.get_text_config()
    # Llama 4 scales queries by their place in the call, whatever their position ids, and ALiBi counts places too.
    counts_places = getattr(config, "attn_temperature_tuning", False) or getattr(config, "alibi", False)
    streams = all(map(takes_any_attention, engine.sites.blocks)) and not counts_places
    # Tokens that look ahead see their padding, and a corruption reaches the tokens before it.
    pads = not (looks_ahead(engine.model) or _angles_switch(config, shortest, longest))
    return [tier for tier in TIERS if (streams or not tier.tokens) and (pads or not tier.padding)]


def _angles_switch(config: Any, shortest: int, longest: int) -> bool:
    """LongRoPE takes other angles for a whole pass once any of its sequences is past a length, and Phi-MoE a scale."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [own for own in rope.values() if isinstance(own, dict)]
    switches = [
        own.get("original_max_position_embeddings", 0)
        for own in (rope, *by_layer_type)
        if own.get("rope_type") == "longrope" or "long_mscale" in own
    ]
    return any(shortest <= switch <= longest for switch in switches)  # the filter may run one token more
