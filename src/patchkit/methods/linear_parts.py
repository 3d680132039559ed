"""A module's matrix, or a norm's gain, read off what the module does."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from patchkit.runtime.arithmetic import Arithmetic

Vectors = Float[Tensor, "*rows width"]


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Up to rounding in float32."""
    if found.shape != expected.shape:
        return False
    found, expected = (values.nan_to_num(neginf=0) for values in (found, expected))
    return bool(((found - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1)).all())


def affine(module: nn.Module, like: Float[Tensor, "token in"]) -> tuple[Float[Tensor, "out in"], Float[Tensor, " out"]]:
    """In the dtype of `like`. An adapter, a quantized or an offloaded layer is asked for its value on each axis."""
    from transformers.pytorch_utils import Conv1D

    weight = getattr(module, "weight", None)
    bias = getattr(module, "bias", None)
    if type(module) in (nn.Linear, Conv1D) and type(weight) is nn.Parameter and not weight.is_meta:
        matrix = (weight.T if type(module) is Conv1D else weight).to(like.dtype)
        return matrix, matrix.new_zeros(len(matrix)) if bias is None else bias.to(like.dtype)
    size = like.shape[1]
    axes_and_origin = torch.eye(size + 1, size, dtype=like.dtype, device=like.device)
    # Half precision would round each weight's sum with the bias, or with an adapter's term.
    with Arithmetic(like.device.type, like.dtype, widened=True).in_effect():
        values = module.forward(axes_and_origin[None])[0].to(like.dtype)
    return (values[:-1] - values[-1]).T, values[-1]


@dataclass(frozen=True)
class Norm:
    """`gain * standardized(x) + bias`: a layer norm, an RMS norm, or with no `eps` nothing at all."""

    gain: Float[Tensor, " width"]
    bias: Float[Tensor, " width"]
    centers: bool
    eps: float | None

    @staticmethod
    def identity(like: Vectors) -> "Norm":
        return Norm(like.new_ones(like.shape[-1]), like.new_zeros(like.shape[-1]), centers=False, eps=None)

    @staticmethod
    def of(module: nn.Module, given: Vectors, gave: Vectors) -> "Norm | None":
        """None if that is not what the module does."""
        signs = given.new_ones(given.shape[1])
        signs[::2] = -1  # which has mean 0 and spread 1, so that it is its own standardized form
        bias, on_signs = module.forward(torch.stack([0 * signs, 1e4 * signs])[None])[0]
        eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", None) or 1e-5
        candidates = (Norm((on_signs - bias) * signs, bias, centers, eps) for centers in (False, True))
        shifted = given + given.std(-1, keepdim=True)  # some streams have a mean of zero anyway
        samples = (given, gave), (shifted, module.forward(shifted[None])[0])
        return next((norm for norm in candidates if all(is_close(norm(x), y) for x, y in samples)), None)

    def __call__(self, rows: Vectors) -> Vectors:
        return self.gain * self.standardized(rows) + self.bias

    def held(self, rows: Vectors, like: Vectors) -> Vectors:
        """With its scale held at what it is for `like`, which makes it affine."""
        return self.gain * self.centered(rows) / self.spread(like) + self.bias

    def centered(self, rows: Vectors) -> Vectors:
        return rows - rows.mean(-1, keepdim=True) if self.centers else rows

    def spread(self, rows: Vectors) -> Float[Tensor, "*rows 1"]:
        if self.eps is None:
            return torch.ones_like(rows[..., :1])
        return (self.centered(rows).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def standardized(self, rows: Vectors) -> Vectors:
        if self.eps is None:
            return rows
        standardize = nn.functional.layer_norm if self.centers else nn.functional.rms_norm
        return standardize(rows, [rows.shape[-1]], eps=self.eps)
