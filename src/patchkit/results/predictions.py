"""What a model says in the clean, corrupted and patched runs, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from patchkit.display import DisplayBlock, Displayed, TextTable, number

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_SHOWN = 10


class Prediction(NamedTuple):
    """One run of one example.

    Attributes:
        top: The likeliest next tokens, each with its probability.
        text: The continuation with any end token, if one was asked for.
    """

    top: list[tuple[str, float]]
    text: str | None


@dataclass(frozen=True, repr=False)
class Predictions(Displayed):
    """What `predict` returns. `predictions["patched"][i]` is that run's `Prediction` for the i-th kept example.

    With `draws=`, each example stands that many times in a row, here and in the three lists.

    Attributes:
        examples: The kept examples' indices in the task.
        prompts: Their prompts.
        answers: Their answers, or `None`.
        runs: The predictions under `"clean"`, and under `"corrupted"` and `"patched"` where those ran.
    """

    examples: list[int]
    prompts: list[str]
    answers: list[str | None]
    runs: dict[str, list[Prediction]]

    def __getitem__(self, run: str) -> list[Prediction]:
        return self.runs[run]

    def to_pandas(self) -> "DataFrame":
        """A DataFrame with a row for each example, run and token, and for each draw if there are several."""
        from patchkit.results.text_table import TextFrame

        rows = [
            (self.examples[row], self.prompts[row], run, rank, token, probability, prediction.text)
            for run, predictions in self.runs.items()
            for row, prediction in enumerate(predictions)
            for rank, (token, probability) in enumerate(prediction.top, 1)
        ]
        frame = TextFrame(rows, columns=["example", "prompt", "run", "rank", "token", "probability", "text"])
        if len(set(self.examples)) < len(self.examples):
            frame.insert(3, "draw", frame.groupby(["example", "run", "rank"]).cumcount())
        return frame

    def _blocks(self) -> Sequence[DisplayBlock]:
        blocks: list[DisplayBlock] = []
        for row, index in enumerate(self.examples[:_MOST_SHOWN]):
            answer = "" if self.answers[row] is None else f", with the answer {self.answers[row]!r}"
            blocks.append(f"Example {index}: {self.prompts[row]!r}{answer}")
            blocks.append(_table({run: predictions[row] for run, predictions in self.runs.items()}))
        more = len(self.examples) - _MOST_SHOWN
        if more > 0:
            blocks.append(f"{more:,} more examples are in to_pandas().")
        return blocks


def _table(runs: dict[str, Prediction]) -> TextTable:
    """Texts are long, so each gets a line. Tokens stand side by side."""
    if any(own.text is not None for own in runs.values()):
        return TextTable(["run", "continuation"], [[run, repr(own.text)] for run, own in runs.items()])
    columns = [[f"{token!r} {number(share)}" for token, share in own.top] for own in runs.values()]
    return TextTable(list(runs), list(zip(*columns, strict=True)))
