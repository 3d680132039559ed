"""The sites of a mixture of experts.

transformers gives a layer's routed experts one module, which is called with the tokens, their chosen experts and the
weights of those. Both sites are reached through that call, whichever kernel then does the work.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from jaxtyping import Float, Int
from torch import Tensor

from patchkit.models.hooks import hooked_arguments, shadowed
from patchkit.models.sites import Activation, Place
from patchkit.models.terms import Terms
from patchkit.models.tracing import FlowTrace, TracedTensor

Inputs = Float[Tensor, "*token width"]
Chosen = Int[Tensor, "token choice"]
Weights = Float[Tensor, "token choice"]
Experts = Callable[[Inputs, Chosen, Weights], Inputs]


def find_mixture(trace: FlowTrace, layer: int) -> dict[str, Place]:
    """The sites of a block's routed experts, if it has one set of them."""
    called = {module for module in trace.blocks[layer].modules() if module in trace.routings and trace.once(module)}
    modules = [module for module in called if called.isdisjoint(module.children())]  # inside an adapter's wrappers
    output = trace.runs[layer].output
    if len(modules) != 1 or output is None:
        return {}
    (module,) = modules
    routing = trace.routings[module]
    width = trace.shape(module, "output")[-1]
    places: dict[str, Place] = {"expert": ExpertPlace(module, "output", routing.experts, width, chosen=routing.chosen)}
    # A router may also weigh what lies outside the module, such as LongCat's experts that only copy their input.
    scores: list[TracedTensor] = routing.weights.nearest(lambda value: value.is_projected) if routing.weights else []
    if set(scores).isdisjoint(output.ancestors(lambda value: value.module in called)):
        places["router"] = RouterPlace(module, "input", 1, routing.experts)
    return places


class RouterPlace(Place):
    """Each token's weight on every expert, which is zero where that is not chosen."""

    def hooked(self, change: Callable[[Activation], Activation]) -> AbstractContextManager[object]:
        def reroute(inputs: Inputs, chosen: Chosen, weights: Weights) -> tuple[Inputs, Chosen, Weights]:
            activation = _on_every_expert(chosen, weights, self.features)[:, None]
            changed = change(activation)
            if changed is activation:
                return inputs, chosen, weights
            new = changed[:, 0]
            count = max(chosen.shape[1], int(new.count_nonzero(1).max()))  # a function may choose more
            new_chosen = new.abs().topk(count).indices
            return inputs, new_chosen.to(chosen.dtype), new.gather(1, new_chosen)

        return hooked_arguments(self.module, reroute)


@dataclass(frozen=True)
class ExpertPlace(Place):
    """Each expert's weighted term of the module's output."""

    chosen: int = field(kw_only=True)  # by each token

    @property
    def stored_size(self) -> int:
        return self.chosen * self.features + 4 * self.units  # an index is as large as four numbers at most

    def hooked(self, change: Callable[[Activation], Activation]) -> AbstractContextManager[object]:
        return shadowed({self.module: _SumOfTerms(change, self.units)})


@dataclass(frozen=True)
class _SumOfTerms:
    """In place of the module's forward. The user's hooks on that module see the sum, as they always do."""

    change: Callable[[Activation], Activation]
    experts: int

    def __call__(self, original: Experts, inputs: Inputs, chosen: Chosen, weights: Weights) -> Inputs:
        return self._terms(original, inputs, chosen, weights).sum(1).to(inputs.dtype).view(inputs.shape)

    def _terms(self, original: Experts, inputs: Inputs, chosen: Chosen, weights: Weights) -> Activation:
        if isinstance(original, partial) and isinstance(original.func, _SumOfTerms):  # the site is hooked already
            return self.change(original.func._terms(original.args[0], inputs, chosen, weights))
        chosen = chosen.long()
        # Where a token lists an expert twice, the one term that is kept has both weights.
        weights = _on_every_expert(chosen, weights, self.experts).gather(1, chosen)
        # Each choice runs as a token of its own, which takes the same products as the model's call.
        tokens = inputs.flatten(0, -2).repeat_interleave(chosen.shape[1], 0)
        terms = original(tokens, chosen.reshape(-1, 1), weights.reshape(-1, 1))
        return self.change(Terms.of_chosen(terms.view(*chosen.shape, -1), chosen, self.experts))


def _on_every_expert(chosen: Chosen, weights: Weights, experts: int) -> Float[Tensor, "token expert"]:
    return weights.new_zeros(len(weights), experts).scatter_add(1, chosen.long(), weights)
