"""A task: examples, and the rules for keeping them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakKeyDictionary

from patchkit.errors import PatchkitError, check_choice, check_count, is_integer
from patchkit.facts import TaskFacts
from patchkit.models.loading import Tokenizer, tokenizer_of
from patchkit.tasks.encoding import Encoded, EncodedTask, TaskRow, resolve_all
from patchkit.tasks.example import Example, Invalid, screen
from patchkit.tasks.pairing import paired
from patchkit.tasks.preview import Preview
from patchkit.tasks.tables import PairColumns, fill_rows
from patchkit.tasks.text import ExampleError, TextOrTokens, plain
from patchkit.tasks.tokenizing import Encoder

OnlyCorrect = bool | Literal["over_foil"]
Draw = Callable[[Encoder | None], Sequence[TaskRow]]
_Rows = tuple[Example | Invalid, ...]

_HOW_TO_LIST = "Write Example(prompt, answer), or use Task.from_pairs or Task.from_template for rows of data."


class _Remembered(NamedTuple):
    state: object  # of the tokenizer, and of skip_invalid and align
    rows: _Rows
    encoded: EncodedTask


# Kept beside the tasks and not in them, so that a pickle or a copy carries no tokenizer.
_REMEMBERED: WeakKeyDictionary["Task", WeakKeyDictionary[Tokenizer, _Remembered]] = WeakKeyDictionary()


class Task:
    """The examples of a behaviour. A slice, a list of indices or a mask gives a task of those rows.

    Args:
        examples: A list of `Example`. A prompt by itself stands for an example with no answer.
        only_correct: Keep only the examples whose greedy continuation is the answer, and does not run on
            into a longer word or number. `"over_foil"` keeps those whose answer is likelier than their foil.
        skip_unaligned: Where a corruption reads the counterfactual, drop and count the examples that have
            none of the prompt's token count, rather than refuse.
        skip_invalid: Drop and count the examples that cannot be scored, rather than refuse. The others keep
            their indices.
        align: Where prompt and counterfactual do not line up, pair their tokens rather than refuse. Unchanged
            words pair with themselves, changed words from their ends, and a token with no partner is not patched.
    """

    def __init__(
        self,
        examples: Iterable[Example | TextOrTokens],
        *,
        only_correct: OnlyCorrect = False,
        skip_unaligned: bool = False,
        skip_invalid: bool = False,
        align: bool = False,
    ) -> None:
        self._given = _as_rows(examples, skip=skip_invalid)
        self._set_name("Task")
        self._set_rules(only_correct, skip_unaligned, skip_invalid, align)

    @property
    def name(self) -> str:
        """What made the task. Set it to a name of your own, which methods paragraphs then quote."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._set_name(name)
        self.facts["name"] = name.partition("[")[0]

    def _set_name(self, name: str) -> None:
        self._name = name
        self.facts = TaskFacts(built_in=None, name=None, settings={}, is_part="[" in name)

    def _set_rules(self, only_correct: OnlyCorrect, skip_unaligned: bool, skip_invalid: bool, align: bool) -> None:
        check_choice("only_correct", only_correct, (False, True, "over_foil"))
        check_choice("align", align, (False, True))
        self.align = bool(align)
        self.only_correct = only_correct
        self.skip_unaligned = skip_unaligned
        self.skip_invalid = skip_invalid

    @staticmethod
    def from_pairs(
        rows: object,
        *,
        prompt: str,
        counterfactual: str | None = None,
        answer: str | Sequence[str] | None = None,
        foil: str | Sequence[str] | None = None,
        spans: Mapping[str, str] | Sequence[str] | None = None,
        token_ids: bool = False,
        separator: str | None = None,
        only_correct: OnlyCorrect = False,
        skip_unaligned: bool = False,
        skip_invalid: bool = False,
        align: bool = False,
    ) -> "Task":
        """Make an example of each row of a table that holds both prompts. Its columns become the example's `meta`.

        Args:
            rows: A list of dicts, a pandas DataFrame or a `datasets.Dataset`.
            prompt: The column of prompts.
            counterfactual: The column of counterfactuals, if there is one.
            answer: The column of answers, if there is one, or several for alternatives. A cell may hold a list as well.
            foil: The same, for foils.
            spans: Columns that hold a span's words or character range, as a list or as `{span: column}`.
            token_ids: Whether answers and foils are token ids. A list then holds alternatives of one token
                each, or lists of ids for longer ones. A prompt may be text or a list of ids.
            separator: As for `Example`. With `""`, cells keep the spaces around them.
            only_correct: As for `Task`.
            skip_unaligned: As for `Task`.
            skip_invalid: As for `Task`.
            align: As for `Task`.
        """
        columns = PairColumns(prompt, counterfactual, answer, foil, spans, token_ids, separator)
        examples: list[Any] = columns.read(rows, skip=skip_invalid)
        task = Task(
            examples, only_correct=only_correct, skip_unaligned=skip_unaligned, skip_invalid=skip_invalid, align=align
        )
        task._set_name(f"from_pairs({prompt=}, {counterfactual=}, {answer=}, {foil=})")
        return task

    @staticmethod
    def from_template(
        prompt: str,
        answer: str | Sequence[str] | None,
        rows: object,
        *,
        key: str | Sequence[str],
        seed: int = 0,
        separator: str | None = None,
        only_correct: OnlyCorrect = False,
        skip_unaligned: bool = False,
        skip_invalid: bool = False,
        align: bool = False,
    ) -> "Task":
        """Make an example of each row. Every column in the prompt becomes a span of that name.

        A row's counterfactual and foil come from another row with a different key and answer, the same
        other prompt columns and, where there is one, the same token count. A row's columns become its `meta`.

        Args:
            prompt: A format string, such as `"The capital of {country} is"`.
            answer: A format string, a list of them for alternatives, or `None`. A cell may hold a list as well.
            rows: A list of dicts, a pandas DataFrame or a `datasets.Dataset`.
            key: The column, or columns, that decide the answer.
            seed: Chooses among the possible counterfactuals.
            separator: As for `Example`.
            only_correct: As for `Task`.
            skip_unaligned: As for `Task`.
            skip_invalid: As for `Task`.
            align: As for `Task`.
        """
        filled = fill_rows(prompt, answer, rows, key, separator, skip=skip_invalid)
        return DrawnTask(
            f"from_template({prompt!r}, {answer!r}, key={key!r}, seed={seed})",
            len(filled),
            lambda encoder: paired(filled, encoder, seed),
            only_correct=only_correct,
            skip_unaligned=skip_unaligned,
            skip_invalid=skip_invalid,
            align=align,
        )

    @property
    def examples(self) -> tuple[Example, ...]:
        """The examples. Those of a built-in or template task follow the tokenizer of its latest sweep or `show`."""
        return tuple(row for row in self._rows() if isinstance(row, Example))

    def _rows(self) -> _Rows:
        return self._given

    def _resolve(self, encoder: Encoder) -> Sequence[Encoded | Invalid]:
        return resolve_all(self._given, encoder)

    def encode(self, encoder: Encoder) -> EncodedTask:
        """The task as tokens. The work is done once for a tokenizer, and again if that has changed."""
        if not len(self):
            raise PatchkitError(f"{self.name} has no examples. Choose at least one row.")
        remembered = _REMEMBERED.setdefault(self, WeakKeyDictionary())
        tokenizer = encoder.tokenizer
        state = encoder.state(), self.skip_invalid, self.align
        if tokenizer not in remembered or remembered[tokenizer].state != state:
            rows = self._resolve(Encoder(tokenizer))  # the given encoder may know texts from before a change
            examples = [row for row in rows if isinstance(row, Encoded)]
            if self.align:
                examples = [replace(example, align=True) for example in examples]
            merged = sum(example.merged for example in examples)
            encoded = EncodedTask(examples, screen(rows, skip=self.skip_invalid), merged)
            remembered[tokenizer] = _Remembered(state, self._given, encoded)
        _, self._given, encoded = remembered[tokenizer]
        return encoded

    def show(self, model_or_tokenizer: Tokenizer, n: int = 5) -> Preview:
        """Show how the first `n` examples are tokenized, with spans, counterfactual and answers marked."""
        check_count("n", n)
        source = model_or_tokenizer
        encoder = Encoder(tokenizer_of(source) if hasattr(source, "get_input_embeddings") else source)
        return Preview(self.encode(encoder), n)

    def __len__(self) -> int:
        return len(self._given)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __getitem__(self, index: Any) -> Any:
        index = plain(index)
        if not is_integer(index):
            rows, label = _chosen_rows(index, len(self))
            part = self._part(rows)
            part._name = f"{self.name}[{label}]"
            part.facts = self.facts | {"is_part": True}
            return part
        row = self._rows()[index]
        if isinstance(row, Invalid):
            raise PatchkitError(f"The task has no example {index}. {row.message}")
        return row

    def _part(self, rows: list[int]) -> Self:
        part = copy(self)
        part._given = tuple(self._given[row] for row in rows) if self._given else ()
        return part

    def __repr__(self) -> str:
        return (
            f"<{self.name}: {len(self)} examples, only_correct={self.only_correct!r}, "
            f"skip_unaligned={self.skip_unaligned}, skip_invalid={self.skip_invalid}, align={self.align}>"
        )


