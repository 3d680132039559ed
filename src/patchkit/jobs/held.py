"""Holding patches in the user's own calls of a model, such as `generate` or a training step."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.jobs.inspected import HELD, sites_of
from patchkit.jobs.same_call import VALUES, check_same_cells
from patchkit.models.borrowing import borrowed
from patchkit.models.families import Layout
from patchkit.models.hooks import find_user_code, hooked, with_first
from patchkit.models.loading import Model, language_model
from patchkit.models.sites import Activation, Place, Sites
from patchkit.naming import describe_value
from patchkit.patchers import Patch, Shape
from patchkit.planning.where import Onward
from patchkit.runtime.arithmetic import Arithmetic
from patchkit.runtime.cells import NONE, WHOLE, Cells, compile_cells
from patchkit.runtime.device import choose_budget, wide
from patchkit.runtime.engine import PLAIN, Engine
from patchkit.runtime.lockstep import check_alike, in_lockstep
from patchkit.runtime.trials import count_units, try_combination
from patchkit.sites import Tap
from patchkit.values import Call, Combination, Condition, Nothing, Steering, Swap, UsersTensor
from patchkit.vectors import of_layer, vectors_at

Change = Callable[[Activation], Activation]
_Named = dict[str, Tensor]

_ANY_PROMPTS = [tuple(range(4, 4 + length)) for length in (3, 4, 5)]  # to find the sites with
_CHECKPOINT = "_gradient_checkpointing_func"  # through which a module of transformers calls what it will recompute


@contextmanager
def patched(model: Model, patches: Iterable[Patch] | Patch, *, layout: Layout | None = None) -> Iterator[None]:
    """Hold patches in your own calls of the model, such as `generate` or a training step.

    Gradients flow through them, to the model and to a tensor that requires them. The model is otherwise left as it is.

    Args:
        model: A transformers or PEFT model.
        patches: Each with `at="all"`, and a value that needs no other run: `Steer`, the `removed` of `Directions`,
            `ZeroAblation()`, one vector, or a function. Those of one place are made in their order.
        layout: Where the sites are, if they are not found.
    """
    model = language_model(model)
    patches = list(patches) if isinstance(patches, Iterable) else [patches]
    with ExitStack() as stack:
        if model not in HELD:
            with borrowed(model):
                HELD[model] = sites_of(model, layout, _ANY_PROMPTS, is_hooked=bool(find_user_code(model)))
            stack.callback(HELD.pop, model)
        with in_lockstep(model):
            hooks = _Hooks(HELD[model], _changes(model, HELD[model], patches) if patches else {})
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would not see the hooks
        for module in model.modules():
            if _CHECKPOINT in vars(module):
                stack.enter_context(_checkpointed_with(hooks, module))
        stack.enter_context(hooks.in_place())
        yield


def _changes(model: Model, sites: Sites, patches: Sequence[Patch]) -> dict[Tap, list[Change]]:
    engine = Engine(
        model=model,
        sites=sites,
        hooked_modules=[],
        user_code=[],
        arithmetic=Arithmetic.of(model),
        budget=choose_budget(model, sites, None),
        product_kernels={},
        fused_kernels={},
        tier=PLAIN,
    )
    shape = Shape(sites, frozenset(), partial(count_units, engine))
    cells = compile_cells([("patches", patches)], shape, [Condition()], is_scored=False)
    check_same_cells(cells)
    changes: dict[Tap, list[Change]] = {}
    for member, tap in enumerate(cells.tap):
        _check(cells, member)
        changes.setdefault(cells.taps[tap], []).append(_change(engine, cells, member))
    return changes


def _check(cells: Cells, member: int) -> None:
    site, layer = cells.taps[cells.tap[member]]
    where = cells.wheres[cells.where[member]]
    value = cells.values[cells.value[member]]
    refusal = f"patched cannot take the patch of {site} in layer {layer}"
    if site == "pattern" or cells.keys[member] != NONE:
        raise PatchkitError(f'{refusal}: a pattern\'s columns depend on padding. Patch "head", "q" or "k".')
    if not isinstance(value.sources[0], Nothing | UsersTensor) or value.is_component:
        raise PatchkitError(
            f"{refusal}: its value {describe_value(value)} needs another run. Give it Steer, Directions.removed, "
            "ZeroAblation(), a function, or a vector, which activations can read for you."
        )
    if site == "router" and not isinstance(value.combination, Call):
        raise PatchkitError(f'{refusal}: a choice of experts takes only a function of the weights. Patch "expert".')
    if "all" not in where.named or where.onward is not Onward.GOES:
        raise PatchkitError(
            f'{refusal} at {where}: in your own calls it cannot tell one token from another. Write at="all", with '
            "one vector for all positions and without onward=False; or use predict, which takes any positions."
        )


def _change(engine: Engine, cells: Cells, member: int) -> Change:
    tap = cells.taps[cells.tap[member]]
    value = cells.values[cells.value[member]]
    (source,) = value.sources
    unit = None if cells.unit[member] == WHOLE else int(cells.unit[member])
    combination = value.combination
    if isinstance(combination, Steering):
        combination = replace(combination, strengths=[cells.strengths[cells.strength[member]]])
    elif isinstance(combination, Call | Swap):
        with torch.no_grad():
            written = try_combination(engine, combination, tap, by_unit=unit is not None, has_other=False)
        check_alike(VALUES, tap, [written])
    if not isinstance(source, UsersTensor):
        return partial(_combined, combination, unit, None)

    rows, labels = vectors_at(source.array, tap, engine.sites, examples=1, by_unit=unit is not None)
    check_alike(VALUES, tap, [rows])
    if labels.examples or labels.positions:
        axis = "example" if labels.examples else "position"
        raise PatchkitError(
            f"patched takes one vector for all tokens, and {describe_value(value)} has one for each {axis}. Use "
            f'.mean("{axis}") or .sel({axis}=...).'
        )
    # A tensor is read anew in each call, since an optimizer may have changed it.
    own = of_layer(source.array, tap, engine.sites)
    return partial(_combined, combination, unit, own if isinstance(own, Tensor) else wide(rows.to(engine.device)))


def _combined(combination: Combination, unit: int | None, vector: Tensor | None, activation: Activation) -> Activation:
    current = activation if unit is None else activation[:, unit]
    other = None
    if vector is not None:
        other = wide(vector.to(activation.device)).reshape(1, -1, activation.shape[-1]).expand(activation.shape)
        other = other if unit is None else other[:, unit]
    new = combination(current, other, None)
    new = new.to(activation.dtype, copy=new is other)  # the model may go on in place
    return new if unit is None else activation.select_scatter(new, 1, unit)


class _Hooks:
    """Gradient checkpointing runs a block again in the backward pass. That is patched just if the first run was."""

    def __init__(self, sites: Sites, changes: Mapping[Tap, Sequence[Change]]) -> None:
        self._sites = sites
        self._changes = changes
        self._are_in_place = False
        self._thread = threading.local()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._are_in_place:
                stack.callback(setattr, self, "_are_in_place", False)
                self._are_in_place = True
                for tap in self._changes:
                    stack.enter_context(_hooked(self._sites.places[tap], tap.site, partial(self._change, tap)))
                    _before_recorders(self._sites.places[tap].module)
            yield

    def call(self, function: Callable[..., object], *args: object, **kwargs: object) -> object:
        """A checkpointed function that first ran under the patches. They may have been taken off since."""
        before = getattr(self._thread, "is_ours", False)
        try:
            self._thread.is_ours = True
            with self.in_place():
                return function(*args, **kwargs)
        finally:
            self._thread.is_ours = before

    def _change(self, tap: Tap, activation: Activation) -> Activation:
        is_watched = isinstance(vars(self._sites.blocks[tap.layer]).get(_CHECKPOINT), _Checkpoint)
        is_backward = torch._C._current_graph_task_id() != -1
        if is_watched and is_backward and not getattr(self._thread, "is_ours", False):
            return activation  # of a call from before the patches
        for change in self._changes[tap]:
            activation = change(activation)
        return activation


@dataclass(frozen=True)
class _Checkpoint:
    original: Callable[..., object]
    hooks: _Hooks

    def __call__(self, function: Callable[..., object], *args: object, **kwargs: object) -> object:
        return self.original(partial(self.hooks.call, function), *args, **kwargs)


@contextmanager
def _checkpointed_with(hooks: _Hooks, module: nn.Module) -> Iterator[None]:
    own = vars(module)
    checkpoint = own[_CHECKPOINT] = _Checkpoint(own[_CHECKPOINT], hooks)
    try:
        yield
    finally:
        if own[_CHECKPOINT] is checkpoint:  # a trainer may have set another
            own[_CHECKPOINT] = checkpoint.original


def _before_recorders(module: nn.Module) -> None:
    """transformers leaves hooks that collect `hidden_states`. They must see the patch, whenever they were put there."""
    hooks = module._forward_hooks
    keys = [*hooks]
    libraries = [str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks.values()]
    first = libraries.index("transformers") if "transformers" in libraries else len(keys)
    for key, library in zip(keys[first:], libraries[first:], strict=True):
        if library != "patchkit":
            hooks.move_to_end(key)  # type: ignore[attr-defined]


def _hooked(place: Place, site: str, change: Change) -> AbstractContextManager[object]:
    """A sweep reaches a block's two ends by running the block itself, so their places have no hook."""

    def change_stream(stream: Tensor) -> Tensor:
        return place.write(stream, change(place.read(stream)))

    def before_block(_: nn.Module, args: tuple[Tensor, ...], kwargs: _Named) -> tuple[tuple[Tensor, ...], _Named]:
        if args:
            return with_first(args, change_stream(args[0])), kwargs
        return args, kwargs | {"hidden_states": change_stream(kwargs["hidden_states"])}

    if site == "resid_pre":
        return place.module.register_forward_pre_hook(before_block, with_kwargs=True)
    return hooked(place.module, "output", change_stream) if site == "resid_post" else place.hooked(change)
