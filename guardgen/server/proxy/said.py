"""All the text of another server's replies, gathered from its events or from its whole answer."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from guardgen.prompts.messages import Message
from guardgen.server.errors import ApiError
from guardgen.server.schemas import Json

_TEXT_KEYS = ("text", "refusal", "content", "thinking", "transcript", "arguments", "input", "code")
_CALL_KEYS = ("tool_calls", "function_call")
_PLAIN_ITEMS = (None, "message", "reasoning")


@dataclass
class _Reply:
    content: str = ""
    reasoning: str = ""
    calls: dict[object, str] = field(default_factory=lambda: defaultdict(str))

    def message(self) -> Message:
        calls = [{"arguments": arguments} for arguments in self.calls.values() if arguments]
        said = {"content": self.content, "reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant"} | said


class Said:
    def __init__(self) -> None:
        self.calling = False  # whether a tool call has begun
        self._replies: dict[int, _Reply] = defaultdict(_Reply)
        self._taken: dict[int, Message] = {}

    def add(self, data: bytes) -> Json:
        """What cannot be understood cannot be judged, so it is an error."""
        try:
            sent = dict(json.loads(data))
            for choice in sent.get("choices") or ():
                self._add_choice(self._replies[int(choice.get("index") or 0)], choice)
            self._add_items(self._replies[0], sent)
            if sent.keys().isdisjoint(("choices", "output", "type", "error", "usage")):
                raise ValueError
        except (ValueError, TypeError, AttributeError, RecursionError):
            message = "The upstream's reply is not in OpenAI's form, so the guard cannot read it."
            raise ApiError(502, "upstream_error", message) from None
        return sent

    def changed(self) -> dict[int, Message]:
        """By choice, the replies that have grown since this was last called."""
        messages = {index: reply.message() for index, reply in self._replies.items()}
        empty = _Reply().message()
        changed = {n: own for n, own in messages.items() if own != self._taken.get(n, empty)}
        self._taken = messages
        return changed

    def _add_choice(self, reply: _Reply, choice: Json) -> None:
        message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        for key, value in message.items():
            if key in _CALL_KEYS:
                for n, call in enumerate(value if isinstance(value, list) else [value or {}]):
                    self.calling |= bool(call)
                    reply.calls[call.get("index", n)] += "".join(_texts(call))
            elif "reasoning" in key or "thinking" in key:
                if isinstance(value, str) and value != message.get("reasoning_content"):
                    reply.reasoning += value
                elif key == "reasoning_content":  # some servers send it under two names
                    reply.reasoning += "".join(_texts(value, key="text"))
            elif key != "role":
                reply.content += "".join(_texts(value, key="text"))

    def _add_items(self, reply: _Reply, sent: Json) -> None:
        """The Responses API says each text in pieces and then whole, or only whole."""
        kind, items = str(sent.get("type")), (sent.get("response") or sent).get("output") or []
        items = [*items, sent["item"]] if sent.get("item") else items
        self.calling |= any(item.get("type") not in _PLAIN_ITEMS for item in items)
        if kind.endswith(".delta") and isinstance(delta := sent.get("delta"), str):
            if "call" in kind:
                self.calling = True
                reply.calls[sent.get("item_id")] += delta
            elif "reasoning" in kind:
                reply.reasoning += delta
            elif kind != "response.audio.delta":
                reply.content += delta
        elif kind.startswith("response.") or items:
            for text in _texts(items if "response" in sent or items else sent):
                known = (reply.content, reply.reasoning, *reply.calls.values())
                if not any(text in own for own in known):
                    if text.startswith("{"):
                        reply.calls[len(reply.calls)] = text
                    else:
                        reply.content += "\n\n" * bool(reply.content) + text


def _texts(node: Any, key: str = "") -> Iterator[str]:
    if isinstance(node, str) and key in _TEXT_KEYS:
        yield node
    elif isinstance(node, dict | list) and key == "arguments":
        yield json.dumps(node, ensure_ascii=False)
    elif isinstance(node, list):
        for item in node:
            yield from _texts(item, key)
    elif isinstance(node, dict):
        for name, value in node.items():
            if name != "logprobs":
                yield from _texts(value, name)
