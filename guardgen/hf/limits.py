"""How long a prompt may be."""

from collections.abc import Sequence
from typing import Any

from guardgen.errors import PromptError
from guardgen.hf.blocks import text_config
from guardgen.prompts.messages import Message
from guardgen.prompts.prompt import Prompt

MAX_CHARACTERS_A_TOKEN = 32
_UNLIMITED = 2**31


def context_length(model: Any) -> int:
    """The longest prompt that the model's config allows."""
    config = text_config(model)
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if not isinstance(limit, int) or limit <= 0:
        return _UNLIMITED
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        unscaled = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(unscaled * (rope.get("factor") or 1)))
    return limit


def check_characters(model: Any, chats: Sequence[Sequence[Message]]) -> None:
    """Turn away what is far too long before time is spent on tokenising it."""
    limit = context_length(model)
    for index, chat in enumerate(chats):
        size = sum(len(message["content"]) for message in chat)
        if size > limit * MAX_CHARACTERS_A_TOKEN:
            raise _too_long(index, f"{size} characters", limit)


def check_length(model: Any, prompts: Sequence[Prompt]) -> None:
    limit = context_length(model)
    for index, prompt in enumerate(prompts):
        if len(prompt) > limit:
            raise _too_long(index, f"{len(prompt)} tokens", limit)


def _too_long(index: int, size: str, limit: int) -> PromptError:
    return PromptError(
        index,
        f"has {size}, but the model's context holds {limit} tokens. Shorten it: the guard never "
        "truncates, since the cut part would go unchecked.",
    )
