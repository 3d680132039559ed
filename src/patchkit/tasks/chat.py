"""Recognizing text that a tokenizer's chat template has written."""

from contextlib import suppress
from typing import NamedTuple

from patchkit.models.loading import Tokenizer

_CONTENT = "\ue000"  # a private character, which no template writes


class ChatFrame(NamedTuple):
    """What a template writes before the first message, and after the user's."""

    opening: str
    closing: str

    def frames(self, text: str) -> bool:
        return text.startswith(self.opening) and self.closing in text


def chat_frames(tokenizer: Tokenizer) -> list[ChatFrame]:
    """Those of chats that open with the user, and with a system message."""
    frames = []
    for roles in ["user"], ["system", "user"]:
        # A template is a program of its own, and many refuse a system message. A base model may have none.
        with suppress(Exception):
            messages = [{"role": role, "content": _CONTENT} for role in roles]
            opening, *_, closing = tokenizer.apply_chat_template(messages, tokenize=False).split(_CONTENT)
            frames.append(ChatFrame(opening.rstrip(), closing.strip()))
    return [frame for frame in frames if frame.opening]
