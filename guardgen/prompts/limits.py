"""How long a prompt may be."""

from collections.abc import Sequence

from guardgen.errors import TooLong
from guardgen.prompts.messages import Message
from guardgen.prompts.prompt import Prompt

MAX_CHARACTERS_A_TOKEN = 32
MAX_SCORED_CHARACTERS = 2**23  # of a prompt that is read in windows
_SHORTEN = "Shorten it: the guard never truncates, since the cut part would go unchecked."


def check_characters(limit: int | None, chat: Sequence[Message], index: int = 0) -> None:
    """Turn away what is far beyond `limit` tokens before time is spent on tokenising it."""
    size = sum(len(message["content"]) + 1 for message in chat) - 1
    if limit is None and size > MAX_SCORED_CHARACTERS:
        problem = f"has {size} characters, but the limit is {MAX_SCORED_CHARACTERS}"
        raise TooLong(index, f"{problem}. Score it in parts.")
    if limit is not None and (size > limit * MAX_CHARACTERS_A_TOKEN or len(chat) > limit):
        raise _too_long(index, f"{size} characters in {len(chat)} messages", limit)


def check_length(limit: int, prompt: Prompt, index: int = 0) -> None:
    if len(prompt) > limit:
        raise _too_long(index, f"{len(prompt)} tokens", limit)


def _too_long(index: int, size: str, limit: int) -> TooLong:
    return TooLong(index, f"has {size}, but the context holds {limit} tokens. {_SHORTEN}")
