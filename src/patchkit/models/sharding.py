"""A model that transformers has sharded among processes, and the sites of which each process holds a part."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeGuard, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from patchkit.errors import PatchkitError
from patchkit.models.hooks import hooked
from patchkit.models.loading import Model
from patchkit.models.sites import Activation, Place
from patchkit.sites import UNIT_AXIS

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

Shard = Float[Tensor, "token own_unit feature"]

# The styles of a `tp_plan` under which the stream is whole on every rank, and heads and neurons are dealt out in order.
_STYLES = {
    *("colwise", "colwise_gather_output", "colwise_rep", "rowwise", "rowwise_split_input", "rowwise_rep"),
    *("embedding_rowwise", "embedding_colwise", "replicate", "replicated_with_grad_allreduce", "local_params"),
    *("mla_kv_a_proj", "packed_colwise", "packed_rowwise", "moe_tp_experts"),
}
_ON_OWN_WEIGHTS = "_hf_quantized_needs_local_tp"


def shard_count(model: Model) -> int:
    """Among how many processes its weights are divided."""
    return vars(model).get("_tp_size") or 1


def check_sharding(model: Model) -> None:
    """Any other kind would have a process take its part for the whole, or wait for others that make other passes."""
    is_sharded = shard_count(model) > 1
    if is_sharded and (unknown := sorted(set(model.tp_plan.values()) - _STYLES)):
        raise PatchkitError(
            f"The model's tp_plan has the style {unknown[0]!r}, under which patchkit cannot tell which heads, neurons "
            'or tokens a process holds. Give those modules "colwise" and "rowwise", or load with device_map="auto".'
        )
    for name, module in model.named_modules():
        if cause := _split_by(module, is_sharded):
            raise PatchkitError(
                f"{name or 'The model'} is split among processes by {cause}, which patchkit cannot follow. Load it "
                'under torchrun with patchkit.load(name, tp_plan="auto"), or in one process with device_map="auto".'
            )


def _split_by(module: nn.Module, has_tp_plan: bool) -> str | None:
    if any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in type(module).__mro__):
        return "FSDP"
    if "_pp_stage" in vars(module):
        return "pipeline parallelism"
    for weight in module.parameters(recurse=False):
        if _is_sharded(weight) and not has_tp_plan:
            return "a tensor parallelism that is not transformers' own (its weights are DTensors)"
        if hasattr(weight, "ds_id"):
            return "DeepSpeed's ZeRO-3"
    return None


def _is_sharded(weight: object) -> TypeGuard["DTensor"]:
    return hasattr(weight, "device_mesh")


def whole_weight(weight: Tensor) -> Tensor:
    """Every rank must ask for it, if it is sharded."""
    return weight.full_tensor() if _is_sharded(weight) else weight


def has_sharded_rows(weight: Tensor) -> bool:
    """Whether each rank has some of its rows, as a plain tensor."""
    if not _is_sharded(weight):
        return False
    return weight.placements[0].is_shard(0) and type(weight._local_tensor) in (Tensor, nn.Parameter)


def rows_of(weight: Float[Tensor, "row width"], index: Int[Tensor, " chosen"]) -> Float[Tensor, "chosen width"]:
    """Of a sharded weight, only these rows travel."""
    if not _is_sharded(weight):
        return weight[index]
    from torch.distributed.tensor import DTensor

    rows = nn.functional.embedding(DTensor.from_local(index, weight.device_mesh), weight)
    return cast(DTensor, rows).full_tensor()


def prepare_for_gradients(model: Model, stack: ExitStack) -> None:
    """Until `stack` closes, sharded linear layers work on plain tensors with gradients on, as they do without.

    Products of DTensors are slow and cannot be widened, and a model may not add to a view of one in place.
    """
    for module in model.modules() if shard_count(model) > 1 else ():
        if not (isinstance(module, nn.Linear) and "forward" in vars(module)):  # which the plan has replaced
            continue
        stack.enter_context(hooked(module, "output", lambda output: output.clone() if output.requires_grad else output))
        if _ON_OWN_WEIGHTS not in vars(module):
            vars(module)[_ON_OWN_WEIGHTS] = True
            stack.callback(vars(module).pop, _ON_OWN_WEIGHTS)


@dataclass(frozen=True, kw_only=True)
class ShardedPlace(Place):
    """Its units are those of the whole model. Each rank computes some of them, and `hooked` shows it all."""

    own_units: int
    mesh: "DeviceMesh"

    @property
    def shard(self) -> Place:
        return Place(self.module, self.side, self.own_units, self.features, self.heads_first, self.columns)

    def hooked(self, change: Callable[[Activation], Activation]) -> AbstractContextManager[object]:
        return self.shard.hooked(partial(self.change_shard, change))

    def change_shard(self, change: Callable[[Activation], Activation], shard: Shard) -> Shard:
        """Gather all ranks' units, pass them through `change`, and keep this one's. Gradients go the other way."""
        from torch.distributed import tensor

        tokens, _, features = shard.shape
        whole = tensor.DTensor.from_local(
            shard.contiguous(),
            self.mesh,
            [tensor.Shard(1)],
            shape=torch.Size((tokens, self.units, features)),  # the last rank may have fewer
            stride=(self.units * features, features, 1),
        ).full_tensor()
        changed = change(whole)
        return shard if changed is whole else self.own_part(changed)

    def own_part(self, activation: Activation) -> Shard:
        from torch.distributed import tensor

        whole = tensor.DTensor.from_local(activation, self.mesh, [tensor.Replicate()])
        return whole.redistribute(placements=[tensor.Shard(1)]).to_local()


def input_shards(model: Model, projection: nn.Module | None, given: int) -> int:
    """Among how many processes a linear layer's input is divided, if this one has `given` features of it.

    The weight does not tell, since a quantized shard passes for a whole one.
    """
    return shard_count(model) if given < getattr(projection, "in_features", 0) else 1


def with_whole_units(model: Model, found: dict[str, Place]) -> dict[str, Place]:
    """A block's places, from those that one rank sees. Queries, keys, values and patterns go where their heads go."""
    whole = dict(found)
    for site, place in found.items():
        if (projected := found.get(UNIT_AXIS.get(site, ""))) is None:  # the place of the heads, or of the neurons
            continue
        if (shards := input_shards(model, projected.module, projected.units * projected.features)) > 1:
            whole[site] = ShardedPlace(
                module=place.module,
                side=place.side,
                units=cast(nn.Linear, place.module).in_features if site == "neuron" else place.units * shards,
                features=place.features,
                heads_first=place.heads_first,
                columns=place.columns,
                own_units=place.units,
                mesh=model._device_mesh["tp"],
            )
    return whole