class DrawnTask(Task):
    """A task whose examples are drawn once the tokenizer is known."""

    def __init__(
        self,
        name: str,
        size: int,
        draw: Draw,
        *,
        only_correct: OnlyCorrect,
        skip_unaligned: bool = False,
        skip_invalid: bool = False,
        align: bool = False,
    ) -> None:
        check_count("The number of examples", size)
        self._size = size
        self._drawer = draw
        self._given = ()
        self._set_name(name)
        self._set_rules(only_correct, skip_unaligned, skip_invalid, align)

    def _rows(self) -> _Rows:
        if not self._given:
            self._draw(None)
        return self._given

    def _resolve(self, encoder: Encoder) -> Sequence[Encoded | Invalid]:
        return resolve_all(self._draw(encoder), encoder)

    def _draw(self, encoder: Encoder | None) -> Sequence[TaskRow]:
        rows = self._drawer(encoder)
        self._given = tuple(row.example if isinstance(row, Encoded) else row for row in rows)
        return rows

    def _part(self, rows: list[int]) -> Self:
        """The whole is drawn, since a row's partner may lie outside the part."""
        whole = self._drawer

        def draw(encoder: Encoder | None) -> list[TaskRow]:
            drawn = whole(encoder)
            chosen = enumerate(drawn[row] for row in rows)
            return [replace(row, index=index) if isinstance(row, Encoded) else row for index, row in chosen]

        part = super()._part(rows)
        part._size = len(rows)
        part._drawer = draw
        return part

    def __len__(self) -> int:
        return self._size


