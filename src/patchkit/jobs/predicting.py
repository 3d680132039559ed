"""What the model says in each run: the likeliest next tokens, and a continuation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patchkit.errors import check_count
from patchkit.facts import CLEAN, CORRUPTED
from patchkit.jobs.looks import patches_of
from patchkit.jobs.precision import fit_for_looking
from patchkit.jobs.preparing import opened, with_patches
from patchkit.jobs.request import Request
from patchkit.jobs.same_call import check_same_arguments
from patchkit.jobs.selection import select
from patchkit.jobs.text_precision import decide
from patchkit.methods.exact import Exact
from patchkit.methods.generation.generator import Continuation, Generator, TextKey, Texts
from patchkit.patchers import Patch
from patchkit.results.predictions import Prediction, Predictions
from patchkit.runtime.cases import Case
from patchkit.runtime.runner import Runner
from patchkit.tasks.tokenizing import Encoder
from patchkit.text_score import Decoding

_NEXT_TOKEN = Decoding(new_tokens=1)


def read_predictions(request: Request, patches: Sequence[Patch] | Patch, top: int, decoding: Decoding) -> Predictions:
    check_count("top", top)
    patches = patches_of(request, patches)
    runs = {"clean": CLEAN}
    if request.direction == "denoise":
        runs["corrupted"] = CORRUPTED
    if patches:
        runs["patched"] = 0
    cells = [*runs.values()]

    with opened(request, new_tokens=decoding.new_tokens) as runner:
        check_same_arguments(runs, top, decoding)
        patcher = Exact(runner.compile([("patches=", patches)]), request.direction) if patches else None
        runner = with_patches(runner, [patcher.cells] if patcher else [])

        def probabilities(runner: Runner, cases: Sequence[Case]) -> list[np.ndarray]:
            texts = _written(Generator(runner, _NEXT_TOKEN, patcher, top), cases, cells[-1:])
            return [texts[key].top[0] for key in sorted(texts)]  # type: ignore[index]

        def on_tier(runner: Runner) -> Predictions:
            looking = fit_for_looking(runner, request.precision, probabilities)
            cases = select(looking).kept(looking)
            texts = None
            writer = Generator(runner, decoding, patcher, top)
            if decoding.new_tokens:
                writer = _in_fit_precision(writer, cases, cells, request.precision)
                texts = _written(writer, cases, cells)
            tops = texts
            if tops is None or writer.runner.engine.arithmetic.is_reduced > looking.engine.arithmetic.is_reduced:
                tops = _written(Generator(looking, _NEXT_TOKEN, patcher, top), cases, cells)
            return _predictions(runner, cases, runs, tops, texts)

        return runner.on_fastest_tier(on_tier)


def _in_fit_precision(writer: Generator, cases: Sequence[Case], cells: Sequence[int], precision: str) -> Generator:
    if not writer.runner.engine.arithmetic.is_reduced or precision == "model":
        return writer
    if not decide(writer, cases, cells, precision).float32:
        return writer
    return replace(writer, runner=writer.runner.in_float32().with_tables_filled())


def _written(generator: Generator, cases: Sequence[Case], cells: Sequence[int]) -> Texts:
    texts = Texts()
    total = len(cases) * len(cells) * sum(generator.draws) * generator.decoding.new_tokens
    with generator.runner.progress("Running", total) as advance:
        generator.fill(texts, cases, cells, advance=advance)
    return texts


def _predictions(
    runner: Runner, cases: Sequence[Case], runs: dict[str, int], tops: Texts, texts: Texts | None
) -> Predictions:
    encoder = runner.encoder
    rows = [(case.example, draw) for case in cases for draw in range(runner.corrupter.draws)]

    def prediction(key: TextKey) -> Prediction:
        top = _of_draw(tops, key).top
        assert top is not None
        shares, tokens = top
        likeliest = list(zip(encoder.pieces(tokens.astype(int).tolist()), shares.tolist(), strict=True))
        return Prediction(likeliest, None if texts is None else _shown(encoder, _of_draw(texts, key)))

    return Predictions(
        examples=[example.index for example, _ in rows],
        prompts=[example.prompt for example, _ in rows],
        answers=[encoder.decode(example.answers[0]) if example.answers else None for example, _ in rows],
        runs={
            name: [prediction(TextKey(example.index, 0, draw, cell)) for example, draw in rows]
            for name, cell in runs.items()
        },
    )


def _of_draw(texts: Texts, key: TextKey) -> Continuation:
    """Where nothing is random, the first draw stands for all."""
    return texts.get(key) or texts[key._replace(draw=0)]


def _shown(encoder: Encoder, continuation: Continuation) -> str:
    """With its end token."""
    has_end_token = continuation.ending == "end token"
    return encoder.speller.within_text(continuation.tokens) if has_end_token else continuation.text
