"""From a request to a runner that is ready. Everything is checked in the order of its cost."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from patchkit.corruptions import SymmetricTokenReplacement
from patchkit.errors import PatchkitError
from patchkit.jobs.inspected import check_not_held, sites_of
from patchkit.jobs.observers import find_observers
from patchkit.jobs.patch_checks import check_answers_are_reached, check_patches, try_values
from patchkit.jobs.request import Request
from patchkit.jobs.same_call import check_same_patches, check_same_request
from patchkit.models.borrowing import borrowed
from patchkit.models.hooks import attention_set_to, find_user_code, shadowed
from patchkit.models.inspection import input_device
from patchkit.models.loading import Model, Tokenizer, language_model, tokenizer_of
from patchkit.models.quantization import quantizes_activations
from patchkit.models.sharding import shard_count
from patchkit.models.sites import Sites
from patchkit.patchers import Shape
from patchkit.planning.where import Where
from patchkit.runtime.arithmetic import Arithmetic, block_kernels
from patchkit.runtime.attention import takes_any_attention
from patchkit.runtime.audit import Audit, logit_error
from patchkit.runtime.cases import named_positions
from patchkit.runtime.cells import Cells, compile_cells
from patchkit.runtime.corrupting import Corrupter
from patchkit.runtime.device import choose_budget
from patchkit.runtime.distributed import joined
from patchkit.runtime.elsewhere import AlongFrom
from patchkit.runtime.engine import PLAIN, SINGLE, STREAM, TIERS, Engine, Tier
from patchkit.runtime.forward import logits_of
from patchkit.runtime.kernels import fused_kernels, product_kernels
from patchkit.runtime.lockstep import check_alike, from_first, in_lockstep
from patchkit.runtime.patching import Patching, Use
from patchkit.runtime.runner import Ranks, Runner, trial_prompts
from patchkit.runtime.tables import TABLES
from patchkit.runtime.trials import count_units
from patchkit.tasks.encoding import Encoded, EncodedTask
from patchkit.tasks.task import Task
from patchkit.tasks.tokenizing import Encoder
from patchkit.values import Condition, Source

MOST_TOKENS = 32_768
_LEAVE_IT_OUT = (
    "Leave tokenizer= out; or, if the model was trained anew on this tokenizer, set model.name_or_path = ''."
)


@contextmanager
def opened(request: Request, *, new_tokens: int = 0) -> Iterator[Runner]:
    """A runner with no patches but the given ones, for as long as the model is borrowed."""
    model = language_model(request.model)
    check_not_held(model)
    sharing = joined(model) if request.distributed else nullcontext(Ranks())
    with sharing as ranks, borrowed(model), in_lockstep(model), ExitStack() as undo:
        task = request.task
        encoder = Encoder(tokenizer_of(model) if request.tokenizer is None else request.tokenizer)
        encoded = task.encode(encoder)
        check_same_request(request, encoded.examples, new_tokens)
        _check_fit(model, encoded.examples, new_tokens, is_filtered=task.only_correct is True)
        _check_tokenizer(model, encoder.tokenizer, encoded.examples)

        corrupter = Corrupter(
            model,
            encoded.examples,
            request.corruptions,
            draws=int(request.draws or (10 if len(encoded.examples) < 20 else 1)),
            seed=request.seed,
            skips_unaligned=task.skip_unaligned,
        )
        dropped = encoded.invalid | corrupter.screen()
        examples = _left(encoded, dropped)

        engine = _engine(request, model, examples, undo)
        shape = Shape(
            engine.sites, frozenset(len(example.tokens) for example in examples), partial(count_units, engine)
        )
        if request.given:
            given = compile_cells([("given=", request.given)], shape, [Condition()], is_scored=True)
            engine = replace(engine, given=given)

        @cache
        def prompts_of(over: Task | None) -> Sequence[Encoded]:
            prompts = encoded.examples if over is None else over.encode(encoder).examples
            _check_fit(model, prompts, 0)
            return prompts

        patching = Patching(
            examples=examples,
            conditions=request.conditions,
            prompts_of=prompts_of,
            reads_counterfactuals=corrupter.counterfactuals_read > 0,
            only_replaces_tokens=all(type(part) is SymmetricTokenReplacement for part in request.corruptions.values()),
            is_scored=bool(request.metrics) and request.decoding is None,
            new_tokens=new_tokens,
            given=engine.given,
        )
        yield Runner(
            engine=engine,
            audit=Audit(engine),
            tiers=TIERS,
            task=task,
            encoder=encoder,
            encoded=encoded,
            dropped=dropped,
            shape=shape,
            corrupter=corrupter,
            patching=patching,
            open_other=cache(partial(_open_other, request, encoder.tokenizer, patching.new_tokens, undo)),
            ranks=ranks,
            undo=undo,
            shows_progress=request.progress,
        )


def with_patches(runner: Runner, cells: Sequence[Cells], sites: Sites | None = None) -> Runner:
    """Checked, with the tables that they write from, and on the tiers that are worth a try."""
    if cells:
        runner = without_shifted_spans(runner, cells[0].wheres)
    engine = replace(runner.engine, sites=sites or runner.engine.sites)
    patching = replace(runner.patching, cells=cells)
    runner = replace(runner, engine=engine, patching=patching)
    check_patches(patching)

    stored: dict[Source, list[Use]] = {}
    for use in patching.uses:
        if type(use.source) in TABLES:
            stored.setdefault(use.source, []).append(use)
    tables = {source: TABLES[type(source)](source, uses, runner) for source, uses in stored.items()}
    fingerprints = try_values(runner)
    check_same_patches(patching, fingerprints)
    check_answers_are_reached(patching)
    if any(tap.site == "pattern" for use in patching.uses for tap in use.taps):
        use_eager_attention(runner)
    runner = replace(runner, tables=[*tables.values()], fingerprints=fingerprints)
    return replace(runner, tiers=_tiers_to_try(runner)).with_engine(replace(engine, tables=tables))


def _open_other(
    request: Request,
    tokenizer: Tokenizer,
    new_tokens: int,
    undo: ExitStack,
    model: Model | None,
    task: Task | None,
    reads_along: bool,
) -> Runner:
    """For a `From`. Another model reads another task in its own tokens, and this task in the same."""
    own = language_model(request.model)
    other = own if model is None else language_model(model)
    if other is own and model is not None and model is not request.model:
        raise PatchkitError(
            "it is the patched model itself under another wrapper. PEFT adds adapters in place, so the base has them "
            "too. Load the base model a second time."
        )
    if shard_count(other) > shard_count(own):
        raise PatchkitError("its model is sharded by tensor parallelism, and the patched one is not. Load both alike.")
    if other is not own and task is None:
        advice = "Give From this task as task=, for that model to read it in its own tokens."
        _check_tokenizer(other, tokenizer, request.task.encode(Encoder(tokenizer)).examples, advice)
    elif other is not own:
        with suppress(PatchkitError) if request.tokenizer else nullcontext():  # the given one then serves both
            tokenizer = tokenizer_of(other)
    theirs = Request(
        other,
        request.task if task is None else task,
        {"None": None},
        tokenizer=tokenizer,
        layout=request.layout if type(other) is type(own) else None,
        engine=request.engine,
        max_tokens=request.max_tokens,
        progress=False,
    )
    runner = undo.enter_context(opened(theirs))
    if reads_along:
        _check_fit(other, runner.patching.examples, new_tokens)
        runner = replace(runner, patching=replace(runner.patching, new_tokens=new_tokens))
    return with_patches(runner, [])


def without_shifted_spans(runner: Runner, wheres: Sequence[Where]) -> Runner:
    """Under `skip_unaligned`, drops the examples in which a span's positions hold other words in the counterfactual."""
    if not (runner.patching.reads_counterfactuals and runner.task.skip_unaligned):
        return runner
    dropped = dict(runner.dropped)
    for example in (example for example in runner.patching.examples if example.shifted):
        named = (at for where in wheres for at in named_positions(example, where))
        if any(example.splits_shift(at) for at in named if isinstance(at, str) and at not in ("last", "all")):
            dropped[example.index] = "shifted words"
    return replace(runner, dropped=dropped, patching=replace(runner.patching, examples=_left(runner.encoded, dropped)))


