"""Chat messages, and the options for their template, before any tokenizer is known."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import NamedTuple

import regex

from patchkit.errors import PatchkitError, check_choice, excerpt, is_integer
from patchkit.facts import ChatEnding, ChatFacts
from patchkit.tasks.text import ExampleError, mentions, only_mention, plain, stripped

Message = Mapping[str, object]
Messages = Sequence[Message]
ChatOptions = Mapping[str, object]

HOW_TO_CHAT = 'A chat is a list of messages, such as [{"role": "user", "content": "Hello"}].'
_ROLES = "system", "user", "assistant"
_WRITTEN_CHAT = regex.compile(r"""(?s)\[\s*\{\s*["'](?:role|content)["']\s*:.*\}\s*\]""")
_ABOUT_TOKENIZING = regex.compile(
    r"conversation|tokenize|tokenizer_kwargs|padding|truncation|max_length|sanitize_control_tokens|return_\w+"
)


class MessageRange(NamedTuple):
    """Characters of one message's content."""

    message: int
    start: int
    stop: int


@dataclass(frozen=True)
class Chat:
    """Messages that `checked_messages` has passed."""

    messages: Messages

    def __hash__(self) -> int:
        return hash(self.contents)

    def __str__(self) -> str:
        return "\n".join(self.contents)

    @cached_property
    def contents(self) -> tuple[str, ...]:
        return tuple(str(message.get("content", "")) for message in self.messages)

    def with_contents(self, contents: Mapping[int, str]) -> "Chat":
        """With other contents in some messages, by their numbers."""
        numbered = enumerate(self.messages)
        return Chat([{**own, "content": contents[number]} if number in contents else own for number, own in numbered])

    def ending(self, options: ChatOptions) -> ChatEnding:
        """A final assistant message is continued, and any other is replied to, unless the options say otherwise."""
        is_begun = self.messages[-1]["role"] == "assistant" and not options.get("add_generation_prompt")
        if options.get("continue_final_message", is_begun):
            return "continued"
        return "generation prompt" if options.get("add_generation_prompt", True) else "closed"

    def find(self, name: str, part: object) -> MessageRange:
        """Where a part of a span lies. It is words, or a range that names its message if there are several."""
        if isinstance(part, str):
            numbered = enumerate(self.contents)
            found = [(number, *place) for number, content in numbered for place in mentions(content, part)]
            return MessageRange(*only_mention(found, name, part))
        numbers = [int(own) for own in part] if isinstance(part, list | tuple) and all(map(is_integer, part)) else []
        count = len(self.messages)
        if len(numbers) == 2 and count == 1:
            numbers.insert(0, 0)
        if len(numbers) == 3:
            message, start, stop = numbers
            if -count <= message < count and 0 <= start < stop <= len(self.contents[message]):
                return MessageRange(message % count, start, stop)
        raise ExampleError(
            f"the span {name!r}, {part!r}, must be text or a character range (message, start, stop). The messages "
            f"count from 0, and their contents have {', '.join(str(len(own)) for own in self.contents)} characters.",
            "span not found",
        )


def is_chat(value: object) -> bool:
    """Whether a value is meant as messages, well formed or not."""
    items = plain(value)
    return isinstance(items, list | tuple) and any(isinstance(item, Mapping) for item in items)


def checked_messages(what: str, given: object) -> Messages:
    """A copy, since a loop may go on to change the messages."""
    messages = [_checked_message(f"{what}: message {number}", own) for number, own in enumerate(plain(given))]
    if not stripped(str(Chat(messages))):
        raise ExampleError(f"{what} has only empty messages. Fill them in, or leave the example out.", "not text")
    return messages


def _checked_message(what: str, given: object) -> Message:
    message = _without_gaps(given)
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str) or not role:
        raise ExampleError(f'{what}, {given!r:.200}, is not a dict with a "role". {HOW_TO_CHAT}', "malformed message")
    if not isinstance(message.get("content", "" if "tool_calls" in message else None), str):
        raise ExampleError(f'{what}, {given!r:.200}, has no text as its "content". {HOW_TO_CHAT}', "malformed message")
    # Templates write any role as it is typed, and some have roles of their own.
    if role not in _ROLES and (close := get_close_matches(stripped(role).lower(), _ROLES, cutoff=0.75)):
        raise ExampleError(f"{what} has the role {role!r}. Write {close[0]!r}.", "malformed message")
    return message


def _without_gaps(value: object) -> object:
    """In Python's own types. Arrow gives each message the keys of all, with None for those that it lacks."""
    if isinstance(value, Mapping):
        return {key: deepcopy(plain(item)) for key, item in value.items() if item is not None}
    return value


def refuse_written_chat(what: str, text: str) -> None:
    """A CSV file turns messages into text, which would run with its brackets and without the template."""
    if _WRITTEN_CHAT.fullmatch(stripped(text)):
        raise ExampleError(
            f"{what} is a list of messages written as text. Read it with json.loads or ast.literal_eval, as in "
            'pandas.read_csv(..., converters={column: ast.literal_eval}). To run the text itself, set separator="".',
            "messages written as text",
        )


def checked_options(options: object) -> ChatOptions:
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise PatchkitError(
            f'chat= takes options for the chat template, such as {{"enable_thinking": False}}, not {options!r:.80}. '
            f"The template is used for every prompt that is a chat. {HOW_TO_CHAT}"
        )
    if refused := [*filter(_ABOUT_TOKENIZING.fullmatch, options)]:
        raise PatchkitError(f"chat= cannot set {refused[0]}, since patchkit does the tokenizing. Leave it out.")
    for flag in "add_generation_prompt", "continue_final_message":
        check_choice(flag, options.get(flag, False), (False, True))
    if options.get("add_generation_prompt") and options.get("continue_final_message"):
        raise PatchkitError("chat= has both add_generation_prompt and continue_final_message. Keep at most one.")
    return deepcopy(dict(options))


def chat_facts(prompts: Sequence[object], options: ChatOptions) -> ChatFacts | None:
    """What a methods paragraph says of the chats among some prompts."""
    chats = [prompt for prompt in prompts if isinstance(prompt, Chat)]
    if not chats:
        return None
    return ChatFacts(
        is_mixed=len(chats) < len(prompts),
        endings=sorted({chat.ending(options) for chat in chats}),
        options={name: _option_in_words(value) for name, value in options.items()},
    )


def _option_in_words(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return excerpt(value, 200) if isinstance(value, str) else repr(value)
