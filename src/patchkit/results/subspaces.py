"""What `find_directions` gives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from patchkit.bases import Directions, Together
from patchkit.coords import CellKey
from patchkit.display import DisplayBlock, Displayed, UnknownKeyError, capitalized, quantified, quoted
from patchkit.errors import PatchkitError, check_choice
from patchkit.facts import Label
from patchkit.files import FilePath, read_file, write_file
from patchkit.models.sites import Sites
from patchkit.patchers import Grid, Patch, Shape
from patchkit.results import storage, subsets
from patchkit.results.warning_rules import dropped_tiers
from patchkit.results.words import directions as words
from patchkit.results.words import paragraph
from patchkit.sites import Tap
from patchkit.subspaces.origin import Origin, Search
from patchkit.subspaces.places import Bases, Places
from patchkit.vectors import VectorsByLayer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Fitted(NamedTuple):
    """What a search found in each cell."""

    bases: Bases  # orthonormal, or zero in an empty cell
    sizes: Float[np.ndarray, " cell"]  # the difference of means along a direction; NaN if there is none
    classifiers: Float[np.ndarray, "cell width_and_offset"]  # of `by`, from the subspace alone
    losses: Float[np.ndarray, "cell step"]
    chosen_c: Float[np.ndarray, " cell"]  # of a probe


class _NoDirections(Directions):
    """An empty cell's zeros, whose swap changes nothing."""

    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True, eq=False, repr=False)
