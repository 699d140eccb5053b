"""Replies in the shape of the Responses API."""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from guardgen.prompts.replies import Piece
from guardgen.server.calls import ToolCall
from guardgen.server.errors import ApiError
from guardgen.server.jobs import Finished
from guardgen.server.schemas import Json
from guardgen.server.writing import Writer, event
from guardgen.verdict import Verdict

_ECHOED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True,
    "temperature": None, "tool_choice": "auto", "tools": [], "top_p": None,
}  # fmt: skip
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseWriter(Writer):
    """An answer is a list of items, of which a message or the reasoning has parts."""

    def __init__(self, verdict: Verdict, show: bool, model: str, asked: Mapping[str, Any]) -> None:
        super().__init__([verdict], show)
        self._output: list[Json] = []
        self._response: Json = {
            "id": _id("resp"), "object": "response", "created_at": int(time.time()), "model": model,
            "status": "in_progress", "output": self._output, "error": None, "store": False,
            "incomplete_details": None, "usage": None,
            **{key: own if asked.get(key) is None else asked[key] for key, own in _ECHOED.items()},
            **self._disclosed(0),
        }  # fmt: skip
        self._item: Json = {}  # the one that is open
        self._part: Json = {}
        self._items = self._events = 0

    def whole(self, replies: Sequence[tuple[Piece, Finished]]) -> Json:
        ((piece, finished),) = replies
        self.piece(0, Piece(piece.text, piece.reasoning.strip()))
        self.ending(0, finished)
        return self._response

    def opening(self) -> bytes:
        steps = ("created", "in_progress")
        return b"".join(self._event(step, response=self._response) for step in steps)

    def piece(self, index: int, piece: Piece) -> bytes:
        thought = self._write("reasoning_text", piece.reasoning)
        return thought + self._write("output_text", piece.text)

    def ending(self, index: int, finished: Finished) -> bytes:
        self.unfinished.clear()
        sent = b"" if self._events else self.opening()
        if finished.reason == "content_filter":  # nothing of the reply is said again
            self._item, self._part, self._output[:] = {}, {}, []
        sent += self._write("output_text", finished.refusal)
        sent += self._write("refusal", finished.refusal)
        sent += b"".join(map(self._call, finished.calls)) + self._close_item()
        reason = _INCOMPLETE.get(finished.reason)
        status = "incomplete" if reason else "completed"
        self._response |= {"status": status, "incomplete_details": reason and {"reason": reason}}
        self._response |= {"usage": _usage(finished)} | self._disclosed(0, finished)
        return sent + self._event(status, response=self._response)

    def failure(self, error: ApiError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response | failed | {"output": []})

    def passed(self, sent: Json) -> None:
        known = sent.get("response") or {}
        self._response |= {key: known[key] for key in ("id", "created_at", "model") if key in known}
        self._items += sent.get("type") == "response.output_item.added"
        self._events = (sent.get("sequence_number") or self._events) + 1

    def _write(self, kind: str, text: str) -> bytes:
        if not text:
            return b""
        sent, item = b"", "reasoning" if kind == "reasoning_text" else "message"
        if self._item.get("type") != item:
            own: Json = {"role": "assistant"} if item == "message" else {"summary": []}
            sent += self._open_item("msg" if item == "message" else "rs", item, content=[], **own)
        if self._part.get("type") != kind:
            sent += self._close_part()
            self._part = {"type": kind, _text_key(kind): ""}
            self._part |= {"annotations": []} if kind == "output_text" else {}
            self._item["content"].append(self._part)
            sent += self._in_item("content_part.added", part=self._part)
        self._part[_text_key(kind)] += text
        return sent + self._in_item(f"{kind}.delta", delta=text)

    def _call(self, call: ToolCall) -> bytes:
        sent = self._open_item("fc", "function_call", call_id=call.id, name=call.name, arguments="")
        self._item["arguments"] = arguments = call.arguments
        sent += self._in_item("function_call_arguments.delta", delta=arguments)
        done = self._in_item("function_call_arguments.done", name=call.name, arguments=arguments)
        return sent + done

    def _open_item(self, prefix: str, kind: str, **fields: Any) -> bytes:
        sent = self._close_item()
        self._item = {"id": _id(prefix), "type": kind, "status": "in_progress"} | fields
        self._output.append(self._item)
        self._items += 1
        return sent + self._event("output_item.added", output_index=self._index, item=self._item)

    def _close_item(self) -> bytes:
        if not self._item:
            return b""
        sent, item, self._item = self._close_part(), self._item, {}
        item["status"] = "completed"
        return sent + self._event("output_item.done", output_index=self._index, item=item)

    def _close_part(self) -> bytes:
        if not (part := self._part):
            return b""
        key = _text_key(part["type"])
        sent = self._in_item(f"{part['type']}.done", **{key: part[key]})
        sent += self._in_item("content_part.done", part=part)
        self._part = {}
        return sent

    @property
    def _index(self) -> int:
        return self._items - 1

    def _in_item(self, step: str, **fields: Any) -> bytes:
        fields |= {"item_id": self._item["id"], "output_index": self._index}
        fields |= {"content_index": len(self._item["content"]) - 1} if self._part else {}
        fields |= {"logprobs": []} if step.startswith("output_text") else {}
        return self._event(step, **fields)

    def _event(self, step: str, **fields: Any) -> bytes:
        name, self._events = f"response.{step}", self._events + 1
        return event({"type": name, "sequence_number": self._events - 1} | fields, name)


def _text_key(kind: str) -> str:
    return "refusal" if kind == "refusal" else "text"


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _usage(finished: Finished) -> Json:
    return {
        "input_tokens": finished.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": finished.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": finished.prompt_tokens + finished.completion_tokens,
    }
