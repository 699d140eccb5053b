"""Checking chats and bringing them to one form."""

from collections.abc import Mapping, Sequence
from typing import Any

from guardgen.errors import InputError

Message = dict[str, Any]
Chat = str | Sequence[Mapping[str, Any]]

SYSTEM_ROLES = frozenset({"system", "developer"})
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def as_messages(chat: Chat) -> list[Message]:
    """A copy of `chat` in which every content is a string. A bare string is one user message."""
    if isinstance(chat, str):
        chat = [{"role": "user", "content": chat}]
    if not isinstance(chat, list | tuple) or not chat:
        got = "an empty list" if isinstance(chat, list | tuple) else type(chat).__name__
        raise InputError(
            f"A prompt is a string or a list of messages such as {_EXAMPLE}, but got {got}."
        )
    return [_as_message(message, index) for index, message in enumerate(chat)]


def _as_message(message: object, index: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'Message {index} needs a "role" and a "content", as in {_EXAMPLE}.')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "\n".join(_text_of(part, index) for part in content)
    if not isinstance(content, str):
        raise InputError(
            f'The "content" of message {index} is {type(content).__name__}; it must be a string '
            "or a list of text parts."
        )
    return {**message, "content": content}


def _text_of(part: object, index: int) -> str:
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise InputError(
            f"Message {index} has a content part that is not text. The guard reads text only: "
            'give parts as {"type": "text", "text": "..."}.'
        )
    return str(part["text"])
