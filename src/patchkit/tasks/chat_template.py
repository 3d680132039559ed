"""A chat as the text that its template writes: where its spans land, and how an answer follows it.

A template is a program, which may trim, move or drop what it is given. So its text is never searched for the user's
words. It is run again with marks in the contents, and the marks are found.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

import regex

from patchkit.errors import PatchkitError, excerpt
from patchkit.facts import ChatEnding
from patchkit.models.loading import Tokenizer
from patchkit.tasks.chat import Chat, ChatOptions, MessageRange
from patchkit.tasks.text import ExampleError, Range, TextOrTokens, continuation, stripped, trimmed

Cut = tuple[int, int]  # a message, and a place between the characters of its content

_MARK = regex.compile("\ue000([0-9]+)\ue001")  # private characters, which no template writes
_SET_BY_PATCHKIT = "add_generation_prompt", "continue_final_message", "chat_template"


def _mark(number: int) -> str:
    return f"\ue000{number}\ue001"


class ChatTemplate:
    """A tokenizer's template, with a task's options for it."""

    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._texts: dict[Chat, str] = {}
        self._gaps: dict[Chat, str] = {}
        self._fully_read: set[object] = set()  # the orders of roles in which the template writes every message
        source = options.get("chat_template") or tokenizer.chat_template
        if not source:
            name = f"The tokenizer of {tokenizer.name_or_path}" if tokenizer.name_or_path else "This tokenizer"
            raise PatchkitError(
                f"{name} has no chat template, and the task has chat messages. Use the model's instruction-tuned "
                'version, give the prompts as text, or pass a template with chat={"chat_template": ...} on the task.'
            )
        _refuse_misspelt(options, known=regex.findall(r"\w+", str(source)))
        # Such a tokenizer splits these where a message has them, and not where the template does.
        is_sanitizing = getattr(tokenizer, "sanitize_control_tokens", False)
        self._control_tokens = list(tokenizer.get_added_vocab()) if is_sanitizing else []

    def text(self, chat: Chat) -> str:
        if chat not in self._texts:
            text = self._written(chat, chat.ending(self._options))
            self._refuse_control_tokens(chat)
            self._refuse_unread_messages(chat)
            self._texts[chat] = text
        return self._texts[chat]

    def _written(self, chat: Chat, ending: ChatEnding) -> str:
        flags = {
            "add_generation_prompt": ending == "generation prompt",
            "continue_final_message": ending == "continued",
        }
        try:
            return self._tokenizer.apply_chat_template(chat.messages, tokenize=False, **{**self._options, **flags})
        except Exception as error:  # whatever the template raises
            roles = ", ".join(str(message["role"]) for message in chat.messages)
            raise ExampleError(
                f"the chat template refuses these messages ({roles}), saying {excerpt(str(error), 300)}. Change "
                "them, or the task's chat=, to suit it.",
                "refused by the chat template",
            ) from error

    def _refuse_control_tokens(self, chat: Chat) -> None:
        if typed := [token for token in self._control_tokens if token in str(chat)]:
            raise ExampleError(
                f"a message holds {typed[0]!r}, which this tokenizer would sanitize. Take it out, or give the prompt "
                "as Tokens(tokenizer.apply_chat_template(..., return_dict=False)).",
                "control token in a message",
            )

    def _refuse_unread_messages(self, chat: Chat) -> None:
        """Some templates pass over a role, and Mistral's over the system prompt once a reply is begun."""
        roles = tuple(message["role"] for message in chat.messages)
        numbered = enumerate(chat.messages)
        spoken = tuple(number for number, own in numbered if chat.contents[number] and "tool_calls" not in own)
        if (roles, spoken) in self._fully_read:
            return
        marked = self._written(chat.with_contents({own: _mark(own) for own in spoken}), chat.ending(self._options))
        if unread := [number for number in spoken if _mark(number) not in marked]:
            raise ExampleError(
                f"the chat template leaves out message {unread[0]}, of the role {roles[unread[0]]!r}, so the model "
                "would never read it. Move its content into a user's message, or use a role that the template knows.",
                "message left out by the chat template",
            )
        self._fully_read.add((roles, spoken))

    def ranges(self, chat: Chat, spans: Mapping[str, Sequence[MessageRange]]) -> dict[str, list[Range]]:
        """Spans of the contents, as characters of the chat's text."""
        edges = {name: [_edges(chat, part) for part in parts] for name, parts in spans.items()}
        places = self._places(chat, sorted({cut for parts in edges.values() for part in parts for cut in part}))
        found: dict[str, list[Range]] = {name: [] for name in spans}
        for name, parts in edges.items():
            for start, stop in parts:
                if start >= stop or not places[start] or len(places[start]) != len(places[stop]):
                    raise ExampleError(
                        f"the span {name!r} cannot be placed, since the chat template trims, drops or rewrites that "
                        f"part of message {start[0]}. Choose words that task.show(model) shows as they were typed.",
                        "span not found",
                    )
                found[name] += zip(places[start], places[stop], strict=True)
        return found

    def _places(self, chat: Chat, cuts: Sequence[Cut]) -> Mapping[Cut, list[int]]:
        """Where in the text each of some ascending cuts lands, as often as the template writes it."""
        places: dict[Cut, list[int]] = defaultdict(list)
        if not cuts:
            return places
        contents: dict[int, str] = {}
        for number, (message, index) in reversed(list(enumerate(cuts))):
            content = contents.get(message, chat.contents[message])
            contents[message] = content[:index] + _mark(number) + content[index:]
        marked = self._written(chat.with_contents(contents), chat.ending(self._options))
        if _MARK.sub("", marked) != self.text(chat):  # the marks have changed what the template does
            return places
        skipped = 0
        for mark in _MARK.finditer(marked):
            places[cuts[int(mark[1])]].append(mark.start() - skipped)
            skipped += len(mark[0])
        return places

    def continuations(self, chat: Chat, options: Iterable[TextOrTokens], separator: str | None) -> list[TextOrTokens]:
        """Answers or foils, as what follows the chat's text."""
        is_begun = chat.ending(self._options) == "continued" and stripped(chat.contents[-1])
        join = self._within_reply if is_begun else self._as_reply
        return [join(chat, option, separator) if isinstance(option, str) else option for option in options]

    def _within_reply(self, chat: Chat, answer: str, separator: str | None) -> str:
        """As after any text. White space that the template trims from the message's end goes to the answer."""
        begun = chat.contents[-1]
        following = _final_space(trimmed(begun, separator)) + continuation(begun, answer, separator)
        kept = _final_space(self.text(chat))
        if not following.startswith(kept):
            raise ExampleError(
                f"the last message ends in {kept!r}, so it is unclear how {excerpt(answer)} follows. Remove that, or "
                'set separator="" to join them exactly as typed.',
                "unclear separator",
            )
        return following.removeprefix(kept)

    def _as_reply(self, chat: Chat, answer: str, separator: str | None) -> str:
        """As the template would write an assistant's message that begins with the answer."""
        if separator is not None:
            return continuation(str(chat), answer, separator)
        if chat not in self._gaps:
            self._gaps[chat] = self._before_reply(chat)
        gap = self._gaps[chat]
        if stripped(gap):
            raise ExampleError(
                f"the chat template writes {excerpt(gap)} before a reply, so the answer is not what comes next. Turn "
                'that off, as with chat={"enable_thinking": False} on the task; begin the reply in a final assistant '
                'message; or set separator="" to score the answer right after the prompt.',
                "reply begins otherwise",
            )
        return gap + continuation(str(chat), answer, " ").removeprefix(" ")

    def _before_reply(self, chat: Chat) -> str:
        """What the template writes between the end of the chat's text and the first word of a reply."""
        ending = chat.ending(self._options)
        last = len(chat.messages) - (2 if ending == "continued" else 1)  # a continued message is empty here
        # Only what follows that message is compared, since some templates move the system prompt as a chat grows.
        marked = chat.with_contents({last: chat.contents[last] + _mark(0)})
        replied = Chat([*marked.messages[: last + 1], {"role": "assistant", "content": _mark(1)}])
        opening = self._written(marked, ending).rpartition(_mark(0))[2]
        whole = self._written(replied, "closed").rpartition(_mark(0))[2].partition(_mark(1))[0]
        return whole.removeprefix(opening) if whole.startswith(opening) else ""


def _refuse_misspelt(options: ChatOptions, known: Sequence[str]) -> None:
    """A template ignores what it does not know. Another model's option may stay, so that a task serves both."""
    for name in options:
        if name not in (*known, *_SET_BY_PATCHKIT) and (close := get_close_matches(name, set(known), cutoff=0.85)):
            raise PatchkitError(f"The chat template does not read {name!r} of chat=. Did you mean {close[0]!r}?")


def _edges(chat: Chat, part: MessageRange) -> tuple[Cut, Cut]:
    """Within the white space around the content, which a mark would keep the template from trimming."""
    content = chat.contents[part.message]
    start = max(part.start, len(content) - len(content.lstrip()))
    stop = min(part.stop, len(content.rstrip()))
    return (part.message, start), (part.message, stop)


def _final_space(text: str) -> str:
    return text[len(text.rstrip()) :]