def use_eager_attention(runner: Runner) -> None:
    """Only eager attention has a pattern to patch."""
    engine = runner.engine
    if engine.model.config.get_text_config()._attn_implementation == "eager":
        return
    before = engine.last_logits(runner.trial_prompt)
    runner.undo.enter_context(attention_set_to(engine.model, "eager"))
    if not _agree(engine, engine.last_logits(runner.trial_prompt), before, margin=10):
        raise PatchkitError(
            "Patterns need eager attention, under which this model gives other logits than it did. Upgrade "
            'transformers, or load the model with attn_implementation="eager" if that is the one to study.'
        )


def _left(encoded: EncodedTask, dropped: dict[int, str]) -> list[Encoded]:
    examples = [example for example in encoded.examples if example.index not in dropped]
    if not examples:
        raise PatchkitError(
            f"No example is left: none of the {len(encoded.examples)} has a counterfactual whose tokens line up with "
            "its own. Look at task.show(model) and choose others, leave skip_unaligned out, or use GaussianNoise."
        )
    return examples


def _engine(request: Request, model: Model, examples: Sequence[Encoded], undo: ExitStack) -> Engine:
    """With every shortcut that the request allows."""
    hooked_modules = find_user_code(model)
    arithmetic = Arithmetic.of(model)
    check_alike("the model's hooks or arithmetic", (hooked_modules, arithmetic))
    fastest = SINGLE if quantizes_activations(model) else STREAM
    tier = PLAIN if request.engine == "plain" else fastest
    products = product_kernels(model) if tier is STREAM else {}
    prompts = trial_prompts(examples, whole=bool(hooked_modules))
    user_code = hooked_modules
    if hooked_modules:
        ids = torch.tensor([prompts[0]], device=input_device(model))
        observers = find_observers(model, lambda: logits_of(model, input_ids=ids))
        user_code = find_user_code(model, observers)
        check_alike("what the model's hooks do", user_code)
    with shadowed(products):
        sites = sites_of(model, request.layout, prompts, is_hooked=bool(user_code))
    check_alike("the sites that they find in the model", [*sites.places])
    # Autocast and TF32 are the model's, and are switched on again around its passes alone.
    undo.enter_context(arithmetic.in_float32().switched_on())
    engine = Engine(
        model=model,
        sites=sites,
        hooked_modules=hooked_modules,
        user_code=user_code,
        arithmetic=arithmetic,
        budget=from_first(choose_budget(model, sites, request.max_tokens)),
        product_kernels=products,
        fused_kernels=fused_kernels(model) | block_kernels(model) if tier is STREAM else {},
        tier=tier,
    )
    if user_code and not _agree(engine, engine.last_logits(prompts[0]), engine.last_logits(prompts[0])):
        raise PatchkitError(
            "The model's output differs from run to run, so a patch's effect cannot be told from chance. Remove "
            f"or seed the random hook; the model has code of yours at {', '.join(user_code[:3])}."
        )
    return engine


