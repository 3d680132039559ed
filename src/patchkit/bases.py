"""Units of the user's own, for `SingleLayer(units=...)`: directions, and the features of an autoencoder."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from types import MethodType
from typing import ClassVar

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from patchkit.errors import PatchkitError, takes

Rows = Float[Tensor, "token width"]
Coordinates = Float[Tensor, "token unit"]

_ROUNDING = 1e-4  # in a difference of activations, as a share of its length


@dataclass(frozen=True, eq=False)
class Directions:
    """A cell swaps the activation's component along one direction.

    Attributes:
        matrix: A direction in each row, of any length. A vector is one direction.
    """

    axis: ClassVar[str] = "direction"
    matrix: Float[Tensor, "direction width"]

    def __post_init__(self) -> None:
        try:
            given = self.matrix if isinstance(self.matrix, Tensor) else torch.from_numpy(np.array(self.matrix, float))
            matrix = torch.atleast_2d(given.detach().to(torch.promote_types(given.dtype, torch.float32), copy=True))
        except (TypeError, ValueError, RuntimeError) as error:
            raise PatchkitError(f"Directions needs a matrix of numbers, [direction, width]: {error}.") from error
        if matrix.ndim != 2 or not matrix.numel():
            raise PatchkitError(f"Directions needs a matrix [direction, width], not the shape {tuple(matrix.shape)}.")
        if len(bad := (~(matrix.isfinite().all(1) & matrix.any(1))).nonzero()):
            raise PatchkitError(f"Row {int(bad[0])} of the directions is zero or not finite. Leave it out.")
        object.__setattr__(self, "matrix", matrix / matrix.norm(dim=1, keepdim=True))

    @property
    def together(self) -> "Together":
        """A `Patch`'s value that swaps all that the directions span."""
        matrix = self.matrix.cpu().double()
        axes = torch.linalg.svd(matrix, full_matrices=False).Vh
        return Together(Directions(axes[: _rank(matrix.numpy())].to(self.matrix)))

    @cached_property
    def removed(self) -> "Removed":
        """A `Patch`'s value that projects out all that the directions span."""
        return Removed(self.together.basis)

    def _like(self, rows: Rows) -> Float[Tensor, "direction width"]:
        if self.matrix.shape[1] != rows.shape[1]:
            raise PatchkitError(f"the directions have a width of {self.matrix.shape[1]}")
        if self.matrix.device != rows.device:
            object.__setattr__(self, "matrix", self.matrix.to(rows.device))
        return self.matrix.to(torch.promote_types(rows.dtype, torch.float32))

    def coordinates(self, rows: Rows) -> Coordinates:
        directions = self._like(rows)
        return rows.to(directions.dtype) @ directions.T

    def gradients(self, current: Rows, gradient: Rows) -> Coordinates:
        return self.coordinates(gradient)

    def swap(self, current: Rows, other: Rows | None, unit: Int[Tensor, " token"] | None) -> Rows:
        """Each token's `unit`, or all of them, which must then be orthogonal."""
        directions = self._like(current)
        gap = (0 if other is None else other.to(directions.dtype)) - current.to(directions.dtype)
        if unit is None:
            return current + gap @ directions.T @ directions
        own = directions[unit]
        return current + own * einsum(gap, own, "token width, token width -> token")[:, None]


def _rank(rows: Float[np.ndarray, "direction width"]) -> int:
    """Of rows of length 1. Those that were computed to be dependent, as centred means are, are so up to rounding."""
    from scipy.linalg import qr

    triangle, order = qr(rows.T, mode="r", pivoting=True)
    distances = np.abs(np.diag(triangle))  # of each row from the span of those before it
    rank = int((distances > _ROUNDING).sum())
    if distances[rank - 1] < 10 * _ROUNDING and rank < rows.shape[1]:
        raise PatchkitError(
            f"Row {order[rank - 1]} of the directions lies within {distances[rank - 1]:.1g} of the others' span, so it "
            "may add a direction or only rounding. Leave it out, or give an orthonormal basis."
        )
    return rank


