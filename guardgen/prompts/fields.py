"""A chat as a tree in which each text knows where it came from and whether it is trusted."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from guardgen.errors import InputError
from guardgen.prompts.messages import SYSTEM_ROLES, Joined, Message, Trusted
from guardgen.prompts.prompt import OPTIONS

MAX_NESTING = 64

# Words of a chat's structure, on which templates branch. Any other string is somebody's text.
_STRUCTURE = frozenset({
    "system", "developer", "user", "assistant", "tool", "ipython", "function",
    "role", "content", "name", "id", "type", "arguments", "response", "title", "text", "doc_id",
    "description", "parameters", "properties", "required", "items", "enum", "default", "return",
    "object", "array", "string", "number", "integer", "boolean",
})  # fmt: skip
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = ("role", "name", "tool_calls", "tool_call_id", *_REASONING)
_BOOKKEEPING = ("id", "tool_call_id", "type", "index", "status", "cache_control")


@dataclass(frozen=True, eq=False, slots=True)
class Field:
    """One string or number that the caller gave."""

    value: str | float
    turn: int  # its message, or OPTIONS
    key: str  # of the message or the template options
    trusted: bool
    start: int | None = None  # where it starts in its message's content, if it is part of that
    spoken: bool = False  # by the assistant, whose text may hold its own markup
    optional: bool = False  # a reply needs no more of it than the template chooses to print

    @property
    def text(self) -> str:
        return str(self.value)

    def quoted(self) -> "Field":
        """The same text for a message of our own, in which no markup is the assistant's."""
        return replace(self, spoken=False, optional=False)


class Content(tuple[str | Field, ...]):
    """Fields, with our own text between them."""


Tree = dict[Any, Any]


def message_tree(message: Message, turn: int, trusted: bool, known: Collection[str]) -> Tree:
    """`known` are the names in the template; other keys of the message are the caller's text."""
    content, spoken = message["content"], message["role"] == "assistant"
    parts: list[str | Field] = []
    start = 0
    for part in content.parts if isinstance(content, Joined) else [content]:
        is_trusted = trusted or isinstance(part, Trusted)
        parts += ["\n", Field(part, turn, "content", is_trusted, start, spoken) if part else ""]
        start += len(part) + 1
    tree: Tree = {"content": Content(parts[1:])}
    for key, value in message.items():
        if key != "content":
            # A template that knows of reasoning leaves that of earlier turns out on purpose.
            optional = key in _BOOKKEEPING or (
                key in _REASONING and (key in known or "think" in known)
            )
            like = Field("", turn, str(key), trusted, optional=optional or isinstance(value, Real))
            if key not in known and key not in _MESSAGE_KEYS:
                key = _tree(key, replace(like, optional=True), structural=True)
            tree[key] = _tree(value, like, structural=key == "role")
    return tree


def message_trees(
    messages: Sequence[Message],
    trust_system: bool,
    system_prompt: str | None,
    known: Collection[str],
) -> list[Tree]:
    """The declared `system_prompt` opens a chat that has no system message."""

    def is_trusted(message: Message) -> bool:
        declared = trust_system or message["content"] == system_prompt
        return declared and message["role"] in SYSTEM_ROLES

    trees = [message_tree(m, turn, is_trusted(m), known) for turn, m in enumerate(messages)]
    if system_prompt is None or messages[0]["role"] in SYSTEM_ROLES:
        return trees
    return [message_tree({"role": "system", "content": system_prompt}, OPTIONS, True, ()), *trees]


def options_tree(options: Mapping[str, Any], trusted: bool = False) -> Tree:
    """Switches and numbers, such as `enable_thinking`, stay as they are."""
    return {
        name: value
        if isinstance(value, int | float) or name == "chat_template"
        else _tree(value, Field("", OPTIONS, name, trusted, optional=True))
        for name, value in options.items()
    }


def fields_of(node: Any) -> Iterator[Field]:
    if isinstance(node, Field):
        yield node
    elif isinstance(node, dict):
        for key, value in node.items():
            if isinstance(key, Field):
                yield key
            if not isinstance(value, str):
                yield from fields_of(value)
    elif isinstance(node, list | tuple):
        for item in node:
            yield from fields_of(item)


def filled(node: Any, fill: Callable[[Field], Any]) -> Any:
    """The tree as a template takes it, with `fill(field)` in place of each field."""
    if isinstance(node, Field):
        return fill(node)
    if isinstance(node, Content):
        return "".join([part if isinstance(part, str) else str(fill(part)) for part in node])
    if isinstance(node, dict):
        return {filled(key, fill): filled(value, fill) for key, value in node.items()}
    return [filled(item, fill) for item in node] if isinstance(node, list) else node


def _tree(value: Any, like: Field, structural: bool = False, depth: int = 0) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | int | float):
        if value == "" or (structural and value in _STRUCTURE):
            return value
        return replace(like, value=value, trusted=like.trusted or isinstance(value, Trusted))
    place = f"`{like.key[:40]}`" if like.turn == OPTIONS else f"Message {like.turn}"
    if depth == MAX_NESTING:
        raise InputError(f"{place} is nested more than {MAX_NESTING} levels deep. Flatten it.")
    if callable(value) and like.key == "tools":
        value = get_json_schema(value)
    if isinstance(value, Mapping):
        tree = {}
        for key, item in value.items():
            own = replace(like, optional=True) if key in _BOOKKEEPING and depth < 2 else like
            tree[_tree(key, own, True)] = _tree(item, own, key == "type", depth + 1)
        return tree
    if isinstance(value, list | tuple):
        return [_tree(item, like, structural, depth + 1) for item in value]
    raise InputError(
        f"{place} holds a {type(value).__name__}, which the guard cannot read. Give plain dicts, "
        "lists, strings and numbers."
    )