def _agree(engine: Engine, first: Tensor, second: Tensor, *, margin: int = 1) -> bool:
    return logit_error(first, second)[1] <= margin * engine.arithmetic.tolerance


def _tiers_to_try(runner: Runner) -> list[Tier]:
    """Without those that are known not to fit, where the audit would be too late or could miss it."""
    engine = runner.engine
    if engine.tier is PLAIN:
        return [PLAIN]
    if engine.tier is SINGLE:
        return [SINGLE, PLAIN]
    config = engine.model.config.get_text_config()
    # Llama 4 scales queries by their place in the call, whatever their position ids, and ALiBi counts places too.
    counts_places = getattr(config, "attn_temperature_tuning", False) or getattr(config, "alibi", False)
    streams = all(map(takes_any_attention, engine.sites.blocks)) and not counts_places
    if runner.patching.new_tokens:  # a model that reads along needs a cache too, which its hooks might not bear
        others = [table.other for table in runner.tables if isinstance(table, AlongFrom)]
        streams &= all(STREAM in other.tiers and not other.engine.user_code for other in others)
    # Tokens that look ahead see their padding, and a corruption reaches the tokens before it.
    pads = not (_looks_ahead(engine.model) or _angles_switch(config, runner.patching))
    return [tier for tier in TIERS if (streams or not tier.tokens) and (pads or not tier.padding)]


