"""Rewriting a chat that a template rejects, or prints only in part, until nothing is lost."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from guardgen.prompts.fields import Content, Field, Tree, fields_of
from guardgen.prompts.rendering import Rejected, Rendered, Renderer

Trees = list[Tree]


def rendered_whole(renderer: Renderer, messages: Trees, options: Tree) -> Rendered:
    """Each step takes the chat further from its given form, so the first that works is taken."""
    steps: list[Callable[[Trees, Sequence[Field]], Trees]] = [
        lambda messages, lost: messages,
        _without_developer,
        _with_lost_carried,
        lambda messages, lost: _alternating(_systems_first(messages), keep_system=True),
        lambda messages, lost: _alternating(messages, keep_system=False),
    ]
    lost: Sequence[Field] = ()
    error, tried = None, None
    for step in steps:
        if (messages := step(messages, lost)) == tried:
            continue
        tried = messages
        try:
            rendered = renderer.render(messages, options)
        except Rejected as rejection:
            error, lost = error or rejection, ()
            continue
        if not (lost := rendered.lost):
            return rendered
    if lost:
        raise Rejected(
            f"The model's chat template leaves out part of message {max(lost[0].turn, 0)}, in "
            "every form that guardgen can give it. Shorten it, or use another template."
        )
    assert error is not None
    raise error


def _without_developer(messages: Trees, lost: Sequence[Field]) -> Trees:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def _with_lost_carried(messages: Trees, lost: Sequence[Field]) -> Trees:
    missing, carried = set(lost), []

    def is_lost(value: Any) -> bool:
        return not missing.isdisjoint(fields_of(value))

    if any(message["role"] == "system" and is_lost(message["content"]) for message in messages):
        messages = _systems_first(messages)
    for message in messages:
        role, content = message["role"], message["content"]
        keys = [key for key, value in message.items() if is_lost(value)]
        if keys == ["content"] and role == "assistant" and message.get("tool_calls"):
            carried += [{"role": role, "content": content}, message | {"content": Content()}]
        elif "role" in keys or ("content" in keys and role not in ("system", "assistant")):
            carried.append(_plain(message))
        else:
            carried.append(_in_content(message, [key for key in keys if key != "content"]))
    return carried


def _systems_first(messages: Trees) -> Trees:
    systems = [_plain(message) for message in messages if message["role"] == "system"]
    return _merged(systems) + [message for message in messages if message["role"] != "system"]


def _alternating(messages: Trees, keep_system: bool) -> Trees:
    """Nothing but contents, from the user and the assistant in turn."""
    plain = list(map(_plain, messages))
    opening = [m for m in plain[:1] if m["role"] == "system" and keep_system]
    turns = [m | {"role": "user"} if m["role"] == "system" else m for m in plain[len(opening) :]]
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": Content()})
    return opening + _merged(turns)


def _merged(messages: Trees) -> Trees:
    merged: Trees = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"]:
            merged[-1]["content"] += ["\n\n", *message["content"]]
        else:
            merged.append({"role": message["role"], "content": list(message["content"])})
    return [message | {"content": Content(message["content"])} for message in merged]


def _plain(message: Tree) -> Tree:
    """A role that every template knows, and a content that holds everything else."""
    message = _in_content(message, [key for key in message if key not in ("role", "content")])
    if (role := message["role"]) in ("system", "user", "assistant"):
        return message
    label = "Tool result" if role in ("tool", "function", "ipython") else role or ""
    return {"role": "user", "content": Content([label, ":\n", *message["content"]])}


def _in_content(message: Tree, keys: Sequence[Any]) -> Tree:
    parts = list(message["content"])
    for key in (key for key in keys if message[key]):
        line = [key, ": ", *_as_json(message[key])]
        after, before = (line, parts) if key == "tool_calls" else (parts, line)
        parts = [*before, *["\n"] * (any(before) and any(after)), *after]
    return {k: v for k, v in message.items() if k not in keys} | {"content": Content(parts)}


def _as_json(node: Any) -> Iterator[str | Field]:
    """Close to JSON, for a model to read: fields stay as they are, unescaped."""
    if isinstance(node, Field):
        yield from ('"', node, '"') if isinstance(node.value, str) else (node,)
    elif isinstance(node, dict | list):
        yield "{" if isinstance(node, dict) else "["
        for index, item in enumerate(node):
            yield from [", "] * bool(index)
            yield from _as_json(item)
            if isinstance(node, dict):
                yield ": "
                yield from _as_json(node[item])
        yield "}" if isinstance(node, dict) else "]"
    else:
        yield json.dumps(node)
