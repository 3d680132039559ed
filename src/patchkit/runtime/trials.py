"""Trying a user's function or basis on made-up activations, so that it is refused before any pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.bases import Basis, Rows
from patchkit.errors import PatchkitError
from patchkit.naming import describe_value
from patchkit.runtime.device import out_of_memory
from patchkit.runtime.engine import Engine
from patchkit.sites import Tap

_SIZES = 0.3, 1.0, 3.0, 30.0  # of the made-up rows, which a function may treat differently


def try_function(
    engine: Engine, function: Any, tap: Tap, *, by_unit: bool, has_other: bool
) -> Float[Tensor, "row width"]:
    current, other = _made_up(engine, tap, by_unit)
    with _trying(engine, function, tap, current, "" if has_other else ", with other=None as there is no other run"):
        return _tokenwise(
            engine, lambda rows: function(current[rows].clone(), other[rows] if has_other else None), current
        )


def try_basis(engine: Engine, basis: Basis, tap: Tap, *, by_unit: bool = False) -> Float[Tensor, "row feature"]:
    """Its coordinates, and after them what swapping all of them gives."""
    current, other = _made_up(engine, tap, by_unit)
    with _trying(engine, basis, tap, current):
        coordinates = _tokenwise(engine, lambda rows: basis.coordinates(current[rows]), None)
        swapped = _tokenwise(engine, lambda rows: basis.swap(current[rows], other[rows], None), current)
    return torch.cat([coordinates.to(swapped), swapped], dim=1)


def _made_up(engine: Engine, tap: Tap, by_unit: bool) -> tuple[Rows, Rows]:
    place = engine.sites.places[tap]
    if tap.site == "pattern":
        raise PatchkitError(
            'A pattern\'s rows are as long as their prompts, so it has no units=. Patch "head", "q" or "k".'
        )
    width = place.features * (1 if by_unit else place.units)
    rows = torch.randn(2, len(_SIZES), width, generator=torch.Generator().manual_seed(0), device="cpu")
    device = next((w.device for w in place.module.parameters() if not w.is_meta), engine.device)
    current, other = (rows * torch.tensor(_SIZES, device="cpu")[:, None]).to(device, engine.arithmetic.weights)
    return current, other


@contextmanager
def _trying(engine: Engine, value: Any, tap: Tap, rows: Rows, circumstance: str = "") -> Iterator[None]:
    try:
        with engine.arithmetic.in_effect():
            yield
    except Exception as error:
        if out_of_memory(error):
            raise
        raise PatchkitError(
            f"{describe_value(value)} does not fit {tap.site} of layer {tap.layer}, where it gets rows [token, "
            f"{rows.shape[1]}] of {rows.dtype} on {rows.device}{circumstance}: {error}. Make it take and return such "
            "rows, each by itself."
        ) from error


def _tokenwise(engine: Engine, of_rows: Callable[[list[int]], Any], like: Rows | None) -> Tensor:
    """What `of_rows` gives for all rows, if it gives the same for each alone, and for all in another order."""
    order = list(range(len(_SIZES)))
    together = of_rows(order)
    if (
        not isinstance(together, Tensor)
        or together.ndim != 2
        or together.shape[: 1 + (like is not None)] != (like.shape if like is not None else (len(order),))
    ):
        raise PatchkitError(
            f"it returns {tuple(together.shape) if isinstance(together, Tensor) else type(together).__name__}"
        )
    allowed = max(1e-4, 4 * engine.arithmetic.epsilon) * together.nan_to_num().abs().amax(1, keepdim=True)
    for other in torch.cat([of_rows([row]) for row in order]), of_rows(order[::-1]).flip(0):
        if ((other - together).abs() > allowed).any() or not other.isnan().equal(together.isnan()):
            raise PatchkitError(
                "it mixes tokens or is random, so that a row's result depends on the others in its batch"
            )
    return together
