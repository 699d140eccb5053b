"""Checking chats and bringing them to one form."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from guardgen.errors import InputError, MediaError

Message = dict[str, Any]
Chat = str | Sequence[Mapping[str, Any]]

SYSTEM_ROLES = frozenset({"system", "developer"})
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text"}
_TEXT_KEYS |= {"thinking": "thinking", "refusal": "refusal"}
_STRUCTURED = ("tool_use", "tool_result", "redacted_thinking")


class Trusted(str):
    """Text that the application vouches for, so that the guard does not scan it.

    Give it as a message's content, or as the text of one part. Joining it with other text gives
    a plain string, which is scanned. No JSON can be parsed into one.
    """


class Joined(str):
    """A content that was given in parts. It keeps them, since some may be trusted."""

    parts: tuple[str, ...]

    def __new__(cls, parts: Iterable[str]) -> Self:
        parts = tuple(parts)
        joined = super().__new__(cls, "\n".join(parts))
        joined.parts = parts
        return joined

    def __getnewargs__(self) -> tuple[Any]:
        return (self.parts,)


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


def reply_parts(message: Message) -> tuple[str, str, str]:
    """All that a reply holds, in the order of writing: reasoning, the answer, and tool calls."""
    fields = [value for key, value in message.items() if value and key not in ("role", "content")]
    texts = [f"{value}\n\n" for value in fields if isinstance(value, str)]
    calls = [f"\n{_readable(value)}" for value in fields if not isinstance(value, str)]
    return "".join(texts), message["content"], "".join(calls)


def _readable(value: Any) -> str:
    """Close to JSON, but with no escapes to hide words in, also where arguments are JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f'"{key}": {_readable(item)}' for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_readable, value))}]"
    return f'"{value}"' if isinstance(value, str) else str(value)


def text_of_part(part: object, index: int) -> str:
    """Raises `MediaError` for an image, a sound or a file that is not text."""
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and isinstance(kind := part.get("type", "text"), str):
        if kind in _TEXT_KEYS and isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            return text
        if kind in _STRUCTURED:
            inner = part.get("content")
            for nested in inner if isinstance(inner, list) else ():
                text_of_part(nested, index)
            return json.dumps(part, ensure_ascii=False, default=str)
        with suppress(KeyError, TypeError, AttributeError, ValueError):
            header, data = part["file"]["file_data"].split(";base64,")
            if header.startswith(("data:text/", "data:application/json")):
                return f"{part['file'].get('filename', '')}\n{base64.b64decode(data).decode()}"
    raise MediaError(
        f"Message {index} has a content part that is not text. The guard reads text only: "
        'give parts as {"type": "text", "text": "..."}.'
    )


def _as_message(message: object, index: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'Message {index} needs a "role" and a "content", as in {_EXAMPLE}.')
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message.get("function_call")):
        content = ""
    if isinstance(content, list):
        content = Joined(text_of_part(part, index) for part in content)
    if not isinstance(content, str):
        raise InputError(
            f'The "content" of message {index} is {type(content).__name__}; it must be a string '
            "or a list of text parts."
        )
    return {**message, "content": content}
