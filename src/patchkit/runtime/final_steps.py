"""What a model does after its last block, done to any stream: the final norm, the unembedding, a scale and a cap."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from weakref import WeakSet

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.display import some
from patchkit.errors import PatchkitError
from patchkit.models.hooks import hooked, shadowed
from patchkit.models.loading import Model
from patchkit.planning.ragged import Ids, Index, evenly
from patchkit.runtime.audit import logit_error
from patchkit.runtime.device import take, upload, wide
from patchkit.runtime.engine import Engine, idle_blocks
from patchkit.runtime.forward import Shadows, logits_of
from patchkit.runtime.runner import Runner
from patchkit.sites import Tap

Streams = Float[Tensor, "token width"]
Logits = Float[Tensor, "token vocabulary"]

_FAR_BELOW_A_CAP = 2**-10
_MASKED = -1e4  # a logit below this is of a token that the model never says
_TOLERANCE = 1e-3  # between two kernels in float32, as a share of the logits' spread

_checked: WeakSet[Model] = WeakSet()  # without hooks. It costs a pass, and depends on the architecture alone.


@dataclass(frozen=True)
class FinalSteps:
    """They run in the model's own forward, with its blocks idle, so no family needs code here. Always in float32."""

    engine: Engine
    prompt: Ids  # a user's hook may count on the shape of a real one

    @staticmethod
    def of(runner: Runner) -> "FinalSteps":
        return FinalSteps(runner.engine, runner.trial_prompt)

    @cached_property
    def stream(self) -> Tap:
        return Tap("resid_post", self.engine.sites.layers("resid_post")[-1])

    @property
    def tile(self) -> int:
        """How many tokens' logits fit the budget."""
        return max(self.engine.budget.logits // (4 * self.engine.sites.vocabulary), 1)

    def logits(self, streams: Streams) -> Logits:
        head = self.engine.unembedding.head
        kernels = self.engine.product_kernels
        return self._in_calls(streams, partial(self._call, {head: kernels[head]} if head in kernels else {}))

    def differences(self, streams: Streams, answer: Index, foil: Index) -> Float[Tensor, " token"]:
        """Of two logits for each stream, before any soft cap."""
        unembedding = self.engine.unembedding
        columns = upload(np.stack([answer, foil], axis=1), streams.device)
        shadows: Shadows = {}
        if unembedding.takes_tokens:
            tokens = columns.flatten()
            shadows[unembedding.head] = lambda original, hidden: unembedding.project(hidden, tokens, original)
            columns = torch.arange(len(tokens), device=streams.device).view(-1, 2)
        logits = self._in_calls(streams, partial(self._unembedded, shadows))
        of_answer, of_foil = logits.gather(1, columns.to(logits.device)).unbind(1)
        return self._logit_scale * (of_answer - of_foil)

    def first_norm(self, streams: Streams) -> nn.Module | None:
        """The first that runs after the blocks, if any does."""
        called: list[nn.Module] = []

        def note(module: nn.Module, given: Tensor) -> Tensor:
            called.append(module)
            return given

        inside = {module for block in self.engine.sites.blocks for module in block.modules()}
        norms = [module for module in self.engine.model.modules() if is_norm(module) and module not in inside]
        with ExitStack() as stack:
            for module in [self._last_block, *norms]:
                stack.enter_context(hooked(module, "output", partial(note, module)))
            self.differences(streams[:1], np.zeros(1, dtype=int), np.zeros(1, dtype=int))
        return next(iter(called[called.index(self._last_block) + 1 :]), None)

    def check(self) -> None:
        """Refuses a model whose logits do not follow from each token's last stream alone."""
        engine = self.engine
        if engine.model in _checked and not engine.hooked_modules:
            return
        streams, own = self._true_logits()
        # In reverse, so that a hook which singles out a position meets another token there.
        for tile in evenly(np.arange(len(self.prompt))[::-1], self.tile):
            _, share = logit_error(self.logits(take(streams, tile)), take(own, tile))
            if share > _TOLERANCE:
                remedy = "Use patch_sweep"
                if engine.user_code:
                    remedy = f"Remove any hook after the blocks; there is code of yours at {some(engine.user_code, 3)}"
                raise PatchkitError(
                    f"The logits of this {engine.sites.family} model do not follow from each token's last resid_post "
                    f"alone, so no lens can read them. {remedy}."
                )
        if not engine.hooked_modules:
            _checked.add(engine.model)

    def _true_logits(self) -> tuple[Streams, Logits]:
        """The prompt's last streams, and what a whole pass makes of them if it goes on in float32."""
        engine = self.engine
        seen: list[Streams] = []
        switches = ExitStack()

        def widen(stream: Tensor) -> Tensor:
            switches.enter_context(engine.arithmetic.in_float32().in_effect())
            seen.append(wide(stream).reshape(len(self.prompt), -1).clone())
            return wide(stream)

        with hooked(self._last_block, "output", widen), shadowed(engine.product_kernels), switches:
            (logits,) = logits_of(engine.model, input_ids=self._ids)
        return seen[0], logits

    @cached_property
    def _last_block(self) -> nn.Module:
        return self.engine.sites.blocks[self.stream.layer]

    @cached_property
    def _ids(self) -> Int[Tensor, "1 position"]:
        return upload(np.array([self.prompt]), self.engine.device)

    @cached_property
    def _logit_scale(self) -> float:
        """What the forward multiplies the unembedding's output by, as Granite's and Cohere's do."""
        engine = self.engine
        if engine.sites.head_is_last:
            return 1.0

        def logits_from(value: float) -> Logits:
            with hooked(engine.unembedding.head, "output", partial(torch.full_like, fill_value=value)):
                return self.logits(torch.zeros(1, engine.sites.width, device=engine.device))

        added = logits_from(0)
        if added[added > _MASKED].any():
            raise PatchkitError(
                f"This {engine.sites.family} model, or a hook on it, adds to the logits after the unembedding, so its "
                "components do not sum to them. Remove any such hook, or use logit_lens."
            )
        return float(logits_from(_FAR_BELOW_A_CAP).median()) / _FAR_BELOW_A_CAP

    def _in_calls(self, streams: Streams, call: Callable[[Tensor, Streams], Tensor]) -> Logits:
        """Each token as a prompt of its own, or under hooks as many at a time as a real prompt has."""
        streams = wide(streams)
        if not self.engine.hooked_modules:
            return call(self._ids[:, :1].expand(len(streams), 1), streams)[:, 0]
        length = len(self.prompt)
        filled = nn.functional.pad(streams, (0, 0, 0, -len(streams) % length))
        return torch.cat([call(self._ids, piece)[0] for piece in filled.split(length)])[: len(streams)]

    def _call(
        self, shadows: Shadows, ids: Int[Tensor, "row position"], streams: Streams
    ) -> Float[Tensor, "row position vocabulary"]:
        engine = self.engine
        with (
            engine.arithmetic.in_float32().in_effect(),
            shadowed(idle_blocks(engine.sites) | shadows),
            hooked(self._last_block, "output", lambda idle: streams.to(idle.device).reshape(idle.shape)),
        ):
            return logits_of(engine.model, input_ids=ids)

    def _unembedded(
        self, shadows: Shadows, ids: Int[Tensor, "row position"], streams: Streams
    ) -> Float[Tensor, "row position token"]:
        """The same call, read at the unembedding's output."""
        seen: list[Tensor] = []

        def keep(logits: Tensor) -> Tensor:
            seen.append(logits)
            return logits.detach().clone()  # which the forward may change in place

        with hooked(self.engine.unembedding.head, "output", keep):
            self._call(shadows, ids, streams)
        return seen[0]


def is_norm(module: nn.Module) -> bool:
    """By its name. What it does is checked by those who rely on it."""
    return "norm" in type(module).__name__.lower() and not any(module.children())