class Subspaces(Displayed, Mapping[CellKey, Directions], VectorsByLayer):
    """A subspace for each cell: a dict from its labels, such as `8` or `(8, "last")`, to orthonormal `Directions`.

    It is a patcher, whose cells each swap their own span. With rank 1 and no position axis, it is a vector for `Steer`.

    Attributes:
        search: The arguments of `find_directions` that say what was looked for.
        origin: The model, the examples, and how they were run.
    """

    _places: Places = field(repr=False)
    _fitted: Fitted = field(repr=False)
    search: Search
    origin: Origin = field(repr=False)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @cached_property
    def _found(self) -> dict[CellKey, int]:
        """The number of each cell that is not empty."""
        return {key: cell for key, cell in self._places.numbers.items() if self._fitted.bases[cell].any()}

    def __getitem__(self, key: CellKey) -> Directions:
        if key in self._found:
            return Directions(torch.from_numpy(self._fitted.bases[self._found[key]]))
        if key in self._places.numbers:
            raise UnknownKeyError(f"The cell {key!r} is empty, since {self._why_empty}. Choose another.")
        raise UnknownKeyError(f"There is no cell {key!r}. Choose one such as {self._places.keys[-1]!r}.")

    def __iter__(self) -> Iterator[CellKey]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    @property
    def site(self) -> str:
        """Whose whole activation the subspaces lie in."""
        return self._places.site

    @property
    def coords(self) -> dict[str, list[Label]]:
        """The labels along each axis."""
        return self._places.coords

    @property
    def empty(self) -> list[CellKey]:
        """The cells in which there was nothing to find. They are not among the keys, and their effect is zero."""
        return [key for key in self._places.keys if key not in self._found]

    @property
    def losses(self) -> dict[CellKey, Float[np.ndarray, " step"]]:
        """Each cell's loss at each step of DAS, on that step's examples."""
        if self.search.method != "das":
            raise PatchkitError(
                f'method="{self.search.method}" trains nothing, so it has no losses to show. To see what the '
                "directions do, plot the report of check_directions."
            )
        return {key: self._fitted.losses[cell].copy() for key, cell in self._found.items()}

    @property
    def vectors(self) -> dict[CellKey, Float[Tensor, " width"]]:
        """Each cell's direction, signed and scaled as the difference of means along it. An empty cell's is zero.

        A cell of DAS is left out if that difference is within sampling error of zero.
        """
        self._check_has_sign()
        vectors = torch.from_numpy(self._fitted.bases[:, 0] * self._fitted.sizes[:, None])
        return {key: vector for key, vector in zip(self._places.keys, vectors, strict=True) if vector.isfinite().all()}

    def _check_has_sign(self) -> None:
        search = self.search
        if search.rank > 1:
            raise PatchkitError(f"A subspace of rank {search.rank} is no vector. Find directions of rank 1.")
        if search.toward is None and any(isinstance(value, str) for value in self.origin.classes):
            negative, positive = self.origin.classes
            raise PatchkitError(
                f"It is unclear which way to steer. Pass toward={negative!r} or toward={positive!r} to find_directions."
            )
        if self._found and np.isnan(self._fitted.sizes[list(self._found.values())]).all():
            raise PatchkitError(self._has_no_difference("these directions"))

    def _has_no_difference(self, what: str) -> str:
        if self.search.by is None:
            cause = "the clean and corrupted runs have the same mean, as in pairs that go both ways"
            remedy = "Pass by= and toward= to find_directions"
        else:
            cause = f"the classes of {self.search.by!r} have the same mean"
            remedy = "Choose other layers, or another column"
        return f"Along {what} {cause}, within sampling error. That leaves no sign or size to steer with. {remedy}."

    def sel(self, **labels: object) -> "Subspaces":
        """Some cells, as in `sel(layer=[8, 9], position="last")`. One position drops that axis."""
        places = self._places
        numbers = np.arange(len(places.cells)).reshape(len(places.layers), -1)
        for dim, wanted in labels.items():
            check_choice("axis", dim, self.coords)
            indices, is_single = subsets.label_indices(dim, self.coords[dim], wanted)
            if dim == "layer":
                places = replace(places, layers=[places.layers[index] for index in indices])
                numbers = numbers[indices]
            else:
                kept = None if is_single else [self.coords[dim][index] for index in indices]
                places = replace(places, positions=[places.positions[index] for index in indices], position_labels=kept)
                numbers = numbers[:, indices]
        return replace(self, _places=places, _fitted=Fitted(*(array[numbers.ravel()] for array in self._fitted)))

    # As a patcher, and as the vector of `Steer`.

    def __call__(self, shape: Shape) -> Grid:
        self._check_model(shape._sites)
        swaps = swapping(self._places, self._fitted.bases)
        return Grid(self.coords, lambda *labels: [swaps[self._places.number(labels)]], words.name(self.search))

    def vector_layers(self) -> list[int]:
        self._check_has_sign()
        if labels := self._places.position_labels:
            raise PatchkitError(
                f"Steer takes one vector for each layer, and these subspaces have a position axis. Choose one, as in "
                f"subspaces.sel(position={labels[-1]!r})."
            )
        return self._places.layers

    def vector_at(self, tap: Tap, sites: Sites) -> Float[Tensor, " width"]:
        self._check_model(sites)
        if tap.site != self.site:
            raise PatchkitError(
                f"These directions lie in {self.site}, and the patch is of {tap.site}. Steer {self.site}; or, to add "
                "them elsewhere all the same, pass subspaces.vectors to Steer."
            )
        if (vector := self.vectors.get(tap.layer)) is None:
            raise PatchkitError(self._has_no_difference(f"the direction of layer {tap.layer}"))
        return vector

    def _check_model(self, sites: Sites) -> None:
        if not self.origin.is_of(sites):
            raise PatchkitError(
                f"These subspaces were found in {self.origin.model}, and this model has other weights or adapters, so "
                "they need not mean anything in it. Find them anew. To carry them over all the same, pass "
                "subspaces[cell].together as a patch's value, or subspaces.vectors to Steer."
            )

    # Words, figures and files.

    @property
    def warnings(self) -> list[str]:
        """What a reader must know of how they were found."""
        return list(dropped_tiers(self.origin.audits_failed))

    @property
    def _why_empty(self) -> str:
        if self.search.method == "das":
            return "the two runs do not differ there, or nothing leads from there to the answer"
        return "the means do not differ there"

    def _on_empty_cells(self) -> list[str]:
        empty = [self._places.numbers[key] for key in self.empty]
        return [f"Empty, since {self._why_empty}: {words.cells(self._places, empty)}."] if empty else []

    def _sentences(self) -> list[str]:
        chosen_c = self._fitted.chosen_c[list(self._found.values())].tolist()
        sentences = list(words.sentences(self.search, self.origin, self._places, chosen_c))
        if self.empty:
            sentences.append(f"We left {quantified(len(self.empty), 'cell')} empty, since {self._why_empty}.")
        return sentences

    def methods(self) -> str:
        """How they were found, for a paper."""
        return " ".join([*self._sentences(), *paragraph.closing([{"versions": self.origin.versions}], self.warnings)])

    def _heading(self) -> str:
        return f"{capitalized(words.name(self.search))} in {words.where(self._places)}"

    def _blocks(self) -> Sequence[DisplayBlock]:
        origin = self.origin
        grid = " × ".join(f"{dim} ({len(labels):,})" for dim, labels in self.coords.items())
        setting = f"{origin.model}, computed in {origin.precision}; {quantified(origin.examples, 'example')}"
        if self.search.by is not None:
            setting += f"; {quoted(self.search.by)} from {' to '.join(words.classes(origin))}"
        return [
            f"{self._heading()}, over {grid}",
            setting,
            *self._on_empty_cells(),
            "Whether the model uses them is for check_directions to say.",
            *(f"Warning: {warning}" for warning in self.warnings),
        ]

    def plot(self, ax: "Axes | Iterable[Axes] | None" = None) -> "Figure":
        """Draw the loss curves of DAS: a line for each layer, and a panel for each position."""
        from patchkit.plotting.losses import plot_losses

        return plot_losses(self.losses, self.coords, words.LOSSES[self.search.target], self._heading(), ax)

    def save(self, path: FilePath) -> None:
        """Write one safetensors file with a checksum. It says which model and site they are of."""
        header = {"places": asdict(self._places), "search": asdict(self.search), "origin": asdict(self.origin)}
        write_file(path, "Subspaces", header, self._fitted._asdict())

    @staticmethod
    def load(path: FilePath) -> "Subspaces":
        """Open a file that `save` wrote."""
        header, arrays = read_file(path, "Subspaces")
        with storage.refusing_odd_headers():
            positions = [tuple(at) if isinstance(at, list) else at for at in header["places"]["positions"]]
            places = Places(**header["places"] | {"positions": positions})
            return Subspaces(places, Fitted(**arrays), Search(**header["search"]), Origin(**header["origin"]))


def swapping(places: Places, bases: Bases) -> list[Patch]:
    """For each cell, the patch that swaps the span of its basis."""
    spans = ((Directions if basis.any() else _NoDirections)(torch.from_numpy(basis)) for basis in bases)
    return [places.patch(cell, Together(span)) for cell, span in enumerate(spans)]
