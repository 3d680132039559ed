"""Where a generated text ends."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from patchkit.facts import Ending
from patchkit.planning.ragged import Ids
from patchkit.runtime.runner import Runner


def end_tokens(runner: Runner) -> list[int]:
    configured = getattr(getattr(runner.engine.model, "generation_config", None), "eos_token_id", [])
    return sorted(int(token) for token in {runner.encoder.tokenizer.eos_token_id, *np.ravel(configured)} - {None})


class Endings:
    def __init__(self, runner: Runner, stop: Sequence[str]) -> None:
        self._end_tokens = end_tokens(runner)
        self._speller = runner.encoder.speller
        self._stop = stop
        self._last_characters = {"\ufffd", *(string[-1] for string in stop)}  # the former may be a part of any

    def reached(self, said: Int[np.ndarray, "row step"]) -> Bool[np.ndarray, " row"]:
        has_ended = np.isin(said[:, -1], self._end_tokens)
        for row, piece in enumerate(self._speller.pieces(said[:, -1].tolist()) if self._stop else ()):
            if not self._last_characters.isdisjoint(piece):  # only then is the whole text worth decoding
                has_ended[row] = self.text(tuple(said[row].tolist()))[1] != "length"
        return has_ended

    def text(self, tokens: Ids) -> tuple[str, Ending]:
        """Without the end token or the stop string."""
        has_end_token = tokens[-1] in self._end_tokens
        text = self._speller.within_text(tokens[:-1] if has_end_token else tokens)
        if stops := [text.index(string) for string in self._stop if string in text]:
            return text[: min(stops)], "stop string"
        return text, "end token" if has_end_token else "length"
