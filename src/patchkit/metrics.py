"""Metrics: functions `(clean, corrupted, patched) -> values` that say how much a patch restored."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import ClassVar, Literal, NamedTuple, Protocol, cast

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from patchkit.errors import check_choice
from patchkit.facts import Info, TraitFacts


class Readout(Protocol):
    """What the model said in a batch of runs. Values are at least float32, and computed when first read."""

    @property
    def logprob(self) -> Float[Tensor, "*runs"]:
        """log P(answer), of the whole answer and summed over its alternatives."""

    @property
    def foil_logprob(self) -> Float[Tensor, "*runs"]:
        """log P(foil)."""

    @property
    def logit_diff(self) -> Float[Tensor, "*runs"]:
        """log P(answer) − log P(foil). For one-token answers it is the cheapest to read."""

    @property
    def logits(self) -> Float[Tensor, "*runs position vocabulary"]:
        """The logits at the positions that emit the answer."""


class Ratio(NamedTuple):
    """A metric's value as two parts, each averaged over draws and examples before they are divided."""

    numerator: Float[Tensor, "*runs"]
    denominator: Float[Tensor, "*runs"]


Metric = Callable[[Readout, Readout, Readout], Tensor | Ratio]


@dataclass(frozen=True)
class Traits:
    """What warnings and reports may assume of a metric. It declares them as `traits`, which a subclass inherits.

    Attributes:
        is_probability: The effect is a change in P(answer), which has little room near zero and one.
        divides_by: `"mean gap"` or `"gap"` is the logit difference that the corruption removes, over all examples or
            in each. `"probability"` is each example's corrupted P(answer).
        quantity: What figures call the thing that is restored or lost. By default they use the metric's label.
        is_divergence: The value is a fall in a divergence from the clean run. With no corruption, its rise is reported.
    """

    is_probability: bool = False
    divides_by: Literal["nothing", "mean gap", "gap", "probability", "unknown"] = "unknown"
    quantity: str | None = None
    is_divergence: bool = False


def traits_of(metric: Metric | None) -> Traits:
    while isinstance(metric, partial):
        metric = metric.func
    declared = getattr(metric, "traits", None)
    return declared if isinstance(declared, Traits) else Traits()


def traits_info(metric: Metric | None) -> Info:
    """The entry of a result's `info` that keeps its metric's traits."""
    return {"metric_traits": cast(TraitFacts, asdict(traits_of(metric)))}


@dataclass(frozen=True)
class Probability:
    """The gain in the answer's probability. Near zero it has no room to show a harmful component."""

    traits: ClassVar[Traits] = Traits(is_probability=True, divides_by="nothing", quantity="probability")

    def __call__(self, clean: Readout, corrupted: Readout, patched: Readout) -> Float[Tensor, "*runs"]:
        return patched.logprob.exp() - corrupted.logprob.exp()


@dataclass(frozen=True)
class LogitDifference:
    """The share of the logit difference between answer and foil that the patch restores.

    Attributes:
        normalize: `"mean"` divides the mean gain by the mean gap between the clean and corrupted runs.
            `"example"` divides run by run, which is unstable where the corruption is weak.
            `None` leaves the gain in logits.
    """

    normalize: Literal["mean", "example"] | None = "mean"

    def __post_init__(self) -> None:
        check_choice("normalize", self.normalize, ("mean", "example", None))

    @property
    def traits(self) -> Traits:
        if self.normalize is None:
            return Traits(divides_by="nothing", quantity="logit difference")
        return Traits(divides_by="mean gap" if self.normalize == "mean" else "gap", quantity="logit difference")

    def __call__(self, clean: Readout, corrupted: Readout, patched: Readout) -> Tensor | Ratio:
        gain = patched.logit_diff - corrupted.logit_diff
        if self.normalize is None:
            return gain
        gap = clean.logit_diff - corrupted.logit_diff
        return Ratio(gain, gap) if self.normalize == "mean" else gain / gap


@dataclass(frozen=True)
class Accuracy:
    """The gain in the share of runs whose answer beats the foil. With the corrupted share, interchange accuracy."""

    traits: ClassVar[Traits] = Traits(divides_by="nothing", quantity="accuracy")

    def __call__(self, clean: Readout, corrupted: Readout, patched: Readout) -> Float[Tensor, "*runs"]:
        return _wins(patched) - _wins(corrupted)


@dataclass(frozen=True)
class StolfoRelative:
    """The mean of the answer's relative rise and the foil's relative fall (Stolfo et al.).

    It divides by the answer's corrupted probability, so a few examples can carry the whole mean.
    """

    traits: ClassVar[Traits] = Traits(divides_by="probability", quantity="relative probability")

    def __call__(self, clean: Readout, corrupted: Readout, patched: Readout) -> Float[Tensor, "*runs"]:
        rise = _precise(patched.logprob) - _precise(corrupted.logprob)
        fall = _precise(corrupted.foil_logprob) - _precise(patched.foil_logprob)
        return (rise.expm1() + fall.expm1()) / 2


@dataclass(frozen=True)
class KLDivergence:
    """How much the patch lowers the KL divergence from the clean run, where the answer is emitted."""

    traits: ClassVar[Traits] = Traits(divides_by="nothing", quantity="KL divergence", is_divergence=True)

    def __call__(self, clean: Readout, corrupted: Readout, patched: Readout) -> Float[Tensor, "*runs"]:
        # The clean run's entropy stands in both divergences and cancels.
        gain = patched.logits.log_softmax(-1) - corrupted.logits.log_softmax(-1)
        return reduce(clean.logits.softmax(-1) * gain, "... position vocabulary -> ...", "sum")


def without_gap(metric: Metric) -> Metric:
    """The metric for a sweep with no corruption, where a logit difference has no gap to be a share of."""
    return replace(metric, normalize=None) if isinstance(metric, LogitDifference) else metric


def _wins(runs: Readout) -> Float[Tensor, "*runs"]:
    """1 or 0. NaN stays NaN, for the sweep to refuse."""
    gap = runs.logit_diff.detach()  # so that attribution refuses it
    return (gap > 0).to(gap.dtype).where(~gap.isnan(), gap)


def _precise(values: Float[Tensor, "*runs"]) -> Float[Tensor, "*runs"]:
    # On the CPU, because not every accelerator has float64.
    return values.cpu().to(torch.float64)
