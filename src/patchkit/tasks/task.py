"""A task: examples, and the rules for keeping them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakKeyDictionary

from patchkit.errors import PatchkitError, check_choice, check_count, is_integer
from patchkit.facts import ChatFacts, TaskFacts
from patchkit.models.loading import Tokenizer, tokenizer_of
from patchkit.tasks.chat import HOW_TO_CHAT, ChatOptions, Messages, chat_facts, checked_options
from patchkit.tasks.encoding import Encoded, EncodedTask
from patchkit.tasks.example import Example, Invalid, PromptOrChat, screen
from patchkit.tasks.pairing import Row, paired
from patchkit.tasks.preview import Preview
from patchkit.tasks.resolving import TaskRow, resolve_all
from patchkit.tasks.rows import Rows, as_rows, chosen_rows
from patchkit.tasks.tables import PairColumns
from patchkit.tasks.templates import fill_rows
from patchkit.tasks.text import plain
from patchkit.tasks.tokenizing import Encoder

OnlyCorrect = bool | Literal["over_foil"]
Draw = Callable[[Encoder | None], Sequence[TaskRow]]


class _Remembered(NamedTuple):
    state: object  # of the tokenizer, and of skip_invalid and align
    rows: Rows
    encoded: EncodedTask


# Kept beside the tasks and not in them, so that a pickle or a copy carries no tokenizer.
_REMEMBERED: WeakKeyDictionary["Task", WeakKeyDictionary[Tokenizer, _Remembered]] = WeakKeyDictionary()


class Task:
    """The examples of a behaviour. A slice, a list of indices or a mask gives a task of those rows.

    Args:
        examples: A list of `Example`. A text or a list of chat messages stands for an example with no answer.
        only_correct: Keep only the examples whose greedy continuation is the answer, and does not run on
            into a longer word or number. `"over_foil"` keeps those whose answer is likelier than their foil.
        skip_unaligned: Where a corruption reads the counterfactual, drop and count the examples that have
            none of the prompt's token count, rather than refuse.
        skip_invalid: Drop and count the examples that cannot be scored, rather than refuse. The others keep
            their indices.
        align: Where prompt and counterfactual do not line up, pair their tokens rather than refuse. Unchanged
            words pair with themselves, changed words from their ends, and a token with no partner is not patched.
        chat: Options for the tokenizer's chat template, such as `{"enable_thinking": False}`. The template is used
            for every prompt that is a list of messages, with or without options.
    """

    facts = TaskFacts(built_in=None, name=None, settings={}, is_part=False)
    _chat: ChatOptions | None = None

    def __init__(
        self,
        examples: Iterable[Example | PromptOrChat],
        *,
        only_correct: OnlyCorrect = False,
        skip_unaligned: bool = False,
        skip_invalid: bool = False,
        align: bool = False,
        chat: ChatOptions | None = None,
    ) -> None:
        self._given = as_rows(examples, skip=skip_invalid)
        self._set_name("Task")
        self._set_chat(chat, self._given)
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
        self.facts = self.facts | TaskFacts(built_in=None, name=None, settings={}, is_part="[" in name)

    @property
    def chat(self) -> ChatOptions | None:
        """The options for the chat template."""
        return deepcopy(self._chat)

    def _set_chat(self, options: ChatOptions | None, rows: Iterable[Example | Invalid]) -> None:
        self._chat = None if options is None else checked_options(options)
        if found := self._chat_facts(rows):
            self.facts["chat"] = found
        elif options is not None:
            raise PatchkitError(f"chat= would do nothing, since no prompt of the task is a chat. {HOW_TO_CHAT}")

    def _chat_facts(self, rows: Iterable[Example | Invalid]) -> ChatFacts | None:
        examples = [row for row in rows if isinstance(row, Example)]
        prompts = [side for own in examples for side in (own.text, own.counterfactual_text) if side is not None]
        return chat_facts(prompts, self._chat or {})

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
        chat: ChatOptions | None = None,
    ) -> "Task":
        """Make an example of each row of a table that holds both prompts. Its columns become the example's `meta`.

        Args:
            rows: A list of dicts, a pandas DataFrame or a `datasets.Dataset`.
            prompt: The column of prompts. A cell holds text, or a list of chat messages.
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
            chat: As for `Task`.
        """
        columns = PairColumns(prompt, counterfactual, answer, foil, spans, token_ids, separator)
        examples: list[Any] = columns.read(rows, skip=skip_invalid)
        task = Task(
            examples,
            only_correct=only_correct,
            skip_unaligned=skip_unaligned,
            skip_invalid=skip_invalid,
            align=align,
            chat=chat,
        )
        task._set_name(f"from_pairs({prompt=}, {counterfactual=}, {answer=}, {foil=})")
        return task

    @staticmethod
    def from_template(
        prompt: str | Messages,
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
        chat: ChatOptions | None = None,
    ) -> "Task":
        """Make an example of each row. Every column in the prompt becomes a span of that name.

        A row's counterfactual and foil come from another row with a different key and answer, the same
        other prompt columns and, where there is one, the same token count. A row's columns become its `meta`.

        Args:
            prompt: A format string, such as `"The capital of {country} is"`, or chat messages whose contents are.
            answer: A format string, a list of them for alternatives, or `None`. A cell may hold a list as well.
            rows: A list of dicts, a pandas DataFrame or a `datasets.Dataset`.
            key: The column, or columns, that decide the answer.
            seed: Chooses among the possible counterfactuals.
            separator: As for `Example`.
            only_correct: As for `Task`.
            skip_unaligned: As for `Task`.
            skip_invalid: As for `Task`.
            align: As for `Task`.
            chat: As for `Task`.
        """
        filled = fill_rows(prompt, answer, rows, key, separator, skip=skip_invalid)
        task = DrawnTask(
            f"from_template({prompt!r}, {answer!r}, key={key!r}, seed={seed})",
            len(filled),
            lambda encoder: paired(filled, encoder, seed),
            only_correct=only_correct,
            skip_unaligned=skip_unaligned,
            skip_invalid=skip_invalid,
            align=align,
        )
        task._set_chat(chat, (row.example for row in filled if isinstance(row, Row)))
        return task

    @property
    def examples(self) -> tuple[Example, ...]:
        """The examples. Those of a built-in or template task follow the tokenizer of its latest sweep or `show`."""
        return tuple(row for row in self._rows() if isinstance(row, Example))

    def _rows(self) -> Rows:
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
            rows = self._resolve(Encoder(tokenizer, self._chat))  # the given one may know texts from before a change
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
            rows, label = chosen_rows(index, len(self))
            part = self._part(rows)
            part._name = f"{self.name}[{label}]"
            part.facts = self.facts | {"is_part": True}
            if "chat" in part.facts and part._given:
                part.facts["chat"] = part._chat_facts(part._given)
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
        chat = f", chat={self._chat!r:.200}" if self._chat else ""
        return (
            f"<{self.name}: {len(self)} examples, only_correct={self.only_correct!r}, "
            f"skip_unaligned={self.skip_unaligned}, skip_invalid={self.skip_invalid}, align={self.align}{chat}>"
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

    def _rows(self) -> Rows:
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
