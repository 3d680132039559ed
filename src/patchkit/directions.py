"""Finding the subspace of an activation that carries a behaviour, and checking that the model uses it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack, cast

import numpy as np
from einops import einsum
from jaxtyping import Bool

from patchkit import verbs
from patchkit.ablations import Ablation
from patchkit.circuits.description import seen_by
from patchkit.corruptions import Corruption
from patchkit.errors import PatchkitError
from patchkit.facts import Label
from patchkit.jobs.request import Request, check_options, labelled
from patchkit.jobs.searching import search_for
from patchkit.looking import activations
from patchkit.metrics import KLDivergence, Metric
from patchkit.models.loading import Model, tokenizer_of
from patchkit.patchers import Grid, Patch, Shape, SingleLayer
from patchkit.planning.where import Positions
from patchkit.results.subspace_report import SWAPS, SubspaceReport
from patchkit.results.subspaces import Subspaces, swapping
from patchkit.subspaces.classes import in_positive_class
from patchkit.subspaces.origin import Search, SearchMethod, Target
from patchkit.tasks.example import plain_value
from patchkit.tasks.task import Task
from patchkit.tasks.tokenizing import Encoder

_RUN_OPTIONS = verbs.RunOptions.__annotations__


class SearchOptions(verbs.RunOptions, total=False):
    draws: int | None


def find_directions(
    model: Model,
    task: Task,
    corruption: Corruption | None,
    patcher: SingleLayer,
    *,
    method: SearchMethod = "das",
    rank: int = 1,
    by: str | None = None,
    toward: Label | None = None,
    target: Target = "whole",
    steps: int = 100,
    batch_size: int = 4,
    learning_rate: float = 5e-3,
    C: float | None = None,
    **options: Unpack[SearchOptions],
) -> Subspaces:
    """Find a subspace for each cell of a `SingleLayer`, in the site's whole activation at one token.

    That one is found does not show that the model uses it. Ask `check_directions`, on other examples.

    Args:
        model: A causal language model from transformers. It is left as it was found.
        task: The training examples.
        corruption: Gives the other run. Means and probes with `by` read the clean runs alone, and take `None`.
        patcher: The site, the layers, and one token or a list of them.
        method: `"das"` trains an orthonormal basis, so that swapping its span from the clean run into the corrupted
            one has an effect (Geiger et al.). `"mean"` is the difference of the two class means, or without `by` the
            mean of clean minus corrupted. `"probe"` is the weight vector of a logistic regression.
        rank: How many directions DAS finds in a cell.
        by: A column of the examples' `meta` with exactly two values.
        toward: The positive one of those. `Steer` needs it, unless they are truth values or numbers.
        target: What DAS aims at. `"whole"` is the distributions along the answer that swapping the whole activation
            gives. `"answer"` is the answer, as in the papers, which builds effects as well as finding them.
        steps: How many steps of Adam DAS takes.
        batch_size: How many examples each step has.
        learning_rate: Its peak, after a tenth of the steps.
        C: The inverse of a probe's penalty, as in scikit-learn. By default it is chosen by cross-validation.
        options: As for `patch_sweep`, without `checkpoint` and `distributed`. A model in half precision computes
            in float32 unless `precision="model"`.
    """
    check_options(find_directions, options, SearchOptions.__annotations__)
    search = Search(
        method=method,
        rank=rank,
        by=by,
        toward=plain_value(toward),
        target=target,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        C=C,
    )
    scored: dict[str, Metric] = {"loss": KLDivergence()} if method == "das" else {}  # so swaps go onward as in scoring
    return search_for(Request(model, task, labelled("corruption", [corruption]), scored, **options), patcher, search)


def check_directions(
    model: Model,
    task: Task,
    corruption: Corruption | Ablation,
    metric: Metric,
    subspaces: Subspaces,
    **options: Unpack[verbs.Options],
) -> SubspaceReport:
    """Test whether the model uses some subspaces.

    Each cell is swept three ways on the same examples: its subspace, its whole activation, and a random subspace of
    the same rank. A subspace explains an activation only if it does about what the whole does.

    Args:
        task: Preferably other examples than those that the subspaces were found on. The report says if they are not.
        subspaces: From `find_directions`.
        options: As for `patch_sweep`, and so are the other arguments. `seed` draws the random subspaces too.
    """
    check_options(check_directions, options, verbs.Options.__annotations__)
    if not isinstance(subspaces, Subspaces):
        raise PatchkitError(
            f"check_directions takes what find_directions gave, not a {type(subspaces).__name__}. The order is model, "
            "task, corruption, metric, subspaces."
        )
    if corruption is None:
        raise PatchkitError("A swap needs another run. Pass a corruption, such as SymmetricTokenReplacement().")
    swaps = verbs.patch_sweep(model, task, corruption, metric, _Swaps(subspaces, options.get("seed", 0)), **options)

    tokenizer = options.get("tokenizer")
    encoded = task.encode(Encoder(tokenizer_of(model) if tokenizer is None else tokenizer))
    kept = set(swaps.info["kept"])
    examples = [example for example in encoded.examples if example.index in kept]
    classified = None
    larger_class = 1.0
    if (by := subspaces.search.by) is not None and by in swaps.meta:
        is_positive = in_positive_class(examples, by, subspaces.origin.classes)
        classified = _read_as_positive(model, task, subspaces, swaps.info["kept"], options) == is_positive[:, None]
        larger_class = float(max(is_positive.mean(), 1 - is_positive.mean()))
    return SubspaceReport(
        _subspaces=subspaces,
        _swaps=swaps,
        _classified=classified,
        _larger_class=larger_class,
        _seen=len(seen_by(frozenset(subspaces.origin.prompts), examples)),
    )


@dataclass(frozen=True)
class _Swaps:
    """The patcher of all three swaps. In one sweep they share their examples, runs and precision."""

    subspaces: Subspaces
    seed: int

    def __call__(self, shape: Shape) -> Grid:
        places = self.subspaces._places
        found = self.subspaces(shape)
        random = swapping(places, places.random_bases(self.subspaces.search.rank, self.seed, "control"))

        def cell(swap: str, *labels: Label) -> Iterable[Patch]:
            if swap == "subspace":
                return found.cell(*labels)
            number = places.number(labels)
            return [random[number] if swap == "random" else places.patch(number)]

        return Grid({"swap": SWAPS, **found.coords}, cell)


def _read_as_positive(
    model: Model, task: Task, subspaces: Subspaces, kept: list[int], options: verbs.Options
) -> Bool[np.ndarray, "example cell"]:
    places = subspaces._places
    own_options = cast(verbs.RunOptions, {name: value for name, value in options.items() if name in _RUN_OPTIONS})
    at = cast(Positions, places.positions)
    swapped = task[kept]
    swapped.only_correct = False  # at a near tie, a second filtering could drop another example
    array = activations(model, swapped, places.site, at, layers=places.layers, **own_options)
    rows = array.values.reshape(len(kept), -1, places.width)
    classifiers = subspaces._fitted.classifiers
    return einsum(rows, classifiers[:, :-1], "example cell width, cell width -> example cell") + classifiers[:, -1] > 0