def _angles_switch(config: object, patching: Patching) -> bool:
    """LongRoPE takes other angles for a whole pass once any of its sequences is past a length, and Phi-MoE a scale."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [own for own in rope.values() if isinstance(own, dict)]
    switches = [
        own.get("original_max_position_embeddings", 0)
        for own in (rope, *by_layer_type)
        if own.get("rope_type") == "longrope" or "long_mscale" in own
    ]
    examples = patching.examples
    lengths = [len(own) for example in examples for own in (example.tokens, example.counterfactual) if own]
    lengths += [len(example.tokens) for prompts in patching.ablation_prompts.values() for example in prompts]
    # The whole answer counts, since the filter may run one token more.
    following = max(example.scored_tokens for example in examples)
    return any(min(lengths) <= switch <= max(lengths) + following + patching.new_tokens for switch in switches)


def _looks_ahead(model: Model) -> bool:
    """Whether tokens attend to later ones."""
    return getattr(model.config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")


def _check_fit(model: Model, examples: Sequence[Encoded], new_tokens: int, *, is_filtered: bool = False) -> None:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or MOST_TOKENS
    limit = f"the model's context length of {context}" if context < MOST_TOKENS else f"the limit of {MOST_TOKENS}"
    looks_ahead = _looks_ahead(model)
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", np.inf)
    for example in examples:
        prompts = example.tokens, example.counterfactual or example.tokens
        options = example.answers + example.foils
        scored = example.scored_tokens if is_filtered else example.scored_tokens - 1  # the filter reads a token more
        length = max(map(len, prompts)) + max(scored, new_tokens)
        if length > min(context, MOST_TOKENS):
            raise PatchkitError(f"{example.name} runs to {length} tokens, past {limit}. Shorten the prompt.")
        if looks_ahead and length > len(example.tokens):
            raise PatchkitError(
                f"{example.name} runs on past its prompt, and this model attends to later tokens, so it would see "
                "the answer that it is to predict. Use answers and foils of one token, without only_correct=True."
            )
        largest = max(map(max, prompts + options))
        if largest >= vocabulary:
            raise PatchkitError(
                f"{example.name} has the token id {largest}, but the model has {vocabulary} embeddings. "
                "Pass the tokenizer that belongs to the model."
            )


def _check_tokenizer(model: Model, given: Tokenizer, examples: Sequence[Encoded], advice: str = _LEAVE_IT_OUT) -> None:
    """Another model's tokenizer gives valid ids that mean other words. So may one of the same name."""
    try:
        own = tokenizer_of(model)
    except PatchkitError:
        return  # which is why the user gave one
    if own is given or not own.is_fast:
        return
    added = {*own.added_tokens_decoder, *given.added_tokens_decoder}
    for token in sorted({token for example in examples for token in example.tokens} - added):
        ours = own.backend_tokenizer.id_to_token(token)
        theirs = given.backend_tokenizer.id_to_token(token)
        if ours not in (None, theirs):
            raise PatchkitError(
                f"The token id {token} is {theirs!r} to this tokenizer, but {ours!r} to that of "
                f"{model.name_or_path!r}. {advice}"
            )
