"""Trying a user's function or basis on made-up activations, so that it is refused before any pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.bases import Basis, Directions, Rows
from patchkit.errors import PatchkitError
from patchkit.naming import describe_value
from patchkit.runtime.device import out_of_memory
from patchkit.runtime.engine import Engine
from patchkit.sites import Tap
from patchkit.values import Call, Swap

_SIZES = 0.3, 1.0, 3.0, 30.0  # of the made-up rows, which a function may treat differently


def try_combination(
    engine: Engine, combination: Call | Swap, tap: Tap, *, by_unit: bool = False, has_other: bool = True
) -> Float[Tensor, "row feature"]:
    """What it writes. For a basis, its coordinates come before that."""
    current, other = _made_up(engine, tap, by_unit)
    has_other |= isinstance(combination, Swap)

    def written(rows: list[int]) -> Rows:
        return combination.on_rows(current[rows], other[rows] if has_other else None)

    if isinstance(combination, Call):
        circumstance = "" if has_other else ", with other=None as there is no other run"
        with _trying(engine, combination.written, tap, current, circumstance):
            return _tokenwise(engine, written, current.shape[1])
    with _trying(engine, combination.basis, tap, current):
        # Directions mix no tokens, and a lone coordinate that happens to be near zero would fail the test by rounding.
        if isinstance(combination.basis, Directions):
            coordinates = combination.basis.coordinates(current)
            swapped = combination.on_rows(current, other)
        else:
            coordinates = _tokenwise(engine, lambda rows: combination.basis.coordinates(current[rows]), None)
            swapped = _tokenwise(engine, written, current.shape[1])
    return torch.cat([coordinates.to(swapped), swapped], dim=1)


def count_units(engine: Engine, basis: Basis, site: str, layer: int) -> int:
    tap = Tap(site, layer)
    place = engine.sites.places[tap]
    return try_combination(engine, Swap(basis), tap).shape[1] - place.units * place.features


def _made_up(engine: Engine, tap: Tap, by_unit: bool) -> tuple[Rows, Rows]:
    place = engine.sites.places[tap]
    if tap.site == "pattern":
        raise PatchkitError(
            'A pattern\'s rows are as long as their prompts, so it has no units=. Patch "head", "q" or "k".'
        )
    width = place.features * (1 if by_unit else place.units)
    rows = torch.randn(2, len(_SIZES), width, generator=torch.Generator().manual_seed(0), device="cpu")
    device = next((weight.device for weight in place.module.parameters() if not weight.is_meta), engine.device)
    current, other = (rows * torch.tensor(_SIZES, device="cpu")[:, None]).to(device, engine.arithmetic.weights)
    return current, other


@contextmanager
def _trying(engine: Engine, value: object, tap: Tap, rows: Rows, circumstance: str = "") -> Iterator[None]:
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


def _tokenwise(engine: Engine, of_rows: Callable[[list[int]], Tensor], width: int | None) -> Tensor:
    """What `of_rows` gives for all rows, if it gives the same for each alone, and for all in another order."""
    order = list(range(len(_SIZES)))
    together: object = of_rows(order)
    if not isinstance(together, Tensor):
        raise PatchkitError(f"it returns {type(together).__name__}")
    if together.ndim != 2 or together.shape != (len(order), width or together.shape[1]):
        raise PatchkitError(f"it returns {tuple(together.shape)}")
    allowed = max(1e-4, 4 * engine.arithmetic.epsilon) * together.nan_to_num().abs().amax(1, keepdim=True)
    for other in torch.cat([of_rows([row]) for row in order]), of_rows(order[::-1]).flip(0):
        if ((other - together).abs() > allowed).any() or not other.isnan().equal(together.isnan()):
            raise PatchkitError(
                "it mixes tokens or is random, so that a row's result depends on the others in its batch"
            )
    return together