def _as_rows(examples: object, *, skip: bool) -> _Rows:
    if isinstance(examples, Mapping) or hasattr(examples, "iterrows"):  # its column names would pass for prompts
        raise PatchkitError(f"A task takes a list of examples, not a {type(examples).__name__}. {_HOW_TO_LIST}")
    items = list(examples) if isinstance(examples, Iterable) and not isinstance(examples, str) else [examples]
    if not items:
        raise PatchkitError("A task needs at least one example. Pass a list of Example(prompt, answer).")
    rows = tuple(_as_row(item, index) for index, item in enumerate(items))
    screen(rows, skip=skip)
    return rows


def _as_row(item: object, index: int) -> Example | Invalid:
    if isinstance(item, Example | Invalid):
        return item
    if not isinstance(item, TextOrTokens):
        raise PatchkitError(f"Item {index} of the task is {item!r:.200}, not an Example or a prompt. {_HOW_TO_LIST}")
    try:
        return Example(item)
    except ExampleError as error:
        return Invalid(error.reason, f"Item {index}: {error}")


def _chosen_rows(index: object, size: int) -> tuple[list[int], str]:
    """The rows that a slice, a list of indices or a mask chooses, and how a task's name says so."""
    rows = range(size)
    if isinstance(index, slice):
        bounds = (index.start, index.stop) if index.step is None else (index.start, index.stop, index.step)
        return list(rows[index]), ":".join("" if bound is None else str(bound) for bound in bounds)
    items = [plain(item) for item in (index if isinstance(index, list | tuple | range) else [index])]
    if items and all(isinstance(item, bool) for item in items):
        if len(items) != size:
            raise PatchkitError(
                f"The mask has {len(items)} entries, but the task has {size} rows. Give one for each row, also "
                "for those that gave no example."
            )
        chosen = [row for row in rows if items[row]]
    elif all(map(is_integer, items)):
        if outside := [item for item in items if not -size <= item < size]:
            raise PatchkitError(f"The task has no row {outside[0]}. Its {size} rows count from 0.")
        chosen = [rows[item] for item in items]
    else:
        raise PatchkitError(
            f"A task takes an index, a slice, a list of indices or a mask of True and False, not {index!r:.80}."
        )
    return chosen, f"{len(chosen)} of {size} rows"