@dataclass(frozen=True, eq=False)
class Features:
    """A cell swaps one feature of a sparse autoencoder, and adds the change in `decode`'s output.

    What the autoencoder fails to reconstruct stays as it is, and a feature that does not differ is not run.
    `ZeroAblation` sets the feature to zero, and `MeanAblation` to its mean.

    Attributes:
        encode: From activations [token, width] to features [token, feature].
        decode: The way back. It is called once after each `encode` of the patched run's activations, so it may undo a
            scaling that `encode` stored.
    """

    axis: ClassVar[str] = "feature"
    encode: Callable[[Rows], Coordinates]
    decode: Callable[[Coordinates], Rows]

    def __post_init__(self) -> None:
        if not (takes(self.encode, 1) and takes(self.decode, 1)):
            raise PatchkitError("Features needs two functions of one tensor, as in Features(sae.encode, sae.decode).")

    @property
    def together(self) -> "Together":
        """A `Patch`'s value that swaps all features."""
        return Together(self)

    def coordinates(self, rows: Rows) -> Coordinates:
        return _on_rows(self.encode)(rows.clone())  # it may work in place

    def gradients(self, current: Rows, gradient: Rows) -> Coordinates:
        features = self.coordinates(current).detach().requires_grad_()
        with torch.enable_grad():
            decoded = _on_rows(self.decode)(features)
        if not decoded.requires_grad:
            raise PatchkitError('The features\' decode has no gradient. Take off no_grad, or use method="exact".')
        return torch.autograd.grad(decoded, features, gradient.to(decoded))[0]

    def swap(self, current: Rows, other: Rows | None, unit: Int[Tensor, " token"] | None) -> Rows:
        if unit is None:
            _, theirs = both_coordinates(self, current, other)
            return current + self._change(current, theirs)
        old = self._feature(current, unit)
        new = torch.zeros_like(old) if other is None else self._their_feature(other, unit)
        # A sparse feature differs at few tokens. Only those are decoded.
        changed = (old != new).nonzero()[:, 0]
        if not len(changed):
            return current
        swapped = self.coordinates(current[changed]).scatter(1, unit[changed, None], new[changed, None].to(old))
        return current.index_add(0, changed, self._change(current[changed], swapped).to(current))

    def _change(self, rows: Rows, features: Coordinates) -> Rows:
        """What `features` add to the reconstruction of `rows`, which must be the last that were encoded."""
        decode = _on_rows(self.decode)
        new = decode(features)
        return new - decode(self.coordinates(rows))  # the first decode may have used up the scale that encode stored

    def _feature(self, rows: Rows, unit: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
        """The cells of one prompt bring the same rows, which are encoded once."""
        distinct, row = rows.unique(dim=0, return_inverse=True)
        return self.coordinates(distinct)[row, unit]

    def _their_feature(self, other: Rows, unit: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
        return self._feature(other, unit)


class AveragedFeatures(Features):
    """The features of a mean are not the means of the features, so here `other` holds features already."""

    def _their_feature(self, other: Coordinates, unit: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
        return other.gather(1, unit[:, None])[:, 0]


def _on_rows(method: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """SAELens's autoencoders of `hook_z` want an axis of heads. A copy that shares their weights takes rows."""
    if not isinstance(method, MethodType) or not getattr(method.__self__, "hook_z_reshaping_mode", False):
        return method
    flat = copy.copy(method.__self__)
    methodcaller("turn_off_forward_pass_hook_z_reshaping")(flat)
    return MethodType(method.__func__, flat)


Basis = Directions | Features


@dataclass(frozen=True, eq=False)
class Together:
    """The value that swaps all units of a basis."""

    basis: Basis


class Removed(Together):
    """The value that sets them all to zero."""


def both_coordinates(basis: Basis, current: Rows, other: Rows | None) -> tuple[Coordinates, Coordinates]:
    """With no other rows, theirs are zero. Those of a zero activation need not be."""
    # An autoencoder may scale by what it last encoded, so the current rows go last.
    theirs = other if other is None or isinstance(basis, AveragedFeatures) else basis.coordinates(other)
    ours = basis.coordinates(current)
    return ours, torch.zeros_like(ours) if theirs is None else theirs.to(ours.dtype)
