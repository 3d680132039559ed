"""From a request to a job that is ready to run. Everything is checked in the order of its cost."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random

from patchkit.ablations import Ablation, ResampleAblation
from patchkit.bases import Basis
from patchkit.errors import PatchkitError
from patchkit.jobs.fit import check_fit, check_tokenizer, shifted_spans
from patchkit.jobs.ranks import Ranks, joined
from patchkit.jobs.request import Request
from patchkit.jobs.setup import first_engine, tiers_to_try, use_eager_attention
from patchkit.jobs.studies import DrawUp, Setting, Study
from patchkit.jobs.values import Values
from patchkit.models.borrowing import borrowed
from patchkit.models.loading import Model, language_model, tokenizer_of
from patchkit.naming import describe
from patchkit.patchers import Shape
from patchkit.planning.cells import compile_cells
from patchkit.planning.taps import Tap
from patchkit.runtime.cases import Case, Sample
from patchkit.runtime.engine import Engine
from patchkit.runtime.inputs import Corrupter
from patchkit.runtime.tiers import Tier
from patchkit.runtime.trials import try_basis
from patchkit.tasks.encoding import Encoded, EncodedTask, Encoder
from patchkit.tasks.task import Task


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
    values: Values
    engine: Engine  # with every shortcut that the request allows, and no tables yet
    tiers: list[Tier]  # to try in turn

    def with_tables(self, engine: Engine) -> Engine:
        """Means are of whole prompts through the whole model, so they need no audit."""
        reference = replace(engine, tier=self.engine.on(self.tiers[0]).reference.tier)
        return replace(engine, tables=self.values.tables(reference, self.ranks))

    def corrupted(self, case: Case) -> Case:
        samples = self.corrupter.samples(case.example) or [Sample(0, 1.0)]
        if self.engine.sites.reads_token_ids:
            self._check_is_text(case.example, samples)
        if any(self.values.resampled):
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
        seeds, draws = list(self.corrupter.seeds(example)), [0] * len(self.values.resampled)
        for sample in samples:
            if not (ablations := self.values.resampled[sample.corruption]):
                yield sample
                continue
            for _ in range(round(sample.weight * len(seeds))):
                donors = {
                    ablation: self._donor(example, ablation, seeds[draws[sample.corruption]]) for ablation in ablations
                }
                draws[sample.corruption] += 1
                yield sample._replace(weight=1 / len(seeds), donors=donors)

    def _donor(self, example: Encoded, ablation: ResampleAblation, seed: int) -> Encoded:
        rng, reference = Random(seed), self.values.reference(ablation.over)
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
def prepared(request: Request, draw_up: DrawUp, *, extra_tokens: int = 0) -> Iterator[Job]:
    """The job, for as long as the model is borrowed. `extra_tokens` will be run after each prompt."""
    model = language_model(request.model)
    with joined(request.distributed) as ranks, borrowed(model), ExitStack() as stack:
        yield _prepare(request, draw_up, model, ranks, stack, extra_tokens)


def _prepare(request: Request, draw_up: DrawUp, model: Model, ranks: Ranks, stack: ExitStack, extra_tokens: int) -> Job:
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
        engine = replace(engine, given=compile_cells([("given=", request.given)], shape, merge=False))
    is_unequal = reads_counterfactuals and not all(example.aligned for example in examples)
    setting = Setting(request, engine, shape, examples, is_unequal, stack)
    study = draw_up(setting)
    engine = replace(engine, sites=study.sites)
    if reads_counterfactuals and task.skip_unaligned:
        dropped |= shifted_spans(examples, study.exact.cells)
        examples = _left(encoded, dropped)

    @cache
    def reference(over: Task | None) -> Sequence[Encoded]:
        check_fit(model, prompts := (encoded if over is None else over.encode(encoder)).examples, 0)
        return prompts

    displaced = [example for example in examples if reads_counterfactuals and not example.lines_up]
    values = Values(
        study.cells, engine, request.base_direction, _sample_kinds(request), examples, displaced, reference, len(task)
    )
    values.check()
    if any(tap.site == "pattern" for use in values.uses for tap in use.taps):
        use_eager_attention(engine, examples, stack)
    cases = [Case(example, example.answers, example.foils) for example in examples]
    lengths = [len(own) for e in examples for own in (e.tokens, e.counterfactual or e.tokens)]
    lengths += [len(e.tokens) for use in values.uses if hasattr(use.origin, "over") for e in reference(use.origin.over)]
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


def _sample_kinds(request: Request) -> list[Sample]:
    kinds = [
        Sample(number, 1.0, ablation=part) if isinstance(part, Ablation) else Sample(number, 1.0, tokens=())
        for number, part in enumerate(request.corruptions.values())
    ]
    return kinds or [Sample(0, 1.0)]
