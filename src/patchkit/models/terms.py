"""Every expert's term of a mixture's sum, as a tensor that holds only those of the chosen experts.

With 8 of 256 experts chosen and a width of 7,168, a token has 1.8 million numbers, of which 97% are zeros.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Self, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_DENSE_AT_ONCE = 2**25  # numbers
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "itemsize")),
    Tensor.__len__,
}


class Terms(Tensor):
    """Stands for [token, expert, feature]. What edits do to it keeps it sparse; anything else gets a dense copy."""

    rows: Float[Tensor, "row feature"]  # the first holds zeros
    row_of: Int[Tensor, "token expert"]

    @staticmethod
    def __new__(cls: "type[Self]", rows: Tensor, row_of: Tensor) -> "Self":
        shape = *row_of.shape, rows.shape[1]
        terms = Tensor._make_wrapper_subclass(cls, shape, dtype=rows.dtype, device=rows.device)
        terms.rows = rows
        terms.row_of = row_of
        return terms

    @staticmethod
    def zeros(tokens: int, like: Float[Tensor, "token expert feature"]) -> "Terms":
        _, experts, features = like.shape
        rows = torch.zeros(1, features, dtype=like.dtype, device=like.device)
        return Terms(rows, torch.zeros(tokens, experts, dtype=torch.long, device=like.device))

    @staticmethod
    def of_chosen(
        terms: Float[Tensor, "token choice feature"], chosen: Int[Tensor, "token choice"], experts: int
    ) -> "Terms":
        numbers = torch.arange(1, chosen.numel() + 1, device=chosen.device).view(chosen.shape)
        row_of = chosen.new_zeros(len(chosen), experts).scatter_(1, chosen, numbers)
        return Terms(nn.functional.pad(terms.flatten(0, 1), (0, 0, 1, 0)), row_of.to(terms.device))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        name = func.__name__
        if args and isinstance(args[0], Terms):
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                raise TypeError(f"{name} would write to a copy of the experts' terms.")
            if name in ("detach", "float", "to"):
                rows = cast(Tensor, func(args[0].rows, *args[1:], **kwargs or {}))
                return Terms(rows, args[0].row_of.to(rows.device))
            if not kwargs and (found := args[0]._sparsely(name, args[1:])) is not None:
                return found
        dense_args, dense_kwargs = tree_map_only(Terms, Terms._dense, (args, kwargs or {}))
        return func(*dense_args, **dense_kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: object, *_: object, **__: object) -> object:  # type: ignore[override]
        raise TypeError(f"{func} cannot read the experts' terms.")

    def _sparsely(self, name: str, arguments: Sequence[object]) -> Tensor | None:
        """The result of one of torch's functions, if that needs no dense copy."""
        match name, *arguments:
            case "index_select", 0, Tensor() as tokens:
                return self._with_only(self.row_of.index_select(0, tokens))
            case "__getitem__", (Tensor() | slice() as tokens, Tensor() | int() as experts):
                return self.rows[self.row_of[tokens, experts]]
            case "index_put", (Tensor() as tokens, Tensor() as experts), Tensor() as terms if terms.ndim == 2:
                return Terms(
                    torch.cat([self.rows, terms]), self.row_of.index_put((tokens, experts), self._after(terms))
                )
            case "select_scatter", Tensor() as terms, 1, int(expert):
                return Terms(torch.cat([self.rows, terms]), self.row_of.select_scatter(self._after(terms), 1, expert))
            case "index_copy", 0, Tensor() as tokens, Tensor() as terms:
                return self._with_tokens(tokens, terms)
            case "sum", 1:
                return nn.functional.embedding_bag(self.row_of, self.rows, mode="sum", padding_idx=0)
            case "any", -1:
                return self.rows.any(-1)[self.row_of]
            case ("zeros_like",):
                return Terms.zeros(len(self), self)
            case "unflatten", 0, (_,):
                return self
        return None

    def _dense(self) -> Float[Tensor, "token expert feature"]:
        return self.rows[self.row_of]

    def _after(self, new: Float[Tensor, "new feature"]) -> Int[Tensor, " new"]:
        """The numbers that further rows get."""
        return torch.arange(len(self.rows), len(self.rows) + len(new), device=self.device)

    def _with_only(self, row_of: Int[Tensor, "token expert"]) -> "Terms":
        """These terms, without the rows that they do not use."""
        kept, renumbered = nn.functional.pad(row_of.flatten(), (1, 0)).unique(return_inverse=True)
        rows = self.rows if len(kept) == len(self.rows) else self.rows.index_select(0, kept)
        return Terms(rows, renumbered[1:].view(row_of.shape))

    def _with_tokens(self, tokens: Int[Tensor, " token"], terms: Float[Tensor, "token expert feature"]) -> "Terms":
        if not isinstance(terms, Terms):
            every = torch.arange(terms.shape[1], device=terms.device).expand(len(terms), -1)
            terms = Terms.of_chosen(terms, every, terms.shape[1])
        rest = self._with_only(self.row_of.index_fill(0, tokens, 0))  # or a table would grow as it is overwritten
        row_of = torch.where(terms.row_of > 0, terms.row_of + len(rest.rows) - 1, 0)
        return Terms(torch.cat([rest.rows, terms.rows[1:]]), rest.row_of.index_copy(0, tokens, row_of))


def dot(
    terms: Float[Tensor, "token expert feature"], vectors: Float[Tensor, "token feature"]
) -> Float[Tensor, "token expert"]:
    """Of each term with its token's vector."""
    if not isinstance(terms, Terms):
        return (terms * vectors[:, None]).sum(-1)
    tokens, experts = terms.row_of.nonzero(as_tuple=True)
    products = (terms[tokens, experts] * vectors[tokens]).sum(-1)
    return products.new_zeros(terms.row_of.shape).index_put_((tokens, experts), products)


def dense_tokens(like: Float[Tensor, "token unit feature"]) -> int:
    """How many tokens to work on at a time, where their terms may have to be made dense."""
    return max(_DENSE_AT_ONCE // (like.shape[1] * like.shape[2]), 1)
