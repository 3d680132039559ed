"""A task: examples, and the rules for keeping them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from patchkit.errors import PatchkitError, check_count
from patchkit.models.loading import Tokenizer, tokenizer_of
from patchkit.tasks.encoding import Encoded, Encoder
from patchkit.tasks.example import Example
from patchkit.tasks.pairing import paired
from patchkit.tasks.preview import Preview
from patchkit.tasks.template import fill_rows


class Task:
    """The examples of a behaviour.

    Args:
        examples: A list of `Example`.
        only_correct: Keep only the examples whose greedy continuation is the answer, and does not run on
            into a longer word or number.
        skip_unaligned: Where a corruption reads the counterfactual, drop and count the examples that have
            none of the prompt's token count, rather than refuse.
    """

    def __init__(
        self, examples: Iterable[Example], *, only_correct: bool = False, skip_unaligned: bool = False
    ) -> None:
        self._given = tuple(examples) if isinstance(examples, Iterable) else (examples,)
        if not self._given:
            raise PatchkitError("A task needs at least one example. Pass a list of Example(prompt, answer).")
        for index, example in enumerate(self._given):
            if not isinstance(example, Example):
                raise PatchkitError(
                    f"Item {index} of the task is {example!r}, not an Example. Write Example(prompt, answer), "
                    "or use Task.from_template for rows of data."
                )
        self.name = "Task"
        self.only_correct, self.skip_unaligned = only_correct, skip_unaligned

    @staticmethod
    def from_template(
        prompt: str,
        answer: str | Sequence[str],
        rows: Any,
        *,
        key: str | Sequence[str],
        seed: int = 0,
        separator: str | None = None,
        only_correct: bool = False,
        skip_unaligned: bool = False,
    ) -> "Task":
        """Make an example of each row. Every column in the prompt becomes a span of that name.

        A row's counterfactual and foil come from another row with a different key and answer, the same
        other prompt columns and, where there is one, the same token count.

        Args:
            prompt: A format string, such as `"The capital of {country} is"`.
            answer: A format string, or a list of them for alternatives. A cell may hold a list as well.
            rows: A list of dicts, a pandas DataFrame or a `datasets.Dataset`.
            key: The column, or columns, that decide the answer.
            seed: Chooses among the possible counterfactuals.
            separator: As for `Example`.
            only_correct: As for `Task`.
            skip_unaligned: As for `Task`.
        """
        filled = fill_rows(prompt, answer, rows, key, separator)
        return DrawnTask(
            f"from_template({prompt!r}, {answer!r}, key={key!r}, seed={seed})",
            len(filled),
            lambda encoder: paired(filled, lambda _, other: other.example.prompt, encoder, seed),
            only_correct=only_correct,
            skip_unaligned=skip_unaligned,
        )

    @property
    def examples(self) -> tuple[Example, ...]:
        """The examples. Those of a built-in or template task follow the tokenizer of its latest sweep or `show`."""
        return self._given or self._draw(None)

    def _draw(self, encoder: Encoder | None) -> tuple[Example, ...]:
        return self._given

    def encode(self, encoder: Encoder) -> list[Encoded]:
        return encoder.encode_all(self._draw(encoder))

    def show(self, model_or_tokenizer: Tokenizer, n: int = 5) -> Preview:
        """Show how the first `n` examples are tokenized, with spans, counterfactual and answers marked."""
        check_count("n", n)
        source = model_or_tokenizer
        encoder = Encoder(tokenizer_of(source) if hasattr(source, "get_input_embeddings") else source)
        return Preview(self.encode(encoder), encoder, n)

    def __len__(self) -> int:
        return len(self._given)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __getitem__(self, index: Any) -> Any:
        return self.examples[index]

    def __repr__(self) -> str:
        return (
            f"<{self.name}: {len(self)} examples, only_correct={self.only_correct}, "
            f"skip_unaligned={self.skip_unaligned}>"
        )


class DrawnTask(Task):
    """A task whose examples are drawn once the tokenizer is known."""

    def __init__(
        self,
        name: str,
        size: int,
        draw: Callable[[Encoder | None], Iterable[Example]],
        *,
        only_correct: bool,
        skip_unaligned: bool = False,
    ) -> None:
        check_count("The number of examples", size)
        self.name, self._size, self._drawer, self._given = name, size, draw, ()
        self.only_correct, self.skip_unaligned = only_correct, skip_unaligned

    def _draw(self, encoder: Encoder | None) -> tuple[Example, ...]:
        self._given = tuple(self._drawer(encoder))
        return self._given

    def __len__(self) -> int:
        return self._size
