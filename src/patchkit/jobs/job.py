"""From a request to a job that is ready to run. Everything is checked in the order of its cost."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from random import Random

from patchkit.ablations import ResampleAblation
from patchkit.bases import Basis
from patchkit.corruptions import SymmetricTokenReplacement
from patchkit.errors import PatchkitError
from patchkit.jobs.fit import check_fit, check_tokenizer
from patchkit.jobs.patch_checks import check_answers_are_reached, check_patches
from patchkit.jobs.request import Request
from patchkit.jobs.setup import first_engine, tiers_to_try, use_eager_attention
from patchkit.jobs.studies import MakeStudy, Setting, Study
from patchkit.jobs.values import Values
from patchkit.models.borrowing import borrowed
from patchkit.models.loading import Model, language_model, tokenizer_of
from patchkit.naming import describe
from patchkit.patchers import Shape
from patchkit.runtime import cases as positions
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.cells import Cells, compile_cells
from patchkit.runtime.corrupting import Corrupter
from patchkit.runtime.engine import PADDED, Engine, Tier
from patchkit.runtime.patching import Patching
from patchkit.runtime.ranks import Ranks, joined
from patchkit.runtime.trials import try_basis
from patchkit.sites import Tap
from patchkit.tasks.encoding import Encoded, EncodedTask
from patchkit.tasks.task import Task
from patchkit.tasks.tokenizing import Encoder
from patchkit.values import Condition


@dataclass(frozen=True)
class Job:
    request: Request
    ranks: Ranks
    encoder: Encoder
    encoded: EncodedTask
    dropped: dict[int, str]  # the examples that their text rules out, by index, each with its reason
    cases: list[Case]  # the others, not yet corrupted
    corrupter: Corrupter
    reads_counterfactuals: bool
    setting: Setting
    study: Study
    patching: Patching
    values: Values
    engine: Engine  # with every shortcut that the request allows, and no tables yet
    tiers: list[Tier]  # to try in turn

    def with_tables(self, engine: Engine) -> Engine:
        """Means are of whole prompts through the whole model, as the audit of `engine` runs them."""
        tier = PADDED if engine.tier is PADDED else engine.reference.tier
        return replace(engine, tables=self.values.tables(replace(engine, tier=tier), self.ranks))

    @cached_property
    def _resampled(self) -> list[list[ResampleAblation]]:
        return [self.patching.donors_under(number) for number in range(len(self.request.corruptions))]

    def corrupted(self, case: Case) -> Case:
        samples = self.corrupter.samples(case.example)
        if self.engine.sites.reads_token_ids:
            self._check_is_text(case.example, samples)
        if any(self._resampled):
            samples = list(self._with_donors(case.example, samples))
        return case._replace(samples=samples)

    def _check_is_text(self, example: Encoded, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if sample.noise is not None or sample.embeddings is not None:
                raise PatchkitError(
                    f"{example.name}: {list(self.request.corruptions)[sample.corruption]} changes embeddings, but this "
                    "model also reads the token ids elsewhere, so the clean prompt would leak through. Use "
                    "SymmetricTokenReplacement, or a corruption that returns prompt.embed(tokens)."
                )

    def _with_donors(self, example: Encoded, samples: Sequence[Sample]) -> Iterator[Sample]:
        """Draws that were alike now differ in the prompts that they resample from."""
        seeds, draws = list(self.corrupter.seeds(example)), [0] * len(self._resampled)
        for sample in samples:
            if not (ablations := self._resampled[sample.corruption]):
                yield sample
                continue
            for _ in range(round(sample.weight * len(seeds))):
                donors = {
                    ablation: self._donor(example, ablation, seeds[draws[sample.corruption]]) for ablation in ablations
                }
                draws[sample.corruption] += 1
                yield sample._replace(weight=1 / len(seeds), donors=donors)

    def _donor(self, example: Encoded, ablation: ResampleAblation, seed: int) -> Encoded:
        rng, reference = Random(seed), self.patching.reference(ablation.over)
        if (drawn := rng.choice(reference)).tokens != example.tokens:
            return drawn
        if not (others := [other for other in reference if other.tokens != example.tokens]):
            raise PatchkitError(
                f"{example.name}: {describe(ablation, brief=True)} has no other prompt to draw. Add examples, or "
                "give over=."
            )
        return rng.choice(others)

    def signatures(self, case: Case) -> list[float]:
        """Of a corrupted case, one for each corruption."""
        return [self.corrupter.signature(case.example, case.samples, n) for n in range(len(self.request.corruptions))]


@contextmanager
def prepared(request: Request, make_study: MakeStudy, *, extra_tokens: int = 0) -> Iterator[Job]:
    """The job, for as long as the model is borrowed. `extra_tokens` will be run after each prompt."""
    model = language_model(request.model)
    with joined(request.distributed) as ranks, borrowed(model), ExitStack() as stack:
        yield _prepare(request, make_study, model, ranks, stack, extra_tokens)


def _prepare(
    request: Request, make_study: MakeStudy, model: Model, ranks: Ranks, stack: ExitStack, extra_tokens: int
) -> Job:
    task, encoder = request.task, Encoder(tokenizer_of(model) if request.tokenizer is None else request.tokenizer)
    encoded = task.encode(encoder)
    check_fit(model, encoded.examples, max(extra_tokens, task.only_correct is True))
    check_tokenizer(model, encoder.tokenizer, encoded.examples)

    draws = int(request.draws or (10 if len(encoded.examples) < 20 else 1))
    corrupter = Corrupter(model, encoded.examples, request.corruptions, draws, request.seed, task.skip_unaligned)
    dropped = encoded.invalid | corrupter.screen()
    examples, reads_counterfactuals = _left(encoded, dropped), corrupter.counterfactuals_read > 0

    engine = first_engine(request, model, examples, stack)
    shape = Shape(engine.sites, frozenset(len(example.tokens) for example in examples), partial(_count_units, engine))
    if request.given:
        engine = replace(engine, given=compile_cells([("given=", request.given)], shape, [Condition()], is_scored=True))
    is_unequal = reads_counterfactuals and not all(example.has_equal_lengths for example in examples)
    setting = Setting(request, engine, shape, examples, is_unequal, stack)
    study = make_study(setting)
    engine = replace(engine, sites=study.sites)
    if reads_counterfactuals and task.skip_unaligned:
        dropped |= _shifted_spans(examples, study.exact.cells)
        examples = _left(encoded, dropped)

    @cache
    def reference(over: Task | None) -> Sequence[Encoded]:
        check_fit(model, prompts := (encoded if over is None else over.encode(encoder)).examples, 0)
        return prompts

    displaced = [example for example in examples if reads_counterfactuals and not example.lines_up]
    patching = Patching(
        study.cells,
        engine.given,
        examples,
        displaced,
        reference,
        is_scored=bool(request.metrics),
        only_replaces_tokens=all(type(part) is SymmetricTokenReplacement for part in request.corruptions.values()),
        generates=extra_tokens > 1,
    )
    check_patches(patching)
    values = Values(patching, engine, len(task))
    values.check()
    check_answers_are_reached(patching)
    if any(tap.site == "pattern" for use in patching.uses for tap in use.taps):
        use_eager_attention(engine, examples, stack)
    cases = [Case(example, example.answers, example.foils) for example in examples]
    lengths = [len(own) for e in examples for own in (e.tokens, e.counterfactual or e.tokens)]
    lengths += [len(e.tokens) for prompts in patching.references.values() for e in prompts]
    longest_answer = max(len(option) for case in cases for option in case.answers + case.foils)
    tiers = tiers_to_try(engine, min(lengths), max(lengths) + longest_answer + extra_tokens)
    return Job(
        request,
        ranks,
        encoder,
        encoded,
        dropped,
        cases,
        corrupter,
        reads_counterfactuals,
        setting,
        study,
        patching,
        values,
        engine,
        tiers,
    )


def _left(encoded: EncodedTask, dropped: dict[int, str]) -> list[Encoded]:
    if not (examples := [example for example in encoded.examples if example.index not in dropped]):
        raise PatchkitError(
            f"No example is left: none of the {len(encoded.examples)} has a counterfactual whose tokens line up with "
            "its "
            "own. Look at task.show(model) and choose others, leave skip_unaligned out, or use GaussianNoise."
        )
    return examples


def _count_units(engine: Engine, basis: Basis, site: str, layer: int) -> int:
    place = engine.sites.places[tap := Tap(site, layer)]
    return try_basis(engine, basis, tap).shape[1] - place.units * place.features


def _shifted_spans(examples: Sequence[Encoded], cells: Cells) -> dict[int, str]:
    """The examples in which a span's positions hold other words in the counterfactual."""

    def spans(example: Encoded) -> Iterator[str]:
        named = (at for where in cells.wheres for at in positions.named(example, where))
        return (at for at in named if isinstance(at, str) and at not in ("last", "all"))

    return {e.index: "shifted words" for e in examples if e.shifted and any(map(e.splits_shift, spans(e)))}
