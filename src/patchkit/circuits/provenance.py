"""How a circuit was chosen, in a form that a file can hold."""

from dataclasses import fields
from numbers import Real

from patchkit.ablations import Ablation, MeanAblation, ResampleAblation, ZeroAblation
from patchkit.corruptions import Corruption, GaussianNoise, SymmetricTokenReplacement
from patchkit.errors import PatchkitError

Settings = dict[str, str | float | None]  # a corruption's class as "name", and its arguments

_BUILT_IN = {
    kind.__name__: kind
    for kind in (SymmetricTokenReplacement, GaussianNoise, MeanAblation, ResampleAblation, ZeroAblation)
}


def settings_of(corruption: object) -> Settings | None:
    """`None` for a corruption that holds a function or a task, and so cannot be made again from a file."""
    kind = type(corruption)
    if kind not in _BUILT_IN.values():
        return None
    arguments = {field.name: getattr(corruption, field.name) for field in fields(_BUILT_IN[kind.__name__])}
    if not all(isinstance(value, str | Real | None) for value in arguments.values()):
        return None
    return {"name": kind.__name__, **arguments}


def corruption_from(settings: Settings) -> Corruption | Ablation:
    arguments = dict(settings)
    try:
        corruption: Corruption | Ablation = _BUILT_IN[str(arguments.pop("name"))](**arguments)
    except (KeyError, TypeError) as error:
        raise PatchkitError(
            f"The circuit was chosen under {settings}, which this patchkit does not know. Pass corruptions=."
        ) from error
    return corruption
