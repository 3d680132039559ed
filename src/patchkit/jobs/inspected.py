"""The sites of the models that have been inspected."""

from collections.abc import Sequence
from typing import cast
from weakref import WeakKeyDictionary, ref

from torch import nn

from patchkit.errors import PatchkitError
from patchkit.models.families import Layout
from patchkit.models.inspection import inspect_model
from patchkit.models.loading import Model
from patchkit.models.sites import Sites
from patchkit.planning.ragged import Ids

HELD: dict[Model, Sites] = {}  # the models that are inside `patched`

_inspected: WeakKeyDictionary[Model, tuple[object, Sites]] = WeakKeyDictionary()


def check_not_held(model: Model) -> None:
    """Borrowing it would take the hooks of `patched` for its own, and remove them."""
    if model in HELD:
        raise PatchkitError(
            "This model is inside `with patched(...)`, which is for your own calls. Make this call outside it, and "
            "pass the patches as given=."
        )


def sites_of(model: Model, layout: Layout | None, prompts: Sequence[Ids], *, is_hooked: bool) -> Sites:
    """Inspecting costs a pass, so it is done again only if the model has changed, or carries the user's code."""
    if is_hooked:
        return inspect_model(model, layout, prompts)
    settings = repr((vars(model.config), vars(model.config.get_text_config()), layout))
    places = [(weight.device, weight.shape) for weight in model.parameters()]
    # Modules are held weakly, since one may come to refer to the model, which would then never be freed.
    state = settings, places, [ref(module) for module in model.modules()]
    if model not in _inspected or _inspected[model][0] != state:
        sites = inspect_model(model, layout, prompts)
        _inspected[model] = state, sites.with_modules(lambda module: cast(nn.Module, ref(module)))
    return _inspected[model][1].with_modules(lambda weak: weak())
